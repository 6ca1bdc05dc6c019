//! What a dispatch gives: the received tokens and what is known about them.

use std::marker::PhantomData;
use std::sync::Arc;

use crate::base::{DType, Device, View, ViewMut};
use crate::memory::Symmetric;
use crate::plan::{Layout, MoePlan, ScaleFormat, SlotLayout};

/// A batch's hold on its slot, which its arrays share.
pub(super) struct SlotLease {
    pub plan: Arc<MoePlan>,
    pub memory: Arc<Symmetric>,
    pub layout: SlotLayout,
    pub device: Device,
}

/// The tokens that one dispatch brought this rank. Its arrays are valid until its combine.
///
/// Below, *rows* stands for the leading dimensions of its [`Layout`].
pub struct Batch {
    pub(super) lease: Arc<SlotLease>,
    pub(super) slot: usize,
    pub(super) serial: u64,
    pub(super) tokens: usize,
    pub(super) rows: usize,
}

/// One of a [`Batch`]'s arrays, to read. [`Batch::results_mut`] gives the one that experts write.
#[derive(Clone)]
pub struct BatchArray<'a> {
    lease: Arc<SlotLease>,
    offset: usize,
    shape: Vec<usize>,
    dtype: DType,
    batch: PhantomData<&'a Batch>,
}

impl Batch {
    /// The tokens that this rank dispatched, which combine gives back.
    pub fn dispatched(&self) -> usize {
        self.tokens
    }

    /// `[rows, hidden]`. They are not here if the dispatch was given an output.
    pub fn tokens(&self) -> BatchArray<'_> {
        self.by_row(self.lease.layout.tokens, Some(self.plan().settings.hidden), self.plan().wire())
    }

    /// `[rows, hidden]`: where experts may write, so that combine copies nothing. It is the memory
    /// of [`tokens`](Self::tokens), unless those are fp8: see
    /// [`Settings::results`](super::Settings::results).
    pub fn results(&self) -> Option<BatchArray<'_>> {
        let (settings, offset) = (&self.plan().settings, self.lease.layout.map.results);
        self.plan()
            .has_results()
            .then(|| self.by_row(offset, Some(settings.hidden), settings.dtype))
    }

    /// The [`results`](Self::results), to write. No other array of the batch can be held meanwhile:
    ///
    /// ```compile_fail,E0502
    /// fn race(batch: &mut symwin::moe::Batch) {
    ///     let (tokens, results) = (batch.tokens(), batch.results_mut());
    ///     drop((tokens, results));
    /// }
    /// ```
    pub fn results_mut(&mut self) -> Option<ViewMut<'_>> {
        // SAFETY: the batch keeps the slot mapped, and stays borrowed.
        self.results().map(|results| ViewMut(unsafe { results.view().detach() }))
    }

    /// The tokens for each local expert, or where rows are for each token and rank, from each rank.
    pub fn counts(&self) -> BatchArray<'_> {
        match self.plan().by_expert() {
            true => self.expert_counts(),
            false => self.array(self.lease.layout.map.counts, vec![self.plan().size], DType::I32),
        }
    }

    /// The tokens for each local expert, in any layout.
    pub fn expert_counts(&self) -> BatchArray<'_> {
        let experts = self.plan().local_experts();
        self.array(self.lease.layout.map.expert_counts, vec![experts], DType::I32)
    }

    /// In a compact layout, the first row of each of [`counts`](Self::counts), and then the total.
    pub fn offsets(&self) -> Option<BatchArray<'_>> {
        let shape = vec![self.counts().shape[0] + 1];
        let compact = self.plan().settings.layout.is_compact();
        compact.then(|| self.array(self.lease.layout.map.offsets, shape, DType::I32))
    }

    /// `[rows, top_k]`, where rows are for each token and rank: local experts, or else -1.
    pub fn ids(&self) -> Option<BatchArray<'_>> {
        let (offset, top_k) = (self.lease.layout.map.row_ids, self.plan().settings.top_k);
        (!self.plan().by_expert()).then(|| self.by_row(offset, Some(top_k), DType::I32))
    }

    /// `[rows, top_k]` beside [`ids`](Self::ids), and zero where those are -1. Else `[rows]`: what
    /// combine will multiply each row by.
    pub fn weights(&self) -> BatchArray<'_> {
        let each = (!self.plan().by_expert()).then_some(self.plan().settings.top_k);
        self.by_row(self.lease.layout.map.row_weights, each, self.plan().weight())
    }

    /// `[rows, hidden / 128]`, rounded up, or another [`ScaleFormat`]: what fp8 tokens are to be
    /// multiplied by.
    pub fn scales(&self) -> Option<BatchArray<'_>> {
        let (offset, columns) = (self.lease.layout.map.row_scales, self.plan().scale_columns());
        let format = self.plan().settings.scale_format;
        let dtype = if format == ScaleFormat::Ue8m0 { DType::I32 } else { DType::F32 };
        let mut scales = self.by_row(offset, Some(columns), dtype);
        if format != ScaleFormat::Rows {
            scales.shape.swap(1, 2);
        }
        (columns > 0).then_some(scales)
    }

    fn plan(&self) -> &MoePlan {
        &self.lease.plan
    }

    fn by_row(&self, offset: usize, length: Option<usize>, dtype: DType) -> BatchArray<'_> {
        let mut shape = leading_shape(self.plan(), self.rows);
        shape.extend(length);
        self.array(offset, shape, dtype)
    }

    fn array(&self, offset: usize, shape: Vec<usize>, dtype: DType) -> BatchArray<'_> {
        BatchArray { lease: self.lease.clone(), offset, shape, dtype, batch: PhantomData }
    }
}

