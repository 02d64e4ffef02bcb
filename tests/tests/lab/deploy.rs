//! The chart and the manifest in `deploy/` say what the installer says.

use std::{fs, process::Command};

use serde_json::{Value, json};
use tests::{agent_binary, kubernetes_binary, succeed};

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy");
const PLACEHOLDER: &str = "https://api-server.invalid:6443";

fn installer(arguments: &[&str], variables: &[(&str, &str)]) -> String {
    let mut agent = Command::new(agent_binary());
    agent.env_clear().envs(variables.iter().copied());
    succeed(agent.args(["install", "--print-manifest"]).args(arguments)).unwrap()
}

fn chart(values: &Value) -> anyhow::Result<String> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, values.to_string())?;
    let mut helm = Command::new(kubernetes_binary("helm"));
    succeed(helm.args(["template", &format!("{DEPLOY}/chart"), "--values"]).arg(file.path()))
}

/// The objects as kubectl reads them, with the configuration file parsed too.
fn objects(manifest: &str) -> Vec<Value> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, manifest).unwrap();
    let mut kubectl = Command::new(kubernetes_binary("kubectl"));
    kubectl.args(["patch", "--local", "--type=merge", "--patch={}", "--output=json", "--filename"]);
    let stream = succeed(kubectl.arg(file.path())).unwrap();
    let mut objects: Vec<Value> =
        serde_json::Deserializer::from_str(&stream).into_iter().map(Result::unwrap).collect();
    for config in objects.iter_mut().filter_map(|object| object.pointer_mut("/data/config.conf")) {
        *config = serde_saphyr::from_str(config.as_str().unwrap()).unwrap();
    }
    objects.sort_by_key(|object| object["kind"].to_string());
    assert_eq!(objects.len(), 5);
    objects
}

#[test]
fn the_manifest_and_the_chart_match_the_installer() {
    let expected = objects(&installer(&["--api-server", PLACEHOLDER], &[]));
    let manifest = fs::read_to_string(format!("{DEPLOY}/kube-ebpf-proxy.yaml")).unwrap();
    assert_eq!(objects(&manifest), expected, "print it again, as its first lines say");
    assert_eq!(objects(&chart(&json!({ "apiServer": PLACEHOLDER })).unwrap()), expected);
    assert!(chart(&json!({})).unwrap_err().to_string().contains("set apiServer"));
}

#[test]
fn text_stays_text() {
    let image = "a\n---\nkind: Secret # \"{{ b }}\" \x1b[2J\u{85}\u{2028}\n";
    let variables = [
        ("HTTP_PROXY", "on"),
        ("HTTPS_PROXY", "0o17"),
        ("NO_PROXY", "*.a, b: c"),
        ("http_proxy", "1_000"),
        ("https_proxy", " a\n---\nb\n\n"),
        ("no_proxy", "2001-01-01"),
    ];
    let printed = installer(&["--api-server", PLACEHOLDER, "--image", image], &variables);
    assert!(!printed.contains('\x1b'));
    let printed = objects(&printed);
    let env = variables.map(|(name, value)| json!({ "name": name, "value": value }));
    let container = &printed[3]["spec"]["template"]["spec"]["containers"][0];
    assert_eq!(container["image"], image);
    assert_eq!(container["env"].as_array().unwrap()[1..], env);

    let image = "a\n---\nkind: Secret # \"{{ b }}\"";
    let rendered = chart(&json!({ "apiServer": PLACEHOLDER, "image": image, "env": env }));
    let mut expected = container.clone();
    expected["image"] = image.into();
    let rendered = objects(&rendered.unwrap());
    assert_eq!(rendered[3]["spec"]["template"]["spec"]["containers"][0], expected);
}
