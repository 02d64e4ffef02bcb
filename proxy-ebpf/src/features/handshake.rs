//! Records each SYN for a backend until it is answered, refused or too old, and counts the outcome.

use core::{hint::black_box, ops::ControlFlow, time::Duration};

use proxy_common::{
    base::{
        net::{Addr, Protocol},
        platform::{Platform, Shared},
    },
    features::handshake::{
        BUCKETS, Bucket, DATAGRAM_SLOTS, Expiry, Handshake, Micros, Outcome, SLOTS, SYN_TIMEOUT,
        Syn, Tally, bucket_of,
    },
    flow::{FlowKey, Segment, Seq, Signal},
    service::EndpointKey,
};

use crate::{
    kernel::{Handle, Kernel, Lookup, Single, Tick, Timer, Update, global, precise_time},
    maps::{ALARMS, COUNTING, EXPIRY, HANDSHAKES, SYNS, TALLIES},
    report,
};

const TICK: Duration = Duration::from_millis(250);

pub fn is_counting() -> bool {
    COUNTING.value().is_some_and(|it| it.view().is_on)
}

/// Records a SYN that is about to leave. Until it has, nothing reads what `describe` writes.
pub fn begin(seq: Seq, describe: impl FnOnce(&mut Handshake)) -> Option<()> {
    begin_in::<SLOTS>(seq, describe)
}

/// As [`begin`], in one of the first `N` slots of its bucket.
pub fn begin_in<const N: usize>(seq: Seq, describe: impl FnOnce(&mut Handshake)) -> Option<()> {
    let counting = COUNTING.value().filter(|it| it.read(|it| it.is_on))?;
    let bucket = SYNS.find(&bucket_of(seq))?;
    let Some(place) = claim::<N>(bucket, Syn::new(seq, precise_time().0)) else {
        if N == SLOTS {
            report::count(|counters| &mut counters.handshakes[Outcome::Unknown as usize]);
        }
        return None;
    };
    handshake_at(bucket_of(seq), black_box(place))?.write(describe);
    // The flag is read first, so that the processors can share its cache line.
    if !counting.read(|it| it.is_busy) {
        counting.write(|it| it.is_busy = true);
    }
    Some(())
}

fn handshake_at(bucket: u32, place: usize) -> Option<Handle<Handshake>> {
    HANDSHAKES.find(&(bucket * SLOTS as u32 + place as u32))
}

fn claim<const N: usize>(bucket: Handle<Bucket>, syn: Syn) -> Option<usize> {
    (0..N).find(|&place| {
        let slot = bucket.field(|bucket| &bucket.syns[place]);
        slot.read(|it| *it == Syn::NONE) && slot.swap(Syn::NONE, syn)
    })
}

/// Concludes the handshake that a packet answers, if there is one.
pub fn observe(key: &FlowKey, segment: &Segment) {
    if matches!(segment.signal, Signal::SynAck | Signal::Reset) && key.protocol == Protocol::Tcp {
        let is_reset = segment.signal == Signal::Reset;
        let outcome = if is_reset { Outcome::Refused } else { Outcome::Answered };
        match_answer(&key.src, segment.ack.minus(1).number, outcome as u32);
    }
}

/// False for nearly every datagram that answers none, at the cost of one cache line.
pub fn may_await_datagram(number: Seq) -> bool {
    SYNS.find(&bucket_of(number)).is_some_and(|bucket| {
        let syns = &bucket.view().syns[..DATAGRAM_SLOTS];
        // Without a branch, each of whose outcomes the verifier would follow.
        let differs = |syn: &Syn| u64::from(syn.seq().number ^ number.number).wrapping_neg();
        black_box(syns.iter().fold(u64::MAX, |all, syn| all & differs(syn))) >> 63 == 0
    })
}

/// Concludes the handshake whose SYN a backend has acknowledged up to `last`.
pub fn answered(from: &Addr, last: Seq) {
    match_answer(from, last.number, Outcome::Answered as u32);
}

