//! The last good content of every file, and the events that a change of files amounts to.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs, io, mem,
    os::unix::fs::MetadataExt,
    path::Path,
    sync::Arc,
    time::SystemTime,
};

use tracing::{info, warn};

use super::{
    file::{self, Content},
    notifier::{Notifier, SETTLE},
    strays,
};
use crate::{
    model::{Kind, Object, ObjectId},
    source::{Event, Origin},
    util::document::Error,
};

pub struct Store {
    root: Arc<Path>,
    node_name: Arc<str>,
    files: BTreeMap<Arc<Path>, File>,
    /// Every file's version of each object, by path. The last is in force.
    objects: HashMap<ObjectId, Vec<(Arc<Path>, Object)>>,
    /// What was in force before this scan, for the objects that it has touched.
    before: BTreeMap<ObjectId, Option<Object>>,
    failures: BTreeMap<Arc<Path>, Error>,
    /// The current warnings about slices that serve no Service.
    strays: BTreeSet<String>,
    events: Vec<Event>,
    settled: bool,
    reported: Option<Completeness>,
}

#[derive(Default)]
struct File {
    stamp: Option<Stamp>,
    objects: Vec<ObjectId>,
    /// Whether the file was ever read without an error. Until then, what an earlier agent
    /// programmed from it is unknown.
    known: bool,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Completeness {
    Partial,
    Full,
}

/// Differs whenever a file's content does.
#[derive(PartialEq)]
pub struct Stamp {
    inode: (u64, u64),
    size: u64,
    modified: SystemTime,
    changed: (i64, i64),
}

impl Stamp {
    pub fn of(path: &Path) -> io::Result<Self> {
        let file = fs::metadata(path)?;
        if !file.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let (inode, changed) = ((file.dev(), file.ino()), (file.ctime(), file.ctime_nsec()));
        Ok(Self { inode, size: file.len(), modified: file.modified()?, changed })
    }
}

/// The files that count, of a file or a folder.
pub fn paths(root: &Path) -> io::Result<BTreeSet<Arc<Path>>> {
    if !fs::metadata(root)?.is_dir() {
        return Ok([root.into()].into());
    }
    let mut paths = BTreeSet::new();
    for entry in fs::read_dir(root)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_lowercase();
        // Editors and ConfigMap volumes keep their own files under hidden names.
        let wanted = [".yaml", ".yml", ".json"].iter().any(|end| name.ends_with(end));
        if wanted && !name.starts_with('.') && !entry.file_type()?.is_dir() {
            paths.insert(entry.path().into());
        }
    }
    Ok(paths)
}

impl Store {
    pub fn new(root: &Path, node_name: Arc<str>) -> Self {
        Self {
            root: root.into(),
            node_name,
            files: BTreeMap::new(),
            objects: HashMap::new(),
            before: BTreeMap::new(),
            failures: BTreeMap::new(),
            strays: BTreeSet::new(),
            events: Vec::new(),
            settled: true,
            reported: None,
        }
    }

    /// Whether the last scan left no file for later because it had only just changed.
    pub fn is_settled(&self) -> bool {
        self.settled
    }

    /// Has the next scan read every file.
    pub fn expire(&mut self) {
        self.files.values_mut().for_each(|file| file.stamp = None);
    }

    /// Reads the files that have changed.
    pub fn scan(&mut self, notifier: &mut Notifier) -> Vec<Event> {
        self.settled = true;
        let complete = match paths(&self.root) {
            Ok(paths) => {
                self.forget_all_but(&paths);
                paths.into_iter().for_each(|path| self.refresh(path, notifier));
                self.files.values().all(|file| file.known)
            }
            Err(cause) => {
                self.report(self.root.clone(), Some(Error::io(&self.root, cause)));
                false
            }
        };
        if complete && !self.before.is_empty() {
            self.report_strays();
        }
        self.publish_objects();
        if complete {
            self.publish(Completeness::Full);
        } else if self.settled {
            self.publish(Completeness::Partial);
        }
        mem::take(&mut self.events)
    }

    fn forget_all_but(&mut self, paths: &BTreeSet<Arc<Path>>) {
        let known = self.files.keys().chain(self.failures.keys());
        for path in known.filter(|path| !paths.contains(*path)).cloned().collect::<Vec<_>>() {
            self.replace(&path, Content::default());
            self.files.remove(&path);
            self.report(path, None);
        }
    }

