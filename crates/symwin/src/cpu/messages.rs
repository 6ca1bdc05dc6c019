//! Sends and receives on the CPU. Each ordered pair of ranks has a ring of slots at the receiver.
//! A message goes through it in chunks, each with the message's signature in its header.
//! A long one sends only its address, where the receiver can read the sender's memory.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use symwin_kernels::abi::PACK_BYTES;

use super::channel::Header;
use super::remote::Remote;
use super::strided::Packed;
use super::wait::{Awaited, review, wait};
use crate::Result;
use crate::blame::Ranks;
use crate::bootstrap::Bootstrap;
use crate::engine::Message;
use crate::job::{Job, Patience, Subject};
use crate::memory::Symmetric;
use crate::plan::Topology;

const SLOTS: u64 = 8;

pub(super) struct Messages {
    rings: Rings,
    pending: Vec<Pending>,
    tickets: u64,
    crowded: bool,
}

/// A ring is a header whose number counts the chunks taken, and then the slots.
struct Rings {
    job: Arc<Job>,
    memory: Symmetric,
    remote: Remote,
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
    buffer: Packed<'static>,
    signature: u64,
    peer: usize,
    sends: bool,
    offset: usize,
}

impl Messages {
    /// Collective. A ring takes memory only once it is used.
    pub fn new(
        job: &Arc<Job>,
        bootstrap: &Bootstrap,
        crowded: bool,
        patience: &mut Patience<'_>,
    ) -> Result<Self> {
        let chunk_bytes = Topology::host(job.size).message_slot() * PACK_BYTES;
        let memory = super::memory::share(
            job,
            bootstrap,
            (job.size * ring_bytes(chunk_bytes), 0),
            patience,
        )??;
        let rings = Rings {
            job: job.clone(),
            memory,
            remote: Remote::probe(job, bootstrap, patience)?,
            chunk_bytes,
            counts: vec![Counts::default(); job.size],
            moved: 0,
        };
        Ok(Self { rings, pending: Vec::new(), tickets: 0, crowded })
    }

    pub fn remote(&self) -> &Remote {
        &self.rings.remote
    }

    pub fn bytes(&self) -> usize {
        self.rings.memory.stride
    }

    #[inline]
    pub fn under_way(&self) -> usize {
        self.pending.len()
    }

    #[inline]
    pub fn moved(&self) -> u64 {
        self.rings.moved
    }

    /// The peers of the message with this ticket, or of all that are under way.
    pub fn peers(&self, ticket: Option<u64>) -> Ranks {
        self.pending
            .iter()
            .filter(|p| ticket.is_none_or(|ticket| ticket == p.ticket))
            .map(|p| p.peer)
            .collect()
    }

    #[inline]
    pub fn is_done(&self, ticket: Option<u64>) -> bool {
        self.pending.iter().all(|pending| ticket.is_some_and(|ticket| ticket != pending.ticket))
    }

    /// A send goes as far as it can at once.
    #[inline]
    pub fn post(&mut self, message: Message) -> Result<u64> {
        let Message { view, signature, peer, sends } = message;
        let buffer = if sends { Packed::gather(view) } else { Packed::room_for(view) }?;
        self.tickets += 1;
        let mut pending = Pending {
            ticket: self.tickets,
            buffer,
            signature: signature.pack(),
            peer,
            sends,
            offset: 0,
        };
        let is_first = || !self.pending.iter().any(|earlier| earlier.sends && earlier.peer == peer);
        if !(sends && is_first() && self.rings.send(&mut pending)) {
            self.pending.push(pending);
        }
        Ok(self.tickets)
    }

    /// Moves what can be moved without waiting. Only the first message of a pair and direction can.
    pub fn pump(&mut self) -> Result<()> {
        let (mut blocked, mut index) = ([0u64; 2], 0);
        while let Some(pending) = self.pending.get_mut(index) {
            let blocked = &mut blocked[usize::from(pending.sends)];
            let free = *blocked >> pending.peer & 1 == 0;
            if free
                && if pending.sends {
                    self.rings.send(pending)
                } else {
                    self.rings.receive(pending)?
                }
            {
                self.pending.remove(index);
            } else {
                *blocked |= 1 << pending.peer;
                index += 1;
            }
        }
        Ok(())
    }

    /// Waits for the message with this ticket, or for all.
    #[inline]
    pub fn complete(&mut self, ticket: Option<u64>) -> Result<()> {
        let (job, crowded) = (self.rings.job.clone(), self.crowded);
        wait(&job, crowded, Subject::Transfer, &mut Completion { messages: self, ticket })
    }

