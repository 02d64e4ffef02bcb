//! What the pods on the nodes have in common: their privileges and volumes.

use k8s_openapi::api::core::v1::*;

use crate::host::sysctl;

/// A volume, and its place in the container.
pub struct Mounted(Volume, VolumeMount);

impl Mounted {
    pub fn new(name: &str, path: &str, source: Volume) -> Self {
        let mount =
            VolumeMount { name: name.into(), mount_path: path.into(), ..VolumeMount::default() };
        Self(Volume { name: name.into(), ..source }, mount)
    }

    pub fn from_host(name: &str, path: &str, kind: Option<&str>) -> Self {
        let source = HostPathVolumeSource { path: path.into(), type_: kind.map(Into::into) };
        Self::new(name, path, Volume { host_path: Some(source), ..Volume::default() })
    }

    pub fn read_only(mut self) -> Self {
        self.1.read_only = Some(true);
        self
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Privilege {
    Full,
    /// Only the capabilities that the agent needs, and a read-only root.
    Hardened,
}

impl Privilege {
    pub fn of(container: &Container) -> Self {
        match container
            .security_context
            .as_ref()
            .is_some_and(|it| it.capabilities.is_some() && it.privileged != Some(true))
        {
            true => Self::Hardened,
            false => Self::Full,
        }
    }

    /// A pod that has all that the agent's binary needs of a node.
    pub fn agent_pod(
        self,
        container: Container,
        more: impl IntoIterator<Item = Mounted>,
    ) -> PodSpec {
        let mut bpffs = Mounted::from_host("bpffs", "/sys/fs/bpf", Some("Directory"));
        // If the node has no BPF file system, the one that the agent mounts should outlive the pod.
        // Only a privileged container may pass a mount on to the node.
        bpffs.1.mount_propagation = (self == Self::Full).then(|| "Bidirectional".into());
        // The node's own cgroups are mounted, since the runtime may give the container a cgroup
        // namespace.
        let cgroup = Mounted::from_host("cgroup", "/sys/fs/cgroup", Some("Directory")).read_only();
        let mut sysctls = Mounted::from_host("sysctls", "/proc/sys/net", Some("Directory"));
        sysctls.1.mount_path = sysctl::HOST_MOUNT.into();
        let sysctls = (self == Self::Hardened).then_some(sysctls);
        self.host_pod(container, [bpffs, cgroup].into_iter().chain(sysctls).chain(more))
    }

    pub fn host_pod(
        self,
        container: Container,
        volumes: impl IntoIterator<Item = Mounted>,
    ) -> PodSpec {
        let (sources, mounts) =
            volumes.into_iter().map(|Mounted(source, mount)| (source, mount)).unzip();
        let container = Container {
            security_context: Some(self.context()),
            volume_mounts: Some(mounts),
            ..container
        };
        PodSpec { host_network: Some(true), volumes: Some(sources), ..critical_pod(container) }
    }

    fn context(self) -> SecurityContext {
        if self == Self::Full {
            return SecurityContext { privileged: Some(true), ..SecurityContext::default() };
        }
        let add = Some(vec!["NET_ADMIN".into(), "SYS_ADMIN".into()]);
        SecurityContext {
            capabilities: Some(Capabilities { add, drop: Some(vec!["ALL".into()]) }),
            read_only_root_filesystem: Some(true),
            seccomp_profile: Some(SeccompProfile {
                type_: "RuntimeDefault".into(),
                localhost_profile: None,
            }),
            // The runtimes' default profile and label forbid writing below `/sys/fs/bpf`.
            app_armor_profile: Some(AppArmorProfile {
                type_: "Unconfined".into(),
                localhost_profile: None,
            }),
            se_linux_options: Some(SELinuxOptions {
                type_: Some("spc_t".into()),
                ..SELinuxOptions::default()
            }),
            ..SecurityContext::default()
        }
    }
}

pub fn tolerate_all() -> Toleration {
    Toleration { operator: Some("Exists".into()), ..Toleration::default() }
}

/// A pod that any node takes, if need be by evicting another.
pub fn critical_pod(container: Container) -> PodSpec {
    let container = Container {
        name: "proxy-agent".into(),
        termination_message_policy: Some("FallbackToLogsOnError".into()),
        ..container
    };
    PodSpec {
        containers: vec![container],
        priority_class_name: Some("system-node-critical".into()),
        tolerations: Some(vec![tolerate_all()]),
        ..PodSpec::default()
    }
}

/// The container of either proxy.
pub fn proxy_of(pod: &PodSpec) -> Option<&Container> {
    let named = pod.containers.iter().find(|it| ["proxy-agent", "kube-proxy"].contains(&&*it.name));
    named.or(pod.containers.first())
}

pub fn image_of(pod: &PodSpec) -> Option<&str> {
    proxy_of(pod)?.image.as_deref()
}

pub fn words_of(container: &Container) -> impl Iterator<Item = &str> {
    container.command.iter().chain(&container.args).flatten().map(String::as_str)
}
