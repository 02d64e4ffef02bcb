//! Tells when the files deserve another look, and which of them are half written.

use std::{
    collections::HashMap,
    io, mem,
    os::fd::AsFd,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use nix::sys::inotify::{AddWatchFlags as Flags, InitFlags, Inotify, WatchDescriptor};
use tokio::{
    net::unix::pipe::Receiver,
    time::{sleep, timeout},
};
use tracing::warn;

/// Long enough for an editor to finish saving, and for a file's timestamp to move on.
pub const SETTLE: Duration = Duration::from_millis(20);
/// For changes that raise no event, as on a network file system.
const POLL: Duration = Duration::from_secs(5);
/// A writer that keeps its file open is taken to be done after this long.
const SLOWEST_WRITER: Duration = Duration::from_secs(30);

/// The events after which a name no longer has a writer.
const FINISHED: Flags = Flags::IN_CLOSE_WRITE.union(Flags::IN_MOVE).union(Flags::IN_DELETE);

pub struct Notifier {
    path: PathBuf,
    /// The inotify instance, and a copy of its descriptor, which the runtime awaits as it would a pipe.
    inotify: Option<(Inotify, Receiver)>,
    folders: HashMap<WatchDescriptor, PathBuf>,
    /// The files that were written to and not closed since, with the time of the last write.
    writers: HashMap<PathBuf, Instant>,
    changed: bool,
}

impl Notifier {
    pub fn new(path: &Path) -> Self {
        let open = || {
            let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
            let descriptor = inotify.as_fd().try_clone_to_owned()?;
            io::Result::Ok((inotify, Receiver::from_owned_fd_unchecked(descriptor)?))
        };
        let inotify = open().inspect_err(|error| {
            warn!("cannot use inotify, so manifests are checked every {POLL:?}: {error}");
        });
        let (folders, writers) = Default::default();
        Self { path: path.into(), inotify: inotify.ok(), folders, writers, changed: false }
    }

    /// Watches folders, not files, because a rename or a swapped link replaces the file. The
    /// folders can be replaced too, so this comes before every look.
    pub fn watch(&mut self) {
        let Some((inotify, _)) = &self.inotify else { return };
        let (given, target) = (std::path::absolute(&self.path).ok(), self.path.canonicalize().ok());
        let parents = [&given, &target].map(|path| path.as_deref().and_then(Path::parent));
        let flags =
            FINISHED | Flags::IN_MODIFY | Flags::IN_CREATE | Flags::IN_ATTRIB | Flags::IN_ONLYDIR;
        // Polling covers a folder that cannot be watched.
        let watch = |folder: &Path| {
            Some((inotify.add_watch(folder, flags).ok()?, folder.canonicalize().ok()?))
        };
        let folders = parents.into_iter().chain([target.as_deref()]).flatten();
        let old = mem::replace(&mut self.folders, folders.filter_map(watch).collect());
        for descriptor in old.into_keys().filter(|it| !self.folders.contains_key(it)) {
            inotify.rm_watch(descriptor).ok();
        }
    }

    pub fn is_being_written(&mut self, path: &Path) -> bool {
        self.read_events();
        path.canonicalize().is_ok_and(|path| self.writers.contains_key(&path))
    }

    /// `settled` is false if the last look came too early for some file.
    pub async fn wait(&mut self, settled: bool) {
        if settled {
            timeout(POLL, self.change()).await.ok();
        }
        sleep(SETTLE).await;
        self.read_events();
        self.changed = false;
        self.writers.retain(|_, written| written.elapsed() < SLOWEST_WRITER);
    }

    async fn change(&mut self) {
        while !self.changed {
            if let Some((_, descriptor)) = &self.inotify
                && descriptor.readable().await.is_ok()
            {
                // Clears the readiness, as everything is about to be read.
                descriptor.try_io(|| Err::<(), _>(io::ErrorKind::WouldBlock.into())).ok();
                self.read_events();
            } else {
                std::future::pending().await
            }
        }
    }

    fn read_events(&mut self) {
        let Some((inotify, _)) = &self.inotify else { return };
        for event in std::iter::from_fn(|| inotify.read_events().ok()).flatten() {
            let written = event.mask.contains(Flags::IN_MODIFY);
            self.changed |= !written;
            let (Some(folder), Some(name)) = (self.folders.get(&event.wd), event.name) else {
                continue;
            };
            if written {
                self.writers.insert(folder.join(name), Instant::now());
            } else if event.mask.intersects(FINISHED) {
                self.writers.remove(&folder.join(name));
            }
        }
    }
}
