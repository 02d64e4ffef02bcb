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

/// The choices that wait for their outcomes, by client, frontend and backend.
#[derive(Default)]
pub struct Pending(HashMap<[Peer; 3], VecDeque<(Instant, Event)>>);

impl Pending {
    /// Returns the events to show by now.
    pub fn sift(&mut self, mut events: Vec<Event>, now: Instant) -> Vec<Event> {
        events.retain(|event| {
            if event.protocol != Protocol::Tcp || event.dropped || event.is_opaque {
                return true;
            }
            let client = if event.path == Path::Packet { event.client } else { Peer::default() };
            let choices = self.0.entry([client, event.frontend, event.backend]).or_default();
            match event.outcome {
                Outcome::Unknown => choices.push_back((now, *event)),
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
    }
}
