//! Views as kernels take them.

use symwin_kernels::abi::{self, PACK_BYTES};
use symwin_kernels::rows::{Access, Matrix};

use crate::base::{Dim, View};

pub(crate) fn strided_layout(view: &View<'_>) -> abi::Layout {
    let dims = view.layout.dims();
    let mut layout = abi::Layout {
        element_bytes: view.dtype().size() as u32,
        dims: dims.len() as u32,
        ..Default::default()
    };
    for (d, dim) in dims.iter().enumerate() {
        (layout.shape[d], layout.strides[d]) = (dim.length as u64, dim.stride as i64);
    }
    layout
}

/// Zero if the view is contiguous and aligned, and `offsets` keep that alignment.
pub(crate) fn misfit(view: &View<'_>, offsets: usize) -> u8 {
    ((view.address | offsets) % PACK_BYTES) as u8 | u8::from(!view.layout.is_contiguous())
}

/// Describes `view` as rows of `length` elements, which threads take `run` at a time.
pub(crate) fn matrix(view: &View<'_>, length: usize, run: usize) -> Matrix {
    let element = view.dtype().size();
    let whole = [Dim { length: view.len(), stride: element as isize }];
    let dims = if view.layout.is_contiguous() { &whole[..] } else { view.layout.dims() };
    let pitch = match dims {
        _ if view.layout.is_contiguous() => Some((length * element) as isize),
        [rows, row] if *row == (Dim { length, stride: element as isize }) => Some(rows.stride),
        _ => None,
    };
    let aligned_to = |bytes: usize| {
        pitch.is_some_and(|pitch| (view.address | pitch.unsigned_abs()).is_multiple_of(bytes))
    };
    let access = if length.is_multiple_of(run) && aligned_to(run * element) {
        Access::Packs
    } else if aligned_to(element) {
        Access::Elements
    } else {
        Access::Bytes
    };
    let (data, pitch) = (view.address as u64, pitch.unwrap_or(0) as i64);
    let mut matrix = Matrix { data, pitch, access, dims: dims.len() as u32, ..Matrix::default() };
    for (d, dim) in dims.iter().enumerate() {
        (matrix.shape[d], matrix.strides[d]) = (dim.length as u64, dim.stride as i64);
    }
    matrix
}
