//! How an algorithm's work is cut among blocks, threads and rounds. It sees nothing that ranks could
//! differ in, so all ranks of a call cut it alike.

use symwin_kernels::abi::{
    BULK_THREADS, COLUMN_THREADS, LAG, MAX_BLOCKS, PACK_BYTES, PACKET_SLOT_DIVISOR, PACKET_THREADS,
    STAGING_BYTES,
};

use super::kind::{Kind, no_data};
use super::select::Algorithm;
use super::signature::Signature;
use super::spans::Spans;
use super::topology::{Interconnect, Topology};
use crate::base::MAX_RANKS;

/// The bytes that a CPU rank can publish in one step.
pub(crate) const HOST_STEP_BYTES: usize = 256 << 10;

/// The most bytes of all ranks' rows in a round between the GPUs of several hosts.
pub(crate) const NETWORK_ROUND_BYTES: usize = 16 << 20;

/// A gate adds about 3.5 µs. Without one, a late peer leaves a call's work to a single block, which
/// up to this size takes less time than the wait did.
const GATED_BYTES: usize = 8 << 20;
/// Up to 2 MiB, more blocks than these hardly speed a call up.
const ENOUGH_BLOCKS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tiling {
    pub blocks: usize,
    pub threads: usize,
    /// The packs of a row: a whole span with packets, and one round's part of it in bulk.
    pub slice: usize,
    /// The columns of the mailbox that a block takes at a time.
    pub tile: usize,
}

impl Tiling {
    /// Shares a block's staging among the uneven spans of one rank, by their `bytes`, so that a lone
    /// busy pair gets all of it. Gives where each row begins, in packs, and the rounds that they take.
    pub fn share_rows(self, bytes: &[usize]) -> ([u16; MAX_RANKS + 1], usize) {
        const LINE_PACKS: usize = 128 / PACK_BYTES;
        let packs = bytes.iter().map(|bytes| bytes.div_ceil(PACK_BYTES));
        // Each row is rounded up to whole lines.
        let room = bytes.len() * (self.slice - LINE_PACKS);
        let rounds = packs.clone().sum::<usize>().div_ceil(self.blocks * room).max(1);
        let mut starts = [0; _];
        for (rank, packs) in packs.enumerate() {
            let width = packs.div_ceil(rounds * self.blocks).next_multiple_of(LINE_PACKS);
            starts[rank + 1] = starts[rank] + width as u16;
        }
        (starts, rounds)
    }
}

impl Topology {
    /// The packs of the longest span.
    #[inline]
    pub(super) fn span_packs(self, call: Signature, algorithm: Algorithm) -> usize {
        Spans::pair(call, 0, self.ranks, algorithm != Algorithm::OneShot)
            .0
            .part
            .div_ceil(PACK_BYTES)
    }

    /// Whether a kernel of one warp waits for the peers before a GPU's collective.
    #[inline]
    pub fn needs_gate(self, call: Signature) -> bool {
        let longest = || {
            let (input, output) = Spans::pair(call, call.root, self.ranks, false);
            input.total.max(output.total)
        };
        // Of uneven counts, a rank knows only its own.
        self.gates(if call.kind.is_uneven() { usize::MAX } else { longest() })
    }

    /// The same for a call in which a rank may have this many bytes.
    #[inline]
    pub fn gates(self, bytes: usize) -> bool {
        self.ranks > 1 && bytes >= GATED_BYTES
    }

    pub fn tile(self, call: Signature, algorithm: Algorithm) -> Tiling {
        use Algorithm::*;
        match algorithm {
            Barrier | Nccl => Tiling { blocks: 1, threads: self.lanes, slice: 0, tile: 0 },
            OneShot if self.reduces_by_column(call.kind) => self.by_column(call),
            OneShot | TwoShot => self.with_packets(algorithm, call),
            Direct | CrossMemory | Staged => self.bulk(call),
        }
    }

    /// Under `max_sms`, the next kernel starts early only beside one with at most half of the blocks.
    /// That saves 0.7 µs, so a call keeps to half wherever that `is_enough`.
    pub(super) fn most_blocks(self, is_enough: impl Fn(usize) -> bool) -> usize {
        let half = self.blocks / 2;
        if self.is_capped && half > 0 && is_enough(half) { half } else { self.blocks }
    }