/// The dimensions that a layout gives `rows` rows.
pub(super) fn leading_shape(plan: &MoePlan, rows: usize) -> Vec<usize> {
    match plan.settings.layout {
        Layout::ExpertMajor => vec![plan.local_experts(), plan.size * plan.settings.max_tokens],
        Layout::RankMajor => vec![plan.size, plan.settings.max_tokens],
        Layout::Grouped | Layout::Flat => vec![rows],
    }
}

impl BatchArray<'_> {
    /// It is contiguous, in row-major order.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its elements. Peers read some arrays, so none yields a slice: use
    /// [`Comm::copy`](crate::Comm::copy).
    pub fn view(&self) -> View<'_> {
        let SlotLease { plan, memory, device, .. } = &*self.lease;
        let data = std::ptr::with_exposed_provenance(memory.part(plan.local_rank()) + self.offset);
        // SAFETY: the slot is mapped while `self` lives, and on a GPU until queued work has run.
        unsafe { View::from_raw_parts(data, self.shape.iter().product(), self.dtype, *device) }
    }

    /// Ends the borrow of the batch. The array keeps the memory mapped by itself.
    ///
    /// # Safety
    /// Nothing reads it while [`Batch::results_mut`] is in use.
    pub unsafe fn detach(self) -> BatchArray<'static> {
        let Self { lease, offset, shape, dtype, .. } = self;
        BatchArray { lease, offset, shape, dtype, batch: PhantomData }
    }
}

impl<'a> From<&'a BatchArray<'_>> for View<'a> {
    fn from(array: &'a BatchArray<'_>) -> Self {
        array.view()
    }
}

impl std::fmt::Debug for Batch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (layout, shape) = (self.plan().settings.layout, self.tokens().shape);
        write!(f, "Batch({}, layout={layout}, shape={shape:?})", self.serial)
    }
}

impl std::fmt::Debug for BatchArray<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let device = self.lease.device;
        write!(f, "BatchArray(shape={:?}, dtype={}, device={device})", self.shape, self.dtype)
    }
}
