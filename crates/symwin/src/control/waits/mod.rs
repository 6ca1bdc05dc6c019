//! Who waits for whom, across communicators and hosts, and so who is to blame.
//!
//! 1. A rank that has waited for some tens of milliseconds publishes that in its process's
//!    [`Registry`], under its [`Seat`] in the communicator. A call that does not wait costs nothing.
//! 2. A thread of each process [answers](server) queries with a [`report`] of its waits.
//! 3. Whoever needs a verdict [asks](query) the ranks that it waits for, then those that they wait
//!    for, and so on. Nothing central is needed, so it works when the coordinator is the one at fault.
//! 4. A pure function [follows](graph) the waits to their ends, and [`words`] tells what it found.
//!
//! A rank whose wait has failed waits no more, and may soon exit. So it leaves an [`excuse`] in its
//! other communicators, which passes their blame on to the cause of its own fault.

mod excuse;
mod graph;
mod kernel_wait;
mod overview;
mod query;
mod registry;
mod report;
mod seat;
mod server;
mod words;

use std::time::{Duration, Instant};

pub(super) use self::excuse::{Excuse, OwnExcuse};
use self::graph::{Snapshot, Verdict};
pub(crate) use self::kernel_wait::{KernelWait, REPORT_AFTER};
pub use self::overview::{GroupStatus, Overview, RankStatus};
pub(super) use self::query::Query;
use self::query::{Scope, Wanted, gather};
pub(crate) use self::registry::Publication;
pub(super) use self::registry::Registry;
use self::report::{Answer, Wait, WaitKind};
pub(crate) use self::seat::Seat;
pub(super) use self::words::MOST_DETAILED;
use super::blame::{Stall, Subject};
use super::deadline::Limits;
use super::group::LocalGroup;
use crate::base::GlobalRank;
use crate::trace::{Lateness, WaitingTimes, history};

/// A younger wait may be a step of a rank that is making progress, and then holds up nobody.
const SETTLED: Duration = Duration::from_millis(250);
/// How long a process has to answer before it counts as stopped.
const PATIENCE: Duration = Duration::from_millis(1500);
/// As many as a record usually has.
pub(super) const ALL_CALLS: usize = 4096;

/// Finds who holds up a wait for `missing`, by their numbers in the communicator. With none, any
/// rank may end the wait. This asks other processes, and so may take a few seconds.
pub(super) fn investigate(
    limits: &Limits,
    subject: Subject,
    missing: Vec<usize>,
    waited: Duration,
) -> Stall {
    let (Limits { registry, seat, .. }, start) = (limits, Instant::now());
    // A kernel's wait has ended by now, but others that ask must still find it.
    let since = start.checked_sub(waited.max(SETTLED)).unwrap_or(start);
    let publication = registry.publish(seat, subject, since, missing);
    let group = registry.group_at(seat);
    if let (Subject::Call(..), Some(membership)) =
        (subject, group.as_ref().and_then(|it| it.membership.as_ref()))
    {
        membership.await_stragglers();
    }
    let own = publication.report_as_copy();
    // If another rank's verdict has come first, that is the one that all will give.
    let is_moot = || group.as_ref().is_some_and(|group| group.status.has_fault());
    let look = |known: Snapshot| {
        let awaited = own.awaited.iter().filter_map(|awaited| awaited.who.as_ref());
        let first = awaited.map(Into::into).collect();
        let asked = (Scope::Awaited { since: start }, Wanted { group: Some(seat.id), calls: 0 });
        gather(Some(registry), first, asked, known, PATIENCE, is_moot)
    };
    let mut snapshot = look(Snapshot::default());
    if Verdict::of(&snapshot, &[&own]).followed().any(|wait| wait.waited < SETTLED) && !is_moot() {
        std::thread::sleep(SETTLED);
        let (reports, mute) =
            snapshot.answers.into_iter().partition(|(_, it)| matches!(it, Answer::Report(_)));
        snapshot = Snapshot { answers: reports };
        snapshot.update(look(Snapshot { answers: mute }));
    }
    // A rank that has gone meanwhile has left its excuse here.
    let mut own = own.clone();
    for awaited in own.awaited.iter_mut().filter(|it| it.excuse.is_empty()) {
        awaited.excuse.extend(group.iter().flat_map(|it| it.excuse_of(awaited.rank, waited)));
    }
    let verdict = Verdict::of(&snapshot, &[&own]);
    // A rank whose own wait has just failed here looks like a cause. From another host its verdict is
    // still on the way, and comes no later than the news that it has gone.
    if let Some(membership) = group.as_ref().and_then(|it| it.membership.as_ref()) {
        let failed = verdict.may_have_failed(seat.id);
        let is_coming = || failed.iter().any(|rank| !membership.absent().contains(rank));
        symwin_hal::poll_until(PATIENCE, Duration::from_millis(5), || !is_coming() || is_moot());
    }
    Stall {
        subject: own.subject.clone(),
        ranks: verdict.ranks(|who| seat.rank_of(who)),
        causes: verdict.causes().into_iter().cloned().collect(),
        text: seat.words().stall(&verdict, &own, waited),
        details: seat.words().details(&verdict),
        history: group.map(|it| last_calls(&it, &verdict, own.kind)).unwrap_or_default(),
    }
}

/// Those of this rank and of the ranks at fault, as far as the call that waits.
fn last_calls(group: &LocalGroup, verdict: &Verdict<'_>, kind: WaitKind) -> String {
    let seat = &group.limits.seat;
    let end = match kind {
        WaitKind::Collective(Some(number)) => number,
        WaitKind::Collective(None) => return String::new(),
        _ => u64::MAX,
    };
    let others = verdict.at_fault().into_iter().filter(|who| who.key != seat.own.key);
    let others =
        others.filter_map(|who| Some((who, verdict.snapshot.log(who, seat.id)?.calls.clone())));
    let column = |(who, mut calls): (&GlobalRank, Vec<crate::trace::Entry>)| {
        calls.retain(|call| call.number <= end);
        (seat.words().ranks([who]), calls)
    };
    let all = [(&seat.own, group.record.history(ALL_CALLS))].into_iter().chain(others);
    history::side_by_side(&Vec::from_iter(all.take(history::MOST_COLUMNS).map(column)))
}

/// Asks each rank of the communicator for its records, and compares them.
pub(crate) fn lateness(group: &LocalGroup) -> Lateness {
    let Limits { registry, seat, .. } = &group.limits;
    let asked = (Scope::Nobody, Wanted { group: None, calls: 4 * ALL_CALLS });
    let first = seat.roster.iter().map(Into::into).collect();
    let logs =
        gather(Some(registry), first, asked, Snapshot::default(), PATIENCE, || false).take_logs();
    let own = Vec::from_iter(logs.iter().filter(|log| log.group == seat.id));
    Lateness::of(seat.size, &own, &WaitingTimes::of(&logs))
}

impl Wait {
    fn is_settled(&self) -> bool {
        self.waited >= SETTLED
    }
}
