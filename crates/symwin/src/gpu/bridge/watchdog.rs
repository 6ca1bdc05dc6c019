//! NCCL's kernels wait for ever. So a thread follows a rank's steps, fails the communicator when one
//! cannot end, and then aborts NCCL.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use symwin_kernels::abi::{self, MAX_MESSAGES};
use symwin_kernels::bridge::{Note, TRACKS};

use super::reprieve::{LINGER, Reprieve};
use super::span::{CALLS, LANES, Span};
use crate::blame::unanimous;
use crate::gpu::traffic::Traffic;
use crate::job::{Subject, TICK, WARN_AFTER, dispute};
use crate::signature::Signature;
use crate::{Error, Result, lock};

/// Set in each word of a note, so that none is zero.
pub(super) const NOTED: u64 = 1 << 63;
/// An aborted kernel may hand its peers garbage, so they get this long to hear of the fault first.
const NOTICE: Duration = Duration::from_millis(200);
/// `ncclCommAbort` tells its kernels at once, but only returns when they have run.
const ABORTING: Duration = Duration::from_millis(100);
/// How long an error of NCCL waits for a better explanation.
const DOUBT: Duration = Duration::from_millis(800);

/// When this is dropped, the thread stays until the rank's queued calls have run.
pub(super) struct Watchdog {
    /// What is sent is how long to linger.
    thread: Option<(Sender<Duration>, JoinHandle<()>)>,
    span: Arc<Span>,
}

impl Watchdog {
    pub fn start(span: &Arc<Span>) -> Result<Self> {
        let (mut watch, (end, ended)) =
            (Watch { span: span.clone(), stalls: Default::default() }, mpsc::channel());
        let reprieve = Reprieve::new();
        let run = move || {
            let _reprieve = reprieve;
            let linger = loop {
                match ended.recv_timeout(TICK / 2) {
                    Err(RecvTimeoutError::Timeout) if watch.review() => {}
                    Err(RecvTimeoutError::Timeout) => break Duration::ZERO,
                    linger => break linger.unwrap_or(LINGER),
                }
            };
            let mut idle = Instant::now();
            while watch.review() && (watch.is_busy(&mut idle) || idle.elapsed() < linger) {
                std::thread::sleep(TICK / 5);
            }
            watch.abort();
        };
        let thread = std::thread::Builder::new().name("symwin-watchdog".into()).spawn(run);
        let thread = thread.map_err(|error| Error::os("starting a thread", error))?;
        Ok(Self { thread: Some((end, thread)), span: span.clone() })
    }

    /// Aborts NCCL once the rank's calls have run and `linger` has passed. Gives the thread.
    pub fn end(&mut self, linger: Duration) -> Option<JoinHandle<()>> {
        let (end, thread) = self.thread.take()?;
        if self.span.job.origin.forked() {
            // The thread does not exist here, and may have held the channel's lock at the fork.
            std::mem::forget((end, thread));
            return None;
        }
        let _ = end.send(linger);
        Some(thread)
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.end(LINGER);
    }
}

/// A step that has been seen under way.
struct Stall {
    number: u64,
    begun: Instant,
    /// From when it has held something up.
    since: Instant,
    warned: bool,
    /// The notes of its messages at the last look, and the next look.
    notes: Vec<Note>,
    look: Option<JoinHandle<Result<Vec<Note>>>>,
    /// The looks that have ended since NCCL gave an error.
    looks_in_trouble: usize,
}

struct Watch {
    span: Arc<Span>,
    stalls: [Option<Stall>; TRACKS],
}

impl Span {
    /// Fails the communicator if a kernel has found that ranks disagree.
    #[inline]
    pub fn collect_verdict(&self) -> Result<()> {
        match self.progress().reason.load(Acquire) {
            0 => Ok(()),
            reason => Err(self.job.check().err().unwrap_or_else(|| self.verdict(reason))),
        }
    }

    #[cold]
    fn verdict(&self, reason: u64) -> Error {
        let progress = self.progress();
        if reason == abi::DISPUTE {
            let Note { expected, landed, peer, .. } = &progress.disputed;
            let [expected, landed, peer] = [expected, landed, peer].map(|word| word.load(Relaxed));
            return self.dispute(Note { sent: 0, expected, landed, peer });
        }
        let calls = progress.heads[..self.job.whole_size()].iter().map(|[packed, root]| {
            let (packed, root) = (packed.load(Relaxed), root.load(Relaxed) as usize);
            let with_root = |signature| Signature { root, ..signature }.to_string();
            Signature::unpack(packed).map_or_else(|| Signature::describe(packed), with_root)
        });
        let call = format!("call #{}", progress.tracks[CALLS].begun.load(Relaxed));
        let lost = || Error::Aborted(format!("{call} lost its way"));
        self.job.fail(unanimous(&call, calls.enumerate()).err().unwrap_or_else(lost))
    }

