//! The planner: from a call and a topology to an algorithm and its geometry. It is pure, and sees
//! nothing that ranks could differ in, such as alignment or the kind of memory, so all ranks of a
//! call reach the same plan.

use std::time::Duration;

use symwin_kernels::abi::{
    BULK_THREADS, PACK_BYTES, PACKET_SLOT_DIVISOR, PACKET_THREADS, STAGING_BYTES,
};

use crate::signature::{Kind, Signature};
use crate::spans::Spans;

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
    /// Between hosts. Only the estimate knows of it.
    Network,
    /// Hosts of this many GPUs each, which likewise.
    GpuHosts(usize),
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
    /// Data goes straight to whoever wants it, with its flag: one hop.
    OneShot,
    /// Each rank reduces one slice, with flags in the data: two hops. Only on GPUs.
    TwoShot,
    /// Full bandwidth, in windows or through scratch.
    Bulk,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Plan {
    pub algorithm: Algorithm,
    pub blocks: usize,
    pub threads: usize,
    /// The packs of a row: a whole span with packets, and one round's part of it for `Bulk`.
    pub slice: usize,
    /// The columns of the mailbox that a block takes at a time.
    pub tile: usize,
}

impl Topology {
    pub fn host(ranks: usize) -> Self {
        Self { ranks, link: Link::Host, blocks: 1, threads: 1, lanes: 1 }
    }

    pub fn network(ranks: usize) -> Self {
        Self { link: Link::Network, ..Self::host(ranks) }
    }

    pub fn gpu_hosts(ranks: usize, each: usize) -> Self {
        Self { link: Link::GpuHosts(each), ..Self::host(ranks) }
    }

    /// The most bytes between one pair of ranks for the one-shot, and for the two-shot.
    ///
    /// The rows for the host and for one GPU are measured. Those between GPUs are not: they keep
    /// flags, which double the traffic, to sizes where a link's latency outweighs its bandwidth.
    #[inline]
    fn switch_overs(self, kind: Kind) -> (usize, usize) {
        const K: usize = 1 << 10;
        let n = self.ranks.max(2);
        match (self.link, kind, n) {
            // From 16 KiB on, a peer's span is best read where it lies.
            (
                Link::Host,
                Kind::AllGather | Kind::Gather | Kind::Scatter | Kind::AllToAll,
                2..=3,
            ) => (16 * K - 1, 0),
            (Link::Host | Link::Network | Link::GpuHosts(_), ..) => ((32 * K) >> n.ilog2(), 0),
            (Link::OneGpu, Kind::AllReduce, 3..=4) => (128 * K, 512 * K),
            (Link::BetweenGpus, Kind::AllReduce, 3..=4) => (64 * K, 512 * K),
            (_, Kind::AllReduce, 5..) => (128 * K / n, 256 * K),
            (_, Kind::Broadcast, _) => (1024 * K / n, 0),
            (Link::OneGpu, ..) => (2048 * K / (n * n), 0),
            (Link::BetweenGpus, ..) => (512 * K / n, 0),
        }
    }

    #[inline]
    pub fn algorithm(self, call: Signature) -> Algorithm {
        let (bytes, (one_shot, two_shot)) = (call.bytes(), self.switch_overs(call.kind));
        match call.kind {
            // A rank knows only its own counts, so all take the path that suits any.
            Kind::UnevenAllToAll => Algorithm::Bulk,
            kind if bytes == 0 || !(kind.reduces() || kind.moves()) => Algorithm::Meet,
            _ if bytes <= one_shot => Algorithm::OneShot,
            _ if bytes <= two_shot => Algorithm::TwoShot,
            _ => Algorithm::Bulk,
        }
    }

    /// The packs of the longest span.
    #[inline]
    fn span_packs(self, call: Signature, algorithm: Algorithm) -> usize {
        Spans::pair(call, 0, self.ranks, algorithm != Algorithm::OneShot)
            .0
            .part
            .div_ceil(PACK_BYTES)
    }

    pub fn plan(self, call: Signature) -> Plan {
        match self.algorithm(call) {
            Algorithm::Meet => Plan {
                algorithm: Algorithm::Meet,
                blocks: 1,
                threads: self.lanes,
                slice: 0,
                tile: 0,
            },
            Algorithm::Bulk => self.bulk(call),
            algorithm => self.with_packets(algorithm, call),
        }
    }

