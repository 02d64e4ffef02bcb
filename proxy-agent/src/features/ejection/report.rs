//! Another node's word that it has ejected one of its own backends.

use bytemuck::{CheckedBitPattern, NoUninit};
use proxy_common::{features::handshake::Cause, service::EndpointKey};
use tokio::sync::mpsc::{Receiver, Sender, channel};

/// Nodes exchange these bytes, so another layout needs another type of message.
#[repr(C)]
#[derive(Clone, Copy, NoUninit, CheckedBitPattern)]
pub struct Report {
    pub key: EndpointKey,
    pub cause: Cause,
    _pad: [u8; 7],
}

impl Report {
    pub fn new(key: EndpointKey, cause: Cause) -> Self {
        Self { key, cause, _pad: [0; 7] }
    }
}

pub type Reporter = Sender<Report>;

pub fn reports() -> (Reporter, Receiver<Report>) {
    channel(1024)
}
