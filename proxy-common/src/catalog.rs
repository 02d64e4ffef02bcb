//! Every pinned map and every program. The kernel programs and the agent both expand these lists.

pub use crate::{
    base::net::{Addr, Family, IfIndex, Peer, Seconds},
    event::{Counters, EventSlot},
    features::{
        absence::{Heartbeat, Successor},
        anchor::{PinText, Pinned},
        dead_connections::Orphan,
        dsr::PeerNode,
        early_fragments::EarlyFragments,
        handshake::{Bucket, Counting, Ejection, Expiry, Handshake, Tally},
        least_connections::Load,
        offload::{Cell, EntryChange, Lease},
        pod_names::PodKey,
        socket::{Binding, Connected, SocketCookie, UdpBindings},
        tag::{BackendNumber, NumberKey, Pending, RecentFlows},
    },
    flow::{
        Connection, Flow, FlowFilter, FlowId, FlowKey, FragmentKey, FragmentPorts, Hook, Owner,
        table::{FlowSettings, IdPage, Sweep, TableStats},
        v1,
    },
    node::{
        Device, LocalAddress, Mac, RangeKey, Status, SubnetKey, XdpDevice,
        shortcuts::{Observer, Shortcuts},
    },
    service::{
        Affinity, AffinityKey, Cursor, EndpointKey, EndpointState, Frontend, FrontendKey, Label,
        MaglevChunk, OfferedAffinity, PortSet, ServiceId, ServiceLabel, SetId, SlotKey,
        SourceRange, SourceRangeKey, Weight, shards::ShardDirectory,
    },
    settings::Settings,
};

/// What an upgrade does with a map whose version has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// The agent computes the map from the cluster and the node, and fills a new one before it is
    /// used.
    Derived,
    /// The new map starts empty, and no connection notices.
    Disposable,
    /// Connections depend on the map, so it needs a migration.
    Live,
}

