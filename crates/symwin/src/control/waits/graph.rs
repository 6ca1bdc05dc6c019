//! The one function that follows waits to their first cause. It has no I/O and no clock.
//!
//! A rank that waits is held up by those that it waits for. So the causes are the *ends*: the ranks
//! that are waited for and wait for nobody, and the cycles that lead nowhere else.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::report::{Answer, Awaited, Place, Report, Wait, WaitKind};
use crate::base::{GlobalRank, RankKey};
use crate::control::group::CommId;
use crate::trace::Log;

type Keys = BTreeSet<RankKey>;

/// What some processes have answered, by `RankKey::process`.
#[derive(Default)]
pub(super) struct Snapshot {
    pub answers: BTreeMap<u64, Answer>,
}

impl Snapshot {
    fn report(&self, who: &GlobalRank) -> Option<&Report> {
        match self.answers.get(&who.key.process)? {
            Answer::Report(report) => Some(report),
            _ => None,
        }
    }

    pub fn waits_of(&self, who: &GlobalRank) -> impl Iterator<Item = &Wait> {
        let (waits, key) = (self.report(who).into_iter().flat_map(|report| &report.waits), who.key);
        waits.filter(move |wait| wait.waiter.key == key)
    }

    fn places_of(&self, who: &GlobalRank) -> impl Iterator<Item = &Place> {
        let (places, key) = (self.report(who).into_iter().flat_map(|it| &it.places), who.key);
        places.filter(move |place| place.who.key == key)
    }

    pub fn place(&self, who: &GlobalRank, group: CommId) -> Option<&Place> {
        self.places_of(who).find(|place| place.group == group)
    }

    pub fn log(&self, who: &GlobalRank, group: CommId) -> Option<&Log> {
        self.report(who)?.logs.iter().find(|log| (log.who.key, log.group) == (who.key, group))
    }

    /// Takes all logs out, on one clock.
    pub fn take_logs(&mut self) -> Vec<Log> {
        let mut logs = Vec::new();
        for answer in self.answers.values_mut() {
            if let Answer::Report(report) = answer {
                logs.append(&mut report.logs);
            }
        }
        Log::align(&mut logs);
        logs
    }

    /// Takes in a `later` look. A report whose waits had settled stays, since its rank may have
    /// failed and gone by now.
    pub fn update(&mut self, mut later: Self) {
        later.answers.retain(|process, _| {
            !matches!(self.answers.get(process), Some(Answer::Report(Report { waits, .. }))
                if !waits.is_empty() && waits.iter().all(Wait::is_settled))
        });
        self.answers.extend(later.answers);
    }
}

/// One rank's wait for another.
#[derive(Clone, Copy)]
pub(super) struct Edge<'a> {
    pub wait: &'a Wait,
    pub awaited: &'a Awaited,
    pub to: &'a GlobalRank,
}

fn edges(wait: &Wait) -> impl Iterator<Item = Edge<'_>> {
    wait.awaited
        .iter()
        .filter_map(move |awaited| Some(Edge { wait, awaited, to: awaited.who.as_ref()? }))
}

pub(super) struct Verdict<'a> {
    pub snapshot: &'a Snapshot,
    roots: Vec<&'a Wait>,
    /// For each rank that is waited for, the last step of a shortest way to it.
    reached: BTreeMap<RankKey, Edge<'a>>,
    /// The ranks that hold up the waits, and wait for nobody.
    pub ends: Vec<Edge<'a>>,
    /// In their place, where only a wait for any one rank leads to them, and to more than one.
    pub suspects: Vec<Edge<'a>>,
    /// The ranks that wait for each other, and for no other.
    pub cycle: Vec<Edge<'a>>,
}

