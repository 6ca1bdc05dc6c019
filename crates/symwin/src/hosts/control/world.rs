//! What one rank knows of the ranks on other hosts. Its relay and its caller share it.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};

use super::hub::{Answer, Decision, Facts, Fate, Report, Survey};
use crate::job::Subject;
use crate::signature::Signature;
use crate::{Error, Result, lock};

/// Data and news take different ways. So what a rank sent before it died, or its reason for going,
/// gets this long to arrive. A death must be reported within a second.
pub(crate) const GRACE: Duration = Duration::from_millis(400);
/// The same for a rank that left of its own accord. There is no hurry then, and a short time would
/// fail a sound job on a busy host.
const LONG_GRACE: Duration = Duration::from_secs(2);
/// How long an error waits for the hub to say what each rank last did.
const SURVEY_TIME: Duration = Duration::from_secs(1);

pub(crate) struct World {
    pub rank: usize,
    pub size: usize,
    /// How long a rank may be silent before it counts as lost.
    pub host_timeout: Duration,
    state: Mutex<State>,
    pub(super) changed: Condvar,
    /// Wakes the relay.
    pub(super) bell: OwnedFd,
}

#[derive(Default)]
pub(super) struct State {
    pub report: Report,
    pub facts: Facts,
    /// When this rank learnt each fate.
    pub learnt: BTreeMap<usize, Instant>,
    pub survey: (u64, Survey),
    /// Whether a hub has ever answered.
    pub is_in_touch: bool,
}

impl World {
    pub fn new(rank: usize, size: usize, host_timeout: Duration) -> Result<Self> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let bell = bell.map_err(|error| Error::os("eventfd", error))?;
        let state =
            Mutex::new(State { report: Report { rank, ..Report::default() }, ..State::default() });
        Ok(Self { rank, size, host_timeout, state, changed: Condvar::new(), bell })
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Waits until a hub has answered. From then on the news reaches this rank even if it stands
    /// still, and so it cannot take the others for dead when they have gone on without it.
    pub fn await_hub(&self) {
        drop(self.changed.wait_timeout_while(self.state(), self.host_timeout, |s| !s.is_in_touch));
    }

    /// Makes the relay look for something to tell.
    pub fn ring(&self) {
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    /// The next heartbeat carries it.
    #[inline]
    pub fn record_call(&self, number: u64, signature: Signature) {
        self.state().report.last_call = Some((number, Signature { root: 0, ..signature }.pack()));
    }

    /// Sets the ranks on other hosts that a send or receive waits for.
    pub fn set_awaited(&self, ranks: Vec<usize>) {
        self.state().report.awaited = ranks;
    }

    pub(super) fn leave(&self, closed: bool) {
        self.state().facts.befall(self.rank, if closed { Fate::Closed } else { Fate::Left });
        self.ring();
    }

    /// A step inside a host is a part of the call that the user made, which is the one to name.
    pub fn subject(&self, subject: Subject) -> Subject {
        match (subject, self.state().report.last_call) {
            (Subject::Call(..), Some((number, signature))) => Subject::Call(number, signature),
            _ => subject,
        }
    }

    /// What every rank is doing, if the hub answers in time.
    pub fn survey(&self) -> Option<Survey> {
        let mut state = self.state();
        state.report.asks += 1;
        self.ring();
        let asks = state.report.asks;
        let wait = self.changed.wait_timeout_while(state, SURVEY_TIME, |s| s.survey.0 < asks);
        let (answered, survey) = wait.unwrap_or_else(PoisonError::into_inner).0.survey.clone();
        (answered >= asks && survey.last_calls.len() == self.size).then_some(survey)
    }

    /// The peers whose fate `counts`, given how long it has been known.
    fn fated(&self, counts: impl Fn(Fate, Duration) -> bool) -> Vec<usize> {
        let state = self.state();
        let counts =
            |rank, fate| state.learnt.get(rank).is_some_and(|at| counts(fate, at.elapsed()));
        let fates = state.facts.fates.iter().filter(|(rank, fate)| counts(*rank, **fate));
        fates.map(|(&rank, _)| rank).filter(|&rank| rank != self.rank).collect()
    }

    /// The peers from which nothing more will come.
    pub fn gone(&self) -> Vec<usize> {
        self.fated(|fate, age| age >= if fate.is_death() { GRACE } else { LONG_GRACE })
    }

    /// The peers that have died, or fallen silent, or dropped the communicator.
    pub fn absent(&self) -> Vec<usize> {
        self.fated(|fate, _| fate != Fate::Shrinking)
    }

    pub fn shrinking(&self) -> Vec<usize> {
        self.fated(|fate, _| fate == Fate::Shrinking)
    }

    pub fn dead(&self) -> Vec<usize> {
        self.fated(|fate, _| fate.is_death())
    }

    /// Whether the reason may still come, for a connection to `peer` that broke at `since`. A rank
    /// tells of a fault no later than of its going.
    pub fn awaits_reason(&self, peer: usize, since: Instant) -> bool {
        since.elapsed() < LONG_GRACE && !self.absent().contains(&peer)
    }

    /// As [`Job::lost_to_signals`](crate::job::Job::lost_to_signals).
    pub fn lost_to_signals(&self) -> Vec<usize> {
        let gone = self.gone();
        if gone.len() + 1 == self.size { gone } else { self.dead() }
    }

    /// How `rank` went, as far as is known.
    pub fn how(&self, rank: usize) -> String {
        match self.state().facts.fates.get(&rank) {
            Some(Fate::Dead) => format!("the process of rank {rank} ended"),
            Some(Fate::Silent) => {
                format!("rank {rank} has been silent for {:.1} s", self.host_timeout.as_secs_f64())
            }
            Some(_) => format!("rank {rank} dropped or shrank its communicator"),
            None => format!("the connection to rank {rank} was lost"),
        }
    }

    pub fn is_given_up(&self) -> bool {
        self.state().facts.has_gone(self.rank)
    }

    pub fn answer(&self, answer: Answer) {
        let mut state = self.state();
        state.report.answer = Some(answer);
        state.facts.befall(self.rank, Fate::Shrinking);
        self.ring();
    }

    /// The decision of `attempt` or of a later one, if it comes within `time`.
    pub fn decision(&self, attempt: usize, time: Duration) -> Option<Decision> {
        let decided = |state: &State| state.facts.decision.clone().filter(|d| d.attempt >= attempt);
        let wait = self.changed.wait_timeout_while(self.state(), time, |s| decided(s).is_none());
        decided(&wait.unwrap_or_else(PoisonError::into_inner).0)
    }
}
