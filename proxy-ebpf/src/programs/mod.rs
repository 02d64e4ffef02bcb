//! The entry points, as `proxy_common`'s catalog lists them.

mod socket;
mod tc;
mod upgrade;
mod xdp;

use core::ffi::c_void;

use proxy_common::catalog::{Call::*, Family::*, Hook::*, Link::*, Role};

use crate::{
    features::handshake,
    flow,
    kernel::{Permission, Skb, Socket, SocketEvent, Xdp},
};

macro_rules! programs {
    ($($name:ident: $role:ident $(($($detail:ident),+))? in $section:literal;)*) => {$(
        #[allow(unsafe_code, reason = "a program needs a section and a symbol")]
        #[unsafe(no_mangle)]
        #[unsafe(link_section = $section)]
        extern "C" fn $name(context: *mut c_void) -> i32 {
            // SAFETY: the section makes the kernel pass the context of this role.
            unsafe { run(Role::$role $(($($detail),+))?, context) }
        }
    )*};
}

proxy_common::for_each_program!(programs);

/// # Safety
/// `context` must be of the kind that the role's section gives it.
#[allow(unsafe_code, reason = "a program gets its context as a pointer")]
unsafe fn run(role: Role, context: *mut c_void) -> i32 {
    // SAFETY: the caller guarantees the context, and each role uses only its own kind.
    let (skb, call) = unsafe { (Skb::new(context), |family| Socket::new(context, family)) };
    // SAFETY: the caller guarantees the context, and each role uses only its own kind.
    let (event, frame) = unsafe { (SocketEvent::new(context), Xdp::new(context)) };
    match role {
        Role::Socket(PeerName, family) => socket::peer_name(call(family)) as i32,
        Role::Socket(Receive, family) => socket::receive(call(family)) as i32,
        Role::Socket(Connect, family) => socket::connect(call(family)) as i32,
        Role::Socket(Send, family) => socket::send(call(family)) as i32,
        Role::SocketOps => {
            socket::follow(event);
            Permission::Allow as i32
        }
        Role::Packet(Ingress, link) => tc::ingress(skb, link) as i32,
        Role::Packet(Egress, link) => tc::egress(skb, link) as i32,
        Role::Gateway => tc::gateway(skb) as i32,
        Role::Xdp => xdp::handle(frame) as i32,
        Role::Handover(hook, link) => upgrade::hand_over(skb, hook, link) as i32,
        Role::Collector => flow::start_collector().and(handshake::start_expiry()).is_none().into(),
        Role::HookCounter => {
            let netns = skb.buffer().device().namespace();
            i32::from_le_bytes([netns.hooks(V4), netns.hooks(V6), 0, 0])
        }
        Role::Importer => upgrade::import_batch(skb) as i32,
    }
}

/// Some helpers, `bpf_fib_lookup` among them, serve only GPL-compatible programs.
#[allow(unsafe_code, reason = "the licence needs a section and a symbol")]
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
