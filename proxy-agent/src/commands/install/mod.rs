//! `install`, `migrate` and `uninstall`: the agent as a DaemonSet.

mod adopt;
mod api;
mod guard;
mod kube_proxy;
mod migrate;
mod node_pods;
mod objects;
mod placement;
mod pods;
mod preflight;
mod reader;
mod scheduling;
mod selector;
mod status;
#[cfg(test)]
mod tests;
mod uninstall;
mod watch;

use std::{
    io::{self, Write},
    path::PathBuf,
};

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use serde_json::json;

use self::{
    adopt::{Choices, Existing},
    api::Api,
    kube_proxy::KubeProxy,
    objects::Settings,
    placement::{Scope, Stage},
    selector::Selector,
};
pub use self::{
    migrate::Migrate,
    objects::{AGENT, KUBE_SYSTEM, NAME, NAME_LABEL},
    uninstall::{CleanNodes, Uninstall},
};
use crate::util::printable::Printable;

/// The cluster and the nodes that a command is for.
#[derive(Debug, clap::Args)]
struct Target {
    /// The administrator's credentials [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,

    /// Only the nodes with these labels, as in kubernetes.io/hostname=node-1
    #[arg(long, short = 'l', value_name = "LABELS")]
    selector: Option<Selector>,
}

impl Target {
    async fn connect(&self) -> Result<Api> {
        Api::connect(self.kubeconfig.as_deref()).await
    }

    async fn nodes(&self, api: &Api) -> Result<Vec<Node>> {
        let labels = self.selector.as_ref().map_or("", |selector| &selector.text);
        let nodes = api.nodes(labels).await?;
        ensure!(
            !nodes.is_empty() || labels.is_empty(),
            "no Linux node has the labels {labels}; `kubectl get nodes --show-labels` lists theirs"
        );
        Ok(nodes)
    }
}

#[derive(Debug, clap::Args)]
pub struct Install {
    #[command(flatten)]
    target: Target,

    #[command(flatten)]
    choices: Choices,

    /// Print the objects instead. With --api-server and no --kubeconfig, this needs no cluster
    #[arg(long)]
    print_manifest: bool,
}

impl Install {
    pub fn run(self) -> Result<()> {
        block_on(async {
            if self.print_manifest
                && self.choices.api_server.is_some()
                && self.target.kubeconfig.is_none()
            {
                return print(&self.settings(&Existing::default(), &KubeProxy::Absent)?);
            }
            let api = self.target.connect().await?;
            let kube_proxy = KubeProxy::find(&api).await?;
            let settings = self.settings(&Existing::read(&api, &kube_proxy).await?, &kube_proxy)?;
            if self.print_manifest {
                return print(&settings);
            }
            let named = if self.target.selector.is_some() {
                self.target.nodes(&api).await?
            } else {
                Vec::new()
            };
            preflight::check(&api, &settings).await?;
            apply(&api, &settings).await?;
            // A selector brings the agent back to the nodes from which it was removed.
            for node in named
                .iter()
                .filter(|it| matches!(Stage::of(it), Some(Stage::Leaving | Stage::KubeProxy)))
            {
                scheduling::set_stage(&api, &node.name_any(), Some(Stage::Both)).await?;
            }
            tell(&format!("to wait for it: kubectl -n {KUBE_SYSTEM} rollout status ds/{NAME}"));
            Ok(())
        })
    }

    /// An upgrade keeps to the nodes that have the agent.
    fn settings(&self, existing: &Existing, kube_proxy: &KubeProxy) -> Result<Settings> {
        let mut settings = existing.settings(&self.choices)?;
        if self.target.selector.is_some() || existing.daemon_set.is_none() {
            let chosen = self.target.selector.as_ref().map(Scope::from);
            settings.scope.widen(chosen.unwrap_or_else(|| kube_proxy.scope()));
        }
        Ok(settings)
    }
}

/// Each object comes before those that need it.
async fn apply(api: &Api, settings: &Settings) -> Result<()> {
    api.local().apply(&objects::service_account()).await?;
    api.global().apply(&settings.cluster_role()).await?;
    api.global().apply(&objects::cluster_role_binding()).await?;
    api.local().apply(&settings.config_map()).await?;
    if settings.has_reader {
        reader::apply(api).await?
    } else {
        reader::delete(api).await?
    }
    api.local().apply(&settings.daemon_set()).await
}

fn print(settings: &Settings) -> Result<()> {
    let mut objects = vec![
        json!(objects::service_account()),
        json!(settings.cluster_role()),
        json!(objects::cluster_role_binding()),
        json!(settings.config_map()),
        json!(settings.daemon_set()),
    ];
    if settings.has_reader {
        objects.extend([
            json!(reader::service_account()),
            json!(reader::service()),
            json!(reader::cluster_role()),
        ]);
    }
    Ok(io::stdout().write_all(serde_saphyr::to_string_multiple(&objects)?.as_bytes())?)
}

/// Progress goes to standard error, and a closed one stops nothing halfway.
fn tell(message: &str) {
    let _ = writeln!(io::stderr(), "{}", Printable(message));
}

fn block_on(work: impl Future<Output = Result<()>>) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}
