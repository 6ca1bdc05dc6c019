//! Who drives UCX: whoever waits, and a thread of the worker's own when nobody does.
//!
//! A wait first spins: each poll drives UCX a little and asks to be polled again, so other tasks
//! still get their turn. Then it sleeps on its waker. The worker's thread sleeps on UCX's
//! descriptor and wakes those that do. It also answers peers while the program is busy elsewhere.
//! While some wait is spinning, the thread only naps: an armed descriptor would cost every sender
//! a system call.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use symwin_hal::fork::Origin;
use symwin_hal::gpu::Current;
use symwin_hal::{Error, Result};

use crate::device::Gpus;
use crate::state::{DirectReceive, Topic, WorkerState};
use crate::{Memory, Span};

/// How long a wait spins: long enough for a peer that is asleep to wake and answer.
const SPIN: Duration = Duration::from_micros(200);
/// After this it offers its core: the scheduler likes to wake the peer on that very one.
const SPIN_BEFORE_YIELD: Duration = Duration::from_micros(20);
/// A transfer spins for as long as it might take, up to this.
const LONGEST_SPIN: Duration = Duration::from_millis(20);
/// A transfer of this size always spins: its own thread has the copying to do.
const LARGE_BYTES: usize = 256 << 10;
/// How often one poll calls UCX when nothing happens.
const ROUNDS: usize = 32;
/// How late the thread may notice that the spinning has stopped.
const NAP: Duration = Duration::from_millis(1);
/// While UCX cannot be armed, naps grow to this: a sixteenth of the time that nothing has happened.
const LONGEST_NAP: Duration = Duration::from_millis(25);

thread_local! {
    /// The waits that this thread polls now leave UCX to a [`Poller`](crate::Poller).
    pub(crate) static PASSIVE: Cell<bool> = const { Cell::new(false) };
}

/// A worker's state, shared by its handles and its thread.
pub(crate) struct SharedWorker {
    state: Mutex<WorkerState>,
    origin: Origin,
    gpus: Gpus,
    /// What the thread sleeps on: UCX, the state's sockets, and a call from another thread.
    events: OwnedFd,
    sockets: Arc<OwnedFd>,
    doorbell: OwnedFd,
    /// Some wait has spun since the thread last looked.
    driven: AtomicBool,
    /// The thread sleeps on UCX's descriptor.
    watching: AtomicBool,
    backoff: SpinBackoff,
}

/// Stops spinning where it does not pay: after n spins in a row that ran out, only one wait in 2^n
/// spins, down to one in 64. It is only a guess, so races do no harm.
#[derive(Default)]
struct SpinBackoff {
    misses: AtomicU32,
    skipped: AtomicU32,
}

impl SpinBackoff {
    fn allows_spin(&self) -> bool {
        let skipped = self.skipped.load(Relaxed) + 1;
        let allowed = skipped >= 1 << self.misses.load(Relaxed);
        self.skipped.store(if allowed { 0 } else { skipped }, Relaxed);
        allowed
    }

    fn learn(&self, paid: bool) {
        self.misses.store(if paid { 0 } else { (self.misses.load(Relaxed) + 1).min(6) }, Relaxed);
    }
}

/// The locked state. What it put off runs when this is dropped.
pub(crate) struct Locked<'a>(Option<(MutexGuard<'a, WorkerState>, Option<Current>)>);

impl Deref for Locked<'_> {
    type Target = WorkerState;

    #[inline]
    fn deref(&self) -> &WorkerState {
        &self.0.as_ref().expect("the guard is taken only by drop").0
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut WorkerState {
        &mut self.0.as_mut().expect("the guard is taken only by drop").0
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(deferred) = self.waiters.take_deferred() {
            self.0 = None;
            deferred.run();
        }
    }
}

#[cold]
fn forked() -> Error {
    let text = "this worker belongs to the parent of a forked process; start processes with spawn, \
                or fork before the first use of messaging";
    Error::Closed(text.into())
}

