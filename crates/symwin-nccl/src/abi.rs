//! The types and constants of `nccl.h`. `header.rs` checks them against it.

use std::ffi::{CStr, c_char, c_int, c_uint};

use symwin::{DType, Op, Result};

/// 2.27.7. Clients then use windows, and none of the structures that NCCL's device code reads.
pub const VERSION: c_int = 22707;

pub const MAGIC: c_uint = 0xcafe_beef;
pub const UNDEFINED: c_int = c_int::MIN;
pub const NO_COLOR: c_int = -1;
pub const SHRINK_ABORT: c_int = 1;
pub const WINDOW_SYMMETRIC: c_int = 1;
pub const SCALAR_ON_DEVICE: c_int = 0;
pub const SCALAR_ON_HOST: c_int = 1;

/// `ncclResult_t`
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    Success,
    UnhandledCudaError,
    SystemError,
    InternalError,
    InvalidArgument,
    InvalidUsage,
    RemoteError,
}

/// By their `ncclDataType_t`.
pub const DTYPES: [DType; 12] = DType::BY_NCCL_CODE;

/// By their `ncclRedOp_t`. Later numbers are a communicator's own operators.
pub const OPS: [Op; 5] = Op::BY_NCCL_CODE;

pub fn dtype(code: c_int) -> Result<DType> {
    DTYPES.get(code as usize).copied().ok_or_else(|| invalid!("{code} is not an ncclDataType_t"))
}

/// A rank or a number of things, which C passes as an `int`.
pub fn natural(name: &str, value: c_int) -> Result<usize> {
    value.try_into().map_err(|_| invalid!("{name} is {value}, and cannot be negative"))
}

/// `ncclUniqueId`
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Id(pub [u8; symwin::UniqueId::BYTES]);

/// The part of `ncclConfig_t` that version 2.27 has and symwin reads. Older ones are shorter.
#[repr(C)]
pub struct Config {
    pub size: usize,
    pub magic: c_uint,
    _version: c_uint,
    _blocking_cluster_and_least_blocks: [c_int; 3],
    pub max_blocks: c_int,
    _network: *const c_char,
    _sharing_and_traffic_class: [c_int; 2],
    pub name: *const c_char,
}

/// `ncclSimInfo_t`
#[repr(C)]
pub struct Simulation {
    _size: usize,
    _magic_and_version: [c_uint; 2],
    pub microseconds: f32,
}

/// An argument that the caller reads afterwards: after the group's end, if it is in one.
#[repr(transparent)]
pub struct Out<T>(*mut T);

// SAFETY: the caller waits for whichever thread writes it.
unsafe impl<T> Send for Out<T> {}

impl<T> Out<T> {
    pub fn set(&self, value: T) -> Result<()> {
        self.set_at(0, value)
    }

    /// For an array, which the caller has made long enough.
    pub fn set_at(&self, index: usize, value: T) -> Result<()> {
        if self.0.is_null() {
            return Err(invalid!("the pointer for the result is null"));
        }
        // SAFETY: only C makes one of these, from a pointer that it lets us write.
        unsafe { self.0.add(index).write(value) };
        Ok(())
    }
}

/// An array that the caller gives.
#[repr(transparent)]
pub struct Array<T>(*const T);

impl<T: Copy> Array<T> {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    pub fn address(&self) -> usize {
        self.0.addr()
    }

    /// `length` is what the caller says.
    pub fn read(&self, name: &str, length: usize) -> Result<Vec<T>> {
        match length {
            0 => Ok(Vec::new()),
            _ if self.is_null() => Err(invalid!("{name} is null")),
            // SAFETY: only C makes one of these, from an array of the length that it gives.
            _ => Ok(unsafe { std::slice::from_raw_parts(self.0, length) }.to_vec()),
        }
    }
}

/// An `ncclConfig_t*`, which may be null.
#[repr(transparent)]
pub struct Settings(*const Config);

impl Settings {
    pub const NONE: Self = Self(std::ptr::null());

    pub fn read(&self) -> Result<symwin::Config> {
        let (raw, mut config) = (self.0, symwin::Config::new());
        if raw.is_null() {
            return Ok(config);
        }
        // SAFETY: every version has the fields up to `max_blocks`, and `size` tells of the name,
        // which is null or a C string.
        unsafe {
            if (*raw).magic != MAGIC {
                return Err(invalid!("the config was not made with NCCL_CONFIG_INITIALIZER"));
            }
            if (*raw).max_blocks != UNDEFINED {
                config = config.max_sms(natural("maxCTAs", (*raw).max_blocks)?);
            }
            if (*raw).size >= size_of::<Config>() && !(*raw).name.is_null() {
                config = config.name(CStr::from_ptr((*raw).name).to_string_lossy());
            }
        }
        Ok(config)
    }
}
