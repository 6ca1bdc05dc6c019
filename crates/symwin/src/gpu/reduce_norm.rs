//! Launching the kernel of `all_reduce_rms_norm`.

use symwin_hal::gpu::Current;
use symwin_kernels::abi::{Launch, ONLY_WRITES, PACK_BYTES};
use symwin_kernels::rows::{Access, NormLaunch};
use symwin_kernels::{KernelName, Program};

use super::parameters::matrix;
use super::rank::GpuRank;
use crate::base::{Geometry, Result};
use crate::engine::{ReduceNorm, announce};
use crate::plan::{Kind, NormTiling, Signature, Topology};

impl GpuRank {
    /// Queues collective `number`, which has at least one row. If `is_summed`, its input is the sum
    /// already.
    pub fn launch_norm(
        &mut self,
        current: &Current,
        number: u64,
        call: &ReduceNorm<'_>,
        is_summed: bool,
    ) -> Result<()> {
        let signature = call.signature();
        let ((tokens, hidden), run) = (call.shape(), PACK_BYTES / signature.dtype.size());
        let (packs, (factor, quantizes)) = (hidden.div_ceil(run), call.quantization());
        let ranks = if is_summed { 1 } else { self.topology.ranks };
        let plan =
            NormTiling::new(Topology { ranks, ..self.topology }, self.clustered, tokens, packs);
        let matrices = [&call.x, &call.residual, &call.added, &call.weight, &call.out]
            .map(|view| matrix(view, hidden, run));
        let is_usual =
            call.token_scales.is_none() && matrices.iter().all(|m| m.access == Access::Packs);
        let [input, residual, added, weight, output] = matrices;
        let mut norm = NormLaunch {
            launch: Launch { signature: signature.pack(), slice: plan.slice as u32, ..self.base },
            options: call.options().map(Signature::pack),
            tokens: tokens as u32,
            hidden: hidden as u32,
            packs: packs as u32,
            share: plan.share as u32,
            batch: plan.batch as u32,
            reciprocal: (1u32 << 31).div_ceil((plan.share / self.topology.lanes) as u32),
            packets: plan.packets,
            two_shot: plan.two_shot,
            quantizes,
            unit_offset: call.unit_offset,
            factor,
            eps: call.eps,
            input,
            residual,
            added,
            weight,
            output,
            token_scales: call.token_scales.as_ref().map(|it| matrix(it, 1, 1)).unwrap_or_default(),
        };
        norm.launch.flags |= if self.topology.only_writes() { ONLY_WRITES } else { 0 };
        let element = signature.dtype.device_name();
        let name = announce(self.topology, signature, plan.selection(is_usual)).kernel;
        let choice = (Program::ReduceNorm { element, ranks }, name.unwrap_or(KernelName::NormAny));
        let kernel = self.kernel_to_launch(current, choice, Some(&norm.launch))?;
        let blocks = plan.clusters * plan.cluster_size;
        let sum = Signature { kind: Kind::AllReduce, count: tokens * hidden, ..signature };
        let admission = match is_summed {
            true => Default::default(),
            false => {
                self.admission(current, self.topology.needs_gate(sum), &mut norm.launch, blocks)?
            }
        };
        let geometry = Geometry::new(blocks as u32, plan.threads as u32)
            .in_clusters_of(plan.cluster_size as u32);
        // SAFETY: the kernel takes a `NormLaunch`, and the views vouch for the buffers.
        unsafe {
            self.launch_admitted(
                current,
                admission,
                (kernel, geometry),
                &norm,
                Some((number, signature)),
            )
        }
    }
}
