//! What a node has, and what is therefore left to do there.
//!
//! The label only tells the DaemonSets where to run. It may be wrong about the past, since an
//! upgrade of the cluster can bring kube-proxy back.

use std::fmt;

use crate::commands::install::placement::Stage::{self, *};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    StartAgent,
    AwaitSwap,
    StopKubeProxy,
    RemoveRules,
    StartKubeProxy,
    RemoveAgent,
    Verify,
}

use Step::*;

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            StartAgent => "start the agent",
            AwaitSwap => "wait for the swapped image",
            StopKubeProxy => "stop kube-proxy",
            RemoveRules => "remove kube-proxy's rules",
            StartKubeProxy => "start kube-proxy",
            RemoveAgent => "remove the agent",
            Verify => "verify with a connection",
        })
    }
}

pub const TO_AGENT: &[Step] = &[StartAgent, StopKubeProxy, RemoveRules, Verify];
pub const AFTER_SWAP: &[Step] = &[AwaitSwap, RemoveRules, Verify];

#[derive(Clone, Copy, Debug, Default)]
pub struct NodeState {
    pub stage: Option<Stage>,
    pub has_agent: bool,
    pub is_agent_ready: bool,
    /// Whether kube-proxy has a pod there, or its DaemonSet is about to start one.
    pub has_kube_proxy: bool,
    /// Whether the node may have joined while this run changed which proxy new nodes get.
    pub is_in_doubt: bool,
}

impl NodeState {
    /// Whether the API server knows of nothing that is left to do. Only an audit sees rules.
    pub fn seems_moved(self, does_agent_count: bool) -> bool {
        let is_last_stage = self.stage.map_or(self.has_agent, |stage| stage == Ebpf);
        is_last_stage && !self.has_kube_proxy && (self.is_agent_ready || !does_agent_count)
    }

    /// Whether an earlier run has got past the audit's verdict.
    pub fn is_past_audit(self) -> bool {
        matches!(self.stage, Some(Switching | Ebpf)) || self.seems_moved(false)
    }

    /// The stage that starts the agent. It keeps kube-proxy where that is, and starts it nowhere.
    pub fn starting_stage(self) -> Stage {
        if self.has_kube_proxy { Both } else { Switching }
    }

    pub fn way_back(self) -> &'static [Step] {
        match self.stage {
            Some(Leaving) => &[RemoveAgent, Verify],
            None | Some(KubeProxy) if !self.has_agent && self.is_in_doubt => &[RemoveAgent, Verify],
            None | Some(KubeProxy) if !self.has_agent => &[],
            _ => &[StartKubeProxy, RemoveAgent, Verify],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_alone_never_passes_for_a_move() {
        let served = NodeState { has_agent: true, is_agent_ready: true, ..NodeState::default() };
        let moved = NodeState { stage: Some(Ebpf), ..served };
        assert!(served.seems_moved(true) && moved.seems_moved(true));
        assert!(!NodeState { has_kube_proxy: true, ..moved }.seems_moved(true));
        assert!(!NodeState { is_agent_ready: false, ..moved }.seems_moved(true));
        assert!(!NodeState { stage: Some(Switching), ..moved }.seems_moved(true));
        assert!(!NodeState { stage: Some(KubeProxy), ..moved }.way_back().is_empty());
        assert_eq!(NodeState::default().starting_stage(), Switching);
    }
}
