//! Windows: memory of which every rank holds an equal part, and maps everyone else's.

use std::marker::PhantomData;
use std::sync::Arc;

use crate::memory::Symmetric;
use crate::{DType, Device, Element, Result, View, ViewMut, invalid};

/// A window of `T`, from [`Comm::window`](crate::Comm::window). Collectives on it, or on aligned
/// ranges of it, skip staging.
///
/// Peers write it, so it never yields a slice: use [`Comm::copy`](crate::Comm::copy). Dropping it
/// is local, and peers keep their mappings.
pub struct Window<T> {
    pub(crate) raw: RawWindow,
    pub(crate) element: PhantomData<T>,
}

/// A [`Window`] whose element type is known at run time.
pub struct RawWindow {
    pub(crate) memory: Arc<Symmetric>,
    pub(crate) shape: Vec<usize>,
    pub(crate) dtype: DType,
    pub(crate) device: Device,
    pub(crate) rank: usize,
    pub(crate) size: usize,
}

impl RawWindow {
    /// The shape of each rank's part.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// This rank's part.
    pub fn local(&self) -> View<'_> {
        self.part(self.rank)
    }

    /// This rank's part, to write.
    pub fn local_mut(&mut self) -> ViewMut<'_> {
        ViewMut(self.part(self.rank))
    }

    /// The part of rank `peer`, as this rank maps it. Order accesses to it with a barrier.
    pub fn peer(&self, peer: usize) -> Result<View<'_>> {
        if peer >= self.size {
            return Err(invalid!("there is no rank {peer} among {} ranks", self.size));
        }
        Ok(self.part(peer))
    }

    /// The part of rank `peer`, to write.
    pub fn peer_mut(&mut self, peer: usize) -> Result<ViewMut<'_>> {
        self.peer(peer).map(ViewMut)
    }

    fn part(&self, rank: usize) -> View<'_> {
        let data = std::ptr::with_exposed_provenance(self.memory.part(rank));
        // SAFETY: the part is mapped while `self` lives, and on a GPU until queued work has run.
        unsafe { View::from_raw_parts(data, self.shape.iter().product(), self.dtype, self.device) }
    }
}

impl<T> std::ops::Deref for Window<T> {
    type Target = RawWindow;

    fn deref(&self) -> &RawWindow {
        &self.raw
    }
}

impl<T> std::ops::DerefMut for Window<T> {
    fn deref_mut(&mut self) -> &mut RawWindow {
        &mut self.raw
    }
}

impl std::fmt::Debug for RawWindow {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Window(shape={:?}, dtype={}, device={})", self.shape, self.dtype, self.device)
    }
}

impl<T> std::fmt::Debug for Window<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.raw.fmt(f)
    }
}

impl<'a, T: Element> From<&'a Window<T>> for View<'a> {
    fn from(window: &'a Window<T>) -> Self {
        window.local()
    }
}

impl<'a, T: Element> From<&'a mut Window<T>> for ViewMut<'a> {
    fn from(window: &'a mut Window<T>) -> Self {
        window.local_mut()
    }
}
