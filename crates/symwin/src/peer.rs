//! Peer access between the GPUs of one process, and IPC of memory and events between processes.
//!
//! Communicators and windows need none of this. It is for memory that you allocate yourself.
//!
//! ```no_run
//! use symwin::{Device, peer};
//!
//! let (near, far) = (Device::Cuda(0), Device::Cuda(1));
//! if peer::link(near, far)?.access {
//!     peer::enable_access(near, far)?; // kernels on GPU 0 may now use GPU 1's memory
//! }
//! # Ok::<(), symwin::Error>(())
//! ```

pub use symwin_hal::gpu::Link;
use symwin_hal::gpu::{self, Gpu};

pub use crate::gpu::exporter::Exporter;
pub use crate::gpu::ipc::{Event, EventHandle, IpcHandle, Memory, MemoryHandle, export, open};
use crate::{Device, Error, Result, Stream, View, ViewMut, invalid};

/// The numbers of two different GPUs.
fn pair(device: Device, peer: Device) -> Result<(&'static gpu::Driver, usize, usize)> {
    let ((driver, from), (_, to)) = (device.locate("peer access")?, peer.locate("peer access")?);
    if from == to {
        return Err(invalid!("{device} is not its own peer: it always reaches its own memory"));
    }
    Ok((driver, from, to))
}

/// What the driver says of the way from `device` to the memory of `peer`. It may differ from the
/// way back.
pub fn link(device: Device, peer: Device) -> Result<Link> {
    let (driver, from, to) = pair(device, peer)?;
    driver.link(from, to)
}

/// Lets kernels on `device` use the ordinary allocations of `peer`. It holds in that direction
/// alone, and for the whole process. Doing it twice is no error.
pub fn enable_access(device: Device, peer: Device) -> Result<()> {
    let (driver, from, to) = pair(device, peer)?;
    if !driver.link(from, to)?.access {
        return Err(Error::Unsupported(format!(
            "{device} has no peer access to {peer}; `symwin info` shows which GPUs have, and a \
             peer copy works without it"
        )));
    }
    Gpu::open(from)?.enter_beside_captures()?.set_peer_access(Gpu::open(to)?, true)
}

/// Undoes [`enable_access`], also where another library enabled it. Doing it twice is no error.
pub fn disable_access(device: Device, peer: Device) -> Result<()> {
    let (driver, from, to) = pair(device, peer)?;
    if !driver.link(from, to)?.access {
        return Ok(());
    }
    Gpu::open(from)?.enter_beside_captures()?.set_peer_access(Gpu::open(to)?, false)
}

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
