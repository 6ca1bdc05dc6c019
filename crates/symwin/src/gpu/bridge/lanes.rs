//! Sends and receives through NCCL.
//!
//! NCCL runs the groups of a communicator one at a time. So messages to higher ranks have a *lane*,
//! a communicator with a stream, and those to lower ranks another: then a receive holds up neither
//! a send to the same peer nor a collective. A *flight* is one group on a lane: the messages of a
//! batch, or one that is started. Each message is its signature, and then its bytes.
//!
//! NCCL connects to a peer when both first need it, and until then takes no other group. So a
//! courier launches the started messages, and the caller does not wait for that.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::mpsc::{self, Sender};
use std::thread::JoinHandle;

use symwin_hal::gpu::nccl::Operation;
use symwin_hal::gpu::{Current, Event, OwnedStream};
use symwin_kernels::bridge::{Role, Step};

use super::Bridge;
use super::call::note_operation;
use super::pool::Block;
use super::span::{LANES, Span, with_output};
use super::watchdog::NOTED;
use crate::engine::Message;
use crate::gpu::Engine;
use crate::gpu::queue::Pause;
use crate::gpu::traffic::{self, Traffic};
use crate::job::Subject;
use crate::{Error, Result, Stream};

/// A message, with the contiguous copy of a strided buffer.
struct Parcel(Message, Option<Arc<Block>>);

struct Lane {
    span: Arc<Span>,
    index: usize,
    stream: OwnedStream,
    /// Around a flight that is not started.
    fork: Event,
    join: Event,
    /// The ticket of the last started message that is on the stream.
    launched: AtomicU64,
    traffic: Arc<traffic::Lane>,
}

struct Started {
    ticket: u64,
    lane: usize,
    parcel: Parcel,
    fork: Event,
    done: Event,
}

type Courier = (Sender<Arc<Started>>, JoinHandle<()>);

pub(super) struct Lanes {
    lanes: Vec<Arc<Lane>>,
    couriers: [Option<Courier>; LANES],
    /// For each lane, the last ticket that its courier was given.
    handed: [u64; LANES],
    /// Those that wait to be launched together, and the stream that they were posted on.
    posted: Vec<(u64, Message)>,
    stream: Option<Stream>,
    /// Started ones, until they are waited for or seen to be done.
    open: Vec<Arc<Started>>,
}

impl Lane {
    /// The first half of a flight, up to NCCL's group.
    fn depart(&self, current: &Current, step: Step, parcels: &[Parcel]) -> Result<()> {
        let (span, stream) = (&*self.span, self.stream.get());
        let word = |Parcel(message, _): &Parcel| {
            let (word, peer) = (message.signature.pack() | NOTED, message.peer as u64);
            if message.sends { [word, 0, peer] } else { [0, word, peer] }
        };
        span.write_notes(current, step, &parcels.iter().map(word).collect::<Vec<_>>(), stream)?;
        self.shuffle(current, parcels, true)?;
        let operations = operations(span, step.track as usize, parcels);
        // SAFETY: the lane's last flight has arrived, the stream is its own, and whoever posts a
        // message vouches for its buffer.
        unsafe { span.submit(current, 1 + self.index, &operations, stream) };
        Ok(())
    }

    /// The second half. It poisons what was to be received if anything has failed.
    fn arrive(&self, current: &Current, step: Step, parcels: &[Parcel]) -> Result<()> {
        let (span, stream) = (&*self.span, self.stream.get());
        // A started message may idle for ever, until somebody waits for it.
        let subject = if step.label == 0 { Subject::Transfer } else { Subject::Apart("send/recv") };
        let queued = span.await_ready(1 + self.index, subject);
        self.shuffle(current, parcels, false)?;
        let step = Step { note_count: parcels.len() as u32, is_last: 0, ..step };
        let received = parcels.iter().filter(|parcel| !parcel.0.sends);
        let mut ends: Vec<_> = received.map(|parcel| with_output(step, &parcel.0.view)).collect();
        let last = ends.pop().unwrap_or(step);
        for end in ends.into_iter().chain([Step { is_last: 1, ..last }]) {
            // SAFETY: whoever posts a message vouches for its buffer.
            unsafe { span.launch(current, Role::End, &end, stream) }?;
        }
        queued
    }

