//! Services: their names, frontends, endpoints and source ranges.

use std::{collections::HashMap, net::IpAddr};

use anyhow::Result;
use ipnet::IpNet;
use proxy_common::{
    base::net::{Addr, Peer},
    service::{EndpointState, Frontend, FrontendKey, ServiceId, ServiceLabel, SetId, SourceRange},
};

use super::Reader;
use crate::dataplane::map;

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
