//! The selector: from a call, a topology and the caller's memory to an algorithm and a kernel.
//!
//! Ranks may differ in their memory, and must still run the same protocol. So memory decides only
//! between the three algorithms for large calls, which begin alike: the ranks tell each other where
//! their buffers are, and all fall back to [`Algorithm::Staged`] unless each has what it needs.

use std::fmt;

use symwin_hal::host::COLD_BYTES;
use symwin_hal::{Number, Operator};
use symwin_kernels::KernelName;
use symwin_kernels::abi::COLUMN_RANKS;

use super::kind::{Kind, no_data};
use super::signature::Signature;
use super::topology::{Interconnect, Topology};
use super::tuning::SwitchOvers;
use crate::base::{DType, Op};

const KIB: usize = 1 << 10;
const NEVER: usize = usize::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Algorithm {
    /// No data: the ranks only meet and compare signatures.
    Barrier,
    /// Data goes straight to whoever wants it, with its flag: one hop.
    OneShot,
    /// Each rank reduces one slice, with flags in the data: two hops.
    TwoShot,
    /// From buffer to buffer: between windows, or over the network.
    Direct,
    /// From buffer to buffer by the kernel's `process_vm_readv`.
    CrossMemory,
    /// A pipeline through scratch.
    Staged,
    /// Whatever NCCL chooses.
    Nccl,
}

/// Which of this rank's buffers lie in windows.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct InWindow {
    pub input: bool,
    pub output: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Selection {
    pub algorithm: Algorithm,
    /// Where the call is one kernel.
    pub kernel: Option<KernelName>,
}

impl Topology {
    /// The table, unless it is tuned. Its rows for the CPU and for one GPU are measured. Those between GPUs are not:
    /// they keep flags, which double the traffic, to sizes where latency outweighs bandwidth.
    #[inline(always)]
    pub fn switch_overs(self, kind: Kind) -> SwitchOvers {
        use Interconnect::*;
        use Kind::*;
        if let Some(sizes) = self.tuned.and_then(|tuned| tuned[kind as usize]) {
            return sizes;
        }
        let n = self.ranks.max(2);
        let (one_shot, two_shot) = match (self.link, kind, n) {
            // From 16 KiB on, a peer's span is best read where it lies.
            (SharedMemory, AllGather | Gather | Scatter | AllToAll, 2..=3) => (16 * KIB - 1, 0),
            (SharedMemory, ..) => ((32 * KIB) >> n.ilog2(), 0),
            (OneGpu, AllReduce, 3..=4) => (128 * KIB, 512 * KIB),
            (GpuFabric, AllReduce, 3..=4) => (64 * KIB, 512 * KIB),
            (OneGpu | GpuFabric, AllReduce, 5..) => (128 * KIB / n, 256 * KIB),
            (OneGpu | GpuFabric, Broadcast, _) => (1024 * KIB / n, 0),
            (OneGpu, ..) => (2048 * KIB / (n * n), 0),
            (GpuFabric, ..) => (512 * KIB / n, 0),
            // PCIe has a tenth of NVLink's bandwidth, so doubled traffic costs more.
            (Pcie, AllReduce, 3..) => (64 * KIB / n, 128 * KIB),
            (Pcie, ..) => (128 * KIB / n, 0),
            // Here a packet crosses PCIe twice, and so does each look for it.
            (HostMemory, AllReduce, 3..) => (32 * KIB / n, 64 * KIB),
            (HostMemory, ..) => (64 * KIB / n, 0),
            // All ranks' inputs, up to 32 KiB, travel with the handshake.
            (Network, Broadcast, _) => (32 * KIB, 0),
            (Network, ReduceScatter | AllToAll, _) => (32 * KIB / (n * n), 0),
            (Network, ..) => (32 * KIB / n, 0),
            // An all-gather, after which each rank reduces.
            (GpuNetwork(_), AllReduce, _) => (16 * KIB / n, 0),
            (GpuNetwork(_), ..) => (0, 0),
        };
        SwitchOvers { one_shot, two_shot }
    }

