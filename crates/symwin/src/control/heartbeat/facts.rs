//! What the coordinator makes of the ranks' reports. This has no I/O and no clock.
//!
//! A report is all that its rank knows, so any rank can take over as the coordinator with nothing lost.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::base::{Error, Result};
use crate::control::waits::Excuse;

/// Why a rank will make no more calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Departure {
    /// It has called `shrink`. This alone is not final.
    Shrinking,
    Left,
    Closed,
    Dead,
    Silent,
}

impl Departure {
    pub fn is_death(self) -> bool {
        matches!(self, Self::Dead | Self::Silent)
    }
}

/// A rank's part in one attempt to shrink.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Ballot {
    pub attempt: usize,
    pub exclude: Vec<usize>,
    pub completed: u64,
    /// It has waited for the others until its timeout.
    pub is_overdue: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Decision {
    pub attempt: usize,
    pub survivors: Vec<usize>,
    pub completed: u64,
    /// The unique id of the survivors' communicator, whose rendezvous server is in the coordinator's process.
    pub id: Result<Vec<u8>, Error>,
    pub coordinator: usize,
}

/// From a rank to the coordinator, as its heartbeat and at each change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Report {
    pub rank: usize,
    pub last_call: LastCall,
    /// Whether it has been waiting in that call, and so wants to know the [`Stragglers`].
    pub waits: bool,
    pub ballot: Option<Ballot>,
    /// What it knows that the coordinator may not, if it has not yet told this coordinator.
    pub facts: Option<Facts>,
}

/// The number and the packed signature.
pub(crate) type LastCall = Option<(u64, u64)>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Facts {
    pub fault: Option<Error>,
    pub departures: BTreeMap<usize, Departure>,
    pub decision: Option<Decision>,
    pub excuses: BTreeMap<usize, Excuse>,
    /// For each rank that has dropped its communicator, the puts that it had taken. They travel
    /// with its departure.
    pub receipts: BTreeMap<usize, PutCounts>,
}

/// For each rank on another host, a number of puts.
pub(super) type PutCounts = BTreeMap<usize, u64>;

/// From the coordinator to a rank, likewise.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct News {
    /// Those that it has not yet told this rank.
    pub facts: Option<Facts>,
    pub stragglers: Option<Stragglers>,
}

/// The ranks that have not begun the collective `number`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Stragglers {
    pub number: u64,
    pub ranks: Vec<usize>,
    /// Those of them that have said that they never will.
    pub left: Vec<usize>,
}

impl Facts {
    /// The first final departure of a rank stands. Tells whether this was news.
    pub fn record(&mut self, rank: usize, departure: Departure) -> bool {
        let is_news = self.is_news(rank, departure);
        if is_news {
            self.departures.insert(rank, departure);
        }
        is_news
    }

    fn is_news(&self, rank: usize, departure: Departure) -> bool {
        self.departures
            .get(&rank)
            .is_none_or(|&old| old == Departure::Shrinking && old != departure)
    }

    /// Those of these that would be news to one who knows `known`, if any.
    pub fn beyond(&self, known: &Self) -> Option<Self> {
        let departures = self.departures.iter().map(|(&rank, &departure)| (rank, departure));
        let excuses =
            self.excuses.iter().filter(|(rank, it)| it.version > known.excuse_version(**rank));
        let receipts = self.receipts.iter().filter(|(rank, _)| !known.has_gone(**rank));
        let news = Self {
            receipts: receipts.map(|(&rank, counts)| (rank, counts.clone())).collect(),
            excuses: excuses.map(|(&rank, excuse)| (rank, excuse.clone())).collect(),
            fault: self.fault.as_ref().filter(|_| known.fault.is_none()).cloned(),
            departures: departures
                .filter(|&(rank, departure)| known.is_news(rank, departure))
                .collect(),
            decision: self.decision.as_ref().filter(|_| self.attempt() > known.attempt()).cloned(),
        };
        (news != Self::default()).then_some(news)
    }

    pub fn excuse_version(&self, rank: usize) -> u64 {
        self.excuses.get(&rank).map_or(0, |excuse| excuse.version)
    }

    /// Whether `rank` has gone for good.
    pub fn has_gone(&self, rank: usize) -> bool {
        self.departures.get(&rank).is_some_and(|&departure| departure != Departure::Shrinking)
    }

