//! Launching the kernels of routing, dispatch and combine.

use std::ops::Range;

use symwin_hal::gpu::Current;
use symwin_kernels::abi::{self, APART, Launch, PACK_BYTES};
use symwin_kernels::experts::{
    self as kernels, COPY_PACKS, Divisor, ExpertsLaunch, MultinodeLaunch, RemoteSlots, SUM_PACKS,
};
use symwin_kernels::rows::{Access, Matrix};
use symwin_kernels::{KernelName, Program};

use super::GpuBackend;
use crate::base::{DType, Dim, Geometry, Result, View, invalid};
use crate::engine::{Exchange, Route};
use crate::gpu::{Admission, matrix};
use crate::memory::Symmetric;
use crate::plan::{Kind, MoePlan, MoeTag, ScaleFormat, Signature};

/// The bytes of tokens for each thread from which a dispatch pays two more steps to save a copy.
const PUSH_BYTES: usize = 256;

pub(super) fn program(plan: &MoePlan) -> Program {
    let element = plan.settings.dtype.device_name();
    match (plan.only_writes, plan.local_ranks.len() < plan.size) {
        (true, multinode) => Program::InboxExperts { element, multinode },
        (false, true) => Program::MultinodeExperts { element },
        (false, false) => Program::Experts { element },
    }
}

/// Some columns of a view whose rows have `length`.
fn narrow<'a>(view: &View<'a>, length: usize, columns: &Range<usize>) -> Result<View<'a>> {
    if columns.len() == length || view.is_empty() {
        return Ok(view.clone());
    }
    let whole = [Dim { length: view.len(), stride: view.dtype().size() as isize }];
    let dims = if view.layout.is_contiguous() { &whole[..] } else { view.layout.dims() };
    let Some((last, outer)) = dims.split_last().filter(|(last, _)| last.length % length == 0)
    else {
        return Err(invalid!("a combine in parts needs rows that lie along one dimension"));
    };
    let rows = Dim { length: last.length / length, stride: last.stride * length as isize };
    let inner = [rows, Dim { length: columns.len(), ..*last }];
    let (shape, strides): (Vec<_>, Vec<_>) =
        outer.iter().chain(&inner).map(|dim| (dim.length, dim.stride)).unzip();
    let data = view.as_ptr().wrapping_offset(last.stride * columns.start as isize);
    // SAFETY: its elements are some of those of `view`.
    unsafe { View::from_raw_strided(data, &shape, &strides, view.dtype(), view.device()) }
}

/// An array as rows of `length`. One that is absent has no address.
fn rows_of(view: Option<&View<'_>>, length: usize) -> Matrix {
    let describe = |view: &View<'_>| matrix(view, length, PACK_BYTES / view.dtype().size());
    view.filter(|view| !view.is_empty()).map(describe).unwrap_or_default()
}

/// Where a launch waits for its peers.
#[derive(Clone, Copy)]
enum Waits {
    Never,
    /// In `experts_await`, before it.
    Ahead,
    /// It is a collective with this number and signature. It waits in a gate if it is large, and else itself, with a
    /// deputy. The wait for a slot that `is_unreturned` comes before the deputy could take over.
    InStep {
        call: (u64, Signature),
        is_unreturned: bool,
    },
}

fn when(condition: bool, option: u32) -> u32 {
    if condition { option } else { 0 }
}

impl GpuBackend {
    pub(super) fn route(
        &mut self,
        current: &Current,
        &Route { plan, ids, counts, address: routing }: &Route<'_>,
    ) -> Result<()> {
        let signature = MoeTag { apart: true, ..MoeTag::default() }.signature(Kind::Dispatch);
        let mut parameter =
            self.describe(plan, signature, ids.len() / plan.settings.top_k, Some(ids));
        (parameter.routing, parameter.partials) =
            (routing as u64, (routing + plan.partials_offset()) as u64);
        parameter.scales = rows_of(counts, plan.settings.num_experts);
        let remote = (plan.local_ranks.len() < plan.size).then(RemoteSlots::default);
        self.queue_experts(
            current,
            plan,
            (KernelName::Route, parameter.routers as usize),
            (&parameter, remote.as_ref()),
            Waits::Never,
        )
    }

