//! Access between the GPUs of one process, and the handles that take memory to another process.

use std::ffi::c_int;

use serde::Serialize;

use super::device::{Current, Gpu};
use super::driver::{Driver, call};
use super::sys::*;
use crate::{Error, Result};

/// What the driver says of one GPU's way to another's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Link {
    /// How the link compares with the machine's others. Lower is faster.
    pub performance_rank: i32,
    /// Whether kernels can load and store across it.
    pub access: bool,
    /// Whether their atomic operations work across it.
    pub native_atomics: bool,
    /// Whether they can reach the peer's CUDA arrays, the memory of textures.
    pub array_access: bool,
}

impl Driver {
    /// The link from GPU `from` to GPU `to`, which is another.
    pub fn link(&self, from: usize, to: usize) -> Result<Link> {
        let (from, to) = (self.device(from)?, self.device(to)?);
        // SAFETY: the output is a local.
        let attribute = |id| unsafe { call!(self, cuDeviceGetP2PAttribute(=> out, id, from, to)) };
        Ok(Link {
            performance_rank: attribute(CU_DEVICE_P2P_ATTRIBUTE_PERFORMANCE_RANK)?,
            access: attribute(CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED)? != 0,
            native_atomics: attribute(CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED)? != 0,
            array_access: attribute(CU_DEVICE_P2P_ATTRIBUTE_CUDA_ARRAY_ACCESS_SUPPORTED)? != 0,
        })
    }
}

/// An allocation of device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// Its first byte.
    pub base: u64,
    /// Its size.
    pub bytes: usize,
    /// Differs from that of every other allocation that the process has had.
    pub id: u64,
}

/// Where memory comes from that has no IPC handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unshareable {
    /// `cudaMallocManaged`
    Managed,
    /// `cudaMallocAsync`
    Pooled,
    /// `cuMemMap`
    Mapped,
}

impl Current {
    /// Lets this GPU's kernels reach the ordinary allocations of `peer`, or stops that. Asking for
    /// what already holds is no error.
    pub fn set_peer_access(&self, peer: &Gpu, enabled: bool) -> Result<()> {
        const NO_CHANGE: [Code; 2] =
            [CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, CUDA_ERROR_PEER_ACCESS_NOT_ENABLED];
        let driver = self.gpu.driver;
        // SAFETY: a GPU's context is never released.
        let outcome = unsafe {
            match enabled {
                true => call!(driver, cuCtxEnablePeerAccess(peer.context, 0)),
                false => call!(driver, cuCtxDisablePeerAccess(peer.context)),
            }
        };
        match outcome {
            Err(Error::Native { code, .. }) if NO_CHANGE.contains(&(code as Code)) => Ok(()),
            outcome => outcome,
        }
    }

    /// An attribute of at most 8 bytes.
    fn pointer_attribute(&self, id: c_int, address: u64) -> Result<u64> {
        let mut value = 0u64;
        // SAFETY: the output is a local that is large enough, and the address is only looked up.
        unsafe {
            call!(self.gpu.driver, cuPointerGetAttribute((&raw mut value).cast(), id, address))
        }?;
        Ok(value)
    }

    /// The allocation that holds `address`.
    pub fn extent_of(&self, address: u64) -> Result<Extent> {
        let mut bytes = 0;
        // SAFETY: the outputs are locals, and the address is only looked up.
        let base = unsafe {
            call!(self.gpu.driver, cuMemGetAddressRange_v2(=> out, &raw mut bytes, address))
        }?;
        Ok(Extent {
            base,
            bytes,
            id: self.pointer_attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, address)?,
        })
    }

    /// Whether an allocation has not been freed. Another may be at its address.
    pub fn is_allocated(&self, extent: Extent) -> bool {
        self.pointer_attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, extent.base) == Ok(extent.id)
    }

    /// Why the memory at `address` has no IPC handle, if the driver tells.
    pub fn unshareable(&self, address: u64) -> Option<Unshareable> {
        let is = |id| self.pointer_attribute(id, address).ok().map(|value| value != 0);
        if is(CU_POINTER_ATTRIBUTE_IS_MANAGED) == Some(true) {
            Some(Unshareable::Managed)
        } else if is(CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE) == Some(true) {
            Some(Unshareable::Pooled)
        } else {
            (is(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE) == Some(false))
                .then_some(Unshareable::Mapped)
        }
    }

    /// The handle of the allocation that begins at `base`.
    pub fn export_memory(&self, base: u64) -> Result<IpcHandle> {
        // SAFETY: the output is a local, and the address is only looked up.
        unsafe { call!(self.gpu.driver, cuIpcGetMemHandle(=> out, base)) }
    }

    /// Maps another process's allocation, with peer access if it is on another GPU.
    pub fn open_memory(&self, handle: IpcHandle) -> Result<u64> {
        let flags = CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS;
        // SAFETY: the output is a local, and the driver checks the handle.
        unsafe { call!(self.gpu.driver, cuIpcOpenMemHandle_v2(=> out, handle, flags)) }
    }
}

impl Gpu {
    /// Undoes [`Current::open_memory`].
    ///
    /// # Safety
    /// `base` is what that gave on this GPU, and nothing uses the memory any more.
    pub unsafe fn close_memory(&'static self, base: u64) {
        // SAFETY: the caller vouches for it.
        self.release(|driver| unsafe { call!(driver, cuIpcCloseMemHandle(base)) });
    }
}
