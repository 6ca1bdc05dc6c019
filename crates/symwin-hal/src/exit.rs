//! Keeping threads out of a vendor's library while the exit of the process runs its destructors.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::fork::ProcessLocal;
use crate::{Error, Result, poll_until};

/// How often an exit looks at what it waits for.
pub const PAUSE: Duration = Duration::from_micros(500);

/// Set in a gate's count of guards once the exit waits for them.
const CLOSING: usize = 1 << (usize::BITS - 1);

/// Counts the threads that are inside one library, so that an exit can wait for them.
pub struct ExitGate(ProcessLocal<AtomicUsize>);

/// The exit waits while one lives.
pub struct ExitGuard(&'static AtomicUsize);

impl ExitGate {
    /// One that is open.
    #[expect(clippy::new_without_default, reason = "it is for statics")]
    pub const fn new() -> Self {
        Self(ProcessLocal::new())
    }

    /// Fails once [`close`](Self::close) has been called and the last guard has gone.
    pub fn enter(&'static self) -> Result<ExitGuard> {
        let one_more = |guards| (guards != CLOSING).then_some(guards + 1);
        self.0.fetch_update(SeqCst, SeqCst, one_more).map_err(|_| exiting())?;
        Ok(ExitGuard(&self.0))
    }

    /// Waits for the last guard to go, at most for `limit`.
    pub fn close(&self, limit: Duration) {
        self.0.fetch_or(CLOSING, SeqCst);
        poll_until(limit, PAUSE, || self.0.load(SeqCst) == CLOSING);
    }
}

impl Drop for ExitGuard {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

/// The error of a call that comes too late.
pub fn exiting() -> Error {
    Error::Closed("the process is exiting".into())
}
