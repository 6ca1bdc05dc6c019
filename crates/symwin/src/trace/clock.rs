//! The clock of a record.
//!
//! Asking the system for the time is much of the cost of a small call. The processor's counter is
//! cheaper, but its rate is not known exactly. So it only decides whether the last answer still holds.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::record::now;

/// This host's clock, for one thread at a time. It may be behind by up to about two microseconds.
#[derive(Default)]
pub(super) struct Clock {
    time: AtomicU64,
    /// The counter at that time, or earlier.
    ticks: AtomicU64,
}

/// The processor's counter, and the ticks for which a time holds.
#[cfg(target_arch = "x86_64")]
#[inline]
fn counter() -> (u64, u64) {
    // SAFETY: every x86-64 has it. It runs at the nominal clock rate.
    (unsafe { std::arch::x86_64::_rdtsc() }, 4096)
}

#[cfg(not(target_arch = "x86_64"))]
fn counter() -> (u64, u64) {
    (0, 0)
}

impl Clock {
    /// Nanoseconds. They never go back, and are never zero.
    #[inline]
    pub fn read(&self) -> u64 {
        let (ticks, lifetime) = counter();
        // A counter that has gone back, on another core, seems to have gone far ahead.
        if ticks.wrapping_sub(self.ticks.load(Relaxed)) < lifetime {
            return self.time.load(Relaxed);
        }
        self.ticks.store(ticks, Relaxed);
        self.renew()
    }

    /// The exact time, for the end of a call that has a length.
    pub fn renew(&self) -> u64 {
        let time = now();
        self.time.store(time, Relaxed);
        time
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_never_ahead_and_never_far_behind() {
        let (clock, mut last) = (Clock::default(), 1);
        for _ in 0..100_000 {
            let (before, time, after) = (now(), clock.read(), now());
            assert!((last.max(before - 20_000)..=after).contains(&time));
            last = time;
        }
    }
}
