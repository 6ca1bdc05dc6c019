//! Calls that progress together.

use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::call::{Call, Checked};
use super::comm::Comm;
use crate::base::{Device, Error, Result, invalid};
use crate::control::{GRACE_FOR_OTHERS, TICK};
use crate::plan::Kind;

/// Up to this many calls, comparing each with each is faster than sorting them.
const FEW_CALLS: usize = 4;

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
    calls: Vec<BatchedCall<'a>>,
}

type BatchedCall<'a> = (Call<'a>, Checked);

impl Comm {
    /// Runs calls of this communicator as a [`Batch`].
    pub fn batch<'a>(&'a mut self, calls: impl IntoIterator<Item = Call<'a>>) -> Result<()> {
        // An exchange stays on the stack: an allocation would show in its time.
        let mut checked = SmallVec::<[_; 4]>::new();
        for call in calls {
            checked.push((call, Checked::NONE));
        }
        check(self, &mut checked)?;
        run(self, &checked)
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

    /// For NCCL's ABI: like [`add`](Self::add) for calls that may overlap, in a batch that is not run.
    #[doc(hidden)]
    pub fn add_to_estimate(
        &mut self,
        comm: &'a mut Comm,
        calls: impl IntoIterator<Item = Call<'a>>,
    ) -> Result<()> {
        let mut calls: Vec<_> = calls.into_iter().map(|call| (call, Checked::NONE)).collect();
        calls
            .iter_mut()
            .try_for_each(|(call, checked)| call.validate(comm).map(|it| *checked = it))?;
        self.parts.push(Part { comm, calls });
        Ok(())
    }

    /// How long the batch is expected to take, from a model of the devices. Nothing is run.
    pub fn estimate(&self) -> Duration {
        let group = |id| {
            self.parts.iter().filter(|part| part.comm.group.id == id).map(Part::estimate).max()
        };
        let mut ids: Vec<_> = self.parts.iter().map(|part| part.comm.group.id).collect();
        ids.sort_unstable();
        ids.dedup();
        ids.into_iter().filter_map(group).sum()
    }

    /// Makes the calls. On the CPU they have finished when it returns; on a GPU they are queued.
    pub fn run(mut self) -> Result<()> {
        // Every process takes the communicators in the same order, since they may share a stream.
        self.parts.sort_by_key(|part| part.comm.group.id);
        self.run_in_order()
    }

    /// For NCCL's ABI: the same, with the GPUs' communicators in the order in which they were added.
    #[doc(hidden)]
    pub fn run_in_order(mut self) -> Result<()> {
        if self.parts.len() < 2 {
            return self.parts.pop().map_or(Ok(()), |mut part| part.run());
        }
        let (mut cpu, mut gpu): (Vec<_>, Vec<_>) =
            self.parts.into_iter().partition(|part| part.comm.device() == Device::Cpu);
        let ids = Vec::from_iter(gpu.iter().map(|part| part.comm.group.id));
        gpu.sort_by_key(|part| ids.iter().position(|&id| id == part.comm.group.id));
        run_on_gpus(&mut gpu)?;
        side_by_side(cpu.chunks_mut(1).collect(), |parts| parts[0].run())
    }
}

/// A call through NCCL may wait on the host for another GPU's, so then each GPU gets a thread.
fn run_on_gpus(parts: &mut [Part<'_>]) -> Result<()> {
    let same_job = |a: &Part<'_>, b: &Part<'_>| a.comm.group.id == b.comm.group.id;
    let gpu = |part: &Part<'_>| part.comm.device().ordinal();
    let needs_nccl = parts.iter().any(|part| part.comm.group.membership.is_some());
    if !needs_nccl || parts.iter().all(|part| gpu(part) == gpu(&parts[0])) {
        return parts.chunk_by_mut(same_job).try_for_each(|ranks| forked(ranks, take_turns));
    }
    parts.sort_by_key(gpu);
    forked(parts, |parts| {
        let lanes = parts.chunk_by_mut(|a, b| gpu(a) == gpu(b)).collect();
        side_by_side(lanes, |parts| parts.chunk_by_mut(same_job).try_for_each(take_turns))
    })
}

/// Each rank's kernels go on a stream of its own, between a fork from the caller's and a join.
fn forked(parts: &mut [Part<'_>], run: impl FnOnce(&mut [Part<'_>]) -> Result<()>) -> Result<()> {
    let forked = parts.iter_mut().try_for_each(|part| part.comm.backend.fork());
    let outcome = forked.and_then(|()| run(parts));
    parts.iter_mut().map(|part| part.comm.backend.join()).fold(outcome, Result::and)
}

