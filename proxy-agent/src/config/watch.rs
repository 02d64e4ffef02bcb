//! Notices that the configuration file has changed.

use std::{future, path::Path, sync::Arc, time::Duration};

use anyhow::Result;
use notify::{RecursiveMode, Watcher};
use tokio::{
    sync::{Notify, watch},
    time,
};
use tracing::{error, warn};

use super::Config;
use crate::problems::{Problems, Work};

/// Lets a writer finish, and bounds the work that a busy folder causes.
const SETTLE: Duration = Duration::from_millis(200);

impl Config {
    /// Returns once the file has other content, which a restarted agent would accept.
    pub async fn file_changed(&self, problems: &Problems, reloads: watch::Receiver<()>) {
        // A pipe, such as a shell's `<(...)`, can be read only once.
        if let Some(path) = self.flags.config().filter(|path| path.is_file()) {
            match self.watch(path, problems, reloads).await {
                Ok(()) => return,
                Err(error) => warn!("changes of {} will go unnoticed: {error}", path.display()),
            }
        }
        future::pending().await
    }

    async fn watch(
        &self,
        path: &Path,
        problems: &Problems,
        mut reloads: watch::Receiver<()>,
    ) -> Result<()> {
        let touched = Arc::new(Notify::new());
        let notifier = touched.clone();
        let mut watcher =
            notify::recommended_watcher(move |event: notify::Result<notify::Event>| {
                if !event.is_ok_and(|event| event.kind.is_access()) {
                    notifier.notify_one();
                }
            })?;
        // Folders are watched, as editors replace the file and the kubelet swaps a symlink.
        let path = std::path::absolute(path)?;
        watcher.watch(path.parent().unwrap_or(&path), RecursiveMode::NonRecursive)?;
        loop {
            // Also watch a link's target, or a file that is mounted by itself. It may be absent
            // just now.
            if let Ok(target) = path.canonicalize() {
                for watched in target.ancestors().take(2) {
                    let _ = watcher.watch(watched, RecursiveMode::NonRecursive);
                }
            }
            let fault = match Config::load(&self.flags) {
                Ok(new) if new.file_text != self.file_text => return Ok(()),
                loaded => loaded.err().map(|error| format!("{error:#}")),
            };
            if problems.set(Work::Configuration, fault.clone())
                && let Some(fault) = fault
            {
                error!("keeping the old configuration, as the new one is invalid: {fault}");
            }
            tokio::select! {
                () = touched.notified() => {}
                Ok(()) = reloads.changed() => {}
            }
            time::sleep(SETTLE).await;
        }
    }
}