    fn refresh(&mut self, path: Arc<Path>, notifier: &mut Notifier) {
        let file = self.files.entry(path.clone()).or_default();
        let stamp = match Stamp::of(&path) {
            Ok(stamp) => stamp,
            Err(cause) => {
                file.stamp = None;
                return self.report(path.clone(), Some(Error::io(&path, cause)));
            }
        };
        // A failure to read can pass without any change to the file.
        let retry = self.failures.get(&path).is_some_and(Error::is_io);
        if (file.stamp.as_ref() == Some(&stamp) && !retry) || notifier.is_being_written(&path) {
            return;
        }
        let fresh = stamp.modified.elapsed().is_ok_and(|age| age < SETTLE);
        let content = (!fresh).then(|| file::read(&path, &self.node_name));
        let Some(content) = content.filter(|_| Stamp::of(&path).is_ok_and(|now| now == stamp))
        else {
            self.settled = false;
            return;
        };
        file.stamp = Some(stamp);
        let error = match content {
            Ok(mut content) => {
                let error = content.error.take();
                file.known |= error.is_none();
                self.replace(&path, content);
                error
            }
            Err(error) => Some(error),
        };
        self.report(path, error);
    }

    fn replace(&mut self, path: &Arc<Path>, Content { objects, .. }: Content) {
        let file = self.files.entry(path.clone()).or_default();
        let old = mem::replace(&mut file.objects, objects.keys().cloned().collect());
        for id in old.into_iter().filter(|id| !objects.contains_key(id)) {
            self.set(id, path, None);
        }
        for (id, object) in objects {
            if object.is_some() {
                self.set(id, path, object);
            }
        }
    }

    fn set(&mut self, id: ObjectId, path: &Arc<Path>, object: Option<Object>) {
        let versions = self.objects.entry(id.clone()).or_insert_with(|| Vec::with_capacity(1));
        let place = versions.binary_search_by(|(other, _)| other.cmp(path));
        if place.ok().map(|index| &versions[index].1) != object.as_ref() {
            self.before.entry(id.clone()).or_insert(versions.last().map(|(_, it)| it.clone()));
            let index = place.inspect(|&index| drop(versions.remove(index))).unwrap_or_else(|i| i);
            versions.splice(index..index, object.map(|object| (path.clone(), object)));
        }
        if versions.is_empty() {
            self.objects.remove(&id);
        }
    }

    fn report_strays(&mut self) {
        let find = |id: &ObjectId| Some(&self.objects.get(id)?.last()?.1);
        let strays: BTreeSet<_> =
            self.objects.keys().filter_map(|id| strays::fault(id, find(id)?, find)).collect();
        strays.difference(&self.strays).take(file::MAX_REPORTS).for_each(|fault| warn!("{fault}"));
        self.strays = strays;
    }

    /// Deletions come last, so that a Service whose slice is renamed never lacks endpoints.
    fn publish_objects(&mut self) {
        let mut deletions = Vec::new();
        for (id, before) in mem::take(&mut self.before) {
            let versions = self.objects.get(&id).map_or(&[][..], Vec::as_slice);
            if let [.., (loser, _), (winner, _)] = versions {
                warn!("{id} is in both {loser:?} and {winner:?}; the latter is in force");
            }
            match versions.last().map(|(_, object)| object) {
                now if now == before.as_ref() => {}
                Some(object) => self.events.push(Event::Updated(id.name, object.clone())),
                None => deletions.push(Event::Deleted(id)),
            }
        }
        self.events.extend(deletions.into_iter().rev());
    }

    fn publish(&mut self, completeness: Completeness) {
        if self.reported < Some(completeness) {
            self.reported = Some(completeness);
            match completeness {
                Completeness::Partial => self.events.push(Event::PartlyListed),
                Completeness::Full => self
                    .events
                    .extend([Kind::Peer].into_iter().chain(Kind::ALL).map(Event::ListFinished)),
            }
        }
    }

    fn report(&mut self, path: Arc<Path>, error: Option<Error>) {
        if self.failures.get(&path) == error.as_ref() {
            return;
        }
        let origin = Origin::File(path.clone());
        if let Some(error) = error {
            warn!("{error}; the last good content stays in force");
            self.events.push(Event::Failing(origin, error.detail()));
            self.failures.insert(path, error);
        } else {
            info!("{origin} is no longer in error");
            self.events.push(Event::Recovered(origin));
            self.failures.remove(&path);
        }
    }
}
