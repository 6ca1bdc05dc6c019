//! The host's side of `kernels/layout.cuh`, which documents each item.
#![allow(missing_docs)]

use std::sync::atomic::AtomicU64;

pub const MAX_RANKS: usize = 64;
pub const MAX_BLOCKS: usize = 128;
pub const PACKET_THREADS: usize = 1024;
pub const BULK_THREADS: usize = 512;
pub const MAX_DIMS: usize = 8;
pub const PACK_BYTES: usize = 16;
pub const PACKET_BYTES: usize = 8 << 20;
pub const STAGING_BYTES: usize = 16 << 20;
/// Room for a rank's `Scratch`, which begins with `MAX_BLOCKS` counts of finished calls.
pub const SCRATCH_BYTES: usize = 2 * (PACKET_BYTES + STAGING_BYTES) + (1 << 20);

pub const TIMEOUT: u64 = 1;
pub const MISMATCH: u64 = 2;
pub const PEER_GONE: u64 = 3;

#[repr(C)]
#[derive(Debug)]
pub struct Report {
    pub call: AtomicU64,
    pub signature: AtomicU64,
    pub missing: AtomicU64,
    pub reason: AtomicU64,
}

#[repr(C)]
#[derive(Debug)]
pub struct Status {
    pub timeout_ns: AtomicU64,
    pub warning_ns: AtomicU64,
    pub stop: AtomicU64,
    pub gone: AtomicU64,
    pub stall: Report,
    pub fault: Report,
    pub signatures: [AtomicU64; MAX_RANKS],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Symmetric {
    pub base: u64,
    pub stride: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Buffer {
    pub data: u64,
    pub whole_packs: u64,
    pub place: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Details {
    pub window: Symmetric,
    pub dims: u64,
    pub shape: [u64; MAX_DIMS],
    pub strides: [i64; MAX_DIMS],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Launch {
    pub scratch: Symmetric,
    pub rank: u32,
    pub size: u32,
    pub signature: u64,
    pub bytes: u64,
    pub slice: u32,
    pub tile: u32,
    pub input: Buffer,
    pub output: Buffer,
    pub status: u64,
    pub element_bytes: u64,
    pub input_details: Details,
    pub output_details: Details,
}

/// C++ that fails to compile unless the device's layout is this one.
pub(crate) fn assertions() -> String {
    let equal = [
        ("kMaxRanks", MAX_RANKS),
        ("kMaxBlocks", MAX_BLOCKS),
        ("kPacketThreads", PACKET_THREADS),
        ("kBulkThreads", BULK_THREADS),
        ("kPacketBytes", PACKET_BYTES),
        ("kStagingBytes", STAGING_BYTES),
        ("kTimeout", TIMEOUT as usize),
        ("kMismatch", MISMATCH as usize),
        ("kPeerGone", PEER_GONE as usize),
        ("sizeof(Status)", size_of::<Status>()),
        ("sizeof(Buffer)", size_of::<Buffer>()),
        ("sizeof(Launch)", size_of::<Launch>()),
    ];
    let lines = equal.map(|(name, value)| format!("static_assert({name} == {value});\n"));
    format!("{}static_assert(sizeof(Scratch) <= {SCRATCH_BYTES});\n", lines.concat())
}
