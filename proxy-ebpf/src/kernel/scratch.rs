//! Memory for a packet program's locals. They would not fit the stack, and since the verifier does
//! not track values in maps, its paths merge again after each stage.

use aya_ebpf::btf_maps::PerCpuArray;
use proxy_common::base::platform::Shared;

use super::{Code, FAILURE, Single};

#[repr(transparent)]
pub struct Scratch<V: 'static>(pub &'static PerCpuArray<Guarded<V>, 1>);

#[repr(C)]
pub struct Guarded<V> {
    is_borrowed: bool,
    value: V,
}

impl<V> Scratch<V> {
    /// Lends this processor's value, unless a caller has it already.
    pub fn borrow<R>(&self, work: impl FnOnce(&mut V) -> R) -> Option<R> {
        let guarded = self.0.value()?;
        let is_borrowed = guarded.field(|it| &it.is_borrowed);
        if is_borrowed.write(|it| core::mem::replace(it, true)) {
            return None;
        }
        // SAFETY: the flag keeps out every other borrower on this processor, and a packet program
        // never moves to another.
        let result = work(unsafe { &mut (*guarded.pointer().as_ptr()).value });
        is_borrowed.write(|it| *it = false);
        Some(result)
    }

    /// [`Self::borrow`], for a result that has a value for failure.
    pub fn with<R: Code>(&self, work: impl FnOnce(&mut V) -> R) -> R {
        self.borrow(work).unwrap_or_else(|| R::decode(FAILURE))
    }
}
