//! What the ranks of an [`Experts`](super::Experts) agree on when they make it.

use std::fmt;
use std::str::FromStr;

use super::layout::MoePlan;
use crate::base::{DType, Error, Result, check_place, invalid};

/// How a batch holds the tokens that a rank receives. Rows stand in order of source rank, then token.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// `[local experts, ranks × max_tokens, hidden]`, with a row for each token and expert.
    #[default]
    ExpertMajor,
    /// `[rows, hidden]`, with a row for each token and expert, in an aligned zone for each expert.
    Grouped,
    /// `[ranks, max_tokens, hidden]`, with a row for each token and rank.
    RankMajor,
    /// `[rows, hidden]`, with a row for each token and rank.
    Flat,
}

impl Layout {
    const ALL: [Self; 4] = [Self::ExpertMajor, Self::Grouped, Self::RankMajor, Self::Flat];

    /// The name that Python and the command line use.
    pub fn name(self) -> &'static str {
        ["expert_major", "grouped", "rank_major", "flat"][self as usize]
    }

    /// Whether a row is for one expert, so that combine applies the weights.
    pub fn is_by_expert(self) -> bool {
        matches!(self, Self::ExpertMajor | Self::Grouped)
    }

    /// Whether the rows have no gaps but a zone's padding.
    pub fn is_compact(self) -> bool {
        matches!(self, Self::Grouped | Self::Flat)
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Layout {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|layout| layout.name() == name).ok_or_else(|| {
            invalid!("unknown layout {name:?}; use one of {}", Self::ALL.map(Self::name).join(", "))
        })
    }
}

/// How a batch holds the scales of fp8 tokens. All but `Rows` need [`Layout::ExpertMajor`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScaleFormat {
    /// `[rows, groups]` as `F32`, where a group is 128 values.
    #[default]
    Rows,
    /// `[local experts, groups, ranks × max_tokens]` as `F32`.
    Columns,
    /// Like `Columns`, but each `I32` has the biased exponents of four groups, the first in its
    /// lowest byte. It needs [`Settings::round_scales`].
    Ue8m0,
}

impl ScaleFormat {
    const ALL: [Self; 3] = [Self::Rows, Self::Columns, Self::Ue8m0];

    /// The name that Python uses.
    pub fn name(self) -> &'static str {
        ["rows", "columns", "ue8m0"][self as usize]
    }
}

impl FromStr for ScaleFormat {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|format| format.name() == name).ok_or_else(|| {
            let known = Self::ALL.map(Self::name).join(", ");
            invalid!("unknown scale_format {name:?}; use one of {known}")
        })
    }
}

/// The shape of an exchange, for [`Comm::experts`](crate::Comm::experts).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// Expert `e` lives on rank `e / num_experts.div_ceil(ranks)`.
    pub num_experts: usize,
    /// The elements of a token.
    pub hidden: usize,
    /// The experts that a token chooses, at most 32.
    pub top_k: usize,
    /// The most tokens that one rank dispatches at once.
    pub max_tokens: usize,
    /// `BF16`, the default, `F16`, `F32` or `F64`. Weights are `F32`, or `F64` with `F64`.
    pub dtype: DType,
    /// By default, [`Layout::ExpertMajor`].
    pub layout: Layout,
    /// Each zone of [`Layout::Grouped`] starts at a multiple of this many rows. By default, 1.
    pub alignment: usize,
    /// The rows of a compact layout. With `None`, the default, each batch has its exact size, for
    /// which the host waits.
    pub capacity: Option<usize>,
    /// Tokens arrive as `F8E4M3`, with an `F32` scale for each 128 values.
    pub fp8: bool,
    /// The scales that dispatch makes are powers of two.
    pub round_scales: bool,
    /// By default, [`ScaleFormat::Rows`].
    pub scale_format: ScaleFormat,
    /// With `fp8` and rows for each token and expert, a batch also has
    /// [`results`](crate::moe::Batch::results), which take twice the memory of its tokens or more.
    /// Without them a combine goes in parts, so it can neither mask nor only send.
    pub results: bool,
    /// The batches whose memory is taken at creation: 1, the default, or 2.
    pub in_flight: usize,
    /// A rank that is late by the communicator's timeout, or gone, is skipped from then on.
    pub masking: bool,
}

impl Settings {
    /// These four, and the defaults of the rest.
    pub fn new(num_experts: usize, hidden: usize, top_k: usize, max_tokens: usize) -> Self {
        Self {
            num_experts,
            hidden,
            top_k,
            max_tokens,
            dtype: DType::BF16,
            layout: Layout::default(),
            alignment: 1,
            capacity: None,
            fp8: false,
            round_scales: false,
            scale_format: ScaleFormat::default(),
            results: false,
            in_flight: 1,
            masking: false,
        }
    }

    /// The bytes that creation takes on each of `ranks` ranks, with the batches' arrays. Batches of
    /// exact size take theirs later, and several hosts need host memory besides.
    pub fn memory_bytes(&self, ranks: usize) -> Result<usize> {
        check_place(0, ranks, false)?;
        let plan = MoePlan::new(self.clone(), 0, ranks, 0..ranks)?;
        Ok(self.in_flight * plan.layout(plan.fixed_rows(0).unwrap_or(0)).bytes)
    }

    /// Each setting's name and value.
    pub(crate) fn describe(&self) -> Vec<(&'static str, String)> {
        let capacity = self.capacity.map_or("exact".into(), |rows| rows.to_string());
        vec![
            ("num_experts", self.num_experts.to_string()),
            ("hidden", self.hidden.to_string()),
            ("top_k", self.top_k.to_string()),
            ("max_tokens", self.max_tokens.to_string()),
            ("dtype", self.dtype.to_string()),
            ("layout", self.layout.to_string()),
            ("alignment", self.alignment.to_string()),
            ("capacity", capacity),
            ("fp8", self.fp8.to_string()),
            ("round_scales", self.round_scales.to_string()),
            ("scale_format", self.scale_format.name().into()),
            ("results", self.results.to_string()),
            ("in_flight", self.in_flight.to_string()),
            ("masking", self.masking.to_string()),
        ]
    }
}