    /// A thread for each rank and column of the mailbox, on as many SMs as there are.
    fn with_packets(self, algorithm: Algorithm, call: Signature) -> Plan {
        let columns = self.span_packs(call, algorithm);
        let narrowest = if self.ranks > 4 { self.lanes } else { 2 * self.lanes };
        // In a broadcast, only the threads for the root have anything to wait for.
        let senders = if call.kind == Kind::Broadcast { 1 } else { self.ranks };
        let widest = 1 << (PACKET_THREADS / senders).ilog2();
        let tile = columns.div_ceil(self.blocks).next_power_of_two().max(narrowest).min(widest);
        let blocks = columns.div_ceil(tile).min(self.blocks);
        let threads = (self.ranks * tile).next_multiple_of(self.lanes).min(self.threads);
        Plan { algorithm, blocks, threads, slice: columns.next_multiple_of(8), tile }
    }

    fn bulk(self, call: Signature) -> Plan {
        let Self { ranks, .. } = self;
        let packs = if call.kind == Kind::UnevenAllToAll {
            1 << 30
        } else {
            self.span_packs(call, Algorithm::Bulk)
        };
        let blocks = packs.div_ceil(128).min(self.blocks);
        // A round stages a slice in each row. They should stay in cache, and must fit the scratch.
        let rows = if call.kind.moves() && call.kind.is_common() { 1 } else { ranks };
        let room = match self.link {
            Link::Host => HOST_STEP_BYTES / 2 / rows,
            _ => {
                // A longer round spreads the cost of its fence, until the rows no longer fit the L2.
                let round_bytes = match call.kind {
                    Kind::AllReduce | Kind::AllGather => 64 << 10,
                    Kind::Broadcast => 256 << 10,
                    _ => 128 << 10,
                };
                // Fewer blocks on a GPU leave room for longer ones.
                let resident = self.blocks * if self.link == Link::OneGpu { ranks } else { 1 };
                let round_bytes = round_bytes << usize::from(resident <= 64);
                let kept = rows + usize::from(call.kind.reduces());
                // Two rounds are under way, and those of a broadcast lie in two ranks' scratch.
                let rounds = if call.kind == Kind::Broadcast && ranks > 1 { 1 } else { 2 };
                (STAGING_BYTES / (rounds * blocks * kept)).min(round_bytes / rows)
            }
        };
        let slice =
            packs.div_ceil(blocks).next_power_of_two().min(1 << (room / PACK_BYTES).ilog2());
        Plan {
            algorithm: Algorithm::Bulk,
            blocks,
            threads: self.threads.min(BULK_THREADS),
            slice,
            tile: 0,
        }
    }

