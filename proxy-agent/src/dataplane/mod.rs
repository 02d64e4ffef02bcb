//! The kernel side: programs, maps and attachments. All of it outlives the agent.

mod attach;
mod bpf_log;
mod checkup;
mod flows;
mod loopback;
mod map;
mod node;
mod options;
mod pins;
mod preflight;
mod programs;
mod reader;
mod services;
mod sys;
mod table;

use std::{io, time::SystemTime};

use anyhow::{Context, Result};
pub(crate) use attach::{Attachment, Mechanism, UnservedDevices};
pub(crate) use checkup::{Checkup, checkup};
use flows::Flows;
pub(crate) use flows::{FLOW_TICK, kernel_time};
use map::Map;
pub use options::{NodePolicy, NodePortAddresses, Options, PinDir, PodDetector, SocketLb};
use pins::{Lock, Pins};
use programs::Programs;
use proxy_common::node::{Occupancy, Settings, Status};
pub(crate) use reader::TrackedFlow;
pub use reader::{Reader, Stats};
use services::{KernelStore, Kind, Services};
use table::Table;

use crate::{host::Inventory, model::ObjectName, plan::ServicePlan};

const COLLECTOR: &str = "kep_collect";

/// Dropping it leaves everything in the kernel running.
pub struct Dataplane {
    options: Options,
    pins: Pins,
    programs: Programs,
    socket_hooks: attach::Sockets,
    device_hooks: attach::Devices,
    services: Services<KernelStore>,
    flows: Flows,
    devices: Table,
    addresses: Table,
    settings: Copied<Settings>,
    status: Copied<Status>,
    node: Option<(NodePolicy, Inventory)>,
    _lock: Lock,
}

/// A map's one value, and the agent's copy of it.
struct Copied<V> {
    map: Map<u32, V>,
    value: V,
}

impl<V: map::Layout + Default> Copied<V> {
    fn adopt(map: Map<u32, V>) -> io::Result<Self> {
        Ok(Self { value: map.read()?, map })
    }

    fn update(&mut self, change: impl FnOnce(&mut V)) -> io::Result<()> {
        change(&mut self.value);
        self.map.write(&self.value)
    }
}

impl Dataplane {
    /// Checks the node, adopts what is pinned and loads the programs. It attaches nothing.
    pub fn open(options: &Options) -> Result<Self> {
        preflight::privileges()?;
        preflight::ensure_bpffs(&options.pins.pin_dir)?;
        let pins = Pins::at(&options.pins.pin_dir);
        let lock = pins.acquire()?;
        let mut programs = Programs::open(options, &pins)?;
        programs.get(COLLECTOR)?;
        Ok(Self {
            socket_hooks: attach::Sockets::prepare(options, &mut programs)?,
            device_hooks: attach::Devices::prepare(&mut programs)?,
            services: Services::adopt(KernelStore::open(options, &pins, &programs)?)?,
            flows: Flows::open(options, &pins, &programs)?,
            devices: Table::open(map::DEVICES.name, 1024, &pins, &programs)?,
            addresses: Table::open(map::ADDRESSES.name, 1024, &pins, &programs)?,
            settings: Copied::adopt(pins.map(&map::SETTINGS)?)?,
            status: Copied::adopt(pins.map(&map::STATUS)?)?,
            node: None,
            options: options.clone(),
            pins,
            programs,
            _lock: lock,
        })
    }

    /// Tells the programs about the node, and attaches them. Call it before the first
    /// [`Self::apply`], and again whenever either argument changes.
    pub fn configure(&mut self, policy: &NodePolicy, inventory: &Inventory) -> Result<()> {
        if self.node.replace((policy.clone(), inventory.clone())).is_none()
            && let Err(error) = loopback::prepare(&self.pins)
        {
            tracing::warn!(
                "cannot set accept_local and route_localnet in /proc/sys/net/ipv4/conf/lo ({error}); \
                 without them the node's own packets do not reach hostNetwork backends"
            );
        }
        self.serve_node()
    }

    /// Keeps an earlier agent's dataplane going until this one knows the cluster: new devices are
    /// served, and nothing that depends on the Node changes.
    pub fn keep_alive(&mut self, policy: &NodePolicy, inventory: &Inventory) -> Result<()> {
        if !self.has_settings() {
            return Ok(());
        }
        let mut devices = node::devices(policy, inventory);
        self.pins.map(&map::DEVICES)?.scan(|index, known| {
            devices.entry(index).and_modify(|device| *device = known);
        })?;
        node::mirror(&mut self.devices, &devices).context("cannot write the devices")?;
        self.device_hooks.attach(inventory, &self.pins, &mut self.programs)
    }

