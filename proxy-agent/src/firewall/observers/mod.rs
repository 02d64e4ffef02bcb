//! Whether anything on the node could notice that a flow has taken a shortcut.
//!
//! The analysis follows the flow's packets through the rules in two forms: without the shortcut,
//! and with it. A rule is an observer if it may act on the packets, and may act differently in the
//! two cases. Whatever is not known to be harmless counts as an observer. Each chain is walked once
//! from each side of the NAT, and without recursion.

#[cfg(test)]
mod tests;
mod view;

use std::{collections::HashMap, fmt};

use proxy_common::node::shortcuts::Shortcut;
use view::{Truth, View};

use super::{
    Ruleset,
    rule::{Effect, Rule, Step, Verdict},
    ruleset::Position,
};

/// Who watches conntrack, beside the rules.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Watchers {
    pub has_accounting: bool,
    pub has_monitor: bool,
}

#[derive(Clone, Copy)]
pub enum Observer<'a> {
    Rule(Position<'a>),
    Accounting,
    Monitor,
}

impl fmt::Display for Observer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Rule(position) => position.fmt(f),
            Self::Accounting => {
                f.write_str("conntrack's accounting (net.netfilter.nf_conntrack_acct)")
            }
            Self::Monitor => f.write_str("a process that listens to conntrack's events"),
        }
    }
}

/// What a chain that cannot notice the shortcut may do to the packets.
#[derive(Clone, Copy, Default)]
struct Summary {
    acts: bool,
    returns: bool,
}

/// The summaries of the chains walked so far, by their places.
type Summaries = HashMap<(View, usize), Summary>;

/// A chain that is being walked.
struct Frame {
    place: usize,
    rule: usize,
    /// How many of the rule's target chains have been summarised.
    target: usize,
    summary: Summary,
}

impl Ruleset {
    pub fn observer_of(&self, shortcut: Shortcut, watchers: Watchers) -> Option<Observer<'_>> {
        // An unanswered flow's lease may outlast its first answer.
        let is_answered_later = shortcut == Shortcut::OffloadUnanswered;
        match shortcut {
            Shortcut::OffloadUntracked => None,
            _ if watchers.has_accounting => Some(Observer::Accounting),
            _ => (watchers.has_monitor && !shortcut.is_offload()).then_some(Observer::Monitor),
        }
        .or_else(|| self.observing_rule(shortcut).map(Observer::Rule))
        .or_else(|| is_answered_later.then(|| self.observer_of(Shortcut::Offload, watchers))?)
    }

    fn observing_rule(&self, shortcut: Shortcut) -> Option<Position<'_>> {
        let mut summaries = Summaries::new();
        self.bases().find_map(|(place, base)| {
            let chain = &self.chains[place];
            let view = View::of(shortcut, chain.tool, base)?;
            match self.summarise(place, view, &mut summaries) {
                Ok(Summary { returns, .. }) => {
                    let tells = returns && base.drops_by_policy && view.is_one_sided();
                    tells.then_some(Position { chain, rule: None })
                }
                Err(position) => Some(position),
            }
        })
    }

    /// Fails with the first rule that could notice the shortcut.
    fn summarise(
        &self,
        start: usize,
        view: View,
        summaries: &mut Summaries,
    ) -> Result<Summary, Position<'_>> {
        let enter = |place, summaries: &mut Summaries| {
            // Rules that change while they are read can seem to loop. This entry ends such a loop.
            summaries.insert((view, place), Summary { acts: true, returns: true });
            Frame { place, rule: 0, target: 0, summary: Summary::default() }
        };
        let mut stack = vec![enter(start, summaries)];
        while let Some(frame) = stack.last_mut() {
            let chain = &self.chains[frame.place];
            let position = Position { chain, rule: Some(frame.rule) };
            let place_of = |name: &String| {
                self.place_of(chain, name).filter(|_| !chain.leads_to_kube_proxy(name))
            };
            let goes_on = match chain.rules.get(frame.rule) {
                None => {
                    frame.summary.returns = true;
                    false
                }
                Some(rule) => {
                    let truth = follow_steps(rule, view, &mut frame.summary).ok_or(position)?;
                    let targets = if truth == Truth::No { &[] } else { rule.verdict.targets() };
                    if let Some(name) = targets.get(frame.target) {
                        frame.target += 1;
                        if let Some(new) =
                            place_of(name).filter(|&it| !summaries.contains_key(&(view, it)))
                        {
                            stack.push(enter(new, summaries));
                        }
                        continue;
                    }
                    let entered =
                        targets.first().and_then(place_of).map(|it| summaries[&(view, it)]);
                    let entered = entered.unwrap_or(Summary { acts: false, returns: true });
                    follow_verdict(&rule.verdict, (truth, entered), view, &mut frame.summary)
                        .ok_or(position)?
                }
            };
            (frame.rule, frame.target) = (frame.rule + 1, 0);
            if !goes_on {
                summaries.insert((view, frame.place), frame.summary);
                stack.pop();
            }
        }
        Ok(summaries[&(view, start)])
    }
}

/// Whether packets get to the rule's verdict, or `None` if an earlier step could notice the shortcut.
fn follow_steps(rule: &Rule, view: View, summary: &mut Summary) -> Option<Truth> {
    let mut truth = Truth::Yes;
    for step in &rule.steps {
        match step {
            _ if truth == Truth::No => break,
            Step::If(condition) => truth = truth.max(view.truth_of(condition)),
            Step::Do(Effect::UsesConntrack) => {}
            Step::Do(effect) if truth == Truth::Differs || view.is_observed_by(*effect) => {
                return None;
            }
            Step::Do(_) => summary.acts = true,
        }
    }
    Some(truth)
}

/// Whether packets may get to the next rule, or `None` if the verdict could notice the shortcut.
/// `entered` is the summary of the chain that the verdict enters.
fn follow_verdict(
    verdict: &Verdict,
    (truth, entered): (Truth, Summary),
    view: View,
    summary: &mut Summary,
) -> Option<bool> {
    let (acts, returns, goes_on) = match verdict {
        _ if truth == Truth::No => return Some(true),
        Verdict::Continue => (false, false, true),
        Verdict::Deny | Verdict::Map(_) if view.is_one_sided() => return None,
        Verdict::Accept | Verdict::Deny => (true, false, false),
        Verdict::Return => (false, true, false),
        Verdict::Jump(_) => (entered.acts, false, entered.returns),
        Verdict::Goto(_) => (entered.acts, entered.returns, false),
        Verdict::Map(_) => (true, true, true),
    };
    summary.acts |= acts;
    summary.returns |= returns;
    (truth != Truth::Differs || (goes_on && !acts)).then_some(goes_on || truth != Truth::Yes)
}
