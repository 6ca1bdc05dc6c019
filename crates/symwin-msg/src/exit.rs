//! Stopping the workers as the process exits: what was sent still arrives, and no thread is inside
//! UCX while the library's own destructors run.

use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use symwin_hal::exit::{ExitGate, PAUSE, exiting};
use symwin_hal::fork::ProcessLocal;
use symwin_hal::{Result, poll_until};

use crate::progress::SharedWorker;
use crate::state::WorkerState;

/// How long an exit waits for the workers' threads, once it has given up on their peers.
const GRACE: Duration = Duration::from_secs(2);
/// How long it then waits for calls that are under way. Starting UCX with GPUs takes seconds.
const LONGEST_CALL: Duration = Duration::from_secs(10);

/// Each worker's thread holds a guard, and so does each call that is not under a worker's lock.
pub(crate) static UCX: ExitGate = ExitGate::new();

#[derive(Default)]
struct Workers {
    started: Vec<Weak<SharedWorker>>,
    are_stopping: bool,
}

static WORKERS: ProcessLocal<Mutex<Workers>> = ProcessLocal::new();

pub(crate) fn stop_at_exit(worker: &Arc<SharedWorker>) -> Result<()> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        // SAFETY: the hook does not unwind. UCX is loaded by now, so its destructors run later.
        unsafe { libc::atexit(at_exit) };
    });
    let mut workers = WORKERS.lock();
    if workers.are_stopping {
        return Err(exiting());
    }
    workers.started.retain(|worker| worker.strong_count() > 0);
    workers.started.push(Arc::downgrade(worker));
    Ok(())
}

extern "C" fn at_exit() {
    stop_all();
    // A worker that has stopped still has its context to clean up.
    UCX.close(LONGEST_CALL);
}

fn stop_all() {
    WORKERS.lock().are_stopping = true;
    let workers: Vec<_> = WORKERS.lock().started.iter().filter_map(Weak::upgrade).collect();
    let finished = |worker: &Arc<SharedWorker>| worker.lock().map_or(true, |e| e.has_finished());
    let stop_within = |stop: fn(&mut WorkerState), limit: Duration| {
        workers.iter().for_each(|worker| worker.hand_over(stop));
        poll_until(limit, PAUSE, || workers.iter().all(finished));
    };
    // A peer gets as long to confirm that it has everything as it may be silent at any other time.
    let timeouts = workers.iter().filter_map(|worker| Some(worker.lock().ok()?.peer_timeout()));
    stop_within(WorkerState::stop, timeouts.fold(GRACE, Duration::max));
    stop_within(WorkerState::stop_now, GRACE);
}
