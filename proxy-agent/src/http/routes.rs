//! The paths of the health port and of the metrics port.

use std::sync::Arc;

use axum::{
    Router,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
    routing::any,
};
use serde::Serialize;

use super::Health;
use crate::metrics::{Format, Metrics, Probe};

const PLAIN: &str = "text/plain; charset=utf-8";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const CLASSIC_METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";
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
    let scrape = async move |headers: HeaderMap| {
        let (format, content_type) = negotiate(&headers);
        match metrics.scrape(format).await {
            Ok(text) => respond(StatusCode::OK, content_type, text),
            Err(error) => respond(StatusCode::INTERNAL_SERVER_ERROR, PLAIN, format!("{error:#}\n")),
        }
    };
    let configz = Arc::new(configz);
    Router::new()
        .route("/metrics", any(scrape))
        .route("/healthz", any(async || respond(StatusCode::OK, PLAIN, "ok".into())))
        .route("/proxyMode", any(async || respond(StatusCode::OK, PLAIN, PROXY_MODE.into())))
        .route("/configz", any(async move || json(StatusCode::OK, &configz)))
        .fallback(not_found)
}

/// OpenMetrics only for a client that asks for it, and likes plain text no better.
fn negotiate(headers: &HeaderMap) -> (Format, &'static str) {
    let quality = |wanted: &str| {
        let values = headers.get_all(header::ACCEPT).iter().filter_map(|it| it.to_str().ok());
        let offers = values.flat_map(|value| value.split(',')).filter_map(|offer| {
            let mut parts = offer.split(';').map(str::trim);
            parts.next().filter(|kind| kind.eq_ignore_ascii_case(wanted))?;
            parts.find_map(|part| part.strip_prefix("q=")).map_or(Some(1.0), |it| it.parse().ok())
        });
        offers.fold(0.0, f32::max)
    };
    let open_metrics = quality("application/openmetrics-text");
    match open_metrics > 0.0 && open_metrics >= quality("text/plain") {
        true => (Format::OpenMetrics, OPEN_METRICS),
        false => (Format::Classic, CLASSIC_METRICS),
    }
}

fn liveness(health: &Health, metrics: &Metrics, probe: Probe) -> Response {
    let mut body = health.liveness();
    if probe == Probe::Livez {
        body.node_eligible = None;
    }
    let status = verdict(body.healthy && body.node_eligible != Some(false));
    if status.is_success() {
        // Old probes go by this field, and must not take an idle proxy for a stale one.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_format_of_metrics_is_the_one_that_the_client_prefers() {
        for (accept, format) in [
            ("*/*", Format::Classic),
            ("text/plain;version=0.0.4;q=1,*/*;q=0.1", Format::Classic),
            ("application/openmetrics-text;q=0", Format::Classic),
            ("text/plain;q=0.6, application/openmetrics-text;q=0.5", Format::Classic),
            (
                "application/openmetrics-text;version=1.0.0;q=0.5,text/plain;q=0.3",
                Format::OpenMetrics,
            ),
        ] {
            let headers = HeaderMap::from_iter([(header::ACCEPT, accept.parse().unwrap())]);
            assert_eq!(negotiate(&headers).0, format, "{accept}");
        }
    }
}