    /// A thread for each rank and column of the mailbox, on as many SMs as there are.
    fn with_packets(self, algorithm: Algorithm, call: Signature) -> Tiling {
        let columns = self.span_packs(call, algorithm);
        let narrowest = if self.ranks > 4 { self.lanes } else { 2 * self.lanes };
        // In a broadcast, only the threads for the root have anything to wait for.
        let senders = if call.kind.broadcasts() { 1 } else { self.ranks };
        let widest = 1 << (PACKET_THREADS / senders).ilog2();
        let most = self.most_blocks(|half| columns <= half * widest);
        let tile = columns.div_ceil(most).next_power_of_two().max(narrowest).min(widest);
        let blocks = columns.div_ceil(tile).min(most);
        let threads = (self.ranks * tile).next_multiple_of(self.lanes).min(self.threads);
        Tiling { blocks, threads, slice: columns.next_multiple_of(8), tile }
    }

    /// A thread for each column, after a warp for the headers.
    fn by_column(self, call: Signature) -> Tiling {
        let columns = self.span_packs(call, Algorithm::OneShot);
        let widest = COLUMN_THREADS.min(self.threads - self.lanes);
        let most = self.most_blocks(|half| columns <= half * widest);
        let tile =
            columns.div_ceil(most).next_multiple_of(self.lanes).max(2 * self.lanes).min(widest);
        let (blocks, threads) = (columns.div_ceil(tile).min(most), tile + self.lanes);
        Tiling { blocks, threads: threads.min(self.threads), slice: columns, tile }
    }

    fn bulk(self, call: Signature) -> Tiling {
        let Self { ranks, .. } = self;
        let packs =
            if call.kind.is_uneven() { 1 << 30 } else { self.span_packs(call, Algorithm::Staged) };
        let most =
            self.most_blocks(|half| half >= ENOUGH_BLOCKS && ranks * packs * PACK_BYTES <= 2 << 20);
        let blocks = packs.div_ceil(128).min(most);
        // A round stages a slice in each row. They should stay in cache, and must fit the scratch.
        let (rows, kept, rounds) = self.staged_rows(call.kind);
        let room = match self.is_one_kernel() {
            false => HOST_STEP_BYTES / 2 / rows,
            true => {
                // A round should outlast a barrier, and the rows of all rounds must fit the L2.
                let round_bytes = match call.kind {
                    Kind::AllGather => 32 << 10,
                    Kind::Broadcast => 128 << 10,
                    Kind::AllReduce
                    | Kind::Reduce
                    | Kind::ReduceScatter
                    | Kind::Gather
                    | Kind::Scatter
                    | Kind::AllToAll
                    | Kind::UnevenAllToAll
                    | no_data!() => 64 << 10,
                };
                // Fewer blocks on a GPU leave room for longer ones.
                let resident =
                    self.blocks * if self.link == Interconnect::OneGpu { ranks } else { 1 };
                let round_bytes = round_bytes * (MAX_BLOCKS / resident).clamp(1, 8);
                (STAGING_BYTES / (rounds * blocks * kept)).min(round_bytes / rows)
            }
        };
        let slice =
            packs.div_ceil(blocks).next_power_of_two().min(1 << (room / PACK_BYTES).ilog2());
        // One more warp makes the barriers.
        Tiling { blocks, threads: self.threads.min(BULK_THREADS + self.lanes), slice, tile: 0 }
    }

    /// The rows that a block stages in a round, those with the results too, and the rounds for which
    /// a rank's scratch needs room.
    fn staged_rows(self, kind: Kind) -> (usize, usize, usize) {
        let only_writes = self.only_writes();
        let is_staged_once = kind.broadcasts() || kind.moves() && kind.is_common() && !only_writes;
        let rows = if is_staged_once { 1 } else { self.ranks };
        let results = usize::from(kind.reduces() && kind.forwards())
            * if only_writes { self.ranks } else { 1 };
        // A row is in use for one lag until it is read, and one until that is known. A relay adds a third.
        let is_relayed = kind.broadcasts() && only_writes && self.spares_root(kind);
        let rounds = LAG * if is_relayed { 3 } else { 2 };
        (rows, rows + results, rounds)
    }

    /// The packs of a slot for messages.
    pub fn message_slot(self) -> usize {
        let room = match self.is_one_kernel() {
            false => ((256 << 10) / self.ranks).min(64 << 10),
            true => ((8 << 20) / (self.ranks * self.blocks)).min(128 << 10),
        };
        1 << (room / PACK_BYTES).ilog2()
    }

