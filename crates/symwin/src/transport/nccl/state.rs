//! What a rank's caller, its progress threads and its watchdog share: NCCL's communicators, and the memory
//! and kernels of `network/nccl.cu`.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use symwin_hal::gpu::nccl::{Nccl, Operation};
use symwin_hal::gpu::{Allocation, Current, Event, Gpu, GraphSnapshot, OwnedStream, Pinned};
use symwin_kernels::abi::{self, Launch, MAX_MESSAGES, PACK_BYTES};
use symwin_kernels::network::{
    Note, NoteStep, Progress, RECORD_BYTES, Rows, Shuffle, Step, TRACKS,
};
use symwin_kernels::{KernelName, Program};

use super::link::{Link, Links};
use super::pipeline::NetworkStream;
use crate::base::{Error, Result, Stream, View};
use crate::control::{Deadline, LocalGroup, Subject};
use crate::gpu::{Deferred, GpuRank, Module, Stamps, Timeline, misfit, strided_layout};
use crate::plan::{Kind, Signature};
use crate::trace::Label;

/// The track of the collectives.
pub(super) const CALLS: usize = 0;
/// Messages to higher ranks have a lane, with its own stream, and so do those to lower ranks.
pub(super) const LANES: usize = 2;
/// Where the notes begin in the state's memory. The counts come before them.
const NOTES: usize = 256;

/// Which bytes of a caller's buffer each row has, as in `Shuffle`.
#[derive(Clone, Copy)]
pub(crate) struct Cut {
    pub start: usize,
    pub stride: usize,
    pub width: usize,
}

pub(super) struct NcclState {
    pub group: Arc<LocalGroup>,
    pub gpu: &'static Gpu,
    pub nccl: &'static Nccl,
    pub links: Links,
    /// The first error that NCCL gave, and when.
    pub first_error: OnceLock<(Error, Instant)>,
    /// For each lane, the last started message that somebody waits for.
    pub awaited: [AtomicU64; LANES],
    /// Ranks that this one has stopped waiting for, on the way to a shrink.
    pub shunned: Mutex<Vec<usize>>,
    /// Whether a graph may have one of NCCL's kernels.
    pub was_captured: AtomicBool,
    /// Where the watchdog says how long a message has waited, for whoever would load a kernel.
    pub message_wait: Arc<Mutex<Duration>>,
    module: Module,
    base: Launch,
    stamps: Option<Arc<Stamps>>,
    /// The most blocks and threads of a kernel that waits for nobody.
    pub shape: (usize, usize),
    warp: usize,
    /// The counts, the notes of each track, this rank's record among zeros, and every rank's.
    memory: Deferred<Allocation>,
    pinned: Deferred<Pinned>,
    progress_address: u64,
    /// For the watchdog's looks at the notes.
    pub side: OwnedStream,
    /// Follows its last probe of the driver.
    pub probed: Event,
    pub network: NetworkStream,
    /// That of the caller's calls. After the memory, as in `KernelStatus`.
    pub timeline: Arc<Timeline>,
}

impl NcclState {
    /// The next collective is number `calls + 1`.
    pub fn new(gpu_rank: &GpuRank, current: &Current, links: Links, calls: u64) -> Result<Self> {
        let module = gpu_rank.context.modules.load(Program::Nccl)?;
        let (gpu, group, side) =
            (gpu_rank.gpu, gpu_rank.status.group.clone(), OwnedStream::new(current)?);
        let bytes = Self::notes_offset(TRACKS) + 3 * group.world_size() * RECORD_BYTES;
        let memory = Deferred::new(gpu, Allocation::new(current, bytes)?);
        let pinned = Deferred::new(gpu, Pinned::new(current, size_of::<Progress>())?);
        // SAFETY: the memory is new, and begins with the count.
        unsafe { gpu_rank.context.initialize(memory.address(), bytes, &calls.to_ne_bytes()) }?;
        let (first_error, awaited, shunned, was_captured) = Default::default();
        let threads = gpu_rank.topology.threads.min(abi::BULK_THREADS);
        Ok(Self {
            group,
            gpu,
            nccl: Nccl::of(gpu.properties.architecture.vendor())?,
            links,
            first_error,
            awaited,
            shunned,
            was_captured,
            message_wait: gpu_rank.status.network_wait.clone(),
            module,
            base: gpu_rank.base,
            stamps: gpu_rank.stamps.clone(),
            shape: (gpu_rank.copy_blocks.min(4 * gpu.properties.sms), threads),
            warp: gpu_rank.topology.lanes,
            memory,
            progress_address: pinned.address(current)?,
            pinned,
            side,
            probed: Event::new(current)?,
            network: NetworkStream::new(current)?,
            timeline: gpu_rank.queue.timeline(),
        })
    }