    /// The least bytes for NCCL's own algorithms. The bits of its reductions differ, so this is never
    /// tuned.
    #[inline]
    fn least_for_nccl(self, kind: Kind) -> usize {
        use Interconnect::*;
        use Kind::*;
        match (self.link, kind, self.allows_nccl) {
            (GpuNetwork(_), _, true) => 0,
            // NCCL's rings copy nothing, but take a trip for each rank. That pays once a trip is
            // as long as the network's latency.
            (GpuNetwork(_), AllGather, _) => 256 * KIB,
            (GpuNetwork(_), Broadcast, _) => 256 * KIB * self.ranks,
            // On one host NCCL is only ahead where the switch sums, and bandwidth is what counts.
            (GpuFabric, AllReduce, true) => 4096 * KIB,
            _ => NEVER,
        }
    }

    /// `memory` is asked only of a large call.
    #[inline(always)]
    pub fn select(self, call: Signature, memory: impl FnOnce() -> InWindow) -> Selection {
        let (bytes, sizes) = (call.bytes(), self.switch_overs(call.kind));
        let algorithm = match bytes {
            // A rank knows only its own counts, so all take the path that suits any.
            _ if call.kind.is_uneven() => self.for_large(call, memory()),
            0 => Algorithm::Barrier,
            _ if matches!(call.kind, no_data!()) => Algorithm::Barrier,
            _ if bytes >= self.least_for_nccl(call.kind) && self.suits_nccl(call) => {
                Algorithm::Nccl
            }
            _ if bytes <= sizes.one_shot => Algorithm::OneShot,
            _ if bytes <= sizes.two_shot => Algorithm::TwoShot,
            _ => self.for_large(call, memory()),
        };
        Selection { algorithm, kernel: self.kernel(call.kind, algorithm) }
    }

    fn for_large(self, call: Signature, InWindow { input, output }: InWindow) -> Algorithm {
        let is_direct = match self.link {
            Interconnect::SharedMemory => input || output,
            // A direct call begins with no fence, since what earlier kernels wrote in a window is
            // in the L2 where peers look for it. That does not hold for host memory.
            Interconnect::HostMemory => false,
            // Only a move that pushes reads nothing in its peers' windows.
            Interconnect::Pcie => self.pushes(call.kind) && output,
            // The root of a direct reduce would read every rank's input.
            _ if call.kind.reduces() && self.spares_root(call.kind) => false,
            _ if self.is_one_kernel() && call.kind.reduces() && call.kind.is_common() => {
                input && output
            }
            Interconnect::OneGpu | Interconnect::GpuFabric => {
                if self.pushes(call.kind) {
                    output
                } else {
                    input
                }
            }
            Interconnect::Network => true,
            Interconnect::GpuNetwork(_) => call.kind.has_one_receiver(),
        };
        match is_direct {
            true => Algorithm::Direct,
            false if self.prefers_cross_memory(call, call.bytes()) => Algorithm::CrossMemory,
            false => Algorithm::Staged,
        }
    }

    /// Whether no GPU may read a peer's memory. Over PCIe a read is a round trip, and a write is not.
    #[inline]
    pub fn only_writes(self) -> bool {
        self.link == Interconnect::Pcie
    }

    /// Whether a GPU's direct move writes to the outputs, and does not read the inputs.
    #[inline]
    pub fn pushes(self, kind: Kind) -> bool {
        kind.pushes() || self.only_writes() && kind.exchanges() && !kind.is_uneven()
    }

    /// Whether the root of a large call leaves all the work to the others. Its links then carry the
    /// buffer once, where a share of the work would nearly double that.
    #[inline]
    pub fn spares_root(self, kind: Kind) -> bool {
        let is_rooted = kind.broadcasts() || kind.reduces() && kind.is_to_root();
        is_rooted && self.ranks > 2 && self.link.is_peer_access()
    }

