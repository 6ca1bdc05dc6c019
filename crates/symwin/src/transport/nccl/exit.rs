//! A kernel of NCCL ends before all its data has left the host. An abort would lose that data, and
//! so would the end of the process.

use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use symwin_hal::exit::wait_until;
use symwin_hal::fork::Origin;

/// How long the data gets, unless the peers have said that they have it.
pub(super) const LINGER: Duration = Duration::from_secs(1);

static HELD: AtomicUsize = AtomicUsize::new(0);
static ORIGIN: OnceLock<Origin> = OnceLock::new();

/// While one lives, the process lingers at its exit.
pub(super) struct ExitGuard(());

impl ExitGuard {
    pub fn new() -> Self {
        ORIGIN.get_or_init(|| {
            // SAFETY: the hook does not unwind. NCCL is loaded by now, so its own run later.
            unsafe { libc::atexit(linger) };
            Origin::here()
        });
        HELD.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for ExitGuard {
    fn drop(&mut self) {
        HELD.fetch_sub(1, Relaxed);
    }
}

extern "C" fn linger() {
    if ORIGIN.get().is_some_and(|origin| !origin.forked()) {
        wait_until(LINGER, || HELD.load(Relaxed) == 0);
    }
}
