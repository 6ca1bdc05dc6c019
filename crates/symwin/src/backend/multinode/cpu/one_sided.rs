//! Puts, gets and signals of a CPU rank on several hosts, and the windows that those can reach.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use symwin_kernels::device::Operation;
use symwin_msg::Handler;

use super::MultinodeCpu;
use crate::backend::cpu::interpreter;
use crate::base::Result;
use crate::engine::{Access, Backend};
use crate::memory::{ExposedWindows, Packed};
use crate::plan::Signature;
use crate::transport::ucx::{RmaClient, RmaEndpoints, RmaRequest};

#[derive(Default)]
pub(crate) struct RemoteWindows {
    pub parts: Arc<ExposedWindows>,
    /// From the first window on.
    rma: Option<Arc<RmaEndpoints>>,
    client: Option<(Arc<RmaClient>, Handler)>,
    /// The windows that this rank has finished with, and not yet told the others of.
    pub dropped: Vec<u64>,
}

impl MultinodeCpu {
    pub fn rma(&mut self) -> Arc<RmaEndpoints> {
        self.windows.rma.get_or_insert_with(|| self.network.for_other_threads().into()).clone()
    }

    /// The bytes sent over the network, and the number of ranks connected to.
    pub(super) fn traffic(&self) -> (u64, usize) {
        let (rma, mut peers) = (self.windows.rma.as_ref(), self.network.peers());
        peers.extend(rma.into_iter().flat_map(|rma| rma.peers()));
        (self.network.sent + rma.map_or(0, |rma| rma.sent.load(Relaxed)), peers.len())
    }

    /// Serves the other hosts' requests from now on.
    pub(super) fn serve_windows(&mut self) -> Result<()> {
        if self.windows.client.is_none() {
            let (client, handler) = RmaClient::start(self.rma(), self.windows.parts.clone())?;
            interpreter::attach(self.local.handles(), &client);
            self.windows.client = Some((client, handler));
        }
        Ok(())
    }

    pub(super) fn access(&mut self, access: &Access<'_>) -> Result<()> {
        let peer = access.peer;
        let Some((client, _)) =
            self.windows.client.as_ref().filter(|_| !self.local_ranks().contains(&peer))
        else {
            return self.local.access(access);
        };
        let mut request = RmaRequest { amount: access.amount, ..RmaRequest::default() };
        if let Some(signal) = access.signal {
            (request.signals, request.signal_offset) =
                (signal.window.id, signal.offset_bytes as u64);
        }
        let Some((data, buffer)) = access.data else {
            // SAFETY: there are no bytes.
            return unsafe { client.put(peer, request, (0, 0)) };
        };
        (request.window, request.offset) = (data.window.id, data.offset_bytes as u64);
        if access.operation == Operation::Put {
            let data = Packed::gather(buffer.clone())?;
            // SAFETY: the view vouches for its memory.
            return unsafe { client.put(peer, request, (data.view.address, data.view.bytes())) };
        }
        let room = Packed::room_for(buffer.clone())?;
        // SAFETY: as above, and a get's is writable.
        unsafe { client.get(peer, request, (room.view.address, room.view.bytes())) }
            .map(|()| room.scatter())
    }

    /// Waits until the peers have carried out this rank's puts and adds. So it has then finished
    /// with the windows that it has dropped.
    pub(super) fn flush_puts(&mut self) -> Result<()> {
        let Some((client, _)) = &self.windows.client else { return Ok(()) };
        self.windows.dropped.extend(self.windows.parts.take_dropped());
        client.settle()
    }

    pub(super) fn await_incoming_put(&self) {
        self.windows.client.iter().for_each(|(client, _)| client.await_incoming_put());
    }

    /// As [`flush_puts`](Self::flush_puts) for a GPU, whose own puts have been carried out.
    pub fn finish_with_dropped_windows(&mut self) {
        self.windows.dropped.extend(self.windows.parts.take_dropped());
    }

    /// Collective, as a part of call `number`. Frees the parts of the windows that all have dropped.
    pub(super) fn share_drops(&mut self, number: u64, signature: Signature) -> Result<()> {
        let own = std::mem::take(&mut self.windows.dropped);
        let all: Vec<Vec<u64>> = self.share_value(number, signature, &own)?;
        all.into_iter().flatten().for_each(|id| self.windows.parts.release(id));
        Ok(())
    }
}
