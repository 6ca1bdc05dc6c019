//! Collectives on several hosts.
//!
//! A small call is over with its handshake. In a larger one each rank sends straight to whoever needs
//! its data, and a reduction shares out the elements, so each is summed once, in the fixed tree.
//! Where the groups are subtrees of that tree, an all-reduce sums within them first.

use std::cell::OnceCell;
use std::ops::Range;

use symwin_hal::Operator;
use symwin_hal::host::Partial;

use super::MultinodeCpu;
use super::exchange::{Handshake, LOCKSTEP_BYTES, ROUND_BYTES, Step};
use super::handshake::Records;
use super::piece::{Piece, share};
use crate::backend::cpu::poison;
use crate::base::Result;
use crate::control::Subject;
use crate::engine::{Backend, Collective, Scale};
use crate::memory::Packed;
use crate::plan::{Algorithm, Kind, Signature, Spans, no_data};

/// The scratch has a round's bytes for partial results, and as many for staging.
pub(super) const SCRATCH_BYTES: usize = 2 * ROUND_BYTES;

impl MultinodeCpu {
    pub(super) fn collective(&mut self, number: u64, request: &Collective<'_>) -> Result<()> {
        let (input, output) =
            (Packed::gather(request.input.clone())?, Packed::room_for(request.output.clone())?);
        self.network.attended = Some(self.network.next_ticket());
        let scale = if let Scale::Value(bits) = request.scale { bits } else { 0 };
        let handshake =
            &Handshake { number, call: request.signature, scale, scales: OnceCell::new() };
        let outcome =
            self.run_packed(handshake, request, Piece::of(&input.view), Piece::of(&output.view));
        self.network.attended = None;
        // The peers are in the call by now, so it cannot be taken back.
        outcome.map_err(|error| {
            let error = self.network.group.fail(error);
            self.network.withdraw();
            if handshake.is_over() && request.writes_output(self.rank) {
                poison(&output.view);
            }
            error
        })?;
        if request.writes_output(self.rank) {
            output.scatter();
        }
        Ok(())
    }

    fn run_packed(
        &mut self,
        handshake: &Handshake,
        request: &Collective<'_>,
        input: Piece,
        output: Piece,
    ) -> Result<()> {
        let (&Handshake { number, call, .. }, rank, size) = (handshake, self.rank, self.size());
        let algorithm = request.select(self.topology(), self.windows()).algorithm;
        self.network.group.record.note_algorithm(algorithm);
        let spans = |rank| Spans::pair(call, rank, size, false);
        let is_small = algorithm == Algorithm::OneShot;
        let own = input.cut(0..if is_small { spans(rank).0.total } else { 0 });
        let own = if own.bytes == 0 {
            &[]
        } else {
            // SAFETY: it is a part of the input.
            unsafe { std::slice::from_raw_parts(own.pointer(), own.bytes) }
        };
        let (ranks, subject) = (Vec::from_iter(0..size), Subject::Call(number, call.pack()));
        let step = &Step { subject, call, ranks: &ranks, own: rank, handshake };
        if !algorithm.is_bulk() {
            let records = self.handshake_for(handshake, own)?;
            return if is_small { self.finish_small(step, &records, output) } else { Ok(()) };
        }
        // A rank that has its host to itself opens the call while its first data is on the way.
        if self.local_ranks().len() > 1 {
            self.handshake_for(handshake, &[])?;
        } else {
            self.network.membership.record_call(number, call);
        }
        let (inputs, outputs) = spans(rank);
        match (call.kind, request.counts) {
            (_, Some(counts)) => {
                let cut = |whole: Piece, counts: &[usize]| {
                    let ends = counts.iter().scan(0, |end, count| {
                        Some(std::mem::replace(end, *end + count * call.dtype.size())..*end)
                    });
                    ends.map(|range| whole.cut(range)).collect::<Vec<_>>()
                };
                let (sends, receives) = (cut(input, &counts[0]), cut(output, &counts[1]));
                self.exchange_pieces(step, |peer| (sends[peer], receives[peer]))?;
                // Only the two ends of a wrong count see it, and no other rank may go on.
                self.shake_hands(number, call, 0, &[]).map(drop)
            }
            (Kind::AllReduce, _) => match self.subtree_partial(call) {
                Some(partial) => self.all_reduce_by_groups(request, step, partial, input, output),
                None => self.all_reduce(step, input, output),
            },
            (Kind::Reduce, _) => self.reduce(step, input, output),
            (Kind::ReduceScatter, _) => {
                self.reduce_scatter(step, |peer| input.cut(inputs.of(peer)), output)
            }
            (Kind::Broadcast, _) => {
                self.broadcast(step, if rank == call.root { input } else { output })
            }
            (Kind::AllToAll, _) => self.all_to_all(step, input, output),
            (
                Kind::AllGather | Kind::Gather | Kind::Scatter | Kind::UnevenAllToAll | no_data!(),
                _,
            ) => self.exchange_pieces(step, |peer| {
                (input.cut(inputs.of(peer)), output.cut(outputs.of(peer)))
            }),
        }
    }

