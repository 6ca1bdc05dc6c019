//! One collective through NCCL: its handshake, the steps that it may take, and its end.

use std::mem::offset_of;
use std::sync::Arc;

use symwin_hal::gpu::nccl::{Buffers, Operation};
use symwin_hal::gpu::{Current, Unshareable};
use symwin_kernels::KernelName;
use symwin_kernels::Program;
use symwin_kernels::abi::{self, PACK_BYTES};
use symwin_kernels::network::{Fold, Note, RECORD_BYTES, Rows, Step};

use super::NcclTransport;
use super::pipeline::Piece;
use super::pool::PoolBlock;
use super::state::{CALLS, Cut, with_output};
use super::watchdog::NOTED;
use crate::base::{DType, Op, Result, Stream, View};
use crate::control::Subject;
use crate::engine::{Collective, ReduceNorm, Scale};
use crate::gpu::{GpuRank, Traffic};
use crate::plan::{Kind, Signature};

/// Up to this many ranks gather their records in a ring. More add them up, which NCCL does in a tree.
const RING_RANKS: usize = 8;

pub(crate) struct NcclCall<'a> {
    pub(super) transport: &'a mut NcclTransport,
    pub(super) gpu_rank: &'a mut GpuRank,
    number: u64,
    pub request: &'a Collective<'a>,
    pub(super) current: &'a Current,
    step: Step,
    /// The stream of the last kernel.
    pub(super) stream: Stream,
    /// Whether something may have failed since the last gate.
    needs_gate: bool,
    /// The copies of strided buffers, and that of the output, to unpack at the end.
    blocks: Vec<Arc<PoolBlock>>,
    staged_output: Option<Arc<PoolBlock>>,
    /// The step that poisons it.
    second_output: Option<Step>,
}

impl NcclTransport {
    /// Queues a collective, whose data `body` moves. An error fails the communicator.
    pub fn call(
        &mut self,
        gpu_rank: &mut GpuRank,
        number: u64,
        request: &Collective<'_>,
        body: impl FnOnce(&mut NcclCall<'_>) -> Result<()>,
    ) -> Result<()> {
        let (current, signature) = (&gpu_rank.gpu.enter()?, request.signature);
        self.messages.give_head_start();
        // NCCL launches from a thread of its own, where this handle is another stream.
        let forks = gpu_rank.queue.stream().is_per_thread();
        if forks {
            gpu_rank.queue.fork(current)?;
        }
        let mut step = self.state.step(CALLS, signature.pack());
        gpu_rank.label_call();
        (step.launch.stamps, step.launch.label) = (gpu_rank.base.stamps, gpu_rank.base.label);
        // Between hosts, the group's kernels are only steps of the call.
        if gpu_rank.group().membership.is_some() {
            gpu_rank.label(None);
        }
        let (stream, blocks, staged_output) = (Stream::DEFAULT, Vec::new(), None);
        let mut call = NcclCall {
            transport: self,
            gpu_rank,
            number,
            request,
            current,
            step,
            stream,
            needs_gate: true,
            blocks,
            staged_output,
            second_output: None,
        };
        let moved = call.open().and_then(|()| body(&mut call)).and_then(|()| call.unstage());
        let outcome = call.end(moved);
        if forks { outcome.and(gpu_rank.queue.join(current)) } else { outcome }
    }
}

impl NcclCall<'_> {
    pub(super) fn enqueue(
        &mut self,
        launch: impl FnOnce(&NcclTransport, Stream) -> Result<()>,
    ) -> Result<()> {
        let (transport, last) = (&*self.transport, &mut self.stream);
        self.gpu_rank.queue.enqueue(self.current, Traffic::Calls, |stream| {
            *last = stream;
            launch(transport, stream)
        })
    }

    fn launch(&mut self, kernel: KernelName, step: Step) -> Result<()> {
        let current = self.current;
        // SAFETY: the request's views vouch for the output and the scale.
        self.enqueue(|transport, stream| unsafe {
            transport.state.launch(current, kernel, &step, stream)
        })
    }

    fn gate(&mut self, step: Step) -> Result<()> {
        self.needs_gate = false;
        self.launch(KernelName::NcclGate, step)
    }

