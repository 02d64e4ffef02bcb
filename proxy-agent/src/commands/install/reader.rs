//! The read-only role, and the objects by which it reaches the agents.

use anyhow::Result;
use k8s_openapi::{
    api::{
        core::v1::{Service, ServiceAccount, ServicePort, ServiceSpec},
        rbac::v1::{ClusterRole, PolicyRule},
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};

use super::{
    api::Api,
    objects::{NAME, READER_PORT, global, labels, local, rule},
};
use crate::remote::{PORT_NAME, READER, proxy_name};

fn named(metadata: ObjectMeta) -> ObjectMeta {
    ObjectMeta { name: Some(READER.into()), ..metadata }
}

/// Nothing is bound to it. Its tokens only show that their holder has the role.
pub fn service_account() -> ServiceAccount {
    ServiceAccount {
        metadata: named(local()),
        automount_service_account_token: Some(false),
        ..ServiceAccount::default()
    }
}

pub fn service() -> Service {
    let port = ServicePort {
        name: Some(PORT_NAME.into()),
        port: READER_PORT.into(),
        ..ServicePort::default()
    };
    let spec = ServiceSpec {
        cluster_ip: Some("None".into()),
        selector: labels(),
        ports: Some(vec![port]),
        ..ServiceSpec::default()
    };
    Service { metadata: named(local()), spec: Some(spec), status: None }
}

pub fn cluster_role() -> ClusterRole {
    let only = |name: &str, rule| PolicyRule { resource_names: Some(vec![name.into()]), ..rule };
    let rules = vec![
        rule("", &["nodes", "pods"], &["get", "list"]),
        only(NAME, rule("rbac.authorization.k8s.io", &["clusterrolebindings"], &["get"])),
        only(READER, rule("", &["serviceaccounts/token"], &["create"])),
        only(&proxy_name(), rule("", &["services/proxy"], &["create"])),
    ];
    ClusterRole { metadata: named(global()), rules: Some(rules), aggregation_rule: None }
}

pub async fn apply(api: &Api) -> Result<()> {
    api.local().apply(&service_account()).await?;
    api.local().apply(&service()).await?;
    api.global().apply(&cluster_role()).await
}

pub async fn delete(api: &Api) -> Result<()> {
    api.global::<ClusterRole>().delete(READER).await?;
    api.local::<Service>().delete(READER).await?;
    api.local::<ServiceAccount>().delete(READER).await.map(drop)
}
