//! How long each rank has kept the others waiting.
//!
//! A rank is *late* while at least half of the ranks have made a collective that it has not, or while
//! a peer's kernel waits for it alone. Those times overlap where a host queues calls ahead of its GPU,
//! so each moment counts once. What it has waited longer than the median rank, for messages or in other
//! communicators, is not its own doing and is taken off.
//!
//! On a GPU a call counts from when its kernel begins. All kernels of a call stop waiting when the last
//! one begins, so their waits tell the order with no need for a common clock.
//!
//! Messages are [judged apart](super::message_waits), and a rank has the larger of its two shares.

use std::collections::BTreeMap;
use std::time::Duration;

use super::entry::Entry;
use super::log::Log;
use super::message_waits::delays;
use super::waiting::{Awaited, WaitingTimes, covered};

/// With fewer calls, lateness is mostly that of the start. Once there are twice as many, those
/// first ones are left out.
pub(super) const LEAST_CALLS: usize = 16;

/// What [`Control::stats`](crate::Control::stats) gives.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Lateness {
    /// The recent collectives that it covers, and the messages between its busiest pair of ranks.
    pub calls: usize,
    /// The time from the first of them to the last.
    pub span: Duration,
    /// For each rank, how much of that time it kept others waiting. `None` if it did not answer.
    pub late: Vec<Option<Duration>>,
}

/// The lower one of two.
fn median(mut shares: Vec<f64>) -> f64 {
    shares.sort_by(f64::total_cmp);
    shares.get(shares.len().saturating_sub(1) / 2).copied().unwrap_or_default()
}

/// For each collective that all of `logs` have, when each rank made it, from the first to the last.
pub(super) fn arrivals(logs: &[&Log]) -> BTreeMap<u64, Vec<(i64, usize)>> {
    let has_run = |call: &Entry| call.begun != 0 && call.ended != 0;
    let by_kernels = logs.iter().all(|log| log.collectives().any(has_run));
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for &log in logs {
        for call in log.collectives().filter(|call| !by_kernels || has_run(call)) {
            all.entry(call.number).or_default().push((log, call));
        }
    }
    all.retain(|_, calls| calls.len() == logs.len());
    let times = |calls: Vec<(&Log, &Entry)>| {
        let met = calls.iter().map(|(log, call)| log.at(call.begun + call.waited)).min();
        let time = |(log, call): &(&Log, &Entry)| match met.filter(|_| by_kernels) {
            Some(met) => (met.saturating_sub_unsigned(call.waited), log.rank),
            None => (log.at(call.made), log.rank),
        };
        let mut times = Vec::from_iter(calls.iter().map(time));
        times.sort_unstable();
        times
    };
    all.into_iter().map(|(number, calls)| (number, times(calls))).collect()
}

impl Lateness {
    /// `logs` are those of one communicator of `size` ranks.
    pub(crate) fn of(size: usize, logs: &[&Log], waiting: &WaitingTimes) -> Self {
        let (collectives, delays) =
            (Self::in_collectives(size, logs, waiting), delays(logs, waiting));
        let Some(busiest) = delays.iter().map(|delay| delay.messages).max() else {
            return collectives;
        };
        let spans = delays.iter().map(|delay| Duration::from_nanos(delay.span));
        let span = spans.fold(collectives.span, Duration::max);
        let late = |rank| {
            let own = delays.iter().filter(|delay| delay.rank == rank);
            let shares = own.map(|delay| delay.share);
            let share = shares.fold(collectives.share(rank).unwrap_or_default(), f64::max);
            collectives.late[rank].map(|_| span.mul_f64(share))
        };
        Self { calls: collectives.calls + busiest, span, late: (0..size).map(late).collect() }
    }

    fn in_collectives(size: usize, logs: &[&Log], waiting: &WaitingTimes) -> Self {
        let (mut arrivals, mut intervals) = (arrivals(logs), BTreeMap::<_, Vec<_>>::new());
        if arrivals.len() >= 2 * LEAST_CALLS {
            arrivals.retain(|&number, _| number > LEAST_CALLS as u64);
        }
        let start = arrivals.values().next().map_or(i64::MAX, |times| times[0].0);
        for times in arrivals.values() {
            let half = times[(times.len() - 1) / 2].0;
            times
                .iter()
                .for_each(|&(at, rank)| intervals.entry(rank).or_default().push((half, at)));
        }
        for log in logs.iter().filter(|log| log.is_on_gpu) {
            for wait in log.waits.iter().filter(|wait| wait.call().is_some()) {
                let interval = (log.at(wait.made), log.at(wait.ended));
                wait.peer.inspect(|&rank| intervals.entry(rank).or_default().push(interval));
            }
        }
        let end = intervals.values().flatten().fold(start, |end, &(_, to)| end.max(to));
        let (mut late, span) = (vec![None; size], Duration::from_nanos(end.abs_diff(start)));
        let is_elsewhere = |is_here: bool, what| !is_here || what != Awaited::Collective;
        let held_up =
            Vec::from_iter(logs.iter().map(|log| waiting.share(log, &(start..end), is_elsewhere)));
        let usual = median(held_up.clone());
        for (log, held_up) in logs.iter().zip(held_up).filter(|(log, _)| log.rank < size) {
            let mut own = intervals.remove(&log.rank).unwrap_or_default();
            own.sort_unstable();
            let own = Duration::from_nanos(covered(own.into_iter(), &(start..end)));
            late[log.rank] = Some(own.saturating_sub(span.mul_f64((held_up - usual).max(0.0))));
        }
        Self { calls: arrivals.len(), span, late }
    }

