//! Round-robin, where the firewall may yet drop the packet that is offered a turn.
//!
//! A turn is used up only once its packet has passed. But the packet may have been lost because of
//! the backend, and then the turn must not stay with that backend for ever.

use crate::{
    base::{hash::mix, net::Addr},
    layout,
};

layout! {
    /// A position in a Service's round-robin sequence.
    pub struct Turn [8] {
        pub number: u64,
    }
}

layout! {
    /// A Service's round-robin state. Two processors may lose an update here, which costs only
    /// evenness.
    pub struct Cursor [16] {
        pub turn: Turn,
        /// A digest of the last client that was offered the turn and has not passed, or zero.
        pub client: u32,
        /// How often that client has tried again.
        pub retries: u16,
        /// How many clients have tried before it.
        pub failures: u16,
    }
}

impl Cursor {
    /// When this many clients in a row have not passed, the backend is the likelier cause.
    const MOST_FAILURES: u16 = 2;

    /// A client that tries again gets the following turns, and moves nobody else's.
    pub fn offer(&mut self, client: &Addr) -> Turn {
        let client = mix(client.fold()) as u32 | 1;
        if self.client == client {
            self.retries = self.retries.wrapping_add(1);
        } else {
            self.failures += u16::from(self.client != 0);
            if self.failures >= Self::MOST_FAILURES {
                (self.turn.number, self.failures) = (self.turn.number.wrapping_add(1), 0);
            }
            (self.client, self.retries) = (client, 0);
        }
        Turn { number: self.turn.number.wrapping_add(self.retries.into()) }
    }

    /// The packet that was offered `turn` has passed.
    pub fn use_up(&mut self, turn: Turn) {
        let turn = Turn { number: self.turn.number.max(turn.number.wrapping_add(1)) };
        *self = Self { turn, ..Self::default() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn client(number: u32) -> Addr {
        Addr::from_v4_word(number)
    }

    #[test]
    fn a_client_that_is_dropped_takes_no_turn() {
        let mut cursor = Cursor::default();
        for expected in 0..10 {
            (0..expected).for_each(|_| _ = cursor.offer(&client(1)));
            let turn = cursor.offer(&client(2));
            assert_eq!(turn.number, expected);
            cursor.use_up(turn);
        }
    }

    #[test]
    fn a_backend_that_no_packet_reaches_does_not_keep_the_turn() {
        for (clients, expected) in [(1, [20, 20, 20]), (1000, [30, 15, 15])] {
            let (mut cursor, mut shares) = (Cursor::default(), [0; 3]);
            for attempt in 0..60 {
                let turn = cursor.offer(&client(attempt % clients));
                shares[turn.number as usize % 3] += 1;
                if !turn.number.is_multiple_of(3) {
                    cursor.use_up(turn);
                }
            }
            assert_eq!(shares, expected);
        }
    }
}
