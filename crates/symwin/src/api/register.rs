//! Windows made of memory that the caller already has.
//!
//! Each rank offers its buffer in the way that its memory allows, and maps the others'. They land
//! at unrelated addresses, so such a window has a table of them in place of a stride.

use std::any::Any;
use std::os::fd::{AsFd, OwnedFd};

use serde::{Deserialize, Serialize};
use symwin_hal::host::backing;

use super::comm::Comm;
use super::window::RawWindow;
use crate::base::{DType, Device, Error, Result, View, ViewMut, invalid};
use crate::gpu::ipc;
use crate::memory::{ALIGNMENT, ExposedPart, Symmetric};
use crate::plan::{Interconnect, Kind, MAX_COUNT, Signature};

/// Where a rank's buffer is. Offsets are bytes.
#[derive(Clone, Serialize, Deserialize)]
enum BufferOffer {
    Nothing,
    /// In a window of this communicator.
    Window {
        id: u64,
        offset: usize,
    },
    /// In the file whose descriptor comes with the offer.
    File {
        offset: usize,
    },
    /// In a GPU allocation with this IPC handle.
    Allocation {
        handle: Vec<u8>,
        offset: usize,
    },
}

type Mapped = Box<dyn Any + Send + Sync>;

impl Comm {
    /// Collective. Makes a window of each rank's `buffer`, with its contents, in one dimension. The
    /// buffers are contiguous, with the same count and dtype.
    ///
    /// The memory must be of a kind that other processes can map: a part of a window of this
    /// communicator; on GPUs with peer access, from `cudaMalloc`; on the CPU, a shared mapping of a file that still
    /// has a name or an open descriptor. Otherwise every rank gets [`Error::Unsupported`], and the
    /// communicator stays usable.
    ///
    /// # Safety
    /// The memory stays allocated until this rank has dropped the window, and every peer has made
    /// its last access to this rank's part. Until then peers may write it, so nothing may borrow it.
    pub unsafe fn register<'a>(&mut self, buffer: impl Into<ViewMut<'a>>) -> Result<RawWindow> {
        let buffer = buffer.into();
        let shape = [buffer.0.len()];
        // SAFETY: the caller vouches for the memory.
        unsafe { self.register_shaped(buffer, &shape) }
    }

    /// Like [`register`](Self::register), with a shape that has the buffer's number of elements.
    ///
    /// # Safety
    /// The same.
    pub unsafe fn register_shaped<'a>(
        &mut self,
        buffer: impl Into<ViewMut<'a>>,
        shape: &[usize],
    ) -> Result<RawWindow> {
        let ViewMut(buffer) = buffer.into();
        let (count, dtype) = (buffer.len(), buffer.dtype());
        buffer.check_on("buffer", self.device)?;
        if !buffer.layout.is_contiguous() || count > MAX_COUNT {
            return Err(invalid!("only a contiguous buffer can be registered"));
        }
        if shape.iter().try_fold(1usize, |all, &length| all.checked_mul(length)) != Some(count) {
            return Err(invalid!("the shape {shape:?} is not that of {count} elements"));
        }
        if !buffer.address.is_multiple_of(size_of::<u64>()) && count > 0 {
            return Err(invalid!(
                "a registered buffer must be on an 8-byte boundary, and this one is at {:#x}",
                buffer.address
            ));
        }
        let signature = Signature { count, dtype, ..Signature::of(Kind::Register) };
        let id = self.begin_window(signature, "the shape of a window", format!("{shape:?}"))?;
        let own = self.offer(&buffer);
        let offers = self.with_peers(signature, |_, peers| {
            let own = own.as_ref().map_err(Clone::clone);
            let own =
                own.map(|(offer, file)| (offer.clone(), file.iter().map(AsFd::as_fd).collect()));
            peers.all_gather(own)
        })?;
        let mapped = match offers.map(|offers| self.map_all(&buffer, &offers)) {
            Ok(mapped) => self.with_peers(signature, |_, peers| peers.confirm(mapped))?,
            Err(error) => Err(error),
        };
        let window = mapped.and_then(|(parts, table)| {
            let mut window = self.wrap_window(id, table, shape, dtype);
            window.shared.parts = Some(parts);
            Ok((window, self.part_for_other_hosts(&buffer, own.as_ref().map_err(Clone::clone)?)?))
        });
        let window = self.publish_window(signature, id, window)?;
        // Collectives already know memory that lies in a window.
        let is_new = !matches!(own, Ok((BufferOffer::Nothing | BufferOffer::Window { .. }, _)));
        if is_new && window.shared.parts.iter().flatten().all(|part| part.is_multiple_of(ALIGNMENT))
        {
            self.backend.windows_mut().insert(
                id,
                (buffer.address, buffer.bytes()),
                &window.shared.memory,
            );
        }
        Ok(window)
    }

    /// For NCCL's ABI, whose ranks may register different sizes. Collective. Gives the least `bytes`.
    #[doc(hidden)]
    pub fn least_to_register(&mut self, bytes: usize) -> Result<usize> {
        let signature = Signature::of(Kind::Register);
        self.meet(signature)?;
        Ok(self.share(signature, bytes)?.into_iter().fold(bytes, usize::min))
    }

    /// For NCCL's ABI: lets this process free dropped GPU memory without first waiting for the whole
    /// GPU, which would end any capture.
    ///
    /// # Safety
    /// No kernel but those of communicators' calls uses a window, an array or a peer's memory.
    #[doc(hidden)]
    pub unsafe fn assume_private_memory() {
        crate::gpu::GpuContext::assume_private_memory();
    }

    fn offer(&self, buffer: &View<'_>) -> Result<(BufferOffer, Option<OwnedFd>)> {
        if buffer.is_empty() {
            return Ok((BufferOffer::Nothing, None));
        }
        if let Some((id, offset)) = self.backend.windows().find(buffer) {
            return Ok((BufferOffer::Window { id, offset }, None));
        }
        if self.backend.local_topology().link == Interconnect::HostMemory {
            return Err(Error::Unsupported(
                "these GPUs go through host memory, so peers cannot reach a buffer in a GPU's own; \
                 allocate it with `window`"
                    .into(),
            ));
        }
        if self.device != Device::Cpu {
            let exported = ipc::export(buffer.clone())?;
            let (handle, offset) = (exported.allocation.as_bytes().into(), exported.offset_bytes);
            return Ok((BufferOffer::Allocation { handle, offset }, None));
        }
        let (file, offset) = backing::find(buffer.address, buffer.bytes()).ok_or_else(|| {
            Error::Unsupported(
                "the buffer is not in a shared mapping of a file that has a name or an open \
                 descriptor; allocate it with `window`, or use a memfd, numpy.memmap or torch's \
                 share_memory_()"
                    .into(),
            )
        })?;
        Ok((BufferOffer::File { offset }, Some(file)))
    }

    /// The buffer as a peer on this host would have it: in a mapping that outlasts the caller's.
    fn part_for_other_hosts(
        &self,
        buffer: &View<'_>,
        (offer, file): &(BufferOffer, Option<OwnedFd>),
    ) -> Result<ExposedPart> {
        let (address, lease) = match offer {
            BufferOffer::File { .. } | BufferOffer::Window { .. }
                if self.group.membership.is_some() =>
            {
                self.map(self.group.rank, offer, file.as_ref(), buffer.bytes())?
            }
            _ => (buffer.address, Box::new(()) as Mapped),
        };
        Ok(ExposedPart { address, bytes: buffer.bytes(), keeper: lease.into() })
    }

    /// The address of each rank's buffer, and the same on the device, which keeps them mapped.
    fn map_all(
        &mut self,
        own: &View<'_>,
        offers: &[(BufferOffer, Vec<OwnedFd>)],
    ) -> Result<(Vec<usize>, Symmetric)> {
        let map = |(rank, (offer, files)): (usize, &(BufferOffer, Vec<OwnedFd>))| match offer {
            BufferOffer::File { .. } | BufferOffer::Allocation { .. }
                if rank == self.group.rank =>
            {
                Ok((own.address, Box::new(()) as Mapped))
            }
            offer => self.map(rank, offer, files.first(), own.bytes()),
        };
        let (parts, leases): (Vec<_>, Vec<_>) =
            offers.iter().enumerate().map(map).collect::<Result<_>>()?;
        let words: Vec<u64> = parts.iter().map(|&part| part as u64).collect();
        let mut table = self.array::<u64>(words.len())?;
        self.copy(&words, &mut table)?;
        let base = table.memory.base;
        Ok((parts, Symmetric { base, stride: 0, mapping: Box::new((table, leases)) }))
    }

    fn map(
        &self,
        rank: usize,
        offer: &BufferOffer,
        file: Option<&OwnedFd>,
        bytes: usize,
    ) -> Result<(usize, Mapped)> {
        match (offer, file) {
            (BufferOffer::Nothing, _) if bytes == 0 => Ok((ALIGNMENT, Box::new(()))),
            (&BufferOffer::Window { id, offset }, _) => {
                let memory =
                    self.backend.windows().get(id).filter(|memory| offset + bytes <= memory.stride);
                let memory = memory.ok_or_else(|| {
                    let rank = self.group.comm_rank(rank);
                    invalid!("the buffer of rank {rank} is in a window that this rank has dropped")
                })?;
                Ok((memory.part(rank) + offset, Box::new(memory)))
            }
            (&BufferOffer::File { offset }, Some(file)) => {
                let mapping = backing::map(file.as_fd(), offset.saturating_add(bytes))?;
                Ok((mapping.base().expose_provenance() + offset, Box::new(mapping)))
            }
            (BufferOffer::Allocation { handle, offset }, _) => {
                let (allocation, offset_bytes) = (ipc::IpcHandle::from_bytes(handle)?, *offset);
                // The exchange that follows tells if the exporter has gone.
                let handle = ipc::MemoryHandle { allocation, offset_bytes, bytes, exporter: None };
                // SAFETY: whoever registers a buffer keeps it.
                let memory = unsafe { ipc::open(&handle, DType::U8, self.device) }?;
                Ok((memory.view().address, memory.into_lease()))
            }
            _ => Err(invalid!("rank {rank} sent no memory")),
        }
    }
}
