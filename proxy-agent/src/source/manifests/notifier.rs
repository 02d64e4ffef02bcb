//! Tells when the files deserve another look, and which of them are half written.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use notify::{
    Config, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher,
    event::{AccessKind, AccessMode, ModifyKind},
};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tracing::warn;

/// Long enough for an editor to finish saving, and for a file's timestamp to move on.
pub const SETTLE: Duration = Duration::from_millis(20);
/// For changes that raise no event, as on a network file system.
const POLL: Duration = Duration::from_secs(5);
/// A writer that keeps its file open is taken to be done after this long.
const SLOWEST_WRITER: Duration = Duration::from_secs(30);

pub struct Notifier {
    path: PathBuf,
    watcher: Option<RecommendedWatcher>,
    changed: Arc<Notify>,
    writers: Writers,
}

/// The files that were written to and not closed since, with the time of the last write.
#[derive(Clone, Default)]
pub struct Writers(Arc<Mutex<HashMap<PathBuf, Instant>>>);

impl Notifier {
    pub fn new(path: &Path) -> Self {
        let (changed, writers) = (Arc::new(Notify::new()), Writers::default());
        let handler = {
            let (changed, writers) = (changed.clone(), writers.clone());
            move |event: notify::Result<notify::Event>| {
                if event.is_err() || event.is_ok_and(|event| writers.note(event)) {
                    changed.notify_one();
                }
            }
        };
        let kinds = EventKindMask::CORE | EventKindMask::ACCESS_CLOSE;
        let watcher = RecommendedWatcher::new(handler, Config::default().with_event_kinds(kinds));
        let watcher = watcher.inspect_err(|error| {
            warn!("cannot use inotify, so manifests are checked every {POLL:?}: {error}");
        });
        Self { path: path.into(), watcher: watcher.ok(), changed, writers }
    }

    /// Watches folders, not files, because a rename or a swapped link replaces the file. The
    /// folders can be replaced too, so this comes before every look.
    pub fn watch(&mut self) {
        let Some(watcher) = &mut self.watcher else { return };
        let (given, target) = (std::path::absolute(&self.path).ok(), self.path.canonicalize().ok());
        let parents = [&given, &target].map(|path| path.as_deref().and_then(Path::parent));
        let folder = target.as_deref().filter(|path| path.is_dir());
        for folder in parents.into_iter().chain([folder]).flatten() {
            // Polling covers a folder that cannot be watched.
            if let Ok(folder) = folder.canonicalize() {
                watcher.watch(&folder, RecursiveMode::NonRecursive).ok();
            }
        }
    }

    pub fn writers(&self) -> Writers {
        self.writers.clone()
    }

    /// `settled` is false if the last look came too early for some file.
    pub async fn wait(&self, settled: bool) {
        if settled {
            timeout(POLL, self.changed.notified()).await.ok();
        }
        sleep(SETTLE).await;
        self.writers.lock().retain(|_, written| written.elapsed() < SLOWEST_WRITER);
    }
}

impl Writers {
    pub fn contains(&self, path: &Path) -> bool {
        path.canonicalize().is_ok_and(|path| self.lock().contains_key(&path))
    }

    /// Returns whether `event` may have completed a change.
    fn note(&self, event: notify::Event) -> bool {
        let mut writers = self.lock();
        match event.kind {
            EventKind::Modify(ModifyKind::Data(_)) => {
                writers.extend(event.paths.into_iter().map(|path| (path, Instant::now())));
                return false;
            }
            EventKind::Access(AccessKind::Close(AccessMode::Write))
            | EventKind::Modify(ModifyKind::Name(_))
            | EventKind::Remove(_) => writers.retain(|path, _| !event.paths.contains(path)),
            EventKind::Access(_) => return false,
            _ => {}
        }
        true
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<PathBuf, Instant>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