impl SharedWorker {
    pub fn new(state: WorkerState, events: OwnedFd, gpus: Gpus) -> Result<Self> {
        let doorbell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Self {
            sockets: state.sockets.clone(),
            state: Mutex::new(state),
            origin: Origin::here(),
            gpus,
            events,
            doorbell: doorbell.map_err(|error| Error::os("eventfd", error))?,
            driven: AtomicBool::new(false),
            watching: AtomicBool::new(false),
            backoff: SpinBackoff::default(),
        })
    }

    #[inline]
    pub fn lock(&self) -> Result<Locked<'_>> {
        if self.origin.forked() {
            return Err(forked());
        }
        Ok(Locked(Some((self.state.lock(), self.gpus.enter()))))
    }

    /// Must precede each call that hands the state a buffer. See [`Gpus::prepare`].
    #[inline]
    pub fn prepare(&self, spans: &[Span]) -> Result<()> {
        if spans.iter().all(|span| span.memory == Memory::Host) {
            return Ok(());
        }
        self.lock().map(drop).and_then(|()| self.gpus.prepare(spans))
    }

    /// Changes the state without waiting for what that starts, which the thread sees through. In
    /// a forked child it does nothing.
    pub fn hand_over(&self, change: impl FnOnce(&mut WorkerState)) {
        if let Ok(mut state) = self.lock() {
            change(&mut state);
            self.ring();
        }
    }

    pub fn ring(&self) {
        let _ = rustix::io::write(&self.doorbell, &1_u64.to_ne_bytes());
    }

    /// Tells the thread that somebody else drives UCX for now.
    #[inline]
    pub fn take_over(&self) {
        self.driven.store(true, Relaxed);
        if self.watching.load(Relaxed) && self.watching.swap(false, SeqCst) {
            self.ring();
        }
    }

    /// Tells it to drive again, without sitting out its nap.
    pub fn give_back(&self) {
        self.driven.store(false, SeqCst);
        self.ring();
    }

    /// Waits until `check` gives something. It is called whenever `subject` of `owner` may have changed.
    pub fn until<T, F>(&self, owner: u32, subject: u64, check: F) -> Until<'_, F>
    where
        F: FnMut(&mut WorkerState) -> Option<Result<T>> + Unpin,
    {
        let topic = Topic { owner, subject };
        Until { shared: self, topic, check, nbytes: 0, direct: None, stage: Stage::New }
    }

    /// The worker's thread. It returns when the worker has stopped.
    pub fn serve(&self) {
        let (mut ticked, mut interval) = (Instant::now(), Duration::ZERO);
        let (mut worked, mut sockets_ready, mut rounds) = (ticked, false, 0_u8);
        let mut used = ticked;
        loop {
            self.watching.store(false, SeqCst);
            let driven = self.driven.swap(false, SeqCst);
            let now = Instant::now();
            if driven {
                used = now;
            }
            if driven && !sockets_ready && now < ticked + interval {
                sockets_ready = self.sleep(NAP, false);
                continue;
            }
            let Ok(mut state) = self.lock() else { return };
            let due = now >= ticked + interval;
            // While UCX keeps the thread from sleeping, nothing says that a socket is ready.
            rounds = rounds.wrapping_add(1);
            if std::mem::take(&mut sockets_ready) || due || rounds == 0 {
                state.serve_sockets();
            }
            let busy = state.progress();
            if due {
                state.tick(now - ticked);
                (ticked, interval) = (now, state.tick_interval());
            }
            if state.try_finish() {
                return;
            }
            let armed = !busy && !driven && state.rest();
            // No descriptor tells of the end of a GPU's copies.
            let copying = state.has_batches();
            self.watching.store(armed, SeqCst);
            drop(state);
            if armed {
                sockets_ready =
                    self.sleep((ticked + interval).saturating_duration_since(now), true);
            }
            if armed || busy {
                worked = Instant::now();
            } else if copying || now < worked + NAP {
                std::thread::yield_now();
            } else {
                // UCX cannot be armed while a peer's shared-memory queue is full, and a dead
                // peer's stays full for ever.
                let nap = ((now - used.max(worked).min(now)) / 16).clamp(NAP, LONGEST_NAP);
                sockets_ready = self.sleep(nap, false);
                if now.elapsed() < nap {
                    used = now;
                }
            }
        }
    }

    /// Says whether a socket is ready.
    fn sleep(&self, longest: Duration, watch: bool) -> bool {
        let mut fds = [self.doorbell.as_fd(), self.sockets.as_fd(), self.events.as_fd()]
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let timeout = Timespec::try_from(longest).ok();
        let _ = poll(&mut fds[..2 + usize::from(watch)], timeout.as_ref());
        if !fds[0].revents().is_empty() {
            let _ = rustix::io::read(&self.doorbell, &mut [0; 8]);
        }
        !fds[1].revents().is_empty()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    New,
    Spinning { began: Instant },
    // One that has only been polled passively may still spin.
    Asleep { waiter: u64, may_spin: bool },
    Done,
}

