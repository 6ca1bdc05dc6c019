//! The GPUs of one host: each collective, or batch of messages, is one kernel launch.

mod experts;
mod message_list;
mod messages;
mod one_sided;
mod progress;

use std::sync::Arc;
use std::time::Duration;

use symwin_hal::gpu::Current;

use self::messages::GpuMessages;
use crate::base::{Config, Device, Error, Result, Stream, View, invalid};
use crate::control::{Deadline, LocalGroup, Peers, Subject};
use crate::engine::{Backend, Collective, Upcoming, Usage, Work};
use crate::gpu::{GpuProfile, GpuRank, MappingError, sharing};
use crate::memory::{HandleSource, Symmetric, Windows};
use crate::plan::{Algorithm, Interconnect, Kind, Signature, Topology, TunedSizes};
use crate::transport::nccl::NcclTransport;

/// The first barrier is also the test that stores reach the peers. It takes microseconds.
const PROBE_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a shrink waits for the calls of other communicators, which may be stuck on the same rank.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct GpuBackend {
    /// With `reproducible=False`, where NCCL's large sums are faster.
    switch: Option<NcclTransport>,
    messages: GpuMessages,
    pub rank: GpuRank,
    /// The GPU's count of collectives, kept here while its scratch is given back.
    suspended_at: u64,
}

impl GpuBackend {
    /// Collective.
    pub fn new(
        group: &Arc<LocalGroup>,
        device: Device,
        gpus: &[GpuProfile],
        config: &Config,
        peers: &mut Peers<'_>,
    ) -> Result<Self, MappingError> {
        // The probe is the call before the first.
        let counted = (config, config.calls_made.wrapping_sub(1));
        let rank = GpuRank::new(group, device.open("this communicator")?, gpus, counted, peers)?;
        let mut backend =
            Self { switch: None, messages: GpuMessages::default(), rank, suspended_at: 0 };
        backend.probe(config.calls_made, peers)?;
        if !config.resolve_reproducible()? {
            backend.open_switch(gpus, peers)?;
        }
        Ok(backend)
    }

    /// Drivers sometimes advertise peer access that does not work, so try it before it matters.
    fn probe(&mut self, number: u64, peers: &mut Peers<'_>) -> Result<(), MappingError> {
        let timeout = self.rank.group().limits.timeout();
        self.rank.group().limits.set_timeout(PROBE_TIMEOUT);
        self.submit(number, Work::Collective(Collective::bare(Signature::of(Kind::Barrier))))?;
        let mut outcome = self.synchronize();
        self.rank.group().limits.set_timeout(timeout);
        // Stores may be lost in one direction only, so a rank that has passed waits for the others.
        if self.rank.topology.link.is_peer_access() {
            outcome = outcome.and_then(|()| peers.confirm(Ok(()))?);
        }
        outcome.map_err(|error| match error {
            Error::Timeout { ranks, .. } => MappingError::NoPeerAccess(Error::Unsupported(format!(
                "stores from the GPUs of ranks {ranks:?} did not arrive, although the driver offers \
                 that; check that PCIe ACS and the IOMMU allow it"
            ))),
            error => error.into(),
        })
    }

    /// Collective. Takes NCCL for ranks of one host that each have a GPU of their own on a switch, if
    /// all have it. With two, a switch saves nothing.
    fn open_switch(&mut self, gpus: &[GpuProfile], peers: &mut Peers<'_>) -> Result<()> {
        let group = self.rank.group();
        let suits =
            |rank: usize| gpus[rank].gpu.multicast && sharing(gpus, rank).iter().count() == 1;
        let is_fabric = self.rank.topology.link == Interconnect::GpuFabric;
        if group.membership.is_some() || group.size < 3 || !is_fabric || !(0..group.size).all(suits)
        {
            return Ok(());
        }
        match peers.share(NcclTransport::make_ids(&self.rank, false))? {
            Ok(ids) => self.switch = Some(NcclTransport::new(&self.rank, &ids[0], None, 0)?),
            Err(error) => symwin_hal::log!(DEBUG, "reductions stay with symwin's kernels: {error}"),
        }
        self.rank.topology.allows_nccl = self.switch.is_some();
        Ok(())
    }

