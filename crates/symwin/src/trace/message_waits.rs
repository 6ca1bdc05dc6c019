//! How long each rank has kept its peers waiting for messages.
//!
//! In a pipeline every stage waits for its neighbours, so that alone says little. But ranks that depend
//! on each other keep one pace, and the one with the most work waits least. So a rank is late by as much
//! as a peer has waited for it, but by no more than that peer has waited longer in all. A stage that
//! only passes a delay on is then not late.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::entry::Entry;
use super::lateness::{LEAST_CALLS, covered};
use super::log::Log;

/// One rank's messages and waits for them, by the time of day.
struct Messages {
    /// When each ended, and its peer.
    ends: Vec<(i64, usize)>,
    /// In order, each with the one peer that it missed, if that is known.
    waits: Vec<((i64, i64), Option<usize>)>,
    /// The time for which it has them all, less the start of the job.
    span: Range<i64>,
}

impl Messages {
    fn of(log: &Log) -> Option<Self> {
        let messages = || log.calls.iter().filter(|call| call.is_message() && call.ended != 0);
        let end = |call: &Entry| Some((log.at(call.ended), call.peer?));
        let mut ends = Vec::from_iter(messages().filter_map(end));
        ends.sort_unstable();
        let first = ends.get(LEAST_CALLS)?.0;
        let kept = if log.waits_since == 0 { first } else { log.at(log.waits_since) };
        let span = first.max(kept)..ends.last()?.0;

        let in_call = messages().filter(|call| call.waited != 0).map(|call| {
            let from = if call.begun != 0 { call.begun } else { call.ended - call.waited };
            ((log.at(from), log.at(from + call.waited)), call.peer)
        });
        let others = log.waits.iter().filter(|wait| wait.call().is_none());
        let others = others.map(|wait| ((log.at(wait.made), log.at(wait.ended)), wait.peer));
        let mut waits = Vec::from_iter(in_call.chain(others));
        waits.sort_unstable();
        Some(Self { ends, waits, span })
    }

    /// The nanoseconds of `span` in which it waited for `peer`, or with none, for anybody.
    fn waited(&self, span: &Range<i64>, peer: Option<usize>) -> u64 {
        let chosen = self.waits.iter().filter(|(_, missed)| peer.is_none() || *missed == peer);
        covered(chosen.map(|&(interval, _)| interval), span)
    }
}

/// A rank's lateness towards one peer.
pub(super) struct Delay {
    pub rank: usize,
    pub messages: usize,
    /// Nanoseconds.
    pub span: u64,
    pub late: u64,
}

/// For each pair of ranks that has exchanged enough messages, both ways round.
pub(super) fn delays(logs: &[&Log]) -> Vec<Delay> {
    let all = logs.iter().filter_map(|log| Some((log.rank, Messages::of(log)?)));
    let all = BTreeMap::from_iter(all);
    let delay = |waiter: &Messages, rank: usize| {
        let own = all.get(&rank)?;
        let span = own.span.start.max(waiter.span.start)..own.span.end.min(waiter.span.end);
        let is_theirs = |(end, peer): &&(i64, usize)| *peer == rank && span.contains(end);
        let messages = waiter.ends.iter().filter(is_theirs).count();
        (messages >= LEAST_CALLS).then(|| {
            let longer = waiter.waited(&span, None).saturating_sub(own.waited(&span, None));
            let late = longer.min(waiter.waited(&span, Some(rank)));
            Delay { rank, messages, span: span.end.abs_diff(span.start), late }
        })
    };
    let of_peers = |waiter| {
        let Messages { ends, .. }: &Messages = waiter;
        let peers = BTreeSet::from_iter(ends.iter().map(|&(_, peer)| peer));
        peers.into_iter().filter_map(move |rank| delay(waiter, rank))
    };
    all.values().flat_map(of_peers).collect()
}

#[cfg(test)]
mod tests {
    use super::super::entry::Role;
    use super::super::lateness::Lateness;
    use super::super::log::tests::log;
    use super::*;

    /// Each stage takes an item, works on it for its time in `work`, and passes it on with no wait. In a
    /// `ring` there is one item, which goes back to the first stage.
    fn pipeline(work: [u64; 5], is_ring: bool) -> Vec<usize> {
        let mut logs = [0, 1, 2, 3, 4].map(|rank| log(rank, 5, &[]));
        let (mut free, mut sent) = ([1; 5], 1);
        for _ in 0..60 {
            for (stage, log) in logs.iter_mut().enumerate() {
                let mut add = |role, peer, made, ended| {
                    let times =
                        Entry { made, ended, waited: ended - made, ..Entry::new(role, 0, 0) };
                    log.calls.push(Entry { peer: Some(peer % 5), ..times });
                };
                let mut start = free[stage];
                if is_ring || stage > 0 {
                    start = start.max(sent);
                    add(Role::Receive, stage + 4, free[stage], start);
                }
                (sent, free[stage]) = (start + work[stage], start + work[stage]);
                if is_ring || stage < 4 {
                    add(Role::Send, stage + 1, sent, sent);
                }
            }
        }
        Lateness::of(5, &Vec::from_iter(&logs)).stragglers()
    }

    #[test]
    fn only_the_slow_stage_of_a_pipeline_stands_out() {
        for slow in 0..4 {
            let work = |more| std::array::from_fn(|stage| 1000 + more * u64::from(stage == slow));
            assert_eq!(pipeline(work(100), true), [slow]);
            assert_eq!(pipeline(work(50), false), [slow]);
        }
        assert!(pipeline([1000; 5], false).is_empty() && pipeline([1000; 5], true).is_empty());
    }
}
