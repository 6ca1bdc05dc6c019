//! Sends and receives on the CPU. Each ordered pair of ranks has a ring of slots at the receiver.
//! A message goes through it in chunks, each with the message's signature in its header.
//!
//! A long one is *offered* instead: a slot says where it is, and the receiver reads it from the
//! sender's window or through the kernel. If it can do neither, it declines, and chunks follow.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use symwin_hal::host::{claim_line, copy_between_cores, copy_out, copy_piece};
use symwin_kernels::abi::PACK_BYTES;

use super::channel::Header;
use super::cross_memory::{CrossMemory, check_owner};
use super::pieces::overlapping_piece;
use super::wait::{Awaited, review, spin, wait};
use crate::base::{Ranks, Result};
use crate::control::{Deadline, LocalGroup, Peers, Subject};
use crate::engine::Message;
use crate::memory::{Packed, Symmetric, Windows, host};
use crate::plan::{Interconnect, Topology};

const SLOTS: u64 = 8;
const LEAST_CHUNK_BYTES: usize = 4096;
/// A shorter message gains too little from an offer to wait for its receive.
const OFFERED_BYTES: usize = 16 << 10;
/// The bit of a slot's signature that marks an offer.
const OFFER: u64 = 1 << 63;

/// A buffer's address in the sender's process, and its place among the windows.
type Offer = [u64; 2];

pub(crate) struct ShmMessages {
    rings: Rings,
    /// The first message of each peer and direction, which alone can move.
    pending: Vec<Pending>,
    /// Those behind it, if there are any.
    queued: BTreeMap<(usize, bool), VecDeque<Pending>>,
    crowded: bool,
}

/// A ring is a header and then the slots. The header's number counts the slots taken, and its
/// signature is the number of the last offer that was declined.
struct Rings {
    group: Arc<LocalGroup>,
    memory: Symmetric,
    cross_memory: CrossMemory,
    windows: Windows,
    chunk_bytes: usize,
    counts: Vec<Counts>,
    /// All the chunks sent and received.
    moved: u64,
}

/// The chunks between this rank and one peer.
#[derive(Clone, Copy, Default)]
struct Counts {
    sent: u64,
    received: u64,
    /// Those sent that the peer was last seen to have taken.
    taken: u64,
}

struct Pending {
    ticket: u64,
    signature: u64,
    peer: usize,
    sends: bool,
    is_started: bool,
    stage: Stage,
    /// What is left of its contiguous bytes, and how many there were.
    rest: Range<usize>,
    bytes: usize,
    /// Holds those bytes for a strided view.
    packed: Option<Box<Packed<'static>>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Chunks,
    /// A send that is to be offered, with its place among the windows.
    ToOffer(u64),
    Offered,
}

impl ShmMessages {
    /// Collective. A ring takes memory only once it is used.
    pub fn new(group: &Arc<LocalGroup>, crowded: bool, peers: &mut Peers<'_>) -> Result<Self> {
        let chunk_bytes =
            Topology::new(group.size, Interconnect::SharedMemory).message_slot() * PACK_BYTES;
        assert!(chunk_bytes >= LEAST_CHUNK_BYTES);
        let memory = host::share(group, (group.size * ring_bytes(chunk_bytes), 0), peers)??;
        let rings = Rings {
            group: group.clone(),
            memory,
            cross_memory: CrossMemory::probe(group, peers)?,
            windows: Windows::default(),
            chunk_bytes,
            counts: vec![Counts::default(); group.size],
            moved: 0,
        };
        Ok(Self { rings, pending: Vec::new(), queued: BTreeMap::new(), crowded })
    }

    pub fn cross_memory(&self) -> &CrossMemory {
        &self.rings.cross_memory
    }

    /// The rank's windows. They are kept here, since a long message is read from the sender's.
    #[inline]
    pub fn windows(&self) -> &Windows {
        &self.rings.windows
    }

    pub fn windows_mut(&mut self) -> &mut Windows {
        &mut self.rings.windows
    }

    pub fn bytes(&self) -> usize {
        self.rings.memory.stride
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.pending.is_empty()
    }

