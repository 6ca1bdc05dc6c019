//! Keeping arrays alive until the GPU has run their calls.
//!
//! An event follows each such call. While there are any, a thread of `symwin._keepalive` asks for
//! the arrays whose events have been reached, and drops them. It is Python's own thread, so that the
//! interpreter may exit at any time, and no destructor runs under a lock of this module.
//!
//! The driver can hold up any call while another thread waits for the GPU. So none is made with the
//! GIL, which a third thread may need to end that wait.

use parking_lot::Mutex;
use pyo3::prelude::*;
use symwin::Stream;
use symwin_hal::gpu::{Event, Gpu};

use crate::error::raise;

struct InUse {
    gpu: &'static Gpu,
    stream: Stream,
    done: Event,
    objects: Vec<Py<PyAny>>,
}

struct State {
    calls: Vec<InUse>,
    has_thread: bool,
}

static STATE: Mutex<State> = Mutex::new(State { calls: Vec::new(), has_thread: false });

/// Keeps `objects` until the work so far on `stream` has run. A graph's arrays are its owner's to keep.
pub fn keep(
    py: Python<'_>,
    ordinal: usize,
    stream: Stream,
    mut objects: Vec<Py<PyAny>>,
) -> PyResult<()> {
    if py.detach(|| add(ordinal, stream, &mut objects)).map_err(raise)? {
        let started = py.import("symwin._keepalive").and_then(|it| it.call_method0("start"));
        // No thread can start while the interpreter exits. Otherwise the next call tries again.
        if started.is_err() {
            py.detach(|| STATE.lock().has_thread = false);
        }
    }
    Ok(())
}

/// Takes the `objects` unless it has them already, and tells whether the caller must start the thread.
fn add(ordinal: usize, stream: Stream, objects: &mut Vec<Py<PyAny>>) -> symwin::Result<bool> {
    let gpu = Gpu::open(ordinal)?;
    let current = &gpu.enter()?;
    if current.capture_id(stream)?.is_some() {
        return Ok(false);
    }
    let mut state = STATE.lock();
    // A loop over the same arrays needs only one event.
    let is_repeat = |last: &&InUse| {
        (last.gpu.ordinal, last.stream) == (ordinal, stream)
            && !stream.is_per_thread()
            && last.objects.iter().map(Py::as_ptr).eq(objects.iter().map(Py::as_ptr))
    };
    if let Some(last) = state.calls.last().filter(is_repeat) {
        last.done.record(current, stream)?;
    } else {
        let done = Event::new(current)?;
        done.record(current, stream)?;
        state.calls.push(InUse { gpu, stream, done, objects: std::mem::take(objects) });
    }
    Ok(!std::mem::replace(&mut state.has_thread, true))
}

/// Takes the objects that the GPU is done with. After an error of the driver it runs nothing more.
pub fn finished(py: Python<'_>) -> Vec<Py<PyAny>> {
    let is_done = |call: &mut InUse| {
        call.gpu.enter_beside_captures().and_then(|it| call.done.is_reached(&it)) != Ok(false)
    };
    py.detach(|| STATE.lock().calls.extract_if(.., is_done).flat_map(|call| call.objects).collect())
}

/// For the thread: the objects that it is to drop, or `None` when it is to end.
#[pyfunction]
pub fn finished_arrays(py: Python<'_>) -> Option<Vec<Py<PyAny>>> {
    py.detach(|| {
        let mut state = STATE.lock();
        state.has_thread = !state.calls.is_empty();
        // The thread stays in this mode, since its destructors may free memory during another's capture.
        state.calls.first().map(|call| std::mem::forget(call.gpu.enter_beside_captures()))
    })?;
    Some(finished(py))
}
