//! The seam between a communicator and its device. Calls are validated above it, and run below.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::blame::unanimous;
use crate::bootstrap::Bootstrap;
use crate::job::{Job, Lifeline, Limits, Patience, Process};
use crate::memory::{Symmetric, Windows};
use crate::signature::Signature;
use crate::{Config, Device, Result, Stream, UniqueId, View, cpu, gpu};

/// A validated collective call.
pub(crate) struct Request<'a> {
    /// How many calls this rank has made, with this one.
    pub number: u64,
    pub signature: Signature,
    pub input: &'a View<'a>,
    /// Writable. It is the input, or does not overlap it.
    pub output: &'a View<'a>,
    pub windows: &'a Windows,
}

/// What a rank tells the others about itself.
#[derive(Serialize, Deserialize)]
struct Profile {
    process: Process,
    cores: Vec<u64>,
    gpu: Option<gpu::Profile>,
}

impl Profile {
    fn of(device: Device, config: &Config) -> Result<Self> {
        let gpu = match device {
            Device::Cpu => None,
            Device::Cuda(ordinal) => Some(gpu::Profile::of(ordinal, config)?),
        };
        Ok(Self { process: Lifeline::own()?.process, cores: cpu::usable_cores(), gpu })
    }
}

pub(crate) enum Engine {
    Cpu(cpu::Engine),
    Gpu(Box<gpu::Engine>),
}

impl Engine {
    /// Fails if a rank could not even try to start on `device`.
    pub fn probe(device: Device, config: &Config) -> Result<()> {
        Profile::of(device, config).map(drop)
    }

    /// Collective. Meets the other ranks, and makes this one's engine.
    pub fn start(
        id: &UniqueId,
        (rank, size): (usize, usize),
        device: Device,
        config: &Config,
    ) -> Result<(Self, Arc<Job>, Bootstrap)> {
        let limits = Limits::new(config.resolve_timeout()?, config.interrupt.clone());
        let profile = Profile::of(device, config)?;
        let bootstrap = Bootstrap::connect(id, rank, size, &mut Patience::before_job(&limits))?;
        let shares =
            bootstrap.all_gather(Ok((profile, vec![])), &mut Patience::before_job(&limits))??;
        let profiles: Vec<Profile> = shares.into_iter().map(|(profile, _)| profile).collect();
        let kinds =
            profiles.iter().map(|profile| if profile.gpu.is_some() { "cuda" } else { "cpu" });
        unanimous("the kind of device", kinds.enumerate())?;

        let job =
            Job::join(&bootstrap, rank, profiles.iter().map(|p| p.process).collect(), limits)?;
        let engine = match device {
            Device::Cpu => {
                let cores = profiles.iter().map(|profile| &profile.cores[..]);
                cpu::Engine::new(&job, &bootstrap, cores, config.calls_made).map(Self::Cpu)
            }
            Device::Cuda(ordinal) => {
                let gpus: Vec<_> = profiles.into_iter().filter_map(|profile| profile.gpu).collect();
                gpu::Engine::new(&job, &bootstrap, ordinal, &gpus, config.calls_made)
                    .map(|e| Self::Gpu(e.into()))
            }
        };
        Ok((engine.map_err(|error| job.fail(error))?, job, bootstrap))
    }

    /// Runs a call on the CPU, or queues it on a GPU.
    #[inline]
    pub fn run(&mut self, request: &Request<'_>) -> Result<()> {
        match self {
            Self::Cpu(engine) => engine.run(request),
            Self::Gpu(engine) => engine.run(request),
        }
    }

    /// Fails if the communicator has.
    #[inline]
    pub fn check(&self, job: &Job) -> Result<()> {
        match self {
            Self::Cpu(_) => job.check(),
            Self::Gpu(engine) => engine.check(),
        }
    }

    /// Waits until the calls made so far have finished.
    pub fn synchronize(&mut self) -> Result<()> {
        match self {
            Self::Cpu(_) => Ok(()),
            Self::Gpu(engine) => engine.synchronize(),
        }
    }

    #[inline]
    pub fn set_stream(&mut self, stream: Option<Stream>) {
        if let Self::Gpu(engine) = self {
            engine.set_stream(stream);
        }
    }

    /// Refuses a call that waits for the device while the stream is being captured.
    pub fn refuse_capture(&self, call: &str) -> Result<()> {
        match self {
            Self::Cpu(_) => Ok(()),
            Self::Gpu(engine) => engine.refuse_capture(call),
        }
    }

    /// Collective. The inner error is a failed allocation, which all ranks get and survive.
    pub fn symmetric(
        &self,
        job: &Job,
        bootstrap: &Bootstrap,
        bytes: usize,
        patience: &mut Patience<'_>,
    ) -> Result<Result<Symmetric>> {
        match self {
            Self::Cpu(_) => cpu::symmetric(job, bootstrap, bytes, patience),
            Self::Gpu(engine) => engine.symmetric(bootstrap, bytes, patience),
        }
    }

    /// Zeroed memory of this rank alone.
    pub fn private(&self, bytes: usize) -> Result<Symmetric> {
        match self {
            Self::Cpu(_) => cpu::private(bytes),
            Self::Gpu(engine) => engine.private(bytes),
        }
    }

    /// Copies between contiguous views of equal size that do not overlap, and waits for the copy.
    pub fn copy(&mut self, from: &View<'_>, to: &View<'_>) -> Result<()> {
        match self {
            Self::Cpu(_) => {
                // SAFETY: the views vouch for their memory, and the caller for the rest.
                unsafe { from.as_ptr().copy_to_nonoverlapping(to.as_ptr(), from.bytes()) };
                Ok(())
            }
            Self::Gpu(engine) => engine.copy(from, to),
        }
    }

    /// Releases everything now. A plain drop would leave a GPU's memory for later.
    pub fn close(self) {
        if let Self::Gpu(engine) = self {
            engine.close();
        }
    }
}
