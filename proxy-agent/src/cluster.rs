//! The objects that the agent knows, and which Services have changed.

#[cfg(test)]
mod tests;

use std::{
    collections::{HashMap, HashSet},
    mem,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::SystemTime,
};

use crate::{
    model::{EndpointSlice, Kind, Node, Object, ObjectId, ObjectName, Service},
    plan::{self, Policy, ServicePlan},
    source::Event,
};

pub struct Cluster {
    node: Option<(ObjectName, Arc<Node>)>,
    /// The node's zone. It outlasts a Node that is deleted, or created again and not yet labelled.
    zone: Option<String>,
    peers: HashMap<ObjectName, Arc<[IpAddr]>>,
    services: HashMap<ObjectName, Arc<Service>>,
    slices: HashMap<ObjectName, Arc<EndpointSlice>>,
    slices_by_service: HashMap<ObjectName, Vec<Arc<EndpointSlice>>>,
    /// The backends that fail their Service's active check, sorted.
    down: HashMap<ObjectName, Vec<SocketAddr>>,
    /// For each list under way, the known objects that have not appeared in it yet.
    unconfirmed: HashMap<Kind, HashSet<ObjectName>>,
    listed: HashSet<Kind>,
    partly_listed: bool,
    /// Services whose slices may be in the part that is not listed yet. Planning one would take
    /// away the endpoints that an earlier agent programmed.
    withheld: HashSet<ObjectName>,
    changes: Changes,
    started: SystemTime,
}

/// What happened since the last [`Cluster::take_changes`].
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Changes {
    /// The Services to plan again, deleted ones included.
    pub services: HashSet<ObjectName>,
    /// Whether [`Cluster::peers`] has changed.
    pub has_new_peers: bool,
    /// How many times a Service changed.
    pub service_changes: u64,
    /// How many times an EndpointSlice changed.
    pub endpoint_changes: u64,
    /// When the pod or Service behind each slice's change was changed, if after the agent's start.
    pub trigger_times: Vec<SystemTime>,
}

impl Default for Cluster {
    fn default() -> Self {
        Self {
            node: None,
            zone: None,
            peers: HashMap::new(),
            services: HashMap::new(),
            slices: HashMap::new(),
            slices_by_service: HashMap::new(),
            down: HashMap::new(),
            unconfirmed: HashMap::new(),
            listed: HashSet::new(),
            partly_listed: false,
            withheld: HashSet::new(),
            changes: Changes::default(),
            started: SystemTime::now(),
        }
    }
}

impl Cluster {
    pub fn apply(&mut self, event: Event) {
        match event {
            Event::Updated(name, object) => self.update(name, object),
            Event::Deleted(id) => self.delete(id),
            Event::Unreadable(ObjectId { kind, name }) => self.confirm(kind, &name),
            Event::ListStarted(kind) => self.start_list(kind),
            Event::ListFinished(kind) => self.finish_list(kind),
            Event::PartlyListed => self.partly_listed = true,
            Event::Failing(..) | Event::Recovered(_) => {}
        }
    }

    /// Whether every kind has been listed in full, so that what is not here can be pruned.
    pub fn is_listed(&self) -> bool {
        Kind::ALL.iter().all(|kind| self.listed.contains(kind))
    }

    /// Whether the changes can be programmed, even if nothing can be pruned yet.
    pub fn can_apply(&self) -> bool {
        self.is_listed() || self.partly_listed
    }

    /// Whether the source has told yet if this node has a Node object.
    pub fn is_node_listed(&self) -> bool {
        self.listed.contains(&Kind::Node) || self.partly_listed
    }

    pub fn node(&self) -> Option<&Node> {
        self.node.as_ref().map(|(_, node)| &**node)
    }

    /// The nodes' addresses, once they have been listed.
    pub fn peers(&self) -> Option<&HashMap<ObjectName, Arc<[IpAddr]>>> {
        self.listed.contains(&Kind::Peer).then_some(&self.peers)
    }

    pub fn pending_changes(&self) -> &Changes {
        &self.changes
    }

    pub fn take_changes(&mut self) -> Changes {
        mem::take(&mut self.changes)
    }

    /// Marks every Service to be planned again, as a changed [`Policy`] needs.
    pub fn mark_all(&mut self) {
        for name in self.names(Kind::Service) {
            self.mark(name);
        }
    }

    /// Records the result of a backend's active check. A backend that is down counts as not ready.
    pub fn set_down(&mut self, service: &ObjectName, backend: SocketAddr, is_down: bool) {
        let down = self.down.entry(service.clone()).or_default();
        match down.binary_search(&backend) {
            Err(place) if is_down => down.insert(place, backend),
            Ok(place) if !is_down => _ = down.remove(place),
            _ => {}
        }
        if down.is_empty() {
            self.down.remove(service);
        }
        self.touch(service);
    }

    /// Marks a Service to be planned again, if there is one.
    pub fn touch(&mut self, service: &ObjectName) {
        if self.services.contains_key(service) {
            self.mark(service.clone());
        }
    }

    pub fn service(&self, name: &ObjectName) -> Option<&Service> {
        self.services.get(name).map(|service| &**service)
    }

    pub fn slices(&self, service: &ObjectName) -> &[Arc<EndpointSlice>] {
        self.slices_by_service.get(service).map_or(&[], Vec::as_slice)
    }

    /// How many nodes have an endpoint. This reads every endpoint.
    pub fn count_nodes(&self) -> usize {
        let endpoints = self.slices.values().flat_map(|slice| &slice.endpoints);
        HashSet::<_>::from_iter(endpoints.map(|it| &it.placement.node)).len()
    }

