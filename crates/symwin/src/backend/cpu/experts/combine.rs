//! The two halves of a combine.

use std::borrow::Cow;
use std::slice;
use std::sync::atomic::Ordering::Relaxed;

use symwin_hal::host::copy_piece;
use symwin_hal::host::experts::add_up;
use symwin_kernels::experts::{Entry, REPEAT};

use super::arrivals::Arrivals;
use super::{PUSH, SlotView, Weight, gather, id_at, pointer};
use crate::backend::cpu::CpuBackend;
use crate::base::Result;
use crate::engine::unsent;
use crate::memory::Packed;

impl<'a> SlotView<'a> {
    fn result(self, rank: usize, row: usize) -> *mut u8 {
        let offset = row * self.result_bytes();
        match self.remote(rank) {
            Some(remote) => pointer(remote.returns + offset),
            None => self.at(rank, self.map.results, offset),
        }
    }

    fn result_bytes(self) -> usize {
        self.call.columns().len() * self.plan.settings.dtype.size()
    }

    /// The call's columns of a row of its input or output.
    fn row_of(self, array: &Packed<'_>, row: usize) -> *mut u8 {
        let first = self.call.columns().start * self.plan.settings.dtype.size();
        array.view.as_ptr().wrapping_add(row * self.plan.row_bytes() + first)
    }

    /// The choices that a combine adds up: the dispatch's, or for each of its own `ids`, one of
    /// the dispatch's that has the same expert.
    fn choices(self, ids: Option<&Packed<'_>>) -> Result<Cow<'a, [Entry]>> {
        let (top_k, first) = (self.plan.settings.top_k, self.at(self.me, self.map.entries, 0));
        // SAFETY: the slot has the entries of the batch's tokens, and only a dispatch writes them.
        let sent: &[Entry] = unsafe { slice::from_raw_parts(first, self.call.tokens * top_k) };
        let Some(ids) = ids else { return Ok(sent.into()) };
        let find = |index: usize| {
            // SAFETY: the call has checked that there is an id for each entry.
            let (token, id) = (index / top_k, unsafe { id_at(ids, index) });
            let candidates = [&sent[index], &Entry { id: -1, position: 0 }].into_iter();
            let mut candidates = candidates.chain(&sent[token * top_k..][..top_k]).copied();
            candidates
                .find(|entry| id == i64::from(entry.id))
                .ok_or_else(|| unsent(token, index % top_k))
        };
        (0..sent.len()).map(find).collect()
    }

    fn gradient(self, rank: usize, row: usize, k: usize) -> Weight {
        let index = self.weight_index(row, k);
        match self.remote(rank) {
            Some(remote) => Weight::at(pointer(remote.returned_weights), index, self.plan.weight()),
            None => self.weight(rank, self.map.row_weights, index),
        }
    }

    /// The number, among a batch's weights, of that of choice `k` in a row.
    fn weight_index(self, row: usize, k: usize) -> usize {
        if self.plan.by_expert() { row } else { row * self.plan.settings.top_k + k }
    }
}

impl CpuBackend {
    pub(super) fn combine(&mut self, slot: SlotView<'_>) -> Result<()> {
        let arrays = &slot.call.arrays;
        let (y, weights) = (gather(arrays.input.as_ref())?, gather(arrays.weights.as_ref())?);
        let gradients = weights.as_ref().filter(|_| slot.call.tag.backward);
        // A later part keeps the columns of those before.
        let prepare = if slot.call.tag.part > 0 { Packed::gather } else { Packed::room_for };
        let output = arrays.output.clone().map(prepare).transpose()?;
        let weights_output = arrays.ids.clone().filter(|_| slot.call.tag.backward);
        let weights_output = weights_output.map(Packed::room_for).transpose()?;
        let ids = gather(arrays.ids.as_ref().filter(|_| !slot.call.tag.backward))?;
        let choices = slot.choices(ids.as_ref()).map_err(|error| self.group.give_up(error))?;
        if let Some(y) = &y {
            if !slot.call.is_slot(arrays.input.as_ref()) {
                stage(slot, y, gradients);
            }
            self.publish(slot)?;
        }
        while let Some(output) = &output {
            self.collect(slot)?;
            self.bring_home(
                slot,
                &choices,
                y.as_ref(),
                weights.as_ref(),
                output,
                weights_output.as_ref(),
            );
            // A rank that has masked this one may have overwritten its results: do without it.
            if slot.expellers().is_empty() {
                slot.set_busy(false);
                weights_output.iter().chain([output]).for_each(Packed::scatter);
                break;
            }
        }
        Ok(())
    }

