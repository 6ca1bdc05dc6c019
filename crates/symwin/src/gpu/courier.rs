//! The thread that keeps a rank's started messages moving, whatever its streams and its own
//! threads are waiting for. Its kernels are short and never wait, so the GPU is often idle between them.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::JoinHandle;
use std::time::Duration;

use symwin_hal::fork::Origin;
use symwin_hal::gpu::{Gpu, OwnedStream};
use symwin_kernels::abi::{self, MAX_MESSAGES, Mark};

use super::messages::{Launcher, Stay};
use super::monitor::Watched;
use crate::plan::Topology;
use crate::{Error, Result};

/// The pause after a round in which nothing moved. It doubles from the first to the second.
const PAUSES: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(1)];
/// The turns of a kernel while the messages move: a few hundred microseconds.
const BUSY_TURNS: u32 = 64;

/// What kernels have told the host about started messages.
#[derive(Clone, Copy)]
pub(super) struct Marks<'a> {
    watched: &'a Watched,
    blocks: usize,
}

impl<'a> Marks<'a> {
    pub fn new(watched: &'a Watched, topology: Topology) -> Self {
        Self { watched, blocks: topology.blocks }
    }

    fn of(self, message: &abi::Message) -> &'a [Mark] {
        &self.watched.status().marks[message.row as usize][..message.chunks().min(self.blocks)]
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

/// Dropping it ends the thread after its present round.
pub(super) struct Courier {
    thread: Option<(Sender<abi::Message>, JoinHandle<()>)>,
    origin: Origin,
}

impl Courier {
    pub fn start(
        gpu: &'static Gpu,
        watched: &Arc<Watched>,
        topology: Topology,
        launcher: Launcher,
    ) -> Result<Self> {
        let (watched, (sender, inbox)) = (watched.clone(), mpsc::channel());
        let run = move || {
            if let Err(error) = serve(gpu, Marks::new(&watched, topology), &launcher, &inbox) {
                watched.job.fail(error);
            }
        };
        let thread = std::thread::Builder::new().name("symwin-courier".into()).spawn(run);
        let thread = thread.map_err(|error| Error::os("starting a thread", error))?;
        Ok(Self { thread: Some((sender, thread)), origin: Origin::here() })
    }

    /// Takes on a message whose first kernel is queued.
    pub fn add(&self, message: abi::Message) {
        // A thread that has ended has failed the communicator.
        self.thread.iter().for_each(|(sender, _)| _ = sender.send(message));
    }

    /// Ends the thread, and waits for it and its last kernel.
    pub fn join(mut self) {
        if let Some((sender, thread)) = self.thread.take_if(|_| !self.origin.forked()) {
            drop(sender);
            let _ = thread.join();
        }
    }
}

impl Drop for Courier {
    fn drop(&mut self) {
        if self.origin.forked() {
            // The thread does not exist here, and may have held the channel's lock at the fork.
            std::mem::forget(self.thread.take());
        }
    }
}

/// The host may be far ahead of the GPU. So a message stays on the list until the GPU has ended it,
/// even if the wait for it is queued: the stream may be held up before that.
fn serve(
    gpu: &'static Gpu,
    marks: Marks<'_>,
    launcher: &Launcher,
    inbox: &Receiver<abi::Message>,
) -> Result<()> {
    let current = &gpu.enter_beside_captures()?;
    let stream = OwnedStream::urgent(current)?;
    let (mut list, mut pause) = (Vec::new(), PAUSES[0]);
    loop {
        if list.is_empty() {
            let Ok(message) = inbox.recv() else { return Ok(()) };
            (list, pause) = (vec![message], PAUSES[0]);
        }
        std::thread::sleep(pause);
        loop {
            match inbox.try_recv() {
                Ok(message) => list.push(message),
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => return Ok(()),
            }
        }
        if marks.watched.job.check().is_err() {
            return Ok(());
        }
        list.retain(|message| !marks.is_done(message));
        let begun = list.iter().take(MAX_MESSAGES).take_while(|m| marks.has_begun(m)).count();
        let (begun, turns) = (&list[..begun], if pause.is_zero() { BUSY_TURNS } else { 2 });
        let before = marks.position(begun);
        if !begun.is_empty() {
            // SAFETY: a buffer is kept until its message is done or the communicator has failed.
            // The kernel looks for both once it holds the channels, and then leaves the buffer alone.
            unsafe { launcher.launch(current, begun, Stay::Background(turns), stream.get()) }?;
            current.drain(stream.get())?;
        }
        let moved = marks.position(begun) != before;
        pause = if moved { Duration::ZERO } else { (2 * pause).clamp(PAUSES[0], PAUSES[1]) };
    }
}