    #[inline]
    pub fn moved(&self) -> u64 {
        self.rings.moved
    }

    /// The peers that a wait for this ticket, or for all, needs. A batch needs those of all its messages.
    pub fn peers(&self, ticket: Option<u64>) -> Ranks {
        let lasts = self.queued.values().filter_map(VecDeque::back);
        let all = self.pending.iter().chain(lasts).filter(|it| ticket.is_none() || !it.is_started);
        all.chain(ticket.and_then(|ticket| self.find(ticket))).map(|it| it.peer).collect()
    }

    #[inline]
    fn find(&self, ticket: u64) -> Option<&Pending> {
        let queued =
            |line: &'_ VecDeque<Pending>| line.binary_search_by_key(&ticket, |it| it.ticket).ok();
        let first = self.pending.iter().find(|pending| pending.ticket == ticket);
        first.or_else(|| self.queued.values().find_map(|line| line.get(queued(line)?)))
    }

    #[inline]
    pub fn is_done(&self, ticket: Option<u64>) -> bool {
        !self.is_busy() || ticket.is_some_and(|ticket| self.find(ticket).is_none())
    }

    /// A send goes as far as it can at once.
    #[inline]
    pub fn post(&mut self, ticket: u64, message: Message) -> Result<()> {
        if !message.is_started && self.pass(&message)? {
            return Ok(());
        }
        self.post_in_line(ticket, message)
    }

    /// The same without waiting at all.
    #[inline(never)]
    pub fn post_in_line(&mut self, ticket: u64, message: Message) -> Result<()> {
        let Message { view, signature, peer, sends, is_started, .. } = message;
        let (bytes, mut start, mut stage, mut packed) =
            (view.bytes(), view.address, Stage::Chunks, None);
        if sends && bytes >= OFFERED_BYTES {
            let word = self.rings.windows.place(&view).word;
            if word != 0 || self.rings.cross_memory.works() {
                stage = Stage::ToOffer(word);
            }
        }
        if !view.layout.is_contiguous() {
            let copy = if sends { Packed::gather(view) } else { Packed::room_for(view) }?;
            start = packed.insert(Box::new(copy)).view.address;
        }
        let (signature, rest) = (signature.pack(), start..start + bytes);
        let mut pending =
            Pending { ticket, signature, peer, sends, is_started, stage, rest, bytes, packed };
        if self.pending.iter().any(|first| (first.peer, first.sends) == (peer, sends)) {
            self.queued.entry((peer, sends)).or_default().push_back(pending);
        } else if !(sends && self.rings.send(&mut pending)) {
            self.pending.push(pending);
        }
        Ok(())
    }

    /// The short way, for a message of one chunk while no other is under way. It tells whether the
    /// message has gone or come, after a short wait at most. If not, nothing has happened.
    #[inline(always)]
    fn pass(&mut self, message: &Message) -> Result<bool> {
        let &Message { ref view, signature, peer, sends, .. } = message;
        let bytes = view.bytes();
        if bytes > LEAST_CHUNK_BYTES || !view.layout.is_contiguous() || !self.pending.is_empty() {
            return Ok(false);
        }
        let (signature, stage, rest) =
            (signature.pack(), Stage::Chunks, view.address..view.address + bytes);
        let pending = &mut Pending {
            ticket: 0,
            signature,
            peer,
            sends,
            is_started: false,
            stage,
            rest,
            bytes,
            packed: None,
        };
        if sends {
            Ok(self.rings.send(pending))
        } else {
            spin(self.crowded, || self.rings.receive(pending))
        }
    }

    /// Moves what can be moved without waiting.
    pub fn pump(&mut self) -> Result<()> {
        let mut index = 0;
        while let Some(pending) = self.pending.get_mut(index) {
            let is_done = if pending.sends {
                self.rings.send(pending)
            } else {
                self.rings.receive(pending)?
            };
            let line = (pending.peer, pending.sends);
            if !is_done {
                index += 1;
            } else if let Some(next) = self.queued.get_mut(&line).and_then(VecDeque::pop_front) {
                *pending = next;
            } else {
                self.queued.remove(&line);
                self.pending.remove(index);
            }
        }
        Ok(())
    }

