//! Symmetric memory that kernels reach, for windows and scratch.

use std::os::fd::{AsFd, OwnedFd};

use symwin_hal::gpu::{AddressRange, Current, Physical};
use symwin_kernels::abi::STATE_BYTES;

use super::context::{Deferred, GpuContext};
use crate::base::{Error, Result, invalid};
use crate::control::{LocalGroup, Peers, Share};
use crate::memory::{PinnedParts, Symmetric};
use crate::plan::Interconnect;

/// Why ranks could not share memory.
pub(crate) enum MappingError {
    /// Each has its own, but they cannot map or reach each other's.
    NoPeerAccess(Error),
    Other(Error),
}

impl From<Error> for MappingError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl From<MappingError> for Error {
    fn from(
        (MappingError::NoPeerAccess(error) | MappingError::Other(error)): MappingError,
    ) -> Self {
        error
    }
}

/// One part for each rank, all mapped at equal distances.
pub(crate) enum Parts {
    /// Each is in the memory of its rank's GPU.
    OnGpus(AddressRange),
    OnHost(PinnedParts),
}

impl Parts {
    pub fn part(&self, rank: usize) -> u64 {
        match self {
            Self::OnGpus(range) => range.part(rank),
            Self::OnHost(pinned) => pinned.base + (rank * pinned.stride) as u64,
        }
    }

    pub fn part_bytes(&self) -> usize {
        match self {
            Self::OnGpus(range) => range.part_bytes(),
            Self::OnHost(pinned) => pinned.stride,
        }
    }

    pub fn is_empty(&self) -> bool {
        matches!(self, Self::OnGpus(range) if range.is_empty())
    }

    /// Gives back the GPUs' memory, and keeps the addresses. Host memory stays as it is, since it
    /// might get other addresses if it were pinned again.
    ///
    /// # Safety
    /// No work on the GPU uses them until they are [filled again](Allocator::refill).
    pub unsafe fn clear(&mut self) -> Result<()> {
        match self {
            // SAFETY: the caller vouches for it.
            Self::OnGpus(range) => unsafe { range.clear() },
            Self::OnHost(_) => Ok(()),
        }
    }
}

pub(crate) struct Allocator<'a> {
    pub context: &'static GpuContext,
    pub group: &'a LocalGroup,
    pub link: Interconnect,
}

