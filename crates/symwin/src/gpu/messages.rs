//! Sends and receives on a GPU.
//!
//! Those of a blocking call or a batch are *posted*, and one kernel runs them to their end. One from
//! `isend` or `irecv` is *started*: a kernel that never waits moves what it can and leaves a mark, the
//! [`Courier`] goes on from there in the background, and a wait queues a kernel that ends it. So a
//! started message holds up no stream, and nothing that waits for the whole GPU.

use symwin_hal::gpu::{Current, Kernel};
use symwin_kernels::Program;
use symwin_kernels::abi::{self, Launch, MAX_MESSAGES, PACK_BYTES, TransferLaunch};

use super::courier::{Courier, Marks};
use super::{Engine, parameters};
use crate::engine::Message;
use crate::plan::Topology;
use crate::signature::{Kind, Signature};
use crate::{Result, Stream, invalid};

#[derive(Default)]
pub(super) struct Messages {
    /// Those that wait to be launched together, and the stream that they were posted on.
    posted: Vec<abi::Message>,
    stream: Option<Stream>,
    /// Started ones, in order, until they are waited for or seen to be done.
    open: Vec<abi::Message>,
    tickets: u64,
    /// The last that was started in a capture. It stays posted, since a replay would find old marks.
    last_captured: u64,
    courier: Option<Courier>,
}

/// How long a launch goes on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stay {
    /// Until its messages, all of them posted, are done.
    Whole,
    /// Until those that are not optional are.
    Needed,
    /// For the turns that fill or empty a channel.
    Glance,
    /// For this many turns, beside the rank's other kernels.
    Background(u32),
}

/// What every launch of a rank's messages has in common.
#[derive(Clone, Copy)]
pub(super) struct Launcher {
    kernels: &'static [Kernel],
    base: Launch,
    channels: abi::Symmetric,
    topology: Topology,
}

impl Launcher {
    /// # Safety
    /// The buffer of each message is valid until the message is done, or the communicator has failed.
    #[inline]
    pub unsafe fn launch(
        &self,
        current: &Current,
        messages: &[abi::Message],
        stay: Stay,
        stream: Stream,
    ) -> Result<()> {
        let (index, launch): (_, unsafe fn(_, _, _, _, _, _) -> _) = match messages.len() {
            ..=2 if stay == Stay::Whole => (0, Self::launch_with::<2>),
            ..=16 => (1, Self::launch_with::<16>),
            _ => (2, Self::launch_with::<MAX_MESSAGES>),
        };
        // SAFETY: that is the kernel for this capacity, and the caller vouches for the buffers.
        unsafe { launch(self, current, self.kernels[index], messages, stay, stream) }
    }

    unsafe fn launch_with<const CAPACITY: usize>(
        &self,
        current: &Current,
        kernel: Kernel,
        messages: &[abi::Message],
        stay: Stay,
        stream: Stream,
    ) -> Result<()> {
        let (flags, turns) = match stay {
            Stay::Whole => (0, 0),
            Stay::Needed => (abi::RESUMES, 0),
            Stay::Glance => (abi::RESUMES, 2),
            Stay::Background(turns) => (abi::RESUMES | abi::BACKGROUND, turns),
        };
        let Topology { blocks, threads, lanes, .. } = self.topology;
        let mut all = TransferLaunch {
            launch: Launch {
                flags: abi::TRANSFER | flags,
                signature: Signature::of(Kind::Message).pack(),
                slice: self.topology.message_slot() as u32,
                tile: blocks as u32,
                ..self.base
            },
            channels: self.channels,
            count: messages.len() as u32,
            turns,
            messages: [abi::Message::default(); CAPACITY],
        };
        let (mut chunks, mut widest) = (1, 0);
        for (index, message) in messages.iter().enumerate() {
            let packs = (message.bytes as usize).div_ceil(PACK_BYTES);
            chunks = chunks.max(message.chunks());
            widest = widest.max(packs.min(message.chunk as usize));
            let before = messages[..index].iter().rposition(|other| other.is_in_line_with(message));
            all.messages[index] =
                abi::Message { after: before.map_or(0, |before| before as u64 + 1), ..*message };
        }
        // One more warp looks after the headers.
        let threads = (widest + lanes).next_multiple_of(lanes).min(threads).min(abi::BULK_THREADS);
        // SAFETY: the caller vouches for the kernel and the buffers.
        unsafe { current.launch(kernel, (chunks.min(blocks) as u32, threads as u32), &all, stream) }
    }
}

