//! Device memory. Dropping frees at once, so the owner must know that no kernel still uses it.

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use super::device::{Current, Gpu};
use super::driver::call;
use super::stream::Stream;
use super::sys::*;
use crate::host::memory::Mapping;
use crate::{Error, Result};

const FILE_DESCRIPTOR: c_int = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

impl Gpu {
    fn location(&self) -> CUmemLocation {
        CUmemLocation { r#type: CU_MEM_LOCATION_TYPE_DEVICE, id: self.device }
    }

    fn shareable(&self) -> CUmemAllocationProp {
        CUmemAllocationProp {
            r#type: CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: FILE_DESCRIPTOR,
            location: self.location(),
            // The second is `gpuDirectRDMACapable`.
            allocFlags: [0, self.properties.rdma.into(), 0, 0, 0, 0, 0, 0],
            ..Default::default()
        }
    }
}

impl Current {
    /// What the size of a [`Physical`] must be a multiple of.
    pub fn granularity(&self) -> Result<usize> {
        let (of, which) = (self.gpu.shareable(), CU_MEM_ALLOC_GRANULARITY_MINIMUM);
        // SAFETY: both pointers are to locals.
        unsafe { call!(self.gpu.driver, cuMemGetAllocationGranularity(=> out, &of, which)) }
    }

    /// The error for `bytes` that cannot be had.
    pub fn shortage(&self, bytes: usize) -> Error {
        let (gpu, free) = (self.gpu, self.free_bytes().unwrap_or(0));
        Error::InvalidArgument(format!(
            "{bytes} bytes do not fit in the memory of {gpu}, which has {free} bytes free"
        ))
    }

    fn explain_shortage(&self, bytes: usize, error: Error) -> Error {
        let exhausted =
            matches!(error, Error::Native { code, .. } if code == CUDA_ERROR_OUT_OF_MEMORY.into());
        if exhausted || bytes > self.gpu.properties.memory_bytes {
            self.shortage(bytes)
        } else {
            error
        }
    }
}

/// Ordinary device memory.
pub struct Allocation {
    gpu: &'static Gpu,
    address: u64,
}

impl Allocation {
    /// Allocates `bytes`, uninitialised.
    pub fn new(current: &Current, bytes: usize) -> Result<Self> {
        // SAFETY: the output is a local.
        let address = unsafe { call!(current.gpu.driver, cuMemAlloc_v2(=> out, bytes.max(1))) };
        Ok(Self {
            gpu: current.gpu,
            address: address.map_err(|e| current.explain_shortage(bytes, e))?,
        })
    }

    /// The first byte.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: this owns the allocation.
        self.gpu.release(|driver| unsafe { call!(driver, cuMemFree_v2(self.address)) });
    }
}

/// Device memory that is allocated and freed in the order of a stream, so neither waits for the GPU
/// and both can be captured.
pub struct StreamAllocation {
    gpu: &'static Gpu,
    address: u64,
    stream: Stream,
}

impl StreamAllocation {
    /// Allocates `bytes`, uninitialised, for the work on `stream` until this is dropped.
    pub fn new(current: &Current, bytes: usize, stream: Stream) -> Result<Self> {
        let gpu = current.gpu;
        // SAFETY: the output is a local, and a `Stream` is alive while it is used.
        let address =
            unsafe { call!(gpu.driver, cuMemAllocAsync(=> out, bytes.max(1), stream.as_raw())) };
        Ok(Self { gpu, address: address.map_err(|e| current.explain_shortage(bytes, e))?, stream })
    }

    /// The first byte.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for StreamAllocation {
    fn drop(&mut self) {
        let (address, stream) = (self.address, self.stream.as_raw());
        // SAFETY: this owns the allocation.
        self.gpu.release(|driver| unsafe { call!(driver, cuMemFreeAsync(address, stream)) });
    }
}

/// A reference to device memory that has no address yet, and that other processes can import.
/// The memory lives while any process holds or maps it.
pub struct Physical {
    gpu: &'static Gpu,
    handle: u64,
}

