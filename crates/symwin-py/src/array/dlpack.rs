//! DLPack, in both directions.

use std::any::Any;
use std::ffi::{CStr, c_void};

use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use symwin::{DType, Device, Stream, View};

use super::{Array, Description, Lease};
use crate::error::invalid;
use crate::stream::Owner;

const LEGACY: &CStr = c"dltensor";
const VERSIONED: &CStr = c"dltensor_versioned";
const READ_ONLY: u64 = 1;

/// `DLTensor`
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: [i32; 2],
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const usize,
    strides: *const isize,
    byte_offset: u64,
}

/// `DLManagedTensor`
#[repr(C)]
struct Legacy {
    tensor: Tensor,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// `DLManagedTensorVersioned`
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    tensor: Tensor,
}

/// `DLDataTypeCode`
fn code(dtype: DType) -> u8 {
    match (dtype, super::interface::kind(dtype)) {
        (DType::BF16, _) => 4,
        (DType::F8E4M3, _) => 10,
        (DType::F8E5M2, _) => 12,
        (_, b'i') => 0,
        (_, b'u') => 1,
        _ => 2,
    }
}

/// `DLDevice`
pub fn device_code(device: Device) -> [i32; 2] {
    match device {
        Device::Cuda(ordinal) => [2, ordinal as i32],
        Device::Hip(ordinal) => [10, ordinal as i32],
        _ => [1, 0],
    }
}

fn device([kind, ordinal]: [i32; 2]) -> PyResult<Device> {
    match kind {
        // The host's memory, also when pinned; a GPU's, also when managed.
        1 | 3 | 11 => Ok(Device::Cpu),
        2 | 13 => Ok(Device::Cuda(ordinal as usize)),
        10 => Ok(Device::Hip(ordinal as usize)),
        _ => Err(invalid!(
            "the array is on a device of DLPack type {kind}, which symwin does not support"
        )),
    }
}

pub(super) fn borrow<'py>(
    object: &Bound<'py, PyAny>,
    stream: &dyn Fn(usize) -> PyResult<Stream>,
) -> PyResult<Array<'py>> {
    let options = PyDict::new(object.py());
    // DLPack calls the legacy default stream 1 on CUDA, and 0 on ROCm.
    match device(object.call_method0("__dlpack_device__")?.extract()?)? {
        Device::Cuda(ordinal) => options.set_item("stream", stream(ordinal)?.as_raw().max(1))?,
        Device::Hip(ordinal) => options.set_item("stream", stream(ordinal)?.as_raw())?,
        _ => {}
    }
    options.set_item("max_version", (1, 1))?;
    let capsule = object.call_method("__dlpack__", (), Some(&options)).or_else(|_| {
        options.del_item("max_version")?;
        object.call_method("__dlpack__", (), Some(&options))
    });
    let capsule =
        capsule.map_err(|cause| invalid!("the array cannot be exported by DLPack: {cause}"))?;
    // SAFETY: the GIL is held, and a capsule with one of these names holds that structure. It is
    // left unconsumed, so the capsule releases it when the lease ends.
    unsafe {
        let contents = |name: &CStr| {
            (ffi::PyCapsule_IsValid(capsule.as_ptr(), name.as_ptr()) != 0)
                .then(|| ffi::PyCapsule_GetPointer(capsule.as_ptr(), name.as_ptr()))
        };
        let (tensor, flags) =
            match (contents(VERSIONED).map(|p| &*p.cast::<Versioned>()), contents(LEGACY)) {
                (Some(managed), _) if managed.version[0] == 1 => (&managed.tensor, managed.flags),
                (_, Some(managed)) => (&(*managed.cast::<Legacy>()).tensor, 0),
                _ => return Err(invalid!("__dlpack__ gave no DLPack capsule of version 0 or 1")),
            };
        let Tensor { code: kind, bits, lanes, .. } = *tensor;
        let is_it =
            |dtype: &&DType| (code(**dtype), 8 * dtype.size(), 1) == (kind, bits.into(), lanes);
        let Some(&dtype) = DType::ALL.iter().find(is_it) else {
            return Err(invalid!(
                "DLPack's type {kind} of {bits} bits is not a dtype that symwin carries"
            ));
        };
        let dims = tensor.ndim.max(0) as usize;
        let shape = if dims == 0 { &[] } else { std::slice::from_raw_parts(tensor.shape, dims) };
        let strides = (dims > 0 && !tensor.strides.is_null()).then(|| {
            let strides = std::slice::from_raw_parts(tensor.strides, dims).iter();
            strides.map(|stride| stride.saturating_mul(dtype.size() as isize)).collect::<Vec<_>>()
        });
        let address = tensor.data.expose_provenance() + tensor.byte_offset as usize;
        let description = Description {
            address,
            shape,
            strides: strides.as_deref(),
            dtype,
            device: device(tensor.device)?,
        };
        let array = Array::new(description, flags & READ_ONLY == 0, Owner::Unknown)?;
        Ok(Array { _lease: Some(Lease::Object(capsule.unbind())), ..array })
    }
}