    /// Lets the started messages progress, and tells whether any is still under way.
    pub fn progress(&mut self) -> Result<bool> {
        if self.is_busy() {
            self.rings.group.check().and_then(|()| self.pump())?;
        }
        Ok(self.is_busy())
    }

    /// Waits for the message with this ticket, or for all.
    #[inline]
    pub fn complete(&mut self, group: &LocalGroup, ticket: Option<u64>) -> Result<()> {
        wait(group, self.crowded, Subject::Transfer, &mut Completion { messages: self, ticket })
    }

    /// A caller that only ever polls must still learn that the peer is gone.
    pub fn test(&mut self, group: &LocalGroup, ticket: u64) -> Result<bool> {
        let completion = &mut Completion { messages: self, ticket: Some(ticket) };
        if !completion.poll()? {
            review(&mut Deadline::for_one_review(group, Subject::Transfer), completion)?;
        }
        Ok(self.is_done(Some(ticket)))
    }
}

fn ring_bytes(chunk_bytes: usize) -> usize {
    Header::PADDED + SLOTS as usize * (Header::PADDED + chunk_bytes)
}

impl Rings {
    #[inline]
    fn ring(&self, from: usize, to: usize) -> usize {
        self.memory.part(to) + from * ring_bytes(self.chunk_bytes)
    }

    #[inline]
    fn slot(&self, ring: usize, chunk: u64) -> usize {
        ring + Header::PADDED + (chunk % SLOTS) as usize * (Header::PADDED + self.chunk_bytes)
    }

    #[inline]
    fn next_chunk(&self, pending: &Pending) -> usize {
        overlapping_piece(pending.bytes, LEAST_CHUNK_BYTES)
            .min(self.chunk_bytes)
            .min(pending.rest.len())
    }

    /// Fills slots while there are free ones, and tells whether the message is done.
    #[inline(always)]
    fn send(&mut self, pending: &mut Pending) -> bool {
        let ring = self.ring(self.group.rank, pending.peer);
        // SAFETY: `self` keeps the ring mapped.
        let answer = unsafe { Header::at(ring) };
        if pending.stage == Stage::Offered {
            let offer = self.counts[pending.peer].sent;
            if answer.number.load(Acquire) != offer {
                return false;
            }
            if answer.signature.load(Relaxed) != offer {
                return true;
            }
            pending.stage = Stage::Chunks;
        }
        for _ in 0..SLOTS / 2 {
            let counts = &mut self.counts[pending.peer];
            if counts.sent - counts.taken == SLOTS {
                counts.taken = answer.number.load(Acquire);
                if counts.sent.wrapping_sub(counts.taken) >= SLOTS {
                    counts.taken = counts.sent - SLOTS;
                    return false;
                }
            }
            counts.sent += 1;
            let number = counts.sent;
            let slot = self.slot(ring, number);
            // SAFETY: `self` keeps the ring mapped.
            let header = unsafe { Header::at(slot) };
            if let Stage::ToOffer(word) = pending.stage {
                let offer = [pending.rest.start as u64, word];
                // SAFETY: the slot is free, and its data is aligned.
                unsafe { Header::data(slot, size_of::<Offer>()).cast::<Offer>().write(offer) };
                header.signature.store(pending.signature | OFFER, Relaxed);
                pending.stage = Stage::Offered;
                self.publish(&header.number, number);
                return false;
            }
            let bytes = self.next_chunk(pending);
            // SAFETY: the slot is free and holds a chunk, and the message's poster vouches for its buffer.
            unsafe { copy_between_cores(pending.take(bytes), Header::data(slot, bytes), bytes) };
            header.signature.store(pending.signature, Relaxed);
            self.publish(&header.number, number);
            if pending.rest.is_empty() {
                self.claim_next_slot(ring, pending.peer);
                return true;
            }
        }
        false
    }