impl<'a> Verdict<'a> {
    /// Follows `roots`, which are waits in one communicator.
    pub fn of(snapshot: &'a Snapshot, roots: &[&'a Wait]) -> Self {
        let next = |who| snapshot.waits_of(who).flat_map(edges);
        let reach = |follows: fn(&Edge<'_>) -> bool| {
            let mut queue: VecDeque<_> =
                roots.iter().copied().flat_map(edges).filter(follows).collect();
            let mut reached = BTreeMap::new();
            while let Some(edge) = queue.pop_front() {
                reached.entry(edge.to.key).or_insert_with(|| {
                    queue.extend(next(edge.to).filter(follows));
                    edge
                });
            }
            reached
        };
        let (certain, mut reached) = (reach(|edge| !edge.wait.needs_any), reach(|_| true));
        reached.extend(&certain);
        let all_ends = reached.values().copied().filter(|edge| next(edge.to).next().is_none());
        let (ends, suspects) = all_ends.partition(|edge| certain.contains_key(&edge.to.key));
        let graph =
            reached.iter().map(|(&key, edge)| (key, next(edge.to).map(|it| it.to.key).collect()));
        let cycle = closed_cycles(&graph.collect()).iter().map(|key| reached[key]).collect();
        let mut verdict = Self { snapshot, roots: roots.into(), reached, ends, suspects, cycle };
        verdict.narrow_suspects();
        verdict
    }

    /// A rank that is known to hold others up is taken for the cause, then one that does not answer.
    fn narrow_suspects(&mut self) {
        let mut suspects = std::mem::take(&mut self.suspects);
        if !self.ends.is_empty() || !self.cycle.is_empty() {
            return;
        }
        let is_marked = |edge: &Edge<'a>| {
            self.snapshot.report(edge.to).is_none() || !self.excuse(*edge).is_empty()
        };
        if suspects.len() == 1 || suspects.iter().any(is_marked) {
            let only = suspects.len() == 1;
            suspects.retain(|edge| only || is_marked(edge));
            self.ends = suspects;
        } else {
            self.suspects = suspects;
        }
    }

    /// The causes of a fault that an end has met, which are the reason that it does not go on.
    pub fn excuse(&self, Edge { wait, awaited, to }: Edge<'a>) -> &'a [GlobalRank] {
        if let Some(place) = self.snapshot.place(to, wait.group) {
            return &place.excuse;
        }
        // It has left that communicator, whose heartbeat may not have passed the excuse on.
        let elsewhere = self.snapshot.places_of(to).map(|place| &place.excuse);
        [&awaited.excuse]
            .into_iter()
            .chain(elsewhere)
            .find(|it| !it.is_empty())
            .map_or(&[], |it| it)
    }

    /// The ends with no excuse that have met a fault in `group`, or have left it, as after one.
    pub fn may_have_failed(&self, group: CommId) -> Vec<usize> {
        let ends = self.ends.iter().filter(|end| end.wait.group == group);
        let failed = ends.filter(|&&end| {
            let has_failed = match self.snapshot.answers.get(&end.to.key.process) {
                Some(Answer::Report(_)) => {
                    self.snapshot.place(end.to, group).is_none_or(|place| place.fault.is_some())
                }
                answer => matches!(answer, Some(Answer::Gone)),
            };
            has_failed && self.excuse(end).is_empty()
        });
        failed.map(|end| end.awaited.rank).collect()
    }

    fn behind(&self, end: Edge<'a>) -> &'a [GlobalRank] {
        Some(self.excuse(end))
            .filter(|causes| !causes.is_empty())
            .unwrap_or(std::slice::from_ref(end.to))
    }

    /// The first causes, in the order of their ranks.
    pub fn causes(&self) -> Vec<&'a GlobalRank> {
        let ends = self.ends.iter().flat_map(|&end| self.behind(end));
        let all = ends.chain(self.cycle.iter().map(|edge| edge.to));
        BTreeMap::from_iter(all.map(|who| ((who.rank, who.key), who))).into_values().collect()
    }

    /// The causes that a shrink must go on without.
    ///
    /// A cycle of a collective and a message, or through several communicators, means that a rank has
    /// strayed from the others. Of such a cycle, only the ranks that the roots miss are at fault, and
    /// a collective has the first say.
    pub fn at_fault(&self) -> Vec<&'a GlobalRank> {
        let is_collective = |wait: &Wait| matches!(wait.kind, WaitKind::Collective(_));
        let has_collective = self.roots.iter().any(|wait| is_collective(wait));
        let roots = self.roots.iter().copied().filter(|wait| is_collective(wait) == has_collective);
        let missed = Keys::from_iter(roots.flat_map(edges).map(|edge| edge.to.key));
        let waits = self.cycle.iter().flat_map(|edge| self.snapshot.waits_of(edge.to));
        let is_mixed = BTreeSet::from_iter(waits.map(|it| (it.group, is_collective(it)))).len() > 1;
        let cycle = Keys::from_iter(self.cycle.iter().map(|edge| edge.to.key));
        let mut causes = self.causes();
        if is_mixed && !cycle.is_disjoint(&missed) {
            causes.retain(|who| missed.contains(&who.key) || !cycle.contains(&who.key));
        }
        causes
    }

    /// Those of them that are in the communicator, by their `number` in it.
    pub fn ranks(&self, number: impl Fn(&GlobalRank) -> Option<usize>) -> Vec<usize> {
        let known = self.at_fault().into_iter().filter_map(number);
        BTreeSet::from_iter(known.chain(self.strangers())).into_iter().collect()
    }

    /// The ranks that the roots wait for and have never met.
    pub fn strangers(&self) -> BTreeSet<usize> {
        let awaited = self.roots.iter().flat_map(|wait| &wait.awaited);
        awaited.filter(|it| it.who.is_none()).map(|it| it.rank).collect()
    }

    /// The waits of the ranks that the roots lead to.
    pub fn followed(&self) -> impl Iterator<Item = &'a Wait> {
        self.reached.values().flat_map(|edge| self.snapshot.waits_of(edge.to))
    }

    /// The waits of the ranks that the roots need directly.
    pub fn missed(&self) -> impl Iterator<Item = &'a Wait> {
        let direct = self.roots.iter().copied().filter(|wait| !wait.needs_any).flat_map(edges);
        direct.flat_map(|edge| self.snapshot.waits_of(edge.to))
    }

    /// The steps from a root to `end`, without the root's own.
    pub fn way_to(&self, end: Edge<'a>) -> Vec<Edge<'a>> {
        let is_root =
            |edge: &Edge<'a>| self.roots.iter().any(|&root| std::ptr::eq(root, edge.wait));
        let back = std::iter::successors(Some(end), |edge| {
            self.reached.get(&edge.wait.waiter.key).copied()
        });
        let mut way: Vec<_> =
            back.take(self.reached.len()).take_while(|edge| !is_root(edge)).collect();
        way.reverse();
        way
    }
}

