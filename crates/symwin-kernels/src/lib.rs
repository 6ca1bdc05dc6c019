//! Internal to symwin, with no promise of stability: the GPU sources, embedded as text.
//!
//! `include/symwin` is the device API. `kernels` holds the collectives, which are written with it.

pub mod abi;
pub mod bridge;
pub mod device;
pub mod experts;
pub mod proxy;
pub mod rows;

macro_rules! files {
    ($folder:literal: $($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../", $folder, "/", $name)))),*]
    };
}

/// The public headers: the name under which each is included, and its text.
pub const HEADERS: &[(&str, &str)] = files!("include":
    "symwin.h",
    "symwin/add.cuh",
    "symwin/arch.cuh",
    "symwin/arch/cuda.cuh",
    "symwin/arch/cuda_cluster.cuh",
    "symwin/arch/cuda_device.cuh",
    "symwin/arch/cuda_experts.cuh",
    "symwin/arch/cuda_rows.cuh",
    "symwin/arch/hip.cuh",
    "symwin/arch/hip_cluster.cuh",
    "symwin/arch/hip_device.cuh",
    "symwin/arch/hip_experts.cuh",
    "symwin/arch/hip_rows.cuh",
    "symwin/arch/host.cuh",
    "symwin/arch/host_cluster.cuh",
    "symwin/arch/host_device.cuh",
    "symwin/arch/host_experts.cuh",
    "symwin/arch/host_rows.cuh",
    "symwin/cluster.cuh",
    "symwin/device.cuh",
    "symwin/float.cuh",
    "symwin/handle.h",
    "symwin/proxy.cuh",
    "symwin/reduce.cuh",
    "symwin/signal.cuh",
    "symwin/team.cuh",
    "symwin/types.cuh",
    "symwin/watch.cuh",
    "symwin/window.cuh",
);

const SOURCES: &[(&str, &str)] = files!("kernels":
    "barrier.cu",
    "bridge.cu",
    "bridge.cuh",
    "buffer.cuh",
    "call.cuh",
    "experts.cu",
    "experts_arrivals.cuh",
    "experts_combine.cuh",
    "experts_departures.cuh",
    "experts_dispatch.cuh",
    "experts_far.cuh",
    "experts_route.cuh",
    "experts_rows.cuh",
    "experts_signal.cuh",
    "experts_slot.cuh",
    "fault.cuh",
    "fold.cu",
    "inline.cu",
    "layout.cuh",
    "matrix.cuh",
    "move.cu",
    "one_sided.cu",
    "packet.cuh",
    "proxy.cu",
    "reduce.cu",
    "reduce_norm.cu",
    "rows.cu",
    "transfer.cu",
);

/// Every file that a [`Program`] may include.
pub fn files() -> impl Iterator<Item = &'static (&'static str, &'static str)> {
    HEADERS.iter().chain(SOURCES)
}

/// One source file with its parameters fixed: the unit that is compiled, cached and loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Program {
    /// The calls that move no data.
    Barrier,
    /// Broadcast, gather, scatter, all-gather and all-to-all.
    Move,
    /// All-to-all with uneven counts.
    UnevenMove,
    /// Sends and receives.
    Transfer,
    /// Puts, gets and signals from the host.
    OneSided,
    /// The same on several hosts.
    Proxy,
    /// What comes before and after NCCL's calls.
    Bridge,
    /// Reductions of what NCCL has brought.
    Fold {
        /// A type of `symwin/types.cuh`.
        element: &'static str,
        /// A member of `sw::Op`.
        op: &'static str,
        /// The number of ranks.
        ranks: usize,
        /// The ranks of each subtree that is reduced first.
        group: usize,
    },
    /// All-reduce, residual add and RMSNorm in one.
    ReduceNorm {
        /// A type of `symwin/types.cuh`.
        element: &'static str,
        /// The number of ranks.
        ranks: usize,
    },
    /// Routing, dispatch and combine.
    Experts {
        /// A type of `symwin/types.cuh`.
        element: &'static str,
    },
    /// The same on several hosts.
    FarExperts {
        /// A type of `symwin/types.cuh`.
        element: &'static str,
    },
    /// Softmax and RMSNorm.
    Rows {
        /// A type of `symwin/types.cuh`.
        element: &'static str,
    },
    /// All-reduce, reduce and reduce-scatter.
    Reduce {
        /// A type of `symwin/types.cuh`.
        element: &'static str,
        /// A member of `sw::Op`.
        op: &'static str,
        /// The number of ranks.
        ranks: usize,
    },
}

