//! The host's side of `kernels/layout.cuh`, which documents each item.
#![allow(missing_docs)]

use std::sync::atomic::AtomicU64;

pub const MAX_RANKS: usize = 64;
pub const MAX_BLOCKS: usize = 128;
pub const MAX_MESSAGES: usize = 128;
pub const MARK_PAGES: usize = 25;
pub const PACKET_THREADS: usize = 1024;
/// The most ranks of an all-reduce in which a thread takes a whole column, and the most such threads.
pub const COLUMN_RANKS: usize = 8;
pub const COLUMN_THREADS: usize = 512;
pub const BULK_THREADS: usize = 512;
/// The rounds from when a block stages a row until a peer may read it.
pub const LAG: usize = 2;
pub const MAX_DIMS: usize = 8;
pub const STAMPS: usize = 4096;
pub const STAMP_RINGS: usize = 3;
pub const PACK_BYTES: usize = 16;
pub const PACKET_BYTES: usize = 4 << 20;
pub const STAGING_BYTES: usize = 16 << 20;
/// Room for a rank's `Scratch`, which begins with `MAX_BLOCKS` counts of finished calls.
pub const STATE_BYTES: usize = 512 << 10;
pub const SCRATCH_BYTES: usize = 2 * (PACKET_BYTES + STAGING_BYTES) + (2 << 20);

pub const TIMEOUT: u64 = 1;
pub const MISMATCH: u64 = 2;
pub const PEER_GONE: u64 = 3;
pub const DISPUTE: u64 = 4;
pub const REFUSED: u64 = 7;
pub const OVERLAP: u64 = 8;

pub const COMMON: u32 = 1;
pub const FORWARDS: u32 = 2;
pub const PUSHES: u32 = 4;
pub const SCALE_ON_DEVICE: u32 = 8;
pub const TRANSFER: u32 = 16;
pub const RESUMES: u32 = 32;
pub const BACKGROUND: u32 = 64;
pub const APART: u32 = 128;
pub const GATED: u32 = 256;
pub const EXCLUSIVE: u32 = 512;
pub const ONLY_WRITES: u32 = 1024;
pub const BEGUN: u32 = 2048;

pub const REGISTERED: u64 = 1 << 63;

pub const AWAITED: u32 = 0;
pub const NEEDED: u32 = 1;
pub const OPTIONAL: u32 = 2;

