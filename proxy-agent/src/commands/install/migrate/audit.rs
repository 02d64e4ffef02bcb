//! What `check` says of a node, and whether that stands in the way.

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::Migration;
use crate::{firewall::findings::Code, util::printable::Printable};

#[derive(Deserialize)]
struct Report {
    items: Vec<Item>,
}

#[derive(Deserialize)]
struct Item {
    check: String,
    result: String,
    /// A warning has a code if some Service traffic would suffer.
    code: Option<Code>,
    message: String,
}

impl Migration<'_> {
    pub(super) async fn audit(&self, node: &str) -> Result<()> {
        let findings = findings(&self.node_pods.check(node).await?)?;
        let out = &mut io::stdout();
        if findings.is_empty() {
            writeln!(out, "{}: the audit finds nothing", Printable(node))?;
        }
        for Item { check, result, message, .. } in &findings {
            writeln!(out, "{}", Printable(&format!("{node}: {result}: {check}: {message}")))?;
        }
        verdict(&findings, self.options.accept_warnings)
    }
}

fn findings(log: &str) -> Result<Vec<Item>> {
    // A pod's log has the lines of standard error among those of the JSON.
    let json: String = log.lines().filter(|line| line.starts_with(['{', ' ', '}'])).collect();
    let report = serde_json::from_str::<Report>(&json).ok();
    let last_words = Printable(log.lines().last().unwrap_or_default());
    let mut items = report.with_context(|| format!("`check` gave no report: {last_words}"))?.items;
    items.retain(|item| {
        matches!(&*item.result, "Warn" | "Fail") && item.code != Some(Code::KubeProxyRules)
    });
    Ok(items)
}

fn verdict(findings: &[Item], accepts_warnings: bool) -> Result<()> {
    ensure!(findings.iter().all(|item| item.result != "Fail"), "the agent cannot run there");
    ensure!(
        accepts_warnings || findings.iter().all(|item| item.code.is_none()),
        "some Service traffic would suffer; follow the audit's remedy, or pass --accept-warnings"
    );
    Ok(())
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
            let report = json!({ "items": [item] });
            let log =
                format!("2026 WARN early\n{report:#}").replacen("[\n", "[\nerror: between\n", 1);
            let findings = findings(&log).unwrap();
            assert_eq!(
                [false, true].map(|accepts| verdict(&findings, accepts).is_ok()),
                passes,
                "{check} {code:?}"
            );
        }
        assert!(
            findings("exec format error").err().unwrap().to_string().ends_with("exec format error")
        );
    }
}
