//! The native half of `symwin.peer`.

use std::any::Any;
use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyTuple;
use symwin::peer::{self, EventHandle, Exporter, IpcHandle, MemoryHandle};
use symwin::{DType, Device, Error, View};

use crate::Object;
use crate::array;
use crate::array::export::{ExportedArray, array_protocols};
use crate::error::{detached, invalid, raise};
use crate::options::{self, gpu, index};
use crate::stream::Streams;

/// The dataclass `name` of `symwin.peer`.
fn class<'py>(py: Python<'py>, name: &str) -> PyResult<Object<'py>> {
    py.import("symwin.peer")?.getattr(name)
}

/// The driver's bytes, in `field`, and the exporter of a handle of the class `name`.
fn read(handle: &Object<'_>, name: &str, field: &str) -> PyResult<(IpcHandle, Option<Exporter>)> {
    if !handle.is_instance(&class(handle.py(), name)?)? {
        return Err(invalid!(
            "the handle must be of the class {name}, not {}",
            handle.get_type().name()?
        ));
    }
    let (bytes, exporter) = (handle.getattr(field)?, handle.getattr("exporter")?);
    let refuse = |_| invalid!("an IPC handle is {} bytes, not {bytes:?}", IpcHandle::BYTES);
    let bytes = IpcHandle::from_bytes(&bytes.extract::<PyBackedBytes>().map_err(refuse)?);
    let refuse = |_| invalid!("{exporter:?} does not name an exporter");
    Ok((bytes.map_err(raise)?, exporter.extract::<Option<u128>>().map_err(refuse)?.map(Exporter)))
}

#[pyfunction]
fn link(device: Object<'_>, peer: Object<'_>) -> PyResult<(i32, bool, bool, bool)> {
    let (from, to) = (gpu(Some(&device))?, gpu(Some(&peer))?);
    let link = detached(device.py(), || peer::link(from, to))?;
    Ok((link.performance_rank, link.access, link.native_atomics, link.array_access))
}

/// Lets kernels on `device` use the ordinary allocations of `peer`, in that direction alone.
#[pyfunction]
fn enable_access(device: Object<'_>, peer: Object<'_>) -> PyResult<()> {
    let (from, to) = (gpu(Some(&device))?, gpu(Some(&peer))?);
    detached(device.py(), || peer::enable_access(from, to))
}

/// Undoes `enable_access`, also where another library enabled it.
#[pyfunction]
fn disable_access(device: Object<'_>, peer: Object<'_>) -> PyResult<()> {
    let (from, to) = (gpu(Some(&device))?, gpu(Some(&peer))?);
    detached(device.py(), || peer::disable_access(from, to))
}

/// Queues a copy of `x` into `out`, on any two GPUs of this process, and returns `out`.
///
/// It is in order on the current stream of each GPU. `stream` replaces that of `out`'s.
#[pyfunction]
#[pyo3(signature = (x, out, *, stream=None))]
fn copy<'py>(
    x: Object<'py>,
    out: Object<'py>,
    stream: Option<Object<'py>>,
) -> PyResult<Object<'py>> {
    let (py, mut from_streams, mut to_streams) =
        (x.py(), Streams::new(None)?, Streams::new(stream)?);
    let (input, output) = (from_streams.borrow_any(&x)?, to_streams.borrow_any(&out)?);
    to_streams.will_write(py, &output)?;
    let (from, to, target) = (input.view(), output.view_mut()?, output.view().device());
    let (order, source) =
        (from_streams.order(py, from.device())?, from_streams.on(py, from.device())?);
    order.around(py, || {
        to_streams.run(py, target, |stream| peer::copy((from, source), (to, stream)))
    })?;
    Ok(out)
}

