//! What a rank's caller, its couriers and its watchdog share: NCCL's communicators, and the memory
//! and kernels of `bridge.cu`.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use symwin_hal::gpu::nccl::{Communicator, Operation};
use symwin_hal::gpu::{Allocation, Current, Gpu, Kernel, OwnedStream, Pinned};
use symwin_kernels::abi::{self, Launch, MAX_MESSAGES, PACK_BYTES};
use symwin_kernels::bridge::{
    Note, NoteStep, Progress, RECORD_BYTES, Role, Rows, Shuffle, Step, TRACKS,
};

use crate::gpu::queue::Pause;
use crate::gpu::traffic::{Deferred, Lane};
use crate::gpu::{Engine, parameters};
use crate::job::{Job, Subject};
use crate::{Result, Stream, View, lock};

/// The track of the collectives, which is also the index of their communicator.
pub(super) const CALLS: usize = 0;
/// Messages to higher ranks have a communicator and a stream, and so do those to lower ranks.
pub(super) const LANES: usize = 2;
/// Where the notes begin in the ledger. The counts come before them.
const NOTES: usize = 256;

/// Which bytes of a caller's buffer each row has, as in `Shuffle`.
#[derive(Clone, Copy)]
pub(crate) struct Cut {
    pub start: usize,
    pub stride: usize,
    pub width: usize,
}

pub(super) struct Span {
    pub job: Arc<Job>,
    pub gpu: &'static Gpu,
    /// NCCL lets one thread at a time use a communicator. The watchdog takes them to abort them.
    pub comms: [Mutex<Option<Communicator>>; 1 + LANES],
    /// The first error that NCCL gave, and when.
    pub trouble: OnceLock<(crate::Error, Instant)>,
    /// For each lane, the last started message that somebody waits for.
    pub awaited: [AtomicU64; LANES],
    /// Ranks that this one has stopped waiting for, on the way to a shrink.
    pub shunned: Mutex<Vec<usize>>,
    /// Whether a graph may have one of NCCL's kernels.
    pub was_captured: AtomicBool,
    kernels: &'static [Kernel],
    base: Launch,
    /// The most blocks and threads of a kernel that waits for nobody.
    pub shape: (usize, usize),
    warp: usize,
    /// The counts, the notes of each track, this rank's record among zeros, and every rank's.
    ledger: Deferred<Allocation>,
    pinned: Deferred<Pinned>,
    progress_address: u64,
    /// For the watchdog's looks at the notes.
    pub side: OwnedStream,
    /// That of the caller's calls. After the memory, as in `Watched`.
    pub lane: Arc<Lane>,
}

