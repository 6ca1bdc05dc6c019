//! Puts, gets and signals on the CPU.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use symwin_kernels::device::{CURSOR, Operation};

use super::Engine;
use super::messages::Messages;
use super::strided::for_each_run;
use super::wait::{Awaited, wait};
use crate::Result;
use crate::blame::Ranks;
use crate::handle::Anchor;
use crate::job::{Job, Subject};
use crate::one_sided::{Access, Range};

/// # Safety
/// `address` is that of an aligned word, which stays mapped for `'a`.
#[inline]
pub(super) unsafe fn word<'a>(address: usize) -> &'a AtomicU64 {
    // SAFETY: an atomic is valid with any contents.
    unsafe { &*std::ptr::with_exposed_provenance(address) }
}

/// # Safety
/// As for [`word`].
pub(crate) unsafe fn read_count(address: usize) -> u64 {
    // SAFETY: the caller vouches for it.
    unsafe { word(address) }.load(Acquire)
}

/// # Safety
/// As for [`word`].
pub(crate) unsafe fn add_count(job: &Job, address: usize, amount: u64) {
    // SAFETY: the caller vouches for it.
    add(job, unsafe { word(address) }, amount);
}

#[inline]
pub(super) fn add(job: &Job, count: &AtomicU64, amount: u64) -> u64 {
    let before = count.fetch_add(amount, Release);
    job.board.ring(job.rank);
    before
}

/// Counts wrap, so `count` has reached `target` if it is less than half a lap ahead of it.
#[inline]
pub(super) fn has_reached(count: &AtomicU64, target: u64) -> bool {
    count.load(Acquire).wrapping_sub(target) as i64 >= 0
}

/// A wait for a signal. Started messages progress meanwhile.
pub(super) struct Count<'a> {
    pub job: &'a Job,
    pub count: &'a AtomicU64,
    pub target: u64,
    pub messages: Option<&'a mut Messages>,
}

impl Count<'_> {
    #[inline]
    pub fn wait(mut self, crowded: bool) -> Result<()> {
        wait(self.job, crowded, Subject::Signal(self.target, 0), &mut self)
    }
}

impl Awaited for Count<'_> {
    #[inline]
    fn poll(&mut self) -> Result<bool> {
        let reached = has_reached(self.count, self.target);
        match &mut self.messages {
            Some(messages) if !reached && messages.under_way() > 0 => {
                messages.pump().map(|_| false)
            }
            _ => Ok(reached),
        }
    }

    fn missing(&self) -> Ranks {
        self.job.lost_to_signals()
    }

    fn watched(&self) -> Ranks {
        (0..self.job.size).collect()
    }

    /// Arrivals do not count, or a trickle of them would put off the timeout for ever.
    #[inline]
    fn progress(&self) -> u64 {
        self.messages.as_ref().map_or(0, |messages| messages.moved())
    }

    fn subject(&self) -> Option<Subject> {
        Some(Subject::Signal(self.target, self.count.load(Relaxed)))
    }
}

fn copy(Range { window, offset_bytes, buffer }: &Range<'_>, peer: usize, puts: bool) {
    let far = std::ptr::with_exposed_provenance_mut(window.address(peer) + offset_bytes);
    // SAFETY: the range has been checked against the window, and is apart from the buffer.
    for_each_run(buffer, far, |near, far, bytes| unsafe {
        let (from, to) = if puts { (near, far) } else { (far, near) };
        from.copy_to_nonoverlapping(to, bytes);
    });
}

impl Engine {
    pub fn anchor(&self) -> &Arc<Anchor> {
        &self.anchor
    }

    #[inline]
    pub fn access(&mut self, access: &Access<'_>) -> Result<()> {
        let &Access { operation, peer, amount, .. } = access;
        if let Some(range) = &access.range {
            copy(range, peer, operation == Operation::Put);
        }
        let Some(address) = access.signal.map(|signal| signal.address(peer)) else { return Ok(()) };
        // SAFETY: the signal keeps its count and cursor mapped.
        let (count, cursor) = unsafe { (word(address), word(address + CURSOR * size_of::<u64>())) };
        let target = match operation {
            Operation::Put | Operation::Get | Operation::Add => {
                add(&self.job, count, amount);
                return Ok(());
            }
            Operation::Reset => {
                [count, cursor].iter().for_each(|word| word.store(0, Relaxed));
                return Ok(());
            }
            Operation::Wait => cursor.fetch_add(amount, Relaxed).wrapping_add(amount),
            Operation::WaitUntil => amount,
        };
        let (crowded, messages) = (self.channel.crowded, Some(&mut self.channel.messages));
        Count { job: &self.job, count, target, messages }.wait(crowded)
    }
}
