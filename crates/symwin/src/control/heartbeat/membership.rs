//! What one rank knows of the ranks on other hosts. Its heartbeat thread and its caller share it.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::event::{EventfdFlags, eventfd};

use super::HEARTBEAT_PERIOD;
use super::facts::{Ballot, Decision, Departure, Facts, LastCall, PutCounts, Report, Stragglers};
use crate::base::{Error, Result};
use crate::control::blame::Subject;
use crate::control::tcp::Secret;
use crate::control::waits::Excuse;
use crate::plan::Signature;

/// Data and news take different ways. So what a rank sent before it died, or its reason for going,
/// gets this long to arrive. A death must be reported within a second.
pub(crate) const GRACE: Duration = Duration::from_millis(400);
/// The same for a rank that left of its own accord. There is no hurry then, and a short time would
/// fail a sound job on a busy host.
const LONG_GRACE: Duration = Duration::from_secs(2);
/// How long a verdict waits for the coordinator to name the stragglers.
const STRAGGLERS_TIME: Duration = Duration::from_secs(1);

pub(crate) struct Membership {
    pub rank: usize,
    pub size: usize,
    /// The ranks of each host.
    pub hosts: Vec<Range<usize>>,
    /// The address by which other hosts reach this one.
    pub address: IpAddr,
    /// How long a rank may be silent before it counts as lost.
    pub host_timeout: Duration,
    /// Where each rank's heartbeat thread listens, and the secret that it asks for.
    pub(in crate::control) listeners: OnceLock<(Vec<SocketAddr>, Secret)>,
    state: Mutex<Knowledge>,
    pub(super) changed: Condvar,
    /// Wakes the heartbeat thread.
    pub(super) wakeup: OwnedFd,
}

#[derive(Default)]
pub(super) struct Knowledge {
    pub report: Report,
    pub facts: Facts,
    /// When this rank learnt each departure.
    pub learnt: BTreeMap<usize, Instant>,
    /// The same for each version of a rank's excuse.
    pub excused: BTreeMap<usize, (u64, Instant)>,
    /// What the last answer to a report said.
    pub stragglers: Option<Stragglers>,
    /// The last coordinator that has answered, and when it last did.
    pub last_answer: Option<(usize, Instant)>,
    /// The puts with data that this rank has sent, and those that it has taken.
    puts_sent: PutCounts,
    puts_taken: PutCounts,
}

impl Membership {
    pub fn new(
        rank: usize,
        hosts: Vec<Range<usize>>,
        address: IpAddr,
        host_timeout: Duration,
    ) -> Result<Self> {
        let size = hosts.last().map_or(0, |last| last.end);
        let wakeup = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let wakeup = wakeup.map_err(|error| Error::os("eventfd", error))?;
        let state = Mutex::new(Knowledge {
            report: Report { rank, ..Report::default() },
            ..Knowledge::default()
        });
        Ok(Self {
            rank,
            size,
            hosts,
            address,
            host_timeout,
            listeners: OnceLock::new(),
            state,
            changed: Condvar::new(),
            wakeup,
        })
    }

    /// Whether every host has as many ranks as any other.
    pub fn is_even(&self) -> bool {
        self.hosts.iter().all(|host| host.len() == self.hosts[0].len())
    }

