//! One rank on its GPU: what every kernel of it needs, and the one way to launch one.

use std::sync::Arc;

use symwin_hal::gpu::{Current, Gpu};
use symwin_kernels::Program;
use symwin_kernels::abi::{self, Launch, MAX_BLOCKS, SCRATCH_BYTES};
use symwin_kernels::device::ALARM_OFFSET;

use super::allocator::{Allocator, MappingError};
use super::context::{GpuContext, Traffic};
use super::gate::Admission;
use super::modules::{Module, PlacedKernel};
use super::profile::{GpuProfile, copy_blocks, has_atomics, link_of, sharing, topology_of};
use super::queue::Queue;
use super::registrar::Registrar;
use super::stamps::Stamps;
use super::status::KernelStatus;
use super::watch::Watch;
use crate::base::{Config, Geometry, Result};
use crate::control::{LocalGroup, Peers};
use crate::memory::{HandleSource, Windows};
use crate::plan::{Signature, Topology};
use crate::trace::Label;

/// Drop it once it [is idle](Self::is_idle). That tells the peers that the rank has left.
pub(crate) struct GpuRank {
    pub gpu: &'static Gpu,
    pub context: &'static GpuContext,
    pub topology: Topology,
    /// Whether every rank's GPU has clusters.
    pub clustered: bool,
    /// The most blocks of a put or get.
    pub copy_blocks: usize,
    /// The SMs that all communicators of this process may have at once.
    pub(super) sm_budget: usize,
    /// The blocks of its last kernel, if the next may start beside them.
    last_blocks: usize,
    /// None if calls are not recorded.
    pub stamps: Option<Arc<Stamps>>,
    /// None where peers cannot use its own allocations. It is dropped while the queue still counts.
    pub registrar: Option<Arc<Registrar>>,
    pub queue: Queue,
    pub status: Arc<KernelStatus>,
    /// What every launch begins with. Only its [label](Self::label) changes.
    pub base: Launch,
    pub windows: Windows,
    /// Those that it has used, which it finds again without a lock.
    pub(super) modules: Vec<(Program, Module)>,
}

impl GpuRank {
    /// Collective. The next collective is number `calls + 1`.
    pub fn new(
        group: &Arc<LocalGroup>,
        gpu: &'static Gpu,
        gpus: &[GpuProfile],
        (config, calls): (&Config, u64),
        peers: &mut Peers<'_>,
    ) -> Result<Self, MappingError> {
        let link = link_of(group, gpus, config, peers)?;
        let (context, topology) = (GpuContext::of(gpu), topology_of(group, gpus, link)?);
        let sharers =
            Vec::from_iter(sharing(gpus, group.rank).iter().map(|it| &group.processes[it]));
        context.share_with(
            (0..sharers.len()).filter(|&i| !sharers[..i].contains(&sharers[i])).count(),
        );
        let current = &gpu.enter_beside_captures()?;
        let queue = Queue::new(gpu, current, group, gpus, config).and_then(|queue| {
            context.modules.load(Program::Barrier)?;
            // One rank may send while a sibling, its own collective or NCCL is already spinning,
            // and there may never be an idle moment to load that kernel in.
            if queue.has_siblings() || config.unordered_messages || group.membership.is_some() {
                context.modules.load(Program::Transfer)?;
            }
            let stamps = group.record.is_on().then(|| Stamps::new(context, group)).transpose()?;
            Ok((stamps, queue, context.sms_in_use()?))
        });
        let (stamps, queue, sms_in_use) = peers.confirm(queue)??;

        let allocator = Allocator { context, group, link };
        let channel_bytes =
            group.size * topology.blocks * abi::channel_bytes(topology.message_slot());
        let channels = allocator.symmetric(channel_bytes, peers)??;
        let scratch = allocator.parts(SCRATCH_BYTES, &counts(calls), peers)??;
        let (rank, size) = (group.rank as u16, group.size as u16);
        let mut base = Launch { rank, size, sms_in_use, ..Launch::default() };
        base.scratch =
            abi::Symmetric { base: scratch.part(0), stride: scratch.part_bytes() as u64 };

        let atomics = has_atomics(group, gpus, link);
        let state = allocator.state_apart(&counts(calls), peers)??;
        let memory = (scratch, state, channels, Watch::new(&allocator, atomics, peers)?);
        let registrar = Registrar::new(context, group, (gpus, link), peers)?;
        let mut status = KernelStatus::new(gpu, current, group, memory, queue.timeline())?;
        status.registrar = registrar.as_ref().map(Arc::downgrade).unwrap_or_default();
        let status = Arc::new(status);
        (base.status, base.state) = (status.address, status.alarm - ALARM_OFFSET as u64);
        context.watcher.watch(&status)?;
        Ok(Self {
            gpu,
            context,
            topology,
            clustered: gpus.iter().all(|profile| profile.gpu.clusters),
            copy_blocks: copy_blocks(topology),
            sm_budget: context.sm_budget()?,
            last_blocks: 0,
            stamps,
            registrar,
            queue,
            status,
            base,
            windows: Windows::default(),
            modules: Vec::new(),
        })
    }

    #[inline]
    pub fn group(&self) -> &LocalGroup {
        &self.status.group
    }

    pub fn handles(&self) -> &Arc<HandleSource> {
        &self.status.watch.handles
    }

