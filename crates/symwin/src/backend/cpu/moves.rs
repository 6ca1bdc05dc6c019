//! The collectives that move bytes, on the CPU. They differ only in their spans: rank s's input for
//! rank r goes to rank r's output for rank s. Every buffer here is contiguous.

use std::ops::Range;

use smallvec::SmallVec;
use symwin_hal::host::{copy_out, copy_piece, hand_over};
use symwin_kernels::abi::PACK_BYTES;

use super::CpuBackend;
use crate::base::{Result, View};
use crate::engine::{Backend, Collective};
use crate::plan::{Algorithm, HOST_STEP_BYTES, Signature, Spans};
use crate::transport::shm::{LEAST_STEP_BYTES, WINDOW_PIECE_BYTES, overlapping_piece, piece};

/// The spans of the input and of the output, by peer.
type Routes = [ByPeer<Range<usize>>; 2];
pub(super) type ByPeer<T> = SmallVec<[T; 8]>;

// What a rank tells at the start of a bulk call: the places of its input and its output among the
// windows, its input's address and its longest span. Uneven counts add each span's start and length.
const SOURCE: usize = 0;
const TARGET: usize = 1;
const ADDRESS: usize = 2;
const LONGEST: usize = 3;
const SPANS: usize = 4;

/// Copies a piece of a span of `whole` bytes, unless it is in place.
///
/// # Safety
/// Both are valid for `bytes`, and are the same or apart.
#[inline]
unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize, whole: usize) {
    if from != to {
        // SAFETY: the caller vouches for both.
        unsafe { copy_piece(from, to, bytes, whole) };
    }
}

/// Copies the first `bytes` of what rank `me` has for itself, which is at least that long.
#[inline]
fn copy_own(request: &Collective<'_>, [sends, receives]: &Routes, me: usize, bytes: usize) {
    let from = request.input.as_ptr().wrapping_add(sends[me].start);
    let to = request.output.as_ptr().wrapping_add(receives[me].start);
    // SAFETY: the spans lie in the buffers, and are the same or apart.
    unsafe { copy(from, to, bytes, request.signature.bytes().max(bytes)) };
}

impl CpuBackend {
    /// Every rank publishes what its input has for the others.
    #[inline]
    pub(super) fn move_at_once(&mut self, request: &Collective<'_>) -> Result<()> {
        let (call, me, input) = (request.signature, self.group.rank, request.input.as_ptr());
        let (inputs, outputs) = Spans::pair(call, me, self.group.size, false);
        let (part, own) = (inputs.part, inputs.of(me));
        let (published, start) =
            if call.kind.is_common() { (part, 0) } else { (part * self.group.size, part * me) };
        let outgoing = self.channel.outgoing(published);
        let to = |sender: usize| request.output.as_ptr().wrapping_add(sender * outputs.stride);
        // SAFETY: the plan keeps a one-shot within a slot, and the peers agreed on the sizes.
        unsafe {
            if !call.kind.is_common() {
                for others in [0..own.start, own.end..inputs.total] {
                    if !others.is_empty() {
                        let (from, to) = (input.add(others.start), outgoing.add(others.start));
                        from.copy_to_nonoverlapping(to, others.len());
                    }
                }
            } else if inputs.total > 0 && inputs.peers != (me..me + 1) {
                input.copy_to_nonoverlapping(outgoing, inputs.total);
            }
            self.channel.step_while(|| {
                if outputs.peers.contains(&me) {
                    copy(input.add(start), to(me), part, part);
                }
            })?;
            for sender in outputs.peers.clone().filter(|&sender| sender != me) {
                let from = self.channel.incoming(sender, published);
                from.add(start).copy_to_nonoverlapping(to(sender), part);
            }
        }
        Ok(())
    }

