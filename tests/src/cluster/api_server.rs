//! A real etcd and kube-apiserver, on the router.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex},
    time::Duration,
};

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use ureq::{
    Agent,
    http::Request,
    tls::{TlsConfig, TlsProvider},
};

use crate::{
    Daemon, Family, Host, PATIENCE, addresses::SERVICE_RANGE, eventually, kubernetes_binary,
};

const PORT: u16 = 6443;
const ETCD: &str = "http://127.0.0.1:2379";

const AUDIT_LOG: &str = "/run/audit.log";
const AUDIT_POLICY: &str = "
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [ResponseStarted, ResponseComplete]
rules: [{level: Metadata, users: ['system:kube-proxy']}]";

/// A request that a node's proxy has made.
pub struct ProxyRequest {
    pub source: IpAddr,
    /// After how long the server was asked to end it, if it is a watch.
    pub watch: Option<Duration>,
}

pub struct ApiServer {
    server: Mutex<Daemon>,
    _etcd: Daemon,
    host: Arc<Host>,
    client: Agent,
}

impl ApiServer {
    /// May do anything.
    pub const ADMIN_TOKEN: &str = "admin";
    /// Has kube-proxy's built-in role and no more.
    pub const PROXY_TOKEN: &str = "proxy";

    /// Returns before the server is ready.
    pub(crate) fn spawn(host: Arc<Host>) -> Self {
        let (admin, proxy) = (Self::ADMIN_TOKEN, Self::PROXY_TOKEN);
        let tokens = format!("{admin},admin,1,system:masters\n{proxy},system:kube-proxy,2\n");
        host.write("/run/tokens.csv", tokens);
        host.write("/run/audit.yaml", AUDIT_POLICY);
        host.sh("openssl ecparam -name prime256v1 -genkey -noout -out /run/accounts.key");
        let mut etcd = host.command(kubernetes_binary("etcd"));
        etcd.args(["--data-dir=/run/etcd", "--logger=zap", "--log-level=error"]);
        etcd.args(["--listen-client-urls", ETCD, "--advertise-client-urls", ETCD]);
        let etcd = Daemon::spawn("etcd", &mut etcd).terse();

        #[expect(deprecated, reason = "ring compiles quickly, and the lab has no secret to keep")]
        let crypto = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .provider(TlsProvider::Rustls)
            .unversioned_rustls_crypto_provider(crypto.into())
            .disable_verification(true);
        let client = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(None)
            .http_status_as_error(false)
            .max_idle_connections_per_host(10)
            .timeout_recv_response(Some(PATIENCE));
        Self {
            server: spawn_server(&host).into(),
            _etcd: etcd,
            host,
            client: client.build().into(),
        }
    }

    pub fn address(&self) -> SocketAddr {
        self.host.ips().at(Family::V4, PORT)
    }

    /// The client works in the router's network namespace.
    pub(crate) fn client(&self) -> Agent {
        self.client.clone()
    }

    /// A kubeconfig for the server at `address`, which may be a relay in front of the real one.
    pub fn kubeconfig(address: SocketAddr, token: &str) -> String {
        let cluster =
            json!({ "server": format!("https://{address}"), "insecure-skip-tls-verify": true });
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "clusters": [{ "name": "lab", "cluster": cluster }],
            "users": [{ "name": "lab", "user": { "token": token } }],
            "contexts": [{ "name": "lab", "context": { "cluster": "lab", "user": "lab" } }],
        })
        .to_string()
    }

    /// Kills the server. etcd keeps the objects.
    pub fn kill(&self) {
        self.server.lock().unwrap().end(Signal::SIGKILL);
    }

    pub fn signal(&self, signal: Signal) {
        self.server.lock().unwrap().signal(signal);
    }

    /// In the order in which they came.
    pub fn proxy_requests(&self) -> Vec<ProxyRequest> {
        let request = |event: Value| {
            let seconds = event["requestURI"].as_str()?.split_once("timeoutSeconds=");
            let seconds = seconds.and_then(|(_, rest)| rest.split('&').next()?.parse().ok());
            let source = event["sourceIPs"][0].as_str()?.parse().ok()?;
            Some(ProxyRequest { source, watch: seconds.map(Duration::from_secs) })
        };
        let log = fs::read_to_string(self.host.path(AUDIT_LOG)).expect("reading the audit log");
        log.lines().filter_map(|line| request(serde_json::from_str(line).ok()?)).collect()
    }

    pub fn restart(&self) {
        self.kill();
        *self.server.lock().unwrap() = spawn_server(&self.host);
        self.wait_until_ready();
    }

    pub(crate) fn wait_until_ready(&self) {
        eventually("the API server", || {
            self.server.lock().unwrap().assert_running();
            self.request("GET", "/readyz", None)?;
            self.request("GET", "/api/v1/namespaces/default/services/kubernetes", None)
        });
    }

    /// Sends a request as the administrator. Any status but a success is an error.
    pub fn request(
        &self,
        method: &str,
        path: &str,
        body: Option<&Value>,
    ) -> anyhow::Result<String> {
        let format = if method == "PATCH" { "merge-patch+json" } else { "json" };
        let request = Request::builder()
            .method(method)
            .uri(format!("https://{}{path}", self.address()))
            .header("Authorization", format!("Bearer {}", Self::ADMIN_TOKEN))
            .header("Content-Type", format!("application/{format}"))
            .body(body.map(Value::to_string).unwrap_or_default())?;
        let mut response = self.host.in_netns(|| self.client.run(request))?;
        let text = response.body_mut().with_config().read_to_string()?;
        let status = response.status();
        anyhow::ensure!(status.is_success(), "{method} {path}: {status}: {text}");
        Ok(text)
    }
}

fn spawn_server(host: &Host) -> Daemon {
    let mut server = host.command(kubernetes_binary("kube-apiserver"));
    server.args([
        &format!("--etcd-servers={ETCD}"),
        &format!("--advertise-address={}", host.ip(Family::V4)),
        &format!("--secure-port={PORT}"),
        &format!("--service-cluster-ip-range={SERVICE_RANGE}"),
        &format!("--audit-log-path={AUDIT_LOG}"),
        "--audit-policy-file=/run/audit.yaml",
        "--cert-dir=/run/certificates",
        "--token-auth-file=/run/tokens.csv",
        "--authorization-mode=RBAC",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--service-account-key-file=/run/accounts.key",
        "--service-account-signing-key-file=/run/accounts.key",
        "--allow-privileged",
        "--kubelet-preferred-address-types=InternalIP",
        "--enable-priority-and-fairness=false",
    ]);
    Daemon::spawn("kube-apiserver", &mut server).terse()
}
