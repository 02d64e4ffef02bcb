//! The two NAT engines: which one a node gets, and what is particular to conntrack.

mod choice;
mod conntrack;

use std::collections::BTreeMap;

use tests::{Lab, Node, held::Held};

use crate::{commands::json, neighbours::Shop};

const TABLE: &str = "table inet kube-ebpf-proxy";

fn engine(node: &Node) -> String {
    json(node, "status")["engine"].as_str().unwrap().into()
}

fn has_table(node: &Node) -> bool {
    node.sh("nft list tables").contains(TABLE)
}

/// From outside to each node port, by TCP and UDP.
fn hold<'a>(lab: &'a Lab, shop: &Shop) -> Vec<Held<'a>> {
    shop.node_ports(lab)
        .into_iter()
        .flat_map(|(to, _)| Held::each_transport(lab.outside(), to))
        .collect()
}

/// How many flows to node ports each engine has.
fn flows(node: &Node) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    for flow in json(node, "flows")["items"].as_array().unwrap() {
        if flow["frontend"].as_str().unwrap().contains(":300") && flow["state"] != "Closed" {
            *counts.entry(flow["engine"].as_str().unwrap().into()).or_default() += 1;
        }
    }
    counts
}
