//! The driver's own IPC: 64-byte handles of allocations and events.
//!
//! A handle names a whole allocation, and the driver will not open it in the process that made it.
//! So this keeps the handles that the process has made, to answer those itself, and the ones that
//! it has opened, so that views of one allocation share a mapping.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use symwin_hal::gpu::{self, Current, Extent, Gpu, Unshareable};

use super::context::{Deferred, GpuContext};
use super::exporter::Exporter;
use super::peer_access::enable_access;
use crate::base::{DType, Device, Error, Result, Stream, View, ViewMut, invalid};

/// The driver's name for an allocation or an event, the same as any other library's: send its
/// bytes to a process on the same host.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct IpcHandle([u8; Self::BYTES]);

impl IpcHandle {
    /// Its size.
    pub const BYTES: usize = 64;

    /// Reads what [`as_bytes`](Self::as_bytes) gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let refuse = |_| invalid!("an IPC handle is {} bytes, not {}", Self::BYTES, bytes.len());
        bytes.try_into().map(Self).map_err(refuse)
    }

    /// Its bytes, of which some are zero.
    pub fn as_bytes(&self) -> &[u8; Self::BYTES] {
        &self.0
    }
}

impl fmt::Debug for IpcHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "IpcHandle({:02x?}…)", &self.0[..8])
    }
}

/// A range of an allocation, from [`export`] or from another library.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MemoryHandle {
    /// The whole allocation.
    pub allocation: IpcHandle,
    /// Where the range begins in it.
    pub offset_bytes: usize,
    /// The length of the range.
    pub bytes: usize,
    /// Without it, only the driver can tell that the exporter has gone, and it may not.
    pub exporter: Option<Exporter>,
}

/// An event, from [`Event::handle`] or from another library.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EventHandle {
    /// The event.
    pub event: IpcHandle,
    /// As in a [`MemoryHandle`].
    pub exporter: Option<Exporter>,
}

/// The last handle made for each address, and the GPU and allocation that it is of.
static EXPORTED: Mutex<BTreeMap<u64, (IpcHandle, Device, Extent)>> = Mutex::new(BTreeMap::new());
/// For a handle and a GPU: where it is mapped, and for how many views.
static OPENED: Mutex<BTreeMap<(IpcHandle, usize), (u64, usize)>> = Mutex::new(BTreeMap::new());

/// A handle by which other processes can [`open`] a contiguous buffer on a GPU. It gives them the
/// whole allocation that the buffer is a part of.
pub fn export<'a>(buffer: impl Into<View<'a>>) -> Result<MemoryHandle> {
    let view = buffer.into();
    if view.is_empty() || !view.layout.is_contiguous() {
        return Err(invalid!("only a contiguous buffer that is not empty can be exported"));
    }
    let current = view.device().open("an IPC handle")?.enter_beside_captures()?;
    let (address, mut exported) = (view.address as u64, EXPORTED.lock());
    let mut export = || {
        let extent = current.extent_of(address)?;
        let allocation = match exported.get(&extent.base) {
            Some(&(handle, _, known)) if known == extent => handle,
            _ => IpcHandle(current.export_memory(extent.base)?.0),
        };
        exported.insert(extent.base, (allocation, view.device(), extent));
        let offset_bytes = (address - extent.base) as usize;
        Ok(MemoryHandle {
            allocation,
            offset_bytes,
            bytes: view.bytes(),
            exporter: Exporter::own(),
        })
    };
    export().map_err(|error| current.unshareable(address).map_or(error, refuse_export))
}

fn refuse_export(kind: Unshareable) -> Error {
    let kind = match kind {
        Unshareable::Managed => "is managed memory",
        Unshareable::Pooled => "comes from the stream-ordered allocator (cudaMallocAsync)",
        Unshareable::Mapped => {
            "is mapped virtual memory, as windows and torch's expandable_segments are"
        }
    };
    Error::Unsupported(format!(
        "the buffer {kind}, and so has no IPC handle; allocate it with cudaMalloc, as the default \
         allocators of torch and CuPy do, or share a window instead"
    ))
}

