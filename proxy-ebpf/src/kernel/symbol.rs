//! The symbols that the agent resolves as it loads the programs.

use core::mem::transmute;

use proxy_common::base::symbol::Symbol;

/// Calls a kernel function, or a helper that may be withheld. One that the kernel lacks returns zero.
macro_rules! kfunc {
    ($symbol:ident($($argument:expr => $type:ty),*) -> $result:ty) => {{
        let number = proxy_common::base::symbol::Symbol::$symbol.placeholder() as usize;
        core::mem::transmute::<usize, extern "C" fn($($type),*) -> $result>(number)($($argument),*)
    }};
}
pub(super) use kfunc;

/// An offset, or the presence of a feature. The verifier knows its value.
pub(super) fn constant(symbol: Symbol) -> usize {
    // SAFETY: the agent replaces the call with an instruction that sets the result.
    unsafe { transmute::<usize, extern "C" fn() -> usize>(symbol.placeholder() as usize)() }
}

pub fn has_conntrack() -> bool {
    constant(Symbol::HasConntrack) != 0
}
