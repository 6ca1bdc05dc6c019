//! All-reduce, residual add and RMSNorm in one call.

use symwin_hal::host::AddAndNormalize;
use symwin_kernels::rows::MAX_HIDDEN;

use crate::cpu::Packed;
use crate::engine::{Engine, Request};
use crate::rows::{check_apart, check_output, check_rows, check_weight};
use crate::signature::Signature;
use crate::{Comm, DType, Device, Op, Result, View, ViewMut, invalid};

const MAX_TOKENS: usize = 1 << 24;

/// The parameters of the RMSNorm in [`Comm::all_reduce_rms_norm`].
#[derive(Clone, Debug)]
pub struct RmsNorm<'a> {
    pub(crate) weight: View<'a>,
    pub(crate) eps: f32,
    pub(crate) scale: f32,
}

impl<'a> RmsNorm<'a> {
    /// A row is as long as `weight`: 32768 elements at most.
    pub fn new(weight: impl Into<View<'a>>, eps: f32) -> Self {
        Self { weight: weight.into(), eps, scale: 1.0 }
    }

    /// Multiplies the result by `1 / scale` before it is rounded, as for an fp8 output.
    #[must_use]
    pub fn out_scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }
}

/// The checked arguments of a call.
#[derive(Clone)]
pub(crate) struct NormCall<'a> {
    pub x: View<'a>,
    pub residual: View<'a>,
    pub out: View<'a>,
    pub norm: RmsNorm<'a>,
}

impl NormCall<'_> {
    /// The tokens, and the elements of each.
    pub fn shape(&self) -> (usize, usize) {
        let hidden = self.norm.weight.len();
        (self.x.len().checked_div(hidden).unwrap_or(0), hidden)
    }

    pub fn quantization(&self) -> (f32, bool) {
        (self.norm.scale.recip(), self.out.dtype() == DType::F8E4M3)
    }

    fn check(&self, device: Device) -> Result<()> {
        let Self { x, residual, out, norm: RmsNorm { weight, eps, scale } } = self;
        let (tokens, hidden) = self.shape();
        check_rows(x, hidden)?;
        check_weight(x, weight, *eps)?;
        if x.device() != device && !x.is_empty() {
            return Err(invalid!(
                "the input is on {}, and the communicator on {device}",
                x.device()
            ));
        }
        if tokens > MAX_TOKENS || hidden > MAX_HIDDEN {
            return Err(invalid!(
                "the input is {tokens} rows of {hidden}, and the limit is {MAX_TOKENS} of {MAX_HIDDEN}"
            ));
        }
        if !(*scale > 0.0 && scale.is_normal()) {
            return Err(invalid!("out_scale is {scale}, and must be positive and finite"));
        }
        for (role, view, other) in
            [("residual", residual, x.dtype()), ("output", out, DType::F8E4M3)]
        {
            if view.len() != x.len() || ![x.dtype(), other].contains(&view.dtype()) {
                let (given, dtype) = (view.len(), view.dtype());
                return Err(invalid!(
                    "the input has {} elements of {}, and the {role} {given} of {dtype}",
                    x.len(),
                    x.dtype()
                ));
            }
            check_output((role, view), x)?;
            check_apart((role, view), ("weight", weight))?;
        }
        check_apart(("residual", residual), ("input", x))?;
        check_apart(("output", out), ("residual", residual))?;
        if x.is(out) && x.dtype() == out.dtype() {
            return Ok(());
        }
        check_apart(("output", out), ("input", x))
    }
}

impl Comm {
    /// Collective. Adds the sum of every rank's `x` to `residual`, and writes the RMSNorm of each
    /// row of that to `out`. On the GPUs of one host it is one kernel.
    ///
    /// The sum has the bits of [`all_reduce`](Self::all_reduce), and a row's result depends neither
    /// on the batch nor on the device. The buffers are `f32`, `bf16` or `f16`. `out` may be
    /// [`F8E4M3`](crate::F8E4M3), or the same memory as `x`.
    pub fn all_reduce_rms_norm<'a>(
        &mut self,
        x: impl Into<View<'a>>,
        residual: impl Into<ViewMut<'a>>,
        out: impl Into<ViewMut<'a>>,
        norm: RmsNorm<'a>,
    ) -> Result<()> {
        let call = NormCall { x: x.into(), residual: residual.into().0, out: out.into().0, norm };
        call.check(self.device())?;
        let signature = Signature::of_rms_norm(call.shape(), call.x.dtype());
        if self.device() == Device::Cpu && !call.x.is_empty() {
            return self.reduce_then_normalize(signature, &call);
        }
        self.submit_norm(signature, &call)
    }

    /// Queues the kernel. With no rows or no GPU, the ranks only compare their calls.
    fn submit_norm(&mut self, signature: Signature, call: &NormCall<'_>) -> Result<()> {
        self.check()?;
        let number = self.calls.wrapping_add(1);
        let outcome = match &mut self.engine {
            Engine::Gpu(engine) if !call.x.is_empty() => {
                engine.run_norm((number, signature), call, false)
            }
            Engine::GpuHosts(engine) if !call.x.is_empty() => {
                engine.run_norm(number, signature, call)
            }
            engine => Request::bare(number, signature, |request| engine.run(request)),
        };
        outcome.map_err(|error| self.note(error))?;
        self.calls = number;
        Ok(())
    }

    fn reduce_then_normalize(&mut self, signature: Signature, call: &NormCall<'_>) -> Result<()> {
        let (count, dtype, mut sum) = (call.x.len(), call.x.dtype(), Vec::<u8>::new());
        (sum.try_reserve_exact(call.x.bytes()))
            .map_err(|_| invalid!("there is no memory for a sum of {} bytes", call.x.bytes()))?;
        let (residual, weight) =
            (Packed::gather(call.residual.clone())?, Packed::gather(call.norm.weight.clone())?);
        let out = Packed::room_for(call.out.clone())?;
        // SAFETY: the vector has room for `count` elements, and outlives the view.
        let sum = unsafe { View::from_raw_parts(sum.as_mut_ptr(), count, dtype, Device::Cpu) };
        self.submit_norm(signature, call)?;
        self.all_reduce_into(call.x.clone(), ViewMut(sum.clone()), Op::Sum)?;
        let rows = AddAndNormalize {
            sum: sum.as_ptr(),
            residual: residual.view.as_ptr(),
            weight: weight.view.as_ptr(),
            output: out.view.as_ptr(),
            shape: call.shape(),
            eps: call.norm.eps,
            quantization: call.quantization(),
        };
        // SAFETY: `check` has seen to the lengths, the dtypes and the overlaps.
        unsafe { rows.run(dtype) };
        residual.scatter();
        out.scatter();
        Ok(())
    }
}
