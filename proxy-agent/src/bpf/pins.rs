//! The pin directory: all that outlives the agent.
//!
//! | Path | Holds |
//! |---|---|
//! | `layout` | a symbolic link to the layout version |
//! | `maps/` | the maps that can be dumped |
//! | `internal/` | the others, the tables' slots, and each map past its first version as `NAME-vN` |
//! | `programs/`, `links/` | the programs, and what attaches them |
//! | `undo/` | what else was changed on the node, for the cleanup |
//!
//! A BPF file system holds no ordinary files, so small facts are stored as symbolic links.

use std::{
    fs::{self, File},
    io,
    os::{
        fd::BorrowedFd,
        unix::fs::{DirBuilderExt, symlink},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use aya::maps::{Map as AyaMap, MapData, RingBuf};
use proxy_common::LAYOUT_VERSION;

use super::{
    map::{Folder, Layout, Map, Schema, Spec},
    sys::{self, RawMap},
};

pub const LAYOUT: &str = "layout";
const ANCHOR: &str = "anchor";

#[derive(Clone)]
pub struct Pins {
    root: PathBuf,
}

/// Held by the one process that may change a pin directory.
pub struct Lock(#[expect(dead_code, reason = "closing the file releases the lock")] File);

impl Pins {
    pub fn at(root: &Path) -> Self {
        Self { root: root.to_owned() }
    }

    /// Takes the directory for an agent, creating it if need be.
    pub fn acquire(&self) -> Result<Lock> {
        create_dir(&self.root)?;
        let lock = self.lock()?;
        if self.layout().is_none() {
            self.raise_layout()?;
        }
        self.check_layout()?;
        self.create_folders()?;
        Ok(lock)
    }

    pub fn create_folders(&self) -> Result<()> {
        Folder::ALL.into_iter().try_for_each(|folder| create_dir(&self.folder(folder)))
    }

    pub fn lock(&self) -> Result<Lock> {
        try_lock(&self.root)?.with_context(|| {
            format!("another proxy-agent is using {}; stop it first", self.root.display())
        })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    fn replace_note(&self, name: &str, text: &str) -> io::Result<()> {
        let staged = self.root.join(format!("{name}-new"));
        remove(&staged)?;
        symlink(text, &staged)?;
        fs::rename(staged, self.root.join(name))
    }

    fn layout(&self) -> Option<String> {
        read_note(&self.root.join(LAYOUT))
    }

    /// Whether an agent has ever used this directory.
    pub fn exist(&self) -> bool {
        self.layout().is_some()
    }

    /// Whether an agent has ever attached its programs. Programs are pinned only once attached.
    pub fn has_attachments(&self) -> io::Result<bool> {
        Ok(!self.names(Folder::Programs)?.is_empty())
    }

    /// Records our layout version, so that releases which know only earlier layouts refuse to start.
    pub fn raise_layout(&self) -> io::Result<()> {
        self.replace_note(LAYOUT, &LAYOUT_VERSION.to_string())
    }

    /// The layout of the pins, if this agent can take them over.
    pub fn check_layout(&self) -> Result<u32> {
        let root = self.root.display();
        let Some(version) = self.layout() else {
            bail!(
                "no proxy-agent has pinned anything in {root}; run as root on the node, and check --pin-dir"
            )
        };
        version.parse().ok().filter(|it| (1..=LAYOUT_VERSION).contains(it)).with_context(|| {
            format!(
                "the maps in {root} have layout {version:?}, and this proxy-agent knows only those \
                 up to {LAYOUT_VERSION}; they are left as they are. Run the release that made them, \
                 or remove them with --cleanup, which ends the connections that they track"
            )
        })
    }

    fn folder(&self, folder: Folder) -> PathBuf {
        self.root.join(folder.name())
    }

    pub fn path(&self, folder: Folder, name: &str) -> PathBuf {
        self.folder(folder).join(name)
    }

    pub fn names(&self, folder: Folder) -> io::Result<Vec<String>> {
        let entries = match fs::read_dir(self.folder(folder)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    /// Pins an object, atomically replacing what had the name.
    pub fn pin(&self, folder: Folder, name: &str, fd: BorrowedFd) -> io::Result<()> {
        let staged = format!("{name}-new");
        self.remove(folder, &staged)?;
        sys::pin(fd, &self.path(folder, &staged))?;
        fs::rename(self.path(folder, &staged), self.path(folder, name))
    }

    pub fn remove(&self, folder: Folder, name: &str) -> io::Result<()> {
        remove(&self.path(folder, name))
    }

    fn raw_map(&self, folder: Folder, name: &str) -> Result<RawMap> {
        let path = self.path(folder, name);
        let map = sys::open_pin(&path).and_then(RawMap::new);
        map.with_context(|| format!("cannot open the map {}", path.display()))
    }

    pub fn map<K: Layout, V: Layout>(&self, schema: &Schema<K, V>) -> Result<Map<K, V>> {
        let (folder, name) =
            if schema.is_table { (schema.folder, schema.name.into()) } else { schema.pin() };
        Ok(Map::new(schema, self.raw_map(folder, &name)?))
    }

    /// The path of one version of a map. For a table, it is the path of the outer map with the slots.
    pub fn path_of(&self, map: &Spec) -> PathBuf {
        let (folder, name) = map.pin();
        self.path(folder, &name)
    }

    pub fn has_earlier_version(&self, map: &Spec) -> bool {
        // Tools find the current version under the name that version 1 had.
        let id = |version: &Spec| self.open(version).ok().map(|it| it.id());
        map.earlier_versions()
            .any(|earlier| self.path_of(&earlier).exists() && id(&earlier) != id(map))
    }

    pub fn open(&self, map: &Spec) -> Result<RawMap> {
        let (folder, name) = map.pin();
        self.raw_map(folder, &name)
    }

    pub fn ring(&self, map: &Spec) -> Result<RingBuf<MapData>> {
        MapData::from_pin(self.path_of(map))
            .and_then(|data| RingBuf::try_from(AyaMap::RingBuf(data)))
            .with_context(|| format!("cannot open the ring {}", map.name))
    }

    /// Records how to undo a change. A later record of the same name is ignored.
    pub fn note_undo(&self, name: &str, text: &str) -> io::Result<()> {
        match symlink(text, self.path(Folder::Undo, name)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            result => result,
        }
    }

    pub fn forget_undo(&self, name: &str) -> io::Result<()> {
        self.remove(Folder::Undo, name)
    }

    pub fn undo_note(&self, name: &str) -> Option<String> {
        read_note(&self.path(Folder::Undo, name))
    }

    /// Switches to the [`super::anchor`] until the cleanup, even if later agents have lasting pins.
    pub fn begin_anchor(&self) -> io::Result<()> {
        self.note_undo(ANCHOR, "programs")
    }

    pub fn is_anchored(&self) -> bool {
        self.undo_note(ANCHOR).is_some()
    }

    /// Removes what agents put here. Anything else stays, and the directory with it.
    pub fn remove_all(&self) -> io::Result<()> {
        for folder in Folder::ALL.map(|folder| self.folder(folder)) {
            if folder.exists() {
                fs::remove_dir_all(folder)?;
            }
        }
        // A trace of layout 2 has left the last two.
        for note in [&format!("{LAYOUT}-new"), "listener-new", "listener"] {
            remove(&self.root.join(note))?;
        }
        fs::remove_file(self.root.join(LAYOUT))?;
        match fs::remove_dir(&self.root) {
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::DirectoryNotEmpty | io::ErrorKind::ResourceBusy
                ) =>
            {
                Ok(())
            }
            result => result,
        }
    }
}

fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

/// `None` if another process holds the directory.
fn try_lock(path: &Path) -> Result<Option<Lock>> {
    let directory = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    match directory.try_lock() {
        Ok(()) => Ok(Some(Lock(directory))),
        Err(fs::TryLockError::WouldBlock) => Ok(None),
        Err(fs::TryLockError::Error(error)) => {
            Err(error).context(format!("cannot lock {}", path.display()))
        }
    }
}

fn create_dir(path: &Path) -> Result<()> {
    let created = fs::DirBuilder::new().recursive(true).mode(0o700).create(path);
    created.with_context(|| format!("cannot create {}", path.display()))
}

fn read_note(path: &Path) -> Option<String> {
    Some(fs::read_link(path).ok()?.to_string_lossy().into_owned())
}
