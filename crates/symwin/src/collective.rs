//! The collectives, and the checks of their arguments.

use crate::signature::{Kind, MAX_COUNT, Signature};
use crate::{Comm, Op, Result, View, ViewMut, invalid};

impl Comm {
    /// Collective. No rank goes on until all have come, and what each wrote to a window before is
    /// visible to all after. On a GPU it is the stream that waits, not the host.
    pub fn barrier(&mut self) -> Result<()> {
        self.submit_empty(Signature::of(Kind::Barrier))
    }

    /// Collective. Replaces each element of `x` with its reduction over all ranks.
    ///
    /// Floating-point values are combined in one fixed tree, in `f32` (`f64` for `f64`), and
    /// rounded once. So the result depends on nothing but the ranks' values.
    #[inline]
    pub fn all_reduce<'a>(&mut self, x: impl Into<ViewMut<'a>>, op: Op) -> Result<()> {
        let ViewMut(x) = x.into();
        self.all_reduce_views(&x, &x, op)
    }

    /// Collective. Like [`all_reduce`](Self::all_reduce), with the result in `out`.
    #[inline]
    pub fn all_reduce_into<'a, 'b>(
        &mut self,
        x: impl Into<View<'a>>,
        out: impl Into<ViewMut<'b>>,
        op: Op,
    ) -> Result<()> {
        self.all_reduce_views(&x.into(), &out.into().0, op)
    }

    fn all_reduce_views(&mut self, x: &View<'_>, out: &View<'_>, op: Op) -> Result<()> {
        check_alike(x, out)?;
        self.check_buffers(x, out, x.is(out))?;
        let signature =
            Signature { count: x.len(), dtype: x.dtype(), op, ..Signature::of(Kind::AllReduce) };
        self.submit(signature, x, out)
    }

    /// `in_place` says that the two overlap in the one way that the collective allows.
    #[inline]
    fn check_buffers(&self, input: &View<'_>, output: &View<'_>, in_place: bool) -> Result<()> {
        for (role, view) in [("input", input), ("output", output)] {
            if view.device() != self.device() && !view.is_empty() {
                return Err(invalid!(
                    "the {role} is on {}, and the communicator on {}",
                    view.device(),
                    self.device()
                ));
            }
            if view.len() > MAX_COUNT {
                return Err(invalid!(
                    "the {role} has {} elements, and the limit is {MAX_COUNT}",
                    view.len()
                ));
            }
        }
        if !output.layout.is_contiguous() && output.layout.may_repeat(output.dtype().size()) {
            return Err(invalid!("elements of the output share memory, as in a broadcast array"));
        }
        if !in_place && input.may_overlap(output) {
            return Err(invalid!(
                "the output (at {:#x}) partly overlaps the input (at {:#x}); pass the same buffer or a separate one",
                output.address,
                input.address
            ));
        }
        Ok(())
    }
}

#[inline]
pub(crate) fn check_alike(input: &View<'_>, output: &View<'_>) -> Result<()> {
    if (input.len(), input.dtype()) != (output.len(), output.dtype()) {
        return Err(invalid!(
            "the input has {} elements of {}, and the output {} of {}",
            input.len(),
            input.dtype(),
            output.len(),
            output.dtype()
        ));
    }
    Ok(())
}
