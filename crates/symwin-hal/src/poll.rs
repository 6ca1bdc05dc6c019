//! A bounded wait for something that wakes nobody.

use std::time::{Duration, Instant};

/// Looks after each `pause` until `is_done`, at most for `limit`.
pub fn poll_until(limit: Duration, pause: Duration, is_done: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_done() && start.elapsed() < limit {
        std::thread::sleep(pause);
    }
}
