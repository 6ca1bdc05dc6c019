//! A copy of a rank's record, and how the logs of several hosts come to one clock.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use super::entry::{Entry, Role};
use super::record::now;
use super::run::{Run, join};
use crate::base::GlobalRank;

/// Nanoseconds by this host's time of day.
pub(crate) fn wall_clock() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as i64
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Log {
    pub group: [u8; 16],
    pub name: Option<String>,
    pub is_on_gpu: bool,
    pub rank: usize,
    pub size: usize,
    pub who: GlobalRank,
    /// The communicator's global ranks, or none if the asker has them from another log.
    pub members: Vec<usize>,
    pub calls: Vec<Entry>,
    pub waits: Vec<Entry>,
    /// Entries from before this time may be missing.
    pub whole_since: Option<u64>,
    pub runs: Vec<Run>,
    /// The GPU did not answer, so a call with no run may have run all the same.
    pub lacks_runs: bool,
    /// Each [line](Entry::line) that has had messages, and how many.
    pub messages: Vec<(usize, u64)>,
    pub has_graphs: bool,
    /// When it was copied, by the entries' clock and by the time of day.
    pub copied: (u64, i64),
    /// The asker's times of day between which that was.
    #[serde(skip)]
    pub asked: Option<(i64, i64)>,
}

/// What [`Log::activity`] gives.
pub(crate) struct Activity {
    pub call: String,
    pub has_ended: Option<bool>,
    /// Since it ended, or else since it began.
    pub time: Duration,
}

impl Log {
    pub fn clocks() -> (u64, i64) {
        (now(), wall_clock())
    }

    /// The time of day of an entry's time.
    pub(super) fn at(&self, time: u64) -> i64 {
        self.copied.1.wrapping_add(time.wrapping_sub(self.copied.0) as i64)
    }

    /// Gives the calls their kernels' numbers and times.
    pub fn join_runs(&mut self) {
        if self.is_on_gpu {
            self.calls = join(&self.calls, &std::mem::take(&mut self.runs), self.has_graphs);
        }
    }

    /// On a GPU, only a kernel can tell.
    pub(super) fn has_ended(&self, call: &Entry) -> bool {
        call.ended != 0 && (call.begun != 0 || !self.is_on_gpu)
    }

    /// The number and signature of the last collective.
    pub fn last_collective(&self) -> Option<(u64, u64)> {
        self.collectives().last().map(|call| (call.number, call.signature))
    }

    /// The call that the rank is in, or has finished last. On a GPU, that is its last kernel's.
    pub fn activity(&self) -> Option<Activity> {
        let on_gpu = self.calls.iter().filter(|call| call.begun != 0).max_by_key(|call| call.begun);
        let call = on_gpu.or(self.calls.last())?;
        // The host only learns of a message's end if somebody waits for it.
        let is_known = call.begun != 0 || !(self.is_on_gpu || call.is_message());
        let since = call.made.max(call.begun).max(call.ended);
        Some(Activity {
            call: match (call.role, call.peer) {
                (Role::Collective, _) => format!("{} #{}", call.name(), call.number),
                (Role::Send, Some(peer)) => format!("send to rank {peer}"),
                (Role::Receive, Some(peer)) => format!("recv from rank {peer}"),
                _ => call.name().into(),
            },
            has_ended: is_known.then_some(call.ended != 0),
            time: Duration::from_nanos(self.copied.0.saturating_sub(since)),
        })
    }

    pub(super) fn collectives(&self) -> impl Iterator<Item = &Entry> {
        self.calls.iter().filter(|call| call.role == Role::Collective)
    }

    /// A host's time of day is trusted unless its answers prove it wrong. Then it is taken to have
    /// answered as soon as it was asked.
    pub fn align(logs: &mut [Self]) {
        let mut bounds = BTreeMap::new();
        for log in &*logs {
            let Some((asked, answered)) = log.asked else { continue };
            let (least, most) = bounds.entry(log.who.key.network).or_insert((i64::MIN, i64::MAX));
            *least = asked.saturating_sub(log.copied.1).max(*least);
            *most = answered.saturating_sub(log.copied.1).min(*most);
        }
        for log in logs {
            let wrong = bounds.get(&log.who.key.network).filter(|it| !(it.0..=it.1).contains(&0));
            log.copied.1 = log.copied.1.saturating_add(wrong.map_or(0, |&(least, _)| least));
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::base::RankKey;

    /// Each rank is on a host of its own, and has made a collective at each of `times`.
    pub fn log(rank: usize, size: usize, times: &[u64]) -> Log {
        let key = RankKey { process: rank as u64, network: rank as u64, thread: 0 };
        let call = |(&made, number)| Entry { made, ..Entry::new(Role::Collective, number, 0) };
        Log {
            group: [0; 16],
            name: None,
            is_on_gpu: true,
            rank,
            size,
            who: GlobalRank::new(rank, "host".into(), 1, key),
            members: Vec::new(),
            calls: times.iter().zip(1..).map(call).collect(),
            waits: Vec::new(),
            whole_since: None,
            runs: Vec::new(),
            lacks_runs: false,
            messages: Vec::new(),
            has_graphs: false,
            copied: (0, 0),
            asked: None,
        }
    }

    #[test]
    fn only_a_clock_that_is_proved_wrong_is_moved() {
        let answer = |(rank, time)| Log {
            copied: (0, time),
            asked: Some((1000, 1100)),
            ..log(rank, 3, &[])
        };
        let mut logs = [(0, 1050), (1, 9000), (2, -9000)].map(answer);
        Log::align(&mut logs);
        assert_eq!(logs.map(|log| log.at(0)), [1050, 1000, 1000]);
    }
}
