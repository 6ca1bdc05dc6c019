//! Making a working communicator from the ranks that are left.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::blame::Ranks;
use crate::engine::Engine;
use crate::job::Job;
use crate::job::roll::ATTEMPTS;
use crate::{Comm, Config, Error, Result, UniqueId, invalid};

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
        self.engine.refuse_capture("shrink")?;
        let (job, near) = (self.job.clone(), self.mapped_ranks());
        let excluded = exclude
            .iter()
            .filter(|rank| near.contains(rank))
            .map(|rank| rank - near.start)
            .collect();
        let aborts = job.aborts.load(Relaxed);
        job.shun(excluded);
        if let Engine::GpuHosts(engine) = &self.engine {
            engine.bridge.shun(exclude);
        }
        let completed = self.engine.settle(self.calls)?;
        self.ended = true;
        job.board.roll().answer(job.rank, 0, excluded, completed);
        // Peers that are still in a call of the old communicator now stop waiting for this rank.
        job.leave();
        if let Some(world) = &job.world {
            return self.shrink_across(world, exclude, completed, aborts);
        }

        let attempts = (0..ATTEMPTS).map(|number| {
            job.board.roll().answer(job.rank, number, excluded, completed);
            Arc::new(Attempt { job: job.clone(), number, aborts }).run(self.derived_config())
        });
        let mut outcomes = attempts.filter_map(Result::transpose);
        let shrunk = outcomes
            .next()
            .unwrap_or_else(|| Err(Error::Aborted("every attempt to shrink failed".into())));
        shrunk.inspect_err(|_| job.board.roll().withdraw(job.rank))
    }
}

struct Attempt {
    job: Arc<Job>,
    number: usize,
    /// The aborts before the shrink began.
    aborts: u64,
}

impl Attempt {
    /// `None` if it lost a rank on the way, and the rest must try again.
    fn run(self: Arc<Self>, config: Config) -> Result<Option<Shrunk>> {
        let (job, roll) = (&*self.job, self.job.board.roll());
        let survivors = self.call_roll()?;
        let Some(rank) = survivors.iter().position(|rank| rank == job.rank) else {
            return Err(Error::Aborted(format!("{survivors} went on without rank {}", job.rank)));
        };
        // The new communicator keeps this check, which does nothing once the attempt is over.
        let attempt = Arc::downgrade(&self);
        let config = config
            .also_interrupt(move || attempt.upgrade().is_some_and(|a| a.is_doomed(survivors)));
        let id = UniqueId::derived(&format!("{:?} shrink {}", job.id, self.number));
        let comm = match Comm::new(&id, rank, survivors.iter().count(), &config) {
            Ok(comm) => comm,
            Err(error) => {
                let again = self.is_doomed(survivors) || !error.ranks().is_empty();
                roll.outcome(self.number, Some(false));
                return if again { Ok(None) } else { Err(error) };
            }
        };
        // Either all survivors keep the new communicator or none does, so the job cannot split in two.
        let succeeded = self.poll(|late| {
            let complete = roll.join(self.number, job.rank) == survivors;
            roll.outcome(
                self.number,
                (complete || late || self.is_doomed(survivors)).then_some(complete),
            )
        })?;
        let lost = (0..job.size).filter(|&rank| !survivors.contains(rank)).collect();
        Ok(succeeded.then(|| Shrunk { comm, lost, last_completed: roll.completed(survivors) }))
    }

    fn call_roll(&self) -> Result<Ranks> {
        let (job, roll) = (&*self.job, self.job.board.roll());
        self.poll(|late| {
            let (absent, present) =
                (self.absent().0 | roll.excluded().0, roll.present(self.number).0);
            if absent >> job.rank & 1 == 1 {
                return Some(Ranks(roll.trying().0 & !absent));
            }
            let settled = (absent | present).trailing_ones() as usize >= job.size;
            roll.survivors(self.number, (settled || late).then_some(Ranks(present & !absent)))
        })
    }

    /// The ranks that will not come. One that shrinks answers before it leaves, so look in the
    /// other order.
    fn absent(&self) -> Ranks {
        let left = self.job.board.left().0;
        Ranks(self.job.dead().0 | left & !self.job.board.roll().trying().0)
    }

    fn is_doomed(&self, survivors: Ranks) -> bool {
        self.absent().0 & survivors.0 != 0
            || self.job.board.roll().outcome(self.number, None) == Some(false)
    }

    /// Asks `decision` until it has one. Its argument says that the timeout has passed.
    fn poll<T>(&self, decision: impl Fn(bool) -> Option<T>) -> Result<T> {
        let since = Instant::now();
        loop {
            if let Some(decided) = decision(since.elapsed() >= self.job.limits.timeout()) {
                return Ok(decided);
            }
            if self.job.limits.interrupted() || self.job.aborts.load(Relaxed) != self.aborts {
                return Err(Error::Aborted("shrink was interrupted or aborted".into()));
            }
            std::thread::sleep(
                (since.elapsed() / 8).clamp(Duration::from_micros(200), Duration::from_millis(20)),
            );
        }
    }
}
