//! Puts, gets and signals on the CPU.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use symwin_kernels::device::{CURSOR, Operation};

use super::CpuBackend;
use crate::base::{Ranks, Result, View};
use crate::control::{LocalGroup, Subject};
use crate::engine::{Access, Location};
use crate::memory::{add_count, count_at, for_each_run, has_reached};
use crate::transport::shm::{Awaited, ShmMessages, wait};

/// A wait for a signal. Started messages progress meanwhile.
pub(super) struct Count<'a> {
    pub group: &'a LocalGroup,
    pub count: &'a AtomicU64,
    pub target: u64,
    pub messages: Option<&'a mut ShmMessages>,
}

impl Count<'_> {
    #[inline]
    pub fn wait(mut self, crowded: bool) -> Result<()> {
        wait(self.group, crowded, Subject::Signal(self.target, 0), &mut self)
    }
}

impl Awaited for Count<'_> {
    #[inline]
    fn poll(&mut self) -> Result<bool> {
        let reached = has_reached(self.count, self.target);
        match &mut self.messages {
            Some(messages) if !reached && messages.is_busy() => messages.pump().map(|_| false),
            _ => Ok(reached),
        }
    }

    fn missing(&self) -> Ranks {
        self.group.lost_to_signals()
    }

    fn status(&self) -> Ranks {
        (0..self.group.size).collect()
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

fn copy((data, buffer): (Location<'_>, &View<'_>), peer: usize, puts: bool) {
    let in_window = std::ptr::with_exposed_provenance_mut(data.on(peer));
    // SAFETY: the range has been checked against the window, and is apart from the buffer.
    for_each_run(buffer, in_window, |own, in_window, bytes| unsafe {
        let (from, to) = if puts { (own, in_window) } else { (in_window, own) };
        from.copy_to_nonoverlapping(to, bytes);
    });
}

impl CpuBackend {
    #[inline(never)]
    pub fn access(&mut self, access: &Access<'_>) -> Result<()> {
        let &Access { operation, peer, amount, .. } = access;
        if let Some(data) = access.data {
            copy(data, peer, operation == Operation::Put);
        }
        let Some(address) = access.signal.map(|signal| signal.on(peer)) else { return Ok(()) };
        // SAFETY: the signal keeps its count and cursor mapped.
        let (count, cursor) =
            unsafe { (count_at(address), count_at(address + CURSOR * size_of::<u64>())) };
        let target = match operation {
            Operation::Put | Operation::Get | Operation::Add => {
                add_count(&self.group, count, amount);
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
        Count { group: &self.group, count, target, messages }.wait(crowded)
    }
}
