//! Sends and receives of GPU ranks on several hosts: the group's own kernels within a host, and NCCL
//! between hosts.

use super::MultinodeGpu;
use crate::base::Result;
use crate::engine::{Backend, Message, Work};
use crate::gpu::{GpuRank, Traffic};

impl MultinodeGpu {
    pub(super) fn post(&mut self, ticket: u64, message: Message) -> Result<()> {
        let GpuRank { gpu, queue, .. } = &self.local.rank;
        let chosen = queue.chosen();
        let in_capture = message.is_started && gpu.enter()?.capture_id(queue.stream())?.is_some();
        let is_local = self.group.ranks().contains(&message.peer);
        let starts = message.is_started && !in_capture && !is_local;
        if starts || self.posted_on != chosen {
            self.flush()?;
        }
        self.posted_on = chosen;
        if is_local {
            let peer = message.peer - self.group.first;
            return self.local.submit(ticket, Work::Message(Message { peer, ..message }));
        }
        if in_capture {
            self.local.note_captured(ticket);
        }
        if !starts {
            self.nccl.post(ticket, message);
        } else if let Err(error) = self.nccl.start(&mut self.local.rank, ticket, message) {
            // A kernel may have the buffer by now, so it is the wait that gives the error.
            self.group.fail(error);
        }
        Ok(())
    }

    /// Launches the posted messages on their stream. An error fails the communicator.
    #[inline]
    pub(super) fn flush(&mut self) -> Result<()> {
        let current = &self.local.rank.gpu.enter()?;
        if !self.nccl.has_posted() {
            return self.local.flush(current);
        }
        let chosen = self.local.rank.queue.chosen();
        self.local.set_stream(self.posted_on);
        // NCCL's lanes leave the stream, the group's messages run on it, and the lanes come back.
        let launched = self.local.load_for_posted(current).and_then(|()| {
            let launching = self.nccl.begin_posted(&mut self.local.rank, current)?;
            let within_host = self.local.flush(current);
            within_host.and(self.nccl.end_posted(&mut self.local.rank, current, launching))
        });
        self.local.set_stream(chosen);
        launched.map_err(|error| self.group.fail(error))
    }

    pub(super) fn complete_message(&mut self, ticket: u64) -> Result<()> {
        self.flush()?;
        let current = &self.local.rank.gpu.enter()?;
        if self.nccl.complete(&mut self.local.rank, current, ticket)? {
            return Ok(());
        }
        if self.posted_on != self.local.rank.queue.chosen() {
            self.local.rank.queue.enqueue(current, Traffic::Messages, |_| Ok(()))?;
        }
        self.local.complete(ticket)
    }

    /// Makes the stream wait for every message through NCCL.
    pub(super) fn complete_all(&mut self) -> Result<()> {
        self.flush()?;
        self.nccl.started().into_iter().try_for_each(|ticket| self.complete_message(ticket))
    }
}
