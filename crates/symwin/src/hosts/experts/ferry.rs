//! The thread that carries one rank's steps on one slot to the other hosts, and takes in theirs.
//!
//! It acts on the signal that the rank leaves in its own port, so it serves a graph as it does a
//! call, and a call that only sends needs nothing more of its caller. A step goes as *parcels*, which
//! are active messages, and its signal is stored when the last has landed. A dispatch goes to one
//! rank of each site, and a combine to every rank. Each peer has a queue in each direction, so one
//! that stands still holds up no other.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::pin::{Pin, pin};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use symwin_msg::{Endpoint, Message, Worker};

use super::super::network::Loan;
use super::Sent;
use super::cargo::{Cargo, Quay};
use super::harbour::{keeper, site};
use crate::job::{Job, TICK};
use crate::moe::Step;
use crate::{Error, Result, lock};

/// Shorter runs are copied into parcels of this size. A longer one goes from where it lies.
const PARCEL_BYTES: usize = 256 << 10;
/// Set in the id of every active message of a ferry, above that of its slot.
const FERRY_BIT: u64 = 1 << 62;
/// The `total` of a parcel which says that its sender has masked its receiver.
const EXPULSION: u64 = u64::MAX;

/// The header of a parcel.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Label {
    /// How often the ferry has been restarted.
    epoch: u32,
    source: u32,
    signal: u64,
    /// Where it begins among the step's `total` bytes.
    offset: u64,
    total: u64,
}

/// What a ferry has of the network.
pub(super) struct Lines {
    pub worker: Worker,
    pub endpoints: BTreeMap<usize, Endpoint>,
    pub groups: Vec<Range<usize>>,
    /// The slot's.
    pub id: u64,
    pub sent: Sent,
}

pub(super) struct Ferry {
    job: Arc<Job>,
    run: Mutex<(Arc<Run>, Option<JoinHandle<()>>)>,
}

/// One life of the thread.
struct Run {
    job: Arc<Job>,
    quay: Arc<Quay>,
    /// They keep the worker alive, so they go when the communicator does.
    lines: Mutex<Option<Arc<Lines>>>,
    epoch: u32,
    stopped: AtomicBool,
    /// Each parcel that UCX reads straight into place holds a clone.
    landing: Arc<()>,
}

impl Ferry {
    pub fn start(job: &Arc<Job>, quay: &Arc<Quay>, lines: Lines) -> Result<Self> {
        let run = Mutex::new(Run::start(job, quay, Some(lines.into()), 0)?);
        Ok(Self { job: job.clone(), run })
    }

    pub fn wake(&self) {
        lock(&self.run).1.iter().for_each(|thread| thread.thread().unpark());
    }

    fn join(&self) -> Arc<Run> {
        let (run, thread) = &mut *lock(&self.run);
        run.stopped.store(true, Release);
        if let Some(thread) = thread.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
        run.clone()
    }

    /// A parcel that is landing ends by itself, at the latest when UCX gives its sender up.
    pub fn stop(&self) {
        let run = self.join();
        while Arc::strong_count(&run.landing) > 1 {
            thread::sleep(Duration::from_micros(200));
        }
        std::sync::atomic::fence(Acquire);
    }

    pub fn restart(&self) -> Result<()> {
        let old = self.join();
        let lines = lock(&old.lines).take();
        *lock(&self.run) = Run::start(&old.job, &old.quay, lines, old.epoch.wrapping_add(1))?;
        Ok(())
    }
}

impl Drop for Ferry {
    fn drop(&mut self) {
        match self.job.origin.forked() {
            // The thread does not exist here, and may have held any lock at the fork.
            true => std::mem::forget(self.run.get_mut().map(|(run, t)| (run.clone(), t.take()))),
            false => drop(self.join()),
        }
    }
}

struct Alarm {
    thread: Thread,
    rang: AtomicBool,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.rang.store(true, Release);
        self.thread.unpark();
    }
}

type Work<'a> = Pin<Box<dyn Future<Output = Result<()>> + 'a>>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Lane {
    To(usize),
    From(usize),
    Expulsion(usize),
}

impl Run {
    fn start(
        job: &Arc<Job>,
        quay: &Arc<Quay>,
        lines: Option<Arc<Lines>>,
        epoch: u32,
    ) -> Result<(Arc<Self>, Option<JoinHandle<()>>)> {
        let (job, quay, (stopped, landing)) = (job.clone(), quay.clone(), Default::default());
        let run = Arc::new(Self { job, quay, lines: Mutex::new(lines), epoch, stopped, landing });
        let own = run.clone();
        let thread = thread::Builder::new().name("symwin-ferry".into()).spawn(move || {
            let lines = lock(&own.lines).clone();
            lines.inspect(|lines| Voyage { run: &own, quay: &own.quay, lines }.sail());
            if !own.stopped.load(Relaxed) {
                lock(&own.lines).take();
            }
        });
        Ok((run, Some(thread.map_err(|error| Error::os("starting a thread", error))?)))
    }
}

