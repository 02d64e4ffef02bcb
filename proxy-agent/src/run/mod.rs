//! The running proxy.
//!
//! The main thread serves HTTP and follows the source and the host. Calls to the dataplane block,
//! so the [`sync`] loop has a thread of its own.

mod inputs;
mod node;
mod process;
mod sync;

use std::{future, mem, net::SocketAddr, sync::Arc, thread};

use anyhow::{Context, Result, anyhow, bail};
use axum::Router;
use tokio::{
    runtime::{self, Handle},
    signal::unix::{Signal, SignalKind, signal},
    sync::{mpsc, oneshot, watch},
};
use tracing::info;

use self::inputs::Inputs;
use crate::events::{self, Events};
use crate::{
    bpf::heartbeat::HeartbeatWriter,
    config::Config,
    features::conntrack_tuning,
    host,
    http::{self, Health},
    metrics::Metrics,
    problems::Problems,
    remote,
    shared::Shared,
    source::{Event, PeerAddresses, api, manifests},
};

/// How many objects may wait while the dataplane is busy.
const QUEUE_LENGTH: usize = 1024;

/// Serves until a signal or a changed configuration file, and leaves the dataplane running.
pub fn proxy(config: Config) -> Result<()> {
    let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(until_told_to_stop(Arc::new(config)));
    // The sync loop may still use the runtime. It need not finish: the maps are valid at any point.
    mem::forget(runtime);
    outcome
}

/// Makes the settings that need more privileges than serving does.
pub fn init_only(config: &Config) {
    // Each failure is logged, and none keeps the agent from serving.
    let _ = conntrack_tuning::tune_conntrack(&config.conntrack);
}

async fn until_told_to_stop(config: Arc<Config>) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let hangups = signal(SignalKind::hangup())?;
    let (problems, heartbeat_writer) =
        (Problems::default(), HeartbeatWriter::new(config.healthz_address));
    let (reload, reloads) = watch::channel(());
    let cause = tokio::select! {
        _ = terminate.recv() => Ok("SIGTERM"),
        _ = interrupt.recv() => Ok("SIGINT"),
        () = pass_on(hangups, reload) => Err(anyhow!("signals no longer arrive")),
        () = config.file_changed(&problems, reloads.clone()) => Ok("a changed configuration file"),
        Err(failure) = serve(config.clone(), problems.clone(), heartbeat_writer.clone(), reloads) => Err(failure),
    };
    heartbeat_writer.stop();
    info!("exiting on {}; the dataplane keeps serving", cause?);
    Ok(())
}

async fn pass_on(mut hangups: Signal, reload: watch::Sender<()>) {
    while hangups.recv().await.is_some() {
        info!("SIGHUP: reading the configuration file and the manifests again, if there are any");
        reload.send_replace(());
    }
}

/// Returns only if something fails.
async fn serve(
    config: Arc<Config>,
    problems: Problems,
    heartbeat_writer: HeartbeatWriter,
    reloads: watch::Receiver<()>,
) -> Result<()> {
    let families = node::supported_families();
    node::check_primary(config.primary_ip, &families)?;
    let version = env!("CARGO_PKG_VERSION");
    info!("kube-ebpf-proxy {version} is starting on node {}", config.node_name);

    node::warn_of_undetected_pods(&config);

    let (objects, object_queue) = mpsc::channel(QUEUE_LENGTH);
    let (need_of_peers, peers_needed) = watch::channel(None);
    let client = start_source(&config, objects, reloads, peers_needed)?;
    let events = Events::new(client.clone(), config.node_name.as_str().into());
    process::tune(config.oom_score_adj);
    let health = Health::new(families.clone(), config.sync_period, problems.clone());
    let metrics =
        Arc::new(Metrics::new(&families, &config.dataplane.pins.pin_dir, problems.clone()));
    let shared = Arc::new(Shared {
        config,
        families,
        health,
        problems,
        heartbeat_writer,
        metrics,
        events,
        need_of_peers,
    });
    let Shared { config, health, metrics, .. } = &*shared;

    let readiness_routes = http::readiness_routes(health.clone());
    let health_routes = http::health_routes(health.clone(), metrics.clone());
    let metrics_routes = http::metrics_routes(metrics.clone(), config.configz());
    let (inventory, inventories) = watch::channel(None);
    let (filters, filter_changes) = watch::channel(());
    let inputs = Inputs::new(shared.clone(), object_queue, inventories, filter_changes);
    let sync = on_own_thread(sync::run(shared.clone(), inputs));
    tokio::select! {
        failure = listen(&shared, config.readyz_address, readiness_routes, events::HEALTH_FAILED) => failure,
        failure = listen(&shared, config.healthz_address, health_routes, events::HEALTH_FAILED) => failure,
        failure = listen(&shared, config.metrics_address, metrics_routes, events::METRICS_FAILED) => failure,
        failure = serve_readers(&shared, client) => failure,
        failure = sync => failure,
        _ = host::watch_filters(filters) => bail!("the watch of netfilter has ended"),
        _ = host::watch(inventory) => bail!("the watch of the host's devices has ended"),
    }
}

/// Returns the API server's client, unless the source is a folder.
fn start_source(
    config: &Config,
    objects: mpsc::Sender<Event>,
    reloads: watch::Receiver<()>,
    peers_needed: watch::Receiver<Option<PeerAddresses>>,
) -> Result<Option<kube::Client>> {
    let node_name: Arc<str> = config.node_name.as_str().into();
    if let Some(path) = &config.manifests {
        tokio::spawn(manifests::run(path.clone(), node_name, objects, reloads));
        return Ok(None);
    }
    let client = api::client(config.kubeconfig.as_deref(), config.master.as_deref())?;
    tokio::spawn(api::run_peers(client.clone(), objects.clone(), peers_needed));
    tokio::spawn(api::run(client.clone(), node_name, objects));
    Ok(Some(client))
}

async fn serve_readers(shared: &Shared, client: Option<kube::Client>) -> Result<()> {
    let Shared { config, problems, .. } = shared;
    let Some((address, client)) = config.reader_address.zip(client) else {
        return future::pending().await;
    };
    let socket = http::bind_with_retries(address, http::bind, |_| ()).await;
    remote::Listener::new(client, config, problems.clone()).serve(socket).await
}

async fn listen(
    shared: &Shared,
    address: Option<SocketAddr>,
    routes: Router,
    reason: &'static str,
) -> Result<()> {
    let Some(address) = address else { return future::pending().await };
    let note = |error: &_| format!("cannot listen on {address}: {error}");
    let listener = if shared.config.exit_if_bind_fails {
        match http::bind(address) {
            Ok(listener) => listener,
            Err(error) => {
                shared.events.node_warning(reason, note(&error)).await;
                bail!("{}; free the address, or unset bindAddressHardFail", note(&error));
            }
        }
    } else {
        http::bind_with_retries(address, http::bind, |_| ()).await
    };
    http::serve(listener, routes).await;
    Ok(())
}

/// Runs a future that blocks, on this runtime's timers and sockets.
async fn on_own_thread(future: impl Future<Output = Result<()>> + Send + 'static) -> Result<()> {
    let (finished, outcome) = oneshot::channel();
    let runtime = Handle::current();
    thread::Builder::new()
        .name("sync".into())
        .spawn(move || finished.send(runtime.block_on(future)))?;
    outcome.await.context("the sync loop has crashed")?
}
