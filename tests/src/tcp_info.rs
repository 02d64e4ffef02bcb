//! The kernel's own account of a TCP connection.

use std::{
    io, mem,
    os::fd::{AsFd, AsRawFd},
    time::Duration,
};

pub struct TcpInfo(libc::tcp_info);

impl TcpInfo {
    #[allow(unsafe_code)]
    pub fn of(socket: impl AsFd) -> io::Result<Self> {
        // SAFETY: the structure holds only integers.
        let mut info: libc::tcp_info = unsafe { mem::zeroed() };
        let (fd, mut length) = (socket.as_fd().as_raw_fd(), size_of_val(&info) as libc::socklen_t);
        let to = (&raw mut info).cast();
        // SAFETY: the kernel writes at most `length` bytes.
        match unsafe { libc::getsockopt(fd, libc::SOL_TCP, libc::TCP_INFO, to, &mut length) } {
            0 => Ok(Self(info)),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Segments that were sent again, SYNs and SYN-ACKs included, less those that the peer has
    /// reported as duplicates with a D-SACK.
    pub fn resent(&self) -> u32 {
        self.0.tcpi_total_retrans.saturating_sub(self.0.tcpi_dsack_dups)
    }

    pub fn path_mtu(&self) -> u32 {
        self.0.tcpi_pmtu
    }

    /// Until a client sends data, this is the time since its handshake ended.
    pub fn since_last_send(&self) -> Duration {
        Duration::from_millis(self.0.tcpi_last_data_sent.into())
    }
}