/// A handle by which processes on this host can `open` a contiguous GPU array.
///
/// It gives them the whole allocation that `x` is a part of. Keep `x` until they have closed it.
#[pyfunction]
fn export(x: Object<'_>) -> PyResult<Object<'_>> {
    let (py, array) = (x.py(), Streams::new(None)?.borrow(&x)?);
    let view = array.view();
    let shape = PyTuple::new(py, crate::array::shape(&x).unwrap_or_else(|| vec![view.len()]))?;
    let (dtype, handle) = (view.dtype().name(), detached(py, || peer::export(view))?);
    let (bytes, exporter) = (handle.allocation.as_bytes(), handle.exporter.map(|it| it.0));
    class(py, "MemoryHandle")?.call1((bytes, handle.offset_bytes, shape, dtype, exporter))
}

/// Lets large collectives skip staging on the whole allocation that `x` lies in, until that is freed.
///
/// It is a hint from this rank alone. It does nothing for memory that peers cannot map.
#[pyfunction]
fn share(x: Object<'_>) -> PyResult<()> {
    let array = Streams::new(None)?.borrow_any(&x)?;
    let view = array.view();
    detached(x.py(), || peer::share(view))
}

/// Memory from `open`. Wrap it, without a copy, with any library's `from_dlpack`.
#[pyclass(frozen, module = "symwin.peer")]
struct Memory {
    memory: Mutex<Option<Arc<peer::Memory>>>,
    shape: Vec<usize>,
    dtype: DType,
    device: Device,
}

impl Memory {
    fn get(&self) -> PyResult<Arc<peer::Memory>> {
        let memory = self.memory.lock().clone();
        memory.ok_or_else(|| raise(Error::Closed("the memory is closed".into())))
    }
}

/// Maps exported memory on `device`, by default the first GPU, with peer access if needed.
///
/// In the process that exported it, the result is an alias.
#[pyfunction]
#[pyo3(signature = (handle, *, device=None))]
fn open(handle: Object<'_>, device: Option<Object<'_>>) -> PyResult<Memory> {
    let (py, (allocation, exporter)) = (handle.py(), read(&handle, "MemoryHandle", "allocation")?);
    let shape = options::indices("the shape", &handle.getattr("shape")?)?;
    let dtype = array::dtype(&handle.getattr("dtype")?)?;
    let handle = MemoryHandle {
        allocation,
        exporter,
        offset_bytes: index("offset_bytes", handle.getattr("offset_bytes")?.extract()?)?,
        bytes: (shape.iter().try_fold(dtype.size(), |bytes, &length| bytes.checked_mul(length)))
            .ok_or_else(|| invalid!("the shape {shape:?} is larger than any memory"))?,
    };
    let device = gpu(device.as_ref())?;
    // SAFETY: the manual says what the exporter takes on; Python cannot enforce it.
    let memory = detached(py, || unsafe { peer::open(&handle, dtype, device) })?;
    Ok(Memory { memory: Mutex::new(Some(memory.into())), shape, dtype, device })
}

impl ExportedArray for Memory {
    fn form(&self) -> (&[usize], DType, Device) {
        (&self.shape, self.dtype, self.device)
    }

    fn with_view<T>(
        &self,
        borrow: impl FnOnce(&View<'_>, Box<dyn Any + Send>) -> PyResult<T>,
    ) -> PyResult<T> {
        let memory = self.get()?;
        borrow(&memory.view(), Box::new(memory.clone()))
    }
}

array_protocols!(Memory);

#[pymethods]
impl Memory {
    /// Lets go of the memory. Arrays made from it by DLPack keep it mapped while they live.
    fn close(&self, py: Python<'_>) {
        let memory = self.memory.lock().take();
        py.detach(|| drop(memory));
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: Bound<'_, PyTuple>) {
        self.close(_exception.py());
    }

    fn __repr__(&self) -> String {
        format!("Memory(shape={:?}, dtype={}, device={})", self.shape, self.dtype, self.device)
    }
}

/// A point in a stream's work on `device`, which streams of other processes can wait for.
#[pyclass(frozen, module = "symwin.peer")]
struct Event(peer::Event);

#[pymethods]
impl Event {
    #[new]
    #[pyo3(signature = (*, device=None))]
    fn new(py: Python<'_>, device: Option<Object<'_>>) -> PyResult<Self> {
        let device = gpu(device.as_ref())?;
        detached(py, || peer::Event::new(device)).map(Self)
    }

    /// The event that `handle` names, for the streams of `device`. Its maker must keep it meanwhile.
    #[staticmethod]
    #[pyo3(signature = (handle, *, device=None))]
    fn open(handle: Object<'_>, device: Option<Object<'_>>) -> PyResult<Self> {
        let (event, exporter) = read(&handle, "EventHandle", "event")?;
        let device = gpu(device.as_ref())?;
        detached(handle.py(), || peer::Event::open(&EventHandle { event, exporter }, device))
            .map(Self)
    }

    /// The handle by which other processes `open` it.
    #[getter]
    fn handle<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        let EventHandle { event, exporter } = detached(py, || self.0.handle())?;
        class(py, "EventHandle")?.call1((event.as_bytes(), exporter.map(|it| it.0)))
    }

    /// Moves the event to the present end of the current stream.
    #[pyo3(signature = (*, stream=None))]
    fn record(&self, py: Python<'_>, stream: Option<Object<'_>>) -> PyResult<()> {
        let stream = Streams::new(stream)?.on(py, self.0.device())?;
        detached(py, || self.0.record(stream))
    }

    /// Makes later work on the current stream wait for the last `record` so far, in any process.
    #[pyo3(signature = (*, stream=None))]
    fn wait(&self, py: Python<'_>, stream: Option<Object<'_>>) -> PyResult<()> {
        let stream = Streams::new(stream)?.on(py, self.0.device())?;
        detached(py, || self.0.wait(stream))
    }

    /// Whether the work before the last `record` has finished.
    fn is_reached(&self, py: Python<'_>) -> PyResult<bool> {
        detached(py, || self.0.is_reached())
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}

/// Adds the module `symwin._peer`, which is importable once `symwin._native` has been imported.
pub fn register(py: Python<'_>) -> PyResult<()> {
    let module = PyModule::new(py, "symwin._peer")?;
    module.add_class::<Event>()?;
    module.add_class::<Memory>()?;
    module.add_function(wrap_pyfunction!(copy, &module)?)?;
    module.add_function(wrap_pyfunction!(disable_access, &module)?)?;
    module.add_function(wrap_pyfunction!(enable_access, &module)?)?;
    module.add_function(wrap_pyfunction!(export, &module)?)?;
    module.add_function(wrap_pyfunction!(link, &module)?)?;
    module.add_function(wrap_pyfunction!(open, &module)?)?;
    module.add_function(wrap_pyfunction!(share, &module)?)?;
    module.add_function(wrap_pyfunction!(crate::allocator::allocator_functions, &module)?)?;
    py.import("sys")?.getattr("modules")?.set_item("symwin._peer", module)
}
