//! Making a working communicator from the ranks that are left.

mod multinode;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::comm::Comm;
use crate::base::{Device, Error, Ranks, Result, invalid};
use crate::control::{ATTEMPTS, Deadline, LocalGroup, Subject, UniqueId};

/// What [`Comm::shrink`] gives. Every survivor gets the same `lost` and `last_completed`.
#[derive(Debug)]
#[non_exhaustive]
pub struct Shrunk {
    /// The survivors, in their old order.
    pub comm: Comm,
    /// The old numbers of the ranks that are not in it.
    pub lost: Vec<usize>,
    /// The number of the last collective that every survivor completed, as [`Comm::calls`] counts.
    pub last_completed: u64,
}

impl Comm {
    /// Called by the survivors alone, after a fault or without one. They agree on who is lost: the
    /// ranks that have died or left, those that any survivor excludes, and those that have not
    /// called this by the timeout.
    ///
    /// This communicator is closed afterwards, unless `exclude` was refused.
    pub fn shrink(&mut self, exclude: &[usize]) -> Result<Shrunk> {
        exclude.iter().try_for_each(|&rank| self.check_rank("excluded rank", rank))?;
        if exclude.contains(&self.rank()) {
            return Err(invalid!(
                "rank {} cannot exclude itself; it should drop the communicator",
                self.rank()
            ));
        }
        self.check_open()?;
        self.backend.refuse_capture("shrink")?;
        let (group, local_ranks) = (self.group.clone(), self.mapped_ranks());
        let excluded = exclude
            .iter()
            .filter(|rank| local_ranks.contains(rank))
            .map(|rank| rank - local_ranks.start)
            .collect();
        let aborts = group.aborts.load(Relaxed);
        group.notice.give();
        group.exclude(excluded);
        let completed = self.backend.quiesce(self.calls, exclude)?;
        self.ended = true;
        group.status.vote().answer(group.rank, 0, excluded, completed);
        // Peers that are still in a call of the old communicator now stop waiting for this rank.
        group.leave();
        let shrunk = match &group.membership {
            Some(membership) => self.shrink_across(membership, exclude, completed, aborts),
            None => self.shrink_on_host(excluded, completed, aborts),
        };
        let shrunk = shrunk?;
        self.backend.shut_out(&shrunk.lost);
        // That needs an idle GPU, so no survivor may make a call before those that share it are done.
        if self.device != Device::Cpu && !shrunk.lost.is_empty() {
            let Comm { bootstrap, group, .. } = &shrunk.comm;
            let met =
                bootstrap.peers(Deadline::new(group, Subject::Apart("shrink"))).confirm(Ok(()));
            let _ = met.map_err(|error| group.fail(error));
        }
        Ok(shrunk)
    }

    fn shrink_on_host(&self, excluded: Ranks, completed: u64, aborts: u64) -> Result<Shrunk> {
        let group = &self.group;
        let attempts = (0..ATTEMPTS).map(|number| {
            group.status.vote().answer(group.rank, number, excluded, completed);
            Arc::new(Attempt { group: group.clone(), number, aborts }).run(self)
        });
        let mut outcomes = attempts.filter_map(Result::transpose);
        let shrunk = outcomes
            .next()
            .unwrap_or_else(|| Err(Error::Aborted("every attempt to shrink failed".into())));
        shrunk.inspect_err(|_| group.status.vote().withdraw(group.rank))
    }
}

struct Attempt {
    group: Arc<LocalGroup>,
    number: usize,
    /// The aborts before the shrink began.
    aborts: u64,
}

impl Attempt {
    /// `None` if it lost a rank on the way, and the rest must try again.
    fn run(self: Arc<Self>, old: &Comm) -> Result<Option<Shrunk>> {
        let (group, vote) = (&*self.group, self.group.status.vote());
        let survivors = self.count_votes()?;
        let Some(rank) = survivors.iter().position(|rank| rank == group.rank) else {
            return Err(Error::Aborted(format!("{survivors} went on without rank {}", group.rank)));
        };
        // The new communicator keeps this check, which does nothing once the attempt is over.
        let attempt = Arc::downgrade(&self);
        let config = old
            .derived_config(survivors.iter())
            .also_interrupt(move || attempt.upgrade().is_some_and(|a| a.is_doomed(survivors)));
        let id = UniqueId::derived(&format!("{:?} shrink {}", group.id, self.number));
        let comm = match Comm::new(&id, rank, survivors.iter().count(), &config) {
            Ok(comm) => comm,
            Err(error) => {
                let again = self.is_doomed(survivors)
                    || !(error.ranks().is_empty() && error.causes().is_empty());
                vote.outcome(self.number, Some(false));
                return if again { Ok(None) } else { Err(error) };
            }
        };
        // Either all survivors keep the new communicator or none does, so the job cannot split in two.
        let succeeded = self.poll(|late| {
            let complete = vote.join(self.number, group.rank) == survivors;
            vote.outcome(
                self.number,
                (complete || late || self.is_doomed(survivors)).then_some(complete),
            )
        })?;
        let lost = (0..group.size).filter(|&rank| !survivors.contains(rank)).collect();
        Ok(succeeded.then(|| Shrunk { comm, lost, last_completed: vote.completed(survivors) }))
    }

    fn count_votes(&self) -> Result<Ranks> {
        let (group, vote) = (&*self.group, self.group.status.vote());
        self.poll(|late| {
            let (absent, present) =
                (self.absent().0 | vote.excluded().0, vote.present(self.number).0);
            if absent >> group.rank & 1 == 1 {
                return Some(Ranks(vote.trying().0 & !absent));
            }
            let settled = (absent | present).trailing_ones() as usize >= group.size;
            vote.survivors(self.number, (settled || late).then_some(Ranks(present & !absent)))
        })
    }

    /// The ranks that will not come. One that shrinks answers before it leaves, so look in the
    /// other order.
    fn absent(&self) -> Ranks {
        let left = self.group.status.left().0;
        Ranks(self.group.dead().0 | left & !self.group.status.vote().trying().0)
    }

    fn is_doomed(&self, survivors: Ranks) -> bool {
        self.absent().0 & survivors.0 != 0
            || self.group.status.vote().outcome(self.number, None) == Some(false)
    }

    /// Asks `decision` until it has one. Its argument says that the timeout has passed.
    fn poll<T>(&self, decision: impl Fn(bool) -> Option<T>) -> Result<T> {
        let (group, vote) = (&*self.group, self.group.status.vote());
        let mut deadline = Deadline::new(group, Subject::Apart("shrink"));
        loop {
            if let Some(decided) = decision(deadline.is_spent()) {
                return Ok(decided);
            }
            check_not_aborted(&self.group, self.aborts)?;
            let settled = Ranks(self.absent().0 | vote.excluded().0 | vote.present(self.number).0);
            deadline.publish((0..group.size).filter(|&rank| !settled.contains(rank)).collect());
            deadline.sleep(Duration::from_millis(20));
        }
    }
}

/// A shrink comes after a fault, so it looks for an abort beyond the `aborts` before it began.
pub(super) fn check_not_aborted(group: &LocalGroup, aborts: u64) -> Result<()> {
    if group.limits.interrupted() || group.aborts.load(Relaxed) != aborts {
        return Err(Error::Aborted("shrink was interrupted or aborted".into()));
    }
    Ok(())
}