    /// `None` if the Service is gone, or has no frontend on this node.
    pub fn plan(&self, name: &ObjectName, policy: &Policy) -> Option<ServicePlan> {
        let down = self.down.get(name).map_or(&[][..], Vec::as_slice);
        plan::plan(self.services.get(name)?, self.slices(name), down, self.zone.as_deref(), policy)
    }

    fn names(&self, kind: Kind) -> HashSet<ObjectName> {
        match kind {
            Kind::Node => self.node.iter().map(|(name, _)| name.clone()).collect(),
            Kind::EndpointSlice => self.slices.keys().cloned().collect(),
            Kind::Service => self.services.keys().cloned().collect(),
            Kind::Peer => self.peers.keys().cloned().collect(),
        }
    }

    fn start_list(&mut self, kind: Kind) {
        self.unconfirmed.insert(kind, self.names(kind));
    }

    fn confirm(&mut self, kind: Kind, name: &ObjectName) {
        if let Some(unconfirmed) = self.unconfirmed.get_mut(&kind) {
            unconfirmed.remove(name);
        }
    }

    fn finish_list(&mut self, kind: Kind) {
        for name in self.unconfirmed.remove(&kind).unwrap_or_default() {
            self.delete(ObjectId { kind, name });
        }
        self.changes.has_new_peers |= self.listed.insert(kind) && kind == Kind::Peer;
        if self.is_listed() {
            self.changes.services.extend(mem::take(&mut self.withheld));
        }
    }

    fn update(&mut self, name: ObjectName, object: Object) {
        match object {
            Object::Node(node) => {
                self.confirm(Kind::Node, &name);
                self.set_node(Some((name, node)));
            }
            Object::Peer(ips) => {
                self.confirm(Kind::Peer, &name);
                self.changes.has_new_peers |= self.peers.insert(name, ips.clone()) != Some(ips);
            }
            Object::EndpointSlice(slice) => {
                self.confirm(Kind::EndpointSlice, &name);
                let old = self.slices.insert(name.clone(), slice.clone());
                self.replace_slice(&name.namespace, old, Some(slice));
            }
            Object::Service(service) => {
                self.confirm(Kind::Service, &name);
                if self.services.get(&name) != Some(&service) {
                    self.services.insert(name.clone(), service);
                    self.changes.service_changes += 1;
                    self.mark(name);
                }
            }
        }
    }

    fn delete(&mut self, ObjectId { kind, name }: ObjectId) {
        match kind {
            Kind::Node => self.set_node(None),
            Kind::Peer => self.changes.has_new_peers |= self.peers.remove(&name).is_some(),
            Kind::EndpointSlice => {
                let old = self.slices.remove(&name);
                self.replace_slice(&name.namespace, old, None);
            }
            Kind::Service => {
                if self.services.remove(&name).is_some() {
                    self.changes.service_changes += 1;
                    self.changes.services.insert(name);
                }
            }
        }
    }

    fn set_node(&mut self, node: Option<(ObjectName, Arc<Node>)>) {
        let old = mem::replace(&mut self.node, node);
        let Some((_, new)) = &self.node else { return };
        let had_zone = old.is_some_and(|(_, old)| old.zone.is_some());
        if new.zone != self.zone && (new.zone.is_some() || had_zone) {
            self.zone = new.zone.clone();
            self.mark_all();
        }
    }

    fn replace_slice(
        &mut self,
        namespace: &Arc<str>,
        old: Option<Arc<EndpointSlice>>,
        new: Option<Arc<EndpointSlice>>,
    ) {
        let owner = |slice: &EndpointSlice| ObjectName {
            namespace: namespace.clone(),
            name: slice.service.clone(),
        };
        if let Some(old) = &old
            && let Some(siblings) = self.slices_by_service.get_mut(&owner(old))
            && let Some(index) = siblings.iter().position(|slice| Arc::ptr_eq(slice, old))
        {
            siblings.swap_remove(index);
            if siblings.is_empty() {
                self.slices_by_service.remove(&owner(old));
            }
        }
        if let Some(new) = &new {
            // Most Services have one slice, and a `Vec` would start with room for four.
            let siblings = self.slices_by_service.entry(owner(new));
            siblings.or_insert_with(|| Vec::with_capacity(1)).push(new.clone());
        }

        if old.as_deref().map(routing) == new.as_deref().map(routing) {
            return;
        }
        self.changes.endpoint_changes += 1;
        let earlier = old.as_ref().and_then(|old| old.trigger_time);
        let time = new.as_ref().and_then(|new| new.trigger_time);
        self.changes.trigger_times.extend(time.filter(|&t| t > self.started && time != earlier));
        for service in old.iter().chain(&new).map(|slice| owner(slice)) {
            if self.services.contains_key(&service) {
                self.withheld.remove(&service);
                self.changes.services.insert(service);
            }
        }
    }

    fn mark(&mut self, service: ObjectName) {
        if self.is_listed() || self.slices_by_service.contains_key(&service) {
            self.changes.services.insert(service);
        } else {
            self.withheld.insert(service);
        }
    }
}

/// The part of a slice that plans and features depend on.
fn routing(slice: &EndpointSlice) -> impl PartialEq {
    let EndpointSlice { service, family, ports, endpoints, weight, pods, flaws, .. } = slice;
    (service, family, ports, endpoints, weight, pods, flaws)
}