    pub fn progress(&self) -> &Progress {
        // SAFETY: `self` keeps the pinned memory, and a progress is all atomics.
        unsafe { &*self.pinned.host().cast() }
    }

    /// Those of the collectives come last, since there is one for each rank.
    fn notes_offset(track: usize) -> usize {
        NOTES + (if track == CALLS { TRACKS } else { track } - 1) * MAX_MESSAGES * size_of::<Note>()
    }

    pub fn note(&self, track: usize, index: usize) -> u64 {
        self.memory.address() + (Self::notes_offset(track) + index * size_of::<Note>()) as u64
    }

    /// Where `rank`'s record is: among those that this rank sends, or among those that it has got.
    pub fn record(&self, rank: usize, received: bool) -> u64 {
        let size = self.group.world_size();
        self.note(CALLS, size) + ((usize::from(received) * size + rank) * RECORD_BYTES) as u64
    }

    /// Makes a step of a track of messages leave its times under `label`.
    pub fn labelled(&self, mut step: Step, label: Label) -> Step {
        if let Some(stamps) = &self.stamps {
            step.launch.stamps = stamps.ring_of_track(step.track as usize);
            (step.launch.label, step.launch.signature) =
                (label.0, Signature::of(Kind::Message).pack());
        }
        step
    }

    /// A step with no records, no notes and no output.
    pub fn step(&self, track: usize, label: u64) -> Step {
        Step {
            launch: self.base,
            progress: self.progress_address,
            counts: self.memory.address(),
            notes: self.note(track, 0),
            track: track as u32,
            size: self.group.world_size() as u32,
            is_last: 1,
            label,
            ..Step::default()
        }
    }

    /// # Safety
    /// `kernel` takes a `Step`. Its output and its scale are valid until the kernel has run.
    pub unsafe fn launch(
        &self,
        current: &Current,
        kernel: KernelName,
        step: &Step,
        stream: Stream,
    ) -> Result<()> {
        let threads =
            if matches!(kernel, KernelName::NcclBegin) { self.warp } else { self.shape.1 };
        // SAFETY: the state's memory is only freed after queued work has run, and the caller vouches for the rest.
        unsafe { current.launch(self.module.kernel(kernel), (1, threads as u32), step, stream) }
    }

    /// Writes `words` to the notes from `step.notes` on.
    pub fn write_notes(
        &self,
        current: &Current,
        step: Step,
        words: &[[u64; 3]],
        stream: Stream,
    ) -> Result<()> {
        let (kernel, shape) = (self.module.kernel(KernelName::NcclNote), (1, self.warp as u32));
        // The first piece begins the step, so it is written last.
        for (index, piece) in words.chunks(MAX_MESSAGES).enumerate().rev() {
            let notes = step.notes + (index * MAX_MESSAGES * size_of::<Note>()) as u64;
            let track = if index == 0 { step.track } else { CALLS as u32 };
            let step = Step { notes, track, note_count: piece.len() as u32, ..step };
            let mut noted = NoteStep { step, total: words.len() as u64, words: [[0; 3]; _] };
            noted.words[..piece.len()].copy_from_slice(piece);
            // SAFETY: that is the kernel's parameter, and it touches only the step's notes and the progress.
            unsafe { current.launch(kernel, shape, &noted, stream) }?;
        }
        Ok(())
    }

