//! The table's rows as connections that last until they are offloaded.

use super::{
    cast::{Client, Frontend, LOCAL, NODE_A, NODE_B, REMOTE, Transport},
    table::{Expected, Row, Table},
};
use crate::{Answer, Node, held::Held, offload};

/// Few enough that each is used many times a second.
const AT_ONCE: usize = 100;

impl Table<'_> {
    /// Holds a connection for each chosen row that is answered. It must be offloaded on the nodes
    /// of its pods, and stay as it began.
    #[track_caller]
    pub fn check_offload(&self, chosen: impl Fn(&Row) -> bool) {
        let is_answered =
            |row: &&Row| matches!(row.expected, Expected::Spread(..) | Expected::Sticky(..));
        let rows = self.rows.iter().filter(is_answered);
        let rows = rows.filter(|row| row.dial.transport != Transport::Sctp && chosen(row));
        let (rows, mut offloaded) = (Vec::from_iter(rows), 0);
        for rows in rows.chunks(AT_ONCE) {
            let mut held: Vec<_> = rows.iter().map(|&row| (row, self.hold(row))).collect();
            for node in self.cast.lab.nodes() {
                let forwarded =
                    held.iter_mut().filter(|(row, held)| self.forwards(node, row, held));
                let forwarded = forwarded.map(|(_, held)| held).inspect(|_| offloaded += 1);
                offload::use_until_offloaded(node, forwarded);
            }
        }
        assert!(offloaded > rows.len() / 2, "only {offloaded} of {} were forwarded", rows.len());
    }

    fn hold(&self, row: &Row) -> Held<'_> {
        let (client, to) = (self.cast.host(row.dial.client), row.dial.to);
        match row.dial.transport {
            Transport::UnconnectedUdp => Held::unconnected(client, to),
            transport => Held::connected(client, transport.protocol(), to),
        }
    }

    /// Whether the node forwards a connection, and knows its backend for an endpoint.
    fn forwards(&self, node: &Node, row: &Row, held: &Held) -> bool {
        let Answer { backend, source, .. } = held.answer().expect("an answer");
        let client = self.cast.host(row.dial.client);
        // A translated socket reaches its own pod over loopback.
        if backend == client.name() && client.ips().both().contains(&source.ip()) {
            return false;
        }
        let (own_pods, itself, its_pods) = match node.name() {
            NODE_A => (LOCAL, Client::Node, &[Client::Pod, Client::Backend][..]),
            NODE_B => (REMOTE, Client::RemoteNode, &[Client::RemotePod][..]),
            other => panic!("the table has no {other}"),
        };
        let has_chosen =
            its_pods.contains(&row.dial.client) && row.dial.frontend == Frontend::ClusterIp;
        row.dial.client != itself
            && !backend.starts_with(node.name())
            && (backend.starts_with(own_pods) || has_chosen)
    }
}
