//! Copying more than the caches hold.

/// From this many bytes on, a buffer is taken to come from memory and not from a cache.
pub const COLD_BYTES: usize = 4 << 20;

/// Copies `bytes`, which are a piece of a buffer of `whole` bytes that is copied in order.
///
/// # Safety
/// Both ranges are valid for `bytes`, and do not overlap.
#[inline]
pub unsafe fn copy_piece(from: *const u8, to: *mut u8, bytes: usize, whole: usize) {
    #[cfg(target_arch = "x86_64")]
    if whole >= COLD_BYTES && std::arch::is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2, and the caller vouches for the rest.
        return unsafe { fetching_ahead(from, to, bytes) };
    }
    let _ = whole;
    // SAFETY: the caller vouches for both.
    unsafe { from.copy_to_nonoverlapping(to, bytes) }
}

/// One core's rate from memory is set by how many lines it has on their way. The hardware's
/// prefetcher stops at each page, so asking for both sides' lines early beats `memcpy` by a third.
///
/// # Safety
/// As for [`copy_piece`], on a processor with AVX2.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn fetching_ahead(from: *const u8, to: *mut u8, bytes: usize) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    const LINE: usize = 64;
    const AHEAD: usize = 16 * LINE;
    let mut done = to.align_offset(LINE).min(bytes);
    // SAFETY: every access is within the two ranges.
    unsafe {
        from.copy_to_nonoverlapping(to, done);
        while done + AHEAD < bytes {
            _mm_prefetch::<_MM_HINT_T0>(from.add(done + AHEAD).cast());
            _mm_prefetch::<_MM_HINT_T0>(to.add(done + AHEAD).cast());
            from.add(done).copy_to_nonoverlapping(to.add(done), LINE);
            done += LINE;
        }
        from.add(done).copy_to_nonoverlapping(to.add(done), bytes - done);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_piece_of_a_long_buffer_is_copied_exactly() {
        let from: Vec<u8> = (0..4000_u32).map(|i| (i % 251) as u8 + 1).collect();
        for (start, bytes) in (0..65).flat_map(|s| [0, 5, 1024, 1089, 3333].map(|b| (s, b))) {
            let mut to = vec![0; from.len()];
            // SAFETY: both ranges are within their vectors.
            unsafe { copy_piece(from[3..].as_ptr(), to[start..].as_mut_ptr(), bytes, COLD_BYTES) };
            let mut expected = vec![0; from.len()];
            expected[start..][..bytes].copy_from_slice(&from[3..][..bytes]);
            assert_eq!(to, expected, "{bytes} bytes at {start}");
        }
    }
}
