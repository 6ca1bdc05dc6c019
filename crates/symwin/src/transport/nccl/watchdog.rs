//! NCCL's kernels wait for ever. So a thread follows a rank's steps, fails the communicator when one
//! cannot end, and then aborts NCCL.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::mpsc::RecvTimeoutError;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use symwin_kernels::abi::{self, MAX_MESSAGES};
use symwin_kernels::network::{Note, TRACKS};

use super::exit::{LINGER, exit_guard};
use super::link::Link;
use super::lockout::Lockout;
use super::state::{CALLS, LANES, NcclState};
use crate::base::{Error, Result, ServiceThread, spawn};
use crate::control::{Deadline, Subject, TICK, dispute};
use crate::gpu::{GpuContext, PATIENCE};
use crate::plan::Signature;

/// Set in each word of a note, so that none is zero.
pub(super) const NOTED: u64 = 1 << 63;
/// An aborted kernel may hand its peers garbage, so they get this long to hear of the fault first.
const NOTICE: Duration = Duration::from_millis(200);
/// `ncclCommAbort` tells its kernels at once, but only returns when they have run.
const ABORTING: Duration = Duration::from_millis(100);
/// How long an error of NCCL waits for a better explanation.
const DOUBT: Duration = Duration::from_millis(800);

/// Starts the thread. It is sent how long to linger, or lingers for [`LINGER`] when it is dropped. It
/// aborts NCCL once the rank's calls have run and that time has passed, or after a fault.
pub(super) fn start_watchdog(state: &Arc<NcclState>) -> Result<ServiceThread<Duration>> {
    let (state, exit_guard) = (state.clone(), exit_guard());
    ServiceThread::start("watchdog", move |ended| {
        let (mut watchdog, _exit_guard) = (
            Watchdog { state: &state, steps: Default::default(), lockout: Lockout::default() },
            exit_guard,
        );
        let linger = loop {
            match ended.recv_timeout(TICK / 2) {
                Err(RecvTimeoutError::Timeout) if watchdog.review() => {}
                Err(RecvTimeoutError::Timeout) => break Duration::ZERO,
                linger => break linger.unwrap_or(LINGER),
            }
        };
        let mut idle = Instant::now();
        while watchdog.review() && (watchdog.is_busy(&mut idle) || idle.elapsed() < linger) {
            std::thread::sleep(TICK / 5);
        }
        watchdog.abort();
    })
}

/// A step that has been seen under way.
struct OpenStep<'a> {
    number: u64,
    begun: Instant,
    /// From when it has held something up.
    deadline: Deadline<'a>,
    /// The notes of its messages at the last look, and the next look.
    notes: Vec<Note>,
    look: Option<JoinHandle<Result<Vec<Note>>>>,
    /// The looks that have ended since NCCL gave an error.
    looks_after_error: usize,
    /// The peers that its messages wait for on the GPU, or are connecting to.
    engaged: Vec<usize>,
}

struct Watchdog<'a> {
    state: &'a Arc<NcclState>,
    steps: [Option<OpenStep<'a>>; TRACKS],
    lockout: Lockout,
}

impl NcclState {
    /// Fails the communicator if a kernel has found that ranks disagree.
    #[inline]
    pub fn collect_disagreement(&self) -> Result<()> {
        match self.progress().reason.load(Acquire) {
            0 => Ok(()),
            reason => Err(self.group.check().err().unwrap_or_else(|| self.disagreement(reason))),
        }
    }

    #[cold]
    fn disagreement(&self, reason: u64) -> Error {
        let progress = self.progress();
        if reason == abi::DISPUTE {
            let Note { expected, landed, peer, .. } = &progress.disputed;
            let [expected, landed, peer] = [expected, landed, peer].map(|word| word.load(Relaxed));
            return self.dispute(Note { sent: 0, expected, landed, peer });
        }
        let signatures =
            progress.signatures[..self.group.world_size()].iter().map(|word| word.load(Relaxed));
        self.group.mismatch(progress.tracks[CALLS].begun.load(Relaxed), signatures)
    }

    fn dispute(&self, note: Note) -> Error {
        let sent = (note.peer as usize, note.landed & !NOTED);
        self.group.fail(dispute(sent, (self.group.own_rank(), note.expected & !NOTED)))
    }

    /// Tells the other hosts of the last collective that the GPU has begun, graph replays included.
    pub fn publish_call(&self) {
        let track = &self.progress().tracks[CALLS];
        let (number, label) = (track.begun.load(Acquire), track.label.load(Relaxed));
        if let Some((membership, signature)) =
            self.group.membership.as_ref().zip(Signature::unpack(label))
        {
            membership.record_call(number, signature);
        }
    }

