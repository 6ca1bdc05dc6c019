//! The thread that keeps a rank's started messages moving, whatever its streams and its own
//! threads are waiting for. Its kernels are short and never wait, so the GPU is often idle between them.
//!
//! The driver can hold up that thread, so a second one stands by to do its work in another context.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::mpsc::{Receiver, RecvTimeoutError, TryRecvError};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use symwin_hal::gpu::{Current, OwnedStream};
use symwin_kernels::Program;
use symwin_kernels::abi::{self, Mark};

use super::message_list::fronts;
use super::messages::{Stay, TransferKernels};
use crate::base::{Error, Result, ServiceThread, Stream};
use crate::gpu::{GpuContext, GpuRank, KernelStatus, PATIENCE, Standby};
use crate::plan::Topology;

/// The pause after a round in which nothing moved. It doubles from the first to the second.
const PAUSES: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(1)];
/// The turns of a kernel while the messages move: a few hundred microseconds.
const BUSY_TURNS: u32 = 64;
/// The idle rounds before the thread waits to be woken. Waking it costs a caller more than a launch does.
const IDLE_ROUNDS: usize = 16;
/// How often the second thread looks at the first.
const STANDBY_PAUSE: Duration = Duration::from_millis(50);

/// What kernels have told the host about started messages.
#[derive(Clone, Copy)]
pub(super) struct Marks<'a> {
    status: &'a KernelStatus,
    blocks: usize,
}

impl<'a> Marks<'a> {
    pub fn new(status: &'a KernelStatus, topology: Topology) -> Self {
        Self { status, blocks: topology.blocks }
    }

    fn of(self, message: &abi::Message) -> &'a [Mark] {
        &self.status.more_marks.row(self.status.page(), message.row as usize)
            [..message.chunks().min(self.blocks)]
    }

    /// Whether its stream has reached it, so that its buffer may be used.
    fn has_begun(self, message: &abi::Message) -> bool {
        self.of(message)[0].state.load(Acquire) >= 2 * message.ticket
    }

    pub fn is_done(self, message: &abi::Message) -> bool {
        self.of(message).iter().all(|mark| mark.state.load(Acquire) > 2 * message.ticket)
    }

    /// Changes whenever one of them moves.
    fn position(self, messages: &[abi::Message]) -> u64 {
        let marks = messages.iter().flat_map(|message| self.of(message));
        marks.map(|mark| mark.state.load(Relaxed) + mark.chunk.load(Relaxed)).sum()
    }
}

/// What both threads work from.
struct Shared {
    context: &'static GpuContext,
    status: Arc<KernelStatus>,
    topology: Topology,
    kernels: TransferKernels,
    stream: Arc<OwnedStream>,
    /// The host may be far ahead of the GPU. So a message stays here until the GPU has ended it, even
    /// if the wait for it is queued: the stream may be held up before that.
    unfinished: Mutex<Vec<abi::Message>>,
    /// Those of the first thread.
    rounds: AtomicU64,
}

/// Dropping it ends the threads after their present rounds.
pub(super) struct ProgressThread {
    shared: Arc<Shared>,
    threads: [ServiceThread<()>; 2],
}

impl ProgressThread {
    pub fn start(rank: &GpuRank, kernels: TransferKernels) -> Result<Self> {
        let (context, status, topology) = (rank.context, rank.status.clone(), rank.topology);
        let (stream, (unfinished, rounds)) = (rank.queue.urgent.clone(), Default::default());
        let shared =
            Arc::new(Shared { context, status, topology, kernels, stream, unfinished, rounds });
        let start = |name, serve: fn(&Shared, &Receiver<()>) -> Result<()>| {
            let shared = shared.clone();
            ServiceThread::start(name, move |bell| {
                if let Err(error) = serve(&shared, &bell) {
                    shared.status.group.fail(error);
                }
            })
        };
        let threads = [start("progress", Shared::serve)?, start("standby", Shared::stand_by)?];
        Ok(Self { shared, threads })
    }

    /// Takes a message whose first kernel is queued.
    pub fn add(&self, message: abi::Message) {
        let mut unfinished = self.shared.unfinished.lock();
        unfinished.push(message);
        if unfinished.len() == 1 {
            self.threads[0].send(());
        }
    }

