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
    /// Collective. Each rank allocates its part and maps all of them. This rank's begins with
    /// `prefix`, and is zero after it.
    pub fn symmetric(
        &self,
        bootstrap: &Bootstrap,
        bytes: usize,
        prefix: &[u8],
        patience: &mut Patience<'_>,
    ) -> Result<Result<Symmetric>> {
        Traffic::of(self.gpu).collect_garbage();
        let current = &self.gpu.enter_beside_captures()?;
        let stride = bytes.max(1).next_multiple_of(current.granularity()?);
        let own = self.allocate(current, stride);
        let offer =
            own.as_ref().map(|(part, fd)| (part.handle(), fd.iter().map(AsFd::as_fd).collect()));
        let shares = match bootstrap.all_gather(offer.map_err(Clone::clone), patience)? {
            Ok(shares) => shares,
            Err(error) => return Ok(Err(error)),
        };
        // `own` lives until every rank has confirmed, since those in this process map its handle.
        let range = bootstrap.confirm(self.map(current, &shares, stride, prefix), patience)?;
        Ok(range.map(|range| Symmetric {
            base: range.part(0) as usize,
            stride,
            _mapping: Box::new(Deferred::new(self.gpu, range)),
        }))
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
        stride: usize,
        prefix: &[u8],
    ) -> Result<AddressRange> {
        let mut range = AddressRange::reserve(current, stride, self.job.size)?;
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
            current.zero(own, stride, self.stream)?;
            if !prefix.is_empty() {
                current.copy(prefix.as_ptr() as u64, own, prefix.len(), self.stream)?;
            }
        }
        current.drain(self.stream).map(|()| range)
    }

    pub fn private(&self, bytes: usize) -> Result<Symmetric> {
        Traffic::of(self.gpu).collect_garbage();
        let current = self.gpu.enter_beside_captures()?;
        let (memory, stream) = (Allocation::new(&current, bytes)?, OwnedStream::new(&current)?);
        // SAFETY: the memory has just been allocated, and the work is waited for.
        unsafe { current.zero(memory.address(), bytes, stream.get()) }?;
        current.drain(stream.get())?;
        let base = memory.address() as usize;
        Ok(Symmetric { base, stride: bytes, _mapping: Box::new(Deferred::new(self.gpu, memory)) })
    }
}
