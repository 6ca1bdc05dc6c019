//! `symwin.Comm`, and its life cycle.

mod calls;
pub mod create;
mod resources;

use std::sync::{Mutex, MutexGuard, TryLockError};

use pyo3::prelude::*;
use pyo3::types::PyDict;
use symwin::{Control, Device};

use crate::batch;
use crate::call::{LockedComm, State};
use crate::error::{detached, global_ranks, invalid, raise};
use crate::options::{self, Seconds, index, indices};
use crate::pending::Waiting;
use crate::stream::{StreamSource, Streams};
use crate::{Maybe, Object, keepalive};

type This<'py> = Bound<'py, Comm>;

/// One rank's end of a group of ranks.
///
/// Every rank makes the same collective calls in the same order. On the CPU a call has finished
/// when it returns. On a GPU it is queued on the current stream, and a fault comes from
/// `synchronize()` or the next call.
///
/// `Comm(unique_id, rank, size)` joins the job of a `symwin.unique_id()`. It is collective, and its
/// options are those of `symwin.init`.
#[pyclass(frozen, weakref, module = "symwin")]
pub struct Comm {
    state: Mutex<State>,
    handle: Control,
    device: Device,
    /// This rank's number, from 0.
    #[pyo3(get)]
    pub rank: usize,
    /// The number of ranks.
    #[pyo3(get)]
    size: usize,
    /// If `shrink` made it, the old numbers of the ranks that are not in it.
    #[pyo3(get)]
    lost: Vec<usize>,
    /// If `shrink` made it, the last call of the old communicator that every survivor completed.
    #[pyo3(get)]
    last_completed: Option<u64>,
}

impl Comm {
    pub fn wrap(comm: symwin::Comm) -> Self {
        let (handle, rank, size, device) =
            (comm.control(), comm.rank(), comm.size(), comm.device());
        let state = Mutex::new(State {
            comm: Some(comm),
            stream_source: StreamSource::Unknown,
            bumps_versions: true,
        });
        Self { state, handle, device, rank, size, lost: Vec::new(), last_completed: None }
    }

    /// Ranks must call in one order, so two threads in one communicator is always a mistake.
    pub fn lock(&self) -> PyResult<MutexGuard<'_, State>> {
        match self.state.try_lock() {
            Ok(state) => Ok(state),
            Err(TryLockError::Poisoned(lock)) => {
                // A panic has left the communicator in the middle of a call, so it is closed.
                let mut state = lock.into_inner();
                state.comm = None;
                Ok(state)
            }
            Err(TryLockError::WouldBlock) => {
                Err(invalid!("another thread is in a call of this communicator"))
            }
        }
    }

    /// Locks the communicator for a call that cannot wait in a batch.
    pub fn acquire<'a, 'py>(
        &'a self,
        py: Python<'py>,
        stream: Maybe<'py>,
    ) -> PyResult<LockedComm<'a, 'py>> {
        if batch::is_open() {
            return Err(invalid!(
                "a batch can hold only barriers, collectives on arrays, send and recv"
            ));
        }
        self.acquire_batchable(py, stream)
    }

    fn acquire_batchable<'a, 'py>(
        &'a self,
        py: Python<'py>,
        stream: Maybe<'py>,
    ) -> PyResult<LockedComm<'a, 'py>> {
        let (mut streams, state) = (Streams::new(stream)?, self.lock()?);
        streams.library = state.stream_source;
        Ok(LockedComm { py, state, device: self.device, streams })
    }
}

#[pymethods]
impl Comm {
    /// Where its arrays must be: "cpu" or "cuda:N".
    #[getter]
    pub fn device(&self, py: Python<'_>) -> PyResult<String> {
        options::name_for_torch(py, self.device)
    }

    /// How many collective calls this rank has made, which is the number that errors give the last.
    #[getter]
    fn calls(&self) -> PyResult<u64> {
        Ok(self.lock()?.open()?.calls())
    }

    /// The seconds that any one wait may last. Any thread may set it, at any time.
    #[getter]
    fn timeout(&self) -> f64 {
        self.handle.timeout().as_secs_f64()
    }

    #[setter]
    fn set_timeout(&self, timeout: Seconds) -> PyResult<()> {
        self.handle.set_timeout(timeout.duration()?).map_err(raise)
    }

    /// Whether a call that writes a tensor tells autograd, as torch's in-place operators do.
    ///
    /// It is `True` at first. torch.distributed tells autograd nothing.
    #[getter]
    fn bumps_versions(&self) -> PyResult<bool> {
        Ok(self.lock()?.bumps_versions)
    }

    #[setter]
    fn set_bumps_versions(&self, bumps: bool) -> PyResult<()> {
        self.lock().map(|mut state| state.bumps_versions = bumps)
    }

    /// What errors, warnings and `symwin status` call it. Any thread may set it, at any time.
    #[getter]
    fn name(&self) -> Option<String> {
        self.handle.name()
    }

    #[setter]
    fn set_name(&self, name: Option<String>) {
        self.handle.set_name(name);
    }

