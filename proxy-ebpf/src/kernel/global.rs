//! Global functions, which the verifier checks once. It checks any other again for each path that
//! leads to it.
//!
//! The kernel lets them take numbers and pointers that may be null, and return one number.

use core::ptr;

use proxy_common::{base::drop::DropReason, choose::EngineChoice, flow::table::SourcePort};

/// Declares a global function, and the plain one that calls it. The body must use every argument,
/// or the compiler passes none, and the verifier refuses the call.
macro_rules! global {
    ($(#[$meta:meta])* $visibility:vis fn $name:ident($($argument:ident: $type:ty),*)
        $(-> $result:ty)? $body:block) => {
        $(#[$meta])*
        #[allow(unsafe_code, reason = "a global function needs a symbol, and takes pointers")]
        $visibility fn $name($($argument: $type),*) $(-> $result)? {
            use $crate::kernel::{Argument, Code};

            fn work($($argument: $type),*) $(-> $result)? $body

            #[inline(never)]
            #[unsafe(no_mangle)]
            extern "C" fn $name($($argument: <$type as Argument>::Raw),*) -> u32 {
                // SAFETY: the one caller is below.
                match unsafe { ($(<$type as Argument>::from_raw($argument),)*) } {
                    ($(Some($argument),)*) => work($($argument),*).encode(),
                    _ => $crate::kernel::FAILURE,
                }
            }

            Code::decode($name($(Argument::into_raw($argument)),*))
        }
    };
}
pub(crate) use global;

pub trait Argument: Sized {
    type Raw;

    fn into_raw(self) -> Self::Raw;

    /// # Safety
    /// `raw` must have come from [`Self::into_raw`], of a value that is still alive.
    unsafe fn from_raw(raw: Self::Raw) -> Option<Self>;
}

macro_rules! argument {
    ([$($generic:ident)?] $type:ty => $raw:ty,
     |$this:ident| $into:expr, |$value:ident| $from:expr) => {
        impl$(<$generic>)? Argument for $type {
            type Raw = $raw;

            fn into_raw(self) -> $raw {
                let $this = self;
                $into
            }

            unsafe fn from_raw($value: $raw) -> Option<Self> {
                #[allow(unused_unsafe, reason = "a number needs none")]
                // SAFETY: the caller guarantees that the value is what `into_raw` gave.
                unsafe {
                    $from
                }
            }
        }
    };
}
pub(super) use argument;

argument!([] u16 => u16, |it| it, |it| Some(it));
argument!([] u32 => u32, |it| it, |it| Some(it));
argument!([] u64 => u64, |it| it, |it| Some(it));
argument!([] bool => u32, |it| it.into(), |it| Some(it != 0));
argument!([T] &T => *const T, |it| it, |it| it.as_ref());
argument!([T] &mut T => *mut T, |it| it, |it| it.as_mut());
argument!([T] Option<&T> => *const T,
    |it| it.map_or(ptr::null(), ptr::from_ref), |it| Some(it.as_ref()));

/// What a function returns if it could not run. Each [`Code`] decodes it as its harmless value.
pub const FAILURE: u32 = u32::MAX;

/// A result that fits into a number.
pub trait Code: Sized {
    fn encode(self) -> u32;
    fn decode(code: u32) -> Self;
}

impl Code for () {
    fn encode(self) -> u32 {
        0
    }

    fn decode(_: u32) {}
}

impl Code for bool {
    fn encode(self) -> u32 {
        self.into()
    }

    fn decode(code: u32) -> Self {
        code == 1
    }
}

impl Code for u32 {
    fn encode(self) -> u32 {
        self
    }

    fn decode(code: u32) -> Self {
        code
    }
}

macro_rules! code_of_choice {
    ($($type:ty),*) => {$(
        impl Code for $type {
            fn encode(self) -> u32 {
                self as u32
            }

            fn decode(code: u32) -> Self {
                bytemuck::checked::try_cast(code as u8).unwrap_or_default()
            }
        }
    )*};
}

code_of_choice!(EngineChoice, SourcePort);

const NONE: u32 = 0x100;
const ERROR: u32 = 0x200;

impl<T: Code> Code for Option<T> {
    fn encode(self) -> u32 {
        self.map_or(NONE, T::encode)
    }

    fn decode(code: u32) -> Self {
        (code < NONE).then(|| T::decode(code))
    }
}

impl<T: Code> Code for Result<T, DropReason> {
    fn encode(self) -> u32 {
        self.map_or_else(|reason| ERROR | reason as u32, T::encode)
    }

    fn decode(code: u32) -> Self {
        match code {
            ..ERROR => Ok(T::decode(code)),
            _ => Err(bytemuck::checked::try_cast(code as u8).unwrap_or(DropReason::Changing)),
        }
    }
}
