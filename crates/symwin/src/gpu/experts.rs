//! Launching the kernels of routing, dispatch and combine.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use symwin_hal::gpu::Registration;
use symwin_kernels::Program;
use symwin_kernels::abi::{self, APART, Launch, PACK_BYTES};
use symwin_kernels::experts::{
    self as kernels, COPY_PACKS, Divisor, ExpertsLaunch, Far, FarLaunch, SUM_PACKS,
};
use symwin_kernels::rows::{Access, Matrix};

use super::Engine;
use super::rows::matrix;
use super::traffic::Deferred;
use crate::layout::Dim;
use crate::memory::Symmetric;
use crate::moe::{Exchange, Note, Plan};
use crate::signature::{Kind, Signature};
use crate::{DType, Result, View, invalid};

/// The bytes of tokens for each thread from which a dispatch pays two more steps to save a copy.
const PUSH_BYTES: usize = 256;

fn program(plan: &Plan) -> Program {
    let element = plan.settings.dtype.device_name();
    match plan.near.len() == plan.size {
        true => Program::Experts { element },
        false => Program::FarExperts { element },
    }
}

/// Some columns of a view whose rows have `length`.
fn narrow<'a>(view: &View<'a>, length: usize, columns: &Range<usize>) -> Result<View<'a>> {
    if columns.len() == length || view.is_empty() {
        return Ok(view.clone());
    }
    let whole = [Dim { length: view.len(), stride: view.dtype().size() as isize }];
    let dims = if view.layout.is_contiguous() { &whole[..] } else { &view.layout.dims };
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

fn when(condition: bool, option: u32) -> u32 {
    if condition { option } else { 0 }
}

impl Engine {
    /// Loads every kernel now, while no rank can be spinning in one.
    pub fn load_experts(&mut self, plan: &Plan) -> Result<()> {
        self.kernel(&self.gpu.enter_beside_captures()?, (program(plan), 0), None).map(drop)
    }

    /// Lets kernels reach the first `bytes` of host memory. Gives their address, and what keeps
    /// them and `companion` until it is dropped and the queued work has run.
    pub fn pin(
        &self,
        memory: &Arc<Symmetric>,
        bytes: usize,
        companion: impl Any + Send + Sync,
    ) -> Result<(usize, Box<dyn Any + Send + Sync>)> {
        let current = &self.gpu.enter_beside_captures()?;
        let host = std::ptr::with_exposed_provenance_mut(memory.base);
        // SAFETY: the parts of host memory are whole pages, and the tuple unmaps them last.
        let registration = unsafe { Registration::new(current, host, bytes) }?;
        let address = registration.address(current)? as usize;
        Ok((address, Box::new(Deferred::new(self.gpu, (companion, registration, memory.clone())))))
    }

    /// Queues the making of a routing at `routing`.
    pub fn route(&mut self, plan: &Plan, ids: &View<'_>, routing: usize) -> Result<()> {
        let signature = Note { apart: true, ..Note::default() }.signature(Kind::Dispatch);
        let mut job = self.describe(plan, signature, ids.len() / plan.settings.top_k, Some(ids));
        (job.routing, job.partials) = (routing as u64, (routing + plan.partials_offset()) as u64);
        let far = (plan.near.len() < plan.size).then(Far::default);
        self.queue_experts(plan, (kernels::ROUTE, job.routers as usize), (&job, far.as_ref()), None)
    }

