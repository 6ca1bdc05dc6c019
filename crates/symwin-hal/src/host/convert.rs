//! Between the narrow floating-point formats and the `f32` in which they are reduced.

use super::float::{BF16, F8E4M3, F8E5M2, F16, Float};
use crate::DType;

/// Copies `count` elements, and widens or rounds them if the dtypes differ.
///
/// # Safety
/// Both pointers are valid for `count` elements, at any alignment, and the ranges are apart.
///
/// # Panics
/// Unless the dtypes are the same, or `f32` and a narrower float.
pub unsafe fn convert(
    (source, from): (DType, *const u8),
    (target, to): (DType, *mut u8),
    count: usize,
) {
    unsafe fn run<F: Float<Wide = f32>>(from: *const u8, to: *mut u8, count: usize, widens: bool) {
        // SAFETY: the caller vouches for the elements.
        unsafe {
            if widens {
                (0..count).for_each(|i| {
                    to.cast::<f32>()
                        .add(i)
                        .write_unaligned(from.cast::<F>().add(i).read_unaligned().widen())
                });
            } else {
                (0..count).for_each(|i| {
                    to.cast::<F>()
                        .add(i)
                        .write_unaligned(F::narrow(from.cast::<f32>().add(i).read_unaligned()))
                });
            }
        }
    }
    let widens = target == DType::F32;
    // SAFETY: likewise.
    unsafe {
        match if widens { (source, target) } else { (target, source) } {
            _ if source == target => from.copy_to_nonoverlapping(to, count * source.size()),
            (DType::F16, DType::F32) => run::<F16>(from, to, count, widens),
            (DType::BF16, DType::F32) => run::<BF16>(from, to, count, widens),
            (DType::F8E4M3, DType::F32) => run::<F8E4M3>(from, to, count, widens),
            (DType::F8E5M2, DType::F32) => run::<F8E5M2>(from, to, count, widens),
            _ => panic!("there is no conversion from {source} to {target}"),
        }
    }
}
