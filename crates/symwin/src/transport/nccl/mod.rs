//! NCCL, with symwin's promises. `kernels/network/nccl.cu` has the protocol.
//!
//! A [`NcclCall`] is one collective, in which NCCL's operations and the group's kernels take turns on
//! the caller's stream. Messages go beside it, in [`messages`].

mod call;
mod exit;
mod groups;
mod link;
mod lockout;
mod messages;
mod native;
mod pipeline;
mod pool;
mod state;
mod watchdog;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use symwin_hal::gpu::nccl::{Id, Nccl};

pub(crate) use self::call::NcclCall;
use self::exit::LINGER;
use self::link::Links;
use self::messages::NcclMessages;
pub(crate) use self::pipeline::{Piece, SLOTS, Task};
use self::pool::BlockPool;
pub(crate) use self::state::Cut;
use self::state::{LANES, NcclState};
use self::watchdog::start_watchdog;
use crate::base::{Error, Ranks, Result, ServiceThread, invalid};
use crate::control::Subject;
use crate::gpu::{GpuRank, relayed_fault};
use crate::transport::ucx::RmaEndpoints;

pub(crate) struct NcclTransport {
    messages: NcclMessages,
    watchdog: Option<ServiceThread<Duration>>,
    state: Arc<NcclState>,
    pool: BlockPool,
    /// The bytes that have been queued for other hosts, and to whom.
    sent: u64,
    peers: std::collections::BTreeSet<usize>,
}

/// What rank 0 tells the others: the ids of NCCL's communicators that all ranks make, in hex.
pub(crate) type NcclIds = Vec<String>;

impl NcclTransport {
    /// Loads NCCL, and on rank 0 makes the ids. A group that `is_eager` has some for messages too.
    pub fn make_ids(gpu_rank: &GpuRank, is_eager: bool) -> Result<NcclIds> {
        let (group, _current) = (gpu_rank.group(), gpu_rank.gpu.enter_beside_captures()?);
        let nccl = Nccl::of(gpu_rank.gpu.properties.architecture.vendor())?;
        if gpu_rank.queue.has_siblings() {
            return Err(Error::Unsupported(format!(
                "{} is needed, which cannot join ranks that share a process and a GPU",
                nccl.name
            )));
        }
        let count = if is_eager { 1 + LANES } else { 1 };
        let count = if group.own_rank() == 0 { count } else { 0 };
        (0..count).map(|_| Ok(hex::encode(nccl.unique_id()?.0))).collect()
    }

    /// Collective. The next collective is number `calls + 1`. Only ranks on several hosts have a
    /// `network`, and need NCCL for messages. An error fails the communicator.
    pub fn new(
        gpu_rank: &GpuRank,
        ids: &NcclIds,
        network: Option<RmaEndpoints>,
        calls: u64,
    ) -> Result<Self> {
        let (current, has_messages) = (&gpu_rank.gpu.enter_beside_captures()?, network.is_some());
        let links = Links::new(network.filter(|_| ids.len() == 1).map(Arc::new));
        let state = Arc::new(NcclState::new(gpu_rank, current, links, calls)?);
        let (messages, watchdog) =
            (NcclMessages::new(&state, current)?, Some(start_watchdog(&state)?));
        let of_lanes = (0..LANES).map(|lane| state.links.of_all_peers(lane));
        for (text, link) in ids.iter().zip([state.links.calls.clone()].into_iter().chain(of_lanes))
        {
            let mut id = Id([0; _]);
            hex::decode_to_slice(text, &mut id.0).map_err(|_| invalid!("rank 0 sent no id"))?;
            state.begin_link(&link, id, (state.group.own_rank(), state.group.world_size()));
            state.await_ready(&link, Subject::Creation)?;
        }
        if has_messages {
            messages.warm_up(current)?;
        }
        state.progress().good.store(calls, Relaxed);
        let (pool, sent, peers) = Default::default();
        Ok(Self { messages, watchdog, state, pool, sent, peers })
    }

    /// Fails if a kernel has found a fault, or poisoned an output because of one.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.state.collect_disagreement()?;
        match self.state.progress().spoiled.load(Acquire) {
            0 => Ok(()),
            _ => Err(relayed_fault(&self.state.group, Subject::Apart("a call"), Ranks(0), false)),
        }
    }

    /// Makes the last collective that has begun the one that errors name, here and on other hosts.
    pub fn publish_call(&self) {
        self.state.publish_call();
    }

    /// The number of the last collective whose output is right.
    pub fn last_good_call(&self) -> u64 {
        self.state.progress().good.load(Acquire)
    }

    /// The number of the first collective whose output was poisoned.
    pub fn first_spoiled_call(&self) -> Option<u64> {
        Some(self.state.progress().first_spoiled.load(Acquire)).filter(|&number| number != 0)
    }

    /// Stops waiting for `ranks`.
    pub fn exclude(&self, ranks: &[usize]) {
        self.state.shunned.lock().extend(ranks);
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
        self.state.awaited.iter().for_each(|awaited| awaited.store(0, Relaxed));
        if let Some(watchdog) = self.watchdog.take().filter(|_| !self.state.group.origin.forked()) {
            watchdog.send(if is_heard { Duration::ZERO } else { LINGER });
            watchdog.join();
            self.messages.end();
        }
    }

    /// The buffers of started messages are about to be dropped, so NCCL may not linger over them.
    pub fn give_up_started(&mut self) {
        if self.messages.has_started() {
            self.watchdog.take().iter().for_each(|watchdog| watchdog.send(Duration::ZERO));
        }
    }
}