    /// The ranks that have died or are excluded, and then those that have only left.
    pub fn gone_ranks(&self) -> (Vec<usize>, Vec<usize>) {
        let (mut dead, left) = match &self.group.membership {
            Some(membership) => {
                let dead = membership.dead();
                membership.gone().into_iter().partition(|rank| dead.contains(rank))
            }
            None => (
                self.group
                    .gone()
                    .iter()
                    .filter(|&r| !self.group.status.left().contains(r))
                    .collect(),
                Vec::new(),
            ),
        };
        dead.extend(self.shunned.lock().iter().filter(|rank| !left.contains(rank)));
        dead.sort_unstable();
        dead.dedup();
        (dead, left)
    }

    fn read_notes(&self, from: u64, count: usize) -> Result<Vec<Note>> {
        let (current, mut notes) =
            (self.gpu.enter_beside_captures()?, vec![Note::default(); count]);
        let (to, bytes) = (notes.as_mut_ptr() as u64, size_of_val(&notes[..]));
        // SAFETY: the destination has room for that many, and the copy is waited for.
        unsafe { current.copy(from, to, bytes, self.side.get()) }?;
        current.drain(self.side.get()).map(|()| notes)
    }
}

impl Watchdog<'_> {
    /// Whether all is still well.
    fn review(&mut self) -> bool {
        let state = self.state;
        state.publish_call();
        if state.collect_disagreement().and_then(|()| state.group.check()).is_err() {
            return false;
        }
        let reviewed = (0..TRACKS).try_for_each(|track| self.review_track(track));
        if let Err(error) = reviewed.and_then(|()| self.review_driver()) {
            state.group.fail(error);
        } else if let Some((error, _)) =
            state.first_error.get().filter(|it| self.is_first_cause(it.1))
        {
            let (dead, left) = state.gone_ranks();
            // What a rank sent before it left may still be coming, but NCCL has failed by now.
            let leaving =
                state.group.membership.iter().flat_map(|membership| membership.absent()).collect();
            match [dead, left, leaving].into_iter().find(|ranks| !ranks.is_empty()) {
                Some(ranks) => state.group.fail(Subject::Apart("NCCL").lost(&state.group, ranks)),
                None => state.group.give_up(error.clone()),
            };
        }
        let messages = self.steps[CALLS + 1..].iter().flatten();
        *state.message_wait.lock() =
            messages.map(|it| it.begun.elapsed()).max().unwrap_or_default();
        state.group.check().is_ok()
    }

    fn review_driver(&mut self) -> Result<()> {
        let old = self.steps.iter().flatten().filter(|step| step.begun.elapsed() >= PATIENCE);
        let peers = BTreeSet::from_iter(old.flat_map(|step| &step.engaged).copied());
        self.lockout.review(self.state, Vec::from_iter(peers))
    }

    /// Whether an error that NCCL gave at `since` must stand for itself. A message that is longer
    /// than its receive causes one, and takes up to three looks to find.
    fn is_first_cause(&self, since: Instant) -> bool {
        let has_looked = self.steps[1..].iter().flatten().all(|it| it.looks_after_error >= 3);
        since.elapsed() >= if has_looked { DOUBT } else { 10 * DOUBT }
    }

    fn review_track(&mut self, index: usize) -> Result<()> {
        let (state, group) = (self.state, &*self.state.group);
        let track = &state.progress().tracks[index];
        let (number, label) = (track.begun.load(Acquire), track.label.load(Relaxed));
        let is_over = || track.ended.load(Acquire) == number || track.begun.load(Acquire) != number;
        let fresh = OpenStep {
            number,
            begun: Instant::now(),
            deadline: Deadline::new(group, Subject::GPU),
            notes: Vec::new(),
            look: None,
            looks_after_error: 0,
            engaged: Vec::new(),
        };
        let step = match &mut self.steps[index] {
            Some(step) if step.number == number && !is_over() => step,
            other => {
                *other = (!is_over()).then_some(fresh);
                return Ok(());
            }
        };
        let lane = index.saturating_sub(1) % LANES;
        let links = if index == CALLS {
            vec![state.links.calls.clone()]
        } else {
            state.links.of_lane(lane)
        };
        for mut comm in links.iter().filter_map(|link| link.comm.try_lock()) {
            state.poll(&mut comm);
        }
        let (mut lost, left) = state.gone_ranks();
        let (subject, missing) = if index == CALLS {
            // A rank may do its part and then leave.
            let is_before =
                |&rank: &usize| group.membership.as_ref().is_some_and(|it| it.is_straggler(rank));
            lost.extend(left.into_iter().filter(is_before));
            // NCCL does not say whom it waits for.
            (Subject::Call(number, label), Vec::new())
        } else {
            let missing = step.look_at_messages(state, index)?;
            let absent = Vec::from_iter(links.iter().filter_map(|link| link.absent_peer()));
            step.engaged = missing.iter().copied().filter(|it| !absent.contains(it)).collect();
            // A load or a free waits for the message, although the program does not.
            if label > state.awaited[lane].load(Relaxed)
                && (step.engaged.is_empty() || !self.lockout.is_held())
                && !GpuContext::of(state.gpu).modules.is_loading()
            {
                step.deadline.restart();
            }
            lost.extend(left);
            lost.retain(|rank| missing.contains(rank));
            (Subject::Transfer, missing)
        };
        lost.sort_unstable();
        if !lost.is_empty() && step.begun.elapsed() >= 2 * TICK && !is_over() {
            return Err(subject.lost(group, lost));
        }
        if is_over() {
            return Ok(());
        }
        step.deadline.subject = subject;
        step.deadline.check_time(missing)
    }

    /// Whether a call is queued. If so, `idle` becomes now.
    fn is_busy(&self, idle: &mut Instant) -> bool {
        let current = self.state.gpu.enter_beside_captures();
        let is_busy = current.and_then(|it| self.state.timeline.is_idle(&it)) == Ok(false);
        *idle = if is_busy { Instant::now() } else { *idle };
        is_busy
    }

    /// Each communicator gets a thread, since freeing one may wait for the kernels of another, and
    /// so may the thread that is making one.
    fn abort(&self) {
        let (state, progress) = (&self.state, self.state.progress());
        progress.failed.store(1, SeqCst);
        *state.message_wait.lock() = Duration::ZERO;
        if state.group.check().is_err() {
            std::thread::sleep(NOTICE);
        }
        let start = |link: Arc<Link>| {
            let gpu = state.gpu;
            let abort = move || {
                let comm = link.comm.lock().take();
                comm.map(|comm| comm.abort(&gpu.enter_beside_captures()?))
            };
            spawn("abort", abort).ok()
        };
        let threads: Vec<_> = state.links.all().filter_map(start).collect();
        let await_threads = |most| {
            let have_ended = || threads.iter().all(JoinHandle::is_finished);
            symwin_hal::poll_until(most, Duration::from_millis(1), have_ended);
        };
        await_threads(ABORTING);
        progress.released.store(1, Release);
        // NCCL frees nothing while a graph has one of its kernels, which may be for ever.
        await_threads(Duration::from_secs(if state.was_captured.load(Relaxed) { 1 } else { 10 }));
    }
}

