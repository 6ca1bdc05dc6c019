//! One collective through NCCL: its opening, the steps that it may take, and its end.

use std::mem::offset_of;
use std::sync::Arc;

use symwin_hal::gpu::Current;
use symwin_hal::gpu::nccl::{Buffers, Operation};
use symwin_kernels::Program;
use symwin_kernels::abi::{self, MAX_MESSAGES, PACK_BYTES};
use symwin_kernels::bridge::{self, Fold, Note, RECORD_BYTES, Role, Rows, Step};

use super::Bridge;
use super::pool::Block;
use super::span::{CALLS, Cut, with_output};
use super::watchdog::NOTED;
use crate::call::Scale;
use crate::engine::Request;
use crate::gpu::Engine;
use crate::job::Subject;
use crate::reduce_norm::NormCall;
use crate::signature::{Kind, Signature};
use crate::{DType, Op, Result, Stream, View};

/// Up to this many ranks gather their records in a ring. More add them up, which NCCL does in a tree.
const RING_RANKS: usize = 8;

pub(crate) struct Call<'a> {
    bridge: &'a mut Bridge,
    local: &'a mut Engine,
    pub request: &'a Request<'a>,
    current: &'a Current,
    step: Step,
    /// The stream of the last kernel.
    stream: Stream,
    /// Whether something may have failed since the last gate.
    needs_gate: bool,
    /// The copies of strided buffers, and that of the output, to unpack at the end.
    blocks: Vec<Arc<Block>>,
    staged_output: Option<Arc<Block>>,
    /// The step that poisons it.
    second_output: Option<Step>,
}