    /// A first step tells the peers where this rank's buffers are, and the ranks all choose the
    /// same way from what they were told.
    #[inline(never)]
    pub(super) fn move_in_bulk(&mut self, request: &Collective<'_>) -> Result<()> {
        let (call, me, size) = (request.signature, self.group.rank, self.group.size);
        let mut routes = self.routes(request);
        let hazard = call.kind.exchanges() && request.input.is(request.output);
        let place = |view| if hazard { Default::default() } else { self.windows().place(view) };
        let (source, target) = (place(request.input), place(request.output));
        let mut notes = SmallVec::<[u64; 4]>::from([
            source.word,
            target.word,
            if hazard { 0 } else { request.input.address as u64 },
            routes[0].iter().map(Range::len).fold(call.bytes(), usize::max) as u64,
        ]);
        if request.counts.is_some() {
            notes.extend(routes[0].iter().flat_map(|span| [span.start as u64, span.len() as u64]));
        }
        // Half of a rank's own span hides this step's delay, and the other half that of the last.
        let early = match call.kind.splits_output() && !call.kind.pushes() && !call.kind.is_uneven()
        {
            true => routes[1][me].len() / 2,
            false => 0,
        };
        self.channel.tell_while(&notes, || copy_own(request, &routes, me, early))?;
        routes.iter_mut().for_each(|spans| spans[me].start += early);
        let routes = &routes;
        let word = |rank, index| self.channel.word(rank, index, notes.len());

        let as_call = |bytes: usize| Signature { count: bytes / call.dtype.size(), ..call }.pack();
        let sent = |peer| word(peer, SPANS + 2 * me + 1) as usize;
        let disputed =
            |&peer: &usize| request.counts.is_some() && sent(peer) != routes[1][peer].len();
        if let Some(peer) = (0..size).find(disputed) {
            return Err(self.group.dispute(
                peer,
                as_call(sent(peer)),
                as_call(routes[1][peer].len()),
            ));
        }

        // Where the span for this rank starts in a peer's input.
        let start = |peer| match request.counts {
            Some(_) => word(peer, SPANS + 2 * me) as usize,
            None if call.kind.is_common() => 0,
            None => me * call.bytes(),
        };
        let senders = if call.kind.is_from_root() { call.root..call.root + 1 } else { 0..size };
        let all_have = |index| senders.clone().all(|sender| word(sender, index) != 0);
        // Where this rank's span goes in a peer's output.
        let target = |peer| {
            let start = if call.kind.splits_output() { me * call.bytes() } else { 0 };
            Some(target.locate(peer, word(peer, TARGET), start + call.bytes())? + start)
        };
        // A scatter's root could write to every output, but its receivers copy side by side.
        if call.kind.pushes()
            && !(call.kind.is_from_root() && all_have(SOURCE))
            && let Some(targets) = (0..size).map(target).collect::<Option<ByPeer<_>>>()
        {
            self.copy_spans(request.input, &routes[0], &targets, true)?;
            return self.channel.step();
        }

        let longest = (0..size).map(|rank| word(rank, LONGEST)).max().unwrap_or(0) as usize;
        // A gather's senders write to the root, who would otherwise do all the copying.
        let pushes = call.kind.is_to_root() && word(call.root, TARGET) != 0;
        if pushes || all_have(SOURCE) {
            let ([local, other], [spans, other_spans], index) = match pushes {
                true => ([request.input, request.output], [&routes[0], &routes[1]], TARGET),
                false => ([request.output, request.input], [&routes[1], &routes[0]], SOURCE),
            };
            let reach = |(peer, span): (usize, &Range<usize>)| {
                if span.is_empty() || peer == me {
                    return Some((other.address + other_spans[me].start, None));
                }
                let start = if pushes { me * call.bytes() } else { start(peer) };
                let bytes = start.checked_add(span.len())?;
                let (buffer, mapped) = self.windows().reach(peer, word(peer, index), bytes)?;
                Some((buffer + start, Some(mapped)))
            };
            let reached: Option<(ByPeer<_>, ByPeer<_>)> =
                spans.iter().enumerate().map(reach).collect();
            if let Some((remote, _mapped)) = &reached {
                self.copy_spans(local, spans, remote, pushes)?;
            }
            // A rank that has dropped the window cannot reach it.
            if self.channel.all(reached.is_some())? {
                return Ok(());
            }
        } else if self.topology.prefers_cross_memory(call, longest) && all_have(ADDRESS) {
            let source = |peer| word(peer, ADDRESS) as usize + start(peer);
            let sources: ByPeer<_> = (0..size).map(source).collect();
            return self.move_between_processes(request, routes, &sources);
        }
        self.move_through_slots(request, routes, longest)
    }

