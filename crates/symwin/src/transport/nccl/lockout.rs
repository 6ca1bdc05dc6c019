//! A message between hosts is a kernel of NCCL's, which no other context can take over. This ends the
//! deadlock that follows from that.
//!
//! A thread that loads a kernel or frees memory waits for the GPU, and holds up every launch meanwhile.
//! So it waits for a pending message, and keeps one that has still to connect from starting. If the
//! peer is waiting for this rank in turn, none of them can go on.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::state::NcclState;
use crate::base::{Error, Result, spawn};
use crate::control::Subject;
use crate::gpu::{GpuContext, PATIENCE};

/// How long the waits must form a cycle, since a peer whose GPU waits may yet send on another stream.
const CYCLE_TIME: Duration = Duration::from_secs(10);

/// A thread of the watchdog's, since that must not wait for the driver or for other ranks itself.
struct Aside<T> {
    since: Instant,
    thread: JoinHandle<T>,
}

impl<T: Send + 'static> Aside<T> {
    /// Starts `work` again, at most once in a while, and then gives the last one's result.
    fn repeat(last: &mut Option<Self>, work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        let ended = last.take_if(|it| it.thread.is_finished() && it.since.elapsed() >= PATIENCE);
        if last.is_none() {
            *last =
                spawn("lockout", work).ok().map(|thread| Self { since: Instant::now(), thread });
        }
        ended?.thread.join().ok()
    }
}

#[derive(Default)]
pub(super) struct Lockout {
    /// Makes a launch, to find out whether the driver takes any.
    probe: Option<Aside<Result<()>>>,
    /// Follows the waits, and tells of them if they lead back to this rank.
    inquiry: Option<Aside<Option<String>>>,
    in_cycle_since: Option<Instant>,
}

impl Lockout {
    /// Whether the driver has been holding up this process's launches.
    pub fn is_held(&self) -> bool {
        self.probe
            .as_ref()
            .is_some_and(|it| !it.thread.is_finished() && it.since.elapsed() >= PATIENCE)
    }

    /// One look, at the `peers` that messages have long been waiting for.
    pub fn review(&mut self, state: &Arc<NcclState>, peers: Vec<usize>) -> Result<()> {
        if !peers.is_empty() {
            let state = state.clone();
            Aside::repeat(&mut self.probe, move || GpuContext::of(state.gpu).probe(&state.probed));
        }
        if peers.is_empty() || !self.is_held() {
            (self.inquiry, self.in_cycle_since) = (None, None);
            return Ok(());
        }
        let (group, own) = (state.group.clone(), state.group.own_rank());
        let inquire = move || {
            let stall = Subject::Transfer.stall(&group.limits, peers, PATIENCE);
            let is_own = stall.causes.iter().any(|who| who.key == group.limits.seat.own.key);
            is_own.then_some(stall.details)
        };
        let Some(found) = Aside::repeat(&mut self.inquiry, inquire) else { return Ok(()) };
        self.in_cycle_since = found.as_ref().map(|_| self.in_cycle_since.unwrap_or(Instant::now()));
        let most = CYCLE_TIME.min(state.group.limits.timeout() / 10);
        match found.filter(|_| self.in_cycle_since.is_some_and(|since| since.elapsed() >= most)) {
            None => Ok(()),
            Some(cycle) => Err(Error::InvalidUsage(format!(
                "rank {own} has a message with another host pending, and can launch nothing: a thread \
                 is loading a kernel or freeing memory, and the driver holds up all launches until the \
                 GPU is idle. Wait for the message first, or set CUDA_MODULE_LOADING=EAGER and free no \
                 GPU memory while it is pending{cycle}"
            ))),
        }
    }
}
