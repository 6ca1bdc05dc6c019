//! Receiving: a letter is claimed, and then read.
//!
//! A receive hands over no buffer until it has a letter, and a letter is consumed only by a read
//! that has ended. So a receive may be cancelled at any point, and the letter goes back.

use symwin_hal::{Error, Result};

use super::letter::{Bytes, Holder, Letter, Part, Parts};
use super::link::{Long, SMALL_BYTES, cost};
use super::{Engine, Keep};
use crate::inbox::{ANY_LINK, Entry, Filter};
use crate::ucx::{Expected, Payload};
use crate::wire::{Envelope, Header, Kind};
use crate::{Memory, Span, device};

/// Where a letter is read to. The caller has checked that it fits.
#[derive(Clone, Copy)]
pub(crate) enum Target<'a> {
    /// All frames, end to end.
    Whole(Span),
    Frames(&'a [Span]),
}

impl Target<'_> {
    pub fn spans(&self) -> &[Span] {
        match self {
            Self::Whole(span) => std::slice::from_ref(span),
            Self::Frames(spans) => spans,
        }
    }

    fn of(self, part: &Part) -> Span {
        match self {
            Self::Whole(span) => span.slice(part.position, part.len),
            Self::Frames(spans) => spans[part.frame].slice(part.offset, part.len),
        }
    }
}

/// What a waiting receive has been handed.
pub(super) enum Grant {
    Letter(u64),
    /// A message that came whole. Most receives take its bytes as they are, so it is not filed.
    Bare(Entry, Header, Vec<u8>),
}

/// What a receive takes.
pub(crate) enum Taken {
    /// A claimed letter, and its length.
    Letter(Entry, usize),
    /// A message that has been consumed.
    Bytes(Vec<u8>),
    /// The length of one that is in the buffer of the receive's [`Landing`].
    Placed(usize),
}

/// A receive into host memory, of one tag.
#[derive(Clone, Copy)]
pub(crate) struct Landing {
    pub ticket: u64,
    pub link: u32,
    pub tag: u64,
    pub buffer: Span,
}

impl Engine {
    pub(super) fn file_single(&mut self, link: u32, header: Header, payload: Payload) {
        let entry = Entry { id: self.new_id(), link, channel: header.channel, tag: header.word };
        // A link that is closed here has no receives of its own, but the worker's would match.
        let wanted = self.links.get(&link).is_some_and(|link| !link.parting.asked_here);
        match payload {
            Payload::Here(bytes) if wanted => match self.inbox.take_receive(&entry) {
                Some((owner, ticket)) => {
                    self.granted.insert(ticket, Grant::Bare(entry, header, bytes));
                    self.sleepers.wake(owner, ticket);
                }
                None => self.file(Letter::single(link, header, Payload::Here(bytes))),
            },
            payload => self.file(Letter::single(link, header, payload)),
        }
    }

    /// The letter of a grant, which is filed if it was bare.
    fn letter_of(&mut self, grant: Grant) -> u64 {
        match grant {
            Grant::Letter(id) => id,
            Grant::Bare(entry, header, bytes) => {
                let letter = Letter::single(entry.link, header, Payload::Here(bytes));
                self.letters.entry(entry.id).or_insert(letter).holder = Holder::Receive;
                entry.id
            }
        }
    }

    fn claimed(&mut self, id: u64) -> Taken {
        let letter = self.letter(id);
        letter.holder = Holder::Receive;
        Taken::Letter(letter.entry(id), letter.envelope.nbytes())
    }

    pub(super) fn letters_where(&self, wanted: impl Fn(&Letter) -> bool) -> Vec<u64> {
        let found = self.letters.iter().filter(|(_, letter)| wanted(letter));
        let mut ids: Vec<_> = found.map(|(&id, _)| id).collect();
        ids.sort_unstable();
        ids
    }

    pub(super) fn letter(&mut self, id: u64) -> &mut Letter {
        self.letters.get_mut(&id).expect("a letter stays while it is claimed or being fetched")
    }

    /// Files a letter whose parts have all been announced.
    pub(super) fn file(&mut self, letter: Letter) {
        let id = self.new_id();
        if letter.has_offers()
            && letter.envelope.nbytes() <= SMALL_BYTES
            && letter.envelope.frames.iter().all(|frame| frame.memory == Memory::Host)
        {
            self.small_offers.push(id);
        }
        self.letters.insert(id, letter);
        self.put_back(id);
    }

