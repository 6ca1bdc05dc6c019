//! The two halves of a dispatch.
//!
//! For a large batch the outbox is a copy too many. So where a token has one row on each rank, such
//! a dispatch sends its routing first, hears where the rows are, and pushes the tokens there.

use std::slice;
use std::sync::atomic::Ordering::Relaxed;

use symwin_hal::host::copy_piece;
use symwin_hal::host::experts::quantize;
use symwin_kernels::abi::PACK_BYTES;
use symwin_kernels::experts::{Entry, REPEAT};

use super::arrivals::Arrivals;
use super::{PUSH, SlotView, gather, pointer, route};
use crate::backend::cpu::CpuBackend;
use crate::base::Result;
use crate::engine::{other_routing, over_capacity};
use crate::memory::Packed;
use crate::plan::{Layout, ScaleFormat};

/// The bytes of a rank's tokens from which a dispatch pays two more steps to save a copy.
const PUSH_BYTES: usize = 128 << 10;

impl SlotView<'_> {
    /// Ranks must agree on this, so it follows from nothing but the settings and the signature.
    fn pushes(self) -> bool {
        let (plan, tag) = (self.plan, self.call.tag);
        !(plan.by_expert() || plan.settings.fp8 || tag.backward)
            && tag.is_in_step()
            && plan.settings.max_tokens * plan.row_bytes() >= PUSH_BYTES
    }

    /// Peers can only reach an output that is the slot's own.
    fn takes_pushes(self) -> bool {
        self.pushes() && self.call.is_slot(self.call.arrays.output.as_ref())
    }

    fn outbox(self, rank: usize, token: usize) -> *mut u8 {
        self.at(rank, self.map.outbox, token * self.plan.wire_bytes().next_multiple_of(PACK_BYTES))
    }

    fn scales(self, rank: usize, offset: usize, row: usize) -> *mut f32 {
        self.at(rank, offset, row * self.plan.groups())
    }

    /// # Safety
    /// `row` is in the batch, and `scales` are those of a token.
    unsafe fn store_scales(self, row: usize, scales: *const f32) {
        let SlotView { plan, map, me, .. } = self;
        let (rows, groups) = (plan.size * plan.settings.max_tokens, plan.groups());
        let by_column = |column| (row / rows * plan.scale_columns() + column) * rows + row % rows;
        // SAFETY: the array has four bytes for each group of each row, and no more columns.
        unsafe {
            let each = (0..groups).map(|group| (group, scales.add(group).read()));
            match plan.settings.scale_format {
                ScaleFormat::Rows => {
                    self.scales(me, map.row_scales, row).copy_from_nonoverlapping(scales, groups)
                }
                ScaleFormat::Columns => each.for_each(|(group, scale)| {
                    self.at::<f32>(me, map.row_scales, by_column(group)).write(scale)
                }),
                ScaleFormat::Ue8m0 => each.for_each(|(group, scale)| {
                    let index = 4 * by_column(group / 4) + group % 4;
                    self.at::<u8>(me, map.row_scales, index).write((scale.to_bits() >> 23) as u8)
                }),
            }
        }
    }
}

impl CpuBackend {
    pub(super) fn dispatch(&mut self, slot: SlotView<'_>) -> Result<()> {
        // Rows with no token keep what they had, so a strided output is read too.
        let output = gather(slot.call.arrays.output.as_ref().filter(|_| slot.call.receives()))?;
        let x = gather(slot.call.arrays.input.as_ref())?;
        if slot.call.sends() {
            self.fill_outbox(slot, x.as_ref().filter(|_| !slot.pushes()))?;
            self.publish(slot)?;
        }
        while slot.call.receives() {
            let arrivals = Arrivals::new(slot, self.collect(slot)?);
            if slot.plan.is_exact() && arrivals.rows != slot.call.rows {
                return Err(self.group.give_up(other_routing(arrivals.rows, slot.call.rows)));
            }
            if arrivals.rows > slot.call.rows {
                return Err(self.group.give_up(over_capacity(arrivals.rows, slot.call.rows)));
            }
            report(slot, &arrivals);
            if let Some(x) = x.as_ref().filter(|_| slot.pushes()) {
                self.channel.step()?;
                push(slot, x);
                self.channel.step()?;
            }
            if let Some(output) = &output {
                fill_gaps(slot, &arrivals, output);
                deliver(slot, &arrivals, output);
            }
            // A rank that has masked this one may have overwritten its outbox: do without it.
            if slot.expellers().is_empty() {
                output.iter().for_each(Packed::scatter);
                break;
            }
        }
        Ok(())
    }

