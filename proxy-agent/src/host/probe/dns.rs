//! A DNS query over UDP.

use std::{io, net::SocketAddr};

use proxy_common::base::net::Family;
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, TYPE};
use tokio::{net::UdpSocket, time::timeout};

use super::PATIENCE;

pub const PORT: u16 = 53;
const ATTEMPTS: u32 = 2;

/// Asks for a name's address. Without a name it asks for the server's version, which a server
/// answers or refuses by itself, whatever the state of those that it forwards to.
pub async fn ask(server: SocketAddr, name: Option<&str>) -> io::Result<RCODE> {
    let (kind, class) = if name.is_some() { (TYPE::A, CLASS::IN) } else { (TYPE::TXT, CLASS::CH) };
    let name = Name::new(name.unwrap_or("version.bind")).map_err(io::Error::other)?;
    let mut query = Packet::new_query(fastrand::u16(..));
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    query.questions.push(Question::new(name, kind.into(), class.into(), false));
    let bytes = query.build_bytes_vec().map_err(io::Error::other)?;

    let socket = UdpSocket::bind((Family::of(server.ip()).unspecified(), 0)).await?;
    socket.connect(server).await?;
    let answer = async || loop {
        let mut room = [0; 512];
        let length = socket.recv(&mut room).await?;
        let answer = Packet::parse(&room[..length]).ok().filter(|it| it.id() == query.id());
        if let Some(answer) = answer {
            return Ok(answer.rcode());
        }
    };
    for _ in 0..ATTEMPTS {
        socket.send(&bytes).await?;
        if let Ok(code) = timeout(PATIENCE / ATTEMPTS, answer()).await {
            return code;
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}
