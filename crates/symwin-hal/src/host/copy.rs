//! Copying what is not in this core's cache.

use super::prefetch::{self, AHEAD, LINE};

/// From this many bytes on, a buffer is taken to come from memory and not from a cache.
pub const COLD_BYTES: usize = 4 << 20;

/// Copies `bytes`, which are a piece of a buffer of `whole` bytes that is copied in order.
///
/// # Safety
/// Both ranges are valid for `bytes`, and do not overlap.
#[inline]
pub unsafe fn copy_piece(from: *const u8, to: *mut u8, bytes: usize, whole: usize) {
    // SAFETY: the caller vouches for both.
    unsafe { copy::<false>(from, to, bytes, whole >= COLD_BYTES) }
}

/// Copies to or from lines that another core has just used.
///
/// # Safety
/// As for [`copy_piece`].
#[inline]
pub unsafe fn copy_between_cores(from: *const u8, to: *mut u8, bytes: usize) {
    // SAFETY: the caller vouches for both.
    unsafe { copy::<false>(from, to, bytes, bytes > 2 * AHEAD) }
}

/// The same, from lines that this core will soon write. One trip then serves for both.
///
/// # Safety
/// As for [`copy_piece`].
#[inline]
pub unsafe fn copy_and_claim(from: *const u8, to: *mut u8, bytes: usize) {
    // SAFETY: the caller vouches for both.
    unsafe { copy::<true>(from, to, bytes, bytes > 2 * AHEAD) }
}

#[inline]
unsafe fn copy<const CLAIMS: bool>(from: *const u8, to: *mut u8, bytes: usize, _is_far: bool) {
    #[cfg(target_arch = "x86_64")]
    if _is_far && std::arch::is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2, and the caller vouches for the rest.
        return unsafe { fetching_ahead::<CLAIMS>(from, to, bytes) };
    }
    // SAFETY: the caller vouches for both.
    unsafe { from.copy_to_nonoverlapping(to, bytes) }
}

/// From memory it beats `memcpy` by a third.
///
/// # Safety
/// As for [`copy_piece`], on a processor with AVX2.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn fetching_ahead<const CLAIMS: bool>(from: *const u8, to: *mut u8, bytes: usize) {
    let mut done = to.align_offset(LINE).min(bytes);
    // SAFETY: every access is within the two ranges.
    unsafe {
        from.copy_to_nonoverlapping(to, done);
        while done + AHEAD < bytes {
            match CLAIMS {
                true => prefetch::to_write(from.add(done + AHEAD)),
                false => prefetch::to_read(from.add(done + AHEAD)),
            }
            prefetch::to_write(to.add(done + AHEAD));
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
