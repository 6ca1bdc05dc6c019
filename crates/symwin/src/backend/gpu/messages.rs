//! Sends and receives on a GPU.
//!
//! Those of a blocking call or a batch are *posted*, and one kernel runs them to their end. One from
//! `isend` or `irecv` is *started*: a kernel that never waits moves what it can and leaves a mark, the
//! [`ProgressThread`] goes on from there in the background, and a wait queues a kernel that ends it. So a
//! started message holds up no stream, and nothing that waits for the whole GPU.

use symwin_hal::gpu::{Current, Kernel};
use symwin_kernels::abi::{self, Launch, MAX_MESSAGES, PACK_BYTES, TransferLaunch};
use symwin_kernels::{KernelName, Program};

use super::GpuBackend;
use super::message_list::{MessageLists, fronts};
use super::progress::{Marks, ProgressThread};
use crate::base::{Geometry, Result, Stream, invalid};
use crate::engine::Message;
use crate::gpu::{GpuRank, Module, Traffic, misfit, strided_layout};
use crate::plan::{Kind, Signature, Topology};
use crate::trace::Label;

#[derive(Default)]
pub(super) struct GpuMessages {
    /// Those that wait to be launched together, and the stream that they were posted on.
    posted: Vec<abi::Message>,
    stream: Option<Stream>,
    /// Started ones, in order, until they are waited for or seen to be done.
    open: Vec<abi::Message>,
    /// The tickets of the first and the last of those that are posted.
    first_posted: u64,
    last_posted: u64,
    /// The last that was started in a capture. It stays posted, since a replay would find old marks.
    last_captured: u64,
    progress_thread: Option<ProgressThread>,
    lists: MessageLists,
}

impl GpuMessages {
    /// For a launch of `messages`, if it ends any.
    #[inline]
    fn label(&self, messages: &[abi::Message]) -> Option<Label> {
        let tickets = |message: &abi::Message| match message.ticket {
            0 => (self.first_posted, self.last_posted),
            ticket => (ticket, ticket),
        };
        let mut awaited = messages.iter().filter(|it| it.role == abi::AWAITED).map(tickets);
        let first = awaited.next()?;
        Some(Label::of_messages(first.0, awaited.next_back().unwrap_or(first).1))
    }
}

/// How long a launch goes on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stay {
    /// Until its messages, all of them posted, are done.
    Whole,
    /// Until those that are not optional are.
    Needed,
    /// For the turns that fill or empty a channel.
    Brief,
    /// Only to mark them as begun. They do not move, since others may be before them.
    Marking,
    /// For this many turns, beside the rank's other kernels.
    Background(u32),
}

/// What every launch of a rank's messages has in common.
#[derive(Clone, Copy)]
pub(super) struct TransferKernels {
    pub module: Module,
    base: Launch,
    pub channels: abi::Symmetric,
    topology: Topology,
    /// Whether a launch may start beside the end of the kernel before it.
    overlaps: bool,
}

impl TransferKernels {
    /// The same with the kernels of another context.
    pub fn of(self, module: Module) -> Self {
        Self { module, ..self }
    }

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
        let (name, launch): (_, unsafe fn(_, _, _, _, _, _) -> _) = match messages.len() {
            ..=2 if stay == Stay::Whole => (KernelName::Transfer2, Self::launch_with::<2>),
            ..=16 => (KernelName::Transfer16, Self::launch_with::<16>),
            _ => (KernelName::Transfer128, Self::launch_with::<MAX_MESSAGES>),
        };
        // SAFETY: that is the kernel for this capacity, and the caller vouches for the buffers.
        unsafe { launch(self, current, self.module.kernel(name), messages, stay, stream) }
    }

    unsafe fn launch_with<const CAPACITY: usize>(
        &self,
        current: &Current,
        kernel: Kernel,
        messages: &[abi::Message],
        stay: Stay,
        stream: Stream,
    ) -> Result<()> {
        let (launch, turns, shape) = self.head(messages, stay);
        let (channels, count) = (self.channels, messages.len() as u32);
        let mut all = TransferLaunch {
            launch,
            channels,
            count,
            turns,
            messages: [abi::Message::default(); CAPACITY],
        };
        for (index, message) in messages.iter().enumerate() {
            let before = match stay {
                Stay::Marking => Some(index),
                _ => messages[..index].iter().rposition(|other| other.is_in_line_with(message)),
            };
            all.messages[index] =
                abi::Message { after: before.map_or(0, |before| before as u64 + 1), ..*message };
        }
        // SAFETY: the caller vouches for the kernel and the buffers.
        unsafe { self.start(current, kernel, shape, &all, stream) }
    }

    /// # Safety
    /// `parameter` is the kernel's, and all that it points to is valid.
    #[inline]
    pub unsafe fn start<T>(
        &self,
        current: &Current,
        kernel: Kernel,
        (blocks, threads): (u32, u32),
        parameter: &T,
        stream: Stream,
    ) -> Result<()> {
        let (geometry, parameters) =
            (Geometry::new(blocks, threads), [std::ptr::from_ref(parameter).cast()]);
        // SAFETY: the caller vouches for both.
        unsafe { current.launch_remote(kernel, &geometry, &parameters, (stream, self.overlaps)) }
    }

    /// What a launch of `messages` begins with, its most turns, and its blocks and threads.
    #[inline]
    pub fn head(&self, messages: &[abi::Message], stay: Stay) -> (Launch, u32, (u32, u32)) {
        let (flags, turns) = match stay {
            Stay::Whole => (0, 0),
            Stay::Needed => (abi::RESUMES, 0),
            Stay::Brief | Stay::Marking => (abi::RESUMES, 2),
            Stay::Background(turns) => (abi::RESUMES | abi::BACKGROUND, turns),
        };
        let Topology { blocks, threads, lanes, .. } = self.topology;
        let launch = Launch {
            flags: abi::TRANSFER | flags,
            signature: Signature::of(Kind::Message).pack(),
            slice: self.topology.message_slot() as u32,
            tile: blocks as u32,
            ..self.base
        };
        let (mut chunks, mut widest) = (1, 0);
        for message in messages {
            let packs = (message.bytes as usize).div_ceil(PACK_BYTES);
            chunks = chunks.max(message.chunks());
            widest = widest.max(packs.min(message.chunk as usize));
        }
        // One more warp looks after the headers.
        let threads = (widest + lanes).next_multiple_of(lanes).min(threads).min(abi::BULK_THREADS);
        (launch, turns, (chunks.min(blocks) as u32, threads as u32))
    }
}