/// The bytes of a `Channel` with its slots, where one of plain data holds `slice` packs.
pub const fn channel_bytes(slice: usize) -> usize {
    128 + (2 * slice + 4 * (slice / PACKET_SLOT_DIVISOR)) * PACK_BYTES
}
pub const PACKET_SLOT_DIVISOR: usize = 8;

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
pub struct Mark {
    pub state: AtomicU64,
    pub chunk: AtomicU64,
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
    pub expected: [AtomicU64; MAX_RANKS],
    pub marks: [[Mark; MAX_BLOCKS]; MAX_MESSAGES],
    pub more_marks: [AtomicU64; MARK_PAGES],
    pub refusal: [AtomicU64; 3],
    pub masked: AtomicU64,
    pub holds: AtomicU64,
    pub told: AtomicU64,
    pub hold_ns: AtomicU64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Stamp {
    pub number: u64,
    pub begun: u64,
    pub label: u64,
    pub signature: u64,
    pub met: u64,
    pub ended: u64,
}

impl Stamp {
    /// Whether a kernel has written its beginning, and all of that.
    pub fn is_whole(&self) -> bool {
        self.begun != 0 && (self.label >> 56) as u8 == (self.number / STAMPS as u64) as u8
    }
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
    pub bytes: u64,
    pub part: u64,
    pub stride: u64,
    pub first_peer: u16,
    pub peers: u16,
    pub misfit: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Layout {
    pub element_bytes: u32,
    pub dims: u32,
    pub shape: [u64; MAX_DIMS],
    pub strides: [i64; MAX_DIMS],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Place {
    pub word: u64,
    pub window: Symmetric,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Launch {
    pub scratch: Symmetric,
    pub state: u64,
    pub rank: u16,
    pub size: u16,
    pub flags: u32,
    pub signature: u64,
    pub slice: u32,
    pub tile: u32,
    pub input: Buffer,
    pub output: Buffer,
    pub stamps: u64,
    pub label: u64,
    pub input_place: Place,
    pub output_place: Place,
    pub scale: u64,
    pub status: u64,
    pub sms_in_use: u64,
    pub spared_root: u32,
    pub input_layout: Layout,
    pub output_layout: Layout,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct GateLaunch {
    pub launch: Launch,
    pub sms: u32,
    pub budget: u32,
    pub seed: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct UnevenLaunch {
    pub launch: Launch,
    pub sends: [u64; MAX_RANKS + 1],
    pub receives: [u64; MAX_RANKS + 1],
    pub rows: [u16; MAX_RANKS + 1],
    pub rounds: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Message {
    pub data: u64,
    pub bytes: u64,
    pub signature: u64,
    pub chunk: u32,
    pub peer: u8,
    pub sends: u8,
    pub in_packets: u8,
    pub misfit: u8,
    pub after: u64,
    pub layout: Layout,
    pub ticket: u64,
    pub row: u32,
    pub role: u32,
}

impl Message {
    /// Even an empty message has one, for its signature.
    #[inline]
    pub fn chunks(&self) -> usize {
        (self.bytes as usize).div_ceil(self.chunk as usize * PACK_BYTES).max(1)
    }

    /// A number below [`MAX_MESSAGES`] for its peer and direction.
    #[inline]
    pub fn line(&self) -> usize {
        2 * usize::from(self.peer) + usize::from(self.sends)
    }

    /// Whether they have the same peer and direction, and so keep their order.
    #[inline]
    pub fn is_in_line_with(&self, other: &Self) -> bool {
        (self.peer, self.sends) == (other.peer, other.sends)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct TransferLaunch<const CAPACITY: usize> {
    pub launch: Launch,
    pub channels: Symmetric,
    pub count: u32,
    pub turns: u32,
    pub messages: [Message; CAPACITY],
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ListedLaunch {
    pub launch: Launch,
    pub channels: Symmetric,
    pub count: u32,
    pub turns: u32,
    pub list: u64,
    pub length: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ListPiece {
    pub to: u64,
    pub count: u64,
    pub messages: [Message; MAX_MESSAGES],
}

/// C++ that fails to compile unless the device's layout is this one.
pub(crate) fn assertions() -> String {
    let equal = [
        ("kMaxRanks", MAX_RANKS),
        ("kMaxBlocks", MAX_BLOCKS),
        ("kPacketThreads", PACKET_THREADS),
        ("kColumnRanks", COLUMN_RANKS),
        ("kColumnThreads", COLUMN_THREADS),
        ("kBulkThreads", BULK_THREADS),
        ("kLag", LAG),
        ("kStamps", STAMPS),
        ("sizeof(Stamp)", size_of::<Stamp>()),
        ("kPacketBytes", PACKET_BYTES),
        ("kStagingBytes", STAGING_BYTES),
        ("kTimeout", TIMEOUT as usize),
        ("kMismatch", MISMATCH as usize),
        ("kPeerGone", PEER_GONE as usize),
        ("kDispute", DISPUTE as usize),
        ("kRefused", REFUSED as usize),
        ("kOverlap", OVERLAP as usize),
        ("kApart", APART as usize),
        ("kGated", GATED as usize),
        ("kBegun", BEGUN as usize),
        ("kExclusive", EXCLUSIVE as usize),
        ("kCommon", COMMON as usize),
        ("kForwards", FORWARDS as usize),
        ("kPushes", PUSHES as usize),
        ("kOnlyWrites", ONLY_WRITES as usize),
        ("kRegistered >> 32", (REGISTERED >> 32) as usize),
        ("kScaleOnDevice", SCALE_ON_DEVICE as usize),
        ("kTransfer", TRANSFER as usize),
        ("kResumes", RESUMES as usize),
        ("kBackground", BACKGROUND as usize),
        ("kNeeded", NEEDED as usize),
        ("kOptional", OPTIONAL as usize),
        ("sizeof(Channel)", channel_bytes(0)),
        ("sizeof(GateLaunch)", size_of::<GateLaunch>()),
        ("sizeof(UnevenLaunch)", size_of::<UnevenLaunch>()),
        ("sizeof(TransferLaunch<2>)", size_of::<TransferLaunch<2>>()),
        ("sizeof(TransferLaunch<kListed>)", size_of::<ListedLaunch>()),
        ("sizeof(ListPiece)", size_of::<ListPiece>()),
        ("sizeof(Status)", size_of::<Status>()),
        ("sizeof(Buffer)", size_of::<Buffer>()),
        ("sizeof(Launch)", size_of::<Launch>()),
    ];
    let fit = format!("sizeof(State) <= {STATE_BYTES} && sizeof(Scratch) <= {SCRATCH_BYTES}");
    format!("{}static_assert({fit});\n", assert_equal(&equal))
}

/// C++ that fails to compile unless each expression has its value.
pub(crate) fn assert_equal(pairs: &[(&str, impl std::fmt::Display)]) -> String {
    pairs.iter().map(|(name, value)| format!("static_assert({name} == {value});\n")).collect()
}
