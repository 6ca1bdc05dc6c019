//! What a forked child must know, and what it must not keep.

use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

static FORKS: AtomicU32 = AtomicU32::new(0);
/// A bit for each [`Uninherited`] descriptor, up to Linux's usual limit. A child can take no lock.
static MARKS: [AtomicU64; (1 << 20) / 64] = [const { AtomicU64::new(0) }; _];
static WORDS_IN_USE: AtomicUsize = AtomicUsize::new(0);

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    // SAFETY: these are plain system calls, and they replace only descriptors that are marked.
    unsafe {
        // Their numbers stay taken, since the child may yet drop their owners.
        let dummy = libc::eventfd(0, libc::EFD_CLOEXEC);
        for (index, word) in MARKS.iter().take(WORDS_IN_USE.load(Relaxed)).enumerate() {
            let marks = word.swap(0, Relaxed);
            for bit in (0..64).filter(|bit| marks >> bit & 1 == 1) {
                libc::dup3(dummy, (64 * index + bit) as i32, libc::O_CLOEXEC);
            }
        }
        libc::close(dummy);
    }
}

/// Remembers the process that made an object. A forked child holds a copy that it must not use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin(u32);

impl Origin {
    /// The calling process.
    pub fn here() -> Self {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            // SAFETY: the handler takes no lock and no memory, so it is allowed after a fork.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        });
        Self(FORKS.load(Relaxed))
    }

    /// Whether the calling process is a forked descendant of the origin. It makes no system call.
    #[inline]
    pub fn forked(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }
}

/// A pipe or socket whose end tells of this process's. A forked child finds a dummy in its place,
/// and so cannot hide that by living on.
#[derive(Debug)]
pub struct Uninherited<T: AsFd>(T);

impl<T: AsFd> Uninherited<T> {
    /// Keeps `owner`'s descriptor from children that are forked from now on.
    pub fn new(owner: T) -> Self {
        Origin::here();
        let fd = owner.as_fd().as_raw_fd() as usize;
        WORDS_IN_USE.fetch_max(fd / 64 + 1, Relaxed);
        MARKS.get(fd / 64).map(|word| word.fetch_or(1 << (fd % 64), Relaxed));
        Self(owner)
    }
}

impl<T: AsFd> Drop for Uninherited<T> {
    fn drop(&mut self) {
        let fd = self.0.as_fd().as_raw_fd() as usize;
        MARKS.get(fd / 64).map(|word| word.fetch_and(!(1 << (fd % 64)), Relaxed));
    }
}

impl<T: AsFd> AsFd for Uninherited<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl<T: AsFd> Deref for Uninherited<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsFd> DerefMut for Uninherited<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}