    fn routes(&self, request: &Collective<'_>) -> Routes {
        let (call, size) = (request.signature, self.group.size);
        let Some(counts) = request.counts else {
            let spans: [Spans; 2] = Spans::pair(call, self.group.rank, size, false).into();
            return spans.map(|spans| (0..size).map(|peer| spans.of(peer)).collect());
        };
        let next = |end: &mut usize, count: &usize| {
            Some(std::mem::replace(end, *end + count * call.dtype.size())..*end)
        };
        counts.each_ref().map(|counts| counts.iter().scan(0, next).collect())
    }

    /// One copy, between the spans of `local` and each peer's in a window, at `remote`.
    fn copy_spans(
        &self,
        local: &View<'_>,
        spans: &[Range<usize>],
        remote: &[usize],
        pushes: bool,
    ) -> Result<()> {
        for number in
            0..spans.iter().map(Range::len).max().unwrap_or(0).div_ceil(WINDOW_PIECE_BYTES)
        {
            self.group.check()?;
            for peer in self.channel.peers().chain([self.group.rank]) {
                let part = piece(spans[peer].clone(), number, WINDOW_PIECE_BYTES);
                let remote = std::ptr::with_exposed_provenance_mut(
                    remote[peer] + part.start - spans[peer].start,
                );
                let local_ranks = local.as_ptr().wrapping_add(part.start);
                let (from, to) = if pushes { (local_ranks, remote) } else { (remote, local_ranks) };
                // SAFETY: the peer's span was checked against its window, and the step said that it is ready.
                unsafe { copy(from, to, part.len(), spans[peer].len()) };
            }
        }
        Ok(())
    }

    /// One copy, by the kernel. `sources` has each peer's address of its span for this rank.
    fn move_between_processes(
        &mut self,
        request: &Collective<'_>,
        routes: &Routes,
        sources: &[usize],
    ) -> Result<()> {
        let (me, receives, cross_memory) =
            (self.group.rank, &routes[1], self.channel.messages.cross_memory());
        for peer in self.channel.peers().filter(|&peer| !receives[peer].is_empty()) {
            let to = request.output.as_ptr().wrapping_add(receives[peer].start);
            // SAFETY: the span lies in the output.
            unsafe {
                cross_memory.read(&self.group, peer, sources[peer], to, receives[peer].len())
            }?;
        }
        self.channel.step_while(|| copy_own(request, routes, me, receives[me].len()))
    }

    /// Two copies, a piece at a time. What is common to all receivers is published once.
    fn move_through_slots(
        &mut self,
        request: &Collective<'_>,
        [sends, receives]: &Routes,
        longest: usize,
    ) -> Result<()> {
        let (input, output, me) =
            (request.input.as_ptr(), request.output.as_ptr(), self.group.rank);
        let (common, most) = (
            request.signature.kind.is_common(),
            self.topology.tile(request.signature, Algorithm::Staged).slice * PACK_BYTES,
        );
        let slice = overlapping_piece(longest, LEAST_STEP_BYTES).min(most);
        let past_caches = self.topology.goes_past_caches(request.signature);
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
                    hand_over(
                        input.add(part.start),
                        outgoing.add(row(peer)),
                        part.len(),
                        past_caches,
                    );
                }
                copy(
                    input.add(of(&sends[me]).start),
                    output.add(of(&receives[me]).start),
                    of(&receives[me]).len(),
                    longest,
                );
                self.channel.step()?;
                for peer in self.channel.peers() {
                    let (part, from) =
                        (of(&receives[peer]), self.channel.incoming(peer, HOST_STEP_BYTES));
                    copy_out(from.add(row(me)), output.add(part.start), part.len(), longest);
                }
            }
        }
        Ok(())
    }
}