    /// Compares the ranks' calls. On one host the group's own kernel does.
    fn open(&mut self) -> Result<()> {
        let (state, request) = (self.transport.state.clone(), self.request);
        if state.group.membership.is_none() {
            self.gpu_rank.compare_calls(self.current, self.number, request.signature)?;
            return self.launch(KernelName::NcclBegin, self.step);
        }
        let (rank, size) = (state.group.own_rank(), state.group.world_size());
        let (own, records) = (state.record(rank, false), state.record(0, true));
        let options = request.options.map_or([0; 2], |options| options.map(Signature::pack));
        let mut step = Step { own, records, options, ..self.step };
        (step.launch.scale, step.launch.flags) = match request.scale {
            Scale::Value(bits) => (bits, 0),
            Scale::OnDevice(address) => (address as u64, abi::SCALE_ON_DEVICE),
        };
        step.launch.output_layout.element_bytes = request.signature.dtype.real().size() as u32;
        self.launch(KernelName::NcclBegin, step)?;
        let (count, dtype) = (RECORD_BYTES / size_of::<u64>(), DType::U64);
        let buffers = Buffers { from: own, to: records, count, dtype };
        self.submit(&[match size {
            ..=RING_RANKS => Operation::AllGather(buffers),
            _ => Operation::AllReduce(
                Buffers { from: state.record(0, false), count: size * count, ..buffers },
                Op::Sum,
            ),
        }])?;
        self.transport.sent += RECORD_BYTES as u64;
        self.gate(step)
    }

    fn end(mut self, moved: Result<()>) -> Result<()> {
        let (state, request) = (self.transport.state.clone(), self.request);
        let moved = moved.map_err(|error| state.group.fail(error));
        if moved.is_err() {
            state.progress().failed.store(1, std::sync::atomic::Ordering::SeqCst);
        }
        let writes = request.writes_output(state.group.own_rank());
        let step = if writes { with_output(self.step, request.output) } else { self.step };
        let mut steps = self.second_output.into_iter().chain([step]);
        let ended = steps.try_for_each(|step| self.launch(KernelName::NcclEnd, step));
        if self.gpu_rank.queue.is_capturing && self.step.launch.stamps != 0 {
            state.group.record.note_capture();
        }
        moved.and(ended.map_err(|error| state.group.fail(error)))
    }

    fn submit(&mut self, operations: &[Operation]) -> Result<()> {
        self.submit_on(self.stream, operations)?;
        self.enqueue(|_, _| Ok(()))
    }

    pub(super) fn submit_on(&self, stream: Stream, operations: &[Operation]) -> Result<()> {
        let (state, subject) = (&self.transport.state, Subject::Call(self.number, self.step.label));
        // SAFETY: the communicator is ready between calls, a per-thread stream has been left, and
        // the buffers are the request's, the state's memory or blocks of the pool.
        unsafe { state.submit(self.current, (&state.links.calls, subject), operations, stream) }?;
        state.await_ready(&state.links.calls, subject)
    }

    /// Drops the empty sends and receives, and tells whether anything is left. That follows a gate.
    pub(super) fn admit(&mut self, operations: &mut Vec<Operation>) -> Result<bool> {
        use Operation::{Recv, Send};
        operations.retain(|one| !matches!(one, Send { bytes: 0, .. } | Recv { bytes: 0, .. }));
        self.transport.count(operations);
        if self.needs_gate && !operations.is_empty() {
            self.gate(self.step)?;
        }
        Ok(!operations.is_empty())
    }

    /// Queues `operations` as one group of NCCL's.
    pub(super) fn between_hosts(&mut self, mut operations: Vec<Operation>) -> Result<()> {
        if self.admit(&mut operations)? { self.submit(&operations) } else { Ok(()) }
    }