/// Expands to `$declare!` with a row for each map:
///
/// `STATIC = "name", Class version, folder: Kind[entries] Key => Value;`
///
/// The kernel keeps only the first 15 characters of a name. A change to a key or a value, or
/// to a hash that ends up in one, needs a new version, and a new [`crate::LAYOUT_VERSION`].
#[macro_export]
macro_rules! for_each_map {
    ($declare:ident) => {
        $declare! {
            FRONTENDS = "frontends", Derived 1, Maps: Table[1] FrontendKey => Frontend;
            FRONTEND_PORTS = "frontend_ports", Derived 1, Internal: Array[1] u32 => PortSet;
            BACKENDS = "backends", Derived 1, Maps: Table[1] SlotKey => Peer;
            SHARDS = "shards", Derived 1, Maps: Table[1] SetId => ShardDirectory;
            MAGLEV = "maglev", Derived 1, Maps: Table[1] SlotKey => MaglevChunk;
            ENDPOINTS = "endpoints", Derived 1, Maps: Table[1] EndpointKey => EndpointState;
            SERVICES = "services", Derived 1, Maps: Table[1] ServiceId => ServiceLabel;
            PODS = "pods", Derived 1, Maps: Table[1] PodKey => Label;
            WEIGHTS = "weights", Derived 1, Maps: Table[1] EndpointKey => Weight;
            SOURCE_RANGES = "source_ranges", Derived 1, Maps: Trie[1048576] SourceRangeKey => bool;
            NUMBERS = "numbers", Derived 1, Internal: Table[1] NumberKey => BackendNumber;
            DEVICES = "devices", Derived 1, Maps: Table[1] IfIndex => Device;
            ADDRESSES = "addresses", Derived 1, Maps: Table[1] Addr => LocalAddress;
            LOCAL_RANGES = "local_ranges", Derived 1, Maps: Trie[65536] RangeKey => LocalAddress;
            SUBNETS = "subnets", Derived 1, Maps: Trie[65536] SubnetKey => Addr;
            MACS = "macs", Derived 1, Maps: Table[1] Mac => bool;
            IPSEC_PEERS = "ipsec_peers", Derived 1, Maps: Trie[1048576] RangeKey => bool;
            HOSTED = "hosted", Derived 1, Maps: Table[1] FrontendKey => ServiceId;
            BACKEND_NODES = "homes", Derived 1, Maps: Table[1] EndpointKey => Addr;
            XDP_DEVICES = "xdp_devices", Derived 1, Maps: Hash[64] IfIndex => XdpDevice;
            SHORTCUTS = "shortcuts", Derived 1, Maps: Array[1] u32 => Shortcuts;
            OBSERVERS = "observers", Derived 1, Maps: Array[6] u32 => Observer;
            SETTINGS = "settings", Derived 2, Maps: Array[1] u32 => Settings;
            STATUS = "status", Derived 1, Maps: Array[1] u32 => Status;

            CURSORS = "cursors", Disposable 2, Maps: Lru[16384] ServiceId => Cursor;
            OFFERS = "offers", Disposable 1, Internal: Array[1024] u32 => OfferedAffinity;
            PENDING = "pending", Disposable 1, Internal: Array[4096] u32 => Pending;
            RECENT = "recent", Disposable 1, Internal: Array[8192] u32 => RecentFlows;
            CONNECTIONS = "connections", Disposable 2, Maps: Table[1] ServiceId => u64;
            FRAGMENTS = "fragments", Disposable 1, Maps: Lru[8192] FragmentKey => FragmentPorts;
            EARLY_FRAGMENTS = "early_fragments", Disposable 1, Internal: Array[1] u32 => EarlyFragments;
            CHOSEN = "chosen", Disposable 1, Maps: Lru[8192] FrontendKey => ServiceId;
            NEXT_HOPS = "next_hops", Disposable 1, Internal: Array[1024] u32 => u32;
            LEASES = "leases", Disposable 2, Maps: Array[16384] u32 => Lease;
            CELLS = "cells", Disposable 2, Internal: Array[65536] u32 => Cell;
            ENTRY_CHANGES = "entry_changes", Disposable 1, Internal: Ring[131072] () => EntryChange;
            COUNTERS = "counters", Disposable 2, Maps: PerCpu[1] u32 => Counters;
            TRACE_UNTIL = "trace_until", Disposable 2, Maps: Array[2] u32 => Seconds;
            HEARTBEAT = "heartbeat", Disposable 1, Maps: Array[1] u32 => Heartbeat;
            SUCCESSOR = "successor", Disposable 1, Maps: Array[1] u32 => Successor;
            COUNTING = "counting", Disposable 1, Maps: Array[1] u32 => Counting;
            SYNS = "syns", Disposable 1, Internal: Array[1024] u32 => Bucket;
            HANDSHAKES = "handshakes", Disposable 2, Internal: Array[8192] u32 => Handshake;
            CONNECTED = "connected", Disposable 1, Maps: Hash[65536] SocketCookie => Connected;
            TALLIES = "tallies", Disposable 2, Maps: Hash[32768] EndpointKey => Tally;
            EJECTIONS = "ejections", Disposable 1, Maps: Hash[4096] EndpointKey => Ejection;
            LOADS = "loads", Disposable 1, Maps: Table[1] EndpointKey => Load;
            COUNTED = "counted", Disposable 1, Maps: Table[1] Connection => EndpointKey;
            STARTS = "starts", Disposable 1, Maps: Table[1] EndpointKey => Seconds;
            ORPHANS = "orphans", Disposable 1, Maps: Table[1] Connection => Orphan;
            DEPARTED = "departed", Disposable 1, Maps: Table[1] Peer => Seconds;
            ALARMS = "alarms", Disposable 1, Internal: Ring[65536] () => EndpointKey;
            EXPIRY = "expiry", Disposable 1, Internal: Timer[1] u32 => Expiry;
            EVENTS = "events", Disposable 3, Internal: Array[4096] u32 => EventSlot;
            EVENT_COUNTS = "event_counts", Disposable 1, Internal: Array[2] u32 => u64;
            COLLECTOR = "collector", Disposable 2, Internal: Timer[1] u32 => Sweep;
            HANDOVER = "handover", Disposable 2, Internal: Programs[8] u32 => u32;
            HANDED_OVER = "handed_over", Disposable 2, Internal: Array[1] u32 => bool;

            FLOWS = "flows", Live 2, Maps: Table[1] FlowId => Flow;
            TUPLES = "tuples", Live 2, Maps: Table[1] FlowKey => Owner;
            FLOW_SETTINGS = "flow_settings", Live 2, Maps: Array[1] u32 => FlowSettings;
            FLOW_CENSUS = "flow_census", Live 2, Maps: Array[1] u32 => TableStats;
            FLOW_FILTER = "flow_filter", Live 2, Internal: Array[1] u32 => FlowFilter;
            FLOW_IDS = "flow_ids", Live 2, Internal: Hash[4096] u32 => IdPage;
            ANCHOR = "kep_anchor", Live 1, Internal: Hash[4096] PinText => Pinned;
            PEERS = "peers", Live 1, Maps: Table[1] Addr => PeerNode;
            AFFINITY = "affinity", Live 2, Maps: LruTable[1] AffinityKey => Affinity;
            SOCKETS = "sockets", Live 1, Maps: Array[8192] u32 => Connected;
            SLOT_OWNERS = "slot_owners", Live 1, Internal: Array[8192] u32 => SocketCookie;
            TCP_SOCKETS = "tcp_sockets", Live 1, Internal: Sockets[0] i32 => Binding;
            UDP_SOCKETS = "udp_sockets", Live 1, Internal: Sockets[0] i32 => UdpBindings;
        }
    };
}