    /// Fails if the communicator has.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.status.collect_fault().and_then(|()| self.group().check())
    }

    /// The next launches leave their times under `label`, or leave none.
    #[inline]
    pub fn label(&mut self, label: Option<Label>) {
        let labelled = self.stamps.as_ref().zip(label);
        (self.base.stamps, self.base.label) =
            labelled.map_or((0, 0), |(stamps, label)| (stamps.ring(label), label.0));
    }

    /// The same for the call that is being made.
    #[inline]
    pub fn label_call(&mut self) {
        self.label(self.group().record.label());
    }

    /// Queues `kernel` after this rank's earlier ones. A collective has a number and a signature.
    ///
    /// # Safety
    /// `P` is the kernel's parameter, and the caller's buffers in it are valid until it has run.
    #[inline]
    pub unsafe fn launch<P>(
        &mut self,
        current: &Current,
        kernel: impl Into<PlacedKernel>,
        (blocks, threads): (usize, usize),
        parameter: &P,
        call: Option<(u64, Signature)>,
    ) -> Result<()> {
        let geometry = Geometry::new(blocks as u32, threads as u32);
        // SAFETY: the caller vouches for it.
        unsafe {
            self.launch_admitted(current, Admission::default(), (kernel, geometry), parameter, call)
        }
    }

    /// The same, right after any kernels that wait in its place.
    #[inline]
    pub unsafe fn launch_admitted<P>(
        &mut self,
        current: &Current,
        Admission { gate, waiter, is_exclusive }: Admission,
        (kernel, geometry): (impl Into<PlacedKernel>, Geometry),
        parameter: &P,
        call: Option<(u64, Signature)>,
    ) -> Result<()> {
        let kernel: PlacedKernel = kernel.into();
        self.status.refresh_timeout();
        // A kernel that starts early has its SMs beside those of the one before.
        let (blocks, follows_a_warp) =
            (geometry.grid[0] as usize, gate.is_some() || waiter.is_some());
        let early = std::mem::replace(&mut self.last_blocks, if is_exclusive { 0 } else { blocks })
            + if follows_a_warp { 1 } else { blocks };
        let overlaps = !self.topology.is_capped || early <= self.topology.blocks;
        let warp = Geometry::new(1, self.topology.lanes as u32);
        // SAFETY: these kernels await earlier ones, a gate takes that parameter, and the scratch and
        // the status are only freed after queued work has run.
        let launch = |stream| unsafe {
            let parameters = [std::ptr::from_ref(parameter).cast()];
            if let Some((kernel, own)) = &gate {
                let own = [std::ptr::from_ref(own).cast()];
                current.launch_remote(*kernel, &warp, &own, (stream, overlaps))?;
            }
            if let Some(kernel) = waiter {
                current.launch_remote(kernel, &warp, &parameters, (stream, overlaps))?;
            }
            let overlaps = (overlaps || follows_a_warp) && kernel.standby.is_none();
            kernel.queue((current, stream), |current, kernel, stream| {
                current.launch_remote(kernel, &geometry, &parameters, (stream, overlaps))
            })
        };
        self.queue.submit(current, &self.status.group, Traffic::Calls, call, launch)?;
        if self.queue.is_capturing && self.base.stamps != 0 {
            self.group().record.note_capture();
        }
        Ok(())
    }

    /// Waits for this rank's kernels.
    pub fn await_calls(&self) -> Result<()> {
        self.queue.await_calls(&self.gpu.enter_beside_captures()?, self.group())
    }

    /// Whether its kernels have all run, or never will, and any fault of theirs has
    /// reached the communicator.
    pub fn is_idle(&self) -> bool {
        let has_run = self.gpu.enter_beside_captures().and_then(|it| self.queue.is_idle(&it));
        has_run != Ok(false) && !self.status.has_unreported_fault()
    }

    /// Copies after the calls so far, and waits for the copy.
    ///
    /// # Safety
    /// Both ranges are valid, and apart.
    pub unsafe fn copy(&self, from: u64, to: u64, bytes: usize) -> Result<()> {
        let (current, stream) = (self.gpu.enter_beside_captures()?, self.queue.own_stream());
        self.queue.drain(&current, self.group())?;
        // SAFETY: the caller vouches for the ranges, and the copy is waited for.
        unsafe { current.copy(from, to, bytes, stream) }?;
        current.drain(stream)
    }

    /// The GPU's own count of collectives, which has graph replays in it. `None` without scratch.
    pub fn finished_calls(&self) -> Result<Option<u64>> {
        let (scratch, mut count) = (self.status.scratch.lock(), 0u64);
        if scratch.is_empty() {
            return Ok(None);
        }
        // SAFETY: the state is mapped, and begins with the count.
        unsafe { self.copy(self.base.state, (&raw mut count) as u64, size_of::<u64>()) }?;
        Ok(Some(count))
    }

    /// The addresses stay, so graphs that hold them work again after [`map_scratch`](Self::map_scratch).
    ///
    /// # Safety
    /// Every rank's kernels have ended, and none is launched until then.
    pub unsafe fn unmap_scratch(&self) -> Result<()> {
        self.status.watch.set_alarm(0);
        // SAFETY: the caller vouches for it.
        unsafe { self.status.scratch.lock().clear() }
    }

    /// Collective. The next collective is number `calls + 1`.
    pub fn map_scratch(&self, calls: u64, peers: &mut Peers<'_>) -> Result<Result<()>> {
        let filled =
            self.allocator().refill(&mut self.status.scratch.lock(), &counts(calls), peers)?;
        Ok(filled.map(|()| self.status.watch.set_alarm(self.status.alarm)))
    }

    pub fn allocator(&self) -> Allocator<'_> {
        Allocator { context: self.context, group: self.group(), link: self.topology.link }
    }
}

impl Drop for GpuRank {
    fn drop(&mut self) {
        if !self.group().origin.forked() {
            self.context.watcher.forget(&self.status);
            self.group().leave();
        }
    }
}

/// The start of a state in which `calls` collectives have finished.
fn counts(calls: u64) -> Vec<u8> {
    calls.to_ne_bytes().repeat(MAX_BLOCKS)
}
