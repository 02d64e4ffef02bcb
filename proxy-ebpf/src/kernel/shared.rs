//! Map values, which other processors use too.
//!
//! The verifier proves that a value's memory stays valid, and of its type, until the program ends.
//! It cannot prove that the value stays still. `core` has no atomics that write for BPF.

use core::{arch::asm, ptr::NonNull};

use proxy_common::{
    base::platform::Shared,
    features::{handshake::Syn, socket::SocketCookie},
    flow::Token,
};

pub struct Handle<T>(NonNull<T>);

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

/// Keeps the compiler from moving or merging accesses across it.
fn barrier() {
    // SAFETY: there is no instruction.
    unsafe { asm!("", options(nostack, preserves_flags)) }
}

impl<T> Shared<T> for Handle<T> {
    fn read<R>(self, read: impl FnOnce(&T) -> R) -> R {
        barrier();
        read(self.view())
    }

    fn write<R>(mut self, write: impl FnOnce(&mut T) -> R) -> R {
        barrier();
        // SAFETY: the memory is a `T`, and each field that another processor writes stays valid.
        write(unsafe { self.0.as_mut() })
    }

    /// x86-64 keeps loads in order, and stores too. BPF has no fence but an atomic exchange.
    #[cfg(not(bpf_target_arch = "x86_64"))]
    fn fence(self) {
        let mut word = 0u64;
        // SAFETY: the word is valid and aligned.
        unsafe {
            asm!("{v} = xchg_64({p} + 0, {v})", v = inout(reg) 0u64 => _, p = in(reg) &raw mut word)
        }
    }
}

impl<T> Handle<T> {
    /// # Safety
    /// `value` must be null, or a map's value of type `T`.
    pub(super) unsafe fn new(value: *mut T) -> Option<Self> {
        NonNull::new(value).map(Self)
    }

    pub(super) fn pointer(self) -> NonNull<T> {
        self.0
    }

    /// Borrows the value without a barrier. Any two of its fields may be of different writes.
    pub fn view(&self) -> &T {
        // SAFETY: the memory is a `T` until the program ends, which no handle outlives.
        unsafe { self.0.as_ref() }
    }

    pub fn field<U>(self, field: impl FnOnce(&T) -> &U) -> Handle<U> {
        Handle(NonNull::from(field(self.view())))
    }
}

/// Declares an atomic operation that returns the value before it.
macro_rules! fetch {
    ($name:ident, $instruction:literal) => {
        pub fn $name(self, mut operand: u64) -> u64 {
            // SAFETY: the pointer is valid and aligned.
            unsafe {
                asm!(
                    concat!("{v} = ", $instruction, "((u64 *)({p} + 0), {v})"),
                    v = inout(reg) operand,
                    p = in(reg) self.0.as_ptr(),
                );
            }
            operand
        }
    };
}

impl Handle<u64> {
    fetch!(fetch_add, "atomic_fetch_add");
    fetch!(fetch_or, "atomic_fetch_or");
    fetch!(fetch_and, "atomic_fetch_and");
}

impl Handle<Token> {
    /// An atomic compare-and-swap.
    pub fn swap(self, expected: Token, new: Token) -> bool {
        let mut found = expected.token;
        // SAFETY: the pointer is valid and aligned.
        unsafe {
            asm!(
                "w0 = cmpxchg32_32(r1 + 0, w0, w2)",
                inout("w0") found,
                in("r1") self.0.as_ptr(),
                in("w2") new.token,
            );
        }
        found == expected.token
    }
}

impl Handle<u64> {
    fn swap(self, expected: u64, new: u64) -> bool {
        let mut found = expected;
        // SAFETY: the pointer is valid and aligned.
        unsafe {
            asm!(
                "r0 = cmpxchg_64(r1 + 0, r0, r2)",
                inout("r0") found,
                in("r1") self.0.as_ptr(),
                in("r2") new,
            );
        }
        found == expected
    }
}

impl Handle<Syn> {
    /// An atomic compare-and-swap.
    pub fn swap(self, expected: Syn, new: Syn) -> bool {
        self.field(|it| &it.word).swap(expected.word, new.word)
    }
}

impl Handle<SocketCookie> {
    /// An atomic compare-and-swap.
    pub fn swap(self, expected: SocketCookie, new: SocketCookie) -> bool {
        self.field(|it| &it.cookie).swap(expected.cookie, new.cookie)
    }
}