    /// Other ranks' mappings cannot be taken away, so this rank's parts move to other memory. They have
    /// none for an instant, which must come while the GPU is idle.
    fn unshare(&self, windows: &[Arc<Symmetric>]) -> Result<()> {
        let deadline = Deadline::new(self.rank.group(), Subject::GPU);
        while deadline.waited() < IDLE_TIMEOUT {
            if let Some(_stopped) = self.rank.context.quiet(None)? {
                self.rank.gpu.enter_beside_captures()?.synchronize()?;
                // SAFETY: the GPU is idle, and symwin launches nothing until this returns.
                return windows
                    .iter()
                    .try_for_each(|it| unsafe { self.rank.allocator().unshare(it) });
            }
            deadline.sleep(Duration::from_millis(2));
        }
        Err(Error::Unsupported("another communicator has a call in flight on this GPU".into()))
    }

    #[inline]
    fn queue(&mut self, number: u64, work: Work<'_>) -> Result<()> {
        let current = &self.rank.gpu.enter()?;
        if !matches!(work, Work::Message(_)) {
            self.flush(current)?;
        }
        match work {
            Work::ReduceNorm(_) | Work::Exchange(_) => self.rank.label_call(),
            _ => self.rank.label(None),
        }
        match work {
            Work::Collective(ref collective) => self.collective(current, number, collective),
            Work::ReduceNorm(norm) => self.rank.launch_norm(current, number, norm, false),
            Work::Message(message) => self.post(current, number, message),
            Work::Access(access) => self.access(current, &access),
            Work::Route(route) => self.route(current, &route),
            Work::Exchange(exchange) => self.exchange(current, number, exchange),
        }
    }

    #[inline]
    fn collective(
        &mut self,
        current: &Current,
        number: u64,
        request: &Collective<'_>,
    ) -> Result<()> {
        let selection = request.select(self.rank.topology, &self.rank.windows);
        self.rank.group().record.note_algorithm(selection.algorithm);
        self.rank.label_call();
        match &mut self.switch {
            Some(nccl) if selection.algorithm == Algorithm::Nccl => {
                let rank = self.rank.group().rank;
                nccl.call(&mut self.rank, number, request, |call| call.native(rank))
            }
            _ => self.rank.launch_collective(current, number, request, selection),
        }
    }
}

impl Backend for GpuBackend {
    fn topology(&self) -> Topology {
        self.rank.topology
    }

    fn set_tuned_sizes(&mut self, sizes: &'static TunedSizes) {
        self.rank.topology.tuned = Some(sizes);
    }

    #[inline]
    fn check(&self) -> Result<()> {
        self.rank.status.collect_fault()?;
        self.switch.iter().try_for_each(NcclTransport::check)?;
        self.rank.group().check()
    }

    fn submit(&mut self, number: u64, work: Work<'_>) -> Result<()> {
        // A launch waits when the stream is full, and loading a kernel may wait for the GPU.
        self.rank.status.group.clone().listening(|| self.queue(number, work))
    }

    fn synchronize(&mut self) -> Result<()> {
        let queued = self.complete_all(&self.rank.gpu.enter_beside_captures()?);
        self.await_collectives().and(queued)
    }

    fn await_collectives(&mut self) -> Result<()> {
        let current = &self.rank.gpu.enter_beside_captures()?;
        let (flushed, group) = (self.flush(current), self.rank.group());
        self.rank.queue.drain(current, group).map_err(|error| group.fail(error))?;
        group.record.update_trace();
        flushed.and(self.rank.status.collect_fault())
    }

    fn complete(&mut self, ticket: u64) -> Result<()> {
        self.rank.status.group.clone().listening(|| self.complete_message(ticket))
    }

    fn test(&mut self, ticket: u64) -> Result<bool> {
        self.test_message(ticket)
    }

    fn has_released(&self, ticket: u64) -> bool {
        self.has_released_message(ticket)
    }

    fn has_finished(&self, ticket: u64) -> bool {
        self.has_finished_message(ticket)
    }

    #[inline]
    fn set_stream(&mut self, stream: Option<Stream>) {
        self.rank.queue.set_stream(stream);
    }

    fn refuse_capture(&self, call: &str) -> Result<()> {
        match self.rank.gpu.enter()?.capture_id(self.rank.queue.stream())? {
            Some(_) => {
                Err(invalid!("{call} waits for the GPU, so it cannot be captured in a graph"))
            }
            None => Ok(()),
        }
    }

    fn fork(&mut self) -> Result<()> {
        self.rank.queue.fork(&self.rank.gpu.enter()?)
    }

    fn join(&mut self) -> Result<()> {
        self.rank.queue.join(&self.rank.gpu.enter()?)
    }

