//! The GPU driver, loaded at run time.

mod batch;
mod cache;
mod cluster;
pub mod cubin;
mod device;
mod driver;
mod graph;
mod hip;
mod host_nodes;
pub mod jit;
mod jit_exit;
mod memory;
mod module;
pub mod nccl;
pub mod nvml;
mod peer;
mod secondary;
mod stream;
mod sys;
mod vendor;

pub use batch::CopyRange;
pub use cluster::{Geometry, Limits};
pub use device::{Current, Gpu, Properties};
pub use driver::Driver;
pub use graph::{Graph, ReplayOrder};
pub use host_nodes::GraphSnapshot;
pub use memory::{AddressRange, Allocation, Physical, Pinned, Registration, StreamAllocation};
pub use module::Kernel;
pub use peer::{Extent, Link, Unshareable};
pub use secondary::SecondaryContext;
pub use stream::{Event, OwnedStream, Stream};
pub use sys::{
    CUDA_ERROR_DEINITIALIZED, CUDA_ERROR_NOT_FOUND, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED, IpcHandle,
};
pub use vendor::{Architecture, Vendor};
