//! Asking for cache lines early. One core's rate, from memory or from another core's cache, is set
//! by how many lines it has on their way. The hardware's prefetcher stops at each page, and never
//! takes a line from those who share it. On aarch64 the prefetches do nothing.

use std::sync::atomic::{AtomicU64, Ordering};

pub(super) const LINE: usize = 64;
/// How many bytes before their use lines are asked for.
pub(super) const AHEAD: usize = 16 * LINE;

#[inline(always)]
pub(super) fn to_read(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch may name any address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
}

/// Fetches the line of `word`, which the caller will soon write. It may clear the word.
#[inline(always)]
pub fn claim_line(word: &AtomicU64) {
    // A store does the same, but later ones queue behind it.
    match cfg!(target_arch = "x86_64") {
        true => to_write(word.as_ptr().cast()),
        false => word.store(0, Ordering::Relaxed),
    }
}

/// It takes the line from other cores, so it must be one that the caller is about to write.
#[inline(always)]
pub(super) fn to_write(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch may name any address, and a processor that lacks this one skips it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
    }
}
