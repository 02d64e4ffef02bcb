//! Reads the state of a node's agent and of its dataplane.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use serde::{Deserialize, de::DeserializeOwned};

use crate::{Node, eventually};

pub const PIN_DIR: &str = "/sys/fs/bpf/kube-ebpf-proxy";
pub const SERVICE_MAPS: [&str; 4] = ["frontends", "backends", "endpoints", "services"];

/// Bytes are as bpftool writes and reads them: `0x2a`.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct Entry {
    #[serde(skip)]
    pub map: &'static str,
    pub key: Vec<String>,
    pub value: Vec<String>,
}

pub type Entries = BTreeSet<Entry>;

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} key {} value {}", self.map, self.key.join(" "), self.value.join(" "))
    }
}

/// Runs `bpftool -j COMMAND pinned` on each path. Paths start at the pin directory, and may be globs.
pub fn pinned<T: DeserializeOwned>(node: &Node, command: &str, paths: &str) -> Vec<T> {
    let script =
        format!("cd {PIN_DIR}; for pin in {paths}; do bpftool -j {command} pinned $pin; done");
    let json = node.sh(&script);
    let values = serde_json::Deserializer::from_str(&json).into_iter().collect::<Result<_, _>>();
    values.unwrap_or_else(|error| panic!("reading bpftool {command}: {error}"))
}

pub(super) fn service_maps(node: &Node) -> Entries {
    /// bpftool reports an entry that was deleted under its hands in place of the value.
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Row {
        Entry(Entry),
        Gone(serde::de::IgnoredAny),
    }
    let paths = SERVICE_MAPS.map(|map| format!("maps/{map}")).join(" ");
    let dumps = pinned::<Vec<Row>>(node, "map dump", &paths).into_iter().zip(SERVICE_MAPS);
    let entries = |(rows, map): (Vec<Row>, _)| {
        rows.into_iter().filter_map(move |row| match row {
            Row::Entry(entry) => Some(Entry { map, ..entry }),
            Row::Gone(_) => None,
        })
    };
    dumps.flat_map(entries).collect()
}

#[derive(Debug, PartialEq, Eq, Deserialize)]
pub struct Link {
    pub id: u32,
    pub prog_id: u32,
}

pub fn links(node: &Node) -> Vec<Link> {
    pinned(node, "link show", "links/*")
}

/// The ids of the programs in the `clsact` filters of each device and hook. With TCX there are none.
pub fn filters(node: &Node) -> BTreeMap<(String, String), Vec<u32>> {
    #[derive(Deserialize)]
    struct Attachments {
        tc: Vec<Filter>,
    }
    #[derive(Deserialize)]
    struct Filter {
        devname: String,
        kind: String,
        id: Option<u32>,
    }
    let [shown]: [Attachments; 1] =
        serde_json::from_str(&node.sh("bpftool -j net show")).expect("reading bpftool net show");
    let mut filters = BTreeMap::<_, Vec<_>>::new();
    for filter in shown.tc.into_iter().filter(|filter| filter.kind.starts_with("clsact")) {
        filters.entry((filter.devname, filter.kind)).or_default().extend(filter.id);
    }
    filters
}

/// The first sample whose name and labels start with `series`.
pub fn metric(node: &Node, series: &str) -> u64 {
    eventually(&format!("the metric {series}"), || {
        let metrics = node.metrics()?;
        let line = metrics.lines().find(|line| line.starts_with(series));
        let value = line.and_then(|line| line.rsplit(' ').next()).unwrap_or("it is absent");
        anyhow::Ok(value.parse::<f64>()? as u64)
    })
}

pub fn entries(node: &Node, map: &str) -> u64 {
    metric(node, &format!("kube_ebpf_proxy_map_entries{{map=\"{map}\"}}"))
}

/// As the kernel counts them, since an agent that has just started reports none.
pub(super) fn flow_entries(node: &Node) -> u64 {
    let census = node.sh(&format!("bpftool map dump pinned {PIN_DIR}/maps/flow_census"));
    let census: serde_json::Value = serde_json::from_str(&census).expect("the census as JSON");
    census[0]["value"]["tuples"].as_u64().expect("a count of tuples")
}

pub fn capacity(node: &Node, map: &str) -> u64 {
    metric(node, &format!("kube_ebpf_proxy_map_max_entries{{map=\"{map}\"}}"))
}

pub(super) fn drops(node: &Node, reason: &str) -> u64 {
    metric(node, &format!("kube_ebpf_proxy_drops_total{{reason=\"{reason}\"}}"))
}
