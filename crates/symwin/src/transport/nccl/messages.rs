//! Sends and receives through NCCL.
//!
//! NCCL runs the groups of a communicator one at a time. So messages to higher ranks have a *lane*,
//! a stream with [links](super::link) of its own, and those to lower ranks another: then a receive holds
//! up neither a send to the same peer nor a collective. One of NCCL's groups has the messages of a batch
//! on a link, or one that is started. Each message is its signature, and then its bytes.
//!
//! Two ranks connect when both first need it, and until then their link takes no group. So a
//! progress thread launches the started messages, and the caller does not wait for that.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::mpsc::Receiver;
use std::time::Duration;

use symwin_hal::gpu::nccl::Operation;
use symwin_hal::gpu::{Current, Event, OwnedStream};
use symwin_kernels::KernelName;
use symwin_kernels::abi::MAX_MESSAGES;
use symwin_kernels::network::{Note, Step};

use super::NcclTransport;
use super::call::note_operation;
use super::groups::{Group, GroupQueue};
use super::pool::PoolBlock;
use super::state::{LANES, NcclState, with_output};
use super::watchdog::NOTED;
use crate::base::{Result, ServiceThread, invalid};
use crate::control::{Deadline, Subject};
use crate::engine::Message;
use crate::gpu::{GpuContext, GpuRank, Timeline, Traffic};
use crate::trace::Label;

/// The most links of a lane that run at once. Each takes a few SMs, and should have a hardware queue.
const WIDTH: usize = 4;

/// How long a collective waits for a started message to be launched: for its peer, and once that has come.
const HEAD_START: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(20)];

/// A message, with the contiguous copy of a strided buffer.
struct Prepared(Message, Option<Arc<PoolBlock>>);

struct Lane {
    state: Arc<NcclState>,
    index: usize,
    stream: OwnedStream,
    /// Around a group that is not started.
    fork: Event,
    join: Event,
    /// The ticket of the last started message that is on the stream.
    launched: AtomicU64,
    timeline: Arc<Timeline>,
}

/// A stream for further links of a batch, which leaves the lane's and comes back.
struct Branch {
    stream: OwnedStream,
    event: Event,
}

struct StartedMessage {
    ticket: u64,
    lane: usize,
    message: Prepared,
    fork: Event,
    done: Event,
}

pub(super) struct NcclMessages {
    lanes: Vec<Arc<Lane>>,
    branches: [Vec<Branch>; LANES],
    threads: [Option<ServiceThread<Arc<StartedMessage>>>; LANES],
    /// For each lane, the last ticket that its thread was given.
    handed: [u64; LANES],
    /// For each lane, the last ticket that a collective has stopped waiting for.
    overtaken: [u64; LANES],
    /// Those that wait to be launched together, with their tickets.
    posted: Vec<(u64, Message)>,
    /// Started ones, until they are waited for or seen to be done.
    open: Vec<Arc<StartedMessage>>,
}

/// The posted messages of each lane, between the two halves of their launch.
pub(crate) struct Launching {
    by_lane: [Vec<Prepared>; LANES],
    /// For a lane with more notes than its track has room for.
    notes: [Option<Arc<PoolBlock>>; LANES],
    /// The first and the last of each lane.
    tickets: [Option<(u64, u64)>; LANES],
    in_graph: bool,
    /// The number of each lane's branches that are out.
    branches: [usize; LANES],
}

impl Launching {
    /// Those that have messages.
    fn lanes(&self) -> Vec<usize> {
        (0..LANES).filter(|&lane| !self.by_lane[lane].is_empty()).collect()
    }
}

