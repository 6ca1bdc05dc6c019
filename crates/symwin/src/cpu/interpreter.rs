//! Not for users: what a kernel needs when Triton's interpreter runs it on the handles of a CPU
//! communicator. There a handle's watch is the address of a reference to the job.
//!
//! # Safety
//! In each function, `watch` is that of a live handle of a CPU communicator, and the addresses are
//! of aligned words in its windows.
#![expect(clippy::missing_safety_doc, reason = "it is the same for all, and stands above")]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use super::one_sided::{self, Count, has_reached, word};
use super::wait::{Awaited, wait};
use crate::blame::Ranks;
use crate::device_comm::Anchor;
use crate::job::{Job, Subject};

pub(super) fn anchor(job: &Arc<Job>) -> Arc<Anchor> {
    let watch = Arc::new(Arc::downgrade(job));
    Arc::new(Anchor::new(job, Arc::as_ptr(&watch).expose_provenance() as u64, watch, true))
}

/// The job, unless it has failed, has been dropped, or is that of the parent of a fork.
unsafe fn job(watch: usize) -> Option<Arc<Job>> {
    // SAFETY: the handle's window keeps the reference.
    let job = unsafe { &*std::ptr::with_exposed_provenance::<Weak<Job>>(watch) }.upgrade();
    job.filter(|job| !job.origin.forked())
        .filter(|job| job.check().is_ok() && !job.board.left().contains(job.rank))
}

/// Adds to a word after a release, and gives its value before.
pub unsafe fn add(watch: usize, address: usize, amount: u64) -> u64 {
    // SAFETY: the caller vouches for both.
    let (job, count) = unsafe { (job(watch), word(address)) };
    job.map_or_else(|| count.load(Relaxed), |job| one_sided::add(&job, count, amount))
}

/// Waits until a word has reached `target`. False means that the communicator has failed.
pub unsafe fn await_count(watch: usize, address: usize, target: u64) -> bool {
    // SAFETY: the caller vouches for both.
    let (job, count) = unsafe { (job(watch), word(address)) };
    job.is_some_and(|job| Count { job: &job, count, target, messages: None }.wait(true).is_ok())
}

/// The second half of barrier `index`, whose counts on this rank are at `address`.
pub unsafe fn await_barrier(watch: usize, address: usize, index: u64, peers: &[usize]) -> bool {
    // SAFETY: the caller vouches for the watch, and the barrier has two words for each rank.
    unsafe {
        job(watch).is_some_and(|job| {
            let counts = std::slice::from_raw_parts(word(address), 2 * job.size);
            let peers = peers.iter().copied().filter(|&peer| peer < job.size).collect();
            wait(&job, true, Subject::KernelBarrier(index), &mut Barrier { counts, peers }).is_ok()
        })
    }
}

/// Fails the communicator for a fault of `symwin/watch.cuh` that is the kernel's own.
pub unsafe fn give_up(watch: usize, fault: u64, values: [u64; 2]) {
    // SAFETY: the caller vouches for it.
    if let Some(job) = unsafe { job(watch) } {
        crate::device_comm::refuse(&job, fault, values);
    }
}

struct Barrier<'a> {
    counts: &'a [AtomicU64],
    peers: Ranks,
}

impl Awaited for Barrier<'_> {
    fn poll(&mut self) -> crate::Result<bool> {
        Ok(self.missing().is_empty())
    }

    fn missing(&self) -> Ranks {
        let counts = self.counts;
        let is_late =
            |&peer: &usize| !has_reached(&counts[2 * peer], counts[2 * peer + 1].load(Relaxed));
        self.peers.iter().filter(is_late).collect()
    }

    fn watched(&self) -> Ranks {
        self.missing()
    }

    fn progress(&self) -> u64 {
        0
    }
}
