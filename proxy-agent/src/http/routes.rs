//! The paths of the health port and of the metrics port.

use std::sync::Arc;

use axum::{
    Router,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::any,
};
use serde::Serialize;

use super::Health;
use crate::metrics::{Metrics, Probe};

const PLAIN: &str = "text/plain; charset=utf-8";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
pub(super) const JSON: &str = "application/json";

/// Tests of Kubernetes take `iptables` as a promise of iptables rules.
const PROXY_MODE: &str = "ebpf";

pub fn health_routes(health: Health, metrics: Arc<Metrics>) -> Router {
    let probe = |probe| {
        let (health, metrics) = (health.clone(), metrics.clone());
        any(async move || liveness(&health, &metrics, probe))
    };
    readiness_routes(health.clone())
        .route("/healthz", probe(Probe::Healthz))
        .route("/livez", probe(Probe::Livez))
}

pub fn readiness_routes(health: Health) -> Router {
    let readyz = async move || {
        let readiness = health.readiness();
        json(verdict(readiness.ready), &readiness)
    };
    Router::new().route("/readyz", any(readyz)).fallback(not_found)
}

pub fn metrics_routes(metrics: Arc<Metrics>, configz: serde_json::Value) -> Router {
    let scrape = async move || match metrics.scrape().await {
        Ok(text) => respond(StatusCode::OK, OPEN_METRICS, text),
        Err(error) => respond(StatusCode::INTERNAL_SERVER_ERROR, PLAIN, format!("{error:#}\n")),
    };
    let configz = Arc::new(configz);
    Router::new()
        .route("/metrics", any(scrape))
        .route("/healthz", any(async || respond(StatusCode::OK, PLAIN, "ok".into())))
        .route("/proxyMode", any(async || respond(StatusCode::OK, PLAIN, PROXY_MODE.into())))
        .route("/configz", any(async move || json(StatusCode::OK, &configz)))
        .fallback(not_found)
}

fn liveness(health: &Health, metrics: &Metrics, probe: Probe) -> Response {
    let mut body = health.liveness();
    if probe == Probe::Livez {
        body.node_eligible = None;
    }
    let status = verdict(body.healthy && body.node_eligible != Some(false));
    if status.is_success() {
        // Old probes judge by this field, and an idle proxy is not a stale one.
        body.last_updated = body.current_time;
    }
    metrics.kube_proxy.count_probe(probe, status.as_u16());
    json(status, &body)
}

async fn not_found() -> Response {
    respond(StatusCode::NOT_FOUND, PLAIN, "404 page not found\n".into())
}

pub(super) fn verdict(good: bool) -> StatusCode {
    if good { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

fn json(status: StatusCode, body: &impl Serialize) -> Response {
    respond(status, JSON, serde_json::to_string(body).unwrap_or_default())
}

pub(super) fn respond(status: StatusCode, content_type: &'static str, body: String) -> Response {
    let headers =
        [(header::CONTENT_TYPE, content_type), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    (status, headers, body).into_response()
}
