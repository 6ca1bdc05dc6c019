//! The keyword arguments of `Comm.experts`.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use symwin::moe::Settings;

use crate::error::{invalid, raise};
use crate::options::index;

const REQUIRED: [&str; 4] = ["num_experts", "hidden", "top_k", "max_tokens"];

/// The settings, and the allocator.
pub fn read(options: Option<&Bound<'_, PyDict>>) -> PyResult<(Settings, Option<Py<PyAny>>)> {
    let (mut settings, mut allocator) = (Settings::new(0, 0, 0, 0), None);
    for name in REQUIRED {
        if !options.map_or(Ok(false), |options| options.contains(name))? {
            return Err(PyTypeError::new_err(format!("missing keyword argument {name:?}")));
        }
    }
    for (name, value) in options.into_iter().flatten() {
        let name = name.to_string();
        let number = || index(&name, value.extract()?);
        match &*name {
            "num_experts" => settings.num_experts = number()?,
            "hidden" => settings.hidden = number()?,
            "top_k" => settings.top_k = number()?,
            "max_tokens" => settings.max_tokens = number()?,
            "dtype" => settings.dtype = crate::array::dtype(&value)?,
            "layout" => settings.layout = value.to_string().parse().map_err(raise)?,
            "alignment" => settings.alignment = number()?,
            "capacity" | "allocator" if value.is_none() => {}
            "capacity" => settings.capacity = Some(number()?),
            "fp8" => settings.fp8 = value.extract()?,
            "round_scales" => settings.round_scales = value.extract()?,
            "results" => settings.results = value.extract()?,
            "in_flight" => settings.in_flight = number()?,
            "masking" => settings.masking = value.extract()?,
            "allocator" if value.is_callable() => allocator = Some(value.unbind()),
            "allocator" => return Err(invalid!("the allocator must be a function, not {value:?}")),
            _ => return Err(PyTypeError::new_err(format!("unexpected keyword argument {name:?}"))),
        }
    }
    Ok((settings, allocator))
}

pub fn write<'py>(py: Python<'py>, settings: &Settings) -> PyResult<Bound<'py, PyDict>> {
    let options = PyDict::new(py);
    let Settings { num_experts, hidden, top_k, max_tokens, .. } = *settings;
    for (name, number) in REQUIRED.into_iter().zip([num_experts, hidden, top_k, max_tokens]) {
        options.set_item(name, number)?;
    }
    options.set_item("dtype", settings.dtype.name())?;
    options.set_item("layout", settings.layout.name())?;
    options.set_item("alignment", settings.alignment)?;
    options.set_item("capacity", settings.capacity)?;
    options.set_item("fp8", settings.fp8)?;
    options.set_item("round_scales", settings.round_scales)?;
    options.set_item("results", settings.results)?;
    options.set_item("in_flight", settings.in_flight)?;
    options.set_item("masking", settings.masking)?;
    Ok(options)
}
