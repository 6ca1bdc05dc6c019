//! How much of its time each rank has spent waiting, in all of its communicators.
//!
//! Ranks that depend on each other keep one pace, so the one with the most work waits least. That tells
//! a slow rank from one that only passes a delay on.

use std::collections::BTreeMap;
use std::ops::Range;

use super::entry::{Entry, Role};
use super::log::Log;
use crate::base::RankKey;

/// Times of day.
pub(super) type Interval = (i64, i64);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Awaited {
    Collective,
    /// A message or a signal, from this rank if that is known.
    Peer(Option<usize>),
}

/// The waits of one log, in order.
struct Waits {
    group: [u8; 16],
    /// Earlier ones may be missing.
    since: i64,
    all: Vec<(Interval, Awaited)>,
}

impl Waits {
    fn of(log: &Log) -> Self {
        let in_call = |call: &Entry| {
            let (from, to) = match call.is_message() {
                _ if log.is_on_gpu => (call.begun, call.begun + call.waited),
                true => (call.ended.saturating_sub(call.waited), call.ended),
                false => (call.made, call.ended),
            };
            let is_collective = call.role == Role::Collective;
            (from, to, if is_collective { Awaited::Collective } else { Awaited::Peer(call.peer) })
        };
        let others = log.waits.iter().filter(|wait| wait.call().is_none());
        let others = others.map(|wait| (wait.made, wait.ended, Awaited::Peer(wait.peer)));
        let timed = log.calls.iter().map(in_call).chain(others).filter(|(from, to, _)| from < to);
        let mut all =
            Vec::from_iter(timed.map(|(from, to, what)| ((log.at(from), log.at(to)), what)));
        all.sort_unstable();
        Self { group: log.group, since: log.whole_since.map_or(i64::MIN, |it| log.at(it)), all }
    }
}

pub(crate) struct WaitingTimes(BTreeMap<RankKey, Vec<Waits>>);

impl WaitingTimes {
    pub fn of(logs: &[Log]) -> Self {
        let mut ranks = BTreeMap::<_, Vec<_>>::new();
        logs.iter().for_each(|log| ranks.entry(log.who.key).or_default().push(Waits::of(log)));
        Self(ranks)
    }

    /// The part of `span` that the rank of `log` spent in the waits that `counts` chooses. That is told
    /// whether each was in the communicator of `log`. A record that does not reach back so far gives
    /// its recent share.
    pub(super) fn share(
        &self,
        log: &Log,
        span: &Range<i64>,
        counts: impl Fn(bool, Awaited) -> bool,
    ) -> f64 {
        let share = |waits: &Waits| {
            let span = waits.since.max(span.start)..span.end;
            let chosen = waits.all.iter().filter(|it| counts(waits.group == log.group, it.1));
            let waited = covered(chosen.map(|&(interval, _)| interval), &span);
            waited as f64 / span.end.abs_diff(span.start).max(1) as f64
        };
        self.0.get(&log.who.key).into_iter().flatten().map(share).sum()
    }
}

/// The nanoseconds of `span` that lie in any of `intervals`, which are in order.
pub(super) fn covered(intervals: impl Iterator<Item = Interval>, span: &Range<i64>) -> u64 {
    let (mut sum, mut reached) = (0, span.start);
    for (from, to) in intervals {
        sum += to.min(span.end).saturating_sub(from.max(reached)).max(0) as u64;
        reached = reached.max(to);
    }
    sum
}
