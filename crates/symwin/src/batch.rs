//! Calls that progress together.

use std::time::{Duration, Instant};

use smallvec::SmallVec;
use symwin_kernels::abi::MAX_MESSAGES;

use crate::job::{RESPITE, TICK};
use crate::signature::{Kind, Signature};
use crate::{Call, Comm, Device, Error, Result, invalid};

/// Calls that progress together, so that a ring or an exchange cannot deadlock in any order.
///
/// A batch may span communicators, and several ranks of one. Each rank's collectives still run in
/// their order, and must match the other ranks'. No call may use what another of the batch writes,
/// unless both are collectives of the same communicator.
///
/// ```
/// use symwin::{Batch, Call, Comm, Config, Device};
///
/// // One thread drives a ring of three ranks.
/// let mut ranks = Comm::local(3, &Config::new().device(Device::Cpu))?;
/// let (sent, mut received) = ([[10], [11], [12]], [[0]; 3]);
/// let mut batch = Batch::new();
/// for (r, (comm, inbox)) in ranks.iter_mut().zip(&mut received).enumerate() {
///     batch.add(comm, [Call::recv(inbox, (r + 2) % 3), Call::send(&sent[r], (r + 1) % 3)])?;
/// }
/// batch.run()?;
/// assert_eq!(received, [[12], [10], [11]]);
/// # Ok::<(), symwin::Error>(())
/// ```
#[derive(Debug, Default)]
#[must_use = "a batch does nothing until it is run"]
pub struct Batch<'a> {
    parts: Vec<Part<'a>>,
}

#[derive(Debug)]
struct Part<'a> {
    comm: &'a mut Comm,
    calls: Vec<Checked<'a>>,
}

type Checked<'a> = (Call<'a>, Signature);

impl Comm {
    /// Runs calls of this communicator as a [`Batch`].
    pub fn batch<'a>(&'a mut self, calls: impl IntoIterator<Item = Call<'a>>) -> Result<()> {
        // An exchange stays on the stack: an allocation would show in its time.
        let mut checked = SmallVec::<[_; 4]>::new();
        for call in calls {
            checked.push((call, Signature::of(Kind::Barrier)));
        }
        check(self, &mut checked)?;
        run(self, &mut checked)
    }
}

impl<'a> Batch<'a> {
    /// An empty batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a communicator's calls. If one has a bad argument, none is added.
    pub fn add(
        &mut self,
        comm: &'a mut Comm,
        calls: impl IntoIterator<Item = Call<'a>>,
    ) -> Result<()> {
        self.parts.push(Part::new(comm, calls)?);
        Ok(())
    }

    /// How long the batch is expected to take, from a model of the devices. Nothing is run.
    pub fn estimate(&self) -> Duration {
        let job =
            |id| self.parts.iter().filter(|part| part.comm.job.id == id).map(Part::estimate).max();
        let mut ids: Vec<_> = self.parts.iter().map(|part| part.comm.job.id).collect();
        ids.sort_unstable();
        ids.dedup();
        ids.into_iter().filter_map(job).sum()
    }

    /// Makes the calls. On the CPU they have finished when it returns; on a GPU they are queued.
    pub fn run(mut self) -> Result<()> {
        if self.parts.len() < 2 {
            return self.parts.pop().map_or(Ok(()), Part::run);
        }
        let (cpu, mut gpu): (Vec<_>, _) =
            self.parts.into_iter().partition(|part| part.comm.device() == Device::Cpu);
        // Every process takes the communicators in the same order, since they may share a stream.
        gpu.sort_by_key(|part| part.comm.job.id);
        let queued = gpu
            .chunk_by_mut(|a, b| a.comm.job.id == b.comm.job.id)
            .try_for_each(run_ranks_of_one_job);
        queued.and_then(|()| side_by_side(cpu))
    }
}