impl Bridge {
    /// Queues a collective, whose data `body` moves. An error fails the communicator.
    pub fn call(
        &mut self,
        local: &mut Engine,
        request: &Request<'_>,
        body: impl FnOnce(&mut Call<'_>) -> Result<()>,
    ) -> Result<()> {
        let (current, signature) = (&local.gpu.enter()?, request.signature);
        // NCCL launches from a thread of its own, where this handle is another stream.
        let forks = local.queue.stream().is_per_thread();
        if forks {
            local.queue.fork(current)?;
        }
        let step = self.span.step(CALLS, Signature { root: 0, ..signature }.pack());
        let step = Step { root: signature.root as u64, ..step };
        let (stream, blocks, staged_output) = (Stream::DEFAULT, Vec::new(), None);
        let mut call = Call {
            bridge: self,
            local,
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
        if forks { outcome.and(local.queue.join(current)) } else { outcome }
    }
}

impl Call<'_> {
    fn enqueue(&mut self, launch: impl FnOnce(&Bridge, Stream) -> Result<()>) -> Result<()> {
        let (bridge, last) = (&*self.bridge, &mut self.stream);
        self.local.queue.enqueue(self.current, |stream| {
            *last = stream;
            launch(bridge, stream)
        })
    }

    fn launch(&mut self, role: Role, step: Step) -> Result<()> {
        let current = self.current;
        // SAFETY: the request's views vouch for the output and the scale.
        self.enqueue(|bridge, stream| unsafe { bridge.span.launch(current, role, &step, stream) })
    }

    fn gate(&mut self, step: Step) -> Result<()> {
        self.needs_gate = false;
        self.launch(Role::Gate, step)
    }

    /// Compares the ranks' calls. On one host the group's own kernel does.
    fn open(&mut self) -> Result<()> {
        let (span, request) = (self.bridge.span.clone(), self.request);
        if span.job.world.is_none() {
            self.local.compare_calls(self.current, request)?;
            return self.launch(Role::Begin, self.step);
        }
        let (rank, size) = (span.job.name(span.job.rank), span.job.whole_size());
        let (own, records) = (span.record(rank, false), span.record(0, true));
        let mut step = Step { own, records, ..self.step };
        (step.launch.scale, step.launch.flags) = match request.scale {
            Scale::Value(bits) => (bits, 0),
            Scale::OnDevice(address) => (address as u64, abi::SCALE_ON_DEVICE),
        };
        step.launch.output_layout.element_bytes = request.signature.dtype.size() as u32;
        self.launch(Role::Begin, step)?;
        let (count, dtype) = (RECORD_BYTES / size_of::<u64>(), DType::U64);
        let buffers = Buffers { from: own, to: records, count, dtype };
        self.submit(&[match size {
            ..=RING_RANKS => Operation::AllGather(buffers),
            _ => Operation::AllReduce(
                Buffers { from: span.record(0, false), count: size * count, ..buffers },
                Op::Sum,
            ),
        }])?;
        self.bridge.sent += RECORD_BYTES as u64;
        self.gate(step)
    }

    fn end(mut self, moved: Result<()>) -> Result<()> {
        let (span, request) = (self.bridge.span.clone(), self.request);
        let moved = moved.map_err(|error| span.job.fail(error));
        if moved.is_err() {
            span.progress().failed.store(1, std::sync::atomic::Ordering::SeqCst);
        }
        let only_reads = (request.signature.kind, request.signature.root)
            == (Kind::Broadcast, span.job.name(span.job.rank));
        let step = if only_reads { self.step } else { with_output(self.step, request.output) };
        let mut steps = self.second_output.into_iter().chain([step]);
        let ended = steps.try_for_each(|step| self.launch(Role::End, step));
        moved.and(ended.map_err(|error| span.job.fail(error)))
    }

    fn submit(&mut self, operations: &[Operation]) -> Result<()> {
        let span = &self.bridge.span;
        span.is_capturing(self.current, self.stream)?;
        // SAFETY: the communicator is ready between calls, a per-thread stream has been left, and
        // the buffers are the request's, the ledger or blocks of the pool.
        unsafe { span.submit(self.current, CALLS, operations, self.stream) };
        span.await_ready(CALLS, Subject::Call(self.request.number, self.step.label))?;
        self.enqueue(|_, _| Ok(()))
    }

    /// Queues `operations` as one group of NCCL's, without the empty sends and receives.
    pub fn far(&mut self, mut operations: Vec<Operation>) -> Result<()> {
        use Operation::{Recv, Send};
        operations.retain(|one| !matches!(one, Send { bytes: 0, .. } | Recv { bytes: 0, .. }));
        if operations.is_empty() {
            return Ok(());
        }
        self.bridge.count(&operations);
        if self.needs_gate {
            self.gate(self.step)?;
        }
        self.submit(&operations)
    }

    /// Queues a collective of the group, on bytes at `from` and `to`: addresses and lengths.
    pub fn near(
        &mut self,
        signature: Signature,
        [from, to]: [(u64, usize); 2],
        counts: Option<&[Vec<usize>; 2]>,
    ) -> Result<()> {
        let device = self.request.input.device();
        let view = |(address, bytes): (u64, usize)| {
            let data = std::ptr::with_exposed_provenance(address as usize);
            // SAFETY: they are parts of the request's buffers, or of blocks of the pool.
            unsafe {
                View::from_raw_parts(data, bytes / signature.dtype.size(), signature.dtype, device)
            }
        };
        let (input, output) = (&view(from), &view(to));
        self.needs_gate = true;
        self.local.run(&Request { signature, input, output, counts, ..*self.request })
    }

    /// Has `all_reduce` sum the input into scratch, and gives that to the kernel of the norm.
    pub fn sum_and_normalize(
        &mut self,
        norm: &NormCall<'_>,
        all_reduce: impl FnOnce(&mut Call<'_>) -> Result<()>,
    ) -> Result<()> {
        let (request, count, dtype) = (self.request, norm.x.len(), norm.x.dtype());
        self.second_output = Some(with_output(Step { is_last: 0, ..self.step }, &norm.residual));
        let data = std::ptr::with_exposed_provenance(self.scratch(norm.x.bytes())? as usize);
        // SAFETY: it is a block of the pool, of that size.
        let x = unsafe { View::from_raw_parts(data, count, dtype, norm.x.device()) };
        let signature = Signature { count, dtype, ..Signature::of(Kind::AllReduce) };
        let request = &Request { signature, output: &x, ..*request };
        let (bridge, local, blocks) = (&mut *self.bridge, &mut *self.local, Vec::new());
        all_reduce(&mut Call { bridge, local, request, blocks, staged_output: None, ..*self })?;
        let label = (request.number, self.request.signature);
        self.local.run_norm(label, &NormCall { x, ..norm.clone() }, true)
    }

    /// Checks that each of `peers` expects what this rank has for it. The counts are the request's.
    pub fn compare_counts(&mut self, peers: &[usize], counts: &[Vec<usize>; 2]) -> Result<()> {
        let (span, current, signature) =
            (self.bridge.span.clone(), self.current, self.request.signature);
        let word = |count: usize| Signature { count, ..signature }.pack() | NOTED;
        let words: Vec<_> =
            peers.iter().map(|&p| [word(counts[0][p]), word(counts[1][p]), p as u64]).collect();
        for (index, words) in words.chunks(MAX_MESSAGES).enumerate() {
            let step = Step { notes: span.note(CALLS, index * MAX_MESSAGES), ..self.step };
            self.enqueue(|_, stream| span.write_notes(current, step, words, stream))?;
        }
        let trade = |(index, &peer): (usize, &usize)| {
            [true, false].map(|sends| note_operation(span.note(CALLS, index), peer, sends))
        };
        self.far(peers.iter().enumerate().flat_map(trade).collect())?;
        self.gate(Step { note_count: peers.len() as u32, ..self.step })
    }

    /// Scratch that lasts until the end of the call.
    pub fn scratch(&mut self, bytes: usize) -> Result<u64> {
        // A collective never runs beside another, so graphs and eager calls can share this.
        let block = self.bridge.pool.take(self.local.gpu, bytes, true)?;
        let address = block.address();
        self.blocks.push(block);
        Ok(address)
    }

    /// The addresses of the input and the output, or of contiguous copies of them. `apart` keeps
    /// the input from the output, and `aligned` puts the elements at multiples of their size.
    pub fn contiguous(&mut self, apart: bool, aligned: bool) -> Result<[u64; 2]> {
        let (input, output) = (self.request.input, self.request.output);
        let suits = |view: &View<'_>| {
            let is_aligned = view.address.is_multiple_of(view.dtype().size());
            view.is_empty() || view.layout.is_contiguous() && (is_aligned || !aligned)
        };
        let (mut from, mut to) = (input.address as u64, output.address as u64);
        if !suits(input) || apart && input.may_overlap(output) {
            from = self.scratch(input.bytes())?;
            let block = self.blocks[self.blocks.len() - 1].clone();
            self.shuffle(Role::Pack, block.beside(input))?;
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
        block.map_or(Ok(()), |block| self.shuffle(Role::Unpack, block.beside(output)))
    }

    /// Packs one of the request's views into rows of the scratch, or unpacks it from them.
    pub fn shuffle(&mut self, role: Role, what: (&View<'_>, Cut, Rows)) -> Result<()> {
        let current = self.current;
        // SAFETY: the view vouches for its memory, and blocks are freed after queued work has run.
        self.enqueue(|bridge, stream| unsafe { bridge.span.shuffle(current, role, what, stream) })
    }

    /// Reduces `rows` of the scratch, each with `bytes` of elements, into `to`, which is apart from
    /// them. The first is that of rank `first`, and `group` ranks form a subtree.
    pub fn fold(
        &mut self,
        (part, group): (bridge::Span, usize),
        (rows, first, bytes): (Rows, usize, usize),
        to: u64,
    ) -> Result<()> {
        let (span, current, call) =
            (self.bridge.span.clone(), self.current, self.request.signature);
        let (element, op, ranks) =
            (call.dtype.device_name(), call.op.name(), span.job.whole_size());
        let program = Program::Fold { element, op, ranks, group };
        let kernel = self.local.kernel(current, (program, part as usize), None)?;
        let (packs, (most, threads)) = (bytes.div_ceil(PACK_BYTES), span.shape);
        let fold = Fold { rows, to, records: span.record(first, true), packs: packs as u32 };
        let shape = (packs.div_ceil(threads).min(most) as u32, threads as u32);
        // SAFETY: that is the kernel's parameter, and blocks are freed after queued work has run.
        self.enqueue(|_, stream| unsafe { current.launch(kernel, shape, &fold, stream) })
    }

    /// Copies between parts of the scratch that are apart.
    pub fn copy(&mut self, from: u64, to: u64, bytes: usize) -> Result<()> {
        let current = self.current;
        // SAFETY: blocks are freed after queued work has run.
        self.enqueue(|_, stream| unsafe { current.copy(from, to, bytes, stream) })
    }
}

/// Sends the word of the note at `address`, or receives into it.
pub(super) fn note_operation(address: u64, peer: usize, sends: bool) -> Operation {
    let bytes = size_of::<u64>();
    match sends {
        true => Operation::Send { from: address + offset_of!(Note, sent) as u64, bytes, peer },
        false => Operation::Recv { to: address + offset_of!(Note, landed) as u64, bytes, peer },
    }
}

impl Bridge {
    pub(super) fn count(&mut self, operations: &[Operation]) {
        for operation in operations {
            if let Operation::Send { bytes, peer, .. } = *operation {
                self.sent += bytes as u64;
                self.peers.insert(peer);
            }
        }
    }
}
