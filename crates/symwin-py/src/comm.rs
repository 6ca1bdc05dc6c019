//! `symwin.Comm`.

use std::sync::{Mutex, MutexGuard, TryLockError};

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use symwin::{Device, DeviceHandle, Handle, Resources, View};

use crate::batch::{self, Batch, Entry};
use crate::call::{Method, Request, State, Turn};
use crate::device_comm::DeviceComm;
use crate::error::{detached, invalid, raise};
use crate::experts::Experts;
use crate::options::{self, config, index, indices};
use crate::pending::{Creation, Transfer};
use crate::signal::Signals;
use crate::stream::{self, Owner};
use crate::window::Window;

type Object<'py> = Bound<'py, PyAny>;
type Maybe<'py> = Option<Bound<'py, PyAny>>;
type This<'py> = Bound<'py, Comm>;

/// One rank's end of a group of ranks.
///
/// Every rank makes the same collective calls in the same order. On the CPU a call has finished
/// when it returns. On a GPU it is queued on the current stream, and a fault comes from
/// `synchronize()` or the next call.
#[pyclass(frozen, weakref, module = "symwin")]
pub struct Comm {
    state: Mutex<State>,
    handle: Handle,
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

/// Joins the job that `symwin run`, torchrun, mpirun or srun started. Collective.
///
/// With no launcher the job has one rank. `device` is "cpu", "cuda", "cuda:N" or "hip:N", and `timeout`
/// is in seconds; they beat SYMWIN_DEVICE and SYMWIN_TIMEOUT.
#[pyfunction]
#[pyo3(signature = (**options))]
pub fn init(py: Python<'_>, options: Option<&Bound<'_, PyDict>>) -> PyResult<Comm> {
    let config = config(options)?;
    detached(py, || symwin::Comm::from_env(&config)).map(Comm::wrap)
}

impl Comm {
    pub fn wrap(comm: symwin::Comm) -> Self {
        let (handle, rank, size, device) = (comm.handle(), comm.rank(), comm.size(), comm.device());
        let state = Mutex::new(State { comm: Some(comm), owner: Owner::Unknown });
        Self { state, handle, device, rank, size, lost: Vec::new(), last_completed: None }
    }

    /// Ranks must call in one order, so two threads in one communicator is always a mistake.
    pub fn lock(&self) -> PyResult<MutexGuard<'_, State>> {
        match self.state.try_lock() {
            Ok(state) => Ok(state),
            Err(TryLockError::Poisoned(state)) => Ok(state.into_inner()),
            Err(TryLockError::WouldBlock) => {
                Err(invalid!("another thread is in a call of this communicator"))
            }
        }
    }

    /// Locks the communicator for a call that cannot wait in a batch.
    pub fn turn<'a, 'py>(&'a self, py: Python<'py>, stream: Maybe<'py>) -> PyResult<Turn<'a, 'py>> {
        if batch::is_open() {
            return Err(invalid!(
                "a batch can hold only barriers, collectives on arrays, send and recv"
            ));
        }
        self.batchable_turn(py, stream)
    }

    /// A handle for a kernel, unless the communicator is closed.
    pub fn bytes_of<'py>(
        &self,
        py: Python<'py>,
        handle: DeviceHandle,
    ) -> PyResult<Bound<'py, PyBytes>> {
        self.lock().map_or(Ok(()), |mut state| state.open().map(drop))?;
        Ok(PyBytes::new(py, handle.as_bytes()))
    }

    fn batchable_turn<'a, 'py>(
        &'a self,
        py: Python<'py>,
        stream: Maybe<'py>,
    ) -> PyResult<Turn<'a, 'py>> {
        let stream = stream.as_ref().map(stream::explicit).transpose()?;
        Ok(Turn { py, state: self.lock()?, device: self.device, stream })
    }

    fn start<'py>(
        this: &Bound<'py, Self>,
        x: Object<'py>,
        peer: i64,
        stream: Maybe<'py>,
        sends: bool,
    ) -> PyResult<Transfer> {
        let (peer, mut turn) = (index("peer", peer)?, this.get().turn(this.py(), stream)?);
        let held = turn.borrow(&x)?;
        if !sends {
            held.check_writable()?;
        }
        let transfer = turn.run(|comm| {
            if sends { comm.isend(held, peer) } else { comm.irecv(held, peer) }
                .map_err(|refused| refused.error)
        })?;
        Ok(Transfer {
            comm: this.clone().unbind(),
            array: x.unbind(),
            transfer: Some(transfer),
            failure: None,
        })
    }
}

