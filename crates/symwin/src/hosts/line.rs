//! The way to other hosts for puts, gets and signals, which any thread of a rank may take.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use symwin_msg::{Endpoint, Wait, Worker, WorkerAddress};

use super::control::World;
use crate::job::{Job, Subject, TICK, WARN_AFTER};
use crate::{Error, Result, lock};

pub(crate) struct Line {
    pub job: Arc<Job>,
    pub world: Arc<World>,
    pub worker: Worker,
    addresses: Vec<WorkerAddress>,
    endpoints: Mutex<BTreeMap<usize, Endpoint>>,
    /// The bytes of data sent to other hosts.
    pub sent: AtomicU64,
}

impl Line {
    pub fn new(
        job: &Arc<Job>,
        world: &Arc<World>,
        worker: &Worker,
        addresses: Vec<WorkerAddress>,
    ) -> Self {
        let (job, world, worker) = (job.clone(), world.clone(), worker.clone());
        Self { job, world, worker, addresses, endpoints: Mutex::default(), sent: 0.into() }
    }

    /// The ranks that it has a connection to.
    pub fn peers(&self) -> Vec<usize> {
        lock(&self.endpoints).keys().copied().collect()
    }

    /// Connects on first use.
    pub async fn endpoint(&self, peer: usize) -> Result<Endpoint> {
        if let Some(endpoint) = lock(&self.endpoints).get(&peer) {
            return Ok(endpoint.clone());
        }
        let endpoint = self.worker.connect_worker(&self.addresses[peer]).await?;
        Ok(lock(&self.endpoints).entry(peer).or_insert(endpoint).clone())
    }

    /// Whether `peer` has dropped its communicator. As on one host, a put to it is no error.
    pub fn has_left(&self, peer: usize) -> bool {
        self.world.absent().contains(&peer) && !self.world.dead().contains(&peer)
    }

    /// Fails the communicator for want of `peer`.
    pub fn lose(&self, peer: usize) -> Error {
        self.job.fail(Subject::ACCESS.lost_ranks(&self.job, vec![peer]))
    }

    /// Waits for a transfer with `peer`, and gives `None` if that has left.
    pub fn wait<T>(&self, peer: usize, work: impl Future<Output = Result<T>>) -> Result<Option<T>> {
        let (mut vigil, mut work) = (Vigil::new(Subject::ACCESS), pin!(async { Ok(work.await) }));
        loop {
            match work.as_mut().wait_timeout(self.job.limits.timeout().min(TICK)) {
                Ok(Ok(value)) => return Ok(Some(value)),
                Ok(Err(error)) => return self.explain(peer, error).map(|()| None),
                Err(_) if self.world.gone().contains(&peer) && self.has_left(peer) => {
                    return Ok(None);
                }
                Err(_) => vigil.review(&self.job, &self.world, vec![peer])?,
            }
        }
    }

    /// Fails the communicator for a transfer that ended with `error`, unless `peer` has left. The
    /// news of why it went may be a little behind.
    #[cold]
    pub fn explain(&self, peer: usize, error: Error) -> Result<()> {
        if !matches!(error, Error::Closed(_) | Error::PeerLost { .. } | Error::Timeout { .. }) {
            return Err(self.job.fail(error));
        }
        let since = Instant::now();
        while self.world.awaits_reason(peer, since) {
            self.job.check()?;
            std::thread::sleep(TICK / 10);
        }
        self.job.check()?;
        if self.has_left(peer) { Ok(()) } else { Err(self.lose(peer)) }
    }
}

/// The state of one wait for ranks that may be on other hosts.
pub(crate) struct Vigil {
    subject: Subject,
    since: Instant,
    warned: bool,
}

impl Vigil {
    pub fn new(subject: Subject) -> Self {
        Self { subject, since: Instant::now(), warned: false }
    }

    /// Fails if the wait for `missing` must end.
    pub fn review(&mut self, job: &Job, world: &World, missing: Vec<usize>) -> Result<()> {
        job.check()?;
        let (subject, waited, mut lost) = (self.subject, self.since.elapsed(), world.gone());
        lost.retain(|rank| missing.contains(rank));
        if !lost.is_empty() {
            return Err(job.fail(subject.lost_ranks(job, lost)));
        } else if waited >= job.limits.timeout() {
            return Err(job.fail(subject.timeout_for(Some(job), missing, job.limits.timeout())));
        } else if job.limits.interrupted() {
            return Err(job.fail(subject.interrupted()));
        } else if waited >= WARN_AFTER && !std::mem::replace(&mut self.warned, true) {
            subject.warn_of(Some(job), missing, waited);
        }
        Ok(())
    }
}
