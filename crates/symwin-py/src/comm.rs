//! `symwin.Comm`.

use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use symwin::{Config, Device, Error, Handle, Stream, UniqueId};

use crate::array::{self, Array};
use crate::error::{self, detached, invalid, raise};
use crate::stream::{self, Owner};
use crate::window::Window;

type Object<'py> = Bound<'py, PyAny>;

/// One rank's end of a group of ranks.
///
/// Every rank makes the same collective calls in the same order. On the CPU a call has finished
/// when it returns. On a GPU it is queued on the current stream, and a fault comes from
/// `synchronize()` or the next call.
#[pyclass(frozen, weakref, module = "symwin")]
pub struct Comm {
    state: Mutex<State>,
    handle: Handle,
    /// This rank's number, from 0.
    #[pyo3(get)]
    rank: usize,
    /// The number of ranks.
    #[pyo3(get)]
    size: usize,
    device: Device,
}

struct State {
    /// `None` once closed.
    comm: Option<symwin::Comm>,
    /// The library of the last array, whose stream serves calls that have none.
    owner: Owner,
}

pub fn index(name: &str, value: i64) -> PyResult<usize> {
    value.try_into().map_err(|_| invalid!("{name} is {value}, and cannot be negative"))
}

fn duration(seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds)
        .map_err(|_| invalid!("the timeout is {seconds}, not a positive number of seconds"))
}

fn config(
    device: Option<Object<'_>>,
    timeout: Option<f64>,
    max_sms: Option<i64>,
) -> PyResult<Config> {
    let mut config = Config::new().interrupt(error::interrupted);
    if let Some(device) = device {
        config = config.device_named(&device.str()?.to_cow()?).map_err(raise)?;
    }
    if let Some(timeout) = timeout {
        config = config.timeout(duration(timeout)?);
    }
    if let Some(sms) = max_sms {
        config = config.max_sms(index("max_sms", sms)?);
    }
    Ok(config)
}

/// Joins the job that `symwin run`, torchrun, mpirun or srun started. Collective.
///
/// With no launcher the job has one rank. `device` is "cpu", "cuda" or "cuda:N", and `timeout`
/// is in seconds; they beat SYMWIN_DEVICE and SYMWIN_TIMEOUT.
#[pyfunction]
#[pyo3(signature = (*, device=None, timeout=None, max_sms=None))]
pub fn init(
    py: Python<'_>,
    device: Option<Object<'_>>,
    timeout: Option<f64>,
    max_sms: Option<i64>,
) -> PyResult<Comm> {
    let config = config(device, timeout, max_sms)?;
    detached(py, || symwin::Comm::from_env(&config)).map(Comm::wrap)
}

impl Comm {
    fn wrap(comm: symwin::Comm) -> Self {
        let (handle, rank, size, device) = (comm.handle(), comm.rank(), comm.size(), comm.device());
        Self {
            state: Mutex::new(State { comm: Some(comm), owner: Owner::Unknown }),
            handle,
            rank,
            size,
            device,
        }
    }

    /// Ranks must call in one order, so two threads in one communicator is always a mistake.
    fn lock(&self) -> PyResult<MutexGuard<'_, State>> {
        match self.state.try_lock() {
            Ok(state) => Ok(state),
            Err(TryLockError::Poisoned(state)) => Ok(state.into_inner()),
            Err(TryLockError::WouldBlock) => {
                Err(invalid!("another thread is in a call of this communicator"))
            }
        }
    }

    /// Locks the communicator for one call.
    fn begin<'a, 'py>(
        &'a self,
        py: Python<'py>,
        stream: Option<Object<'py>>,
    ) -> PyResult<Call<'a, 'py>> {
        let stream = stream.as_ref().map(stream::explicit).transpose()?;
        Ok(Call { py, state: self.lock()?, device: self.device, stream })
    }
}

/// One call: it borrows its arrays, and then runs.
struct Call<'a, 'py> {
    py: Python<'py>,
    state: MutexGuard<'a, State>,
    device: Device,
    stream: Option<Stream>,
}

impl<'py> Call<'_, 'py> {
    fn stream(&self, ordinal: usize) -> PyResult<Stream> {
        self.stream.map_or_else(|| self.state.owner.stream(self.py, ordinal), Ok)
    }

    fn borrow(&mut self, object: &Object<'py>) -> PyResult<Array<'py>> {
        let array = Array::borrow(object, &|ordinal| self.stream(ordinal))?;
        match (array.owner, self.device) {
            (Owner::Unknown, _) | (_, Device::Cpu) => {}
            // A named stream may not outlive its array, so it serves this call alone.
            (named @ Owner::Named(_), _) => {
                self.stream = self.stream.or(Some(named.stream(self.py, 0)?))
            }
            (library, _) => self.state.owner = library,
        }
        Ok(array)
    }

    /// The communicator, with the call's stream set.
    fn prepare(&mut self) -> PyResult<&mut symwin::Comm> {
        let stream = match self.device {
            Device::Cuda(ordinal) => Some(self.stream(ordinal)?),
            _ => None,
        };
        let comm = self
            .state
            .comm
            .as_mut()
            .ok_or_else(|| raise(Error::Closed("the communicator is closed".into())))?;
        comm.set_stream(stream);
        Ok(comm)
    }

    fn run<T: Send>(
        mut self,
        call: impl Send + FnOnce(&mut symwin::Comm) -> symwin::Result<T>,
    ) -> PyResult<T> {
        let (py, comm) = (self.py, self.prepare()?);
        detached(py, || call(comm))
    }
}

