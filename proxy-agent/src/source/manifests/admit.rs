//! What an API server would do to an object before a proxy saw it: fill in defaults, and refuse
//! what cannot work.

use serde_json::{Map, Value};

use crate::model::{
    Kind,
    decode::{Decoded, Flaw, decode},
};

const SERVICE_LABEL: &str = "kubernetes.io/service-name";
const SERVICE_TYPES: [&str; 4] = ["ClusterIP", "NodePort", "LoadBalancer", "ExternalName"];

/// The API's fields, in the parts of an object where a misspelt one changes routing. `*` stands
/// for the items of a list.
const FIELDS: [(Kind, &[&str], &str); 8] = [
    (Kind::Service, &[], "apiVersion kind metadata spec status"),
    (
        Kind::Service,
        &["spec"],
        "allocateLoadBalancerNodePorts clusterIP clusterIPs externalIPs externalName \
         externalTrafficPolicy healthCheckNodePort internalTrafficPolicy ipFamilies ipFamilyPolicy \
         loadBalancerClass loadBalancerIP loadBalancerSourceRanges ports publishNotReadyAddresses \
         selector sessionAffinity sessionAffinityConfig trafficDistribution type",
    ),
    (Kind::Service, &["spec", "ports", "*"], "appProtocol name nodePort port protocol targetPort"),
    (Kind::EndpointSlice, &[], "addressType apiVersion endpoints kind metadata ports"),
    (Kind::EndpointSlice, &["ports", "*"], "appProtocol name port protocol"),
    (
        Kind::EndpointSlice,
        &["endpoints", "*"],
        "addresses conditions deprecatedTopology hints hostname nodeName targetRef zone",
    ),
    (Kind::EndpointSlice, &["endpoints", "*", "conditions"], "ready serving terminating"),
    (Kind::EndpointSlice, &["endpoints", "*", "hints"], "forNodes forZones"),
];

pub fn admit(kind: Kind, fields: Map<String, Value>) -> Decoded {
    let mut object = Value::Object(fields);
    set_default(object.get_mut("metadata"), "namespace", "default");
    for port in object.get_mut("ports").and_then(Value::as_array_mut).into_iter().flatten() {
        set_default(Some(port), "name", "");
    }

    let mut decoded = decode(kind, &object);
    if let Err(flaw) = check_names(kind, &object["metadata"]) {
        // A mistyped name must not pass for the removal of the object that was meant.
        return Decoded { id: None, object: Err(flaw), ..decoded };
    }
    let warnings = &mut decoded.skipped;
    for (_, path, known) in FIELDS.iter().filter(|(of, ..)| *of == kind) {
        find_unknown(&object, path, known, "", warnings);
    }
    match kind {
        Kind::Service if decoded.object.is_ok() => {
            if let Err(flaw) = check_service(&object["spec"], warnings) {
                decoded.object = Err(flaw);
            }
        }
        Kind::EndpointSlice if object["metadata"]["labels"][SERVICE_LABEL].is_null() => {
            let cause = format!("without the label {SERVICE_LABEL}, no Service uses it");
            warnings.push(Flaw::new("metadata", cause));
        }
        _ => {}
    }
    decoded
}

fn set_default(map: Option<&mut Value>, key: &str, default: &str) {
    if let Some(map @ Value::Object(_)) = map
        && (map[key].is_null() || map[key] == "")
    {
        map[key] = default.into();
    }
}

fn check_names(kind: Kind, metadata: &Value) -> Result<(), Flaw> {
    let is_label = |label: &str| {
        let allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
        !label.is_empty() && label.bytes().all(allowed) && label.trim_matches('-') == label
    };
    for (field, name, dotted) in [
        ("name", &metadata["name"], kind != Kind::Service),
        ("namespace", &metadata["namespace"], false),
        (&format!("labels.{SERVICE_LABEL}"), &metadata["labels"][SERVICE_LABEL], false),
    ] {
        let Some(name) = name.as_str().filter(|name| !name.is_empty()) else { continue };
        let longest = if dotted { 253 } else { 63 };
        if name.len() > longest || !name.split(|it| dotted && it == '.').all(is_label) {
            let cause = format!(
                "{name:?} is not a name: use up to {longest} of a-z and 0-9, with hyphens between"
            );
            return Err(Flaw::new(format!("metadata.{field}"), cause));
        }
    }
    Ok(())
}

fn check_service(spec: &Value, warnings: &mut Vec<Flaw>) -> Result<(), Flaw> {
    let text = |value: &'_ Value| value.as_str().filter(|it| !it.is_empty()).map(str::to_owned);
    let r#type = text(&spec["type"]).unwrap_or_else(|| "ClusterIP".into());
    if !SERVICE_TYPES.contains(&&*r#type) {
        let cause = format!("{type:?} is not one of {}", SERVICE_TYPES.join(", "));
        return Err(Flaw::new("spec.type", cause));
    }
    match (text(&spec["clusterIP"]), text(&spec["clusterIPs"][0])) {
        _ if r#type == "ExternalName" => return Ok(()),
        (None, None) => {
            let cause = "missing, and there is no API server to allocate it: choose an address";
            return Err(Flaw::new("spec.clusterIP", cause));
        }
        (Some(single), Some(first)) if single != first => {
            return Err(Flaw::new("spec.clusterIP", "must equal the first of spec.clusterIPs"));
        }
        (Some(ip), _) | (_, Some(ip)) if ip == "None" => return Ok(()),
        _ => {}
    }
    let ports = spec["ports"].as_array().filter(|ports| !ports.is_empty());
    let ports = ports.ok_or_else(|| Flaw::new("spec.ports", "missing: give at least one port"))?;
    for (index, port) in ports.iter().enumerate() {
        if r#type == "NodePort" && port["nodePort"].is_null() {
            let cause = "missing, and there is no API server to allocate it: choose a port";
            warnings.push(Flaw::new(format!("spec.ports[{index}].nodePort"), cause));
        }
    }
    Ok(())
}

/// `value` is at `field`, and the maps to check are at `path` below it.
fn find_unknown(value: &Value, path: &[&str], known: &str, field: &str, found: &mut Vec<Flaw>) {
    let below = |key: &str| if field.is_empty() { key.into() } else { format!("{field}.{key}") };
    match (path, value) {
        ([], Value::Object(map)) => {
            for key in map.keys().filter(|key| !known.split(' ').any(|name| name == *key)) {
                let cause = match known.split(' ').find(|name| name.eq_ignore_ascii_case(key)) {
                    Some(name) => format!("unknown field: write {name}"),
                    None => "unknown field".into(),
                };
                found.push(Flaw::new(below(key), cause));
            }
        }
        (["*", rest @ ..], Value::Array(items)) => {
            for (index, item) in items.iter().enumerate() {
                find_unknown(item, rest, known, &format!("{field}[{index}]"), found);
            }
        }
        ([key, rest @ ..], Value::Object(_)) => {
            find_unknown(&value[key], rest, known, &below(key), found);
        }
        _ => {}
    }
}
