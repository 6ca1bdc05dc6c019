//! Device memory for windows, scratch and arrays.

use std::os::fd::{AsFd, OwnedFd};

use symwin_hal::gpu::{AddressRange, Allocation, Current, Gpu, OwnedStream, Physical};

use super::traffic::{Deferred, Traffic};
use crate::bootstrap::{Bootstrap, Share};
use crate::job::{Job, Patience};
use crate::memory::Symmetric;
use crate::{Result, Stream, invalid};

pub(super) struct Allocator<'a> {
    pub gpu: &'static Gpu,
    pub job: &'a Job,
    /// An idle stream of our own.
    pub stream: Stream,
}

impl Allocator<'_> {
    /// Collective. Zeroed memory.
    pub fn symmetric(
        &self,
        bootstrap: &Bootstrap,
        bytes: usize,
        patience: &mut Patience<'_>,
    ) -> Result<Result<Symmetric>> {
        let mut range = match bootstrap.confirm(self.reserve(bytes), patience)? {
            Ok(range) => range,
            Err(error) => return Ok(Err(error)),
        };
        let (base, stride) = (range.part(0) as usize, range.part_bytes());
        let filled = self.fill(&mut range, bootstrap, &[], patience)?;
        Ok(filled.map(|()| Symmetric {
            base,
            stride,
            _mapping: Box::new(Deferred::new(self.gpu, range)),
        }))
    }

    /// Addresses for a part of `bytes` from each rank.
    pub fn reserve(&self, bytes: usize) -> Result<AddressRange> {
        Traffic::of(self.gpu).collect_garbage();
        let current = self.gpu.enter_beside_captures()?;
        if bytes > self.gpu.properties.memory_bytes {
            return Err(current.shortage(bytes));
        }
        AddressRange::reserve(
            &current,
            bytes.max(1).next_multiple_of(current.granularity()?),
            self.job.size,
        )
    }

    /// Collective. Each rank allocates its part, and maps all of them into its empty `range`. This
    /// rank's begins with `prefix`, and is zero after it. After an error the range is empty again.
    pub fn fill(
        &self,
        range: &mut AddressRange,
        bootstrap: &Bootstrap,
        prefix: &[u8],
        patience: &mut Patience<'_>,
    ) -> Result<Result<()>> {
        let current = &self.gpu.enter_beside_captures()?;
        let own = self.allocate(current, range.part_bytes());
        let offer =
            own.as_ref().map(|(part, fd)| (part.handle(), fd.iter().map(AsFd::as_fd).collect()));
        let shares = match bootstrap.all_gather(offer.map_err(Clone::clone), patience)? {
            Ok(shares) => shares,
            Err(error) => return Ok(Err(error)),
        };
        // `own` lives until every rank has confirmed, since those in this process map its handle.
        let mapped = bootstrap.confirm(self.map(current, &shares, range, prefix), patience)?;
        if mapped.is_err() {
            // SAFETY: no kernel has been given these addresses since they were mapped.
            unsafe { range.clear() }?;
        }
        Ok(mapped)
    }

    fn is_local(&self, rank: usize) -> bool {
        self.job.processes[rank] == self.job.processes[self.job.rank]
    }

    fn allocate(&self, current: &Current, bytes: usize) -> Result<(Physical, Option<OwnedFd>)> {
        let part = Physical::new(current, bytes)?;
        let shared = (0..self.job.size).any(|rank| !self.is_local(rank));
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
        let own = range.part(self.job.rank);
        // SAFETY: the part is mapped and longer than the prefix, and the work is waited for.
        unsafe {
            current.zero(own, range.part_bytes(), self.stream)?;
            if !prefix.is_empty() {
                current.copy(prefix.as_ptr() as u64, own, prefix.len(), self.stream)?;
            }
        }
        current.drain(self.stream)
    }

    /// It frees nothing, since a wait for the whole GPU would end any capture.
    pub fn private(&self, bytes: usize) -> Result<Symmetric> {
        let current = self.gpu.enter_beside_captures()?;
        let (memory, stream) = (Allocation::new(&current, bytes)?, OwnedStream::new(&current)?);
        // SAFETY: the memory has just been allocated, and the work is waited for.
        unsafe { current.zero(memory.address(), bytes, stream.get()) }?;
        current.drain(stream.get())?;
        let base = memory.address() as usize;
        Ok(Symmetric { base, stride: bytes, _mapping: Box::new(Deferred::new(self.gpu, memory)) })
    }
}
