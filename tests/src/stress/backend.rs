//! A TCP backend whose behaviour a load chooses.

use std::{
    io::Write,
    net::{Shutdown, TcpListener, TcpStream},
    thread,
};

use socket2::SockRef;

use super::{Stage, stage::SERVER_PORT};
use crate::{Family, Protocol};

/// While `work` runs, sends each new connection one byte and then passes it to `handle`.
pub fn serving<T>(stage: &Stage, handle: impl Fn(TcpStream) + Sync, work: impl FnOnce() -> T) -> T {
    let socket = stage.backend.bound_socket(Protocol::Tcp, Family::V4, SERVER_PORT);
    socket.listen(4096).expect("listening");
    let listener = TcpListener::from(socket);
    thread::scope(|scope| {
        let _close_even_on_panic = Close(&listener);
        scope.spawn(|| {
            for mut stream in listener.incoming().map_while(Result::ok) {
                if stream.write_all(b"!").is_ok() {
                    handle(stream);
                }
            }
        });
        work()
    })
}

struct Close<'a>(&'a TcpListener);

impl Drop for Close<'_> {
    fn drop(&mut self) {
        // This wakes the thread that accepts.
        let _ = SockRef::from(self.0).shutdown(Shutdown::Both);
    }
}
