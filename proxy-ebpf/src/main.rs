//! The kernel programs.
//!
//! Start in [`programs`]: `tc` is what happens to a packet, and `socket` to a socket call. The
//! decisions are those of `proxy_common`.
//!
//! Each module uses only those that are declared before it.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

#[allow(unsafe_code)]
mod kernel;

#[allow(unsafe_code, reason = "a map needs a section and a symbol")]
mod maps;

mod log;

mod report;

/// What one hook tells the next about a packet.
mod marks;

/// From bytes to one description of a packet.
mod parse;

/// From a destination to a frontend and a backend.
mod choose;

/// Our own flow table.
mod flow;

/// New addresses and ports, with their checksums.
mod rewrite;

/// On to the stack, or past it.
mod deliver;

mod features;

/// From a packet without a flow to the engine that takes it.
mod open;

mod programs;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses an endless loop, so a program that can panic never loads.
    loop {}
}
