//! All-reduce, reduce and reduce-scatter on the CPU. Every buffer here is contiguous.

use std::mem::MaybeUninit;

use symwin_hal::Operator;
use symwin_hal::host::{
    COLD_BYTES, Operands, Reducer, copy_and_claim, copy_between_cores, copy_past_caches, hand_over,
    is_streamed,
};
use symwin_kernels::abi::PACK_BYTES;

use super::CpuBackend;
use super::moves::ByPeer;
use crate::base::{MAX_RANKS, Result};
use crate::engine::{Backend, Collective};
use crate::plan::{Algorithm, HOST_STEP_BYTES, Spans};
use crate::transport::shm::{LEAST_STEP_BYTES, WINDOW_PIECE_BYTES, overlapping_piece, piece};

/// One value for each rank, on the stack.
struct Row<T>([MaybeUninit<T>; MAX_RANKS]);

impl<T: Copy> Row<T> {
    #[inline]
    fn new() -> Self {
        Self([MaybeUninit::uninit(); MAX_RANKS])
    }

    #[inline]
    fn fill(&mut self, ranks: usize, of: impl Fn(usize) -> T) -> &[T] {
        self.0[..ranks].iter_mut().enumerate().for_each(|(rank, slot)| _ = slot.write(of(rank)));
        // SAFETY: the first `ranks` have just been written.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), ranks) }
    }
}

const FETCHED_PIECE_BYTES: usize = 1 << 20;
/// A result that is written past the caches gathers in the nearest one, this much at a time.
const STREAMED_PIECE_BYTES: usize = 8 << 10;

impl CpuBackend {
    /// Reduces `bytes` from `source(rank)` of every rank into each of `destinations`, of which
    /// those from `first_cold` on are not in this core's cache alone.
    ///
    /// # Safety
    /// Every pointer is valid for `bytes`, and a destination is a source or overlaps none.
    #[inline(always)]
    unsafe fn reduce(
        &self,
        request: &Collective<'_>,
        source: impl Fn(usize) -> *const u8,
        (destinations, first_cold): (&[*mut u8], usize),
        bytes: usize,
    ) {
        let (call, size, mut sources, mut scales) =
            (request.signature, self.group.size, Row::new(), Row::new());
        let scales = scales.fill(if call.op == Operator::ScaledSum { size } else { 0 }, |rank| {
            self.channel.scale(rank)
        });
        let uncached = destinations.get(first_cold..).unwrap_or_default();
        let operands =
            Operands { sources: sources.fill(size, source), scales, destinations, uncached };
        // SAFETY: the caller vouches for the pointers.
        unsafe {
            Reducer::new(call.dtype, call.op, self.isa)
                .run(&operands, bytes >> call.dtype.size().trailing_zeros())
        }
    }

    /// The same into one destination, which is in a buffer as long as the call's.
    ///
    /// # Safety
    /// As for [`reduce`](Self::reduce).
    unsafe fn reduce_out(
        &self,
        request: &Collective<'_>,
        source: impl Fn(usize) -> *const u8,
        to: *mut u8,
        bytes: usize,
    ) {
        // In place, its lines are read anyway.
        if !is_streamed(request.signature.bytes())
            || (0..self.group.size).any(|rank| source(rank) == to)
        {
            let first_cold = usize::from(request.input.bytes() < COLD_BYTES);
            // SAFETY: the caller vouches for the pointers.
            return unsafe { self.reduce(request, source, (&[to], first_cold), bytes) };
        }
        let mut room = MaybeUninit::<[u8; STREAMED_PIECE_BYTES]>::uninit();
        let room = room.as_mut_ptr().cast::<u8>();
        for done in (0..bytes).step_by(STREAMED_PIECE_BYTES) {
            let length = STREAMED_PIECE_BYTES.min(bytes - done);
            // SAFETY: the piece fits the room, and lies within what the caller vouches for.
            unsafe {
                self.reduce(request, |rank| source(rank).add(done), (&[room], 1), length);
                copy_past_caches(room, to.add(done), length);
            }
        }
    }

    /// Every rank publishes its input, and reduces what it wants.
    #[inline]
    pub(super) fn reduce_at_once(&mut self, request: &Collective<'_>) -> Result<()> {
        let (input, bytes, me) = (request.input.as_ptr(), request.input.bytes(), self.group.rank);
        // SAFETY: the plan keeps a one-shot within a slot.
        unsafe { copy_between_cores(input, self.channel.outgoing(bytes), bytes) };
        self.channel.step()?;
        let wanted = request.output.bytes();
        let start = if request.signature.kind.splits_input() { me * wanted } else { 0 };
        let source = |rank| {
            if rank == me { input.cast_const() } else { self.channel.incoming(rank, bytes) }
                .wrapping_add(start)
        };
        // SAFETY: the peers agreed on the sizes, and the output is that part of the input or apart from it.
        unsafe { self.reduce(request, source, (&[request.output.as_ptr()], 1), wanted) };
        Ok(())
    }