    /// Packs the strided sends, or unpacks the strided receives.
    fn shuffle(&self, current: &Current, parcels: &[Parcel], sends: bool) -> Result<()> {
        let (role, stream) = (if sends { Role::Pack } else { Role::Unpack }, self.stream.get());
        for Parcel(message, block) in parcels.iter().filter(|parcel| parcel.0.sends == sends) {
            if let Some(block) = block {
                // SAFETY: as above, and the block is as large as the buffer.
                unsafe { self.span.shuffle(current, role, block.beside(&message.view), stream) }?;
            }
        }
        Ok(())
    }

    fn carry(&self, started: &Started) -> Result<()> {
        let (current, stream) = (&self.span.gpu.enter_beside_captures()?, self.stream.get());
        let (step, parcels) =
            (self.span.step(1 + self.index, started.ticket), std::slice::from_ref(&started.parcel));
        started.fork.precede(current, stream)?;
        let arrived =
            self.depart(current, step, parcels).and_then(|()| self.arrive(current, step, parcels));
        self.traffic.last_call.record(current, stream)?;
        started.done.record(current, stream).and(arrived)
    }

    /// Waits until the courier has launched the message `ticket`, which somebody now waits for.
    fn await_launch(&self, ticket: u64) {
        self.span.awaited[self.index].fetch_max(ticket, Relaxed);
        let mut pause = Pause::new();
        while self.launched.load(Acquire) < ticket {
            pause.once(&self.span.job);
        }
    }
}

fn operations(span: &Span, track: usize, parcels: &[Parcel]) -> Vec<Operation> {
    let mut operations = Vec::new();
    for (index, Parcel(Message { view, peer, sends, .. }, block)) in parcels.iter().enumerate() {
        let data = block.as_ref().map_or(view.address as u64, |block| block.address());
        let (bytes, peer) = (view.bytes(), *peer);
        operations.push(note_operation(span.note(track, index), peer, *sends));
        operations.extend((bytes > 0).then_some(match sends {
            true => Operation::Send { from: data, bytes, peer },
            false => Operation::Recv { to: data, bytes, peer },
        }));
    }
    operations
}

impl Lanes {
    pub fn new(span: &Arc<Span>, current: &Current) -> Result<Self> {
        let lane = |index| {
            let traffic = traffic::Lane::new(current, span.job.id)?;
            Traffic::of(span.gpu).add(&traffic);
            let (stream, fork, join) =
                (OwnedStream::urgent(current)?, Event::new(current)?, Event::new(current)?);
            let (span, launched) = (span.clone(), AtomicU64::new(0));
            Ok(Arc::new(Lane { span, index, stream, fork, join, launched, traffic }))
        };
        let lanes = (0..LANES).map(lane).collect::<Result<_>>()?;
        let (couriers, handed, posted, stream, open) = Default::default();
        Ok(Self { lanes, couriers, handed, posted, stream, open })
    }

    /// Sends this rank a word. The first launch of NCCL's kernel for messages waits for the whole
    /// GPU, so it must not come while a collective waits for a rank that needs the message.
    pub fn rehearse(&self, current: &Current) -> Result<()> {
        let Lane { span, index, stream, .. } = &*self.lanes[0];
        let (note, me) = (span.note(1 + index, 0), span.job.name(span.job.rank));
        let operations = [true, false].map(|sends| note_operation(note, me, sends));
        // SAFETY: the lane is new, and the note is in the ledger.
        unsafe { span.submit(current, 1 + index, &operations, stream.get()) };
        span.await_ready(1 + index, Subject::Creation)
    }

    pub fn has_started(&self) -> bool {
        !self.open.is_empty()
    }

    /// Once NCCL has been aborted, waits until nothing touches a message's buffer.
    pub fn end(&mut self) {
        for (lane, courier) in self.lanes.iter().zip(&mut self.couriers) {
            if let Some((sender, thread)) = courier.take() {
                drop(sender);
                let _ = thread.join();
                let current = lane.span.gpu.enter_beside_captures();
                let _ = current.and_then(|current| current.drain(lane.stream.get()));
            }
        }
        self.posted.clear();
        self.open.clear();
    }