/// Each rank's kernels go on a stream of its own, between a fork from the caller's and a join.
fn run_ranks_of_one_job(parts: &mut [Part<'_>]) -> Result<()> {
    let forked = parts.iter_mut().try_for_each(|part| part.comm.engine.fork());
    let take = |part: &mut Part<'_>| {
        Part { comm: part.comm, calls: std::mem::take(&mut part.calls) }.run()
    };
    // A rank's first use of a kernel waits for its earlier ones, which need the other ranks', so
    // the ranks take turns call by call.
    let messages = |part: &mut Part<'_>| {
        let calls =
            part.calls.extract_if(.., |(_, signature)| signature.kind == Kind::Message).collect();
        take(&mut Part { comm: part.comm, calls })
    };
    let mut outcome = forked.and_then(|()| parts.iter_mut().try_for_each(messages));
    while outcome.is_ok() && parts.iter().any(|part| !part.calls.is_empty()) {
        let mut waiting = parts.iter_mut().filter(|part| !part.calls.is_empty());
        outcome = waiting.try_for_each(|part| part.comm.call(part.calls.remove(0).0));
    }
    parts.iter_mut().map(|part| part.comm.engine.join()).fold(outcome, Result::and)
}

/// Calls on the CPU wait, so each communicator gets a thread.
fn side_by_side(parts: Vec<Part<'_>>) -> Result<()> {
    let jobs: Vec<_> = parts.iter().map(|part| part.comm.job.clone()).collect();
    let abort = |error: Error| jobs.iter().for_each(|job| drop(job.fail(error.clone())));
    let mut running: Vec<_> = jobs.iter().map(Some).collect();
    let (done, results) = std::sync::mpsc::channel();
    std::thread::scope(|scope| {
        for (index, part) in parts.into_iter().enumerate() {
            let done = done.clone();
            if let Err(error) = std::thread::Builder::new()
                .spawn_scoped(scope, move || done.send((index, part.run())))
            {
                abort(Error::os("starting a thread", error));
            }
        }
        drop(done);
        let mut failure = None;
        loop {
            match results.recv_timeout(TICK) {
                Ok((index, result)) => {
                    running[index] = None;
                    failure = failure.or(result.err().map(|error| (error, Instant::now())));
                }
                Err(std::sync::mpsc::RecvTimeoutError::Disconnected) => {
                    return failure.map_or(Ok(()), |(error, _)| Err(error));
                }
                // Signals only reach the caller's thread.
                Err(_) if jobs.iter().any(|job| job.limits.interrupted()) => {
                    abort(Error::Aborted("a batch was interrupted".into()))
                }
                // The peers that the other calls wait for may have met the same fault, and given up.
                Err(_) => {
                    if let Some((cause, since)) = &failure
                        && since.elapsed() >= RESPITE
                    {
                        let reason = format!("another call of its batch failed: {cause}");
                        for job in running.iter().flatten() {
                            job.fail(Error::Aborted(reason.clone()));
                        }
                    }
                }
            }
        }
    })
}

impl<'a> Part<'a> {
    fn new(comm: &'a mut Comm, calls: impl IntoIterator<Item = Call<'a>>) -> Result<Self> {
        let mut calls: Vec<_> =
            calls.into_iter().map(|call| (call, Signature::of(Kind::Barrier))).collect();
        check(comm, &mut calls)?;
        Ok(Self { comm, calls })
    }