    /// Everything that can refuse the call comes before anything that a peer could see.
    fn fill_outbox(&mut self, slot: SlotView<'_>, x: Option<&Packed<'_>>) -> Result<()> {
        let SlotView { call, plan, map, me, .. } = slot;
        let (settings, arrays) = (&plan.settings, &call.arrays);
        let (choices, groups) = (call.tokens * settings.top_k, plan.groups());
        let made = arrays.ids.as_ref().map(|ids| route(plan, ids)).transpose()?;
        let (entries, tallies): (&[Entry], &[u32]) = match (&made, call.routing) {
            (Some((entries, tallies)), _) => (entries, tallies),
            // SAFETY: the routing holds these, and the call borrows it.
            (None, Some(routing)) => unsafe {
                let tallies = pointer(routing + plan.tallies_offset());
                (
                    slice::from_raw_parts(pointer(routing), choices),
                    slice::from_raw_parts(tallies, plan.bins()),
                )
            },
            (None, None) => (&[], &[]),
        };
        let (weights, scales) = (gather(arrays.weights.as_ref())?, gather(arrays.scales.as_ref())?);
        self.reclaim(slot)?;

        // SAFETY: the arrays have `call.tokens` rows, the outbox has room for `max_tokens`, and no
        // peer reads it now. A bin is below `share`, or is that for the whole rank.
        unsafe {
            slot.at::<Entry>(me, map.entries, 0).copy_from(entries.as_ptr(), entries.len());
            match &weights {
                Some(Packed { view, .. }) => {
                    slot.at::<u8>(me, map.weights, 0).copy_from(view.as_ptr(), view.bytes())
                }
                None => (0..choices).for_each(|index| slot.weight(me, map.weights, index).set(1.0)),
            }
            if let Some(Packed { view, .. }) = &scales {
                slot.at::<u8>(me, map.outbox_scales, 0).copy_from(view.as_ptr(), view.bytes());
            }
            for (x, token) in x.iter().flat_map(|x| (0..call.tokens).map(|token| (&x.view, token)))
            {
                let row = x.as_ptr().add(token * settings.hidden * x.dtype().size());
                if x.dtype() == plan.wire() {
                    copy_piece(row, slot.outbox(me, token), plan.wire_bytes(), x.bytes());
                    continue;
                }
                let out = slice::from_raw_parts_mut(slot.outbox(me, token), settings.hidden);
                let scales =
                    slice::from_raw_parts_mut(slot.scales(me, map.outbox_scales, token), groups);
                quantize(self.isa, (row, x.dtype()), out, scales, settings.round_scales);
            }
            for (bin, &tally) in tallies.iter().enumerate() {
                let (rank, local) = match bin.checked_sub(settings.num_experts) {
                    Some(rank) => (rank, plan.share),
                    None => (bin / plan.share, bin % plan.share),
                };
                if !slot.masked().contains(rank) {
                    slot.set(rank, map.tallies, me * (plan.share + 1) + local, tally);
                }
            }
        }
        Ok(())
    }
}

/// Copies each token to its row on every rank, or into the outbox for one that takes no pushes.
fn push(slot: SlotView<'_>, x: &Packed<'_>) {
    let SlotView { call, plan, map, me, .. } = slot;
    let (bytes, top_k, whole) = (plan.row_bytes(), plan.settings.top_k, x.view.bytes());
    // SAFETY: the entries and `x` are those of `call.tokens` tokens, and ids and rows are checked
    // before they form an address. No rank reads its rows between the two steps.
    unsafe {
        for token in 0..call.tokens {
            let (from, mut staged) = (x.view.as_ptr().add(token * bytes), false);
            for index in (token * top_k..).take(top_k) {
                let Entry { id, position } = slot.get(me, map.entries, index);
                if id as usize >= plan.settings.num_experts || position & REPEAT != 0 {
                    continue;
                }
                let rank = id as usize / plan.share;
                let base: u32 = slot.get(me, map.bases, rank);
                let row = (base & !PUSH) as usize + position as usize;
                if base & PUSH != 0 && row < call.layout.room {
                    copy_piece(from, slot.at(rank, map.results, row * bytes), bytes, whole);
                } else if !std::mem::replace(&mut staged, true) {
                    copy_piece(from, slot.outbox(me, token), bytes, whole);
                }
            }
        }
    }
}