    /// This rank's own rows are read from `y`, if the call still has it.
    fn bring_home(
        &self,
        slot: SlotView<'_>,
        choices: &[Entry],
        y: Option<&Packed<'_>>,
        weights: Option<&Packed<'_>>,
        output: &Packed<'_>,
        weights_output: Option<&Packed<'_>>,
    ) {
        let SlotView { call, plan, map, me, .. } = slot;
        let (settings, columns, masked) = (&plan.settings, call.columns().len(), slot.masked());
        let (weighs, mut terms) = (plan.by_expert() && !call.tag.backward, Vec::new());
        // SAFETY: the entries and the outputs are those of `call.tokens` tokens, and ids and rows
        // are checked before they form an address.
        unsafe {
            let locate = |Entry { id, position }| {
                let (expert, rank) = (id as usize, id as usize / plan.share);
                if expert >= settings.num_experts || masked.contains(rank) {
                    return None;
                }
                let base: u32 =
                    slot.get(me, map.bases, if plan.by_expert() { expert } else { rank });
                let row = (base & !PUSH) as usize + (position & !REPEAT) as usize;
                let room = slot
                    .remote(rank)
                    .map_or(call.layout.room, |remote| remote.return_rows as usize);
                (row < if rank == me { call.rows } else { room }).then_some((rank, row))
            };
            for token in 0..call.tokens {
                terms.clear();
                for (k, index) in (token * settings.top_k..).take(settings.top_k).enumerate() {
                    let entry = choices[index];
                    let place = locate(entry);
                    if let Some(Packed { view, .. }) = weights_output {
                        let gradient =
                            place.map_or(0.0, |(rank, row)| slot.gradient(rank, row, k).get());
                        Weight::at(view.as_ptr(), index, plan.weight()).set(gradient);
                    }
                    if let Some((rank, row)) =
                        place.filter(|_| weighs || entry.position & REPEAT == 0)
                    {
                        let own = y.filter(|_| rank == me).map(|y| slot.row_of(y, row));
                        let weight = match weights {
                            _ if !weighs => 1.0,
                            Some(own) => Weight::at(own.view.as_ptr(), index, plan.weight()).get(),
                            None => slot.weight(me, map.weights, index).get(),
                        };
                        terms.push((own.unwrap_or(slot.result(rank, row)).cast_const(), weight));
                    }
                }
                add_up(self.isa, settings.dtype, &terms, slot.row_of(output, token), columns);
            }
        }
    }
}

/// Copies the rows that have a token into the slot, with the gradients of their weights. The
/// outboxes still hold the dispatch's routing, which says which those are.
fn stage(slot: SlotView<'_>, y: &Packed<'_>, gradients: Option<&Packed<'_>>) {
    let SlotView { call, plan, map, me, .. } = slot;
    let lengths = slot.control(me).lengths[..plan.size].iter();
    let arrivals =
        Arrivals::new(slot, lengths.map(|length| length.load(Relaxed) as usize).collect());
    let (bytes, whole) = (slot.result_bytes(), arrivals.total() * slot.result_bytes());
    // SAFETY: `for_each` gives rows within the batch, whose shape the inputs have.
    arrivals.for_each(|source, _, choices| unsafe {
        for choice in choices {
            if !(choice.repeats || (source == me && call.receives())) {
                copy_piece(slot.row_of(y, choice.row), slot.result(me, choice.row), bytes, whole);
            }
            if let Some(Packed { view, .. }) = gradients {
                let index = slot.weight_index(choice.row, choice.k);
                let gradient = Weight::at(view.as_ptr(), index, plan.weight()).get();
                slot.weight(me, map.row_weights, index).set(gradient);
            }
        }
    });
}
