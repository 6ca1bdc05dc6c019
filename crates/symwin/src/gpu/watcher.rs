//! The host may be anywhere while a kernel waits. So one thread for each GPU tells the kernels of
//! every communicator of dead peers and aborts, and the communicators of their kernels' faults.
//!
//! It makes no call of the driver and waits for nothing, so that no communicator holds up another.

use std::sync::Arc;
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use parking_lot::Mutex;

use super::hold::review_holds;
use super::siblings::review_siblings;
use super::status::KernelStatus;
use crate::base::{Result, ServiceThread};
use crate::control::TICK;

/// Its thread runs while it has a rank to watch.
#[derive(Default)]
pub(crate) struct Watcher(Mutex<WatchList>);

#[derive(Default)]
struct WatchList {
    ranks: Vec<Arc<KernelStatus>>,
    thread: Option<ServiceThread<()>>,
}

impl Watcher {
    pub fn watch(&'static self, status: &Arc<KernelStatus>) -> Result<()> {
        let mut state = self.0.lock();
        if state.thread.is_none() {
            state.thread = Some(ServiceThread::start("watcher", |stop| {
                while stop.recv_timeout(TICK / 2) == Err(RecvTimeoutError::Timeout) {
                    let ranks = &self.0.lock().ranks;
                    ranks.iter().for_each(KernelStatus::exchange_news);
                    review_siblings(ranks);
                    review_holds(ranks, TICK / 2);
                }
            })?);
        }
        state.ranks.push(status.clone());
        Ok(())
    }

    /// The longest that a kernel has now been waiting, of any communicator.
    pub fn longest_wait(&self) -> Duration {
        let waited = |rank: &Arc<KernelStatus>| rank.waited().max(*rank.network_wait.lock());
        self.0.lock().ranks.iter().map(waited).max().unwrap_or_default()
    }

    pub fn forget(&self, status: &Arc<KernelStatus>) {
        let mut state = self.0.lock();
        state.ranks.retain(|other| !Arc::ptr_eq(other, status));
        let idle = if state.ranks.is_empty() { state.thread.take() } else { None };
        drop(state);
        idle.into_iter().for_each(ServiceThread::join);
    }
}
