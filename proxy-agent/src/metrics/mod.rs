//! Prometheus metrics: kube-proxy's, the process's, and the dataplane's own.

mod backends;
mod dataplane;
mod kube_proxy;
mod problems;
mod process;
#[cfg(test)]
mod tests;

use std::{fmt, path::Path, sync::Arc};

use anyhow::Result;
use prometheus_client::{
    encoding::{DescriptorEncoder, EncodeLabelSet, EncodeMetric, prometheus_text, text},
    metrics::{
        MetricType,
        counter::{ConstCounter, Counter},
    },
    registry::Registry,
};
use proxy_common::{base::net::Family, service::ServiceLabel};
use tokio::{sync::Mutex, task};

pub use self::kube_proxy::{KubeProxyMetrics, Probe, SyncKind};
use crate::problems::Problems;

const PREFIX: &str = "kube_ebpf_proxy";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    OpenMetrics,
    /// Prometheus's text format 0.0.4, in which kube-proxy answers.
    Classic,
}

pub struct Metrics {
    pub kube_proxy: KubeProxyMetrics,
    pub flow_log_omitted: Counter,
    /// Locked for a whole scrape, so that many requests cannot occupy many threads.
    registry: Arc<Mutex<Registry>>,
}

impl Metrics {
    pub fn new(families: &[Family], pin_dir: &Path, problems: Problems) -> Self {
        let mut registry = Registry::default();
        let familiar = registry.sub_registry_with_prefix("kubeproxy");
        let kube_proxy = KubeProxyMetrics::new(families, familiar);
        familiar
            .register_collector(Box::new(dataplane::StaleFlows(pin_dir.into(), families.into())));
        registry.register_collector(Box::new(process::Process::new()));
        let own = registry.sub_registry_with_prefix(PREFIX);
        own.register_collector(Box::new(problems));
        own.register_collector(Box::new(dataplane::PinnedMaps(pin_dir.into())));
        own.register_collector(Box::new(backends::Backends(pin_dir.into())));
        let flow_log_omitted = Counter::default();
        own.register(
            "flow_log_omitted",
            "Events that the flow log has left out",
            flow_log_omitted.clone(),
        );
        Self { kube_proxy, flow_log_omitted, registry: Arc::new(Mutex::new(registry)) }
    }

    /// Reads the kernel's counters, and returns everything as text.
    pub async fn scrape(&self, format: Format) -> Result<String> {
        let registry = self.registry.clone().lock_owned().await;
        let encode = move || {
            let mut page = String::new();
            match format {
                Format::OpenMetrics => text::encode(&mut page, &registry)?,
                Format::Classic => prometheus_text::encode(&mut page, &registry)?,
            }
            Ok(page)
        };
        task::spawn_blocking(encode).await?
    }
}

/// Names and values of labels.
type Labels<const N: usize> = [(&'static str, String); N];

fn encode_counters(
    encoder: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    counts: impl IntoIterator<Item = (impl EncodeLabelSet, u64)>,
) -> fmt::Result {
    let mut family = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
    let mut counts = counts.into_iter();
    counts.try_for_each(|(labels, count)| {
        ConstCounter::new(count).encode(family.encode_family(&labels)?)
    })
}

fn service_labels(service: &ServiceLabel) -> Labels<3> {
    // Prometheus gives `namespace` and `service` to the scraped pod.
    let labels = [
        ("service_namespace", service.namespace),
        ("service_name", service.name),
        ("port_name", service.port_name),
    ];
    labels.map(|(key, text)| (key, String::from_utf8_lossy(text.as_bytes()).into()))
}