#[derive(Clone, Copy)]
struct Voyage<'a> {
    run: &'a Run,
    quay: &'a Arc<Quay>,
    lines: &'a Lines,
}

impl<'a> Voyage<'a> {
    fn sail(self) {
        let (job, id) = (&self.run.job, FERRY_BIT | self.lines.id);
        let alarm = Arc::new(Alarm { thread: thread::current(), rang: true.into() });
        let waker = Waker::from(alarm.clone());
        let (context, mut claim) =
            (&mut Context::from_waker(&waker), pin!(self.lines.worker.am_claim(id)));
        let mut lanes = BTreeMap::<Lane, VecDeque<Work<'a>>>::new();
        let (mut last, mut told, mut busy) = (Step(0), BTreeSet::new(), Instant::now());
        while !(job.board.has_fault() || job.board.left().contains(job.rank)) {
            // After a stop comes one more round, since no call waits until a masked rank is told.
            let stops = self.run.stopped.load(Acquire);
            let mut moves = alarm.rang.swap(false, Acquire);
            let claims = moves;
            let mut queue = |lane, work| {
                lanes.entry(lane).or_default().push_back(work);
                moves = true;
            };
            while let Some(step) = self.step_after(last) {
                self.depart(step, &mut queue);
                last = step;
            }
            for peer in self.quay.far_ranks() {
                if self.quay.has_expelled(peer) && told.insert(peer) {
                    queue(Lane::Expulsion(peer), Box::pin(self.expel(peer)));
                }
            }
            while let Some(Poll::Ready(claimed)) = claims.then(|| claim.as_mut().poll(context)) {
                // The worker has closed.
                let Ok(message) = claimed.map(Message::for_good) else { return };
                claim.set(self.lines.worker.am_claim(id));
                let label = bytemuck::try_pod_read_unaligned::<Label>(message.envelope().header());
                if let Some(label) = label.ok().filter(|label| label.epoch == self.run.epoch) {
                    queue(Lane::From(label.source as usize), Box::pin(self.land(message, label)));
                }
            }
            if moves {
                lanes.retain(|_, works| self.advance(works, context));
                busy = Instant::now();
            }
            if stops {
                return;
            }
            self.rest(&mut busy);
        }
    }

    /// Tells whether any work is left.
    fn advance(self, works: &mut VecDeque<Work<'a>>, context: &mut Context<'_>) -> bool {
        while let Some(Poll::Ready(outcome)) = works.front_mut().map(|w| w.as_mut().poll(context)) {
            works.pop_front();
            match outcome {
                // A peer that has gone is found out, or masked, by whoever waits for it.
                Err(
                    error @ (Error::Closed(_) | Error::PeerLost { .. } | Error::Timeout { .. }),
                ) => {
                    symwin_hal::log!(DEBUG, "a step of dispatch or combine did not cross: {error}");
                }
                Err(error) => drop(self.run.job.fail(error)),
                Ok(()) => {}
            }
        }
        !works.is_empty()
    }

    /// A kernel cannot wake a thread, so for a GPU it looks often, and less so the longer it is idle.
    fn rest(self, busy: &mut Instant) {
        const SPIN_FOR: Duration = Duration::from_millis(1);
        if !self.quay.polls {
            return thread::park_timeout(4 * TICK);
        }
        if busy.elapsed() < SPIN_FOR {
            return thread::yield_now();
        }
        let (since, nap) = (Instant::now(), (busy.elapsed() / 16).min(2 * SPIN_FOR));
        thread::park_timeout(nap);
        if since.elapsed() < nap {
            *busy = Instant::now();
        }
    }

    /// The next of this rank's signals. A combine in parts skips steps.
    fn step_after(self, last: Step) -> Option<Step> {
        let me = self.quay.plan.rank;
        let load = |parity: usize| Step(self.quay.control(me).signals[parity][me].load(Acquire));
        // In this order, seeing the step after the next means seeing the next.
        let (later, next) = (load(last.parity()), load(1 - last.parity()));
        [next, later].into_iter().find(|step| step.is_after(last))
    }

