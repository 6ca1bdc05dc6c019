//! Bytes to and from the ranks on other hosts, over UCX. A connection is made on first use.
//!
//! Each transfer is a task. While the caller waits here it drives them, and UCX, itself. At other
//! times a progress thread thread does, so that a started message needs nothing of a rank that is busy.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::thread::Thread;
use std::time::{Duration, Instant};

use symwin_msg::{Buffer, BufferMut, Endpoint, Match, Poller, Span, Wait, Worker, WorkerAddress};

use super::endpoints::RmaEndpoints;
use super::tasks::Tasks;
use crate::base::{Error, Result, await_sole_owner, spawn};
use crate::control::{Deadline, GRACE, LocalGroup, Membership, Subject, TICK, check_descriptors};
use crate::transport::shm::ShmMessages;

/// Once nothing has moved for this long, a wait offers its core; and after the next it sleeps.
const SPIN_FOR: Duration = Duration::from_micros(20);
const YIELD_FOR: Duration = Duration::from_millis(1);

/// Host memory that UCX may touch until this is dropped, and what keeps it valid that long.
pub(crate) struct RawBuffer<K>(Span, K);

impl<K> RawBuffer<K> {
    /// # Safety
    /// The bytes stay valid while `keeper` lives, and are writable if they are received into.
    pub unsafe fn new(address: usize, bytes: usize, keeper: K) -> Self {
        Self(Span::host(std::ptr::with_exposed_provenance_mut(address), bytes), keeper)
    }
}

// SAFETY: whoever made the buffer has vouched for the span.
unsafe impl<K: Send + Sync + 'static> Buffer for RawBuffer<K> {
    fn span(&self) -> Span {
        self.0
    }
}

// SAFETY: as above.
unsafe impl<K: Send + Sync + 'static> BufferMut for RawBuffer<K> {
    fn span_mut(&mut self) -> Span {
        self.0
    }
}

pub(crate) struct Network {
    pub group: Arc<LocalGroup>,
    pub membership: Arc<Membership>,
    pub worker: Worker,
    addresses: Vec<WorkerAddress>,
    endpoints: BTreeMap<usize, Endpoint>,
    tasks: Arc<Tasks>,
    progress_thread: Option<Thread>,
    tickets: u64,
    /// The first ticket of the collective under way. It waits for its own, so they need no progress thread.
    pub attended: Option<u64>,
    /// Each buffer of a caller's memory holds a clone.
    borrows: Arc<()>,
    /// The bytes sent to other hosts.
    pub sent: u64,
}

impl Network {
    pub fn new(
        group: &Arc<LocalGroup>,
        membership: &Arc<Membership>,
        worker: Worker,
        addresses: Vec<WorkerAddress>,
    ) -> Self {
        let (endpoints, tasks, progress_thread, tickets, attended, borrows, sent) =
            Default::default();
        let (group, membership) = (group.clone(), membership.clone());
        Self {
            group,
            membership,
            worker,
            addresses,
            endpoints,
            tasks,
            progress_thread,
            tickets,
            attended,
            borrows,
            sent,
        }
    }

    /// The ranks that it has a connection to.
    pub fn peers(&self) -> std::collections::BTreeSet<usize> {
        self.endpoints.keys().copied().collect()
    }

    /// The same ranks, for threads other than the caller's.
    pub fn for_other_threads(&self) -> RmaEndpoints {
        RmaEndpoints::new(&self.group, &self.membership, &self.worker, self.addresses())
    }

    pub fn addresses(&self) -> Vec<WorkerAddress> {
        self.addresses.clone()
    }

    pub fn endpoint(&mut self, peer: usize, subject: Subject) -> Result<Endpoint> {
        if let Some(endpoint) = self.endpoints.get(&peer) {
            return Ok(endpoint.clone());
        }
        let endpoint = self.get(peer, subject, None, self.reach(peer))?;
        Ok(self.endpoints.entry(peer).or_insert(endpoint).clone())
    }

    /// A peer may have sent its message and gone, and then only its own connection has that.
    fn reach(&self, peer: usize) -> impl Future<Output = Result<Endpoint>> + Send + use<> {
        let (worker, address) = (self.worker.clone(), self.addresses[peer].clone());
        async move {
            let theirs = || Poller(&worker).connection(&address);
            match theirs() {
                Some(endpoint) => Ok(endpoint),
                None => worker.connect_worker(&address).await.or_else(|why| theirs().ok_or(why)),
            }
        }
    }

