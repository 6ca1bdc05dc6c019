//! Checked settings, and what follows from them: who has which experts, and where a batch's arrays
//! lie. It is pure, and the same for every device.

use std::ops::Range;

use symwin_kernels::abi::{MAX_BLOCKS, PACK_BYTES};
use symwin_kernels::experts::{Control, Entry, Inboxes, Map, SCALE_GROUP};

use super::settings::{Layout, ScaleFormat, Settings};
use crate::base::{DType, MAX_RANKS, Result, invalid};

pub(crate) const MAX_IN_FLIGHT: usize = 2;
/// A row's number has 31 bits.
const MAX_ROWS: usize = (1 << 31) - 1;
/// What a GPU allocates in. Every device uses it, so the size is known before the device is.
const GRANULE: usize = 2 << 20;

/// Arrays laid out one after another.
#[derive(Default)]
pub(crate) struct Arrangement {
    pub end: usize,
}

impl Arrangement {
    /// Rounds up to where an array may begin.
    pub fn padded(bytes: usize) -> usize {
        bytes.next_multiple_of(256)
    }

    /// Gives the offset of a new array.
    pub fn take(&mut self, count: usize, element: usize) -> usize {
        let start = Self::padded(self.end);
        self.end = start + count * element;
        start
    }
}

#[derive(Debug)]
pub(crate) struct MoePlan {
    pub settings: Settings,
    pub rank: usize,
    pub size: usize,
    /// The ranks whose slots this one maps.
    pub local_ranks: Range<usize>,
    /// The experts of each rank, until they run out.
    pub share: usize,
    /// Whether those ranks write to each other's inboxes, and read no other slot.
    pub only_writes: bool,
}

/// Where things are in a *slot*, the memory of one batch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SlotLayout {
    pub map: Map,
    pub inboxes: Inboxes,
    /// The received tokens have the memory of the results, unless they are fp8 beside them.
    pub tokens: usize,
    /// The rows that it has room for.
    pub room: usize,
    pub bytes: usize,
}

