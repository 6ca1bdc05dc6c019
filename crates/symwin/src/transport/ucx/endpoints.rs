//! The way to other hosts for puts, gets and signals, which any thread of a rank may take.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Instant;

use parking_lot::Mutex;
use symwin_msg::{Endpoint, Wait, Worker, WorkerAddress};

use crate::base::{Error, Result};
use crate::control::{Deadline, LocalGroup, Membership, Subject, TICK};

pub(crate) struct RmaEndpoints {
    pub group: Arc<LocalGroup>,
    pub membership: Arc<Membership>,
    pub worker: Worker,
    addresses: Vec<WorkerAddress>,
    endpoints: Mutex<BTreeMap<usize, Endpoint>>,
    /// The bytes of data sent to other hosts.
    pub sent: AtomicU64,
}

impl RmaEndpoints {
    pub fn new(
        group: &Arc<LocalGroup>,
        membership: &Arc<Membership>,
        worker: &Worker,
        addresses: Vec<WorkerAddress>,
    ) -> Self {
        let (group, membership, worker) = (group.clone(), membership.clone(), worker.clone());
        Self { group, membership, worker, addresses, endpoints: Mutex::default(), sent: 0.into() }
    }

    /// The ranks that it has a connection to.
    pub fn peers(&self) -> Vec<usize> {
        self.endpoints.lock().keys().copied().collect()
    }

    /// Connects on first use.
    pub async fn endpoint(&self, peer: usize) -> Result<Endpoint> {
        if let Some(endpoint) = self.endpoints.lock().get(&peer) {
            return Ok(endpoint.clone());
        }
        let endpoint = self.worker.connect_worker(&self.addresses[peer]).await?;
        Ok(self.endpoints.lock().entry(peer).or_insert(endpoint).clone())
    }

    /// Whether `peer` has dropped its communicator.
    pub fn has_left(&self, peer: usize) -> bool {
        self.membership.absent().contains(&peer) && !self.membership.dead().contains(&peer)
    }

    /// For a peer that has left: fails the communicator if a put's data never reached it. An add to
    /// its signal loses nothing, since it can no longer wait.
    pub fn check_puts_arrived(&self, peer: usize) -> Result<()> {
        if self.membership.has_missed_puts(peer) { Err(self.lose(peer)) } else { Ok(()) }
    }

    /// Fails the communicator for want of `peer`.
    pub fn lose(&self, peer: usize) -> Error {
        self.group.fail(Subject::ACCESS.lost(&self.group, vec![peer]))
    }

    /// Waits for a transfer with `peer`, and gives `None` if that has left.
    pub fn wait<T>(&self, peer: usize, work: impl Future<Output = Result<T>>) -> Result<Option<T>> {
        let (mut deadline, mut work) =
            (Deadline::new(&self.group, Subject::ACCESS), pin!(async { Ok(work.await) }));
        loop {
            match work.as_mut().wait_timeout(self.group.limits.timeout().min(TICK)) {
                Ok(Ok(value)) => return Ok(Some(value)),
                Ok(Err(error)) => return self.explain(peer, error).map(|()| None),
                Err(_) if self.membership.gone().contains(&peer) && self.has_left(peer) => {
                    return self.check_puts_arrived(peer).map(|()| None);
                }
                Err(_) => deadline.review_remote(vec![peer])?,
            }
        }
    }

    /// Fails the communicator for a transfer that ended with `error`, unless `peer` has left with
    /// all puts. The news of why it went may be a little behind.
    #[cold]
    pub fn explain(&self, peer: usize, error: Error) -> Result<()> {
        if !matches!(error, Error::Closed(_) | Error::PeerLost { .. } | Error::Timeout { .. }) {
            return Err(self.group.fail(error));
        }
        let since = Instant::now();
        while self.membership.awaits_reason(peer, since) {
            self.group.check()?;
            std::thread::sleep(TICK / 10);
        }
        self.group.check()?;
        if self.has_left(peer) { self.check_puts_arrived(peer) } else { Err(self.lose(peer)) }
    }
}