    /// Packs `view` into `rows`, or unpacks it from there.
    ///
    /// # Safety
    /// Both are valid until the kernel has run, and each row has room for the cut's width in packs.
    pub unsafe fn shuffle(
        &self,
        current: &Current,
        kernel: KernelName,
        (view, cut, rows): (&View<'_>, Cut, Rows),
        stream: Stream,
    ) -> Result<()> {
        let (most, count) = (self.shape.0, rows.count as usize);
        let parts =
            cut.width.div_ceil(4 * PACK_BYTES * self.shape.1).clamp(1, most.div_ceil(count));
        let shuffle = Shuffle {
            buffer: whole(view),
            layout: strided_layout(view),
            rows,
            start: cut.start as u64,
            stride: cut.stride as u64,
            width: cut.width as u64,
            parts: parts as u32,
        };
        let shape = ((parts * count).min(most) as u32, self.shape.1 as u32);
        // SAFETY: that is the kernel's parameter, and the caller vouches for the memory.
        unsafe { current.launch(self.module.kernel(kernel), shape, &shuffle, stream) }
    }

    /// Hands `operations` to a link. What comes of it is for [`await_ready`](Self::await_ready).
    ///
    /// NCCL gives a graph host functions, which pass work to its proxy thread and wait for room there.
    /// That thread ends with an error or an abort, so from then on a replay skips them.
    ///
    /// # Safety
    /// As for [`Communicator::submit`](symwin_hal::gpu::nccl::Communicator::submit).
    pub unsafe fn submit(
        &self,
        current: &Current,
        (link, subject): (&Arc<Link>, Subject),
        operations: &[Operation],
        stream: Stream,
    ) -> Result<()> {
        let graph = GraphSnapshot::take(current, stream)?;
        self.was_captured.fetch_or(graph.is_some(), Relaxed);
        if let Some(comm) = link.comm.lock().as_mut().filter(|_| self.is_well()) {
            // SAFETY: the caller vouches for it.
            let submitted = unsafe { comm.submit(current, operations, stream) };
            self.note_error(submitted);
        }
        let Some(graph) = graph else { return Ok(()) };
        // NCCL adds to the graph from a thread of its own, and only one thread at a time may.
        let _ = self.await_ready(link, subject);
        let link = link.clone();
        let has_proxy = move || {
            link.comm
                .try_lock()
                .is_none_or(|mut it| it.as_mut().is_some_and(|it| it.is_ready().is_ok()))
        };
        // SAFETY: the caller's capture goes on, and NCCL has finished with it.
        unsafe { graph.guard_new_host_nodes(current, has_proxy) }
    }

    pub fn is_well(&self) -> bool {
        self.first_error.get().is_none() && self.group.check().is_ok()
    }

    /// Leaves an error to the watchdog, since a rank that has gone is likelier to be its cause.
    pub fn note_error<T>(&self, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.first_error.set((error, Instant::now()))).ok()
    }

    /// Waits until a link has queued what it was given, which takes a peer the first time.
    pub fn await_ready(&self, link: &Link, subject: Subject) -> Result<()> {
        self.await_nccl(subject, || (!self.is_ready(link)).then(Vec::new))
    }

    /// Polls until NCCL is done, or has been aborted and so will queue nothing more. Until then
    /// `missing` gives the ranks that it is known to wait for.
    pub fn await_nccl(
        &self,
        subject: Subject,
        mut missing: impl FnMut() -> Option<Vec<usize>>,
    ) -> Result<()> {
        let group = &*self.group;
        let mut deadline = Deadline::new(group, subject);
        while self.progress().released.load(Acquire) == 0 {
            let Some(missing) = missing() else { return Ok(()) };
            // In a capture no kernel runs, so the watchdog sees no wait.
            let waited = deadline.waited().saturating_sub(Duration::from_secs(2));
            if !matches!(subject, Subject::Apart(_)) && waited >= group.limits.timeout() {
                let _ = group.check().map(|()| {
                    group.fail(
                        subject
                            .stall(&group.limits, missing.clone(), group.limits.timeout())
                            .timeout(),
                    )
                });
            }
            if !matches!(subject, Subject::Apart(_)) {
                deadline.publish(missing);
            }
            deadline.pause();
        }
        group.check().and(Err(subject.interrupted()))
    }
}

/// All of a view, as one span.
pub(super) fn whole(view: &View<'_>) -> abi::Buffer {
    let (data, bytes) = (view.address as u64, view.bytes() as u64);
    abi::Buffer { data, bytes, misfit: misfit(view, 0).into(), ..Default::default() }
}

/// `step`, with `view` as the output that a fault poisons.
pub(super) fn with_output(step: Step, view: &View<'_>) -> Step {
    let (output, output_layout) = (whole(view), strided_layout(view));
    Step { launch: Launch { output, output_layout, ..step.launch }, ..step }
}