    pub(super) fn exchange(
        &mut self,
        current: &Current,
        number: u64,
        call: &Exchange<'_>,
    ) -> Result<()> {
        let Exchange { plan, tag, arrays, .. } = call;
        let (settings, signature) = (&plan.settings, call.signature());
        let combines = call.kind == Kind::Combine;
        let columns = if combines { call.columns() } else { 0..settings.hidden };
        let [input, output] = [&arrays.input, &arrays.output].map(|view| {
            view.as_ref().map(|view| narrow(view, settings.hidden, &columns)).transpose()
        });
        let (input, output, hidden) = (input?, output?, columns.len());
        let (input, row_bytes) = (input.as_ref(), hidden * settings.dtype.size());
        let symmetric = |memory: &Symmetric| abi::Symmetric {
            base: memory.base as u64,
            stride: memory.stride as u64,
        };
        let weights = if tag.backward { plan.row_weights() } else { settings.top_k };
        let mut parameter = ExpertsLaunch {
            slot: symmetric(call.slot),
            masks: symmetric(call.masks),
            capacity: call.rows as u32,
            room: call.layout.room as u32,
            serial: call.serial,
            map: call.layout.map,
            inboxes: call.layout.inboxes,
            routing: call.routing.unwrap_or(0) as u64,
            partials: (call.slot.part(plan.local_rank()) + call.layout.map.partials) as u64,
            hidden: hidden as u32,
            input: rows_of(input, hidden),
            output: rows_of(output.as_ref(), hidden),
            weights: rows_of(arrays.weights.as_ref(), weights),
            scales: match tag.part {
                0 => rows_of(arrays.scales.as_ref(), plan.groups()),
                _ => rows_of(arrays.output.as_ref(), settings.hidden),
            },
            ..self.describe(plan, signature, call.tokens, arrays.ids.as_ref())
        };

        let (blocks, lanes) = (self.experts_blocks(plan), self.rank.topology.lanes);
        let segments = |bytes: usize, each| Divisor::new(bytes.div_ceil(PACK_BYTES * lanes * each));
        let copied_bytes = if combines { row_bytes } else { plan.wire_bytes() };
        parameter.segments = segments(copied_bytes, COPY_PACKS);

        // Ranks must agree on this, so it follows from nothing but the settings and the signature.
        let threads = blocks * self.experts_threads();
        let pushes = !(combines || settings.fp8 || tag.backward)
            && tag.is_in_step()
            && settings.layout.is_compact()
            && settings.max_tokens * plan.row_bytes() >= threads * PUSH_BYTES;
        let reads_own = combines
            && call.receives()
            && input.is_some()
            && parameter.input.access != Access::Bytes;
        let routers = parameter.routers as usize;
        parameter.stagers = if combines {
            let idle = call.is_slot(input) && !plan.only_writes || (reads_own && plan.size == 1);
            if idle && !tag.weight_gradients { 0 } else { blocks }
        } else {
            let bytes = input.filter(|_| !pushes).map_or(0, View::bytes);
            match bytes.div_ceil(self.experts_threads() * COPY_PACKS * PACK_BYTES) {
                ..=1 => routers,
                busy => blocks.min(1 + busy).max(routers),
            }
        } as u32;
        let aligned = row_bytes.is_multiple_of(PACK_BYTES)
            && [&parameter.input, &parameter.output]
                .iter()
                .all(|rows| rows.access == Access::Packs);
        parameter.options |= when(call.sends(), kernels::SENDS)
            | when(call.receives(), kernels::RECEIVES)
            | when(tag.backward, kernels::BACKWARD)
            | when(tag.weight_gradients, kernels::WEIGHT_GRADIENTS)
            | when(settings.fp8 && arrays.scales.is_none(), kernels::QUANTIZES)
            | when(reads_own, kernels::OWN_IN_PLACE)
            | when(aligned, kernels::ALIGNED)
            | when(tag.part > 0, kernels::AGAIN)
            | when(combines, kernels::COMBINES)
            | when(plan.is_exact(), kernels::EXACT)
            | when(pushes, kernels::PUSH_STEPS)
            | when(pushes && call.is_slot(arrays.output.as_ref()), kernels::TAKES_PUSHES);
        // A peer checks a row's number against the slot's room, so only as many rows can be offered.
        let may_offer = combines
            && hidden == settings.hidden
            && aligned
            && parameter.stagers > 0
            && call.rows == call.layout.room
            && tag.is_in_step()
            && !(tag.weight_gradients || plan.only_writes);
        if let Some(place) =
            input.filter(|_| may_offer).and_then(|it| self.rank.register(current, it))
        {
            parameter.launch.input_place = place;
        }
        let lean = aligned
            && tag.is_in_step()
            && !(tag.backward || settings.layout.is_compact() || plan.only_writes)
            && [&parameter.ids, &parameter.weights, &parameter.scales]
                .iter()
                .all(|rows| rows.access != Access::Bytes)
            && if combines { call.is_slot(input) } else { routers == 1 && call.routing.is_none() };
        parameter.sum_segments = segments(row_bytes, if lean { 1 } else { SUM_PACKS });
        let kernel = match (combines, lean) {
            (false, false) => KernelName::Dispatch,
            (false, true) => KernelName::DispatchLean,
            (true, false) => KernelName::Combine,
            (true, true) => KernelName::CombineLean,
        };
        let remote = call.remote_slot.map(|remote_slot| &remote_slot.mirrors);
        let mut queue = |kernel, parameter: &ExpertsLaunch, waits| {
            self.queue_experts(current, plan, (kernel, blocks), (parameter, remote), waits)
        };
        let is_unreturned = call.is_unreturned && !combines;
        if tag.is_in_step() {
            return queue(
                kernel,
                &parameter,
                Waits::InStep { call: (number, signature), is_unreturned },
            );
        }
        // Only one launch of a call leaves its times.
        let half = |other: u32, is_timed| ExpertsLaunch {
            launch: Launch {
                stamps: if is_timed { parameter.launch.stamps } else { 0 },
                ..parameter.launch
            },
            options: parameter.options & !other,
            ..parameter
        };
        if call.sends() {
            let waits = if is_unreturned { Waits::Ahead } else { Waits::Never };
            queue(kernel, &half(kernels::RECEIVES, !call.receives()), waits)?;
        }
        if call.sends() && remote.is_some() {
            queue(KernelName::SendRemote, &half(0, false), Waits::Never)?;
            call.wake_proxy();
        }
        if call.receives() {
            queue(kernel, &half(kernels::SENDS, true), Waits::Ahead)?;
        }
        Ok(())
    }

