//! The objects in one file.

use std::{
    collections::{BTreeSet, HashMap},
    fmt,
    path::Path,
};

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, SeqAccess, Visitor, value::SeqAccessDeserializer},
};
use tracing::{info, warn};

use super::{
    admit::admit,
    compact::Append,
    lines::{self, Place},
};
use crate::{
    model::{
        Kind, Object, ObjectId,
        decode::{Decoded, Flaw},
    },
    util::document::{Document, Error},
};

const MAX_FILE_MIB: u64 = 512;
/// How many errors, and how many warnings, of one file are logged.
pub const MAX_REPORTS: usize = 20;

#[derive(Default)]
pub struct Content {
    /// `None` stands for an invalid object, whose last good version should stay.
    pub objects: HashMap<ObjectId, Option<Object>>,
    /// What is wrong with the first invalid object.
    pub error: Option<Error>,
}

/// Fails if it cannot even be told which objects the file holds.
pub fn read(path: &Path, node_name: &str) -> Result<Content, Error> {
    let document = Document::read(path, MAX_FILE_MIB)?;
    let mut gathered = Gathered { node_name, ..Gathered::default() };
    for (index, manifest) in document.parse()?.into_iter().enumerate() {
        gathered.add(manifest, Place { document: index, field: String::new() }, None);
    }
    let Gathered { objects, errors, warnings, anonymous, other_kinds, .. } = gathered;

    let locate = |mut notes: Vec<(Place, String)>| {
        if notes.len() > MAX_REPORTS {
            let rest = notes.drain(MAX_REPORTS..).count();
            warn!("{}", document.error(None, format!("{rest} more faults are not shown")));
        }
        let (places, texts): (Vec<_>, Vec<_>) = notes.into_iter().unzip();
        let lines = lines::find(document.text(), &places);
        lines.into_iter().zip(texts).map(|(line, text)| document.error(line, text))
    };
    if let Some(error) = locate(Vec::from_iter(anonymous)).next() {
        return Err(error);
    }
    let mut errors = locate(errors);
    let error = errors.next();
    errors.chain(locate(warnings)).for_each(|fault| warn!("{fault}"));
    if !other_kinds.is_empty() {
        info!("{}", document.error(None, format!("skipping the kinds {other_kinds:?}")));
    } else if objects.is_empty() {
        info!("{}", document.error(None, "holds nothing to serve"));
    }
    Ok(Content { objects, error })
}

/// A document, or an item of a list. It is decoded as soon as it is parsed, so that a large file
/// is never held as a tree.
enum Manifest {
    Object(Box<Decoded>),
    List(Box<List>),
    WithoutKind(Fields),
    OtherKind(Box<str>),
    Malformed(Box<str>),
}

/// The items may leave their kind to the list, as those of a `ServiceList` do.
struct List {
    field: &'static str,
    kind: Option<String>,
    items: Vec<Manifest>,
}

/// The fields of an object, whose kind may come last or be its list's.
struct Fields {
    /// The members of a JSON object, each followed by a comma.
    members: Box<[u8]>,
    /// Other API groups have kinds of the same names as ours.
    in_our_group: bool,
}

impl Manifest {
    fn of_kind(kind: &str, Fields { members, in_our_group }: Fields) -> Self {
        let is_named = |it: &Kind| in_our_group && it.name().eq_ignore_ascii_case(kind);
        match Kind::ALL.into_iter().find(is_named) {
            Some(kind) => {
                let mut json = [b"{", &*members].concat();
                Append(&mut json).close(b'}');
                match serde_json::from_slice(&json) {
                    Ok(fields) => Self::Object(admit(kind, fields).into()),
                    Err(error) => Self::Malformed(error.to_string().into()),
                }
            }
            None if kind.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') => {
                Self::OtherKind(kind.into())
            }
            None => Self::Malformed(format!("{kind:?} is not a kind").into()),
        }
    }
}

impl<'de> Deserialize<'de> for Manifest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ManifestVisitor)
    }
}

struct ManifestVisitor;

