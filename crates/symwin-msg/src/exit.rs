//! Stopping the workers as the process exits: what was sent still arrives, and no thread is inside
//! UCX while the library's own destructors run.

use std::sync::{Arc, Once, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use symwin_hal::fork::{Origin, ProcessLocal};
use symwin_hal::{Error, Result};

use crate::progress::SharedWorker;
use crate::state::WorkerState;

/// How long an exit waits for the workers' threads, once it has given up on their peers.
const GRACE: Duration = Duration::from_secs(2);
/// How long it then waits for calls that are under way. Starting UCX with GPUs takes seconds.
const LONGEST_CALL: Duration = Duration::from_secs(10);

/// What uses UCX in this process.
#[derive(Default)]
struct Users {
    workers: Vec<Weak<SharedWorker>>,
    guards: usize,
    is_exiting: bool,
}

static USERS: ProcessLocal<Mutex<Users>> = ProcessLocal::new();
static ORIGIN: std::sync::OnceLock<Origin> = std::sync::OnceLock::new();

/// Whether this process is a fork of one that had a worker. UCX's threads are missing in it.
pub(crate) fn forked_after_use() -> bool {
    ORIGIN.get().is_some_and(|origin| origin.forked())
}

fn exiting() -> Error {
    Error::Closed("the process is exiting".into())
}

/// The exit waits while one lives. Each worker's thread holds one, and so does each call into UCX
/// that is not made under a worker's lock.
pub(crate) struct ExitGuard(());

impl ExitGuard {
    /// Fails once the exit has seen the last guard go, since it then waits no more.
    pub fn new() -> Result<Self> {
        let mut users = USERS.lock();
        if users.is_exiting && users.guards == 0 {
            return Err(exiting());
        }
        users.guards += 1;
        Ok(Self(()))
    }
}

impl Drop for ExitGuard {
    fn drop(&mut self) {
        USERS.lock().guards -= 1;
    }
}

pub(crate) fn stop_at_exit(worker: &Arc<SharedWorker>) -> Result<()> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        ORIGIN.get_or_init(Origin::here);
        // SAFETY: the hook does not unwind. UCX is loaded by now, so its destructors run later.
        unsafe { libc::atexit(at_exit) };
    });
    let mut users = USERS.lock();
    if users.is_exiting {
        return Err(exiting());
    }
    users.workers.retain(|worker| worker.strong_count() > 0);
    users.workers.push(Arc::downgrade(worker));
    Ok(())
}

extern "C" fn at_exit() {
    let guard = ExitGuard::new();
    let mut users = USERS.lock();
    users.is_exiting = true;
    let workers = users.workers.iter().filter_map(Weak::upgrade).collect();
    drop(users);
    stop_all(workers);
    drop(guard);
    // A worker that has stopped still has its context to clean up.
    wait_until(LONGEST_CALL, || USERS.lock().guards == 0);
}

fn wait_until(limit: Duration, is_done: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_done() && start.elapsed() < limit {
        std::thread::sleep(Duration::from_micros(500));
    }
}

fn stop_all(workers: Vec<Arc<SharedWorker>>) {
    let finished = |worker: &Arc<SharedWorker>| worker.lock().map_or(true, |e| e.has_finished());
    let stop_within = |stop: fn(&mut WorkerState), limit: Duration| {
        workers.iter().for_each(|worker| worker.hand_over(stop));
        wait_until(limit, || workers.iter().all(finished));
    };
    // A peer gets as long to confirm that it has everything as it may be silent at any other time.
    let timeouts = workers.iter().filter_map(|worker| Some(worker.lock().ok()?.peer_timeout()));
    stop_within(WorkerState::stop, timeouts.fold(GRACE, Duration::max));
    stop_within(WorkerState::stop_now, GRACE);
}
