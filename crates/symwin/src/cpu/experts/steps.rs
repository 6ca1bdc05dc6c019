//! A slot's signals. `kernels/experts_signal.cuh` has the protocol.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use symwin_kernels::experts::{EMPTY_STEP, NOTE};

use super::super::Engine;
use super::super::wait::{Awaited, wait};
use super::Slot;
use crate::blame::Ranks;
use crate::engine::Request;
use crate::hosts::Crossing;
use crate::moe::{subject, warn_of_masked};
use crate::{Error, Result};

/// With masking, a wait polls this long before it sleeps.
const YIELD_FOR: Duration = Duration::from_millis(2);

impl Slot<'_> {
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
        Ranks(self.roster(self.me).masked.load(Relaxed))
    }

    /// The signal of `peer` for this step. After an empty step it may be two steps ahead. One from
    /// another host only counts once this rank's own has left for it.
    fn signal_of(self, peer: usize) -> Option<u64> {
        let signal = |to: usize, from: usize| {
            let word = self.control(to).signals[self.step() as usize % 2][from].load(Acquire);
            (word.wrapping_sub(self.step() << 48) as i64 >= 0).then_some(word)
        };
        signal(self.me, peer)
            .filter(|_| self.far(peer).is_none() || signal(peer, self.me).is_some())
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
            .filter(|&peer| self.roster(self.me).expelled[peer].load(Acquire) != 0)
            .collect()
    }

    /// Skips `ranks` too from now on, and tells every skipped rank before anything is overwritten.
    pub(super) fn mask(self, ranks: Ranks) {
        self.roster(self.me).masked.fetch_or(ranks.0, Relaxed);
        for peer in self.masked().iter() {
            self.roster(peer).expelled[self.me].store(1, Relaxed);
        }
        fence(SeqCst);
        if !ranks.is_empty() {
            self.call.crossing.into_iter().for_each(Crossing::wake);
            warn_of_masked(self.me, self.masked());
        }
    }
}

struct Signals<'a> {
    slot: Slot<'a>,
    engine: &'a mut Engine,
}

impl Awaited for Signals<'_> {
    fn poll(&mut self) -> Result<bool> {
        let over = self.slot.missing().is_empty();
        if !over && self.engine.channel.messages.under_way() > 0 {
            self.engine.channel.messages.pump()?;
        }
        Ok(over)
    }

    fn missing(&self) -> Ranks {
        self.slot.missing().iter().map(|rank| self.engine.job.seat(rank)).collect()
    }

    fn watched(&self) -> Ranks {
        match self.slot.call.crossing {
            // The ferry of any rank of this host may bring a signal.
            Some(_) => (0..self.engine.job.size).collect(),
            None => Ranks(self.missing().0 | self.engine.channel.messages.peers(None).0),
        }
    }

    fn progress(&self) -> u64 {
        self.engine.channel.messages.moved() + u64::from(self.slot.missing().0.count_zeros())
    }
}

impl Engine {
    /// Waits until no peer reads what a dispatch is about to overwrite.
    pub(super) fn reclaim(&mut self, slot: Slot<'_>) -> Result<()> {
        if !slot.is_busy() {
            return Ok(());
        }
        if slot.step() % 2 == 1 {
            self.signal(slot, EMPTY_STEP);
        }
        self.await_signals(slot)
    }

    /// Ends a send, and compares the call with the peers' if it is a collective.
    pub(super) fn publish(&mut self, slot: Slot<'_>) -> Result<()> {
        self.signal(slot, slot.call.signature().pack() & NOTE);
        slot.set_busy(true);
        if !slot.call.note.is_in_step() {
            return Ok(());
        }
        Request::bare(slot.call.number, slot.call.signature(), |request| self.run(request))
    }

    /// Waits for the step's signals, and gives each rank's tokens.
    pub(super) fn collect(&mut self, slot: Slot<'_>) -> Result<Vec<usize>> {
        self.await_signals(slot)?;
        let (own, mut lengths) = (slot.call.signature().pack(), vec![0; slot.plan.size]);
        for peer in slot.present() {
            let word = slot.signal_of(peer).unwrap_or(0);
            let theirs = own & !NOTE | word >> 32 & NOTE;
            if theirs != own && !slot.expellers().contains(peer) {
                return Err(self.job.dispute(self.job.seat(peer), theirs, own));
            }
            lengths[peer] = (word as u32 as usize).min(slot.plan.settings.max_tokens);
        }
        Ok(lengths)
    }

    fn signal(&self, slot: Slot<'_>, note: u64) {
        // The later parts of a combine follow one another, with a barrier for the step between.
        let step = slot.step().wrapping_add(if slot.call.note.part > 0 { 2 } else { 1 });
        slot.control(slot.me).progress[0][0].store(step, Relaxed);
        let word = step << 48 | note << 32 | slot.call.tokens as u64;
        for peer in slot.plan.near.clone() {
            slot.control(peer).signals[step as usize % 2][slot.me].store(word, Release);
        }
        slot.call.crossing.into_iter().for_each(Crossing::wake);
        self.job.board.ring(self.job.rank);
    }

    fn await_signals(&mut self, slot: Slot<'_>) -> Result<()> {
        let (job, crowded) = (self.job.clone(), self.channel.crowded);
        let subject = subject(slot.call.number, slot.call.signature().pack());
        let signals = &mut Signals { slot, engine: self };
        if !slot.plan.settings.masking {
            return wait(&job, crowded, subject, signals);
        }
        let since = Instant::now();
        while !signals.poll()? {
            job.check()?;
            if since.elapsed() < YIELD_FOR {
                std::thread::yield_now();
                continue;
            }
            if job.limits.interrupted() {
                return Err(job.fail(Error::Aborted(format!("{subject} was interrupted"))));
            }
            // A rank may signal and then leave, so who is missing is asked last.
            let late = if since.elapsed() >= job.limits.timeout() { !0 } else { 0 };
            let gone: Ranks = job.named(job.gone_anywhere()).into_iter().collect();
            let hopeless = late | gone.0 | slot.expellers().0;
            slot.mask(Ranks(hopeless & slot.missing().0));
            job.board.sleep(job.rank, signals.watched(), || slot.missing().is_empty());
        }
        slot.mask(slot.expellers());
        Ok(())
    }
}
