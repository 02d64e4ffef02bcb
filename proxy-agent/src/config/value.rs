//! The types that settings have. Each reads from a flag's text and writes itself as JSON.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use clap::ValueEnum;
use ipnet::IpNet;
use serde_json::{Value as Json, json};

use crate::{
    model::decode::address,
    util::{duration::GoDuration, logging::LogFormat},
};

const USE_RANGES: &str = "use ranges such as 10.244.0.0/16 or fd00:10::/56";

/// How a value is written in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Switch,
    Number,
    Duration,
    Text,
    List,
    Switches,
    Anything,
}

pub trait Value: Sized {
    const SHAPE: Shape = Shape::Text;
    /// What stands for the value in `--help`.
    const PLACEHOLDER: &str = "TEXT";

    /// The error says what is allowed.
    fn parse(text: &str) -> Result<Self, String>;

    fn to_json(&self) -> Json;
}

/// Implements [`Value`] from a row of: type, shape, placeholder, how to read, how to write.
macro_rules! values {
    ($($type:ty: $shape:ident, $placeholder:literal, $parse:expr, $write:expr;)*) => {$(
        impl Value for $type {
            const SHAPE: Shape = Shape::$shape;
            const PLACEHOLDER: &str = $placeholder;

            fn parse(text: &str) -> Result<Self, String> {
                let parse: fn(&str) -> Result<Self, String> = $parse;
                parse(text)
            }

            fn to_json(&self) -> Json {
                let write: fn(&Self) -> Json = $write;
                write(self)
            }
        }
    )*};
}

values! {
    bool: Switch, "BOOL", switch, |on| json!(on);
    String: Text, "TEXT", |text| Ok(text.into()), |text| json!(text);
    Vec<String>: List, "TEXT,...", |text| Ok(items(text).map(Into::into).collect()), |all| list(all);
    f64: Number, "N", rate, |&n| if n.fract() == 0.0 { json!(n as i64) } else { json!(n) };
    GoDuration: Duration, "DURATION", |text| Ok(text.parse()?), |time| json!(time.to_string());
    IpAddr: Text, "IP", ip, |ip| json!(ip);
    Cidrs: Text, "CIDR,...", |text| cidrs(text).map(Cidrs), |all| json!(all.texts().join(","));
    NodePorts: List, "CIDR,...", NodePorts::read, NodePorts::write;
    Listen: Text, "IP[:PORT]", Listen::read, |at| json!(at.socket().map(|at| at.to_string()));
    Gates: Switches, "NAME=BOOL,...", gates, |gates| json!(gates);
    Mode: Text, "MODE", choice, name;
    DetectLocalMode: Text, "MODE", choice, name;
    LogFormat: Text, "FORMAT", choice, name;
    Unread: Anything, "TEXT", |text| Ok(Unread(text.into())), |unread| json!(unread.0);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Int<const MIN: i32 = 0, const MAX: i32 = { i32::MAX }>(pub i32);

impl<const MIN: i32, const MAX: i32> Value for Int<MIN, MAX> {
    const SHAPE: Shape = Shape::Number;
    const PLACEHOLDER: &str = "N";

    fn parse(text: &str) -> Result<Self, String> {
        let number = text.parse().ok().filter(|number| (MIN..=MAX).contains(number));
        number.map(Self).ok_or(format!("use a whole number from {MIN} to {MAX}"))
    }

    fn to_json(&self) -> Json {
        json!(self.0)
    }
}

/// kube-proxy's back end. Here it only selects defaults, and the section of the file that counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Mode {
    Iptables,
    Ipvs,
    Nftables,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "verbatim")]
pub enum DetectLocalMode {
    ClusterCIDR,
    NodeCIDR,
    BridgeInterface,
    InterfaceNamePrefix,
}

pub type Gates = BTreeMap<String, bool>;

/// A value that only Go's libraries give a meaning.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unread(String);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cidrs(pub Vec<IpNet>);

impl Cidrs {
    fn texts(&self) -> Vec<String> {
        self.0.iter().map(IpNet::to_string).collect()
    }
}

