//! `install` and `uninstall`: the agent as a DaemonSet.

mod adopt;
mod api;
mod objects;
#[cfg(test)]
mod tests;
mod uninstall;

use std::{
    env,
    io::{self, Write},
    path::PathBuf,
};

use anyhow::Result;
use clap::builder::NonEmptyStringValueParser;
use serde_json::Value;

pub use self::uninstall::Uninstall;
use self::{
    adopt::Existing,
    api::Api,
    objects::{Kind, NAME, NAMESPACE, ServerUrl},
};
use crate::printable::Printable;

#[derive(Debug, clap::Args)]
pub struct Install {
    /// The administrator's credentials [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,

    /// The agent's image [default: the installed one, or else this version's]
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    image: Option<String>,

    /// Where nodes reach the API server without a Service [default: the installed address, or
    /// else kube-proxy's, or else the kubeconfig's]
    #[arg(long, value_name = "URL")]
    api_server: Option<ServerUrl>,

    /// Print the objects instead. With --api-server and no --kubeconfig, this needs no cluster
    #[arg(long)]
    print_manifest: bool,
}

impl Install {
    pub fn run(self) -> Result<()> {
        block_on(async {
            if self.print_manifest && self.api_server.is_some() && self.kubeconfig.is_none() {
                return print(&self.objects(&Existing::default())?);
            }
            let api = Api::connect(self.kubeconfig.as_deref()).await?;
            let objects = self.objects(&Existing::read(&api).await?)?;
            if self.print_manifest {
                return print(&objects);
            }
            for (kind, object) in Kind::ALL.into_iter().zip(&objects) {
                api.apply(&kind.path(NAME), object).await?;
                tell(&format!("applied {kind:?} {NAME}"));
            }
            tell(&format!("to wait for it: kubectl -n {NAMESPACE} rollout status ds/{NAME}"));
            Ok(())
        })
    }

    fn objects(&self, existing: &Existing) -> Result<[Value; 5]> {
        let variable = |name: &str| env::var(name).ok();
        let settings = existing.settings(self.image.clone(), self.api_server.clone(), variable)?;
        Ok(Kind::ALL.map(|kind| settings.object(kind)))
    }
}

fn print(objects: &[Value]) -> Result<()> {
    Ok(io::stdout().write_all(serde_saphyr::to_string_multiple(objects)?.as_bytes())?)
}

/// Progress goes to standard error, and a closed one stops nothing halfway.
fn tell(message: &str) {
    let _ = writeln!(io::stderr(), "{}", Printable(message));
}

fn block_on(work: impl Future<Output = Result<()>>) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}
