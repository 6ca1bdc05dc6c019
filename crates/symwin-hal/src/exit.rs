//! Keeping threads out of a vendor's library while the exit of the process runs its destructors.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::fork::ProcessLocal;
use crate::{Error, Result};

/// Counts the threads that are inside one library, so that an exit can wait for them.
pub struct ExitGate(ProcessLocal<Mutex<State>>);

#[derive(Default)]
struct State {
    guards: usize,
    is_closing: bool,
}

/// The exit waits while one lives.
pub struct ExitGuard(&'static Mutex<State>);

impl ExitGate {
    /// One that is open.
    #[expect(clippy::new_without_default, reason = "it is for statics")]
    pub const fn new() -> Self {
        Self(ProcessLocal::new())
    }

    /// Fails once [`close`](Self::close) has been called and the last guard has gone.
    pub fn enter(&'static self) -> Result<ExitGuard> {
        let mut state = self.0.lock();
        if state.is_closing && state.guards == 0 {
            return Err(exiting());
        }
        state.guards += 1;
        Ok(ExitGuard(&self.0))
    }

    /// Waits for the last guard to go, at most for `limit`.
    pub fn close(&self, limit: Duration) {
        self.0.lock().is_closing = true;
        wait_until(limit, || self.0.lock().guards == 0);
    }
}

impl Drop for ExitGuard {
    fn drop(&mut self) {
        self.0.lock().guards -= 1;
    }
}

/// The error of a call that comes too late.
pub fn exiting() -> Error {
    Error::Closed("the process is exiting".into())
}

/// Looks now and then until `is_done`, at most for `limit`.
pub fn wait_until(limit: Duration, is_done: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_done() && start.elapsed() < limit {
        std::thread::sleep(Duration::from_micros(500));
    }
}
