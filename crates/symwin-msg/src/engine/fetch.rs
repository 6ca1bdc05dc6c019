//! Moving offered bytes out of their senders' buffers.

use std::collections::VecDeque;

use symwin_hal::Result;

use super::Engine;
use super::flight::Purpose;
use super::letter::{Bytes, Holder, Letter, Part};
use crate::Span;
use crate::buffer::Blank;
use crate::ucx::{Offer, Payload};
use crate::wire::PART_BYTES;

/// A link fetches no more than this at a time, so that other packets on its path get a turn.
const WINDOW_BYTES: usize = 2 * PART_BYTES;

#[derive(Default)]
pub(super) struct Fetches {
    queued: VecDeque<(u64, Offer, Span)>,
    bytes_in_flight: usize,
    /// Set while the queue is being started, since a fetch may end as it starts.
    starting: bool,
}

impl Engine {
    /// Starts to fetch every offered part to the place that `place` gives it.
    pub(super) fn fetch_offers(&mut self, id: u64, place: impl Fn(&Part) -> Result<(Span, Bytes)>) {
        let Some(letter) = self.letters.get_mut(&id).filter(|l| l.has_offers()) else { return };
        let label = letter.link;
        let Some(link) = self.links.get_mut(&label).filter(|l| !l.parting.said) else { return };
        let mut refused = Vec::new();
        for part in &mut letter.parts {
            let Some(offer) = part.take_offer() else { continue };
            match place(part) {
                Ok((span, bytes)) => {
                    part.bytes = bytes;
                    letter.fetching += 1;
                    link.busy += 1;
                    link.fetches.queued.push_back((id, offer, span));
                }
                Err(error) => {
                    letter.lost = Some(error);
                    refused.push(Payload::Offered(offer));
                }
            }
        }
        refused.into_iter().for_each(|offer| self.discard_payload(offer));
        self.start_fetches(label);
    }

    fn start_fetches(&mut self, id: u32) {
        if self.links.get_mut(&id).is_none_or(|l| std::mem::replace(&mut l.fetches.starting, true))
        {
            return;
        }
        while let (Some(link), Some(ucx)) = (self.links.get_mut(&id), &mut self.ucx)
            && link.fetches.bytes_in_flight < WINDOW_BYTES
            && let Some((letter, offer, span)) = link.fetches.queued.pop_front()
        {
            link.fetches.bytes_in_flight += span.len;
            // SAFETY: the span has the offer's length. The letter keeps it alive, or its reader.
            let started = unsafe { ucx.fetch(offer, span) };
            self.track(id, started, Purpose::Fetch { letter, len: span.len }, None);
        }
        self.links.entry(id).and_modify(|link| link.fetches.starting = false);
    }

    pub(super) fn part_fetched(&mut self, id: u32, letter: u64, len: usize, succeeded: bool) {
        if let Some(link) = self.links.get_mut(&id) {
            link.fetches.bytes_in_flight -= len;
            link.heard |= succeeded;
        }
        let fetched = self.letter(letter);
        fetched.fetching -= 1;
        fetched.fetch_failed |= !succeeded;
        self.settle(letter);
        self.start_fetches(id);
    }

    pub(super) fn cancel_queued_fetches(&mut self, id: u32) {
        let queued = self.links.get_mut(&id).map(|link| std::mem::take(&mut link.fetches.queued));
        for (letter, offer, _) in queued.into_iter().flatten() {
            self.discard_payload(Payload::Offered(offer));
            self.landed(id, Purpose::Fetch { letter, len: 0 }, false);
        }
    }

    /// Moves a letter out of its sender's buffers and into memory of our own.
    pub(super) fn take_in(&mut self, id: u64) {
        self.fetch_offers(id, |part| {
            Blank::new(part.len).map(|mut blank| (blank.span(), Bytes::TakingIn(blank)))
        });
    }

    /// Says whether it began to take any in.
    pub(super) fn take_in_small_offers(&mut self) -> bool {
        let mut ids = std::mem::take(&mut self.small_offers);
        ids.retain(|id| self.letters.get(id).is_some_and(Letter::has_offers));
        let (claimed, unclaimed): (_, Vec<_>) =
            ids.into_iter().partition(|id| self.letters[id].holder != Holder::Nobody);
        self.small_offers = claimed;
        unclaimed.iter().for_each(|&id| self.take_in(id));
        !unclaimed.is_empty()
    }

    pub(super) fn settle(&mut self, id: u64) {
        let Some(letter) = self.letters.get_mut(&id).filter(|l| l.fetching == 0) else { return };
        if let Err(error) = letter.settle() {
            letter.lost = Some(error);
        }
        letter.abandoned.take().into_iter().for_each(|buffers| self.sleepers.drop_later(buffers));
        self.sleepers.wake(letter.link, id);
        if letter.holder == Holder::Bin {
            self.discard(id);
        }
    }

    /// Deals with a letter whose link is down: what its sender still had is lost.
    pub(super) fn cut_off(&mut self, id: u64, wanted: bool) {
        let letter = self.letter(id);
        if !wanted && letter.holder == Holder::Nobody {
            return self.discard(id);
        }
        let offers: Vec<_> = letter.parts.iter_mut().filter_map(Part::take_offer).collect();
        letter.fetch_failed |= !offers.is_empty();
        offers.into_iter().for_each(|offer| self.discard_payload(Payload::Offered(offer)));
    }
}
