//! The host's side of `kernels/stamp.cuh`: it copies the kernels' times into the rank's record.
//!
//! That happens only when somebody asks, or while `symwin run` traces the job. A call of the driver may
//! stand still behind a kernel that waits, so a thread of its own makes them, and nobody waits long for
//! that. Nothing is queued behind unfinished work, where it could hold up other streams.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use symwin_hal::gpu::{Current, Event, Kernel, Pinned};
use symwin_kernels::abi::{STAMP_RINGS, STAMPS, Stamp};
use symwin_kernels::network::TRACKS;
use symwin_kernels::{KernelName, Program};

use super::context::{Deferred, GpuContext};
use crate::base::{Geometry, Result, ServiceThread};
use crate::control::LocalGroup;
use crate::memory::Symmetric;
use crate::trace::{FETCH_TIME, GpuClock, Label, Reading, Run, RunSource, now};

const RING_BYTES: usize = STAMPS * size_of::<Stamp>();
/// How long the host watches for the GPU's clock, if it can do without.
const CLOCK_TIME: Duration = Duration::from_millis(20);
const TRACING_PERIOD: Duration = Duration::from_millis(10);

pub(crate) struct Stamps {
    /// One for each series, and on several hosts one for each track of messages through NCCL.
    rings: Symmetric,
    context: &'static GpuContext,
    group: Weak<LocalGroup>,
    reader: Mutex<Reader>,
    tracer: Mutex<Option<ServiceThread<()>>>,
}

struct Reader {
    /// A copy of the rings, and then a word for the GPU's clock.
    pinned: Deferred<Pinned>,
    copied: Event,
    read_clock: Kernel,
    /// When the kernel that reads the clock was last known not to have run, until it is seen to have.
    asked: Option<u64>,
    clock: GpuClock,
    /// For each ring, the beginning of the last run that the record has, and whether it had ended.
    taken: Vec<(u64, bool)>,
}

impl Stamps {
    pub fn new(context: &'static GpuContext, group: &Arc<LocalGroup>) -> Result<Arc<Self>> {
        let current = &context.gpu.enter_beside_captures()?;
        let count = STAMP_RINGS + if group.membership.is_some() { TRACKS - 1 } else { 0 };
        let mut reader = Reader {
            pinned: Deferred::new(context.gpu, Pinned::new(current, count * RING_BYTES + 8)?),
            copied: Event::new(current)?,
            read_clock: context.modules.load(Program::Barrier)?.kernel(KernelName::ReadClock),
            asked: None,
            clock: GpuClock::default(),
            taken: vec![(0, false); count],
        };
        let rings = context.allocate(count * RING_BYTES)?;
        reader.read_clock(context, current, CLOCK_TIME)?;
        let (reader, tracer) = (Mutex::new(reader), Mutex::default());
        let stamps =
            Arc::new(Self { rings, context, group: Arc::downgrade(group), reader, tracer });
        let weak = Arc::downgrade(&stamps);
        group.record.set_source(weak.clone());
        if group.record.is_traced() {
            *stamps.tracer.lock() = Some(ServiceThread::start("tracer", move |stop| {
                while stop.recv_timeout(TRACING_PERIOD) == Err(RecvTimeoutError::Timeout) {
                    weak.upgrade().inspect(|stamps| stamps.fetch());
                }
            })?);
        }
        Ok(stamps)
    }

    pub fn device_bytes(&self) -> usize {
        self.rings.stride
    }

    /// The address of the ring for launches with this label.
    #[inline]
    pub fn ring(&self, label: Label) -> u64 {
        (self.rings.base + label.series() as usize * RING_BYTES) as u64
    }

    /// The same for the steps of a track of messages, of which the first is number 1.
    pub fn ring_of_track(&self, track: usize) -> u64 {
        (self.rings.base + (STAMP_RINGS + track - 1) * RING_BYTES) as u64
    }

