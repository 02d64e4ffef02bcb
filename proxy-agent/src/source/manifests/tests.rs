use std::{fs, io::Write, os::unix::fs::symlink, path::Path, time::Duration};

use tempfile::tempdir;
use tokio::time::timeout;

use super::*;
use crate::{
    model::{
        Object,
        fixtures::{kind_of, name, node, object, service, slice},
    },
    plan::Policy,
    source::follower::Follower,
};

const WEB: &str = "\
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  clusterIP: 10.96.0.1
  ports:
    - port: 80
---
addressType: IPv4
apiVersion: discovery.k8s.io/v1
endpoints:
  - addresses: [10.0.0.1]
kind: EndpointSlice
metadata:
  name: web-1
  labels:
    kubernetes.io/service-name: web
ports:
  - port: 8080
";

/// The manifest of a Service with the given port.
fn manifest(name: &str, port: u16) -> String {
    service(name, &format!("spec: {{ports: [{{port: {port}}}]}}")).to_string()
}

fn read(text: &str) -> Result<file::Content, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    file::read(file.path(), "here").map_err(|error| error.detail())
}

#[test]
fn every_shape_of_file_gives_the_same_defaulted_objects() {
    let a = service("web", "");
    let b = slice("web-1", "web", "endpoints: [{addresses: [10.0.0.1]}]");
    let mut bare = a.clone();
    bare.as_object_mut().unwrap().remove("kind");
    let others = format!(
        "{{kind: Deployment, spec: {{ports: 7}}, endpoints: x}}\n---\n\
         {{apiVersion: serving.knative.dev/v1, kind: Service, metadata: {{name: web}}}}\n---\n\
         {}\n---\n{}",
        service("headless", "spec: {clusterIP: None}"),
        service("x", "metadata: {labels: {service.kubernetes.io/service-proxy-name: other}}"),
    );
    for text in [
        WEB.to_owned(),
        format!("---\n{WEB}---\n# other kinds\n---\n{others}"),
        format!("{a:#}\n{b:#}\n"),
        format!("[{a}, {b}]"),
        format!("apiVersion: v1\nitems:\n- {a}\n- {b}\nkind: List\nmetadata: {{}}\n"),
        format!(r#"{{"items": [{bare}], "kind": "ServiceList"}} {b}"#),
        format!("{}\n{a}\n{b}", manifest("web", 81)),
    ] {
        let content = read(&text).unwrap();
        let mut objects: Vec<_> = content.objects.into_iter().collect();
        objects.sort_by(|a, b| a.0.cmp(&b.0));
        let objects: Vec<_> = objects.into_iter().map(|(id, it)| (id.name, it.unwrap())).collect();
        assert_eq!(objects, [object(&b), object(&a)], "{text}");
        assert_eq!(content.error, None);
    }
}

#[test]
fn another_nodes_node_gives_its_addresses_and_no_error() {
    let peer = |status| {
        let text = node(&format!("metadata: {{name: elsewhere}}, status: {status}")).to_string();
        let content = read(&text).unwrap();
        assert_eq!(content.error, None);
        content.objects.into_values().next().unwrap()
    };
    let addresses = Object::Peer([[192, 0, 2, 7].into()].into());
    assert_eq!(peer("{addresses: [{type: InternalIP, address: 192.0.2.7}]}"), Some(addresses));
    assert_eq!(peer("{addresses: 7}"), None);
}

#[test]
fn errors_name_the_line_the_object_and_the_field() {
    let web = "Service default/web";
    for (from, to, expected) in [
        ("port: 80\n", "port: http\n", format!("line 8: {web}: spec.ports[0].port: invalid type")),
        ("port: 80\n", "port: 080\n", format!("line 8: {web}: spec.ports[0].port: invalid type")),
        ("10.96.0.1", "10.96.0.256", format!("line 6: {web}: spec.clusterIP: \"10.96.0.256\"")),
        ("clusterIP", "clusterIp", format!("line 5: {web}: spec.clusterIP: missing")),
        ("spec:", "spec:\n  type: Nodeport", format!("line 6: {web}: spec.type: \"Nodeport\"")),
        ("    - port: 80\n", "", format!("line 7: {web}: spec.ports: missing")),
        ("IPv4", "ipv4", "line 10: EndpointSlice default/web-1: addressType: \"ipv4\"".into()),
        ("  name: web-1\n", "", "line 15: metadata.name: missing".into()),
        ("kind: EndpointSlice\n", "", "line 10: the object has no kind".into()),
        ("name: web\ns", "name: Web\ns", "line 4: metadata.name: \"Web\" is not a name".into()),
        ("-name: web", "-name: web.", "line 18: metadata.labels.kubernetes.io/service-name".into()),
        ("kind: Service", "kind: Service.", "line 1: \"Service.\" is not a kind".into()),
        ("---\n", "---\n---\n// slices\n---\n", "line 11: this is text, not an object".into()),
        ("  labels:", "   labels:", "line 17: ".into()),
    ] {
        let error = match read(&WEB.replace(from, to)) {
            Ok(content) => content.error.unwrap().detail(),
            Err(error) => error,
        };
        assert!(error.starts_with(&expected), "{error}");
    }
    let list = format!("kind: List\nitems:\n- {}\n- {}\n", manifest("a", 1), manifest("b", 0));
    assert!(read(&list).unwrap().error.unwrap().detail().starts_with("line 4: Service default/b"));
}

#[test]
fn likely_mistakes_are_pointed_out() {
    for (json, expected) in [
        (
            service("a", "spec: {externalIps: []}"),
            "spec.externalIps: unknown field: write externalIPs",
        ),
        (service("a", "spec: {type: NodePort}"), "spec.ports[0].nodePort: missing"),
        (slice("a", "a", "ports: [{prot: 1}]"), "ports[0].prot: unknown field"),
        (slice("a", "a", "metadata: {labels: null}"), "metadata: without the label"),
    ] {
        let kind = kind_of(&json);
        let warnings = admit::admit(kind, json.as_object().unwrap().clone()).skipped;
        assert!(
            matches!(&warnings[..], [it] if it.to_string().starts_with(expected)),
            "{warnings:?}"
        );
    }
}

struct Agent {
    events: mpsc::Receiver<Event>,
    known: Follower,
}

impl Agent {
    fn start(path: &Path) -> Self {
        let (sender, events) = mpsc::channel(1);
        tokio::spawn(run(path.into(), "here".into(), sender, watch::channel(()).1));
        Self { events, known: Follower::default() }
    }

    /// Such as `a:80 b:81 failing partial`.
    fn state(&self) -> String {
        let port = |it| {
            let plan = self.known.cluster.plan(&name(it), &Policy::example())?;
            Some(format!("{it}:{}", plan.ports[0].frontends[0].address.port()))
        };
        let mut words: Vec<_> = ["a", "b"].into_iter().filter_map(port).collect();
        words.extend(self.known.failures.iter().map(|_| "failing".into()));
        words.extend((!self.known.cluster.is_listed()).then(|| "partial".into()));
        words.join(" ")
    }

    /// Returns the states on the way.
    async fn reaches(&mut self, state: &str) -> Vec<String> {
        let mut passed = Vec::new();
        while !self.known.cluster.can_apply() || self.state() != state {
            let event = timeout(Duration::from_secs(60), self.events.recv()).await;
            self.known.apply(event.ok().flatten().unwrap_or_else(|| panic!("{}", self.state())));
            passed.push(self.state());
        }
        passed
    }
}

#[tokio::test]
async fn a_file_is_followed_through_writes_renames_and_faults() {
    let folder = tempdir().unwrap();
    let (path, next) = (folder.path().join("services"), folder.path().join("next"));
    fs::write(&path, manifest("a", 1)).unwrap();
    let mut agent = Agent::start(&path);
    agent.reaches("a:1").await;

    fs::write(&next, manifest("a", 2) + &manifest("b", 2)).unwrap();
    fs::rename(&next, &path).unwrap();
    agent.reaches("a:2 b:2").await;
    fs::write(&path, "a: [").unwrap();
    agent.reaches("a:2 b:2 failing").await;
    fs::write(&path, manifest("a", 0) + &manifest("b", 3)).unwrap();
    agent.reaches("a:2 b:3 failing").await;
    fs::write(&path, manifest("b", 4)).unwrap();
    agent.reaches("b:4").await;
    fs::remove_file(&path).unwrap();
    agent.reaches("b:4 failing").await;
    fs::write(&path, "").unwrap();
    agent.reaches("").await;
}

#[tokio::test]
async fn in_a_folder_the_last_file_wins_and_strays_are_ignored() {
    let folder = tempdir().unwrap();
    let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
    write("1.yaml", &manifest("a", 1));
    write("2.JSON", &manifest("a", 2));
    for stray in [".#1.yaml", "1.yaml~", "README.md"] {
        write(stray, "a: [");
    }
    let mut agent = Agent::start(folder.path());
    agent.reaches("a:2").await;
    fs::remove_file(folder.path().join("2.JSON")).unwrap();
    agent.reaches("a:1").await;
    write("3.yml", &format!("{}{}", manifest("b", 3), node("spec: {podCIDR: 10.1.0.0/24}")));
    agent.reaches("a:1 b:3").await;
    assert_eq!(agent.known.cluster.node().unwrap().pod_cidrs, ["10.1.0.0/24".parse().unwrap()]);
}

#[tokio::test]
async fn a_half_written_file_is_left_alone() {
    let folder = tempdir().unwrap();
    let (a, b) = (folder.path().join("a.yaml"), folder.path().join("b.yaml"));
    fs::write(&a, manifest("a", 1)).unwrap();
    let mut agent = Agent::start(folder.path());
    agent.reaches("a:1").await;

    let mut slow_writer = fs::File::create(&a).unwrap();
    fs::write(&b, manifest("b", 1)).unwrap();
    assert_eq!(agent.reaches("a:1 b:1").await, ["a:1 b:1"]);
    slow_writer.write_all(manifest("a", 2).as_bytes()).unwrap();
    drop(slow_writer);
    assert_eq!(agent.reaches("a:2 b:1").await, ["a:2 b:1"]);
}

#[tokio::test]
async fn a_config_map_volume_is_followed_as_a_folder_and_as_a_file() {
    let folder = tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    let publish = |port| {
        let version = format!("..{port}");
        fs::create_dir(at(&version)).unwrap();
        fs::write(at(&version).join("a.yaml"), manifest("a", port)).unwrap();
        symlink(version, at("..data_tmp")).unwrap();
        fs::rename(at("..data_tmp"), at("..data")).unwrap();
    };
    publish(1);
    symlink("..data/a.yaml", at("a.yaml")).unwrap();
    let mut agents = [Agent::start(folder.path()), Agent::start(&at("a.yaml"))];
    for port in 1..4 {
        for agent in &mut agents {
            agent.reaches(&format!("a:{port}")).await;
        }
        publish(port + 1);
    }
}

#[tokio::test]
async fn nothing_may_be_pruned_until_every_file_has_been_read() {
    let parent = tempdir().unwrap();
    let (staged, folder) = (parent.path().join("staged"), parent.path().join("manifests"));
    let mut agent = Agent::start(&folder);
    agent.reaches("failing partial").await;

    fs::create_dir(&staged).unwrap();
    fs::write(staged.join("a.yaml"), manifest("a", 1)).unwrap();
    fs::write(staged.join("b.yaml"), "a: [").unwrap();
    fs::rename(&staged, &folder).unwrap();
    agent.reaches("a:1 failing partial").await;
    fs::write(folder.join("b.yaml"), manifest("b", 0) + &manifest("a", 2)).unwrap();
    agent.reaches("a:2 failing partial").await;
    fs::write(folder.join("b.yaml"), manifest("b", 1)).unwrap();
    agent.reaches("a:1 b:1").await;
}
