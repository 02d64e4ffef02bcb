//! A translated TCP socket keeps its frontend in an array, at a slot that its cookie names.
//!
//! Socket storage and a hash map would allocate three times for each connection. They remain for a
//! socket whose slot is taken.

use proxy_common::{
    base::platform::{Platform, Shared},
    features::socket::{Connected, SocketCookie, SocketState},
};

use crate::{
    kernel::{Handle, Kernel, Lookup},
    maps::{SLOT_OWNERS, SOCKETS},
};

const NOBODY: SocketCookie = SocketCookie { cookie: 0 };

#[derive(Clone, Copy)]
pub struct Slot {
    /// In an array of its own, of which other sockets read only an eighth of a cache line.
    owner: Handle<SocketCookie>,
    pub connection: Handle<Connected>,
}

impl Slot {
    fn at(socket: SocketCookie) -> Option<Self> {
        let (owner, connection) =
            SLOT_OWNERS.find(&socket.slot()).zip(SOCKETS.find(&socket.slot()))?;
        Some(Self { owner, connection })
    }

    pub fn of(socket: SocketCookie) -> Option<Self> {
        Self::at(socket).filter(|slot| slot.owner.read(|owner| *owner == socket))
    }

    pub fn claim(socket: SocketCookie) -> Option<Self> {
        let (slot, now) = (Self::at(socket)?, Kernel.now());
        let earlier = slot.owner.read(|owner| *owner);
        let is_free = earlier == NOBODY || slot.connection.read(|it| it.is_abandoned(now));
        is_free.then_some(())?;
        // Before the swap, or the next socket could take the slot for abandoned too.
        slot.connection.write(|it| it.created = now);
        slot.owner.swap(earlier, socket).then_some(())?;
        slot.connection.write(|it| it.state = SocketState::CALLING);
        Some(slot)
    }

    pub fn free(self) {
        self.connection.write(|it| it.state = SocketState::CLOSE);
        self.owner.fence();
        self.owner.write(|owner| *owner = NOBODY);
    }
}
