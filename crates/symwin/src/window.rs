//! Windows: memory of which every rank holds an equal part, and maps everyone else's.

use std::marker::PhantomData;
use std::sync::Arc;

use symwin_kernels::device::Handle;

use crate::engine::Engine;
use crate::handle::Anchor;
use crate::hosts::{Part, Tenancy};
use crate::memory::Symmetric;
use crate::signature::{Kind, MAX_COUNT, Signature};
use crate::{Comm, DType, Device, DeviceHandle, Element, Result, View, ViewMut, invalid};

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
    /// Where the parts of a registered window are. Its `memory` is this table, on the device.
    pub(crate) parts: Option<Vec<usize>>,
    pub(crate) anchor: Arc<Anchor>,
    pub(crate) id: u64,
    /// On several hosts, keeps every rank's part within this one's reach.
    tenancy: Option<Arc<Tenancy>>,
    shape: Vec<usize>,
    dtype: DType,
    device: Device,
}

impl Comm {
    /// Collective. Makes a zeroed window with `count` elements on each rank.
    pub fn window<T: Element>(&mut self, count: usize) -> Result<Window<T>> {
        Ok(Window { raw: self.raw_window(&[count], T::DTYPE)?, element: PhantomData })
    }

    /// Collective. Like [`window`](Self::window), with a shape and a type chosen at run time.
    pub fn raw_window(&mut self, shape: &[usize], dtype: DType) -> Result<RawWindow> {
        let count = shape.iter().try_fold(1usize, |count, &length| count.checked_mul(length));
        let Some(count) =
            count.filter(|&count| count <= MAX_COUNT / dtype.size() && shape.len() <= 64)
        else {
            return Err(invalid!(
                "a window of shape {shape:?} and dtype {dtype} is larger than any memory"
            ));
        };
        let signature = Signature { count, dtype, ..Signature::of(Kind::Window) };
        let id = self.begin_window(signature, "the shape of a window", format!("{shape:?}"))?;
        let window = self.allocate_window(signature, id, shape)?;
        self.windows.insert(
            id,
            (window.address(self.rank()), window.memory.stride),
            &window.memory,
        );
        self.engine.learn_windows(&self.windows);
        Ok(window)
    }

    /// Checks that all ranks make this call with the same `value`, and gives the new window's id.
    pub(crate) fn begin_window(
        &mut self,
        signature: Signature,
        subject: &str,
        value: String,
    ) -> Result<u64> {
        self.meet(signature)?;
        let id = self.windows.next_id()?;
        self.engine.prepare_one_sided(signature.kind).map_err(|error| self.fail(error))?;
        self.agree(signature, subject, value).map(|()| id)
    }

    /// Zeroed memory for the window `id`, of the signature's dtype.
    pub(crate) fn allocate_window(
        &mut self,
        signature: Signature,
        id: u64,
        shape: &[usize],
    ) -> Result<RawWindow> {
        let bytes = shape.iter().product::<usize>() * signature.dtype.size();
        let memory = self.with_peers(signature, |engine, peers, patience| {
            engine.symmetric(peers, bytes, patience)
        })?;
        let window = memory.map(|memory| self.wrap_window(id, memory, shape, signature.dtype));
        let with_own_part = |window: RawWindow| {
            let (own, keeper) = (window.local(), window.memory.clone());
            let own = Part { address: own.address, bytes: own.bytes(), keeper };
            (window, own)
        };
        self.publish_window(signature, id, window.map(with_own_part))
    }

    /// The last step of making the window `id`, after which ranks on other hosts can reach this
    /// rank's part of it.
    pub(crate) fn publish_window(
        &mut self,
        signature: Signature,
        id: u64,
        window: Result<(RawWindow, Part)>,
    ) -> Result<RawWindow> {
        let window = window.and_then(|(mut window, own)| {
            window.tenancy = match &mut self.engine {
                Engine::Hosts(engine) => Some(engine.expose(id, own)?),
                Engine::GpuHosts(engine) => Some(engine.expose(id, own)),
                _ => None,
            };
            Ok(window)
        });
        let window = self.confirm_across(signature, window);
        if let (Some(engine), Err(_)) = (self.engine.hosts(), &window) {
            engine.conceal(id);
        }
        window
    }

    pub(crate) fn wrap_window(
        &self,
        id: u64,
        memory: Symmetric,
        shape: &[usize],
        dtype: DType,
    ) -> RawWindow {
        let (memory, anchor) = (Arc::new(memory), self.engine.anchor().clone());
        RawWindow {
            memory,
            parts: None,
            anchor,
            id,
            tenancy: None,
            shape: shape.into(),
            dtype,
            device: self.device,
        }
    }
}

impl RawWindow {
    /// The shape of each rank's part.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// This rank's part.
    pub fn local(&self) -> View<'_> {
        self.part(self.anchor.rank())
    }

    /// This rank's part, to write.
    pub fn local_mut(&mut self) -> ViewMut<'_> {
        ViewMut(self.local())
    }

    /// The part of rank `peer`, as this rank maps it. Order accesses to it with a barrier.
    pub fn peer(&self, peer: usize) -> Result<View<'_>> {
        if peer >= self.anchor.size() {
            return Err(invalid!("there is no rank {peer} among {} ranks", self.anchor.size()));
        }
        if !self.anchor.mapped().contains(&peer) {
            return Err(crate::Error::Unsupported(format!(
                "rank {peer} is not mapped, since it is on another host; use put and get"
            )));
        }
        Ok(self.part(peer))
    }

    /// The part of rank `peer`, to write.
    pub fn peer_mut(&mut self, peer: usize) -> Result<ViewMut<'_>> {
        self.peer(peer).map(ViewMut)
    }

    /// What a kernel takes as an `sw::Window`. It is valid while this window lives.
    pub fn device_handle(&self) -> DeviceHandle {
        self.anchor.hand_out(self.range(0, self.local().bytes()))
    }

    /// The handle of `bytes` bytes from byte `offset` on.
    #[inline]
    pub(crate) fn range(&self, offset: usize, bytes: usize) -> Handle {
        // A handle finds a part by its rank's number in the communicator.
        let step = if self.parts.is_some() { size_of::<u64>() } else { self.memory.stride };
        let base = self.memory.base.wrapping_sub(self.anchor.mapped().start * step) as u64;
        let stride = self.memory.stride as u64;
        let (offset, bytes, id) = (offset as u64, bytes as u64, self.id as u32);
        Handle { base, stride, offset, bytes, id, ..self.anchor.handle }
    }

    /// Where the part of a mapped rank is.
    #[inline]
    pub(crate) fn address(&self, rank: usize) -> usize {
        let rank = rank - self.anchor.mapped().start;
        self.parts.as_ref().map_or_else(|| self.memory.part(rank), |parts| parts[rank])
    }

    fn part(&self, rank: usize) -> View<'_> {
        let data = std::ptr::with_exposed_provenance(self.address(rank));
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
