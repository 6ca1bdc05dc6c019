//! Requests that UCX has not completed, and the callers' transfers that they belong to.

use symwin_hal::Result;

use super::{Engine, Keep};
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
        letter: u64,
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

pub(super) struct Flight {
    pub link: u32,
    pub purpose: Purpose,
    /// The label of the path that it was made on.
    pub path: u32,
    /// What UCX reads of ours until then.
    _packet: Option<(Box<RawHeader>, Body)>,
}

pub(super) enum Body {
    Owned(Vec<u8>),
    /// The caller's memory, which its transfer keeps alive.
    Lent(Span),
}

/// The requests of one call. It exists only if some did not succeed at once.
#[derive(Default)]
pub(super) struct Transfer {
    pending: usize,
    failed: bool,
    /// The buffers, once the caller has stopped waiting.
    abandoned: Option<Keep>,
}

impl Engine {
    /// Sends a packet. A failure fails the path, as later packets could not be put in order.
    pub(super) fn post(
        &mut self,
        id: u32,
        mut header: Header,
        body: Body,
        delivery: Delivery,
        purpose: Purpose,
    ) {
        let Some(link) = self.links.get_mut(&id) else { return };
        let Some(path) = link.path.and_then(|worker| self.paths.get(&worker)) else { return };
        header.link = link.name_at_peer;
        header.sequence = link.next_out.advance();
        *self.next_header = header.encode();
        let data = match &body {
            Body::Owned(bytes) => Span::of(bytes),
            Body::Lent(span) => *span,
        };
        // SAFETY: the flight keeps the header and an owned body, and the transfer a lent one.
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

    /// Counts a request in. [`landed`](Self::landed) counts it out, at once if it has ended.
    pub(super) fn track(
        &mut self,
        link: u32,
        started: Started,
        purpose: Purpose,
        packet: Option<(Box<RawHeader>, Body)>,
    ) {
        if let Purpose::Send { transfer } | Purpose::Access { transfer: Some(transfer), .. } =
            purpose
        {
            self.transfers.entry(transfer).or_default().pending += 1;
        }
        if let Purpose::Access { .. } = purpose {
            self.links.entry(link).and_modify(|link| link.busy += 1);
        }
        match started {
            Ok(Some(request)) => {
                let path = self.path_of(link).map_or(0, |path| path.label);
                self.flights.insert(request, Flight { link, purpose, path, _packet: packet });
            }
            Ok(None) => self.landed(link, purpose, true),
            Err(failure) => {
                self.fail_path_of(link, failure);
                self.landed(link, purpose, false);
            }
        }
    }

    pub(super) fn completed(&mut self, request: Request, outcome: Result<(), Failure>) {
        let Some(Flight { link, purpose, .. }) = self.flights.remove(&request) else { return };
        if let Err(failure) = outcome {
            self.fail_path_of(link, failure);
        }
        self.landed(link, purpose, outcome.is_ok());
    }

    pub(super) fn landed(&mut self, id: u32, purpose: Purpose, succeeded: bool) {
        match purpose {
            Purpose::Nothing => return,
            Purpose::Send { transfer } => return self.count_out(id, transfer, succeeded),
            Purpose::Fetch { letter, len } => self.part_fetched(id, letter, len, succeeded),
            Purpose::Access { transfer, attachment, is_get } => {
                // The owner's pings queue behind its answers.
                self.links.entry(id).and_modify(|link| link.heard |= is_get && succeeded);
                transfer.into_iter().for_each(|transfer| self.count_out(id, transfer, succeeded));
                attachment.into_iter().for_each(|attachment| self.unuse(attachment));
            }
        }
        self.links.entry(id).and_modify(|link| link.busy -= 1);
        self.advance_parting(id);
    }

    /// Ends the chosen flights of a dropped path for their callers, though UCX has not.
    pub(super) fn give_up(&mut self, path: u32, chosen: impl Fn(Purpose) -> bool) {
        let stuck = self.flights.values_mut().filter(|f| f.path == path && chosen(f.purpose));
        let stuck = stuck.map(|f| (f.link, std::mem::replace(&mut f.purpose, Purpose::Nothing)));
        for (link, purpose) in stuck.collect::<Vec<_>>() {
            self.landed(link, purpose, false);
        }
    }

    /// The peer reads no more. It will decline what it was offered, which UCX reports as success.
    pub(super) fn fail_sends(&mut self, link: u32) {
        for flight in self.flights.values().filter(|flight| flight.link == link) {
            if let Purpose::Send { transfer } = flight.purpose {
                self.transfers.entry(transfer).and_modify(|transfer| transfer.failed = true);
            }
        }
    }

    fn count_out(&mut self, link: u32, id: u64, succeeded: bool) {
        let Some(transfer) = self.transfers.get_mut(&id) else { return };
        transfer.pending -= 1;
        transfer.failed |= !succeeded;
        if transfer.pending > 0 {
            return;
        }
        match transfer.abandoned.take() {
            Some(buffers) => self.abandon(id, buffers),
            None => self.sleepers.wake(link, id),
        }
    }

    /// After `Some`, UCX no longer touches the transfer's buffers.
    pub fn poll_transfer(&mut self, link: u32, id: u64) -> Option<Result<()>> {
        let outcome = match self.transfers.get(&id) {
            None => return Some(Ok(())),
            Some(transfer) if transfer.pending > 0 => return None,
            // A failure ends the link, whose reason says more.
            Some(transfer) if transfer.failed => Err(self.ending(link)?),
            Some(_) => Ok(()),
        };
        self.transfers.remove(&id);
        Some(outcome)
    }

    pub(super) fn in_flight(&self, transfer: u64) -> bool {
        self.transfers.get(&transfer).is_some_and(|transfer| transfer.pending > 0)
    }

    /// Takes over the buffers of a transfer that nobody waits for any more.
    pub fn abandon(&mut self, id: u64, buffers: Keep) {
        match self.transfers.get_mut(&id) {
            Some(transfer) if transfer.pending > 0 => transfer.abandoned = Some(buffers),
            _ => {
                self.transfers.remove(&id);
                self.sleepers.drop_later(buffers);
            }
        }
    }
}
