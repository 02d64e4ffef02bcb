//! Random clusters and changes: the agent must do what kube-proxy does.

use std::{env, ops::Range};

use tests::{Lab, Proxy, scenarios::Comparison};

/// `LAB_SEEDS` is one seed, or a range such as `0..200`.
pub fn seeds() -> Range<u64> {
    let Ok(text) = env::var("LAB_SEEDS") else { return 0..5 };
    let number = |text: &str| text.parse().expect("LAB_SEEDS is a seed, or a range like 0..200");
    match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    }
}

fn agrees_with_kube_proxy(agent: Proxy) {
    let oracle = Lab::builder().proxy(Proxy::oracle()).start();
    let subject = Lab::builder().proxy(agent).start();
    let compared = Comparison::new(&subject, &oracle).check(seeds());
    assert!(compared > 0, "LAB_SEEDS names no seed");
    println!("seeds {:?}: {compared} outcomes agree", seeds());
}

#[test]
fn the_agent_agrees_with_kube_proxy() {
    agrees_with_kube_proxy(Proxy::agent());
}

#[test]
fn its_own_table_agrees_with_kube_proxy() {
    agrees_with_kube_proxy(Proxy::own_table());
}
