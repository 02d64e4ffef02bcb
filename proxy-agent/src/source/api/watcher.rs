//! Lists one kind, then watches it, and goes on after whatever goes wrong.

use std::time::Duration;

use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};
use tracing::{debug, info, warn};

use super::{
    backoff::Backoff,
    request::{Failure, Freshness, Resource, ResourceVersion},
    table::{Columns, Item},
};
use crate::{
    model::decode::{Decoded, decode, identify},
    source::{Event, Origin, send},
};

/// A watch that lasts this long shows that the server is well. A mere answer does not: a server
/// that lists but cannot watch would be asked for lists without a pause.
const STEADY: Duration = Duration::from_secs(10);

pub struct Watcher {
    resource: Resource,
    events: mpsc::Sender<Event>,
    backoff: Backoff,
    /// Where a watch can resume. Without it, the next step is a list.
    position: Option<ResourceVersion>,
    next_list: Freshness,
    columns: Columns,
    /// The failure that was reported last, while it lasts.
    failure: Option<String>,
}

#[derive(Deserialize)]
struct List {
    metadata: ListMetadata,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ListMetadata {
    resource_version: ResourceVersion,
}

#[derive(Deserialize)]
struct WatchEvent<'a> {
    r#type: Change,
    #[serde(borrow)]
    object: &'a RawValue,
}

#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum Change {
    Added,
    Modified,
    Deleted,
    Bookmark,
    Error,
}

impl Watcher {
    pub fn new(resource: Resource, events: mpsc::Sender<Event>) -> Self {
        let (backoff, columns, position, failure) = Default::default();
        Self { resource, events, backoff, position, next_list: Freshness::Any, columns, failure }
    }

    pub async fn run(mut self) {
        loop {
            let pause = match self.follow().await {
                Ok(watched) if watched >= STEADY => continue,
                Ok(_) => Duration::ZERO,
                Err(failure) => self.fail(failure).await,
            };
            sleep(pause + self.backoff.pause()).await;
        }
    }

    /// Returns how long the watch lasted before the server ended it.
    async fn follow(&mut self) -> Result<Duration, Failure> {
        let position = match self.position.take() {
            Some(position) => position,
            None => self.list().await?,
        };
        let mut changes = self.resource.watch(self.position.insert(position)).await?;
        if self.failure.take().is_some() {
            info!("{} has recovered", self.origin());
            send(&self.events, Event::Recovered(self.origin())).await;
        }
        let started = Instant::now();
        loop {
            let change = changes.next().await;
            if started.elapsed() >= STEADY {
                self.backoff = Backoff::default();
            }
            match change? {
                Some(json) => self.pass_on_change(&json).await?,
                None if changes.outer().is_empty() => return Ok(started.elapsed()),
                None => return Err(Failure::garbled("it is not a stream of JSON objects")),
            }
        }
    }

    async fn list(&mut self) -> Result<ResourceVersion, Failure> {
        let kind = self.resource.kind;
        let mut items = self.resource.list(&self.next_list).await?;
        send(&self.events, Event::ListStarted(kind)).await;
        self.columns = Columns::default();
        while let Some(json) = items.next().await? {
            if let Some(decoded) = self.decode(parse(&json)?) {
                self.pass_on(decoded).await;
            }
        }
        // A list that was cut short fails here.
        let list: List = parse(items.outer())?;
        send(&self.events, Event::ListFinished(kind)).await;
        Ok(list.metadata.resource_version)
    }

    async fn pass_on_change(&mut self, json: &[u8]) -> Result<(), Failure> {
        let WatchEvent { r#type, object } = parse(json)?;
        let version = match r#type {
            Change::Error => return Err(Failure::Refused(parse(object.get().as_bytes())?)),
            Change::Bookmark => identify(object).resource_version,
            Change::Added | Change::Modified | Change::Deleted => {
                let decoded =
                    self.decode(object).ok_or_else(|| Failure::garbled("it has no object"))?;
                let decoded = match r#type {
                    Change::Deleted => Decoded { object: Ok(None), skipped: Vec::new(), ..decoded },
                    _ => decoded,
                };
                self.pass_on(decoded).await.or_else(|| identify(object).resource_version)
            }
        };
        if let Some(version) = version {
            self.position = Some(ResourceVersion(version));
        }
        Ok(())
    }

    /// `None` for a table's column.
    fn decode(&mut self, json: &RawValue) -> Option<Decoded> {
        match self.resource.is_table().then(|| self.columns.read(json)) {
            Some(Item::Column) => None,
            Some(Item::Node(node)) => Some(decode(self.resource.kind, &node)),
            Some(Item::NoTable) | None => Some(decode(self.resource.kind, json)),
        }
    }

    /// Returns the object's resource version.
    async fn pass_on(&self, decoded: Decoded) -> Option<String> {
        let Decoded { id, resource_version, object, skipped } = decoded;
        let Some(id) = id else {
            warn!("skipping a {} without a readable name", self.resource.kind);
            return resource_version;
        };
        for flaw in skipped {
            warn!("{id}: skipping {flaw}");
        }
        let event = match object {
            Ok(Some(object)) => Event::Updated(id.name, object),
            Ok(None) => Event::Deleted(id),
            Err(flaw) => {
                warn!("{id}: {flaw}; its last good version, if any, stays in force");
                Event::Unreadable(id)
            }
        };
        send(&self.events, event).await;
        resource_version
    }

    /// Returns the pause that the server asked for.
    async fn fail(&mut self, failure: Failure) -> Duration {
        // To resume after a garbled change would only bring it again.
        let must_list = failure.is_version_lost() || matches!(failure, Failure::Garbled(_));
        let position = self.position.take_if(|_| must_list);
        let was_watching = position.is_some();
        match position.filter(|_| !failure.is_version_ahead()) {
            Some(position) => self.next_list = Freshness::NotOlderThan(position),
            None if failure.is_version_lost() => self.next_list = Freshness::Latest,
            None => {}
        }
        let cause = failure.to_string();
        if was_watching && failure.is_version_lost() {
            debug!("{} lists again: {cause}", self.origin());
        } else if self.failure.as_ref() != Some(&cause) {
            warn!("{} is failing and will be retried: {cause}", self.origin());
            self.failure = Some(cause.clone());
            send(&self.events, Event::Failing(self.origin(), cause)).await;
        }
        failure.retry_after()
    }

    fn origin(&self) -> Origin {
        Origin::Watch(self.resource.kind)
    }
}

fn parse<'a, T: Deserialize<'a>>(json: &'a [u8]) -> Result<T, Failure> {
    serde_json::from_slice(json).map_err(Failure::garbled)
}
