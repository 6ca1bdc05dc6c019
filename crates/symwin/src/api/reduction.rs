//! The operator of a call, and the checks of its scale.

use symwin_hal::host::encode_scale;
use symwin_hal::{Number, Operator};

use crate::base::{DType, Device, Error, Op, Result, View, invalid};
use crate::engine::Scale;
use crate::plan::Kind;

/// How a reduction combines the ranks' elements. An [`Op`] converts into one.
#[derive(Clone, Debug)]
pub struct Reduction<'a>(How<'a>);

#[derive(Clone, Debug)]
enum How<'a> {
    Plain(Op),
    Scaled(f64),
    ScaledBy(Box<View<'a>>),
}

impl<'a> Reduction<'a> {
    /// A sum in which this rank's elements are first multiplied by `scale`. Each rank has its own
    /// scale. The products are kept in `f32` (`f64` for `f64`) and not rounded to the dtype.
    pub fn scaled_sum(scale: f64) -> Self {
        Self(How::Scaled(scale))
    }

    /// Like [`scaled_sum`](Self::scaled_sum), with one element of the call's dtype, or of its
    /// [real part](DType::real). If that is on the GPU, it is read when the call runs.
    pub fn scaled_sum_by(scale: impl Into<View<'a>>) -> Self {
        Self(How::ScaledBy(Box::new(scale.into())))
    }

    /// The operator and this rank's scale, for a call of `kind` on elements of `dtype`.
    #[inline(always)]
    pub(super) fn validate(
        &self,
        kind: Kind,
        dtype: DType,
        device: Device,
    ) -> Result<(Operator, Scale)> {
        let operator = match self.0 {
            How::Plain(op) => Operator::Plain(op),
            How::Scaled(_) | How::ScaledBy(_) => Operator::ScaledSum,
        };
        if kind.reduces() && !operator.applies_to(dtype) {
            return Err(undefined(operator, dtype));
        }
        let scale = match &self.0 {
            How::Plain(_) => Scale::Value(0),
            How::Scaled(scale) => Scale::Value(encode_number(*scale, dtype.real())?),
            How::ScaledBy(scale) => locate_scale(scale, dtype.real(), device)?,
        };
        Ok((operator, scale))
    }
}

impl From<Op> for Reduction<'_> {
    #[inline]
    fn from(op: Op) -> Self {
        Self(How::Plain(op))
    }
}

#[cold]
fn undefined(operator: Operator, dtype: DType) -> Error {
    let others = Op::ALL.iter().filter(|&&op| Operator::Plain(op).applies_to(dtype));
    let choice = match Vec::from_iter(others.map(|op| op.name())).join(", ") {
        none if none.is_empty() => "which can only be moved".into(),
        others => format!("whose operators are {others}"),
    };
    invalid!("there is no {} of {dtype}, {choice}", operator.name().replace('_', " "))
}

fn encode_number(scale: f64, dtype: DType) -> Result<u64> {
    let bits = 8 * dtype.size();
    let range = match dtype.number() {
        Number::Signed => -(1i128 << (bits - 1))..1 << (bits - 1),
        Number::Unsigned => 0..1 << bits,
        _ if bits == 64 => return Ok(scale.to_bits()),
        _ => return Ok((scale as f32).to_bits().into()),
    };
    // Past 2^53 the caller's integer may already have been rounded.
    if scale.fract() != 0.0
        || !range.contains(&(scale as i128))
        || scale.abs() >= (1u64 << 53) as f64
    {
        return Err(invalid!(
            "the scale {scale} is not exactly a value of {dtype}; pass it as an array of one element"
        ));
    }
    Ok(scale as i64 as u64)
}

fn locate_scale(scale: &View<'_>, dtype: DType, device: Device) -> Result<Scale> {
    if (scale.len(), scale.dtype()) != (1, dtype) {
        return Err(invalid!(
            "the scale must be 1 element of {dtype}, not {} of {}",
            scale.len(),
            scale.dtype()
        ));
    }
    match scale.device() {
        // SAFETY: the view vouches for its one element.
        Device::Cpu => Ok(Scale::Value(encode_scale(dtype, unsafe {
            std::slice::from_raw_parts(scale.as_ptr(), dtype.size())
        }))),
        own if own == device && scale.address.is_multiple_of(dtype.size()) => {
            Ok(Scale::OnDevice(scale.address))
        }
        other => Err(invalid!(
            "the scale is unaligned or on {other}, and the communicator is on {device}"
        )),
    }
}
