//! Sleeping on a word that other processes map too.

use std::sync::atomic::AtomicU32;
use std::time::Duration;

use rustix::thread::futex::{self, Flags};

/// Sleeps while `word` holds `expected`, for at most `limit`. It may also return for no reason.
pub fn sleep(word: &AtomicU32, expected: u32, limit: Duration) {
    // Every outcome (woken, changed, interrupted, timed out) sends the caller to look again.
    let _ = futex::wait(word, Flags::empty(), expected, limit.try_into().ok().as_ref());
}

/// Wakes all who sleep on `word`.
pub fn wake_all(word: &AtomicU32) {
    // This only fails for an unmapped word, and a reference is mapped.
    let _ = futex::wake(word, Flags::empty(), i32::MAX as u32);
}
