//! Checked settings, and what follows from them: who has which experts, and where a batch's arrays
//! lie. It is pure, and the same for every device.

use std::ops::Range;

use symwin_kernels::abi::{MAX_BLOCKS, PACK_BYTES};
use symwin_kernels::experts::{Control, Entry, Map, SCALE_GROUP};

use super::{Layout, Settings};
use crate::{DType, Result, invalid};

pub(super) const MAX_IN_FLIGHT: usize = 2;
/// A row's number has 31 bits.
const MAX_ROWS: usize = (1 << 31) - 1;
/// What a GPU allocates in. Every device uses it, so the size is known before the device is.
const GRANULE: usize = 2 << 20;
const ARRAY_ALIGNMENT: usize = 256;

#[derive(Debug)]
pub(crate) struct Plan {
    pub settings: Settings,
    pub rank: usize,
    pub size: usize,
    /// The experts of each rank, until they run out.
    pub share: usize,
}

/// Where things are in a *slot*, the memory of one batch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Chart {
    pub map: Map,
    /// The received tokens are the results too, unless they are fp8.
    pub tokens: usize,
    /// The rows that it has room for.
    pub room: usize,
    pub bytes: usize,
}

impl Plan {
    pub fn new(settings: Settings, rank: usize, size: usize) -> Result<Self> {
        let Settings { dtype, layout, alignment, capacity, fp8, masking, .. } = settings;
        for (name, value, most) in [
            ("num_experts", settings.num_experts, 1 << 20),
            ("hidden", settings.hidden, 1 << 20),
            ("top_k", settings.top_k, 32),
            ("max_tokens", settings.max_tokens, 1 << 20),
            ("alignment", alignment, 1 << 16),
            ("capacity", capacity.unwrap_or(1), MAX_ROWS),
            ("in_flight", settings.in_flight, MAX_IN_FLIGHT),
        ] {
            if !(1..=most).contains(&value) {
                return Err(invalid!("{name} is {value}, and must be from 1 to {most}"));
            }
        }
        let plan = Self { share: settings.num_experts.div_ceil(size), settings, rank, size };
        let most_rows = plan.fixed_rows(0).unwrap_or(0).max(plan.worst_rows());
        Err(if ![DType::BF16, DType::F16, DType::F32, DType::F64].contains(&dtype) {
            invalid!(
                "the dtype is {dtype}; use bfloat16, float16, float32 or float64, and the option \
                 fp8 for tokens that travel as float8_e4m3fn"
            )
        } else if fp8 && dtype == DType::F64 {
            invalid!("fp8 needs tokens of bfloat16, float16 or float32, not float64")
        } else if plan.settings.round_scales && !fp8 {
            invalid!("round_scales needs fp8")
        } else if alignment != 1 && layout != Layout::Grouped {
            invalid!("only the grouped layout has an alignment, and the layout is {layout}")
        } else if capacity.is_some() && !layout.is_compact() {
            invalid!("the capacity of {layout} follows from max_tokens, and cannot be set")
        } else if masking && plan.is_exact() {
            invalid!("masking needs a capacity, since an exact size needs every rank")
        } else if most_rows > MAX_ROWS {
            invalid!("a batch could have {most_rows} rows, and the limit is {MAX_ROWS}")
        } else {
            return Ok(plan);
        })
    }

    pub fn experts_of(&self, rank: usize) -> Range<usize> {
        let start = |rank: usize| (rank * self.share).min(self.settings.num_experts);
        start(rank)..start(rank + 1)
    }

    pub fn local_experts(&self) -> usize {
        self.experts_of(self.rank).len()
    }

    pub fn by_expert(&self) -> bool {
        self.settings.layout.is_by_expert()
    }

    pub fn is_exact(&self) -> bool {
        self.fixed_rows(0).is_none()
    }

    /// The rows of every batch on `rank`, unless they are exact. Rank 0 has the most.
    pub fn fixed_rows(&self, rank: usize) -> Option<usize> {
        let all = self.size * self.settings.max_tokens;
        match self.settings.layout {
            Layout::ExpertMajor => Some(self.experts_of(rank).len() * all),
            Layout::RankMajor => Some(all),
            Layout::Grouped | Layout::Flat => self.settings.capacity,
        }
    }

    /// The most rows that a compact batch can need.
    pub fn worst_rows(&self) -> usize {
        let Settings { max_tokens, top_k, alignment, .. } = self.settings;
        let each = if self.by_expert() { top_k.min(self.share) } else { 1 };
        self.size * max_tokens * each + self.share * (alignment - 1)
    }

    /// A routing has a tally for each expert, and then for each rank.
    pub fn bins(&self) -> usize {
        self.settings.num_experts + self.size
    }

    /// The rows that `rank` needs in a compact layout, given every rank's tallies.
    pub fn exact_rows(&self, rank: usize, tallies: &[u32]) -> usize {
        let total = |bin: usize| -> usize {
            tallies.iter().skip(bin).step_by(self.bins()).map(|&tally| tally as usize).sum()
        };
        if !self.by_expert() {
            return total(self.settings.num_experts + rank);
        }
        self.experts_of(rank).map(|e| total(e).next_multiple_of(self.settings.alignment)).sum()
    }

