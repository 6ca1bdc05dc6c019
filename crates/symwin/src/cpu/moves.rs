//! The collectives that move bytes, on the CPU. They differ only in their spans: rank s's input for
//! rank r goes to rank r's output for rank s. Every buffer here is contiguous.

use std::ops::Range;

use symwin_kernels::abi::PACK_BYTES;

use super::Engine;
use super::reduce::{WINDOW_PIECE_BYTES, piece};
use crate::engine::Request;
use crate::plan::HOST_STEP_BYTES;
use crate::signature::{Kind, Signature};
use crate::spans::Spans;
use crate::{Result, View};

/// The spans of the input and of the output, by peer.
type Routes = [Vec<Range<usize>>; 2];

/// Copies a rank's own span, unless it is in place.
///
/// # Safety
/// Both are valid for `bytes`, and are the same or apart.
#[inline]
unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize) {
    if from != to {
        // SAFETY: the caller vouches for both.
        unsafe { from.copy_to_nonoverlapping(to, bytes) };
    }
}

impl Engine {
    /// Every rank that sends publishes its whole input.
    #[inline]
    pub(super) fn move_at_once(&mut self, request: &Request<'_>) -> Result<()> {
        let (call, me, input) = (request.signature, self.job.rank, request.input.as_ptr());
        let (inputs, outputs) = Spans::pair(call, me, self.job.size, false);
        let (published, start) = if call.kind.is_common() {
            (inputs.part, 0)
        } else {
            (inputs.part * self.job.size, inputs.part * me)
        };
        // SAFETY: the plan keeps a one-shot within a slot, and the peers agreed on the sizes.
        unsafe {
            input.copy_to_nonoverlapping(self.channel.outgoing(published), inputs.total);
            self.channel.step()?;
            for sender in outputs.peers.clone() {
                let from =
                    if sender == me { input } else { self.channel.incoming(sender, published) };
                copy(
                    from.add(start),
                    request.output.as_ptr().add(sender * outputs.stride),
                    outputs.part,
                );
            }
        }
        Ok(())
    }

    /// A first step tells each peer where its span is in a window, how long that is, the longest, and
    /// where the input is in this process.
    pub(super) fn move_in_bulk(&mut self, request: &Request<'_>) -> Result<()> {
        let (call, me, size) = (request.signature, self.job.rank, self.job.size);
        let routes = self.routes(request);
        let (offered, spans) = if call.kind.pushes() {
            (request.output, &routes[1])
        } else {
            (request.input, &routes[0])
        };
        // In place, an all-to-all would overwrite what a peer has still to read.
        let hazard = call.kind == Kind::AllToAll && request.input.is(request.output);
        let place = if hazard { Default::default() } else { request.windows.place(offered) };
        let longest = routes[0].iter().map(Range::len).max().unwrap_or(0).max(call.bytes());
        let address = if hazard { 0 } else { request.input.address as u64 };
        let notes =
            (0..size).flat_map(|peer| [spans[peer].start as u64, routes[0][peer].len() as u64]);
        self.channel.tell(
            &[place.word, longest as u64, address].into_iter().chain(notes).collect::<Vec<_>>(),
        )?;

        let word = |rank, index| self.channel.word(rank, index, 3 + 2 * size);
        let as_call = |bytes: usize| Signature { count: bytes / call.dtype.size(), ..call }.pack();
        let disputed = |&peer: &usize| {
            request.counts.is_some() && word(peer, 4 + 2 * me) != routes[1][peer].len() as u64
        };
        if let Some(peer) = (0..size).find(disputed) {
            return Err(self.job.dispute(
                peer,
                as_call(word(peer, 4 + 2 * me) as usize),
                as_call(routes[1][peer].len()),
            ));
        }
        let locate = |peer: usize| {
            let (start, own) =
                (word(peer, 3 + 2 * me) as usize, &routes[usize::from(!call.kind.pushes())][peer]);
            place
                .locate(peer, word(peer, 0), start.checked_add(own.len())?)
                .map(|buffer| buffer + start)
        };
        let longest = (0..size).map(|rank| word(rank, 1)).max().unwrap_or(0) as usize;
        // Where only some ranks send, two copies on two cores are faster than one on one.
        let readable = matches!(call.kind, Kind::AllGather | Kind::AllToAll | Kind::UnevenAllToAll)
            && self.channel.messages.remote().suits(longest)
            && (0..size).all(|rank| word(rank, 2) != 0);
        match (0..size).map(locate).collect::<Option<Vec<_>>>() {
            Some(remote) => self.move_in_windows(request, &routes, &remote),
            None if readable => {
                let start = |peer| if call.kind.is_common() { 0 } else { word(peer, 3 + 2 * me) };
                let sources: Vec<_> =
                    (0..size).map(|peer| (word(peer, 2) + start(peer)) as usize).collect();
                self.move_between_processes(request, &routes, &sources)
            }
            None => self.move_through_slots(request, &routes, longest),
        }
    }