    /// Every rank's whole input is in its record.
    fn finish_small(&self, step: &Step<'_>, records: &Records, output: Piece) -> Result<()> {
        let spans = |rank| Spans::pair(step.call, rank, self.size(), false);
        let source = |peer| {
            let data = records
                .data(peer)
                .get(spans(peer).0.of(self.rank))
                .ok_or_else(|| self.nonsense())?;
            Ok(Piece { address: data.as_ptr().expose_provenance(), bytes: data.len() })
        };
        let (sources, outputs) =
            ((0..self.size()).map(source).collect::<Result<Vec<_>>>()?, spans(self.rank).1);
        if step.call.kind.reduces() {
            let sources: Vec<_> =
                sources.iter().map(|source| source.pointer().cast_const()).collect();
            step.reduce(&sources, output.cut(outputs.of(self.rank)));
        } else {
            sources
                .iter()
                .enumerate()
                .for_each(|(peer, source)| source.copy_to(output.cut(outputs.of(peer))));
        }
        Ok(())
    }

    /// One of two parts of the scratch. Its pages are only taken when they are used.
    fn room(&mut self, index: usize) -> Piece {
        self.scratch.reserve_exact(SCRATCH_BYTES);
        Piece {
            address: self.scratch.as_mut_ptr().expose_provenance() + index * ROUND_BYTES,
            bytes: ROUND_BYTES,
        }
    }

    /// Each rank has its own `part`, and gets the others.
    fn all_gather(&mut self, step: &Step<'_>, part: impl Fn(usize) -> Piece) -> Result<()> {
        self.exchange_pieces(step, |place| {
            if place == step.own { Default::default() } else { (part(step.own), part(place)) }
        })
    }

    fn all_reduce(&mut self, step: &Step<'_>, input: Piece, output: Piece) -> Result<()> {
        let count = step.ranks.len();
        // Two ranks send no more if each sums the whole, and save a trip. In lockstep, halves are faster.
        if count == 2 && !LOCKSTEP_BYTES.contains(&(input.bytes / 2)) {
            return self.reduce_scatter(step, |_| input, output);
        }
        self.reduce_scatter(step, |place| input.part(place, count), output.part(step.own, count))?;
        self.all_gather(step, |place| output.part(place, count))
    }

    fn reduce(&mut self, step: &Step<'_>, input: Piece, output: Piece) -> Result<()> {
        let (room, count, root) = (self.room(1), step.ranks.len(), step.call.root);
        for start in (0..input.bytes).step_by(ROUND_BYTES) {
            let (input, output) =
                (input.cut(start..start + ROUND_BYTES), output.cut(start..start + ROUND_BYTES));
            let own = room.cut(0..input.part(step.own, count).bytes);
            self.reduce_scatter(step, |place| input.part(place, count), own)?;
            self.exchange_pieces(step, |place| {
                (if place == root { own } else { Piece::default() }, output.part(place, count))
            })?;
        }
        Ok(())
    }

    /// The root sends each rank a part, and they pass their parts to each other.
    fn broadcast(&mut self, step: &Step<'_>, whole: Piece) -> Result<()> {
        let (root, own, nothing) = (step.call.root, step.own, Piece::default());
        let part =
            |place: usize| whole.part(place - usize::from(place > root), step.ranks.len() - 1);
        self.exchange_pieces(step, |place| match (own == root, place == root) {
            (true, false) => (part(place), nothing),
            (false, true) => (nothing, part(own)),
            _ => (nothing, nothing),
        })?;
        let is_idle = |place| place == own || place == root || own == root;
        self.exchange_pieces(step, |place| {
            if is_idle(place) { (nothing, nothing) } else { (part(own), part(place)) }
        })
    }

    /// In place, a rank receives into its scratch, round by round. Both ends of a piece must cut it
    /// alike, so all ranks take those rounds if any does.
    fn all_to_all(&mut self, step: &Step<'_>, input: Piece, output: Piece) -> Result<()> {
        let (count, part, is_in_place) =
            (step.ranks.len(), step.call.bytes(), input.address == output.address);
        let (room, mut width) = (self.room(0), ROUND_BYTES / count / 64 * 64);
        if part > width {
            self.ensure_handshake(step)?;
            let all = self.share_value(step.handshake.number, step.call, &is_in_place)?;
            width = if all.contains(&true) { width } else { part };
        }
        for start in (0..part).step_by(width) {
            let piece = |whole: Piece, place: usize| {
                whole.cut(place * part..(place + 1) * part).cut(start..start + width)
            };
            let target = |place: usize| match is_in_place {
                true => room.cut(place * width..place * width + piece(output, place).bytes),
                false => piece(output, place),
            };
            self.exchange_pieces(step, |place| (piece(input, place), target(place)))?;
            if is_in_place {
                (0..count).for_each(|place| target(place).copy_to(piece(output, place)));
            }
        }
        Ok(())
    }

