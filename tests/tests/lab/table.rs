//! The scenario table, against kube-proxy and against the agent on every network.

use tests::{
    Builder, Iptables, Lab, Proxy, Shape,
    scenarios::{Setting, Table},
};

const DEFAULT: &[Setting] = &[Setting::Default];

fn check(lab: Builder, settings: &[Setting]) {
    let lab = lab.start();
    let table = Table::new(&lab);
    table.check(settings);
    if lab.nodes()[0].proxy().is_some_and(|proxy| proxy.is_agent()) {
        table.switch_to(Setting::Default);
        table.cast.use_fresh_ports();
        // Each listing of the offloaded flows would read the thousands of entries that are left.
        lab.nodes().iter().filter(|_| lab.has_rules()).for_each(|node| _ = node.sh("conntrack -F"));
        table.check_offload(|row| row.setting == Setting::Default);
    }
}

fn kube_proxy(shape: Shape) -> Builder {
    Lab::builder().shape(shape).proxy(Proxy::oracle())
}

fn agent(shape: Shape) -> Builder {
    Lab::builder().shape(shape)
}

fn packets_only(shape: Shape) -> Builder {
    agent(shape).proxy(Proxy::agent().flag("--socket-lb=off"))
}

fn own_table(shape: Shape) -> Builder {
    agent(shape).proxy(Proxy::own_table().flag("--socket-lb=off"))
}

/// Everything that makes a network harder to serve.
pub fn strict(lab: Builder) -> Builder {
    lab.strict_rp_filter().two_uplinks().offloads_off()
}

macro_rules! runs {
    ($($name:ident: $lab:expr, $settings:expr;)*) => {$(
        #[test]
        fn $name() {
            check($lab, $settings);
        }
    )*};
}

// Each engine, and the socket path both on and off, meets each basic shape and a strict network.
runs! {
    kube_proxy_routed: kube_proxy(Shape::Routed), &Setting::ALL;

    agent_routed: agent(Shape::Routed).api_server(), &Setting::ALL;
    agent_bare: agent(Shape::Routed).bare(), DEFAULT;
    agent_unnumbered: agent(Shape::Unnumbered).iptables(Iptables::Nft), DEFAULT;
    agent_bridge: agent(Shape::Bridge), DEFAULT;
    agent_strict_overlay: strict(agent(Shape::Overlay)), DEFAULT;

    packets_only_bridge: packets_only(Shape::Bridge), &Setting::ALL;

    own_table_routed: own_table(Shape::Routed), &Setting::ALL;
    own_table_unnumbered: own_table(Shape::Unnumbered), DEFAULT;
    own_table_bridge: own_table(Shape::Bridge), DEFAULT;
    own_table_strict_overlay: strict(own_table(Shape::Overlay)), DEFAULT;
}

/// The other combinations, which `cargo xtask test --full` runs.
mod full_matrix {
    use super::*;

    runs! {
        kube_proxy_strict_overlay: strict(kube_proxy(Shape::Overlay)), &Setting::ALL;
        agent_overlay: agent(Shape::Overlay), DEFAULT;
        agent_strict_routed: strict(agent(Shape::Routed)), DEFAULT;
        packets_only_routed: packets_only(Shape::Routed), DEFAULT;
        packets_only_unnumbered: packets_only(Shape::Unnumbered), DEFAULT;
        packets_only_overlay: packets_only(Shape::Overlay), DEFAULT;
        packets_only_strict_overlay: strict(packets_only(Shape::Overlay)), DEFAULT;
        own_table_bridge: own_table(Shape::Bridge), &Setting::ALL;
    }
}