impl Program {
    /// The programs that have no parameters.
    pub const FIXED: [Self; 7] = [
        Self::Barrier,
        Self::Move,
        Self::UnevenMove,
        Self::Transfer,
        Self::OneSided,
        Self::Proxy,
        Self::Bridge,
    ];

    /// Programs that have every kernel between them, for checks that must cover all.
    pub fn samples() -> impl Iterator<Item = Self> {
        Self::FIXED.into_iter().chain([
            Self::Reduce { element: "f8e4m3", op: "avg", ranks: 2 },
            Self::Reduce { element: "i64", op: "prod", ranks: 2 },
            Self::ReduceNorm { element: "bf16", ranks: 2 },
            Self::Rows { element: "f16" },
            Self::Fold { element: "bf16", op: "scaled_sum", ranks: 4, group: 2 },
            Self::Experts { element: "bf16" },
            Self::FarExperts { element: "f32" },
        ])
    }

    /// The kernels that it defines.
    pub fn kernels(self) -> &'static [&'static str] {
        match self {
            Self::Barrier => &["barrier", "announce"],
            Self::ReduceNorm { .. } => rows::NORM_KERNELS,
            Self::Rows { .. } => rows::KERNELS,
            Self::Experts { .. } => experts::KERNELS,
            Self::FarExperts { .. } => experts::FAR_KERNELS,
            Self::OneSided => device::KERNELS,
            Self::Proxy => proxy::KERNELS,
            Self::Bridge => bridge::KERNELS,
            Self::Fold { .. } => bridge::FOLD_KERNELS,
            Self::Move => &["move_one_shot", "move_bulk"],
            Self::UnevenMove => &["move_uneven"],
            Self::Transfer => &["transfer_2", "transfer_16", "transfer_128"],
            Self::Reduce { .. } => &["reduce_one_shot", "reduce_bulk", "reduce_two_shot"],
        }
    }

    /// The text to compile, which includes the rest from [`files`].
    pub fn source(self) -> String {
        let body = match self {
            Self::Barrier => "#include \"barrier.cu\"\n".into(),
            Self::ReduceNorm { element, ranks } => rows::norm_source(element, ranks),
            Self::Experts { element } => experts::source(element),
            Self::FarExperts { element } => format!("#define SW_FAR\n{}", experts::source(element)),
            Self::Rows { element } => rows::source(element),
            Self::OneSided => device::source(),
            Self::Proxy => proxy::source(),
            Self::Bridge => bridge::source(),
            Self::Fold { element, op, ranks, group } => {
                bridge::fold_source(element, op, ranks, group)
            }
            Self::Move => "#include \"move.cu\"\n".into(),
            Self::UnevenMove => "#define SW_UNEVEN\n#include \"move.cu\"\n".into(),
            Self::Transfer => "#include \"transfer.cu\"\n".into(),
            Self::Reduce { element, op, ranks } => format!(
                "#define SW_TYPE {element}\n#define SW_OP {op}\n#define SW_RANKS {ranks}\n\
                 #include \"reduce.cu\"\n"
            ),
        };
        format!("#define SW_FLAT_BLOCKS\n{body}{}", abi::assertions())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_samples_have_every_source_and_kernel() {
        let sources: String = Program::samples().map(Program::source).collect();
        let kernels: Vec<_> = Program::samples().flat_map(Program::kernels).collect();
        // `inline.cu` is no program: it is cut into PTX for other languages.
        let is_program = |name: &str| name.ends_with(".cu") && name != "inline.cu";
        for (name, text) in SOURCES.iter().filter(|(name, _)| is_program(name)) {
            assert!(sources.contains(&format!("\"{name}\"")), "add {name} to Program::samples");
            for line in text.lines().filter_map(|line| line.strip_prefix("SW_KERNEL(")) {
                let kernel = line.split(',').next().unwrap();
                assert!(kernels.contains(&&kernel), "add {kernel} to Program::samples");
            }
        }
    }
}