impl Physical {
    /// Allocates `bytes`, uninitialised.
    pub fn new(current: &Current, bytes: usize) -> Result<Self> {
        let gpu = current.gpu;
        // SAFETY: both pointers are to locals.
        let handle = unsafe { call!(gpu.driver, cuMemCreate(=> out, bytes, &gpu.shareable(), 0)) };
        Ok(Self { gpu, handle: handle.map_err(|e| current.explain_shortage(bytes, e))? })
    }

    /// A descriptor for [`import`](Self::import).
    pub fn export(&self, _current: &Current) -> Result<OwnedFd> {
        // SAFETY: on success the driver gives a new descriptor, which nothing else owns.
        let fd = unsafe {
            let export = call!(self.gpu.driver, cuMemExportToShareableHandle(=> out, self.handle, FILE_DESCRIPTOR, 0));
            OwnedFd::from_raw_fd(export?)
        };
        Ok(fd)
    }

    /// Opens what another process exported.
    pub fn import(current: &Current, fd: BorrowedFd<'_>) -> Result<Self> {
        let (gpu, fd) = (current.gpu, fd.as_raw_fd() as usize);
        // SAFETY: the output is a local, and the descriptor is open.
        let handle = unsafe {
            call!(gpu.driver, cuMemImportFromShareableHandle(=> out, fd, FILE_DESCRIPTOR))
        }?;
        Ok(Self { gpu, handle })
    }

    /// The name of this memory within the process, for [`AddressRange::append`].
    pub fn handle(&self) -> u64 {
        self.handle
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        // SAFETY: this owns one reference.
        self.gpu.release(|driver| unsafe { call!(driver, cuMemRelease(self.handle)) });
    }
}

/// Addresses for a row of equal parts of [`Physical`] memory, which may be on other GPUs.
pub struct AddressRange {
    gpu: &'static Gpu,
    base: u64,
    part_bytes: usize,
    parts: usize,
    mapped: usize,
}

impl AddressRange {
    /// Reserves the addresses.
    pub fn reserve(current: &Current, part_bytes: usize, parts: usize) -> Result<Self> {
        let gpu = current.gpu;
        // SAFETY: the output is a local.
        let base =
            unsafe { call!(gpu.driver, cuMemAddressReserve(=> out, part_bytes * parts, 0, 0, 0)) }?;
        Ok(Self { gpu, base, part_bytes, parts, mapped: 0 })
    }

    /// Maps the next part, and lets this GPU read and write it.
    ///
    /// # Safety
    /// `handle` is that of a live [`Physical`] of this process, as large as a part.
    pub unsafe fn append(&mut self, _current: &Current, handle: u64) -> Result<()> {
        assert!(self.mapped < self.parts);
        let (driver, address) = (self.gpu.driver, self.part(self.mapped));
        // SAFETY: the addresses are reserved and free, and the caller vouches for the handle.
        unsafe {
            call!(driver, cuMemMap(address, self.part_bytes, 0, handle, 0))?;
            self.mapped += 1;
            self.allow_access(address)
        }
    }

    /// Maps other memory in the place of the part `index`.
    ///
    /// # Safety
    /// As for [`append`](Self::append), and no work on the GPU uses the part meanwhile.
    pub unsafe fn replace(&self, _current: &Current, index: usize, handle: u64) -> Result<()> {
        assert!(index < self.mapped);
        let (driver, address) = (self.gpu.driver, self.part(index));
        // SAFETY: the part is mapped, and the caller vouches for the rest.
        unsafe {
            call!(driver, cuMemUnmap(address, self.part_bytes))?;
            call!(driver, cuMemMap(address, self.part_bytes, 0, handle, 0))?;
            self.allow_access(address)
        }
    }

