//! NCCL, with symwin's promises. `kernels/bridge.cu` has the protocol.
//!
//! A [`Call`] is one collective, in which NCCL's operations and the group's kernels take turns on
//! the caller's stream. Messages go beside it, in [`lanes`].

mod call;
mod lanes;
mod native;
mod pool;
mod reprieve;
mod span;
mod watchdog;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use symwin_hal::gpu::nccl::{Communicator, Id, Nccl};

pub(crate) use self::call::Call;
use self::lanes::Lanes;
pub(super) use self::native::on_switch;
use self::pool::Pool;
use self::reprieve::LINGER;
pub(crate) use self::span::Cut;
use self::span::{LANES, Span};
use self::watchdog::Watchdog;
use super::Engine;
use super::monitor::relayed_fault;
use crate::blame::Ranks;
use crate::job::Subject;
use crate::{Error, Result, invalid, lock};

pub(crate) struct Bridge {
    lanes: Lanes,
    watchdog: Watchdog,
    span: Arc<Span>,
    pool: Pool,
    /// The bytes that have been queued for other hosts, and to whom.
    sent: u64,
    peers: std::collections::BTreeSet<usize>,
}

/// What rank 0 tells the others: an id for each of NCCL's communicators, in hex.
pub(crate) type Invitation = Vec<String>;

impl Bridge {
    /// Loads NCCL, and on rank 0 makes the ids. Only ranks on several hosts need it for messages.
    pub fn invite(engine: &Engine) -> Result<Invitation> {
        let (job, _current) = (engine.job(), engine.gpu.enter_beside_captures()?);
        let nccl = Nccl::of(engine.gpu.properties.architecture.vendor())?;
        if engine.queue.has_siblings() {
            return Err(Error::Unsupported(format!(
                "{} is needed, which cannot join ranks that share a process and a GPU",
                nccl.name
            )));
        }
        let count = if job.world.is_some() { 1 + LANES } else { 1 };
        let count = if job.name(job.rank) == 0 { count } else { 0 };
        (0..count).map(|_| Ok(hex::encode(nccl.unique_id()?.0))).collect()
    }

    /// Collective. The next collective is number `calls + 1`. An error fails the communicator.
    pub fn new(engine: &mut Engine, ids: &Invitation, calls: u64) -> Result<Self> {
        let current = &engine.gpu.enter_beside_captures()?;
        let span = Arc::new(Span::new(engine, current, calls)?);
        let (job, nccl) = (&*span.job, Nccl::of(span.gpu.properties.architecture.vendor())?);
        let (lanes, watchdog) = (Lanes::new(&span, current)?, Watchdog::start(&span)?);
        for (index, (place, text)) in span.comms.iter().zip(ids).enumerate() {
            let mut id = Id([0; _]);
            hex::decode_to_slice(text, &mut id.0).map_err(|_| invalid!("rank 0 sent no id"))?;
            let ranks = (job.name(job.rank), job.whole_size());
            // The watchdog only finds it if it is in its place before a fault.
            let mut place = lock(place);
            job.check()?;
            *place = span.heed(Communicator::begin(nccl, current, id, ranks));
            drop(place);
            span.await_ready(index, Subject::Creation)?;
        }
        if ids.len() > LANES {
            lanes.rehearse(current)?;
        }
        span.progress().good.store(calls, Relaxed);
        let (pool, sent, peers) = Default::default();
        Ok(Self { lanes, watchdog, span, pool, sent, peers })
    }

    /// Fails if a kernel has found a fault, or poisoned an output because of one.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.span.collect_verdict()?;
        match self.span.progress().spoiled.load(Acquire) {
            0 => Ok(()),
            _ => Err(relayed_fault(&self.span.job, Subject::Apart("a call"), Ranks(0), false)),
        }
    }

    /// Makes the last collective that has begun the one that errors name, here and on other hosts.
    pub fn publish_call(&self) {
        self.span.publish_call();
    }

    /// The number of the last collective whose output is right.
    pub fn last_good_call(&self) -> u64 {
        self.span.progress().good.load(Acquire)
    }

    /// The number of the first collective whose output was poisoned.
    pub fn first_spoiled_call(&self) -> Option<u64> {
        Some(self.span.progress().first_spoiled.load(Acquire)).filter(|&number| number != 0)
    }

    /// Stops waiting for `ranks`.
    pub fn shun(&self, ranks: &[usize]) {
        lock(&self.span.shunned).extend(ranks);
    }

    /// The bytes that it has queued for other hosts, and the ranks that they were for.
    pub fn traffic(&self) -> (u64, usize) {
        (self.sent, self.peers.len())
    }

    pub fn bytes(&self) -> usize {
        self.pool.bytes()
    }

    /// Waits for the rank's calls, and frees NCCL's communicators, which ends any started message.
    /// `is_heard` says that no peer still needs what this rank has sent.
    pub fn end(&mut self, is_heard: bool) {
        self.span.awaited.iter().for_each(|awaited| awaited.store(0, Relaxed));
        let thread = self.watchdog.end(if is_heard { Duration::ZERO } else { LINGER });
        if let Some(thread) = thread {
            let _ = thread.join();
            self.lanes.end();
        }
    }

    /// The buffers of started messages are about to be dropped, so NCCL may not linger over them.
    pub fn give_up_started(&mut self) {
        if self.lanes.has_started() {
            self.watchdog.end(Duration::ZERO);
        }
    }
}
