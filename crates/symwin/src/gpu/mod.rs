//! Collectives and messages on a GPU: each collective, or batch of messages, is one kernel launch.

pub(crate) mod bridge;
mod courier;
mod experts;
pub(crate) mod exporter;
pub(crate) mod ipc;
mod kernels;
mod memory;
mod messages;
mod monitor;
mod one_sided;
mod parameters;
mod queue;
mod reduce_norm;
mod rings;
pub(crate) mod rows;
mod topology;
mod traffic;
mod watch;

use std::sync::Arc;
use std::time::Duration;

use symwin_hal::gpu::{Current, Gpu, Kernel};
use symwin_kernels::Program;
use symwin_kernels::abi::{self, Launch, MAX_BLOCKS, SCRATCH_BYTES};

use self::kernels::Kernels;
use self::memory::Allocator;
use self::messages::Messages;
use self::monitor::{Monitor, Watched};
use self::queue::Queue;
pub(crate) use self::rings::{Errand, Rings};
pub(crate) use self::topology::Profile;
use self::traffic::Traffic;
use crate::bootstrap::Bootstrap;
use crate::engine::Request;
use crate::job::{Job, Patience, Subject};
use crate::memory::Symmetric;
use crate::plan::{Algorithm, Topology};
use crate::signature::{Kind, Signature};
use crate::{Config, Error, Result, Stream, View, invalid, lock};

/// The first barrier is also the test that stores reach the peers. It takes microseconds.
const PROBE_TIMEOUT: Duration = Duration::from_secs(20);

pub(crate) struct Engine {
    gpu: &'static Gpu,
    topology: Topology,
    /// Whether every rank's GPU has clusters.
    clustered: bool,
    /// The most blocks of a put or get.
    copy_blocks: usize,
    kernels: Kernels,
    queue: Queue,
    watched: Arc<Watched>,
    monitor: Monitor,
    /// The parts of every launch that never change.
    base: Launch,
    messages: Messages,
    /// The GPU's count of collectives, kept here while its scratch is given back.
    suspended_at: u64,
    /// With `reproducible=False`, where NCCL's large sums are faster.
    switch: Option<Box<bridge::Bridge>>,
}

/// The public methods are those of [`crate::engine::Engine`].
impl Engine {
    /// Collective.
    pub fn new(
        job: &Arc<Job>,
        bootstrap: &Bootstrap,
        ordinal: usize,
        gpus: &[Profile],
        config: &Config,
    ) -> Result<Self> {
        let (gpu, topology) = (Gpu::open(ordinal)?, topology::agree(job, gpus)?);
        let current = &gpu.enter_beside_captures()?;
        let patience = &mut Patience::new(job, Subject::Creation);
        let local = || {
            let queue = Queue::new(gpu, current, job, gpus)?;
            Kernels::new(gpu, queue.has_siblings()).map(|kernels| (queue, kernels))
        };
        let (mut queue, kernels) = bootstrap.confirm(local(), patience)??;
        queue.orders_streams = !config.unordered_streams;

        let allocator = Allocator { gpu, job, stream: queue.own_stream() };
        let channel_bytes =
            job.size * topology.blocks * abi::channel_bytes(topology.message_slot());
        let channels = allocator.symmetric(bootstrap, channel_bytes, patience)??;
        let mut scratch = bootstrap.confirm(allocator.reserve(SCRATCH_BYTES), patience)??;
        // The probe below is the call before the first.
        allocator.fill(
            &mut scratch,
            bootstrap,
            &counts(config.calls_made.wrapping_sub(1)),
            patience,
        )??;

        let mut base = Launch { rank: job.rank as u16, size: job.size as u16, ..Launch::default() };
        base.scratch =
            abi::Symmetric { base: scratch.part(0), stride: scratch.part_bytes() as u64 };
        let has_atomics = topology::has_atomics(job, gpus).map(|has| has && !config.denies_atomics);
        let watch = watch::Watch::new(&allocator, bootstrap, has_atomics, patience)?;
        let watched =
            Arc::new(Watched::new(gpu, current, job, (scratch, channels, watch), queue.lane())?);
        base.status = watched.status_address();
        let monitor = Monitor::start(&watched)?;
        let clustered = gpus.iter().all(|profile| profile.gpu.clusters);
        let mut engine = Self {
            gpu,
            topology,
            clustered,
            copy_blocks: topology::copy_blocks(topology, gpus),
            kernels,
            queue,
            watched,
            monitor,
            base,
            messages: Messages::default(),
            suspended_at: 0,
            switch: None,
        };
        engine.probe(config.calls_made)?;
        if config.any_order {
            engine.switch = bridge::on_switch(&mut engine, bootstrap, gpus)?;
        }
        Ok(engine)
    }