    /// # Safety
    /// A part is mapped at `address`.
    unsafe fn allow_access(&self, address: u64) -> Result<()> {
        let access = CUmemAccessDesc {
            location: self.gpu.location(),
            flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        // SAFETY: the caller vouches for the address.
        unsafe { call!(self.gpu.driver, cuMemSetAccess(address, self.part_bytes, &access, 1)) }
    }

    /// Unmaps every part, and keeps the addresses.
    ///
    /// # Safety
    /// No work on the GPU uses them until they are mapped again.
    pub unsafe fn clear(&mut self) -> Result<()> {
        while let Some(last) = self.mapped.checked_sub(1) {
            let _current = self.gpu.enter_beside_captures()?;
            // SAFETY: this part is mapped, and the caller vouches that it is idle.
            unsafe { call!(self.gpu.driver, cuMemUnmap(self.part(last), self.part_bytes)) }?;
            self.mapped = last;
        }
        Ok(())
    }

    /// Whether no part is mapped.
    pub fn is_empty(&self) -> bool {
        self.mapped == 0
    }

    /// The size of each part.
    pub fn part_bytes(&self) -> usize {
        self.part_bytes
    }

    /// The first byte of a part.
    pub fn part(&self, index: usize) -> u64 {
        self.base + (index * self.part_bytes) as u64
    }
}

impl Drop for AddressRange {
    fn drop(&mut self) {
        // SAFETY: these are the parts that were mapped, and the range that was reserved.
        self.gpu.release(|driver| unsafe {
            self.clear()?;
            call!(driver, cuMemAddressFree(self.base, self.part_bytes * self.parts))
        });
    }
}

/// Host memory of someone else's, which kernels can reach until this is dropped.
pub struct Registration {
    gpu: &'static Gpu,
    host: usize,
}

impl Registration {
    /// Pins the `bytes` at `host`.
    ///
    /// # Safety
    /// They are whole pages, and stay mapped until this is dropped.
    pub unsafe fn new(current: &Current, host: *mut u8, bytes: usize) -> Result<Self> {
        let flags = CU_MEMHOSTREGISTER_DEVICEMAP | CU_MEMHOSTREGISTER_PORTABLE;
        // SAFETY: the caller vouches for the pages.
        unsafe { call!(current.gpu.driver, cuMemHostRegister_v2(host, bytes, flags)) }?;
        Ok(Self { gpu: current.gpu, host: host.expose_provenance() })
    }

    fn host(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.host)
    }

    /// The GPU's address of it.
    pub fn address(&self, _current: &Current) -> Result<u64> {
        // SAFETY: the output is a local, and the pages are registered.
        unsafe { call!(self.gpu.driver, cuMemHostGetDevicePointer_v2(=> out, self.host(), 0)) }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: these are the pages that were registered.
        self.gpu.release(|driver| unsafe { call!(driver, cuMemHostUnregister(self.host())) });
    }
}

/// Zeroed host memory that kernels can reach. The pages are ours and not the driver's, so a thread
/// can still read them while the driver shuts down at exit. They are mapped as shared: after a
/// fork, a write could move a private page away from the one that the GPU sees.
pub struct Pinned {
    /// First, so that it ends before the pages are unmapped.
    registration: Registration,
    pages: Mapping,
}

impl Pinned {
    /// Pins `bytes`.
    pub fn new(current: &Current, bytes: usize) -> Result<Self> {
        let bytes = bytes.next_multiple_of(crate::host::memory::page_bytes());
        let pages = Mapping::shared(crate::host::memory::create(bytes)?.as_fd(), bytes)?;
        pages.populate(0, bytes)?;
        // SAFETY: the pages are mapped until after they are unregistered.
        let registration = unsafe { Registration::new(current, pages.base(), bytes) }?;
        Ok(Self { registration, pages })
    }

    /// The host's address of it.
    #[inline]
    pub fn host(&self) -> *mut u8 {
        self.pages.base()
    }

    /// The GPU's address of it.
    pub fn address(&self, current: &Current) -> Result<u64> {
        self.registration.address(current)
    }
}
