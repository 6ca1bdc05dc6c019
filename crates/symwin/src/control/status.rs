//! The status table: host memory that every rank of a communicator maps, on any device. Each rank writes
//! only its own entry, so one that dies in mid-write spoils nothing.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::Serialize;
use serde::de::DeserializeOwned;
use symwin_hal::host::memory::{self, Mapping};

use super::doorbell;
use super::doorbell::Doorbell;
use super::vote::ShrinkVote;
use super::waits::Excuse;
use crate::base::{Error, Ranks, Result};
use crate::plan::Signature;

/// Room for the causes of a fault in the largest job. Pages are only taken when they are written.
const FAULT_BYTES: usize = 256 << 10;
const EXCUSE_BYTES: usize = 16 << 10;

/// Keeps what one rank writes off the cache lines that others read, prefetched neighbours included.
#[repr(C, align(128))]
struct CacheLine<T>(T);

#[repr(C)]
struct Common {
    /// One more than the rank whose fault came first, or zero.
    first_fault: AtomicU32,
    left: AtomicU64,
    /// Those that left by `close`.
    closed: AtomicU64,
    vote: ShrinkVote,
}

#[repr(C)]
struct Activity {
    number: AtomicU64,
    signature: AtomicU64,
}

#[repr(C)]
struct RankStatus {
    last_call: CacheLine<Activity>,
    doorbell: CacheLine<Doorbell>,
    /// The version of its excuse, and when that was posted by this host's clock.
    excused: [AtomicU64; 2],
    excuse: Json<EXCUSE_BYTES>,
    fault: Json<FAULT_BYTES>,
}

/// A value as JSON, then a zero.
#[repr(C)]
struct Json<const BYTES: usize>([AtomicU8; BYTES]);

impl<const BYTES: usize> Json<BYTES> {
    fn store(&self, value: &impl Serialize) {
        let text = serde_json::to_vec(value).unwrap_or_default().into_iter().chain([0]);
        self.0.iter().zip(text).for_each(|(slot, byte)| slot.store(byte, Relaxed));
    }

    fn load<T: DeserializeOwned>(&self) -> Option<T> {
        let text = self.0.iter().map(|byte| byte.load(Relaxed)).take_while(|&byte| byte != 0);
        serde_json::from_slice(&text.collect::<Vec<_>>()).ok()
    }
}

fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

pub(crate) struct StatusTable {
    memory: Mapping,
    size: usize,
    posted: Once,
}

impl StatusTable {
    fn bytes(size: usize) -> usize {
        size_of::<CacheLine<Common>>() + size * size_of::<RankStatus>()
    }

    pub fn create(size: usize) -> Result<OwnedFd> {
        memory::create(Self::bytes(size))
    }

    pub fn open(fd: BorrowedFd<'_>, size: usize) -> Result<Self> {
        Ok(Self { memory: Mapping::shared(fd, Self::bytes(size))?, size, posted: Once::new() })
    }

    #[inline]
    fn common(&self) -> &Common {
        // SAFETY: the mapping begins with it, and atomics are valid with any contents.
        unsafe { &*self.memory.base().cast() }
    }

    #[inline]
    fn entries(&self) -> &[RankStatus] {
        // SAFETY: the mapping holds them after the common line, and they are all atomics.
        unsafe {
            std::slice::from_raw_parts(self.memory.base().add(Self::bytes(0)).cast(), self.size)
        }
    }

    #[inline]
    pub fn has_fault(&self) -> bool {
        self.common().first_fault.load(Acquire) != 0
    }

    /// The first fault that any rank posted.
    pub fn fault(&self) -> Error {
        let rank = self.common().first_fault.load(Acquire).wrapping_sub(1) as usize;
        self.entries().get(rank).and_then(|entry| entry.fault.load()).unwrap_or_else(|| {
            Error::Aborted(format!("rank {rank} failed with an error too long to share"))
        })
    }

    pub fn post_fault(&self, rank: usize, error: &Error) {
        self.posted.call_once(|| {
            self.entries()[rank].fault.store(error);
            let _ = self.common().first_fault.compare_exchange(0, rank as u32 + 1, AcqRel, Acquire);
            (0..self.size).for_each(|rank| self.ring(rank));
        });
    }

    pub fn leave(&self, rank: usize) {
        self.common().left.fetch_or(1 << rank, Release);
        self.ring(rank);
    }

    pub fn mark_closed(&self, rank: usize) {
        self.common().closed.fetch_or(1 << rank, Release);
    }

    pub fn closed(&self) -> Ranks {
        Ranks(self.common().closed.load(Acquire))
    }

    pub fn post_excuse(&self, rank: usize, excuse: &Excuse) {
        let RankStatus { excused: [version, time], excuse: room, .. } = &self.entries()[rank];
        room.store(excuse);
        time.store(now().as_nanos() as u64, Relaxed);
        version.store(excuse.version, Release);
    }

    /// The excuse of `rank` and its age, if its version is above `known`.
    pub fn excuse(&self, rank: usize, known: u64) -> Option<(Excuse, Duration)> {
        let RankStatus { excused: [version, time], excuse, .. } = self.entries().get(rank)?;
        let excuse = (version.load(Acquire) > known).then(|| excuse.load())??;
        Some((excuse, now().saturating_sub(Duration::from_nanos(time.load(Relaxed)))))
    }

    pub fn left(&self) -> Ranks {
        Ranks(self.common().left.load(Acquire))
    }

    /// The signature is packed.
    #[inline]
    pub fn record_call(&self, rank: usize, number: u64, signature: u64) {
        let CacheLine(last) = &self.entries()[rank].last_call;
        last.signature.store(signature, Relaxed);
        last.number.store(number, Release);
    }

    /// The number and signature of the last call that `rank` began on its host.
    pub fn last_call(&self, rank: usize) -> Option<(u64, Signature)> {
        let CacheLine(last) = &self.entries()[rank].last_call;
        let number = last.number.load(Acquire);
        Signature::unpack(last.signature.load(Relaxed)).filter(|_| number != 0).map(|s| (number, s))
    }

    /// Wakes those who sleep until `rank` has stored something.
    #[inline]
    pub fn ring(&self, rank: usize) {
        doorbell::ring(|rank| &self.entries()[rank].doorbell.0, rank);
    }

    /// Lets `rank` sleep until one of `awaited` rings, for at most a tick, unless `ready` already holds.
    pub fn sleep(&self, rank: usize, awaited: Ranks, ready: impl FnOnce() -> bool) {
        doorbell::sleep(|rank| &self.entries()[rank].doorbell.0, rank, awaited.iter(), ready);
    }

    pub fn vote(&self) -> &ShrinkVote {
        &self.common().vote
    }
}