    pub fn exchange(&mut self, call: &Exchange<'_>) -> Result<()> {
        let Exchange { plan, note, arrays, .. } = call;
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
        let weights = if combines { plan.row_weights() } else { settings.top_k };
        let mut job = ExpertsLaunch {
            slot: symmetric(call.slot),
            roster: symmetric(call.roster),
            capacity: call.rows as u32,
            room: call.chart.room as u32,
            serial: call.serial,
            map: call.chart.map,
            routing: call.routing.unwrap_or(0) as u64,
            partials: (plan.own(call.slot) + call.chart.map.partials) as u64,
            hidden: hidden as u32,
            input: rows_of(input, hidden),
            output: rows_of(output.as_ref(), hidden),
            weights: rows_of(arrays.weights.as_ref(), weights),
            scales: match note.part {
                0 => rows_of(arrays.scales.as_ref(), plan.groups()),
                _ => rows_of(arrays.output.as_ref(), settings.hidden),
            },
            ..self.describe(plan, signature, call.tokens, arrays.ids.as_ref())
        };

        let (blocks, lanes) = (self.experts_blocks(plan), self.topology.lanes);
        let segments = |bytes: usize, each| Divisor::new(bytes.div_ceil(PACK_BYTES * lanes * each));
        let copied_bytes = if combines { row_bytes } else { plan.wire_bytes() };
        job.segments = segments(copied_bytes, COPY_PACKS);

        // Ranks must agree on this, so it follows from nothing but the settings and the signature.
        let threads = blocks * self.experts_threads();
        let pushes = !(combines || settings.fp8 || note.backward)
            && note.is_in_step()
            && settings.layout.is_compact()
            && settings.max_tokens * plan.row_bytes() >= threads * PUSH_BYTES;
        let reads_own =
            combines && call.receives() && input.is_some() && job.input.access != Access::Bytes;
        let routers = job.routers as usize;
        job.stagers = if combines {
            let idle = call.is_slot(input) || (reads_own && plan.size == 1);
            if idle && !note.weight_gradients { 0 } else { blocks }
        } else {
            let bytes = input.filter(|_| !pushes).map_or(0, View::bytes);
            match bytes.div_ceil(self.experts_threads() * COPY_PACKS * PACK_BYTES) {
                ..=1 => routers,
                busy => blocks.min(1 + busy).max(routers),
            }
        } as u32;
        let aligned = row_bytes.is_multiple_of(PACK_BYTES)
            && [&job.input, &job.output].iter().all(|rows| rows.access == Access::Packs);
        job.options |= when(call.sends(), kernels::SENDS)
            | when(call.receives(), kernels::RECEIVES)
            | when(note.backward, kernels::BACKWARD)
            | when(note.weight_gradients, kernels::WEIGHT_GRADIENTS)
            | when(settings.fp8 && arrays.scales.is_none(), kernels::QUANTIZES)
            | when(reads_own, kernels::OWN_IN_PLACE)
            | when(aligned, kernels::ALIGNED)
            | when(note.part > 0, kernels::AGAIN)
            | when(plan.is_exact(), kernels::EXACT)
            | when(pushes, kernels::PUSH_STEPS)
            | when(pushes && call.is_slot(arrays.output.as_ref()), kernels::TAKES_PUSHES);
        let lean = aligned
            && note.is_in_step()
            && !(note.backward || settings.layout.is_compact())
            && [&job.ids, &job.weights, &job.scales]
                .iter()
                .all(|rows| rows.access != Access::Bytes)
            && if combines { call.is_slot(input) } else { routers == 1 && call.routing.is_none() };
        job.sum_segments = segments(row_bytes, if lean { 1 } else { SUM_PACKS });
        let kernel = if combines { kernels::COMBINE } else { kernels::DISPATCH };
        let kernel = kernel + if lean { kernels::LEAN } else { 0 };
        let numbered = note.is_in_step().then_some((call.number, signature));
        let job = (&job, call.crossing.map(|crossing| &crossing.far));
        self.queue_experts(plan, (kernel, blocks), job, numbered)?;
        if let Some(crossing) = call.crossing.filter(|_| call.sends()) {
            self.queue_experts(plan, (kernels::SEND_FAR, blocks), job, None)?;
            crossing.wake();
        }
        Ok(())
    }

    /// Every launch on a slot has the same blocks, on every rank.
    fn experts_blocks(&self, plan: &Plan) -> usize {
        let segment_bytes = self.topology.lanes * COPY_PACKS * PACK_BYTES;
        (plan.worst_rows() * plan.row_bytes()).div_ceil(segment_bytes).min(self.topology.blocks)
    }

    fn experts_threads(&self) -> usize {
        kernels::THREADS.min(self.topology.threads)
    }

    /// The part of the parameter that every kernel reads.
    fn describe(
        &self,
        plan: &Plan,
        call: Signature,
        tokens: usize,
        ids: Option<&View<'_>>,
    ) -> ExpertsLaunch {
        let (settings, blocks) = (&plan.settings, self.experts_blocks(plan));
        let flags = when(!Note::of(call).is_in_step(), APART);
        // A second router pays once a thread would have more than two choices.
        let wanted = (tokens * settings.top_k).div_ceil(2 * self.experts_threads());
        let routers = wanted.clamp(1, plan.most_routers().min(blocks));
        ExpertsLaunch {
            launch: Launch { signature: call.pack(), flags, ..self.base },
            layout: settings.layout as u32,
            options: when(settings.masking, kernels::MASKS)
                | when(settings.round_scales, kernels::ROUNDS_SCALES)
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
        plan: &Plan,
        (kernel, blocks): (usize, usize),
        (job, far): (&ExpertsLaunch, Option<&Far>),
        call: Option<(u64, Signature)>,
    ) -> Result<()> {
        let current = &self.gpu.enter()?;
        self.flush(current)?;
        let kernel = self.kernel(current, (program(plan), kernel), None)?;
        let threads = self.experts_threads();
        // SAFETY: every kernel of the program takes this parameter. The views vouch for the caller's
        // arrays, and slots, harbours and routings are only freed after queued work has run.
        unsafe {
            match far {
                Some(&far) => self.launch(
                    current,
                    kernel,
                    (blocks, threads),
                    &FarLaunch { job: *job, far },
                    call,
                ),
                None => self.launch(current, kernel, (blocks, threads), job, call),
            }
        }
    }
}
