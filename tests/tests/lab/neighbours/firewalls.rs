//! Host firewalls.

use tests::{
    Daemon, ECHO_PORT, Family, Iptables, Lab, Node, Proxy, Service, Software,
    addresses::{EXTERNAL_IP_RANGE, POD_RANGE},
    eventually,
};

use super::{Shop, Target, assert_closed, assert_served};
use crate::{
    firewall::{apply_remedies, assert_health_checks, warnings_of_check},
    shortcuts::{wait_until_off, wait_until_on},
};

cases! {
    a_chain_before_dnat_closes_what_it_names: kube_proxy, agent;
    firewalld_admits_services_and_nothing_else: kube_proxy, agent;
    ufw_admits_services_and_nothing_else: kube_proxy, agent;
}

/// As Talos's firewall does with nft, and Calico's pre-DNAT policy with either back end.
fn a_chain_before_dnat_closes_what_it_names(proxy: Proxy) {
    let lab = Lab::builder().proxy(proxy).start();
    let (shop, node) = (Shop::open(&lab), &lab.nodes()[0]);
    let talos = format!(
        "nft 'table inet talos {{ chain ingress {{
            type filter hook prerouting priority -140
            iifname != eth0 accept
            ct state established,related accept
            meta l4proto {{ tcp, udp }} th dport 30000-32767 drop
            ip daddr {} drop
            ip6 daddr {} drop
        }}; }}'",
        EXTERNAL_IP_RANGE.v4, EXTERNAL_IP_RANGE.v6
    );
    let calico = |back_end: &str| {
        let rules = |tool, family| {
            let add = format!(
                "{tool}-{back_end} -t mangle -A PREROUTING -i eth0 -m conntrack --ctstate NEW"
            );
            format!(
                "{add} -p tcp --dport 30000:32767 -j DROP
                 {add} -p udp --dport 30000:32767 -j DROP
                 {add} -d {} -j DROP\n",
                EXTERNAL_IP_RANGE.get(family)
            )
        };
        let undo = format!("iptables-{back_end} -t mangle -F; ip6tables-{back_end} -t mangle -F");
        (rules("iptables", Family::V4) + &rules("ip6tables", Family::V6), undo)
    };
    let named = [shop.node_ports(&lab), shop.targets(Service::external_ip)].concat();
    for (close, open) in
        [(talos, "nft delete table inet talos".into()), calico("legacy"), calico("nft")]
    {
        node.sh(&close);
        assert_closed(lab.outside(), &named, false);
        assert_served(lab.outside(), &shop.targets(Service::load_balancer));
        assert_served(&shop.client, &named);
        node.sh(&open);
    }
    if node.proxy().is_some_and(|it| it.is_agent()) {
        wait_until_on(node, "offload");
    }
    assert_served(lab.outside(), &named);
    tests::offload::assert_used(&lab.nodes()[0]);
}

/// The node and its pod at their own addresses, which no remedy may open.
fn direct(node: &Node, shop: &Shop) -> Vec<Target> {
    let both =
        |host: &tests::Host| Family::BOTH.map(|it| (host.ips().at(it, ECHO_PORT), String::new()));
    [both(node), both(&shop.local)].concat()
}

fn firewalld_admits_services_and_nothing_else(proxy: Proxy) {
    let lab = Lab::builder().proxy(proxy.clone()).start();
    let (shop, node) = (Shop::open(&lab), &lab.nodes()[0]);
    let _daemons = start_firewalld(node);
    assert_served(lab.outside(), &shop.node_ports(&lab));
    assert_served(lab.outside(), &shop.targets(Service::load_balancer));
    for client in [&*shop.client, node] {
        assert_served(client, &shop.targets(Service::cluster_ip));
    }
    assert_closed(lab.outside(), &direct(node, &shop), true);
    if proxy.is_agent() {
        // It accepts by the DNAT status, which a translated socket's packets lack.
        wait_until_off(node, "socket_path", "nft table inet firewalld");
        wait_until_on(node, "offload");
        let warnings = warnings_of_check(node, "");
        assert!(matches!(&warnings[..], [only] if only.contains("health checks")), "{warnings:#?}");
        node.start(&proxy);
        apply_remedies(node, "health checks", 1);
        assert_health_checks(&lab, &shop.services[0]);
        assert_closed(lab.outside(), &direct(node, &shop), true);
    }
    tests::offload::assert_used(&lab.nodes()[0]);
}

/// With its default zone, and the pods trusted as the Kubernetes distributions ask.
fn start_firewalld(node: &Node) -> [Daemon; 2] {
    Software::Firewalld.install_on(node);
    let sources = POD_RANGE.both().map(|range| format!("<source address=\"{range}\"/>")).concat();
    node.sh(&format!(
        "echo '<zone target=\"ACCEPT\">{sources}</zone>' >/etc/firewalld/zones/trusted.xml
         mkdir /run/dbus"
    ));
    // A bus of its own, on which root may do anything.
    node.write(
        "/run/dbus/lab.conf",
        "<busconfig><listen>unix:path=/run/dbus/system_bus_socket</listen><policy context=\"default\">\
         <allow user=\"root\"/><allow own=\"*\"/><allow send_destination=\"*\"/>\
         <allow receive_sender=\"*\"/></policy></busconfig>",
    );
    let bus =
        Daemon::spawn("dbus", node.command("dbus-daemon").arg("--config-file=/run/dbus/lab.conf"));
    tests::wait_until("the bus", || node.path("/run/dbus/system_bus_socket").exists());
    let arguments = ["--nofork", "--nopid", "--log-target=console"];
    let mut firewalld =
        Daemon::spawn("firewalld", node.command("/usr/sbin/firewalld").args(arguments));
    eventually("firewalld's rules", || {
        firewalld.assert_running();
        let rules = node.sh("nft list ruleset");
        let is_up = rules.contains("goto filter_FWD_trusted") && !rules.contains("policy_drop");
        if is_up { Ok(()) } else { Err(rules) }
    });
    [firewalld, bus]
}

/// kube-proxy's iptables mode opens ufw's chains by itself. The agent says how to.
fn ufw_admits_services_and_nothing_else(proxy: Proxy) {
    let lab = Lab::builder().iptables(Iptables::Nft).no_proxy();
    let lab = if proxy.is_agent() { lab } else { lab.api_server() }.start();
    let (shop, node) = (Shop::open(&lab), &lab.nodes()[0]);
    Software::Ufw.install_on(node);
    node.sh("cp /usr/share/ufw/iptables/*.rules /usr/share/ufw/ufw.conf /etc/ufw
             sed -i 's/^IPT_SYSCTL=.*//' /etc/default/ufw
             /usr/sbin/ufw --force enable");
    lab.start_proxies(&proxy);
    // The last backend is the node itself, whose port ufw keeps closed whatever the proxy.
    let node_ports = &shop.node_ports(&lab)[..4];
    let node_ports = if proxy.is_agent() {
        assert_closed(lab.outside(), node_ports, false);
        apply_remedies(node, "drops", 4);
        wait_until_on(node, "offload");
        node_ports
    } else {
        // It opens them only for what it masquerades.
        &node_ports[2..]
    };
    lab.outside().wait_for_answer(tests::Protocol::Tcp, node_ports[0].0);
    assert_served(lab.outside(), node_ports);
    assert_health_checks(&lab, &shop.services[0]);
    assert_closed(lab.outside(), &direct(node, &shop), false);
    tests::offload::assert_used(&lab.nodes()[0]);
}
