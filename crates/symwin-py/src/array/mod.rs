//! Borrowing the memory of any Python array, without a copy.
//!
//! torch is read through DLPack's table of C functions and its attributes, and CuPy through its
//! attributes, which takes a tenth of the time of their `__dlpack__`. Everything else goes through
//! the buffer protocol, DLPack or an array interface.

pub mod buffer;
pub mod cupy;
pub mod dlpack;
pub mod element;
pub mod export;
pub mod interface;
pub mod torch;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMemoryView, PyString, PyType};
use pyo3::{intern, sync::PyOnceLock};
use symwin::{DType, Device, View, ViewMut};

use self::element::Element;
pub use self::element::dtype;
use crate::error::{invalid, raise};
use crate::stream::StreamSource;

/// An array's memory, which stays in place while this lives. Any thread may keep it.
pub struct Array {
    view: View<'static>,
    element: Element,
    writable: bool,
    pub stream_source: StreamSource,
    object: Py<PyAny>,
    guard: Option<Guard>,
}

/// What keeps the memory where it is, where the array alone does not.
enum Guard {
    Buffer(#[expect(dead_code, reason = "held for its destructor")] buffer::Export),
    Object(Py<PyAny>),
    /// That of a tensor.
    Storage(Py<PyAny>),
}

impl<'a> From<&'a Array> for View<'a> {
    fn from(array: &'a Array) -> Self {
        array.view()
    }
}

impl<'a> From<&'a mut Array> for ViewMut<'a> {
    /// A read-only array gives no elements, so check it first.
    fn from(array: &'a mut Array) -> Self {
        // SAFETY: the array says that it is writable.
        let view = array.writable.then(|| unsafe { array.view().assume_writable() });
        view.unwrap_or_else(|| <&mut [u8]>::default().into())
    }
}

/// What any protocol says about an array.
struct Description<'a> {
    address: usize,
    shape: &'a [usize],
    /// In bytes. `None` means row-major.
    strides: Option<&'a [isize]>,
    element: Element,
    device: Device,
    writable: bool,
}

impl Array {
    /// `stream` gives the stream on which a DLPack producer must have the data ready.
    pub fn borrow(
        object: &Bound<'_, PyAny>,
        stream: &dyn Fn(usize) -> PyResult<symwin::Stream>,
    ) -> PyResult<Self> {
        let py = object.py();
        if let Some(array) = torch::borrow(object)? {
            return Ok(array);
        }
        if let Some(array) = cupy::borrow(object)? {
            return Ok(array);
        }
        refuse_masked(object)?;
        if let Some(array) = buffer::borrow(object)? {
            return Ok(array);
        }
        // NumPy has no buffer and no DLPack for the dtypes of ml_dtypes.
        if let Some(interface) = object.getattr_opt(intern!(py, "__array_interface__"))? {
            return interface::borrow(object, &interface, false);
        }
        if object.hasattr(intern!(py, "__dlpack__"))? {
            return dlpack::borrow(object, stream);
        }
        if let Some(interface) = object.getattr_opt(intern!(py, "__cuda_array_interface__"))? {
            return interface::borrow(object, &interface, true);
        }
        Err(invalid!(
            "{} is not an array: it offers neither DLPack, the CUDA array interface nor the buffer protocol",
            object.get_type().name()?
        ))
    }

    fn new(
        object: &Bound<'_, PyAny>,
        array: Description<'_>,
        stream_source: StreamSource,
        guard: Option<Guard>,
    ) -> PyResult<Self> {
        let Description { address, shape, strides, element, device, writable } = array;
        let view = |shape: &[usize], strides: Option<&[isize]>, dtype| {
            let data = std::ptr::with_exposed_provenance(address);
            let count = shape.iter().fold(1, |n: usize, &k| n.saturating_mul(k));
            // SAFETY: the array says that this is its memory. Python has no borrow rules: as in
            // NumPy, the caller keeps other threads off an array that a call is using.
            unsafe {
                match strides {
                    Some(strides) => View::from_raw_strided(data, shape, strides, dtype, device),
                    None => Ok(View::from_raw_parts(data, count, dtype, device)),
                }
            }
        };
        let view = match &element {
            Element::Named(dtype) => view(shape, strides, *dtype),
            // An element's bytes are one more dimension.
            Element::Opaque { name, bytes } => {
                let strides = strides.map(|strides| [strides, &[1]].concat());
                view(&[shape, &[*bytes]].concat(), strides.as_deref(), DType::opaque(name))
            }
        };
        let view = view.map_err(raise)?;
        if address == 0 && !view.is_empty() {
            return Err(invalid!("the array has no memory of its own"));
        }
        Ok(Self { view, element, writable, stream_source, object: object.clone().unbind(), guard })
    }

