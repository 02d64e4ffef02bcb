//! What would leave an installation without pods, and what must not.

use tests::{ApiServer, Lab, Proxy, addresses::SERVICE_RANGE, eventually};

use super::Fleet;

const BASELINE: &str = "kubectl label namespace kube-system pod-security.kubernetes.io/enforce";

#[test]
fn the_installer_names_what_would_keep_its_pods_from_working() {
    Fleet::run(1, |fleet| {
        let set_master = |url: &str| {
            let patch = format!(
                r#"[{{"op":"replace","path":"/spec/template/spec/containers/0/command/1","value":"--master={url}"}}]"#
            );
            fleet.succeed(&format!(
                "kubectl -n kube-system patch ds/kube-proxy --type=json -p '{patch}'"
            ));
        };
        for url in
            [&format!("https://{}", SERVICE_RANGE.nth(1).v4), "https://kubernetes.default.svc"]
        {
            set_master(url);
            fleet.assert_refused("proxy-agent install", "is the Service `kubernetes`");
        }
        set_master("https://192.0.2.1");

        fleet.succeed(&format!("{BASELINE}=baseline"));
        eventually("Pod Security to be in force", || {
            let pod = "kubectl -n kube-system run a --image=a --privileged --dry-run=server";
            fleet.attempt(pod).err().ok_or("it is not")
        });
        for command in ["install", "install --hardened", "migrate"] {
            fleet.assert_refused(&format!("proxy-agent {command}"), "violates PodSecurity");
        }
        assert!(!fleet.succeed("kubectl get all,sa,cm -A").contains("kube-ebpf-proxy"));

        fleet.succeed(&format!("{BASELINE}-"));
        eventually("the installation", || {
            fleet.attempt("proxy-agent install --image-pull-secret mine")
        });
        let secrets = "kubectl -n kube-system get ds/kube-ebpf-proxy -o jsonpath={..imagePullSecrets[*].name}";
        assert_eq!(fleet.succeed(secrets), "mine");
    });
}

#[test]
fn a_self_signed_certificate_of_the_api_server_is_accepted_as_by_kubectl() {
    let lab = Lab::builder().nodes(1).api_server().no_proxy().start();
    let (node, server) = (&lab.nodes()[0], lab.api_server());
    let certificate = lab.router().sh(&format!(
        "cd /run/certificates
         openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=api \
           -addext subjectAltName=IP:{} -keyout apiserver.key -out apiserver.crt 2>/dev/null
         cat apiserver.crt",
        server.address().ip()
    ));
    server.restart();
    node.write("/run/ca.crt", certificate);
    let insecure = ApiServer::kubeconfig(server.address(), ApiServer::ADMIN_TOKEN);
    let verifying = insecure
        .replace(r#""insecure-skip-tls-verify":true"#, r#""certificate-authority":"/run/ca.crt""#);
    assert_ne!(verifying, insecure);
    node.write("/run/verifying.conf", verifying);
    node.start(&Proxy::agent().flag("--kubeconfig=/run/verifying.conf"));
    assert!(
        node.inspect("install --print-manifest --kubeconfig=/run/verifying.conf")
            .contains("DaemonSet")
    );
}
