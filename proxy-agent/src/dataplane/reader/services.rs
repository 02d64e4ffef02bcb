//! Services: their names, frontends, endpoints and source ranges.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
};

use anyhow::Result;
use ipnet::IpNet;
use proxy_common::{
    net::{Addr, Peer},
    service::{
        Affinity, AffinityKey, BackendSet, EndpointState, Frontend, FrontendKey, ServiceId,
        ServiceLabel, SetId, SlotKey, SourceRange,
    },
};

use super::Reader;
use crate::dataplane::map::{self, SourceRangeKey};

type Endpoints = Vec<(Peer, EndpointState)>;

impl Reader {
    pub(crate) fn label(&self, service: ServiceId) -> Result<Option<ServiceLabel>> {
        Ok(self.pins.map(&map::SERVICES)?.get(&service)?)
    }

    pub(crate) fn labels(&self) -> Result<Vec<(ServiceId, ServiceLabel)>> {
        let mut labels = Vec::new();
        self.pins.map(&map::SERVICES)?.scan(|service, label| labels.push((service, label)))?;
        Ok(labels)
    }

    pub(crate) fn frontend(&self, key: &FrontendKey) -> Result<Option<Frontend>> {
        Ok(self.pins.map(&map::FRONTENDS)?.get(key)?)
    }

    pub(crate) fn frontends(&self) -> Result<Vec<(FrontendKey, Frontend)>> {
        let mut frontends = Vec::new();
        self.pins.map(&map::FRONTENDS)?.scan(|key, frontend| frontends.push((key, frontend)))?;
        Ok(frontends)
    }

    /// The endpoints of the `wanted` Services, each sorted by address.
    pub(crate) fn endpoints(
        &self,
        wanted: impl Fn(ServiceId) -> bool,
    ) -> Result<HashMap<ServiceId, Endpoints>> {
        let mut endpoints = HashMap::<_, Endpoints>::new();
        self.pins.map(&map::ENDPOINTS)?.scan(|key, state| {
            if wanted(key.service) {
                endpoints.entry(key.service).or_default().push((key.backend, state));
            }
        })?;
        endpoints.values_mut().for_each(|endpoints| endpoints.sort_unstable());
        Ok(endpoints)
    }

    /// The backends among which the programs choose.
    pub(crate) fn backends(&self, set: &BackendSet) -> Result<HashSet<Peer>> {
        let backends = self.pins.map(&map::BACKENDS)?;
        let slots = (0..set.count).map(|slot| backends.get(&SlotKey::new(set.set, slot)));
        Ok(slots.map_while(Result::transpose).collect::<Result<_, _>>()?)
    }

    pub(crate) fn affinity(&self, service: ServiceId, client: Addr) -> Result<Option<Affinity>> {
        Ok(self.pins.map(&map::AFFINITY)?.get(&AffinityKey { service, client })?)
    }

    pub(crate) fn is_in_source_ranges(&self, set: SetId, source: Addr) -> Result<bool> {
        let range = SourceRange::new(set, source);
        let key = SourceRangeKey { prefix_len: SourceRange::BITS, range };
        Ok(self.pins.map(&map::SOURCE_RANGES)?.get(&key)?.is_some())
    }

    pub(crate) fn source_ranges(&self) -> Result<HashMap<SetId, Vec<IpNet>>> {
        let mut sets = HashMap::<_, Vec<_>>::new();
        self.pins.map(&map::SOURCE_RANGES)?.scan(|key, _| {
            let network = IpAddr::from(Addr { octets: key.range.source });
            let host_bits = SourceRange::BITS.saturating_sub(key.prefix_len) as u8;
            let prefix_len = IpNet::from(network).max_prefix_len().saturating_sub(host_bits);
            let set = SetId { id: u64::from_ne_bytes(key.range.set) };
            sets.entry(set).or_default().extend(IpNet::new(network, prefix_len));
        })?;
        sets.values_mut().for_each(|ranges| ranges.sort_unstable());
        Ok(sets)
    }
}
