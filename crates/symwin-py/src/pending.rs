//! Handles of what goes on in the background: a send or receive, a creation, and a wait of the
//! program's own.

use std::time::Duration;

use pyo3::prelude::*;

use crate::array::Array;
use crate::call::LockedComm;
use crate::comm::Comm;
use crate::error::{detached, invalid, raise};
use crate::order::Order;

/// A send or receive that is under way. Leave its array alone until `wait()` has returned.
#[pyclass(module = "symwin")]
pub struct Transfer {
    pub comm: Py<Comm>,
    pub array: Py<PyAny>,
    /// With what the wait must do for the array. `None` once waited for.
    pub transfer: Option<(symwin::Transfer<Array>, Order)>,
    /// How the wait ended, if badly.
    pub failure: Option<PyErr>,
    /// Whether `wait()` found it still under way. If not, no stream has had to wait.
    #[pyo3(get)]
    pub was_pending: bool,
}

#[pymethods]
impl Transfer {
    /// Makes what progress it can without waiting, and tells whether it has finished.
    fn test(&self, py: Python<'_>) -> PyResult<bool> {
        let Some((transfer, _)) = &self.transfer else {
            return self.failure.as_ref().map_or(Ok(true), |failure| Err(failure.clone_ref(py)));
        };
        self.comm.get().acquire(py, None)?.run(|comm| comm.test(transfer))
    }

    /// Waits for it, and returns its array. On a GPU it is the stream that waits.
    #[pyo3(signature = (*, stream=None))]
    fn wait<'py>(
        &mut self,
        py: Python<'py>,
        stream: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Py<PyAny>> {
        let mut locked = self.comm.get().acquire(py, stream)?;
        if let Some((transfer, rest)) = self.transfer.take() {
            self.was_pending = locked.state.open().map_or(true, |comm| comm.must_wait(&transfer));
            self.failure = finish(&mut locked, transfer, rest).err();
        }
        if let Some(failure) = &self.failure {
            return Err(failure.clone_ref(py));
        }
        Ok(self.array.clone_ref(py))
    }
}

fn finish(
    locked: &mut LockedComm<'_, '_>,
    transfer: symwin::Transfer<Array>,
    mut rest: Order,
) -> PyResult<()> {
    let (py, place) = (locked.py, locked.order()?.place);
    let comm = locked.state.open()?;
    let array = detached(py, || comm.wait(transfer))?;
    // The stream that started it has not waited, so its allocator must not have the memory back yet.
    if std::mem::replace(&mut rest.place, place) != place && rest.kept.is_empty() {
        rest.kept.push(array.owner().clone_ref(py));
    }
    rest.end(py, true)
}

/// A communicator that is being made in the background. Dropping it gives up.
#[pyclass(module = "symwin")]
pub struct Creation(pub Option<symwin::Creation>);

#[pymethods]
impl Creation {
    /// Whether `wait()` would return at once.
    fn done(&self) -> bool {
        self.0.as_ref().is_none_or(symwin::Creation::is_done)
    }

    /// Waits for the communicator, and returns it. It can be called once.
    fn wait(&mut self, py: Python<'_>) -> PyResult<Comm> {
        while !self.done() {
            py.detach(|| std::thread::sleep(Duration::from_millis(1)));
            py.check_signals()?;
        }
        let creation =
            self.0.take().ok_or_else(|| invalid!("this creation has been waited for"))?;
        creation.wait().map(Comm::wrap).map_err(raise)
    }
}

/// A wait of your own, from `Comm.waiting_for`. It lasts until the end of its `with` block.
#[pyclass(module = "symwin")]
pub struct Waiting {
    pub waiting: Option<symwin::Waiting>,
    pub timeout: Option<Duration>,
}

#[pymethods]
impl Waiting {
    /// Call this now and then. It warns after 30 s, and at the timeout fails the communicator.
    fn check(&mut self, py: Python<'_>) -> PyResult<()> {
        let waiting = self.waiting.as_mut().ok_or_else(|| invalid!("this wait has ended"))?;
        detached(py, || waiting.check(self.timeout))
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (_kind, _error, _traceback, /))]
    fn __exit__(
        &mut self,
        _kind: crate::Object<'_>,
        _error: crate::Object<'_>,
        _traceback: crate::Object<'_>,
    ) {
        self.waiting = None;
    }
}