/// A managed tensor, followed by what it points to and what keeps its memory alive.
#[repr(C)]
struct Export<M> {
    managed: M,
    _keep: (Vec<usize>, Vec<isize>, Box<dyn Any + Send>),
}

unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: every exported tensor is the start of a boxed `Export`, and is deleted once.
    drop(unsafe { Box::from_raw(managed.cast::<Export<M>>()) });
}

unsafe extern "C" fn delete_if_unconsumed(capsule: *mut ffi::PyObject) {
    // SAFETY: a consumer renames the capsule, so one with its first name still owns the tensor.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, VERSIONED.as_ptr()) != 0 {
            delete::<Versioned>(ffi::PyCapsule_GetPointer(capsule, VERSIONED.as_ptr()).cast());
        } else if ffi::PyCapsule_IsValid(capsule, LEGACY.as_ptr()) != 0 {
            delete::<Legacy>(ffi::PyCapsule_GetPointer(capsule, LEGACY.as_ptr()).cast());
        }
    }
}

/// Checks the arguments of `__dlpack__`, and tells whether the consumer takes a versioned capsule.
pub fn negotiate(
    device: Device,
    max_version: Option<(u32, u32)>,
    dl_device: Option<(i32, i32)>,
    copy: Option<bool>,
) -> PyResult<bool> {
    if copy == Some(true) || dl_device.is_some_and(|asked| asked != device_code(device).into()) {
        return Err(PyBufferError::new_err("it can only be shared where it is, not copied"));
    }
    Ok(max_version.is_some_and(|(major, _)| major >= 1))
}

/// A capsule for a contiguous, writable view, whose memory `owner` keeps alive.
pub fn export<'py>(
    py: Python<'py>,
    view: &View<'_>,
    shape: &[usize],
    owner: Box<dyn Any + Send>,
    versioned: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let strides = (1..=shape.len())
        .map(|inner| shape[inner..].iter().fold(1, |n: isize, &k| n.wrapping_mul(k as isize)));
    let _keep = (shape.to_vec(), strides.collect::<Vec<_>>(), owner);
    let tensor = Tensor {
        data: view.as_ptr().cast(),
        device: device_code(view.device()),
        ndim: shape.len() as i32,
        code: code(view.dtype()),
        bits: 8 * view.dtype().size() as u8,
        lanes: 1,
        shape: _keep.0.as_ptr(),
        strides: _keep.1.as_ptr(),
        byte_offset: 0,
    };
    let context = std::ptr::null_mut();
    let (managed, name) = if versioned {
        let managed =
            Versioned { version: [1, 1], context, deleter: Some(delete), flags: 0, tensor };
        (Box::into_raw(Box::new(Export { managed, _keep })).cast(), VERSIONED)
    } else {
        let managed = Legacy { tensor, context, deleter: Some(delete) };
        (Box::into_raw(Box::new(Export { managed, _keep })).cast(), LEGACY)
    };
    // SAFETY: the GIL is held, the name is static, and the result is a new reference or an error.
    unsafe {
        Bound::from_owned_ptr_or_err(
            py,
            ffi::PyCapsule_New(managed, name.as_ptr(), Some(delete_if_unconsumed)),
        )
    }
}
