//! The seam between a communicator and its device. Calls are validated above it, and run below.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::blame::unanimous;
use crate::bootstrap::{Bootstrap, Host, this_host};
use crate::call::Scale;
use crate::handle::Anchor;
use crate::hosts::gpu::islands::{Island, start_apart, start_on_loopback};
use crate::job::{Job, Lifeline, Limits, Patience, Process};
use crate::memory::{Symmetric, Windows};
use crate::one_sided::Access;
use crate::plan::Topology;
use crate::signature::{Kind, Signature};
use crate::{Config, Device, Result, Stream, UniqueId, View, cpu, gpu, hosts};

/// A validated collective call.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    /// How many calls this rank has made, with this one.
    pub number: u64,
    pub signature: Signature,
    pub scale: Scale,
    pub input: &'a View<'a>,
    /// Writable. It overlaps the input in the collective's in-place form, or not at all.
    pub output: &'a View<'a>,
    /// In an uneven all-to-all, the elements for each rank and those from each.
    pub counts: Option<&'a [Vec<usize>; 2]>,
    pub windows: &'a Windows,
}

impl Request<'_> {
    /// Runs a call that has no buffers.
    pub fn bare<T>(number: u64, signature: Signature, run: impl FnOnce(&Request<'_>) -> T) -> T {
        let (nothing, windows) = (&View::nothing(signature.dtype), &Windows::default());
        run(&Request {
            number,
            signature,
            scale: Scale::Value(0),
            input: nothing,
            output: nothing,
            counts: None,
            windows,
        })
    }
}

/// A validated send or receive. Whoever posts it keeps its memory until it is complete.
pub(crate) struct Message {
    pub view: View<'static>,
    pub signature: Signature,
    pub peer: usize,
    pub sends: bool,
}

/// What a rank tells the others about itself.
#[derive(Serialize, Deserialize)]
struct Profile {
    process: Process,
    host: Host,
    cores: Vec<u64>,
    reproducible: bool,
    gpu: Option<gpu::Profile>,
    island: Island,
}

impl Profile {
    fn of(device: Device, config: &Config) -> Result<Self> {
        let gpu = match device {
            Device::Cpu => None,
            _ => Some(gpu::Profile::of(device, config)?),
        };
        Ok(Self {
            process: Lifeline::own()?.process,
            host: this_host(),
            cores: cpu::usable_cores(),
            reproducible: !config.any_order,
            gpu,
            island: Island::of(device, config)?,
        })
    }
}

pub(crate) enum Engine {
    Cpu(Box<cpu::Engine>),
    Gpu(Box<gpu::Engine>),
    Hosts(Box<hosts::Engine>),
    GpuHosts(hosts::gpu::Lingering),
}

