//! The units in which kernels are compiled.

use crate::{KernelName, abi, device, experts, network, proxy, rows};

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
    Nccl,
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
    MultinodeExperts {
        /// A type of `symwin/types.cuh`.
        element: &'static str,
    },
    /// Either of those, for GPUs that write to each other's inboxes and read no peer's memory.
    InboxExperts {
        /// A type of `symwin/types.cuh`.
        element: &'static str,
        /// Whether it is for several hosts.
        multinode: bool,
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
        Self::Nccl,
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
            Self::MultinodeExperts { element: "f32" },
        ])
    }

    /// The kernels that it defines.
    pub fn kernels(self) -> &'static [KernelName] {
        use KernelName::*;
        match self {
            Self::Barrier => &[Barrier, Announce, Gate, ReadClock],
            Self::Reduce { .. } => &[AllReduceOneShot, ReduceOneShot, ReduceTwoShot, ReduceBulk],
            Self::Move => &[MoveOneShot, MoveBulk],
            Self::UnevenMove => &[MoveUneven],
            Self::Transfer => &[Transfer2, Transfer16, Transfer128, TransferList, WriteList],
            Self::ReduceNorm { .. } => &[NormOneShot, NormTwoShot, NormStaged, NormAny],
            Self::Rows { .. } => &[SoftmaxAligned, SoftmaxAny, RmsNormAligned, RmsNormAny],
            Self::Experts { .. } => {
                &[Route, AwaitExperts, Dispatch, Combine, DispatchLean, CombineLean]
            }
            Self::MultinodeExperts { .. } | Self::InboxExperts { multinode: true, .. } => {
                &[Route, AwaitExperts, Dispatch, Combine, SendRemote]
            }
            Self::InboxExperts { .. } => &[Route, AwaitExperts, Dispatch, Combine],
            Self::OneSided => &[Put, Get, SignalAdd, SignalWait, SignalWaitUntil, SignalReset],
            Self::Proxy => &[
                Put,
                Get,
                SignalAdd,
                SignalWait,
                SignalWaitUntil,
                SignalReset,
                PutRemote,
                GetRemote,
                Settle,
                Meet,
                Deliver,
            ],
            Self::Nccl => &[NcclBegin, NcclGate, NcclNote, NcclEnd, NcclPack, NcclUnpack],
            Self::Fold { .. } => &[FoldWhole, FoldGroup, FoldAcross],
        }
    }

    /// The same, by their symbols.
    pub fn symbols(self) -> Vec<&'static str> {
        self.kernels().iter().map(|kernel| kernel.symbol()).collect()
    }

    /// The text to compile, which includes the rest from [`files`](crate::files).
    pub fn source(self) -> String {
        let body = match self {
            Self::Barrier => {
                "#include \"collective/barrier.cu\"\n#include \"collective/gate.cu\"\n".into()
            }
            Self::ReduceNorm { element, ranks } => rows::norm_source(element, ranks),
            Self::Experts { element } => experts::source(element),
            Self::MultinodeExperts { element } => {
                format!("#define SW_MULTINODE\n{}", experts::source(element))
            }
            Self::InboxExperts { element, multinode } => {
                let hosts = if multinode { "#define SW_MULTINODE\n" } else { "" };
                format!("#define SW_INBOXES\n{hosts}{}", experts::source(element))
            }
            Self::Rows { element } => rows::source(element),
            Self::OneSided => device::source(),
            Self::Proxy => proxy::source(),
            Self::Nccl => network::source(),
            Self::Fold { element, op, ranks, group } => {
                network::fold_source(element, op, ranks, group)
            }
            Self::Move => "#include \"collective/move.cu\"\n".into(),
            Self::UnevenMove => "#define SW_UNEVEN\n#include \"collective/move.cu\"\n".into(),
            Self::Transfer => "#include \"message/transfer.cu\"\n".into(),
            Self::Reduce { element, op, ranks } => format!(
                "#define SW_TYPE {element}\n#define SW_OP {op}\n#define SW_RANKS {ranks}\n\
                 #include \"collective/reduce.cu\"\n"
            ),
        };
        format!("#define SW_FLAT_BLOCKS\n{body}{}", abi::assertions())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SOURCES;

    #[test]
    fn the_samples_have_every_source_and_kernel() {
        let sources: String = Program::samples().map(Program::source).collect();
        let kernels: Vec<_> = Program::samples().flat_map(Program::symbols).collect();
        // `one_sided/inline.cu` is no program: it is cut into PTX for other languages.
        let is_program = |name: &str| name.ends_with(".cu") && name != "one_sided/inline.cu";
        for (name, text) in SOURCES.iter().filter(|(name, _)| is_program(name)) {
            assert!(sources.contains(&format!("\"{name}\"")), "add {name} to Program::samples");
            for line in text.lines().filter_map(|line| line.strip_prefix("SW_KERNEL(")) {
                let kernel = line.split(',').next().unwrap();
                assert!(kernels.contains(&kernel), "add {kernel} to Program::samples");
            }
        }
    }
}
