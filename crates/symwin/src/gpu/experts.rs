//! Launching the kernels of routing, dispatch and combine.

use symwin_kernels::Program;
use symwin_kernels::abi::{self, APART, Launch, PACK_BYTES};
use symwin_kernels::experts::{self as kernels, COPY_PACKS, Divisor, ExpertsLaunch, SUM_PACKS};
use symwin_kernels::rows::{Access, Matrix};

use super::Engine;
use super::rows::matrix;
use crate::memory::Symmetric;
use crate::moe::{Exchange, Note, Plan};
use crate::signature::{Kind, Signature};
use crate::{DType, Result, View};

/// The bytes of tokens for each thread from which a dispatch pays two more steps to save a copy.
const PUSH_BYTES: usize = 256;

fn program(plan: &Plan) -> Program {
    Program::Experts { element: plan.settings.dtype.device_name() }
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

    /// Queues the making of a routing at `routing`.
    pub fn route(&mut self, plan: &Plan, ids: &View<'_>, routing: usize) -> Result<()> {
        let signature = Note { apart: true, ..Note::default() }.signature(Kind::Dispatch);
        let mut job = self.describe(plan, signature, ids.len() / plan.settings.top_k, Some(ids));
        (job.routing, job.partials) = (routing as u64, (routing + plan.partials_offset()) as u64);
        self.queue_experts(plan, (0, job.routers as usize), &job, None)
    }

    pub fn exchange(&mut self, call: &Exchange<'_>) -> Result<()> {
        let Exchange { plan, note, arrays, .. } = call;
        let (settings, signature) = (&plan.settings, call.signature());
        let (input, combines) = (arrays.input.as_ref(), call.kind == Kind::Combine);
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
            partials: (call.slot.part(plan.rank) + call.chart.map.partials) as u64,
            input: rows_of(input, settings.hidden),
            output: rows_of(arrays.output.as_ref(), settings.hidden),
            weights: rows_of(arrays.weights.as_ref(), weights),
            scales: rows_of(arrays.scales.as_ref(), plan.groups()),
            ..self.describe(plan, signature, call.tokens, arrays.ids.as_ref())
        };

        let (blocks, lanes) = (self.experts_blocks(plan), self.topology.lanes);
        let segments = |bytes: usize, each| Divisor::new(bytes.div_ceil(PACK_BYTES * lanes * each));
        let copied_bytes = if combines { plan.row_bytes() } else { plan.wire_bytes() };
        job.segments = segments(copied_bytes, COPY_PACKS);

        // Ranks must agree on this, so it follows from nothing but the settings and the signature.
        let threads = blocks * self.experts_threads();
        let pushes = !(combines || settings.fp8 || note.apart || note.backward)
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
        let aligned = plan.row_bytes().is_multiple_of(PACK_BYTES)
            && [&job.input, &job.output].iter().all(|rows| rows.access == Access::Packs);
        job.options |= when(call.sends(), kernels::SENDS)
            | when(call.receives(), kernels::RECEIVES)
            | when(note.backward, kernels::BACKWARD)
            | when(note.weight_gradients, kernels::WEIGHT_GRADIENTS)
            | when(settings.fp8 && arrays.scales.is_none(), kernels::QUANTIZES)
            | when(reads_own, kernels::OWN_IN_PLACE)
            | when(aligned, kernels::ALIGNED)
            | when(pushes, kernels::PUSH_STEPS)
            | when(pushes && call.is_slot(arrays.output.as_ref()), kernels::TAKES_PUSHES);
        let lean = aligned
            && !(note.apart || note.backward || settings.layout.is_compact())
            && [&job.ids, &job.weights, &job.scales]
                .iter()
                .all(|rows| rows.access != Access::Bytes)
            && if combines { call.is_slot(input) } else { routers == 1 && call.routing.is_none() };
        job.sum_segments = segments(plan.row_bytes(), if lean { 1 } else { SUM_PACKS });
        let kernel = 1 + 2 * usize::from(combines) + usize::from(lean);
        let numbered = (!note.apart).then_some((call.number, signature));
        self.queue_experts(plan, (kernel, blocks), &job, numbered)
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
        let flags = when(Note::of(call).apart, APART);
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
        job: &ExpertsLaunch,
        call: Option<(u64, Signature)>,
    ) -> Result<()> {
        let current = &self.gpu.enter()?;
        self.flush(current)?;
        let kernel = self.kernel(current, (program(plan), kernel), None)?;
        let threads = self.experts_threads();
        // SAFETY: every kernel of the program takes an `ExpertsLaunch`. The views vouch for the
        // caller's arrays, and slots and routings are only freed after queued work has run.
        unsafe { self.launch(current, kernel, (blocks, threads), job, call) }
    }
}
