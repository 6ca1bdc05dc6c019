//! Bytes to and from the ranks on other hosts, over UCX. A connection is made on first use.
//!
//! Each transfer is a task. The caller drives them while it waits here; at other times a courier
//! thread does, so that a started message needs nothing of a rank that is busy elsewhere.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};

use symwin_msg::{Buffer, BufferMut, Endpoint, Span, Wait, Worker, WorkerAddress};

use super::control::{GRACE, World};
use crate::job::{Job, Subject, TICK, WARN_AFTER};
use crate::{Error, Result, cpu, lock};

type Work = Pin<Box<dyn Future<Output = Result<()>> + Send>>;

#[derive(Default)]
struct Tasks {
    /// By ticket, with the peer.
    running: BTreeMap<u64, (usize, Work)>,
    /// The first that failed: its peer, its error, and when.
    failure: Option<(usize, Error, Instant)>,
}

#[derive(Default)]
struct Shared {
    tasks: Mutex<Tasks>,
    /// The thread that drives the tasks now.
    driver: Mutex<Option<Thread>>,
}

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        lock(&self.driver).iter().for_each(Thread::unpark);
    }
}

impl Shared {
    /// Polls the tasks from ticket `first` on.
    fn drive(self: &Arc<Self>, first: u64) {
        let (waker, Tasks { running, failure }) =
            (Waker::from(self.clone()), &mut *lock(&self.tasks));
        running.retain(|&ticket, (peer, work)| {
            let polled = if ticket < first {
                Poll::Pending
            } else {
                work.as_mut().poll(&mut Context::from_waker(&waker))
            };
            if let Poll::Ready(Err(error)) = &polled {
                failure.get_or_insert_with(|| (*peer, error.clone(), Instant::now()));
            }
            polled.is_pending()
        });
    }
}

/// Host memory that UCX may touch until this is dropped, and what keeps it valid that long.
pub(super) struct Loan<K>(Span, K);

impl<K> Loan<K> {
    /// # Safety
    /// The bytes stay valid while `keeper` lives, and are writable if they are received into.
    pub unsafe fn new(address: usize, bytes: usize, keeper: K) -> Self {
        Self(Span::host(std::ptr::with_exposed_provenance_mut(address), bytes), keeper)
    }
}

// SAFETY: whoever made the loan has vouched for the span.
unsafe impl<K: Send + Sync + 'static> Buffer for Loan<K> {
    fn span(&self) -> Span {
        self.0
    }
}

// SAFETY: as above.
unsafe impl<K: Send + Sync + 'static> BufferMut for Loan<K> {
    fn span_mut(&mut self) -> Span {
        self.0
    }
}

pub(super) struct Network {
    pub job: Arc<Job>,
    pub world: Arc<World>,
    pub worker: Worker,
    addresses: Vec<WorkerAddress>,
    endpoints: BTreeMap<usize, Endpoint>,
    shared: Arc<Shared>,
    courier: Option<Thread>,
    tickets: u64,
    /// Each loan of a caller's memory holds a clone.
    loans: Arc<()>,
    /// The bytes sent to other hosts.
    pub sent: u64,
}

impl Network {
    pub fn new(
        job: &Arc<Job>,
        world: &Arc<World>,
        worker: Worker,
        addresses: Vec<WorkerAddress>,
    ) -> Self {
        let (endpoints, shared, courier, tickets, loans, sent) = Default::default();
        let (job, world) = (job.clone(), world.clone());
        Self { job, world, worker, addresses, endpoints, shared, courier, tickets, loans, sent }
    }

    /// The ranks that it has a connection to.
    pub fn peers(&self) -> std::collections::BTreeSet<usize> {
        self.endpoints.keys().copied().collect()
    }

    pub fn addresses(&self) -> Vec<WorkerAddress> {
        self.addresses.clone()
    }

    pub fn endpoint(&mut self, peer: usize, subject: Subject) -> Result<Endpoint> {
        if let Some(endpoint) = self.endpoints.get(&peer) {
            return Ok(endpoint.clone());
        }
        let (worker, address) = (self.worker.clone(), self.addresses[peer].clone());
        let endpoint =
            self.get(peer, subject, None, async move { worker.connect_worker(&address).await })?;
        Ok(self.endpoints.entry(peer).or_insert(endpoint).clone())
    }

    /// Lends a caller's memory to a task.
    ///
    /// # Safety
    /// The bytes stay valid until the task has finished, or [`withdraw`](Self::withdraw) has returned.
    pub unsafe fn lend(&self, address: usize, bytes: usize) -> Loan<Arc<()>> {
        // SAFETY: `withdraw` waits until no keeper is left.
        unsafe { Loan::new(address, bytes, self.loans.clone()) }
    }

    /// Starts a transfer with `peer`. Those of one peer are matched in this order.
    pub fn start(
        &mut self,
        peer: usize,
        work: impl Future<Output = Result<()>> + Send + 'static,
    ) -> u64 {
        self.tickets += 1;
        lock(&self.shared.tasks).running.insert(self.tickets, (peer, Box::pin(work)));
        self.shared.drive(self.tickets);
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
        local: Option<&mut cpu::Engine>,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (result, received) = std::sync::mpsc::sync_channel(1);
        let ticket =
            self.start(peer, async move { work.await.map(|value| drop(result.send(value))) });
        self.wait(ticket..ticket + 1, subject, local)?;
        received
            .try_recv()
            .map_err(|_| self.job.fail(Error::Aborted(format!("{subject} was withdrawn"))))
    }