    /// Every launch on a slot has the same blocks, on every rank.
    fn experts_blocks(&self, plan: &MoePlan) -> usize {
        let segment_bytes = self.rank.topology.lanes * COPY_PACKS * PACK_BYTES;
        (plan.worst_rows() * plan.row_bytes())
            .div_ceil(segment_bytes)
            .min(self.rank.topology.blocks)
    }

    fn experts_threads(&self) -> usize {
        kernels::THREADS.min(self.rank.topology.threads)
    }

    /// The part of the parameter that every kernel reads.
    fn describe(
        &self,
        plan: &MoePlan,
        call: Signature,
        tokens: usize,
        ids: Option<&View<'_>>,
    ) -> ExpertsLaunch {
        let (settings, blocks) = (&plan.settings, self.experts_blocks(plan));
        let flags = when(!MoeTag::of(call).is_in_step(), APART);
        // A second router pays once a thread would have more than two choices.
        let wanted = (tokens * settings.top_k).div_ceil(2 * self.experts_threads());
        let routers = wanted.clamp(1, plan.most_routers().min(blocks));
        ExpertsLaunch {
            launch: Launch { signature: call.pack(), flags, ..self.rank.base },
            layout: settings.layout as u32,
            options: when(settings.masking, kernels::MASKS)
                | when(settings.round_scales, kernels::ROUNDS_SCALES)
                | when(settings.scale_format == ScaleFormat::Columns, kernels::SCALES_BY_COLUMN)
                | when(settings.scale_format == ScaleFormat::Ue8m0, kernels::SCALE_EXPONENTS)
                | when(ids.is_some_and(|ids| ids.dtype() == DType::I64), kernels::WIDE_IDS),
            experts: settings.num_experts as u32,
            share: Divisor::new(plan.share),
            top_k: Divisor::new(settings.top_k),
            ranks: Divisor::new(plan.size),
            blocks: Divisor::new(blocks),
            local: plan.local_experts() as u32,
            tokens: tokens as u32,
            routers: routers as u32,
            routed: tokens.div_ceil(routers) as u32,
            max_tokens: settings.max_tokens as u32,
            hidden: settings.hidden as u32,
            alignment: settings.alignment as u32,
            wire_bytes: plan.wire_bytes() as u32,
            groups: plan.groups() as u32,
            ids: rows_of(ids, settings.top_k),
            ..ExpertsLaunch::default()
        }
    }

    fn queue_experts(
        &mut self,
        current: &Current,
        plan: &MoePlan,
        (kernel, blocks): (KernelName, usize),
        (parameter, remote): (&ExpertsLaunch, Option<&RemoteSlots>),
        waits: Waits,
    ) -> Result<()> {
        let (module, mut job) = (self.rank.module(current, program(plan), None)?, *parameter);
        let (mut admission, call, waits_ahead) = match waits {
            Waits::Never => (Admission::default(), None, false),
            Waits::Ahead => (Admission::default(), None, true),
            Waits::InStep { call, is_unreturned } => {
                let is_gated = job.options & kernels::PUSH_STEPS != 0
                    || self.rank.topology.gates(plan.settings.max_tokens * plan.row_bytes());
                let admission = self.rank.admission(current, is_gated, &mut job.launch, blocks)?;
                (admission, Some(call), is_unreturned)
            }
        };
        if waits_ahead && blocks > 1 {
            admission.await_with(module.kernel(KernelName::AwaitExperts), &mut job.launch);
        }
        let kernel =
            (module.kernel(kernel), Geometry::new(blocks as u32, self.experts_threads() as u32));
        // SAFETY: every kernel of the program takes this parameter. The views vouch for the caller's
        // arrays, and slots, staging areas and routings are only freed after queued work has run.
        unsafe {
            match remote {
                Some(&remote) => {
                    let both = MultinodeLaunch { job, remote };
                    self.rank.launch_admitted(current, admission, kernel, &both, call)
                }
                None => self.rank.launch_admitted(current, admission, kernel, &job, call),
            }
        }
    }
}
