//! One GPU, as this process uses it.
//!
//! A [`GpuContext`] is shared by all communicators on the device: it has the loaded modules, the
//! watcher thread, the share of the SMs, and the memory that waits to be freed. A [`GpuRank`] is one
//! rank's part: its scratch, its status page, and the queue that keeps its kernels in order.

mod allocator;
mod collective;
mod context;
mod exporter;
mod exports;
mod first_use;
mod gate;
mod hold;
pub(crate) mod ipc;
mod marks;
mod modules;
mod parameters;
mod peer_access;
mod profile;
mod queue;
mod rank;
mod reduce_norm;
mod registrar;
mod rows;
mod shared_allocations;
mod siblings;
mod stamps;
mod standby;
mod status;
mod watch;
mod watcher;

pub(crate) use self::allocator::MappingError;
pub(crate) use self::context::{Deferred, GpuContext, Timeline, Traffic};
pub use self::exporter::Exporter;
pub(crate) use self::gate::Admission;
pub(crate) use self::modules::Module;
pub(crate) use self::parameters::{matrix, misfit, strided_layout};
pub(crate) use self::peer_access::PeerAccess;
pub use self::peer_access::{disable_access, enable_access, link};
pub(crate) use self::profile::{GpuProfile, sharing};
pub(crate) use self::rank::GpuRank;
pub(crate) use self::rows::{Norm, normalize_rows};
pub use self::shared_allocations::{SharedAllocation, share};
pub(crate) use self::stamps::Stamps;
pub(crate) use self::standby::{PATIENCE, Standby};
pub(crate) use self::status::{KernelStatus, relayed_fault};
pub(crate) use self::watch::ProxyWaits;
