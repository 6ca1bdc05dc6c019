//! The layout of a slot's *harbour*: host memory that the ranks of a group share, for what crosses
//! to and from other hosts.
//!
//! Each rank's part has the results that come back for its tokens, and the mirrors that it fills.
//! Its neighbours read those too, so a token comes to a host once. With masking no rank may depend
//! on a third, so each has mirrors of its own. A ferry cannot reach a GPU's slot, so there a part
//! also has a port and staged results, which on the CPU are the slot itself.

use std::ops::Range;

use symwin_kernels::experts::Far;

use crate::memory::Symmetric;
use crate::moe::{Arrangement, Chart, Plan};

/// The ranks that share one mirror of each far rank: the `group` of `rank`, or with masking, it alone.
pub(super) fn site(plan: &Plan, group: &Range<usize>, rank: usize) -> Range<usize> {
    if plan.settings.masking { rank..rank + 1 } else { group.clone() }
}

/// The rank of a site that fills the mirror of `source`, and which of its mirrors that is. They
/// take turns, from the first rank after their group.
pub(super) fn keeper(
    plan: &Plan,
    (group, site): (&Range<usize>, &Range<usize>),
    source: usize,
) -> (usize, usize) {
    let turn = (source + plan.size - group.end) % plan.size;
    (site.start + turn % site.len(), turn / site.len())
}

pub(super) struct Harbour<'a> {
    plan: &'a Plan,
    chart: &'a Chart,
    /// Whether the slot is a GPU's.
    pub stages: bool,
    /// What a `Far` has, with offsets in a part for its addresses.
    offsets: Far,
    mirrors: usize,
    mirror_bytes: usize,
    /// Of each rank's part.
    pub bytes: usize,
}

impl<'a> Harbour<'a> {
    pub fn new(plan: &'a Plan, chart: &'a Chart, stages: bool) -> Self {
        let (settings, near, mut part) = (&plan.settings, &plan.near, Arrangement::default());
        let (far_ranks, head) = (plan.size - near.len(), chart.map.zones);
        let near_experts: usize = near.clone().map(|rank| plan.experts_of(rank).len()).sum();
        let (far_bins, own_bins) = match plan.by_expert() {
            true => (settings.num_experts - near_experts, plan.share),
            false => (far_ranks, 1),
        };
        let return_rows = settings.max_tokens * settings.top_k.min(far_bins);
        let most_staged = far_ranks * settings.max_tokens * settings.top_k.min(own_bins);
        let staged_rows = if stages { most_staged.min(chart.room) } else { 0 };
        let weight_bytes = plan.row_weights() * plan.weight().size();
        let offsets = Far {
            port: part.take(stages.into(), head),
            staged: part.take(staged_rows, plan.result_bytes()),
            staged_weights: part.take(staged_rows, weight_bytes),
            returns: part.take(return_rows, plan.result_bytes()),
            returned_weights: part.take(return_rows, weight_bytes),
            berths: head,
            staged_rows: staged_rows as u32,
            return_rows: return_rows as u32,
            first: near.start as u32,
            ..Far::default()
        };
        let mirror_bytes = Arrangement::padded(head + 4 * plan.bins());
        let mirrors = part.take(far_ranks.div_ceil(site(plan, near, 0).len()), mirror_bytes);
        Self { plan, chart, stages, offsets, mirrors, mirror_bytes, bytes: part.end }
    }

    /// The addresses for an engine, which has the harbour's parts `stride` apart from `base`.
    pub fn for_engine(&self, base: usize, stride: usize, slot: &Symmetric) -> Far {
        let (plan, near, map, mut far) =
            (self.plan, &self.plan.near, &self.chart.map, self.offsets);
        let (part, site) =
            (|rank| base + (rank - near.start) * stride, site(plan, near, plan.rank));
        for rank in 0..plan.size {
            far.parts[rank] = if near.contains(&rank) {
                slot.part(rank - near.start)
            } else {
                let (keeper, index) = keeper(plan, (near, &site), rank);
                part(keeper) + self.mirrors + index * self.mirror_bytes
            };
        }
        let Far { port, staged, staged_weights, returns, returned_weights, .. } = &mut far;
        for address in [port, staged, staged_weights, returns, returned_weights] {
            *address += part(plan.rank);
        }
        if !self.stages {
            (far.port, far.berths) = (plan.own(slot), map.bases);
            (far.staged, far.staged_weights) = (far.port + map.results, far.port + map.row_weights);
            far.staged_rows = self.chart.room as u32;
        }
        far
    }

    /// The same for the ferry, to which the part of a rank of this host is its port.
    pub fn for_ferry(&self, base: usize, stride: usize, slot: &Symmetric) -> Far {
        let mut far = self.for_engine(base, stride, slot);
        for (index, rank) in self.plan.near.clone().enumerate().filter(|_| self.stages) {
            far.parts[rank] = base + index * stride + self.offsets.port;
        }
        far
    }
}
