//! Communication between GPUs, and between CPU processes, over *symmetric windows*: memory of
//! which every rank holds a part, and maps everyone else's.
//!
//! ```
//! use symwin::{Comm, Config, Device, Op};
//!
//! // Four ranks in this process. Under a launcher, each process calls `Comm::from_env`.
//! let ranks = Comm::local(4, &Config::new().device(Device::Cpu))?;
//! std::thread::scope(|scope| {
//!     for mut comm in ranks {
//!         scope.spawn(move || {
//!             let mut x = [comm.rank() as f32; 8];
//!             comm.all_reduce(&mut x, Op::Sum).unwrap();
//!             assert_eq!(x, [6.0; 8]);
//!         });
//!     }
//! });
//! # Ok::<(), symwin::Error>(())
//! ```
//!
//! No wait is endless, ranks that disagree get an [`Error`] that names them, and a reduction gives
//! the same bits whatever the device, the size of the message or the kind of memory.
//!
//! [`struct@f16`] and [`bf16`] are those of `half` 2. Items that this documentation hides serve symwin's
//! own crates, and may change in any release.

mod array;
mod batch;
mod blame;
mod bootstrap;
mod call;
mod collective;
mod comm;
mod config;
mod control;
mod cpu;
mod creation;
mod device;
mod device_comm;
mod element;
mod engine;
mod gpu;
mod handle;
mod hosts;
mod job;
mod kernel;
mod layout;
mod lifecycle;
mod memory;
pub mod moe;
mod one_sided;
pub mod peer;
mod plan;
mod reduce_norm;
mod register;
mod rows;
mod shrink;
mod signal;
mod signature;
mod spans;
mod stats;
mod transfer;
mod view;
mod window;

pub use array::Array;
pub use batch::Batch;
pub use bootstrap::UniqueId;
pub use call::{Call, Reduction};
pub use comm::Comm;
pub use config::Config;
pub use control::Control;
#[doc(hidden)]
pub use cpu::interpreter;
pub use creation::Creation;
pub use device::Device;
pub use device_comm::{DeviceComm, Resources};
pub use element::{Element, F8E4M3, F8E5M2};
pub use half::{bf16, f16};
pub use handle::DeviceHandle;
pub use kernel::Kernel;
pub use reduce_norm::RmsNorm;
pub use rows::{rms_norm, softmax};
pub use shrink::Shrunk;
pub use signal::{Signal, Signals};
pub use stats::{MemoryStats, NetworkStats};
pub use symwin_hal::gpu::{Geometry, Stream};
pub use symwin_hal::{DType, Error, Op, Result};
#[doc(inline)]
pub use symwin_msg as msg;
pub use transfer::{Refused, Transfer};
pub use view::{View, ViewMut};
pub use window::{RawWindow, Window};

/// The most ranks of a communicator on several hosts.
pub const MAX_RANKS_ACROSS_HOSTS: usize = hosts::MAX_RANKS;

/// The most ranks of a communicator on one host.
pub const MAX_RANKS: usize = symwin_kernels::abi::MAX_RANKS;

/// Makes an [`Error::InvalidArgument`] from a format string.
macro_rules! invalid {
    ($($text:tt)*) => { $crate::Error::InvalidArgument(format!($($text)*)) };
}
use invalid;

/// Locks a mutex whose contents stay valid when a holder panics.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
