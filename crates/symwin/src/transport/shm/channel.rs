//! The one primitive of the CPU's collectives: a *step*, in which every rank publishes a slot and
//! waits for everyone else's.
//!
//! Each rank alternates between two slots. It fills one again two steps later, after it has seen
//! every peer's next step, which a peer only takes when it has finished reading. So a step needs
//! no second barrier. The step's number, the call's signature and the first 40 bytes share a cache
//! line, so a small message is one transfer, with the check of agreement included.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use symwin_hal::host::claim_line;

use super::messages::ShmMessages;
use super::wait::{Awaited, wait};
use crate::base::{Ranks, Result};
use crate::control::{LocalGroup, Peers, Subject};
use crate::engine::{Collective, Scale};
use crate::memory::{Symmetric, host};
use crate::plan::{HOST_STEP_BYTES, Kind, Signature};

const SLOT_BYTES: usize = 4096 + HOST_STEP_BYTES;
pub(crate) const CHANNEL_BYTES: usize = 2 * SLOT_BYTES;

/// The start of a slot.
#[repr(C)]
pub(super) struct Header {
    /// Written last.
    pub number: AtomicU64,
    pub signature: AtomicU64,
    scale: AtomicU64,
}

impl Header {
    /// The room before data that does not fit in the header's cache line.
    pub const PADDED: usize = 128;

    /// # Safety
    /// `slot` is the start of a slot that stays mapped for `'a`.
    #[inline]
    pub unsafe fn at<'a>(slot: usize) -> &'a Self {
        // SAFETY: a header is all atomics, which are valid with any contents.
        unsafe { &*std::ptr::with_exposed_provenance(slot) }
    }

    /// Where a slot keeps `bytes` of data.
    #[inline]
    pub fn data(slot: usize, bytes: usize) -> *mut u8 {
        let inline = bytes <= 64 - size_of::<Self>();
        std::ptr::with_exposed_provenance_mut(
            slot + if inline { size_of::<Self>() } else { Self::PADDED },
        )
    }
}

pub(crate) struct Channel {
    group: Arc<LocalGroup>,
    slots: Slots,
    call: u64,
    /// The number of that call's first step.
    first_step: u64,
    signature: u64,
    scale: u64,
    pub crowded: bool,
    /// They progress while a step waits.
    pub messages: ShmMessages,
}

struct Slots {
    memory: Symmetric,
    steps: u64,
}

impl Channel {
    /// Collective.
    pub fn new(
        group: &Arc<LocalGroup>,
        crowded: bool,
        steps: u64,
        peers: &mut Peers<'_>,
    ) -> Result<Self> {
        let memory = host::symmetric(group, CHANNEL_BYTES, peers)??;
        let messages = ShmMessages::new(group, crowded, peers)?;
        Ok(Self {
            group: group.clone(),
            slots: Slots { memory, steps },
            call: 0,
            first_step: 0,
            signature: 0,
            scale: 0,
            crowded,
            messages,
        })
    }

    /// No step may follow until [`take_slots`](Self::take_slots).
    pub fn release_slots(&mut self) {
        self.slots.memory = Symmetric { base: 0, stride: 0, mapping: Box::new(()) };
    }

    /// Collective.
    pub fn take_slots(&mut self, peers: &mut Peers<'_>) -> Result<Result<()>> {
        let memory = host::symmetric(&self.group, CHANNEL_BYTES, peers)?;
        Ok(memory.map(|memory| self.slots.memory = memory))
    }

