//! What clients see of Services: a table of expected outcomes, and a comparison of random clusters.

mod cases;
mod cast;
mod comparison;
mod generator;
mod lasting;
mod socket_path;
mod table;

pub use self::{
    cast::{Cast, Client, Dial, Frontend, Transport},
    comparison::Comparison,
    table::{Expected, Row, Setting, Source, Table},
};

const FAILURES_SHOWN: usize = 150;

/// Panics with all failures at once. Each is a subject, a variant of it and what went wrong;
/// variants that fail alike share a line.
#[track_caller]
fn report(summary: &str, failures: impl IntoIterator<Item = (String, String, String)>) {
    let mut groups = std::collections::BTreeMap::<_, Vec<_>>::new();
    for (subject, variant, problem) in failures {
        groups.entry((subject, problem)).or_default().push(variant);
    }
    let mut lines = groups.iter().map(|((subject, problem), variants)| {
        format!("{subject} [{}]\n    {problem}\n", variants.join(", "))
    });
    let shown: String = lines.by_ref().take(FAILURES_SHOWN).collect();
    let rest = if lines.len() == 0 { String::new() } else { format!("and {} more", lines.len()) };
    assert!(groups.is_empty(), "{summary}:\n{shown}{rest}");
}
