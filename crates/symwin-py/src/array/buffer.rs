//! The buffer protocol: NumPy, `bytearray`, `array.array`, `memoryview` and others.

use std::ffi::CStr;

use pyo3::ffi;
use pyo3::prelude::*;
use symwin::{DType, Device};

use super::{Array, Description, interface::dtype_of_kind};
use crate::error::invalid;
use crate::stream::Owner;

/// An exported buffer. It is boxed because exporters may point into it.
pub(super) struct Lease(Box<ffi::Py_buffer>);

impl Drop for Lease {
    fn drop(&mut self) {
        // SAFETY: the buffer was filled, and the thread is attached.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&raw mut *self.0) });
    }
}

// SAFETY: the buffer is only touched again to release it, which attaches to Python first.
unsafe impl Send for Lease {}
// SAFETY: a shared lease offers nothing.
unsafe impl Sync for Lease {}

/// `None` if the object exports no buffer.
pub(super) fn borrow<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Array<'py>>> {
    let mut buffer = Box::new(ffi::Py_buffer::new());
    // SAFETY: the GIL is held. With these flags the exporter gives a format, and a shape of `ndim`
    // lengths, which live until the buffer is released; strides are as many, or absent.
    unsafe {
        if ffi::PyObject_CheckBuffer(object.as_ptr()) == 0 {
            return Ok(None);
        }
        if ffi::PyObject_GetBuffer(object.as_ptr(), &raw mut *buffer, ffi::PyBUF_RECORDS_RO) != 0 {
            ffi::PyErr_Clear();
            return Ok(None);
        }
        let lease = Lease(buffer);
        let (buffer, dims) = (&*lease.0, lease.0.ndim as usize);
        let format = if buffer.format.is_null() { c"B" } else { CStr::from_ptr(buffer.format) };
        let Some(dtype) = dtype(format.to_bytes(), buffer.itemsize as usize) else {
            return Err(match object.getattr("dtype").map(|dtype| super::dtype(&dtype)) {
                Ok(Err(unknown)) => unknown,
                _ => {
                    invalid!("the buffer's format, {format:?}, is not a dtype that symwin carries")
                }
            });
        };
        let shape =
            if dims == 0 { &[] } else { std::slice::from_raw_parts(buffer.shape.cast(), dims) };
        let strided = dims > 0
            && !buffer.strides.is_null()
            && ffi::PyBuffer_IsContiguous(buffer, b'C' as _) == 0;
        let strides = strided.then(|| std::slice::from_raw_parts(buffer.strides, dims));
        let description = Description {
            address: buffer.buf.expose_provenance(),
            shape,
            strides,
            dtype,
            device: Device::Cpu,
        };
        let array = Array::new(description, buffer.readonly == 0, Owner::Unknown)?;
        Ok(Some(Array { _lease: Some(super::Lease::Buffer(lease)), ..array }))
    }
}

/// Reads a format of the `struct` module. Every supported platform is little-endian.
fn dtype(format: &[u8], bytes: usize) -> Option<DType> {
    let ([code] | [b'@' | b'=' | b'<', code]) = format else { return None };
    let kind = match code {
        b'b' | b'i' | b'l' | b'q' | b'n' => b'i',
        b'B' | b'I' | b'L' | b'Q' | b'N' | b'c' => b'u',
        b'e' | b'f' | b'd' => b'f',
        _ => return None,
    };
    dtype_of_kind(kind, bytes)
}
