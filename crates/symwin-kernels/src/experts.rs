//! The host's side of `kernels/moe/slot.cuh`, which documents each item.
#![allow(missing_docs)]

use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::abi::{Launch, MAX_BLOCKS, MAX_RANKS, Symmetric};
use crate::rows::Matrix;

pub const THREADS: usize = 512;
pub const COPY_PACKS: usize = 4;
pub const SUM_PACKS: usize = 2;
pub const SCALE_GROUP: usize = 128;
pub const REPEAT: u32 = 1 << 31;
pub const NOTE: u64 = 0xff;
pub const EMPTY_STEP: u64 = 0x80;

pub const SENDS: u32 = 1;
pub const RECEIVES: u32 = 2;
pub const BACKWARD: u32 = 4;
pub const WEIGHT_GRADIENTS: u32 = 8;
pub const MASKS: u32 = 16;
pub const WIDE_IDS: u32 = 32;
pub const QUANTIZES: u32 = 64;
pub const ROUNDS_SCALES: u32 = 128;
pub const OWN_IN_PLACE: u32 = 256;
pub const ALIGNED: u32 = 512;
pub const PUSH_STEPS: u32 = 1024;
pub const TAKES_PUSHES: u32 = 2048;
pub const AGAIN: u32 = 4096;
pub const EXACT: u32 = 8192;
pub const COMBINES: u32 = 16384;
pub const SCALES_BY_COLUMN: u32 = 1 << 20;
pub const SCALE_EXPONENTS: u32 = 1 << 21;

pub const BAD_ID: u64 = 0;
pub const OVER_CAPACITY: u64 = 1;
pub const OTHER_ROUTING: u64 = 3;
pub const UNSENT: u64 = 4;

#[repr(C, align(8))]
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub id: i32,
    pub position: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Divisor {
    value: u32,
    reciprocal: u32,
}

impl Divisor {
    pub fn new(value: usize) -> Self {
        Self { value: value as u32, reciprocal: u32::MAX / value as u32 }
    }
}

#[repr(C)]
#[derive(Debug)]
pub struct Control {
    pub signals: [[AtomicU64; MAX_RANKS]; 2],
    pub expelled: [AtomicU64; MAX_RANKS],
    pub masked: AtomicU64,
    _counters: [AtomicU64; 3],
    pub lengths: [AtomicU32; MAX_RANKS],
    /// Each block's step and stage.
    pub progress: [[AtomicU64; 2]; MAX_BLOCKS],
    _broken_at: [AtomicU64; MAX_BLOCKS],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Map {
    pub entries: usize,
    pub weights: usize,
    pub outbox: usize,
    pub outbox_scales: usize,
    pub tallies: usize,
    pub bases: usize,
    pub zones: usize,
    pub partials: usize,
    pub counts: usize,
    pub offsets: usize,
    pub expert_counts: usize,
    pub row_ids: usize,
    pub row_weights: usize,
    pub row_scales: usize,
    pub results: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Inboxes {
    pub outboxes: usize,
    pub results: usize,
    pub gradients: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ExpertsLaunch {
    pub launch: Launch,
    pub slot: Symmetric,
    pub masks: Symmetric,
    pub layout: u32,
    pub options: u32,
    pub share: Divisor,
    pub top_k: Divisor,
    pub ranks: Divisor,
    pub blocks: Divisor,
    pub segments: Divisor,
    pub sum_segments: Divisor,
    pub experts: u32,
    pub local: u32,
    pub max_tokens: u32,
    pub tokens: u32,
    pub hidden: u32,
    pub alignment: u32,
    pub capacity: u32,
    pub room: u32,
    pub wire_bytes: u32,
    pub groups: u32,
    pub stagers: u32,
    pub routers: u32,
    pub routed: u32,
    pub serial: u64,
    pub map: Map,
    pub routing: u64,
    pub partials: u64,
    pub input: Matrix,
    pub output: Matrix,
    pub ids: Matrix,
    pub weights: Matrix,
    pub scales: Matrix,
    pub inboxes: Inboxes,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RemoteSlots {
    pub parts: [usize; MAX_RANKS],
    pub port: usize,
    pub to_masks: usize,
    pub staged: usize,
    pub staged_weights: usize,
    pub berths: usize,
    pub returns: usize,
    pub returned_weights: usize,
    pub staged_rows: u32,
    pub return_rows: u32,
    pub first: u32,
}

impl Default for RemoteSlots {
    fn default() -> Self {
        // SAFETY: it is all integers.
        unsafe { std::mem::zeroed() }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct MultinodeLaunch {
    pub job: ExpertsLaunch,
    pub remote: RemoteSlots,
}

pub(crate) fn source(element: &str) -> String {
    let equal = [
        ("kThreads", THREADS as u64),
        ("kCopyPacks", COPY_PACKS as u64),
        ("kSumPacks", SUM_PACKS as u64),
        ("kScaleGroup", SCALE_GROUP as u64),
        ("kRepeat", REPEAT.into()),
        ("kNote", NOTE),
        ("kEmptyStep", EMPTY_STEP),
        ("kSends", SENDS.into()),
        ("kReceives", RECEIVES.into()),
        ("kBackward", BACKWARD.into()),
        ("kWeightGradients", WEIGHT_GRADIENTS.into()),
        ("kMasks", MASKS.into()),
        ("kWideIds", WIDE_IDS.into()),
        ("kQuantizes", QUANTIZES.into()),
        ("kRoundsScales", ROUNDS_SCALES.into()),
        ("kOwnInPlace", OWN_IN_PLACE.into()),
        ("kAligned", ALIGNED.into()),
        ("kPushSteps", PUSH_STEPS.into()),
        ("kTakesPushes", TAKES_PUSHES.into()),
        ("kAgain", AGAIN.into()),
        ("kExact", EXACT.into()),
        ("kCombines", COMBINES.into()),
        ("kScalesByColumn", SCALES_BY_COLUMN.into()),
        ("kScaleExponents", SCALE_EXPONENTS.into()),
        ("kOtherRouting", OTHER_ROUTING),
        ("kUnsent", UNSENT),
        ("kBadId", BAD_ID),
        ("kOverCapacity", OVER_CAPACITY),
        ("sizeof(Control)", size_of::<Control>() as u64),
        ("sizeof(ExpertsLaunch)", size_of::<ExpertsLaunch>() as u64),
        ("sizeof(MultinodeLaunch)", size_of::<MultinodeLaunch>() as u64),
    ];
    let checks = crate::abi::assert_equal(&equal);
    format!(
        "#define SW_TYPE {element}\n#include \"moe/experts.cu\"\n{checks}using namespace collective;\n"
    )
}
