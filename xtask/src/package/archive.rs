//! Tar archives that depend on their files' contents alone.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use tar::{Builder, EntryType, Header};

pub const DATA: u32 = 0o644;
pub const PROGRAM: u32 = 0o755;

pub struct Archive {
    tar: Builder<Vec<u8>>,
    folders: BTreeSet<PathBuf>,
}

impl Archive {
    pub fn new() -> Self {
        Self { tar: Builder::new(Vec::new()), folders: BTreeSet::new() }
    }

    pub fn add(&mut self, path: impl AsRef<Path>, mode: u32, content: &[u8]) -> Result<()> {
        let mut header = self.prepare(path.as_ref(), EntryType::Regular, mode)?;
        header.set_size(content.len() as u64);
        Ok(self.tar.append_data(&mut header, path, content)?)
    }

    /// Adds a file, or a folder with all that is in it.
    pub fn copy(&mut self, path: impl AsRef<Path>, mode: u32, source: &Path) -> Result<()> {
        let unreadable = || format!("cannot read {}", source.display());
        if !source.is_dir() {
            return self.add(path, mode, &fs::read(source).with_context(unreadable)?);
        }
        let files = fs::read_dir(source).with_context(unreadable)?;
        let names: io::Result<BTreeSet<_>> = files.map(|file| Ok(file?.file_name())).collect();
        names?
            .iter()
            .try_for_each(|name| self.copy(path.as_ref().join(name), mode, &source.join(name)))
    }

    pub fn link(&mut self, path: &str, target: &str) -> Result<()> {
        let mut header = self.prepare(path.as_ref(), EntryType::Symlink, 0o777)?;
        Ok(self.tar.append_link(&mut header, path, target)?)
    }

    pub fn finish(self) -> Result<Vec<u8>> {
        Ok(self.tar.into_inner()?)
    }

    /// Adds the folders above an entry, and returns the entry's header.
    fn prepare(&mut self, path: &Path, kind: EntryType, mode: u32) -> Result<Header> {
        if let Some(folder) = path.parent().filter(|folder| !folder.as_os_str().is_empty())
            && self.folders.insert(folder.into())
        {
            let mut header = self.prepare(folder, EntryType::Directory, PROGRAM)?;
            self.tar.append_data(&mut header, folder, io::empty())?;
        }
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(0);
        header.set_uid(0);
        header.set_gid(0);
        // GNU tar warns of the time zero.
        header.set_mtime(1);
        Ok(header)
    }
}