/// The driver's error does not say why it cannot open a handle.
fn explain_open(mut error: Error) -> Error {
    const NO_PEER_ACCESS: i64 = symwin_hal::gpu::CUDA_ERROR_PEER_ACCESS_UNSUPPORTED as i64;
    if let Error::Native { code, text, .. } = &mut error {
        *text += match *code {
            NO_PEER_ACCESS => "; open the handle on its own GPU, or on one with peer access to it",
            _ => {
                "; either its exporter has gone or has freed it, or the bytes are not such a \
                 handle from this host"
            }
        };
    }
    error
}

/// One view's share of a mapping.
pub(super) struct IpcLease {
    gpu: &'static Gpu,
    handle: IpcHandle,
    pub base: u64,
}

impl IpcLease {
    pub fn new(
        gpu: &'static Gpu,
        current: &Current,
        gpu::IpcHandle(bytes): gpu::IpcHandle,
    ) -> Result<Self> {
        let handle = IpcHandle(bytes);
        let (key, mut opened) = ((handle, gpu.ordinal), OPENED.lock());
        let (base, views) = match opened.get(&key) {
            Some(&known) => known,
            None => (current.open_memory(gpu::IpcHandle(bytes)).map_err(explain_open)?, 0),
        };
        opened.insert(key, (base, views + 1));
        Ok(Self { gpu, handle, base })
    }
}

impl Drop for IpcLease {
    fn drop(&mut self) {
        let (key, mut opened) = ((self.handle, self.gpu.ordinal), OPENED.lock());
        match opened.remove(&key) {
            Some((base, views @ 2..)) => drop(opened.insert(key, (base, views - 1))),
            // SAFETY: this was the last view, and its holder drops it only after the work that uses it.
            _ => unsafe { self.gpu.close_memory(self.base) },
        }
    }
}

/// Maps exported memory on `device`, as elements of `dtype`. If it lives on another GPU, peer
/// access is enabled as needed. In the process that exported it, the result is an alias.
///
/// # Safety
/// The exporter keeps the memory until the result is dropped, and does not use it while a call
/// here writes it, or write it while one reads it.
pub unsafe fn open(handle: &MemoryHandle, dtype: DType, device: Device) -> Result<Memory> {
    let &MemoryHandle { allocation, offset_bytes, bytes, exporter } = handle;
    exporter.map_or(Ok(()), Exporter::check)?;
    if !bytes.is_multiple_of(dtype.size()) {
        return Err(invalid!("{bytes} bytes are not a whole number of {dtype}"));
    }
    let gpu = device.open("an IPC handle")?;
    let current = gpu.enter_beside_captures()?;
    let own = EXPORTED.lock().values().find(|(handle, ..)| *handle == allocation).copied();
    let (extent, lease) = match own {
        Some((_, _, extent)) if current.extent_of(extent.base) != Ok(extent) => {
            return Err(invalid!("this process exported that memory, and has since freed it"));
        }
        Some((_, home, extent)) if home == device => (extent, None),
        Some((_, home, extent)) => (enable_access(device, home).map(|()| extent)?, None),
        None => {
            let lease =
                Deferred::new(gpu, IpcLease::new(gpu, &current, gpu::IpcHandle(allocation.0))?);
            (current.extent_of(lease.base)?, Some(lease))
        }
    };
    if offset_bytes.checked_add(bytes).is_none_or(|end| end > extent.bytes) {
        return Err(invalid!(
            "{bytes} bytes at offset {offset_bytes} are not within the allocation, which has {}",
            extent.bytes
        ));
    }
    let data = std::ptr::with_exposed_provenance(extent.base as usize + offset_bytes);
    // SAFETY: the range is mapped while the lease lives, and the caller vouches for the exporter.
    let view = unsafe { View::from_raw_parts(data, bytes / dtype.size(), dtype, device) };
    Ok(Memory { view, lease, context: GpuContext::of(gpu) })
}

