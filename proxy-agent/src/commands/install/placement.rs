//! Which proxy runs on which node. A label holds each node's stage, and both DaemonSets follow it.

use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{
        Affinity, Node, NodeAffinity, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm,
        PodSpec,
    },
};
use kube::ResourceExt;

use super::selector::{Selector, holds, requirement};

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

    /// The nodes that have none of these labels.
    pub fn without(labels: &[(&str, &str)]) -> Self {
        let lacks = |&(key, value): &(&str, &str)| requirement(key, "NotIn", &[value]);
        Self(vec![term(labels.iter().map(lacks).collect())])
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

    /// The scope with the pod's `nodeSelector` in it, but for the operating system.
    pub fn with_node_selector(set: &DaemonSet) -> Self {
        let pairs = pod_of(set).into_iter().flat_map(|pod| &pod.node_selector).flatten();
        let mut scope = Self::of(set);
        for requirements in
            scope.0.iter_mut().map(|term| term.match_expressions.get_or_insert_default())
        {
            requirements.extend(pairs.clone().map(|(key, value)| requirement(key, "In", &[value])));
            requirements.retain(|it| !it.key.ends_with("kubernetes.io/os"));
        }
        scope
    }

    pub fn contains(&self, node: &Node) -> bool {
        self.0.iter().any(|term| {
            term.match_expressions.iter().flatten().all(|it| holds(it, node.labels().get(&it.key)))
                && term
                    .match_fields
                    .iter()
                    .flatten()
                    .all(|it| holds(it, node.metadata.name.as_ref()))
        })
    }

    /// Whether this scope has every node that `other` could ever have.
    pub fn covers(&self, other: &Self) -> bool {
        let implies = |narrow: &NodeSelectorTerm, wide: &NodeSelectorTerm| {
            let has = |it| narrow.match_expressions.iter().flatten().any(|own| own == it);
            wide.match_expressions.iter().flatten().all(has)
                && (wide.match_fields.is_none() || wide.match_fields == narrow.match_fields)
        };
        other.0.iter().all(|narrow| self.0.iter().any(|wide| implies(narrow, wide)))
    }

    fn is_everywhere(&self) -> bool {
        self.0.contains(&term(Vec::new()))
    }

    /// The scope never shrinks, since a node that the agent leaves must be cleaned.
    pub fn widen(&mut self, other: Self) {
        for new in other.0 {
            if !self.covers(&Self(vec![new.clone()])) {
                self.0.push(new);
            }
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

impl From<&Selector> for Scope {
    fn from(selector: &Selector) -> Self {
        Self(vec![term(selector.requirements.clone())])
    }
}

/// Whether a DaemonSet's pods tolerate a node's taints. Its controller adds those of `node.kubernetes.io`.
pub fn tolerates(set: &DaemonSet, node: &Node) -> bool {
    let tolerations = pod_of(set).into_iter().flat_map(|pod| &pod.tolerations).flatten();
    let mut taints = node.spec.iter().flat_map(|spec| &spec.taints).flatten();
    let fits = |own: &Option<String>, taints: &String| {
        own.as_ref().is_none_or(|it| it.is_empty() || it == taints)
    };
    taints.all(|taint| {
        taint.effect == "PreferNoSchedule"
            || taint.key.starts_with("node.kubernetes.io/")
            || tolerations.clone().any(|it| {
                fits(&it.key, &taint.key)
                    && fits(&it.effect, &taint.effect)
                    && (it.operator.as_deref() == Some("Exists") || it.value == taint.value)
            })
    })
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

    pub fn includes(self, stage: Option<Stage>) -> bool {
        let label = stage.map(|stage| stage.name().to_owned());
        self.requirement().is_none_or(|it| holds(&it, label.as_ref()))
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
    fn a_scope_covers_those_with_more_requirements() {
        let scope = |labels: &str| Scope::from(&labels.parse::<Selector>().unwrap());
        assert!(
            scope("a=1").covers(&scope("b!=2,a=1")) && !scope("b!=2,a=1").covers(&scope("a=1"))
        );
        assert!(Scope::everywhere().covers(&scope("a=1")) && !Scope::NOWHERE.covers(&scope("a=1")));
    }

    #[test]
    fn the_agents_scope_is_read_back_and_only_grows() {
        let mut scope = Scope::NOWHERE;
        for (labels, terms) in [("pool=a", 1), ("pool=a", 1), ("pool=b", 2)] {
            assert_eq!(Scope::of(&with(Some(scope.for_agent()))), scope);
            scope.widen((&labels.parse::<Selector>().unwrap()).into());
            assert_eq!((scope.0.len(), scope.is_everywhere()), (terms, false));
        }
        scope.widen(Scope::everywhere());
        assert!(Scope::of(&with(Some(scope.for_agent()))).is_everywhere());
    }
}
