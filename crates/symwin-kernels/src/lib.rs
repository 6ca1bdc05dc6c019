//! Internal to symwin, with no promise of stability: the GPU sources, embedded as text.
//!
//! `include/symwin` is the device API. `kernels` holds symwin's own kernels, which are written
//! with it, in a folder for each family.

pub mod abi;
pub mod device;
pub mod experts;
mod kernel;
pub mod network;
mod program;
pub mod proxy;
pub mod rows;

pub use kernel::KernelName;
pub use program::Program;

macro_rules! files {
    ($folder:literal: $($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../", $folder, "/", $name)))),*]
    };
}

/// The public headers: the name under which each is included, and its text.
pub const HEADERS: &[(&str, &str)] = files!("include":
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
    "buffer.cuh",
    "call.cuh",
    "collective/barrier.cu",
    "collective/gate.cu",
    "collective/move.cu",
    "collective/reduce.cu",
    "deputy.cuh",
    "fault.cuh",
    "layout.cuh",
    "matrix.cuh",
    "message/transfer.cu",
    "moe/arrivals.cuh",
    "moe/combine.cuh",
    "moe/departures.cuh",
    "moe/dispatch.cuh",
    "moe/experts.cu",
    "moe/remote.cuh",
    "moe/route.cuh",
    "moe/rows.cuh",
    "moe/signal.cuh",
    "moe/slot.cuh",
    "moe/turns.cuh",
    "network/fold.cu",
    "network/nccl.cu",
    "network/nccl.cuh",
    "network/proxy.cu",
    "norm/reduce_norm.cu",
    "norm/rows.cu",
    "one_sided/access.cu",
    "one_sided/inline.cu",
    "packet.cuh",
    "stamp.cuh",
);

/// Every file that a [`Program`] may include.
pub fn files() -> impl Iterator<Item = &'static (&'static str, &'static str)> {
    HEADERS.iter().chain(SOURCES)
}
