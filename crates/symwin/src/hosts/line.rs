//! The way to other hosts for puts, gets and signals, which any thread of a rank may take.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use symwin_msg::{Endpoint, Wait, Worker, WorkerAddress};

use super::control::{GRACE, World};
use crate::job::{Job, Subject, TICK, WARN_AFTER};
use crate::{Error, Result, lock};

const SUBJECT: Subject = Subject::Apart("a put, get or signal");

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
        self.job.fail(SUBJECT.lost_ranks(&self.job, vec![peer]))
    }

    /// Waits for a transfer with `peer`, and gives `None` if that has left.
    pub fn wait<T>(&self, peer: usize, work: impl Future<Output = Result<T>>) -> Result<Option<T>> {
        let (job, since, mut warned) = (&*self.job, Instant::now(), false);
        let mut work = pin!(async { Ok(work.await) });
        loop {
            match work.as_mut().wait_timeout(job.limits.timeout().min(TICK)) {
                Ok(Ok(value)) => return Ok(Some(value)),
                Ok(Err(error)) => return self.explain(peer, error).map(|()| None),
                Err(_) => job.check()?,
            }
            let waited = since.elapsed();
            if self.world.gone().contains(&peer) {
                return if self.has_left(peer) { Ok(None) } else { Err(self.lose(peer)) };
            } else if waited >= job.limits.timeout() {
                return Err(job.fail(SUBJECT.timeout_for(Some(job), vec![peer], waited)));
            } else if job.limits.interrupted() {
                return Err(job.fail(SUBJECT.interrupted()));
            } else if waited >= WARN_AFTER && !std::mem::replace(&mut warned, true) {
                SUBJECT.warn_of(Some(job), vec![peer], waited);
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
        while !self.world.absent().contains(&peer) && since.elapsed() < 3 * GRACE {
            self.job.check()?;
            std::thread::sleep(TICK / 10);
        }
        self.job.check()?;
        if self.has_left(peer) { Ok(()) } else { Err(self.lose(peer)) }
    }
}
