//! Images that are made of the machine's own programs.

use std::{env::consts::ARCH, process::Command};

use super::{BUSYBOX_IMAGE, succeed};
use crate::{Node, kubernetes_binary};

const SCRIPT: &str = include_str!("image.sh");

pub(super) fn pack_busybox(node: &Node, archive: &str) {
    succeed(node.command("sh").args(["-ec", SCRIPT, "pack", archive, BUSYBOX_IMAGE])).unwrap();
}

/// Real kube-proxy with all that it calls, and bpftool.
pub fn pack_tools(archive: &str, name: &str) {
    let programs = ["kube-proxy", "xtables-legacy-multi", "nft", "bpftool"].map(kubernetes_binary);
    let mut pack = Command::new("sh");
    pack.args(["-ec", SCRIPT, "pack", archive, name]).args(programs);
    succeed(pack.arg(format!("/usr/lib/{ARCH}-linux-gnu/xtables"))).unwrap();
}
