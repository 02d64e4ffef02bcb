//! The kernel side: programs, maps and attachments. All of it outlives the agent.

mod filters;
mod flows;
mod hooks;
pub mod loopback;
pub mod nat;
mod node;
pub mod services;
mod shortcuts;
pub mod tag;
pub mod upgrade;

use anyhow::Result;
pub use filters::Wakeup;
pub use flows::FLOW_TICK;
use flows::Flows;
use hooks::Hooks;
use nat::Nat;
use node::NodeMaps;
pub use node::ensure_node_ports_stay_open;
use proxy_common::{
    base::symbol::Feature,
    node::{Occupancy, Status},
    settings::Settings,
};
use services::{KernelMaps, Kind, Services};
pub use services::{Outcome, service_id};
pub use shortcuts::{FlagOverride, flag_override};
pub use tag::deleted_entries;
pub use upgrade::WaitingFlows;

use crate::{
    bpf::{
        anchor, clock,
        heartbeat::HeartbeatWriter,
        map::{self, Cached},
        pins::{Lock, Pins},
        preflight,
        programs::{Programs, Symbols},
        sys,
    },
    host::Inventory,
    model::ObjectName,
    options::{NodePolicy, Options, SocketLb},
    plan::ServicePlan,
};

/// Dropping this value leaves everything in the kernel running.
pub struct Dataplane {
    /// Each feature changes only its own part of the settings.
    pub settings: Cached<Settings>,
    options: Options,
    pins: Pins,
    hooks: Hooks,
    heartbeat_writer: HeartbeatWriter,
    services: Services<KernelMaps>,
    flows: Flows,
    nat: Nat,
    rules: shortcuts::News,
    masquerade_bit: u8,
    node_maps: NodeMaps,
    status: Cached<Status>,
    node: Option<(NodePolicy, Inventory)>,
    _lock: Lock,
}

impl Dataplane {
    /// Checks the node, adopts what is pinned and loads the programs. It attaches nothing.
    pub fn open(options: &Options, heartbeat_writer: HeartbeatWriter) -> Result<Self> {
        preflight::privileges()?;
        preflight::preemption()?;
        let has_own_bpffs = preflight::ensure_bpffs(&options.pins.pin_dir)?;
        let pins = Pins::at(&options.pins.pin_dir);
        if !pins.exist() {
            anchor::take_over(&pins)?;
        }
        let lock = pins.acquire()?;
        if has_own_bpffs {
            pins.begin_anchor()?;
        }
        let (mut nat, symbols) = Nat::assess(options.nat)?;
        if let Some(cause) =
            symbols.lack(Feature::Sockets).filter(|_| options.socket_lb != SocketLb::Off)
        {
            tracing::warn!("{}", preflight::no_socket_path(cause));
        }
        // Only a first start fails here. Later, exiting would leave an earlier agent's programs to
        // go stale.
        if !pins.has_attachments()? {
            nat.verdict()?;
        }
        let mut programs = Programs::open(options, &pins, symbols)?;
        programs.load_usual(options)?;
        let mut settings = Cached::adopt(pins.map(&map::SETTINGS)?)?;
        let inherited = upgrade::inherited_settings(&pins)?;
        settings.update(|it| *it = inherited)?;
        upgrade::fill_new_slots(&pins)?;
        upgrade::sysctls::note(&pins, &inherited.offload)?;
        nat.start(&inherited.nat)?;
        Ok(Self {
            services: Services::adopt(KernelMaps::open(options, &pins, &programs)?)?,
            flows: Flows::open(options, nat.engine(), &pins, &programs)?,
            nat,
            rules: shortcuts::start(options, &pins, &mut programs)?,
            masquerade_bit: 0,
            node_maps: NodeMaps::open(&pins, &programs)?,
            settings,
            status: Cached::adopt(pins.map(&map::STATUS)?)?,
            node: None,
            options: options.clone(),
            hooks: Hooks::prepare(options, &pins, programs, heartbeat_writer.clone())?,
            heartbeat_writer,
            pins,
            _lock: lock,
        })
    }

    /// Tells the programs about the node, and attaches them to new devices. Call it before the first
    /// [`Self::apply`], and again whenever either argument changes.
    pub fn configure(&mut self, policy: &NodePolicy, inventory: &Inventory) -> Result<()> {
        self.masquerade_bit = policy.masquerade_bit;
        let is_first = self.node.replace((policy.clone(), inventory.clone())).is_none();
        if is_first && let Err(error) = loopback::prepare(&self.pins) {
            tracing::warn!(
                "cannot set accept_local and route_localnet in /proc/sys/net/ipv4/conf/lo ({error}); \
                 without them the node's own packets do not reach hostNetwork backends"
            );
        }
        self.describe_node()?;
        if is_first {
            self.follow_filters(inventory)?;
        }
        let table = self.keep_table();
        self.attach_changed(inventory).and(table)
    }

    fn attach_changed(&mut self, inventory: &Inventory) -> Result<()> {
        self.hooks.attach_changed(inventory, self.nat.engine())
    }

    fn attach_all(&mut self, inventory: &Inventory) -> Result<()> {
        self.hooks.attach_all(inventory, self.nat.engine())
    }

    /// Whether every device has the programs. Pods' devices do not count, since each serves one pod
    /// only.
    pub fn serves_node_devices(&self) -> bool {
        self.node.as_ref().is_some_and(|(policy, inventory)| {
            self.hooks.are_ours()
                && self
                    .hooks
                    .refused()
                    .all(|index| node::leads_to_one_pod(index, policy, inventory))
        })
    }