    /// Rank r reduces span r. A first step tells whether the buffers that peers would reach are all
    /// in windows: the inputs and, in an all-reduce, the outputs.
    #[inline(never)]
    pub(super) fn reduce_in_bulk(&mut self, request: &Collective<'_>) -> Result<()> {
        let spans = Spans::pair(request.signature, self.group.rank, self.group.size, true);
        let reached =
            if request.signature.kind.is_common() { request.output } else { request.input };
        let own = [request.input, reached].map(|view| self.windows().place(view));
        let is_long_reduce =
            request.signature.kind.is_to_root() && request.input.bytes() >= COLD_BYTES;
        let target = if is_long_reduce { self.windows().place(request.output).word } else { 0 };
        // What is fetched lands in the output, so that must be apart from the input.
        let address =
            if request.output.may_overlap(request.input) { 0 } else { request.input.address };
        self.channel.tell(&[own[0].word, own[1].word, address as u64, target])?;
        let (size, word) = (self.group.size, |rank, index| self.channel.word(rank, index, 4));
        let locate = |rank| {
            let locate =
                |side: usize| own[side].locate(rank, word(rank, side), request.input.bytes());
            Some([locate(0)?, locate(1)?])
        };
        if let Some(buffers) = (0..size).map(locate).collect::<Option<ByPeer<_>>>() {
            let target = word(request.signature.root, 3);
            if target != 0 && self.reduce_into_window(request, &spans.0, &buffers, target)? {
                return Ok(());
            }
            return self.reduce_in_windows(request, &spans, &buffers);
        }
        if self.topology.prefers_cross_memory(request.signature, request.signature.bytes())
            && (0..size).all(|rank| word(rank, 2) != 0)
        {
            return self.fetch_and_reduce(request, word(1 - self.group.rank, 2) as usize);
        }
        self.reduce_through_slots(request)
    }

    /// No copy at all. In an all-reduce a rank reads its span of every input and writes it to every
    /// output; otherwise it reads the spans that it wants.
    fn reduce_in_windows(
        &mut self,
        request: &Collective<'_>,
        (inputs, outputs): &(Spans, Spans),
        buffers: &[[usize; 2]],
    ) -> Result<()> {
        let (me, everyone) = (self.group.rank, request.signature.kind.is_common());
        let owners = if everyone { me..me + 1 } else { outputs.peers.clone() };
        let pieces = inputs.part.div_ceil(WINDOW_PIECE_BYTES);
        for (owner, number) in
            owners.flat_map(|owner| (0..pieces).map(move |number| (owner, number)))
        {
            self.group.check()?;
            let (of, mut row) =
                (|spans: &Spans| piece(spans.of(owner), number, WINDOW_PIECE_BYTES), Row::new());
            let span = of(inputs);
            let at = |rank: usize, side: usize| {
                std::ptr::with_exposed_provenance_mut::<u8>(buffers[rank][side] + span.start)
            };
            let source = |rank| at(rank, 0).cast_const();
            // SAFETY: `locate` checked each buffer against its window, the step said that the
            // inputs are ready, and no other rank touches this span.
            unsafe {
                if everyone {
                    let first_cold = if request.input.bytes() < COLD_BYTES { MAX_RANKS } else { 0 };
                    let destinations = row.fill(buffers.len(), |rank| at(rank, 1));
                    self.reduce(request, source, (destinations, first_cold), span.len());
                } else {
                    let to = request.output.as_ptr().add(of(outputs).start);
                    self.reduce_out(request, source, to, span.len());
                }
            }
        }
        self.channel.step()
    }

    /// Each rank writes its span of a reduce to the root's output, at `target` among the windows.
    /// Tells whether all could: a rank that has dropped that window cannot, but then it is not
    /// the inputs', and those are as they were.
    fn reduce_into_window(
        &mut self,
        request: &Collective<'_>,
        spans: &Spans,
        buffers: &[[usize; 2]],
        target: u64,
    ) -> Result<bool> {
        let output = self.windows().reach(request.signature.root, target, request.input.bytes());
        if let Some((output, _mapped)) = &output {
            for number in 0..spans.part.div_ceil(WINDOW_PIECE_BYTES) {
                self.group.check()?;
                let span = piece(spans.of(self.group.rank), number, WINDOW_PIECE_BYTES);
                let at = |buffer: usize| {
                    std::ptr::with_exposed_provenance_mut::<u8>(buffer + span.start)
                };
                let source = |rank: usize| at(buffers[rank][0]).cast_const();
                // SAFETY: as in `reduce_in_windows`, and `reach` checked the output.
                unsafe { self.reduce_out(request, source, at(*output), span.len()) };
            }
        }
        self.channel.all(output.is_some())
    }

