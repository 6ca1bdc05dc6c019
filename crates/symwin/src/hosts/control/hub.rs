//! What the hub makes of the ranks' reports. This has no I/O and no clock.
//!
//! A report is all that its rank knows, so any rank can take over as the hub with nothing lost.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::Error;

/// Why a rank will make no more calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Fate {
    /// It has called `shrink`. This alone is not final.
    Shrinking,
    Left,
    Closed,
    Dead,
    Silent,
}

impl Fate {
    pub fn is_death(self) -> bool {
        matches!(self, Self::Dead | Self::Silent)
    }
}

/// A rank's part in one attempt to shrink.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Answer {
    pub attempt: usize,
    pub exclude: Vec<usize>,
    pub completed: u64,
    /// It has waited for the others until its timeout.
    pub is_tired: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Decision {
    pub attempt: usize,
    pub survivors: Vec<usize>,
    pub completed: u64,
    /// The unique id of the survivors' communicator, whose lobby is in the hub's process.
    pub id: Result<Vec<u8>, Error>,
    pub hub: usize,
}

/// From a rank to the hub, as its heartbeat and at each change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Report {
    pub rank: usize,
    pub last_call: LastCall,
    /// The ranks for which it has been waiting in a send or receive.
    pub awaited: Vec<usize>,
    pub answer: Option<Answer>,
    /// Counts its requests for a [`Survey`].
    pub asks: u64,
    /// What it knows that the hub may not, if it has not yet told this hub.
    pub facts: Option<Facts>,
}

/// The number and the packed signature.
pub(crate) type LastCall = Option<(u64, u64)>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Facts {
    pub fault: Option<Error>,
    pub fates: BTreeMap<usize, Fate>,
    pub decision: Option<Decision>,
}

/// From the hub to a rank, likewise.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct News {
    /// Those that it has not yet told this rank.
    pub facts: Option<Facts>,
    pub survey: Option<(u64, Survey)>,
}

/// What every rank last reported.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Survey {
    pub last_calls: Vec<LastCall>,
    pub awaited: BTreeMap<usize, Vec<usize>>,
}

impl Survey {
    /// The ranks that hold up `missing`, which may only be waiting for messages themselves. Where
    /// they wait in a circle, it is `missing`.
    pub fn causes(&self, waiter: usize, missing: Vec<usize>) -> Vec<usize> {
        let (mut reached, mut next) = (BTreeSet::from([waiter]), missing.clone());
        while let Some(rank) = next.pop() {
            if rank < self.last_calls.len() && reached.insert(rank) {
                next.extend(self.awaited.get(&rank).into_iter().flatten());
            }
        }
        reached.retain(|rank| *rank != waiter && !self.awaited.contains_key(rank));
        if reached.is_empty() { missing } else { reached.into_iter().collect() }
    }
}

impl Facts {
    /// The first final fate of a rank stands. Tells whether this was news.
    pub fn befall(&mut self, rank: usize, fate: Fate) -> bool {
        let is_news = self.is_news(rank, fate);
        if is_news {
            self.fates.insert(rank, fate);
        }
        is_news
    }

    fn is_news(&self, rank: usize, fate: Fate) -> bool {
        self.fates.get(&rank).is_none_or(|&old| old == Fate::Shrinking && old != fate)
    }

    /// Those of these that would be news to one who knows `known`, if any.
    pub fn beyond(&self, known: &Self) -> Option<Self> {
        let fates = self.fates.iter().map(|(&rank, &fate)| (rank, fate));
        let news = Self {
            fault: self.fault.as_ref().filter(|_| known.fault.is_none()).cloned(),
            fates: fates.filter(|&(rank, fate)| known.is_news(rank, fate)).collect(),
            decision: self.decision.as_ref().filter(|_| self.attempt() > known.attempt()).cloned(),
        };
        (news != Self::default()).then_some(news)
    }

    /// Whether `rank` has gone for good.
    pub fn has_gone(&self, rank: usize) -> bool {
        self.fates.get(&rank).is_some_and(|&fate| fate != Fate::Shrinking)
    }

