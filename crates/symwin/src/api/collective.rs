//! The collectives.
//!
//! Where one buffer has a part for each rank, the parts are equal and in rank order. A call works
//! in place if its shorter buffer is this rank's part of the longer, or if equal ones are the same.

use super::call::Call;
use super::comm::Comm;
use super::reduction::Reduction;
use crate::base::{Result, View, ViewMut};
use crate::plan::Kind;

impl Comm {
    /// Collective. No rank goes on until all have come, and what each wrote to a window before is
    /// visible to all after. On a GPU it is the stream that waits, not the host.
    pub fn barrier(&mut self) -> Result<()> {
        self.make(Call::barrier())
    }

    /// Collective. Replaces each element of `x` with its reduction over all ranks.
    ///
    /// Floating-point values are combined in one fixed tree, in `f32` (`f64` for `f64`), and
    /// rounded once. So the result of any reduction depends on nothing but the ranks' values.
    pub fn all_reduce<'a>(
        &mut self,
        x: impl Into<ViewMut<'a>>,
        op: impl Into<Reduction<'a>>,
    ) -> Result<()> {
        self.make(Call::all_reduce(x, op))
    }

    /// Collective. Like [`all_reduce`](Self::all_reduce), with the result in `out`.
    pub fn all_reduce_into<'a>(
        &mut self,
        x: impl Into<View<'a>>,
        out: impl Into<ViewMut<'a>>,
        op: impl Into<Reduction<'a>>,
    ) -> Result<()> {
        self.make(Call::all_reduce_into(x, out, op))
    }

    /// Collective. Like [`all_reduce`](Self::all_reduce), but only the `x` of `root` changes.
    pub fn reduce<'a>(
        &mut self,
        x: impl Into<ViewMut<'a>>,
        root: usize,
        op: impl Into<Reduction<'a>>,
    ) -> Result<()> {
        self.make(Call::reduce(x, root, op))
    }

    /// Collective. Like [`reduce`](Self::reduce), with the result in `out`, which other ranks ignore.
    pub fn reduce_into<'a>(
        &mut self,
        x: impl Into<View<'a>>,
        out: impl Into<ViewMut<'a>>,
        root: usize,
        op: impl Into<Reduction<'a>>,
    ) -> Result<()> {
        self.make(Call::reduce_into(x, out, root, op))
    }

    /// Collective. `x` has a part for each rank, and `out` gets the reduction of this rank's.
    pub fn reduce_scatter<'a>(
        &mut self,
        x: impl Into<View<'a>>,
        out: impl Into<ViewMut<'a>>,
        op: impl Into<Reduction<'a>>,
    ) -> Result<()> {
        self.make(Call::reduce_scatter(x, out, op))
    }

    /// Collective. Every rank's `x` gets that of `root`.
    pub fn broadcast<'a>(&mut self, x: impl Into<ViewMut<'a>>, root: usize) -> Result<()> {
        self.make(Call::broadcast(x, root))
    }

    /// Collective. `out` gets every rank's `x`, in rank order.
    pub fn all_gather<'a>(
        &mut self,
        x: impl Into<View<'a>>,
        out: impl Into<ViewMut<'a>>,
    ) -> Result<()> {
        self.make(Call::all_gather(x, out))
    }

    /// Collective. Like [`all_gather`](Self::all_gather) on `root`. Other ranks ignore `out`.
    pub fn gather<'a>(
        &mut self,
        x: impl Into<View<'a>>,
        out: impl Into<ViewMut<'a>>,
        root: usize,
    ) -> Result<()> {
        self.make(Call::gather(x, out, root))
    }

    /// Collective. `out` gets this rank's part of the `x` of `root`. Other ranks ignore `x`.
    pub fn scatter<'a>(
        &mut self,
        x: impl Into<View<'a>>,
        out: impl Into<ViewMut<'a>>,
        root: usize,
    ) -> Result<()> {
        self.make(Call::scatter(x, out, root))
    }

    /// Collective. Part r of `out` gets this rank's part of the `x` of rank r.
    pub fn all_to_all<'a>(
        &mut self,
        x: impl Into<View<'a>>,
        out: impl Into<ViewMut<'a>>,
    ) -> Result<()> {
        self.make(Call::all_to_all(x, out))
    }

    /// Collective. Like [`all_to_all`](Self::all_to_all), with `send_counts[r]` elements for rank r
    /// and `recv_counts[r]` from it. The buffers must not overlap.
    pub fn all_to_all_uneven<'a>(
        &mut self,
        x: impl Into<View<'a>>,
        out: impl Into<ViewMut<'a>>,
        send_counts: &[usize],
        recv_counts: &[usize],
    ) -> Result<()> {
        self.make(Call::all_to_all_uneven(x, out, send_counts, recv_counts))
    }

    /// Makes any one call.
    pub fn call(&mut self, call: Call<'_>) -> Result<()> {
        self.make(call)
    }

    /// It is compiled into each method, where the checks for other kinds of call fall away.
    #[inline(always)]
    pub(super) fn make(&mut self, mut call: Call<'_>) -> Result<()> {
        // SAFETY: a message is completed, or withdrawn by a fault, before the borrow ends.
        let number = self.submit(unsafe { call.request(false) })?;
        if call.kind == Kind::Message { self.complete(number) } else { Ok(()) }
    }
}
