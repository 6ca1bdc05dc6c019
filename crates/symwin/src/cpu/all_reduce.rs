//! All-reduce on the CPU. Every buffer here is contiguous.

use std::mem::MaybeUninit;
use std::ops::Range;

use symwin_hal::host::Reducer;
use symwin_kernels::abi::PACK_BYTES;

use super::Engine;
use crate::engine::Request;
use crate::plan::{HOST_STEP_BYTES, Plan};
use crate::{MAX_RANKS, Result};

/// One pointer for each rank, on the stack.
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

impl Engine {
    /// Reduces `bytes` from `source(rank)` of every rank into each of `destinations`.
    ///
    /// # Safety
    /// Every pointer is valid for `bytes`, and a destination is a source or overlaps none.
    #[inline]
    unsafe fn reduce(
        &self,
        request: &Request<'_>,
        source: impl Fn(usize) -> *const u8,
        destinations: &[*mut u8],
        bytes: usize,
    ) {
        let (dtype, mut sources) = (request.signature.dtype, Row::new());
        let sources = sources.fill(self.channel.size(), source);
        let count = bytes >> dtype.size().trailing_zeros();
        // SAFETY: the caller vouches for the pointers.
        unsafe {
            Reducer::new(dtype, request.signature.op, self.isa).run(sources, destinations, count)
        }
    }

    /// Every rank publishes its input, and reduces for itself.
    #[inline]
    pub(super) fn one_shot(&mut self, request: &Request<'_>) -> Result<()> {
        let (input, bytes, me) =
            (request.input.as_ptr(), request.signature.bytes(), self.channel.rank());
        // SAFETY: the plan keeps a one-shot within a slot.
        unsafe { input.copy_to_nonoverlapping(self.channel.outgoing(bytes), bytes) };
        self.channel.step()?;
        let source =
            |rank| if rank == me { input.cast_const() } else { self.channel.incoming(rank, bytes) };
        // SAFETY: the peers agreed on `bytes`, and the output is the input or apart from it.
        unsafe { self.reduce(request, source, &[request.output.as_ptr()], bytes) };
        Ok(())
    }

    /// Each rank reduces one slice. A first step tells whether all buffers are in windows.
    pub(super) fn bulk(&mut self, request: &Request<'_>, plan: Plan) -> Result<()> {
        type Places = [u64; 2];
        let (bytes, size) = (request.signature.bytes(), self.channel.size());
        let own = [request.input, request.output].map(|view| request.windows.place(view));
        // SAFETY: a slot has room for it, suitably aligned.
        unsafe {
            self.channel
                .outgoing(size_of::<Places>())
                .cast::<Places>()
                .write(own.map(|place| place.word))
        };
        self.channel.step()?;

        let mut buffers = [[0; 2]; MAX_RANKS];
        for (rank, buffers) in buffers[..size].iter_mut().enumerate() {
            // SAFETY: as above.
            let words =
                unsafe { self.channel.incoming(rank, size_of::<Places>()).cast::<Places>().read() };
            match [0, 1].map(|side| own[side].locate(rank, words[side], bytes)) {
                [Some(input), Some(output)] => *buffers = [input, output],
                _ => return self.through_slots(request, plan.slice * PACK_BYTES),
            }
        }
        self.in_windows(request, &buffers[..size])
    }

    /// Reads a slice of every rank's input and writes it to every rank's output: no copy at all.
    fn in_windows(&mut self, request: &Request<'_>, buffers: &[[usize; 2]]) -> Result<()> {
        let bytes = request.signature.bytes();
        let slice = bytes.div_ceil(buffers.len()).next_multiple_of(256);
        let mine = clip(self.channel.rank() * slice, slice, bytes);
        let at = |rank: usize, side: usize| {
            std::ptr::with_exposed_provenance_mut(buffers[rank][side] + mine.start)
        };
        let mut outputs = Row::new();
        let outputs = outputs.fill(buffers.len(), |rank| at(rank, 1));
        // SAFETY: `locate` checked each buffer against its window, the step said that the inputs
        // are ready, and no other rank touches this slice.
        unsafe { self.reduce(request, |rank| at(rank, 0).cast_const(), outputs, mine.len()) };
        self.channel.step()
    }

    /// A pipeline of chunks, each one slice for every rank. A step publishes the next chunk's
    /// slices for their owners and, in this rank's own position, its result for the chunk before.
    fn through_slots(&mut self, request: &Request<'_>, slice: usize) -> Result<()> {
        let (input, output) = (request.input.as_ptr(), request.output.as_ptr());
        let (bytes, me, size) =
            (request.signature.bytes(), self.channel.rank(), self.channel.size());
        // Even slices keep the ranks equally busy.
        let chunks = bytes.div_ceil(size * slice);
        let slice = bytes.div_ceil(size * chunks).next_multiple_of(256).min(slice);
        let part = |chunk: usize, owner: usize| clip((chunk * size + owner) * slice, slice, bytes);
        // SAFETY: `part` stays within the buffers, and the plan keeps a chunk within a slot.
        unsafe {
            for chunk in 0..=chunks {
                let outgoing = self.channel.outgoing(HOST_STEP_BYTES);
                if let Some(previous) = chunk.checked_sub(1) {
                    let mine = part(previous, me);
                    let source = |rank| match rank == me {
                        true => input.add(mine.start).cast_const(),
                        false => self.channel.incoming(rank, HOST_STEP_BYTES).add(me * slice),
                    };
                    self.reduce(
                        request,
                        source,
                        &[output.add(mine.start), outgoing.add(me * slice)],
                        mine.len(),
                    );
                }
                for owner in self.channel.peers() {
                    let theirs = part(chunk, owner);
                    input
                        .add(theirs.start)
                        .copy_to_nonoverlapping(outgoing.add(owner * slice), theirs.len());
                }
                self.channel.step()?;
                for owner in self.channel.peers().filter(|_| chunk > 0) {
                    let theirs = part(chunk - 1, owner);
                    let result = self.channel.incoming(owner, HOST_STEP_BYTES).add(owner * slice);
                    result.copy_to_nonoverlapping(output.add(theirs.start), theirs.len());
                }
            }
        }
        Ok(())
    }
}

fn clip(start: usize, length: usize, end: usize) -> Range<usize> {
    start.min(end)..(start + length).min(end)
}
