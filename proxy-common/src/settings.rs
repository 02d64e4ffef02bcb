//! The one map of settings, which only the agent writes.

use crate::{
    features::{dsr::DsrSettings, offload::OffloadSettings},
    layout,
    node::{NodeSettings, nat::NatSettings},
};

layout! {
    /// Features that the programs skip while nothing needs them.
    pub struct Switches [8] {
        /// Whether any Service has least connections.
        pub counts_load: bool,
        /// Whether any connection that may be reset has lost its backend.
        pub has_orphans: bool,
        pub _pad: [u8; 6],
    }
}

layout! {
    pub struct Settings [216] {
        pub node: NodeSettings,
        pub nat: NatSettings,
        pub offload: OffloadSettings,
        pub dsr: DsrSettings,
        pub switches: Switches,
    }
}