    /// Takes in what another knows of a job of `size` ranks, and tells whether there was a
    /// new fault, departure or decision.
    pub fn merge(&mut self, other: Self, size: usize) -> bool {
        let before = (self.fault.is_some(), self.attempt());
        self.fault = self.fault.take().or(other.fault);
        if other.decision.as_ref().map(|decision| decision.attempt) > before.1 {
            self.decision = other.decision;
        }
        let mut excuses = other.excuses;
        excuses.retain(|&rank, excuse| rank < size && excuse.version > self.excuse_version(rank));
        self.excuses.extend(excuses);
        self.receipts.extend(other.receipts.into_iter().filter(|&(rank, _)| rank < size));
        let departures = other.departures.into_iter().filter(|&(rank, _)| rank < size);
        let news = departures.filter(|&(rank, departure)| self.record(rank, departure)).count();
        news > 0 || before != (self.fault.is_some(), self.attempt())
    }

    fn attempt(&self) -> Option<usize> {
        self.decision.as_ref().map(|decision| decision.attempt)
    }

    /// The attempt that can be decided now, its survivors, and the last call that they all completed.
    pub fn count_votes(&self, ballots: &[Option<Ballot>]) -> Option<(usize, Vec<usize>, u64)> {
        let given = || ballots.iter().flatten();
        let attempt =
            given().map(|ballot| ballot.attempt).max().filter(|&n| Some(n) > self.attempt())?;
        let mut is_out: Vec<_> = (0..ballots.len()).map(|rank| self.has_gone(rank)).collect();
        let excluded =
            given().flat_map(|ballot| &ballot.exclude).filter(|&&rank| rank < ballots.len());
        excluded.for_each(|&rank| is_out[rank] = true);
        let ballot =
            |rank: usize| ballots[rank].as_ref().filter(|ballot| ballot.attempt == attempt);
        // Whoever an earlier attempt left out stays out.
        let was_in =
            |rank: &usize| self.decision.as_ref().is_none_or(|d| d.survivors.contains(rank));
        let expected = (0..ballots.len()).filter(|&rank| !is_out[rank]).filter(was_in);
        let (present, absent): (Vec<_>, Vec<_>) =
            expected.partition(|&rank| ballot(rank).is_some());
        let is_overdue = given().any(|ballot| ballot.attempt == attempt && ballot.is_overdue);
        let completed = present.iter().filter_map(|&rank| Some(ballot(rank)?.completed)).min();
        (absent.is_empty() || is_overdue).then(|| (attempt, present, completed.unwrap_or(0)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ballot(exclude: &[usize], completed: u64) -> Option<Ballot> {
        Some(Ballot { attempt: 0, exclude: exclude.into(), completed, is_overdue: false })
    }

    #[test]
    fn a_roll_call_waits_for_all_who_are_neither_gone_nor_excluded() {
        let (mut facts, mut ballots) =
            (Facts::default(), vec![ballot(&[3], 9), None, ballot(&[], 8), None]);
        assert_eq!(facts.count_votes(&ballots), None);
        ballots[0].as_mut().unwrap().is_overdue = true;
        assert_eq!(facts.count_votes(&ballots), Some((0, vec![0, 2], 8)));
        ballots = vec![ballot(&[3], 9), None, ballot(&[], 8), ballot(&[], 1)];
        facts.record(1, Departure::Dead);
        assert_eq!(facts.count_votes(&ballots), Some((0, vec![0, 2], 8)));
    }

    #[test]
    fn only_what_is_new_is_passed_on() {
        let (mut facts, mut known) = (Facts::default(), Facts::default());
        facts.departures.extend([
            (0, Departure::Dead),
            (1, Departure::Left),
            (2, Departure::Closed),
        ]);
        known.departures.extend([(0, Departure::Silent), (1, Departure::Shrinking)]);
        let news = facts.beyond(&known).unwrap();
        assert_eq!(Vec::from_iter(news.departures.keys()), [&1, &2]);
        assert!(known.merge(news, 3) && facts.beyond(&known).is_none());
    }

    #[test]
    fn the_first_final_fate_stands() {
        let mut facts = Facts::default();
        let news = [Departure::Shrinking, Departure::Shrinking, Departure::Closed, Departure::Dead]
            .map(|f| facts.record(1, f));
        assert_eq!((news, facts.departures[&1]), ([true, false, true, false], Departure::Closed));
    }
}
