//! The one primitive of the CPU's collectives: a *step*, in which every rank publishes a slot and
//! waits for everyone else's.
//!
//! Each rank alternates between two slots. It fills one again two steps later, after it has seen
//! every peer's next step, which a peer only takes when it has finished reading. So a step needs
//! no second barrier. The step's number, the call's signature and the first 48 bytes share a cache
//! line, so a small message is one transfer, with the check of agreement included.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use crate::Result;
use crate::blame::Ranks;
use crate::bootstrap::Bootstrap;
use crate::engine::Request;
use crate::job::{Job, Patience, Subject};
use crate::memory::Symmetric;
use crate::plan::HOST_STEP_BYTES;

const LINE: usize = 64;
/// Data that fits beside the header.
const INLINE_BYTES: usize = LINE - size_of::<Header>();
const SLOT_BYTES: usize = 4096 + HOST_STEP_BYTES;

/// About 20 µs of polling, where each rank has a core.
const SPINS: u32 = 500;
/// Yielding answers faster than a futex, so it goes on this long before the thread sleeps.
const YIELD_FOR: Duration = Duration::from_millis(2);

#[repr(C)]
struct Header {
    step: AtomicU64,
    signature: AtomicU64,
}

pub(super) struct Channel {
    job: Arc<Job>,
    slots: Symmetric,
    steps: u64,
    call: u64,
    signature: u64,
    spins: u32,
}

impl Channel {
    /// Collective. `crowded` says that ranks outnumber cores, so spinning would only delay a peer.
    pub fn new(job: &Arc<Job>, bootstrap: &Bootstrap, crowded: bool, steps: u64) -> Result<Self> {
        let patience = &mut Patience::new(job, Subject::Creation);
        let slots = super::symmetric(job, bootstrap, 2 * SLOT_BYTES, patience)??;
        let spins = if crowded { 0 } else { SPINS };
        Ok(Self { job: job.clone(), slots, steps, call: 0, signature: 0, spins })
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.job.rank
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.job.size
    }

    /// The other ranks, starting with the next.
    #[inline]
    pub fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        (self.rank() + 1..self.size()).chain(0..self.rank())
    }

    /// Makes the next steps part of this call.
    #[inline]
    pub fn begin(&mut self, request: &Request<'_>) {
        (self.call, self.signature) = (request.number, request.signature.pack());
        self.job.board.record_call(self.rank(), request.number, request.signature);
    }

    /// Where to write the `bytes` that the next step publishes.
    #[inline]
    pub fn outgoing(&self, bytes: usize) -> *mut u8 {
        self.data(self.rank(), self.steps + 1, bytes)
    }

    /// The `bytes` that `rank` published in the last step. They stay until this rank's next step.
    #[inline]
    pub fn incoming(&self, rank: usize, bytes: usize) -> *const u8 {
        self.data(rank, self.steps, bytes)
    }

    /// Publishes this rank's slot, waits for all the others, and checks that they are in the same call.
    #[inline]
    pub fn step(&mut self) -> Result<()> {
        self.steps += 1;
        let own = self.header(self.rank());
        own.signature.store(self.signature, Relaxed);
        own.step.store(self.steps, Release);
        self.job.board.ring(self.rank());
        let mut agreed = true;
        for peer in self.peers() {
            let mut spins = self.spins;
            while !self.has_arrived(peer) {
                if spins == 0 {
                    self.wait_for(peer)?;
                    break;
                }
                spins -= 1;
                std::hint::spin_loop();
            }
            agreed &= self.header(peer).signature.load(Relaxed) == self.signature;
        }
        if agreed {
            return Ok(());
        }
        Err(self.job.mismatch(
            self.call,
            (0..self.size()).map(|rank| self.header(rank).signature.load(Relaxed)),
        ))
    }

    #[inline(never)]
    fn wait_for(&self, peer: usize) -> Result<()> {
        let missing = || self.peers().filter(|&peer| !self.has_arrived(peer)).collect::<Ranks>();
        let mut patience = Patience::new(&self.job, Subject::Call(self.call, self.signature));
        loop {
            if patience.waited() < YIELD_FOR {
                std::thread::yield_now();
            } else {
                self.job.board.sleep(peer, || self.has_arrived(peer));
                let late = missing();
                if late.contains(peer) {
                    patience.review(late, missing)?;
                }
            }
            if self.has_arrived(peer) {
                return Ok(());
            }
        }
    }

    #[inline]
    fn has_arrived(&self, peer: usize) -> bool {
        self.header(peer).step.load(Acquire) == self.steps
    }

    #[inline]
    fn slot(&self, rank: usize, step: u64) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(
            self.slots.part(rank) + (step % 2) as usize * SLOT_BYTES,
        )
    }

    #[inline]
    fn header(&self, rank: usize) -> &Header {
        // SAFETY: every slot begins with a header, which is all atomics, and `self` keeps it mapped.
        unsafe { &*self.slot(rank, self.steps).cast() }
    }

    #[inline]
    fn data(&self, rank: usize, step: u64, bytes: usize) -> *mut u8 {
        debug_assert!(bytes <= HOST_STEP_BYTES);
        self.slot(rank, step).wrapping_add(if bytes <= INLINE_BYTES {
            size_of::<Header>()
        } else {
            2 * LINE
        })
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.job.leave();
    }
}
