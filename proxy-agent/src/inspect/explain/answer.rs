//! What `explain` says.

use std::{
    io::{self, Write},
    net::{IpAddr, SocketAddr},
};

use serde::Serialize;

use crate::inspect::{
    output::{aligned, or_none, table},
    view::{Backend, Frontend, ServicePort},
};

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
    pub path_message: Option<&'static str>,
    pub backends: Vec<Candidate>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Candidate {
    #[serde(flatten)]
    pub backend: Backend,
    /// The client as this backend sees it, if it is eligible and has a route.
    pub source: Option<IpAddr>,
    /// Why it sees that source, or why it is not eligible.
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
        let path = self.path.zip(self.path_message);
        facts.extend(path.map(|(path, message)| ("Path:", format!("{path}: {message}"))));
        facts.push(("Verdict:", format!("{:?}: {}", self.verdict, self.verdict_message)));
        facts.extend(self.warnings.iter().map(|warning| ("Warning:", warning.clone())));
        aligned(out, facts.into_iter().map(|(name, text)| [name.into(), text]))?;
        if self.backends.is_empty() {
            return Ok(());
        }

        writeln!(out)?;
        let rows = self.backends.iter().map(|Candidate { backend, source, message }| {
            let (address, eligible) = (backend.address.to_string(), backend.eligible.to_string());
            [&address, backend.condition(), backend.place(), &eligible, &or_none(*source), message]
                .map(String::from)
        });
        table(out, ["BACKEND", "STATE", "NODE", "ELIGIBLE", "SEES", "BECAUSE"], rows)
    }
}
