//! What `check` says of a node, and whether that stands in the way.

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};

use crate::{
    commands::inspect::check::{Grade, Item},
    firewall::findings::Code,
    util::printable::Printable,
};

pub struct Audit {
    findings: Vec<Item>,
    pub has_rules_of_kube_proxy: bool,
}

impl Audit {
    pub fn read(report: &str) -> Result<Self> {
        let findings = serde_json::from_str::<Vec<Item>>(report).ok();
        let mut findings =
            findings.with_context(|| format!("the audit gave no report: {}", Printable(report)))?;
        let rules = findings.extract_if(.., |item| item.code == Some(Code::KubeProxyRules)).count();
        Ok(Self { findings, has_rules_of_kube_proxy: rules > 0 })
    }

    pub fn print(&self, node: &str) -> io::Result<()> {
        let out = &mut io::stdout();
        if self.findings.is_empty() {
            writeln!(out, "{}: the audit finds nothing", Printable(node))?;
        }
        self.findings.iter().try_for_each(|Item { check, result, message, .. }| {
            writeln!(out, "{}", Printable(&format!("{node}: {result:?}: {check}: {message}")))
        })
    }

    /// A warning has a code if some Service traffic would suffer.
    pub fn verdict(&self, accepts_warnings: bool) -> Result<()> {
        ensure!(
            self.findings.iter().all(|item| item.result != Grade::Fail),
            "the agent cannot run there"
        );
        ensure!(
            accepts_warnings || self.findings.iter().all(|item| item.code.is_none()),
            "some Service traffic would suffer; follow the audit's remedy, or pass --accept-warnings"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn failures_and_weighty_warnings_stand_in_the_way() {
        for (check, result, code, passes) in [
            ("firewall", "Warn", Some("KubeProxyRules"), [true, true]),
            ("offload", "Warn", None, [true, true]),
            ("firewall", "Warn", Some("ClosedToServices"), [false, true]),
            ("kernel", "Fail", None, [false, false]),
        ] {
            let item = json!({ "check": check, "result": result, "code": code, "message": "text" });
            let audit = Audit::read(&json!([item]).to_string()).unwrap();
            assert_eq!(
                [false, true].map(|accepts| audit.verdict(accepts).is_ok()),
                passes,
                "{check} {code:?}"
            );
            assert_eq!(audit.has_rules_of_kube_proxy, code == Some("KubeProxyRules"));
        }
        assert!(
            Audit::read("exec format error")
                .err()
                .unwrap()
                .to_string()
                .ends_with("exec format error")
        );
    }
}
