//! Checks of what C passes.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::time::Duration;

use symwin::{Comm, Config, DType, Op, Result, View, ViewMut};

use crate::invalid;

/// # Safety
/// `pointer` is null or valid for `'a`.
pub unsafe fn object<'a, T>(name: &str, pointer: *const T) -> Result<&'a T> {
    // SAFETY: the caller vouches for it.
    unsafe { pointer.as_ref() }.ok_or_else(|| invalid!("{name} is NULL"))
}

/// Checks where a result goes before `make` runs, since that may be a collective.
///
/// # Safety
/// `place` is null or writable.
pub unsafe fn give<T>(place: *mut T, make: impl FnOnce() -> Result<T>) -> Result<()> {
    if place.is_null() {
        return Err(invalid!("the place for the result is NULL"));
    }
    // SAFETY: the caller vouches for it.
    make().map(|value| unsafe { place.write_unaligned(value) })
}

pub fn boxed<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

pub fn index(name: &str, value: c_int) -> Result<usize> {
    value.try_into().map_err(|_| invalid!("the {name} is {value}, and cannot be negative"))
}

fn listed<T: Copy>(all: &[T], name: &str, value: c_int) -> Result<T> {
    let found = usize::try_from(value).ok().and_then(|value| all.get(value));
    found.copied().ok_or_else(|| invalid!("{value} is not a {name}"))
}

pub fn dtype(value: c_int) -> Result<DType> {
    listed(&DType::BY_NCCL_CODE, "symwin_dtype", value)
}

pub fn op(value: c_int) -> Result<Op> {
    listed(&Op::BY_NCCL_CODE, "symwin_op", value)
}

pub fn duration(seconds: f64) -> Result<Duration> {
    Duration::try_from_secs_f64(seconds)
        .map_err(|_| invalid!("the timeout is {seconds}, not a positive number of seconds"))
}

/// # Safety
/// `first` is null or has `count` elements for `'a`.
pub unsafe fn list<'a, T>(name: &str, first: *const T, count: usize) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    // SAFETY: the caller vouches for it.
    unsafe { object(name, first).map(|_| std::slice::from_raw_parts(first, count)) }
}

/// Where the buffers of a call are, and what they hold.
#[derive(Clone, Copy)]
pub struct Elements(pub symwin::Device, pub DType);

impl Elements {
    pub fn of(comm: &Comm, value: c_int) -> Result<Self> {
        Ok(Self(comm.device(), dtype(value)?))
    }

    /// # Safety
    /// `data` is null, or has `count` elements on the device until the call has run.
    pub unsafe fn input<'a>(self, data: *const c_void, count: usize) -> Result<View<'a>> {
        let Self(device, dtype) = self;
        if count > isize::MAX as usize / dtype.size() {
            return Err(invalid!("{count} elements of {dtype} are more than any memory holds"));
        }
        if data.is_null() && count > 0 {
            return Err(invalid!("a buffer of {count} elements is NULL"));
        }
        let data = if count == 0 { std::ptr::dangling::<u128>().cast() } else { data.cast() };
        // SAFETY: the caller vouches for it.
        Ok(unsafe { View::from_raw_parts(data, count, dtype, device) })
    }

    /// # Safety
    /// As for `input`, and the elements are writable.
    pub unsafe fn output<'a>(self, data: *mut c_void, count: usize) -> Result<ViewMut<'a>> {
        // SAFETY: the caller vouches for it.
        unsafe { Ok(self.input(data, count)?.assume_writable()) }
    }
}

/// `symwin_config`
#[repr(C)]
pub struct Settings {
    size: usize,
    device: *const c_char,
    name: *const c_char,
    timeout: f64,
    host_timeout: f64,
    max_sms: c_int,
    any_order: c_int,
}

/// # Safety
/// `settings` is null or valid, with C strings in it.
pub unsafe fn config(settings: *const Settings) -> Result<Config> {
    let mut config = Config::new();
    if settings.is_null() {
        return Ok(config);
    }
    // SAFETY: every version of the struct begins with its size, and has at least that many bytes.
    let settings = match unsafe { settings.cast::<usize>().read() } {
        // SAFETY: as above.
        size if size == size_of::<Settings>() => unsafe { &*settings },
        size => {
            return Err(invalid!(
                "the config's size is {size}, not {}: start from SYMWIN_CONFIG_INIT, and use a \
                 library as new as the header",
                size_of::<Settings>()
            ));
        }
    };
    let text = |text: *const c_char| {
        // SAFETY: the caller vouches for the strings.
        (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy())
    };
    if let Some(device) = text(settings.device) {
        config = config.device_named(&device)?;
    }
    if let Some(name) = text(settings.name) {
        config = config.name(name);
    }
    if settings.timeout != 0.0 {
        config = config.timeout(duration(settings.timeout)?);
    }
    if settings.host_timeout != 0.0 {
        config = config.host_timeout(duration(settings.host_timeout)?);
    }
    if settings.max_sms != 0 {
        config = config.max_sms(index("max_sms", settings.max_sms)?);
    }
    Ok(config.reproducible(settings.any_order == 0))
}
