//! The switch that some shapes put a node's pods on. The node's own device on it is `cni0`.

use super::{Shape, ip::bridge};
use crate::{Daemon, Host, Software};

/// Returns the daemons that must go on running.
pub fn create(node: &Host, shape: Shape, number: u8) -> Vec<Daemon> {
    let mac = format!("02:00:00:00:01:{number:02x}");
    match shape {
        Shape::OpenVswitch => return start_open_vswitch(node),
        Shape::VethGateway => node.configure(&format!(
            "{}
             link add cni0 address {mac} up type veth peer name cni0-port
             link set cni0-port master switch0 up",
            bridge("switch0", &format!("02:00:00:00:03:{number:02x}")).join("\n")
        )),
        _ => node.configure(&bridge("cni0", &mac).join("\n")),
    }
    Vec::new()
}

pub fn plug(node: &Host, shape: Shape, device: &str) {
    let switch = match shape {
        Shape::OpenVswitch => {
            return drop(node.sh(&format!("ovs-vsctl add-port switch0 {device}")));
        }
        Shape::VethGateway => "switch0",
        _ => "cni0",
    };
    node.configure(&format!(
        "link set {device} master {switch}\nlink set {device} type bridge_slave hairpin on"
    ));
}

fn start_open_vswitch(node: &Host) -> Vec<Daemon> {
    Software::OpenVswitch.install_on(node);
    node.sh("modprobe openvswitch
             mkdir -p /run/openvswitch
             ovsdb-tool create /run/openvswitch/conf.db /usr/share/openvswitch/vswitch.ovsschema");
    let start = |program: &str, arguments: &[&str]| {
        Daemon::spawn(program, node.command(program).args(arguments))
    };
    let daemons = vec![
        start(
            "ovsdb-server",
            &["/run/openvswitch/conf.db", "--remote=punix:/run/openvswitch/db.sock"],
        ),
        start("/usr/lib/openvswitch-switch/ovs-vswitchd", &[]),
    ];
    node.sh("ovs-vsctl --retry --timeout=120 add-br switch0 \\
                -- add-port switch0 cni0 -- set interface cni0 type=internal
             ip link set cni0 up");
    daemons
}