    /// Gives a letter to the receive that is due, or to the inbox.
    pub fn put_back(&mut self, id: u64) {
        let Some(letter) = self.letters.get_mut(&id) else { return };
        letter.holder = Holder::Nobody;
        match self.links.get(&letter.link) {
            Some(link) if !link.parting.asked_here => {
                if let Some((link, ticket)) = self.inbox.deliver(letter.entry(id)) {
                    letter.holder = Holder::Receive;
                    self.granted.insert(ticket, Grant::Letter(id));
                    self.sleepers.wake(link, ticket);
                }
            }
            // Nobody will read it. It goes when the link is torn down.
            Some(link) if link.up => {}
            _ => self.discard(id),
        }
    }

    /// Why no more letters will come for `filter`, if none will.
    fn exhausted(&mut self, filter: Filter) -> Option<Error> {
        if filter.link == ANY_LINK { self.running().err() } else { self.ending(filter.link) }
    }

    pub fn probe(&mut self, filter: Filter) -> Result<Option<Envelope>> {
        match self.inbox.peek(filter) {
            Some(entry) => Ok(Some(self.letter(entry.id).envelope.clone())),
            None => self.exhausted(filter).map_or(Ok(None), Err),
        }
    }

    /// Claims a letter that is there, or else queues the receive and gives its ticket.
    pub fn claim(&mut self, filter: Filter) -> Result<Result<Taken, u64>> {
        if let Some(entry) = self.inbox.take(filter) {
            return Ok(Ok(self.claimed(entry.id)));
        }
        self.exhausted(filter).map_or(Ok(()), Err)?;
        let ticket = self.new_id();
        self.inbox.wait(ticket, filter);
        Ok(Err(ticket))
    }

    /// The header that the link's next packet has, if it is a whole message for this receive.
    fn header_for(&self, Landing { ticket, link: id, tag, .. }: Landing) -> Option<Header> {
        let link = self.links.get(&id)?;
        let header = Header { link: id, sequence: link.next_in, ..Header::new(Kind::Single, tag) };
        (link.is_between_messages() && self.inbox.is_first(ticket, id)).then_some(header)
    }

    /// Like [`spin`](Self::spin), but the receive's message may go straight to its buffer.
    ///
    /// # Safety
    /// The buffer is writable during the call. If this says that there was work, `poll_claim` for
    /// the ticket must come next, under the same lock.
    #[inline]
    pub unsafe fn spin_into(&mut self, rounds: usize, landing: Landing) -> bool {
        let (Some(header), Some(ucx)) = (self.header_for(landing), &mut self.ucx) else {
            return self.spin(rounds);
        };
        let place = landing.buffer.slice(0, landing.buffer.len.min(self.limits.max_message_bytes));
        // SAFETY: the caller vouches for the buffer.
        let (worked, got) = unsafe { ucx.progress_into(rounds, Expected::new(header, place)) };
        if let Some(len) = got.len
            && let Some(link) = self.links.get_mut(&landing.link)
        {
            (link.heard, link.next_in) = (true, got.header.sequence);
            if got.is_in_part() {
                // The buffer is only lent for this call, so the rest is gathered apart from it.
                let long = link.long.insert(Long::new(header, len));
                // SAFETY: that many bytes have just been written there.
                long.bytes.extend(unsafe { std::slice::from_raw_parts(place.address, got.filled) });
            } else {
                self.inbox.cancel(landing.ticket, landing.link);
                self.repay(landing.link, cost(len));
                self.placed = Some(len);
            }
        }
        self.follow_up(worked || got.len.is_some())
    }

    /// One round in which the link's next message, if it has `tag` and comes whole, goes to `sink`.
    /// Tells whether it did. `None` if a receive with `filter` would not have to wait for that one.
    pub fn spin_to(
        &mut self,
        filter: Filter,
        tag: u64,
        sink: &mut dyn FnMut(&[u8]),
    ) -> Option<bool> {
        let (id, link) = (filter.link, self.links.get(&filter.link)?);
        if !link.is_between_messages() || self.inbox.peek(filter).is_some() {
            return None;
        }
        let header = Header { link: id, sequence: link.next_in, ..Header::new(Kind::Single, tag) };
        let mut taken = None;
        self.ucx.as_mut()?.progress_to(header.encode(), &mut |bytes| {
            taken = Some(bytes.len());
            sink(bytes);
        });
        if let (Some(len), Some(link)) = (taken, self.links.get_mut(&id)) {
            link.heard = true;
            link.next_in.advance();
            self.repay(id, cost(len));
        }
        self.follow_up(true);
        Some(taken.is_some())
    }

