//! The flow table under a memory limit, which many machines' cgroup2 cannot set.

use std::{fs, path::PathBuf};

use tests::{
    Family, Lab, Node,
    Protocol::Tcp,
    Proxy, agent_binary,
    faults::inspect::capacity,
    flows,
    held::Held,
    stress::{flood, sink},
    wait_until,
};

const MIB: u64 = 1 << 20;
/// The default of `--max-flows`.
const UNLIMITED_FLOWS: u64 = 524_288;

#[test]
#[ignore = "needs cgroup2's memory controller: run `cargo xtask vm`"]
fn the_flow_table_fits_the_memory_limit() {
    let lab = Lab::builder().nodes(1).no_proxy().start();
    let (node, outside, sink) = (&lab.nodes()[0], lab.outside(), sink(&lab));
    let web = lab.service("web").with_node_port().endpoints([node.endpoint()]);
    lab.apply_all([&sink, &web]);
    let memory = Memory::of(node);
    // Whoever reads a file first is charged for its pages, and a debug build is large.
    fs::read(agent_binary()).unwrap();
    memory.limit(144 * MIB);
    let proxy = Proxy::own_table().flag("--conntrack-udp-timeout=1h");
    node.start(&proxy);
    let mut established = Held::connected(outside, Tcp, web.node_port(node.ip(Family::V4)));

    // Enough to use up the limit with a table of the default size.
    flood(outside, &sink, 100_000);
    node.with_daemon(|agent| agent.assert_running());
    node.start(&proxy);
    established.check().unwrap();
    assert!(node.log().contains("memory limit"));
    assert!(capacity(node, "flows") < UNLIMITED_FLOWS);
    assert_eq!(memory.events("oom_kill"), 0);
    assert_eq!(flows::drops(node, "out_of_memory"), 0);
}

#[test]
#[ignore = "needs cgroup2's memory controller: run `cargo xtask vm`"]
fn a_flow_that_finds_no_memory_is_counted_as_such() {
    let lab = Lab::builder().nodes(1).no_proxy().start();
    let (node, sink) = (&lab.nodes()[0], sink(&lab));
    lab.apply(&sink);
    let memory = Memory::of(node);
    node.start(&Proxy::own_table().flag("--conntrack-udp-timeout=1h"));
    node.kill();

    // The programs cannot reclaim memory, so their allocations fail and nothing is killed.
    memory.limit(memory.read("current").trim().parse::<u64>().unwrap() + MIB / 4);
    let mut flows = 0;
    wait_until("a flood to meet the limit", || {
        flows += 2000;
        flood(lab.outside(), &sink, flows);
        memory.events("max") > 0
    });
    flood(lab.outside(), &sink, flows + 2000);
    memory.limit(1024 * MIB);
    assert_eq!(flows::drops(node, "flow_table_full"), 0);
    assert!(flows::drops(node, "out_of_memory") > 0);
}

/// The memory controller of a node's cgroup, which the agent sees as a container sees its own.
struct Memory(PathBuf);

impl Memory {
    fn of(node: &Node) -> Self {
        if !node.cgroup().join("memory.max").exists() {
            fs::write(node.cgroup().with_file_name("cgroup.subtree_control"), "+memory")
                .expect("enabling cgroup2's memory controller");
        }
        Self(node.cgroup().join("memory"))
    }

    fn limit(&self, bytes: u64) {
        fs::write(self.0.with_extension("max"), bytes.to_string()).unwrap();
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.0.with_extension(file)).unwrap()
    }

    fn events(&self, kind: &str) -> u64 {
        let events = self.read("events");
        let count = events.lines().find_map(|line| line.strip_prefix(kind)?.strip_prefix(' '));
        count.unwrap().parse().unwrap()
    }
}
