//! Tells the programs which shortcuts no netfilter rule could notice, and keeps that up to date.
//!
//! A separate thread follows the rules, so that no sync delays it. On a change it first withdraws
//! the permits, and only then reads the rules. Until it has heard of the change, the programs
//! notice it themselves by nftables' cursor, and use no lease.

use std::{
    io,
    os::{fd::AsFd, unix::net::UnixDatagram},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use bytemuck::Zeroable;
use nix::{
    poll::{PollFd, PollFlags, poll},
    sched::{CloneFlags, unshare},
};
use proxy_common::{
    base::net::Family,
    catalog::Role,
    node::shortcuts::{GenCursor, Observer, Permit, Shortcut, Shortcuts},
};
use tokio::sync::watch;

use crate::{
    bpf::{
        map::{self, Map},
        pins::Pins,
        programs::Programs,
        sys,
    },
    firewall::{self, LegacyFingerprint, Notice, Ruleset, Watchers, findings},
    host::{Subscription, nftables},
    options::{OffloadMode, Options, SocketLb},
};

/// How often legacy iptables and the sysctls are looked at.
const PERIOD: Duration = Duration::from_millis(500);
/// The pause after an analysis keeps rules that change often to a tenth of a processor.
const PAUSE_FACTOR: u32 = 9;

/// What the operator's flags settle about a shortcut.
pub enum FlagOverride {
    Forced,
    /// The flag that turns the shortcut off.
    Off(&'static str),
}

pub fn flag_override(options: &Options, shortcut: Shortcut) -> Option<FlagOverride> {
    match (shortcut, options.offload, options.socket_lb) {
        (_, OffloadMode::On, _) if shortcut.is_offload() => Some(FlagOverride::Forced),
        (_, OffloadMode::Off, _) if shortcut.is_offload() => {
            Some(FlagOverride::Off("--offload=off"))
        }
        (Shortcut::Socket, _, SocketLb::All | SocketLb::Host) => Some(FlagOverride::Forced),
        (Shortcut::Socket, _, SocketLb::Off) => Some(FlagOverride::Off("--socket-lb=off")),
        _ => None,
    }
}

/// Signals the changes for which the kernel sends no notice, such as those of legacy iptables. The
/// value describes the rule that overwrites packets' tags, if there is one.
pub type News = watch::Receiver<Option<String>>;

pub fn start(options: &Options, pins: &Pins, programs: &mut Programs) -> Result<News> {
    let (map, (news, receiver)) = (pins.map(&map::SHORTCUTS)?, watch::channel(None));
    let shortcuts = Shortcuts { initial_hooks: count_initial_hooks(programs)?, ..map.read()? };
    let polled = Polled::read();
    let mut follower = Follower {
        options: options.clone(),
        // A kernel without nf_tables has nothing to announce.
        notices: nftables::notices_and_generations().ok(),
        cursor: shortcuts.cursor,
        poller: Poller::start(polled)?,
        polled,
        observers: pins.map(&map::OBSERVERS)?,
        next_analysis: Instant::now(),
        map,
        shortcuts,
        news,
    };
    follower.withdraw(Notice::Rules)?;
    follower.analyse(|| ())?;
    follower.publish_cursor()?;
    thread::Builder::new().name("rules".into()).spawn(move || follower.run())?;
    Ok(receiver)
}

/// Counts the netfilter hooks of a fresh network namespace, by family. If none can be made, every
/// hook in a pod counts as a rule.
fn count_initial_hooks(programs: &mut Programs) -> Result<[u8; 2]> {
    let counter = programs.get(Role::HookCounter)?;
    let count = || {
        unshare(CloneFlags::CLONE_NEWNET).ok().and_then(|()| sys::run(counter.fd(), &[0; 16]).ok())
    };
    let [v4, v6, ..] =
        thread::scope(|scope| scope.spawn(count).join().ok()?).unwrap_or(0).to_le_bytes();
    Ok([v4, v6])
}

struct Follower {
    options: Options,
    notices: Option<Subscription>,
    /// After the last transaction whose notices have all been read.
    cursor: GenCursor,
    poller: Poller,
    polled: Polled,
    map: Map<u32, Shortcuts>,
    shortcuts: Shortcuts,
    observers: Map<u32, Observer>,
    next_analysis: Instant,
    news: watch::Sender<Option<String>>,
}

#[derive(Clone, Copy, PartialEq)]
struct Polled {
    legacy_rules: Option<LegacyFingerprint>,
    watchers: Watchers,
    filters_bridges: [bool; 2],
}

impl Polled {
    fn read() -> Self {
        Self {
            legacy_rules: LegacyFingerprint::read().ok(),
            watchers: Watchers::read(),
            filters_bridges: Family::ALL.map(firewall::filters_bridges),
        }
    }
}

/// Polls on a thread of its own, so that no nftables notice waits for a poll.
struct Poller {
    changes: mpsc::Receiver<Polled>,
    /// Readable after each change.
    wakeups: UnixDatagram,
    /// Takes the legacy rules that each analysis read. They may have come and gone between two polls.
    analysed: mpsc::Sender<LegacyFingerprint>,
}

impl Poller {
    fn start(mut last: Polled) -> io::Result<Self> {
        let ((sender, changes), (waker, wakeups)) = (mpsc::channel(), UnixDatagram::pair()?);
        let (analysed, analyses) = mpsc::channel();
        wakeups.set_nonblocking(true)?;
        thread::Builder::new().name("poller".into()).spawn(move || {
            loop {
                thread::sleep(PERIOD);
                let analysed = analyses.try_iter().last();
                let has_changed = std::mem::replace(&mut last, Polled::read()) != last
                    || analysed.is_some_and(|it| Some(it) != last.legacy_rules);
                if has_changed && (sender.send(last).is_err() || waker.send(&[0]).is_err()) {
                    break;
                }
            }
        })?;
        Ok(Self { changes, wakeups, analysed })
    }

    fn take_change(&self) -> Option<Polled> {
        self.wakeups.recv(&mut [0]).ok().and_then(|_| self.changes.try_recv().ok())
    }
}

/// Sets real-time priority, so that even on a busy node the thread wakes before the process that
/// changed a rule goes on.
fn set_urgent(is_urgent: bool) {
    if let Err(error) = sys::set_thread_realtime(is_urgent) {
        tracing::debug!("cannot set the priority of the thread that follows the rules: {error}");
    }
}

impl Follower {
    fn run(mut self) {
        const IDLE: Duration = Duration::from_secs(10);
        while !self.news.is_closed() {
            set_urgent(true);
            let due =
                if self.shortcuts.is_current { Instant::now() + IDLE } else { self.next_analysis };
            let notice = self.wait(due);
            let is_due = Instant::now() >= self.next_analysis;
            let outcome = self.withdraw(notice).and_then(|()| {
                if is_due && !self.shortcuts.is_current {
                    set_urgent(false);
                    self.analyse(|| set_urgent(true))?;
                }
                self.publish_cursor()
            });
            if let Err(error) = outcome {
                tracing::warn!("cannot tell the programs which shortcuts to take: {error:#}");
                self.next_analysis = Instant::now() + 10 * PERIOD;
            }
        }
    }

    /// Returns the most significant notice that has come.
    fn wait(&mut self, until: Instant) -> Notice {
        let sockets = self.notices.iter().map(AsFd::as_fd).chain([self.poller.wakeups.as_fd()]);
        let mut sockets = Vec::from_iter(sockets.map(|it| PollFd::new(it, PollFlags::POLLIN)));
        let milliseconds =
            until.saturating_duration_since(Instant::now()).as_micros().div_ceil(1000);
        // An interruption only shortens the wait.
        let _ = poll(&mut sockets, u16::try_from(milliseconds).unwrap_or(u16::MAX));
        let (mut weightiest, notices) = (Notice::Nothing, self.notices.as_mut());
        if let Some(polled) = self.poller.take_change() {
            (self.polled, weightiest) = (polled, Notice::Rules);
            self.news.send_modify(|_| {});
        }
        let note = |kind, body: &_| {
            weightiest = weightiest.max(Notice::of(kind, body));
            self.cursor = nftables::cursor_in(kind, body).unwrap_or(self.cursor);
        };
        if notices.is_some_and(|it| it.drain(note)) { Notice::Rules } else { weightiest }
    }

    fn withdraw(&mut self, notice: Notice) -> Result<()> {
        if notice == Notice::Nothing {
            return Ok(());
        }
        self.shortcuts.generation.number = self.shortcuts.generation.number.wrapping_add(1);
        if notice == Notice::Rules {
            self.shortcuts.is_current = false;
            for shortcut in Shortcut::ALL {
                let is_forced =
                    matches!(flag_override(&self.options, shortcut), Some(FlagOverride::Forced));
                *self.shortcuts.permit_mut(shortcut) =
                    if is_forced { Permit::Forced } else { Permit::Withheld };
            }
        }
        Ok(self.map.write(&self.shortcuts)?)
    }

    /// In a write of its own, so that no packet sees the new cursor with the old generation.
    fn publish_cursor(&mut self) -> Result<()> {
        self.shortcuts.cursor = self.cursor;
        Ok(self.map.write(&self.shortcuts)?)
    }

    fn analyse(&mut self, before_granting: impl FnOnce()) -> Result<()> {
        let began = Instant::now();
        // Its notice may have been lost.
        self.cursor = nftables::cursor().context("cannot read nftables' generation")?;
        let (rules, fingerprint) =
            Ruleset::read_with_fingerprint().context("cannot read netfilter's rules")?;
        self.poller.analysed.send(fingerprint).context("legacy iptables is no longer polled")?;
        let mut shortcuts = Shortcuts { is_current: true, ..self.shortcuts };
        [shortcuts.tracks_v4, shortcuts.tracks_v6] =
            Family::ALL.map(|it| rules.keeps_conntrack_running(it));
        for shortcut in Shortcut::ALL {
            let (permit, observer) = match flag_override(&self.options, shortcut) {
                Some(FlagOverride::Forced) => (Permit::Forced, String::new()),
                Some(FlagOverride::Off(flag)) => (Permit::Withheld, flag.into()),
                None => match rules.observer_of(shortcut, self.polled.watchers) {
                    Some(observer) => (Permit::Withheld, observer.to_string()),
                    None => (Permit::Granted, String::new()),
                },
            };
            *shortcuts.permit_mut(shortcut) = permit;
            self.name_observer(shortcut, &observer)?;
        }
        let problem = findings::overwritten_tag(&rules).map(|it| it.to_string());
        self.news.send_if_modified(|old| std::mem::replace(old, problem) != *old);
        self.next_analysis = Instant::now() + began.elapsed() * PAUSE_FACTOR;
        before_granting();
        // If the rules changed meanwhile, the analysis may have read half of each version, and is
        // discarded.
        match self.wait(began) {
            Notice::Rules => self.withdraw(Notice::Rules),
            notice => {
                self.shortcuts = shortcuts;
                self.withdraw(notice)?;
                Ok(self.map.write(&self.shortcuts)?)
            }
        }
    }

    fn name_observer(&self, shortcut: Shortcut, name: &str) -> io::Result<()> {
        let mut observer = Observer::zeroed();
        let name = &name[..name.floor_char_boundary(observer.text.len())];
        observer.text[..name.len()].copy_from_slice(name.as_bytes());
        self.observers.put(&(shortcut as u32), &observer)
    }
}