#[pymethods]
impl Comm {
    #[new]
    #[pyo3(signature = (unique_id, rank, size, *, device=None, timeout=None, max_sms=None))]
    fn new(
        unique_id: Object<'_>,
        rank: i64,
        size: i64,
        device: Option<Object<'_>>,
        timeout: Option<f64>,
        max_sms: Option<i64>,
    ) -> PyResult<Self> {
        let bytes = unique_id.extract::<PyBackedBytes>();
        let bytes =
            bytes.map_err(|_| invalid!("the id must be the bytes from symwin.unique_id()"))?;
        let (id, config) =
            (UniqueId::from_bytes(&bytes).map_err(raise)?, config(device, timeout, max_sms)?);
        let (rank, size) = (index("rank", rank)?, index("size", size)?);
        detached(unique_id.py(), || symwin::Comm::new(&id, rank, size, &config)).map(Self::wrap)
    }

    /// Makes all `size` ranks of a job in this process. Give each to a thread.
    #[staticmethod]
    #[pyo3(signature = (size, *, device=None, timeout=None, max_sms=None))]
    fn local(
        py: Python<'_>,
        size: i64,
        device: Option<Object<'_>>,
        timeout: Option<f64>,
        max_sms: Option<i64>,
    ) -> PyResult<Vec<Self>> {
        let (size, config) = (index("size", size)?, config(device, timeout, max_sms)?);
        Ok(detached(py, || symwin::Comm::local(size, &config))?
            .into_iter()
            .map(Self::wrap)
            .collect())
    }

    /// Where its arrays must be: "cpu" or "cuda:N".
    #[getter]
    fn device(&self) -> String {
        self.device.to_string()
    }

    /// The seconds that any one wait may last. Any thread may set it, at any time.
    #[getter]
    fn timeout(&self) -> f64 {
        self.handle.timeout().as_secs_f64()
    }

    #[setter]
    fn set_timeout(&self, seconds: f64) -> PyResult<()> {
        self.handle.set_timeout(duration(seconds)?).map_err(raise)
    }

    /// Reduces `x` over all ranks, in place or into `out`, and returns the result. Collective.
    ///
    /// `op` is "sum", "prod", "min", "max" or "avg". The bits depend on the ranks' values alone.
    #[pyo3(signature = (x, *, op="sum", out=None, stream=None))]
    fn all_reduce<'py>(
        &self,
        x: Object<'py>,
        op: &str,
        out: Option<Object<'py>>,
        stream: Option<Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let (op, mut call) = (op.parse().map_err(raise)?, self.begin(x.py(), stream)?);
        let (input, output) =
            (call.borrow(&x)?, out.as_ref().map(|out| call.borrow(out)).transpose()?);
        let (from, to) = (input.view(), output.as_ref().unwrap_or(&input).view_mut()?);
        call.run(|comm| comm.all_reduce_into(from, to, op))?;
        Ok(out.unwrap_or(x))
    }

    /// Lets no rank go on until all have come. On a GPU it is the stream that waits. Collective.
    #[pyo3(signature = (*, stream=None))]
    fn barrier<'py>(&self, py: Python<'py>, stream: Option<Object<'py>>) -> PyResult<()> {
        self.begin(py, stream)?.run(symwin::Comm::barrier)
    }

    /// Makes a zeroed window with this shape on each rank. Collective.
    fn window(&self, shape: Object<'_>, dtype: Object<'_>) -> PyResult<Window> {
        let lengths =
            shape.extract::<i64>().map(|length| vec![length]).or_else(|_| shape.extract());
        let lengths = lengths
            .map_err(|_| invalid!("a shape is an integer or a sequence of them, not {shape:?}"))?;
        let lengths: Vec<_> =
            lengths.into_iter().map(|length| index("a length", length)).collect::<PyResult<_>>()?;
        let dtype = array::dtype(&dtype)?;
        let window = self.begin(shape.py(), None)?.run(|comm| comm.raw_window(&lengths, dtype))?;
        Ok(Window { window: Arc::new(window), rank: self.rank })
    }

    /// Waits for the calls made so far and for the stream, and raises any fault.
    #[pyo3(signature = (*, stream=None))]
    fn synchronize<'py>(&self, py: Python<'py>, stream: Option<Object<'py>>) -> PyResult<()> {
        self.begin(py, stream)?.run(symwin::Comm::synchronize)
    }

    /// Fails the communicator on every rank, and ends their waits. Any thread may call it.
    fn abort(&self) {
        self.handle.abort();
    }

    /// Waits for every rank, and releases the communicator. Collective; closing again does nothing.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let mut call = self.begin(py, None)?;
        if call.state.comm.is_some() {
            call.prepare()?;
        }
        call.state.comm.take().map_or(Ok(()), |comm| detached(py, || comm.close()))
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