/// A rank's first use of a kernel waits for its earlier ones, which need the other ranks'. So after
/// their messages the ranks take turns, call by call.
fn take_turns(parts: &mut [Part<'_>]) -> Result<()> {
    for Part { comm, calls } in &mut *parts {
        let messages: Vec<_> =
            calls.extract_if(.., |(call, _)| call.kind == Kind::Message).collect();
        run(comm, &messages)?;
    }
    for turn in 0..parts.iter().map(|part| part.calls.len()).max().unwrap_or(0) {
        for Part { comm, calls } in &mut *parts {
            run(comm, calls.get(turn..=turn).unwrap_or_default())?;
        }
    }
    Ok(())
}

/// Gives each of `lanes` a thread, for calls that wait on the host, as all on the CPU do.
fn side_by_side(
    lanes: Vec<&mut [Part<'_>]>,
    run: impl Fn(&mut [Part<'_>]) -> Result<()> + Sync,
) -> Result<()> {
    let groups_of = |lane: &[Part<'_>]| Vec::from_iter(lane.iter().map(|it| it.comm.group.clone()));
    let (groups, run) = (Vec::from_iter(lanes.iter().map(|lane| groups_of(lane))), &run);
    let all = || groups.iter().flatten();
    let abort = |error: Error| all().for_each(|group| drop(group.fail(error.clone())));
    let mut running: Vec<_> = groups.iter().map(Some).collect();
    let (done, results) = std::sync::mpsc::channel();
    std::thread::scope(|scope| {
        for (index, lane) in lanes.into_iter().enumerate() {
            let done = done.clone();
            if let Err(error) = std::thread::Builder::new()
                .spawn_scoped(scope, move || done.send((index, run(lane))))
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
                Err(_) if all().any(|group| group.limits.interrupted()) => {
                    abort(Error::Aborted("a batch was interrupted".into()))
                }
                // The peers that the other calls wait for may have met the same fault, and given up.
                Err(_) => {
                    if let Some((cause, since)) = &failure
                        && since.elapsed() >= GRACE_FOR_OTHERS
                    {
                        let reason = format!("another call of its batch failed: {cause}");
                        for group in running.iter().flatten().copied().flatten() {
                            group.fail(Error::Aborted(reason.clone()));
                        }
                    }
                }
            }
        }
    })
}

impl<'a> Part<'a> {
    fn new(comm: &'a mut Comm, calls: impl IntoIterator<Item = Call<'a>>) -> Result<Self> {
        let mut calls: Vec<_> = calls.into_iter().map(|call| (call, Checked::NONE)).collect();
        check(comm, &mut calls)?;
        Ok(Self { comm, calls })
    }

    fn estimate(&self) -> Duration {
        let topology = self.comm.backend.topology();
        let messages = || self.calls.iter().filter(|(call, _)| call.kind == Kind::Message);
        let sent: usize = messages().map(|(call, _)| call.input.bytes()).sum();
        let received = messages().map(|(call, _)| call.output.bytes()).sum();
        let collective = |(call, checked): &BatchedCall<'_>| match call.kind {
            Kind::Message => Duration::ZERO,
            kind if kind.is_uneven() => {
                topology.time(2, call.input.bytes().max(call.output.bytes()))
            }
            _ => topology.estimate(checked.signature),
        };
        let transfers = messages().next().map(|_| topology.time(1, sent.max(received)));
        transfers.unwrap_or_default() + self.calls.iter().map(collective).sum()
    }

    fn run(&mut self) -> Result<()> {
        self.comm.check().and_then(|()| run(self.comm, &self.calls))
    }
}

/// Refuses a batch with a bad call, and fills in what validation makes of the others.
fn check(comm: &mut Comm, calls: &mut [BatchedCall<'_>]) -> Result<()> {
    for (call, checked) in &mut *calls {
        match call.kind == Kind::Message {
            true => call.validate_message(comm)?,
            false => *checked = call.validate(comm)?,
        }
    }
    let rank = comm.rank();
    let writes = |call: &Call<'_>| !(call.peer == rank && call.kind.broadcasts());
    // Collectives run in their order, so only a message can clash with another call.
    let spoils = |&(i, j): &(usize, usize)| {
        let (writer, other) = (&calls[i].0, &calls[j].0);
        (i != j && writes(writer) && [writer.kind, other.kind].contains(&Kind::Message))
            && (writer.output.may_overlap(&other.input) || writer.output.may_overlap(&other.output))
    };
    let clash = match calls.len() {
        count @ ..=FEW_CALLS => (0..count)
            .filter(|&i| !calls[i].0.output.is_empty())
            .find_map(|i| (0..count).filter(|&j| j != i).map(|j| (i, j)).find(spoils)),
        _ => find_overlap(calls, writes, spoils),
    };
    if let Some((i, j)) = clash {
        return Err(invalid!(
            "call {i} of the batch writes memory that call {j} uses, and they progress together"
        ));
    }
    comm.check()
}

/// The first writer and other call for which `spoils` holds. It goes through the buffers in the order
/// of their addresses, and asks only about those that meet.
#[inline(never)]
fn find_overlap(
    calls: &[BatchedCall<'_>],
    writes: impl Fn(&Call<'_>) -> bool,
    spoils: impl Fn(&(usize, usize)) -> bool,
) -> Option<(usize, usize)> {
    const MESSAGE: usize = 1;
    const WRITTEN: usize = 2;
    let mut buffers = Vec::new();
    for (index, (call, _)) in calls.iter().enumerate() {
        let class = MESSAGE * usize::from(call.kind == Kind::Message);
        for (view, class) in
            [(&call.input, class), (&call.output, class | (WRITTEN * usize::from(writes(call))))]
        {
            buffers.extend((!view.is_empty()).then(|| (view.extent(), class, index)));
        }
    }
    buffers.sort_by_key(|(extent, ..)| extent.start);
    // For each class, the end and the call of each buffer that may reach this far.
    let mut open: [Vec<(usize, usize)>; 4] = Default::default();
    for (extent, class, i) in buffers {
        for (_, others) in
            open.iter_mut().enumerate().filter(|(other, _)| other | class == MESSAGE | WRITTEN)
        {
            others.retain(|&(end, _)| end > extent.start);
            if let Some(clash) = others.iter().flat_map(|&(_, j)| [(i, j), (j, i)]).find(&spoils) {
                return Some(clash);
            }
        }
        open[class].push((extent.end, i));
    }
    None
}

/// Submits the sends, then the receives, and then the collectives, which run while the messages
/// progress. Then it completes the messages.
#[inline]
fn run(comm: &mut Comm, calls: &[BatchedCall<'_>]) -> Result<()> {
    let (before, mut has_messages) = (comm.tickets, false);
    let end = |comm: &mut Comm, error, has_begun| if has_begun { comm.fail(error) } else { error };
    for sends in [true, false] {
        for (call, _) in
            calls.iter().filter(|(it, _)| it.kind == Kind::Message && it.sends == sends)
        {
            // SAFETY: the buffers are borrowed until this returns, and by then every message is
            // complete or the communicator has failed.
            let message = unsafe { call.message(false) };
            comm.submit(message).map_err(|error| end(comm, error, has_messages))?;
            has_messages = true;
        }
    }
    for (call, checked) in calls.iter().filter(|(call, _)| call.kind != Kind::Message) {
        comm.submit(call.collective(*checked)).map_err(|error| end(comm, error, has_messages))?;
    }
    (before..comm.tickets).try_for_each(|earlier| comm.complete(earlier + 1))
}