impl Allocator<'_> {
    /// Collective. Zeroed memory.
    pub fn symmetric(
        &self,
        bytes: usize,
        peers: &mut Peers<'_>,
    ) -> Result<Result<Symmetric, MappingError>> {
        Ok(self.parts(bytes, &[], peers)?.map(|parts| Symmetric {
            base: parts.part(0) as usize,
            stride: parts.part_bytes(),
            mapping: Box::new(Deferred::new(self.context.gpu, parts)),
        }))
    }

    /// Collective. This rank's part begins with `prefix`, and is zero after it.
    pub fn parts(
        &self,
        bytes: usize,
        prefix: &[u8],
        peers: &mut Peers<'_>,
    ) -> Result<Result<Parts, MappingError>> {
        self.context.collect_garbage();
        if self.link == Interconnect::HostMemory {
            let current = &self.context.gpu.enter_beside_captures()?;
            let pinned = PinnedParts::new(current, self.group, (bytes, prefix), peers)?;
            return Ok(pinned.map(Parts::OnHost).map_err(MappingError::Other));
        }
        let mut range = match peers.confirm(self.reserve(bytes))? {
            Ok(range) => range,
            Err(error) => return Ok(Err(error.into())),
        };
        Ok(self.fill(&mut range, prefix, peers)?.map(|()| Parts::OnGpus(range)))
    }

    /// Collective. Where the scratch is in host memory, GPU memory for the kernels' state, which begins
    /// with `prefix`.
    pub fn state_apart(
        &self,
        prefix: &[u8],
        peers: &mut Peers<'_>,
    ) -> Result<Result<Option<Symmetric>>> {
        if self.link != Interconnect::HostMemory {
            return Ok(Ok(None));
        }
        peers.confirm(self.context.allocate(STATE_BYTES).and_then(|state| {
            // SAFETY: the memory is new, and longer than the prefix.
            unsafe { self.context.initialize(state.base as u64, prefix.len(), prefix) }?;
            Ok(Some(state))
        }))
    }

    /// Collective. Undoes [`Parts::clear`]. Memory that is new begins with `prefix`.
    pub fn refill(
        &self,
        parts: &mut Parts,
        prefix: &[u8],
        peers: &mut Peers<'_>,
    ) -> Result<Result<()>> {
        match parts {
            Parts::OnGpus(range) => Ok(self.fill(range, prefix, peers)?.map_err(Error::from)),
            Parts::OnHost(_) => peers.confirm(Ok(())),
        }
    }

    /// Moves this rank's part of `memory`, which [`symmetric`](Self::symmetric) has made, to memory at
    /// the same address that no other rank maps.
    ///
    /// # Safety
    /// No work on the GPU uses `memory` meanwhile.
    pub unsafe fn unshare(&self, memory: &Symmetric) -> Result<()> {
        let (current, rank) = (&self.context.gpu.enter_beside_captures()?, self.group.rank);
        let range = match memory.mapping.downcast_ref::<Deferred<Parts>>().map(|parts| &**parts) {
            Some(Parts::OnGpus(range)) => range,
            // SAFETY: the caller vouches for it.
            Some(Parts::OnHost(pinned)) => return unsafe { pinned.unshare(current, self.group) },
            None => return Err(invalid!("it is not symwin's own memory")),
        };
        let (bytes, stream) = (range.part_bytes(), self.context.stream(current)?);
        let (new, mut copy) =
            (Physical::new(current, bytes)?, AddressRange::reserve(current, bytes, 1)?);
        // SAFETY: the new memory is as large as a part, the copy is waited for, and the caller vouches
        // that nothing else uses the old.
        unsafe {
            copy.append(current, new.handle())?;
            current.copy(range.part(rank), copy.part(0), bytes, stream)?;
            current.drain(stream)?;
            range.replace(current, rank, new.handle())
        }
    }

    /// Addresses for a part of `bytes` from each rank.
    fn reserve(&self, bytes: usize) -> Result<AddressRange> {
        let current = self.context.gpu.enter_beside_captures()?;
        if bytes > self.context.gpu.properties.memory_bytes {
            return Err(current.shortage(bytes));
        }
        AddressRange::reserve(
            &current,
            bytes.max(1).next_multiple_of(current.granularity()?),
            self.group.size,
        )
    }

    /// Collective. Each rank allocates its part, and maps all of them into its empty `range`. This
    /// rank's begins with `prefix`, and is zero after it. After an error the range is empty again.
    fn fill(
        &self,
        range: &mut AddressRange,
        prefix: &[u8],
        peers: &mut Peers<'_>,
    ) -> Result<Result<(), MappingError>> {
        let current = &self.context.gpu.enter_beside_captures()?;
        let own = self.allocate(current, range.part_bytes());
        let offer =
            own.as_ref().map(|(part, fd)| (part.handle(), fd.iter().map(AsFd::as_fd).collect()));
        let shares = match peers.all_gather(offer.map_err(Clone::clone))? {
            Ok(shares) => shares,
            Err(error) => return Ok(Err(error.into())),
        };
        // `own` lives until every rank has confirmed, since those in this process map its handle.
        let mapped = peers.confirm(self.map(current, &shares, range, prefix))?;
        if mapped.is_err() {
            // SAFETY: no kernel has been given these addresses since they were mapped.
            unsafe { range.clear() }?;
        }
        Ok(mapped.map_err(MappingError::NoPeerAccess))
    }

    fn is_local(&self, rank: usize) -> bool {
        self.group.processes[rank] == self.group.processes[self.group.rank]
    }

    fn allocate(&self, current: &Current, bytes: usize) -> Result<(Physical, Option<OwnedFd>)> {
        let part = Physical::new(current, bytes)?;
        let shared = (0..self.group.size).any(|rank| !self.is_local(rank));
        let fd = shared.then(|| part.export(current)).transpose()?;
        Ok((part, fd))
    }

    fn map(
        &self,
        current: &Current,
        shares: &[Share<u64>],
        range: &mut AddressRange,
        prefix: &[u8],
    ) -> Result<()> {
        for (rank, (handle, fds)) in shares.iter().enumerate() {
            let imported = match fds.first() {
                _ if self.is_local(rank) => None,
                Some(fd) => Some(Physical::import(current, fd.as_fd())?),
                None => return Err(invalid!("rank {rank} sent no memory")),
            };
            // SAFETY: the handle is imported, or a rank of this process holds it until the next
            // exchange. The ranks have agreed on the size.
            unsafe { range.append(current, imported.as_ref().map_or(*handle, Physical::handle)) }?;
        }
        // SAFETY: the part has just been mapped, and is longer than the prefix.
        unsafe { self.context.initialize(range.part(self.group.rank), range.part_bytes(), prefix) }
    }
}
