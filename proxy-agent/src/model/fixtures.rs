//! Objects for tests, written as the API writes them.

use serde_json::{Value, json};

use super::{Kind, Object, ObjectName, decode::decode};

pub fn name(name: &str) -> ObjectName {
    ObjectName { namespace: "default".into(), name: name.into() }
}

/// A Service at 10.96.0.1:80, with the YAML `patch` merged in.
pub fn service(name: &str, patch: &str) -> Value {
    let spec = json!({"clusterIP": "10.96.0.1", "ports": [{"port": 80}]});
    patched(Kind::Service, name, json!({"spec": spec}), patch)
}

/// An IPv4 slice of `service` with the port 8080, and the YAML `patch` merged in.
pub fn slice(name: &str, service: &str, patch: &str) -> Value {
    let slice = json!({
        "metadata": {"labels": {"kubernetes.io/service-name": service}},
        "addressType": "IPv4",
        "ports": [{"name": "", "port": 8080}],
    });
    patched(Kind::EndpointSlice, name, slice, patch)
}

/// The Node `here`, with the YAML `patch` merged in.
pub fn node(patch: &str) -> Value {
    patched(Kind::Node, "here", json!({}), patch)
}

pub fn kind_of(json: &Value) -> Kind {
    Kind::ALL.into_iter().find(|kind| json["kind"] == kind.name()).unwrap()
}

pub fn object(json: &Value) -> (ObjectName, Object) {
    let decoded = decode(kind_of(json), json);
    (decoded.id.unwrap().name, decoded.object.unwrap().unwrap())
}

fn patched(kind: Kind, name: &str, mut object: Value, patch: &str) -> Value {
    let identity = json!({"kind": kind.name(), "metadata": {"name": name, "namespace": "default"}});
    merge(&mut object, identity);
    merge(&mut object, serde_saphyr::from_str(&format!("{{{patch}}}")).unwrap());
    object
}

fn merge(target: &mut Value, patch: Value) {
    match patch {
        Value::Object(fields) => {
            fields.into_iter().for_each(|(key, value)| merge(&mut target[key], value));
        }
        value => *target = value,
    }
}
