//! Finds what would leave an installation without a working pod, before anything is changed.

use std::net::SocketAddr;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::{
    api::core::v1::{Pod, PodSpec, Service},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};

use super::{
    api::Api,
    objects::{NAME, Settings},
};
use crate::util::printable::Printable;

pub async fn check(api: &Api, settings: &Settings) -> Result<()> {
    let (url, host) = (&settings.api_server, settings.api_server.host());
    let is_name = host == "kubernetes.default" || host.starts_with("kubernetes.default.svc");
    ensure!(
        !is_name && host.parse() != Ok(api_service(api).await?.ip()),
        "{url} is the Service `kubernetes`, which nothing serves on a node until the agent runs; \
         pass --api-server with an address of the API server itself"
    );
    // The agent's ServiceAccount does not exist yet, so the namespace's default stands in.
    let spec = PodSpec { service_account_name: None, ..settings.agent_pod() };
    let metadata = ObjectMeta { generate_name: Some(format!("{NAME}-")), ..ObjectMeta::default() };
    let refusal = api.local().try_out(&Pod { metadata, spec: Some(spec), status: None }).await?;
    match refusal.filter(|cause| !cause.contains("service account")) {
        Some(cause) => bail!(
            "the cluster would refuse the agent's pods: {}. Under Pod Security, give the namespace {} \
             the label pod-security.kubernetes.io/enforce=privileged",
            Printable(&cause),
            api.namespace
        ),
        None => Ok(()),
    }
}

/// The API server's own Service, which every cluster has.
pub async fn api_service(api: &Api) -> Result<SocketAddr> {
    let service = api.within::<Service>("default").get("kubernetes").await?;
    let address = service.and_then(|service| {
        let spec = service.spec?;
        Some(SocketAddr::new(
            spec.cluster_ip?.parse().ok()?,
            spec.ports?.first()?.port.try_into().ok()?,
        ))
    });
    address.context("there is no Service default/kubernetes; check the API server")
}
