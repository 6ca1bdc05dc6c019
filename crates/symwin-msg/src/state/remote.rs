//! Put and get.
//!
//! UCX writes wherever a key points, even after that memory has been freed. So a key holds only a
//! region's id. A peer trades it for UCX's key by asking the owner, who keeps the region alive
//! until the peer detaches or the connection ends.

use std::sync::Arc;

use symwin_hal::{Error, Result};

use super::mapped::start_batch;
use super::request::{Body, Purpose};
use super::{KeepAlive, WorkerState};
use crate::buffer::check_range;
use crate::ucx::{self, Delivery};
use crate::wire::{Header, Kind, PART_BYTES, Parsed, Reader, RemoteKey};
use crate::{Memory, Span};

/// A buffer that peers may reach. The registration is dropped first.
pub(crate) struct Exposed {
    registration: ucx::Registration,
    pub span: Span,
    _buffer: KeepAlive,
}

/// A peer's region, as we reach it.
pub(super) struct Attachment {
    conn: u32,
    region: u64,
    /// The owner's answer.
    key: Option<Result<(ucx::RemoteKey, Mapping)>>,
    /// Whether the owner keeps the region for this attachment.
    pinned: bool,
    /// The caller's handle, and each request in flight.
    users: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Mapping {
    pub(super) address: u64,
    pub len: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Put,
    Get,
}

impl WorkerState {
    /// # Safety
    /// `buffer` must keep `span` valid for reads and writes.
    pub unsafe fn expose(
        &mut self,
        span: Span,
        buffer: &mut Option<KeepAlive>,
    ) -> Result<(RemoteKey, Arc<Exposed>)> {
        self.running()?;
        // SAFETY: `Exposed` drops the buffer after the registration.
        let registration = unsafe { self.context.register(span) }?;
        let exposed = Arc::new(Exposed { registration, span, _buffer: Box::new(buffer.take()) });
        let region = self.new_id();
        self.regions.insert(region, exposed.clone());
        Ok((RemoteKey { worker: self.address.worker, region }, exposed))
    }

    /// Refuses new attachments to a region.
    pub fn withdraw(&mut self, key: RemoteKey) {
        self.waiters.drop_later(Box::new(self.regions.remove(&key.region)));
    }

    pub(super) fn answer_attach(&mut self, id: u32, question: u64, body: &[u8]) -> Parsed<()> {
        let region = Reader(body).u64()?;
        let mut answer = Vec::new();
        if let (Some(exposed), Some(conn)) = (self.regions.get(&region), self.conns.get_mut(&id)) {
            let Span { address, len, .. } = exposed.span;
            answer.extend([address as u64, len as u64].into_iter().flat_map(u64::to_le_bytes));
            answer.extend(&exposed.registration.key);
            conn.pins.push((region, exposed.clone()));
        }
        let header = Header::new(Kind::Attached, question);
        self.post(id, header, Body::Owned(answer), Delivery::Eager, Purpose::Nothing);
        Ok(())
    }

    pub(super) fn unpin(&mut self, id: u32, region: u64) {
        if let Some(conn) = self.conns.get_mut(&id)
            && let Some(index) = conn.pins.iter().position(|pin| pin.0 == region)
        {
            self.waiters.drop_later(Box::new(conn.pins.swap_remove(index)));
        }
    }

    /// Asks for a region. The id that it returns must go to [`detach`](Self::detach).
    pub fn attach(&mut self, id: u32, key: RemoteKey) -> Result<u64> {
        let conn = self.conn(id)?;
        if conn.open()?.worker != key.worker {
            let text = format!("the key is of another worker than the one at {}", conn.route);
            return Err(Error::InvalidArgument(text));
        }
        let (question, region) = (self.new_id(), key.region);
        // The answer is a user too: the owner must hear of a detach even if we stop waiting.
        self.attachments
            .insert(question, Attachment { conn: id, region, key: None, pinned: false, users: 2 });
        let (header, body) = (Header::new(Kind::Attach, question), region.to_le_bytes().into());
        self.post(id, header, Body::Owned(body), Delivery::Eager, Purpose::Nothing);
        Ok(question)
    }

    pub(super) fn attached(&mut self, id: u32, question: u64, body: &[u8]) -> Parsed<()> {
        let asked = self.attachments.get_mut(&question).filter(|a| a.conn == id && a.key.is_none());
        let path = self.conns.get(&id).and_then(|conn| self.paths.get(&conn.path?));
        let (attachment, path) = asked.zip(path).ok_or("it answered no question")?;
        attachment.pinned = !body.is_empty();
        attachment.key = Some(if body.is_empty() {
            Err(Error::Closed("the key's region has been closed by its owner".into()))
        } else {
            let mut reader = Reader(body);
            let mapping = Mapping { address: reader.u64()?, len: reader.size()? };
            let key = path.endpoint.unpack_key(reader.0).map_err(|f| f.of("ucp_ep_rkey_unpack"));
            key.map(|key| (key, mapping))
        });
        self.waiters.wake(id, question);
        self.unuse(question);
        Ok(())
    }

