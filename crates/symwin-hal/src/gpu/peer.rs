//! Access between the GPUs of one process, and the handles that take memory to another process.

use std::ffi::c_int;

use serde::Serialize;

use super::device::{Current, Gpu};
use super::driver::{Driver, IpcHandle, call};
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
        // SAFETY: the output is a local. The numbers are those of `CUdevice_P2PAttribute`.
        let attribute = |id| unsafe { call!(self, cuDeviceGetP2PAttribute(=> out, id, from, to)) };
        Ok(Link {
            performance_rank: attribute(1)?,
            access: attribute(2)? != 0,
            native_atomics: attribute(3)? != 0,
            array_access: attribute(4)? != 0,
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
        const ALREADY_ENABLED: i64 = 704;
        const NOT_ENABLED: i64 = 705;
        let driver = self.gpu.driver;
        // SAFETY: a GPU's context is never released.
        let outcome = unsafe {
            match enabled {
                true => call!(driver, cuCtxEnablePeerAccess(peer.context, 0)),
                false => call!(driver, cuCtxDisablePeerAccess(peer.context)),
            }
        };
        match outcome {
            Err(Error::Native { code: ALREADY_ENABLED | NOT_ENABLED, .. }) => Ok(()),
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
        const BUFFER_ID: c_int = 7;
        let mut bytes = 0;
        // SAFETY: the outputs are locals, and the address is only looked up.
        let base = unsafe {
            call!(self.gpu.driver, cuMemGetAddressRange_v2(=> out, &raw mut bytes, address))
        }?;
        Ok(Extent { base, bytes, id: self.pointer_attribute(BUFFER_ID, address)? })
    }

    /// Why the memory at `address` has no IPC handle, if the driver tells.
    pub fn unshareable(&self, address: u64) -> Option<Unshareable> {
        const IS_MANAGED: c_int = 8;
        const IS_LEGACY_IPC_CAPABLE: c_int = 10;
        const MEMPOOL_HANDLE: c_int = 17;
        let is = |id| self.pointer_attribute(id, address).ok().map(|value| value != 0);
        match (is(IS_MANAGED), is(MEMPOOL_HANDLE), is(IS_LEGACY_IPC_CAPABLE)) {
            (Some(true), ..) => Some(Unshareable::Managed),
            (_, Some(true), _) => Some(Unshareable::Pooled),
            (.., Some(false)) => Some(Unshareable::Mapped),
            _ => None,
        }
    }

    /// The handle of the allocation that begins at `base`.
    pub fn export_memory(&self, base: u64) -> Result<IpcHandle> {
        // SAFETY: the output is a local, and the address is only looked up.
        unsafe { call!(self.gpu.driver, cuIpcGetMemHandle(=> out, base)) }
    }

    /// Maps another process's allocation, with peer access if it is on another GPU.
    pub fn open_memory(&self, handle: IpcHandle) -> Result<u64> {
        const LAZY_PEER_ACCESS: u32 = 1;
        // SAFETY: the output is a local, and the driver checks the handle.
        unsafe { call!(self.gpu.driver, cuIpcOpenMemHandle_v2(=> out, handle, LAZY_PEER_ACCESS)) }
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