    /// Whether a thread of a one-shot takes a whole column. It then polls every peer's slot in each round,
    /// which pays where those are in its own GPU.
    #[inline]
    pub(super) fn reduces_by_column(self, kind: Kind) -> bool {
        let polls_locally = self.link == Interconnect::OneGpu || self.link.is_peer_access();
        let has_room = self.ranks <= COLUMN_RANKS && self.threads > self.lanes;
        kind.reduces() && kind.is_common() && polls_locally && has_room
    }

    #[inline]
    fn kernel(self, kind: Kind, algorithm: Algorithm) -> Option<KernelName> {
        use Algorithm::*;
        if !self.is_one_kernel() {
            return None;
        }
        Some(match algorithm {
            // NCCL's call follows a kernel that compares the signatures.
            Barrier | Nccl => KernelName::Barrier,
            OneShot if self.reduces_by_column(kind) => KernelName::AllReduceOneShot,
            OneShot if kind.reduces() => KernelName::ReduceOneShot,
            OneShot => KernelName::MoveOneShot,
            TwoShot => KernelName::ReduceTwoShot,
            Direct | CrossMemory | Staged if kind.reduces() => KernelName::ReduceBulk,
            Direct | CrossMemory | Staged if kind.is_uneven() => KernelName::MoveUneven,
            Direct | CrossMemory | Staged => KernelName::MoveBulk,
        })
    }

    /// Whether NCCL's result differs from symwin's in nothing but rounding. It has its own ideas of
    /// NaN in `min` and `max`, of an average of integers, and of fp8. A switch only sums floats.
    fn suits_nccl(self, Signature { kind, dtype, op, .. }: Signature) -> bool {
        let number = DType::BY_NCCL_CODE.contains(&dtype).then(|| dtype.number());
        let is_integer = matches!(number, Some(Number::Signed | Number::Unsigned));
        let is_float = matches!(number, Some(Number::Float | Number::Bfloat));
        let spans_hosts = matches!(self.link, Interconnect::GpuNetwork(_));
        match op {
            _ if !kind.reduces() => kind.moves() && !kind.has_one_receiver(),
            Operator::Plain(Op::Sum) => is_float || is_integer && spans_hosts,
            Operator::Plain(Op::Avg) => is_float,
            Operator::Plain(Op::Prod) => (is_float || is_integer) && spans_hosts,
            Operator::Plain(Op::Min | Op::Max) => is_integer && spans_hosts,
            Operator::Plain(_) | Operator::ScaledSum => false,
        }
    }

    /// Whether the kernel's one copy beats two through shared memory, for spans of at most `longest`
    /// bytes. Two copies on two cores are faster where a sender would be idle while memory is read.
    #[inline]
    pub fn prefers_cross_memory(self, call: Signature, longest: usize) -> bool {
        let (least, most) = match call.kind {
            _ if self.goes_past_caches(call) => return false,
            Kind::Reduce | Kind::ReduceScatter if self.ranks != 2 => return false,
            Kind::Reduce | Kind::ReduceScatter if self.cores.distant => (32 * KIB, NEVER),
            Kind::Reduce => (32 * KIB, 256 * KIB),
            Kind::ReduceScatter => (32 * KIB, 512 * KIB),
            Kind::Broadcast | Kind::Gather if self.cores.distant => (16 * KIB, NEVER),
            Kind::Gather => (16 * KIB, COLD_BYTES - 1),
            Kind::AllGather | Kind::Scatter | Kind::AllToAll | Kind::UnevenAllToAll => {
                (16 * KIB, NEVER)
            }
            Kind::AllReduce | Kind::Broadcast | no_data!() => return false,
        };
        self.cores.cross_memory && (least..=most).contains(&longest)
    }

    /// Whether a staged call's pieces go from core to core by way of memory. That takes as long
    /// however far apart the cores are, and pays where the sender has nothing else to do.
    #[inline]
    pub fn goes_past_caches(self, call: Signature) -> bool {
        (call.kind.broadcasts() || call.kind.reduces() && call.kind.is_to_root() && self.ranks == 2)
            && self.cores.stream_well
            && call.bytes() >= 2 * COLD_BYTES
    }