impl Lane {
    /// The first half of a launch, up to NCCL's groups, which it gives in the order that all ranks keep.
    fn begin(&self, current: &Current, step: Step, messages: &[Prepared]) -> Result<Vec<Group>> {
        let (state, stream) = (&*self.state, self.stream.get());
        let word = |Prepared(message, _): &Prepared| {
            let (word, peer) = (message.signature.pack() | NOTED, message.peer as u64);
            if message.sends { [word, 0, peer] } else { [0, word, peer] }
        };
        state.write_notes(current, step, &messages.iter().map(word).collect::<Vec<_>>(), stream)?;
        self.shuffle(current, messages, true)?;
        let (me, mut groups) = (state.group.own_rank(), Vec::<Group>::new());
        let mut numbered = Vec::from_iter(messages.iter().enumerate());
        numbered.sort_by_key(|(_, Prepared(it, _))| (it.peer.abs_diff(me), it.peer.min(me)));
        for (index, message) in numbered {
            let (link, peer) = state.links.of(state.nccl, self.index, &message.0);
            let operations =
                message.operations(step.notes + (index * size_of::<Note>()) as u64, peer);
            match groups.last_mut().filter(|last| Arc::ptr_eq(&last.link, &link)) {
                Some(last) => last.operations.extend(operations),
                None => groups.push(Group { link, operations, stream }),
            }
        }
        Ok(groups)
    }

    /// The second half. It poisons what was to be received if anything has failed.
    fn end(&self, current: &Current, step: Step, messages: &[Prepared]) -> Result<()> {
        let (state, stream) = (&*self.state, self.stream.get());
        self.shuffle(current, messages, false)?;
        let step = Step { note_count: messages.len() as u32, is_last: 0, ..step };
        let received = messages.iter().filter(|message| !message.0.sends);
        let mut ends: Vec<_> = received.map(|message| with_output(step, &message.0.view)).collect();
        let last = ends.pop().unwrap_or(step);
        for end in ends.into_iter().chain([Step { is_last: 1, ..last }]) {
            // SAFETY: whoever posts a message vouches for its buffer.
            unsafe { state.launch(current, KernelName::NcclEnd, &end, stream) }?;
        }
        Ok(())
    }

    /// Packs the strided sends, or unpacks the strided receives.
    fn shuffle(&self, current: &Current, messages: &[Prepared], sends: bool) -> Result<()> {
        let kernel = if sends { KernelName::NcclPack } else { KernelName::NcclUnpack };
        for Prepared(message, block) in messages.iter().filter(|message| message.0.sends == sends) {
            if let Some(block) = block {
                // SAFETY: as above, and the block is as large as the buffer.
                unsafe {
                    self.state.shuffle(
                        current,
                        kernel,
                        block.beside(&message.view),
                        self.stream.get(),
                    )
                }?;
            }
        }
        Ok(())
    }

    /// The step of a group that is not started.
    fn posted_step(&self, launching: &Launching) -> Step {
        let step = self.state.step(1 + self.index + LANES * usize::from(launching.in_graph), 0);
        let (first, last) = launching.tickets[self.index].unwrap_or_default();
        let step = self.state.labelled(step, Label::of_messages(first, last));
        Step {
            notes: launching.notes[self.index].as_ref().map_or(step.notes, |it| it.address()),
            ..step
        }
    }

    fn launch_started(&self, started: &StartedMessage) -> Result<()> {
        let (current, stream) = (&self.state.gpu.enter_beside_captures()?, self.stream.get());
        let (step, message) = (
            self.state.step(1 + self.index, started.ticket),
            std::slice::from_ref(&started.message),
        );
        let step = self.state.labelled(step, Label::of_messages(started.ticket, started.ticket));
        started.fork.precede(current, stream)?;
        let launched = self.begin(current, step, message).and_then(|groups| {
            // A started message may idle for ever, until somebody waits for it.
            // SAFETY: the lane's last launch has ended, and whoever posts a message vouches for its buffer.
            let groups = unsafe { GroupQueue::new(groups, false, Subject::Apart("send/recv")) };
            groups.finish(&self.state, current).and(self.end(current, step, message))
        });
        self.timeline.last_call(Traffic::Calls).record(current, stream)?;
        started.done.record(current, stream).and(launched)
    }

    fn serve(&self, messages: Receiver<Arc<StartedMessage>>) {
        for started in messages {
            if let Err(error) = self.launch_started(&started) {
                let _ = self.state.group.check().map(|()| self.state.note_error::<()>(Err(error)));
            }
            self.timeline.unlaunched.fetch_sub(1, Release);
            self.launched.store(started.ticket, Release);
        }
    }

