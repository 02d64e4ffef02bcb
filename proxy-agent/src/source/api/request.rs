//! List and watch requests, and the ways in which they fail.

use std::{error::Error, fmt, time::Duration};

use bytes::{Buf, Bytes};
use http::{Request, StatusCode, Version, header};
use http_body_util::{BodyExt, Limited};
use kube::{Client, client::Body};
use serde::Deserialize;
use tokio::time::timeout;

use super::{
    backoff::jittered,
    split::{MAX_OBJECT_BYTES, Splitter},
    table,
};
use crate::{
    model::{Kind, decode::LABEL_SELECTOR},
    util::printable::Printable,
};

/// The server is asked to end a watch after this long, or up to half as long again.
const WATCH_LENGTH: Duration = Duration::from_secs(400);
/// HTTP/1 has no pings, so only a short watch tells a quiet cluster from a connection that was cut.
const WATCH_LENGTH_WITHOUT_PINGS: Duration = Duration::from_secs(40);
/// How long the server may take over a list, by its own default.
const LIST_LENGTH: Duration = Duration::from_secs(60);
/// How long we still wait after a watch or a list should have ended.
const GRACE: Duration = Duration::from_secs(10);
/// A server accepts a watch at once, but may first keep it in a queue for 15 s.
const WATCH_ANSWER: Duration = Duration::from_secs(20);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);

/// A point in the cluster's history.
#[derive(Deserialize)]
pub struct ResourceVersion(pub String);

/// How recent a list must be. The server answers the first two from its cache.
pub enum Freshness {
    Any,
    /// A list must not go back in time, as another server's cache could.
    NotOlderThan(ResourceVersion),
    Latest,
}

/// The objects of one kind that a proxy selects.
pub struct Resource {
    client: Client,
    pub kind: Kind,
    url: String,
    media_type: &'static str,
    /// The HTTP version of the last response.
    version: Version,
}

impl Resource {
    pub fn new(client: Client, kind: Kind, node_name: &str) -> Self {
        let labels = parameter("labelSelector", LABEL_SELECTOR);
        let fields = |selector: &str| parameter("fieldSelector", selector);
        let url = match kind {
            Kind::Node => {
                format!("/api/v1/nodes?{}", fields(&format!("metadata.name={node_name}")))
            }
            Kind::Peer => format!("/api/v1/nodes?{}", fields("")),
            Kind::EndpointSlice => format!("/apis/discovery.k8s.io/v1/endpointslices?{labels}"),
            Kind::Service => {
                format!("/api/v1/services?{labels}&{}", fields("spec.clusterIP!=None"))
            }
        };
        Self { client, kind, url, media_type: "application/json", version: Version::HTTP_11 }
    }

    pub fn in_table(self) -> Self {
        Self { url: self.url + "&includeObject=None", media_type: table::MEDIA_TYPE, ..self }
    }

    pub fn is_table(&self) -> bool {
        self.media_type == table::MEDIA_TYPE
    }

    /// Lists in one response, which is quicker than pages and, unlike a watch's initial events,
    /// works on every server.
    pub async fn list(&mut self, freshness: &Freshness) -> Result<Objects, Failure> {
        let query = match freshness {
            Freshness::Any => "&resourceVersion=0".into(),
            Freshness::NotOlderThan(version) => {
                format!("&{}", parameter("resourceVersion", &version.0))
            }
            Freshness::Latest => String::new(),
        };
        self.get(&query, Splitter::list(), LIST_LENGTH + GRACE, LIST_LENGTH + GRACE).await
    }

    pub async fn watch(&mut self, after: &ResourceVersion) -> Result<Objects, Failure> {
        let has_pings = self.version == Version::HTTP_2;
        let length = jittered(if has_pings { WATCH_LENGTH } else { WATCH_LENGTH_WITHOUT_PINGS });
        let query = format!(
            "&watch=true&allowWatchBookmarks=true&timeoutSeconds={}&{}",
            length.as_secs(),
            parameter("resourceVersion", &after.0),
        );
        self.get(&query, Splitter::watch(), WATCH_ANSWER, length + GRACE).await
    }

