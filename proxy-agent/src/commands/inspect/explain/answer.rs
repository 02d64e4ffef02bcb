//! What `explain` says.

use std::{
    collections::BTreeSet,
    io::{self, Write},
    net::{IpAddr, SocketAddr},
};

use serde::Serialize;

use crate::commands::inspect::{
    output::{aligned, milliseconds, or_none, table},
    view::{Backend, Frontend, ServicePort},
};
use crate::reader::BackendHealth;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Verdict {
    Forwarded,
    Refused,
    Dropped,
    /// No frontend matches, and the traffic goes where it is routed.
    Untouched,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Answer {
    pub to: SocketAddr,
    pub from: Option<IpAddr>,
    pub protocol: String,
    pub client_type: &'static str,
    pub client_message: &'static str,
    pub verdict: Verdict,
    pub verdict_message: &'static str,
    pub drop_reason: Option<&'static str>,
    pub service: Option<ServicePort>,
    pub frontend: Option<Frontend>,
    pub path: Option<&'static str>,
    pub path_message: Option<String>,
    pub offload: Option<Offload>,
    pub backends: Vec<Candidate>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Offload {
    /// Whether the connection can be offloaded on this node, if it lasts.
    pub possible: bool,
    pub message: String,
    /// How many of this client's flows to the Service are offloaded at this moment.
    pub flows: usize,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Candidate {
    #[serde(flatten)]
    pub backend: Backend,
    /// The client as this backend sees it, if it is eligible and has a route.
    pub source: Option<IpAddr>,
    /// Why the backend sees that source, or why it is not eligible.
    pub message: &'static str,
    /// The NAT engine that would record the flow, and why. The socket path uses none.
    pub engine: Option<&'static str>,
    pub engine_message: Option<&'static str>,
    pub probe: Option<Probe>,
    /// What this node's real clients have seen of the backend.
    #[serde(skip)]
    pub health: BackendHealth,
}

#[derive(Debug, Serialize)]
pub struct Probe {
    pub outcome: &'static str,
    pub microseconds: Option<u64>,
    pub message: &'static str,
}

impl Answer {
    pub fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let from = self.from.map(|ip| format!("{ip}, ")).unwrap_or_default();
        let mut facts = vec![
            ("To:", format!("{}/{}", self.to, self.protocol)),
            ("From:", format!("{from}{}: {}", self.client_type, self.client_message)),
        ];
        facts.extend(self.service.iter().map(|service| ("Service:", service.to_string())));
        facts.extend(self.frontend.iter().map(|frontend| {
            let options: String = frontend.options().map(|option| format!(", {option}")).collect();
            ("Frontend:", format!("{}, policy {}{options}", frontend.kind, frontend.policy))
        }));
        let path = self.path.zip(self.path_message.as_deref());
        facts.extend(path.map(|(path, message)| ("Path:", format!("{path}: {message}"))));
        let engines = self.backends.iter().filter_map(|it| it.engine.zip(it.engine_message));
        let engines = BTreeSet::from_iter(engines).into_iter();
        facts.extend(engines.map(|(engine, message)| ("Engine:", format!("{engine}: {message}"))));
        facts.extend(self.offload.iter().map(|&Offload { possible, ref message, flows }| {
            let now = format!("{message}; flows of this client now: {flows}");
            ("Offload:", if possible { now } else { format!("no: {message}") })
        }));
        facts.push(("Verdict:", format!("{:?}: {}", self.verdict, self.verdict_message)));
        facts.extend(self.warnings.iter().map(|warning| ("Warning:", warning.clone())));
        aligned(out, facts.into_iter().map(|(name, text)| [name.into(), text]))?;
        if self.backends.is_empty() {
            return Ok(());
        }

        writeln!(out)?;
        let rows =
            self.backends.iter().map(|Candidate { backend, source, message, engine, .. }| {
                let (source, engine) = (or_none(*source), or_none(*engine));
                let (address, eligible) =
                    (backend.address.to_string(), backend.eligible.to_string());
                let (weight, open) =
                    (backend.weight.to_string(), or_none(backend.open_connections));
                [
                    &address,
                    backend.condition(),
                    backend.place(),
                    &eligible,
                    &source,
                    &engine,
                    &weight,
                    &open,
                    message,
                ]
                .map(String::from)
            });
        table(
            out,
            ["BACKEND", "STATE", "NODE", "ELIGIBLE", "SEES", "ENGINE", "WEIGHT", "OPEN", "BECAUSE"],
            rows,
        )?;
        self.print_probes(out)
    }

    fn print_probes(&self, out: &mut impl Write) -> io::Result<()> {
        let rows = Vec::from_iter(self.backends.iter().filter_map(|candidate| {
            let Probe { outcome, microseconds, message } = *candidate.probe.as_ref()?;
            let (address, time) = (candidate.backend.address, microseconds.map(milliseconds));
            Some([address.to_string(), outcome.replace('_', " "), or_none(time), message.into()])
        }));
        if rows.is_empty() {
            return Ok(());
        }
        writeln!(out)?;
        table(out, ["PROBED", "OUTCOME", "TIME", "MEANING"], rows)
    }
}
