//! How the fused all-reduce and norm is cut among clusters of blocks, and which kernel runs it.

use symwin_kernels::KernelName;
use symwin_kernels::abi::{BULK_THREADS, PACK_BYTES, PACKET_BYTES, STAGING_BYTES};
use symwin_kernels::rows::SEGMENTS;

use super::select::{Algorithm, Selection};
use super::topology::Topology;

/// The kernel has a word with a byte for each block.
const LARGEST_CLUSTER: usize = 4;

/// The fields are those of `kernels/norm/reduce_norm.cu`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NormTiling {
    pub packets: bool,
    pub two_shot: bool,
    pub clusters: usize,
    pub cluster_size: usize,
    pub threads: usize,
    pub share: usize,
    pub batch: usize,
    pub slice: usize,
}

impl NormTiling {
    /// `clustered` says that every rank's GPU has clusters.
    pub fn new(topology: Topology, clustered: bool, tokens: usize, packs: usize) -> Self {
        let bytes = tokens * packs * PACK_BYTES;
        let plan = |two_shot| Self::with(topology, clustered, (tokens, packs), two_shot);
        let first = plan(topology.norm_packets(bytes).1);
        // The kernel for plain data is a two-shot wherever that saves anything.
        if first.packets { first } else { plan(topology.ranks > 2) }
    }

    /// Only the kernel depends on whether the call `is_usual`: aligned on this rank, and with no
    /// scale for each token.
    pub fn selection(self, is_usual: bool) -> Selection {
        let (algorithm, kernel) = match (self.packets, self.two_shot) {
            (true, false) => (Algorithm::OneShot, KernelName::NormOneShot),
            (true, true) => (Algorithm::TwoShot, KernelName::NormTwoShot),
            (false, _) => (Algorithm::Staged, KernelName::NormStaged),
        };
        Selection { algorithm, kernel: Some(if is_usual { kernel } else { KernelName::NormAny }) }
    }

    fn with(
        topology: Topology,
        clustered: bool,
        (tokens, packs): (usize, usize),
        two_shot: bool,
    ) -> Self {
        let Topology { ranks, lanes, threads: most_threads, .. } = topology;
        let blocks = topology.most_blocks(|half| tokens <= half && packs <= BULK_THREADS);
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
        let packets = topology.norm_packets(bytes).0
            && each <= listed
            && clusters * room(each) <= PACKET_BYTES;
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Interconnect;

    #[test]
    fn every_plan_fits_its_scratch_and_its_device() {
        let shapes = [1, 2, 3, 17, 128, 1000, 1 << 24]
            .into_iter()
            .flat_map(|tokens| [1, 31, 129, 512, 897, 8191, 8192].map(|packs| (tokens, packs)));
        for (tokens, packs) in shapes {
            for (ranks, blocks) in (1..=64).flat_map(|ranks| [1, 3, 16, 128].map(|b| (ranks, b))) {
                let topology = Topology {
                    blocks,
                    threads: 1024,
                    lanes: 32,
                    ..Topology::new(ranks, Interconnect::OneGpu)
                };
                let plan = NormTiling::new(topology, true, tokens, packs);
                let NormTiling { clusters, cluster_size, share, batch, slice, .. } = plan;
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
