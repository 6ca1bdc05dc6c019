//! Collectives on a GPU: each call is one kernel launch.

mod kernels;
mod memory;
mod monitor;
mod queue;
mod topology;
mod traffic;

use std::sync::Arc;
use std::time::Duration;

use symwin_hal::gpu::{Current, Gpu, Kernel};
use symwin_kernels::Program;
use symwin_kernels::abi::{self, Launch, MAX_BLOCKS, PACK_BYTES, SCRATCH_BYTES};

use self::kernels::Kernels;
use self::monitor::{Monitor, Watched};
use self::queue::Queue;
pub(crate) use self::topology::Profile;
use self::traffic::Traffic;
use crate::bootstrap::Bootstrap;
use crate::engine::Request;
use crate::job::{Job, Patience, Subject};
use crate::memory::{Place, Symmetric, Windows};
use crate::plan::{Algorithm, Plan, Topology};
use crate::signature::{Kind, Signature};
use crate::{Error, Result, Stream, View, invalid};

/// The first barrier is also the test that stores reach the peers. It takes microseconds.
const PROBE_TIMEOUT: Duration = Duration::from_secs(20);

pub(crate) struct Engine {
    gpu: &'static Gpu,
    topology: Topology,
    kernels: Kernels,
    queue: Queue,
    watched: Arc<Watched>,
    monitor: Monitor,
    /// The parts of every launch that never change.
    launch: Launch,
}

impl Engine {
    /// Collective.
    pub fn new(
        job: &Arc<Job>,
        bootstrap: &Bootstrap,
        ordinal: usize,
        gpus: &[Profile],
        calls_made: u64,
    ) -> Result<Self> {
        let (gpu, topology) = (Gpu::open(ordinal)?, topology::agree(job, gpus)?);
        let current = &gpu.enter_beside_captures()?;
        let patience = &mut Patience::new(job, Subject::Creation);
        let local = || Ok((Queue::new(gpu, current, job, gpus)?, Kernels::new(gpu)?));
        let (queue, kernels) = bootstrap
            .confirm(topology::check_access(job, gpus).and_then(|()| local()), patience)??;

        // The probe below is the call before the first.
        let counts = [calls_made.wrapping_sub(1); MAX_BLOCKS];
        let allocator = memory::Allocator { gpu, job, stream: queue.own_stream() };
        let scratch = allocator.symmetric(
            bootstrap,
            SCRATCH_BYTES,
            bytemuck::cast_slice(&counts),
            patience,
        )??;
        let mut launch =
            Launch { rank: job.rank as u32, size: job.size as u32, ..Launch::default() };
        launch.scratch =
            abi::Symmetric { base: scratch.base as u64, stride: scratch.stride as u64 };
        let watched = Arc::new(Watched::new(gpu, current, job, scratch, queue.lane())?);
        launch.status = watched.status_address();
        let monitor = Monitor::start(&watched)?;
        let mut engine = Self { gpu, topology, kernels, queue, watched, monitor, launch };
        engine.probe(calls_made)?;
        Ok(engine)
    }

    fn job(&self) -> &Job {
        &self.watched.job
    }

