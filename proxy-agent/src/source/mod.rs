//! Where objects come from: the API server, or files.
//!
//! A source logs its own troubles, retries for ever, and ends when its channel's receiver does.

pub mod api;
#[cfg(test)]
mod follower;
pub mod manifests;

use std::{fmt, path::Path, sync::Arc};

use tokio::sync::mpsc;

use crate::{
    model::{Kind, Object, ObjectId, ObjectName},
    util::printable::Printable,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// An object is new, or may have changed.
    Updated(ObjectName, Object),
    /// An object is gone, or is no longer for a proxy.
    Deleted(ObjectId),
    /// An object exists but cannot be parsed, so its last good version stays.
    Unreadable(ObjectId),
    /// Every object of the kind follows. A list that fails is simply started again.
    ListStarted(Kind),
    /// The objects that have not appeared since the list's start are gone.
    ListFinished(Kind),
    /// The source has sent all that it can read, but knows that there may be more.
    PartlyListed,
    /// Changes from this origin do not arrive, for the given reason.
    Failing(Origin, String),
    Recovered(Origin),
}

/// A part of a source that fails and recovers by itself.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    Watch(Kind),
    File(Arc<Path>),
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Watch(Kind::Peer) => f.write_str("the watch of all Nodes"),
            Self::Watch(kind) => write!(f, "the watch of {kind}s"),
            Self::File(path) => Printable(&path.to_string_lossy()).fmt(f),
        }
    }
}

/// Runs `source` until nobody receives its events.
async fn while_heard(events: &mpsc::Sender<Event>, source: impl Future) {
    tokio::select! {
        () = events.closed() => {}
        _ = source => {}
    }
}

async fn send(events: &mpsc::Sender<Event>, event: Event) {
    // Sending fails only without a receiver, and then `while_heard` ends the source.
    if events.send(event).await.is_err() {
        std::future::pending().await
    }
}

/// Which of the other nodes' addresses are needed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PeerAddresses {
    First,
    OneOfEachFamily,
}
