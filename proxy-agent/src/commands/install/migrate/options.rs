//! The command line of `migrate`.

use std::num::NonZeroUsize;

use clap::builder::NonEmptyStringValueParser;

use crate::{
    commands::install::{Target, adopt::Choices},
    util::duration::GoDuration,
};

#[derive(Debug, clap::Args)]
pub struct Migrate {
    #[command(flatten)]
    pub(super) target: Target,

    #[command(flatten)]
    pub(super) choices: Choices,

    /// Give the nodes back to kube-proxy
    #[arg(long)]
    pub(super) back: bool,

    /// Print the audit and the plan, and change nothing
    #[arg(long)]
    pub(super) dry_run: bool,

    /// How many nodes move at once, after the first has moved alone
    #[arg(long, value_name = "N", default_value = "3")]
    pub(super) parallel: NonZeroUsize,

    /// Go on although the audit warns of a firewall, forwarding or a device
    #[arg(long)]
    pub(super) accept_warnings: bool,

    /// Audit nodes that are full too, where the kubelet makes room by evicting a pod
    #[arg(long, conflicts_with = "dry_run")]
    pub(super) allow_evictions: bool,

    /// Break the connections that IPVS still carries after the timeout, instead of stopping
    #[arg(long)]
    pub(super) end_ipvs_connections: bool,

    /// The image that removes kube-proxy's rules [default: the one that wrote them]
    #[arg(long, value_name = "IMAGE", value_parser = NonEmptyStringValueParser::new())]
    pub(super) kube_proxy_image: Option<String>,

    /// Stop at a node that has made no progress for this long
    #[arg(long, value_name = "DURATION", default_value = "2m")]
    pub(super) timeout: GoDuration,
}
