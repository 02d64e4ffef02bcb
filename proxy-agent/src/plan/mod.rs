//! Kubernetes' Service semantics: a pure function from one Service, its slices and this node to
//! frontends and endpoints.

mod output;

pub use output::{EndpointPlan, FrontendPlan, HealthCheckPlan, PortPlan, ServicePlan};
