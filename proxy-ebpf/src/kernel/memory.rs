//! Reads the kernel's own structures, for what no helper tells.

use core::ffi::c_void;

use proxy_common::base::symbol::Symbol;

use super::symbol::{constant, kfunc};

/// A place in the kernel's memory. What cannot be read is zero, and so is all that a null leads to.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Address(pub(super) usize);

impl Address {
    /// The verifier allows no arithmetic on most pointers, but does on a copy read this way.
    pub(super) fn of<T>(pointer: *const T) -> Self {
        Self((&raw const pointer).expose_provenance()).follow()
    }

    pub(super) fn is_null(self) -> bool {
        self.0 == 0
    }

    /// The pointer in a member of the structure here. A narrower member is in the low bits.
    pub(super) fn get(self, member: Symbol) -> Self {
        self.member(member).follow()
    }

    pub(super) fn member(self, member: Symbol) -> Self {
        self.add(constant(member))
    }

    pub(super) fn add(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes))
    }

    /// The structure that has this as a member.
    pub(super) fn container(self, member: Symbol) -> Self {
        Self(self.0.wrapping_sub(constant(member)))
    }

    /// Reads the word at this address.
    pub(super) fn follow(self) -> Self {
        let mut word = 0usize;
        let (to, len) = ((&raw mut word).cast(), size_of::<usize>() as u32);
        // SAFETY: the helper writes `len` bytes, and zeros if it cannot read them.
        unsafe { kfunc!(ReadKernel(to => *mut c_void, len => u32, self.0 => usize) -> i64) };
        Self(word)
    }
}
