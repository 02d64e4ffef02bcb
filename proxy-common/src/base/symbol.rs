//! What the programs need of the running kernel beyond its helpers.
//!
//! Rust has neither kfuncs nor CO-RE. So a program calls each symbol as if it were a helper, and
//! the agent replaces the call: with one to a kernel function, or with a constant. What the kernel
//! lacks becomes the constant zero, and the verifier then drops the code that depends on it.

/// Where the agent finds a symbol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Definition {
    /// One, if the kernel has all of the symbol's feature.
    Presence,
    Function(&'static str),
    /// A helper that the kernel may withhold, by its number.
    Helper(i32),
    /// The offset of a member, as in `tuplehash[1].tuple`, in a structure.
    Offset(&'static str, &'static str),
    /// The offset of a driver's own data behind a structure.
    End(&'static str),
}

/// Symbols that are of use only together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    Conntrack,
    /// Reading the kernel's memory, which lockdown forbids.
    Memory,
    /// Reading a socket's and its namespace's structures.
    Sockets,
    /// Reading a packet's and its device's structures.
    Packets,
    /// Reading a device's TC hooks, from Linux 6.6.
    Tcx,
    /// Reading a device's TC hooks, before Linux 6.6.
    Clsact,
    /// Reading which version of nftables' rules is in force.
    Nftables,
}

impl Feature {
    pub const ALL: [Self; 7] = [
        Self::Conntrack,
        Self::Memory,
        Self::Sockets,
        Self::Packets,
        Self::Tcx,
        Self::Clsact,
        Self::Nftables,
    ];
}

macro_rules! symbols {
    ($($feature:ident $name:ident = $definition:expr;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Symbol {
            $($name),*
        }

        impl Symbol {
            pub const ALL: &[(Self, Feature, Definition)] = {
                use Definition::*;
                &[$((Self::$name, Feature::$feature, $definition)),*]
            };
        }
    };
}

symbols! {
    Conntrack HasConntrack = Presence;
    Conntrack Lookup = Function("bpf_skb_ct_lookup");
    Conntrack LookupInDriver = Function("bpf_xdp_ct_lookup");
    Conntrack ChangeTimeout = Function("bpf_ct_change_timeout");
    Conntrack Release = Function("bpf_ct_release");
    Conntrack OriginalSource = Offset("nf_conn", "tuplehash[0].tuple.src.u3");
    Conntrack OriginalSourcePort = Offset("nf_conn", "tuplehash[0].tuple.src.u");
    Conntrack OriginalDestination = Offset("nf_conn", "tuplehash[0].tuple.dst.u3");
    Conntrack OriginalDestinationPort = Offset("nf_conn", "tuplehash[0].tuple.dst.u");
    Conntrack ReplySource = Offset("nf_conn", "tuplehash[1].tuple.src.u3");
    Conntrack Status = Offset("nf_conn", "status");
    Conntrack TcpState = Offset("nf_conn", "proto.tcp.state");
    Conntrack OriginalTcpFlags = Offset("nf_conn", "proto.tcp.seen[0].flags");
    Conntrack OriginalTcpMaxAck = Offset("nf_conn", "proto.tcp.seen[0].td_maxack");
    Conntrack ReplyTcpFlags = Offset("nf_conn", "proto.tcp.seen[1].flags");
    Conntrack TcpLastEnd = Offset("nf_conn", "proto.tcp.last_end");
    Conntrack TcpLastAck = Offset("nf_conn", "proto.tcp.last_ack");

    Memory ReadKernel = Helper(113);

    Sockets ReadsSockets = Presence;
    Sockets SocketNetns = Offset("sock_common", "skc_net.net");
    Sockets UpperLayer = Offset("inet_connection_sock", "icsk_ulp_ops");
    Sockets SocketOwner = Offset("sock", "sk_uid");
    Sockets HooksV4 = Offset("net", "nf.hooks_ipv4");
    Sockets HooksV6 = Offset("net", "nf.hooks_ipv6");
    Sockets HookCount = Offset("nf_hook_entries", "num_hook_entries");
    Sockets Devices = Offset("net", "dev_base_head");
    Sockets DeviceInList = Offset("net_device", "dev_list");
    Sockets DeviceNetns = Offset("net_device", "nd_net.net");
    Sockets DeviceFlags = Offset("net_device", "flags");
    Sockets DeviceIndex = Offset("net_device", "ifindex");
    Sockets DeviceHooks = Offset("net_device", "nf_hooks_ingress");
    Sockets DevicePrivate = End("net_device");
    Sockets DeviceV4 = Offset("net_device", "ip_ptr");
    Sockets AddressesV4 = Offset("in_device", "ifa_list");
    Sockets AddressV4 = Offset("in_ifaddr", "ifa_local");
    Sockets DeviceV6 = Offset("net_device", "ip6_ptr");
    Sockets AddressesV6 = Offset("inet6_dev", "addr_list");
    Sockets AddressInListV6 = Offset("inet6_ifaddr", "if_list");
    Sockets AddressV6 = Offset("inet6_ifaddr", "addr");

    Packets ReadsPackets = Presence;
    Packets PacketDevice = Offset("sk_buff", "dev");
    Packets PacketRoute = Offset("sk_buff", "_skb_refdst");
    Packets PacketConntrack = Offset("sk_buff", "_nfct");
    Packets PacketExtensions = Offset("sk_buff", "active_extensions");
    Packets RouteTunnel = Offset("dst_entry", "lwtstate");
    Packets RouteFlags = Offset("dst_entry", "flags");
    Packets Features = Offset("net_device", "features");
    Packets PossibleFeatures = Offset("net_device", "hw_features");
    Packets RootQdisc = Offset("net_device", "qdisc");
    Packets TransmitQueues = Offset("net_device", "_tx");
    Packets QueueQdisc = Offset("netdev_queue", "qdisc");
    Packets QdiscHandle = Offset("Qdisc", "handle");
    Packets QdiscEnqueue = Offset("Qdisc", "enqueue");
    Packets Classifiers = Offset("mini_Qdisc", "filter_list");
    Packets NextClassifier = Offset("tcf_proto", "next");
    Packets ClassifierData = Offset("tcf_proto", "root");
    Packets ListNext = Offset("list_head", "next");
    Packets ListPrevious = Offset("list_head", "prev");

    Tcx HasTcx = Presence;
    Tcx TcxIngress = Offset("net_device", "tcx_ingress");
    Tcx TcxEgress = Offset("net_device", "tcx_egress");
    Tcx FirstProgram = Offset("bpf_mprog_entry", "fp_items[0].prog");
    Tcx SecondProgram = Offset("bpf_mprog_entry", "fp_items[1].prog");
    Tcx TcxBundle = Offset("bpf_mprog_entry", "parent");
    Tcx TcxBundleInEntry = Offset("tcx_entry", "bundle");
    Tcx TcxQdisc = Offset("tcx_entry", "miniq");

    Clsact ClsactIngress = Offset("net_device", "miniq_ingress");
    Clsact ClsactEgress = Offset("net_device", "miniq_egress");

    Nftables ReadsNftables = Presence;
    Nftables RulesNetns = Offset("net_device", "nd_net.net");
    Nftables RulesCursor = Offset("net", "nft.gencursor");
}

impl Symbol {
    /// The helper number that stands in for the symbol, far above any real one.
    pub const fn placeholder(self) -> i32 {
        0x6b65_7000 + self as i32
    }
}
