//! Collectives on the CPU, through shared memory.

mod all_reduce;
mod channel;
mod memory;
mod strided;

use std::sync::Arc;

use symwin_hal::host::Isa;

use self::channel::Channel;
pub(crate) use self::memory::{private, symmetric};
use self::strided::Packed;
use crate::Result;
use crate::bootstrap::Bootstrap;
use crate::engine::Request;
use crate::job::Job;
use crate::plan::{Algorithm, Topology};

pub(crate) struct Engine {
    channel: Channel,
    isa: Isa,
}

/// The cores that the calling thread may run on, as a bit mask.
pub(crate) fn usable_cores() -> Vec<u64> {
    let Ok(set) = rustix::thread::sched_getaffinity(None) else { return Vec::new() };
    let word = |word: usize| {
        (0..64).fold(0, |mask, bit| mask | u64::from(set.is_set(64 * word + bit)) << bit)
    };
    (0..rustix::thread::CpuSet::MAX_CPU / 64).map(word).collect()
}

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
        Ok(Self { channel: Channel::new(job, bootstrap, crowded, calls_made)?, isa: Isa::best() })
    }

    #[inline]
    pub fn run(&mut self, request: &Request<'_>) -> Result<()> {
        if !request.input.layout.is_contiguous() || !request.output.layout.is_contiguous() {
            return self.run_strided(request);
        }
        let plan = Topology::host(self.channel.size()).plan(request.signature);
        self.channel.begin(request);
        match plan.algorithm {
            Algorithm::Meet => self.channel.step(),
            Algorithm::OneShot => self.one_shot(request),
            Algorithm::TwoShot | Algorithm::Bulk => self.bulk(request, plan),
        }
    }

    #[cold]
    fn run_strided(&mut self, request: &Request<'_>) -> Result<()> {
        let (input, output) = (Packed::gather(request.input)?, Packed::room_for(request.output)?);
        self.run(&Request { input: &input.view, output: &output.view, ..*request })?;
        output.scatter();
        Ok(())
    }
}