    /// Waits until the thread has launched the message `ticket`, which somebody now waits for.
    fn await_launch(&self, ticket: u64) {
        self.state.awaited[self.index].fetch_max(ticket, Relaxed);
        let mut deadline = Deadline::new(&self.state.group, Subject::GPU);
        while self.launched.load(Acquire) < ticket {
            deadline.pause();
        }
    }

    fn has_finished(&self, started: &StartedMessage) -> bool {
        self.launched.load(Acquire) >= started.ticket
            && self.state.gpu.enter_beside_captures().and_then(|it| started.done.is_reached(&it))
                == Ok(true)
    }
}

impl Prepared {
    /// Those for the note at `note` and for the bytes, where the peer has the rank `peer`.
    fn operations(&self, note: u64, peer: usize) -> Vec<Operation> {
        let Self(Message { view, sends, .. }, block) = self;
        let data = block.as_ref().map_or(view.address as u64, |block| block.address());
        let body = (!view.is_empty()).then_some(match (sends, view.bytes()) {
            (true, bytes) => Operation::Send { from: data, bytes, peer },
            (false, bytes) => Operation::Recv { to: data, bytes, peer },
        });
        [note_operation(note, peer, *sends)].into_iter().chain(body).collect()
    }
}

impl NcclMessages {
    pub fn new(state: &Arc<NcclState>, current: &Current) -> Result<Self> {
        let lane = |index| {
            let timeline = Timeline::new(current, state.group.id, false)?;
            GpuContext::of(state.gpu).add(&timeline);
            let (stream, fork, join) =
                (OwnedStream::urgent(current)?, Event::new(current)?, Event::new(current)?);
            let (state, launched) = (state.clone(), AtomicU64::new(0));
            Ok(Arc::new(Lane { state, index, stream, fork, join, launched, timeline }))
        };
        let lanes = (0..LANES).map(lane).collect::<Result<_>>()?;
        let (branches, threads, handed, overtaken, posted, open) = Default::default();
        Ok(Self { lanes, branches, threads, handed, overtaken, posted, open })
    }

    /// Sends this rank a word. The first launch of NCCL's kernel for messages waits for the whole
    /// GPU, so it must not come while a collective waits for a rank that needs the message.
    pub fn warm_up(&self, current: &Current) -> Result<()> {
        let Lane { state, index, stream, .. } = &*self.lanes[0];
        let (note, me, link) =
            (state.note(1 + index, 0), state.group.own_rank(), &state.links.calls);
        let operations = [true, false].map(|sends| note_operation(note, me, sends));
        // SAFETY: the link and the lane are new, and the note is in the state's memory.
        unsafe { state.submit(current, (link, Subject::Creation), &operations, stream.get()) }?;
        state.await_ready(link, Subject::Creation)
    }

    /// Lets the started messages get onto the GPU before a collective. The program's next launch may be
    /// a kernel's first, which holds up the lanes' threads until the collective has ended, and a peer
    /// may need a message first. It may also need the collective first, so this gives up, once.
    pub fn give_head_start(&mut self) {
        let Self { lanes, open, overtaken, .. } = self;
        for lane in lanes.iter().filter(|lane| lane.timeline.unlaunched.load(Acquire) != 0) {
            let (state, overtaken) = (&*lane.state, &mut overtaken[lane.index]);
            let mut deadline = Deadline::new(&state.group, Subject::GPU);
            for started in open.iter().filter(|started| started.lane == lane.index) {
                let (link, _) = state.links.of(state.nccl, lane.index, &started.message.0);
                while (*overtaken..started.ticket).contains(&lane.launched.load(Acquire)) {
                    let most = HEAD_START[usize::from(state.links.has_met(&link))];
                    if deadline.waited() >= most.min(state.group.limits.timeout() / 10)
                        || !state.is_well()
                    {
                        *overtaken = started.ticket;
                    }
                    deadline.pause();
                }
            }
        }
    }

    pub fn has_started(&self) -> bool {
        !self.open.is_empty()
    }