    fn hand_to_courier(&mut self, started: Arc<Started>) -> Result<()> {
        let (lane, courier) = (self.lanes[started.lane].clone(), &mut self.couriers[started.lane]);
        if courier.is_none() {
            let (sender, receiver) = mpsc::channel::<Arc<Started>>();
            let carry = move || {
                for started in receiver {
                    if let Err(error) = lane.carry(&started) {
                        let _ = lane.span.job.check().map(|()| lane.span.heed::<()>(Err(error)));
                    }
                    lane.launched.store(started.ticket, Release);
                }
            };
            let thread = std::thread::Builder::new().name("symwin-courier".into()).spawn(carry);
            *courier = Some((sender, thread.map_err(|e| Error::os("starting a thread", e))?));
        }
        self.handed[started.lane] = started.ticket;
        courier.iter().for_each(|(sender, _)| drop(sender.send(started.clone())));
        self.open.push(started);
        Ok(())
    }

    fn is_done(&self, current: &Current, started: &Started) -> bool {
        self.lanes[started.lane].launched.load(Acquire) >= started.ticket
            && started.done.is_reached(current) == Ok(true)
    }
}

impl Drop for Lanes {
    fn drop(&mut self) {
        if self.lanes.iter().any(|lane| lane.span.job.origin.forked()) {
            // The couriers do not exist here, and may have held their channels' locks at the fork.
            std::mem::forget(std::mem::take(&mut self.couriers));
        }
    }
}

/// These are the methods of [`crate::engine::Engine`], for the messages of `local` too. A message
/// that is `far` has its peer's number in the communicator.
impl Bridge {
    fn lane_of(&self, message: &Message) -> usize {
        usize::from((message.peer > self.span.job.name(self.span.job.rank)) != message.sends)
    }

    fn wrap(&mut self, message: Message, in_graph: bool) -> Result<Parcel> {
        let is_strided = !message.view.layout.is_contiguous() && !message.view.is_empty();
        let block =
            is_strided.then(|| self.pool.take(self.span.gpu, message.view.bytes(), in_graph));
        let parcel = Parcel(message, block.transpose()?);
        self.count(&operations(&self.span, 1, std::slice::from_ref(&parcel)));
        Ok(parcel)
    }

    fn open(&self, ticket: u64) -> Option<Arc<Started>> {
        self.lanes.open.iter().find(|started| started.ticket == ticket).cloned()
    }

    fn is_done(&self, started: &Started) -> bool {
        self.span.gpu.enter_beside_captures().is_ok_and(|it| self.lanes.is_done(&it, started))
    }

    fn forget_done(&mut self) {
        let mut open = std::mem::take(&mut self.lanes.open);
        open.retain(|started| !self.is_done(started));
        self.lanes.open = open;
    }

    pub fn check_room(&self, local: &Engine, more: usize) -> Result<()> {
        let open = self.lanes.open.iter().filter(|started| !self.is_done(started));
        local.check_room(self.lanes.posted.len() + open.count() + more)
    }

    pub fn post(&mut self, local: &mut Engine, message: Message, far: bool) -> Result<u64> {
        self.check_room(local, 1)?;
        if self.lanes.stream != local.queue.chosen() {
            self.flush(local)?;
        }
        self.lanes.stream = local.queue.chosen();
        if !far {
            return local.post(message);
        }
        let ticket = local.skip_ticket();
        self.lanes.posted.push((ticket, message));
        Ok(ticket)
    }

    pub fn release(&mut self, local: &mut Engine, ticket: u64) -> Result<()> {
        let current = &local.gpu.enter()?;
        if self.span.is_capturing(current, local.queue.stream())? {
            return local.release(ticket);
        }
        let Some((_, message)) = self.lanes.posted.pop_if(|posted| posted.0 == ticket) else {
            return local.release(ticket);
        };
        self.flush(local)?;
        self.forget_done();
        let (fork, done) = (Event::new(current)?, Event::new(current)?);
        local.queue.enqueue(current, |stream| fork.record(current, stream))?;
        let (lane, parcel) = (self.lane_of(&message), self.wrap(message, false)?);
        self.lanes.hand_to_courier(Arc::new(Started { ticket, lane, parcel, fork, done }))
    }