/// The future of [`SharedWorker::until`].
pub(crate) struct Until<'a, F> {
    shared: &'a SharedWorker,
    topic: Topic,
    check: F,
    nbytes: usize,
    direct: Option<DirectReceive>,
    stage: Stage,
}

impl<F> Until<'_, F> {
    /// Says that the wait is for a transfer of this size.
    pub fn moving(mut self, nbytes: usize) -> Self {
        self.nbytes = nbytes;
        self
    }

    /// Lets a message that comes during the spin go straight to the receive's buffer.
    ///
    /// # Safety
    /// The buffer is writable whenever this is polled, and the check is `poll_claim` for the ticket.
    pub unsafe fn direct(mut self, direct: Option<DirectReceive>) -> Self {
        self.direct = direct;
        self
    }
}

impl<T, F: FnMut(&mut WorkerState) -> Option<Result<T>> + Unpin> Until<'_, F> {
    fn finish(&mut self, state: Locked<'_>, outcome: Result<T>) -> Poll<Result<T>> {
        let shared = self.shared;
        if let Stage::Spinning { .. } = std::mem::replace(&mut self.stage, Stage::Done) {
            if self.nbytes < LARGE_BYTES {
                shared.backoff.learn(true);
            }
            // After a message, the next wait comes soon. After a transfer there may be none, and
            // those who sleep must not have to sit out the thread's nap.
            let relieve = self.nbytes > 0 && state.waiters.any_await_traffic();
            drop(state);
            if relieve {
                shared.give_back();
            } else if shared.watching.load(Relaxed) && shared.watching.swap(false, SeqCst) {
                // The kernel would go on waking the thread for TCP packets that we then take.
                shared.ring();
            }
        }
        Poll::Ready(outcome)
    }
}

impl<T, F: FnMut(&mut WorkerState) -> Option<Result<T>> + Unpin> Future for Until<'_, F> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let this = self.get_mut();
        let shared = this.shared;
        let _old_waker;
        let mut state = shared.lock()?;
        if let Stage::Asleep { waiter, may_spin } = this.stage {
            _old_waker = state.waiters.remove(this.topic, waiter);
            if may_spin {
                this.stage = Stage::New;
            }
        }
        if let Some(outcome) = (this.check)(&mut state) {
            return this.finish(state, outcome);
        }

        if PASSIVE.get() {
            let waiter = state.new_id();
            state.waiters.add(this.topic, waiter, context.waker().clone(), true);
            this.stage = Stage::Asleep { waiter, may_spin: true };
            drop(state);
            shared.take_over();
            return Poll::Pending;
        }

        let large = this.nbytes >= LARGE_BYTES;
        if this.stage == Stage::New && (large || shared.backoff.allows_spin()) {
            this.stage = Stage::Spinning { began: Instant::now() };
        }
        if let Stage::Spinning { began } = this.stage {
            shared.driven.store(true, Relaxed);
            let worked = match this.direct {
                // SAFETY: the caller of `direct` vouches for it, and the check follows.
                Some(direct) => unsafe { state.spin_into(ROUNDS, direct) },
                None => state.spin(ROUNDS),
            };
            if worked && let Some(outcome) = (this.check)(&mut state) {
                return this.finish(state, outcome);
            }
            let spun = began.elapsed();
            if spun < (SPIN + Duration::from_nanos(this.nbytes as u64)).min(LONGEST_SPIN) {
                drop(state);
                if !worked && spun > SPIN_BEFORE_YIELD {
                    std::thread::yield_now();
                }
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
            if !large {
                shared.backoff.learn(false);
            }
        }

        this.stage = Stage::Done;
        let armed = state.rest();
        let outcome = (this.check)(&mut state);
        if outcome.is_none() {
            let waiter = state.new_id();
            state.waiters.add(this.topic, waiter, context.waker().clone(), false);
            this.stage = Stage::Asleep { waiter, may_spin: false };
        }
        drop(state);
        shared.driven.store(false, SeqCst);
        if !armed || !shared.watching.load(SeqCst) {
            shared.ring();
        }
        outcome.map_or(Poll::Pending, Poll::Ready)
    }
}

impl<F> Drop for Until<'_, F> {
    fn drop(&mut self) {
        match self.stage {
            Stage::Asleep { waiter, .. } => {
                let state = self.shared.lock();
                drop(state.map(|mut state| state.waiters.remove(self.topic, waiter)));
            }
            Stage::Spinning { .. } => self.shared.hand_over(|_| {}),
            Stage::New | Stage::Done => {}
        }
    }
}
