//! From a kubeconfig to a client's settings.
//!
//! kube's own loader reads the proxy variables by rules that are not Go's, and fails on values
//! that kube-proxy and kubectl take.

mod authority;
mod proxy;
pub mod transport;

use anyhow::{Context, Result};
use kube::{
    Config,
    config::{Cluster, ExecAuthCluster, Kubeconfig},
};
pub use proxy::{VARIABLES as PROXY_VARIABLES, from_environment as proxy_for};

/// The cluster of the current context.
pub fn cluster(file: &Kubeconfig) -> Result<&Cluster> {
    let name = &context(file)?.cluster;
    let named = file.clusters.iter().find(|it| it.name == *name);
    named.and_then(|it| it.cluster.as_ref()).with_context(|| format!("it has no cluster {name:?}"))
}

fn context(file: &Kubeconfig) -> Result<&kube::config::Context> {
    let name = file.current_context.as_ref().context("it has no current-context")?;
    let named = file.contexts.iter().find(|it| it.name == *name);
    named.and_then(|it| it.context.as_ref()).with_context(|| format!("it has no context {name:?}"))
}

/// `server` overrides the cluster's address.
pub fn settings(file: &Kubeconfig, server: Option<String>) -> Result<Config> {
    let mut cluster = cluster(file)?.clone();
    cluster.server = server.or(cluster.server);
    let server = cluster.server.as_ref().context("its cluster has no server")?;
    let mut config =
        Config::new(server.parse().with_context(|| format!("{server:?} is not a URL"))?);

    let described = ExecAuthCluster::try_from(&cluster)?;
    if let Some(bundle) = &described.certificate_authority_data {
        let certificates = authority::certificates(bundle);
        config.root_cert = Some(certificates.context("cannot read its certificate authority")?);
    }
    // The file is read again for each connection, which follows its rotation.
    let file_counts = cluster.certificate_authority_data.is_none();
    config.root_cert_file = cluster.certificate_authority.filter(|_| file_counts).map(Into::into);
    config.accept_invalid_certs = cluster.insecure_skip_tls_verify.unwrap_or(false);
    config.disable_compression = cluster.disable_compression.unwrap_or(false);
    config.tls_server_name = cluster.tls_server_name;
    config.proxy_url = match cluster.proxy_url.filter(|url| !url.is_empty()) {
        Some(url) => Some(url.parse().context("its proxy-url is not a URL")?),
        None => proxy_for(&config.cluster_url)?,
    };

    let user = context(file)?.user.as_ref();
    let named = file.auth_infos.iter().find(|it| Some(&it.name) == user);
    config.auth_info = named.and_then(|it| it.auth_info.clone()).unwrap_or_default();
    if let Some(plugin) = config.auth_info.exec.as_mut().filter(|it| it.provide_cluster_info) {
        plugin.cluster = Some(described);
    }
    Ok(config)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_authority_in_a_file_is_read_again_unless_data_overrides_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, pem::encode(&pem::Pem::new("CERTIFICATE", [1, 2]))).unwrap();
        let with = |more: &str| {
            let cluster =
                format!("server: 'https://[::1]', certificate-authority: {:?}", file.path());
            let text = format!(
                "{{current-context: a, contexts: [{{name: a, context: {{cluster: b}}}}], \
                  clusters: [{{name: b, cluster: {{{cluster}, {more}}}}}]}}"
            );
            settings(&Kubeconfig::from_yaml(&text).unwrap(), None).unwrap()
        };
        assert_eq!(with("").root_cert, Some(vec![vec![1, 2]]));
        assert_eq!(with("").root_cert_file.as_deref(), Some(file.path()));
        assert_eq!(with("certificate-authority-data: Cg==").root_cert_file, None);
    }
}
