//! From the API's JSON to the model, reading only the fields that the proxy uses.

pub mod address;
mod annotations;
mod node;
mod service;
mod slice;
#[cfg(test)]
mod tests;

use std::fmt;

use proxy_common::base::net::{Port, Protocol};
use serde::{Deserialize, Deserializer, de::IgnoredAny};

use self::annotations::Annotations;
pub use self::annotations::{ALGORITHMS, algorithm_name};
use super::{Kind, Object, ObjectId, ObjectName, intern::NAMES};
use crate::util::printable::Printable;

/// The Services and EndpointSlices that are a proxy's to serve.
pub const LABEL_SELECTOR: &str =
    "!service.kubernetes.io/service-proxy-name,!service.kubernetes.io/headless";

pub struct Decoded {
    /// Absent if not even the name is readable.
    pub id: Option<ObjectId>,
    pub resource_version: Option<String>,
    /// `Ok(None)` is an object that is not for a proxy, such as a headless Service.
    pub object: Result<Option<Object>, Flaw>,
    /// The parts that were left out of `object`.
    pub skipped: Vec<Flaw>,
}

impl Decoded {
    /// Reduces a Node to its addresses. Its flaws are for its own agent to report.
    pub fn into_peer(self) -> Self {
        let id = self.id.map(|id| ObjectId { kind: Kind::Peer, ..id });
        let object = self.object.map(|object| match object {
            Some(Object::Node(node)) => Some(Object::Peer(node.ips.as_slice().into())),
            _ => None,
        });
        Self { id, object, skipped: Vec::new(), ..self }
    }
}

/// What is wrong with a field.
#[derive(Debug)]
pub struct Flaw {
    /// A path such as `spec.ports[0].port`.
    pub field: String,
    pub cause: String,
}

impl Flaw {
    pub fn new(field: impl fmt::Display, cause: impl fmt::Display) -> Self {
        Self { field: field.to_string(), cause: cause.to_string() }
    }
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", Printable(&self.field), Printable(&self.cause))
    }
}

/// Decodes a `&RawValue` or a `&Value`.
pub fn decode<'de>(kind: Kind, json: impl Deserializer<'de> + Copy) -> Decoded {
    match kind {
        Kind::Node => decode_as::<node::Node>(kind, json),
        Kind::Peer => decode(Kind::Node, json).into_peer(),
        Kind::EndpointSlice => decode_as::<slice::EndpointSlice>(kind, json),
        Kind::Service => decode_as::<service::Service>(kind, json),
    }
}

/// An object as the API spells it.
trait Wire: for<'de> Deserialize<'de> {
    fn metadata(&self) -> &Metadata;
    fn convert(self, skipped: &mut Vec<Flaw>) -> Result<Option<Object>, Flaw>;
}

fn decode_as<'de, W: Wire>(kind: Kind, json: impl Deserializer<'de> + Copy) -> Decoded {
    let wire = match parse::<W>(json) {
        Ok(wire) => wire,
        Err(flaw) => {
            let Identity { name, namespace, resource_version } = identify(json);
            let id = object_id(kind, &namespace, &name);
            return Decoded { id, resource_version, object: Err(flaw), skipped: Vec::new() };
        }
    };
    let Metadata { name, namespace, resource_version, labels, .. } = wire.metadata();
    let (id, resource_version) = (object_id(kind, namespace, name), resource_version.clone());
    let mut skipped = Vec::new();
    let object = if id.is_none() {
        Err(Flaw::new("metadata.name", "missing: give the object a name"))
    } else if kind != Kind::Node && (labels.other_proxy || labels.headless) {
        Ok(None)
    } else {
        wire.convert(&mut skipped)
    };
    Decoded { id, resource_version, object, skipped }
}

/// Tracking the path of an error is slow, so only a second attempt does it.
fn parse<'de, T: Deserialize<'de>>(json: impl Deserializer<'de> + Copy) -> Result<T, Flaw> {
    T::deserialize(json).or_else(|_| serde_path_to_error::deserialize(json)).map_err(|error| {
        let cause = error.inner().to_string().replace("expected u16", "expected a port number");
        Flaw::new(error.path(), cause)
    })
}

fn object_id(kind: Kind, namespace: &str, name: &str) -> Option<ObjectId> {
    let namespace = NAMES.share(if kind == Kind::Node { "" } else { namespace });
    (!name.is_empty()).then(|| ObjectId { kind, name: ObjectName { namespace, name: name.into() } })
}

/// The part of an object that stays readable when the rest is not.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Identity {
    name: String,
    namespace: String,
    pub resource_version: Option<String>,
}

pub fn identify<'de>(json: impl Deserializer<'de>) -> Identity {
    #[derive(Deserialize)]
    struct Header {
        metadata: Identity,
    }
    Header::deserialize(json).map(|header| header.metadata).unwrap_or_default()
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "a map")]
struct Metadata {
    name: String,
    namespace: String,
    uid: Option<Box<str>>,
    resource_version: Option<String>,
    deletion_timestamp: Option<IgnoredAny>,
    #[serde(deserialize_with = "nullable")]
    labels: Labels,
    #[serde(deserialize_with = "nullable")]
    annotations: Annotations,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "a map")]
struct Labels {
    #[serde(rename = "service.kubernetes.io/service-proxy-name", deserialize_with = "present")]
    other_proxy: bool,
    #[serde(rename = "service.kubernetes.io/headless", deserialize_with = "present")]
    headless: bool,
    #[serde(rename = "kubernetes.io/service-name")]
    service: Option<String>,
    #[serde(rename = "topology.kubernetes.io/zone")]
    zone: Option<String>,
}

/// The API writes an empty list as `null`, and YAML reads a key without a value as that.
fn nullable<'de, T: Deserialize<'de> + Default, D: Deserializer<'de>>(
    json: D,
) -> Result<T, D::Error> {
    Option::deserialize(json).map(Option::unwrap_or_default)
}

fn present<'de, D: Deserializer<'de>>(json: D) -> Result<bool, D::Error> {
    IgnoredAny::deserialize(json).map(|_| true)
}

/// Converts the items of the list `field`, and notes those that fail in `skipped`.
fn each<T, U>(
    field: &str,
    items: impl IntoIterator<Item = T>,
    skipped: &mut Vec<Flaw>,
    mut convert: impl FnMut(T) -> Result<Option<U>, String>,
) -> Vec<U> {
    let items = items.into_iter();
    let mut converted = Vec::with_capacity(items.size_hint().0);
    for (index, item) in items.enumerate() {
        match convert(item) {
            Ok(item) => converted.extend(item),
            Err(cause) => skipped.push(Flaw::new(format!("{field}[{index}]"), cause)),
        }
    }
    converted
}

/// The value that `text` names. Absent or empty text names the first.
fn choose<T: Copy>(text: &Option<String>, choices: &[(&str, T)]) -> Result<T, String> {
    let text = text.as_deref().unwrap_or_default();
    let choice = choices.iter().find(|(name, _)| text.is_empty() || *name == text);
    choice.map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        format!("{text:?} is not one of {}", names.join(", "))
    })
}

fn protocol(text: &Option<String>) -> Result<Protocol, String> {
    choose(text, &[("TCP", Protocol::Tcp), ("UDP", Protocol::Udp), ("SCTP", Protocol::Sctp)])
}

/// The API treats port zero as absent.
fn port(number: Option<u16>) -> Option<Port> {
    number.filter(|&number| number != 0).map(Port::new)
}
