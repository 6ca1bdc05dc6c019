//! Borrowed buffers, on any device and with any layout.

use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};

use super::device::Device;
use super::element::Element;
use super::layout::Strides;
use super::{DType, Result, invalid};

/// A buffer that a call reads. Slices, vectors, [`Array`](crate::Array)s and
/// [`Window`](crate::Window)s convert into one.
#[derive(Clone, Debug)]
pub struct View<'a> {
    pub(crate) address: usize,
    pub(crate) layout: Strides,
    count: usize,
    dtype: DType,
    device: Device,
    borrow: PhantomData<&'a [u8]>,
}

/// A buffer that a call writes, and may read.
#[derive(Debug)]
pub struct ViewMut<'a>(pub(crate) View<'a>);

/// The buffer of a call that has none.
pub(crate) static NO_BUFFER: View<'static> = View::nothing(DType::U8);

impl<'a> View<'a> {
    /// A view of `count` contiguous elements, at any alignment.
    ///
    /// # Safety
    /// The memory is on `device`, and nothing else writes it while a call uses it. On a GPU a call
    /// uses it until the call's stream has run the call.
    #[inline]
    pub unsafe fn from_raw_parts(
        data: *const u8,
        count: usize,
        dtype: DType,
        device: Device,
    ) -> Self {
        let address = data.expose_provenance();
        Self { address, layout: Strides::default(), count, dtype, device, borrow: PhantomData }
    }

    /// A strided view, which calls treat in logical (row-major) order. `data` is its first element.
    ///
    /// # Safety
    /// As for [`from_raw_parts`](Self::from_raw_parts), for every element.
    pub unsafe fn from_raw_strided(
        data: *const u8,
        shape: &[usize],
        byte_strides: &[isize],
        dtype: DType,
        device: Device,
    ) -> Result<Self> {
        let (layout, count) = Strides::new(shape, byte_strides, dtype.size())?;
        // SAFETY: the caller vouches for the memory.
        Ok(Self { layout, ..unsafe { Self::from_raw_parts(data, count, dtype, device) } })
    }

    /// Allows writing.
    ///
    /// # Safety
    /// The memory is writable, and nothing else reads it while a call uses it.
    #[inline]
    pub unsafe fn assume_writable(self) -> ViewMut<'a> {
        ViewMut(self)
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.count
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Where the memory is.
    #[inline]
    pub fn device(&self) -> Device {
        self.device
    }