    /// The part of the time for which `rank` was late, if there were enough calls to tell.
    pub(crate) fn share(&self, rank: usize) -> Option<f64> {
        let late = self.late.get(rank).copied().flatten()?;
        (self.calls >= LEAST_CALLS && !self.span.is_zero())
            .then(|| late.div_duration_f64(self.span))
    }

    /// The ranks that were late for a fiftieth of the time, and three times as long as is usual.
    pub(crate) fn stragglers(&self) -> Vec<usize> {
        let shares = Vec::from_iter((0..self.late.len()).filter_map(|rank| self.share(rank)));
        let most = shares.iter().copied().fold(0.0, f64::max);
        let limit = (3.0 * median(shares)).max(most / 3.0).max(0.02);
        (0..self.late.len()).filter(|&rank| self.share(rank) > Some(limit)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::super::entry::Role;
    use super::super::log::tests::log;
    use super::*;

    fn of(size: usize, logs: &[Log]) -> Lateness {
        Lateness::of(size, &Vec::from_iter(logs), &WaitingTimes::of(logs))
    }

    fn late(logs: &[Log]) -> Vec<u128> {
        of(logs.len(), logs).late.iter().map(|late| late.unwrap().as_nanos()).collect()
    }

    #[test]
    fn a_rank_that_is_five_percent_slower_stands_out_of_the_noise() {
        let times = |rank: u64| {
            let arrival =
                |step: u64| 1050 * step + (7 * step + 3 * rank) % 10 + 50 * u64::from(rank == 2);
            Vec::from_iter((1..100).map(arrival))
        };
        let logs: Vec<_> = (0..8).map(|rank| log(rank, 8, &times(rank as u64))).collect();
        assert_eq!(of(8, &logs).stragglers(), [2]);
        let others: Vec<_> = logs.into_iter().filter(|log| log.rank != 2).collect();
        assert!(of(8, &others).stragglers().is_empty());
    }

    #[test]
    fn a_rank_that_is_held_up_in_another_communicator_is_not_late_for_that() {
        let steps = || (1..100).map(|step| 1000 * step);
        let here = |rank: usize| {
            log(rank, 4, &Vec::from_iter(steps().map(|at| at + 50 * (rank as u64 / 2 % 2))))
        };
        let logs = [0, 1, 2, 3].map(here);
        assert_eq!(of(4, &logs).stragglers(), [2, 3]);
        let mut other = Log { group: [1; 16], ..log(3, 4, &Vec::from_iter(steps())) };
        other.calls.iter_mut().for_each(|call| (call.begun, call.waited) = (call.made, 50));
        let waiting = WaitingTimes::of(&[other]);
        assert_eq!(Lateness::of(4, &Vec::from_iter(&logs), &waiting).stragglers(), [2]);
    }

    #[test]
    fn a_late_start_is_forgotten() {
        let times = |rank: u64| {
            let start = |step: u64| if step == 1 && rank != 0 { 0 } else { 1_000_000 };
            Vec::from_iter((1..50).map(|step| start(step) + 1000 * step + 100 * (rank / 3)))
        };
        let logs: Vec<_> = (0..4).map(|rank| log(rank, 4, &times(rank as u64))).collect();
        assert_eq!(of(4, &logs).stragglers(), [3]);
    }

    #[test]
    fn a_slow_gpu_is_late_although_its_host_is_early_and_its_clock_is_wrong() {
        let mut logs = [log(0, 2, &[20, 21, 22]), log(1, 2, &[10, 11, 12])];
        for (log, (start, waited)) in logs.iter_mut().zip([(1000, 50), (90_050, 0)]) {
            for call in &mut log.calls {
                let begun = start + 200 * call.number;
                *call = Entry { begun, waited, ended: begun + waited + 5, ..*call };
            }
        }
        assert_eq!(late(&logs), [0, 150]);
    }

    #[test]
    fn a_host_that_is_behind_by_many_calls_is_late_once() {
        let mut logs = [log(0, 2, &[10, 11, 12]), log(1, 2, &[110, 111, 112])];
        assert_eq!(late(&logs), [0, 102]);
        let wait = Entry { peer: Some(1), made: 50, ended: 300, ..Entry::new(Role::Wait, 1, 0) };
        logs[0].waits.push(wait);
        assert_eq!(late(&logs), [0, 290]);
    }
}