    pub fn join(self) {
        self.threads.into_iter().for_each(ServiceThread::join);
    }
}

impl Shared {
    fn marks(&self) -> Marks<'_> {
        Marks::new(&self.status, self.topology)
    }

    /// The messages that a kernel could move now, or `None` if all are done.
    fn movable(&self) -> Option<Vec<abi::Message>> {
        let (marks, mut unfinished) = (self.marks(), self.unfinished.lock());
        unfinished.retain(|message| !marks.is_done(message));
        let begun = unfinished.iter().take_while(|message| marks.has_begun(message)).count();
        (!unfinished.is_empty()).then(|| fronts(&unfinished[..begun]))
    }

    fn launch(
        kernels: &TransferKernels,
        (messages, turns): (&[abi::Message], u32),
        current: &Current,
        stream: Stream,
    ) -> Result<()> {
        // SAFETY: a buffer is kept until its message is done or the communicator has failed. The
        // kernel looks for both once it holds the channels, and then leaves the buffer alone.
        unsafe { kernels.launch(current, messages, Stay::Background(turns), stream) }
    }

    fn serve(&self, bell: &Receiver<()>) -> Result<()> {
        let current = &self.context.gpu.enter_beside_captures()?;
        let (stream, mut pause, mut idle) = (self.stream.get(), PAUSES[0], 0);
        let mut oldest = None;
        while bell.try_recv() != Err(TryRecvError::Disconnected) {
            std::thread::sleep(pause);
            self.rounds.fetch_add(1, Relaxed);
            if self.status.group.check().is_err() {
                break;
            }
            let Some(messages) = self.movable() else {
                (pause, idle) = (PAUSES[0], (idle + 1) % IDLE_ROUNDS);
                if idle == 0 && bell.recv().is_err() { break } else { continue }
            };
            idle = 0;
            // Most messages end within a round by their caller's launches, which one from here would hold up.
            let first = messages.first().map(|message| message.ticket);
            if std::mem::replace(&mut oldest, first) != first && !pause.is_zero() {
                pause = PAUSES[0];
                continue;
            }
            let before = self.marks().position(&messages);
            if !messages.is_empty() {
                let turns = if pause.is_zero() { BUSY_TURNS } else { 2 };
                Self::launch(&self.kernels, (&messages, turns), current, stream)?;
                current.drain(stream)?;
            }
            let moved = self.marks().position(&messages) != before;
            pause = if moved { Duration::ZERO } else { (2 * pause).clamp(PAUSES[0], PAUSES[1]) };
        }
        Ok(())
    }

    /// A program that has once needed the standby context keeps it, and need not wait so long again.
    fn stand_by(&self, stop: &Receiver<()>) -> Result<()> {
        let (mut standby, mut was_needed) = (None::<Result<Arc<Standby>>>, false);
        let (mut rounds, mut since, mut pause) = (0, Instant::now(), STANDBY_PAUSE);
        while stop.recv_timeout(pause) == Err(RecvTimeoutError::Timeout)
            && self.status.group.check().is_ok()
        {
            pause = STANDBY_PAUSE;
            let (messages, now) = (self.movable().unwrap_or_default(), self.rounds.load(Relaxed));
            if messages.is_empty() || now != rounds {
                (rounds, since) = (now, Instant::now());
                standby.take_if(|_| !was_needed);
            } else if was_needed || since.elapsed() >= PATIENCE {
                let make = || self.context.standby().inspect_err(warn_of_no_standby);
                let Ok(standby) = standby.get_or_insert_with(make) else { continue };
                let module = standby.module(Program::Transfer)?;
                let (kernels, before) = (self.kernels.of(module), self.marks().position(&messages));
                standby.run(|current, stream| {
                    Self::launch(&kernels, (&messages, BUSY_TURNS), current, stream)
                })?;
                if self.marks().position(&messages) != before {
                    (was_needed, pause) = (true, Duration::ZERO);
                }
            }
        }
        Ok(())
    }
}

fn warn_of_no_standby(error: &Error) {
    symwin_hal::log!(
        WARN,
        "a started message cannot move while the driver loads a kernel, frees memory or has no free \
         hardware queue, and no second context can move it ({error}); if a peer needs the message \
         before the call that this GPU is in, wait for the message first"
    );
}