    /// A group's partial result, if going through one keeps the bits and saves the network. Half
    /// of what crosses is then accumulators, where otherwise each rank of a group sends elements.
    fn subtree_partial(&self, call: Signature) -> Option<Partial> {
        let (ranks, partial) =
            (self.local_ranks().len(), Partial::new(call.dtype, call.op, self.size()));
        let are_subtrees = ranks.is_power_of_two() && self.hosts.iter().all(|g| g.len() == ranks);
        let saves = partial.size() + call.dtype.size() < 2 * ranks * call.dtype.size();
        (are_subtrees && saves).then_some(partial)
    }

    /// Each rank of a group takes a part, and reduces it with the rank in its place in every other.
    fn all_reduce_by_groups(
        &mut self,
        request: &Collective<'_>,
        step: &Step<'_>,
        partial: Partial,
        input: Piece,
        output: Piece,
    ) -> Result<()> {
        let (local_ranks, dtype) = (self.local_ranks(), step.call.dtype);
        let (place, staged, kept) = (self.rank - local_ranks.start, self.room(0), self.room(1));
        let rail: Vec<_> = self.hosts.iter().map(|host| host.start + place).collect();
        let op = Operator::Plain(partial.combine);
        let combine = |kind, count| Signature { kind, count, dtype: partial.number, op, root: 0 };
        let across =
            Step { call: combine(Kind::AllReduce, 0), ranks: &rail, own: self.host, ..*step };
        let within = |backend: &mut Self, signature: Signature, from: Piece, to: Piece| {
            let (input, output) = (&from.view(signature.dtype), &to.view(signature.dtype));
            backend.local.collective(
                step.handshake.number,
                &Collective { signature, input, output, ..*request },
            )
        };
        let width = ROUND_BYTES / partial.size() * dtype.size();
        for start in (0..input.bytes).step_by(width) {
            let (input, output) =
                (input.cut(start..start + width), output.cut(start..start + width));
            let count = input.bytes / dtype.size();
            let each = count.div_ceil(local_ranks.len());
            let (mut whole, mut result) = (input, output);
            if !partial.is_plain() || each * local_ranks.len() != count {
                (whole, result) = (
                    staged.cut(0..each * local_ranks.len() * partial.size()),
                    staged.cut(0..each * local_ranks.len() * dtype.size()),
                );
                // SAFETY: both have room for `count`, and the padding is in the scratch.
                unsafe {
                    partial.lift(input.pointer(), whole.pointer(), count, step.handshake.scale);
                    let padding = whole.cut(count * partial.size()..whole.bytes);
                    padding.pointer().write_bytes(0, padding.bytes);
                }
            }
            let (own, finished) = (
                kept.cut(0..each * partial.size()),
                result.cut(place * each * dtype.size()..(place + 1) * each * dtype.size()),
            );
            within(self, combine(Kind::ReduceScatter, each * partial.numbers), whole, own)?;
            if partial.is_plain() {
                self.all_reduce(&across, own, finished)?;
            } else {
                self.all_reduce_and_finish(&across, partial, own, finished)?;
            }
            let gather = Signature { count: each, dtype, ..Signature::of(Kind::AllGather) };
            within(self, gather, finished, result)?;
            if result.address != output.address {
                result.copy_to(output);
            }
        }
        Ok(())
    }

    /// An all-reduce of accumulators, whose results go round as elements. It overwrites `input`.
    fn all_reduce_and_finish(
        &mut self,
        step: &Step<'_>,
        partial: Partial,
        input: Piece,
        output: Piece,
    ) -> Result<()> {
        let (dtype, count) = (step.handshake.call.dtype, input.bytes / partial.size());
        let part = |piece: Piece, size: usize, place| {
            let Range { start, end } = share(count, place, step.ranks.len());
            piece.cut(start * size..end * size)
        };
        let (total, finished) =
            (part(input, partial.size(), step.own), part(output, dtype.size(), step.own));
        self.reduce_scatter(step, |place| part(input, partial.size(), place), total)?;
        // SAFETY: both have the same count, and are apart.
        unsafe {
            partial.finish(total.pointer(), finished.pointer(), total.bytes / partial.size())
        };
        let narrow = Step { call: Signature { dtype, ..step.call }, ..*step };
        self.all_gather(&narrow, |place| part(output, dtype.size(), place))
    }
}