/// Makes a call, or adds it to the open batch. Gives the output, or else the input.
fn submit<'py>(
    this: &This<'py>,
    [x, out, stream]: [Maybe<'py>; 3],
    method: impl FnOnce(&mut Turn<'_, 'py>) -> PyResult<Method>,
) -> PyResult<Maybe<'py>> {
    let mut turn = this.get().batchable_turn(this.py(), stream)?;
    let mut borrow =
        |object: &Maybe<'py>| object.as_ref().map(|object| turn.borrow(object)).transpose();
    let (input, output) = (borrow(&x)?, borrow(&out)?);
    let (method, rank) = (method(&mut turn)?, this.get().rank);
    let writes = match method {
        Method::Reduce(root, _) | Method::Gather(root) => rank == root,
        Method::Broadcast(root) => rank != root,
        Method::Send(_) => false,
        _ => true,
    };
    if matches!(method, Method::Gather(root) | Method::Scatter(root) if root == rank)
        && (x.is_none() || out.is_none())
    {
        return Err(invalid!("rank {rank} is the root, so it needs both x and out"));
    }
    let request = Request { method, x: input, out: output, writes };
    let call = request.call()?;
    if batch::is_open() {
        symwin::Batch::new().add(turn.state.open()?, [call]).map_err(raise)?;
        batch::record(Entry { comm: this.clone().unbind(), stream: turn.stream()?, request })?;
    } else {
        turn.run(|comm| comm.call(call))?;
    }
    Ok(out.or(x))
}

#[pymethods]
#[allow(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
impl Comm {
    #[new]
    #[pyo3(signature = (unique_id, rank, size, **options))]
    fn new(
        unique_id: Object<'_>,
        rank: i64,
        size: i64,
        options: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Self> {
        let (id, config) = (options::unique_id(&unique_id)?, config(options)?);
        let (rank, size) = (index("rank", rank)?, index("size", size)?);
        detached(unique_id.py(), || symwin::Comm::new(&id, rank, size, &config)).map(Self::wrap)
    }

    /// Like `Comm(...)`, but returns at once, with a handle. Collective.
    #[staticmethod]
    #[pyo3(signature = (unique_id, rank, size, **options))]
    fn begin(
        unique_id: Object<'_>,
        rank: i64,
        size: i64,
        options: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Creation> {
        let (id, config) = (options::unique_id(&unique_id)?, config(options)?);
        let creation =
            symwin::Comm::begin(&id, index("rank", rank)?, index("size", size)?, &config);
        Ok(Creation(Some(creation.map_err(raise)?)))
    }

    /// Makes all `size` ranks of a job in this process. Give each to a thread, or use a batch.
    #[staticmethod]
    #[pyo3(signature = (size, **options))]
    fn local(
        py: Python<'_>,
        size: i64,
        options: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Vec<Self>> {
        let (size, config) = (index("size", size)?, config(options)?);
        Ok(detached(py, || symwin::Comm::local(size, &config))?
            .into_iter()
            .map(Self::wrap)
            .collect())
    }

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
    fn set_timeout(&self, seconds: f64) -> PyResult<()> {
        self.handle.set_timeout(options::duration(seconds)?).map_err(raise)
    }

    /// Lets no rank go on until all have come. On a GPU it is the stream that waits. Collective.
    #[pyo3(signature = (*, stream=None))]
    fn barrier<'py>(this: &Bound<'py, Self>, stream: Maybe<'py>) -> PyResult<()> {
        submit(this, [None, None, stream], |_| Ok(Method::Barrier)).map(drop)
    }

    /// Reduces `x` over all ranks, in place or into `out`, and returns the result. Collective.
    ///
    /// `op` is "sum", "prod", "min", "max" or "avg". A sum may have a `scale`, a number or an array
    /// of one element, that multiplies this rank's `x` first. The bits depend on the values alone.
    #[pyo3(signature = (x, *, op="sum", out=None, scale=None, stream=None))]
    fn all_reduce<'py>(
        this: &Bound<'py, Self>,
        x: Object<'py>,
        op: &str,
        out: Maybe<'py>,
        scale: Maybe<'py>,
        stream: Maybe<'py>,
    ) -> PyResult<Maybe<'py>> {
        submit(this, [Some(x), out, stream], |turn| {
            Ok(Method::AllReduce(turn.operator(op, scale.as_ref())?))
        })
    }

