//! What the selector knows of a communicator. It is the same on every rank.

use super::tuning::TunedSizes;

/// What joins the ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Interconnect {
    /// CPU ranks of one host.
    SharedMemory,
    /// All ranks are on one GPU.
    OneGpu,
    /// GPUs that map each other over NVLink, or over links whose kind is unknown.
    GpuFabric,
    /// GPUs that map each other, some of them over PCIe.
    Pcie,
    /// GPUs of one host that all map its memory, and not each other's.
    HostMemory,
    /// CPU ranks of several hosts.
    Network,
    /// Several hosts with this many GPU ranks each.
    GpuNetwork(usize),
}

impl Interconnect {
    /// Whether different GPUs reach each other's memory.
    pub fn is_peer_access(self) -> bool {
        matches!(self, Self::GpuFabric | Self::Pcie)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::SharedMemory => "shared_memory",
            Self::OneGpu => "one_gpu",
            Self::GpuFabric => "gpu_fabric",
            Self::Pcie => "pcie",
            Self::HostMemory => "host_memory",
            Self::Network | Self::GpuNetwork(_) => "network",
        }
    }
}

/// How the cores of a host are best used.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cores {
    /// Whether ranks may read each other's ordinary memory, with `process_vm_readv`.
    pub cross_memory: bool,
    /// Whether two cores may share no cache, as on AMD's processors.
    pub distant: bool,
    /// Whether stores that bypass the caches are fast.
    pub stream_well: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Topology {
    pub ranks: usize,
    pub link: Interconnect,
    /// The most blocks of a launch, all of which must be resident at once.
    pub blocks: usize,
    /// Whether a rank has set `max_sms`, so that two launches side by side must fit in those too.
    pub is_capped: bool,
    /// The most threads of a block, and those of a warp.
    pub threads: usize,
    pub lanes: usize,
    pub cores: Cores,
    /// Whether NCCL is loaded and may reduce in its own order, as `reproducible=False` allows.
    pub allows_nccl: bool,
    /// The sizes that `symwin tune` has measured.
    pub tuned: Option<&'static TunedSizes>,
}

impl Topology {
    /// With one block of one thread, as a CPU rank is.
    pub fn new(ranks: usize, link: Interconnect) -> Self {
        let (cores, is_capped, allows_nccl) = Default::default();
        let (blocks, threads, lanes) = (1, 1, 1);
        Self { ranks, link, blocks, is_capped, threads, lanes, cores, allows_nccl, tuned: None }
    }

    /// Whether the ranks are GPUs that map the same memory, so that a call is one kernel.
    #[inline]
    pub fn is_one_kernel(self) -> bool {
        use Interconnect::*;
        matches!(self.link, OneGpu | GpuFabric | Pcie | HostMemory)
    }
}
