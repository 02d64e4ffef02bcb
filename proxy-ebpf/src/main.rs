//! The kernel programs.
//!
//! [`socket`] translates a Service address once, when a socket connects. [`packet`] serves
//! everything that it leaves alone. Both choose backends with [`select`].

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

#[allow(unsafe_code)]
mod kernel;
#[allow(unsafe_code, reason = "a global function needs a symbol")]
mod log;
#[allow(unsafe_code, reason = "the map macro names sections and symbols")]
mod maps;
mod packet;
#[allow(unsafe_code, reason = "the program macros name sections and symbols")]
mod programs;
mod report;
mod select;
mod socket;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses an endless loop, so a program that can panic never loads.
    loop {}
}
