//! Collectives and messages on the CPU, through shared memory.

mod experts;
pub mod interpreter;
mod moves;
mod one_sided;
mod reduce;
mod reduce_norm;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use symwin_hal::host::{Isa, Processor};

pub(crate) use self::reduce_norm::reduce_then_normalize;
use crate::base::{Result, View};
use crate::control::{LocalGroup, Peers};
use crate::engine::{Backend, Collective, Usage, Work};
use crate::memory::{HandleSource, Packed, Symmetric, Windows, host};
use crate::plan::{Algorithm, Cores, Interconnect, Topology, TunedSizes};
use crate::transport::shm::{CHANNEL_BYTES, Channel};

pub(crate) struct CpuBackend {
    group: Arc<LocalGroup>,
    pub channel: Channel,
    topology: Topology,
    isa: Isa,
    handles: Arc<HandleSource>,
}

/// The cores that the calling thread may run on, as a bit mask.
pub(crate) fn usable_cores() -> Vec<u64> {
    let Ok(set) = rustix::thread::sched_getaffinity(None) else { return Vec::new() };
    let word = |word: usize| {
        (0..64).fold(0, |mask, bit| mask | u64::from(set.is_set(64 * word + bit)) << bit)
    };
    (0..rustix::thread::CpuSet::MAX_CPU / 64).map(word).collect()
}

/// Sets every bit of a contiguous `output`, as a GPU's failed call does. In place it would otherwise be a mix
/// of inputs and results, which a second try would take for the input.
#[cold]
pub(crate) fn poison(output: &View<'_>) {
    // Peers that still read it must first be able to see the fault.
    fence(SeqCst);
    // SAFETY: a call's output is writable.
    unsafe { output.as_ptr().write_bytes(u8::MAX, output.bytes()) };
}

impl CpuBackend {
    /// Collective. `cores` has each rank's [`usable_cores`].
    pub fn new<'a>(
        group: &Arc<LocalGroup>,
        cores: impl Iterator<Item = &'a [u64]>,
        calls_made: u64,
        peers: &mut Peers<'_>,
    ) -> Result<Self> {
        let any = cores
            .fold(usable_cores(), |any, own| any.iter().zip(own).map(|(a, b)| a | b).collect());
        let crowded = any.iter().map(|word| word.count_ones() as usize).sum::<usize>() < group.size;
        let channel = Channel::new(group, crowded, calls_made, peers)?;
        let cores = Cores {
            cross_memory: channel.messages.cross_memory().works(),
            distant: Processor::get().has_distant_cores,
            stream_well: Processor::get().streams_well,
        };
        let topology = Topology { cores, ..Topology::new(group.size, Interconnect::SharedMemory) };
        Ok(Self {
            group: group.clone(),
            channel,
            topology,
            isa: Isa::best(),
            handles: interpreter::handles(group),
        })
    }

    pub fn collective(&mut self, number: u64, request: &Collective<'_>) -> Result<()> {
        if !request.input.layout.is_contiguous() || !request.output.layout.is_contiguous() {
            return self.strided_collective(number, request);
        }
        self.channel.begin(number, request);
        let algorithm = request.select(self.topology, self.windows()).algorithm;
        self.group.record.note_algorithm(algorithm);
        let outcome = match (algorithm, request.signature.kind.reduces()) {
            (Algorithm::Barrier, _) => self.channel.step(),
            (Algorithm::OneShot, true) => self.reduce_at_once(request),
            (Algorithm::OneShot, false) => self.move_at_once(request),
            (_, true) => self.reduce_in_bulk(request),
            (_, false) => self.move_in_bulk(request),
        };
        if outcome.is_err()
            && self.channel.have_all_come()
            && request.writes_output(self.group.rank)
        {
            poison(request.output);
        }
        outcome
    }

    #[cold]
    fn strided_collective(&mut self, number: u64, request: &Collective<'_>) -> Result<()> {
        let (input, output) =
            (Packed::gather(request.input.clone())?, Packed::room_for(request.output.clone())?);
        self.collective(
            number,
            &Collective { input: &input.view, output: &output.view, ..*request },
        )?;
        if request.writes_output(self.group.rank) {
            output.scatter();
        }
        Ok(())
    }
}

impl Backend for CpuBackend {
    fn topology(&self) -> Topology {
        self.topology
    }

    fn set_tuned_sizes(&mut self, sizes: &'static TunedSizes) {
        self.topology.tuned = Some(sizes);
    }

    #[inline]
    fn check(&self) -> Result<()> {
        self.group.check()
    }

    fn submit(&mut self, number: u64, work: Work<'_>) -> Result<()> {
        match work {
            Work::Collective(ref collective) => self.collective(number, collective),
            Work::ReduceNorm(norm) => {
                reduce_then_normalize(norm, |step| self.collective(number, step))
            }
            Work::Message(message) => self.channel.messages.post(number, message),
            Work::Access(access) => self.access(&access),
            Work::Route(route) => self.route(&route),
            Work::Exchange(exchange) => self.exchange(number, exchange),
        }
    }

    fn synchronize(&mut self) -> Result<()> {
        self.group.check()?;
        self.channel.messages.complete(&self.group, None)
    }

    fn complete(&mut self, ticket: u64) -> Result<()> {
        if self.has_released(ticket) {
            return Ok(());
        }
        self.group.check().and_then(|()| self.channel.messages.complete(&self.group, Some(ticket)))
    }

    fn test(&mut self, ticket: u64) -> Result<bool> {
        self.channel.messages.test(&self.group, ticket)
    }

    #[inline]
    fn has_released(&self, ticket: u64) -> bool {
        self.channel.messages.is_done(Some(ticket))
    }

    fn handles(&self) -> &Arc<HandleSource> {
        &self.handles
    }

    #[inline]
    fn windows(&self) -> &Windows {
        self.channel.messages.windows()
    }

    fn windows_mut(&mut self) -> &mut Windows {
        self.channel.messages.windows_mut()
    }

    fn allocate(&self, bytes: usize, peers: &mut Peers<'_>) -> Result<Result<Symmetric>> {
        host::symmetric(&self.group, bytes, peers)
    }

    fn allocate_private(&self, bytes: usize) -> Result<Symmetric> {
        host::private(bytes)
    }

    fn copy(&mut self, from: &View<'_>, to: &View<'_>) -> Result<()> {
        // SAFETY: the views vouch for their memory, and the caller for the rest.
        unsafe { from.as_ptr().copy_to_nonoverlapping(to.as_ptr(), from.bytes()) };
        Ok(())
    }

    fn usage(&self) -> Usage {
        Usage {
            scratch: CHANNEL_BYTES,
            persistent: self.channel.messages.bytes(),
            ..Usage::default()
        }
    }

    /// Their mappings cannot be taken away, so this rank's parts move to other pages.
    fn shut_out(&mut self, lost: &[usize]) {
        let group = &self.group;
        if !group.has_living(lost) {
            return;
        }
        for window in self.windows().allocated() {
            // SAFETY: `allocate` has made it.
            if let Err(error) = unsafe { host::unshare(&window, group.rank, group.size) } {
                symwin_hal::log!(WARN, "a rank that was left out still reaches a window: {error}");
            }
        }
    }

    fn suspend(&mut self) -> Result<()> {
        self.channel.release_slots();
        Ok(())
    }

    fn resume(&mut self, peers: &mut Peers<'_>) -> Result<Result<()>> {
        self.channel.take_slots(peers)
    }
}

impl Drop for CpuBackend {
    fn drop(&mut self) {
        self.group.leave();
    }
}
