//! What the kernel programs and the agent share: the keys and values of every map, and every
//! decision about a connection. The decisions are generic over the tables that they read, so the
//! same code runs in the kernel, in `explain` and in tests on the host.
//!
//! The layouts are pinned in the kernel and outlive the agent. The [`catalog`] gives each a version.
//!
//! Each module uses only those that are declared before it.

#![no_std]

pub mod base;

pub mod service;

pub mod node;

pub mod flow;

pub mod choose;

pub mod features;

pub mod event;
pub mod settings;

pub mod catalog;

/// Names the versions of all maps together. An agent refuses pins of a later layout than its own.
pub const LAYOUT_VERSION: u32 = 3;

/// Declares a map key or value: C layout, no hidden padding, and a size fixed at compile time.
macro_rules! layout {
    ($(#[$meta:meta])* pub struct $name:ident [$size:literal] { $($fields:tt)* }) => {
        $(#[$meta])*
        #[repr(C)]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[derive(bytemuck::NoUninit, bytemuck::CheckedBitPattern)]
        pub struct $name { $($fields)* }

        const _: () = assert!(size_of::<$name>() == $size);
    };
}

/// Declares a one-byte enum for use in a [`layout!`]. The first variant is the default.
macro_rules! choice {
    ($(#[$meta:meta])* pub enum $name:ident { $($(#[$detail:meta])* $variant:ident $(= $number:tt)?,)* }) => {
        $(#[$meta])*
        #[repr(u8)]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[derive(bytemuck::NoUninit, bytemuck::CheckedBitPattern, strum::IntoStaticStr)]
        #[strum(serialize_all = "snake_case")]
        pub enum $name { #[default] $($(#[$detail])* $variant $(= $number)?,)* }

        impl $name {
            pub const ALL: [Self; [$($name::$variant),*].len()] = [$(Self::$variant),*];

            /// As flags, metrics and commands spell it.
            pub fn name(self) -> &'static str {
                self.into()
            }
        }
    };
}

pub(crate) use {choice, layout};
