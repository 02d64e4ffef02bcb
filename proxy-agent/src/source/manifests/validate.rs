//! `validate`: what an agent would say of some manifests.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    path::PathBuf,
};

use anyhow::{Result, ensure};
use tracing::{error, warn};

use super::{file, store, strays};
use crate::{
    model::Kind,
    util::{document::Error, logging},
};

#[derive(Debug, clap::Args)]
pub struct Validate {
    /// A file or folder, as for --manifests
    path: PathBuf,

    /// Fail on any warning, such as a misspelt field or annotation
    #[arg(long)]
    strict: bool,
}

impl Validate {
    pub fn run(&self) -> Result<()> {
        let warnings = logging::start_for_people();
        let paths = store::paths(&self.path).map_err(|cause| Error::io(&self.path, cause))?;
        let host_name = nix::unistd::gethostname()?;
        let (mut objects, mut faulty) = (BTreeMap::new(), 0);
        for path in &paths {
            let content = store::Stamp::of(path)
                .map_err(|cause| Error::io(path, cause))
                .and_then(|_| file::read(path, &host_name.to_string_lossy()))
                .unwrap_or_else(|error| file::Content { error: Some(error), ..Default::default() });
            if let Some(fault) = content.error {
                error!("{fault}");
                faulty += 1;
            }
            for (id, object) in content.objects.into_iter().filter_map(|(id, it)| Some((id, it?))) {
                if let Some((earlier, _)) = objects.insert(id.clone(), (path, object)) {
                    warn!("{id} is in both {earlier:?} and {path:?}; the latter counts");
                }
            }
        }
        ensure!(faulty == 0, "{faulty} of {} files cannot be served as they are", paths.len());
        let find = |id: &_| objects.get(id).map(|(_, object)| object);
        let strays = objects.iter().filter_map(|(id, (_, object))| strays::fault(id, object, find));
        strays.for_each(|fault| warn!("{fault}"));
        let count = warnings.count();
        ensure!(!self.strict || count == 0, "--strict allows no warning, and there are {count}");
        let [services, slices] = [Kind::Service, Kind::EndpointSlice]
            .map(|kind| objects.keys().filter(|id| id.kind == kind).count());
        let files = paths.len();
        Ok(writeln!(
            io::stdout(),
            "Valid. Files: {files}, Services: {services}, EndpointSlices: {slices}"
        )?)
    }
}