impl MoePlan {
    pub fn new(
        settings: Settings,
        rank: usize,
        size: usize,
        local_ranks: Range<usize>,
    ) -> Result<Self> {
        if size > MAX_RANKS {
            return Err(invalid!(
                "experts take at most {MAX_RANKS} ranks, not {size}; split the communicator"
            ));
        }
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
        let share = settings.num_experts.div_ceil(size);
        let plan = Self { share, settings, rank, size, local_ranks, only_writes: false };
        let format = plan.settings.scale_format;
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
        } else if format != ScaleFormat::Rows && !(fp8 && layout == Layout::ExpertMajor) {
            invalid!("the scale_format {} needs fp8 and the layout expert_major", format.name())
        } else if format == ScaleFormat::Ue8m0 && !plan.settings.round_scales {
            invalid!("the scale_format ue8m0 needs round_scales")
        } else if alignment != 1 && layout != Layout::Grouped {
            invalid!("only the grouped layout has an alignment, and the layout is {layout}")
        } else if capacity.is_some() && !layout.is_compact() {
            invalid!("the capacity of {layout} follows from max_tokens, and cannot be set")
        } else if masking && plan.is_exact() {
            invalid!("masking needs a capacity, since an exact size needs every rank")
        } else if masking && !plan.has_results() {
            invalid!("masking with fp8 in {layout} needs the option results")
        } else if most_rows > MAX_ROWS {
            invalid!("a batch could have {most_rows} rows, and the limit is {MAX_ROWS}")
        } else {
            return Ok(plan);
        })
    }

    /// This rank's number among those of its host.
    pub fn local_rank(&self) -> usize {
        self.rank - self.local_ranks.start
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

    /// The rows that `rank` needs in a compact layout, given each bin's `total` of all ranks' tallies.
    pub fn exact_rows(&self, rank: usize, total: impl Fn(usize) -> usize) -> usize {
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

    /// Whether a batch has an array for its results. Rows for each token and expert can be many
    /// times the tokens of all ranks, so beside fp8 they only get one on request.
    pub fn has_results(&self) -> bool {
        !(self.settings.fp8 && self.by_expert()) || self.settings.results
    }

    /// The columns of part number `part` of a combine, or none after the last. Without an array for
    /// the results, they pass through that of the tokens, which holds a byte for each column.
    pub fn columns(&self, part: usize) -> Range<usize> {
        let (hidden, width) =
            (self.settings.hidden, self.result_bytes() / self.settings.dtype.size());
        hidden.min(part * width)..hidden.min((part + 1) * width)
    }

    /// The most bytes of a row that a combine moves at once.
    pub fn result_bytes(&self) -> usize {
        match self.has_results() {
            true => self.row_bytes(),
            false => self.wire_bytes().next_multiple_of(PACK_BYTES),
        }
    }

    /// The scales of a token.
    pub fn groups(&self) -> usize {
        if self.settings.fp8 { self.settings.hidden.div_ceil(SCALE_GROUP) } else { 0 }
    }

    /// The four-byte elements that hold the scales of a batch's row.
    pub fn scale_columns(&self) -> usize {
        self.groups().div_ceil(if self.settings.scale_format == ScaleFormat::Ue8m0 { 4 } else { 1 })
    }

    /// The weights of a row.
    pub fn row_weights(&self) -> usize {
        if self.by_expert() { 1 } else { self.settings.top_k }
    }

    /// Where a routing's tallies begin, after its entries.
    pub fn tallies_offset(&self) -> usize {
        self.settings.max_tokens * self.settings.top_k * size_of::<Entry>()
    }

    /// Where a routing's scratch begins. Its tallies come before. An exact size has room for the
    /// caller's counts after those, and then for both from every rank.
    pub fn partials_offset(&self) -> usize {
        let gathered = (1 + self.size) * (self.bins() + self.settings.num_experts);
        let words = if self.is_exact() { gathered } else { self.bins() };
        (self.tallies_offset() + 4 * words).next_multiple_of(8)
    }

    /// The most blocks of a GPU that route together. Each needs a tally for each bin.
    pub fn most_routers(&self) -> usize {
        ((1 << 16) / self.bins()).clamp(1, 32)
    }

    pub fn partials_bytes(&self) -> usize {
        8 + 4 * self.most_routers() * self.bins()
    }

    /// A slot with room for `room` rows.
    pub fn layout(&self, room: usize) -> SlotLayout {
        let Settings { max_tokens, top_k, layout, fp8, .. } = self.settings;
        let (share, size) = (self.share, self.size);
        let mut slot = Arrangement { end: size_of::<Control>() };
        let mut take = |count, element| slot.take(count, element);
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
            results: take(room, self.result_bytes()),
        };
        let apart = fp8 && self.has_results();
        let tokens = if apart { take(room, self.wire_bytes()) } else { map.results };
        let writers = if self.only_writes { self.local_ranks.len() } else { 0 };
        let is_shared = self.by_expert() && !self.settings.masking;
        let places = max_tokens * if is_shared { writers.min(1) } else { writers };
        let inboxes = Inboxes {
            outboxes: take(writers, map.tallies - map.entries),
            results: take(places * if self.by_expert() { top_k } else { 1 }, self.result_bytes()),
            gradients: take(places * top_k, self.weight().size()),
        };
        SlotLayout { map, inboxes, tokens, room, bytes: slot.end.next_multiple_of(GRANULE) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rank_major_takes_at_most_64_mib_to_decode_on_8_ranks() {
        for fp8 in [false, true] {
            let settings = Settings::new(256, 7168, 8, 128);
            let settings = Settings { layout: Layout::RankMajor, in_flight: 2, fp8, ..settings };
            assert!(settings.memory_bytes(8).unwrap() <= 64 << 20);
        }
    }

    /// The output is the tokens as they arrive, with their scales. The rank-major size is that of
    /// its array of tokens alone.
    #[test]
    fn memory_is_the_output_and_at_most_twice_the_rank_major_size() {
        let sizes = [1, 2, 3, 8, 32, 64].into_iter().flat_map(|n| [(n, 128), (n, 4096)]);
        let forms = [DType::BF16, DType::F32].into_iter().flat_map(|d| [(d, false), (d, true)]);
        for ((ranks, tokens), (dtype, fp8)) in
            sizes.flat_map(|s| forms.clone().map(move |f| (s, f)))
        {
            for top_k in [1, 8, 32] {
                let (all, row) = (ranks * tokens, 7168 * dtype.size());
                let arrived = if fp8 { 7168 + 4 * 7168 / 128 } else { row };
                for (layout, rows) in [
                    (Layout::ExpertMajor, 256usize.div_ceil(ranks) * all),
                    (Layout::Grouped, top_k * tokens),
                    (Layout::Grouped, top_k * all),
                    (Layout::RankMajor, all),
                    (Layout::Flat, all),
                ] {
                    let capacity = layout.is_compact().then_some(rows);
                    let settings = Settings::new(256, 7168, top_k, tokens);
                    let settings = Settings { layout, capacity, dtype, fp8, ..settings };
                    let most = (rows * arrived + 2 * all * row).next_multiple_of(GRANULE);
                    assert!(settings.memory_bytes(ranks).unwrap() <= most, "{settings:?}, {ranks}");
                }
            }
        }
    }

    #[test]
    fn the_parts_of_a_combine_cover_a_row_and_fit_where_its_token_was() {
        for (hidden, dtype) in (1..100).flat_map(|n| [(n, DType::BF16), (n, DType::F32)]) {
            let settings = Settings { fp8: true, dtype, ..Settings::new(4, hidden, 2, 4) };
            let plan = MoePlan::new(settings, 0, 1, 0..1).unwrap();
            let parts = (0..dtype.size()).map(|part| plan.columns(part));
            assert!(parts.clone().flatten().eq(0..hidden));
            assert!(parts.into_iter().all(|part| part.len() * dtype.size() < hidden + PACK_BYTES));
        }
    }

    #[test]
    fn the_last_ranks_may_have_fewer_experts_or_none() {
        let plan = MoePlan::new(Settings::new(5, 8, 2, 4), 0, 4, 0..4).unwrap();
        assert_eq!([0, 1, 2, 3].map(|rank| plan.experts_of(rank)), [0..2, 2..4, 4..5, 5..5]);
    }
}
