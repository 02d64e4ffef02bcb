//! The agent's end: it admits a request, and answers it or passes it on.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use axum::{
    Router,
    body::{Body, Bytes},
    extract::{DefaultBodyLimit, State},
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::post,
};
use futures::stream;
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client, Config, api::ListParams};
use rustls::ServerConfig;
use tokio::{net::TcpListener, sync::mpsc, time::timeout};
use tokio_rustls::TlsAcceptor;

use super::{Frame, PATH, Request, command, review::Reviewer};
use crate::{config, http, problems::Problems, util::crypto};

const MAX_REQUEST_BYTES: usize = 16 * 1024;
const PATIENCE: Duration = Duration::from_secs(10);
/// The longest trace. A token is reviewed only at the start.
const LIFETIME: Duration = Duration::from_mins(61);

pub struct Listener {
    client: Client,
    reviewer: Reviewer,
    node_name: String,
    pin_dir: PathBuf,
    problems: Problems,
}

impl Listener {
    pub fn new(client: Client, config: &config::Config, problems: Problems) -> Self {
        Self {
            reviewer: Reviewer::new(client.clone(), &config.reader_namespace),
            client,
            node_name: config.node_name.clone(),
            pin_dir: config.dataplane.pins.pin_dir.clone(),
            problems,
        }
    }

    /// Returns only if it cannot start.
    pub async fn serve(self, socket: TcpListener) -> Result<()> {
        // The API server's proxy verifies no certificate, so any will do.
        let own = rcgen::generate_simple_self_signed([super::READER.to_owned()])?;
        let tls = ServerConfig::builder_with_provider(crypto::provider());
        let tls = tls.with_safe_default_protocol_versions()?.with_no_client_auth();
        let tls = tls.with_single_cert(vec![own.cert.into()], own.signing_key.into())?;
        let (acceptor, port) = (TlsAcceptor::from(Arc::new(tls)), socket.local_addr()?.port());
        let routes = Router::new()
            .route(PATH, post(async move |State(this), body| Self::answer(this, port, body).await))
            .layer(DefaultBodyLimit::max(MAX_REQUEST_BYTES))
            .with_state(Arc::new(self));
        http::accept(socket, |stream| {
            let (handshake, routes) = (timeout(PATIENCE, acceptor.accept(stream)), routes.clone());
            async {
                if let Ok(Ok(stream)) = handshake.await {
                    http::answer(stream, routes, LIFETIME).await;
                }
            }
        })
        .await;
        Ok(())
    }

    async fn answer(self: Arc<Self>, port: u16, body: Bytes) -> Response {
        let refusal =
            || (StatusCode::UNAUTHORIZED, "this takes the read-only role\n").into_response();
        let Ok(request) = serde_json::from_slice::<Request>(&body) else { return refusal() };
        match self.reviewer.admits(&request.token).await {
            Ok(true) => {}
            Ok(false) => return refusal(),
            Err(error) => {
                tracing::warn!("turning a reader away: {error:#}");
                return (StatusCode::SERVICE_UNAVAILABLE, "see the agent's log\n").into_response();
            }
        }
        if request.node == self.node_name {
            return self.run(request.words).into_response();
        }
        match self.forward(request, port).await {
            Ok(response) => response,
            Err(error) => {
                let lines =
                    [Frame::Err(format!("error: {error:#}")), Frame::End { succeeded: false }];
                Body::from_stream(stream::iter(lines.each_ref().map(encode))).into_response()
            }
        }
    }

    fn run(self: Arc<Self>, words: Vec<String>) -> Body {
        let (frames, mut queue) = mpsc::channel(64);
        tokio::spawn(async move {
            // The role does not reach the health port, which names the problems to others.
            let problems =
                words.first().filter(|it| *it == "status").map(|_| self.problems.by_name());
            for (work, cause) in problems.unwrap_or_default() {
                frames.send(Frame::Err(format!("Problem with {work}: {cause}"))).await?;
            }
            let outcome = command::run(&words, &self.pin_dir, &frames).await;
            if let Err(error) = &outcome {
                frames.send(Frame::Err(format!("error: {error:#}"))).await?;
            }
            frames.send(Frame::End { succeeded: outcome.unwrap_or(false) }).await
        });
        Body::from_stream(stream::poll_fn(move |context| {
            queue.poll_recv(context).map(|frame| frame.as_ref().map(encode))
        }))
    }

    /// The address comes from the API server, and the port is our own, so a request reaches nothing
    /// but another agent's listener.
    async fn forward(&self, request: Request, port: u16) -> Result<Response> {
        let name = request.node.escape_debug().to_string();
        ensure!(
            !request.is_forwarded,
            "the address of the node {name} leads to {}",
            self.node_name
        );
        let address = SocketAddr::new(self.address_of(&request.node).await?, port);
        let mut config = Config::new(format!("https://{address}").parse()?);
        // No authority knows the other agent's certificate.
        (config.accept_invalid_certs, config.root_cert) = (true, Some(Vec::new()));
        config.default_retry = false;
        let body = serde_json::to_vec(&Request { is_forwarded: true, ..request })?;
        let (client, request) =
            (Client::try_from(config)?, ::http::Request::post(PATH).body(body.into())?);
        let answer = async { anyhow::Ok(timeout(PATIENCE, client.send(request)).await??) };
        let answer = answer.await.with_context(|| {
            format!(
                "the node {} cannot reach {address}; open that port between nodes",
                self.node_name
            )
        })?;
        Ok((answer.status(), Body::new(answer.into_body())).into_response())
    }

    async fn address_of(&self, node: &str) -> Result<IpAddr> {
        let filter = ListParams::default().fields(&format!("metadata.name={node}")).match_any();
        let nodes =
            timeout(PATIENCE, Api::<Node>::all(self.client.clone()).list(&filter)).await??;
        let mut addresses =
            Vec::from_iter(nodes.into_iter().flat_map(|it| it.status?.addresses).flatten());
        addresses.sort_by_key(|it| it.type_ != "InternalIP");
        let ip = addresses.iter().find_map(|it| it.address.parse().ok());
        ip.with_context(|| format!("there is no node {node:?} with an address"))
    }
}

fn encode(frame: &Frame) -> serde_json::Result<String> {
    Ok(serde_json::to_string(frame)? + "\n")
}
