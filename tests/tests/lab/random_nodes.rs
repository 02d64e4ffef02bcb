//! Random firewalls and routes: no shortcut of the agent may show.

use std::collections::BTreeSet;

use tests::{Proxy, Shape, random_nodes::Comparison};

use crate::generated::seeds;

fn assert_no_difference(shape: Shape) {
    /// A broken connection leaves a thread in its backend, so the labs are made anew now and then.
    const SEEDS_IN_ONE_LAB: usize = 100;
    let mut failed = Vec::new();
    for seeds in Vec::from_iter(seeds()).chunks(SEEDS_IN_ONE_LAB) {
        let mut comparison = Comparison::new(Proxy::agent(), shape);
        for &seed in seeds {
            if let Some(finding) = comparison.check(seed) {
                println!("{shape:?}, seed {seed}:\n{finding}");
                failed.push(seed);
            }
        }
        let tally = comparison.tally;
        println!("{shape:?}, {} seeds from {}: {tally:?}", seeds.len(), seeds[0]);
        assert!(tally.agreed > 10 * tally.undecided, "kube-proxy's modes rarely agree");
    }
    assert!(failed.is_empty(), "these seeds show a difference: {failed:?}");
}

#[test]
fn a_routed_node_treats_flows_as_under_kube_proxy() {
    assert_no_difference(Shape::Routed);
}

#[test]
fn a_node_with_a_bridge_and_vxlan_treats_flows_as_under_kube_proxy() {
    assert_no_difference(Shape::Overlay);
}

/// Prints the findings, of which no two have the same rules.
pub fn assert_finds(count: usize, proxy: Proxy) {
    let (mut comparison, mut found) = (Comparison::new(proxy, Shape::Routed), BTreeSet::new());
    comparison.check_without_rules().iter().for_each(|it| println!("without rules, {it}"));
    let findings = (0..300).filter_map(|seed| Some((seed, comparison.check(seed)?)));
    let new =
        findings.filter(|(_, it)| !it.commands.is_empty() && found.insert(it.commands.clone()));
    let printed = new.take(count).inspect(|(seed, finding)| println!("seed {seed}:\n{finding}"));
    assert_eq!(printed.count(), count);
}

#[test]
#[ignore = "tests the generator, and takes minutes: pass `-- --ignored`"]
fn the_generator_catches_each_forced_shortcut() {
    for flag in ["--offload=on", "--socket-lb=all", "--nat=bpf"] {
        assert_finds(1, Proxy::agent().flag(flag));
    }
}