    fn routes(&self, request: &Request<'_>) -> Routes {
        let (call, size) = (request.signature, self.job.size);
        let Some(counts) = request.counts else {
            let spans: [Spans; 2] = Spans::pair(call, self.job.rank, size, false).into();
            return spans.map(|spans| (0..size).map(|peer| spans.of(peer)).collect());
        };
        let next = |end: &mut usize, count: &usize| {
            Some(std::mem::replace(end, *end + count * call.dtype.size())..*end)
        };
        counts.each_ref().map(|counts| counts.iter().scan(0, next).collect())
    }

    /// One copy. `remote` has each peer's span for this rank.
    fn move_in_windows(
        &mut self,
        request: &Request<'_>,
        routes: &Routes,
        remote: &[usize],
    ) -> Result<()> {
        let pushes = request.signature.kind.pushes();
        let (local, spans): (&View<'_>, _) =
            if pushes { (request.input, &routes[0]) } else { (request.output, &routes[1]) };
        for number in
            0..spans.iter().map(Range::len).max().unwrap_or(0).div_ceil(WINDOW_PIECE_BYTES)
        {
            self.job.check()?;
            for peer in self.channel.peers().chain([self.job.rank]) {
                let part = piece(spans[peer].clone(), number, WINDOW_PIECE_BYTES);
                let far = std::ptr::with_exposed_provenance_mut(
                    remote[peer] + part.start - spans[peer].start,
                );
                let near = local.as_ptr().wrapping_add(part.start);
                // SAFETY: `locate` checked the far span against its window, and the step said that it is ready.
                unsafe {
                    if pushes { copy(near, far, part.len()) } else { copy(far, near, part.len()) }
                };
            }
        }
        self.channel.step()
    }

    /// One copy, by the kernel. `sources` has each peer's address of its span for this rank.
    fn move_between_processes(
        &mut self,
        request: &Request<'_>,
        [sends, receives]: &Routes,
        sources: &[usize],
    ) -> Result<()> {
        let (me, to) = (self.job.rank, |peer: usize| {
            request.output.as_ptr().wrapping_add(receives[peer].start)
        });
        // SAFETY: the spans lie in the buffers, and this rank's own two are the same or apart.
        unsafe {
            copy(request.input.as_ptr().add(sends[me].start), to(me), receives[me].len());
            for peer in self.channel.peers() {
                self.channel.messages.remote().read(
                    &self.job,
                    peer,
                    sources[peer],
                    to(peer),
                    receives[peer].len(),
                )?;
            }
        }
        self.channel.step()
    }

    /// Two copies, a piece at a time. What is common to all receivers is published once.
    fn move_through_slots(
        &mut self,
        request: &Request<'_>,
        [sends, receives]: &Routes,
        longest: usize,
    ) -> Result<()> {
        let (input, output, me) = (request.input.as_ptr(), request.output.as_ptr(), self.job.rank);
        let (common, most) = (
            request.signature.kind.is_common(),
            self.topology().plan(request.signature).slice * PACK_BYTES,
        );
        // With several pieces, a sender's copy overlaps its receiver's.
        let slice = (longest / 8).next_multiple_of(4096).max(16 << 10).min(most);
        let row = |receiver: usize| if common { 0 } else { receiver * slice };
        // Even with nothing to move there is a step, at which a rank learns of another's dispute.
        for number in 0..longest.div_ceil(slice).max(1) {
            let (outgoing, of) = (self.channel.outgoing(HOST_STEP_BYTES), |span: &Range<usize>| {
                piece(span.clone(), number, slice)
            });
            // SAFETY: pieces stay within the buffers, and the plan keeps one of each span within a slot.
            unsafe {
                let receivers = self.channel.peers().filter(|&peer| !sends[peer].is_empty());
                for peer in receivers.take(if common { 1 } else { usize::MAX }) {
                    let part = of(&sends[peer]);
                    input
                        .add(part.start)
                        .copy_to_nonoverlapping(outgoing.add(row(peer)), part.len());
                }
                copy(
                    input.add(of(&sends[me]).start),
                    output.add(of(&receives[me]).start),
                    of(&receives[me]).len(),
                );
                self.channel.step()?;
                for peer in self.channel.peers() {
                    let (part, from) =
                        (of(&receives[peer]), self.channel.incoming(peer, HOST_STEP_BYTES));
                    from.add(row(me)).copy_to_nonoverlapping(output.add(part.start), part.len());
                }
            }
        }
        Ok(())
    }
}