    #[inline]
    pub fn check_writable(&self) -> PyResult<()> {
        if self.writable {
            return Ok(());
        }
        Err(invalid!(
            "the output is read-only, as JAX's arrays and NumPy's scalars are; pass a writable array as `out=`, or as this argument"
        ))
    }

    /// Refuses a dtype that can only be moved.
    #[inline]
    pub fn check_named(&self) -> PyResult<()> {
        let Element::Opaque { name, .. } = &self.element else { return Ok(()) };
        let is_swapped = name.starts_with('>');
        let advice = if is_swapped { "; convert it to this machine's byte order" } else { "" };
        Err(invalid!(
            "arrays of the dtype {name:?} can be moved, but this call needs numbers{advice}"
        ))
    }

    /// How many elements of the view each of the caller's is.
    pub fn width(&self) -> usize {
        self.element.bytes() / self.view.dtype().size()
    }

    /// Refuses a tensor whose storage has been resized since it was borrowed.
    pub fn check_storage(&self, py: Python<'_>) -> PyResult<()> {
        match &self.guard {
            Some(Guard::Storage(storage)) => torch::check_storage(storage.bind(py), &self.view),
            _ => Ok(()),
        }
    }

    /// The tensor, if it is one.
    pub fn tensor(&self) -> Option<&Py<PyAny>> {
        matches!(self.guard, Some(Guard::Storage(_))).then_some(&self.object)
    }

    /// What keeps the memory of a GPU array from being used again.
    pub fn owner(&self) -> &Py<PyAny> {
        match &self.guard {
            Some(Guard::Object(owner) | Guard::Storage(owner)) => owner,
            _ => &self.object,
        }
    }

    pub fn view(&self) -> View<'_> {
        self.view.clone()
    }

    pub fn view_mut(&self) -> PyResult<ViewMut<'_>> {
        self.check_writable()?;
        // SAFETY: the array says that it is writable.
        Ok(unsafe { self.view().assume_writable() })
    }
}

/// An array's shape, by whichever protocol it has. `None` is for what is no array.
pub fn shape(object: &Bound<'_, PyAny>) -> Option<Vec<usize>> {
    let told_by = |interface| object.getattr(interface)?.get_item("shape");
    let shape = (object.getattr(intern!(object.py(), "shape")))
        .or_else(|_| told_by("__cuda_array_interface__"))
        .or_else(|_| told_by("__array_interface__"))
        .or_else(|_| PyMemoryView::from(object)?.getattr("shape"));
    shape.and_then(|shape| shape.extract()).or_else(|_| dlpack::shape(object)).ok()
}

/// Like `isinstance`, without the search for a `__subclasscheck__` that takes most of its time.
#[inline]
fn is_a(object: &Bound<'_, PyAny>, class: &Py<PyType>) -> bool {
    // SAFETY: the thread is attached, and both are alive.
    unsafe { pyo3::ffi::PyObject_TypeCheck(object.as_ptr(), class.as_ptr().cast()) != 0 }
}

/// A masked array offers its data alone, which would pass for all of it.
fn refuse_masked(object: &Bound<'_, PyAny>) -> PyResult<()> {
    static MASKED: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let py = object.py();
    if MASKED.get(py).is_none() && imported(intern!(py, "numpy.ma"))?.is_none() {
        return Ok(());
    }
    if is_a(object, MASKED.import(py, "numpy.ma", "MaskedArray")?.as_unbound()) {
        return Err(masked());
    }
    Ok(())
}

fn masked() -> PyErr {
    invalid!(
        "the mask of a masked array would be lost; pass x.filled(value), or x.data and x.mask in turn"
    )
}

/// A module that the program has imported itself. Importing torch or CuPy for it would take seconds.
fn imported<'py>(name: &Bound<'py, PyString>) -> PyResult<Option<Bound<'py, PyAny>>> {
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    Ok(MODULES
        .import(name.py(), "sys", "modules")?
        .get_item(name)?
        .filter(|module| !module.is_none()))
}
