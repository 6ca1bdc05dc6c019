//! Finding the stream that the caller means.

use pyo3::intern;
use pyo3::prelude::*;
use smallvec::SmallVec;
use symwin::{Device, Stream};

use crate::Object;
use crate::array::{Array, cupy, torch};
use crate::error::{detached, invalid};
use crate::order::{Order, OtherStream};

/// What decides the stream of a call that names none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StreamSource {
    /// Nothing says: the current stream of torch or CuPy, whichever has left the default one.
    #[default]
    Unknown,
    Torch,
    CuPy,
    /// The array named its stream.
    Named(usize),
    /// The array's library was asked to have it ready on this stream.
    ReadyOn(usize),
    /// The memory is symwin's, which is freed only after the work on it.
    Own,
}

impl StreamSource {
    /// Whether it is a library that has a current stream, and allocates in that stream's order.
    fn is_library(self) -> bool {
        matches!(self, Self::Torch | Self::CuPy)
    }

    /// Its current stream on GPU `ordinal`.
    pub fn stream(self, py: Python<'_>, ordinal: usize) -> PyResult<Stream> {
        let handle = match self {
            Self::Torch => torch::current_stream(py, ordinal)?,
            Self::CuPy => cupy::current_stream(py, ordinal)?,
            Self::Named(handle) | Self::ReadyOn(handle) => handle,
            Self::Unknown | Self::Own => {
                match torch::has_started_cuda(py)?.then(|| torch::current_stream(py, ordinal)) {
                    None | Some(Ok(0)) => cupy::current_stream(py, ordinal)?,
                    Some(handle) => handle?,
                }
            }
        };
        // SAFETY: the framework keeps its current stream alive.
        Ok(unsafe { Stream::from_raw(handle) })
    }
}

/// A `stream=` argument: a stream of torch or CuPy, one with `__cuda_stream__`, or a handle.
pub fn explicit(stream: &Bound<'_, PyAny>) -> PyResult<Stream> {
    let py = stream.py();
    let handle = if stream.is_instance_of::<pyo3::types::PyInt>() {
        Ok(stream.clone())
    } else if let Some(handle) = stream.getattr_opt(intern!(py, "cuda_stream"))? {
        Ok(handle)
    } else if let Some(protocol) = stream.getattr_opt(intern!(py, "__cuda_stream__"))? {
        if protocol.is_callable() { protocol.call0()?.get_item(1) } else { protocol.get_item(1) }
    } else {
        // CuPy's name, and then that of a `torch.Stream`.
        stream.getattr(intern!(py, "ptr")).or_else(|_| stream.getattr(intern!(py, "native_handle")))
    };
    let handle = handle.and_then(|handle| handle.extract());
    let handle = handle
        .map_err(|_| invalid!("stream must be a CUDA stream or its handle, not {stream:?}"))?;
    // SAFETY: the caller says that this is a stream, as with any CUDA binding for Python.
    Ok(unsafe { Stream::from_raw(handle) })
}

/// The arrays of one call, and what they say of its stream. That is the one given, else the first
/// that an array names, else the current one of the last array's library.
#[derive(Default)]
pub struct Streams {
    given: Option<Stream>,
    named: Option<StreamSource>,
    pub library: StreamSource,
    on_gpus: SmallVec<[GpuArray; 2]>,
    written: SmallVec<[Py<PyAny>; 2]>,
}

struct GpuArray {
    device: Device,
    source: StreamSource,
    owner: Py<PyAny>,
}

impl Streams {
    pub fn new(given: Option<Object<'_>>) -> PyResult<Self> {
        Ok(Self { given: given.as_ref().map(explicit).transpose()?, ..Self::default() })
    }

    pub fn on(&self, py: Python<'_>, device: Device) -> PyResult<Stream> {
        match device.ordinal() {
            Some(ordinal) => self.on_gpu(py, ordinal),
            None => Ok(self.given.unwrap_or(Stream::DEFAULT)),
        }
    }

    fn on_gpu(&self, py: Python<'_>, ordinal: usize) -> PyResult<Stream> {
        self.given.map_or_else(|| self.named.unwrap_or(self.library).stream(py, ordinal), Ok)
    }

    /// An array of any dtype, for a call that only moves it.
    pub fn borrow_any(&mut self, object: &Object<'_>) -> PyResult<Array> {
        let array = Array::borrow(object, &|ordinal| self.on_gpu(object.py(), ordinal))?;
        let (source, device) = (array.stream_source, array.view().device());
        if device != Device::Cpu {
            match source {
                StreamSource::Named(_) => _ = self.named.get_or_insert(source),
                _ if source.is_library() => self.library = source,
                _ => {}
            }
            self.on_gpus.push(GpuArray {
                device,
                source,
                owner: array.owner().clone_ref(object.py()),
            });
        }
        Ok(array)
    }

    pub fn borrow(&mut self, object: &Object<'_>) -> PyResult<Array> {
        self.borrow_any(object).and_then(|array| array.check_named().map(|()| array))
    }

    /// Notes that the call writes `array`, which must allow that.
    pub fn will_write(&mut self, py: Python<'_>, array: &Array) -> PyResult<()> {
        array.check_writable()?;
        self.written.extend(array.tensor().map(|tensor| tensor.clone_ref(py)));
        Ok(())
    }

    /// Takes the arrays so far, for a call on `device`.
    #[inline]
    pub fn order(&mut self, py: Python<'_>, device: Device) -> PyResult<Order> {
        let mut order = Order { written: std::mem::take(&mut self.written), ..Order::default() };
        let Some(ordinal) = device.ordinal() else { return Ok(order) };
        let (own, is_given) = (self.on_gpu(py, ordinal)?, self.given.is_some());
        order.place = Some((ordinal, own));
        for GpuArray { source, owner, .. } in
            self.on_gpus.drain(..).filter(|it| it.device == device)
        {
            let stream = match source {
                StreamSource::Own => continue,
                StreamSource::Unknown => own,
                _ if source == self.library && !is_given && self.named.is_none() => continue,
                _ => source.stream(py, ordinal)?,
            };
            // A stream that is given stands for the current one of torch and CuPy.
            if stream != own && !(is_given && source.is_library()) {
                let follows = !is_given && !matches!(source, StreamSource::ReadyOn(_));
                order.others.push(OtherStream { stream, follows });
            }
            if stream != own || !source.is_library() {
                order.kept.push(owner);
            }
        }
        order.others.dedup();
        Ok(order)
    }

    /// Makes a call on `device` that has no communicator.
    pub fn run<T: Send>(
        mut self,
        py: Python<'_>,
        device: Device,
        call: impl Send + FnOnce(Stream) -> symwin::Result<T>,
    ) -> PyResult<T> {
        let order = self.order(py, device)?;
        let stream = order.stream().or(self.given).unwrap_or(Stream::DEFAULT);
        order.around(py, || detached(py, || call(stream)))
    }
}