/// The nodes of each strongly connected component that has edges, and none that leave it.
fn closed_cycles(forward: &BTreeMap<RankKey, Keys>) -> Keys {
    let mut backward = BTreeMap::<_, Keys>::new();
    for (&from, targets) in forward {
        targets.iter().for_each(|&to| _ = backward.entry(to).or_default().insert(from));
    }
    let reach = |graph: &BTreeMap<RankKey, Keys>, mut next: Vec<RankKey>| {
        let mut reached = Keys::new();
        while let Some(key) = next.pop() {
            next.extend(graph.get(&key).filter(|_| !reached.contains(&key)).into_iter().flatten());
            reached.insert(key);
        }
        reached
    };
    let ends = forward.iter().filter(|(_, targets)| targets.is_empty()).map(|(&key, _)| key);
    let (mut done, mut cycles) = (reach(&backward, ends.collect()), Keys::new());
    for &key in forward.keys() {
        if !done.contains(&key) {
            let (ahead, behind) = (reach(forward, vec![key]), reach(&backward, vec![key]));
            if ahead.is_subset(&behind) {
                cycles.extend(ahead);
            }
            done.extend(behind);
        }
    }
    cycles
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn who(rank: usize) -> GlobalRank {
        GlobalRank::new(
            rank,
            "host".into(),
            1,
            RankKey { process: rank as u64, network: 0, thread: 0 },
        )
    }

    fn wait(waiter: usize, awaited: &[usize], needs_any: bool) -> Wait {
        let awaited = awaited.iter().map(|&rank| Awaited {
            rank,
            who: Some(who(rank)),
            last_call: None,
            excuse: Vec::new(),
        });
        Wait {
            waiter: who(waiter),
            group: [0; 16],
            group_name: None,
            kind: WaitKind::Messages,
            subject: String::new(),
            waited: Duration::ZERO,
            awaited: awaited.collect(),
            needs_any,
        }
    }

    /// The causes for the first wait, among `size` ranks that all answer.
    fn causes(size: usize, waits: &[Wait]) -> Vec<usize> {
        let report = |rank| {
            let waits = waits.iter().filter(|wait| wait.waiter.rank == rank).cloned().collect();
            (rank as u64, Answer::Report(Report { waits, ..Report::default() }))
        };
        let snapshot = Snapshot { answers: (0..size).map(report).collect() };
        Verdict::of(&snapshot, &[&waits[0]]).causes().iter().map(|who| who.rank).collect()
    }

    #[test]
    fn a_wait_for_any_rank_blames_one_only_if_no_other_could_end_it() {
        assert!(causes(3, &[wait(0, &[1, 2], true)]).is_empty());
        assert_eq!(causes(3, &[wait(0, &[1, 2], true), wait(1, &[2], false)]), [2]);
        assert_eq!(causes(4, &[wait(0, &[1, 2], false), wait(1, &[0, 2, 3], true)]), [2]);
    }

    #[test]
    fn a_rank_that_has_failed_passes_the_blame_on() {
        let mut first = wait(0, &[1], false);
        first.awaited[0].excuse = vec![who(2)];
        assert_eq!(causes(3, &[first]), [2]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        /// A rank is a cause if it is reached, and if all that it leads to leads back to it.
        #[test]
        fn the_causes_are_those_of_the_transitive_closure(
            first in prop::collection::vec(0..8usize, 1..3),
            rest in prop::collection::vec(prop::collection::vec(0..8usize, 0..3), 7),
        ) {
            let all = [vec![first], rest].concat();
            let mut leads: Vec<u8> = all.iter().map(|to| to.iter().fold(0, |set, to| set | 1 << to)).collect();
            let has = |set: u8, rank: usize| set >> rank & 1 == 1;
            for (by, from) in (0..8).flat_map(|by| (0..8).map(move |from| (by, from))) {
                leads[from] |= if has(leads[from], by) { leads[by] } else { 0 };
            }
            let is_closed = |rank: usize| (0..8).all(|to| !has(leads[rank], to) || has(leads[to], rank));
            let expected: Vec<_> = (0..8).filter(|&rank| has(leads[0], rank) && is_closed(rank)).collect();
            let waits: Vec<_> = all.iter().enumerate().map(|(rank, to)| wait(rank, to, false)).collect();
            prop_assert_eq!(causes(8, &waits), expected);
        }
    }
}
