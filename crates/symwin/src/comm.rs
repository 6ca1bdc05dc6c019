//! A communicator's life: creation, memory, waiting and closing. `collective.rs` has the rest.

use std::marker::PhantomData;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::blame::unanimous;
use crate::bootstrap::Bootstrap;
use crate::bootstrap::launcher::Place;
use crate::engine::{Engine, Request};
use crate::job::{Job, Patience, Subject};
use crate::memory::Windows;
use crate::signature::{Kind, Signature};
use crate::transfer::Held;
use crate::{
    Array, Config, Device, Element, Error, MAX_RANKS, Result, Stream, UniqueId, View, ViewMut,
    invalid,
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
    pub(crate) engine: Engine,
    pub(crate) job: Arc<Job>,
    pub(crate) bootstrap: Bootstrap,
    pub(crate) windows: Windows,
    pub(crate) config: Config,
    pub(crate) device: Device,
    pub(crate) calls: u64,
    /// The calls that no graph can hold. Unlike `calls`, this is the same on every rank.
    pub(crate) meetings: u64,
    /// The buffers of started sends and receives.
    pub(crate) held: Vec<Held>,
    /// Whether a call has returned the communicator's fault.
    pub(crate) reported: bool,
    pub(crate) suspended: bool,
    /// Whether it has been shrunk.
    pub(crate) ended: bool,
}

impl Comm {
    /// Collective. Joins the job `id` as `rank` of `size`.
    pub fn new(id: &UniqueId, rank: usize, size: usize, config: &Config) -> Result<Self> {
        Self::join(id, rank, size, rank, config)
    }

    /// Collective. Joins the job that `symwin run`, torchrun, `mpirun` or `srun` started. With no
    /// launcher the job has one rank.
    pub fn from_env(config: &Config) -> Result<Self> {
        let place = Place::from_env()?;
        // A refused call must not use up an id, or its retry would look for another job.
        check_place(place.rank, place.size, place.spans_hosts())?;
        Engine::probe(config.resolve_device(place.local_rank)?, config)?;
        Self::join(&place.next_id()?, place.rank, place.size, place.local_rank, config)
    }

    /// Makes all `size` ranks of a job in this process. Give each to a thread.
    pub fn local(size: usize, config: &Config) -> Result<Vec<Self>> {
        check_place(0, size, false)?;
        let id = &UniqueId::local()?;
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
        check_place(rank, size, id.lobby().is_some())?;
        let device = config.resolve_device(local_rank)?;
        let (engine, job, bootstrap) = match id.lobby() {
            Some(lobby) => crate::hosts::start(lobby, (rank, size), device, config),
            None => Engine::start(id, (rank, size), device, config),
        }?;
        symwin_hal::log!(DEBUG, "rank {rank} of {size} is ready on {device}");
        Ok(Self {
            engine,
            job,
            bootstrap,
            windows: Windows::default(),
            device,
            calls: config.calls_made,
            meetings: 0,
            config: config.clone(),
            held: Vec::new(),
            reported: false,
            suspended: false,
            ended: false,
        })
    }

