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

/// A Service, a slice and a Node, with every field that the proxy reads.
pub fn objects() -> [Value; 3] {
    let service_fields = "
        metadata: {resourceVersion: '7', annotations: {kube-ebpf-proxy.io/algorithm: maglev}},
        spec: {
          type: LoadBalancer, clusterIPs: [10.96.0.1, 'fd00::1'], ipFamilies: [IPv4, IPv6],
          externalIPs: [192.0.2.1], loadBalancerSourceRanges: [192.0.2.0/24, 'fd00::/8'],
          externalTrafficPolicy: Local, internalTrafficPolicy: Cluster, healthCheckNodePort: 32000,
          sessionAffinity: ClientIP, sessionAffinityConfig: {clientIP: {timeoutSeconds: 60}},
          ports: [{name: a, port: 80, nodePort: 30080}, {name: b, port: 53, protocol: UDP}]},
        status: {loadBalancer: {ingress: [{ip: 192.0.2.2, ipMode: VIP}]}}";
    let slice_fields = "
        metadata: {annotations:
          {endpoints.kubernetes.io/last-change-trigger-time: '2024-01-02T03:04:05Z'}},
        ports: [{name: a, port: 8080, protocol: TCP}],
        endpoints: [
          {addresses: [10.0.0.1], nodeName: here, conditions: {ready: true, terminating: false}},
          {addresses: [10.0.0.2], hints: {forZones: [{name: z}], forNodes: [{name: here}]}}]";
    let node_fields = "
        metadata: {labels: {topology.kubernetes.io/zone: z}},
        spec: {podCIDRs: [10.0.0.0/24, 'fd00:1::/64'], taints: [{key: k, effect: NoSchedule}]},
        status: {addresses: [{type: InternalIP, address: 192.0.2.9}]}";
    [service("web", service_fields), slice("web-1", "web", slice_fields), node(node_fields)]
}
