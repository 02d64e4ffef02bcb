//! Label selectors, as kubectl takes them.

use std::str::FromStr;

use k8s_openapi::api::core::v1::{Node, NodeSelectorRequirement};
use kube::ResourceExt;

#[derive(Clone, Debug)]
pub struct Selector {
    pub text: String,
    pub requirements: Vec<NodeSelectorRequirement>,
}

impl Selector {
    pub fn matches(&self, node: &Node) -> bool {
        self.requirements.iter().all(|it| holds(it, node.labels().get(&it.key)))
    }
}

/// Whether a label's value, or its absence, meets a requirement.
pub fn holds(requirement: &NodeSelectorRequirement, value: Option<&String>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let is_in = value.is_some_and(|value| values.contains(value));
    let number = |text: Option<&String>| text?.parse::<i64>().ok();
    let numbers = number(value).zip(number(values.first()));
    match &*requirement.operator {
        "In" => is_in,
        "NotIn" => !is_in,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers.is_some_and(|(value, bound)| value > bound),
        "Lt" => numbers.is_some_and(|(value, bound)| value < bound),
        _ => false,
    }
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut is_in_set = false;
        let parts = text.split(|letter| {
            is_in_set = letter == '(' || (is_in_set && letter != ')');
            letter == ',' && !is_in_set
        });
        // An unset variable in a script must not choose every node.
        let requirements = parts.map(|part| parse(part.trim())).collect::<Option<_>>();
        let usage = "write labels as in pool=a,zone!=b or 'zone in (a,b)'; without the flag, all nodes count";
        Ok(Self { text: text.into(), requirements: requirements.ok_or(usage)? })
    }
}

fn parse(text: &str) -> Option<NodeSelectorRequirement> {
    let (key, operator, values) = if let Some((head, values)) = text.split_once('(') {
        let (key, word) = head.trim().split_once(' ')?;
        let operator =
            [("in", "In"), ("notin", "NotIn")].into_iter().find(|it| it.0 == word.trim())?;
        (key, operator.1, values.strip_suffix(')')?.split(',').collect())
    } else if let Some((key, value)) = text.split_once("!=") {
        (key, "NotIn", vec![value])
    } else if let Some((key, value)) = text.split_once("==").or(text.split_once('=')) {
        (key, "In", vec![value])
    } else {
        text.strip_prefix('!').map_or((text, "Exists", vec![]), |key| (key, "DoesNotExist", vec![]))
    };
    let (key, values) = (key.trim(), Vec::from_iter(values.into_iter().map(str::trim)));
    let is_name =
        |text: &&str| text.chars().all(|it| it.is_ascii_alphanumeric() || "-_./".contains(it));
    (!key.is_empty() && values.iter().chain([&key]).all(is_name))
        .then(|| requirement(key, operator, &values))
}

pub fn requirement(key: &str, operator: &str, values: &[&str]) -> NodeSelectorRequirement {
    let values = (!values.is_empty()).then(|| values.iter().map(|&value| value.into()).collect());
    NodeSelectorRequirement { key: key.into(), operator: operator.into(), values }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selectors_are_those_of_kubectl() {
        let selector: Selector =
            "a.io/b=1, c == 2,d!=,e in (3, 4),f notin(5),g,!h".parse().unwrap();
        let expected = [
            requirement("a.io/b", "In", &["1"]),
            requirement("c", "In", &["2"]),
            requirement("d", "NotIn", &[""]),
            requirement("e", "In", &["3", "4"]),
            requirement("f", "NotIn", &["5"]),
            requirement("g", "Exists", &[]),
            requirement("h", "DoesNotExist", &[]),
        ];
        assert_eq!(selector.requirements, expected);
        for broken in ["", "a=b,", "=b", "a in (b", "a of (b)", "a b", "a=$node", "a>1"] {
            assert!(broken.parse::<Selector>().is_err(), "{broken}");
        }
    }
}