/// Methods that every engine has, and methods that do nothing on the CPU.
macro_rules! forward {
    ($($(#[$doc:meta])* fn $name:ident(&$($mutable:ident)? $(, $argument:ident: $type:ty)*) -> $result:ty $(= $on_cpu:expr)?;)*) => {$(
        $(#[$doc])*
        #[inline]
        pub fn $name(&$($mutable)? self $(, $argument: $type)*) -> $result {
            match self {
                Self::Cpu(_engine) => forward!(@first $($on_cpu,)? _engine.$name($($argument),*)),
                Self::Hosts(_engine) => forward!(@first $($on_cpu,)? _engine.$name($($argument),*)),
                Self::Gpu(engine) => engine.$name($($argument),*),
                Self::GpuHosts(engine) => engine.$name($($argument),*),
            }
        }
    )*};
    (@first $first:expr $(, $rest:expr)?) => { $first };
}

impl Engine {
    /// Fails if a rank could not even try to start on `device`.
    pub fn probe(device: Device, config: &Config) -> Result<()> {
        config.resolve_timeout()?;
        Profile::of(device, config).map(drop)
    }

    /// Collective. Meets the other ranks, and makes this one's engine.
    pub fn start(
        id: &UniqueId,
        (rank, size): (usize, usize),
        device: Device,
        config: &Config,
    ) -> Result<(Self, Arc<Job>, Bootstrap)> {
        let (limits, profile) = (Limits::new(config)?, Profile::of(device, config)?);
        let bootstrap = Bootstrap::connect(id, rank, size, &mut Patience::before_job(&limits))?;
        let shares =
            bootstrap.all_gather(Ok((profile, vec![])), &mut Patience::before_job(&limits))??;
        let profiles: Vec<Profile> = shares.into_iter().map(|(profile, _)| profile).collect();
        let kinds =
            profiles.iter().map(|profile| profile.gpu.as_ref().map_or("cpu", gpu::Profile::kind));
        unanimous("the kind of device", kinds.enumerate())?;
        unanimous(
            "`reproducible`",
            profiles.iter().map(|profile| profile.reproducible).enumerate(),
        )?;
        // Only `SYMWIN_HOST_ID` can part ranks that have met here.
        if profiles.iter().any(|profile| profile.host != profiles[0].host) {
            return start_on_loopback(&bootstrap, (rank, size), device, config);
        }
        let islands: Vec<_> = profiles.iter().map(|profile| profile.island.clone()).collect();
        if let Some(reason) = Island::rift(&islands) {
            return start_apart(&bootstrap, (rank, size), device, config, &reason);
        }

        let job = Job::join(
            &bootstrap,
            rank,
            profiles.iter().map(|p| p.process).collect(),
            limits,
            config,
        )?;
        let engine = match device {
            Device::Cpu => {
                let cores = profiles.iter().map(|profile| &profile.cores[..]);
                cpu::Engine::new(&job, &bootstrap, cores, config.calls_made)
                    .map(|e| Self::Cpu(e.into()))
            }
            Device::Cuda(ordinal) | Device::Hip(ordinal) => {
                let gpus: Vec<_> = profiles.into_iter().filter_map(|profile| profile.gpu).collect();
                gpu::Engine::new(&job, &bootstrap, ordinal, &gpus, config)
                    .map(|e| Self::Gpu(e.into()))
            }
        };
        match engine {
            Ok(engine) => Ok((engine, job, bootstrap)),
            Err(error) if job.world.is_none() && Island::may_explain(&islands, &error) => {
                let (mut config, reason) = (config.clone(), format!("{error}"));
                config.maps_no_gpu = true;
                start_apart(&bootstrap, (rank, size), device, &config, &reason)
            }
            Err(error) => Err(job.fail(error)),
        }
    }

    forward! {
        fn topology(&) -> Topology;
        /// Fails if the communicator has.
        fn check(&) -> Result<()>;
        /// Runs a collective on the CPU, or queues it on a GPU.
        fn run(&mut, request: &Request<'_>) -> Result<()>;
        /// Waits until the collectives and messages so far have finished.
        fn synchronize(&mut) -> Result<()>;
        /// The same, but messages on the CPU may stay under way.
        fn await_collectives(&mut) -> Result<()> = Ok(());
        /// Lets this rank's work end, however it does, and gives the number of its last good collective.
        fn settle(&mut, calls: u64) -> Result<u64>;

        /// Refuses `more` messages if there is no room for them.
        fn check_room(&, more: usize) -> Result<()>;
        /// Starts a message. Tickets count up.
        fn post(&mut, message: Message) -> Result<u64>;
        /// Lets the message just posted progress apart from later calls.
        fn release(&mut, ticket: u64) -> Result<()>;
        /// Waits for a message; on a GPU, makes the stream wait.
        fn complete(&mut, ticket: u64) -> Result<()>;
        fn test(&mut, ticket: u64) -> Result<bool>;
        /// Whether a message's buffer may be dropped.
        fn has_released(&, ticket: u64) -> bool;

        fn anchor(&) -> &Arc<Anchor>;
        /// Loads the kernels of puts and signals, if a window of this kind calls for that now.
        fn prepare_one_sided(&mut, _kind: Kind) -> Result<()> = Ok(());
        /// Runs a put, a get or a signal's call on the CPU, or queues it on a GPU.
        fn access(&mut, access: &Access<'_>) -> Result<()>;

        fn set_stream(&mut, stream: Option<Stream>) -> () = ();
        /// Refuses a call that waits for the device while the stream is being captured.
        fn refuse_capture(&, call: &str) -> Result<()> = Ok(());
        /// Until `join`, calls go on a stream of this rank's own, after the caller's work so far.
        fn fork(&mut) -> Result<()> = Ok(());
        fn join(&mut) -> Result<()> = Ok(());

        /// Collective. The inner error is a failed allocation, which all ranks get and survive.
        fn symmetric(&, bootstrap: &Bootstrap, bytes: usize, patience: &mut Patience<'_>) -> Result<Result<Symmetric>>;
        /// Zeroed memory of this rank alone.
        fn private(&, bytes: usize) -> Result<Symmetric>;
        /// Frees the memory that has been dropped, if no collective is in flight.
        fn collect_garbage(&) -> () = ();
        /// Copies between contiguous views of equal size that do not overlap, and waits for the copy.
        fn copy(&mut, from: &View<'_>, to: &View<'_>) -> Result<()>;
        /// The bytes of scratch, and those of the buffers for messages.
        fn memory(&) -> (usize, usize);
        fn suspend(&mut) -> Result<()>;
        /// Ends this rank's kernels that wait for a peer, and waits for the others.
        fn abandon(&mut) -> Result<()> = Ok(());
        /// Collective, with errors as in `symmetric`.
        fn resume(&mut, bootstrap: &Bootstrap, patience: &mut Patience<'_>) -> Result<Result<()>>;
    }

    /// On the CPU, long messages are read straight from the sender's windows.
    pub fn learn_windows(&mut self, windows: &Windows) {
        match self {
            Self::Cpu(engine) => engine.learn_windows(windows),
            Self::Hosts(engine) => engine.local.learn_windows(windows),
            Self::Gpu(_) | Self::GpuHosts(_) => {}
        }
    }

    /// What joins the hosts, if there are several.
    pub fn hosts(&self) -> Option<&hosts::Engine> {
        match self {
            Self::Hosts(engine) => Some(engine),
            Self::GpuHosts(engine) => Some(&engine.host),
            Self::Cpu(_) | Self::Gpu(_) => None,
        }
    }

    pub fn hosts_mut(&mut self) -> Option<&mut hosts::Engine> {
        match self {
            Self::Hosts(engine) => Some(engine),
            Self::GpuHosts(engine) => Some(&mut engine.host),
            Self::Cpu(_) | Self::Gpu(_) => None,
        }
    }

    /// Releases everything now. A plain drop would leave a GPU's memory for later.
    pub fn close(self) {
        match self {
            Self::Cpu(_) => {}
            Self::Gpu(engine) => engine.close(),
            Self::Hosts(engine) => engine.close(),
            Self::GpuHosts(engine) => engine.close(),
        }
    }
}
