//! The entry points, by the names that the agent loads.

use aya_ebpf::{
    macros::{cgroup_sock_addr, classifier},
    programs::{SockAddrContext, TcContext},
};
use proxy_common::{flow::Hook, net::Family};

use crate::{
    kernel::{Skb, Socket},
    packet::{self, Link},
    socket,
};

macro_rules! packet_programs {
    ($($name:ident: $hook:ident, $link:ident;)*) => {$(
        #[classifier]
        fn $name(ctx: TcContext) -> i32 {
            packet::handle(Skb::new(&ctx), Hook::$hook, Link::$link) as i32
        }
    )*};
}

packet_programs! {
    kep_ingress: Ingress, Ethernet;
    kep_egress: Egress, Ethernet;
    kep_ingress_ip: Ingress, Ip;
    kep_egress_ip: Egress, Ip;
}

/// Never attached: the agent runs it on every key of the flow table.
#[classifier]
fn kep_collect(ctx: TcContext) -> i32 {
    packet::collect(Skb::new(&ctx)).unwrap_or(0) as i32
}

macro_rules! socket_programs {
    ($($name:ident: $hook:ident, $family:ident, $handler:ident;)*) => {$(
        #[cgroup_sock_addr($hook)]
        fn $name(ctx: SockAddrContext) -> i32 {
            socket::$handler(Socket::new(&ctx, Family::$family)) as i32
        }
    )*};
}

socket_programs! {
    kep_connect4: connect4, V4, connect;
    kep_connect6: connect6, V6, connect;
    kep_sendmsg4: sendmsg4, V4, send;
    kep_sendmsg6: sendmsg6, V6, send;
    kep_recvmsg4: recvmsg4, V4, receive;
    kep_recvmsg6: recvmsg6, V6, receive;
    kep_peername4: getpeername4, V4, peer_name;
    kep_peername6: getpeername6, V6, peer_name;
}

/// Some helpers, `bpf_fib_lookup` among them, serve only GPL-compatible programs.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
