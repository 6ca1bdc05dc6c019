//! What the ranks of a communicator know about each other: who is alive, what each last called,
//! and whether the communicator has failed. It is the same for every device.

use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use symwin_hal::fork::Origin;

use super::collector::new_record;
use super::deadline::{Deadline, Limits};
use super::heartbeat::{LastCall, Membership};
use super::id::random_token;
use super::liveness::{LivenessPipe, Process, are_closed};
use super::notice::Notice;
use super::status::StatusTable;
use super::unix::Bootstrap;
use super::waits::{OwnExcuse, Seat};
use crate::base::{Device, Error, GlobalRank, MAX_RANKS, Ranks, Result, invalid};
use crate::trace::{Record, Timing};

/// The same on every rank of a communicator, and on no other.
pub(crate) type CommId = [u8; 16];

/// What a group is told of the communicator on several hosts that it is a part of.
pub(crate) struct Multinode {
    pub seat: Arc<Seat>,
    pub membership: Arc<Membership>,
    /// The number there of the group's first rank.
    pub first: usize,
}

/// The ranks of a communicator that share a host and map each other's memory.
pub(crate) struct LocalGroup {
    pub id: CommId,
    pub rank: usize,
    pub size: usize,
    /// On several hosts a group is one group of the communicator's ranks, from this one on.
    pub first: usize,
    pub membership: Option<Arc<Membership>>,
    pub limits: Limits,
    pub status: StatusTable,
    pub record: Record,
    pub origin: Origin,
    /// The process of each rank.
    pub processes: Vec<Process>,
    /// The liveness pipe of each other process, with the ranks that run in it.
    liveness_pipes: Vec<(OwnedFd, Ranks)>,
    /// With the time at which this rank learnt of it. A [`Control`](crate::Control) keeps this.
    pub fault: Arc<OnceLock<(Error, Instant)>>,
    pub(super) excuse: OwnExcuse,
    pub notice: Notice,
    /// Ranks that this one has stopped waiting for, on the way to a shrink.
    excluded: AtomicU64,
    /// How often this rank has aborted. A shrink comes after a fault, so it looks for a new one here.
    pub aborts: AtomicU64,
}

impl LocalGroup {
    /// Collective. Shares the status table and the liveness pipes.
    pub fn join(
        bootstrap: &Bootstrap,
        rank: usize,
        (processes, roster): (Vec<Process>, Vec<GlobalRank>),
        mut limits: Limits,
        part: Option<&Multinode>,
    ) -> Result<Arc<Self>> {
        let (size, own) = (processes.len(), processes[rank]);
        let ranks_of =
            |process| (0..size).filter(|&rank| processes[rank] == process).collect::<Ranks>();
        let speaks_for_process =
            ranks_of(own).iter().next() == Some(rank) && ranks_of(own).iter().count() < size;
        let status = (rank == 0).then(|| StatusTable::create(size)).transpose();
        let mine = status.as_ref().map_err(Clone::clone).and_then(|status| {
            let liveness =
                speaks_for_process.then(LivenessPipe::own).transpose()?.map(LivenessPipe::read_end);
            Ok((
                random_token()?,
                liveness.into_iter().chain(status.as_ref().map(AsFd::as_fd)).collect(),
            ))
        });
        let mut shares = bootstrap.peers(Deadline::before_group(&limits)).all_gather(mine)??;
        if part.is_none() {
            limits.seat = limits.seat.settle(shares[0].0, roster).into();
        }
        let (id, membership) = (limits.seat.id, part.map(|part| part.membership.clone()));
        let status = shares[0].1.pop().ok_or_else(|| invalid!("rank 0 sent no status table"))?;
        let liveness_pipes = (shares.into_iter().zip(&processes))
            .filter(|(_, process)| **process != own)
            .filter_map(|((_, mut fds), process)| Some((fds.pop()?, ranks_of(*process))))
            .collect();
        let (status, origin) = (StatusTable::open(status.as_fd(), size)?, Origin::here());
        let timing = match (limits.seat.device, part) {
            (Device::Cpu, None) => Timing::SharedMemory,
            (Device::Cpu, Some(_)) => Timing::Network,
            _ => Timing::Queued,
        };
        let record = new_record(&limits, timing)?;
        let group = Arc::new(Self {
            id,
            rank,
            size,
            first: limits.first,
            membership,
            limits,
            status,
            record,
            origin,
            processes,
            liveness_pipes,
            fault: Arc::default(),
            excuse: OwnExcuse::default(),
            notice: Notice::default(),
            excluded: AtomicU64::new(0),
            aborts: AtomicU64::new(0),
        });
        group.limits.registry.add(&group);
        Ok(group)
    }

