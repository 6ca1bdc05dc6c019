//! Numbers and settings from Python.

use std::time::Duration;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBool, PyString};
use symwin::{Device, Op, UniqueId};
use symwin_hal::gpu::Driver;

use crate::array::torch;
use crate::error::{invalid, raise};

pub fn index(name: &str, value: i64) -> PyResult<usize> {
    value.try_into().map_err(|_| invalid!("{name} is {value}, and cannot be negative"))
}

/// Any iterable of integers that are not negative. A mask is none, though `True` converts to 1.
pub fn indices(name: &str, values: &Bound<'_, PyAny>) -> PyResult<Vec<usize>> {
    let listed = match values.getattr_opt("tolist")? {
        Some(to_list) => to_list.call0()?,
        None => values.clone(),
    };
    let number = |value: PyResult<Bound<'_, PyAny>>| {
        value.ok().filter(|value| !value.is_instance_of::<PyBool>())?.extract().ok()
    };
    let numbers: Vec<i64> =
        (listed.try_iter().ok().and_then(|values| values.map(number).collect()))
            .ok_or_else(|| invalid!("{name} must be a sequence of integers, not {values:?}"))?;
    numbers.into_iter().map(|number| index(&format!("an entry of {name}"), number)).collect()
}

/// A `device=` argument. A ROCm build of torch calls AMD's GPUs `cuda`, so beside it that is `hip`.
pub fn device_name(device: &Bound<'_, PyAny>) -> PyResult<String> {
    let name = device.str()?.to_cow()?.into_owned();
    Ok(if torch::is_for_rocm(device.py())? { name.replacen("cuda", "hip", 1) } else { name })
}

/// The name of `device` that the program's torch takes.
pub fn name_for_torch(py: Python<'_>, device: Device) -> PyResult<String> {
    let name = device.to_string();
    Ok(if torch::is_for_rocm(py)? { name.replacen("hip", "cuda", 1) } else { name })
}

/// A `device=` argument that names one GPU, by default the first.
pub fn gpu(device: Option<&Bound<'_, PyAny>>) -> PyResult<Device> {
    match device {
        Some(device) => device_name(device)?.parse(),
        None => Driver::get().map(|driver| Device::of(driver.vendor, 0)),
    }
    .map_err(raise)
}

/// A number of seconds, or a `timedelta`.
#[derive(Clone, Copy)]
pub struct Seconds(pub f64);

impl FromPyObject<'_, '_> for Seconds {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match value.getattr_opt("total_seconds")? {
            Some(total) => total.call0()?.extract().map(Self),
            None => value.extract().map(Self),
        }
    }
}

impl Seconds {
    pub fn duration(self) -> PyResult<Duration> {
        Duration::try_from_secs_f64(self.0)
            .map_err(|_| invalid!("the timeout is {}, not a positive number of seconds", self.0))
    }
}

/// An `op=` argument: a name in either case, torch's `ReduceOp`, or a member of another enumeration.
pub struct OpArgument<'py> {
    pub op: Op,
    /// The factor of torch's `PREMUL_SUM`.
    pub scale: Option<Bound<'py, PyAny>>,
}

impl OpArgument<'_> {
    pub const SUM: Self = Self { op: Op::Sum, scale: None };
}

impl<'py> FromPyObject<'_, 'py> for OpArgument<'py> {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let name = match value.cast::<PyString>() {
            Ok(name) => name.to_owned(),
            Err(_) => {
                let member = value.getattr_opt("op")?.unwrap_or_else(|| value.to_owned());
                member.getattr_opt("name")?.unwrap_or(member).str()?
            }
        };
        let name = name.to_cow()?;
        let (op, scale) = match name.parse() {
            Ok(op) => (op, None),
            Err(_) if name == "PREMUL_SUM" && value.hasattr("op")? => {
                (Op::Sum, Some(value.call_method0("__getstate__")?.get_item(1)?))
            }
            Err(_) => {
                (name.to_lowercase().replace("product", "prod").parse().map_err(raise)?, None)
            }
        };
        Ok(Self { op, scale })
    }
}

pub fn unique_id(bytes: &Bound<'_, PyAny>) -> PyResult<UniqueId> {
    let bytes = bytes
        .extract::<PyBackedBytes>()
        .map_err(|_| invalid!("the id must be the bytes from symwin.unique_id()"))?;
    UniqueId::from_bytes(&bytes).map_err(raise)
}
