//! A slot's signals. `kernels/moe/signal.cuh` has the protocol.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::time::Duration;

use symwin_kernels::experts::{EMPTY_STEP, NOTE};

use super::SlotView;
use crate::backend::cpu::CpuBackend;
use crate::base::{Ranks, Result};
use crate::control::{Deadline, Subject};
use crate::engine::{Collective, warn_of_masked};
use crate::transport::shm::{Awaited, wait};

/// With masking, a wait polls this long before it sleeps.
const YIELD_FOR: Duration = Duration::from_millis(2);

impl SlotView<'_> {
    fn step(self) -> u64 {
        self.control(self.me).progress[0][0].load(Relaxed)
    }

    /// Whether peers may still be reading the step before.
    fn is_busy(self) -> bool {
        self.control(self.me).progress[0][1].load(Relaxed) != 0
    }

    pub(super) fn set_busy(self, busy: bool) {
        self.control(self.me).progress[0][1].store(busy.into(), Relaxed);
    }

    pub(super) fn masked(self) -> Ranks {
        Ranks(self.masks(self.me).masked.load(Relaxed))
    }

    /// The signal of `peer` for this step. After an empty step it may be two steps ahead. One from
    /// another host only counts once this rank's own has left for it.
    fn signal_of(self, peer: usize) -> Option<u64> {
        let signal = |to: usize, from: usize| {
            let word = self.control(to).signals[self.step() as usize % 2][from].load(Acquire);
            (word.wrapping_sub(self.step() << 48) as i64 >= 0).then_some(word)
        };
        signal(self.me, peer)
            .filter(|_| self.remote(peer).is_none() || signal(peer, self.me).is_some())
    }

    fn present(self) -> impl Iterator<Item = usize> {
        let masked = self.masked();
        (0..self.plan.size).filter(move |&peer| !masked.contains(peer))
    }

    fn missing(self) -> Ranks {
        self.present().filter(|&peer| self.signal_of(peer).is_none()).collect()
    }

    /// The ranks that have masked this one, and that it has not masked yet.
    pub(super) fn expellers(self) -> Ranks {
        // Whatever was read from them before is read before their word.
        fence(Acquire);
        self.present()
            .filter(|&peer| self.masks(self.me).expelled[peer].load(Acquire) != 0)
            .collect()
    }

    /// Skips `ranks` too from now on, and tells every skipped rank before anything is overwritten.
    pub(super) fn mask(self, ranks: Ranks) {
        self.masks(self.me).masked.fetch_or(ranks.0, Relaxed);
        for peer in self.masked().iter() {
            self.masks(peer).expelled[self.me].store(1, Relaxed);
        }
        fence(SeqCst);
        if !ranks.is_empty() {
            self.call.wake_proxy();
            warn_of_masked(self.me, self.masked());
        }
    }
}

struct StepSignals<'a> {
    slot: SlotView<'a>,
    backend: &'a mut CpuBackend,
}

impl Awaited for StepSignals<'_> {
    fn poll(&mut self) -> Result<bool> {
        let over = self.slot.missing().is_empty();
        if !over && self.backend.channel.messages.is_busy() {
            self.backend.channel.messages.pump()?;
        }
        Ok(over)
    }

    fn missing(&self) -> Ranks {
        self.slot.missing().iter().map(|rank| self.backend.group.relative_rank(rank)).collect()
    }

    fn status(&self) -> Ranks {
        match self.slot.call.remote_slot {
            // The proxy of any rank of this host may bring a signal.
            Some(_) => (0..self.backend.group.size).collect(),
            None => Ranks(self.missing().0 | self.backend.channel.messages.peers(None).0),
        }
    }

    fn progress(&self) -> u64 {
        self.backend.channel.messages.moved() + u64::from(self.slot.missing().0.count_zeros())
    }
}

impl CpuBackend {
    /// Waits until no peer reads what a dispatch is about to overwrite.
    pub(super) fn reclaim(&mut self, slot: SlotView<'_>) -> Result<()> {
        if !slot.is_busy() {
            return Ok(());
        }
        if slot.step() % 2 == 1 {
            self.await_signals(slot)?;
            self.signal(slot, EMPTY_STEP);
        }
        self.await_signals(slot)
    }

    /// Ends a send, and compares the call with the peers' if it is a collective.
    pub(super) fn publish(&mut self, slot: SlotView<'_>) -> Result<()> {
        self.signal(slot, slot.call.signature().pack() & NOTE);
        slot.set_busy(true);
        if !slot.call.tag.is_in_step() {
            return Ok(());
        }
        self.collective(slot.number, &Collective::bare(slot.call.signature()))
    }

    /// Waits for the step's signals, and gives each rank's tokens.
    pub(super) fn collect(&mut self, slot: SlotView<'_>) -> Result<Vec<usize>> {
        self.await_signals(slot)?;
        let (own, mut lengths) = (slot.call.signature().pack(), vec![0; slot.plan.size]);
        for peer in slot.present() {
            let word = slot.signal_of(peer).unwrap_or(0);
            let theirs = own & !NOTE | word >> 32 & NOTE;
            if theirs != own && !slot.expellers().contains(peer) {
                return Err(self.group.dispute(self.group.relative_rank(peer), theirs, own));
            }
            lengths[peer] = (word as u32 as usize).min(slot.plan.settings.max_tokens);
        }
        Ok(lengths)
    }

    fn signal(&self, slot: SlotView<'_>, tag: u64) {
        // The later parts of a combine follow one another, with a barrier for the step between.
        let step = slot.step().wrapping_add(if slot.call.tag.part > 0 { 2 } else { 1 });
        slot.control(slot.me).progress[0][0].store(step, Relaxed);
        let word = step << 48 | tag << 32 | slot.call.tokens as u64;
        for peer in slot.plan.local_ranks.clone() {
            slot.control(peer).signals[step as usize % 2][slot.me].store(word, Release);
        }
        slot.call.wake_proxy();
        self.group.status.ring(self.group.rank);
    }

    fn await_signals(&mut self, slot: SlotView<'_>) -> Result<()> {
        let (group, crowded) = (self.group.clone(), self.channel.crowded);
        let subject = Subject::of(slot.number, slot.call.signature().pack());
        let signals = &mut StepSignals { slot, backend: self };
        if !slot.plan.settings.masking {
            return wait(&group, crowded, subject, signals);
        }
        let mut deadline = Deadline::new(&group, subject);
        while !signals.poll()? {
            group.check()?;
            if deadline.waited() < YIELD_FOR {
                std::thread::yield_now();
                continue;
            }
            deadline.check_interrupt()?;
            deadline.publish(slot.missing().to_vec());
            // A rank may signal and then leave, so who is missing is asked last.
            let late = if deadline.is_spent() { !0 } else { 0 };
            let gone: Ranks = group.comm_ranks(group.gone_anywhere()).into_iter().collect();
            let hopeless = late | gone.0 | slot.expellers().0;
            slot.mask(Ranks(hopeless & slot.missing().0));
            group.status.sleep(group.rank, signals.status(), || slot.missing().is_empty());
        }
        slot.mask(slot.expellers());
        Ok(())
    }
}