    /// Drivers sometimes advertise peer access that does not work, so try it before it matters.
    fn probe(&mut self, number: u64) -> Result<()> {
        let (timeout, nothing) = (self.job().limits.timeout(), View::from(&[0u8; 0]));
        let (signature, windows) = (Signature::of(Kind::Barrier), &Windows::default());
        self.job().limits.set_timeout(PROBE_TIMEOUT);
        self.run(&Request { number, signature, input: &nothing, output: &nothing, windows })?;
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

    #[inline]
    pub fn check(&self) -> Result<()> {
        self.watched.collect_fault()?;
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

    pub fn run(&mut self, request: &Request<'_>) -> Result<()> {
        let plan = self.topology.plan(request.signature);
        let current = &self.gpu.enter()?;
        self.describe(request, plan);
        let kernel = self.kernel(current, request, plan)?;
        self.watched.refresh_timeout();
        // SAFETY: every kernel takes a `Launch`. The views vouch for the buffers, and the scratch
        // and status are only freed after queued work has run.
        let launch = |stream| unsafe {
            current.launch(kernel, (plan.blocks as u32, plan.threads as u32), &self.launch, stream)
        };
        self.queue.submit(current, &self.watched.job, request, launch)
    }

    fn describe(&mut self, request: &Request<'_>, plan: Plan) {
        let signature = request.signature;
        let moves_data = plan.algorithm != Algorithm::Meet;
        let launch = &mut self.launch;
        launch.signature = signature.pack();
        launch.bytes = if moves_data { signature.bytes() as u64 } else { 0 };
        launch.element_bytes = signature.dtype.size() as u64;
        (launch.slice, launch.tile) = (plan.slice as u32, plan.tile as u32);
        for (buffer, details, view) in [
            (&mut launch.input, &mut launch.input_details, request.input),
            (&mut launch.output, &mut launch.output_details, request.output),
        ] {
            let place = if plan.algorithm == Algorithm::Bulk {
                request.windows.place(view)
            } else {
                Place::default()
            };
            let regular = view.layout.is_contiguous() && view.address.is_multiple_of(PACK_BYTES);
            buffer.data = view.address as u64;
            buffer.whole_packs = if regular { (view.bytes() / PACK_BYTES) as u64 } else { 0 };
            buffer.place = place.word;
            details.window =
                abi::Symmetric { base: place.base as u64, stride: place.stride as u64 };
            details.dims = view.layout.dims.len() as u64;
            for (d, dim) in view.layout.dims.iter().enumerate() {
                (details.shape[d], details.strides[d]) = (dim.length as u64, dim.stride as i64);
            }
        }
    }

    #[inline]
    fn kernel(&mut self, current: &Current, request: &Request<'_>, plan: Plan) -> Result<Kernel> {
        let Signature { dtype, op, .. } = request.signature;
        let index = match plan.algorithm {
            Algorithm::Meet => return Ok(self.kernels.barrier()),
            Algorithm::OneShot => 0,
            Algorithm::TwoShot => 1,
            Algorithm::Bulk => 2,
        };
        let program = Program::AllReduce {
            element: dtype.device_name(),
            op: op.name(),
            ranks: self.topology.ranks,
        };
        match self.kernels.get(program) {
            Some(kernels) => Ok(kernels[index]),
            None => Ok(self.load(current, program)?[index]),
        }
    }

    /// Loading may wait for the GPU to go idle, and holds up this process's other launches
    /// meanwhile. So where other ranks share the process, wait for a moment when it is idle. A
    /// rank that spins on this one cannot be in the same call, or the kernel would be loaded; the
    /// announcement tells it so, and it ends.
    #[cold]
    fn load(&mut self, current: &Current, program: Program) -> Result<&'static [Kernel]> {
        let cubin = self.kernels.compile(program)?;
        let crowded = self.queue.has_siblings();
        if crowded && current.capture_id(self.queue.stream())?.is_none() {
            let (announce, shape) = (self.kernels.announce(), (1, self.topology.lanes as u32));
            // SAFETY: as in `run`.
            self.queue.enqueue(current, |stream| unsafe {
                current.launch(announce, shape, &self.launch, stream)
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

    pub fn synchronize(&mut self) -> Result<()> {
        let current = self.gpu.enter_beside_captures()?;
        self.queue.drain(&current, self.job()).map_err(|error| self.job().fail(error))?;
        self.watched.collect_fault()
    }

    fn allocator(&self) -> memory::Allocator<'_> {
        memory::Allocator { gpu: self.gpu, job: self.job(), stream: self.queue.own_stream() }
    }

    pub fn symmetric(
        &self,
        bootstrap: &Bootstrap,
        bytes: usize,
        patience: &mut Patience<'_>,
    ) -> Result<Result<Symmetric>> {
        self.allocator().symmetric(bootstrap, bytes, &[], patience)
    }

    pub fn private(&self, bytes: usize) -> Result<Symmetric> {
        self.allocator().private(bytes)
    }

    pub fn copy(&mut self, from: &View<'_>, to: &View<'_>) -> Result<()> {
        let (current, stream) = (self.gpu.enter_beside_captures()?, self.queue.own_stream());
        self.queue.drain(&current, self.job())?;
        // SAFETY: the views vouch for their memory, and the copy is waited for.
        unsafe { current.copy(from.address as u64, to.address as u64, from.bytes(), stream) }?;
        current.drain(stream)
    }

    pub fn close(self: Box<Self>) {
        let Self { gpu, queue, watched, monitor, .. } = *self;
        if !watched.job.origin.forked() {
            drop((queue, watched));
            monitor.join();
            Traffic::of(gpu).collect_garbage();
        }
    }
}
