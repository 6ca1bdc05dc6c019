//! Running the rounds of a collective so that the network and the host's own links work at once.
//!
//! A round is a list of [`Task`]s. Two rounds are under way, each with scratch of its own. One runs on
//! the caller's stream until it has given NCCL a group, which goes on a second stream, and then the other
//! has its turn. So all ranks queue their groups and their host's collectives in the same order, and
//! that order would also work on a single hardware queue.

use symwin_hal::gpu::nccl::Operation;
use symwin_hal::gpu::{Current, Event, OwnedStream};
use symwin_kernels::network::Rows;
use symwin_kernels::{KernelName, Program};

use super::call::NcclCall;
use super::state::Cut;
use crate::base::Result;
use crate::plan::Signature;

/// The rounds that are under way at once. Round `n` has the scratch of slot `n % SLOTS`.
pub(crate) const SLOTS: usize = 2;

/// An address, and a length in bytes.
pub(crate) type Piece = (u64, usize);

pub(crate) enum Task {
    /// From the call's input to rows of the scratch.
    Pack(Cut, Rows),
    /// From rows of the scratch to the call's output.
    Unpack(Cut, Rows),
    /// Between parts of the scratch that are apart.
    Copy { from: Piece, to: u64 },
    /// Reduces `rows`, each with `bytes` of elements, into `to`, which is apart from them. The first is
    /// that of rank `first`, and `subtree` ranks form a subtree.
    Fold { kernel: KernelName, subtree: usize, rows: Rows, first: usize, bytes: usize, to: u64 },
    /// A collective of the host's ranks, from the first piece to the second.
    WithinHost(Signature, [Piece; 2]),
    /// One group of NCCL's. A round has as many on every rank, even if some are empty.
    BetweenHosts(Vec<Operation>),
}

/// Where NCCL's groups run beside the caller's stream.
pub(super) struct NetworkStream {
    /// One for eager calls and one for captures, which hold theirs until they end.
    streams: [OwnedStream; 2],
    /// For each slot: that its data is ready for NCCL, and then that NCCL is done with it.
    events: [Event; SLOTS],
}

impl NetworkStream {
    pub fn new(current: &Current) -> Result<Self> {
        let (stream, event) = (|| OwnedStream::urgent(current), || Event::new(current));
        Ok(Self { streams: [stream()?, stream()?], events: [event()?, event()?] })
    }
}

impl NcclCall<'_> {
    /// Queues `tasks` one after another.
    pub fn run(&mut self, tasks: Vec<Task>) -> Result<()> {
        tasks.into_iter().try_for_each(|task| self.run_task(task))
    }

    fn run_task(&mut self, task: Task) -> Result<()> {
        let request = self.request;
        match task {
            Task::Pack(cut, rows) => self.shuffle(KernelName::NcclPack, (request.input, cut, rows)),
            Task::Unpack(cut, rows) => {
                self.shuffle(KernelName::NcclUnpack, (request.output, cut, rows))
            }
            Task::Copy { from, to } => self.copy(from, to),
            Task::Fold { kernel, subtree, rows, first, bytes, to } => {
                self.fold((kernel, subtree), (rows, first, bytes), to)
            }
            Task::WithinHost(signature, pieces) => self.within_host(signature, pieces, None),
            Task::BetweenHosts(operations) => self.between_hosts(operations),
        }
    }

    /// Queues `count` rounds. Each waits for no other but the one that had its slot before.
    pub fn overlap(&mut self, count: usize, round: impl Fn(usize) -> Vec<Task>) -> Result<()> {
        if count == 1 {
            return self.run(round(0));
        }
        // Loading a kernel would wait for a group of NCCL's that is under way.
        (0..SLOTS).flat_map(&round).try_for_each(|task| self.load_for(&task))?;
        let mut is_away = [false; SLOTS];
        let queued = self.take_turns(count, round, &mut is_away);
        let mut slots = (0..SLOTS).filter(|&slot| is_away[slot]);
        queued.and(slots.try_for_each(|slot| self.await_network(slot)))
    }

    fn take_turns(
        &mut self,
        count: usize,
        round: impl Fn(usize) -> Vec<Task>,
        is_away: &mut [bool; SLOTS],
    ) -> Result<()> {
        let tasks_of = |slot| (slot..count).step_by(SLOTS).flat_map(&round).peekable();
        let mut slots: [_; SLOTS] = std::array::from_fn(tasks_of);
        while slots.iter_mut().any(|tasks| tasks.peek().is_some()) {
            for (slot, tasks) in slots.iter_mut().enumerate() {
                if tasks.peek().is_some() && std::mem::take(&mut is_away[slot]) {
                    self.await_network(slot)?;
                }
                for task in tasks {
                    let Task::BetweenHosts(operations) = task else {
                        self.run_task(task)?;
                        continue;
                    };
                    is_away[slot] = true;
                    self.start_on_network(slot, operations)?;
                    break;
                }
            }
        }
        Ok(())
    }

    fn load_for(&mut self, task: &Task) -> Result<()> {
        let kernel = match *task {
            Task::Fold { kernel, subtree, .. } => (self.fold_program(subtree), kernel),
            Task::WithinHost(..) => (Program::Move, KernelName::MoveBulk),
            _ => return Ok(()),
        };
        self.gpu_rank.kernel_to_launch(self.current, kernel, None).map(drop)
    }

    fn start_on_network(&mut self, slot: usize, mut operations: Vec<Operation>) -> Result<()> {
        let (current, state) = (self.current, self.transport.state.clone());
        let (NetworkStream { streams, events }, has_work) =
            (&state.network, self.admit(&mut operations)?);
        self.enqueue(|_, stream| events[slot].record(current, stream))?;
        let stream = streams[usize::from(current.capture_id(self.stream)?.is_some())].get();
        events[slot].precede(current, stream)?;
        let submitted = if has_work { self.submit_on(stream, &operations) } else { Ok(()) };
        submitted.and(events[slot].record(current, stream))
    }

    fn await_network(&mut self, slot: usize) -> Result<()> {
        let current = self.current;
        self.enqueue(|transport, stream| {
            transport.state.network.events[slot].precede(current, stream)
        })
    }
}