    /// A caller that only ever polls must still learn that the peer is gone.
    pub fn test(&mut self, ticket: u64) -> Result<bool> {
        let job = self.rings.job.clone();
        let completion = &mut Completion { messages: self, ticket: Some(ticket) };
        if !completion.poll()? {
            review(&mut Patience::glance(&job, Subject::Transfer), completion)?;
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

    /// The size of a message's next chunk. Short messages have short ones, so that the sender's
    /// copy overlaps the receiver's.
    #[inline]
    fn next_chunk(&self, pending: &Pending) -> usize {
        let bytes = pending.buffer.view.bytes();
        if self.remote.suits(bytes) {
            return bytes;
        }
        (bytes / 8).next_multiple_of(4096).clamp(4096, self.chunk_bytes).min(bytes - pending.offset)
    }

    /// Sends chunks while there are free slots, and tells whether the message is done.
    #[inline]
    fn send(&mut self, pending: &mut Pending) -> bool {
        let ring = self.ring(self.job.rank, pending.peer);
        let by_address = self.remote.suits(pending.buffer.view.bytes());
        if by_address && pending.offset > 0 {
            // SAFETY: `self` keeps the ring mapped.
            return unsafe { Header::at(ring) }.number.load(Acquire)
                == self.counts[pending.peer].sent;
        }
        for _ in 0..SLOTS / 2 {
            let counts = &mut self.counts[pending.peer];
            if counts.sent - counts.taken == SLOTS {
                // SAFETY: `self` keeps the ring mapped.
                counts.taken = unsafe { Header::at(ring) }.number.load(Acquire);
                if counts.sent.wrapping_sub(counts.taken) >= SLOTS {
                    counts.taken = counts.sent - SLOTS;
                    return false;
                }
            }
            counts.sent += 1;
            let number = counts.sent;
            let (slot, bytes) = (self.slot(ring, number), self.next_chunk(pending));
            // SAFETY: the slot is free and holds a chunk, and the message's poster vouches for its buffer.
            let header = unsafe {
                let from = pending.buffer.view.as_ptr().add(pending.offset);
                match by_address {
                    true => Header::data(slot, bytes).cast::<usize>().write(from.addr()),
                    false => from.copy_to_nonoverlapping(Header::data(slot, bytes), bytes),
                }
                Header::at(slot)
            };
            header.signature.store(pending.signature, Relaxed);
            header.number.store(number, Release);
            if self.advance(pending, bytes) {
                return !by_address;
            }
        }
        false
    }

    /// Takes chunks that have arrived, and tells whether the message is done.
    #[inline]
    fn receive(&mut self, pending: &mut Pending) -> Result<bool> {
        let ring = self.ring(pending.peer, self.job.rank);
        for _ in 0..SLOTS / 2 {
            let number = self.counts[pending.peer].received + 1;
            let slot = self.slot(ring, number);
            // SAFETY: `self` keeps the ring mapped.
            let (header, taken) = unsafe { (Header::at(slot), &Header::at(ring).number) };
            if header.number.load(Acquire) != number {
                break;
            }
            let (sent, bytes) = (header.signature.load(Relaxed), self.next_chunk(pending));
            if sent != pending.signature {
                return Err(self.job.dispute(pending.peer, sent, pending.signature));
            }
            // SAFETY: the slot holds this chunk, and the message's poster vouches for its buffer.
            unsafe {
                let (from, to) =
                    (Header::data(slot, bytes), pending.buffer.view.as_ptr().add(pending.offset));
                match self.remote.suits(bytes) {
                    true => self.remote.read(
                        &self.job,
                        pending.peer,
                        from.cast::<usize>().read(),
                        to,
                        bytes,
                    )?,
                    false => from.copy_to_nonoverlapping(to, bytes),
                }
            }
            self.counts[pending.peer].received = number;
            taken.store(number, Release);
            if self.advance(pending, bytes) {
                pending.buffer.scatter();
                return Ok(true);
            }
        }
        Ok(false)
    }

    #[inline]
    fn advance(&mut self, pending: &mut Pending, bytes: usize) -> bool {
        self.job.board.ring(self.job.rank);
        self.moved += 1;
        pending.offset += bytes;
        pending.offset == pending.buffer.view.bytes()
    }
}

struct Completion<'a> {
    messages: &'a mut Messages,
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

    fn watched(&self) -> Ranks {
        self.messages.peers(None)
    }

    #[inline]
    fn progress(&self) -> u64 {
        self.messages.moved()
    }
}
