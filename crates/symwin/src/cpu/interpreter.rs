//! Not for users: what a kernel needs when Triton's interpreter runs it on the handles of a CPU
//! communicator. There a handle's watch is the address of a `Watch`.
//!
//! # Safety
//! In each function, `watch` is that of a live handle of a CPU communicator, and the addresses are
//! of aligned words in its windows.
#![expect(clippy::missing_safety_doc, reason = "it is the same for all, and stands above")]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use super::one_sided::{self, Count, has_reached, word};
use super::wait::{Awaited, wait};
use crate::blame::Ranks;
use crate::handle::Anchor;
use crate::hosts::{Order, Orders, Vigil};
use crate::job::{Job, Subject};

struct Watch {
    job: Weak<Job>,
    orders: OnceLock<Weak<Orders>>,
}

pub(super) fn anchor(job: &Arc<Job>) -> Arc<Anchor> {
    let watch = Arc::new(Watch { job: Arc::downgrade(job), orders: OnceLock::new() });
    Arc::new(Anchor::new(job, Arc::as_ptr(&watch).expose_provenance() as u64, watch, true))
}

/// Lets kernels reach other hosts.
pub(crate) fn attach(anchor: &Anchor, orders: &Arc<Orders>) {
    if let Some(watch) = anchor.watch.downcast_ref::<Watch>() {
        watch.orders.get_or_init(|| Arc::downgrade(orders));
    }
}

unsafe fn orders(watch: usize) -> Option<Arc<Orders>> {
    // SAFETY: the handle's window keeps the watch.
    unsafe { job(watch).and((*std::ptr::with_exposed_provenance::<Watch>(watch)).orders.get()) }?
        .upgrade()
}

/// The job, unless it has failed, has been dropped, or is that of the parent of a fork.
unsafe fn job(watch: usize) -> Option<Arc<Job>> {
    // SAFETY: the handle's window keeps the watch.
    let job = unsafe { &*std::ptr::with_exposed_provenance::<Watch>(watch) }.job.upgrade();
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
            let counts = std::slice::from_raw_parts(word(address), 2 * job.whole_size());
            let peers = peers.iter().copied().filter(|&peer| peer < job.whole_size());
            let subject = Subject::KernelBarrier(index);
            let Some(world) = &job.world else {
                let barrier = &mut Barrier { counts, peers: peers.collect() };
                return wait(&job, true, subject, barrier).is_ok();
            };
            let mut vigil = Vigil::new(subject);
            loop {
                let missing: Vec<_> = peers.clone().filter(|&peer| is_late(counts, peer)).collect();
                if missing.is_empty() || vigil.review(&job, world, missing).is_err() {
                    return job.check().is_ok();
                }
                std::thread::sleep(Duration::from_micros(200));
            }
        })
    }
}

/// Puts or gets `own`, which is an address and a length, on a rank of another host. `range` and
/// `signal` are the id of a window, or zero, and an offset. False means that the communicator has failed.
pub unsafe fn access(
    watch: usize,
    (peer, gets): (usize, bool),
    [(window, offset), (signals, signal_offset)]: [(u64, u64); 2],
    own: (usize, usize),
    amount: u64,
) -> bool {
    let order = Order { window, offset, bytes: 0, signals, signal_offset, amount };
    // SAFETY: the caller vouches for the watch and the bytes.
    unsafe {
        orders(watch).is_some_and(|orders| {
            if gets { orders.get(peer, order, own) } else { orders.put(peer, order, own) }.is_ok()
        })
    }
}

/// Waits until other hosts have carried out this rank's puts.
pub unsafe fn settle(watch: usize) -> bool {
    // SAFETY: the caller vouches for it.
    unsafe { orders(watch) }.is_some_and(|orders| orders.settle().is_ok())
}

/// Fails the communicator for a fault of `symwin/watch.cuh` that is the kernel's own.
pub unsafe fn give_up(watch: usize, fault: u64, values: [u64; 2]) {
    // SAFETY: the caller vouches for it.
    if let Some(job) = unsafe { job(watch) } {
        crate::device_comm::refuse(&job, fault, values);
    }
}

fn is_late(counts: &[AtomicU64], peer: usize) -> bool {
    !has_reached(&counts[2 * peer], counts[2 * peer + 1].load(Relaxed))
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
        self.peers.iter().filter(|&peer| is_late(self.counts, peer)).collect()
    }

    fn watched(&self) -> Ranks {
        self.missing()
    }

    fn progress(&self) -> u64 {
        0
    }
}
