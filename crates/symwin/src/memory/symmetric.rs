//! Memory of which every rank has a part.

use std::any::Any;
use std::sync::Arc;

use symwin_kernels::device::Handle;

use super::exposed::WindowLease;
use super::handle::HandleSource;

/// One part for each rank, all mapped at `base + rank * stride`. Parts start zeroed.
pub(crate) struct Symmetric {
    pub base: usize,
    pub stride: usize,
    /// Unmaps when dropped.
    pub mapping: Box<dyn Any + Send + Sync>,
}

impl Symmetric {
    #[inline]
    pub fn part(&self, rank: usize) -> usize {
        self.base + rank * self.stride
    }
}

/// The memory of a window, as this rank reaches it.
pub(crate) struct WindowMemory {
    /// The same on every rank.
    pub id: u64,
    pub memory: Arc<Symmetric>,
    /// Where the parts of a registered window are. Its `memory` is this table, on the device.
    pub parts: Option<Vec<usize>>,
    pub handles: Arc<HandleSource>,
    /// On several hosts, keeps every rank's part within this one's reach.
    pub lease: Option<Arc<WindowLease>>,
}

impl WindowMemory {
    /// The handle of `bytes` bytes from byte `offset` on.
    #[inline]
    pub fn range(&self, offset: usize, bytes: usize) -> Handle {
        // A handle finds a part by its rank's number in the communicator.
        let step = if self.parts.is_some() { size_of::<u64>() } else { self.memory.stride };
        let base = self.memory.base.wrapping_sub(self.handles.mapped().start * step) as u64;
        let stride = self.memory.stride as u64;
        let (offset, bytes, id) = (offset as u64, bytes as u64, self.id as u32);
        Handle { base, stride, offset, bytes, id, ..self.handles.handle }
    }

    /// Where the part of a mapped rank is.
    #[inline]
    pub fn address(&self, rank: usize) -> usize {
        let rank = rank - self.handles.mapped().start;
        self.parts.as_ref().map_or_else(|| self.memory.part(rank), |parts| parts[rank])
    }
}
