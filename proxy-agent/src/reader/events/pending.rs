//! Merges a TCP connection's two events: the choice of its backend, and its handshake's outcome.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use proxy_common::{
    base::net::{Peer, Protocol},
    event::Event,
    features::handshake::Outcome,
    node::nat::Path,
};

/// Some choices have no handshake, as when a client has no route to its backend.
const PATIENCE: Duration = Duration::from_secs(3);
/// Under a flood, further choices are shown at once.
const MOST_WAITING: usize = 16384;

/// The choices that wait for their outcomes, by client, frontend and backend.
#[derive(Default)]
pub struct Pending(HashMap<[Peer; 3], VecDeque<(Instant, Event)>>);

impl Pending {
    /// Returns the events to show by now.
    pub fn sift(&mut self, mut events: Vec<Event>, now: Instant) -> Vec<Event> {
        let mut room = MOST_WAITING.saturating_sub(self.0.values().map(VecDeque::len).sum());
        events.retain(|event| {
            if event.protocol != Protocol::Tcp || event.dropped || event.is_opaque {
                return true;
            }
            // A socket's choice comes before it has a port, on either path.
            let key = |client| [client, event.frontend, event.backend];
            let has_port = event.path == Path::Packet && event.client.port.number != 0;
            let is_known = event.outcome == Outcome::Unknown
                || self.0.get(&key(event.client)).is_some_and(|choices| !choices.is_empty());
            let client = if has_port && is_known { event.client } else { Peer::default() };
            let choices = self.0.entry(key(client)).or_default();
            match event.outcome {
                Outcome::Unknown if room == 0 => return true,
                Outcome::Unknown => {
                    room -= 1;
                    choices.push_back((now, *event));
                }
                _ => _ = choices.pop_front(),
            }
            event.outcome != Outcome::Unknown
        });
        self.0.retain(|_, choices| {
            let overdue = choices.iter().take_while(|(since, _)| now - *since > PATIENCE).count();
            events.extend(choices.drain(..overdue).map(|(_, event)| event));
            !choices.is_empty()
        });
        events
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_connection_is_shown_once_with_its_outcome_or_late_without() {
        let choice = Event { protocol: Protocol::Tcp, ..Event::default() };
        let answer = Event { outcome: Outcome::Answered, ..choice };
        let (mut pending, now) = (Pending::default(), Instant::now());
        assert_eq!(pending.sift(vec![choice, choice, answer], now), [answer]);
        assert_eq!(pending.sift(vec![], now + PATIENCE), []);
        assert_eq!(pending.sift(vec![], now + 2 * PATIENCE), [choice]);
        assert!(pending.0.is_empty());

        let client = |port| std::net::SocketAddr::from(([10, 0, 0, 1], port)).into();
        let of_node = Event { path: Path::Packet, client: client(0), ..choice };
        let answer = Event { outcome: Outcome::Answered, client: client(4000), ..of_node };
        assert_eq!(pending.sift(vec![of_node, answer], now), [answer]);
        assert!(pending.0.is_empty());
    }
}