/// Ranges, and keywords that stand for some.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodePorts(pub Vec<NodePortRange>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodePortRange {
    Primary,
    Localhost,
    All,
    Within(IpNet),
}

impl NodePorts {
    fn read(text: &str) -> Result<Self, String> {
        let range = |item| match item {
            "primary" => Ok(NodePortRange::Primary),
            "localhost" => Ok(NodePortRange::Localhost),
            "all" => Ok(NodePortRange::All),
            _ => address::cidr(item).map(NodePortRange::Within),
        };
        let ranges = items(text).map(range).collect::<Result<_, _>>();
        ranges.map(Self).map_err(|_| format!("{USE_RANGES}, or primary, localhost or all"))
    }

    fn write(&self) -> Json {
        list(&Vec::from_iter(self.0.iter().map(|range| match range {
            NodePortRange::Primary => "primary".into(),
            NodePortRange::Localhost => "localhost".into(),
            NodePortRange::All => "all".into(),
            NodePortRange::Within(range) => range.to_string(),
        })))
    }

    /// Without the primary addresses, which only the Node tells.
    pub fn ranges(&self) -> Vec<IpNet> {
        let of_keyword = |texts| cidrs(texts).unwrap_or_default();
        let ranges = self.0.iter().flat_map(|range| match range {
            NodePortRange::Primary => Vec::new(),
            NodePortRange::Localhost => of_keyword("127.0.0.0/8,::1/128"),
            NodePortRange::All => of_keyword("0.0.0.0/0,::/0"),
            NodePortRange::Within(range) => vec![*range],
        });
        ranges.collect()
    }
}

/// Where a server listens. Other settings supply the parts that are missing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Listen {
    pub ip: Option<IpAddr>,
    pub port: Option<u16>,
}

impl Listen {
    fn read(text: &str) -> Result<Self, String> {
        if text.is_empty() {
            return Ok(Self::default());
        }
        let bracketed = text.strip_prefix('[').and_then(|text| text.strip_suffix(']'));
        match (address::ip(bracketed.unwrap_or(text)), text.parse::<SocketAddr>()) {
            (Ok(ip), _) => Ok(Self { ip: Some(ip), port: None }),
            (_, Ok(at)) if at.port() != 0 => Ok(Self { ip: Some(at.ip()), port: Some(at.port()) }),
            _ => Err("use an IP address and, if you like, a port from 1 to 65535, \
                      such as 0.0.0.0:10256 or [::]:10256"
                .into()),
        }
    }

    pub fn socket(self) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.ip?, self.port?))
    }
}

pub fn switch(text: &str) -> Result<bool, String> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(false),
        _ => Err("use true or false".into()),
    }
}

pub fn cidrs(text: &str) -> Result<Vec<IpNet>, String> {
    let ranges = items(text).map(address::cidr).collect::<Result<_, _>>();
    ranges.map_err(|_| USE_RANGES.into())
}

fn ip(text: &str) -> Result<IpAddr, String> {
    address::ip(text).map_err(|_| "use an IP address without a port, such as 0.0.0.0".into())
}

fn rate(text: &str) -> Result<f64, String> {
    text.parse().ok().filter(|rate: &f64| rate.is_finite()).ok_or("use a number".into())
}

fn gates(text: &str) -> Result<Gates, String> {
    let gate = |item: &str| {
        let (name, on) = item.split_once('=')?;
        Some((name.trim().to_owned(), switch(on.trim()).ok()?))
    };
    items(text).map(gate).collect::<Option<_>>().ok_or("use Name=true or Name=false".into())
}

fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// Go writes an empty list as `null`.
fn list(items: &[String]) -> Json {
    if items.is_empty() { Json::Null } else { json!(items) }
}

fn choice<T: ValueEnum>(text: &str) -> Result<T, String> {
    let names: Vec<_> = T::value_variants().iter().map(|each| name(each).to_string()).collect();
    T::from_str(text, false).map_err(|_| format!("use one of {}", names.join(", ")))
}

fn name<T: ValueEnum>(choice: &T) -> Json {
    json!(choice.to_possible_value().as_ref().map(|value| value.get_name()))
}
