//! The API source against a scripted server.

use std::{fs, time::Duration};

use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    time::{self, Instant},
};

use super::*;
use crate::{
    model::fixtures::{name, service},
    plan::Policy,
    source::follower::Follower,
};

/// An agent's source and state, and the server's end of its connections.
struct Scene {
    listener: TcpListener,
    events: mpsc::Receiver<Event>,
    known: Follower,
}

/// A request that awaits its answer. Dropping it ends the answer.
struct Call {
    head: String,
    stream: TcpStream,
}

impl Scene {
    async fn new() -> (Self, String, mpsc::Sender<Event>) {
        // A paused clock jumps ahead whenever the runtime idles, even with bytes on their way. It
        // stands still during a blocking task, so this makes it move in small steps.
        tokio::spawn(async {
            loop {
                let pause = || std::thread::sleep(Duration::from_micros(200));
                tokio::task::spawn_blocking(pause).await.ok();
                time::sleep(Duration::from_millis(20)).await;
            }
        });
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (sender, events) = mpsc::channel(64);
        (Self { listener, events, known: Follower::default() }, url, sender)
    }

    /// With the watcher of Services alone.
    async fn services() -> Self {
        let (scene, url, sender) = Self::new().await;
        let client = client(None, Some(&url)).unwrap();
        tokio::spawn(Watcher::new(Resource::new(client, Kind::Service, "here"), sender).run());
        scene
    }

    /// With the Services `a` and `b` listed at version 1, and the watch that follows.
    async fn watching() -> (Self, Call) {
        let mut scene = Self::services().await;
        scene.call().await.list("1", &[service("a", ""), service("b", "")]).await;
        let watch = scene.watch_from("1").await;
        (scene, watch)
    }

    /// The next request. By then, the source has sent every event of the earlier ones.
    async fn call(&mut self) -> Call {
        let accepted = time::timeout(Duration::from_secs(600), self.listener.accept()).await;
        let mut stream = BufReader::new(accepted.expect("no request came").unwrap().0);
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            assert_ne!(stream.read_line(&mut head).await.unwrap(), 0);
        }
        while let Ok(event) = self.events.try_recv() {
            self.known.apply(event);
        }
        stream.get_ref().set_nodelay(true).unwrap();
        Call { head, stream: stream.into_inner() }
    }

    async fn watch_from(&mut self, version: &str) -> Call {
        let mut call = self.call().await;
        assert_eq!(call.parameter("watch").as_deref(), Some("true"), "{}", call.head);
        assert_eq!(call.parameter("resourceVersion").as_deref(), Some(version));
        call.begin("200 OK").await;
        call
    }

    /// Without a version, it asks for the latest.
    async fn relist(&mut self, since: Option<&str>) -> Call {
        let call = self.call().await;
        assert_eq!(call.parameter("watch"), None);
        assert_eq!(call.parameter("resourceVersion").as_deref(), since);
        call
    }

    fn served(&self) -> String {
        let served = |it: &&str| self.known.cluster.plan(&name(it), &Policy::example()).is_some();
        ["a", "b", "c"].into_iter().filter(served).collect()
    }

    fn failure(&self) -> String {
        self.known.failures.iter().map(|(origin, cause)| format!("{origin}: {cause}")).collect()
    }
}

impl Call {
    fn target(&self) -> (&str, &str) {
        self.head.split(' ').nth(1).unwrap().split_once('?').unwrap()
    }

    fn parameter(&self, name: &str) -> Option<String> {
        let mut pairs = form_urlencoded::parse(self.target().1.as_bytes());
        pairs.find(|(key, _)| key == name).map(|(_, value)| value.into())
    }

    async fn write(&mut self, text: &str) {
        self.stream.write_all(text.as_bytes()).await.unwrap();
    }

    async fn begin(&mut self, status: &str) {
        self.write(&format!("HTTP/1.1 {status}\r\nConnection: close\r\n\r\n")).await;
    }

    async fn refuse(mut self, status: &str) {
        self.begin(status).await;
    }

    async fn list(mut self, version: &str, items: &[Value]) {
        self.begin("200 OK").await;
        self.write(&list(version, items)).await;
    }

