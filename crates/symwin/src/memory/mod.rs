//! Symmetric memory: allocating it on the host, finding the window that a buffer lies in, and the
//! handles by which kernels and other hosts reach it.

mod counter;
mod directory;
mod exposed;
mod handle;
pub(crate) mod host;
mod packed;
mod pinned;
mod symmetric;
mod windows;

pub(crate) use self::counter::{add_count, count_at, has_reached};
pub(crate) use self::directory::{Directory, Offer, SLOTS};
pub(crate) use self::exposed::{ExposedPart, ExposedWindows, WindowLease};
pub use self::handle::DeviceHandle;
pub(crate) use self::handle::{HandleSource, refuse_kernel_argument};
pub(crate) use self::packed::{Packed, for_each_run};
pub(crate) use self::pinned::PinnedParts;
pub(crate) use self::symmetric::{Symmetric, WindowMemory};
pub(crate) use self::windows::{ALIGNMENT, MAX_WINDOW_BYTES, Windows};
