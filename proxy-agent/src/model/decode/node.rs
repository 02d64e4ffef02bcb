//! A Node on the wire.

use std::sync::Arc;

use serde::Deserialize;

use super::{Flaw, Metadata, Wire, address, each, nullable};
use crate::model::{self, Object};

const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";

#[derive(Default, Deserialize)]
#[serde(default, expecting = "a map")]
pub struct Node {
    metadata: Metadata,
    #[serde(deserialize_with = "nullable")]
    spec: Spec,
    #[serde(deserialize_with = "nullable")]
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "a map")]
struct Spec {
    #[serde(rename = "podCIDR")]
    pod_cidr: Option<String>,
    #[serde(rename = "podCIDRs", deserialize_with = "nullable")]
    pod_cidrs: Vec<String>,
    #[serde(deserialize_with = "nullable")]
    taints: Vec<Taint>,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "a map")]
struct Taint {
    key: String,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "a map")]
struct Status {
    #[serde(deserialize_with = "nullable")]
    addresses: Vec<Address>,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "a map")]
struct Address {
    r#type: String,
    address: String,
}

impl Wire for Node {
    fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    fn convert(self, skipped: &mut Vec<Flaw>) -> Result<Option<Object>, Flaw> {
        let Self { metadata, mut spec, status } = self;
        let mut ips = Vec::new();
        for wanted in ["InternalIP", "ExternalIP"] {
            ips.extend(each("status.addresses", &status.addresses, skipped, |entry| {
                (entry.r#type == wanted).then(|| address::ip(&entry.address)).transpose()
            }));
        }
        ips.dedup_by_key(|ip| ip.is_ipv4());
        ips.truncate(2);
        if spec.pod_cidrs.is_empty() {
            spec.pod_cidrs.extend(spec.pod_cidr.filter(|cidr| !cidr.is_empty()));
        }
        let tainted = spec.taints.iter().any(|taint| taint.key == AUTOSCALER_TAINT);
        Ok(Some(Object::Node(Arc::new(model::Node {
            ips,
            pod_cidrs: each("spec.podCIDRs", &spec.pod_cidrs, skipped, |cidr| {
                address::cidr(cidr).map(Some)
            }),
            zone: metadata.labels.zone.filter(|zone| !zone.is_empty()),
            eligible: metadata.deletion_timestamp.is_none() && !tainted,
        }))))
    }
}
