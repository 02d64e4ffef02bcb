//! A process behind netfilter's `NFQUEUE`, as an intrusion detector or kindnet's policy has.

use std::{
    io::Read,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use socket2::{Domain, Protocol, Socket, Type};

use crate::Host;

/// Serves queue 0 until it is dropped.
pub struct Queue(Arc<AtomicBool>);

impl Queue {
    pub fn accept_all(host: &Host) -> Self {
        const ACCEPT: [u8; 4] = 1u32.to_be_bytes();
        let (domain, protocol) =
            (Domain::from(libc::AF_NETLINK), Protocol::from(libc::NETLINK_NETFILTER));
        let mut socket = host.in_netns(|| Socket::new(domain, Type::RAW, Some(protocol))).unwrap();
        socket.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
        let bind = [libc::NFQNL_CFG_CMD_BIND as u8, 0, 0, 0];
        socket.send(&message(libc::NFQNL_MSG_CONFIG, libc::NFQA_CFG_CMD, &bind)).unwrap();
        let copy = [0, 0, 0, 0, libc::NFQNL_COPY_META as u8, 0, 0, 0];
        socket.send(&message(libc::NFQNL_MSG_CONFIG, libc::NFQA_CFG_PARAMS, &copy)).unwrap();
        let has_ended = Arc::new(AtomicBool::new(false));
        let queue = Self(has_ended.clone());
        thread::spawn(move || {
            let mut packet = [0; 1024];
            while !has_ended.load(Relaxed) {
                // The packet's id begins the first attribute.
                if let Ok(28..) = socket.read(&mut packet) {
                    let verdict = [&ACCEPT, &packet[24..28]].concat();
                    socket
                        .send(&message(libc::NFQNL_MSG_VERDICT, libc::NFQA_VERDICT_HDR, &verdict))
                        .unwrap();
                }
            }
        });
        queue
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// A request about queue 0, with one attribute.
fn message(kind: i32, attribute: i32, value: &[u8]) -> Vec<u8> {
    let halves = |halves: [i32; 2]| halves.map(|half| (half as u16).to_ne_bytes()).concat();
    let length = (24 + value.len() as u32).to_ne_bytes();
    let header = halves([libc::NFNL_SUBSYS_QUEUE << 8 | kind, libc::NLM_F_REQUEST]);
    [&length, &*header, &[0; 12], &halves([4 + value.len() as i32, attribute]), value].concat()
}