    /// Adds the sum of every rank's `x` to `residual`, and returns the RMSNorm of that. Collective.
    ///
    /// The result replaces `x`, or goes to `out`, which may be float8_e4m3fn. It is multiplied by
    /// `1 / scale` before it is rounded. A row's bits depend neither on the batch nor on the device.
    #[pyo3(signature = (x, residual, weight, *, eps=1e-6, out=None, scale=1.0, stream=None))]
    fn all_reduce_rms_norm<'py>(
        &self,
        x: Object<'py>,
        residual: Object<'py>,
        weight: Object<'py>,
        eps: f32,
        out: Maybe<'py>,
        scale: f32,
        stream: Maybe<'py>,
    ) -> PyResult<Object<'py>> {
        let (mut turn, out) = (self.turn(x.py(), stream)?, out.unwrap_or_else(|| x.clone()));
        let (input, weights) = (turn.borrow(&x)?, turn.borrow(&weight)?);
        let (mut residual, mut output) = (turn.borrow(&residual)?, turn.borrow(&out)?);
        crate::rows::check_weight(&x, &(&weights).into())?;
        residual.check_writable().and(output.check_writable())?;
        let norm = symwin::RmsNorm::new(&weights, eps).scaled(scale);
        turn.run(|comm| comm.all_reduce_rms_norm(&input, &mut residual, &mut output, norm))?;
        Ok(out)
    }

    /// Like `all_reduce`, but only `root` gets the result. Collective.
    #[pyo3(signature = (x, root, *, op="sum", out=None, scale=None, stream=None))]
    fn reduce<'py>(
        this: &Bound<'py, Self>,
        x: Object<'py>,
        root: i64,
        op: &str,
        out: Maybe<'py>,
        scale: Maybe<'py>,
        stream: Maybe<'py>,
    ) -> PyResult<Maybe<'py>> {
        submit(this, [Some(x), out, stream], |turn| {
            Ok(Method::Reduce(index("root", root)?, turn.operator(op, scale.as_ref())?))
        })
    }

    /// `x` has a part for each rank, and `out` gets the reduction of this rank's. Collective.
    #[pyo3(signature = (x, out, *, op="sum", scale=None, stream=None))]
    fn reduce_scatter<'py>(
        this: &Bound<'py, Self>,
        x: Object<'py>,
        out: Object<'py>,
        op: &str,
        scale: Maybe<'py>,
        stream: Maybe<'py>,
    ) -> PyResult<Maybe<'py>> {
        submit(this, [Some(x), Some(out), stream], |turn| {
            Ok(Method::ReduceScatter(turn.operator(op, scale.as_ref())?))
        })
    }

    /// Every rank's `x` gets that of `root`. Collective.
    #[pyo3(signature = (x, root, *, stream=None))]
    fn broadcast<'py>(
        this: &Bound<'py, Self>,
        x: Object<'py>,
        root: i64,
        stream: Maybe<'py>,
    ) -> PyResult<Maybe<'py>> {
        submit(this, [Some(x), None, stream], |_| Ok(Method::Broadcast(index("root", root)?)))
    }

    /// `out` gets every rank's `x`, in rank order. Collective.
    #[pyo3(signature = (x, out, *, stream=None))]
    fn all_gather<'py>(
        this: &Bound<'py, Self>,
        x: Object<'py>,
        out: Object<'py>,
        stream: Maybe<'py>,
    ) -> PyResult<Maybe<'py>> {
        submit(this, [Some(x), Some(out), stream], |_| Ok(Method::AllGather))
    }

    /// Like `all_gather` on `root`. Other ranks may pass `None` for `out`. Collective.
    #[pyo3(signature = (x, out, root, *, stream=None))]
    fn gather<'py>(
        this: &Bound<'py, Self>,
        x: Object<'py>,
        out: Maybe<'py>,
        root: i64,
        stream: Maybe<'py>,
    ) -> PyResult<Maybe<'py>> {
        submit(this, [Some(x), out.clone(), stream], |_| Ok(Method::Gather(index("root", root)?)))
            .map(|_| out)
    }

    /// `out` gets this rank's part of the `x` of `root`. Other ranks may pass `None` for `x`. Collective.
    #[pyo3(signature = (x, out, root, *, stream=None))]
    fn scatter<'py>(
        this: &Bound<'py, Self>,
        x: Maybe<'py>,
        out: Object<'py>,
        root: i64,
        stream: Maybe<'py>,
    ) -> PyResult<Maybe<'py>> {
        submit(this, [x, Some(out), stream], |_| Ok(Method::Scatter(index("root", root)?)))
    }

    /// Part r of `out` gets this rank's part of the `x` of rank r. Collective.
    ///
    /// The parts are equal, unless both lists of counts, in elements, are given.
    #[pyo3(signature = (x, out, *, send_counts=None, recv_counts=None, stream=None))]
    fn all_to_all<'py>(
        this: &Bound<'py, Self>,
        x: Object<'py>,
        out: Object<'py>,
        send_counts: Maybe<'py>,
        recv_counts: Maybe<'py>,
        stream: Maybe<'py>,
    ) -> PyResult<Maybe<'py>> {
        let counts = match (send_counts, recv_counts) {
            (None, None) => None,
            (Some(sends), Some(receives)) => {
                Some([indices("send_counts", &sends)?, indices("recv_counts", &receives)?])
            }
            _ => return Err(invalid!("give both send_counts and recv_counts, or neither")),
        };
        submit(this, [Some(x), Some(out), stream], |_| Ok(Method::AllToAll(counts)))
    }

    /// Sends `x` to `peer`. It may wait for the receive, so put an exchange in a batch.
    #[pyo3(signature = (x, peer, *, stream=None))]
    fn send<'py>(
        this: &Bound<'py, Self>,
        x: Object<'py>,
        peer: i64,
        stream: Maybe<'py>,
    ) -> PyResult<()> {
        submit(this, [Some(x), None, stream], |_| Ok(Method::Send(index("peer", peer)?))).map(drop)
    }

    /// Receives the next message from `peer` into `x`, which must have its count and dtype.
    #[pyo3(signature = (x, peer, *, stream=None))]
    fn recv<'py>(
        this: &Bound<'py, Self>,
        x: Object<'py>,
        peer: i64,
        stream: Maybe<'py>,
    ) -> PyResult<Maybe<'py>> {
        submit(this, [Some(x), None, stream], |_| Ok(Method::Recv(index("peer", peer)?)))
    }

    /// Starts a send, and returns a handle. Started messages progress during later calls.
    #[pyo3(signature = (x, peer, *, stream=None))]
    fn isend<'py>(
        this: &Bound<'py, Self>,
        x: Object<'py>,
        peer: i64,
        stream: Maybe<'py>,
    ) -> PyResult<Transfer> {
        Self::start(this, x, peer, stream, true)
    }

    /// Starts a receive, and returns a handle.
    #[pyo3(signature = (x, peer, *, stream=None))]
    fn irecv<'py>(
        this: &Bound<'py, Self>,
        x: Object<'py>,
        peer: i64,
        stream: Maybe<'py>,
    ) -> PyResult<Transfer> {
        Self::start(this, x, peer, stream, false)
    }

    /// A `with` block whose calls, on any communicator, are made together when the outermost ends.
    fn batch(&self) -> Batch {
        Batch::new(false)
    }

    /// A `with` block whose calls are not made. Afterwards its `seconds` are their expected time.
    fn estimate(&self) -> Batch {
        Batch::new(true)
    }

    /// Makes a zeroed window with this shape on each rank. Collective.
    fn window(this: &This<'_>, shape: Object<'_>, dtype: Object<'_>) -> PyResult<Window> {
        let lengths = shape
            .extract()
            .map_or_else(|_| indices("the shape", &shape), |n| Ok(vec![index("the length", n)?]))?;
        let dtype = crate::array::dtype(&dtype)?;
        let window =
            this.get().turn(shape.py(), None)?.run(|comm| comm.raw_window(&lengths, dtype))?;
        Ok(Window::new(this, window, None))
    }

    /// Makes a window of each rank's contiguous array `x`, with its contents. Collective.
    ///
    /// The window keeps `x` alive. Keep the window until the peers have finished with it.
    fn register<'py>(this: &This<'py>, x: Object<'py>) -> PyResult<Window> {
        let mut turn = this.get().turn(x.py(), None)?;
        let mut held = turn.borrow(&x)?;
        held.check_writable()?;
        let shape = x.getattr("shape").and_then(|shape| indices("the shape", &shape));
        let shape = shape.unwrap_or_else(|_| vec![View::from(&held).len()]);
        // SAFETY: the window holds the array, and the manual says how long to keep the window.
        let window = turn.run(|comm| unsafe { comm.register_shaped(&mut held, &shape) })?;
        Ok(Window::new(this, window, Some(held)))
    }

    /// Makes `count` signals, which start at zero. Collective.
    fn signals(this: &This<'_>, count: i64) -> PyResult<Signals> {
        let count = index("count", count)?;
        let signals = this.get().turn(this.py(), None)?.run(|comm| comm.signals(count))?;
        Ok(Signals { signals, comm: this.clone().unbind() })
    }

    /// Makes what a kernel takes as its communicator, with these resources of its own. Collective.
    #[pyo3(signature = (*, barriers=1, counters=0, contexts=1))]
    fn device_comm(
        this: &This<'_>,
        barriers: i64,
        counters: i64,
        contexts: i64,
    ) -> PyResult<DeviceComm> {
        let resources = Resources::new()
            .barriers(index("barriers", barriers)?)
            .counters(index("counters", counters)?)
            .contexts(index("contexts", contexts)?);
        let inner = this.get().turn(this.py(), None)?.run(|comm| comm.device_comm(resources))?;
        Ok(DeviceComm { inner, comm: this.clone().unbind() })
    }

    /// The ranks whose windows this one reaches by loads and stores, with itself.
    #[getter]
    fn mapped_ranks(&self) -> PyResult<Vec<usize>> {
        Ok(self.lock()?.open()?.mapped_ranks().collect())
    }

    /// Whether atomic operations work on the windows of every mapped rank. Signals work either way.
    #[getter]
    fn has_native_atomics(&self) -> PyResult<bool> {
        Ok(self.lock()?.open()?.has_native_atomics())
    }

    /// Makes what dispatch and combine need for a mixture of experts. Collective.
    #[pyo3(signature = (**options))]
    fn experts(this: &This<'_>, options: Option<&Bound<'_, PyDict>>) -> PyResult<Experts> {
        Experts::new(this, options)
    }

    /// Waits for the calls made so far and for the stream, and raises any fault.
    #[pyo3(signature = (*, stream=None))]
    fn synchronize<'py>(&self, py: Python<'py>, stream: Maybe<'py>) -> PyResult<()> {
        self.turn(py, stream)?.run(symwin::Comm::synchronize)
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
        Ok(self.turn(py, None)?.run(|comm| comm.split(color, key))?.map(Self::wrap))
    }

    /// Returns a communicator of the survivors, who alone call this, and closes this one.
    ///
    /// The new one's `lost` and `last_completed` are the same on all of them.
    #[pyo3(signature = (exclude=None))]
    fn shrink(&self, py: Python<'_>, exclude: Maybe<'_>) -> PyResult<Self> {
        let exclude = exclude.map_or(Ok(Vec::new()), |ranks| indices("exclude", &ranks))?;
        let shrunk = self.turn(py, None)?.run(|comm| comm.shrink(&exclude))?;
        self.close(py)?;
        Ok(Self {
            lost: shrunk.lost,
            last_completed: Some(shrunk.completed),
            ..Self::wrap(shrunk.comm)
        })
    }

    /// Returns a communicator of `size` ranks in which these keep their numbers. Collective.
    ///
    /// Each newcomer calls `Comm(unique_id, rank, size)` with the same fresh id.
    fn grow(&self, unique_id: Object<'_>, size: i64) -> PyResult<Self> {
        let (id, size) = (options::unique_id(&unique_id)?, index("size", size)?);
        self.turn(unique_id.py(), None)?.run(|comm| comm.grow(&id, size)).map(Self::wrap)
    }

    /// Gives back the scratch memory. No call may be made or replayed until `resume`. Collective.
    fn suspend(&self, py: Python<'_>) -> PyResult<()> {
        self.turn(py, None)?.run(symwin::Comm::suspend)
    }

    /// Takes the scratch memory again. Collective.
    fn resume(&self, py: Python<'_>) -> PyResult<()> {
        self.turn(py, None)?.run(symwin::Comm::resume)
    }

    /// The bytes that this rank holds: "scratch", "suspended", "persistent" and "windows".
    fn memory_stats(&self) -> PyResult<std::collections::BTreeMap<&'static str, usize>> {
        let symwin::MemoryStats { scratch, suspended, persistent, windows, .. } =
            self.lock()?.open()?.memory_stats();
        Ok([
            ("scratch", scratch),
            ("suspended", suspended),
            ("persistent", persistent),
            ("windows", windows),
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
        let mut turn = self.turn(py, None)?;
        if turn.state.comm.is_some() {
            turn.prepare()?;
        }
        turn.state.comm.take().map_or(Ok(()), |comm| detached(py, || comm.close()))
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
        self.lock()?.comm = None;
        Ok(())
    }

    fn __repr__(&self) -> String {
        format!("Comm(rank={}, size={}, device='{}')", self.rank, self.size, self.device)
    }
}