    fn depart(self, step: Step, queue: &mut impl FnMut(Lane, Work<'a>)) {
        let plan = &self.quay.plan;
        if step.is_dispatch() {
            self.quay.place_returns();
        }
        for peer in self.quay.far_ranks() {
            let group = &self.lines.groups[self.lines.groups.partition_point(|g| g.end <= peer)];
            let site = if step.is_dispatch() { site(plan, group, peer) } else { peer..peer + 1 };
            if keeper(plan, (group, &site), plan.rank).0 == peer {
                queue(Lane::To(peer), Box::pin(self.carry(peer, site, step)));
            }
        }
    }

    fn label(self, signal: Step, total: u64) -> Label {
        let (epoch, source) = (self.run.epoch, self.quay.plan.rank as u32);
        Label { epoch, source, signal: signal.0, offset: 0, total }
    }

    async fn post<B: symwin_msg::Buffer>(self, peer: usize, bytes: B, label: Label) -> Result<B> {
        let id = FERRY_BIT | self.lines.id;
        self.lines.endpoints[&peer].am_send(bytes, id, bytemuck::bytes_of(&label)).await
    }

    async fn expel(self, peer: usize) -> Result<()> {
        self.post(peer, "", self.label(Step(0), EXPULSION)).await.map(drop)
    }

    /// Sends a step to `peer`, for the ranks of `site`. A rank that masks another goes on to
    /// overwrite what was for it, so with masking each parcel is a copy that is known to be whole.
    async fn carry(self, peer: usize, site: Range<usize>, step: Step) -> Result<()> {
        let (quay, mut parcel) = (self.quay, Vec::new());
        let Some((cargo, signal)) = quay.outgoing(&site, step) else { return self.refuse(peer) };
        let (mut label, mut offset) = (self.label(signal, cargo.bytes as u64), 0);
        loop {
            let first = cargo.within(offset..cargo.bytes).next().unwrap_or_default();
            let lends = first.len() >= PARCEL_BYTES && !quay.plan.settings.masking;
            let bytes = if lends { first.len() } else { PARCEL_BYTES.min(cargo.bytes - offset) };
            if !lends {
                pack(&cargo, offset..offset + bytes, &mut parcel);
            }
            if quay.has_parted_from(peer) {
                return Ok(());
            }
            self.lines.sent.fetch_add(bytes as u64, Relaxed);
            label.offset = offset as u64;
            if lends {
                // SAFETY: the quay keeps the run mapped, and no step overwrites it before this has left.
                self.post(peer, unsafe { Loan::new(first.start, bytes, quay.clone()) }, label)
                    .await?;
            } else {
                parcel = self.post(peer, parcel, label).await?;
            }
            offset += bytes;
            if offset == cargo.bytes {
                break;
            }
        }
        self.publish(site, quay.plan.rank, step);
        Ok(())
    }

    /// Puts a parcel in its place. With masking it is read aside first, since its sender may stand
    /// still in mid-transfer, be masked, and go on when the place is another's.
    async fn land(self, message: Message, label: Label) -> Result<()> {
        let (quay, plan, source) = (self.quay, &self.quay.plan, label.source as usize);
        if !self.lines.endpoints.contains_key(&source) {
            return Err(nonsense());
        }
        if label.total == EXPULSION {
            quay.roster(plan.rank).expelled[source].store(1, Release);
            self.run.job.board.ring(self.run.job.rank);
            return Ok(());
        }
        let (step, start) = (Step(label.signal), label.offset as usize);
        let part = start..start.saturating_add(message.envelope().nbytes());
        let site = site(plan, &plan.near, plan.rank);
        let site = if step.is_dispatch() { site } else { plan.rank..plan.rank + 1 };
        let fits = |cargo: &Cargo| cargo.bytes as u64 == label.total && part.end <= cargo.bytes;
        let Some(cargo) = quay.incoming(source, &site, step).filter(fits) else {
            return self.refuse(source);
        };
        match cargo.within(part.clone()).next() {
            Some(run) if run.len() == part.len() && !plan.settings.masking => {
                let keeper = (quay.clone(), self.run.landing.clone());
                // SAFETY: the quay keeps the run mapped, and nothing reads it before the signal.
                message.read_into(unsafe { Loan::new(run.start, run.len(), keeper) }).await?;
            }
            _ => {
                let parcel = message.read().await?;
                if quay.has_parted_from(source) {
                    return Ok(());
                }
                unpack(&cargo, start, &parcel);
            }
        }
        if part.end == cargo.bytes {
            self.publish(site, source, step);
        }
        Ok(())
    }

    /// Stores a signal of `source` in the ports or mirrors of `ranks`.
    fn publish(self, ranks: Range<usize>, source: usize, step: Step) {
        for rank in ranks {
            self.quay.control(rank).signals[step.parity()][source].store(step.0, Release);
        }
        self.run.job.board.ring(self.run.job.rank);
    }

    /// For a step whose numbers do not add up, which is as it should be once ranks have parted.
    fn refuse(self, peer: usize) -> Result<()> {
        if self.quay.has_parted_from(peer) { Ok(()) } else { Err(nonsense()) }
    }
}

fn nonsense() -> Error {
    Error::Aborted("a step of dispatch or combine between hosts fits no batch".into())
}

fn pack(cargo: &Cargo, part: Range<usize>, parcel: &mut Vec<u8>) {
    parcel.clear();
    parcel.reserve(part.len());
    for run in cargo.within(part) {
        let from = std::ptr::with_exposed_provenance(run.start);
        // SAFETY: a cargo's runs are mapped while its quay lives.
        parcel.extend_from_slice(unsafe { std::slice::from_raw_parts(from, run.len()) });
    }
}

fn unpack(cargo: &Cargo, start: usize, mut parcel: &[u8]) {
    for run in cargo.within(start..start + parcel.len()) {
        let (own, rest) = parcel.split_at(run.len());
        let to = std::ptr::with_exposed_provenance_mut::<u8>(run.start);
        // SAFETY: as in `pack`, and nothing reads the run before the signal.
        unsafe { to.copy_from_nonoverlapping(own.as_ptr(), own.len()) };
        parcel = rest;
    }
}