    /// The dtype in which tokens travel and arrive.
    pub fn wire(&self) -> DType {
        if self.settings.fp8 { DType::F8E4M3 } else { self.settings.dtype }
    }

    pub fn weight(&self) -> DType {
        if self.settings.dtype == DType::F64 { DType::F64 } else { DType::F32 }
    }

    pub fn wire_bytes(&self) -> usize {
        self.settings.hidden * self.wire().size()
    }

    pub fn row_bytes(&self) -> usize {
        self.settings.hidden * self.settings.dtype.size()
    }

    /// The scales of a token.
    pub fn groups(&self) -> usize {
        if self.settings.fp8 { self.settings.hidden.div_ceil(SCALE_GROUP) } else { 0 }
    }

    /// The weights of a row.
    pub fn row_weights(&self) -> usize {
        if self.by_expert() { 1 } else { self.settings.top_k }
    }

    /// Where a routing's tallies begin, after its entries.
    pub fn tallies_offset(&self) -> usize {
        self.settings.max_tokens * self.settings.top_k * size_of::<Entry>()
    }

    /// Where a routing's scratch begins. Its tallies come before, and for an exact size, every rank's.
    pub fn partials_offset(&self) -> usize {
        let copies = 1 + if self.is_exact() { self.size } else { 0 };
        (self.tallies_offset() + 4 * copies * self.bins()).next_multiple_of(8)
    }

    /// The most blocks of a GPU that route together. Each needs a tally for each bin.
    pub fn most_routers(&self) -> usize {
        ((1 << 16) / self.bins()).clamp(1, 32)
    }

    pub fn partials_bytes(&self) -> usize {
        8 + 4 * self.most_routers() * self.bins()
    }

    /// A slot with room for `room` rows.
    pub fn chart(&self, room: usize) -> Chart {
        let Settings { max_tokens, top_k, layout, fp8, .. } = self.settings;
        let (share, size, mut end) = (self.share, self.size, size_of::<Control>());
        let mut take = |count: usize, element: usize| {
            let start = end.next_multiple_of(ARRAY_ALIGNMENT);
            end = start + count * element;
            start
        };
        let map = Map {
            entries: take(max_tokens * top_k, size_of::<Entry>()),
            weights: take(max_tokens * top_k, self.weight().size()),
            outbox: take(max_tokens, self.wire_bytes().next_multiple_of(PACK_BYTES)),
            outbox_scales: take(max_tokens * self.groups(), 4),
            tallies: take(size * (share + 1), 4),
            bases: take(self.bins(), 4),
            zones: take(if layout == Layout::Grouped { MAX_BLOCKS * (share + 1) } else { 0 }, 4),
            partials: take(self.partials_bytes(), 1),
            counts: take(size, 4),
            offsets: take(share.max(size) + 1, 4),
            expert_counts: take(share, 4),
            row_ids: take(if self.by_expert() { 0 } else { room * top_k }, 4),
            row_weights: take(room * self.row_weights(), self.weight().size()),
            row_scales: take(room * self.groups(), 4),
            results: take(room, self.row_bytes()),
        };
        let tokens = if fp8 { take(room, self.wire_bytes()) } else { map.results };
        Chart { map, tokens, room, bytes: end.next_multiple_of(GRANULE) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_the_output_and_less_than_twice_a_rank_major_batch() {
        let shape = |layout, tokens| Settings { layout, ..Settings::new(256, 7168, 8, tokens) };
        let two = Settings { in_flight: 2, fp8: true, ..shape(Layout::RankMajor, 128) };
        assert!(two.memory_bytes(8).unwrap() <= 64 << 20);
        for (ranks, tokens) in [1, 2, 3, 8, 64].into_iter().flat_map(|n| [(n, 128), (n, 4096)]) {
            let (row, all) = (2 * 7168, ranks * tokens);
            let compact = |layout, rows| Settings { capacity: Some(rows), ..shape(layout, tokens) };
            for (settings, rows) in [
                (shape(Layout::ExpertMajor, tokens), 256usize.div_ceil(ranks) * all),
                (compact(Layout::Grouped, 8 * tokens), 8 * tokens),
                (compact(Layout::Flat, all), all),
            ] {
                let beside = settings.memory_bytes(ranks).unwrap() - rows * row;
                assert!(beside <= 2 * all * row + GRANULE / ranks, "{settings:?}, {ranks} ranks");
            }
        }
    }

    #[test]
    fn the_last_ranks_may_have_fewer_experts_or_none() {
        let plan = Plan::new(Settings::new(5, 8, 2, 4), 0, 4).unwrap();
        assert_eq!([0, 1, 2, 3].map(|rank| plan.experts_of(rank)), [0..2, 2..4, 4..5, 5..5]);
    }
}
