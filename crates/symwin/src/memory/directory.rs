//! Host memory in which ranks offer their own GPU allocations to each other, at any time.
//!
//! An owner writes an offer in one of its slots. Each peer maps the allocation when it suits it, and
//! answers with the address. An offer's id is never used again, so an answer cannot be taken for that to a
//! later offer in the slot. Each rank writes only its own part.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use symwin_hal::gpu::IpcHandle;

use super::host;
use super::symmetric::Symmetric;
use crate::base::{MAX_RANKS, Result};
use crate::control::{LocalGroup, Peers};

/// The most allocations that a rank offers at once.
pub(crate) const SLOTS: usize = 1024;

/// One of a rank's allocations, which its peers may map.
#[derive(Clone, Copy, Default)]
pub(crate) struct Offer {
    pub id: u64,
    pub handle: IpcHandle,
    /// Its size, or zero if the program has asked for it to be shared.
    pub unasked_bytes: usize,
}

/// Words that are valid while `id` is not zero.
#[repr(C)]
struct Posted<const WORDS: usize> {
    id: AtomicU64,
    words: [AtomicU64; WORDS],
}

impl<const WORDS: usize> Posted<WORDS> {
    fn store(&self, id: u64, words: [u64; WORDS]) {
        self.id.store(0, SeqCst);
        self.words.iter().zip(words).for_each(|(slot, word)| slot.store(word, SeqCst));
        self.id.store(id, SeqCst);
    }

    fn load(&self) -> Option<(u64, [u64; WORDS])> {
        let (id, words) = (self.id.load(SeqCst), self.words.each_ref().map(|it| it.load(SeqCst)));
        (id != 0 && self.id.load(SeqCst) == id).then_some((id, words))
    }
}

#[repr(C)]
struct Part {
    /// How often its offers have changed.
    version: AtomicU64,
    /// No later slot has ever had an offer, so its pages need not be touched.
    used: AtomicUsize,
    offers: [Posted<9>; SLOTS],
    answers: [[Posted<1>; SLOTS]; MAX_RANKS],
}

pub(crate) struct Directory {
    parts: Symmetric,
    rank: usize,
    size: usize,
}

impl Directory {
    /// Collective.
    pub fn new(group: &LocalGroup, peers: &mut Peers<'_>) -> Result<Result<Self>> {
        let parts = host::share(group, (size_of::<Part>(), 0), peers)?;
        Ok(parts.map(|parts| Self { parts, rank: group.rank, size: group.size }))
    }

    fn part(&self, rank: usize) -> &Part {
        assert!(rank < self.size);
        // SAFETY: `self` keeps the part mapped, and atomics are valid with any contents.
        unsafe { &*std::ptr::with_exposed_provenance(self.parts.part(rank)) }
    }

    /// Changes after any rank has made or withdrawn an offer.
    pub fn version(&self) -> u64 {
        (0..self.size).map(|rank| self.part(rank).version.load(SeqCst)).sum()
    }

    pub fn offer(&self, slot: usize, Offer { id, handle, unasked_bytes }: Offer) {
        let (own, words) = (self.part(self.rank), handle.0.as_chunks().0);
        let word =
            |i| words.get(i).map_or(unasked_bytes as u64, |&bytes| u64::from_ne_bytes(bytes));
        own.offers[slot].store(id, std::array::from_fn(word));
        own.used.fetch_max(slot + 1, SeqCst);
        own.version.fetch_add(1, SeqCst);
    }

    pub fn withdraw(&self, slot: usize) {
        self.offer(slot, Offer::default());
    }

    /// Each offer that `owner` has, after its slot.
    pub fn offers(&self, owner: usize) -> impl Iterator<Item = (usize, Offer)> {
        let part = self.part(owner);
        let slots = part.offers.iter().take(part.used.load(SeqCst)).enumerate();
        slots.filter_map(|(slot, offer)| {
            let (id, words) = offer.load()?;
            let handle = IpcHandle(std::array::from_fn(|i| words[i / 8].to_ne_bytes()[i % 8]));
            Some((slot, Offer { id, handle, unasked_bytes: words[8] as usize }))
        })
    }

    /// Says where this rank has mapped an offer. An answer that never comes is a refusal.
    pub fn answer(&self, owner: usize, slot: usize, id: u64, address: u64) {
        self.part(self.rank).answers[owner][slot].store(id, [address]);
    }

    /// Where `peer` has mapped this rank's offer `id`, if it has.
    pub fn answer_of(&self, peer: usize, slot: usize, id: u64) -> Option<u64> {
        let (answered, [address]) = self.part(peer).answers[self.rank][slot].load()?;
        (answered == id).then_some(address)
    }
}
