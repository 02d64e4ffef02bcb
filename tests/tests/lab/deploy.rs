//! The chart and the manifest in `deploy/` say what the installer says.

use std::{fs, process::Command};

use serde_json::{Value, json};
use tests::{agent_binary, kubernetes_binary, succeed};

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy");
const PLACEHOLDER: &str = "https://api-server.invalid:6443";

fn installer(arguments: &[&str]) -> String {
    // The administrator's own proxy is not the nodes'.
    let mut agent = Command::new(agent_binary());
    agent.env_clear().env("HTTPS_PROXY", "http://laptop:3128");
    succeed(
        agent.args(["install", "--print-manifest", "--api-server", PLACEHOLDER]).args(arguments),
    )
    .unwrap()
}

fn chart(mut values: Value) -> anyhow::Result<Vec<Value>> {
    values.as_object_mut().unwrap().entry("apiServer").or_insert(PLACEHOLDER.into());
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, values.to_string())?;
    let mut helm = Command::new(kubernetes_binary("helm"));
    helm.args(["template", "--no-hooks", &format!("{DEPLOY}/chart"), "--values"]);
    Ok(objects(&succeed(helm.arg(file.path()))?))
}

/// The objects as kubectl reads them.
fn objects(manifest: &str) -> Vec<Value> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, manifest).unwrap();
    let mut kubectl = Command::new(kubernetes_binary("kubectl"));
    kubectl.args(["patch", "--local", "--type=merge", "--patch={}", "--output=json", "--filename"]);
    let stream = succeed(kubectl.arg(file.path())).unwrap();
    let mut objects: Vec<Value> =
        serde_json::Deserializer::from_str(&stream).into_iter().map(Result::unwrap).collect();
    objects.sort_by_key(|object| format!("{} {}", object["kind"], object["metadata"]["name"]));
    objects
}

fn pod(objects: &mut [Value]) -> &mut Value {
    &mut objects.iter_mut().find(|it| it["kind"] == "DaemonSet").unwrap()["spec"]["template"]
}

/// Takes out the configuration, whose text the chart writes in its own way.
fn take_config(objects: &mut [Value]) -> Value {
    let text = pod(objects)["metadata"]["annotations"]["kube-ebpf-proxy.io/config"].take();
    serde_saphyr::from_str(text.as_str().unwrap()).unwrap()
}

#[test]
fn the_manifest_and_the_chart_match_the_installer() {
    let mut expected = objects(&installer(&[]));
    let manifest = fs::read_to_string(format!("{DEPLOY}/kube-ebpf-proxy.yaml")).unwrap();
    assert_eq!(objects(&manifest), expected, "print it again, as its first lines say");
    assert_eq!(expected.len(), 5);
    let config = take_config(&mut expected);

    // As `--reuse-values` leaves them after the first release.
    let later = "extraArgs migratedNodesOnly affinity updateStrategy minReadySeconds labels annotations podLabels \
                 podAnnotations readinessProbe livenessProbe startupProbe monitoring cleanup namespace hardened securityContext reader";
    let mut first_release = Value::from_iter(later.split(' ').map(|key| (key, Value::Null)));
    first_release["image"] = "".into();
    for values in [json!({}), first_release] {
        let mut rendered = chart(values).unwrap();
        assert_eq!(take_config(&mut rendered), config);
        assert_eq!(rendered, expected);
    }

    let mut expected = objects(&installer(&["--hardened", "--reader"]));
    let mut rendered = chart(json!({ "hardened": true, "reader": { "enabled": true } })).unwrap();
    assert_eq!(take_config(&mut rendered), take_config(&mut expected));
    assert_eq!(rendered, expected);
}

#[test]
fn a_wrong_value_is_named() {
    for (values, part) in [
        (json!({ "apiServer": "" }), "set apiServer"),
        (json!({ "tolerashuns": [] }), "tolerashuns"),
        (json!({ "image": { "tags": "1" } }), "tags"),
        (json!({ "updateStrategy": { "rollingUpdate": { "maxSurge": 1 } } }), "maxSurge"),
    ] {
        let error = chart(values).unwrap_err().to_string();
        assert!(error.contains(part), "{error}");
    }
}

