//! Watching and aborting a communicator from any thread.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use super::comm::Comm;
use crate::base::{Error, GlobalRank, Result, checked_timeout};
use crate::control::{LocalGroup, Seat, lateness};
use crate::trace::Lateness;

/// Lets other threads watch and abort a [`Comm`], even while it waits. It keeps none of the
/// communicator's files or memory alive.
#[derive(Clone)]
pub struct Control {
    group: Weak<LocalGroup>,
    seat: Arc<Seat>,
    timeout_ns: Arc<AtomicU64>,
    fault: Arc<OnceLock<(Error, Instant)>>,
}

impl Comm {
    /// The timeout, the name, the fault and the abort, which other threads may hold.
    pub fn control(&self) -> Control {
        let LocalGroup { limits, fault, .. } = &*self.group;
        let (seat, timeout_ns) = (limits.seat.clone(), limits.timeout_ns.clone());
        Control { group: Arc::downgrade(&self.group), seat, timeout_ns, fault: fault.clone() }
    }

    /// For NCCL's ABI: the fault that the next call would get, for a watchdog, which may take long to
    /// stop the program. Failed calls go on holding their streams, now for as long as the timeout.
    #[doc(hidden)]
    pub fn check_for_watchdog(&self) -> Result<()> {
        let limits = &self.group.limits;
        let wait_longer =
            |_: &_| limits.set_fault_timeout(limits.timeout().max(limits.fault_timeout()));
        self.check_open().and_then(|()| self.backend.check().inspect_err(wait_longer))
    }
}

impl Control {
    pub(super) fn group(&self) -> Option<Arc<LocalGroup>> {
        self.group.upgrade()
    }

    /// How long any one wait may last.
    pub fn timeout(&self) -> Duration {
        Duration::from_nanos(self.timeout_ns.load(Relaxed))
    }

    /// Changes the timeout of this rank, for waits that are under way too.
    pub fn set_timeout(&self, timeout: Duration) -> Result<()> {
        let nanoseconds = checked_timeout(timeout)?.as_nanos().try_into().unwrap_or(u64::MAX);
        self.timeout_ns.store(nanoseconds, Relaxed);
        Ok(())
    }

    /// What errors, warnings and `symwin status` call the communicator.
    pub fn name(&self) -> Option<String> {
        self.seat.name.lock().clone()
    }

    /// Changes that on this rank, as for one that came of a split.
    pub fn set_name(&self, name: Option<String>) {
        self.group().inspect(|group| group.record.set_name(name.as_deref()));
        *self.seat.name.lock() = name;
    }

    /// How long each rank has kept the others waiting, in the last few thousand calls. It is not
    /// collective: a thread of each rank answers, and one that does not is given up after 1.5 s.
    pub fn stats(&self) -> Result<Lateness> {
        let group = self.group().filter(|group| !group.origin.forked());
        let closed = || Error::Closed("the communicator is closed, or another process's".into());
        Ok(lateness(&*group.ok_or_else(closed)?))
    }

    /// Each rank as its whole job knows it, and as [`Error::causes`] gives it.
    pub fn members(&self) -> &[GlobalRank] {
        &self.seat.roster
    }

    /// The communicator's fault, without waiting. It also tells of a dead rank that no call has
    /// needed yet. Once it has given an error, failed GPU calls no longer hold their streams.
    pub fn poll(&self) -> Result<()> {
        self.peek().inspect_err(|_| self.dismiss_calls())
    }

    fn peek(&self) -> Result<()> {
        let Some(group) = self.group() else {
            return self.fault.get().map_or(Ok(()), |(fault, _)| Err(fault.clone()));
        };
        group.check()?;
        let dead = group.dead_anywhere();
        if dead.is_empty() {
            return Ok(());
        }
        let or_silent = if group.membership.is_some() { " or fell silent" } else { "" };
        Err(group.lose(&dead, format!("the process of {} ended{or_silent}", group.names(&dead))))
    }

    /// For bindings: the program gives up on the calls that are queued, so a fault of theirs need not
    /// stop it.
    #[doc(hidden)]
    pub fn dismiss_calls(&self) {
        self.group().inspect(|group| group.notice.give());
    }

    /// Fails the communicator on every rank, and ends their waits, on the host and in kernels.
    /// This rank gets [`Error::Aborted`], and the others [`Error::PeerLost`].
    pub fn abort(&self) {
        if let Some(group) = self.group() {
            group.aborts.fetch_add(1, Relaxed);
            group.fail(Error::Aborted("the communicator was aborted".into()));
            group.notice.give();
        }
    }
}

impl std::fmt::Debug for Control {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Control(rank={}, size={})", self.seat.rank, self.seat.size)
    }
}
