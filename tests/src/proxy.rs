//! Which proxy a node runs, and how.

use std::path::PathBuf;

use crate::{
    MANIFESTS, addresses::POD_RANGE, agent_binary, cluster::KUBECONFIG, kubernetes_binary,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KubeProxyMode {
    /// With the legacy back end. This is the oracle.
    Iptables,
    Nftables,
    Ipvs,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Proxy {
    /// `None` for the agent.
    kube_proxy: Option<KubeProxyMode>,
    binary: Option<PathBuf>,
    flags: Vec<String>,
    omitted: Vec<String>,
    pub(crate) env: Vec<(String, String)>,
}

impl Proxy {
    pub fn agent() -> Self {
        Self { kube_proxy: None, binary: None, flags: vec![], omitted: vec![], env: vec![] }
    }

    /// The agent with its own flow table, whatever rules the node has. The first release, which
    /// has no other, ignores the variable.
    pub fn own_table() -> Self {
        Self::agent().env("KUBE_EBPF_PROXY_NAT", "bpf")
    }

    pub fn kube_proxy(mode: KubeProxyMode) -> Self {
        Self { kube_proxy: Some(mode), ..Self::agent() }
    }

    /// kube-proxy in iptables mode, with only a short pause between syncs.
    pub fn oracle() -> Self {
        Self::kube_proxy(KubeProxyMode::Iptables).flag("--iptables-min-sync-period=300ms")
    }

    /// Adds `--name` or `--name=value`, in place of any flag of that name.
    pub fn flag(self, flag: impl Into<String>) -> Self {
        let flag = flag.into();
        let mut proxy = self.without(name_of(&flag));
        proxy.flags.push(flag);
        proxy
    }

    /// Leaves out a flag, such as the lab's `--cluster-cidr`.
    pub fn without(mut self, name: &str) -> Self {
        self.flags.retain(|flag| name_of(flag) != name);
        self.omitted.push(name.into());
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Runs another build, named by its absolute path.
    pub fn binary(self, path: impl Into<PathBuf>) -> Self {
        Self { binary: Some(path.into()), ..self }
    }

    pub fn runs_another_build(&self) -> bool {
        self.binary.is_some()
    }

    /// Whether [`Self::flag`] has added exactly this.
    pub fn has_flag(&self, flag: &str) -> bool {
        self.flags.iter().any(|own| own == flag)
    }

    pub fn has_own_table(&self) -> bool {
        Self::own_table().env.iter().all(|variable| self.env.contains(variable))
    }

    pub fn is_agent(&self) -> bool {
        self.kube_proxy.is_none()
    }

    pub(crate) fn program(&self) -> PathBuf {
        let usual =
            || if self.is_agent() { agent_binary() } else { kubernetes_binary("kube-proxy") };
        self.binary.clone().unwrap_or_else(usual)
    }

    pub(crate) fn arguments(&self, node: &str, api_server: bool) -> Vec<String> {
        let mut flags = vec![
            format!("--hostname-override={node}"),
            format!("--cluster-cidr={POD_RANGE}"),
            match api_server {
                true => format!("--kubeconfig={KUBECONFIG}"),
                false => format!("--manifests={MANIFESTS}"),
            },
            // The size of the conntrack table is the machine's, not the node's.
            "--conntrack-max-per-core=0".into(),
            "--oom-score-adj=0".into(),
            match self.kube_proxy {
                None => "--cgroup-root=/sys/fs/cgroup".into(),
                Some(KubeProxyMode::Iptables) => "--proxy-mode=iptables".into(),
                Some(KubeProxyMode::Nftables) => "--proxy-mode=nftables".into(),
                Some(KubeProxyMode::Ipvs) => "--proxy-mode=ipvs".into(),
            },
        ];
        flags.retain(|flag| !self.omitted.iter().any(|name| name == name_of(flag)));
        flags.extend(self.flags.iter().cloned());
        flags
    }
}

fn name_of(flag: &str) -> &str {
    flag.split_once('=').map_or(flag, |(name, _)| name)
}