    /// Launches the posted messages on their stream. An error fails the communicator.
    #[inline]
    pub fn flush(&mut self, local: &mut Engine) -> Result<()> {
        if self.lanes.posted.is_empty() {
            return local.flush(&local.gpu.enter()?);
        }
        let chosen = local.queue.chosen();
        local.queue.set_stream(self.lanes.stream);
        let flown = self.fly(local);
        local.queue.set_stream(chosen);
        flown.map_err(|error| self.span.job.fail(error))
    }

    /// The lanes leave the stream, the group's messages run on it, and the lanes come back.
    fn fly(&mut self, local: &mut Engine) -> Result<()> {
        let (current, mut parcels) = (&local.gpu.enter()?, [const { Vec::new() }; LANES]);
        let in_graph = self.span.is_capturing(current, local.queue.stream())?;
        for (_, message) in std::mem::take(&mut self.lanes.posted) {
            parcels[self.lane_of(&message)].push(self.wrap(message, in_graph)?);
        }
        local.load_for_posted(current)?;
        let step = |lane: &Lane| self.span.step(1 + lane.index + LANES * usize::from(in_graph), 0);
        let flights = || self.lanes.lanes.iter().zip(&parcels).filter(|it| !it.1.is_empty());
        for (lane, parcels) in flights() {
            lane.await_launch(self.lanes.handed[lane.index]);
            local.queue.enqueue(current, |stream| lane.fork.record(current, stream))?;
            lane.fork.precede(current, lane.stream.get())?;
            lane.depart(current, step(lane), parcels)?;
            // NCCL adds to the graph from a thread of its own, and only one thread at a time may.
            if in_graph {
                let _ = self.span.await_ready(1 + lane.index, Subject::Transfer);
            }
        }
        let mut outcome = local.flush(current);
        for (lane, parcels) in flights() {
            outcome = outcome.and(lane.arrive(current, step(lane), parcels));
            lane.join.record(current, lane.stream.get())?;
            local.queue.enqueue(current, |stream| lane.join.precede(current, stream))?;
        }
        outcome
    }

    pub fn complete(&mut self, local: &mut Engine, ticket: u64) -> Result<()> {
        self.flush(local)?;
        let current = &local.gpu.enter()?;
        let Some(started) = self.open(ticket) else {
            if self.lanes.stream != local.queue.chosen() {
                local.queue.enqueue(current, |_| Ok(()))?;
            }
            return local.complete(ticket);
        };
        if current.capture_id(local.queue.stream())?.is_some() {
            return Err(crate::invalid!(
                "a capture cannot wait for a message that began before it"
            ));
        }
        self.lanes.lanes[started.lane].await_launch(ticket);
        self.lanes.open.retain(|other| other.ticket != ticket);
        local.queue.enqueue(current, |stream| started.done.precede(current, stream))
    }

    pub fn test(&mut self, local: &mut Engine, ticket: u64) -> Result<bool> {
        self.flush(local)?;
        let done = match self.open(ticket) {
            Some(started) => {
                let ((dead, left), peer) = (self.span.absentees(), started.parcel.0.peer);
                // The watchdog only sees the lane's first message, which may be from another peer.
                if dead.contains(&peer) || left.contains(&peer) {
                    self.span.awaited[started.lane].fetch_max(ticket, Relaxed);
                }
                self.is_done(&started)
            }
            None => local.test(ticket)?,
        };
        self.check().map(|()| done)
    }

    pub fn has_released(&self, local: &Engine, ticket: u64) -> bool {
        match self.open(ticket) {
            Some(started) => self.is_done(&started),
            None => self.lanes.posted.is_empty() && local.has_released(ticket),
        }
    }

    /// Makes the stream wait for every message.
    pub fn complete_all(&mut self, local: &mut Engine) -> Result<()> {
        self.flush(local)?;
        let tickets: Vec<_> = self.lanes.open.iter().map(|started| started.ticket).collect();
        tickets.into_iter().try_for_each(|ticket| self.complete(local, ticket))
    }
}