/// Memory from [`open`]. Dropping it waits for the GPU's queued work, and unmaps the allocation
/// if no other view has it. While a collective is in flight that is left to the next such drop,
/// window or close.
pub struct Memory {
    view: View<'static>,
    lease: Option<Deferred<IpcLease>>,
    context: &'static GpuContext,
}

impl Memory {
    /// Its elements.
    pub fn view(&self) -> View<'_> {
        self.view.clone()
    }

    /// Its elements, to write.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut(self.view())
    }

    /// What keeps it mapped. Dropping that never waits.
    pub(crate) fn into_lease(mut self) -> Box<dyn std::any::Any + Send + Sync> {
        Box::new(self.lease.take())
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.lease.take().is_some() && gpu::Driver::get().is_ok() {
            self.context.collect_garbage();
        }
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (count, dtype, device) = (self.view.len(), self.view.dtype(), self.view.device());
        write!(f, "Memory(count={count}, dtype={dtype}, device={device})")
    }
}

/// The events of this process whose handles it has given out.
static SHARED: Mutex<BTreeMap<IpcHandle, Weak<Shared>>> = Mutex::new(BTreeMap::new());

struct Shared {
    event: gpu::Event,
    handle: OnceLock<EventHandle>,
}

/// A point in a stream's work, which streams of other processes can wait for. It counts as reached
/// until it is first recorded. Clones are the same event.
#[derive(Clone)]
pub struct Event {
    shared: Arc<Shared>,
    device: Device,
}

impl Event {
    /// Makes an event for the streams of `device`.
    pub fn new(device: Device) -> Result<Self> {
        let event = gpu::Event::shareable(&device.open("an event")?.enter_beside_captures()?)?;
        Ok(Self { shared: Arc::new(Shared { event, handle: OnceLock::new() }), device })
    }

    /// The event that `handle` names, for the streams of `device`. Its maker must keep it meanwhile.
    pub fn open(handle: &EventHandle, device: Device) -> Result<Self> {
        handle.exporter.map_or(Ok(()), Exporter::check)?;
        let current = device.open("an event")?.enter_beside_captures()?;
        let own = SHARED.lock().get(&handle.event).and_then(Weak::upgrade);
        let shared = match own {
            Some(shared) => shared,
            None => {
                let event = gpu::Event::open(&current, gpu::IpcHandle(handle.event.0))
                    .map_err(explain_open)?;
                Arc::new(Shared { event, handle: (*handle).into() })
            }
        };
        Ok(Self { shared, device })
    }

    fn enter(&self) -> Result<Current> {
        self.device.open("an event")?.enter_beside_captures()
    }

    /// The handle by which other processes [`open`](Self::open) it.
    pub fn handle(&self) -> Result<EventHandle> {
        let mut all = SHARED.lock();
        if let Some(&handle) = self.shared.handle.get() {
            return Ok(handle);
        }
        let event = IpcHandle(self.shared.event.export(&self.enter()?)?.0);
        all.retain(|_, event| event.strong_count() > 0);
        all.insert(event, Arc::downgrade(&self.shared));
        Ok(*self.shared.handle.get_or_init(|| EventHandle { event, exporter: Exporter::own() }))
    }

    /// The GPU whose streams it is for.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Moves the event to the present end of `stream`.
    pub fn record(&self, stream: Stream) -> Result<()> {
        self.shared.event.record(&self.enter()?, stream)
    }

    /// Makes later work on `stream` wait for the last [`record`](Self::record) so far, in any
    /// process. The driver has no time limit for this, as it has none for any of its events.
    pub fn wait(&self, stream: Stream) -> Result<()> {
        self.shared.event.precede(&self.enter()?, stream)
    }

    /// Whether the work before the last [`record`](Self::record) has finished.
    pub fn is_reached(&self) -> Result<bool> {
        self.shared.event.is_reached(&self.enter()?)
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Event(device={})", self.device)
    }
}