    /// After `Some`, the ticket is spent. A message shorter than `bare_below` may come as bytes.
    pub fn poll_claim(
        &mut self,
        ticket: u64,
        filter: Filter,
        bare_below: usize,
    ) -> Option<Result<Taken>> {
        if let Some(len) = self.placed.take() {
            return Some(Ok(Taken::Placed(len)));
        }
        match self.granted.remove(&ticket) {
            Some(Grant::Bare(entry, _, bytes)) if bytes.len() < bare_below => {
                self.repay(entry.link, cost(bytes.len()));
                return Some(Ok(Taken::Bytes(bytes)));
            }
            Some(grant) => {
                let id = self.letter_of(grant);
                return Some(Ok(self.claimed(id)));
            }
            None => {}
        }
        let error = self.exhausted(filter)?;
        self.inbox.cancel(ticket, filter.link);
        Some(Err(error))
    }

    pub fn cancel_claim(&mut self, ticket: u64, filter: Filter) {
        match self.granted.remove(&ticket) {
            Some(grant) => {
                let id = self.letter_of(grant);
                self.put_back(id);
            }
            None => self.inbox.cancel(ticket, filter.link),
        }
    }

    pub fn envelope(&mut self, id: u64) -> &Envelope {
        &self.letter(id).envelope
    }

    /// Consumes a letter that is one run of bytes in our memory, and hands them over.
    pub fn take_bytes(&mut self, id: u64) -> Option<Vec<u8>> {
        let [Part { bytes: Bytes::Here(bytes), .. }] = &mut self.letter(id).parts[..] else {
            return None;
        };
        let bytes = std::mem::take(bytes);
        self.discard(id);
        Some(bytes)
    }

    /// Reads a claimed letter, over as many calls as it takes. After `Some`, UCX no longer touches
    /// the target and the letter is consumed.
    ///
    /// # Safety
    /// The target must be the same each time, and be writable until `Some` or go to `abandon_read`.
    pub unsafe fn poll_read(&mut self, id: u64, target: Target<'_>) -> Option<Result<()>> {
        if self.letter(id).fetching > 0 {
            return None;
        }
        self.fetch_offers(id, |part| Ok((target.of(part), Bytes::Read(target.of(part)))));
        let letter = self.letter(id);
        let outcome = match letter.lost.clone() {
            _ if letter.fetching > 0 => return None,
            Some(error) => Err(error),
            None if letter.fetch_failed || letter.has_offers() => {
                let link = letter.link;
                Err(self.ending(link)?)
            }
            None => letter.parts.iter().try_for_each(|part| match &part.bytes {
                // SAFETY: the caller vouches for the target, whose slice has the part's length.
                Bytes::Here(bytes) => unsafe { device::copy(Span::of(bytes), target.of(part)) },
                _ => Ok(()),
            }),
        };
        self.discard(id);
        Some(outcome)
    }

    /// Takes over the buffers of a read that nobody waits for any more, and puts the letter back.
    pub fn abandon_read(&mut self, id: u64, buffers: Keep) {
        let letter = self.letter(id);
        let used = letter.parts.iter().any(|part| matches!(part.bytes, Bytes::Read(_)));
        // With `abandoned` set, an earlier reader's fetches are in flight, and this one began none.
        if used && letter.abandoned.is_none() {
            letter.abandoned = Some(buffers);
            self.settle(id);
        } else {
            self.sleepers.drop_later(buffers);
        }
        self.put_back(id);
    }

    /// Consumes a letter.
    pub fn discard(&mut self, id: u64) {
        let letter = self.letter(id);
        if letter.fetching > 0 {
            letter.holder = Holder::Bin;
        } else if let Some(Letter { link, envelope, parts, .. }) = self.letters.remove(&id) {
            self.discard_parts(parts);
            self.repay(link, cost(envelope.nbytes().saturating_add(envelope.header.len())));
        }
        if self.small_offers.last() == Some(&id) {
            self.small_offers.pop();
        }
    }

    pub(super) fn discard_parts(&mut self, mut parts: Parts) {
        for offer in parts.iter_mut().filter_map(Part::take_offer) {
            self.discard_payload(Payload::Offered(offer));
        }
    }
}
