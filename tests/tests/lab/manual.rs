//! The commands in the manual, for tests that run them as they are written.
//!
//! A `sh` block of a guide is a script that a test runs. What the lab cannot run is in a `console` block.

use std::{fs, os::unix::fs::symlink};

use nix::sys::signal::Signal;
use tests::{
    Daemon, Host, Lab, agent_binary, faults::inspect::PIN_DIR, kubernetes_binary, wait_until,
};

use crate::commands::assert_row;

pub const INSTALL: &str = include_str!("../../../docs/install.md");
pub const MIGRATION: &str = include_str!("../../../docs/migration.md");
pub const TROUBLESHOOTING: &str = include_str!("../../../docs/troubleshooting.md");
pub const PLAIN_HOST: &str = include_str!("../../../docs/plain-host.md");
const TRY: &str = include_str!("../../../docs/try.md");
const README: &str = include_str!("../../../README.md");

/// Each with the name of its constant.
const GUIDES: [(&str, &str); 5] = [
    ("INSTALL", INSTALL),
    ("MIGRATION", MIGRATION),
    ("PLAIN_HOST", PLAIN_HOST),
    ("TROUBLESHOOTING", TROUBLESHOOTING),
    ("TRY", TRY),
];

pub fn scripts(page: &str) -> impl Iterator<Item = &str> {
    page.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next())
}

/// The one script of a page that contains `part`.
#[track_caller]
pub fn script(page: &'static str, part: &str) -> &'static str {
    let found = Vec::from_iter(scripts(page).filter(|script| script.contains(part)));
    assert_eq!(found.len(), 1, "the scripts with {part:?}");
    found[0]
}

/// Puts programs that the manual takes for granted on a host's `PATH`.
pub fn add_programs(host: &Host, names: &[&str]) {
    fs::create_dir_all(host.path("/run/bin")).unwrap();
    for name in names {
        symlink(kubernetes_binary(name), host.path(&format!("/run/bin/{name}"))).unwrap();
    }
}

/// The tests pick each script by a part of it, which must then be in their source.
#[test]
fn every_script_of_the_guides_has_a_test() {
    let sources = [
        include_str!("install/helm.rs"),
        include_str!("install/installer.rs"),
        include_str!("install/migrate.rs"),
        include_str!("install/mod.rs"),
        include_str!("install/plugin.rs"),
        include_str!("install/reader.rs"),
        include_str!("manual.rs"),
        include_str!("migration.rs"),
        include_str!("plain_host.rs"),
    ]
    .concat();
    for (name, page) in GUIDES {
        let lead = format!("({name}, \"");
        let parts = sources.split(&lead).skip(1).filter_map(|rest| rest.split('"').next());
        let run = Vec::from_iter(parts.map(|part| script(page, &part.replace("\\n", "\n"))));
        scripts(page).for_each(|script| assert!(run.contains(&script), "no test runs:\n{script}"));
    }
}

#[test]
fn every_command_of_the_readme_is_one_of_a_guide() {
    let tested =
        Vec::from_iter(GUIDES.into_iter().flat_map(|(_, page)| scripts(page)).flat_map(str::lines));
    for line in scripts(README).flat_map(str::lines) {
        assert!(tested.contains(&line), "no guide has: {line}");
    }
}

#[test]
fn the_first_guide_leads_to_a_service_and_leaves_no_program() {
    let lab = Lab::builder().nodes(1).no_proxy().start();
    let node = &lab.nodes()[0];
    add_programs(node, &["busybox"]);
    symlink(agent_binary(), node.path("/run/bin/proxy-agent")).unwrap();
    let in_folder = |script: &str| {
        format!(
            "mkdir -p /run/try; cd /run/try; unset http_proxy
             export KUBE_EBPF_PROXY_CGROUP_ROOT=/sys/fs/cgroup\n{script}"
        )
    };
    let run = |script: &str| node.sh(&in_folder(script));

    assert_row(&run(script(TRY, "proxy-agent check")), "kernel Pass");
    run(script(TRY, "httpd"));
    assert_row(&run(script(TRY, "kind: Service")), "Valid.");
    // The size of the conntrack table is the machine's, not the node's.
    let start = script(TRY, "--manifests").trim_end();
    let start = in_folder(&format!("exec {start} --conntrack-max-per-core=0 --oom-score-adj=0"));
    let mut agent = Daemon::spawn("the agent", node.command("sh").args(["-ec", &start]));
    wait_until("the agent to serve", || {
        agent.assert_running();
        agent.log().contains("ready: serving")
    });

    let requests = script(TRY, "wget");
    let answers = run(requests);
    assert!(answers.contains("backend-11") && answers.contains("backend-12"), "{answers}");
    assert_row(&run(script(TRY, "proxy-agent explain")), "Verdict: Forwarded");

    run(script(TRY, "sed -i"));
    wait_until("the agent to follow", || run(requests).trim() == "30 backend-11");
    assert!(agent.end(Signal::SIGINT).success());
    assert_eq!(run(requests).trim(), "30 backend-11");

    run(script(TRY, "--cleanup"));
    assert!(!node.path(PIN_DIR).exists());
}