    /// The first element, which on a GPU is a device address.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    /// A range of the elements of a contiguous view.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.count,
        };
        if start > end || end > self.count {
            return Err(invalid!(
                "elements {start}..{end} are not within a view of {}",
                self.count
            ));
        }
        if !self.layout.is_contiguous() {
            return Err(invalid!("only a contiguous view can be sliced"));
        }
        Ok(Self { address: self.address + start * self.dtype.size(), count: end - start, ..self })
    }

    /// Refuses elements that are not on the communicator's `device`.
    #[inline]
    pub(crate) fn check_on(&self, role: &str, device: Device) -> Result<()> {
        if self.device != device && !self.is_empty() {
            return Err(invalid!(
                "the {role} is on {}, and the communicator on {device}",
                self.device
            ));
        }
        Ok(())
    }

    /// Refuses an output whose elements are not all distinct.
    #[inline]
    pub(crate) fn check_elements_apart(&self) -> Result<()> {
        if !self.layout.is_contiguous() && self.layout.may_repeat(self.dtype.size()) {
            return Err(invalid!("elements of the output share memory, as in a broadcast array"));
        }
        Ok(())
    }

    /// No elements.
    #[inline]
    pub(crate) const fn nothing(dtype: DType) -> Self {
        let address = align_of::<u128>();
        let layout = Strides::CONTIGUOUS;
        Self { address, layout, count: 0, dtype, device: Device::Cpu, borrow: PhantomData }
    }

    /// Forgets the borrow.
    ///
    /// # Safety
    /// The caller keeps the memory as a borrow would, for as long as it uses the result.
    #[inline]
    pub(crate) unsafe fn detach(self) -> View<'static> {
        let Self { address, layout, count, dtype, device, .. } = self;
        View { address, layout, count, dtype, device, borrow: PhantomData }
    }

    /// Whether this is the `index`th of equal parts of `whole`, in logical order.
    #[inline]
    pub(crate) fn is_part_of(&self, whole: &View<'_>, index: usize) -> bool {
        if whole.layout.is_contiguous() {
            let start = whole.address.wrapping_add(index.wrapping_mul(self.bytes()));
            return self.layout.is_contiguous() && self.address == start;
        }
        self.is_part_of_strided(whole, index)
    }

    fn is_part_of_strided(&self, whole: &View<'_>, index: usize) -> bool {
        let part = whole.layout.part(index.wrapping_mul(self.count), self.count, self.dtype.size());
        part.is_some_and(|(layout, offset)| {
            layout == self.layout && self.address == whole.address.wrapping_add_signed(offset)
        })
    }

    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.count * self.dtype.size()
    }

    /// The addresses between which its elements lie.
    #[inline(always)]
    pub fn extent(&self) -> Range<usize> {
        self.layout.extent(self.address, self.count, self.dtype.size())
    }

    /// Whether both are the very same elements in the same order.
    #[inline]
    pub(crate) fn is(&self, other: &View<'_>) -> bool {
        self.address == other.address && self.count == other.count && self.layout == other.layout
    }

    /// Refuses buffers that one copy of bytes cannot join.
    pub(crate) fn check_copy_to(&self, to: &View<'_>) -> Result<()> {
        if (self.len(), self.dtype()) != (to.len(), to.dtype()) {
            let describe = |view: &View<'_>| format!("{} elements of {}", view.len(), view.dtype());
            return Err(invalid!("cannot copy {} to {}", describe(self), describe(to)));
        }
        if !self.layout.is_contiguous() || !to.layout.is_contiguous() || self.may_overlap(to) {
            return Err(invalid!("a copy needs contiguous buffers that do not overlap"));
        }
        Ok(())
    }

    /// Whether they could share a byte.
    #[inline(always)]
    pub(crate) fn may_overlap(&self, other: &View<'_>) -> bool {
        if self.is_empty() || other.is_empty() {
            return false;
        }
        let (a, b) = (self.extent(), other.extent());
        let distance = b.start.wrapping_sub(a.start) as isize;
        a.start.max(b.start) < a.end.min(b.end)
            && !self.layout.interleaves(&other.layout, distance, self.dtype.size())
    }
}

impl ViewMut<'_> {
    /// The same elements, to read.
    #[inline]
    pub fn as_view(&self) -> View<'_> {
        self.0.clone()
    }

    /// A range of the elements of a contiguous view.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.0.slice(range).map(Self)
    }
}

impl<'a> From<&'a mut ViewMut<'_>> for ViewMut<'a> {
    #[inline]
    fn from(view: &'a mut ViewMut<'_>) -> Self {
        Self(view.0.clone())
    }
}

macro_rules! host_buffers {
    ($([$($generics:tt)*] $buffer:ty),*) => {$(
        impl<'a, T: Element, $($generics)*> From<&'a $buffer> for View<'a> {
            #[inline]
            fn from(x: &'a $buffer) -> Self {
                // SAFETY: the borrow outlasts any call, since calls on the CPU have finished when they return.
                unsafe { Self::from_raw_parts(x.as_ptr().cast(), x.len(), T::DTYPE, Device::Cpu) }
            }
        }

        impl<'a, T: Element, $($generics)*> From<&'a mut $buffer> for ViewMut<'a> {
            #[inline]
            fn from(x: &'a mut $buffer) -> Self {
                // SAFETY: as above, and the borrow is exclusive.
                Self(unsafe { View::from_raw_parts(x.as_mut_ptr().cast(), x.len(), T::DTYPE, Device::Cpu) })
            }
        }
    )*};
}
host_buffers!([] [T], [] Vec<T>, [const N: usize] [T; N]);
