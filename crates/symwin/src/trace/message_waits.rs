//! How long each rank has kept its peers waiting for messages.
//!
//! In a pipeline every stage waits for its neighbours, so that alone says little. A rank is late by as
//! much as a peer has waited for it, but by no more than that peer has waited longer in all.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::entry::Entry;
use super::lateness::LEAST_CALLS;
use super::log::Log;
use super::waiting::{Awaited, WaitingTimes};

/// One rank's messages.
struct Messages<'a> {
    log: &'a Log,
    /// The time of day at which each ended, and its peer.
    ends: Vec<(i64, usize)>,
    /// The time for which it has them all, less the start of the job.
    span: Range<i64>,
}

impl<'a> Messages<'a> {
    fn of(log: &'a Log) -> Option<Self> {
        let messages = log.calls.iter().filter(|call| call.is_message() && call.ended != 0);
        let end = |call: &Entry| Some((log.at(call.ended), call.peer?));
        let mut ends = Vec::from_iter(messages.filter_map(end));
        ends.sort_unstable();
        let first = ends.get(LEAST_CALLS)?.0;
        let span = log.whole_since.map_or(first, |it| first.max(log.at(it)))..ends.last()?.0;
        Some(Self { log, ends, span })
    }

    fn delay_by(&self, peer: &Self, waiting: &WaitingTimes) -> Option<Delay> {
        let (rank, span) =
            (peer.log.rank, self.span.start.max(peer.span.start)..self.span.end.min(peer.span.end));
        let messages = self.ends.iter().filter(|it| it.1 == rank && span.contains(&it.0)).count();
        (messages >= LEAST_CALLS).then(|| {
            let in_all = |log| waiting.share(log, &span, |_, _| true);
            let is_for_peer = |is_here, what| is_here && what == Awaited::Peer(Some(rank));
            let share = waiting.share(self.log, &span, is_for_peer);
            let share = share.min(in_all(self.log) - in_all(peer.log)).max(0.0);
            Delay { rank, messages, span: span.end.abs_diff(span.start), share }
        })
    }
}

/// A rank's lateness towards one peer.
pub(super) struct Delay {
    pub rank: usize,
    pub messages: usize,
    /// Nanoseconds, and the part of them for which it was late.
    pub span: u64,
    pub share: f64,
}

/// For each pair of ranks that has exchanged enough messages, both ways round.
pub(super) fn delays(logs: &[&Log], waiting: &WaitingTimes) -> Vec<Delay> {
    let all = logs.iter().filter_map(|log| Some((log.rank, Messages::of(log)?)));
    let all = &BTreeMap::from_iter(all);
    let delays = all.values().flat_map(|own| {
        let peers = BTreeSet::from_iter(own.ends.iter().map(|&(_, peer)| peer));
        peers.into_iter().filter_map(move |peer| own.delay_by(all.get(&peer)?, waiting))
    });
    delays.collect()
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
        let mut logs = [0, 1, 2, 3, 4].map(|rank| Log { is_on_gpu: false, ..log(rank, 5, &[]) });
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
        Lateness::of(5, &Vec::from_iter(&logs), &WaitingTimes::of(&logs)).stragglers()
    }

    #[test]
    fn only_the_slow_stage_of_a_pipeline_stands_out() {
        for slow in 0..4 {
            let work = |more| std::array::from_fn(|stage| 1000 + more * u64::from(stage == slow));
            assert_eq!(pipeline(work(150), true), [slow]);
            assert_eq!(pipeline(work(50), false), [slow]);
        }
        assert!(pipeline([1000; 5], false).is_empty() && pipeline([1000; 5], true).is_empty());
    }
}