impl Span {
    /// The next collective is number `calls + 1`.
    pub fn new(engine: &mut Engine, current: &Current, calls: u64) -> Result<Self> {
        let program = symwin_kernels::Program::Bridge;
        let kernels = engine.kernels.load(program, &engine.kernels.compile(program)?)?;
        let (gpu, job, side) = (engine.gpu, engine.watched.job.clone(), OwnedStream::new(current)?);
        let bytes = Self::notes_offset(TRACKS) + 3 * job.whole_size() * RECORD_BYTES;
        let ledger = Deferred::new(gpu, Allocation::new(current, bytes)?);
        let pinned = Deferred::new(gpu, Pinned::new(current, size_of::<Progress>())?);
        // SAFETY: the ledger is new and begins with the count, and the work is waited for.
        unsafe {
            current.zero(ledger.address(), bytes, side.get())?;
            current.copy(
                (&raw const calls) as u64,
                ledger.address(),
                size_of::<u64>(),
                side.get(),
            )?;
        }
        current.drain(side.get())?;
        let (comms, trouble, awaited, shunned, was_captured) = Default::default();
        let threads = engine.topology.threads.min(abi::BULK_THREADS);
        Ok(Self {
            job,
            gpu,
            comms,
            trouble,
            awaited,
            shunned,
            was_captured,
            kernels,
            base: engine.base,
            shape: (engine.copy_blocks.min(4 * gpu.properties.sms), threads),
            warp: engine.topology.lanes,
            ledger,
            progress_address: pinned.address(current)?,
            pinned,
            side,
            lane: engine.queue.lane(),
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
        self.ledger.address() + (Self::notes_offset(track) + index * size_of::<Note>()) as u64
    }

    /// Where `rank`'s record is: among those that this rank sends, or among those that it has got.
    pub fn record(&self, rank: usize, received: bool) -> u64 {
        let size = self.job.whole_size();
        self.note(CALLS, size) + ((usize::from(received) * size + rank) * RECORD_BYTES) as u64
    }

    /// A step with no records, no notes and no output.
    pub fn step(&self, track: usize, label: u64) -> Step {
        Step {
            launch: self.base,
            progress: self.progress_address,
            counts: self.ledger.address(),
            notes: self.note(track, 0),
            track: track as u32,
            size: self.job.whole_size() as u32,
            is_last: 1,
            label,
            ..Step::default()
        }
    }

    /// # Safety
    /// `role` takes a `Step`. Its output and its scale are valid until the kernel has run.
    pub unsafe fn launch(
        &self,
        current: &Current,
        role: Role,
        step: &Step,
        stream: Stream,
    ) -> Result<()> {
        let threads = if matches!(role, Role::Begin) { self.warp } else { self.shape.1 };
        // SAFETY: the ledger is only freed after queued work has run, and the caller vouches for the rest.
        unsafe { current.launch(self.kernels[role as usize], (1, threads as u32), step, stream) }
    }

    /// Writes `words` to the notes from `step.notes` on.
    pub fn write_notes(
        &self,
        current: &Current,
        step: Step,
        words: &[[u64; 3]],
        stream: Stream,
    ) -> Result<()> {
        let step = Step { note_count: words.len() as u32, ..step };
        let (mut noted, shape) = (NoteStep { step, words: [[0; 3]; _] }, (1, self.warp as u32));
        noted.words[..words.len()].copy_from_slice(words);
        // SAFETY: that is the kernel's parameter, and it touches only the ledger and the progress.
        unsafe { current.launch(self.kernels[Role::Note as usize], shape, &noted, stream) }
    }

    /// Packs `view` into `rows`, or unpacks it from there.
    ///
    /// # Safety
    /// Both are valid until the kernel has run, and each row has room for the cut's width in packs.
    pub unsafe fn shuffle(
        &self,
        current: &Current,
        role: Role,
        (view, cut, rows): (&View<'_>, Cut, Rows),
        stream: Stream,
    ) -> Result<()> {
        let (most, count) = (self.shape.0, rows.count as usize);
        let parts =
            cut.width.div_ceil(4 * PACK_BYTES * self.shape.1).clamp(1, most.div_ceil(count));
        let shuffle = Shuffle {
            buffer: whole(view),
            layout: parameters::layout(view),
            rows,
            start: cut.start as u64,
            stride: cut.stride as u64,
            width: cut.width as u64,
            parts: parts as u32,
        };
        let shape = ((parts * count).min(most) as u32, self.shape.1 as u32);
        // SAFETY: that is the kernel's parameter, and the caller vouches for the memory.
        unsafe { current.launch(self.kernels[role as usize], shape, &shuffle, stream) }
    }

    /// Hands `operations` to a communicator. What comes of it is for [`await_ready`](Self::await_ready).
    ///
    /// # Safety
    /// As for [`Communicator::submit`].
    pub unsafe fn submit(
        &self,
        current: &Current,
        index: usize,
        operations: &[Operation],
        stream: Stream,
    ) {
        if let Some(comm) = lock(&self.comms[index]).as_mut().filter(|_| self.is_well()) {
            // SAFETY: the caller vouches for it.
            let submitted = unsafe { comm.submit(current, operations, stream) };
            self.heed(submitted);
        }
    }

    fn is_well(&self) -> bool {
        self.trouble.get().is_none() && self.job.check().is_ok()
    }

    /// Leaves an error to the watchdog, since a rank that has gone is likelier to be its cause.
    pub fn heed<T>(&self, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.trouble.set((error, Instant::now()))).ok()
    }

    /// Waits until a communicator has queued what it was given, which takes a peer the first time.
    /// After an error it will queue nothing more.
    pub fn await_ready(&self, index: usize, subject: Subject) -> Result<()> {
        let (job, since, mut pause) = (&*self.job, Instant::now(), Pause::new());
        while self.progress().released.load(Acquire) == 0 {
            let ready = lock(&self.comms[index]).as_mut().map(Communicator::is_ready);
            if ready.and_then(|ready| self.heed(ready)) == Some(true) && self.is_well() {
                return Ok(());
            }
            // In a capture no kernel runs, so the watchdog sees no wait.
            let waited = since.elapsed().saturating_sub(Duration::from_secs(2));
            if !matches!(subject, Subject::Apart(_)) && waited >= job.limits.timeout() {
                let _ = job.check().map(|()| {
                    job.fail(subject.timeout_for(Some(job), self.peers(), job.limits.timeout()))
                });
            }
            pause.once(job);
        }
        job.check().and(Err(subject.interrupted()))
    }

    /// Every other rank.
    pub fn peers(&self) -> Vec<usize> {
        (0..self.job.whole_size()).filter(|&rank| rank != self.job.name(self.job.rank)).collect()
    }

    /// The stream's capture, which it remembers.
    pub fn is_capturing(&self, current: &Current, stream: Stream) -> Result<bool> {
        let is_capturing = current.capture_id(stream)?.is_some();
        self.was_captured.fetch_or(is_capturing, Relaxed);
        Ok(is_capturing)
    }
}

/// All of a view, as one span.
pub(super) fn whole(view: &View<'_>) -> abi::Buffer {
    let (data, bytes) = (view.address as u64, view.bytes() as u64);
    abi::Buffer { data, bytes, misfit: parameters::misfit(view, 0).into(), ..Default::default() }
}

/// `step`, with `view` as the output that a fault poisons.
pub(super) fn with_output(step: Step, view: &View<'_>) -> Step {
    let (output, output_layout) = (whole(view), parameters::layout(view));
    Step { launch: Launch { output, output_layout, ..step.launch }, ..step }
}
