//! What the kernel programs and the agent share: the keys and values of every map, and the
//! arithmetic that both sides must agree on.
//!
//! These layouts are pinned in the kernel and outlive the agent. Changing one means raising
//! [`LAYOUT_VERSION`] and migrating the maps of the earlier versions.

#![no_std]

pub mod checksum;
pub mod event;
pub mod flow;
pub mod hash;
pub mod net;
pub mod node;
pub mod service;
pub mod socket;

/// Names the set of map layouts in this crate.
pub const LAYOUT_VERSION: u32 = 1;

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
    ($(#[$meta:meta])* pub enum $name:ident { $($variants:tt)* }) => {
        $(#[$meta])*
        #[repr(u8)]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[derive(bytemuck::NoUninit, bytemuck::CheckedBitPattern)]
        pub enum $name { #[default] $($variants)* }
    };
}

pub(crate) use {choice, layout};
