//! A communicator's life: creation, memory, waiting and closing. `collective.rs` has the rest.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use crate::blame::unanimous;
use crate::bootstrap::Bootstrap;
use crate::bootstrap::launcher::Place;
use crate::config::checked_timeout;
use crate::engine::{Engine, Request};
use crate::job::{Job, Patience, Subject};
use crate::memory::Windows;
use crate::signature::{Kind, MAX_COUNT, Signature};
use crate::{
    Array, Config, DType, Device, Element, Error, MAX_RANKS, RawWindow, Result, Stream, UniqueId,
    View, ViewMut, Window, invalid,
};

/// One rank's end of a group of ranks.
///
/// A *collective* method must be called by every rank, in the same order. On the CPU it has
/// finished when it returns. On a GPU it is queued on the communicator's [stream](Self::set_stream),
/// and a fault comes from [`synchronize`](Self::synchronize) or the next call.
///
/// After a fault the communicator stays failed, on every rank. A call that is refused with
/// [`Error::InvalidArgument`] was never made, and leaves it usable.
///
/// Dropping it is local and never waits; [`close`](Self::close) is the collective exit.
pub struct Comm {
    engine: Engine,
    job: Arc<Job>,
    bootstrap: Bootstrap,
    windows: Windows,
    device: Device,
    calls: u64,
    /// Whether a call has returned the communicator's fault.
    reported: bool,
}

/// Lets other threads watch and abort a [`Comm`], even while it waits.
#[derive(Clone)]
pub struct Handle(Arc<Job>);

impl Comm {
    /// Collective. Joins the job `id` as `rank` of `size`.
    pub fn new(id: &UniqueId, rank: usize, size: usize, config: &Config) -> Result<Self> {
        Self::join(id, rank, size, rank, config)
    }

    /// Collective. Joins the job that `symwin run`, torchrun, `mpirun` or `srun` started. With no
    /// launcher the job has one rank.
    pub fn from_env(config: &Config) -> Result<Self> {
        let place = Place::from_env()?;
        Self::join(&place.next_id()?, place.rank, place.size, place.local_rank, config)
    }

    /// Makes all `size` ranks of a job in this process. Give each to a thread.
    pub fn local(size: usize, config: &Config) -> Result<Vec<Self>> {
        check_rank(0, size)?;
        let id = &UniqueId::new()?;
        // A rank that fails before it joins would leave the others waiting, so look first.
        (0..size).try_for_each(|rank| Engine::probe(config.resolve_device(rank)?, config))?;
        std::thread::scope(|scope| {
            let join = |rank| {
                std::thread::Builder::new()
                    .spawn_scoped(scope, move || Self::new(id, rank, size, config))
            };
            let threads: Vec<_> = (0..size).map(join).collect();
            let finish = |thread: std::io::Result<std::thread::ScopedJoinHandle<'_, _>>| {
                let thread = thread.map_err(|error| Error::os("starting a thread", error))?;
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            threads.into_iter().map(finish).collect()
        })
    }

    fn join(
        id: &UniqueId,
        rank: usize,
        size: usize,
        local_rank: usize,
        config: &Config,
    ) -> Result<Self> {
        check_rank(rank, size)?;
        let device = config.resolve_device(local_rank)?;
        let (engine, job, bootstrap) = Engine::start(id, (rank, size), device, config)?;
        symwin_hal::log!(DEBUG, "rank {rank} of {size} is ready on {device}");
        Ok(Self {
            engine,
            job,
            bootstrap,
            windows: Windows::default(),
            device,
            calls: config.calls_made,
            reported: false,
        })
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.job.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.job.size
    }

    /// Where its buffers must be.
    pub fn device(&self) -> Device {
        self.device
    }

    /// A handle for the timeout and for aborting, which other threads may hold.
    pub fn handle(&self) -> Handle {
        Handle(self.job.clone())
    }

    /// Sets the stream of later GPU calls. `None`, the default, is a stream of the communicator's
    /// own. Calls run in the order made, even on different streams.
    #[inline]
    pub fn set_stream(&mut self, stream: Option<Stream>) {
        self.engine.set_stream(stream);
    }

    /// Waits for the calls made so far and for the rest of the stream's work, such as graph
    /// replays. Fails if the communicator has.
    pub fn synchronize(&mut self) -> Result<()> {
        self.check_process()?;
        self.engine.refuse_capture("synchronize")?;
        self.engine.synchronize().map_err(|error| self.note(error))?;
        self.check()
    }

    /// Collective. Makes a zeroed window with `count` elements on each rank.
    pub fn window<T: Element>(&mut self, count: usize) -> Result<Window<T>> {
        Ok(Window { raw: self.raw_window(&[count], T::DTYPE)?, element: PhantomData })
    }