    /// Queues a collective of the group, from the first piece to the second.
    pub fn within_host(
        &mut self,
        signature: Signature,
        [from, to]: [Piece; 2],
        counts: Option<&[Vec<usize>; 2]>,
    ) -> Result<()> {
        let device = self.request.input.device();
        let view = |(address, bytes): Piece| {
            let data = std::ptr::with_exposed_provenance(address as usize);
            // SAFETY: they are parts of the request's buffers, or of blocks of the pool.
            unsafe {
                View::from_raw_parts(data, bytes / signature.dtype.size(), signature.dtype, device)
            }
        };
        let (input, output) = (&view(from), &view(to));
        self.needs_gate = true;
        let step = &Collective { signature, input, output, counts, ..*self.request };
        let selection = step.select(self.gpu_rank.topology, &self.gpu_rank.windows);
        self.gpu_rank.launch_collective(self.current, self.number, step, selection)
    }

    /// Has `all_reduce` sum the input into scratch, and gives that to the kernel of the norm.
    pub fn sum_and_normalize(
        &mut self,
        norm: &ReduceNorm<'_>,
        all_reduce: impl FnOnce(&mut NcclCall<'_>) -> Result<()>,
    ) -> Result<()> {
        let (request, count, dtype) = (self.request, norm.x.len(), norm.x.dtype());
        self.second_output = Some(with_output(Step { is_last: 0, ..self.step }, &norm.added));
        let data = std::ptr::with_exposed_provenance(self.scratch(norm.x.bytes())? as usize);
        // SAFETY: it is a block of the pool, of that size.
        let x = unsafe { View::from_raw_parts(data, count, dtype, norm.x.device()) };
        let signature = Signature { count, dtype, ..Signature::of(Kind::AllReduce) };
        let request = &Collective { signature, output: &x, ..*request };
        let (transport, gpu_rank, blocks) = (&mut *self.transport, &mut *self.gpu_rank, Vec::new());
        all_reduce(&mut NcclCall {
            transport,
            gpu_rank,
            request,
            blocks,
            staged_output: None,
            ..*self
        })?;
        self.gpu_rank.launch_norm(
            self.current,
            self.number,
            &ReduceNorm { x, ..norm.clone() },
            true,
        )
    }

    /// Checks that each of `peers` expects what this rank has for it. The counts are the request's.
    pub fn compare_counts(&mut self, peers: &[usize], counts: &[Vec<usize>; 2]) -> Result<()> {
        let (state, current, signature) =
            (self.transport.state.clone(), self.current, self.request.signature);
        let word = |count: usize| Signature { count, ..signature }.pack() | NOTED;
        let words: Vec<_> =
            peers.iter().map(|&p| [word(counts[0][p]), word(counts[1][p]), p as u64]).collect();
        let step = Step { notes: state.note(CALLS, 0), ..self.step };
        self.enqueue(|_, stream| state.write_notes(current, step, &words, stream))?;
        let both_ways = |(index, &peer): (usize, &usize)| {
            [true, false].map(|sends| note_operation(state.note(CALLS, index), peer, sends))
        };
        self.between_hosts(peers.iter().enumerate().flat_map(both_ways).collect())?;
        self.gate(Step { note_count: peers.len() as u32, ..self.step })
    }

    /// Scratch that lasts until the end of the call.
    pub fn scratch(&mut self, bytes: usize) -> Result<u64> {
        // A collective never runs beside another, so graphs and eager calls can share this.
        let block = self.transport.pool.take(self.gpu_rank.gpu, bytes, true)?;
        let address = block.address();
        self.blocks.push(block);
        Ok(address)
    }

    /// The addresses of the input and the output, or of contiguous copies of them. `apart` keeps
    /// the input from the output, and `aligned` puts the elements at multiples of their size.
    pub fn contiguous(&mut self, apart: bool, aligned: bool) -> Result<[u64; 2]> {
        self.stage_unless(apart, |view| !aligned || is_aligned(view))
    }

    /// The same for NCCL's own collectives, which must only get memory that no peer writes.
    ///
    /// In a graph, NCCL registers memory that is mapped by hand, as a window is, and peers then store
    /// their own count of elements in it, also after a mismatch. Plain allocations it reaches through
    /// buffers of its own, from which a rank takes no more than it has room for.
    pub(super) fn unregistered(&mut self, aligned: bool) -> Result<[u64; 2]> {
        let current = self.current;
        let in_graph = current.capture_id(self.stream)?.is_some();
        let is_mapped = |view: &View<'_>| {
            matches!(current.unshareable(view.address as u64), Some(Unshareable::Mapped))
        };
        self.stage_unless(false, |view| {
            (!aligned || is_aligned(view)) && !(in_graph && is_mapped(view))
        })
    }

