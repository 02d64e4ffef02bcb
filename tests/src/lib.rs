//! The lab: dual-stack Kubernetes networks made of namespaces and cgroups.
//!
//! ```no_run
//! use tests::{Family, Lab, Protocol};
//!
//! let lab = Lab::builder().start();
//! let [a, b] = lab.two_nodes();
//! let (client, server) = (a.pod("client"), b.pod("server"));
//! let web = lab.service("web").endpoints([server.endpoint()]);
//! lab.apply(&web);
//! lab.settle();
//! assert_eq!(client.ask(Protocol::Tcp, web.cluster_ip(Family::V4)).backend, "server");
//! ```
//!
//! A lab needs root. It panics when something fails, and then prints the logs of its daemons.

pub mod addresses;
mod binaries;
pub mod bpf;
mod cluster;
mod daemon;
mod echo;
pub mod faults;
pub mod flows;
pub mod held;
mod host;
mod kubelet;
mod lab;
pub mod load;
mod network;
mod node;
pub mod offload;
mod probe;
mod proxy;
pub mod queue;
pub mod random_nodes;
pub mod scenarios;
mod software;
pub mod stand_ins;
pub mod stress;
pub mod tcp_info;
mod tun;
mod wait;

pub use addresses::{Dual, Family, Protocol};
pub use binaries::{agent_binary, kubernetes_binary, unpacked_libraries, xtask_binary};
pub use cluster::{ApiServer, Endpoint, MANIFESTS, Service, ServicePort, ServiceType};
pub use daemon::Daemon;
pub use echo::{Answer, ECHO_PORT, Echo};
pub use host::Host;
pub use kubelet::{BUSYBOX_IMAGE, RealCluster, STATIC_PODS, pack_tools, succeed};
pub use lab::{Builder, Lab};
pub use network::{Cables, Iptables, Shape};
pub use node::{HEALTH_PORT, METRICS_PORT, Node, Pod};
pub use probe::{Connection, Outcome, Response};
pub use proxy::{KubeProxyMode, Proxy};
pub use software::Software;
pub use tun::TunLink;
pub use wait::{PATIENCE, SILENCE, concurrently, eventually, wait_until};
