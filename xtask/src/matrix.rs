//! What `cargo xtask test` leaves to `--full`, so that it stays short.

use anyhow::{Result, ensure};

/// Parts of the names of the lab's tests that only `--full`, or a filter, runs on this kernel.
const FULL_ONLY: &[&str] = &[
    // A second mode or network for a case that runs with another.
    "table::full_matrix::",
    "edge::table::direct_return_on_a_bridge",
    "explain_foretells_the_default_rows_on_an_overlay",
    "failures_fall_from_a_third_to_none_with_our_own_table",
    "flows::our_own_table_behaves_alike",
    "generated::its_own_table",
    "migration::with_our_own_table",
    "random_nodes::a_node_with_a_bridge",
    "shortcuts::ordinary::with_legacy_iptables",
    "upgrade::no_connection_changes_on_the_fast_path",
    // These show that kube-proxy meets a case's expectations, and run no agent.
    "flows::kube_proxy_behaves_alike",
    "load::kube_proxy_",
    "follows_the_nodes_address_with_kube_proxy",
    // The short forms of the soak and of the load suite, and cases that take a minute.
    "faults::a_short_soak",
    "stress::aborted_uploads",
    "stress::open_connections",
    "stress::queries_",
    "api_load::",
    "faults::the_node_is_kept_in_order_through_a_silent_cut",
    "fleet::autoscaling::slow_",
    "least_connections::slow_",
    "udp::slow_",
    "install::slow_",
];

/// The last parts of the names that a case has with other proxies than the default agent.
const OTHER_PROXIES: [&str; 3] = ["::kube_proxy", "::own_table", "::fast_path"];

/// The oldest kernel differs most from the host's, and so repeats these and the packet tests.
const ON_OLDEST_KERNEL: [&str; 2] = ["faults::attachments_survive", "offload::routed_flows"];
/// The other guest runs these, which need modules that the host may lack.
const ON_NEWEST_KERNEL: [&str; 5] = [
    "vm_only::a_device_that_refuses",
    "vm_only::a_flow_that_finds_no_memory",
    "vm_only::a_kernel_is_served_under_lockdown",
    "vm_only::node_ports_answer_through_wireguard",
    "vm_only::sctp_is_served",
];

pub fn is_full_only(test: &str) -> bool {
    FULL_ONLY.iter().any(|part| test.contains(part))
        || OTHER_PROXIES.iter().any(|end| test.ends_with(end))
}

/// Whether a guest runs a test without `--full`.
pub fn is_in_guests_share(suite: &str, test: &str, is_oldest: bool) -> bool {
    let parts: &[_] = if is_oldest { &ON_OLDEST_KERNEL } else { &ON_NEWEST_KERNEL };
    (is_oldest && suite == "packets") || parts.iter().any(|part| test.contains(part))
}

/// A renamed test must not drop out of a guest's share unnoticed.
pub fn check_names(tests: &[String]) -> Result<()> {
    for part in FULL_ONLY.iter().chain(&ON_OLDEST_KERNEL).chain(&ON_NEWEST_KERNEL) {
        let exists = tests.iter().any(|test| test.contains(part));
        ensure!(exists, "no test's name contains {part:?}; correct {}", file!());
    }
    Ok(())
}