    /// Takes in what another knows of a job of `size` ranks, and tells whether any was news.
    pub fn merge(&mut self, other: Self, size: usize) -> bool {
        let before = (self.fault.is_some(), self.attempt());
        self.fault = self.fault.take().or(other.fault);
        if other.decision.as_ref().map(|decision| decision.attempt) > before.1 {
            self.decision = other.decision;
        }
        let fates = other.fates.into_iter().filter(|&(rank, _)| rank < size);
        let news = fates.filter(|&(rank, fate)| self.befall(rank, fate)).count();
        news > 0 || before != (self.fault.is_some(), self.attempt())
    }

    fn attempt(&self) -> Option<usize> {
        self.decision.as_ref().map(|decision| decision.attempt)
    }

    /// The attempt that can be decided now, its survivors, and the last call that they all completed.
    pub fn call_roll(&self, answers: &[Option<Answer>]) -> Option<(usize, Vec<usize>, u64)> {
        let given = || answers.iter().flatten();
        let attempt =
            given().map(|answer| answer.attempt).max().filter(|&n| Some(n) > self.attempt())?;
        let mut is_out: Vec<_> = (0..answers.len()).map(|rank| self.has_gone(rank)).collect();
        let excluded =
            given().flat_map(|answer| &answer.exclude).filter(|&&rank| rank < answers.len());
        excluded.for_each(|&rank| is_out[rank] = true);
        let answer =
            |rank: usize| answers[rank].as_ref().filter(|answer| answer.attempt == attempt);
        // Whoever an earlier attempt left out stays out.
        let was_in =
            |rank: &usize| self.decision.as_ref().is_none_or(|d| d.survivors.contains(rank));
        let expected = (0..answers.len()).filter(|&rank| !is_out[rank]).filter(was_in);
        let (present, absent): (Vec<_>, Vec<_>) =
            expected.partition(|&rank| answer(rank).is_some());
        let is_tired = given().any(|answer| answer.attempt == attempt && answer.is_tired);
        let completed = present.iter().filter_map(|&rank| Some(answer(rank)?.completed)).min();
        (absent.is_empty() || is_tired).then(|| (attempt, present, completed.unwrap_or(0)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answer(exclude: &[usize], completed: u64) -> Option<Answer> {
        Some(Answer { attempt: 0, exclude: exclude.into(), completed, is_tired: false })
    }

    #[test]
    fn a_roll_call_waits_for_all_who_are_neither_gone_nor_excluded() {
        let (mut facts, mut answers) =
            (Facts::default(), vec![answer(&[3], 9), None, answer(&[], 8), None]);
        assert_eq!(facts.call_roll(&answers), None);
        answers[0].as_mut().unwrap().is_tired = true;
        assert_eq!(facts.call_roll(&answers), Some((0, vec![0, 2], 8)));
        answers = vec![answer(&[3], 9), None, answer(&[], 8), answer(&[], 1)];
        facts.befall(1, Fate::Dead);
        assert_eq!(facts.call_roll(&answers), Some((0, vec![0, 2], 8)));
    }

    #[test]
    fn only_what_is_new_is_passed_on() {
        let (mut facts, mut known) = (Facts::default(), Facts::default());
        facts.fates.extend([(0, Fate::Dead), (1, Fate::Left), (2, Fate::Closed)]);
        known.fates.extend([(0, Fate::Silent), (1, Fate::Shrinking)]);
        let news = facts.beyond(&known).unwrap();
        assert_eq!(Vec::from_iter(news.fates.keys()), [&1, &2]);
        assert!(known.merge(news, 3) && facts.beyond(&known).is_none());
    }

    #[test]
    fn a_chain_of_waits_is_blamed_on_its_end_and_a_circle_on_the_peer() {
        let awaited = [(1, vec![2, 99]), (2, vec![0, 3]), (4, vec![5]), (5, vec![0])].into();
        let survey = Survey { last_calls: vec![None; 6], awaited };
        assert_eq!([survey.causes(0, vec![1]), survey.causes(0, vec![4])], [[3], [4]]);
    }

    #[test]
    fn the_first_final_fate_stands() {
        let mut facts = Facts::default();
        let news = [Fate::Shrinking, Fate::Shrinking, Fate::Closed, Fate::Dead]
            .map(|f| facts.befall(1, f));
        assert_eq!((news, facts.fates[&1]), ([true, false, true, false], Fate::Closed));
    }
}