    /// On a GPU, the packs of each chunk of a message, and whether they travel as packets.
    pub fn message_chunk(self, bytes: usize) -> (usize, bool) {
        let share = bytes.div_ceil(PACK_BYTES).div_ceil(self.blocks).next_power_of_two();
        let (slot, packet_slot) = (self.message_slot(), self.message_slot() / PACKET_SLOT_DIVISOR);
        if share <= packet_slot {
            (share.max(256).min(packet_slot), true)
        } else {
            (share.min(slot), false)
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use symwin_kernels::abi::PACKET_BYTES;

    use super::*;
    use crate::plan::{SwitchOvers, Tuning};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 20_000, failure_persistence: None, ..Default::default() })]

        #[test]
        fn every_plan_fits_its_scratch_and_its_device(
            ranks in 1..=64usize,
            link in prop::sample::select(vec![Interconnect::SharedMemory, Interconnect::OneGpu, Interconnect::GpuFabric, Interconnect::Pcie, Interconnect::HostMemory]),
            blocks in 1..=MAX_BLOCKS,
            is_capped in any::<bool>(),
            tuned in prop::option::of(prop::array::uniform2(prop::sample::select(vec![0, 5000, usize::MAX]))),
            count in (0..38u32).prop_flat_map(|bits| 1..=1usize << bits),
            kind in prop::sample::select(vec![
                Kind::AllReduce, Kind::Reduce, Kind::ReduceScatter, Kind::Broadcast, Kind::AllGather,
                Kind::Gather, Kind::Scatter, Kind::AllToAll, Kind::UnevenAllToAll,
            ]),
        ) {
            let topology = match link == Interconnect::SharedMemory {
                true => Topology::new(ranks, link),
                false => Topology { blocks, is_capped, threads: 1024, lanes: 32, ..Topology::new(ranks, link) },
            };
            let tuning = tuned.map(|[one_shot, two_shot]| (kind.name().into(), SwitchOvers { one_shot, two_shot }));
            let tuned = Some(&*Box::leak(Box::new(topology.fit(&Tuning::from_iter(tuning)))));
            let (topology, call) = (Topology { tuned, ..topology }, Signature { count, ..Signature::of(kind) });
            let algorithm = topology.select(call, Default::default).algorithm;
            let plan = topology.tile(call, algorithm);
            let slice_bytes = plan.slice * PACK_BYTES;
            if algorithm == Algorithm::OneShot && topology.reduces_by_column(kind) {
                prop_assert!(plan.threads <= COLUMN_THREADS + topology.lanes);
            }
            let (_, rows, rounds) = topology.staged_rows(kind);
            prop_assert!((1..=topology.blocks).contains(&plan.blocks) && plan.threads <= topology.threads);
            prop_assert!(ranks * plan.tile <= PACKET_THREADS || kind.broadcasts() || topology.reduces_by_column(kind));
            prop_assert!(match (link, algorithm) {
                (Interconnect::SharedMemory, Algorithm::OneShot) => ranks * count <= HOST_STEP_BYTES,
                (Interconnect::SharedMemory, Algorithm::Staged) => rows * slice_bytes <= HOST_STEP_BYTES,
                (Interconnect::SharedMemory, _) | (_, Algorithm::Barrier | Algorithm::Direct | Algorithm::CrossMemory | Algorithm::Nccl) => false,
                (_, Algorithm::OneShot) => slice_bytes >= count && 2 * ranks * slice_bytes <= PACKET_BYTES,
                (_, Algorithm::TwoShot) => ranks * slice_bytes >= count && 4 * ranks * slice_bytes <= PACKET_BYTES,
                (_, Algorithm::Staged) => plan.slice.is_power_of_two()
                    && rounds * plan.blocks * rows * slice_bytes <= STAGING_BYTES,
            }, "{:?}", plan);
            if (kind, algorithm) == (Kind::AllReduce, Algorithm::Staged) {
                prop_assert!(topology.cost(call).1 <= 2 * (ranks - 1) * (count / ranks + 128));
            }
            if kind.is_uneven() && topology.is_one_kernel() {
                let bytes = Vec::from_iter((0..ranks).map(|rank| count >> (rank * count % 41)));
                let (starts, rounds) = plan.share_rows(&bytes);
                prop_assert!(usize::from(starts[ranks]) <= ranks * plan.slice);
                for (row, bytes) in starts.windows(2).zip(bytes) {
                    prop_assert!(rounds * plan.blocks * usize::from(row[1] - row[0]) * PACK_BYTES >= bytes);
                }
            }
            let (chunk, in_packets) = topology.message_chunk(count);
            let room = topology.message_slot() / if in_packets { PACKET_SLOT_DIVISOR } else { 1 };
            prop_assert!((1..=room).contains(&chunk));
        }
    }
}
