//! One run of a call's kernel on a GPU, and how runs join the host's entries.
//!
//! The host writes an entry when it queues a call, and gives the kernel a [`Label`] that leads back to
//! it. An eager call runs once. A captured one runs in each replay of its graph, under a new number.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::entry::{Entry, Role, WORDS, algorithm_of};
use crate::plan::Algorithm;

/// What a kernel is told of its call, in 56 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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

    fn tickets(self) -> impl DoubleEndedIterator<Item = u32> {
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
    /// Nanoseconds on the host's clock. The end is zero while it runs.
    pub begun: u64,
    pub ended: u64,
    /// The nanoseconds until its last peer came.
    pub waited: u64,
}

impl From<Run> for [u64; WORDS] {
    fn from(Run { number, label, signature, begun, ended, waited }: Run) -> Self {
        [label.0, number, signature, begun, ended, 0, waited]
    }
}

impl From<[u64; WORDS]> for Run {
    fn from([label, number, signature, begun, ended, _, waited]: [u64; WORDS]) -> Self {
        Self { number, label: Label(label), signature, begun, ended, waited }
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

/// For each label, the places in `calls` of those that its kernel serves.
fn served(calls: &[Entry], runs: &[Run]) -> BTreeMap<Label, Vec<usize>> {
    let labels = BTreeSet::from_iter(runs.iter().map(|run| run.label));
    let key = |label: Label, ticket| ((label.series() == Series::Messages, ticket), label);
    // Between its first message and its last, a launch may leave some to another.
    let spans = labels.iter().flat_map(|&label| label.tickets().map(move |it| key(label, it)));
    let ends = labels.iter().flat_map(|&label| {
        let ends = [label.tickets().next(), label.tickets().next_back()];
        ends.into_iter().flatten().map(move |it| key(label, it))
    });
    let (mut owners, mut served) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
    owners.extend(spans.chain(ends));
    for (place, call) in calls.iter().enumerate() {
        let owner = owners.get(&(call.is_message(), call.ticket));
        owner.inspect(|&&label| served.entry(label).or_default().push(place));
    }
    served
}

/// An entry for each run of each call, and one for each call that has none. Where a rank `has_graphs`,
/// its host's numbers are not the GPU's, so of the latter only those that are yet to run are kept.
pub(super) fn join(calls: &[Entry], runs: &[Run], has_graphs: bool) -> Vec<Entry> {
    let (served, mut joined, mut used) = (served(calls, runs), Vec::new(), BTreeSet::new());
    let first = runs.iter().find(|run| run.series() == Series::Collectives);
    let mut number = first.map(|run| run.number.wrapping_sub(1));
    // A run that was seen before its end is there a second time.
    let latest = BTreeMap::from_iter(runs.iter().map(|run| (run.label, run.number)).zip(0..));
    for (run, _) in runs.iter().zip(0..).filter(|(run, at)| latest[&(run.label, run.number)] == *at)
    {
        let is_collective = run.series() == Series::Collectives;
        number = if is_collective { Some(run.number) } else { number };
        let entry = |&place: &usize| match !used.insert(place) || calls[place].is_captured {
            true => Entry { made: run.begun, is_captured: true, ..calls[place] },
            false => calls[place],
        };
        let entries = served.get(&run.label).map(|places| places.iter().map(entry).collect());
        let Run { begun, waited, ended, .. } = *run;
        for entry in entries.unwrap_or_else(|| vec![run.stand_in()]) {
            let is_right = !(has_graphs || is_collective || entry.made == begun);
            let number = number.filter(|_| !is_right).unwrap_or(entry.number);
            joined.push(Entry { number, begun, waited, ended, ..entry });
        }
    }
    let reached = used.iter().rfind(|&&place| !calls[place].is_message()).copied();
    let oldest = runs.first().map_or(0, |run| run.begun);
    for (place, call) in calls.iter().enumerate().filter(|(place, _)| !used.contains(place)) {
        if !has_graphs {
            joined.push(*call);
        } else if Some(place) > reached && call.made >= oldest && !call.is_captured {
            number = number.map(|last| last + u64::from(call.role == Role::Collective));
            joined.push(Entry { number: number.unwrap_or(call.number), ..*call });
        }
    }
    joined.sort_by_key(|call| (call.number, call.role != Role::Collective, call.made));
    joined
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(number: u64, label: Label, has_ended: bool) -> Run {
        let (begun, waited) = (100 * number, 3 * u64::from(has_ended));
        let ended = if has_ended { begun + 5 } else { 0 };
        Run { number, label, signature: 7, begun, ended, waited }
    }

    #[test]
    fn replays_are_calls_of_their_own_and_queued_calls_follow_them() {
        let call = |(index, is_captured): (u64, bool)| Entry {
            ticket: index as u32,
            is_captured,
            made: 10 + 40 * index,
            ..Entry::new(Role::Collective, index + 1, 100 + index)
        };
        let calls = [(0, false), (1, true), (2, true), (3, false), (4, false)].map(call);
        let runs = [(1, 0, true), (2, 1, false), (2, 1, true), (3, 1, true), (4, 99, true)];
        let run = |(number, index, ended)| run(number, Label::of_call(index, &calls[0]), ended);
        let runs = Vec::from_iter(runs.into_iter().chain([(5, 3, false)]).map(run));
        let told = |it: &Entry| [it.number, it.signature, it.made, it.begun, it.waited, it.ended];
        let expected = [
            [1, 100, 10, 100, 3, 105],
            [2, 101, 200, 200, 3, 205],
            [3, 101, 300, 300, 3, 305],
            [4, 7, 400, 400, 3, 405],
            [5, 103, 130, 500, 0, 0],
            [6, 104, 170, 0, 0, 0],
        ];
        assert_eq!(Vec::from_iter(join(&calls, &runs, true).iter().map(told)), expected);
        // Eager calls whose runs have been overwritten are not taken for queued ones.
        assert_eq!(join(&calls, &runs[3..4], true).len(), 1);
    }

    #[test]
    fn each_message_has_the_times_of_one_launch() {
        let send = |ticket| Entry { ticket, made: ticket.into(), ..Entry::new(Role::Send, 0, 0) };
        let runs = [(1, 2, 2), (2, 1, 4)].map(|(n, a, b)| run(n, Label::of_messages(a, b), true));
        let joined = join(&[1, 2, 3, 4, 5].map(send), &runs, false);
        assert_eq!(Vec::from_iter(joined.iter().map(|it| it.begun)), [200, 100, 200, 200, 0]);
    }
}