    /// For the fused all-reduce and norm of `bytes`: whether packets may carry it, and if they do,
    /// whether in two hops.
    pub(super) fn norm_packets(self, bytes: usize) -> (bool, bool) {
        let all = self.ranks * bytes;
        (all <= 2048 * KIB, self.ranks > 2 && all > 256 * KIB)
    }
}

impl Algorithm {
    /// Whether it is one of those for large calls, which share their first step and their tiling.
    #[inline]
    pub fn is_bulk(self) -> bool {
        matches!(self, Self::Direct | Self::CrossMemory | Self::Staged)
    }
}

impl fmt::Display for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.algorithm {
            Algorithm::Barrier => "barrier",
            Algorithm::OneShot => "one-shot",
            Algorithm::TwoShot => "two-shot",
            Algorithm::Direct => "direct",
            Algorithm::CrossMemory => "cross-memory",
            Algorithm::Staged => "staged",
            Algorithm::Nccl => "NCCL's own",
        })?;
        self.kernel.map_or(Ok(()), |kernel| write!(f, ", with the kernel {kernel}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::DType;

    const ORDINARY: InWindow = InWindow { input: false, output: false };
    const WINDOWS: InWindow = InWindow { input: true, output: true };

    fn all_reduce(topology: Topology, bytes: usize, memory: InWindow) -> String {
        let call =
            Signature { count: bytes / 4, dtype: DType::F32, ..Signature::of(Kind::AllReduce) };
        topology.select(call, || memory).to_string()
    }

    #[test]
    fn an_all_reduce_changes_its_algorithm_as_it_grows() {
        let gpus =
            Topology { threads: 1024, lanes: 32, ..Topology::new(4, Interconnect::GpuFabric) };
        assert_eq!(all_reduce(gpus, 0, WINDOWS), "barrier, with the kernel barrier");
        assert_eq!(all_reduce(gpus, KIB, WINDOWS), "one-shot, with the kernel all_reduce_one_shot");
        assert_eq!(
            all_reduce(gpus, 256 * KIB, WINDOWS),
            "two-shot, with the kernel reduce_two_shot"
        );
        assert_eq!(all_reduce(gpus, 8192 * KIB, WINDOWS), "direct, with the kernel reduce_bulk");
        assert_eq!(all_reduce(gpus, 8192 * KIB, ORDINARY), "staged, with the kernel reduce_bulk");
        let on_switch = Topology { allows_nccl: true, ..gpus };
        assert!(all_reduce(on_switch, 8192 * KIB, ORDINARY).starts_with("NCCL's own"));
    }

    #[test]
    fn each_kind_of_link_has_a_row_of_its_own() {
        use Interconnect::*;
        for kind in [Kind::AllReduce, Kind::AllGather] {
            let [fabric, pcie, host] = [GpuFabric, Pcie, HostMemory]
                .map(|link| Topology::new(4, link).switch_overs(kind).one_shot);
            assert!(fabric > pcie && pcie > host, "{kind:?}");
        }
    }

    #[test]
    fn ranks_with_different_memory_run_the_same_kernel() {
        use Interconnect::*;
        for link in [SharedMemory, OneGpu, GpuFabric, Pcie, HostMemory, Network, GpuNetwork(2)] {
            for (&kind, bits) in
                Kind::ALL.iter().flat_map(|kind| (0..30).map(move |bits| (kind, bits)))
            {
                let call = Signature { count: 1 << bits, ..Signature::of(kind) };
                let [a, b] = [ORDINARY, WINDOWS]
                    .map(|memory| Topology::new(4, link).select(call, || memory));
                assert!(
                    a == b
                        || a.kernel == b.kernel && a.algorithm.is_bulk() && b.algorithm.is_bulk()
                );
            }
        }
    }
}
