//! A verdict in sentences. They give each rank by its number in the whole job.

use std::time::Duration;

use super::graph::{Edge, Verdict};
use super::report::{Answer, Wait, WaitKind};
use crate::base::{GlobalRank, listed};
use crate::control::blame::Subject;
use crate::control::group::CommId;

/// The most ranks of which a message says more than the number, and the most steps to each.
pub(in crate::control) const MOST_DETAILED: usize = 8;

/// How to speak to the ranks of one communicator.
pub(in crate::control) struct Words<'a> {
    group: CommId,
    roster: &'a [GlobalRank],
    /// Whether its ranks have the same numbers in the job.
    pub is_global: bool,
}

pub(super) fn capitalized(mut text: String) -> String {
    if let Some(first) = text.get_mut(..1) {
        first.make_ascii_uppercase();
    }
    text
}

impl<'a> Words<'a> {
    pub fn new(group: CommId, roster: &'a [GlobalRank]) -> Self {
        Self {
            group,
            roster,
            is_global: roster.iter().enumerate().all(|(rank, who)| who.rank == rank),
        }
    }

    /// "rank 1", or "global ranks 2, 5" where a number might be taken for one in the communicator.
    pub fn ranks<'b>(&self, ranks: impl IntoIterator<Item = &'b GlobalRank>) -> String {
        let ranks = Vec::from_iter(ranks);
        let is_member =
            |who: &&GlobalRank| self.roster.get(who.rank).is_some_and(|it| it.key == who.key);
        let is_plain = self.is_global && ranks.iter().all(is_member);
        let mut numbers: Vec<_> = ranks.iter().map(|who| who.rank).collect();
        numbers.sort_unstable();
        numbers.dedup();
        format!("{}{}", if is_plain { "" } else { "global " }, listed(&numbers))
    }

    fn subject(&self, who: &GlobalRank) -> String {
        capitalized(self.ranks([who]))
    }

    /// Where to find each of them. Like all that follow, it begins with the last sentence's full stop.
    pub fn whereabouts<'b>(&self, ranks: impl IntoIterator<Item = &'b GlobalRank>) -> String {
        let sentence = |who: &GlobalRank| {
            format!(". {} is process {} on {}", self.subject(who), who.pid, who.host)
        };
        ranks.into_iter().take(MOST_DETAILED).map(sentence).collect()
    }

    /// The same after a message that has given `ranks` by their numbers in the communicator.
    pub fn translation(&self, ranks: &[usize]) -> String {
        let members = ranks.iter().filter_map(|&rank| Some((rank, self.roster.get(rank)?)));
        if self.is_global {
            return self.whereabouts(members.map(|(_, who)| who));
        }
        let sentence = |(number, GlobalRank { rank, pid, host, .. }): (usize, &GlobalRank)| {
            format!(
                ". Rank {number} of this communicator is global rank {rank}, process {pid} on {host}"
            )
        };
        members.take(MOST_DETAILED).map(sentence).collect()
    }

    pub fn excuse(&self, who: &GlobalRank, causes: &[GlobalRank]) -> String {
        format!(". {} has had an error because of {}", self.subject(who), self.ranks(causes))
    }

    /// As in "after 2.0 s of waiting for rank 1", with all that explains it.
    pub(super) fn stall(&self, verdict: &Verdict<'_>, own: &Wait, waited: Duration) -> String {
        let head = match own.kind {
            WaitKind::Signal(wanted, seen) => {
                format!(
                    ": {} wants the count {wanted}, and has seen {seen}",
                    self.ranks([&own.waiter])
                )
            }
            WaitKind::Collective(_) if own.awaited.is_empty() => {
                ", although every rank has begun it".into()
            }
            _ => format!(" of waiting for {}", self.awaited(verdict)),
        };
        format!("after {:.1} s{head}{}", waited.as_secs_f64(), self.details(verdict))
    }

    /// Whom the waits are for, in the end.
    pub(super) fn awaited(&self, verdict: &Verdict<'_>) -> String {
        let (causes, strangers) = (verdict.at_fault(), Vec::from_iter(verdict.strangers()));
        match (causes.is_empty(), strangers.is_empty()) {
            (true, true) => "another rank".into(),
            (true, false) => listed(&strangers),
            (false, true) => self.ranks(causes),
            (false, false) => format!("{}, and {}", listed(&strangers), self.ranks(causes)),
        }
    }

    pub(super) fn details(&self, verdict: &Verdict<'_>) -> String {
        let mut sentences = Vec::new();
        let step = |edge: &Edge<'_>| self.waits(edge.wait);
        for &end in verdict.ends.iter().take(MOST_DETAILED) {
            let way = verdict.way_to(end);
            sentences.extend(way[way.len().saturating_sub(MOST_DETAILED)..].iter().map(step));
            sentences.push(self.state(verdict, end));
        }
        // Those that are missed as well, and only wait.
        for wait in verdict.missed().filter(|_| !verdict.ends.is_empty()).take(MOST_DETAILED) {
            sentences.push(self.waits(wait));
        }
        if let Some(&first) = verdict.suspects.first() {
            sentences.extend(verdict.way_to(first).iter().take(MOST_DETAILED).map(step));
            let idle = self.ranks(verdict.suspects.iter().map(|edge| edge.to));
            sentences
                .push(format!(". Any one of {idle} may be the cause, since they wait for nobody"));
        }
        if !verdict.cycle.is_empty() {
            let mut cycle: Vec<_> = verdict.cycle.iter().map(|edge| edge.to).collect();
            cycle.sort_by_key(|who| who.rank);
            sentences
                .push(format!(". The waits of {} form a cycle", self.ranks(cycle.iter().copied())));
            for wait in
                cycle.iter().take(MOST_DETAILED).flat_map(|who| verdict.snapshot.waits_of(who))
            {
                sentences.push(self.waits(wait));
            }
        }
        let mut said = std::collections::BTreeSet::new();
        sentences.retain(|sentence| said.insert(sentence.clone()));
        sentences.concat() + &self.whereabouts(verdict.at_fault())
    }

    /// The communicator of a wait, unless it is this one.
    fn elsewhere(&self, wait: &Wait) -> String {
        match &wait.group_name {
            _ if wait.group == self.group => String::new(),
            Some(name) => format!(" ({name})"),
            None => " (another communicator)".into(),
        }
    }

    fn waits(&self, wait: &Wait) -> String {
        let awaited = wait.awaited.iter().flat_map(|it| &it.who);
        let (waiter, place) = (self.subject(&wait.waiter), self.elsewhere(wait));
        let whom = match wait.needs_any {
            true => "any rank".into(),
            false if wait.awaited.is_empty() => "a rank that it cannot name".into(),
            false => self.ranks(awaited),
        };
        match wait.kind {
            WaitKind::Messages => {
                format!(". {waiter} waits in a send or receive with {whom}{place}")
            }
            WaitKind::Signal(wanted, seen) => {
                format!(
                    ". {waiter} waits for a signal: it wants the count {wanted}, and has seen {seen}{place}"
                )
            }
            _ => format!(". {waiter} waits in {}{place} for {whom}", wait.subject),
        }
    }

    /// What a rank that waits for nobody is doing.
    fn state(&self, verdict: &Verdict<'_>, end: Edge<'_>) -> String {
        let (Edge { wait, awaited, to }, snapshot) = (end, verdict.snapshot);
        let (who, excuse) = (self.subject(to), verdict.excuse(end));
        if !excuse.is_empty() {
            return self.excuse(to, excuse);
        }
        let health = match (snapshot.answers.get(&to.key.process), snapshot.waits_of(to).next()) {
            (Some(Answer::Stopped), _) => format!(". {who} is stopped"),
            (Some(Answer::Silent), _) => {
                format!(". {who} does not answer, so it is stopped or cut off")
            }
            (Some(Answer::Gone), _) => format!(". {who} has ended or left"),
            (_, Some(own)) => format!(". {who} is in {}{}", own.subject, self.elsewhere(own)),
            _ => String::new(),
        };
        let last_call =
            snapshot.place(to, wait.group).map(|place| place.last_call).or(awaited.last_call);
        let call = |(number, signature)| Subject::Call(number, signature);
        health
            + &match (wait.kind, last_call) {
                (WaitKind::Collective(Some(number)), Some(Some(last))) if last.0 >= number => {
                    format!(". {who} has begun {}, and is stuck or stopped", wait.subject)
                }
                (WaitKind::Collective(Some(_)), Some(Some(last))) => {
                    format!(
                        ". {who} is still before {}; its last call was {}",
                        wait.subject,
                        call(last)
                    )
                }
                (WaitKind::Collective(Some(_)), Some(None)) => {
                    format!(". {who} has made no call yet")
                }
                (WaitKind::Messages | WaitKind::Signal(..), Some(Some(last))) => {
                    format!(". {who}'s last collective was {}", call(last))
                }
                _ => String::new(),
            }
    }
}
