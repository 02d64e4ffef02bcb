#![allow(unsafe_code)]
#![no_std]
#![no_main]
#[aya_ebpf::macros::classifier]
fn pass(_: aya_ebpf::programs::TcContext) -> i32 {
    -1
}
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
