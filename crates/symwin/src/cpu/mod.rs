//! Collectives and messages on the CPU, through shared memory.

mod channel;
mod experts;
pub mod interpreter;
mod memory;
mod messages;
mod moves;
mod one_sided;
mod pieces;
mod reduce;
mod remote;
mod strided;
mod wait;

use std::sync::Arc;

use symwin_hal::host::Isa;

use self::channel::Channel;
pub(crate) use self::one_sided::{add_count, read_count};
pub(crate) use self::strided::Packed;
use crate::bootstrap::Bootstrap;
use crate::engine::{Message, Request};
use crate::handle::Anchor;
use crate::job::{Job, Patience};
use crate::memory::{Symmetric, Windows};
use crate::plan::{Algorithm, Topology};
use crate::signature::{Kind, Signature};
use crate::{Call, Result, View};

pub(crate) struct Engine {
    job: Arc<Job>,
    channel: Channel,
    isa: Isa,
    anchor: Arc<Anchor>,
}

/// The cores that the calling thread may run on, as a bit mask.
pub(crate) fn usable_cores() -> Vec<u64> {
    let Ok(set) = rustix::thread::sched_getaffinity(None) else { return Vec::new() };
    let word = |word: usize| {
        (0..64).fold(0, |mask, bit| mask | u64::from(set.is_set(64 * word + bit)) << bit)
    };
    (0..rustix::thread::CpuSet::MAX_CPU / 64).map(word).collect()
}

/// The methods are those of [`crate::engine::Engine`].
impl Engine {
    /// Collective. `cores` has each rank's [`usable_cores`].
    pub fn new<'a>(
        job: &Arc<Job>,
        bootstrap: &Bootstrap,
        cores: impl Iterator<Item = &'a [u64]>,
        calls_made: u64,
    ) -> Result<Self> {
        let any = cores
            .fold(usable_cores(), |any, own| any.iter().zip(own).map(|(a, b)| a | b).collect());
        let crowded = any.iter().map(|word| word.count_ones() as usize).sum::<usize>() < job.size;
        Ok(Self {
            job: job.clone(),
            channel: Channel::new(job, bootstrap, crowded, calls_made)?,
            isa: Isa::best(),
            anchor: interpreter::anchor(job),
        })
    }

    #[inline]
    pub fn topology(&self) -> Topology {
        Topology::host(self.job.size)
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        self.job.check()
    }

    #[inline]
    pub fn run(&mut self, request: &Request<'_>) -> Result<()> {
        if !request.input.layout.is_contiguous() || !request.output.layout.is_contiguous() {
            return self.run_strided(request);
        }
        self.channel.begin(request);
        match (self.topology().algorithm(request.signature), request.signature.kind.reduces()) {
            (Algorithm::Meet, _) => self.channel.step(),
            (Algorithm::OneShot, true) => self.reduce_at_once(request),
            (Algorithm::OneShot, false) => self.move_at_once(request),
            (_, true) => self.reduce_in_bulk(request),
            (_, false) => self.move_in_bulk(request),
        }
    }

    #[cold]
    fn run_strided(&mut self, request: &Request<'_>) -> Result<()> {
        let (input, output) =
            (Packed::gather(request.input.clone())?, Packed::room_for(request.output.clone())?);
        self.run(&Request { input: &input.view, output: &output.view, ..*request })?;
        if (request.signature.kind, request.signature.root) != (Kind::Broadcast, self.job.rank) {
            output.scatter();
        }
        Ok(())
    }

    pub fn synchronize(&mut self) -> Result<()> {
        self.job.check()?;
        self.channel.messages.complete(&self.job, None)
    }

    pub fn settle(&mut self, calls: u64) -> Result<u64> {
        Ok(calls)
    }

    #[inline]
    pub fn check_room(&self, more: usize) -> Result<()> {
        crate::batch::check_room(self.channel.messages.under_way(), more)
    }

    #[inline]
    pub fn post(&mut self, message: Message) -> Result<u64> {
        self.check_room(1)?;
        self.channel.messages.post(message)
    }

    /// As [`Messages::pass`](messages::Messages::pass).
    #[inline]
    pub fn pass(&mut self, call: &Call<'_>, signature: Signature) -> Result<bool> {
        self.channel.messages.pass(call.buffer(), signature, call.peer, call.sends)
    }

    #[inline]
    pub fn complete(&mut self, ticket: u64) -> Result<()> {
        if self.has_released(ticket) {
            Ok(())
        } else {
            self.job.check().and_then(|()| self.channel.messages.complete(&self.job, Some(ticket)))
        }
    }

    pub fn release(&mut self, _ticket: u64) -> Result<()> {
        Ok(())
    }

    /// Lets the started messages progress, and tells whether any is still under way.
    pub fn pump(&mut self) -> Result<bool> {
        let messages = &mut self.channel.messages;
        if messages.under_way() > 0 {
            self.job.check().and_then(|()| messages.pump())?;
        }
        Ok(messages.under_way() > 0)
    }

    /// Collective, as a part of call `number`. Gives every rank's bytes end to end, if they are `wanted`.
    pub fn pool(&mut self, number: u64, own: &[u8], wanted: bool) -> Result<Vec<u8>> {
        Request::bare(number, Signature::of(Kind::Barrier), |request| self.channel.begin(request));
        self.channel.pool(own, wanted)
    }

    pub fn test(&mut self, ticket: u64) -> Result<bool> {
        self.channel.messages.test(&self.job, ticket)
    }

    #[inline]
    pub fn has_released(&self, ticket: u64) -> bool {
        self.channel.messages.is_done(Some(ticket))
    }

    pub fn symmetric(
        &self,
        bootstrap: &Bootstrap,
        bytes: usize,
        patience: &mut Patience<'_>,
    ) -> Result<Result<Symmetric>> {
        memory::symmetric(&self.job, bootstrap, bytes, patience)
    }

    pub fn learn_windows(&mut self, windows: &Windows) {
        self.channel.messages.learn_windows(windows);
    }

    pub fn private(&self, bytes: usize) -> Result<Symmetric> {
        memory::private(bytes)
    }

    pub fn copy(&mut self, from: &View<'_>, to: &View<'_>) -> Result<()> {
        // SAFETY: the views vouch for their memory, and the caller for the rest.
        unsafe { from.as_ptr().copy_to_nonoverlapping(to.as_ptr(), from.bytes()) };
        Ok(())
    }

    pub fn memory(&self) -> (usize, usize) {
        (channel::SCRATCH_BYTES, self.channel.messages.bytes())
    }

    pub fn suspend(&mut self) -> Result<()> {
        self.channel.release_slots();
        Ok(())
    }

    pub fn resume(
        &mut self,
        bootstrap: &Bootstrap,
        patience: &mut Patience<'_>,
    ) -> Result<Result<()>> {
        self.channel.take_slots(bootstrap, patience)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.job.leave();
    }
}