    /// Waits up to `answer` for the response to begin, and then up to `patience` for each part.
    async fn get(
        &mut self,
        query: &str,
        splitter: Splitter,
        answer: Duration,
        patience: Duration,
    ) -> Result<Objects, Failure> {
        let request = Request::get(format!("{}{query}", self.url))
            .header(header::ACCEPT, self.media_type)
            .header(header::USER_AGENT, concat!("kube-ebpf-proxy/", env!("CARGO_PKG_VERSION")))
            .body(Body::empty())
            .map_err(Failure::transport)?;
        let response = within(answer, self.client.send(request)).await?;
        let (head, body) = response.map_err(Failure::transport)?.into_parts();
        self.version = head.version;
        if head.status == StatusCode::OK {
            return Ok(Objects { body, chunk: Bytes::new(), splitter, patience });
        }

        let body = within(GRACE, Limited::new(body, 64 << 10).collect()).await;
        let body = body.ok().and_then(Result::ok).unwrap_or_default().to_bytes();
        let mut status: Status = serde_json::from_slice(&body).unwrap_or_default();
        status.code = head.status.as_u16();
        let seconds = head.headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok());
        if let Some(seconds) = seconds.and_then(|seconds| seconds.parse().ok()) {
            status.details.retry_after_seconds = seconds;
        }
        Err(Failure::Refused(status))
    }
}

fn parameter(name: &str, value: &str) -> String {
    form_urlencoded::Serializer::new(String::new()).append_pair(name, value).finish()
}

async fn within<T>(patience: Duration, future: impl Future<Output = T>) -> Result<T, Failure> {
    timeout(patience, future).await.map_err(|_| Failure::Silent)
}

/// The objects of a response, as they arrive.
pub struct Objects {
    body: Body,
    chunk: Bytes,
    splitter: Splitter,
    patience: Duration,
}

impl Objects {
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>, Failure> {
        loop {
            let mut rest = &self.chunk[..];
            let object = self.splitter.next(&mut rest);
            self.chunk.advance(self.chunk.len() - rest.len());
            if object.is_some() {
                return Ok(object);
            }
            if self.splitter.buffered() > MAX_OBJECT_BYTES {
                let limit = MAX_OBJECT_BYTES >> 20;
                return Err(Failure::garbled(format!("an object is larger than {limit} MiB")));
            }
            let Some(frame) = within(self.patience, self.body.frame()).await? else {
                return Ok(None);
            };
            self.chunk = frame.map_err(Failure::transport)?.into_data().unwrap_or_default();
        }
    }

    /// The text around the objects.
    pub fn outer(&self) -> &[u8] {
        self.splitter.outer()
    }
}

pub enum Failure {
    Transport(String),
    Silent,
    Garbled(String),
    Refused(Status),
}

/// The API server's account of an error.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Status {
    code: u16,
    message: String,
    details: Details,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Details {
    retry_after_seconds: u64,
    causes: Vec<Cause>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Cause {
    reason: String,
}

impl Failure {
    fn transport(error: impl Error + 'static) -> Self {
        let chain = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
        if chain.clone().filter_map(|it| it.downcast_ref()).any(hyper::Error::is_timeout) {
            return Self::Silent;
        }
        Self::Transport(chain.last().unwrap_or(&error).to_string())
    }

    pub fn garbled(cause: impl fmt::Display) -> Self {
        Self::Garbled(cause.to_string())
    }

    /// Whether the server no longer has, or after a restore never had, the version asked for.
    pub fn is_version_lost(&self) -> bool {
        self.is_version_ahead()
            || matches!(self, Self::Refused(status) if status.code == StatusCode::GONE)
    }

    pub fn is_version_ahead(&self) -> bool {
        let Self::Refused(Status { details, .. }) = self else { return false };
        details.causes.iter().any(|cause| cause.reason == "ResourceVersionTooLarge")
    }

    /// The pause that the server asked for.
    pub fn retry_after(&self) -> Duration {
        let Self::Refused(status) = self else { return Duration::ZERO };
        Duration::from_secs(status.details.retry_after_seconds).min(MAX_RETRY_AFTER)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Transport(cause) => {
                write!(f, "the connection to the API server failed: {}", Printable(cause))
            }
            Self::Silent => f.write_str("the API server has stopped answering"),
            Self::Garbled(cause) => {
                write!(f, "the API server's answer is unreadable: {}", Printable(cause))
            }
            Self::Refused(Status { code, message, .. }) => {
                let reason = StatusCode::from_u16(*code).ok().and_then(|it| it.canonical_reason());
                let message = if message.is_empty() { reason.unwrap_or_default() } else { message };
                let remedy = match code {
                    401 => "; check the agent's token or client certificate",
                    403 => "; grant the agent the ClusterRole system:node-proxier",
                    _ => "",
                };
                write!(f, "the API server answered {code}: {}{remedy}", Printable(message))
            }
        }
    }
}