/// The public methods are those of [`crate::engine::Engine`].
impl Engine {
    fn marks(&self) -> Marks<'_> {
        Marks::new(&self.watched, self.topology)
    }

    fn launcher(&mut self, current: &Current) -> Result<Launcher> {
        let kernels = match self.kernels.get(Program::Transfer) {
            Some(kernels) => kernels,
            None => self.load(current, Program::Transfer, None)?,
        };
        let channels = &self.watched.channels;
        let channels =
            abi::Symmetric { base: channels.base as u64, stride: channels.stride as u64 };
        Ok(Launcher { kernels, base: self.base, channels, topology: self.topology })
    }

    /// Some ranks may send while others make a collective, so an error here cannot be taken back,
    /// and fails the communicator.
    fn queue_transfer(
        &mut self,
        current: &Current,
        messages: &[abi::Message],
        stay: Stay,
        stream: Option<Stream>,
    ) -> Result<()> {
        let chosen = self.queue.chosen();
        self.queue.set_stream(stream);
        let queued = self.check().and_then(|()| self.launcher(current)).and_then(|launcher| {
            self.watched.refresh_timeout();
            // SAFETY: whoever posts a message vouches for its buffer.
            let launch = |stream| unsafe { launcher.launch(current, messages, stay, stream) };
            self.queue.submit(current, &self.watched.job, None, launch)
        });
        self.queue.set_stream(chosen);
        queued.map_err(|error| self.job().fail(error))
    }

    /// Queues the end of the started messages that `awaited` picks, and of those in `posted`. The
    /// other started ones move meanwhile, since a peer may want them first.
    fn queue_ending(
        &mut self,
        current: &Current,
        awaited: impl Fn(&abi::Message) -> bool,
        posted: &[abi::Message],
        stream: Option<Stream>,
    ) -> Result<()> {
        let mut all = [&self.messages.open, posted].concat();
        for index in (0..self.messages.open.len()).rev() {
            let holds_up = |later: &abi::Message| {
                later.role != abi::OPTIONAL && later.is_in_line_with(&all[index])
            };
            all[index].role = match all[index + 1..].iter().any(holds_up) {
                _ if awaited(&all[index]) => abi::AWAITED,
                true => abi::NEEDED,
                false => abi::OPTIONAL,
            };
        }
        if all.iter().all(|message| message.role == abi::OPTIONAL) {
            return Ok(());
        }
        self.messages.open.retain(|message| !awaited(message));
        self.queue_transfer(current, &all, Stay::Needed, stream)
    }

    fn forget_done(&mut self) {
        let marks = Marks::new(&self.watched, self.topology);
        self.messages.open.retain(|message| !marks.is_done(message));
    }

    fn open(&self, ticket: u64) -> Option<&abi::Message> {
        self.messages.open.iter().find(|message| message.ticket == ticket)
    }

    fn is_capturing(&self, current: &Current, stream: Option<Stream>) -> Result<bool> {
        stream.map_or(Ok(false), |stream| Ok(current.capture_id(stream)?.is_some()))
    }

    pub fn check_room(&self, more: usize) -> Result<()> {
        let open = self.messages.open.iter().filter(|message| !self.marks().is_done(message));
        crate::batch::check_room(self.messages.posted.len() + open.count(), more)
    }

    pub fn post(&mut self, message: Message) -> Result<u64> {
        self.check_room(1)?;
        if self.messages.stream != self.queue.chosen() {
            self.flush(&self.gpu.enter()?)?;
        }
        let Messages { posted, stream, tickets, .. } = &mut self.messages;
        posted.push(parameters::message(self.topology, &message));
        (*stream, *tickets) = (self.queue.chosen(), *tickets + 1);
        Ok(*tickets)
    }

    /// A ticket for a message that another engine carries.
    pub(super) fn skip_ticket(&mut self) -> u64 {
        self.messages.tickets += 1;
        self.messages.tickets
    }

    /// Loads the kernels that the posted messages need, while that waits for nothing.
    pub(super) fn load_for_posted(&mut self, current: &Current) -> Result<()> {
        if self.messages.posted.is_empty() { Ok(()) } else { self.launcher(current).map(drop) }
    }

    pub fn release(&mut self, ticket: u64) -> Result<()> {
        let (current, stream) = (&self.gpu.enter()?, self.queue.chosen());
        if self.is_capturing(current, stream)? {
            self.messages.last_captured = ticket;
            return Ok(());
        }
        let Some(message) = self.messages.posted.pop() else { return Ok(()) };
        self.flush(current)?;
        self.forget_done();
        let is_free = |&row: &u32| self.messages.open.iter().all(|other| other.row != row);
        let row = (0..MAX_MESSAGES as u32).find(is_free).unwrap_or_default();
        let message = abi::Message { ticket, row, role: abi::OPTIONAL, ..message };
        self.messages.open.push(message);
        self.queue_transfer(current, &self.messages.open.clone(), Stay::Glance, stream)?;
        let courier = match self.messages.courier.take() {
            Some(courier) => courier,
            None => {
                let launcher = self.launcher(current)?;
                Courier::start(self.gpu, &self.watched, self.topology, launcher)?
            }
        };
        self.messages.courier.insert(courier).add(message);
        Ok(())
    }

    /// Launches the posted messages on their stream.
    #[inline]
    pub(super) fn flush(&mut self, current: &Current) -> Result<()> {
        if self.messages.posted.is_empty() {
            return Ok(());
        }
        let (posted, stream) = (std::mem::take(&mut self.messages.posted), self.messages.stream);
        self.forget_done();
        if self.messages.open.is_empty() || self.is_capturing(current, stream)? {
            self.queue_transfer(current, &posted, Stay::Whole, stream)
        } else {
            self.queue_ending(current, |_| false, &posted, stream)
        }
    }

    pub fn complete(&mut self, ticket: u64) -> Result<()> {
        let (current, chosen) = (&self.gpu.enter()?, self.queue.chosen());
        self.flush(current)?;
        self.forget_done();
        if self.open(ticket).is_some() {
            if self.is_capturing(current, chosen)? {
                return Err(invalid!("a capture cannot wait for a message that began before it"));
            }
            return self.queue_ending(current, |message| message.ticket == ticket, &[], chosen);
        }
        if ticket > self.messages.last_captured || self.messages.stream == chosen {
            return Ok(());
        }
        let posted_on = self.messages.stream.unwrap_or(self.queue.own_stream());
        self.queue.hand_over(current, posted_on, self.queue.stream())
    }

    /// The courier reports no fault, and never gives up on a peer. So this queues a kernel that does.
    pub fn test(&mut self, ticket: u64) -> Result<bool> {
        let current = &self.gpu.enter_beside_captures()?;
        self.flush(current)?;
        self.forget_done();
        let done = match self.open(ticket).map(|message| usize::from(message.peer)) {
            None => ticket > self.messages.last_captured || self.queue.is_idle(current)?,
            Some(_) if !self.queue.is_idle(current)? => false,
            Some(peer) if self.job().gone().contains(peer) => {
                self.queue_ending(current, |message| message.ticket == ticket, &[], None)?;
                self.queue.await_calls(current, self.job()).map(|()| true)?
            }
            Some(_) => {
                self.queue_transfer(current, &self.messages.open.clone(), Stay::Glance, None)?;
                false
            }
        };
        self.watched.collect_fault().map(|()| done)
    }

    pub fn has_released(&self, ticket: u64) -> bool {
        match self.open(ticket) {
            Some(message) => self.marks().is_done(message),
            None => ticket + self.messages.posted.len() as u64 <= self.messages.tickets,
        }
    }

    pub fn synchronize(&mut self) -> Result<()> {
        let current = &self.gpu.enter_beside_captures()?;
        let queued = self.flush(current).and_then(|()| {
            self.forget_done();
            self.queue_ending(current, |_| true, &[], self.queue.chosen())
        });
        self.await_collectives().and(queued)
    }

    /// Gives up the messages that no kernel has been told to end, and waits for the courier.
    pub(super) fn drop_messages(&mut self) {
        self.messages.posted.clear();
        self.messages.open.clear();
        if let Some(courier) = self.messages.courier.take() {
            courier.join();
        }
    }
}
