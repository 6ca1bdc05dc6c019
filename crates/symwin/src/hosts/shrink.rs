//! Shrinking on several hosts. Each survivor answers the hub, which decides who is left.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::World;
use super::control::{Answer, Decision};
use crate::blame::listed;
use crate::job::TICK;
use crate::job::roll::ATTEMPTS;
use crate::{Comm, Error, Result, Shrunk, UniqueId};

impl Comm {
    /// `aborts` counts those before the shrink began.
    pub(crate) fn shrink_across(
        &self,
        world: &Arc<World>,
        exclude: &[usize],
        completed: u64,
        aborts: u64,
    ) -> Result<Shrunk> {
        let mut attempt = 0;
        while attempt < ATTEMPTS {
            let answer = Answer { attempt, exclude: exclude.into(), completed, is_tired: false };
            let Decision { attempt: decided, survivors, completed, id, hub } =
                self.call_roll(world, answer, aborts)?;
            let Some(rank) = survivors.iter().position(|&rank| rank == world.rank) else {
                return Err(Error::Aborted(format!(
                    "{} went on without rank {}",
                    listed(&survivors),
                    world.rank
                )));
            };
            let needed = Arc::new((world.clone(), survivors.clone()));
            let watch = Arc::downgrade(&needed);
            // The new communicator keeps this check, which does nothing once the attempt is over.
            // A hub that is left out drops the old one, and so may a survivor that has made the new.
            // Neither is a reason to stop: some would then keep what the others have given up.
            let is_doomed = move || {
                watch.upgrade().is_some_and(|needed| {
                    let (world, survivors) = &*needed;
                    world.dead().iter().any(|rank| *rank == hub || survivors.contains(rank))
                })
            };
            let config = self.derived_config();
            let mut watching = config.clone().also_interrupt(is_doomed.clone());
            watching.lobby_was_open = true;
            match Self::new(&UniqueId::from_bytes(&id?)?, rank, survivors.len(), &watching) {
                Ok(comm) => {
                    let lost = (0..world.size).filter(|rank| !survivors.contains(rank)).collect();
                    return Ok(Shrunk {
                        comm: Self { config, ..comm },
                        lost,
                        last_completed: completed,
                    });
                }
                Err(Error::PeerLost { .. } | Error::Timeout { .. }) => {}
                Err(error) if !is_doomed() => return Err(error),
                Err(_) => {}
            }
            attempt = decided + 1;
        }
        Err(Error::Aborted("every attempt to shrink failed".into()))
    }

    fn call_roll(&self, world: &World, mut answer: Answer, aborts: u64) -> Result<Decision> {
        let (limits, since) = (&self.job.limits, Instant::now());
        loop {
            answer.is_tired = since.elapsed() >= limits.timeout();
            world.answer(answer.clone());
            if let Some(decision) = world.decision(answer.attempt, TICK) {
                return Ok(decision);
            }
            if limits.interrupted() || self.job.aborts.load(Relaxed) != aborts {
                return Err(Error::Aborted("shrink was interrupted or aborted".into()));
            }
            // A hub that is silent is replaced in that time.
            let most = limits.timeout().saturating_add(3 * world.host_timeout);
            if world.is_given_up() || since.elapsed() >= most {
                return Err(Error::Aborted(format!(
                    "rank {} is cut off from the others",
                    world.rank
                )));
            }
        }
    }
}