    fn stage_unless(&mut self, apart: bool, fits: impl Fn(&View<'_>) -> bool) -> Result<[u64; 2]> {
        let (input, output) = (self.request.input, self.request.output);
        let suits = |view: &View<'_>| view.is_empty() || view.layout.is_contiguous() && fits(view);
        let (mut from, mut to) = (input.address as u64, output.address as u64);
        if !suits(input) || apart && input.may_overlap(output) {
            from = self.scratch(input.bytes())?;
            let block = self.blocks[self.blocks.len() - 1].clone();
            self.shuffle(KernelName::NcclPack, block.beside(input))?;
        }
        if !suits(output) {
            to = self.scratch(output.bytes())?;
            self.staged_output = self.blocks.last().cloned();
        }
        Ok([from, to])
    }

    /// Leaves the output as it is, whatever was written to its copy.
    pub fn keep_output(&mut self) {
        self.staged_output = None;
    }

    fn unstage(&mut self) -> Result<()> {
        let (block, output) = (self.staged_output.take(), self.request.output);
        block.map_or(Ok(()), |block| self.shuffle(KernelName::NcclUnpack, block.beside(output)))
    }

    /// Packs one of the request's views into rows of the scratch, or unpacks it from them.
    pub(super) fn shuffle(
        &mut self,
        kernel: KernelName,
        what: (&View<'_>, Cut, Rows),
    ) -> Result<()> {
        let current = self.current;
        // SAFETY: the view vouches for its memory, and blocks are freed after queued work has run.
        self.enqueue(|transport, stream| unsafe {
            transport.state.shuffle(current, kernel, what, stream)
        })
    }

    pub(super) fn fold_program(&self, group: usize) -> Program {
        let (call, ranks) = (self.request.signature, self.transport.state.group.world_size());
        let (element, op) = call.op.device_names(call.dtype);
        Program::Fold { element, op, ranks, group }
    }

    pub(super) fn fold(
        &mut self,
        (part, group): (KernelName, usize),
        (rows, first, bytes): (Rows, usize, usize),
        to: u64,
    ) -> Result<()> {
        let (state, current) = (self.transport.state.clone(), self.current);
        let program = self.fold_program(group);
        let kernel = self.gpu_rank.kernel_to_launch(current, (program, part), None)?;
        let (packs, (most, threads)) = (bytes.div_ceil(PACK_BYTES), state.shape);
        let fold = Fold { rows, to, records: state.record(first, true), packs: packs as u32 };
        let shape = (packs.div_ceil(threads).min(most) as u32, threads as u32);
        // SAFETY: that is the kernel's parameter, and blocks are freed after queued work has run.
        let launch =
            |current: &Current, kernel, on| unsafe { current.launch(kernel, shape, &fold, on) };
        self.enqueue(|_, stream| kernel.queue((current, stream), launch))
    }

    pub(super) fn copy(&mut self, (from, bytes): Piece, to: u64) -> Result<()> {
        let current = self.current;
        // SAFETY: blocks are freed after queued work has run.
        self.enqueue(|_, stream| unsafe { current.copy(from, to, bytes, stream) })
    }
}

fn is_aligned(view: &View<'_>) -> bool {
    view.address.is_multiple_of(view.dtype().size())
}

/// Sends the word of the note at `address`, or receives into it.
pub(super) fn note_operation(address: u64, peer: usize, sends: bool) -> Operation {
    let bytes = size_of::<u64>();
    match sends {
        true => Operation::Send { from: address + offset_of!(Note, sent) as u64, bytes, peer },
        false => Operation::Recv { to: address + offset_of!(Note, landed) as u64, bytes, peer },
    }
}

impl NcclTransport {
    pub(super) fn count(&mut self, operations: &[Operation]) {
        for operation in operations {
            if let Operation::Send { bytes, peer, .. } = *operation {
                self.sent += bytes as u64;
                self.peers.insert(peer);
            }
        }
    }
}
