//! Telling a forked child from its parent without a system call.

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// Remembers the process that made an object. A forked child holds a copy that it must not use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin(u32);

impl Origin {
    /// The calling process.
    pub fn here() -> Self {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            // SAFETY: the handler only touches an atomic, which is allowed after a fork.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        });
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether the calling process is a forked descendant of the origin.
    #[inline]
    pub fn forked(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}
