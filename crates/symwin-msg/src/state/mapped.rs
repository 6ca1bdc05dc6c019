//! Lists of blocks between a GPU and a peer's memory that is mapped into it.
//!
//! UCX would make a copy and an event for each block. Here the driver gets the whole list, with one
//! event, which progress polls. A batch counts as a request does, so it keeps its buffer, its
//! attachment and its connection until it has ended.

use std::collections::VecDeque;

use symwin_hal::gpu::CopyRange;
use symwin_hal::{Error, Result};

use super::WorkerState;
use super::remote::{Access, Mapping};
use super::request::Purpose;
use crate::device::{self, Batch};
use crate::{Span, ucx};

pub(super) struct PendingBatch {
    batch: Batch,
    conn: u32,
    /// The label of the path whose endpoint holds the mapping.
    path: u32,
    /// The put or get, and the flushes that wait for it.
    purposes: Vec<Purpose>,
}

/// Queues the copies, or says why they must go through UCX.
///
/// # Safety
/// The spans are on one GPU, and their offsets and lengths lie within the region. Both must stay
/// valid until the batch has ended.
pub(super) unsafe fn start_batch(
    key: &ucx::RemoteKey,
    region: Mapping,
    access: Access,
    ranges: &[(Span, usize)],
) -> Result<Batch> {
    let gpu = device::gpu_of(ranges[0].0)?;
    let current = gpu.enter_beside_captures()?;
    let start = key.map(region.address).map_err(|failure| failure.of("ucp_rkey_ptr"))?;
    // UCX maps only the allocation in which the region begins, and the driver knows none on the host.
    let extent = current.extent_of(start)?;
    if region.len as u64 > extent.base + extent.bytes as u64 - start {
        return Err(Error::Unsupported("only a part of the region is mapped".into()));
    }
    let copy = |&(local, offset): &(Span, usize)| {
        let (here, there, bytes) = (local.address as u64, start + offset as u64, local.len);
        match access {
            Access::Put => CopyRange { from: here, to: there, bytes },
            Access::Get => CopyRange { from: there, to: here, bytes },
        }
    };
    // SAFETY: the whole region is mapped, and the caller vouches for the rest.
    unsafe { Batch::start(gpu, &Vec::from_iter(ranges.iter().map(copy))) }
}

impl WorkerState {
    pub fn has_batches(&self) -> bool {
        !self.batches.is_empty()
    }

    pub(super) fn track_batch(&mut self, conn: u32, batch: Batch, purpose: Purpose) {
        self.count_in(conn, purpose);
        let path = self.path_of(conn).map_or(0, |path| path.label);
        self.batches.push_back(PendingBatch { batch, conn, path, purposes: vec![purpose] });
    }

    /// Makes a flush wait for the connection's batches, of which UCX knows nothing.
    pub(super) fn flush_batches(&mut self, conn: u32, transfer: u64) {
        let purpose = Purpose::Access { transfer: Some(transfer), attachment: None, is_get: false };
        for index in 0..self.batches.len() {
            if self.batches[index].conn == conn {
                self.batches[index].purposes.push(purpose);
                self.count_in(conn, purpose);
            }
        }
    }

    /// Ends the oldest batch if it has run, and says whether it has.
    #[inline(never)]
    pub(super) fn poll_batches(&mut self) -> bool {
        let Some(outcome) = self.batches.front().and_then(|oldest| oldest.batch.poll()) else {
            return false;
        };
        let ended = self.batches.pop_front().expect("it has just been polled");
        if let Err(error) = &outcome {
            self.fail_path_of(ended.conn, error);
        }
        self.end_batch(ended, outcome.is_ok());
        true
    }

    /// Waits for a path's batches, since closing its endpoint unmaps the peer's memory. They must go
    /// to [`end_batch`](Self::end_batch).
    pub(super) fn drain_batches(&mut self, path: u32) -> VecDeque<PendingBatch> {
        let (drained, others): (VecDeque<_>, _) =
            self.batches.drain(..).partition(|pending| pending.path == path);
        self.batches = others;
        drained.iter().for_each(|pending| pending.batch.wait());
        drained
    }

    pub(super) fn end_batch(&mut self, ended: PendingBatch, succeeded: bool) {
        for purpose in ended.purposes {
            self.count_ended(ended.conn, purpose, succeeded);
        }
    }
}
