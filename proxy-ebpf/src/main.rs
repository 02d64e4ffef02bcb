//! The kernel programs.
//!
//! [`socket`] translates a Service address once, when a socket connects. [`packet`] serves
//! everything that it leaves alone, in five stages. The decisions are those of `proxy_common`.
//!
//! Each module uses only those that are declared before it.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

#[allow(unsafe_code)]
mod kernel;

#[allow(unsafe_code, reason = "a map needs a section and a symbol")]
mod maps;

#[allow(unsafe_code, reason = "a global function needs a symbol")]
mod log;

mod report;

/// What changes while no agent runs.
#[allow(unsafe_code, reason = "a global function needs a symbol")]
mod absence;

/// From a SYN to its outcome.
#[allow(unsafe_code, reason = "a global function needs a symbol, and takes pointers")]
mod handshake;

/// From bytes to one description of a packet.
mod parse;

/// From a destination to a frontend and a backend.
mod choose;

/// From a packet to its flow, which is opened if need be.
mod record;

/// New addresses and ports, with their checksums.
mod rewrite;

/// On to the stack, or past it.
mod deliver;

/// Wrapped for the backend's node, which answers the client directly.
mod dsr;

/// Past the stack, for a flow that it has judged.
mod offload;

mod packet;

mod xdp;

mod socket;

mod upgrade;

#[allow(unsafe_code, reason = "a program needs a section and a symbol")]
mod programs;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses an endless loop, so a program that can panic never loads.
    loop {}
}
