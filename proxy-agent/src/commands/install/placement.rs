//! Which proxy runs on which node. A label holds each node's stage, and both DaemonSets follow it.

use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{
        Affinity, Node, NodeAffinity, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm,
        PodSpec,
    },
};
use kube::ResourceExt;

use super::selector::{Selector, requirement};

pub const LABEL: &str = "kube-ebpf-proxy.io/proxy";

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum Stage {
    Both,
    /// Only the agent runs, and kube-proxy's rules may be left.
    Switching,
    Ebpf,
    /// Only kube-proxy runs, and the agent's programs may be left.
    Leaving,
    KubeProxy,
}

use Stage::*;

impl Stage {
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn of(node: &Node) -> Option<Self> {
        node.labels().get(LABEL)?.parse().ok()
    }
}

fn stages(operator: &str, stages: &[Stage]) -> NodeSelectorRequirement {
    requirement(LABEL, operator, &Vec::from_iter(stages.iter().map(|stage| stage.name())))
}

/// Matches the nodes that get the agent whatever its scope is.
fn migrated() -> NodeSelectorTerm {
    term(vec![stages("In", &[Both, Switching, Ebpf])])
}

fn term(requirements: Vec<NodeSelectorRequirement>) -> NodeSelectorTerm {
    NodeSelectorTerm { match_expressions: Some(requirements), match_fields: None }
}

/// The nodes that a DaemonSet is for, apart from their stages: those that match any term.
#[derive(Clone, Debug, PartialEq)]
pub struct Scope(Vec<NodeSelectorTerm>);

impl Scope {
    pub const NOWHERE: Self = Self(Vec::new());

    pub fn everywhere() -> Self {
        Self(vec![term(Vec::new())])
    }

    pub fn of(set: &DaemonSet) -> Self {
        let Some(required) = required(set) else { return Self::everywhere() };
        let mut terms = required.node_selector_terms.clone();
        terms.retain(|term| *term != migrated());
        for term in &mut terms {
            term.match_expressions.get_or_insert_default().retain(|it| it.key != LABEL);
        }
        Self(terms)
    }

    pub fn is_everywhere(&self) -> bool {
        self.0.contains(&term(Vec::new()))
    }

    /// The scope never shrinks, since a node that the agent leaves must be cleaned.
    pub fn widen(&mut self, selector: &Selector) {
        let new = term(selector.requirements.clone());
        if !self.is_everywhere() && !self.0.contains(&new) {
            self.0.push(new);
        }
    }

    fn terms_with(&self, more: Option<NodeSelectorRequirement>) -> Vec<NodeSelectorTerm> {
        let mut terms = self.0.clone();
        terms
            .iter_mut()
            .for_each(|it| it.match_expressions.get_or_insert_default().extend(more.clone()));
        terms
    }

    pub fn for_agent(&self) -> NodeSelector {
        let own = self.terms_with(Some(stages("NotIn", &[Leaving, KubeProxy])));
        NodeSelector { node_selector_terms: [vec![migrated()], own].concat() }
    }
}

pub fn pod_of(set: &DaemonSet) -> Option<&PodSpec> {
    set.spec.as_ref()?.template.spec.as_ref()
}

pub(super) fn required(set: &DaemonSet) -> Option<&NodeSelector> {
    let nodes = pod_of(set)?.affinity.as_ref()?.node_affinity.as_ref()?;
    nodes.required_during_scheduling_ignored_during_execution.as_ref()
}

pub fn affinity(required: Option<NodeSelector>) -> Affinity {
    let nodes = NodeAffinity {
        required_during_scheduling_ignored_during_execution: required,
        ..NodeAffinity::default()
    };
    Affinity { node_affinity: Some(nodes), ..Affinity::default() }
}

/// Where kube-proxy runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Unchanged,
    UnlessMigrated,
    /// kube-proxy runs only where the label asks for it, so a new node starts with the agent alone.
    OnlyIfAsked,
}

impl Reach {
    fn requirement(self) -> Option<NodeSelectorRequirement> {
        match self {
            Self::Unchanged => None,
            Self::UnlessMigrated => Some(stages("NotIn", &[Switching, Ebpf])),
            Self::OnlyIfAsked => Some(stages("In", &[Both, Leaving, KubeProxy])),
        }
    }

    pub fn of(kube_proxy: &DaemonSet) -> Self {
        let terms = required(kube_proxy).into_iter().flat_map(|it| &it.node_selector_terms);
        let ours =
            terms.flat_map(|term| &term.match_expressions).flatten().find(|it| it.key == LABEL);
        let mut changed = [Self::UnlessMigrated, Self::OnlyIfAsked].into_iter();
        changed.find(|reach| reach.requirement().as_ref() == ours).unwrap_or(Self::Unchanged)
    }

    pub(super) fn applied_to(self, kube_proxy: &DaemonSet) -> Option<NodeSelector> {
        let scope = Scope::of(kube_proxy);
        let is_needed = self != Self::Unchanged || !scope.is_everywhere();
        is_needed
            .then(|| NodeSelector { node_selector_terms: scope.terms_with(self.requirement()) })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn with(required: Option<NodeSelector>) -> DaemonSet {
        let template = json!({ "spec": { "containers": [], "affinity": affinity(required) } });
        serde_json::from_value(json!({ "spec": { "selector": {}, "template": template } })).unwrap()
    }

    #[test]
    fn kube_proxy_keeps_its_own_affinity_through_every_change() {
        let own = term(vec![requirement("eks.amazonaws.com/compute-type", "NotIn", &["fargate"])]);
        for before in [None, Some(NodeSelector { node_selector_terms: vec![own] })] {
            let mut set = with(before.clone());
            for reach in [Reach::UnlessMigrated, Reach::OnlyIfAsked, Reach::Unchanged] {
                set = with(reach.applied_to(&set));
                assert_eq!(
                    (Reach::of(&set), Scope::of(&set)),
                    (reach, Scope::of(&with(before.clone())))
                );
            }
            assert_eq!(required(&set), before.as_ref());
        }
    }

    #[test]
    fn the_agents_scope_is_read_back_and_only_grows() {
        let mut scope = Scope::NOWHERE;
        for (labels, terms) in [("pool=a", 1), ("pool=a", 1), ("pool=b", 2)] {
            assert_eq!(Scope::of(&with(Some(scope.for_agent()))), scope);
            scope.widen(&labels.parse().unwrap());
            assert_eq!((scope.0.len(), scope.is_everywhere()), (terms, false));
        }
        scope.widen(&Selector::default());
        assert!(Scope::of(&with(Some(scope.for_agent()))).is_everywhere());
    }
}