    /// The other ranks, starting with the next.
    #[inline]
    pub fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        (self.group.rank + 1..self.group.size).chain(0..self.group.rank)
    }

    /// Makes the next steps part of this call.
    #[inline]
    pub fn begin(&mut self, number: u64, request: &Collective<'_>) {
        (self.call, self.signature) = (number, request.signature.pack());
        self.first_step = self.slots.steps + 1;
        self.scale = if let Scale::Value(bits) = request.scale { bits } else { 0 };
        self.group.status.record_call(self.group.rank, number, self.signature);
    }

    /// After a fault: whether every rank had come to this call, so that data may have moved.
    #[cold]
    pub fn have_all_come(&self) -> bool {
        let has_come = |rank| {
            self.slots.has_arrived(rank)
                && self.slots.header(rank).signature.load(Relaxed) == self.signature
        };
        self.slots.steps > self.first_step || (0..self.group.size).all(has_come)
    }

    /// Where to write the `bytes` that the next step publishes.
    #[inline]
    pub fn outgoing(&self, bytes: usize) -> *mut u8 {
        debug_assert!(bytes <= HOST_STEP_BYTES);
        Header::data(self.slots.address(self.group.rank, self.slots.steps + 1), bytes)
    }

    /// The `bytes` that `rank` published in the last step. They stay until this rank's next step.
    #[inline]
    pub fn incoming(&self, rank: usize, bytes: usize) -> *const u8 {
        Header::data(self.slots.address(rank, self.slots.steps), bytes)
    }

    /// The scale that `rank` published in the last step.
    #[inline]
    pub fn scale(&self, rank: usize) -> u64 {
        self.slots.header(rank).scale.load(Relaxed)
    }

    /// A step that publishes a few words, which [`word`](Self::word) reads.
    pub fn tell(&mut self, words: &[u64]) -> Result<()> {
        self.tell_while(words, || {})
    }

    /// The same, with `work` as in [`step_while`](Self::step_while).
    pub fn tell_while(&mut self, words: &[u64], work: impl FnOnce()) -> Result<()> {
        // SAFETY: a slot has room for them.
        unsafe {
            self.outgoing(size_of_val(words))
                .copy_from_nonoverlapping(words.as_ptr().cast(), size_of_val(words))
        };
        self.step_while(work)
    }

    /// A step that tells whether something `holds` on every rank.
    pub fn all(&mut self, holds: bool) -> Result<bool> {
        self.tell(&[holds.into()])?;
        Ok((0..self.group.size).all(|rank| self.word(rank, 0, 1) != 0))
    }

    /// Word `index` of the `count` that `rank` told.
    pub fn word(&self, rank: usize, index: usize, count: usize) -> u64 {
        // SAFETY: a slot's data is aligned, and has room for them.
        unsafe { self.incoming(rank, 8 * count).cast::<u64>().add(index).read() }
    }

    /// Collective, as a part of call `number`. Gives every rank's bytes end to end, if they are `wanted`.
    ///
    /// It takes as many steps as the longest needs. Each begins with its rank's length.
    pub fn pool(&mut self, number: u64, own: &[u8], wanted: bool) -> Result<Vec<u8>> {
        const WORD: usize = size_of::<u64>();
        const PIECE: usize = HOST_STEP_BYTES - WORD;
        self.begin(number, &Collective::bare(Signature::of(Kind::Barrier)));
        let (mut all, mut start, mut longest) = (vec![Vec::new(); self.group.size], 0, 1);
        while start < longest {
            let (slot, piece) =
                (self.outgoing(HOST_STEP_BYTES), own.get(start..).unwrap_or_default());
            // SAFETY: the slot has room for the length and a piece.
            unsafe {
                slot.cast::<u64>().write(own.len() as u64);
                slot.add(WORD).copy_from_nonoverlapping(piece.as_ptr(), piece.len().min(PIECE));
            }
            self.step()?;
            for (rank, bytes) in all.iter_mut().enumerate() {
                let slot = self.incoming(rank, HOST_STEP_BYTES);
                // SAFETY: the peer has written that much, and leaves it until this rank's next step.
                unsafe {
                    let length = slot.cast::<u64>().read() as usize;
                    let piece = if wanted { length.saturating_sub(start).min(PIECE) } else { 0 };
                    bytes.extend_from_slice(std::slice::from_raw_parts(slot.add(WORD), piece));
                    longest = longest.max(length);
                }
            }
            start += PIECE;
        }
        Ok(all.concat())
    }

    /// Publishes this rank's slot, waits for all the others, and checks that they are in the same call.
    #[inline]
    pub fn step(&mut self) -> Result<()> {
        self.step_while(|| {})
    }

    /// A step that does `work`, which needs nothing of the peers, while its news is on the way.
    ///
    /// A peer that gives up says so before it reuses its buffers. So the later steps of a call first look
    /// for a fault, and what was read from those buffers before a step is good.
    #[inline(always)]
    pub fn step_while(&mut self, work: impl FnOnce()) -> Result<()> {
        if self.slots.steps >= self.first_step {
            fence(Acquire);
            self.group.check()?;
        }
        self.publish();
        work();
        self.await_peers()
    }

    #[inline(always)]
    fn publish(&mut self) {
        let group = &*self.group;
        self.slots.steps += 1;
        let own = self.slots.header(group.rank);
        own.signature.store(self.signature, Relaxed);
        own.scale.store(self.scale, Relaxed);
        own.number.store(self.slots.steps, Release);
        // The doorbell's fence waits for that store. While it travels, a peer's slot is fetched
        // and the clock is read.
        self.slots.has_arrived(if group.rank == 0 { group.size - 1 } else { 0 });
        group.record.date();
        group.status.ring(group.rank);
    }

    #[inline(always)]
    fn await_peers(&mut self) -> Result<()> {
        let (group, slots) = (&*self.group, &self.slots);
        let arrivals =
            &mut StepWait { slots, messages: &mut self.messages, next: 0, size: group.size };
        wait(group, self.crowded, Subject::Call(self.call, self.signature), arrivals)?;
        slots.claim_next(group.rank);
        let signatures = (0..group.size).map(|rank| slots.header(rank).signature.load(Relaxed));
        if signatures.clone().all(|signature| signature == self.signature) {
            return Ok(());
        }
        Err(group.mismatch(self.call, signatures))
    }
}