    fn job(&self) -> &Job {
        &self.watched.job
    }

    /// Drivers sometimes advertise peer access that does not work, so try it before it matters.
    fn probe(&mut self, number: u64) -> Result<()> {
        let timeout = self.job().limits.timeout();
        self.job().limits.set_timeout(PROBE_TIMEOUT);
        Request::bare(number, Signature::of(Kind::Barrier), |request| self.run(request))?;
        let outcome = self.synchronize();
        self.job().limits.set_timeout(timeout);
        outcome.map_err(|error| match error {
            Error::Timeout { ranks, .. } => Error::Unsupported(format!(
                "stores from the GPUs of ranks {ranks:?} did not arrive, although the driver offers peer \
                 access; check that PCIe ACS and the IOMMU allow it"
            )),
            error => error,
        })
    }

    pub fn topology(&self) -> Topology {
        self.topology
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        self.watched.collect_fault()?;
        self.switch.iter().try_for_each(|bridge| bridge.check())?;
        self.job().check()
    }

    #[inline]
    pub fn set_stream(&mut self, stream: Option<Stream>) {
        self.queue.set_stream(stream);
    }

    pub fn refuse_capture(&self, call: &str) -> Result<()> {
        match self.gpu.enter()?.capture_id(self.queue.stream())? {
            Some(_) => {
                Err(invalid!("{call} waits for the GPU, so it cannot be captured in a graph"))
            }
            None => Ok(()),
        }
    }

    pub fn fork(&mut self) -> Result<()> {
        self.queue.fork(&self.gpu.enter()?)
    }

    pub fn join(&mut self) -> Result<()> {
        self.queue.join(&self.gpu.enter()?)
    }

    pub fn run(&mut self, request: &Request<'_>) -> Result<()> {
        let (call, current) = (request.signature, &self.gpu.enter()?);
        self.flush(current)?;
        if let Some(outcome) = self.run_on_switch(request) {
            return outcome;
        }
        let plan = self.topology.plan(call);
        let launch = parameters::collective(&self.base, request, plan);
        let reduce = Program::Reduce {
            element: call.dtype.device_name(),
            op: call.op.name(),
            ranks: self.topology.ranks,
        };
        let program = if call.kind.reduces() { reduce } else { Program::Move };
        let choice = match plan.algorithm {
            _ if request.counts.is_some() => (Program::UnevenMove, 0),
            Algorithm::Meet => (Program::Barrier, 0),
            Algorithm::OneShot => (program, 0),
            Algorithm::Bulk => (program, 1),
            Algorithm::TwoShot => (program, 2),
        };
        let (kernel, shape) =
            (self.kernel(current, choice, Some(&launch))?, (plan.blocks, plan.threads));
        let call = Some((request.number, call));
        // SAFETY: each kernel gets the parameter that it takes, and the views vouch for the buffers.
        unsafe {
            match request.counts {
                Some(counts) => self.launch(
                    current,
                    kernel,
                    shape,
                    &parameters::uneven(launch, request, counts),
                    call,
                ),
                None => self.launch(current, kernel, shape, &launch, call),
            }
        }
    }