    /// Fails if any rank has met a fault. It is cheap enough for every call.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.status.has_fault() { Err(self.first_fault()) } else { Ok(()) }
    }

    #[cold]
    fn first_fault(&self) -> Error {
        let (error, time) =
            self.fault.get_or_init(|| (self.labelled(self.status.fault()), Instant::now()));
        self.spread_excuse(error.causes(), *time);
        error.clone()
    }

    fn labelled(&self, mut error: Error) -> Error {
        if let Error::Mismatch { message, .. }
        | Error::Timeout { message, .. }
        | Error::PeerLost { message, .. }
        | Error::Aborted(message) = &mut error
        {
            message.insert_str(0, &self.limits.seat.label());
        }
        error
    }

    /// Fails the communicator on every rank, for good. Returns the first fault of any rank, so
    /// that all report the cause and not its consequences.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        if self.origin.forked() {
            return error;
        }
        if let Error::Aborted(_) = error {
            return self.give_up(error);
        }
        self.post(&self.identify(as_fault(error)))
    }

    /// Like [`fail`](Self::fail), for an error that is this rank's alone. To its peers it is lost.
    #[cold]
    pub fn give_up(&self, error: Error) -> Error {
        let message = format!("{} gave up: {error}", self.names(&[self.own_rank()]));
        let _ =
            self.check().map(|()| self.fault.set((self.labelled(as_fault(error)), Instant::now())));
        self.post(&self.lose(&[self.own_rank()], message))
    }

    fn post(&self, error: &Error) -> Error {
        self.status.post_fault(self.rank, error);
        self.membership.iter().for_each(|membership| membership.ring());
        self.first_fault()
    }

    /// The number in the communicator of a rank of this group.
    #[inline]
    pub fn comm_rank(&self, rank: usize) -> usize {
        self.first + rank
    }

    /// This rank's number in the communicator.
    #[inline]
    pub fn own_rank(&self) -> usize {
        self.comm_rank(self.rank)
    }

    /// The numbers in the communicator of the group's ranks.
    #[inline]
    pub fn ranks(&self) -> Range<usize> {
        self.first..self.first + self.size
    }

    /// The same for a set, which may have the [relative ranks](Self::relative_rank) of ranks on other hosts too.
    pub fn comm_ranks(&self, ranks: Ranks) -> Vec<usize> {
        let mut named: Vec<_> = ranks
            .iter()
            .map(|relative_rank| self.comm_rank(relative_rank) % self.world_size())
            .collect();
        named.sort_unstable();
        named
    }

    /// Whether any of `ranks`, by their numbers in the communicator, is of this group and has not died.
    pub fn has_living(&self, ranks: &[usize]) -> bool {
        let dead = self.comm_ranks(self.dead());
        ranks.iter().any(|rank| self.ranks().contains(rank) && !dead.contains(rank))
    }

    /// The number by which a wait knows a rank of the communicator. For one of this group it is its
    /// number there, and the others follow in a ring.
    pub fn relative_rank(&self, rank: usize) -> usize {
        (rank + self.world_size() - self.first) % self.world_size()
    }

    /// The number of ranks in the communicator.
    #[inline]
    pub fn world_size(&self) -> usize {
        self.membership.as_ref().map_or(self.size, |membership| membership.size)
    }

    /// This rank's last collective.
    pub(super) fn own_last_call(&self) -> LastCall {
        self.membership
            .as_ref()
            .map_or_else(|| self.last_call_of(self.rank).flatten(), |it| it.last_call())
    }

    /// That of a rank of the communicator, if the status table has it. On several hosts that has
    /// only the steps within a host.
    pub(super) fn last_call_of(&self, rank: usize) -> Option<LastCall> {
        let last_call = || self.status.last_call(rank).map(|(number, call)| (number, call.pack()));
        (self.membership.is_none() && rank < self.size).then(last_call)
    }

    pub(super) fn has_left(&self) -> bool {
        self.status.left().contains(self.rank)
    }

    /// The ranks of the communicator that will make no more calls, on any host.
    pub fn gone_ranks(&self) -> Vec<usize> {
        let mut gone = self.comm_ranks(self.gone());
        gone.extend(self.membership.iter().flat_map(|membership| membership.gone()));
        gone.sort_unstable();
        gone.dedup();
        gone
    }

    /// The ranks of the communicator that have died, or been given up, without closing it.
    pub fn dead_anywhere(&self) -> Vec<usize> {
        let mut dead = self.comm_ranks(Ranks(self.dead().0 & !self.status.closed().0));
        dead.extend(self.membership.iter().flat_map(|membership| membership.dead()));
        dead.sort_unstable();
        dead.dedup();
        dead
    }

    /// Who is at fault when `gone` are missed. One that shrinks has most likely met a death first,
    /// perhaps in another communicator, so the dead stand in its place.
    pub(super) fn to_blame(&self, mut gone: Vec<usize>) -> Vec<usize> {
        let (dead, mut shrinking) =
            (self.dead_anywhere(), self.comm_ranks(self.status.vote().trying()));
        shrinking.extend(self.membership.iter().flat_map(|membership| membership.shrinking()));
        if !dead.is_empty() && gone.iter().any(|rank| shrinking.contains(rank)) {
            gone.retain(|rank| !shrinking.contains(rank) && !dead.contains(rank));
            gone.extend(dead);
            gone.sort_unstable();
        }
        gone
    }

    /// The ranks whose process has ended.
    pub fn dead(&self) -> Ranks {
        let cut = are_closed(self.liveness_pipes.iter().map(|(fd, _)| fd.as_fd()));
        Ranks(
            self.liveness_pipes
                .iter()
                .zip(cut)
                .fold(0, |dead, ((_, ranks), cut)| if cut { dead | ranks.0 } else { dead }),
        )
    }

    /// The ranks that will make no more calls: they have died, or dropped the communicator.
    pub fn gone(&self) -> Ranks {
        Ranks(self.dead().0 | self.status.left().0 | self.excluded.load(Ordering::Relaxed))
    }

    /// The same, with the relative ranks of such ranks on other hosts, as far as a set has room for them.
    pub fn gone_anywhere(&self) -> Ranks {
        let relative_ranks = self
            .membership
            .iter()
            .flat_map(|membership| membership.gone())
            .map(|rank| self.relative_rank(rank));
        let remote: Ranks = relative_ranks
            .filter(|relative_rank| (self.size..MAX_RANKS).contains(relative_rank))
            .collect();
        Ranks(self.gone().0 | remote.0)
    }

    /// The ranks whose loss ends a signal wait, which cannot know whom it waits for: those that died
    /// or were excluded, and all the peers once none is left.
    pub fn lost_to_signals(&self) -> Ranks {
        let gone = self.gone();
        if gone.iter().filter(|&rank| rank != self.rank).count() + 1 == self.world_size() {
            return Ranks(gone.0 & !(1 << self.rank));
        }
        Ranks(gone.0 & !self.status.left().0)
    }

    /// Treats `ranks` as gone from now on.
    pub fn exclude(&self, ranks: Ranks) {
        self.excluded.store(ranks.0, Ordering::Relaxed);
    }

    /// Whether this rank has met all the others in `close`.
    pub fn has_closed(&self) -> bool {
        self.status.closed().contains(self.rank)
    }

    /// Tells the peers that this rank has done all that it ever will.
    pub fn leave(&self) {
        if !self.origin.forked() {
            self.status.leave(self.rank);
        }
    }
}

/// `InvalidArgument` promises that the communicator stays usable, so it is never a fault.
fn as_fault(error: Error) -> Error {
    match error {
        Error::InvalidArgument(message) => Error::InvalidUsage(message),
        error => error,
    }
}
