//! A kernel of NCCL ends before all its data has left the host. An abort would lose that data, and
//! so would the end of the process.

use std::sync::Once;
use std::time::Duration;

use symwin_hal::exit::{ExitGate, ExitGuard};

/// How long the data gets, unless the peers have said that they have it.
pub(super) const LINGER: Duration = Duration::from_secs(1);

static NCCL: ExitGate = ExitGate::new();

/// While it lives, the process lingers at its exit. There is none once it has lingered.
pub(super) fn exit_guard() -> Option<ExitGuard> {
    static HOOK: Once = Once::new();
    // SAFETY: the hook does not unwind. NCCL is loaded by now, so its own run later.
    HOOK.call_once(|| _ = unsafe { libc::atexit(linger) });
    NCCL.enter().ok()
}

extern "C" fn linger() {
    NCCL.close(LINGER);
}