impl<'de> Visitor<'de> for ManifestVisitor {
    type Value = Manifest;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a Kubernetes object, with apiVersion, kind and metadata")
    }

    fn visit_str<E>(self, _: &str) -> Result<Manifest, E> {
        let cause = "this is text, not an object: write `key: value`, and comments after `#`";
        Ok(Manifest::Malformed(cause.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Manifest, A::Error> {
        let items = Vec::deserialize(SeqAccessDeserializer::new(items))?;
        Ok(Manifest::List(List { field: "", kind: None, items }.into()))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Manifest, A::Error> {
        let (mut members, mut items, mut kind, mut version) = (Vec::new(), None, None, None);
        while let Some(key) = map.next_key::<String>()? {
            if key == "items" {
                items = Some(map.next_value::<Option<_>>()?.unwrap_or_default());
                continue;
            }
            Append(&mut members).key(&key)?;
            let start = members.len();
            map.next_value_seed(Append(&mut members))?;
            let text = || serde_json::from_slice::<String>(&members[start..]).ok();
            match &*key {
                "kind" => kind = text(),
                "apiVersion" => version = text(),
                _ => {}
            }
            members.push(b',');
        }
        let group = version.as_deref().and_then(|it| it.split_once('/')).map_or("", |it| it.0);
        let in_our_group = !group.contains('.') || group == "discovery.k8s.io";
        let fields = Fields { members: members.into(), in_our_group };
        Ok(match (kind, items) {
            (kind @ Some(_), Some(items)) => {
                Manifest::List(List { field: "items", kind, items }.into())
            }
            (Some(kind), None) => Manifest::of_kind(&kind, fields),
            (None, _) => Manifest::WithoutKind(fields),
        })
    }
}

#[derive(Default)]
struct Gathered<'a> {
    node_name: &'a str,
    objects: HashMap<ObjectId, Option<Object>>,
    errors: Vec<(Place, String)>,
    warnings: Vec<(Place, String)>,
    /// The first error in an object that has no kind or no name. It makes the whole file fail.
    anonymous: Option<(Place, String)>,
    other_kinds: BTreeSet<Box<str>>,
}

impl Gathered<'_> {
    fn add(&mut self, manifest: Manifest, place: Place, implied_kind: Option<&str>) {
        match (manifest, implied_kind) {
            _ if self.anonymous.is_some() => {}
            (Manifest::Object(decoded), _) => self.add_object(*decoded, &place),
            (Manifest::List(list), _) => {
                let List { field, kind, items } = *list;
                let kind = kind.as_deref().and_then(|kind| kind.strip_suffix("List"));
                for (index, item) in items.into_iter().enumerate() {
                    let place = place.join(&format!("{field}[{index}]"));
                    self.add(item, place, kind.filter(|kind| !kind.is_empty()));
                }
            }
            (Manifest::WithoutKind(fields), Some(kind)) => {
                self.add(Manifest::of_kind(kind, fields), place, None);
            }
            (Manifest::WithoutKind(_), None) => {
                self.anonymous = Some((place, "the object has no kind".into()));
            }
            (Manifest::Malformed(cause), _) => self.anonymous = Some((place, cause.into())),
            (Manifest::OtherKind(kind), _) => drop(self.other_kinds.insert(kind)),
        }
    }

    fn add_object(&mut self, decoded: Decoded, place: &Place) {
        let is_peer = |id: &ObjectId| {
            id.kind == Kind::Node && !id.name.name.eq_ignore_ascii_case(self.node_name)
        };
        if decoded.id.as_ref().is_some_and(is_peer) {
            // A fault in another node's Node does not make this file fail.
            let Decoded { id, object, .. } = decoded.into_peer();
            return self.objects.extend(id.map(|id| (id, object.ok().flatten())));
        }
        let Decoded { id, object, skipped, .. } = decoded;
        let note = |lead: fmt::Arguments<'_>, flaw: Flaw| {
            (place.join(&flaw.field), format!("{lead}{flaw}"))
        };
        let Some(id) = id else {
            self.anonymous = object.err().map(|flaw| note(format_args!(""), flaw));
            return;
        };
        let skipped = skipped.into_iter().map(|flaw| note(format_args!("{id}: skipping "), flaw));
        self.warnings.extend(skipped);
        if self.objects.remove(&id).is_some() {
            self.warnings
                .push((place.clone(), format!("{id} replaces an earlier one of its name")));
        }
        match object {
            Ok(None) => {}
            Ok(object) => drop(self.objects.insert(id, object)),
            Err(flaw) => {
                self.errors.push(note(format_args!("{id}: "), flaw));
                self.objects.insert(id, None);
            }
        }
    }
}