/// The key of a `Trie`: a length in bits, and then that many of a prefix.
pub trait TrieKey {
    type Prefix;
}

impl TrieKey for SourceRangeKey {
    type Prefix = SourceRange;
}

impl TrieKey for RangeKey {
    type Prefix = [u8; 16];
}

impl TrieKey for SubnetKey {
    type Prefix = [u8; 20];
}

/// What precedes the IP header on a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Link {
    Ethernet,
    Ip,
}

/// A hook of the socket layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Call {
    PeerName,
    Receive,
    Connect,
    Send,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Socket(Call, Family),
    /// Follows translated TCP sockets, from their handshake to their end.
    SocketOps,
    Packet(Hook, Link),
    /// Restores the tag on the veth by which the node reaches a switch, since a veth clears it.
    Gateway,
    /// Forwards in the driver what the packet programs would forward past the stack.
    Xdp,
    /// Stands in for a packet program during an upgrade from version 1 of the flow table.
    Handover(Hook, Link),
    /// Never attached: the agent runs it, to start the timers.
    Collector,
    /// Never attached: the agent runs it on the keys of version 1 of the flow table.
    Importer,
    /// Never attached: the agent runs it in a new namespace, to count the hooks that each has.
    HookCounter,
}

/// The slot of the `handover` map that holds a hook's program: the earlier release's before the
/// handover, and ours after it.
pub fn handover_slot(hook: Hook, link: Link, is_handed_over: bool) -> u32 {
    u32::from(is_handed_over) << 2 | (link as u32) << 1 | hook as u32
}

/// Expands to `$declare!` with a row for each program. Of the socket programs, those that hide or
/// follow a translation come before those that make one, and are attached in that order.
#[macro_export]
macro_rules! for_each_program {
    ($declare:ident) => {
        $declare! {
            kep_peername4: Socket(PeerName, V4) in "cgroup/getpeername4";
            kep_peername6: Socket(PeerName, V6) in "cgroup/getpeername6";
            kep_recvmsg4: Socket(Receive, V4) in "cgroup/recvmsg4";
            kep_recvmsg6: Socket(Receive, V6) in "cgroup/recvmsg6";
            kep_sockops: SocketOps in "sockops";
            kep_connect4: Socket(Connect, V4) in "cgroup/connect4";
            kep_connect6: Socket(Connect, V6) in "cgroup/connect6";
            kep_sendmsg4: Socket(Send, V4) in "cgroup/sendmsg4";
            kep_sendmsg6: Socket(Send, V6) in "cgroup/sendmsg6";
            kep_ingress: Packet(Ingress, Ethernet) in "classifier";
            kep_egress: Packet(Egress, Ethernet) in "classifier";
            kep_ingress_ip: Packet(Ingress, Ip) in "classifier";
            kep_egress_ip: Packet(Egress, Ip) in "classifier";
            kep_gateway: Gateway in "classifier";
            kep_xdp: Xdp in "xdp.frags";
            kep_up_in: Handover(Ingress, Ethernet) in "classifier";
            kep_up_out: Handover(Egress, Ethernet) in "classifier";
            kep_up_in_ip: Handover(Ingress, Ip) in "classifier";
            kep_up_out_ip: Handover(Egress, Ip) in "classifier";
            kep_collect: Collector in "classifier";
            kep_hooks: HookCounter in "classifier";
            kep_import: Importer in "classifier";
        }
    };
}
