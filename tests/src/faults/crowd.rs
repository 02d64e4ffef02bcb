//! A thousand backends in one pod, which answers on a whole range of IPv4 addresses.

use std::{
    io::{IoSlice, IoSliceMut},
    net::{IpAddr, Ipv4Addr, Shutdown},
    ops::Range,
    os::fd::AsRawFd,
    thread,
};

use ipnet::IpNet;
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrIn, recvmsg, sendmsg, setsockopt,
    sockopt,
};
use socket2::Socket;

use crate::{Answer, Dual, Echo, Endpoint, Family, Node, Pod, Protocol, Service};

const PORT: u16 = 9090;
/// Where the addresses begin in the node's pod range.
const FIRST: u32 = 2048;

pub struct Crowd {
    pods: Dual<IpNet>,
    _tcp: Echo,
    udp: Socket,
}

impl Crowd {
    pub const NAME: &str = "crowd";
    pub const SIZE: u32 = 1000;

    pub fn start(node: &Node, pod: &Pod) -> Self {
        let pods = node.pod_range();
        let range = IpNet::new_assert(pods.nth(FIRST).v4, 22);
        node.configure(&format!("route add {range} via {}", pod.ip(Family::V4)));
        pod.configure(&format!("route add local {range} dev lo"));
        let any = (IpAddr::from(Ipv4Addr::UNSPECIFIED), PORT).into();
        let tcp = Echo::start(pod, Self::NAME, Protocol::Tcp, any);
        let udp = pod.socket(Protocol::Udp, Family::V4);
        setsockopt(&udp, sockopt::Ipv4PacketInfo, &true).expect("asking for destinations");
        udp.bind(&any.into()).expect("binding the crowd's port");
        let served = udp.try_clone().expect("sharing a socket");
        thread::spawn(move || while echo_from_destination(&served).is_some() {});
        Self { pods, _tcp: tcp, udp }
    }

    /// Makes some of the crowd the endpoints of a Service.
    pub fn behind(&self, service: Service, members: Range<u32>) -> Service {
        let endpoints = members.map(|member| Endpoint::new(self.pods.nth(FIRST + member)));
        service.only(Family::V4).target_port(PORT).endpoints(endpoints)
    }
}

impl Drop for Crowd {
    fn drop(&mut self) {
        // This ends the thread, even where it reports that the socket is not connected.
        let _ = self.udp.shutdown(Shutdown::Both);
    }
}

/// An [`Echo`] would reply from the pod's own address.
fn echo_from_destination(socket: &Socket) -> Option<()> {
    let (fd, flags) = (socket.as_raw_fd(), MsgFlags::empty());
    let (mut request, mut space) = ([0; 512], nix::cmsg_space!(libc::in_pktinfo));
    let mut buffers = [IoSliceMut::new(&mut request)];
    let received = recvmsg::<SockaddrIn>(fd, &mut buffers, Some(&mut space), flags).ok()?;
    let ControlMessageOwned::Ipv4PacketInfo(info) = received.cmsgs().ok()?.next()? else {
        return None;
    };
    let (source, length) = (received.address?, received.bytes);
    let line = Answer { backend: Crowd::NAME.into(), source: source.into() }.line();
    let reply = [IoSlice::new(&line), IoSlice::new(&request[..length])];
    let _ = sendmsg(fd, &reply, &[ControlMessage::Ipv4PacketInfo(&info)], flags, Some(&source));
    Some(())
}