    pub fn poll_attached(&mut self, conn: u32, id: u64) -> Option<Result<Mapping>> {
        match self.attachments.get(&id).and_then(|attachment| attachment.key.as_ref()) {
            Some(key) => Some(key.as_ref().map(|key| key.1).map_err(Error::clone)),
            None => self.ending(conn).map(Err),
        }
    }

    /// Lets go of a region, once the puts made so far have landed.
    pub fn detach(&mut self, conn: u32, id: u64) {
        if self.conn(conn).is_ok_and(|conn| conn.has_put && conn.ended.is_none()) {
            self.flush_quietly(conn, Some(id));
        }
        self.unuse(id);
    }

    pub(super) fn unuse(&mut self, id: u64) {
        let Some(attachment) = self.attachments.get_mut(&id) else { return };
        attachment.users -= 1;
        let Attachment { conn, region, users, pinned, .. } = *attachment;
        let unanswered = attachment.key.is_none();
        let open = self.ending(conn).is_none();
        if users == 0 || unanswered && !open {
            self.attachments.remove(&id);
            if open && pinned {
                self.tell(conn, Kind::Detach, region);
            }
        }
    }

    /// Starts a put or a get of local spans, each with its offset there, and gives its transfer.
    ///
    /// # Safety
    /// The spans must be of one buffer, and stay valid until `poll_transfer` is `Some`, or go to `abandon`.
    pub unsafe fn access(
        &mut self,
        conn: u32,
        id: u64,
        access: Access,
        ranges: &[(Span, usize)],
    ) -> Result<u64> {
        self.conn(conn)?.open()?;
        let Some(region @ Mapping { address, len }) = self.poll_attached(conn, id).transpose()?
        else {
            unreachable!("the caller gets a handle only after the answer");
        };
        ranges.iter().try_for_each(|&(local, offset)| check_range(len, offset, local.len))?;
        self.conn(conn)?.has_put |= access == Access::Put;
        let transfer = self.new_id();
        let is_get = access == Access::Get;
        let purpose = Purpose::Access { transfer: Some(transfer), attachment: Some(id), is_get };
        if let [(Span { memory: Memory::Cuda, .. }, _), _, ..] = ranges
            && let Some(Attachment { key: Some(Ok((key, _))), users, .. }) =
                self.attachments.get_mut(&id)
        {
            // SAFETY: the ranges are inside the region, which its owner keeps while the attachment
            // has users, and the caller vouches for the spans.
            match unsafe { start_batch(key, region, access, ranges) } {
                Ok(batch) => {
                    *users += 1;
                    self.track_batch(conn, batch, purpose);
                    return Ok(transfer);
                }
                Err(why) => log!(self, debug, "blocks go through UCX one by one: {why}"),
            }
        }
        let parts = ranges.iter().flat_map(|&(local, offset)| {
            let part = move |start| local.slice(start, PART_BYTES.min(local.len - start));
            (0..local.len).step_by(PART_BYTES).map(move |start| (part(start), offset + start))
        });
        let mut since_ping = 0;
        for (part, offset) in parts {
            // The owner does not see a put, and later pings queue behind all of it.
            if access == Access::Put && since_ping >= PART_BYTES {
                self.tell(conn, Kind::Ping, 0);
                since_ping = 0;
            }
            since_ping += part.len;
            let endpoint =
                self.conns.get(&conn).and_then(|l| Some(&self.paths.get(&l.path?)?.endpoint));
            let (Some(endpoint), Some(Attachment { key: Some(Ok((key, _))), users, .. })) =
                (endpoint, self.attachments.get_mut(&id))
            else {
                unreachable!("both were checked above");
            };
            let remote = address.wrapping_add(offset as u64);
            *users += 1;
            // SAFETY: the range is inside the region, which its owner keeps while we are attached.
            // The key stays while it has users, and the caller vouches for the spans.
            let started = unsafe {
                match access {
                    Access::Put => endpoint.put(part, remote, key),
                    Access::Get => endpoint.get(part, remote, key),
                }
            };
            self.track(conn, started, purpose, None);
        }
        Ok(transfer)
    }

    /// Starts a flush, and gives its transfer.
    pub fn flush(&mut self, conn: u32) -> Result<u64> {
        self.conn(conn)?.open()?;
        let transfer = self.new_id();
        self.flush_batches(conn, transfer);
        self.start_flush(conn, Some(transfer), None);
        Ok(transfer)
    }

    /// Starts a flush that only holds back a `Goodbye`, and the detaching of `attachment`.
    pub(super) fn flush_quietly(&mut self, conn: u32, attachment: Option<u64>) {
        self.start_flush(conn, None, attachment);
    }

    fn start_flush(&mut self, conn: u32, transfer: Option<u64>, attachment: Option<u64>) {
        let Some(started) = self.path_of(conn).map(|path| path.endpoint.flush()) else { return };
        if let Some(attachment) = attachment.and_then(|id| self.attachments.get_mut(&id)) {
            attachment.users += 1;
        }
        self.track(conn, started, Purpose::Access { transfer, attachment, is_get: false }, None);
    }
}