    /// The `GlobalRank` of each rank, as an error's `causes` give it.
    #[getter]
    fn members<'py>(&self, py: Python<'py>) -> PyResult<Vec<Object<'py>>> {
        global_ranks(py, self.handle.members())
    }

    /// How long each rank has kept the others waiting. It is not collective, and any thread may call it.
    ///
    /// It covers the last `calls` collectives and messages, which took `seconds`. `late_seconds` has for
    /// each rank how much of that it was late, or `None` if it did not answer.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (stats, all) = (detached(py, || self.handle.stats())?, PyDict::new(py));
        let late = stats.late.iter().map(|late| late.map(|late| late.as_secs_f64()));
        all.set_item("calls", stats.calls)?;
        all.set_item("seconds", stats.span.as_secs_f64())?;
        all.set_item("late_seconds", Vec::from_iter(late))?;
        Ok(all)
    }

    /// Declares a wait of your own for `ranks`, or with none for any rank, such as a loop of `test()`.
    ///
    /// In its `with` block, other ranks see whom this one waits for, and so do not blame it. `what`
    /// names it in messages, and `timeout` replaces the communicator's. Any thread may call it.
    #[pyo3(signature = (what, ranks, *, timeout=None))]
    fn waiting_for(
        &self,
        what: &str,
        ranks: Object<'_>,
        timeout: Option<Seconds>,
    ) -> PyResult<Waiting> {
        let timeout = timeout.map(Seconds::duration).transpose()?;
        let waiting = self.handle.waiting_for(what, &indices("ranks", &ranks)?).map_err(raise)?;
        Ok(Waiting { waiting: Some(waiting), timeout })
    }

    /// Waits for the calls made so far and for the stream, and raises any fault.
    #[pyo3(signature = (*, stream=None))]
    fn synchronize<'py>(&self, py: Python<'py>, stream: Maybe<'py>) -> PyResult<()> {
        let waited = self.acquire(py, stream)?.run(symwin::Comm::synchronize);
        drop(keepalive::finished(py));
        waited
    }

    /// Returns the communicator's fault or `None`, without waiting. Any thread may call it.
    fn poll(&self, py: Python<'_>) -> Option<Py<pyo3::exceptions::PyBaseException>> {
        self.handle.poll().err().map(|error| raise(error).into_value(py))
    }

    /// Fails the communicator on every rank, and ends their waits. Any thread may call it.
    fn abort(&self) {
        self.handle.abort();
    }

    /// Gives the ranks of each color a communicator, ordered by key; `None` gets none. Collective.
    #[pyo3(signature = (color, key=0))]
    fn split(&self, py: Python<'_>, color: Option<i64>, key: i64) -> PyResult<Option<Self>> {
        Ok(self.acquire(py, None)?.run(|comm| comm.split(color, key))?.map(Self::wrap))
    }

    /// Returns a communicator of the survivors, who alone call this, and closes this one.
    ///
    /// The new one's `lost` and `last_completed` are the same on all of them.
    #[pyo3(signature = (exclude=None))]
    fn shrink(&self, py: Python<'_>, exclude: Maybe<'_>) -> PyResult<Self> {
        let exclude = exclude.map_or(Ok(Vec::new()), |ranks| indices("exclude", &ranks))?;
        let shrunk = self.acquire(py, None)?.run(|comm| comm.shrink(&exclude))?;
        self.close(py)?;
        Ok(Self {
            lost: shrunk.lost,
            last_completed: Some(shrunk.last_completed),
            ..Self::wrap(shrunk.comm)
        })
    }

    /// Returns a communicator of `size` ranks in which these keep their numbers. Collective.
    ///
    /// Each newcomer calls `Comm(unique_id, rank, size)` with the same fresh id.
    fn grow(&self, unique_id: Object<'_>, size: i64) -> PyResult<Self> {
        let (id, size) = (options::unique_id(&unique_id)?, index("size", size)?);
        self.acquire(unique_id.py(), None)?.run(|comm| comm.grow(&id, size)).map(Self::wrap)
    }

    /// Gives back the scratch memory. No call may be made or replayed until `resume`. Collective.
    fn suspend(&self, py: Python<'_>) -> PyResult<()> {
        self.acquire(py, None)?.run(symwin::Comm::suspend)
    }

    /// Takes the scratch memory again. Collective.
    fn resume(&self, py: Python<'_>) -> PyResult<()> {
        self.acquire(py, None)?.run(symwin::Comm::resume)
    }

    /// The bytes that this rank holds: "scratch", "suspended", "persistent", "windows" and "signals".
    fn memory_stats(&self) -> PyResult<std::collections::BTreeMap<&'static str, usize>> {
        let symwin::MemoryStats { scratch, suspended, persistent, windows, signals, .. } =
            self.lock()?.open()?.memory_stats();
        Ok([
            ("scratch", scratch),
            ("suspended", suspended),
            ("persistent", persistent),
            ("windows", windows),
            ("signals", signals),
        ]
        .into())
    }

    /// This rank's "sent_bytes" to other hosts, and its "connections".
    fn network_stats(&self) -> PyResult<std::collections::BTreeMap<&'static str, u64>> {
        let stats = self.lock()?.open()?.network_stats();
        Ok([("sent_bytes", stats.sent_bytes), ("connections", stats.connections as u64)].into())
    }

    /// Waits for every rank, and releases the communicator. Collective; closing again does nothing.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let mut locked = self.acquire(py, None)?;
        if locked.state.comm.is_some() {
            locked.order()?;
        }
        locked.state.comm.take().map_or(Ok(()), |comm| detached(py, || comm.close()))
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    /// Closes. After an exception it only leaves, as the other ranks may never come.
    #[pyo3(signature = (kind, _error, _traceback, /))]
    fn __exit__(
        &self,
        kind: Object<'_>,
        _error: Object<'_>,
        _traceback: Object<'_>,
    ) -> PyResult<()> {
        if kind.is_none() {
            return self.close(kind.py());
        }
        self.handle.dismiss_calls();
        let comm = self.lock()?.comm.take();
        kind.py().detach(|| drop(comm));
        Ok(())
    }

    fn __repr__(&self) -> String {
        format!("Comm(rank={}, size={}, device='{}')", self.rank, self.size, self.device)
    }
}
