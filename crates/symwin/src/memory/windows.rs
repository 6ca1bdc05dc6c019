//! Finding the window that a buffer lies in.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use super::symmetric::Symmetric;
use crate::base::{Result, View, invalid};

/// An offset takes 40 bits of a place, and a window's id the next 23. The last marks a registered buffer.
const OFFSET_BITS: u32 = 40;
pub(crate) const ALIGNMENT: usize = 16;
/// The most bytes of a rank's part.
pub(crate) const MAX_WINDOW_BYTES: usize = (ALIGNMENT << OFFSET_BITS) - 1;

/// Where in a window a buffer lies.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Place {
    /// Zero for ordinary memory; else the window's id above the offset in units of 16 bytes.
    pub word: u64,
    /// With no stride, the base is a table of the parts' addresses, on the communicator's device.
    pub base: usize,
    pub stride: usize,
    /// The size of each part.
    pub bytes: usize,
}

impl Place {
    /// The address of the buffer that `peer` has at `word`, if that is in the same window as this
    /// one and has room for `bytes`. Only for the CPU.
    #[inline]
    pub fn locate(self, peer: usize, word: u64, bytes: usize) -> Option<usize> {
        let offset = (word & ((1 << OFFSET_BITS) - 1)) as usize * ALIGNMENT;
        let shared = self.word != 0 && word >> OFFSET_BITS == self.word >> OFFSET_BITS;
        let part = || match self.stride {
            // SAFETY: a place with a word is in a live window, whose table has every rank.
            0 => unsafe { *std::ptr::with_exposed_provenance::<usize>(self.base).add(peer) },
            stride => self.base + peer * stride,
        };
        (shared && offset + bytes <= self.bytes).then(|| part() + offset)
    }
}

/// The live windows of a communicator, by the address of this rank's part.
#[derive(Default)]
pub(crate) struct Windows {
    by_address: BTreeMap<usize, Known>,
    /// The memory of signals, counters and barriers, with its bytes. No collective is given it.
    words: Vec<(Weak<Symmetric>, usize)>,
    made: u64,
}

struct Known {
    id: u64,
    base: usize,
    stride: usize,
    bytes: usize,
    alive: Weak<Symmetric>,
}

impl Windows {
    /// The id of the next window, which is the same on every rank.
    pub fn next_id(&mut self) -> Result<u64> {
        self.made += 1;
        if self.made >> (u64::BITS - 1 - OFFSET_BITS) != 0 {
            return Err(invalid!("a communicator can make {} windows in its life", self.made - 1));
        }
        Ok(self.made)
    }

    /// This rank's part is `bytes` from `start`. Every rank's is aligned.
    pub fn insert(&mut self, id: u64, (start, bytes): (usize, usize), memory: &Arc<Symmetric>) {
        self.by_address.retain(|_, known| known.alive.strong_count() > 0);
        let known = Known {
            id,
            base: memory.base,
            stride: memory.stride,
            bytes,
            alive: Arc::downgrade(memory),
        };
        self.by_address.insert(start, known);
    }

    /// Counts `memory`, which holds signals, while it lives.
    pub fn insert_words(&mut self, memory: &Arc<Symmetric>) {
        self.words.retain(|(memory, _)| memory.strong_count() > 0);
        self.words.push((Arc::downgrade(memory), memory.stride));
    }

    /// The bytes of this rank's signals.
    pub fn word_bytes(&self) -> usize {
        self.words
            .iter()
            .filter(|(memory, _)| memory.strong_count() > 0)
            .map(|(_, bytes)| bytes)
            .sum()
    }

    /// The id of the allocated window in whose own part a contiguous view lies, and its offset there.
    pub fn find(&self, view: &View<'_>) -> Option<(u64, usize)> {
        self.around(view).filter(|(known, _)| known.stride != 0).map(|(known, at)| (known.id, at))
    }

    /// The memory of the window `id`, if this rank still has it.
    pub fn get(&self, id: u64) -> Option<Arc<Symmetric>> {
        self.by_address.values().find(|known| known.id == id)?.alive.upgrade()
    }

    #[inline]
    fn around(&self, view: &View<'_>) -> Option<(&Known, usize)> {
        let (start, known) = self.by_address.range(..=view.address).next_back()?;
        let offset = view.address - start;
        let inside = offset.saturating_add(view.bytes()) <= known.bytes;
        (inside && known.alive.strong_count() > 0).then_some((known, offset))
    }

    /// The memory of the live windows, without registered ones.
    pub fn allocated(&self) -> impl Iterator<Item = Arc<Symmetric>> {
        let allocated = self.by_address.values().filter(|known| known.stride != 0);
        allocated.filter_map(|known| known.alive.upgrade())
    }

    /// The bytes of this rank's parts, without registered ones.
    pub fn bytes(&self) -> usize {
        self.by_address
            .values()
            .filter(|known| known.alive.strong_count() > 0)
            .map(|known| known.stride)
            .sum()
    }

    /// The address of the buffer that `peer` has at `word`, and what keeps that mapped, if this rank
    /// still has the window and it has room for `bytes`.
    pub fn reach(&self, peer: usize, word: u64, bytes: usize) -> Option<(usize, Arc<Symmetric>)> {
        let known = self.by_address.values().find(|known| known.id == word >> OFFSET_BITS)?;
        let memory = known.alive.upgrade()?;
        let place = Place { word, base: known.base, stride: known.stride, bytes: known.bytes };
        Some((place.locate(peer, word, bytes)?, memory))
    }

    /// A buffer that is strided or unaligned counts as ordinary memory wherever it lies.
    #[inline]
    pub fn place(&self, view: &View<'_>) -> Place {
        let suits = |&(_, offset): &(_, usize)| {
            offset.is_multiple_of(ALIGNMENT) && view.layout.is_contiguous()
        };
        let Some((known, offset)) = self.around(view).filter(suits) else {
            return Place::default();
        };
        let word = known.id << OFFSET_BITS | (offset / ALIGNMENT) as u64;
        Place { word, base: known.base, stride: known.stride, bytes: known.bytes }
    }
}