    pub fn under_way(&self) -> usize {
        lock(&self.shared.tasks).running.len()
    }

    pub fn is_done(&self, ticket: u64) -> bool {
        !lock(&self.shared.tasks).running.contains_key(&ticket)
    }

    /// Waits for the transfers with these tickets. The messages of `local` progress meanwhile.
    pub fn wait(
        &mut self,
        tickets: std::ops::Range<u64>,
        subject: Subject,
        mut local: Option<&mut cpu::Engine>,
    ) -> Result<()> {
        let mut vigil = Vigil {
            network: self,
            subject,
            since: Instant::now(),
            next_review: TICK / 2,
            warned: false,
        };
        *lock(&vigil.network.shared.driver) = Some(std::thread::current());
        loop {
            if vigil.network.test(tickets.clone(), subject)? {
                return Ok(());
            }
            let has_messages = local.as_mut().map_or(Ok(false), |local| local.pump())?;
            vigil.review(tickets.clone())?;
            std::thread::park_timeout(if has_messages {
                Duration::from_micros(50)
            } else {
                TICK / 5
            });
        }
    }

    /// Makes what progress it can, and tells whether the transfers with these tickets have finished.
    pub fn test(&mut self, tickets: std::ops::Range<u64>, subject: Subject) -> Result<bool> {
        self.shared.drive(0);
        let tasks = lock(&self.shared.tasks);
        let (is_done, failure) =
            (tasks.running.range(tickets).next().is_none(), tasks.failure.clone());
        drop(tasks);
        match failure {
            None if is_done => return Ok(true),
            // A peer that went because of a fault has said so, and that is the error to give.
            Some((_, Error::Closed(_) | Error::PeerLost { .. } | Error::Timeout { .. }, since))
                if since.elapsed() < GRACE => {}
            Some((peer, Error::Closed(_) | Error::PeerLost { .. } | Error::Timeout { .. }, _)) => {
                return Err(self.job.fail(subject.lost_ranks(&self.job, vec![peer])));
            }
            Some((_, error, _)) => return Err(self.job.fail(error)),
            None => {}
        }
        self.job.check().map(|()| false)
    }

    /// Lets the tasks go on while the caller does something else.
    pub fn hand_over(&mut self) {
        if self.under_way() == 0 {
            return *lock(&self.shared.driver) = None;
        }
        if self.courier.is_none() {
            let shared = Arc::downgrade(&self.shared);
            let carry = move || {
                while let Some(shared) = shared.upgrade() {
                    shared.drive(0);
                    drop(shared);
                    std::thread::park_timeout(20 * TICK);
                }
            };
            match std::thread::Builder::new().name("symwin-courier".into()).spawn(carry) {
                Ok(courier) => self.courier = Some(courier.thread().clone()),
                Err(error) => drop(self.job.fail(Error::os("starting a thread", error))),
            }
        }
        lock(&self.shared.driver).clone_from(&self.courier);
        self.shared.wake_by_ref();
    }

    /// Ends every transfer, and waits until UCX has let go of the caller's memory. That is at once,
    /// unless a peer has fallen silent in mid-transfer.
    pub fn withdraw(&mut self) {
        drop(std::mem::take(&mut lock(&self.shared.tasks).running));
        while Arc::strong_count(&self.loans) > 1 {
            std::thread::sleep(Duration::from_micros(200));
        }
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
    }

    /// Waits until what was sent has arrived.
    pub fn close(&mut self) {
        self.withdraw();
        let _ = self.worker.close().wait_timeout(self.world.host_timeout);
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        if self.job.origin.forked() {
            // The courier does not exist here, and may have held the lock at the fork.
            return std::mem::forget(self.shared.clone());
        }
        self.withdraw();
        self.shared = Arc::default();
        self.courier.iter().for_each(Thread::unpark);
    }
}

/// One wait. However it ends, no task is left without a driver, or with memory that is not its own.
struct Vigil<'a> {
    network: &'a mut Network,
    subject: Subject,
    since: Instant,
    next_review: Duration,
    warned: bool,
}

impl Vigil<'_> {
    fn review(&mut self, tickets: std::ops::Range<u64>) -> Result<()> {
        let (Network { job, world, shared, .. }, waited) = (&*self.network, self.since.elapsed());
        if waited < self.next_review.min(job.limits.timeout()) {
            return Ok(());
        }
        self.next_review = waited + TICK / 2;
        let mut awaited: Vec<_> =
            lock(&shared.tasks).running.range(tickets).map(|(_, (peer, _))| *peer).collect();
        awaited.sort_unstable();
        awaited.dedup();
        let lost: Vec<_> = world.gone().into_iter().filter(|rank| awaited.contains(rank)).collect();
        let error = if !lost.is_empty() {
            self.subject.lost_ranks(job, lost)
        } else if waited >= job.limits.timeout() && !awaited.is_empty() {
            self.subject.timeout_for(Some(job), awaited, job.limits.timeout())
        } else if job.limits.interrupted() {
            self.subject.interrupted()
        } else {
            if waited >= WARN_AFTER && !std::mem::replace(&mut self.warned, true) {
                self.subject.warn_of(Some(job), awaited, waited);
            }
            return Ok(());
        };
        Err(job.fail(error))
    }
}

impl Drop for Vigil<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.network.job.fail(Error::Aborted("a thread panicked while it waited".into()));
        }
        if self.network.job.board.has_fault() {
            self.network.withdraw()
        } else {
            self.network.hand_over()
        }
    }
}
