//! `symwin.Window`, and the parts of it that other libraries can wrap.

use std::sync::Arc;

use pyo3::exceptions::{PyAttributeError, PyBufferError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use symwin::{Device, RawWindow, View};

use crate::array::{dlpack, interface};
use crate::error::raise;
use crate::options::index;

/// Memory of which every rank holds an equal part, and maps everyone else's.
///
/// It stays valid while this object, a part of it or an array made from a part lives.
#[pyclass(frozen, module = "symwin")]
pub struct Window {
    pub window: Arc<RawWindow>,
    pub rank: usize,
}

#[pymethods]
impl Window {
    /// This rank's part. Collectives on it, or on aligned slices of it, skip staging.
    #[getter]
    fn local(&self) -> WindowPart {
        WindowPart { window: self.window.clone(), rank: self.rank }
    }

    /// The part of rank `peer`, as this rank maps it. Order accesses to it with a barrier.
    fn peer(&self, peer: i64) -> PyResult<WindowPart> {
        let part = WindowPart { window: self.window.clone(), rank: index("peer", peer)? };
        part.view()?;
        Ok(part)
    }

    /// The shape of each rank's part.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        self.local().shape(py)
    }

    /// The name of the elements' type.
    #[getter]
    fn dtype(&self) -> &'static str {
        self.local().dtype()
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.window)
    }
}

/// One rank's part of a window. Wrap it, without a copy, with any library's `from_dlpack`.
#[pyclass(frozen, module = "symwin")]
pub struct WindowPart {
    window: Arc<RawWindow>,
    rank: usize,
}

impl WindowPart {
    fn view(&self) -> PyResult<View<'_>> {
        self.window.peer(self.rank).map_err(raise)
    }

    fn interface<'py>(&self, py: Python<'py>, on_cpu: bool) -> PyResult<Bound<'py, PyDict>> {
        let (view, interface) = (self.view()?, PyDict::new(py));
        if (view.device() == Device::Cpu) != on_cpu {
            return Err(PyAttributeError::new_err(format!("the window is on {}", view.device())));
        }
        let kind = char::from(interface::kind(view.dtype()));
        interface.set_item("version", 3)?;
        interface.set_item("shape", self.shape(py)?)?;
        interface.set_item("typestr", format!("<{kind}{}", view.dtype().size()))?;
        interface.set_item("data", (view.as_ptr().expose_provenance(), false))?;
        Ok(interface)
    }
}

#[pymethods]
impl WindowPart {
    /// Its shape.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.window.shape())
    }

    /// The name of the elements' type.
    #[getter]
    fn dtype(&self) -> &'static str {
        self.window.local().dtype().name()
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        // A window is ready when it is made. Later work on it is on the caller's own streams.
        drop(stream);
        if copy == Some(true) || dl_device.is_some_and(|device| device != self.__dlpack_device__())
        {
            return Err(PyBufferError::new_err(
                "a window can only be shared where it is, not copied",
            ));
        }
        let versioned = max_version.is_some_and(|(major, _)| major >= 1);
        dlpack::export(
            py,
            &self.view()?,
            self.window.shape(),
            Box::new(self.window.clone()),
            versioned,
        )
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        dlpack::device_code(self.window.local().device()).into()
    }

    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.interface(py, true)
    }

    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.interface(py, false)
    }

    fn __repr__(&self) -> String {
        format!("<the part of rank {} of {:?}>", self.rank, self.window)
    }
}
