//! When a fork must wait, what its child must know, and what the child must not keep.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};
use std::time::Duration;

use crate::exit::PAUSE;
use crate::poll_until;

/// How long a fork waits for calls [`without_forks`], one of which may want a lock that it holds.
const LONGEST_CALL: Duration = Duration::from_secs(10);

/// One for each call [`without_forks`], and [`ONE_FORK`] for each fork.
static UNDER_WAY: AtomicU64 = AtomicU64::new(0);
const ONE_FORK: u64 = 1 << 32;
thread_local! {
    /// This thread's share of those calls. One may fork itself, as a driver does to run a helper.
    static OWN_CALLS: Cell<u64> = const { Cell::new(0) };
}
static FORKS: AtomicU32 = AtomicU32::new(0);
/// A bit for each [`Uninherited`] descriptor, up to Linux's usual limit. A child can take no lock.
static MARKS: [AtomicU64; (1 << 20) / 64] = [const { AtomicU64::new(0) }; _];
static WORDS_IN_USE: AtomicUsize = AtomicUsize::new(0);

/// The handlers are set as symwin loads, since a fork that has begun would miss later ones.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn watch_forks() {
        // SAFETY: the handlers take no lock and no memory, so they are allowed around a fork.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    }
    watch_forks
};

extern "C" fn before_fork() {
    UNDER_WAY.fetch_add(ONE_FORK, AcqRel);
    poll_until(LONGEST_CALL, PAUSE, || UNDER_WAY.load(Acquire) % ONE_FORK == OWN_CALLS.get());
}

extern "C" fn in_parent() {
    UNDER_WAY.fetch_sub(ONE_FORK, Release);
}

extern "C" fn in_child() {
    UNDER_WAY.store(OWN_CALLS.get(), Relaxed);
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

/// Makes other threads wait to fork during a vendor's `call`, which would leave a child unusable if
/// it were copied half done. It must not unwind, come here again, or log: Python forks with the
/// lock that logging takes.
pub fn without_forks<T>(call: impl FnOnce() -> T) -> T {
    let one_more = |under_way| (under_way < ONE_FORK).then_some(under_way + 1);
    while UNDER_WAY.fetch_update(AcqRel, Acquire, one_more).is_err() {
        std::thread::sleep(PAUSE);
    }
    OWN_CALLS.set(1);
    let outcome = call();
    OWN_CALLS.set(0);
    UNDER_WAY.fetch_sub(1, Release);
    outcome
}

/// Remembers the process that made an object. A forked child holds a copy that it must not use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin(u32);

impl Origin {
    /// The calling process.
    pub fn here() -> Self {
        Self(FORKS.load(Relaxed))
    }

    /// Whether the calling process is a forked descendant of the origin. It makes no system call.
    #[inline]
    pub fn forked(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }
}

/// A static that begins anew in a forked child. The parent's value would tell of objects that the
/// child must not use, and its lock may be held by a thread that the child does not have.
pub struct ProcessLocal<T>(AtomicPtr<Local<T>>, PhantomData<T>);

struct Local<T> {
    origin: Origin,
    value: T,
    /// The parent's, which must not be dropped. A leak checker can still reach it.
    _inherited: *mut Local<T>,
}

impl<T> ProcessLocal<T> {
    /// One that has the default value in each process.
    #[expect(clippy::new_without_default, reason = "it is for statics, and never dropped")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()), PhantomData)
    }
}

impl<T: Default> Deref for ProcessLocal<T> {
    type Target = T;

    fn deref(&self) -> &T {
        loop {
            let found = self.0.load(Acquire);
            // SAFETY: it is null, or a box that is never freed.
            if let Some(own) = unsafe { found.as_ref() }.filter(|own| !own.origin.forked()) {
                return &own.value;
            }
            let fresh = Local { origin: Origin::here(), value: T::default(), _inherited: found };
            let fresh = Box::into_raw(Box::new(fresh));
            if self.0.compare_exchange(found, fresh, AcqRel, Acquire).is_err() {
                // SAFETY: another thread was first, so nobody has seen this box.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

/// A pipe or socket whose end tells of this process's. A forked child finds a dummy in its place,
/// and so cannot hide that by living on.
#[derive(Debug)]
pub struct Uninherited<T: AsFd>(T);

impl<T: AsFd> Uninherited<T> {
    /// Keeps `owner`'s descriptor from children that are forked from now on.
    pub fn new(owner: T) -> Self {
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

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use parking_lot::Mutex;

    use super::*;

    /// The status of a child that exits with what `run` gives.
    fn in_a_fork(run: impl FnOnce() -> i32) -> i32 {
        let mut status = -1;
        // SAFETY: the children only allocate, which the C library allows, and exit.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(run()),
                child => libc::waitpid(child, &mut status, 0),
            };
        }
        status
    }

    #[test]
    fn a_child_has_neither_the_value_nor_the_lock_of_its_parent() {
        static COUNT: ProcessLocal<Mutex<u8>> = ProcessLocal::new();
        *COUNT.lock() = 7;
        let held = COUNT.lock();
        let status = in_a_fork(|| COUNT.try_lock().map_or(1, |count| (*count).into()));
        assert_eq!((status, *held), (0, 7));
    }

    #[test]
    fn a_fork_waits_for_the_calls_of_other_threads_but_not_for_its_own() {
        let (has_begun, steps_left) = (Barrier::new(2), AtomicU32::new(1));
        let slow_call = || {
            has_begun.wait();
            std::thread::sleep(Duration::from_millis(100));
            steps_left.store(0, Relaxed);
        };
        std::thread::scope(|scope| {
            scope.spawn(|| without_forks(slow_call));
            has_begun.wait();
            assert_eq!(in_a_fork(|| steps_left.load(Relaxed) as i32), 0);
        });
        let start = std::time::Instant::now();
        assert_eq!(without_forks(|| in_a_fork(|| 0)), 0);
        assert!(start.elapsed() < LONGEST_CALL, "it waited for itself until the limit");
    }
}
