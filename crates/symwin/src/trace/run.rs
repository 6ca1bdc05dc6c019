//! One run of a call's kernel on a GPU, and how runs join the host's entries.
//!
//! The host writes an entry when it queues a call, and gives the kernel a [`Label`] that leads back to
//! it. An eager call runs once. A captured one runs in each replay of its graph, under a new number.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::entry::{Entry, Role, WORDS, algorithm_of};
use crate::plan::Algorithm;

/// What a kernel is told of its call, in 56 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Label(pub u64);

impl Label {
    /// From the low end: 32 bits of the first ticket, 16 for how many follow, and 4 each for the
    /// algorithm and the series.
    #[inline]
    fn new(series: Series, ticket: u64, more: u64, algorithm: Option<Algorithm>) -> Self {
        let what = algorithm.map_or(0, Entry::bits_of) >> 8 | (series as u64) << 4;
        Self(u64::from(ticket as u32) | more.min(u16::MAX.into()) << 32 | what << 48)
    }

    /// For the `entry` at `index` of the ring.
    #[inline]
    pub(super) fn of_call(index: u64, entry: &Entry) -> Self {
        let series = if entry.role == Role::Apart { Series::Apart } else { Series::Collectives };
        Self::new(series, index, 0, entry.algorithm)
    }

    /// For the messages with the tickets from `first` to `last`.
    #[inline]
    pub fn of_messages(first: u64, last: u64) -> Self {
        Self::new(Series::Messages, first, last.saturating_sub(first), None)
    }

    #[inline]
    pub fn series(self) -> Series {
        [Series::Collectives, Series::Messages, Series::Apart][(self.0 >> 52 & 3).min(2) as usize]
    }

    fn tickets(self) -> impl Iterator<Item = u32> {
        (0..=(self.0 >> 32) as u16).map(move |step| (self.0 as u32).wrapping_add(step.into()))
    }
}

/// Kernels count each of these apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Series {
    Collectives,
    Messages,
    Apart,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(from = "[u64; WORDS]", into = "[u64; WORDS]")]
pub(crate) struct Run {
    pub number: u64,
    pub label: Label,
    /// Packed.
    pub signature: u64,
    /// Nanoseconds on the host's clock.
    pub begun: u64,
    /// The nanoseconds until its last peer came, and until its end. None while it runs.
    pub lengths: Option<[f32; 2]>,
}

impl From<Run> for [u64; WORDS] {
    fn from(run: Run) -> Self {
        let pack = |[a, b]: [f32; 2]| u64::from(a.to_bits()) << 32 | u64::from(b.to_bits());
        [run.label.0, run.number, run.signature, run.begun, run.lengths.map_or(u64::MAX, pack)]
    }
}

impl From<[u64; WORDS]> for Run {
    fn from([label, number, signature, begun, lengths]: [u64; WORDS]) -> Self {
        let lengths = (lengths != u64::MAX)
            .then(|| [lengths >> 32, lengths].map(|bits| f32::from_bits(bits as u32)));
        Self { number, label: Label(label), signature, begun, lengths }
    }
}

impl Run {
    fn series(&self) -> Series {
        self.label.series()
    }

    /// For a call whose entry has been overwritten.
    fn stand_in(&self) -> Entry {
        let role =
            if self.series() == Series::Collectives { Role::Collective } else { Role::Apart };
        let algorithm = algorithm_of((self.label.0 >> 48) as u8 & 15);
        Entry { algorithm, made: self.begun, ..Entry::new(role, 0, self.signature) }
    }
}

/// An entry for each run of each call, and then one for each call that has yet to begin.
pub(super) fn join(calls: &[Entry], runs: &[Run]) -> Vec<Entry> {
    let place = |(index, call): (usize, &Entry)| ((call.is_message(), call.ticket), index);
    let places = BTreeMap::from_iter(calls.iter().enumerate().map(place));
    let collectives = || runs.iter().filter(|run| run.series() == Series::Collectives);
    let mut number = collectives().next().map(|run| run.number.wrapping_sub(1));
    let (mut joined, mut used) = (Vec::new(), BTreeSet::new());
    let mut has_graphs = calls.iter().any(|call| call.is_captured);
    // A run that was seen before its end is there a second time.
    let last = BTreeMap::from_iter(runs.iter().map(|run| run.series()).zip(0..));
    for (at, run) in runs.iter().enumerate() {
        let [waited, length] = match run.lengths {
            Some(lengths) => lengths.map(|length| length as u64),
            None if last[&run.series()] == at => [0; 2],
            None => continue,
        };
        number = if run.series() == Series::Collectives { Some(run.number) } else { number };
        let find = |ticket| places.get(&(run.series() == Series::Messages, ticket));
        let entry = |&index: &usize| match !used.insert(index) || calls[index].is_captured {
            true => Entry { made: run.begun, is_captured: true, ..calls[index] },
            false => calls[index],
        };
        let mut entries = Vec::from_iter(run.label.tickets().filter_map(find).map(entry));
        if entries.is_empty() {
            entries.push(run.stand_in());
        }
        has_graphs |= entries[0].is_captured
            || run.series() == Series::Collectives && ![0, run.number].contains(&entries[0].number);
        joined.extend(entries.into_iter().map(|entry| Entry {
            number: number.unwrap_or(entry.number),
            begun: run.begun,
            waited,
            ended: if run.lengths.is_some() { run.begun + length } else { 0 },
            ..entry
        }));
    }
    // With graphs, the host's numbers are not the GPU's. Only those of the next calls can be told.
    let reached = used.iter().rfind(|&&index| !calls[index].is_message()).copied();
    let (mut earlier, mut next) = (Vec::new(), number);
    for (index, call) in calls.iter().enumerate().filter(|(index, _)| !used.contains(index)) {
        match (Some(index) > reached, has_graphs) {
            _ if call.is_captured => {}
            (true, true) => {
                next = next.map(|last| last + u64::from(call.role == Role::Collective));
                joined.push(Entry { number: next.unwrap_or(call.number), ..*call });
            }
            (true, false) => joined.push(*call),
            (false, true) if call.role == Role::Collective => {}
            (false, _) => earlier.push(*call),
        }
    }
    [earlier, joined].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replays_are_calls_of_their_own_and_queued_calls_follow_them() {
        let call = |(index, is_captured): (u64, bool)| Entry {
            ticket: index as u32,
            is_captured,
            made: 10 + index,
            ..Entry::new(Role::Collective, index + 1, 100 + index)
        };
        let calls = [(0, false), (1, true), (2, true), (3, false), (4, false)].map(call);
        let run = |(number, index, lengths): (u64, u64, _)| {
            let label = Label::of_call(index, &calls[0]);
            let run = Run { number, label, signature: 7, begun: 100 * number, lengths };
            Run::from(<[u64; WORDS]>::from(run))
        };
        let over = Some([3.0, 5.0]);
        let runs =
            [(1, 0, over), (2, 1, None), (2, 1, over), (3, 1, over), (4, 99, over), (5, 3, None)];
        let joined = join(&calls, &runs.map(run));
        let told = |it: &Entry| [it.number, it.signature, it.made, it.begun, it.waited, it.ended];
        let expected = [
            [1, 100, 10, 100, 3, 105],
            [2, 101, 200, 200, 3, 205],
            [3, 101, 300, 300, 3, 305],
            [4, 7, 400, 400, 3, 405],
            [5, 103, 13, 500, 0, 0],
            [6, 104, 14, 0, 0, 0],
        ];
        assert_eq!(Vec::from_iter(joined.iter().map(told)), expected);
    }
}
