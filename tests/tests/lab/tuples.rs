//! A client may use one port for several connections, which can end at the same backend.

use tests::{Connection, ECHO_PORT, Family, Lab, PATIENCE, Protocol::Tcp};

#[test]
fn a_masqueraded_flow_spares_a_direct_connection_from_its_port() {
    let lab = Lab::builder().start();
    let [a, b] = lab.two_nodes();
    let (pod, server) = (a.pod("client"), b.pod("server"));
    let web = lab.service("web").with_node_port().endpoints([server.endpoint()]);
    lab.apply(&web);
    lab.settle();
    for family in Family::BOTH {
        let connect = |to| {
            let socket = pod.socket(Tcp, family);
            socket.set_reuse_address(true).unwrap();
            socket.bind(&pod.ips().at(family, 40000).into()).unwrap();
            Connection::open(socket, to, PATIENCE).unwrap()
        };
        let mut direct = connect(server.ips().at(family, ECHO_PORT));
        let mut masqueraded = connect(web.node_port(a.ip(family)));
        assert_eq!(masqueraded.ping().unwrap().source.ip(), a.ip(family));
        direct.ping().unwrap();
        drop(masqueraded);
        direct.ping().unwrap();
    }
}