    /// Connects at once to all of `peers` that it has no connection to.
    pub fn connect(&mut self, peers: impl Iterator<Item = usize>, subject: Subject) -> Result<()> {
        let new: Vec<_> = peers.filter(|peer| !self.endpoints.contains_key(peer)).collect();
        if new.len() < 2 {
            return new.into_iter().try_for_each(|peer| self.endpoint(peer, subject).map(drop));
        }
        let (first, (results, made)) = (self.next_ticket(), std::sync::mpsc::channel());
        for peer in new {
            let (reach, results) = (self.reach(peer), results.clone());
            self.start(
                peer,
                async move { reach.await.map(|made| drop(results.send((peer, made)))) },
            );
        }
        self.wait(first..self.next_ticket(), subject, None)?;
        self.endpoints.extend(made.try_iter());
        Ok(())
    }

    /// Lends a caller's memory to a task.
    ///
    /// # Safety
    /// The bytes stay valid until the task has finished, or [`withdraw`](Self::withdraw) has returned.
    pub unsafe fn lend(&self, address: usize, bytes: usize) -> RawBuffer<Arc<()>> {
        // SAFETY: `withdraw` waits until no keeper is left.
        unsafe { RawBuffer::new(address, bytes, self.borrows.clone()) }
    }

    /// Starts a transfer with `peer`. Those of one peer are matched in this order.
    pub fn start(
        &mut self,
        peer: usize,
        work: impl Future<Output = Result<()>> + Send + 'static,
    ) -> u64 {
        self.tickets += 1;
        Poller::passively(|| self.tasks.start(self.tickets, peer, work));
        self.tickets
    }

    /// The ticket that the next transfer gets.
    pub fn next_ticket(&self) -> u64 {
        self.tickets + 1
    }