    /// The packs of a slot for messages.
    pub fn message_slot(self) -> usize {
        let room = match self.link {
            Link::Host => ((256 << 10) / self.ranks).min(64 << 10),
            _ => ((8 << 20) / (self.ranks * self.blocks)).min(128 << 10),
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

    /// The trips that a call makes, and the most bytes that a rank sends or receives.
    pub fn cost(self, call: Signature) -> (u32, usize) {
        let (algorithm, others) = (self.algorithm(call), self.ranks - 1);
        let span = self.span_packs(call, algorithm) * PACK_BYTES;
        match (algorithm, call.kind) {
            (Algorithm::Meet, _) => (1, 0),
            (Algorithm::OneShot, _) => (1, others * span),
            (_, Kind::AllReduce | Kind::Reduce) => (2, 2 * others * span),
            _ => (2, others * span),
        }
    }

    pub fn estimate(self, call: Signature) -> Duration {
        if let Link::GpuHosts(each) = self.link {
            return self.estimate_by_rails(each, call);
        }
        let (hops, bytes) = self.cost(call);
        self.time(hops, bytes)
    }

    /// After a trip that compares the calls, data goes in phases of one step within each host and
    /// one between the ranks in the same place of each. Each phase also copies it in GPU memory.
    fn estimate_by_rails(self, each: usize, call: Signature) -> Duration {
        const COPY_BYTES_PER_S: f64 = 1.3e12;
        let (part, hosts) = (call.bytes(), self.ranks.div_ceil(each));
        let (phases, whole) = match call.kind {
            kind if part == 0 || !(kind.reduces() || kind.moves()) => (0, 0),
            Kind::AllReduce if part * self.ranks <= 16 << 10 => (1, part * self.ranks),
            Kind::AllReduce | Kind::Reduce | Kind::Broadcast => (2, part),
            _ => (1, part * self.ranks),
        };
        // Where each byte has one destination, no rank passes any on for its neighbours.
        let is_direct = matches!(call.kind, Kind::AllToAll | Kind::Gather | Kind::Scatter);
        let own = if is_direct { whole } else { whole / each };
        let near = Self { link: Link::BetweenGpus, ..self }.time(1, whole / each * (each - 1));
        let copies = Duration::from_secs_f64(2e-6 + whole as f64 / COPY_BYTES_PER_S);
        self.time(1, 0) + phases * (near + self.time(1, own - own / hosts) + copies)
    }

    /// A model: a launch, the trips, and a rank's share of the bandwidth. The figures for the host
    /// and for one GPU are fitted to docs/performance.md. Those between GPUs are NVLink's nominal,
    /// and between their hosts a GPU is assumed to have 400 Gb/s of InfiniBand to itself.
    pub fn time(self, hops: u32, bytes: usize) -> Duration {
        let (launch_us, hop_us, bytes_per_us) = match self.link {
            Link::Host => (0.0, 0.2, 10e3),
            Link::Network => (0.0, 10.0 * f64::from(self.ranks.max(2).ilog2()), 2e3),
            Link::GpuHosts(each) => (5.0, 5.0 + 0.2 * (self.ranks / each) as f64, 50e3),
            Link::OneGpu => (0.3 * self.ranks as f64, 1.3, 900e3 / self.ranks as f64),
            Link::BetweenGpus => (1.0, 2.5, 370e3),
        };
        Duration::from_secs_f64(
            (launch_us + f64::from(hops) * hop_us + bytes as f64 / bytes_per_us) / 1e6,
        )
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use symwin_kernels::abi::{MAX_BLOCKS, PACKET_BYTES};

    use super::*;

    #[test]
    fn the_docs_have_the_models_figures() {
        let row = |ranks: usize| {
            let topology = match ranks {
                8 => Topology { link: Link::BetweenGpus, ..Topology::host(8) },
                _ => Topology::gpu_hosts(ranks, 8),
            };
            let cell = |count| {
                let time = topology.estimate(Signature { count, ..Signature::of(Kind::AllReduce) });
                format!(" {:.0} |", time.as_secs_f64() * 1e6)
            };
            format!("| {ranks} |{}\n", [8, 64 << 10, 1 << 20, 16 << 20, 1 << 30].map(cell).concat())
        };
        let table = [8, 16, 64, 256, 1024].map(row).concat();
        let docs = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/hosts.md");
        assert!(std::fs::read_to_string(docs).unwrap().contains(&table), "\n{table}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 20_000, failure_persistence: None, ..Default::default() })]

        #[test]
        fn every_plan_fits_its_scratch_and_its_device(
            ranks in 1..=64usize,
            link in prop::sample::select(vec![Link::Host, Link::OneGpu, Link::BetweenGpus]),
            blocks in 1..=MAX_BLOCKS,
            count in (0..38u32).prop_flat_map(|bits| 1..=1usize << bits),
            kind in prop::sample::select(vec![
                Kind::AllReduce, Kind::Reduce, Kind::ReduceScatter, Kind::Broadcast, Kind::AllGather,
                Kind::Gather, Kind::Scatter, Kind::AllToAll, Kind::UnevenAllToAll,
            ]),
        ) {
            let topology = match link {
                Link::Host => Topology::host(ranks),
                _ => Topology { ranks, link, blocks, threads: 1024, lanes: 32 },
            };
            let call = Signature { count, ..Signature::of(kind) };
            let plan = topology.plan(call);
            let slice_bytes = plan.slice * PACK_BYTES;
            let rows = if kind.moves() && kind.is_common() { 1 } else { ranks + usize::from(kind.reduces()) };
            let rounds = if kind == Kind::Broadcast && ranks > 1 { 1 } else { 2 };
            prop_assert!((1..=topology.blocks).contains(&plan.blocks) && plan.threads <= topology.threads);
            prop_assert!(ranks * plan.tile <= PACKET_THREADS || kind == Kind::Broadcast);
            prop_assert!(match (link, plan.algorithm) {
                (Link::Host, Algorithm::OneShot) => ranks * count <= HOST_STEP_BYTES,
                (Link::Host, Algorithm::Bulk) => rows * slice_bytes <= HOST_STEP_BYTES,
                (Link::Host, _) | (_, Algorithm::Meet) => false,
                (_, Algorithm::OneShot) => slice_bytes >= count && 2 * ranks * slice_bytes <= PACKET_BYTES,
                (_, Algorithm::TwoShot) => ranks * slice_bytes >= count && 4 * ranks * slice_bytes <= PACKET_BYTES,
                (_, Algorithm::Bulk) => plan.slice.is_power_of_two()
                    && rounds * plan.blocks * rows * slice_bytes <= STAGING_BYTES,
            }, "{:?}", plan);
            if (kind, plan.algorithm) == (Kind::AllReduce, Algorithm::Bulk) {
                prop_assert!(topology.cost(call).1 <= 2 * (ranks - 1) * (count / ranks + 128));
            }
            let (chunk, in_packets) = topology.message_chunk(count);
            let room = topology.message_slot() / if in_packets { PACKET_SLOT_DIVISOR } else { 1 };
            prop_assert!((1..=room).contains(&chunk));
        }
    }
}
