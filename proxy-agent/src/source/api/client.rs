//! Finds the API server and the credentials for it.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use http::{HeaderValue, Request, header::AUTHORIZATION};
use kube::{Client, Config, client::Body, config::Kubeconfig};
use tower::util::MapRequestLayer;

use crate::kubeconfig::{self, transport};

/// A client for the kubeconfig's cluster, or else for the cluster that this pod runs in. `master`
/// overrides the server's address. The client makes no retries of its own.
pub fn client(kubeconfig: Option<&Path>, master: Option<&str>) -> Result<Client> {
    let master = master.map(|url| match url.contains("://") {
        true => url.to_owned(),
        false => format!("https://{url}"),
    });
    let mut config = match (kubeconfig, master) {
        (Some(path), master) => from_kubeconfig(path, master)
            .with_context(|| format!("cannot use the kubeconfig {}", path.display()))?,
        (None, Some(master)) => from_master(&master)?,
        (None, None) => Config::incluster().context(
            "no API server to follow: outside a pod, pass --kubeconfig, --master or --manifests",
        )?,
    };
    if kubeconfig.is_none() {
        config.proxy_url = kubeconfig::proxy_for(&config.cluster_url)?;
    }
    // Hidden retries would keep failures from the health check, and multiply the backoff.
    config.default_retry = false;

    let mut token_file = None;
    if let Some(path) = config.auth_info.token_file.take() {
        match TokenFile::open(path.into()) {
            Ok(file) => (token_file, config.auth_info.token) = (Some(file), None),
            Err(error) if config.auth_info.token.is_none() => return Err(error),
            Err(_) => {}
        }
    }
    let authorize = MapRequestLayer::new(move |mut request: Request<Body>| {
        if let Some(file) = &mut token_file {
            request.headers_mut().insert(AUTHORIZATION, file.header());
        }
        request
    });
    let builder = transport::builder(config).context("cannot set up the API client")?;
    Ok(builder.with_layer(&authorize).build())
}

fn from_kubeconfig(path: &Path, master: Option<String>) -> Result<Config> {
    kubeconfig::settings(&Kubeconfig::read_from(path)?, master)
}

fn from_master(master: &str) -> Result<Config> {
    let cluster_url =
        master.parse().with_context(|| format!("--master {master:?} is not a URL"))?;
    Ok(match Config::incluster() {
        // The pod's token never travels in the clear.
        Ok(mut config) if master.starts_with("https://") => {
            config.cluster_url = cluster_url;
            config
        }
        _ => Config::new(cluster_url),
    })
}

/// A token that is read for every request. kube would send a replaced token for another minute,
/// and refuses a file that ends in a newline.
#[derive(Clone)]
struct TokenFile {
    path: PathBuf,
    last: HeaderValue,
}

impl TokenFile {
    fn open(path: PathBuf) -> Result<Self> {
        let last = Self::read(&path)
            .with_context(|| format!("cannot read the token file {}", path.display()))?;
        Ok(Self { path, last })
    }

    fn read(path: &Path) -> Result<HeaderValue> {
        let token = fs::read_to_string(path)?;
        anyhow::ensure!(!token.trim().is_empty(), "it is empty");
        let mut header = HeaderValue::try_from(format!("Bearer {}", token.trim()))?;
        header.set_sensitive(true);
        Ok(header)
    }

    /// While the file is missing or half written, the last token serves.
    fn header(&mut self) -> HeaderValue {
        if let Ok(header) = Self::read(&self.path) {
            self.last = header;
        }
        self.last.clone()
    }
}