impl Slots {
    #[inline]
    fn address(&self, rank: usize, step: u64) -> usize {
        self.memory.part(rank) + (step % 2) as usize * SLOT_BYTES
    }

    #[inline]
    fn header(&self, rank: usize) -> &Header {
        // SAFETY: `self` keeps the slots mapped.
        unsafe { Header::at(self.address(rank, self.steps)) }
    }

    /// Fetches the cache line that the next step will write, while this rank does other things. The
    /// peers have all arrived at this step, and so finished with that slot.
    #[inline]
    fn claim_next(&self, rank: usize) {
        // SAFETY: `self` keeps the slots mapped.
        claim_line(&unsafe { Header::at(self.address(rank, self.steps + 1)) }.signature);
    }

    #[inline]
    fn has_arrived(&self, rank: usize) -> bool {
        self.header(rank).number.load(Acquire) == self.steps
    }
}

struct StepWait<'a> {
    slots: &'a Slots,
    messages: &'a mut ShmMessages,
    /// Every rank below this has arrived.
    next: usize,
    size: usize,
}

impl Awaited for StepWait<'_> {
    #[inline(always)]
    fn poll(&mut self) -> Result<bool> {
        while self.next < self.size && self.slots.has_arrived(self.next) {
            self.next += 1;
        }
        if self.next < self.size && self.messages.is_busy() {
            self.messages.pump()?;
        }
        Ok(self.next == self.size)
    }

    fn missing(&self) -> Ranks {
        (self.next..self.size).filter(|&rank| !self.slots.has_arrived(rank)).collect()
    }

    fn status(&self) -> Ranks {
        Ranks(1 << self.next.min(self.size - 1) | self.messages.peers(None).0)
    }

    #[inline]
    fn progress(&self) -> u64 {
        self.next as u64 + self.messages.moved()
    }
}