    fn dispute(&self, note: Note) -> Error {
        let sent = (note.peer as usize, note.landed & !NOTED);
        self.job.fail(dispute(sent, (self.job.name(self.job.rank), note.expected & !NOTED)))
    }

    /// Tells the other hosts of the last collective that the GPU has begun, graph replays included.
    pub fn publish_call(&self) {
        let track = &self.progress().tracks[CALLS];
        let (number, label) = (track.begun.load(Acquire), track.label.load(Relaxed));
        if let Some((world, signature)) = self.job.world.as_ref().zip(Signature::unpack(label)) {
            world.record_call(number, signature);
        }
    }

    /// The ranks that have died or are shunned, and then those that have only left.
    pub fn absentees(&self) -> (Vec<usize>, Vec<usize>) {
        let (mut dead, left) = match &self.job.world {
            Some(world) => {
                let dead = world.dead();
                world.gone().into_iter().partition(|rank| dead.contains(rank))
            }
            None => (
                self.job.gone().iter().filter(|&r| !self.job.board.left().contains(r)).collect(),
                Vec::new(),
            ),
        };
        dead.extend(lock(&self.shunned).iter().filter(|rank| !left.contains(rank)));
        dead.sort_unstable();
        dead.dedup();
        (dead, left)
    }

    fn read_notes(&self, track: usize, count: usize) -> Result<Vec<Note>> {
        let (current, mut notes) =
            (self.gpu.enter_beside_captures()?, vec![Note::default(); count]);
        let (to, bytes) = (notes.as_mut_ptr() as u64, size_of_val(&notes[..]));
        // SAFETY: a track has room for that many, and the copy is waited for.
        unsafe { current.copy(self.note(track, 0), to, bytes, self.side.get()) }?;
        current.drain(self.side.get()).map(|()| notes)
    }
}

impl Watch {
    /// Whether all is still well.
    fn review(&mut self) -> bool {
        let span = self.span.clone();
        span.publish_call();
        if span.collect_verdict().and_then(|()| span.job.check()).is_err() {
            return false;
        }
        if let Some(error) = (0..TRACKS).find_map(|track| self.review_track(track).err()) {
            span.job.fail(error);
        } else if let Some((error, _)) = span.trouble.get().filter(|it| self.has_no_excuse(it.1)) {
            let (dead, left) = span.absentees();
            // What a rank sent before it left may still be coming, but NCCL has failed by now.
            let leaving = span.job.world.iter().flat_map(|world| world.absent()).collect();
            match [dead, left, leaving].into_iter().find(|ranks| !ranks.is_empty()) {
                Some(ranks) => span.job.fail(Subject::Apart("NCCL").lost_ranks(&span.job, ranks)),
                None => span.job.give_up(error.clone()),
            };
        }
        span.job.check().is_ok()
    }

    /// Whether an error that NCCL gave at `since` must stand for itself. A message that is longer
    /// than its receive causes one, and takes up to three looks to find.
    fn has_no_excuse(&self, since: Instant) -> bool {
        let has_looked = self.stalls[1..].iter().flatten().all(|it| it.looks_in_trouble >= 3);
        since.elapsed() >= if has_looked { DOUBT } else { 10 * DOUBT }
    }