#[test]
fn each_value_reaches_its_place() {
    let (pair, probe) = (json!({ "a": "b" }), json!({ "periodSeconds": 9 }));
    let own = json!({ "key": "pool", "operator": "Exists" });
    let terms = json!({ "nodeSelectorTerms": [{ "matchExpressions": [own] }] });
    let monitor = json!({ "enabled": true, "labels": pair });
    let mut rendered = chart(json!({
        "image": { "tag": "2", "pullPolicy": "Never" },
        "extraArgs": ["--nat=bpf"],
        "affinity": { "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": terms } },
        "updateStrategy": { "type": "OnDelete" },
        "minReadySeconds": 3,
        "namespace": "net",
        "securityContext": { "runAsGroup": 7 },
        "labels": pair, "annotations": pair, "podLabels": pair, "podAnnotations": pair,
        "readinessProbe": probe, "livenessProbe": probe, "startupProbe": probe,
        "config": { "metricsBindAddress": "[::]:9000" },
        "monitoring": { "asKubeProxy": true, "podMonitor": monitor, "rules": monitor },
    }))
    .unwrap();
    assert!(!json!(rendered).to_string().contains("kube-system"));
    let [set, monitor, rules] = [3, 4, 5].map(|place| rendered[place].clone());
    let pod = pod(&mut rendered).take();
    let agent = &pod["spec"]["containers"][0];
    let required = "/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution";
    for (object, path, value) in [
        (agent, "/image", json!("kube-ebpf-proxy:2")),
        (agent, "/imagePullPolicy", json!("Never")),
        (agent, "/args/0", json!("--nat=bpf")),
        (agent, "/readinessProbe/periodSeconds", json!(9)),
        (agent, "/readinessProbe/httpGet/path", json!("/readyz")),
        (agent, "/securityContext", json!({ "privileged": true, "runAsGroup": 7 })),
        (&set, "/metadata/namespace", json!("net")),
        (agent, "/livenessProbe", probe.clone()),
        (agent, "/startupProbe", probe),
        (agent, "/ports/0", json!({ "name": "metrics", "containerPort": 9000 })),
        (&pod, &format!("{required}/nodeSelectorTerms/1/matchExpressions/0"), own),
        (
            &pod,
            &format!("{required}/nodeSelectorTerms/1/matchExpressions/1/operator"),
            json!("NotIn"),
        ),
        (&pod, "/metadata/labels/k8s-app", json!("kube-proxy")),
        (&pod, "/metadata/annotations/a", json!("b")),
        (&set, "/metadata/annotations/a", json!("b")),
        (&set, "/spec/updateStrategy/type", json!("OnDelete")),
        (&set, "/spec/minReadySeconds", json!(3)),
        (&monitor, "/spec/podMetricsEndpoints/0/port", json!("metrics")),
        (&rules, "/spec/groups/0/name", json!("kube-ebpf-proxy")),
    ] {
        assert_eq!(object.pointer(path), Some(&value), "{path}");
    }
    for object in [&pod, &set, &monitor, &rules] {
        assert_eq!(object["metadata"]["labels"]["a"], "b");
    }

    let mut rendered = chart(json!({ "migratedNodesOnly": true })).unwrap();
    let terms = self::pod(&mut rendered).pointer(&format!("{required}/nodeSelectorTerms")).unwrap();
    assert_eq!(terms.as_array().unwrap().len(), 1);
}

#[test]
fn text_stays_text() {
    let image = "a\n---\nkind: Secret # \"{{ b }}\" \x1b[2J\u{85}\u{2028}\n";
    let printed = installer(&["--image", image]);
    assert!(!printed.contains('\x1b'));
    assert_eq!(pod(&mut objects(&printed))["spec"]["containers"][0]["image"], image);

    let texts =
        ["on", "0o17", "*.a, b: c", "1_000", " a\n---\nb\n\n", "2001-01-01", "# \"{{ b }}\""];
    let env = texts.map(|value| json!({ "name": "A", "value": value }));
    let mut rendered = chart(json!({ "image": texts[4], "env": env, "extraArgs": texts })).unwrap();
    let container = &pod(&mut rendered)["spec"]["containers"][0];
    assert_eq!((&container["image"], &container["args"]), (&json!(texts[4]), &json!(texts)));
    assert_eq!(container["env"].as_array().unwrap()[1..], env);
}
