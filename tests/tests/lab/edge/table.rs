//! The scenario table's rows of the client outside.

use tests::{
    Builder, Cables, Lab, Proxy, Shape,
    scenarios::{Client, Row, Setting, Table},
};

use super::{packets, wait_for_direct_return, with_dsr, with_xdp};
use crate::{core::is_core, table::strict};

fn check(lab: Builder, is_chosen: fn(&Row) -> bool) {
    let lab = lab.start();
    let (table, [a, b]) = (Table::new(&lab), lab.two_nodes());
    let proxy = a.proxy().unwrap();
    let (has_dsr, has_xdp) = (
        proxy.has_flag("--forwarding=dsr"),
        ["eth0", "eth0,eth1"].iter().any(|it| proxy.has_flag(&format!("--xdp-devices={it}"))),
    );
    if has_dsr {
        wait_for_direct_return(&lab, a, &table.services[0]);
    }
    table.check_rows(|row| row.dial.client == Client::Outside && is_chosen(row));
    let used = [packets(a, "wrapped"), packets(b, "unwrapped"), packets(a, "xdp")].map(|it| it > 0);
    assert_eq!(used, [has_dsr, has_dsr, has_xdp]);
}

fn is_default(row: &Row) -> bool {
    row.setting == Setting::Default
}

fn dsr(shape: Shape) -> Builder {
    Lab::builder().shape(shape).proxy(with_dsr(Proxy::agent()))
}

fn xdp(proxy: Proxy) -> Builder {
    Lab::builder().cables(Cables::VethForXdp).proxy(with_xdp(proxy))
}

#[test]
fn direct_return_on_a_strict_overlay() {
    check(strict(dsr(Shape::Overlay)), is_default);
}

#[test]
fn direct_return_on_a_bridge() {
    check(dsr(Shape::Bridge).api_server(), is_default);
}

#[test]
fn xdp_with_masquerade() {
    check(xdp(Proxy::agent()), is_default);
}

#[test]
fn xdp_with_direct_return() {
    check(xdp(with_dsr(Proxy::agent())), |_| true);
}

/// The client outside is on the second uplink, and the backends' node on the first.
#[test]
fn xdp_from_one_device_to_another() {
    let proxy = Proxy::own_table().flag("--xdp-devices=eth0,eth1");
    check(
        Lab::builder().cables(Cables::VethForXdp).two_uplinks().strict_rp_filter().proxy(proxy),
        is_core,
    );
}

mod vm_only {
    use super::*;

    /// The ClusterIP rows are masqueraded, and the others encapsulated.
    #[test]
    #[ignore = "needs virtio-net: run `cargo xtask vm`"]
    fn both_in_a_real_driver() {
        check(xdp(with_dsr(Proxy::agent())).cables(Cables::Virtio), is_core);
    }
}