    /// Once NCCL has been aborted, waits until nothing touches a message's buffer.
    pub fn end(&mut self) {
        for (lane, thread) in self.lanes.iter().zip(&mut self.threads) {
            if let Some(thread) = thread.take() {
                thread.join();
                let current = lane.state.gpu.enter_beside_captures();
                let _ = current.and_then(|current| current.drain(lane.stream.get()));
            }
        }
        self.posted.clear();
        self.open.clear();
    }

    fn find(&self, ticket: u64) -> Option<(&Lane, &Arc<StartedMessage>)> {
        let started = self.open.iter().find(|started| started.ticket == ticket)?;
        Some((&self.lanes[started.lane], started))
    }

    /// Deals a lane's groups out to its stream and its branches, and tells how many of those it used.
    fn branch_out(
        &mut self,
        current: &Current,
        lane: usize,
        groups: &mut [Group],
    ) -> Result<usize> {
        let (branches, lane) = (&mut self.branches[lane], &self.lanes[lane]);
        let count = groups.len().min(WIDTH) - 1;
        while branches.len() < count {
            let current = &lane.state.gpu.enter_beside_captures()?;
            branches.push(Branch {
                stream: OwnedStream::urgent(current)?,
                event: Event::new(current)?,
            });
        }
        for (index, Branch { stream, event }) in branches[..count].iter().enumerate() {
            event.record(current, lane.stream.get())?;
            event.precede(current, stream.get())?;
            groups
                .iter_mut()
                .skip(1 + index)
                .step_by(WIDTH)
                .for_each(|it| it.stream = stream.get());
        }
        Ok(count)
    }
}

/// A message's peer has its number in the communicator.
impl NcclTransport {
    /// Gives its lane too.
    fn prepare(&mut self, message: Message, in_graph: bool) -> Result<(usize, Prepared)> {
        let lane = usize::from((message.peer > self.state.group.own_rank()) != message.sends);
        let is_strided = !message.view.layout.is_contiguous() && !message.view.is_empty();
        let block =
            is_strided.then(|| self.pool.take(self.state.gpu, message.view.bytes(), in_graph));
        let prepared = Prepared(message, block.transpose()?);
        self.count(&prepared.operations(0, prepared.0.peer));
        Ok((lane, prepared))
    }

    pub fn post(&mut self, ticket: u64, message: Message) {
        self.messages.posted.push((ticket, message));
    }

    pub fn has_posted(&self) -> bool {
        !self.messages.posted.is_empty()
    }

    /// Hands a message to its lane's thread, to begin when the rank's stream has come this far.
    pub fn start(&mut self, gpu_rank: &mut GpuRank, ticket: u64, message: Message) -> Result<()> {
        let current = &gpu_rank.gpu.enter()?;
        let (fork, done) = (Event::new(current)?, Event::new(current)?);
        gpu_rank
            .queue
            .enqueue(current, Traffic::Messages, |stream| fork.record(current, stream))?;
        let (index, message) = self.prepare(message, false)?;
        let NcclMessages { lanes, threads, handed, open, .. } = &mut self.messages;
        open.retain(|started| !lanes[started.lane].has_finished(started));
        let lane = lanes[index].clone();
        let thread = match threads[index].take() {
            Some(thread) => thread,
            None => ServiceThread::start("progress", move |messages| lane.serve(messages))?,
        };
        let started = Arc::new(StartedMessage { ticket, lane: index, message, fork, done });
        lanes[index].timeline.unlaunched.fetch_add(1, Relaxed);
        threads[index].insert(thread).send(started.clone());
        handed[index] = ticket;
        open.push(started);
        Ok(())
    }