    /// Starts a transfer that has a result, and waits for it.
    pub fn get<T: Send + 'static>(
        &mut self,
        peer: usize,
        subject: Subject,
        local: Option<&mut ShmMessages>,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (result, received) = std::sync::mpsc::sync_channel(1);
        let ticket =
            self.start(peer, async move { work.await.map(|value| drop(result.send(value))) });
        self.wait(ticket..ticket + 1, subject, local)?;
        received
            .try_recv()
            .map_err(|_| self.group.fail(Error::Aborted(format!("{subject} was withdrawn"))))
    }

    pub fn is_done(&self, ticket: u64) -> bool {
        self.tasks.count(ticket..ticket + 1) == 0
    }

    /// Waits for the transfers with these tickets. The messages of `local` progress meanwhile.
    pub fn wait(
        &mut self,
        tickets: Range<u64>,
        subject: Subject,
        mut local: Option<&mut ShmMessages>,
    ) -> Result<()> {
        if self.tasks.status(tickets.clone()).is_ok_and(|have_ended| have_ended) {
            self.let_go();
            return Ok(());
        }
        let group = self.group.clone();
        let mut wait = Waiting { network: self, deadline: Deadline::new(&group, subject) };
        let (mut moved, mut is_resting) = (Instant::now(), false);
        wait.network.tasks.set_driver(Some(std::thread::current()));
        loop {
            let network = &*wait.network;
            let has_polled = Poller::passively(|| network.tasks.drive());
            if network.have_ended(tickets.clone(), subject)? {
                return Ok(());
            }
            let has_messages = local.as_mut().map_or(Ok(false), |local| local.progress())?;
            let has_moved = has_polled || (!is_resting && Poller(&network.worker).turn());
            let now = Instant::now();
            if has_moved {
                (moved, is_resting) = (now, false);
            } else if is_resting {
                let pause = if has_messages { Duration::from_micros(50) } else { TICK / 5 };
                std::thread::park_timeout(pause);
            } else if now - moved >= YIELD_FOR {
                Poller(&network.worker).rest();
                is_resting = true;
            } else if now - moved >= SPIN_FOR {
                std::thread::yield_now();
            }
            wait.review(tickets.clone())?;
        }
    }

    /// The short way to receive, with no task and no copy: see [`Poller::catch`]. It gives up soon,
    /// and tells whether `sink` has had the message.
    pub fn catch(&self, peer: usize, tags: (Match, u64), mut sink: impl FnMut(&[u8])) -> bool {
        let (Some(endpoint), since) = (self.endpoints.get(&peer), Instant::now()) else {
            return false;
        };
        loop {
            match (Poller::catch(endpoint, tags, &mut sink), since.elapsed()) {
                (Some(false), waited) if waited < SPIN_FOR => {}
                (Some(false), waited) if waited < YIELD_FOR => std::thread::yield_now(),
                (outcome, _) => return outcome == Some(true),
            }
        }
    }

    /// Makes what progress it can, and tells whether the transfers with these tickets have finished.
    pub fn test(&mut self, tickets: Range<u64>, subject: Subject) -> Result<bool> {
        self.tasks.drive();
        self.have_ended(tickets, subject)
    }

    pub fn have_ended(&self, tickets: Range<u64>, subject: Subject) -> Result<bool> {
        match self.tasks.status(tickets) {
            Ok(true) => return Ok(true),
            Ok(false) => {}
            // A peer that went because of a fault has said so, and that is the error to give.
            Err((
                peer,
                Error::Closed(_) | Error::PeerLost { .. } | Error::Timeout { .. },
                since,
            )) if since.elapsed() < GRACE || self.membership.awaits_reason(peer, since) => {}
            Err((peer, Error::Closed(_) | Error::PeerLost { .. } | Error::Timeout { .. }, _)) => {
                let own =
                    check_descriptors().err().filter(|_| !self.membership.absent().contains(&peer));
                return Err(self
                    .group
                    .fail(own.unwrap_or_else(|| subject.lost(&self.group, vec![peer]))));
            }
            Err((_, error, _)) => return Err(self.group.fail(error)),
        }
        self.group.check().map(|()| false)
    }

    /// The end of a wait.
    fn let_go(&mut self) {
        if self.group.status.has_fault() { self.withdraw() } else { self.hand_over() }
    }

    /// Lets the tasks go on while the caller does something else.
    pub fn hand_over(&mut self) {
        if self.tasks.count(0..self.attended.unwrap_or(u64::MAX)) == 0 {
            return self.tasks.set_driver(None);
        }
        if self.progress_thread.is_none() {
            let tasks = Arc::downgrade(&self.tasks);
            let carry = move || {
                while tasks.upgrade().map(|tasks| tasks.drive()).is_some() {
                    std::thread::park_timeout(20 * TICK);
                }
            };
            match spawn("progress", carry) {
                Ok(progress_thread) => {
                    self.progress_thread = Some(progress_thread.thread().clone())
                }
                Err(error) => drop(self.group.fail(error)),
            }
        }
        self.tasks.set_driver(self.progress_thread.clone());
        self.progress_thread.iter().for_each(Thread::unpark);
        Poller(&self.worker).rest();
    }

    /// Ends every transfer, and waits until UCX has let go of the caller's memory. That is at once,
    /// unless a peer has fallen silent in mid-transfer.
    pub fn withdraw(&mut self) {
        self.tasks.cancel_all();
        await_sole_owner(&self.borrows);
    }

    /// Waits until what was sent has arrived.
    pub fn close(&mut self) {
        self.withdraw();
        let _ = self.worker.close().wait_timeout(self.membership.host_timeout);
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        if self.group.origin.forked() {
            // The progress thread does not exist here, and may have held the lock at the fork.
            return std::mem::forget(self.tasks.clone());
        }
        self.withdraw();
        self.tasks = Arc::default();
        self.progress_thread.iter().for_each(Thread::unpark);
    }
}

/// One wait. However it ends, no task is left without a driver, or with memory that is not its own.
struct Waiting<'a> {
    network: &'a mut Network,
    deadline: Deadline<'a>,
}

impl Waiting<'_> {
    fn review(&mut self, tickets: Range<u64>) -> Result<()> {
        if !self.deadline.is_due() {
            return Ok(());
        }
        self.deadline.review_remote(self.network.tasks.peers(tickets))
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.network.group.fail(Error::Aborted("a thread panicked while it waited".into()));
        }
        self.network.let_go();
    }
}