    /// # Safety
    /// `P` is the kernel's parameter, and the caller's buffers in it are valid until it has run.
    #[inline]
    unsafe fn launch<P>(
        &mut self,
        current: &Current,
        kernel: Kernel,
        (blocks, threads): (usize, usize),
        parameter: &P,
        call: Option<(u64, Signature)>,
    ) -> Result<()> {
        self.watched.refresh_timeout();
        // SAFETY: the scratch and the status are only freed after queued work has run.
        let launch = |stream| unsafe {
            current.launch(kernel, (blocks as u32, threads as u32), parameter, stream)
        };
        self.queue.submit(current, &self.watched.job, call, launch)
    }

    /// Kernel number `index` of a program. `call` is the collective that needs it.
    #[inline]
    fn kernel(
        &mut self,
        current: &Current,
        (program, index): (Program, usize),
        call: Option<&Launch>,
    ) -> Result<Kernel> {
        match self.kernels.get(program) {
            Some(kernels) => Ok(kernels[index]),
            None => Ok(self.load(current, program, call)?[index]),
        }
    }

    /// Loading may wait for the GPU to go idle, and holds up this process's other launches
    /// meanwhile. So where other ranks share the process, wait for a moment when it is idle. A
    /// rank that spins on this one cannot be in the same call, or the kernel would be loaded; the
    /// announcement tells it so, and it ends.
    #[cold]
    fn load(
        &mut self,
        current: &Current,
        program: Program,
        call: Option<&Launch>,
    ) -> Result<&'static [Kernel]> {
        let cubin = self.kernels.compile(program)?;
        // The driver might also hold up the thread that has to abort a stuck kernel of NCCL.
        if self.job().world.is_some()
            && !self.kernels.is_loaded(program)
            && current.capture_id(self.queue.stream())?.is_none()
        {
            self.queue.await_calls(&self.gpu.enter_beside_captures()?, self.job())?;
        }
        let crowded = self.queue.has_siblings() && !self.kernels.is_loaded(program);
        if let Some(call) = call.filter(|_| crowded)
            && current.capture_id(self.queue.stream())?.is_none()
        {
            let (announce, shape) = (self.kernels.announce(), (1, self.topology.lanes as u32));
            // SAFETY: this kernel takes a `Launch`, and touches only the scratch.
            self.queue.enqueue(current, |stream| unsafe {
                current.launch(announce, shape, call, stream)
            })?;
        }
        let (job, mut pause) = (&self.watched.job, queue::Pause::new());
        loop {
            let quiet = if crowded { Traffic::of(self.gpu).quiet(Some(job))? } else { None };
            if quiet.is_some() || !crowded || self.kernels.is_loaded(program) {
                return self.kernels.load(program, &cubin);
            }
            pause.once(job);
        }
    }

    pub fn await_collectives(&mut self) -> Result<()> {
        let current = &self.gpu.enter_beside_captures()?;
        let flushed = self.flush(current);
        self.queue.drain(current, self.job()).map_err(|error| self.job().fail(error))?;
        flushed.and(self.watched.collect_fault())
    }

    pub fn settle(&mut self, _calls: u64) -> Result<u64> {
        self.queue.drain(&self.gpu.enter_beside_captures()?, self.job())?;
        self.drop_messages();
        let on_switch = self.switch.take().and_then(|mut bridge| {
            bridge.end(false);
            bridge.first_spoiled_call()
        });
        match self.watched.failed_call().into_iter().chain(on_switch).min() {
            Some(number) => Ok(number.saturating_sub(1)),
            None => self.finished_calls(),
        }
    }

    /// The GPU's own count, which has graph replays in it.
    fn finished_calls(&mut self) -> Result<u64> {
        if lock(&self.watched.scratch).is_empty() {
            return Ok(self.suspended_at);
        }
        let (mut count, from) = ([0u64], lock(&self.watched.scratch).part(self.job().rank));
        // SAFETY: the scratch is mapped, and begins with the count.
        unsafe { self.copy_raw(from, count.as_mut_ptr() as u64, size_of_val(&count)) }
            .map(|()| count[0])
    }

    fn allocator(&self) -> Allocator<'_> {
        Allocator { gpu: self.gpu, job: self.job(), stream: self.queue.own_stream() }
    }

    pub fn symmetric(
        &self,
        bootstrap: &Bootstrap,
        bytes: usize,
        patience: &mut Patience<'_>,
    ) -> Result<Result<Symmetric>> {
        self.allocator().symmetric(bootstrap, bytes, patience)
    }

    pub fn collect_garbage(&self) {
        Traffic::of(self.gpu).collect_garbage();
    }

    pub fn private(&self, bytes: usize) -> Result<Symmetric> {
        self.allocator().private(bytes)
    }

    pub fn copy(&mut self, from: &View<'_>, to: &View<'_>) -> Result<()> {
        // SAFETY: the views vouch for their memory.
        unsafe { self.copy_raw(from.address as u64, to.address as u64, from.bytes()) }
    }

    /// # Safety
    /// Both ranges are valid, and apart.
    unsafe fn copy_raw(&self, from: u64, to: u64, bytes: usize) -> Result<()> {
        let (current, stream) = (self.gpu.enter_beside_captures()?, self.queue.own_stream());
        self.queue.drain(&current, self.job())?;
        // SAFETY: the caller vouches for the ranges, and the copy is waited for.
        unsafe { current.copy(from, to, bytes, stream) }?;
        current.drain(stream)
    }

    pub fn memory(&self) -> (usize, usize) {
        (self.base.scratch.stride as usize, self.watched.channels.stride)
    }

    /// The addresses stay, so graphs that hold them work again after `resume`.
    pub fn suspend(&mut self) -> Result<()> {
        self.synchronize()?;
        self.drop_messages();
        self.suspended_at = self.finished_calls()?;
        self.watched.watch.set_alarm(0);
        // SAFETY: every rank's kernels have ended, and calls are refused until `resume`.
        unsafe { lock(&self.watched.scratch).clear() }
    }

    pub fn resume(
        &mut self,
        bootstrap: &Bootstrap,
        patience: &mut Patience<'_>,
    ) -> Result<Result<()>> {
        let filled = self.allocator().fill(
            &mut lock(&self.watched.scratch),
            bootstrap,
            &counts(self.suspended_at),
            patience,
        )?;
        Ok(filled.map(|()| self.watched.watch.set_alarm(self.watched.alarm)))
    }

    /// Whether this rank's calls outside graphs have all run, or never will.
    pub fn is_idle(&self) -> bool {
        self.gpu.enter_beside_captures().and_then(|it| self.queue.is_idle(&it)) != Ok(false)
    }

    pub fn abandon(&mut self) -> Result<()> {
        self.switch.iter().for_each(|bridge| bridge.shun(&Vec::from_iter(0..self.job().size)));
        self.watched.abandon();
        self.queue.await_calls(&self.gpu.enter_beside_captures()?, self.job())
    }

    pub fn close(mut self: Box<Self>) {
        self.drop_messages();
        // Its last call was the group's own, which every rank began after those of NCCL.
        let has_met = self.job().board.closed().contains(self.job().rank);
        self.switch.take().iter_mut().for_each(|bridge| bridge.end(has_met));
        let Self { gpu, queue, watched, monitor, .. } = *self;
        if !watched.job.origin.forked() {
            drop((queue, watched));
            monitor.join();
            Traffic::of(gpu).collect_garbage();
        }
    }
}

/// The start of a scratch in which `calls` collectives have finished.
fn counts(calls: u64) -> Vec<u8> {
    calls.to_ne_bytes().repeat(MAX_BLOCKS)
}