impl GpuBackend {
    fn marks(&self) -> Marks<'_> {
        Marks::new(&self.rank.status, self.rank.topology)
    }

    fn transfer_kernels(&mut self, current: &Current) -> Result<TransferKernels> {
        let module = self.rank.module(current, Program::Transfer, None)?;
        let channels = &self.rank.status.channels;
        let channels =
            abi::Symmetric { base: channels.base as u64, stride: channels.stride as u64 };
        let GpuRank { base, topology, .. } = self.rank;
        Ok(TransferKernels { module, base, channels, topology, overlaps: !topology.is_capped })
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
        let chosen = self.rank.queue.chosen();
        self.rank.queue.set_stream(stream);
        self.rank.label(self.messages.label(messages));
        let queued = self.rank.check().and_then(|()| self.transfer_kernels(current)).and_then(
            |transfer_kernels| {
                self.rank.status.refresh_timeout();
                let list = self.messages.lists.room_for(self.rank.gpu, messages.len())?;
                // SAFETY: whoever posts a message vouches for its buffer, and the list has room.
                let launch = |stream| unsafe {
                    match list {
                        Some(list) => {
                            transfer_kernels.launch_listed(current, (messages, list), stay, stream)
                        }
                        None => transfer_kernels.launch(current, messages, stay, stream),
                    }
                };
                self.rank.queue.submit(
                    current,
                    &self.rank.status.group,
                    Traffic::Messages,
                    None,
                    launch,
                )
            },
        );
        self.rank.queue.set_stream(chosen);
        if self.rank.queue.is_capturing && self.rank.base.stamps != 0 {
            self.rank.group().record.note_graph();
        }
        queued.map_err(|error| self.rank.group().fail(error))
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
        let mut is_needed = [false; MAX_MESSAGES];
        for (index, message) in all.iter_mut().enumerate().rev() {
            message.role = match is_needed[message.line()] {
                _ if index >= self.messages.open.len() || awaited(message) => abi::AWAITED,
                true => abi::NEEDED,
                false => abi::OPTIONAL,
            };
            is_needed[message.line()] |= message.role != abi::OPTIONAL;
        }
        if all.iter().all(|message| message.role == abi::OPTIONAL) {
            return Ok(());
        }
        self.messages.open.retain(|message| !awaited(message));
        self.queue_transfer(current, &all, Stay::Needed, stream)
    }

    fn forget_done(&mut self) {
        let marks = Marks::new(&self.rank.status, self.rank.topology);
        self.messages.open.retain(|message| !marks.is_done(message));
    }

    fn open(&self, ticket: u64) -> Option<&abi::Message> {
        self.messages.open.iter().find(|message| message.ticket == ticket)
    }

    fn is_capturing(&self, current: &Current, stream: Option<Stream>) -> Result<bool> {
        stream.map_or(Ok(false), |stream| Ok(current.capture_id(stream)?.is_some()))
    }

    pub(super) fn post(&mut self, current: &Current, ticket: u64, message: Message) -> Result<()> {
        let (stream, described) =
            (self.rank.queue.chosen(), describe(self.rank.topology, &message));
        let starts = message.is_started && !self.is_capturing(current, stream)?;
        if starts || self.messages.stream != stream {
            self.flush(current)?;
        }
        self.messages.stream = stream;
        if starts {
            // A kernel may have the buffer by now, so it is the wait that gives an error.
            if let Err(error) = self.start(current, ticket, described) {
                self.rank.group().fail(error);
            }
            return Ok(());
        }
        if self.messages.posted.is_empty() {
            self.messages.first_posted = ticket;
        }
        self.messages.last_posted = ticket;
        self.messages.posted.push(described);
        if message.is_started {
            self.note_captured(ticket);
        }
        Ok(())
    }

    /// Notes that the message `ticket` was started in a capture.
    pub fn note_captured(&mut self, ticket: u64) {
        self.messages.last_captured = ticket;
    }

    /// Loads the kernels that the posted messages need, while that waits for nothing.
    pub fn load_for_posted(&mut self, current: &Current) -> Result<()> {
        if self.messages.posted.is_empty() {
            Ok(())
        } else {
            self.transfer_kernels(current).map(drop)
        }
    }

    fn start(&mut self, current: &Current, ticket: u64, message: abi::Message) -> Result<()> {
        self.forget_done();
        let mut is_taken = vec![false; self.messages.open.len() + 1];
        self.messages.open.iter().for_each(|it| {
            is_taken.get_mut(it.row as usize).into_iter().for_each(|row| *row = true)
        });
        let row = is_taken.iter().take_while(|&&is_taken| is_taken).count();
        self.rank.status.more_marks.reserve(self.rank.gpu, self.rank.status.page(), row)?;
        let message = abi::Message { ticket, row: row as u32, role: abi::OPTIONAL, ..message };
        self.messages.open.push(message);
        let (launched, stay) = match self.messages.open.len() {
            ..=MAX_MESSAGES => (self.messages.open.clone(), Stay::Brief),
            _ => (vec![message], Stay::Marking),
        };
        self.queue_transfer(current, &launched, stay, self.messages.stream)?;
        let progress_thread = match self.messages.progress_thread.take() {
            Some(progress_thread) => progress_thread,
            None => {
                let kernels = self.transfer_kernels(current)?;
                ProgressThread::start(&self.rank, kernels)?
            }
        };
        self.messages.progress_thread.insert(progress_thread).add(message);
        Ok(())
    }

    /// Launches the posted messages on their stream.
    #[inline]
    pub fn flush(&mut self, current: &Current) -> Result<()> {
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

    pub(super) fn complete_message(&mut self, ticket: u64) -> Result<()> {
        let (current, chosen) = (&self.rank.gpu.enter()?, self.rank.queue.chosen());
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
        let posted_on = self.messages.stream.unwrap_or(self.rank.queue.own_stream());
        self.rank.queue.hand_over(current, posted_on, self.rank.queue.stream())
    }

    /// The progress thread reports no fault, and never gives up on a peer. So this queues a kernel that does.
    pub(super) fn test_message(&mut self, ticket: u64) -> Result<bool> {
        let current = &self.rank.gpu.enter_beside_captures()?;
        self.flush(current)?;
        self.forget_done();
        let done = match self.open(ticket).map(|message| usize::from(message.peer)) {
            None => ticket > self.messages.last_captured || self.rank.queue.is_idle(current)?,
            Some(_) if !self.rank.queue.is_idle(current)? => false,
            Some(peer) if self.rank.group().gone().contains(peer) => {
                self.queue_ending(current, |message| message.ticket == ticket, &[], None)?;
                self.rank.queue.await_calls(current, self.rank.group()).map(|()| true)?
            }
            Some(_) => {
                self.queue_transfer(current, &fronts(&self.messages.open), Stay::Brief, None)?;
                false
            }
        };
        self.rank.status.collect_fault().map(|()| done)
    }

    pub(super) fn has_released_message(&self, ticket: u64) -> bool {
        match self.open(ticket) {
            Some(message) => self.marks().is_done(message),
            None => self.messages.posted.is_empty() || ticket < self.messages.first_posted,
        }
    }

    /// One that a capture has taken runs only in its graph.
    pub(super) fn has_finished_message(&self, ticket: u64) -> bool {
        ticket > self.messages.last_captured && self.has_released_message(ticket)
    }

    /// Makes the stream wait for every message.
    pub(super) fn complete_all(&mut self, current: &Current) -> Result<()> {
        self.flush(current)?;
        self.forget_done();
        self.queue_ending(current, |_| true, &[], self.rank.queue.chosen())
    }

    /// Gives up the messages that no kernel has been told to end, and waits for the progress thread.
    pub(super) fn end_messages(&mut self) {
        self.messages.posted.clear();
        self.messages.open.clear();
        if let Some(progress_thread) = self.messages.progress_thread.take() {
            progress_thread.join();
        }
    }
}

fn describe(topology: Topology, message: &Message) -> abi::Message {
    let Message { view, signature, peer, sends, .. } = message;
    let (chunk, in_packets) = topology.message_chunk(view.bytes());
    abi::Message {
        data: view.address as u64,
        bytes: view.bytes() as u64,
        signature: signature.pack(),
        chunk: chunk as u32,
        peer: *peer as u8,
        sends: (*sends).into(),
        in_packets: in_packets.into(),
        misfit: misfit(view, 0),
        layout: strided_layout(view),
        ..Default::default()
    }
}
