//! Not for users: what a kernel needs when Triton's interpreter runs it on the handles of a CPU
//! communicator. There a handle's watch is the address of a `CpuWatch`.
//!
//! # Safety
//! In each function, `watch` is that of a live handle of a CPU communicator, and the addresses are
//! of aligned words in its windows.
#![expect(clippy::missing_safety_doc, reason = "it is the same for all, and stands above")]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use super::one_sided::Count;
use crate::base::{Ranks, Result};
use crate::control::{Deadline, LocalGroup, Subject};
use crate::memory::{HandleSource, add_count, count_at, has_reached, refuse_kernel_argument};
use crate::transport::shm::{Awaited, wait};
use crate::transport::ucx::{RmaClient, RmaRequest};

struct CpuWatch {
    group: Weak<LocalGroup>,
    client: OnceLock<Weak<RmaClient>>,
}

pub(super) fn handles(group: &Arc<LocalGroup>) -> Arc<HandleSource> {
    let watch = Arc::new(CpuWatch { group: Arc::downgrade(group), client: OnceLock::new() });
    Arc::new(HandleSource::new(group, Arc::as_ptr(&watch).expose_provenance() as u64, watch, true))
}

/// Lets kernels reach other hosts.
pub(crate) fn attach(handles: &HandleSource, client: &Arc<RmaClient>) {
    if let Some(watch) = handles.watch.downcast_ref::<CpuWatch>() {
        watch.client.get_or_init(|| Arc::downgrade(client));
    }
}

unsafe fn client(watch: usize) -> Option<Arc<RmaClient>> {
    // SAFETY: the handle's window keeps the watch.
    unsafe {
        group(watch).and((*std::ptr::with_exposed_provenance::<CpuWatch>(watch)).client.get())
    }?
    .upgrade()
}

/// The group, unless it has failed, has been dropped, or is that of the parent of a fork.
unsafe fn group(watch: usize) -> Option<Arc<LocalGroup>> {
    // SAFETY: the handle's window keeps the watch.
    let group = unsafe { &*std::ptr::with_exposed_provenance::<CpuWatch>(watch) }.group.upgrade();
    group
        .filter(|group| !group.origin.forked())
        .filter(|group| group.check().is_ok() && !group.status.left().contains(group.rank))
}

/// Adds to a word after a release, and gives its value before.
pub unsafe fn add(watch: usize, address: usize, amount: u64) -> u64 {
    // SAFETY: the caller vouches for both.
    let (group, count) = unsafe { (group(watch), count_at(address)) };
    group.map_or_else(|| count.load(Relaxed), |group| add_count(&group, count, amount))
}

/// Waits until a word has reached `target`. False means that the communicator has failed.
pub unsafe fn await_count(watch: usize, address: usize, target: u64) -> bool {
    // SAFETY: the caller vouches for both.
    let (group, count) = unsafe { (group(watch), count_at(address)) };
    group.is_some_and(|group| {
        Count { group: &group, count, target, messages: None }.wait(true).is_ok()
    })
}

/// The second half of barrier `index`, whose counts on this rank are at `address`.
pub unsafe fn await_barrier(watch: usize, address: usize, index: u64, peers: &[usize]) -> bool {
    // SAFETY: the caller vouches for the watch, and the barrier has two words for each rank.
    unsafe {
        group(watch).is_some_and(|group| {
            let counts = std::slice::from_raw_parts(count_at(address), 2 * group.world_size());
            let peers = peers.iter().copied().filter(|&peer| peer < group.world_size());
            let subject = Subject::KernelBarrier(index);
            if group.membership.is_none() {
                let barrier = &mut Barrier { counts, peers: peers.collect() };
                return wait(&group, true, subject, barrier).is_ok();
            }
            let mut deadline = Deadline::new(&group, subject);
            loop {
                let missing: Vec<_> = peers.clone().filter(|&peer| is_late(counts, peer)).collect();
                if missing.is_empty() || deadline.review_remote(missing).is_err() {
                    return group.check().is_ok();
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
    let request =
        RmaRequest { window, offset, signals, signal_offset, amount, ..Default::default() };
    // SAFETY: the caller vouches for the watch and the bytes.
    unsafe {
        client(watch).is_some_and(|client| {
            if gets { client.get(peer, request, own) } else { client.put(peer, request, own) }
                .is_ok()
        })
    }
}

/// Waits until other hosts have carried out this rank's puts.
pub unsafe fn settle(watch: usize) -> bool {
    // SAFETY: the caller vouches for it.
    unsafe { client(watch) }.is_some_and(|client| client.settle().is_ok())
}

/// Fails the communicator for a fault of `symwin/watch.cuh` that is the kernel's own.
pub unsafe fn give_up(watch: usize, fault: u64, values: [u64; 2]) {
    // SAFETY: the caller vouches for it.
    if let Some(group) = unsafe { group(watch) } {
        refuse_kernel_argument(&group, fault, values);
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
    fn poll(&mut self) -> Result<bool> {
        Ok(self.missing().is_empty())
    }

    fn missing(&self) -> Ranks {
        self.peers.iter().filter(|&peer| is_late(self.counts, peer)).collect()
    }

    fn status(&self) -> Ranks {
        self.missing()
    }

    fn progress(&self) -> u64 {
        0
    }
}