    /// Fetches the cache line that the next send will write, while this rank does other things.
    #[inline(always)]
    fn claim_next_slot(&self, ring: usize, peer: usize) {
        let Counts { sent, taken, .. } = self.counts[peer];
        if sent - taken < SLOTS {
            // SAFETY: `self` keeps the ring mapped.
            claim_line(&unsafe { Header::at(self.slot(ring, sent + 1)) }.signature);
        }
    }

    /// Takes what has arrived, and tells whether the message is done.
    #[inline(always)]
    fn receive(&mut self, pending: &mut Pending) -> Result<bool> {
        let ring = self.ring(pending.peer, self.group.rank);
        for _ in 0..SLOTS / 2 {
            let number = self.counts[pending.peer].received + 1;
            let slot = self.slot(ring, number);
            // SAFETY: `self` keeps the ring mapped.
            let (header, answer) = unsafe { (Header::at(slot), Header::at(ring)) };
            if header.number.load(Acquire) != number {
                break;
            }
            let sent = header.signature.load(Relaxed);
            if sent == pending.signature {
                let bytes = self.next_chunk(pending);
                // SAFETY: the slot holds this chunk, and the message's poster vouches for its buffer.
                unsafe {
                    copy_out(Header::data(slot, bytes), pending.take(bytes), bytes, pending.bytes)
                };
            } else if sent != pending.signature | OFFER {
                return Err(self.group.dispute(pending.peer, sent & !OFFER, pending.signature));
            } else if !self.read_offer(slot, pending)? {
                answer.signature.store(number, Relaxed);
            }
            self.counts[pending.peer].received = number;
            self.publish(&answer.number, number);
            if pending.rest.is_empty() {
                pending.packed.iter().for_each(|packed| packed.scatter());
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Tells whether this rank can reach the sender's buffer.
    #[inline(never)]
    fn read_offer(&self, slot: usize, pending: &mut Pending) -> Result<bool> {
        // SAFETY: the slot holds an offer, and its data is aligned.
        let [address, word] =
            unsafe { Header::data(slot, size_of::<Offer>()).cast::<Offer>().read() };
        let (peer, bytes) = (pending.peer, pending.rest.len());
        if let Some((from, _mapped)) = self.windows.reach(peer, word, bytes) {
            let (from, to) = (std::ptr::with_exposed_provenance::<u8>(from), pending.take(bytes));
            // SAFETY: `reach` checked the source against its window, and the message's poster
            // vouches for its buffer. Both may be in one window, and overlap.
            unsafe {
                match from.addr().abs_diff(to.addr()) < bytes {
                    true => from.copy_to(to, bytes),
                    false => copy_piece(from, to, bytes, bytes),
                }
            };
            check_owner(&self.group, peer, false)?;
        } else if self.cross_memory.works() {
            // SAFETY: the message's poster vouches for its buffer.
            unsafe {
                self.cross_memory.read(
                    &self.group,
                    peer,
                    address as usize,
                    pending.take(bytes),
                    bytes,
                )
            }?;
        }
        Ok(pending.rest.is_empty())
    }

    #[inline]
    fn publish(&mut self, count: &AtomicU64, number: u64) {
        count.store(number, Release);
        self.group.status.ring(self.group.rank);
        self.moved += 1;
    }
}

impl Pending {
    /// The next `bytes` of the buffer, which then count as moved.
    #[inline]
    fn take(&mut self, bytes: usize) -> *mut u8 {
        self.rest.start += bytes;
        std::ptr::with_exposed_provenance_mut(self.rest.start - bytes)
    }
}

struct Completion<'a> {
    messages: &'a mut ShmMessages,
    ticket: Option<u64>,
}

impl Awaited for Completion<'_> {
    #[inline]
    fn poll(&mut self) -> Result<bool> {
        self.messages.pump().map(|()| self.messages.is_done(self.ticket))
    }

    fn missing(&self) -> Ranks {
        self.messages.peers(self.ticket)
    }

    fn status(&self) -> Ranks {
        self.messages.peers(None)
    }

    #[inline]
    fn progress(&self) -> u64 {
        self.messages.moved()
    }
}
