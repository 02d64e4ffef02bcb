//! What fails while traffic goes on. The health reports name it, and a metric counts it.

use std::{
    collections::BTreeMap,
    fmt,
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use anyhow::Result;
use tracing::{error, info};

use crate::{model::Kind, source::Origin};

/// Something that the agent keeps doing. Its name is its label in the metric.
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr, strum::VariantNames,
)]
#[strum(serialize_all = "snake_case")]
pub enum Work {
    Watch(Kind),
    Manifests(Arc<Path>),
    Configuration,
    Node,
    Devices,
    Services,
    Repair,
    #[strum(serialize = "netfilter")]
    Filters,
    #[strum(serialize = "nat_engine")]
    Engine,
    Offload,
    Flows,
    Ejection,
    #[strum(serialize = "dsr")]
    DirectReturn,
    Xdp,
    KubeProxyRules,
    FlowLog,
    LeastConnections,
    DeadConnections,
}

impl From<Origin> for Work {
    fn from(origin: Origin) -> Self {
        match origin {
            Origin::Watch(kind) => Self::Watch(kind),
            Origin::File(path) => Self::Manifests(path),
        }
    }
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Watch(kind) => return Origin::Watch(*kind).fmt(f),
            Self::Manifests(path) => return Origin::File(path.clone()).fmt(f),
            Self::Configuration => "reading the configuration file",
            Self::Node => "following the Node",
            Self::Devices => "attaching to devices",
            Self::Services => "writing Services",
            Self::Repair => "checking the kernel's state",
            Self::Filters => "following netfilter and IPsec",
            Self::Engine => "choosing the NAT engine",
            Self::Offload => "setting up the offload",
            Self::Flows => "looking after the flow table",
            Self::Ejection => "probing failing backends",
            Self::DirectReturn => "setting up direct return",
            Self::Xdp => "attaching the XDP program",
            Self::KubeProxyRules => "replacing kube-proxy",
            Self::FlowLog => "writing the flow log",
            Self::LeastConnections => "checking the counts of open connections",
            Self::DeadConnections => "listing the connections of backends that have left",
        })
    }
}

/// The cause of each failure that lasts.
#[derive(Clone, Debug, Default)]
pub struct Problems(Arc<Mutex<BTreeMap<Work, String>>>);

impl Problems {
    fn causes(&self) -> MutexGuard<'_, BTreeMap<Work, String>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reports a failure, or withdraws it. Returns whether anything changed.
    pub fn set(&self, work: Work, cause: Option<String>) -> bool {
        let old = match cause.clone() {
            Some(cause) => self.causes().insert(work, cause),
            None => self.causes().remove(&work),
        };
        old != cause
    }

    /// Shows a failure in the health reports until the same work succeeds, and logs it once.
    pub fn report<T>(&self, work: Work, outcome: Result<T>) -> Option<T> {
        let problem = outcome.as_ref().err().map(|error| format!("{error:#}"));
        if self.set(work.clone(), problem.clone()) {
            match problem {
                Some(problem) => error!("{work} failed: {problem}"),
                None => info!("{work} works again"),
            }
        }
        outcome.ok()
    }

    pub fn by_name(&self) -> BTreeMap<String, String> {
        self.causes().iter().map(|(work, cause)| (work.to_string(), cause.clone())).collect()
    }

    pub fn count(&self, label: &str) -> usize {
        self.causes().keys().filter(|&work| <&str>::from(work) == label).count()
    }

    /// Whether the agent may be missing changes of the cluster.
    pub fn has_failing_watch(&self) -> bool {
        self.causes().keys().any(|work| matches!(work, Work::Watch(_)))
    }
}
