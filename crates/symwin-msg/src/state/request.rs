//! Requests that UCX has not completed, and the callers' transfers that they belong to.

use symwin_hal::Result;

use super::{KeepAlive, WorkerState};
use crate::Span;
use crate::ucx::{Delivery, Failure, Request, Started};
use crate::wire::{Header, Kind, RawHeader};

/// Who cares when a request completes.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Nothing,
    Send {
        transfer: u64,
    },
    Fetch {
        message: u64,
        len: usize,
    },
    /// A put, get or flush.
    Access {
        transfer: Option<u64>,
        attachment: Option<u64>,
        is_get: bool,
    },
}

impl Purpose {
    pub fn writes_here(self) -> bool {
        matches!(self, Self::Fetch { .. } | Self::Access { is_get: true, .. })
    }
}

pub(super) struct PendingRequest {
    pub conn: u32,
    pub purpose: Purpose,
    /// The label of the path that it was made on.
    pub path: u32,
    /// What UCX reads of ours until then.
    _packet: Option<(Box<RawHeader>, Body)>,
}

pub(super) enum Body {
    Owned(Vec<u8>),
    /// The caller's memory, which its transfer keeps alive.
    Borrowed(Span),
}

/// The requests of one call. It exists only if some did not succeed at once.
#[derive(Default)]
pub(super) struct Transfer {
    pending: usize,
    failed: bool,
    /// The buffers, once the caller has stopped waiting.
    abandoned: Option<KeepAlive>,
}

impl WorkerState {
    /// Sends a packet. A failure fails the path, as later packets could not be put in order.
    pub(super) fn post(
        &mut self,
        id: u32,
        mut header: Header,
        body: Body,
        delivery: Delivery,
        purpose: Purpose,
    ) {
        let Some(conn) = self.conns.get_mut(&id) else { return };
        let Some(path) = conn.path.and_then(|worker| self.paths.get(&worker)) else { return };
        header.conn = conn.name_at_peer;
        header.sequence = conn.next_out.advance();
        *self.next_header = header.encode();
        let data = match &body {
            Body::Owned(bytes) => Span::of(bytes),
            Body::Borrowed(span) => *span,
        };
        // SAFETY: the request keeps the header and an owned body, and the transfer a borrowed one.
        let started = unsafe { path.endpoint.send(&raw const *self.next_header, data, delivery) };
        if started != Ok(None) {
            let packet = (std::mem::take(&mut self.next_header), body);
            self.track(id, started, purpose, Some(packet));
        }
    }

    /// Sends a packet that has no body.
    pub(super) fn tell(&mut self, id: u32, kind: Kind, word: u64) {
        let body = Body::Owned(Vec::new());
        self.post(id, Header::new(kind, word), body, Delivery::Eager, Purpose::Nothing);
    }

    /// Counts a request in. [`count_ended`](Self::count_ended) counts it out.
    pub(super) fn count_in(&mut self, conn: u32, purpose: Purpose) {
        if let Purpose::Send { transfer } | Purpose::Access { transfer: Some(transfer), .. } =
            purpose
        {
            self.transfers.entry(transfer).or_default().pending += 1;
        }
        if let Purpose::Access { .. } = purpose {
            self.conns.entry(conn).and_modify(|conn| conn.busy += 1);
        }
    }

    /// Counts a request of UCX's in, and out at once if it has ended.
    pub(super) fn track(
        &mut self,
        conn: u32,
        started: Started,
        purpose: Purpose,
        packet: Option<(Box<RawHeader>, Body)>,
    ) {
        self.count_in(conn, purpose);
        match started {
            Ok(Some(request)) => {
                let path = self.path_of(conn).map_or(0, |path| path.label);
                self.requests
                    .insert(request, PendingRequest { conn, purpose, path, _packet: packet });
            }
            Ok(None) => self.count_ended(conn, purpose, true),
            Err(failure) => {
                self.fail_path_of(conn, failure);
                self.count_ended(conn, purpose, false);
            }
        }
    }

    pub(super) fn completed(&mut self, request: Request, outcome: Result<(), Failure>) {
        let Some(PendingRequest { conn, purpose, .. }) = self.requests.remove(&request) else {
            return;
        };
        if let Err(failure) = outcome {
            self.fail_path_of(conn, failure);
        }
        self.count_ended(conn, purpose, outcome.is_ok());
    }

    pub(super) fn count_ended(&mut self, id: u32, purpose: Purpose, succeeded: bool) {
        match purpose {
            Purpose::Nothing => return,
            Purpose::Send { transfer } => return self.count_out(id, transfer, succeeded),
            Purpose::Fetch { message, len } => self.part_fetched(id, message, len, succeeded),
            Purpose::Access { transfer, attachment, is_get } => {
                // The owner's pings queue behind its answers.
                self.conns.entry(id).and_modify(|conn| conn.heard |= is_get && succeeded);
                transfer.into_iter().for_each(|transfer| self.count_out(id, transfer, succeeded));
                attachment.into_iter().for_each(|attachment| self.unuse(attachment));
            }
        }
        self.conns.entry(id).and_modify(|conn| conn.busy -= 1);
        self.advance_close(id);
    }

    /// Ends the chosen requests of a dropped path for their callers, though UCX has not.
    pub(super) fn give_up(&mut self, path: u32, chosen: impl Fn(Purpose) -> bool) {
        let stuck = self.requests.values_mut().filter(|f| f.path == path && chosen(f.purpose));
        let stuck = stuck.map(|f| (f.conn, std::mem::replace(&mut f.purpose, Purpose::Nothing)));
        for (conn, purpose) in stuck.collect::<Vec<_>>() {
            self.count_ended(conn, purpose, false);
        }
    }

    /// The peer reads no more. It will decline what it was offered, which UCX reports as success.
    pub(super) fn fail_sends(&mut self, conn: u32) {
        for request in self.requests.values().filter(|request| request.conn == conn) {
            if let Purpose::Send { transfer } = request.purpose {
                self.transfers.entry(transfer).and_modify(|transfer| transfer.failed = true);
            }
        }
    }

    fn count_out(&mut self, conn: u32, id: u64, succeeded: bool) {
        let Some(transfer) = self.transfers.get_mut(&id) else { return };
        transfer.pending -= 1;
        transfer.failed |= !succeeded;
        if transfer.pending > 0 {
            return;
        }
        match transfer.abandoned.take() {
            Some(buffers) => self.abandon(id, buffers),
            None => self.waiters.wake(conn, id),
        }
    }

    /// After `Some`, UCX no longer touches the transfer's buffers.
    pub fn poll_transfer(&mut self, conn: u32, id: u64) -> Option<Result<()>> {
        let outcome = match self.transfers.get(&id) {
            None => return Some(Ok(())),
            Some(transfer) if transfer.pending > 0 => return None,
            // A failure ends the connection, whose reason says more.
            Some(transfer) if transfer.failed => Err(self.ending(conn)?),
            Some(_) => Ok(()),
        };
        self.transfers.remove(&id);
        Some(outcome)
    }

    pub(super) fn in_flight(&self, transfer: u64) -> bool {
        self.transfers.get(&transfer).is_some_and(|transfer| transfer.pending > 0)
    }

    /// Takes over the buffers of a transfer that nobody waits for any more.
    pub fn abandon(&mut self, id: u64, buffers: KeepAlive) {
        match self.transfers.get_mut(&id) {
            Some(transfer) if transfer.pending > 0 => transfer.abandoned = Some(buffers),
            _ => {
                self.transfers.remove(&id);
                self.waiters.drop_later(buffers);
            }
        }
    }
}