    /// Collective. Like [`window`](Self::window), with a shape and a type chosen at run time.
    pub fn raw_window(&mut self, shape: &[usize], dtype: DType) -> Result<RawWindow> {
        let count = shape.iter().try_fold(1usize, |count, &length| count.checked_mul(length));
        let Some(count) =
            count.filter(|&count| count <= MAX_COUNT / dtype.size() && shape.len() <= 64)
        else {
            return Err(invalid!(
                "a window of shape {shape:?} and dtype {dtype} is larger than any memory"
            ));
        };
        let signature = Signature { count, dtype, ..Signature::of(Kind::Window) };
        self.meet(signature)?;
        let (job, id) = (&*self.job, self.windows.next_id()?);
        let patience = &mut Patience::new(job, Subject::Call(self.calls, signature.pack()));
        let shapes = self.bootstrap.all_gather(Ok((format!("{shape:?}"), vec![])), patience);
        let shapes = shapes.flatten().map(|shapes| shapes.into_iter().map(|(shape, _)| shape));
        let memory = (shapes
            .and_then(|shapes| unanimous("the shape of a window", shapes.enumerate())))
        .and_then(|()| self.engine.symmetric(job, &self.bootstrap, signature.bytes(), patience));
        let memory = Arc::new(memory.map_err(|error| self.note(self.job.fail(error)))??);
        let (rank, size) = (self.rank(), self.size());
        self.windows.insert(id, rank, &memory);
        Ok(RawWindow { memory, shape: shape.into(), dtype, device: self.device, rank, size })
    }

    /// Makes `count` zeroed elements of ordinary memory on the communicator's device.
    pub fn array<T: Element>(&self, count: usize) -> Result<Array<T>> {
        self.check_process()?;
        let memory =
            self.engine.private(count.saturating_mul(size_of::<T>()).min(isize::MAX as usize))?;
        Ok(Array { memory, count, device: self.device, element: PhantomData })
    }

    /// Copies between contiguous buffers on the host or the communicator's device, after the calls
    /// made so far. It has finished when it returns, and it works on a failed communicator too.
    pub fn copy<'a, 'b>(
        &mut self,
        from: impl Into<View<'a>>,
        to: impl Into<ViewMut<'b>>,
    ) -> Result<()> {
        let (from, ViewMut(to)) = (from.into(), to.into());
        self.check_process()?;
        crate::collective::check_alike(&from, &to)?;
        if let Some(view) =
            [&from, &to].into_iter().find(|v| ![Device::Cpu, self.device].contains(&v.device()))
        {
            return Err(invalid!(
                "a buffer is on {}, and the communicator on {}",
                view.device(),
                self.device
            ));
        }
        if !from.layout.is_contiguous() || !to.layout.is_contiguous() || from.may_overlap(&to) {
            return Err(invalid!("a copy needs contiguous buffers that do not overlap"));
        }
        self.engine.refuse_capture("copy")?;
        if from.is_empty() { Ok(()) } else { self.engine.copy(&from, &to) }
    }

    /// Collective. Waits until every rank has finished its calls, and releases the communicator.
    /// Its windows stay valid until they are dropped. A fault that an earlier call has already
    /// returned is not returned again.
    pub fn close(mut self) -> Result<()> {
        let known = self.reported || self.job.origin.forked();
        let met = if known { Ok(()) } else { self.meet(Signature::of(Kind::Close)) };
        self.engine.close();
        met
    }

    /// Checks that every rank has reached the same call, and waits for all earlier work.
    fn meet(&mut self, signature: Signature) -> Result<()> {
        self.check()?;
        self.engine.refuse_capture(signature.name())?;
        self.submit_empty(signature)?;
        self.engine.synchronize().map_err(|error| self.note(error))
    }

    pub(crate) fn submit_empty(&mut self, signature: Signature) -> Result<()> {
        let nothing = View::from(&[0u8; 0]);
        self.submit(signature, &nothing, &nothing)
    }

    /// Makes a call whose arguments are valid.
    #[inline]
    pub(crate) fn submit(
        &mut self,
        signature: Signature,
        input: &View<'_>,
        output: &View<'_>,
    ) -> Result<()> {
        self.check()?;
        let number = self.calls.wrapping_add(1);
        let request = Request { number, signature, input, output, windows: &self.windows };
        self.engine.run(&request).map_err(|error| self.note(error))?;
        self.calls = number;
        Ok(())
    }

    #[inline]
    fn check(&mut self) -> Result<()> {
        self.check_process()?;
        self.engine.check(&self.job).map_err(|error| self.note(error))
    }

    #[cold]
    fn note(&mut self, error: Error) -> Error {
        self.reported |= self.job.check().is_err_and(|fault| fault == error);
        error
    }

    #[inline]
    fn check_process(&self) -> Result<()> {
        if self.job.origin.forked() {
            return Err(Error::Closed(
                "this communicator belongs to the process that this one was forked from".into(),
            ));
        }
        Ok(())
    }
}

fn check_rank(rank: usize, size: usize) -> Result<()> {
    if !(1..=MAX_RANKS).contains(&size) {
        return Err(invalid!("a communicator has 1 to {MAX_RANKS} ranks, not {size}"));
    }
    if rank >= size {
        return Err(invalid!("there is no rank {rank} among {size} ranks"));
    }
    Ok(())
}

impl Handle {
    /// How long any one wait may last.
    pub fn timeout(&self) -> Duration {
        self.0.limits.timeout()
    }

    /// Changes the timeout of this rank, for waits that are under way too.
    pub fn set_timeout(&self, timeout: Duration) -> Result<()> {
        checked_timeout(timeout).map(|timeout| self.0.limits.set_timeout(timeout))
    }

    /// Fails the communicator on every rank, and ends their waits, on the host and in kernels.
    /// This rank gets [`Error::Aborted`], and the others [`Error::PeerLost`].
    pub fn abort(&self) {
        self.0.fail(Error::Aborted("the communicator was aborted".into()));
    }
}

impl std::fmt::Debug for Comm {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Comm(rank={}, size={}, device={})", self.rank(), self.size(), self.device)
    }
}

impl std::fmt::Debug for Handle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Handle(rank={}, size={})", self.0.rank, self.0.size)
    }
}