/// Writes the counts and offsets, and tells each rank where its tokens went.
fn report(slot: SlotView<'_>, arrivals: &Arrivals<'_>) {
    let SlotView { plan, map, me, .. } = slot;
    // SAFETY: each index is that of an expert or a rank, or one more in the offsets.
    let set =
        |rank, offset, index, value: usize| unsafe { slot.set(rank, offset, index, value as u32) };
    let takes_pushes = if slot.takes_pushes() { PUSH as usize } else { 0 };
    for (source, &length) in arrivals.lengths.iter().enumerate() {
        slot.control(me).lengths[source].store(length as u32, Relaxed);
        for bin in arrivals.bins().filter(|_| length > 0) {
            let index = if plan.by_expert() { me * plan.share + bin } else { me };
            set(source, map.bases, index, arrivals.base(source, bin) | takes_pushes);
        }
        if !plan.by_expert() {
            set(me, map.counts, source, arrivals.tally(source, plan.share));
            set(me, map.offsets, source, arrivals.base(source, plan.share));
        }
    }
    for expert in 0..plan.local_experts() {
        set(
            me,
            map.expert_counts,
            expert,
            (0..plan.size).map(|source| arrivals.tally(source, expert)).sum(),
        );
        if plan.by_expert() {
            set(me, map.offsets, expert, arrivals.base(0, expert));
        }
    }
    let last = if plan.by_expert() { plan.local_experts() } else { plan.size };
    set(me, map.offsets, last, arrivals.rows);
}

/// Rows with no token get no expert and no weight, and a zone's padding is zeroed whole.
fn fill_gaps(slot: SlotView<'_>, arrivals: &Arrivals<'_>, output: &Packed<'_>) {
    let SlotView { call, plan, map, me, .. } = slot;
    let (bytes, choices) = (plan.wire_bytes(), call.rows * plan.settings.top_k);
    // SAFETY: the zones fit in the batch, whose arrays have `call.rows` rows.
    unsafe {
        if !plan.by_expert() {
            slot.at::<i32>(me, map.row_ids, 0).write_bytes(0xff, choices);
            slot.at::<u8>(me, map.row_weights, 0).write_bytes(0, choices * plan.weight().size());
        }
        for expert in arrivals.bins().filter(|_| plan.settings.layout == Layout::Grouped) {
            let end = arrivals.base(plan.size, expert);
            for row in end..end.next_multiple_of(plan.settings.alignment) {
                output.view.as_ptr().add(row * bytes).write_bytes(0, bytes);
                slot.scales(me, map.row_scales, row).write_bytes(0, plan.groups());
                slot.weight(me, map.row_weights, row).set(0.0);
            }
        }
    }
}

fn deliver(slot: SlotView<'_>, arrivals: &Arrivals<'_>, output: &Packed<'_>) {
    let SlotView { plan, map, me, .. } = slot;
    let (bytes, top_k) = (plan.wire_bytes(), plan.settings.top_k);
    let (fetches, whole) = (!slot.takes_pushes(), arrivals.total() * bytes);
    // SAFETY: `for_each` gives tokens within the outboxes, and rows within the batch.
    arrivals.for_each(|source, token, choices| unsafe {
        for choice in choices {
            let given = slot.weight(source, map.weights, token * top_k + choice.k).get();
            if plan.by_expert() {
                let weight = slot.weight(me, map.row_weights, choice.row);
                weight.set(if choice.repeats { weight.get() + given } else { given });
            } else {
                slot.set(me, map.row_ids, choice.row * top_k + choice.k, choice.expert as i32);
                slot.weight(me, map.row_weights, choice.row * top_k + choice.k).set(given);
            }
            if fetches && !choice.repeats {
                let scales = slot.scales(source, map.outbox_scales, token);
                slot.store_scales(choice.row, scales);
                let row = output.view.as_ptr().add(choice.row * bytes);
                copy_piece(slot.outbox(source, token), row, bytes, whole);
            }
        }
    });
}
