use serde_json::json;

use super::{adopt::Existing, objects::*};

const HEADER: &str = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";

fn beside_kube_proxy(config: &str) -> Existing {
    let kubeconfig = "
current-context: b
contexts: [{name: b, context: {cluster: second}}]
clusters:
- {name: first, cluster: {server: 'https://first:1'}}
- {name: second, cluster: {server: 'https://second:2'}}";
    let data = json!({ CONFIG_KEY: config, KUBECONFIG_KEY: kubeconfig });
    Existing { kube_proxy_config_map: json!({ "data": data }), ..Existing::default() }
}

fn settings(existing: &Existing) -> anyhow::Result<Settings> {
    existing.settings(None, None, |_| None)
}

#[test]
fn kube_proxys_settings_and_server_are_adopted() {
    let kubeadms =
        format!("{HEADER}# Why\nclientConnection: {{kubeconfig: {}}}", kubeconfig_path());
    let adopted = settings(&beside_kube_proxy(&kubeadms)).unwrap();
    assert_eq!(adopted.config, kubeadms);
    assert_eq!(adopted.api_server.to_string(), "https://second:2");

    let other = format!("{HEADER}mode: ipvs\nclientConnection: {{kubeconfig: /etc/other}}");
    let config = settings(&beside_kube_proxy(&other)).unwrap().config;
    assert!(config.contains("mode: ipvs") && config.contains(&kubeconfig_path()), "{config}");
}

#[test]
fn a_broken_configuration_is_refused() {
    for config in ["", "[1]", "a: [\x1b", &format!("{HEADER}clientConnection: 1")] {
        let error = format!("{:#}", settings(&beside_kube_proxy(config)).err().unwrap());
        assert!(error.contains("kube-system/kube-proxy") && !error.contains('\x1b'), "{error}");
    }
}

#[test]
fn installing_again_keeps_what_was_chosen() {
    let first = beside_kube_proxy(&format!("{HEADER}mode: ipvs"))
        .settings(Some("mine:1".into()), "https://[fd00::1]:3".parse().ok(), |name| {
            (name == "HTTPS_PROXY").then(|| "http://me:$(NODE_NAME)@proxy".into())
        })
        .unwrap();
    assert_eq!(first.proxy_variables[0]["value"], "http://me:$$(NODE_NAME)@proxy");
    let installed = Existing {
        daemon_set: first.object(Kind::DaemonSet),
        config_map: first.object(Kind::ConfigMap),
        ..beside_kube_proxy(HEADER)
    };
    let second = settings(&installed).unwrap();
    assert_eq!(Kind::ALL.map(|kind| second.object(kind)), Kind::ALL.map(|kind| first.object(kind)));
}

#[test]
fn the_installers_own_address_serves_unless_it_is_local() {
    let at = |url: &str| settings(&Existing { url: url.into(), ..Existing::default() });
    assert_eq!(at("https://api:6443/").unwrap().api_server.to_string(), "https://api:6443");
    for url in ["https://127.0.0.1:1", "https://[::1]", "http://api", "api:1", "https://$(A)"] {
        assert!(at(url).err().unwrap().to_string().contains("--api-server"), "{url}");
    }
}
