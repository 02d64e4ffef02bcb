use std::fs;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    adopt::{Choices, Existing},
    kube_proxy::{Adopted, parse},
    objects::*,
};
use crate::config::{Config, arguments};

const ADMINS: &str = "https://admin.example:6443";
const KUBEADM: &str = include_str!("fixtures/kubeadm.yaml");

fn beside(fixture: &str) -> Existing {
    let mut documents: Vec<Value> =
        serde_saphyr::from_str_multiple_with_options(fixture, Default::default()).unwrap();
    let pod = serde_json::from_value(documents.remove(0)).unwrap();
    let config_maps =
        documents.into_iter().map(|it| serde_json::from_value::<ConfigMap>(it).unwrap());
    let config_maps = config_maps.map(|it| (it.name_any(), it)).collect();
    Existing {
        kube_proxy: Some(Adopted { pod, config_maps }),
        url: ADMINS.into(),
        ..Existing::default()
    }
}

fn settings(existing: &Existing) -> anyhow::Result<Settings> {
    existing.settings(&Choices::default())
}

/// What an agent makes of a file.
fn effective(text: &str) -> Value {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    let config =
        Config::load(&arguments::flags(&["--config", file.path().to_str().unwrap()]).unwrap())
            .unwrap();
    assert_eq!(config.primary_ip, None);
    assert_eq!(config.kubeconfig, Some(kubeconfig_path().into()));
    assert!(parse(text).unwrap()["hostnameOverride"].as_str().is_none_or(str::is_empty));
    config.for_any_node()
}

#[test]
fn each_distributions_settings_are_adopted() {
    for (fixture, server, variables, fields) in [
        (
            KUBEADM,
            "https://192.0.2.10:6443",
            &["HTTPS_PROXY"][..],
            json!({ "/clusterCIDR": "10.244.0.0/16" }),
        ),
        (
            include_str!("fixtures/eks.yaml"),
            "https://cluster.eks.example",
            &[],
            json!({ "/metricsBindAddress": "0.0.0.0:10249" }),
        ),
        (
            include_str!("fixtures/aks.yaml"),
            "https://cluster.aks.example:443",
            &[],
            json!({ "/conntrack/maxPerCore": 0, "/detectLocal/interfaceNamePrefix": "azv" }),
        ),
        (
            include_str!("fixtures/talos.yaml"),
            "https://127.0.0.1:7445",
            &[],
            json!({ "/mode": "nftables" }),
        ),
        (
            include_str!("fixtures/kops.yaml"),
            ADMINS,
            &[],
            json!({ "/clusterCIDR": "100.96.0.0/11", "/oomScoreAdj": -998 }),
        ),
        (
            include_str!("fixtures/rke2.yaml"),
            ADMINS,
            &["NO_PROXY"],
            json!({ "/mode": "ipvs", "/healthzBindAddress": "127.0.0.1:10256", "/conntrack/tcpEstablishedTimeout": "0s" }),
        ),
        (
            include_str!("fixtures/gke.yaml"),
            "https://192.0.2.10",
            &[],
            json!({ "/clusterCIDR": "10.8.0.0/14", "/detectLocalMode": "NodeCIDR", "/iptables/syncPeriod": "1m0s" }),
        ),
    ] {
        let adopted = settings(&beside(fixture)).unwrap();
        assert_eq!(adopted.api_server.to_string(), server);
        assert_eq!(Vec::from_iter(adopted.variables.listed.iter().map(|it| &it.name)), variables);
        assert_eq!(adopted.variables.sources.is_some(), fixture.contains("envFrom"));
        let config = effective(&adopted.config);
        for (field, value) in fields.as_object().unwrap() {
            assert_eq!(config.pointer(field), Some(value), "{field} for {server}");
        }
    }
    assert!(settings(&beside(KUBEADM)).unwrap().config.contains("# Why"));
}

#[test]
fn what_cannot_be_adopted_is_refused_until_a_file_is_given() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, settings(&beside(KUBEADM)).unwrap().config).unwrap();
    for (old, new, part) in [
        ("kind: KubeProxyConfiguration", "kind: Other", "not a KubeProxyConfiguration"),
        ("clusterCIDR: 10", "clusterCIDR: [10", "cannot adopt"),
        ("configMap: {name: kube-proxy}", "hostPath: {path: /etc}", "in no ConfigMap"),
        ("--hostname-override=$(NODE_NAME)", "\"--new\\e\"", "unexpected argument"),
    ] {
        let existing = beside(&KUBEADM.replace(old, new));
        let error = format!("{:#}", settings(&existing).err().unwrap());
        assert!(
            error.contains(part) && error.contains("--config") && !error.contains('\x1b'),
            "{error}"
        );
        existing
            .settings(&Choices { config: Some(file.path().into()), ..Choices::default() })
            .unwrap();
    }
}

#[test]
fn installing_again_keeps_what_was_chosen() {
    let choices = Choices {
        image: Some("mine:1".into()),
        api_server: "https://[fd00::1]:3".parse().ok(),
        image_pull_secret: vec!["mine".into()],
        hardened: Some(true),
        reader: Some(true),
        config: None,
    };
    let mut first = beside(KUBEADM).settings(&choices).unwrap();
    first.scope.widen((&"pool=a".parse::<super::Selector>().unwrap()).into());
    let installed = Existing {
        daemon_set: Some(first.daemon_set()),
        config_map: Some(first.config_map()),
        ..beside(include_str!("fixtures/eks.yaml"))
    };
    let second = settings(&installed).unwrap();
    assert_eq!(
        (second.daemon_set(), second.config_map()),
        (first.daemon_set(), first.config_map())
    );
}

#[test]
fn the_installers_own_address_serves_unless_it_is_local() {
    let at = |url: &str| settings(&Existing { url: url.into(), ..Existing::default() });
    assert_eq!(at("https://api:6443/").unwrap().api_server.to_string(), "https://api:6443");
    for url in ["https://127.0.0.1:1", "https://[::1]", "http://api", "api:1", "https://$(A)"] {
        assert!(at(url).err().unwrap().to_string().contains("--api-server"), "{url}");
    }
}

#[test]
fn pods_of_an_earlier_release_keep_their_file_while_new_settings_roll_out() {
    let first = settings(&beside(KUBEADM)).unwrap();
    let (mut daemon_set, mut config_map) = (first.daemon_set(), first.config_map());
    daemon_set.spec.as_mut().unwrap().template.metadata = None;
    config_map.data.as_mut().unwrap().insert(CONFIG_KEY.into(), first.config.clone() + "# mine\n");
    let earlier = Existing {
        daemon_set: Some(daemon_set),
        config_map: Some(config_map.clone()),
        ..beside(KUBEADM)
    };
    assert!(settings(&earlier).unwrap().config.ends_with("# mine\n"));

    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, &first.config).unwrap();
    let changed = earlier
        .settings(&Choices { config: Some(file.path().into()), ..Choices::default() })
        .unwrap();
    assert_eq!((changed.config_map(), changed.config), (config_map, first.config));
}
