//! The keyword arguments of `Comm.experts`.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use symwin::DType;
use symwin::moe::{Layout, ScaleFormat, Settings};

use super::{Experts, Maybe};
use crate::comm::Comm;
use crate::error::{invalid, raise};
use crate::options::index;

// These give names, so that the defaults can be strings, which `help()` shows.

fn dtype_name(dtype: &Bound<'_, PyAny>) -> PyResult<&'static str> {
    crate::array::dtype(dtype).map(DType::name)
}

fn layout_name(layout: &Bound<'_, PyAny>) -> PyResult<&'static str> {
    layout.to_string().parse().map(Layout::name).map_err(raise)
}

fn format_name(format: &Bound<'_, PyAny>) -> PyResult<&'static str> {
    format.to_string().parse().map(ScaleFormat::name).map_err(raise)
}

/// Defines a method whose Python signature ends with the settings. The names between the bars are
/// given the [`Settings`] and the allocator.
macro_rules! with_settings {
    (impl $class:ident {
        $(#[$($attribute:tt)*])*
        fn $name:ident($argument:ident: $type:ty) as ($($positional:ident)?) -> $result:ty
            = |$settings:ident, $allocator:ident| $body:block
    }) => {
        #[pymethods]
        impl $class {
            $(#[$($attribute)*])*
            #[pyo3(signature = (
                $($positional,)? *, num_experts, hidden, top_k, max_tokens, dtype="bfloat16",
                layout="expert_major", capacity=None, alignment=1, fp8=false, round_scales=false,
                scale_format="rows", results=false, in_flight=1, masking=false, allocator=None
            ))]
            #[allow(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
            fn $name(
                $argument: $type,
                num_experts: i64,
                hidden: i64,
                top_k: i64,
                max_tokens: i64,
                #[pyo3(from_py_with = dtype_name)] dtype: &str,
                #[pyo3(from_py_with = layout_name)] layout: &str,
                capacity: Option<i64>,
                alignment: i64,
                fp8: bool,
                round_scales: bool,
                #[pyo3(from_py_with = format_name)] scale_format: &str,
                results: bool,
                in_flight: i64,
                masking: bool,
                allocator: Maybe<'_>,
            ) -> $result {
                let mut s = Settings::new(
                    index("num_experts", num_experts)?,
                    index("hidden", hidden)?,
                    index("top_k", top_k)?,
                    index("max_tokens", max_tokens)?,
                );
                (s.dtype, s.layout) = (dtype.parse().map_err(raise)?, layout.parse().map_err(raise)?);
                s.capacity = capacity.map(|rows| index("capacity", rows)).transpose()?;
                (s.alignment, s.in_flight) = (index("alignment", alignment)?, index("in_flight", in_flight)?);
                (s.fp8, s.round_scales, s.results, s.masking) = (fp8, round_scales, results, masking);
                s.scale_format = scale_format.parse().map_err(raise)?;
                if let Some(allocator) = allocator.as_ref().filter(|it| !it.is_callable()) {
                    return Err(invalid!("the allocator must be a function, not {allocator:?}"));
                }
                let ($settings, $allocator) = (s, allocator.map(Bound::unbind));
                $body
            }
        }
    };
}

with_settings! { impl Comm {
    /// Makes what dispatch and combine need for a mixture of experts. Collective.
    ///
    /// Args:
    ///     num_experts: The experts of all ranks together.
    ///     hidden: The elements of a token.
    ///     top_k: The experts that each token goes to, from 1 to 32.
    ///     max_tokens: The most tokens of one rank in one dispatch.
    ///     dtype: That of the tokens: bfloat16, float16, float32 or float64.
    ///     layout: "expert_major" or "rank_major" for decoding, and "grouped" or "flat" otherwise.
    ///     capacity: The rows of a grouped or flat batch. Without it, each has its exact size.
    ///     alignment: Each zone of a grouped batch starts at a multiple of this many rows.
    ///     fp8: Whether tokens arrive as float8_e4m3fn, with a scale for each 128 values.
    ///     round_scales: Whether those scales are powers of two.
    ///     scale_format: "rows", or in expert_major also "columns" or "ue8m0".
    ///     results: Whether an fp8 batch by expert also has an array for the experts' results.
    ///     in_flight: The batches, 1 or 2, whose memory is taken at creation.
    ///     masking: Whether a late rank is skipped, instead of failing the communicator.
    ///     allocator: `allocator(shape, dtype_name)` makes each output that a call was not given.
    fn experts(this: &Bound<'_, Self>) as () -> PyResult<Experts> = |settings, allocator| {
        Experts::new(this, settings, allocator)
    }
}}

with_settings! { impl Experts {
    /// The bytes that `Comm.experts` takes on each of `ranks` ranks, with the same options.
    #[staticmethod]
    fn memory_bytes(ranks: i64) as (ranks) -> PyResult<usize> = |settings, _allocator| {
        settings.memory_bytes(index("ranks", ranks)?).map_err(raise)
    }
}}

pub fn write<'py>(py: Python<'py>, settings: &Settings) -> PyResult<Bound<'py, PyDict>> {
    let options = PyDict::new(py);
    options.set_item("num_experts", settings.num_experts)?;
    options.set_item("hidden", settings.hidden)?;
    options.set_item("top_k", settings.top_k)?;
    options.set_item("max_tokens", settings.max_tokens)?;
    options.set_item("dtype", settings.dtype.name())?;
    options.set_item("layout", settings.layout.name())?;
    options.set_item("alignment", settings.alignment)?;
    options.set_item("capacity", settings.capacity)?;
    options.set_item("fp8", settings.fp8)?;
    options.set_item("round_scales", settings.round_scales)?;
    options.set_item("scale_format", settings.scale_format.name())?;
    options.set_item("results", settings.results)?;
    options.set_item("in_flight", settings.in_flight)?;
    options.set_item("masking", settings.masking)?;
    Ok(options)
}
