//! Follows a file or a folder of manifests, in place of an API server.

mod admit;
mod compact;
mod file;
#[cfg(test)]
mod fuzz;
mod lines;
mod notifier;
mod store;
mod strays;
#[cfg(test)]
mod tests;
mod validate;

use std::{path::PathBuf, sync::Arc};

use tokio::{
    sync::{mpsc, watch},
    task::spawn_blocking,
};

pub use self::validate::Validate;
use self::{notifier::Notifier, store::Store};
use super::{Event, send, while_heard};

/// Sends the objects at `path` and then their changes, until `events` is closed. Each of
/// `reloads` has every file read again.
pub async fn run(
    path: PathBuf,
    node_name: Arc<str>,
    events: mpsc::Sender<Event>,
    mut reloads: watch::Receiver<()>,
) {
    let follow = async {
        let mut notifier = Notifier::new(&path);
        let mut store = Store::new(&path, node_name);
        loop {
            notifier.watch();
            // A large file takes seconds, during which health checks must be answered.
            let scan = spawn_blocking(move || (store.scan(&mut notifier), (store, notifier)));
            let Ok((news, scanned)) = scan.await else { return };
            (store, notifier) = scanned;
            for event in news {
                send(&events, event).await;
            }
            tokio::select! {
                () = notifier.wait(store.is_settled()) => {}
                Ok(()) = reloads.changed() => store.expire(),
            }
        }
    };
    while_heard(&events, follow).await;
}
