//! Forwarding `tracing` events to the `symwin` logger of Python's `logging`.

use std::fmt::Write;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use pyo3::prelude::*;
use tracing::field::Field;
use tracing::{Event, Level, Metadata, Subscriber, span};

struct Forwarder;

/// The threads that are handing Python a message, and whether more may start.
static LOG_THREADS: AtomicUsize = AtomicUsize::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// A finalizing Python ends other threads where they stand, which in Rust aborts the process.
#[pyfunction]
fn await_log_threads(py: Python<'_>) {
    IS_EXITING.store(true, SeqCst);
    let (limit, pause) = (Duration::from_secs(5), Duration::from_millis(1));
    py.detach(|| symwin_hal::poll_until(limit, pause, || LOG_THREADS.load(SeqCst) == 0));
}

/// Counts a thread among the log threads.
struct LogThread;

impl LogThread {
    fn new() -> Option<Self> {
        LOG_THREADS.fetch_add(1, SeqCst);
        Some(Self).filter(|_| !IS_EXITING.load(SeqCst))
    }
}

impl Drop for LogThread {
    fn drop(&mut self) {
        LOG_THREADS.fetch_sub(1, SeqCst);
    }
}

pub fn forward(py: Python<'_>) -> PyResult<()> {
    if let Some(filter) = symwin_hal::log::level() {
        let level = filter.into_level().map_or(100, python_level);
        py.import("symwin._logging")?.call_method1("configure", (level,))?;
    }
    py.import("atexit")?.call_method1("register", (wrap_pyfunction!(await_log_threads, py)?,))?;
    // This module has its own copy of `tracing`, so no other subscriber can be there.
    let _ = tracing::subscriber::set_global_default(Forwarder);
    Ok(())
}

fn python_level(level: Level) -> u8 {
    match level {
        Level::ERROR => 40,
        Level::WARN => 30,
        Level::INFO => 20,
        Level::DEBUG => 10,
        Level::TRACE => 5,
    }
}

impl Subscriber for Forwarder {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
            && *metadata.level() <= symwin_hal::log::level().unwrap_or(Level::INFO.into())
    }

    fn event(&self, event: &Event<'_>) {
        let (level, mut message) = (python_level(*event.metadata().level()), String::new());
        event.record(&mut |field: &Field, value: &dyn std::fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(message, "{value:?}"),
                name => write!(message, " {name}={value:?}"),
            };
        });
        let log = move || {
            Python::try_attach(|py| {
                let _ = py
                    .import("symwin._logging")
                    .and_then(|m| m.call_method1("emit", (level, message)));
            });
        };
        // A thread of the library's own must never wait for the GIL: a rank may depend on it.
        // SAFETY: this may be called from any thread, with or without the GIL.
        if !unsafe { pyo3::ffi::PyGILState_GetThisThreadState() }.is_null() {
            log();
        } else if let Some(counted) = LogThread::new() {
            let _ = std::thread::Builder::new().spawn(move || {
                log();
                drop(counted);
            });
        }
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