    /// Keeps an earlier agent's dataplane going until this one knows the cluster: new devices are
    /// served, and nothing that depends on the Node changes.
    pub fn keep_alive(&mut self, policy: &NodePolicy, inventory: &Inventory) -> Result<()> {
        if !self.has_settings() {
            return Ok(());
        }
        self.masquerade_bit = policy.masquerade_bit;
        self.node_maps.add_devices(policy, inventory)?;
        self.follow_filters(inventory)?;
        self.attach_changed(inventory)
    }

    /// Whether this agent or an earlier one has configured the programs.
    fn has_settings(&self) -> bool {
        self.settings.value.node.timeouts != Default::default()
    }

    fn describe_node(&mut self) -> Result<()> {
        let Some((policy, inventory)) = &self.node.clone() else { return Ok(()) };
        let mut settings = node::settings(&self.options, policy, sys::netns_cookie()?);
        let moved = self.node_maps.write(policy, inventory)?;
        // A change of engine is left to `follow_filters`, which writes the nftables table first.
        if self.settings.value.nat.engine == self.engine() {
            self.write_nat_settings(inventory, self.settings.value.nat.has_ipsec)?;
        }
        // A socket is translated only if the programs can check that no rule in its namespace would
        // notice.
        let can_see = self.symbols().lack(Feature::Sockets).is_none();
        settings.translate_node_sockets &= can_see;
        settings.translate_pod_sockets &= can_see;
        let epoch = self.settings.value.node.epoch;
        settings.epoch = if moved { epoch.next() } else { epoch };
        Ok(self.settings.update(|it| it.node = settings)?)
    }

    /// Puts a plan in force; `None` removes a Service. A plan that fails is logged, and tried again
    /// by [`Self::reconcile`]. Call [`Self::announce`] after a batch of plans.
    pub fn apply(&mut self, name: &ObjectName, plan: Option<ServicePlan>) -> Outcome {
        self.services.apply(name, plan)
    }

    /// Completes a batch of changes: sends the nftables elements, makes UDP flows check their
    /// backends again, and updates the status.
    pub fn announce(&mut self) {
        if let Err(error) = self.finish_sync() {
            tracing::error!(
                "cannot announce a change to the programs, and will try again: {error:#}"
            );
        }
    }

    pub fn pins(&self) -> &Pins {
        &self.pins
    }

    pub fn programs(&mut self) -> &mut Programs {
        self.hooks.programs()
    }

    pub fn symbols(&self) -> &Symbols {
        self.hooks.symbols()
    }

    /// The node's devices and addresses, as of the last [`Self::configure`].
    pub fn inventory(&self) -> Option<&Inventory> {
        self.node.as_ref().map(|(_, inventory)| inventory)
    }

    /// Whether this agent's programs have replaced those of an earlier one.
    pub fn has_taken_over(&self) -> bool {
        self.hooks.are_ours()
    }

    /// Has the flow table grow to its full size, without waiting for it to fill.
    pub fn expect_many_flows(&mut self) {
        self.flows.grows_at_once = true;
    }

    /// What has become of a Service's latest plan by now.
    pub fn outcome(&self, name: &ObjectName) -> Outcome {
        self.services.outcome(name)
    }

    /// Whether [`Self::reconcile`] should follow at once: an applied Service may still have
    /// endpoints and frontends that an earlier agent wrote.
    pub fn has_stale_rows(&self) -> bool {
        self.services.has_stale_rows()
    }

    /// Compares the maps and attachments with what they should be, and repairs them. With `prune`
    /// it also removes Services that were not applied, so pass that only once all are known.
    pub fn reconcile(&mut self, prune: bool) -> Result<()> {
        let node = self.describe_node();
        self.services.maps().repair()?;
        let services = self.services.reconcile(prune);
        self.finish_sync()?;
        if prune && node.is_ok() && services.is_ok() && self.hooks.awaits_maps() {
            self.hooks.note_maps_filled();
            self.keep_table()?;
        }
        let node = node.and_then(|()| match self.node.clone() {
            Some((_, inventory)) => self.attach_all(&inventory),
            None => Ok(()),
        });
        node.and(services.map_err(Into::into))
    }

    /// Resizes and repairs the flow table, and keeps its collector going. Call it every
    /// [`FLOW_TICK`]. The call does not block, however many flows there are.
    pub fn maintain_flows(&mut self) -> Result<()> {
        if self.translations().is_in_use() {
            tag::table::renew_alive();
        }
        if self.hooks.are_ours() && self.flows.maintain(self.hooks.programs())? {
            let flows = self.flows.occupancy()?;
            self.status.update(|status| status.flows = flows)?;
        }
        Ok(())
    }

    fn finish_sync(&mut self) -> Result<()> {
        let translated = self.flush_elements();
        self.settings.update(|it| it.node.epoch = it.node.epoch.next())?;
        let flows = self.flows.occupancy()?;
        let occupancy = |kind| {
            let limit = self.services.maps().limit(kind);
            Occupancy { used: self.services.count(kind).min(limit), limit }
        };
        let is_informed = self.heartbeat_writer.is_informed();
        self.status.update(|status| {
            *status = Status {
                synced_at: if is_informed { clock::unix_time() } else { status.synced_at },
                frontends: occupancy(Kind::Frontends),
                backends: occupancy(Kind::Backends),
                endpoints: occupancy(Kind::Endpoints),
                services: occupancy(Kind::Services),
                flows,
                services_waiting: self.services.waiting() as u32,
                _pad: 0,
            }
        })?;
        translated
    }
}
