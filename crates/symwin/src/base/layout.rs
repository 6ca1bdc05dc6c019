//! Strided layouts: where each element of a view lies, and whether two views meet.

use std::ops::Range;

use symwin_kernels::abi::MAX_DIMS;

use super::{Result, invalid};

/// One dimension: a number of elements, and the bytes from each to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Dim {
    pub length: usize,
    pub stride: isize,
}

/// The dimensions of a view, outermost first, with all merged that can be. A contiguous view has none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[expect(clippy::box_collection, reason = "every call copies its views, so this is one word")]
pub(crate) struct Strides(Option<Box<Vec<Dim>>>);

impl Strides {
    pub const CONTIGUOUS: Self = Self(None);

    /// Also gives the number of elements.
    pub fn new(shape: &[usize], strides: &[isize], element: usize) -> Result<(Self, usize)> {
        if shape.len() != strides.len() {
            return Err(invalid!("shape {shape:?} and strides {strides:?} differ in length"));
        }
        if shape.contains(&0) {
            return Ok((Self::default(), 0));
        }
        let too_large =
            || invalid!("shape {shape:?} with strides {strides:?} is larger than memory");
        let (mut dims, mut count, mut reach) = (Vec::<Dim>::new(), 1usize, 0isize);
        for (&length, &stride) in shape.iter().zip(strides).filter(|(length, _)| **length > 1) {
            count = count.checked_mul(length).ok_or_else(too_large)?;
            let span = isize::try_from(length).ok().and_then(|n| n.checked_mul(stride));
            let span = span.ok_or_else(too_large)?;
            reach = reach.checked_add_unsigned(span.unsigned_abs()).ok_or_else(too_large)?;
            match dims.last_mut() {
                Some(outer) if outer.stride == span => {
                    *outer = Dim { length: outer.length * length, stride }
                }
                _ => dims.push(Dim { length, stride }),
            }
        }
        if matches!(dims[..], [Dim { stride, .. }] if stride == element as isize) {
            dims.clear();
        }
        if dims.len() > MAX_DIMS {
            return Err(invalid!(
                "the view has {} dimensions that cannot be merged, and the limit is {MAX_DIMS}; make it contiguous",
                dims.len()
            ));
        }
        Ok((Self((!dims.is_empty()).then(|| dims.into())), count))
    }

    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.0.is_none()
    }

    #[inline]
    pub fn dims(&self) -> &[Dim] {
        self.0.as_deref().map_or(&[], |dims| dims)
    }

    /// The addresses between which a view lies.
    #[inline(always)]
    pub fn extent(&self, data: usize, count: usize, element: usize) -> Range<usize> {
        if self.is_contiguous() {
            data..data.saturating_add(count * element)
        } else {
            self.strided_extent(data, element)
        }
    }

    fn strided_extent(&self, data: usize, element: usize) -> Range<usize> {
        let reach = |dim: &Dim| (dim.length as isize - 1) * dim.stride;
        let below: isize = self.dims().iter().map(|dim| reach(dim).min(0)).sum();
        let above: isize = self.dims().iter().map(|dim| reach(dim).max(0)).sum();
        data.saturating_add_signed(below)..data.saturating_add_signed(above).saturating_add(element)
    }

    /// The layout and the byte offset of the `count` elements of a strided view from number `first`
    /// on, if they form a strided view too.
    pub fn part(&self, first: usize, count: usize, element: usize) -> Option<(Self, isize)> {
        let mut each: usize = self.dims().iter().map(|dim| dim.length).product();
        let mut offset = 0;
        for (d, dim) in self.dims().iter().enumerate() {
            each /= dim.length;
            let index = first / each % dim.length;
            offset += index as isize * dim.stride;
            if count < each {
                continue;
            }
            let (length, is_whole) =
                (count / each, first.is_multiple_of(each) && count.is_multiple_of(each));
            let dims =
                [Dim { length, ..*dim }].into_iter().chain(self.dims()[d + 1..].iter().copied());
            let (shape, strides): (Vec<_>, Vec<_>) =
                dims.map(|dim| (dim.length, dim.stride)).unzip();
            let (layout, _) = Self::new(&shape, &strides, element).ok()?;
            return (is_whole && index + length <= dim.length).then_some((layout, offset));
        }
        None
    }

    /// Whether two elements could share a byte, as they do in a broadcast array.
    pub fn may_repeat(&self, element: usize) -> bool {
        let mut dims = self.dims().to_vec();
        dims.sort_by_key(|dim| dim.stride.unsigned_abs());
        let mut reach = element;
        dims.iter().any(|dim| {
            let overlaps = dim.stride.unsigned_abs() < reach;
            reach += (dim.length - 1) * dim.stride.unsigned_abs();
            overlaps
        })
    }

    /// Whether two strided views whose extents meet still share no byte, like two columns of a
    /// matrix. `distance` is from the lowest address of `self` to that of `other`.
    pub fn interleaves(&self, other: &Self, distance: isize, element: usize) -> bool {
        // Seen modulo a period, each view lies in one band, which its smaller strides span.
        let band = |layout: &Self, period: usize| -> usize {
            let inner = layout.dims().iter().filter(|dim| dim.stride.unsigned_abs() % period != 0);
            element + inner.map(|dim| (dim.length - 1) * dim.stride.unsigned_abs()).sum::<usize>()
        };
        let periods = self.dims().iter().chain(other.dims()).map(|dim| dim.stride.unsigned_abs());
        !self.is_contiguous()
            && !other.is_contiguous()
            && periods.filter(|&period| period > 0).any(|period| {
                let offset = distance.rem_euclid(period as isize) as usize;
                band(self, period) <= offset && offset + band(other, period) <= period
            })
    }

    /// Calls `visit(offset, bytes)` for each contiguous run of a strided view, in logical order.
    pub fn for_each_run(&self, element: usize, mut visit: impl FnMut(isize, usize)) {
        fn walk(dims: &[Dim], offset: isize, run: usize, visit: &mut impl FnMut(isize, usize)) {
            match dims {
                [] => visit(offset, run),
                [dim, inner @ ..] => (0..dim.length as isize)
                    .for_each(|i| walk(inner, offset + i * dim.stride, run, visit)),
            }
        }
        match self.dims() {
            [outer @ .., last] if last.stride == element as isize => {
                walk(outer, 0, last.length * element, &mut visit);
            }
            dims => walk(dims, 0, element, &mut visit),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn bytes_of(layout: &Strides, count: usize) -> Vec<isize> {
        let mut bytes = Vec::new();
        let run = if layout.is_contiguous() { 2 * count } else { 2 };
        layout.for_each_run(run, |offset, run| bytes.extend(offset..offset + run as isize));
        bytes
    }

    fn dims() -> impl Strategy<Value = (Vec<usize>, Vec<isize>)> {
        let dim = (1..4usize, prop::sample::select(vec![-24isize, -8, -2, 0, 2, 4, 6, 8, 24]));
        prop::collection::vec(dim, 0..4).prop_map(|dims| dims.into_iter().unzip())
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, failure_persistence: None, ..Default::default() })]

        #[test]
        fn merging_keeps_logical_order((shape, strides) in dims()) {
            let (layout, count) = Strides::new(&shape, &strides, 2).unwrap();
            let starts = shape.iter().zip(&strides).fold(vec![0], |outer, (&length, stride)| {
                outer.iter().flat_map(|o| (0..length as isize).map(move |i| o + i * stride)).collect()
            });
            let expected: Vec<_> = starts.iter().flat_map(|&start| [start, start + 1]).collect();
            prop_assert_eq!(bytes_of(&layout, count), expected.clone());
            if !layout.may_repeat(2) {
                prop_assert_eq!(expected.iter().collect::<BTreeSet<_>>().len(), expected.len());
            }
        }

        #[test]
        fn a_part_has_the_elements_of_its_place((shape, strides) in dims(), parts in 1..7usize, index in 0..6usize) {
            let (whole, all) = Strides::new(&shape, &strides, 2).unwrap();
            let (count, first) = (all / parts, all / parts * (index % parts));
            if let Some((part, offset)) = whole.part(first, count, 2) {
                let bytes = Vec::from_iter(bytes_of(&part, count).iter().map(|byte| byte + offset));
                prop_assert_eq!(&bytes[..], &bytes_of(&whole, all)[2 * first..][..2 * count]);
            }
        }

        #[test]
        fn views_that_interleave_share_no_byte(a in dims(), b in dims(), shift in -8..8isize) {
            let [a, b] = [a, b].map(|(shape, strides)| Strides::new(&shape, &strides, 2).unwrap());
            let (left, right) = (bytes_of(&a.0, a.1), bytes_of(&b.0, b.1));
            let distance = right.iter().min().unwrap() + shift - left.iter().min().unwrap();
            if a.0.interleaves(&b.0, distance, 2) {
                prop_assert!(right.iter().all(|byte| !left.contains(&(byte + shift))));
            }
        }
    }

    #[test]
    fn absurd_shapes_are_refused() {
        assert!(Strides::new(&[usize::MAX, 3], &[0, 0], 4).is_err());
        assert!(Strides::new(&[1 << 40, 2], &[1 << 40, 8], 4).is_err());
        assert!(Strides::new(&[2; 9], &[4; 9], 4).unwrap_err().to_string().contains("limit is 8"));
    }
}