    /// The lanes leave the rank's stream, with the posted messages.
    pub fn begin_posted(
        &mut self,
        gpu_rank: &mut GpuRank,
        current: &Current,
    ) -> Result<(Launching, GroupQueue)> {
        let in_graph = current.capture_id(gpu_rank.queue.stream())?.is_some();
        if in_graph && self.state.group.record.is_on() {
            self.state.group.record.note_graph();
        }
        let (by_lane, notes, tickets, branches) = Default::default();
        let mut launching = Launching { by_lane, notes, tickets, in_graph, branches };
        for (ticket, message) in std::mem::take(&mut self.messages.posted) {
            let (lane, message) = self.prepare(message, in_graph)?;
            launching.by_lane[lane].push(message);
            launching.tickets[lane].get_or_insert((ticket, ticket)).1 = ticket;
        }
        for (notes, messages) in launching.notes.iter_mut().zip(&launching.by_lane) {
            if messages.len() > MAX_MESSAGES {
                *notes = Some(self.pool.take(
                    self.state.gpu,
                    messages.len() * size_of::<Note>(),
                    in_graph,
                )?);
            }
        }
        let mut all = Vec::new();
        for index in launching.lanes() {
            let (lane, messages) = (&self.messages.lanes[index], &launching.by_lane[index]);
            lane.await_launch(self.messages.handed[lane.index]);
            gpu_rank
                .queue
                .enqueue(current, Traffic::Messages, |stream| lane.fork.record(current, stream))?;
            lane.fork.precede(current, lane.stream.get())?;
            let mut groups = lane.begin(current, lane.posted_step(&launching), messages)?;
            launching.branches[index] = self.messages.branch_out(current, index, &mut groups)?;
            all.append(&mut groups);
        }
        // SAFETY: the lanes' threads have launched all that they had, and whoever posts a message vouches
        // for its buffer.
        let mut groups = unsafe { GroupQueue::new(all, in_graph, Subject::Transfer) };
        self.state.note_error(groups.advance(&self.state, current));
        Ok((launching, groups))
    }

    /// The lanes come back.
    pub fn end_posted(
        &self,
        gpu_rank: &mut GpuRank,
        current: &Current,
        (launching, groups): (Launching, GroupQueue),
    ) -> Result<()> {
        let mut outcome = groups.finish(&self.state, current);
        for index in launching.lanes() {
            let (lane, messages) = (&self.messages.lanes[index], &launching.by_lane[index]);
            for Branch { stream, event } in
                &self.messages.branches[index][..launching.branches[index]]
            {
                event.record(current, stream.get())?;
                event.precede(current, lane.stream.get())?;
            }
            outcome = outcome.and(lane.end(current, lane.posted_step(&launching), messages));
            lane.join.record(current, lane.stream.get())?;
            gpu_rank
                .queue
                .enqueue(current, Traffic::Messages, |stream| lane.join.precede(current, stream))?;
        }
        outcome
    }

    /// The tickets of the started messages that have not been waited for.
    pub fn started(&self) -> Vec<u64> {
        self.messages.open.iter().map(|started| started.ticket).collect()
    }

    /// Makes the stream wait for a started message, and tells whether it has one with that ticket.
    pub fn complete(
        &mut self,
        gpu_rank: &mut GpuRank,
        current: &Current,
        ticket: u64,
    ) -> Result<bool> {
        let Some((lane, started)) = self.messages.find(ticket) else { return Ok(false) };
        if current.capture_id(gpu_rank.queue.stream())?.is_some() {
            return Err(invalid!("a capture cannot wait for a message that began before it"));
        }
        lane.await_launch(ticket);
        let queued = gpu_rank
            .queue
            .enqueue(current, Traffic::Messages, |stream| started.done.precede(current, stream));
        self.messages.open.retain(|other| other.ticket != ticket);
        queued.map(|()| true)
    }

    /// Whether the started message with this ticket has finished, if there is one.
    pub fn has_finished(&self, ticket: u64) -> Option<bool> {
        self.messages.find(ticket).map(|(lane, started)| lane.has_finished(started))
    }

    /// Lets the watchdog fail a started message whose peer has gone. It only sees a lane's first
    /// message, which may be from another peer.
    pub fn review_started(&self, ticket: u64) {
        let Some((lane, started)) = self.messages.find(ticket) else { return };
        let ((dead, left), peer) = (self.state.gone_ranks(), started.message.0.peer);
        if dead.contains(&peer) || left.contains(&peer) {
            self.state.awaited[lane.index].fetch_max(ticket, Relaxed);
        }
    }
}