    /// This rank's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.job.name(self.job.rank)
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.job.whole_size()
    }

    /// The ranks whose windows this one reaches by loads and stores, with itself.
    pub fn mapped_ranks(&self) -> std::ops::Range<usize> {
        self.job.name(0)..self.job.name(self.job.size)
    }

    /// Whether atomic operations work on the windows of every mapped rank. Signals work either way.
    pub fn has_native_atomics(&self) -> bool {
        self.engine.anchor().has_atomics()
    }

    /// Where its buffers must be.
    #[inline]
    pub fn device(&self) -> Device {
        self.device
    }

    /// How many collective calls this rank has made, which is the number that errors give the last.
    /// On a GPU, errors also count each replay of a captured call, and this does not.
    pub fn calls(&self) -> u64 {
        self.calls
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
        self.check_open()?;
        self.engine.refuse_capture("synchronize")?;
        self.engine
            .synchronize()
            .and_then(|()| self.engine.check())
            .map_err(|error| self.note(error))
    }

    /// Makes `count` zeroed elements of ordinary memory on the communicator's device. On a GPU it
    /// frees the arrays that have been dropped, so no stream may be capturing.
    pub fn array<T: Element>(&self, count: usize) -> Result<Array<T>> {
        self.check_process()?;
        self.engine.collect_garbage();
        self.array_beside_captures(count)
    }

    /// For Python's outputs: the same, but it frees nothing.
    #[doc(hidden)]
    pub fn array_beside_captures<T: Element>(&self, count: usize) -> Result<Array<T>> {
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
        from.check_copy_to(&to)?;
        if let Some(view) =
            [&from, &to].into_iter().find(|v| ![Device::Cpu, self.device].contains(&v.device()))
        {
            return Err(invalid!(
                "a buffer is on {}, and the communicator on {}",
                view.device(),
                self.device
            ));
        }
        self.engine.refuse_capture("copy")?;
        if from.is_empty() { Ok(()) } else { self.engine.copy(&from, &to) }
    }

    /// Collective. Waits until every rank has finished its calls and its started messages, and
    /// releases the communicator. Its windows stay valid until they are dropped. A fault that an
    /// earlier call has already returned is not returned again.
    pub fn close(mut self) -> Result<()> {
        let known = self.reported || self.check_open().is_err();
        let met = if known {
            Ok(())
        } else {
            self.finish_transfers().and_then(|()| self.meet(Signature::of(Kind::Close)))
        };
        if !known && met.is_ok() {
            self.job.board.mark_closed(self.job.rank);
        }
        self.engine.close();
        met
    }

    /// Checks that every rank has reached the same call, and waits for all earlier work.
    pub(crate) fn meet(&mut self, signature: Signature) -> Result<()> {
        if self.suspended && matches!(signature.kind, Kind::Resume | Kind::Close) {
            self.check_open()?;
            return self.agree(signature, "the call", signature.to_string());
        }
        self.check()?;
        self.engine.refuse_capture(signature.name())?;
        let number = self.calls.wrapping_add(1);
        Request::bare(number, signature, |request| self.engine.run(request))
            .map_err(|error| self.note(error))?;
        (self.calls, self.meetings) = (number, self.meetings + 1);
        self.engine.await_collectives().map_err(|error| self.note(error))
    }

    /// Runs a step of a call that goes through the bootstrap. Its error fails the communicator.
    pub(crate) fn with_peers<T>(
        &mut self,
        signature: Signature,
        step: impl FnOnce(&mut Engine, &Bootstrap, &mut Patience<'_>) -> Result<T>,
    ) -> Result<T> {
        let patience = &mut Patience::new(&self.job, Subject::Call(self.calls, signature.pack()));
        step(&mut self.engine, &self.bootstrap, patience).map_err(|error| self.fail(error))
    }

    /// Every rank's value.
    pub(crate) fn exchange<T: Serialize + DeserializeOwned>(
        &mut self,
        signature: Signature,
        value: T,
    ) -> Result<Vec<T>> {
        if let Some(engine) = self.engine.hosts_mut() {
            return engine
                .exchange(self.calls, signature, &value)
                .map_err(|error| self.fail(error));
        }
        let shares = self.with_peers(signature, |_, peers, patience| {
            peers.all_gather(Ok((value, vec![])), patience)?
        })?;
        Ok(shares.into_iter().map(|(value, _)| value).collect())
    }

    /// Keeps what the ranks of this host have made only if those of every host have succeeded.
    pub(crate) fn confirm_across<T>(&mut self, signature: Signature, made: Result<T>) -> Result<T> {
        if self.job.world.is_none() {
            return made;
        }
        let failures = self.exchange(signature, made.as_ref().err().cloned())?;
        failures.into_iter().flatten().next().map_or(made, Err)
    }

    /// Fails the communicator unless every rank has the same `value`.
    pub(crate) fn agree(
        &mut self,
        signature: Signature,
        subject: &str,
        value: String,
    ) -> Result<()> {
        let values = self.exchange(signature, value)?;
        unanimous(subject, values.into_iter().enumerate()).map_err(|error| self.fail(error))
    }

    /// Whether a call can be made.
    #[inline]
    pub(crate) fn check(&mut self) -> Result<()> {
        self.check_open()?;
        self.engine.check().map_err(|error| self.note(error))?;
        if self.suspended {
            Err(invalid!("the communicator is suspended; resume it first"))
        } else {
            Ok(())
        }
    }

    #[inline]
    pub(crate) fn check_rank(&self, role: &str, rank: usize) -> Result<()> {
        if rank >= self.size() {
            return Err(invalid!("the {role} is {rank}, and there are {} ranks", self.size()));
        }
        Ok(())
    }

    /// Fails the communicator, and gives its first fault.
    #[cold]
    pub(crate) fn fail(&mut self, error: Error) -> Error {
        self.note(self.job.fail(error))
    }

    /// Passes on an error that the caller is about to see.
    #[cold]
    pub(crate) fn note(&mut self, error: Error) -> Error {
        self.reported |= self.job.check().is_err_and(|fault| fault == error);
        if let (Some(engine), true) = (self.engine.hosts_mut(), self.job.board.has_fault()) {
            engine.withdraw();
        }
        error
    }

    #[inline]
    pub(crate) fn check_open(&self) -> Result<()> {
        if self.ended {
            return Err(Error::Closed(
                "this communicator has been shrunk; use the one that came of it".into(),
            ));
        }
        self.check_process()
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

pub(crate) fn check_place(rank: usize, size: usize, across_hosts: bool) -> Result<()> {
    let most = if across_hosts { crate::MAX_RANKS_ACROSS_HOSTS } else { MAX_RANKS };
    if !(1..=most).contains(&size) {
        let place = if across_hosts { "" } else { " on one host" };
        return Err(invalid!("a communicator{place} has 1 to {most} ranks, not {size}"));
    }
    if rank >= size {
        return Err(invalid!("there is no rank {rank} among {size} ranks"));
    }
    Ok(())
}

impl std::fmt::Debug for Comm {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Comm(rank={}, size={}, device={})", self.rank(), self.size(), self.device)
    }
}
