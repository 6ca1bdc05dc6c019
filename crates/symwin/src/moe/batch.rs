//! What a dispatch gives: the received tokens and what is known about them.

use std::sync::Arc;

use super::Layout;
use super::plan::{Chart, Plan};
use crate::memory::Symmetric;
use crate::{DType, Device, View, ViewMut};

/// A batch's hold on its slot, which its arrays share.
pub(super) struct Lease {
    pub plan: Arc<Plan>,
    pub memory: Arc<Symmetric>,
    pub chart: Chart,
    pub device: Device,
}

/// The tokens that one dispatch brought this rank. Its arrays are valid until its combine.
///
/// Below, *rows* stands for the leading dimensions of its [`Layout`].
pub struct Batch {
    pub(super) lease: Arc<Lease>,
    pub(super) slot: usize,
    pub(super) serial: u64,
    pub(super) tokens: usize,
    pub(super) rows: usize,
}

/// One of a [`Batch`]'s arrays. It keeps the memory mapped, whatever becomes of the batch.
#[derive(Clone)]
pub struct BatchArray {
    lease: Arc<Lease>,
    offset: usize,
    shape: Vec<usize>,
    dtype: DType,
}

impl Batch {
    /// The tokens that this rank dispatched, which combine gives back.
    pub fn dispatched(&self) -> usize {
        self.tokens
    }

    /// `[rows, hidden]`. They are not here if the dispatch was given an output.
    pub fn tokens(&self) -> BatchArray {
        self.by_row(self.lease.chart.tokens, Some(self.plan().settings.hidden), self.plan().wire())
    }

    /// `[rows, hidden]`: where experts may write, so that combine copies nothing. It is the memory
    /// of [`tokens`](Self::tokens), unless those are fp8: see
    /// [`Settings::results`](super::Settings::results).
    pub fn results(&self) -> Option<BatchArray> {
        let (settings, offset) = (&self.plan().settings, self.lease.chart.map.results);
        self.plan()
            .has_results()
            .then(|| self.by_row(offset, Some(settings.hidden), settings.dtype))
    }

    /// The tokens for each local expert, or where rows are for each token and rank, from each rank.
    pub fn counts(&self) -> BatchArray {
        match self.plan().by_expert() {
            true => self.expert_counts(),
            false => self.array(self.lease.chart.map.counts, vec![self.plan().size], DType::I32),
        }
    }

    /// The tokens for each local expert, in any layout.
    pub fn expert_counts(&self) -> BatchArray {
        let experts = self.plan().local_experts();
        self.array(self.lease.chart.map.expert_counts, vec![experts], DType::I32)
    }

    /// In a compact layout, the first row of each of [`counts`](Self::counts), and then the total.
    pub fn offsets(&self) -> Option<BatchArray> {
        let shape = vec![self.counts().shape[0] + 1];
        let compact = self.plan().settings.layout.is_compact();
        compact.then(|| self.array(self.lease.chart.map.offsets, shape, DType::I32))
    }

    /// `[rows, top_k]`, where rows are for each token and rank: local experts, or else -1.
    pub fn ids(&self) -> Option<BatchArray> {
        let (offset, top_k) = (self.lease.chart.map.row_ids, self.plan().settings.top_k);
        (!self.plan().by_expert()).then(|| self.by_row(offset, Some(top_k), DType::I32))
    }

    /// `[rows, top_k]` beside [`ids`](Self::ids), and zero where those are -1. Else `[rows]`: what
    /// combine will multiply each row by.
    pub fn weights(&self) -> BatchArray {
        let each = (!self.plan().by_expert()).then_some(self.plan().settings.top_k);
        self.by_row(self.lease.chart.map.row_weights, each, self.plan().weight())
    }

    /// `[rows, hidden / 128]`, rounded up: what fp8 tokens are to be multiplied by.
    pub fn scales(&self) -> Option<BatchArray> {
        let (offset, groups) = (self.lease.chart.map.row_scales, self.plan().groups());
        (groups > 0).then(|| self.by_row(offset, Some(groups), DType::F32))
    }

    fn plan(&self) -> &Plan {
        &self.lease.plan
    }

    fn by_row(&self, offset: usize, length: Option<usize>, dtype: DType) -> BatchArray {
        let mut shape = leading_shape(self.plan(), self.rows);
        shape.extend(length);
        self.array(offset, shape, dtype)
    }

    fn array(&self, offset: usize, shape: Vec<usize>, dtype: DType) -> BatchArray {
        BatchArray { lease: self.lease.clone(), offset, shape, dtype }
    }
}

/// The dimensions that a layout gives `rows` rows.
pub(super) fn leading_shape(plan: &Plan, rows: usize) -> Vec<usize> {
    match plan.settings.layout {
        Layout::ExpertMajor => vec![plan.local_experts(), plan.size * plan.settings.max_tokens],
        Layout::RankMajor => vec![plan.size, plan.settings.max_tokens],
        Layout::Grouped | Layout::Flat => vec![rows],
    }
}

impl BatchArray {
    /// It is contiguous, in row-major order.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its elements. Peers read some arrays, so none yields a slice: use
    /// [`Comm::copy`](crate::Comm::copy).
    pub fn view(&self) -> View<'_> {
        let Lease { plan, memory, device, .. } = &*self.lease;
        let data = std::ptr::with_exposed_provenance(plan.own(memory) + self.offset);
        // SAFETY: the slot is mapped while `self` lives, and on a GPU until queued work has run.
        unsafe { View::from_raw_parts(data, self.shape.iter().product(), self.dtype, *device) }
    }

    /// Its elements, to write.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut(self.view())
    }
}

impl<'a> From<&'a BatchArray> for View<'a> {
    fn from(array: &'a BatchArray) -> Self {
        array.view()
    }
}

impl<'a> From<&'a mut BatchArray> for ViewMut<'a> {
    fn from(array: &'a mut BatchArray) -> Self {
        array.view_mut()
    }
}

impl std::fmt::Debug for Batch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (layout, shape) = (self.plan().settings.layout, self.tokens().shape);
        write!(f, "Batch({}, layout={layout}, shape={shape:?})", self.serial)
    }
}

impl std::fmt::Debug for BatchArray {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let device = self.lease.device;
        write!(f, "BatchArray(shape={:?}, dtype={}, device={device})", self.shape, self.dtype)
    }
}