    /// Of two ranks, each that has an output reads what it needs of the other's input, at `address`.
    fn fetch_and_reduce(&mut self, request: &Collective<'_>, address: usize) -> Result<()> {
        let (me, output, wanted) =
            (self.group.rank, request.output.as_ptr(), request.output.bytes());
        if wanted == 0 {
            return self.channel.step();
        }
        let start = if request.signature.kind.splits_input() { me * wanted } else { 0 };
        let own = request.input.as_ptr().wrapping_add(start);
        // Each piece is summed while it is in the cache, and the last while the peer goes on.
        for done in (0..wanted).step_by(FETCHED_PIECE_BYTES) {
            let (to, bytes) = (output.wrapping_add(done), FETCHED_PIECE_BYTES.min(wanted - done));
            let cross_memory = self.channel.messages.cross_memory();
            // SAFETY: it is a part of the output.
            unsafe { cross_memory.read(&self.group, 1 - me, address + start + done, to, bytes) }?;
            if done + bytes == wanted {
                self.channel.step()?;
            }
            let source = |rank| if rank == me { own.wrapping_add(done) } else { to }.cast_const();
            // SAFETY: the input has `wanted` bytes from `start`, and is apart from the output.
            unsafe { self.reduce(request, source, (&[to], 1), bytes) };
        }
        Ok(())
    }

    /// A pipeline. A step publishes the next piece of each span for its owner and, in this rank's
    /// own position, its result for the piece before.
    ///
    /// Of two ranks, each writes that result over the other's piece, so half as many lines travel
    /// between the cores. Only that slot's owner reads it, so it is free again as soon as ever.
    fn reduce_through_slots(&mut self, request: &Collective<'_>) -> Result<()> {
        let (call, size) = (request.signature, self.group.size);
        // Of two ranks, the root is done sooner if it sums all, while the other only copies.
        let is_shared_out = !(call.kind.is_to_root() && size == 2);
        let (inputs, outputs) = &Spans::pair(call, self.group.rank, size, is_shared_out);
        let (input, output, me) =
            (request.input.as_ptr(), request.output.as_ptr(), self.group.rank);
        let most = self.topology.tile(call, Algorithm::Staged).slice * PACK_BYTES;
        let slice = if is_shared_out {
            most
        } else {
            overlapping_piece(inputs.part, LEAST_STEP_BYTES).min(most)
        };
        let (pieces, forwards) =
            (inputs.part.div_ceil(slice), is_shared_out && call.kind.forwards());
        // A result goes to this rank's output, to a slot for the others, or to both.
        let wanted = match call.kind.is_common() {
            true => 0..2,
            false if outputs.peers.is_empty() => 1..2,
            false => 0..1,
        };
        let past_caches = self.topology.goes_past_caches(call);
        let first_cold = usize::from(wanted.start == 0 && request.input.bytes() < COLD_BYTES);
        // SAFETY: pieces stay within the buffers, and the plan keeps one of each span within a slot.
        unsafe {
            for number in 0..=pieces {
                let outgoing = self.channel.outgoing(HOST_STEP_BYTES);
                for owner in self.channel.peers() {
                    let theirs = piece(inputs.of(owner), number, slice);
                    let (from, to) = (input.add(theirs.start), outgoing.add(owner * slice));
                    hand_over(from, to, theirs.len(), past_caches);
                }
                if let Some(previous) = number.checked_sub(1) {
                    let mine = piece(inputs.of(me), previous, slice);
                    let source = |rank| match rank == me {
                        true => input.add(mine.start).cast_const(),
                        false => self.channel.incoming(rank, HOST_STEP_BYTES).add(me * slice),
                    };
                    let both = [
                        output.add(piece(outputs.of(me), previous, slice).start),
                        if size == 2 {
                            source(1 - me).cast_mut()
                        } else {
                            outgoing.add(me * slice)
                        },
                    ];
                    match &both[wanted.clone()] {
                        &[to] if wanted.start == 0 => {
                            self.reduce_out(request, source, to, mine.len())
                        }
                        all => self.reduce(request, source, (all, first_cold), mine.len()),
                    }
                }
                if number == pieces && !forwards {
                    break;
                }
                self.channel.step()?;
                for owner in self.channel.peers().filter(|_| number > 0) {
                    let theirs = piece(outputs.of(owner), number - 1, slice);
                    let (row, to) = (owner * slice, output.add(theirs.start));
                    if size == 2 {
                        copy_and_claim(
                            self.channel.outgoing(HOST_STEP_BYTES).add(row),
                            to,
                            theirs.len(),
                        );
                    } else {
                        let result = self.channel.incoming(owner, HOST_STEP_BYTES).add(row);
                        copy_between_cores(result, to, theirs.len());
                    }
                }
            }
        }
        Ok(())
    }
}