    pub(super) fn state(&self) -> MutexGuard<'_, Knowledge> {
        self.state.lock()
    }

    /// Waits until a coordinator has answered. From then on the news reaches this rank even if it stands
    /// still, and so it cannot take the others for dead when they have gone on without it.
    pub fn await_coordinator(&self) {
        self.changed.wait_while_for(
            &mut self.state(),
            |s| s.last_answer.is_none(),
            self.host_timeout,
        );
    }

    /// Makes the heartbeat thread look for something to tell.
    pub fn ring(&self) {
        let _ = rustix::io::write(&self.wakeup, &1u64.to_ne_bytes());
    }

    /// The next heartbeat carries it.
    #[inline]
    pub fn record_call(&self, number: u64, signature: Signature) {
        self.state().report.last_call = Some((number, signature.pack()));
    }

    pub fn last_call(&self) -> LastCall {
        self.state().report.last_call
    }

    /// In a large job it is longer, so that the coordinator gets a thousand reports a second.
    pub(super) fn heartbeat_period(&self) -> Duration {
        Duration::from_millis(self.size as u64).min(self.host_timeout / 10).max(HEARTBEAT_PERIOD)
    }

    pub(super) fn leave(&self, closed: bool) {
        let Knowledge { facts, puts_taken, .. } = &mut *self.state();
        let departure = if closed { Departure::Closed } else { Departure::Left };
        // The meeting in `close` has waited for every put.
        if facts.record(self.rank, departure) && !closed && !puts_taken.is_empty() {
            facts.receipts.insert(self.rank, std::mem::take(puts_taken));
        }
        self.ring();
    }

    pub fn count_put_to(&self, peer: usize) {
        *self.state().puts_sent.entry(peer).or_default() += 1;
    }

    /// It must come before the put's signal, upon which the program may leave.
    pub fn count_put_from(&self, peer: usize) {
        *self.state().puts_taken.entry(peer).or_default() += 1;
    }

    /// Whether `peer` has dropped its communicator before it took all of this rank's puts.
    pub fn has_missed_puts(&self, peer: usize) -> bool {
        let Knowledge { facts, puts_sent, .. } = &*self.state();
        let taken = facts.receipts.get(&peer).and_then(|counts| counts.get(&self.rank));
        facts.departures.get(&peer) == Some(&Departure::Left) && puts_sent.get(&peer) > taken
    }

    /// Whether a shrink has gone on without `rank`.
    pub fn is_left_out(&self, rank: usize) -> bool {
        self.state().facts.decision.as_ref().is_some_and(|it| !it.survivors.contains(&rank))
    }

    /// A step inside a host is a part of the call that the user made, which is the one to name.
    pub fn subject(&self, subject: Subject) -> Subject {
        match (subject, self.state().report.last_call) {
            (Subject::Call(..), Some((number, signature))) => Subject::Call(number, signature),
            _ => subject,
        }
    }

    /// The coordinator, if it has missed several heartbeats.
    fn silent_coordinator(&self, state: &Knowledge) -> Option<usize> {
        let (coordinator, time) = state.last_answer?;
        (time.elapsed() >= 5 * self.heartbeat_period()).then_some(coordinator)
    }

    /// Those of this rank's last call, if the coordinator has lately named them.
    fn stragglers<'a>(&self, state: &'a Knowledge) -> Option<&'a Stragglers> {
        let (number, _) =
            state.report.last_call.filter(|_| self.silent_coordinator(state).is_none())?;
        state.stragglers.as_ref().filter(|stragglers| stragglers.number == number)
    }

    /// For a rank whose wait in a collective is published: gives the coordinator time to answer.
    pub fn await_stragglers(&self) {
        self.ring();
        let is_coming = |s: &mut Knowledge| {
            self.stragglers(s).is_none() && self.silent_coordinator(s).is_none()
        };
        self.changed.wait_while_for(&mut self.state(), is_coming, STRAGGLERS_TIME);
    }

    /// The ranks that hold up this rank's collective, in which it waits for `neighbours`, if it knows
    /// of any.
    pub fn holding_up(&self, neighbours: Vec<usize>) -> Vec<usize> {
        let state = self.state();
        match self.stragglers(&state) {
            Some(stragglers) if !stragglers.ranks.is_empty() => stragglers.ranks.clone(),
            _ if !neighbours.is_empty() => neighbours,
            _ => Vec::from_iter(self.silent_coordinator(&state)),
        }
    }

    /// Whether `rank` is known not to have begun this rank's collective.
    pub fn is_straggler(&self, rank: usize) -> bool {
        self.stragglers(&self.state()).is_some_and(|stragglers| stragglers.ranks.contains(&rank))
    }

    /// The ranks that have left without beginning the collective `number`.
    pub fn left_before(&self, number: u64) -> Vec<usize> {
        let state = self.state();
        let stragglers = self.stragglers(&state).filter(|stragglers| stragglers.number == number);
        stragglers.map(|stragglers| stragglers.left.clone()).unwrap_or_default()
    }

    /// The excuse of a rank on another host, and how long it has been known here.
    pub(in crate::control) fn excuse(&self, rank: usize) -> Option<(Excuse, Duration)> {
        let state = self.state();
        Some((state.facts.excuses.get(&rank)?.clone(), state.excused.get(&rank)?.1.elapsed()))
    }

    /// The peers whose departure `counts`, given how long it has been known.
    fn departed(&self, counts: impl Fn(Departure, Duration) -> bool) -> Vec<usize> {
        let state = self.state();
        let counts = |rank, departure| {
            state.learnt.get(rank).is_some_and(|at| counts(departure, at.elapsed()))
        };
        let departures =
            state.facts.departures.iter().filter(|(rank, departure)| counts(*rank, **departure));
        departures.map(|(&rank, _)| rank).filter(|&rank| rank != self.rank).collect()
    }

    /// The peers from which nothing more will come.
    pub fn gone(&self) -> Vec<usize> {
        self.departed(|departure, age| age >= if departure.is_death() { GRACE } else { LONG_GRACE })
    }

    /// The peers that have died, or fallen silent, or dropped the communicator.
    pub fn absent(&self) -> Vec<usize> {
        self.departed(|departure, _| departure != Departure::Shrinking)
    }

    pub fn shrinking(&self) -> Vec<usize> {
        self.departed(|departure, _| departure == Departure::Shrinking)
    }

    pub fn dead(&self) -> Vec<usize> {
        self.departed(|departure, _| departure.is_death())
    }

    /// Whether the reason may still come, for a connection to `peer` that broke at `since`. A rank
    /// tells of a fault no later than of its going.
    pub fn awaits_reason(&self, peer: usize, since: Instant) -> bool {
        since.elapsed() < LONG_GRACE && !self.absent().contains(&peer)
    }

    /// As [`LocalGroup::lost_to_signals`](crate::group::LocalGroup::lost_to_signals).
    pub fn lost_to_signals(&self) -> Vec<usize> {
        let gone = self.gone();
        if gone.len() + 1 == self.size { gone } else { self.dead() }
    }

    /// How `rank`, which is called `who`, went, as far as is known.
    pub fn how(&self, rank: usize, who: &str) -> String {
        match self.state().facts.departures.get(&rank) {
            Some(Departure::Dead) => format!("the process of {who} ended"),
            Some(Departure::Silent) => {
                format!("{who} has been silent for {:.1} s", self.host_timeout.as_secs_f64())
            }
            Some(_) => format!("{who} dropped or shrank its communicator"),
            None => format!("the connection to {who} was lost"),
        }
    }

    pub fn is_given_up(&self) -> bool {
        self.state().facts.has_gone(self.rank)
    }

    pub fn ballot(&self, ballot: Ballot) {
        let mut state = self.state();
        state.report.ballot = Some(ballot);
        state.facts.record(self.rank, Departure::Shrinking);
        self.ring();
    }

    /// The decision of `attempt` or of a later one, if it comes within `time`.
    pub fn decision(&self, attempt: usize, time: Duration) -> Option<Decision> {
        let decided =
            |state: &Knowledge| state.facts.decision.clone().filter(|d| d.attempt >= attempt);
        let mut state = self.state();
        self.changed.wait_while_for(&mut state, |s| decided(s).is_none(), time);
        decided(&state)
    }
}