    fn estimate(&self) -> Duration {
        let topology = self.comm.engine.topology();
        let bytes = |view: &crate::View<'_>| view.bytes();
        let (messages, collectives): (Vec<_>, Vec<_>) =
            self.calls.iter().partition(|(_, s)| s.kind == Kind::Message);
        let traffic = |calls: &[&(Call<'_>, Signature)]| {
            let (sent, received) = calls.iter().fold((0, 0), |(s, r), (call, _)| {
                (s + bytes(&call.input), r + bytes(&call.output))
            });
            sent.max(received)
        };
        let collective = |call: &(Call<'_>, Signature)| match call.1.kind {
            Kind::UnevenAllToAll => topology.time(2, traffic(&[call])),
            _ => topology.estimate(call.1),
        };
        let transfers =
            if messages.is_empty() { Duration::ZERO } else { topology.time(1, traffic(&messages)) };
        transfers + collectives.into_iter().map(collective).sum()
    }

    fn run(mut self) -> Result<()> {
        self.comm.check().and_then(|()| run(self.comm, &mut self.calls))
    }
}

/// Refuses a batch with a bad call, and fills in the signatures.
fn check(comm: &mut Comm, calls: &mut [Checked<'_>]) -> Result<()> {
    for (call, signature) in &mut *calls {
        (*signature, _) = call.validate(comm)?;
    }
    let is_message = |call: &Call<'_>| call.kind == Kind::Message;
    comm.engine.check_room(calls.iter().filter(|(call, _)| is_message(call)).count())?;
    for (i, (writer, _)) in calls.iter().enumerate() {
        if writer.output.is_empty() || writer.kind == Kind::Broadcast && writer.peer == comm.rank()
        {
            continue;
        }
        let uses = |other: &Call<'_>| {
            writer.output.may_overlap(&other.input) || writer.output.may_overlap(&other.output)
        };
        let clashes = |j: usize| {
            j != i && (is_message(writer) || is_message(&calls[j].0)) && uses(&calls[j].0)
        };
        if let Some(j) = (0..calls.len()).find(|&j| clashes(j)) {
            return Err(invalid!(
                "call {i} of the batch writes memory that call {j} uses, and they progress together"
            ));
        }
    }
    comm.check()
}

/// An exchange of short messages needs no list of what is under way: its sends go, and then its
/// receives come. The first call that cannot be done at once leaves the rest to [`run_in_full`].
#[inline]
fn run(comm: &mut Comm, calls: &mut [Checked<'_>]) -> Result<()> {
    let mut passed = [0; 2];
    if calls.iter().any(|(call, _)| call.kind != Kind::Message) {
        return run_in_full(comm, calls, passed);
    }
    for sends in [true, false] {
        for (index, (call, signature)) in calls.iter().enumerate() {
            if call.sends == sends && !comm.pass(call, *signature)? {
                return run_in_full(comm, calls, passed);
            }
            passed[usize::from(sends)] = index + 1;
        }
    }
    Ok(())
}

/// Starts the messages, runs the collectives while they progress, and completes the messages.
/// The receives and the sends before the indices in `passed` are done.
fn run_in_full(comm: &mut Comm, calls: &mut [Checked<'_>], passed: [usize; 2]) -> Result<()> {
    let is_done = |index, call: &Call<'_>| index < passed[usize::from(call.sends)];
    let has_begun = calls.iter().enumerate().any(|(index, (call, _))| is_done(index, call));
    let mut tickets = 0..0;
    let mut start = || {
        for (index, (call, signature)) in calls.iter().enumerate() {
            if call.kind != Kind::Message || is_done(index, call) {
                continue;
            }
            // SAFETY: the buffers are borrowed until `run` returns, and by then every message is
            // complete or the communicator has failed.
            let ticket = unsafe { comm.post(call, *signature) }?;
            tickets = if tickets.is_empty() { ticket } else { tickets.start }..ticket + 1;
        }
        let mut collectives = calls.iter_mut().filter(|(call, _)| call.kind != Kind::Message);
        collectives.try_for_each(|(call, _)| comm.make(call))
    };
    match start() {
        Err(error) if has_begun || !tickets.is_empty() => Err(comm.fail(error)),
        outcome => outcome.and_then(|()| tickets.try_for_each(|ticket| comm.complete(ticket))),
    }
}

#[inline]
pub(crate) fn check_room(under_way: usize, more: usize) -> Result<()> {
    if under_way + more > MAX_MESSAGES {
        return Err(invalid!(
            "{} sends and receives would be under way at once, and the limit is {MAX_MESSAGES}",
            under_way + more
        ));
    }
    Ok(())
}