    async fn event(&mut self, r#type: &str, version: &str, mut object: Value) {
        object["metadata"]["resourceVersion"] = version.into();
        self.write(&format!("{}\n", json!({"type": r#type, "object": object}))).await;
    }
}

fn list(version: &str, items: &[Value]) -> String {
    json!({"metadata": {"resourceVersion": version}, "items": items}).to_string()
}

#[tokio::test(start_paused = true)]
async fn it_lists_with_the_selectors_of_kube_proxy_and_ends_with_its_receiver() {
    let (mut scene, url, sender) = Scene::new().await;
    let source = tokio::spawn(run(client(None, Some(&url)).unwrap(), "here".into(), sender));
    let mut calls = [scene.call().await, scene.call().await, scene.call().await];
    calls.sort_by(|a, b| a.head.cmp(&b.head));
    let labels = "!service.kubernetes.io/service-proxy-name,!service.kubernetes.io/headless";
    let expected = [
        ("/api/v1/nodes", None, Some("metadata.name=here")),
        ("/api/v1/services", Some(labels), Some("spec.clusterIP!=None")),
        ("/apis/discovery.k8s.io/v1/endpointslices", Some(labels), None),
    ];
    let mut watches = Vec::new();
    for (call, expected) in calls.into_iter().zip(expected) {
        let (labels, fields) = (call.parameter("labelSelector"), call.parameter("fieldSelector"));
        assert_eq!((call.target().0, labels.as_deref(), fields.as_deref()), expected);
        assert!(!scene.known.cluster.is_listed());
        call.list("1", &[]).await;
        watches.push(scene.watch_from("1").await);
    }
    assert!(scene.known.cluster.is_listed());
    drop(scene);
    source.await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_watch_resumes_after_its_last_change_or_bookmark() {
    let (mut scene, mut watch) = Scene::watching().await;
    watch.event("ADDED", "2", service("c", "")).await;
    watch.event("DELETED", "3", service("a", "spec: {ports: broken}")).await;
    watch.write(r#"{"type": "DELETED", "object": {"metad"#).await;
    drop(watch);
    scene.watch_from("3").await.event("BOOKMARK", "9", json!({})).await;
    scene.watch_from("9").await;
    assert_eq!((scene.served(), scene.failure()), ("bc".into(), "".into()));
}

#[tokio::test(start_paused = true)]
async fn a_bad_object_keeps_its_last_version_and_stops_no_other() {
    let (mut scene, mut watch) = Scene::watching().await;
    let bad = service("a", "spec: {ports: [{port: eighty}]}");
    watch.event("MODIFIED", "2", bad.clone()).await;
    drop(watch);
    scene.watch_from("2").await.event("ERROR", "", json!({"code": 410})).await;
    scene.relist(Some("2")).await.list("5", &[json!({"metadata": 7}), bad, service("c", "")]).await;
    scene.watch_from("5").await;
    assert_eq!((scene.served(), scene.failure()), ("ac".into(), "".into()));
}

#[tokio::test(start_paused = true)]
async fn what_was_deleted_during_an_outage_goes_only_after_a_whole_list() {
    let (mut scene, _) = Scene::watching().await;
    drop(scene.call().await);
    scene.call().await.refuse("410 Gone").await;
    assert!(scene.failure().contains("connection to the API server failed"), "{}", scene.failure());

    let mut cut = scene.relist(Some("1")).await;
    cut.begin("200 OK").await;
    let whole = list("7", &[service("c", ""), service("a", "")]);
    cut.write(&whole[..whole.len() - 80]).await;
    drop(cut);
    let retry = scene.relist(Some("1")).await;
    assert_eq!(scene.served(), "abc");

    retry.list("7", &[service("c", ""), service("a", "")]).await;
    scene.watch_from("7").await;
    scene.call().await;
    assert_eq!((scene.served(), scene.failure()), ("ac".into(), "".into()));
}

#[tokio::test(start_paused = true)]
async fn a_restored_server_or_a_garbled_watch_causes_a_list() {
    let causes = json!([{"reason": "ResourceVersionTooLarge"}]);
    let too_new = json!({"code": 504, "message": "Timeout", "details": {"causes": causes}});
    for (answer, since) in [
        (json!({"type": "ERROR", "object": too_new}), None),
        (json!({"type": 7}), Some("1")),
        (json!("<html>"), Some("1")),
    ] {
        let (mut scene, mut watch) = Scene::watching().await;
        watch.write(&answer.to_string()).await;
        drop(watch);
        scene.relist(since).await.refuse("410 Gone").await;
        scene.relist(None).await;
    }
}

#[tokio::test(start_paused = true)]
async fn too_many_requests_waits_as_long_as_it_is_told() {
    let mut scene = Scene::services().await;
    scene.call().await.refuse("429 Too Many Requests\r\nRetry-After: 20").await;
    let refused = Instant::now();
    scene.call().await;
    assert!(refused.elapsed() >= Duration::from_secs(20));
    assert_eq!(
        scene.failure(),
        "the watch of Services: the API server answered 429: Too Many Requests"
    );
}

#[tokio::test(start_paused = true)]
async fn pauses_grow_even_if_lists_succeed_and_shrink_after_a_steady_watch() {
    let mut scene = Scene::services().await;
    let started = Instant::now();
    for _ in 0..7 {
        scene.call().await.list("1", &[]).await;
        scene.call().await.refuse("410 Gone").await;
    }
    scene.call().await.list("1", &[]).await;
    // 0.2 s, doubled each time up to 30 s.
    assert!(started.elapsed() >= Duration::from_millis(25_400));

    let mut watch = scene.watch_from("1").await;
    time::sleep(Duration::from_secs(15)).await;
    watch.event("ERROR", "", json!({"code": 500})).await;
    let failed = Instant::now();
    scene.watch_from("1").await;
    assert!(failed.elapsed() < Duration::from_secs(10));
}

#[tokio::test(start_paused = true)]
async fn silence_is_noticed_before_and_during_an_answer() {
    let (mut scene, cut_off) = Scene::watching().await;
    let promised: u64 = cut_off.parameter("timeoutSeconds").unwrap().parse().unwrap();
    let started = Instant::now();
    let _unanswered = scene.call().await;
    assert!(started.elapsed().as_secs() > promised);
    assert_eq!(scene.failure(), "the watch of Services: the API server has stopped answering");
    scene.watch_from("1").await;
    scene.call().await;
    assert_eq!((scene.served(), scene.failure()), ("ab".into(), "".into()));
}

#[tokio::test(start_paused = true)]
async fn a_slow_list_is_read_as_it_comes() {
    let mut scene = Scene::services().await;
    let mut call = scene.call().await;
    call.begin("200 OK").await;
    let whole = list("1", &[service("a", ""), service("b", "")]);
    let (first, rest) = whole.split_at(whole.len() - 80);
    for (part, events) in [(first, 2), (rest, 3)] {
        call.write(part).await;
        time::sleep(Duration::from_secs(40)).await;
        assert_eq!(scene.events.len(), events);
    }
    drop(call);
    scene.watch_from("1").await;
    assert_eq!((scene.served(), scene.failure()), ("ab".into(), "".into()));
}

#[tokio::test(start_paused = true)]
async fn unauthorized_is_retried_with_the_rotated_token() {
    let folder = tempfile::tempdir().unwrap();
    let (kubeconfig, token) = (folder.path().join("kubeconfig"), folder.path().join("token"));
    let config = "{current-context: c, contexts: [{name: c, context: {cluster: c, user: u}}],
        clusters: [{name: c, cluster: {server: 'http://overridden.invalid'}}],
        users: [{name: u, user: {tokenFile: token}}]}";
    fs::write(&kubeconfig, config).unwrap();
    fs::write(&token, "old\n").unwrap();
    let (mut scene, url, sender) = Scene::new().await;
    let client = client(Some(&kubeconfig), Some(&url)).unwrap();
    tokio::spawn(Watcher::new(Resource::new(client, Kind::Node, "here"), sender).run());

    for (sent, next) in [("old", "new"), ("new", ""), ("new", "")] {
        let call = scene.call().await;
        assert!(call.head.contains(&format!("authorization: Bearer {sent}\r\n")), "{}", call.head);
        fs::write(&token, next).unwrap();
        call.refuse("401 Unauthorized").await;
    }
    assert!(scene.failure().contains("401: Unauthorized; check the agent's token"));
}
