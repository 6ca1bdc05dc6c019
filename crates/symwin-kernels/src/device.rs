//! The host's side of `symwin/device.cuh` and `kernels/one_sided/access.cu`, which document each item.
//! Users' kernels are compiled against the handle and the watch, so their layout is for good.
#![allow(missing_docs)]

use std::sync::atomic::AtomicU64;

use crate::abi::Layout;

pub const HANDLE_VERSION: u8 = 1;
pub const HANDLE_ATOMICS: u8 = 1;
pub const HANDLE_UNEVEN: u8 = 2;
pub const SIGNAL_BYTES: usize = 128;
pub const CURSOR: usize = 8;
/// What a barrier keeps for each peer.
pub const BARRIER_BYTES: usize = 16;

pub const STOPPED: u64 = 1;
pub const LATE_SIGNAL: u64 = 2;
pub const LATE_BARRIER: u64 = 3;
pub const LATE_LOCK: u64 = 4;
pub const BAD_PEER: u64 = 5;
pub const BAD_RANGE: u64 = 6;
pub const BAD_WORD: u64 = 7;
pub const BAD_BARRIER: u64 = 8;
pub const BAD_CONTEXT: u64 = 9;
pub const LATE_PROXY: u64 = 10;
pub const BAD_RAIL: u64 = 11;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Handle {
    pub base: u64,
    pub stride: u64,
    pub offset: u64,
    pub bytes: u64,
    pub watch: u64,
    pub rank: u16,
    pub size: u16,
    pub first_mapped: u16,
    pub mapped: u16,
    pub version: u8,
    pub flags: u8,
    pub contexts: u16,
    pub id: u32,
}

#[repr(C)]
#[derive(Debug)]
pub struct Report {
    pub first: AtomicU64,
    pub second: AtomicU64,
    pub fault: AtomicU64,
}

#[repr(C)]
#[derive(Debug)]
pub struct Watch {
    pub timeout_ns: AtomicU64,
    pub warning_ns: AtomicU64,
    pub alarm: AtomicU64,
    pub locks: AtomicU64,
    pub lock_stride: AtomicU64,
    pub stall: Report,
    pub fault: Report,
    pub padding: u64,
    pub proxy: [AtomicU64; 2],
    pub reserved: [AtomicU64; 18],
}

#[repr(C)]
#[derive(Debug)]
pub struct Peer {
    pub awaited: AtomicU64,
    pub gone: AtomicU64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct OneSided {
    pub window: Handle,
    pub signal: Handle,
    pub state: u64,
    pub status: u64,
    pub amount: u64,
    pub peer: u32,
    pub misfit: u32,
    pub data: u64,
    pub layout: Layout,
}

/// What a put, a get or a signal's call does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Put,
    Get,
    Add,
    Wait,
    WaitUntil,
    Reset,
}

/// Where a rank's two fault words are in its state.
pub const ALARM_OFFSET: usize = 3 * crate::abi::MAX_BLOCKS * size_of::<u64>();

/// It fails to compile unless the device's layout is this one.
pub(crate) fn source() -> String {
    let equal = [
        ("SYMWIN_HANDLE_VERSION", HANDLE_VERSION as usize),
        ("SYMWIN_HANDLE_ATOMICS", HANDLE_ATOMICS as usize),
        ("detail::kSignalBytes", SIGNAL_BYTES),
        ("detail::kCursor", CURSOR),
        ("sizeof(Pair)", BARRIER_BYTES),
        ("detail::kStopped", STOPPED as usize),
        ("detail::kLateSignal", LATE_SIGNAL as usize),
        ("detail::kLateBarrier", LATE_BARRIER as usize),
        ("detail::kLateLock", LATE_LOCK as usize),
        ("detail::kBadPeer", BAD_PEER as usize),
        ("detail::kBadRange", BAD_RANGE as usize),
        ("detail::kBadWord", BAD_WORD as usize),
        ("detail::kBadBarrier", BAD_BARRIER as usize),
        ("detail::kBadContext", BAD_CONTEXT as usize),
        ("detail::kLateProxy", LATE_PROXY as usize),
        ("detail::kBadRail", BAD_RAIL as usize),
        ("SYMWIN_HANDLE_UNEVEN", HANDLE_UNEVEN as usize),
        ("sizeof(symwin_handle)", size_of::<Handle>()),
        ("sizeof(detail::Watch)", size_of::<Watch>()),
        ("sizeof(detail::Watch::Peer)", size_of::<Peer>()),
        ("sizeof(OneSided)", size_of::<OneSided>()),
    ];
    // NVRTC has no offsetof, so the other compilers check this one.
    let alarm = crate::abi::assert_equal(&[("__builtin_offsetof(State, fault)", ALARM_OFFSET)]);
    let checks = crate::abi::assert_equal(&equal);
    let program = "#define SYMWIN_ONE_HOST\n#include \"one_sided/access.cu\"\n";
    format!("{program}{checks}#ifndef __CUDACC_RTC__\n{alarm}#endif\n")
}
