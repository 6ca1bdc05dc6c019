//! Planning and launching the kernel of `all_reduce_rms_norm`.

use symwin_kernels::Program;
use symwin_kernels::abi::{BULK_THREADS, Launch, PACK_BYTES, PACKET_BYTES, STAGING_BYTES};
use symwin_kernels::rows::{Access, NormLaunch, SEGMENTS};

use super::Engine;
use super::rows::matrix;
use crate::plan::Topology;
use crate::reduce_norm::NormCall;
use crate::signature::Signature;
use crate::{Geometry, Result};

const LARGEST_CLUSTER: usize = 4;

/// The fields are those of `kernels/reduce_norm.cu`.
#[derive(Clone, Copy, Debug)]
struct Plan {
    packets: bool,
    two_shot: bool,
    clusters: usize,
    cluster_size: usize,
    threads: usize,
    share: usize,
    batch: usize,
    slice: usize,
}

impl Plan {
    /// `clustered` says that every rank's GPU has clusters.
    fn new(topology: Topology, clustered: bool, tokens: usize, packs: usize) -> Self {
        let bytes = tokens * packs * PACK_BYTES;
        let plan = |two_shot| Self::with(topology, clustered, (tokens, packs), two_shot);
        let first = plan(topology.ranks > 2 && topology.ranks * bytes > 256 << 10);
        // The kernel for plain data is a two-shot wherever that saves anything.
        if first.packets { first } else { plan(topology.ranks > 2) }
    }

    fn with(
        Topology { ranks, blocks, lanes, threads: most_threads, .. }: Topology,
        clustered: bool,
        (tokens, packs): (usize, usize),
        two_shot: bool,
    ) -> Self {
        let bytes = tokens * packs * PACK_BYTES;
        // Rows are only split where there are too few to occupy the blocks.
        let most = if clustered { LARGEST_CLUSTER } else { 1 };
        let cluster_size = 1 << (blocks / tokens).min(packs / lanes).clamp(1, most).ilog2();
        let share = packs.div_ceil(cluster_size).next_multiple_of(lanes);
        let (reducers, areas) = if two_shot { (ranks, 2) } else { (1, 1) };
        let slice = |batch: usize| (batch * share).div_ceil(reducers).next_multiple_of(lanes);
        // What a cluster needs of the scratch: for packets, or for two rounds of plain data.
        let room = |batch| 2 * cluster_size * areas * ranks * slice(batch) * PACK_BYTES;

        let clusters = tokens.min(blocks / cluster_size).min(STAGING_BYTES / room(1));
        let (each, listed) = (tokens.div_ceil(clusters), SEGMENTS * lanes / (cluster_size * share));
        let packets =
            ranks * bytes <= 2 << 20 && each <= listed && clusters * room(each) <= PACKET_BYTES;
        let fits = |&batch: &usize| clusters * room(batch) <= STAGING_BYTES;
        let batch = (1..=each.min(listed)).rev().find(fits).unwrap_or(1);
        // Clusters cannot use every SM, so theirs are blocks of which an SM holds two.
        let threads = BULK_THREADS / cluster_size.min(2);
        let threads = threads.min(most_threads).min(batch * share);
        Self {
            packets,
            two_shot,
            clusters,
            cluster_size,
            threads,
            share,
            batch,
            slice: slice(batch),
        }
    }
}

impl Engine {
    /// Queues call number `number`, which has at least one row. If `is_summed`, its input is the
    /// sum already.
    pub fn run_norm(
        &mut self,
        (number, signature): (u64, Signature),
        call: &NormCall<'_>,
        is_summed: bool,
    ) -> Result<()> {
        let current = &self.gpu.enter()?;
        self.flush(current)?;
        let ((tokens, hidden), run) = (call.shape(), PACK_BYTES / signature.dtype.size());
        let (packs, (factor, quantizes)) = (hidden.div_ceil(run), call.quantization());
        let ranks = if is_summed { 1 } else { self.topology.ranks };
        let plan = Plan::new(Topology { ranks, ..self.topology }, self.clustered, tokens, packs);
        let [input, residual, weight, output] =
            [&call.x, &call.residual, &call.norm.weight, &call.out]
                .map(|view| matrix(view, hidden, run));
        let aligned =
            [&input, &residual, &weight, &output].iter().all(|m| m.access == Access::Packs);
        let norm = NormLaunch {
            launch: Launch { signature: signature.pack(), slice: plan.slice as u32, ..self.base },
            tokens: tokens as u32,
            hidden: hidden as u32,
            packs: packs as u32,
            share: plan.share as u32,
            batch: plan.batch as u32,
            reciprocal: (1u32 << 31).div_ceil((plan.share / self.topology.lanes) as u32),
            packets: plan.packets,
            two_shot: plan.two_shot,
            quantizes,
            factor,
            eps: call.norm.eps,
            input,
            residual,
            weight,
            output,
        };
        let element = signature.dtype.device_name();
        let index = match (aligned, plan.packets) {
            (true, false) => 0,
            (true, true) => 1 + usize::from(plan.two_shot),
            (false, _) => 3,
        };
        let choice = (Program::ReduceNorm { element, ranks }, index);
        let kernel = self.kernel(current, choice, Some(&norm.launch))?;
        let blocks = (plan.clusters * plan.cluster_size) as u32;
        let geometry =
            Geometry::new(blocks, plan.threads as u32).in_clusters_of(plan.cluster_size as u32);
        self.watched.refresh_timeout();
        // SAFETY: the kernel takes a `NormLaunch` and awaits earlier kernels. The views vouch for
        // the buffers, and the scratch and the status are only freed after queued work has run.
        let launch = |stream| unsafe {
            current.launch_clusters(kernel, &geometry, &[(&raw const norm).cast()], (stream, true))
        };
        self.queue.submit(current, &self.watched.job, Some((number, signature)), launch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Link;

    #[test]
    fn every_plan_fits_its_scratch_and_its_device() {
        let shapes = [1, 2, 3, 17, 128, 1000, 1 << 24]
            .into_iter()
            .flat_map(|tokens| [1, 31, 129, 512, 897, 8191, 8192].map(|packs| (tokens, packs)));
        for (tokens, packs) in shapes {
            for (ranks, blocks) in (1..=64).flat_map(|ranks| [1, 3, 16, 128].map(|b| (ranks, b))) {
                let topology =
                    Topology { ranks, link: Link::OneGpu, blocks, threads: 1024, lanes: 32 };
                let plan = Plan::new(topology, true, tokens, packs);
                let Plan { clusters, cluster_size, share, batch, slice, .. } = plan;
                let (reducers, areas) = if plan.two_shot { (ranks, 2) } else { (1, 1) };
                let bytes = clusters * cluster_size * 2 * areas * ranks * slice * PACK_BYTES;
                assert!(clusters >= 1 && clusters <= tokens && clusters * cluster_size <= blocks);
                assert!(cluster_size * share >= packs && reducers * slice >= batch * share);
                assert!(batch * cluster_size * share / 32 <= SEGMENTS, "{plan:?}");
                assert!(bytes <= if plan.packets { PACKET_BYTES } else { STAGING_BYTES });
                assert!(plan.packets || plan.two_shot == (ranks > 2));
                assert!(!plan.packets || batch * clusters >= tokens, "{plan:?}");
            }
        }
    }
}
