//! The one map of settings, which only the agent writes.

use crate::{
    features::{dsr::DsrSettings, offload::OffloadSettings},
    layout,
    node::{NodeSettings, nat::NatSettings},
};

layout! {
    pub struct Settings [208] {
        pub node: NodeSettings,
        pub nat: NatSettings,
        pub offload: OffloadSettings,
        pub dsr: DsrSettings,
    }
}
