//! Internal to symwin, with no promise of stability: the GPU sources, embedded as text.
//!
//! `include/symwin` is the device API. `kernels` holds the collectives, which are written with it.

pub mod abi;

macro_rules! files {
    ($folder:literal: $($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../", $folder, "/", $name)))),*]
    };
}

/// The public headers: the name under which each is included, and its text.
pub const HEADERS: &[(&str, &str)] = files!("include":
    "symwin/arch.cuh",
    "symwin/arch/cuda.cuh",
    "symwin/arch/host.cuh",
    "symwin/float.cuh",
    "symwin/reduce.cuh",
    "symwin/team.cuh",
    "symwin/types.cuh",
);

const SOURCES: &[(&str, &str)] = files!("kernels":
    "all_reduce.cu",
    "barrier.cu",
    "buffer.cuh",
    "call.cuh",
    "fault.cuh",
    "layout.cuh",
    "packet.cuh",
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
    /// All-reduce.
    AllReduce {
        /// A type of `symwin/types.cuh`.
        element: &'static str,
        /// A member of `sw::Op`.
        op: &'static str,
        /// The number of ranks.
        ranks: usize,
    },
}

impl Program {
    /// The kernels that it defines.
    pub fn kernels(self) -> &'static [&'static str] {
        match self {
            Self::Barrier => &["barrier", "announce"],
            Self::AllReduce { .. } => {
                &["all_reduce_one_shot", "all_reduce_two_shot", "all_reduce_bulk"]
            }
        }
    }

    /// The text to compile, which includes the rest from [`files`].
    pub fn source(self) -> String {
        let body = match self {
            Self::Barrier => "#include \"barrier.cu\"\n".into(),
            Self::AllReduce { element, op, ranks } => format!(
                "#define SW_TYPE {element}\n#define SW_OP {op}\n#define SW_RANKS {ranks}\n\
                 #include \"all_reduce.cu\"\n"
            ),
        };
        body + &abi::assertions()
    }
}
