//! Services: their names, frontends, endpoints and source ranges.

use std::collections::HashMap;

use anyhow::Result;
use ipnet::IpNet;
use proxy_common::{
    base::net::Peer,
    service::{EndpointState, Frontend, FrontendKey, ServiceId, ServiceLabel, SetId},
};

use super::Reader;
use crate::bpf::map;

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
            let (set, range) = map::source_range(&key);
            sets.entry(set).or_default().extend(range);
        })?;
        sets.values_mut().for_each(|ranges| ranges.sort_unstable());
        Ok(sets)
    }
}
