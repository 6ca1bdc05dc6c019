//! Peer access between the GPUs of one process, and IPC of memory and events between processes.
//!
//! Communicators and windows need none of this. It is for memory that you allocate yourself.
//!
//! ```no_run
//! use symwin::{Device, peer};
//!
//! let (first, second) = (Device::Cuda(0), Device::Cuda(1));
//! if peer::link(first, second)?.access {
//!     peer::enable_access(first, second)?; // kernels on GPU 0 may now use GPU 1's memory
//! }
//! # Ok::<(), symwin::Error>(())
//! ```

pub use symwin_hal::gpu::Link;
use symwin_hal::gpu::{self, Gpu};

pub use crate::gpu::ipc::{Event, EventHandle, IpcHandle, Memory, MemoryHandle, export, open};
pub use crate::gpu::{Exporter, SharedAllocation, disable_access, enable_access, link, share};

use crate::base::{Result, Stream, View, ViewMut};

/// Queues a copy between contiguous buffers on any two GPUs of this process, or on one. Without
/// peer access the driver takes it through the host.
///
/// Each buffer comes with a stream of its GPU. The copy follows the work so far on both, and
/// precedes their later work.
pub fn copy<'a, 'b>(
    (from, from_stream): (impl Into<View<'a>>, Stream),
    (to, to_stream): (impl Into<ViewMut<'b>>, Stream),
) -> Result<()> {
    let (from, ViewMut(to)) = (from.into(), to.into());
    from.check_copy_to(&to)?;
    if from.is_empty() {
        return Ok(());
    }
    let (source, target) = (from.device().open("a peer copy")?, to.device().open("a peer copy")?);
    let order = |(early, first): (&'static Gpu, Stream), (late, then): (&'static Gpu, Stream)| {
        if (early.ordinal, first) == (late.ordinal, then) {
            return Ok(());
        }
        let current = early.enter()?;
        let event = gpu::Event::new(&current)?;
        event.record(&current, first)?;
        event.precede(&late.enter()?, then)
    };
    order((source, from_stream), (target, to_stream))?;
    // SAFETY: the views vouch for their memory until their streams have run the call.
    unsafe { target.enter()?.copy(from.address as u64, to.address as u64, to.bytes(), to_stream) }?;
    order((target, to_stream), (source, from_stream))
}