    fn review_track(&mut self, index: usize) -> Result<()> {
        let (span, job) = (&self.span, &*self.span.job);
        let track = &span.progress().tracks[index];
        let (number, label) = (track.begun.load(Acquire), track.label.load(Relaxed));
        let is_over = || track.ended.load(Acquire) == number || track.begun.load(Acquire) != number;
        let fresh = Stall {
            number,
            begun: Instant::now(),
            since: Instant::now(),
            warned: false,
            notes: Vec::new(),
            look: None,
            looks_in_trouble: 0,
        };
        let stall = match &mut self.stalls[index] {
            Some(stall) if stall.number == number && !is_over() => stall,
            other => {
                *other = (!is_over()).then_some(fresh);
                return Ok(());
            }
        };
        let comm = if index == CALLS { CALLS } else { 1 + (index - 1) % LANES };
        if let Some(comm) = span.comms[comm].try_lock().ok().as_deref_mut().and_then(Option::as_mut)
        {
            span.heed(comm.is_ready());
        }
        let (mut lost, left) = span.absentees();
        let (subject, missing) = if index == CALLS {
            // A rank may do its part and then leave.
            let calls = job
                .world
                .as_ref()
                .filter(|_| !left.is_empty())
                .and_then(|it| Some(it.survey()?.last_calls));
            let has_come = |&rank: &usize| {
                calls.as_ref().and_then(|calls| calls[rank]).is_some_and(|last| last.0 >= number)
            };
            lost.extend(left.into_iter().filter(|rank| !has_come(rank)));
            (Subject::Call(number, label), span.peers())
        } else {
            let missing = stall.look_at_messages(span, index)?;
            if label > span.awaited[comm - 1].load(Relaxed) && !Traffic::of(span.gpu).is_loading() {
                stall.since = Instant::now();
            }
            lost.extend(left);
            lost.retain(|rank| missing.contains(rank));
            (Subject::Transfer, missing)
        };
        let waited = stall.since.elapsed();
        lost.sort_unstable();
        if !lost.is_empty() && stall.begun.elapsed() >= 2 * TICK && !is_over() {
            return Err(subject.lost_ranks(job, lost));
        }
        if waited >= job.limits.timeout() && !is_over() {
            return Err(subject.timeout_for(Some(job), missing, job.limits.timeout()));
        }
        if waited >= WARN_AFTER && !std::mem::replace(&mut stall.warned, true) {
            subject.warn_of(Some(job), missing, waited);
        }
        Ok(())
    }

    /// Whether a call is queued. If so, `idle` becomes now.
    fn is_busy(&self, idle: &mut Instant) -> bool {
        let current = self.span.gpu.enter_beside_captures();
        let is_busy = current.and_then(|it| self.span.lane.last_call.is_reached(&it)) == Ok(false);
        *idle = if is_busy { Instant::now() } else { *idle };
        is_busy
    }

    /// Each communicator gets a thread, since freeing one may wait for the kernels of another.
    fn abort(&self) {
        let (span, progress) = (&self.span, self.span.progress());
        progress.failed.store(1, SeqCst);
        if span.job.check().is_err() {
            std::thread::sleep(NOTICE);
        }
        let start = |comm: symwin_hal::gpu::nccl::Communicator| {
            let gpu = span.gpu;
            let abort = move || gpu.enter_beside_captures().and_then(|it| comm.abort(&it));
            std::thread::Builder::new().name("symwin-abort".into()).spawn(abort).ok()
        };
        let comms = span.comms.iter().filter_map(|comm| lock(comm).take());
        let threads: Vec<_> = comms.filter_map(start).collect();
        let await_threads = |most: Duration| {
            let since = Instant::now();
            while !threads.iter().all(JoinHandle::is_finished) && since.elapsed() < most {
                std::thread::sleep(Duration::from_millis(1));
            }
        };
        await_threads(ABORTING);
        progress.released.store(1, Release);
        // NCCL frees nothing while a graph has one of its kernels, which may be for ever.
        await_threads(Duration::from_secs(if span.was_captured.load(Relaxed) { 1 } else { 10 }));
    }
}

impl Stall {
    /// The peers that the messages of a track wait for. A receive that differs from its send may
    /// never end, so this also compares the signatures that have landed.
    fn look_at_messages(&mut self, span: &Arc<Span>, index: usize) -> Result<Vec<usize>> {
        let track = &span.progress().tracks[index];
        let count = (track.count.load(Relaxed) as usize).min(MAX_MESSAGES);
        if let Some(look) = self.look.take_if(|look| look.is_finished()) {
            let notes = look.join().unwrap_or(Ok(Vec::new()))?;
            let wrong = notes.iter().find(|note| ![0, note.expected].contains(&note.landed));
            // A copy may catch a word half written, but not twice.
            if let Some(&note) = wrong.filter(|_| notes == self.notes) {
                return Err(span.dispute(note));
            }
            self.notes = notes;
            self.looks_in_trouble += usize::from(span.trouble.get().is_some());
        }
        if self.look.is_none() {
            // The driver may hold up a copy, and must not hold up this thread.
            let span = span.clone();
            self.look =
                std::thread::Builder::new().spawn(move || span.read_notes(index, count)).ok();
        }
        let silent = self.notes.iter().filter(|note| note.landed != note.expected);
        let mut peers: Vec<_> = silent.map(|note| note.peer as usize).collect();
        if peers.is_empty() {
            peers.extend(track.peers[..count].iter().map(|peer| peer.load(Relaxed) as usize));
        }
        peers.sort_unstable();
        peers.dedup();
        Ok(peers)
    }
}
