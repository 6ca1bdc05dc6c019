//! The fused all-reduce and norm on the CPU, where it is an all-reduce and then the rest.

use symwin_hal::host::AddAndNormalize;

use crate::base::{Device, Result, View, invalid};
use crate::engine::{Collective, ReduceNorm};
use crate::memory::Packed;
use crate::plan::{Kind, Signature};

/// `run` makes a step of the call, on one host or several.
#[inline(never)]
pub(crate) fn reduce_then_normalize(
    call: &ReduceNorm<'_>,
    mut run: impl FnMut(&Collective<'_>) -> Result<()>,
) -> Result<()> {
    let (count, dtype, mut sum) = (call.x.len(), call.x.dtype(), Vec::<u8>::new());
    (sum.try_reserve_exact(call.x.bytes()))
        .map_err(|_| invalid!("there is no memory for a sum of {} bytes", call.x.bytes()))?;
    let (residual, weight) =
        (Packed::gather(call.residual.clone())?, Packed::gather(call.weight.clone())?);
    let (x, out) = (Packed::gather(call.x.clone())?, Packed::room_for(call.out.clone())?);
    let added = Packed::room_for(call.added.clone())?;
    let token_scales = call.token_scales.clone().map(Packed::room_for).transpose()?;
    // SAFETY: the vector has room for `count` elements, and outlives the view.
    let sum = unsafe { View::from_raw_parts(sum.as_mut_ptr(), count, dtype, Device::Cpu) };
    for signature in [call.signature()].into_iter().chain(call.options()) {
        run(&Collective::bare(signature))?;
    }
    let all_reduce = Signature { count, dtype, ..Signature::of(Kind::AllReduce) };
    run(&Collective { input: &x.view, output: &sum, ..Collective::bare(all_reduce) })?;
    let rows = AddAndNormalize {
        sum: sum.as_ptr(),
        residual: residual.view.as_ptr(),
        added: added.view.as_ptr(),
        weight: weight.view.as_ptr(),
        output: out.view.as_ptr(),
        token_scales: token_scales.as_ref().map(|scales| scales.view.as_ptr()),
        unit_offset: call.unit_offset,
        shape: call.shape(),
        eps: call.eps,
        quantization: call.quantization(),
    };
    // SAFETY: the call has been validated for its lengths, dtypes and overlaps.
    unsafe { rows.run(dtype) };
    [added, out].into_iter().chain(token_scales).for_each(|output| output.scatter());
    Ok(())
}
