//! An exit waits for a compilation on another thread, which the compiler's destructors would crash.
//!
//! An `atexit` handler would come too late, since the compiler registers more destructors as it
//! works, and the newest run first. Only those of the exiting thread's locals run before them all.

use std::time::Duration;

use crate::Result;
use crate::exit::{ExitGate, ExitGuard};

const LONGEST_COMPILATION: Duration = Duration::from_secs(30);

static COMPILER: ExitGate = ExitGate::new();

struct ThreadEnd;

impl Drop for ThreadEnd {
    fn drop(&mut self) {
        if is_main_thread() {
            COMPILER.close(LONGEST_COMPILATION);
        }
    }
}

thread_local!(static END: ThreadEnd = const { ThreadEnd });

/// The main thread may never make a call, so it is caught as it loads symwin.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn watch_this_thread() {
        END.with(|_| ());
    }
    watch_this_thread
};

fn is_main_thread() -> bool {
    rustix::thread::gettid() == rustix::process::getpid()
}

/// To be held inside the compiler. The main thread needs none, so its exit handlers can compile.
pub(super) fn guard() -> Result<Option<ExitGuard>> {
    (!is_main_thread()).then(|| COMPILER.enter()).transpose()
}
