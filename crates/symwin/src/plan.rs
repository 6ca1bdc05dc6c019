//! The planner: from a call and a topology to an algorithm and its geometry. It is pure, and sees
//! nothing that ranks could differ in, such as alignment or the kind of memory, so all ranks of a
//! call reach the same plan.

use symwin_kernels::abi::{BULK_THREADS, PACK_BYTES, PACKET_THREADS, STAGING_BYTES};

use crate::signature::{Kind, Signature};

/// The bytes that a CPU rank can publish in one step.
pub(crate) const HOST_STEP_BYTES: usize = 256 << 10;

/// What joins the ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Link {
    /// The host's shared memory.
    Host,
    /// All ranks are on one GPU.
    OneGpu,
    /// NVLink or PCIe.
    BetweenGpus,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Topology {
    pub ranks: usize,
    pub link: Link,
    /// The most blocks of a launch, all of which must be resident at once.
    pub blocks: usize,
    /// The most threads of a block, and those of a warp.
    pub threads: usize,
    pub lanes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Algorithm {
    /// No data: the ranks only meet and compare signatures.
    Meet,
    /// Every rank gets every input and reduces for itself: one hop.
    OneShot,
    /// Each rank reduces one slice, with flags in the data: two hops. Only on GPUs.
    TwoShot,
    /// Each rank reduces one slice at full bandwidth, in windows or through scratch.
    Bulk,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Plan {
    pub algorithm: Algorithm,
    pub blocks: usize,
    pub threads: usize,
    /// The packs of a slice: all that a rank owns for `TwoShot`, and one round's for `Bulk`.
    pub slice: usize,
    /// The columns of the mailbox that a block takes at a time.
    pub tile: usize,
}

fn tune(name: &str) -> Option<usize> {
    static ON: std::sync::LazyLock<bool> =
        std::sync::LazyLock::new(|| std::env::var_os("TUNE").is_some());
    if *ON { std::env::var(name).ok()?.parse().ok() } else { None }
}

impl Topology {
    pub fn host(ranks: usize) -> Self {
        Self { ranks, link: Link::Host, blocks: 1, threads: 1, lanes: 1 }
    }

    /// The largest messages, in bytes, for the one-shot and for the two-shot.
    ///
    /// The rows for the host and for one GPU are measured. Those between GPUs are not: they keep
    /// flags, which double the traffic, to sizes where a link's latency outweighs its bandwidth.
    #[inline]
    fn switch_overs(self) -> (usize, usize) {
        const K: usize = 1 << 10;
        if self.link != Link::Host
            && let (Some(a), Some(b)) = (tune("TUNE_ONE"), tune("TUNE_TWO"))
        {
            return (a, b);
        }
        match (self.link, self.ranks) {
            (Link::Host, ranks) => (32 * K / ranks, 0),
            (Link::OneGpu, ..=2) => (512 * K, 0),
            (Link::OneGpu, ..=4) => (64 * K, 256 * K),
            (Link::BetweenGpus, ..=2) => (256 * K, 0),
            (Link::BetweenGpus, ..=4) => (64 * K, 512 * K),
            (_, ranks) => (128 * K / ranks, 256 * K),
        }
    }

    #[inline]
    pub fn plan(self, call: Signature) -> Plan {
        let (bytes, (one_shot, two_shot)) = (call.bytes(), self.switch_overs());
        let packs = bytes.div_ceil(PACK_BYTES);
        if call.kind != Kind::AllReduce || bytes == 0 {
            Plan { algorithm: Algorithm::Meet, blocks: 1, threads: self.lanes, slice: 0, tile: 0 }
        } else if bytes <= one_shot {
            self.with_packets(Algorithm::OneShot, packs)
        } else if bytes <= two_shot {
            self.with_packets(Algorithm::TwoShot, packs.div_ceil(self.ranks))
        } else {
            self.bulk(packs)
        }
    }

    /// A thread for each rank and column of the mailbox, on as many SMs as there are.
    #[inline]
    fn with_packets(self, algorithm: Algorithm, columns: usize) -> Plan {
        if self.link == Link::Host {
            return Plan { algorithm, blocks: 1, threads: 1, slice: 0, tile: 0 };
        }
        let widest = 1 << (tune("TUNE_THREADS").unwrap_or(PACKET_THREADS) / self.ranks).ilog2();
        let narrowest = tune("TUNE_TILE").unwrap_or(self.lanes);
        let tile = columns.div_ceil(self.blocks).next_power_of_two().max(narrowest).min(widest);
        let (blocks, threads) =
            (columns.div_ceil(tile), (self.ranks * tile).next_multiple_of(self.lanes));
        let slice = columns.next_multiple_of(8);
        Plan {
            algorithm,
            blocks: blocks.min(self.blocks),
            threads: threads.min(self.threads),
            slice,
            tile,
        }
    }

    fn bulk(self, packs: usize) -> Plan {
        let Self { ranks, threads, .. } = self;
        let blocks = packs.div_ceil(ranks * tune("TUNE_SPREAD").unwrap_or(128)).min(self.blocks);
        // A chunk is one slice for each rank. It should stay in cache, and it must fit the scratch.
        let (chunk, room) = match self.link {
            Link::Host => (tune("TUNE_CHUNK").unwrap_or(128 << 10), HOST_STEP_BYTES / ranks),
            _ => {
                (tune("TUNE_CHUNK").unwrap_or(64 << 10), STAGING_BYTES / (2 * blocks * (ranks + 1)))
            }
        };
        let most = 1 << ((chunk / ranks).min(room) / PACK_BYTES).ilog2();
        let slice = packs.div_ceil(ranks * blocks).next_power_of_two().min(most);
        Plan {
            algorithm: Algorithm::Bulk,
            blocks,
            threads: threads.min(BULK_THREADS),
            slice,
            tile: 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use symwin_kernels::abi::{MAX_BLOCKS, PACKET_BYTES};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 20_000, failure_persistence: None, ..Default::default() })]

        #[test]
        fn every_plan_fits_its_scratch_and_its_device(
            ranks in 1..=64usize,
            link in prop::sample::select(vec![Link::Host, Link::OneGpu, Link::BetweenGpus]),
            blocks in 1..=MAX_BLOCKS,
            count in (0..40u32).prop_flat_map(|bits| 1..=1usize << bits),
        ) {
            let topology = match link {
                Link::Host => Topology::host(ranks),
                _ => Topology { ranks, link, blocks, threads: 1024, lanes: 32 },
            };
            let plan = topology.plan(Signature { count, ..Signature::of(Kind::AllReduce) });
            let slice_bytes = plan.slice * PACK_BYTES;
            prop_assert!((1..=topology.blocks).contains(&plan.blocks) && plan.threads <= topology.threads);
            prop_assert!(match (link, plan.algorithm) {
                (Link::Host, Algorithm::OneShot) => count <= HOST_STEP_BYTES,
                (Link::Host, Algorithm::Bulk) => ranks * slice_bytes <= HOST_STEP_BYTES,
                (Link::Host, _) | (_, Algorithm::Meet) => false,
                (_, Algorithm::OneShot) => slice_bytes >= count && 2 * ranks * slice_bytes <= PACKET_BYTES,
                (_, Algorithm::TwoShot) => ranks * slice_bytes >= count && 4 * ranks * slice_bytes <= PACKET_BYTES,
                (_, Algorithm::Bulk) => plan.slice.is_power_of_two()
                    && 2 * plan.blocks * (ranks + 1) * slice_bytes <= STAGING_BYTES,
            }, "{:?}", plan);
        }
    }
}
