//! The plain data by which a kernel knows a window, a signal or a communicator.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use symwin_kernels::device::{self, Handle};

use crate::job::{Job, JobId};

/// What all windows of one rank of a communicator share. It outlives the communicator with them, so
/// a kernel that is given their handles afterwards finds its waits ended, and nothing unmapped.
pub(crate) struct Anchor {
    pub job: JobId,
    /// The fields that are the same in every handle.
    pub handle: Handle,
    /// Whether a GPU may have commands for other hosts: a kernel has a handle, or the host has put.
    pub may_put: AtomicBool,
    pub watch: Arc<dyn Any + Send + Sync>,
}

impl Anchor {
    /// `owner` keeps what is at the address `watch`.
    pub fn new(job: &Job, watch: u64, owner: Arc<dyn Any + Send + Sync>, atomics: bool) -> Self {
        let handle = Handle {
            watch,
            rank: job.name(job.rank) as u16,
            size: job.whole_size() as u16,
            first_mapped: job.first as u16,
            mapped: job.size as u16,
            version: device::HANDLE_VERSION,
            flags: if atomics { device::HANDLE_ATOMICS } else { 0 },
            ..Handle::default()
        };
        Self { job: job.id, handle, may_put: false.into(), watch: owner }
    }

    /// Gives `handle` to the caller's kernels.
    pub fn hand_out(&self, handle: Handle) -> DeviceHandle {
        self.may_put.store(true, Ordering::Relaxed);
        DeviceHandle(handle)
    }

    pub fn rank(&self) -> usize {
        self.handle.rank.into()
    }

    pub fn size(&self) -> usize {
        self.handle.size.into()
    }

    pub fn mapped(&self) -> std::ops::Range<usize> {
        let first = usize::from(self.handle.first_mapped);
        first..first + usize::from(self.handle.mapped)
    }

    pub fn has_atomics(&self) -> bool {
        self.handle.flags & device::HANDLE_ATOMICS != 0
    }
}

/// A window, signal or communicator as a kernel takes it: the `symwin_handle` of `symwin/handle.h`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct DeviceHandle(pub(crate) Handle);

impl DeviceHandle {
    /// Its size.
    pub const BYTES: usize = size_of::<Handle>();

    /// Its `SYMWIN_HANDLE_VERSION`. A kernel that was compiled for another does nothing with it.
    pub const VERSION: u8 = device::HANDLE_VERSION;

    /// The argument for [`Kernel::launch`](crate::Kernel::launch), or any other way to launch.
    pub fn as_bytes(&self) -> &[u8; Self::BYTES] {
        // SAFETY: a handle is integers with no padding between them.
        unsafe { &*std::ptr::from_ref(self).cast() }
    }
}

impl fmt::Debug for DeviceHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceHandle(rank={}, bytes={})", self.0.rank, self.0.bytes)
    }
}
