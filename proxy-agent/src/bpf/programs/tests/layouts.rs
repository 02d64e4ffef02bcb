//! Holds each map's layout against the record of its version, in the folder `layouts`.
//!
//! Pinned maps outlive the agent. If a layout changed under the same version, the next release
//! would misread them. So a record is never edited: a change needs a new version, and a new record.
//! Only a variant at the end of an enum may be added, since every stored value keeps its meaning.

use std::{collections::BTreeMap, fmt::Write, fs, net::SocketAddr, path::PathBuf};

use btf_rs::{Btf, BtfType, Type};
use bytemuck::bytes_of;
use object::{Object, ObjectSection};
use proxy_common::{
    LAYOUT_VERSION,
    base::net::Peer,
    flow::{FlowId, FlowKey, TupleHash, table::IdPage},
    service::{flow_hash, shards::shard_of},
};

use crate::{
    bpf::{map, programs::OBJECT},
    util::digest::digest,
};

struct Describer {
    btf: Btf,
    /// Each named type, described once.
    types: BTreeMap<String, String>,
}

impl Describer {
    fn name(&self, of: &dyn BtfType) -> String {
        self.btf.resolve_name(of).unwrap()
    }

    fn inner(&self, of: &impl BtfType) -> Type {
        self.btf.resolve_chained_type(of).unwrap()
    }

    /// Returns the type's name, and notes its fields' offsets or its variants' discriminants.
    fn note(&mut self, of: &Type) -> String {
        let (name, details) = match of {
            Type::Int(int) => return self.name(int),
            Type::Array(array) => {
                return format!("[{}; {}]", self.note(&self.inner(array)), array.len());
            }
            Type::Struct(it) => {
                let mut details = format!("{} bytes\n", it.size());
                for field in &it.members {
                    let kind = self.note(&self.inner(field));
                    let (offset, name) = (field.bit_offset() / 8, self.name(field));
                    writeln!(details, "  {offset:3} {name}: {kind}").unwrap();
                }
                (self.name(it), details)
            }
            Type::Enum(it) => {
                let variants =
                    it.members.iter().map(|it| format!("{}={}", self.name(it), it.val()));
                (self.name(it), variants.collect::<Vec<_>>().join(" ") + "\n")
            }
            other => panic!("a map holds {other:?}"),
        };
        self.types.insert(name.clone(), details);
        name
    }

    /// A map's definition is a structure of pointers, to types or to arrays as long as a number.
    fn map(&mut self, symbol: &str) -> String {
        let variables = self.btf.resolve_types_by_name(symbol).unwrap();
        let variable =
            variables.iter().find_map(|it| if let Type::Var(it) = it { Some(it) } else { None });
        let Type::Struct(definition) = self.inner(variable.expect(symbol)) else {
            panic!("{symbol}")
        };
        let mut text = String::new();
        for field in &definition.members {
            let Type::Ptr(pointer) = self.inner(field) else { continue };
            let value = match (&*self.name(field), self.inner(&pointer)) {
                ("key" | "value", of) => self.note(&of),
                (_, Type::Array(number)) => number.len().to_string(),
                _ => continue,
            };
            writeln!(text, "{}: {value}", self.name(field)).unwrap();
        }
        let types = std::mem::take(&mut self.types);
        types.iter().for_each(|(name, details)| write!(text, "\n{name}: {details}").unwrap());
        text
    }
}

/// Samples of the arithmetic whose results a map stores.
fn hashes(map: &str) -> String {
    let peers =
        ["10.1.2.3:4567", "[fd00::7]:80"].map(|it| Peer::from(it.parse::<SocketAddr>().unwrap()));
    let tuple =
        |Peer { addr, port, .. }| FlowKey { src: addr, src_port: port, ..FlowKey::default() };
    let id = FlowId { id: 123_456 };
    let samples = match map {
        "services" | "backends" | "source_ranges" | "affinity" | "tcp_sockets" | "udp_sockets" => {
            format!("{:x?}", peers.map(|peer| digest(&[b"web", bytes_of(&peer)])))
        }
        "maglev" => format!("{:x?}", peers.map(|peer| flow_hash(&peer.addr, peer.port))),
        "shards" => format!("{:?}", peers.map(|peer| shard_of(&peer))),
        "flow_filter" => {
            let hashes = peers.map(|peer| TupleHash::of(&tuple(peer)));
            format!("{:x?}", hashes.map(|hash| (hash.index(), hash.share(id))))
        }
        "flow_ids" => format!("{:x?}", IdPage::place(id)),
        _ => return String::new(),
    };
    format!("\nhashes: {samples}\n")
}

/// Compares with a record, or returns what is wrong. `RECORD_LAYOUTS=1` writes those that are missing.
fn compare(file: &str, now: &str, remedy: &str) -> Option<String> {
    let path: PathBuf =
        [env!("CARGO_MANIFEST_DIR"), "../proxy-common/layouts", file].iter().collect();
    if std::env::var_os("RECORD_LAYOUTS").is_some() && !path.exists() {
        fs::write(&path, now).unwrap();
    }
    match fs::read_to_string(&path) {
        Ok(recorded) if recorded == now => None,
        Ok(_) => Some(format!("{file} no longer holds; {remedy}. It would now be:\n{now}")),
        Err(_) => Some(format!("{file} is missing; run this test with RECORD_LAYOUTS=1")),
    }
}

#[test]
fn no_layout_changes_without_a_new_version() {
    let object = object::File::parse(OBJECT).unwrap();
    let btf = Btf::from_bytes(object.section_by_name(".BTF").unwrap().data().unwrap()).unwrap();
    let mut describer = Describer { btf, types: BTreeMap::new() };
    let (mut faults, mut versions) = (Vec::new(), String::new());
    let maps = map::ALL.iter().map(|it| (it.name, *it)).chain([("v1_flows", *map::V1_FLOWS)]);
    for (symbol, map::Spec { name, version, class, .. }) in maps {
        let remedy =
            format!("raise its version in the catalog, and see to a {class:?} map's upgrade");
        let layout = describer.map(symbol) + &hashes(name);
        faults.extend(compare(&format!("{name}-v{version}.txt"), &layout, &remedy));
    }
    map::ALL
        .iter()
        .for_each(|it| writeln!(versions, "{} {:?} {}", it.name, it.class, it.version).unwrap());
    faults.extend(compare(
        &format!("layout-{LAYOUT_VERSION}.txt"),
        &versions,
        "raise LAYOUT_VERSION",
    ));
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