    /// Whether the copy has come.
    fn copy(&self, reader: &mut Reader) -> Result<bool> {
        let (current, since) = (&self.context.gpu.enter_beside_captures()?, Instant::now());
        if !reader.copied.is_reached(current)? || !reader.await_clock(FETCH_TIME) {
            return Ok(false);
        }
        let stream = self.context.stream(current)?;
        let (from, to) = (self.rings.base as u64, reader.pinned.host() as u64);
        // SAFETY: both have that size, and are only freed after queued work has run.
        unsafe { current.copy(from, to, reader.bytes(), stream) }?;
        reader.copied.record(current, stream)?;
        while !reader.copied.is_reached(current)? {
            if since.elapsed() >= FETCH_TIME {
                return Ok(false);
            }
            std::thread::sleep(Duration::from_micros(50));
        }
        // A GPU that serves other processes in turn may take long to run the kernel that reads it.
        loop {
            let patience = if reader.clock.is_set() { CLOCK_TIME } else { FETCH_TIME };
            reader.read_clock(self.context, current, patience)?;
            if reader.clock.is_set() || since.elapsed() >= FETCH_TIME {
                return Ok(true);
            }
        }
    }
}

impl RunSource for Stamps {
    fn fetch(&self) {
        let Some(mut reader) = self.reader.try_lock_for(FETCH_TIME) else { return };
        match (self.copy(&mut reader), self.group.upgrade()) {
            (Ok(true), Some(group)) => group.record.add_runs(reader.take_runs()),
            (Err(error), _) => symwin_hal::log!(DEBUG, "the kernels' times were not read: {error}"),
            _ => {}
        }
    }
}

impl Reader {
    fn bytes(&self) -> usize {
        self.taken.len() * RING_BYTES
    }

    fn clock_word(&self) -> &AtomicU64 {
        // SAFETY: it follows the rings in the pinned memory, and is aligned.
        unsafe { &*self.pinned.host().add(self.bytes()).cast() }
    }

    fn read_clock(
        &mut self,
        context: &GpuContext,
        current: &Current,
        patience: Duration,
    ) -> Result<()> {
        self.clock_word().store(0, Release);
        let (to, asked) = (self.pinned.address(current)? + self.bytes() as u64, now());
        let (shape, stream) = (Geometry::new(1, 1), (context.stream(current)?, false));
        // SAFETY: the kernel's parameter is that address, which is only freed after it has run.
        unsafe {
            current.launch_remote(self.read_clock, &shape, &[(&raw const to).cast()], stream)
        }?;
        self.asked = Some(asked);
        self.await_clock(patience);
        Ok(())
    }

    /// Whether the kernel that reads the clock has run.
    fn await_clock(&mut self, patience: Duration) -> bool {
        let since = Instant::now();
        while let Some(asked) = self.asked {
            let (before, gpu, host) = (now(), self.clock_word().load(Acquire), now());
            self.asked = (gpu == 0).then_some(before);
            if gpu != 0 {
                self.clock.add(Reading { gpu, host, doubt: host - asked });
            } else if since.elapsed() >= patience {
                return false;
            } else if since.elapsed() >= CLOCK_TIME {
                std::thread::sleep(Duration::from_micros(50));
            } else {
                std::thread::yield_now();
            }
        }
        true
    }

    /// Those of the last copy that are new, in the order in which they began.
    fn take_runs(&mut self) -> Vec<Run> {
        // SAFETY: the copy has ended, the next is queued under the same lock, and any bits are a stamp.
        let all: &[Stamp] = unsafe {
            std::slice::from_raw_parts(self.pinned.host().cast(), self.taken.len() * STAMPS)
        };
        let mut runs = Vec::new();
        for (ring, taken) in all.chunks(STAMPS).zip(&mut self.taken) {
            let progress = |stamp: &Stamp| (stamp.begun, stamp.ended >= stamp.begun);
            let mut new = Vec::from_iter(ring.iter().filter(|it| progress(it) > *taken));
            new.retain(|stamp| stamp.is_whole());
            new.sort_unstable_by_key(|stamp| stamp.begun);
            for (index, stamp) in new.iter().enumerate() {
                let Some(begun) = self.clock.to_host(stamp.begun) else { break };
                let next = new.get(index + 1).map_or(u64::MAX, |next| next.begun);
                // Kernels go on during the copy, so it may have missed an end, or have a later lap's.
                let ended = if progress(stamp).1 { stamp.ended.min(next) } else { next };
                let length = (ended != u64::MAX).then(|| ended - stamp.begun);
                let waited = stamp.met.saturating_sub(stamp.begun);
                runs.push(Run {
                    number: stamp.number,
                    label: Label(stamp.label),
                    signature: stamp.signature,
                    begun,
                    ended: length.map_or(0, |length| begun + length),
                    waited: length.map_or(0, |length| waited.min(length)),
                });
                *taken = progress(stamp);
            }
        }
        runs.sort_by_key(|run| run.begun);
        runs
    }
}