/// Gives up on a datagram for `frontend` without counting it.
pub fn forget(frontend: &Addr, number: Seq) {
    match_answer(frontend, number.number, Outcome::Unknown as u32);
}

global! {
    fn match_answer(from: &Addr, last: u32, outcome: u32) {
        let last = Seq { number: last };
        let index = bucket_of(last);
        let Some(bucket) = SYNS.find(&index) else { return };
        for place in 0..SLOTS {
            let syn = bucket.read(|bucket| bucket.syns[place]);
            let fits = |it: &Handshake| {
                (syn.seq() == last || it.last == last)
                    && (it.backend.addr == *from || it.frontend.addr == *from)
            };
            if syn.is_waiting() && handshake_at(index, place).is_some_and(|it| fits(it.view())) {
                return conclude(index, place as u32, syn.word, outcome);
            }
        }
    }
}

global! {
    /// Counts an outcome and frees its slot, unless another processor is quicker.
    fn conclude(index: u32, place: u32, word: u64, outcome: u32) {
        let (place, syn) = (place as usize % SLOTS, Syn { word });
        let Some(bucket) = SYNS.find(&index) else { return };
        let Ok(outcome) = bytemuck::checked::try_cast(outcome as u8) else { return };
        let slot = bucket.field(|bucket| &bucket.syns[place]);
        if slot.swap(syn, Syn::CONCLUDING) {
            if outcome != Outcome::Unknown && let Some(handshake) = handshake_at(index, place) {
                handshake.read(|handshake| count(handshake, syn, outcome));
            }
            slot.fence();
            slot.write(|slot| *slot = Syn::NONE);
        }
    }
}

fn count(handshake: &Handshake, syn: Syn, outcome: Outcome) {
    let (moment, now) = precise_time();
    let waited = syn.age(moment);
    if !handshake.is_udp {
        report::concluded(handshake, outcome, waited);
    }
    let key = EndpointKey { service: handshake.service, backend: handshake.backend };
    let Some(tally) = TALLIES.find(&key).or_else(|| open_tally(&key)) else { return };
    if outcome == Outcome::Answered {
        tally.field(|it| &it.answered).fetch_add(1);
        tally.field(|it| &it.waited).fetch_add(waited.micros.into());
    } else {
        let is_refused = outcome == Outcome::Refused;
        tally.field(|it| if is_refused { &it.refused } else { &it.timed_out }).fetch_add(1);
        // A backend raises at most one alarm a second. If the ring is full, its next failure raises
        // another.
        if tally.read(|it| it.last_failure) != now {
            let _ = ALARMS.output(key, 0);
        }
    }
    tally.write(|tally| tally.note(handshake, outcome, now));
}

#[inline(never)]
fn open_tally(key: &EndpointKey) -> Option<Handle<Tally>> {
    let _ = TALLIES.add(key, &Tally::default());
    TALLIES.find(key)
}

pub fn start_expiry() -> Option<()> {
    Timer::start(&EXPIRY)
}

/// SYNs expire on a timer, since a client that gives up early sends nothing that would tell.
impl Tick for Expiry {
    fn tick(&mut self) -> Duration {
        if let Some(counting) = COUNTING.value().filter(|it| it.read(|it| it.is_busy)) {
            counting.write(|it| it.is_busy = false);
            counting.fence();
            self.passes += 1;
            let now = precise_time().0;
            Kernel.repeat(BUCKETS, |index| {
                expire_handshakes(index, now.micros);
                ControlFlow::Continue(())
            });
        }
        TICK
    }
}

global! {
    fn expire_handshakes(index: u32, micros: u32) {
        let Some((bucket, counting)) = SYNS.find(&index).zip(COUNTING.value()) else {
            return;
        };
        for place in 0..SLOTS {
            let syn = bucket.read(|bucket| bucket.syns[place]);
            if syn.is_waiting() && syn.age(Micros { micros }) > SYN_TIMEOUT {
                conclude(index, place as u32, syn.word, Outcome::TimedOut as u32);
            } else if syn.is_waiting() {
                counting.write(|it| it.is_busy = true);
            }
        }
    }
}