    fn handles(&self) -> &Arc<HandleSource> {
        self.rank.handles()
    }

    fn windows(&self) -> &Windows {
        &self.rank.windows
    }

    fn windows_mut(&mut self) -> &mut Windows {
        &mut self.rank.windows
    }

    /// Every rank is in the same call now, so the GPU is idle. Among siblings it may not be at the
    /// first put, and loading would then wait for a kernel that waits for the put.
    fn prepare(&mut self, upcoming: Upcoming<'_>) -> Result<()> {
        let program = match upcoming {
            Upcoming::Experts(plan) => experts::program(plan),
            Upcoming::Window(kind) if kind == Kind::Signals || self.rank.queue.has_siblings() => {
                self.one_sided_program()
            }
            Upcoming::Window(_) => return Ok(()),
        };
        self.rank.module(&self.rank.gpu.enter_beside_captures()?, program, None).map(drop)
    }

    fn allocate(&self, bytes: usize, peers: &mut Peers<'_>) -> Result<Result<Symmetric>> {
        Ok(self.rank.allocator().symmetric(bytes, peers)?.map_err(Error::from))
    }

    fn allocate_private(&self, bytes: usize) -> Result<Symmetric> {
        self.rank.context.allocate(bytes)
    }

    fn collect_garbage(&self) {
        self.rank.context.collect_garbage();
    }

    fn copy(&mut self, from: &View<'_>, to: &View<'_>) -> Result<()> {
        // SAFETY: the views vouch for their memory.
        unsafe { self.rank.copy(from.address as u64, to.address as u64, from.bytes()) }
    }

    fn usage(&self) -> Usage {
        let scratch = self.rank.base.scratch.stride as usize;
        let stamps = self.rank.stamps.as_ref().map_or(0, |stamps| stamps.device_bytes());
        let table = self.rank.registrar.as_ref().map_or(0, |registrar| registrar.device_bytes());
        let persistent = self.rank.status.channels.stride + stamps + table;
        let kept = if self.rank.topology.link == Interconnect::HostMemory { scratch } else { 0 };
        Usage { scratch: scratch - kept, persistent: persistent + kept, ..Usage::default() }
    }

    fn suspend(&mut self) -> Result<()> {
        self.synchronize()?;
        self.end_messages();
        self.suspended_at = self.rank.finished_calls()?.unwrap_or(self.suspended_at);
        // SAFETY: every rank's kernels have ended, and calls are refused until `resume`.
        unsafe { self.rank.unmap_scratch() }
    }

    fn resume(&mut self, peers: &mut Peers<'_>) -> Result<Result<()>> {
        self.rank.map_scratch(self.suspended_at, peers)
    }

    fn quiesce(&mut self, _calls: u64, _excluded: &[usize]) -> Result<u64> {
        self.rank.queue.drain(&self.rank.gpu.enter_beside_captures()?, self.rank.group())?;
        self.end_messages();
        let on_switch = self.switch.take().and_then(|mut nccl| {
            nccl.end(false);
            nccl.first_spoiled_call()
        });
        match self.rank.status.failed_call().into_iter().chain(on_switch).min() {
            Some(number) => Ok(number.saturating_sub(1)),
            None => Ok(self.rank.finished_calls()?.unwrap_or(self.suspended_at)),
        }
    }

    fn shut_out(&mut self, lost: &[usize]) {
        let windows = Vec::from_iter(self.rank.windows.allocated());
        if !windows.is_empty()
            && self.rank.group().has_living(lost)
            && let Err(error) = self.unshare(&windows)
        {
            symwin_hal::log!(WARN, "a rank that was left out still reaches a window: {error}");
        }
    }

    fn abandon(&mut self) -> Result<()> {
        self.switch
            .iter()
            .for_each(|nccl| nccl.exclude(&Vec::from_iter(0..self.rank.group().size)));
        self.rank.status.abandon();
        self.rank.await_calls()
    }

    fn drop_messages(&mut self) {
        self.messages = GpuMessages::default();
    }

    fn is_idle(&self) -> bool {
        self.rank.is_idle()
    }

    fn close(mut self: Box<Self>) {
        self.end_messages();
        // Its last call was the group's own, which every rank began after those of NCCL.
        let (has_met, context) = (self.rank.group().has_closed(), self.rank.context);
        self.switch.iter_mut().for_each(|nccl| nccl.end(has_met));
        self.rank.registrar.take().into_iter().for_each(|registrar| registrar.close());
        drop(self);
        context.collect_garbage();
    }
}