    /// Whether this agent or an earlier one has configured the programs.
    fn has_settings(&self) -> bool {
        self.settings.value.timeouts != Default::default()
    }

    fn serve_node(&mut self) -> Result<()> {
        let Some((policy, inventory)) = &self.node else { return Ok(()) };
        let mut settings = node::settings(&self.options, policy, sys::netns_cookie()?);
        node::mirror(&mut self.devices, &node::devices(policy, inventory))
            .context("cannot write the devices")?;
        let moved = node::mirror(&mut self.addresses, &node::addresses(policy, inventory))
            .context("cannot write the node's addresses")?;
        let epoch = self.settings.value.epoch;
        settings.epoch = if moved { epoch.next() } else { epoch };
        self.settings.update(|old| *old = settings)?;
        let devices = self.device_hooks.attach(inventory, &self.pins, &mut self.programs);
        self.socket_hooks.attach(&self.pins, &mut self.programs).and(devices)
    }

    /// Puts plans in force; `None` removes a Service. One that fails is logged, keeps its earlier
    /// plan, and is tried again by [`Self::reconcile`].
    pub fn apply(&mut self, plans: impl IntoIterator<Item = (ObjectName, Option<ServicePlan>)>) {
        plans.into_iter().for_each(|(name, plan)| self.services.apply(name, plan));
        if let Err(error) = self.finish_sync() {
            tracing::error!(
                "cannot announce a change to the programs, and will try again: {error}"
            );
        }
    }

    /// Compares the maps and attachments with what they should be, and repairs them. With `prune`
    /// it also removes Services that were not applied, so pass that only once all are known.
    pub fn reconcile(&mut self, prune: bool) -> Result<()> {
        let node = self.serve_node();
        self.services.store().repair()?;
        let services = self.services.reconcile(prune);
        self.finish_sync()?;
        self.forget_deleted_services()?;
        node.and(services.map_err(Into::into))
    }

    /// Expires flows. Call it every [`FLOW_TICK`].
    pub fn collect_flows(&mut self) -> Result<()> {
        if self.has_settings()
            && self.flows.tend(self.programs.get(COLLECTOR)?).context("cannot expire flows")?
        {
            self.status.update(|status| status.flows = self.flows.occupancy())?;
        }
        Ok(())
    }

    fn finish_sync(&mut self) -> io::Result<()> {
        self.settings.update(|settings| settings.epoch = settings.epoch.next())?;
        let occupancy = |kind| {
            let limit = self.services.store().limit(kind);
            Occupancy { used: self.services.count(kind).min(limit), limit }
        };
        self.status.update(|status| {
            *status = Status {
                synced_at: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
                frontends: occupancy(Kind::Frontends),
                backends: occupancy(Kind::Backends),
                endpoints: occupancy(Kind::Endpoints),
                services: occupancy(Kind::Services),
                flows: self.flows.occupancy(),
                services_waiting: self.services.waiting() as u32,
                _pad: 0,
            }
        })
    }

    fn forget_deleted_services(&self) -> Result<()> {
        let (services, connections) =
            (self.pins.map(&map::SERVICES)?, self.pins.map(&map::CONNECTIONS)?);
        let mut counted = Vec::new();
        connections.scan(|service, _| counted.push(service))?;
        for service in counted {
            if !self.options.count_connections || services.get(&service)?.is_none() {
                connections.delete(&service)?;
            }
        }
        Ok(())
    }
}

/// Removes everything that any agent attached, pinned or changed, of whatever layout.
pub fn cleanup(options: &Options) -> Result<()> {
    preflight::privileges()?;
    let pins = Pins::at(&options.pins.pin_dir);
    let lock = pins.exist().then(|| pins.lock()).transpose()?;
    // Filters outlive their pins, as when the BPF file system was a container's own.
    let inventory = Inventory::read().context("cannot list the devices")?;
    attach::detach_all(&pins, &inventory).context("cannot detach the programs")?;
    if lock.is_some() {
        loopback::restore(&pins).context("cannot restore the loopback device's sysctls")?;
        pins.remove_all()
            .with_context(|| format!("cannot remove {}", options.pins.pin_dir.display()))?;
    }
    Ok(())
}
