//! The blocking form of every call.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use symwin_hal::{Error, Result};

/// Blocks on a future, with no executor: `endpoint.recv(0).wait()`.
pub trait Wait<T>: Future<Output = Result<T>> + Sized {
    /// Blocks until the call ends.
    fn wait(self) -> Result<T> {
        block_on(self, None)
    }

    /// Blocks for at most `timeout`, and then cancels the call and gives [`Error::Timeout`].
    fn wait_timeout(self, timeout: Duration) -> Result<T> {
        block_on(self, Instant::now().checked_add(timeout).map(|deadline| (deadline, timeout)))
    }
}

impl<T, F: Future<Output = Result<T>>> Wait<T> for F {}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.unpark();
    }
}

fn new_waker() -> Waker {
    Arc::new(Unpark(thread::current())).into()
}

fn block_on<T>(
    future: impl Future<Output = Result<T>>,
    limit: Option<(Instant, Duration)>,
) -> Result<T> {
    thread_local!(static WAKER: Waker = new_waker());
    let mut future = pin!(future);
    let mut run = |waker: &Waker| {
        loop {
            if let Poll::Ready(outcome) = future.as_mut().poll(&mut Context::from_waker(waker)) {
                return outcome;
            }
            let Some((deadline, timeout)) = limit else {
                thread::park();
                continue;
            };
            let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                let message = format!("the call did not end within {timeout:?}");
                return Err(Error::timeout(Vec::new(), message));
            };
            thread::park_timeout(left);
        }
    };
    // The thread's own waker is gone while the thread exits.
    WAKER.try_with(&mut run).unwrap_or_else(|_| run(&new_waker()))
}