impl OpenStep<'_> {
    /// The peers that the messages of a track wait for. A receive that differs from its send may
    /// never end, so this also compares the signatures that have landed.
    fn look_at_messages(&mut self, state: &Arc<NcclState>, index: usize) -> Result<Vec<usize>> {
        let track = &state.progress().tracks[index];
        let (notes, count) = (track.notes.load(Relaxed), track.count.load(Relaxed) as usize);
        if let Some(look) = self.look.take_if(|look| look.is_finished()) {
            let notes = look.join().unwrap_or(Ok(Vec::new()))?;
            let wrong = notes.iter().find(|note| ![0, note.expected].contains(&note.landed));
            // A copy may catch a word half written, but not twice.
            if let Some(&note) = wrong.filter(|_| notes == self.notes) {
                return Err(state.dispute(note));
            }
            self.notes = notes;
            self.looks_after_error += usize::from(state.first_error.get().is_some());
        }
        if self.look.is_none() {
            // The driver may hold up a copy, and must not hold up this thread.
            let state = state.clone();
            self.look = spawn("notes", move || state.read_notes(notes, count)).ok();
        }
        let silent = self.notes.iter().filter(|note| note.landed != note.expected);
        let mut peers: Vec<_> = silent.map(|note| note.peer as usize).collect();
        if peers.is_empty() {
            peers.extend(
                track.peers[..count.min(MAX_MESSAGES)]
                    .iter()
                    .map(|peer| peer.load(Relaxed) as usize),
            );
        }
        peers.sort_unstable();
        peers.dedup();
        Ok(peers)
    }
}
