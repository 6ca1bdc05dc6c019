//! Calls as values, and the checks of their arguments.

use super::comm::Comm;
use super::reduction::Reduction;
use super::submit::Request;
use crate::base::{DType, Device, Error, Op, Result, View, ViewMut, invalid};
use crate::engine::{Collective, Message, Scale, Work};
use crate::plan::{Kind, MAX_COUNT, Signature, no_data};

/// A call that has not been made yet, for a [`Batch`](crate::Batch). Each constructor takes the
/// arguments of the [`Comm`] method with its name, which says what it does.
#[derive(Debug)]
#[must_use]
pub struct Call<'a> {
    pub(super) kind: Kind,
    pub(super) input: View<'a>,
    pub(super) output: View<'a>,
    /// The root, or the other end of a message.
    pub(super) peer: usize,
    pub(super) sends: bool,
    reduction: Reduction<'a>,
    /// The elements for each rank, and then those from each.
    pub(super) counts: Option<Box<[Vec<usize>; 2]>>,
}

#[allow(missing_docs)]
impl<'a> Call<'a> {
    #[inline]
    fn new(kind: Kind, input: impl Into<View<'a>>, output: View<'a>, peer: usize) -> Self {
        Self {
            kind,
            input: input.into(),
            output,
            peer,
            sends: false,
            reduction: Op::Sum.into(),
            counts: None,
        }
    }

    #[inline]
    fn with(self, reduction: impl Into<Reduction<'a>>) -> Self {
        Self { reduction: reduction.into(), ..self }
    }

    #[inline]
    pub fn barrier() -> Self {
        Self::new(Kind::Barrier, View::nothing(DType::U8), View::nothing(DType::U8), 0)
    }

    #[inline]
    pub fn all_reduce(x: impl Into<ViewMut<'a>>, op: impl Into<Reduction<'a>>) -> Self {
        let ViewMut(x) = x.into();
        Self::new(Kind::AllReduce, x.clone(), x, 0).with(op)
    }

    #[inline]
    pub fn all_reduce_into(
        x: impl Into<View<'a>>,
        out: impl Into<ViewMut<'a>>,
        op: impl Into<Reduction<'a>>,
    ) -> Self {
        Self::new(Kind::AllReduce, x, out.into().0, 0).with(op)
    }

    #[inline]
    pub fn reduce(x: impl Into<ViewMut<'a>>, root: usize, op: impl Into<Reduction<'a>>) -> Self {
        let ViewMut(x) = x.into();
        Self::new(Kind::Reduce, x.clone(), x, root).with(op)
    }

    #[inline]
    pub fn reduce_into(
        x: impl Into<View<'a>>,
        out: impl Into<ViewMut<'a>>,
        root: usize,
        op: impl Into<Reduction<'a>>,
    ) -> Self {
        Self::new(Kind::Reduce, x, out.into().0, root).with(op)
    }

    #[inline]
    pub fn reduce_scatter(
        x: impl Into<View<'a>>,
        out: impl Into<ViewMut<'a>>,
        op: impl Into<Reduction<'a>>,
    ) -> Self {
        Self::new(Kind::ReduceScatter, x, out.into().0, 0).with(op)
    }

    #[inline]
    pub fn broadcast(x: impl Into<ViewMut<'a>>, root: usize) -> Self {
        let ViewMut(x) = x.into();
        Self::new(Kind::Broadcast, x.clone(), x, root)
    }

    #[inline]
    pub fn all_gather(x: impl Into<View<'a>>, out: impl Into<ViewMut<'a>>) -> Self {
        Self::new(Kind::AllGather, x, out.into().0, 0)
    }

    #[inline]
    pub fn gather(x: impl Into<View<'a>>, out: impl Into<ViewMut<'a>>, root: usize) -> Self {
        Self::new(Kind::Gather, x, out.into().0, root)
    }

    #[inline]
    pub fn scatter(x: impl Into<View<'a>>, out: impl Into<ViewMut<'a>>, root: usize) -> Self {
        Self::new(Kind::Scatter, x, out.into().0, root)
    }

    #[inline]
    pub fn all_to_all(x: impl Into<View<'a>>, out: impl Into<ViewMut<'a>>) -> Self {
        Self::new(Kind::AllToAll, x, out.into().0, 0)
    }

    pub fn all_to_all_uneven(
        x: impl Into<View<'a>>,
        out: impl Into<ViewMut<'a>>,
        send_counts: &[usize],
        recv_counts: &[usize],
    ) -> Self {
        let counts = Some(Box::new([send_counts.to_vec(), recv_counts.to_vec()]));
        Self { counts, ..Self::new(Kind::UnevenAllToAll, x, out.into().0, 0) }
    }

    #[inline]
    pub fn send(x: impl Into<View<'a>>, peer: usize) -> Self {
        let x = x.into();
        let nothing = View::nothing(x.dtype());
        Self { sends: true, ..Self::new(Kind::Message, x, nothing, peer) }
    }

    #[inline]
    pub fn recv(x: impl Into<ViewMut<'a>>, peer: usize) -> Self {
        let ViewMut(x) = x.into();
        Self::new(Kind::Message, View::nothing(x.dtype()), x, peer)
    }
}

/// What validation has made of a call.
#[derive(Clone, Copy, Debug)]
pub(super) struct Checked {
    pub signature: Signature,
    scale: Scale,
}

impl Checked {
    /// That of a message, and of a call that has not been validated yet.
    pub const NONE: Self = Self { signature: Signature::of(Kind::Barrier), scale: Scale::Value(0) };
}

struct CallRequest<'a, 'b> {
    call: &'a mut Call<'b>,
    is_started: bool,
}

impl<'a> Request<'a> for CallRequest<'a, '_> {
    #[inline(always)]
    fn validate(self, comm: &Comm) -> Result<Work<'a>> {
        let checked = self.call.validate(comm)?;
        Ok(match self.call.kind == Kind::Message {
            // SAFETY: whoever made the request has vouched for a message's buffer.
            true => unsafe { self.call.message(self.is_started) },
            false => self.call.collective(checked),
        })
    }
}

impl Call<'_> {
    /// `is_started` says that a message progresses apart from later calls.
    ///
    /// # Safety
    /// A message's buffer stays as the call borrows it until the message is complete, or the
    /// communicator has failed.
    #[inline]
    pub(super) unsafe fn request(&mut self, is_started: bool) -> impl Request<'_> {
        CallRequest { call: self, is_started }
    }

    /// The work of a send or receive that has been validated.
    ///
    /// # Safety
    /// As for [`request`](Self::request).
    #[inline(always)]
    pub(super) unsafe fn message(&self, is_started: bool) -> Work<'static> {
        // SAFETY: the caller vouches for the buffer.
        let view = unsafe { self.buffer().clone().detach() };
        let signature =
            Signature { count: view.len(), dtype: view.dtype(), ..Signature::of(Kind::Message) };
        Work::Message(Message { view, signature, peer: self.peer, sends: self.sends, is_started })
    }

    /// The work of a collective that has been validated.
    #[inline(always)]
    pub(super) fn collective(&self, Checked { signature, scale }: Checked) -> Work<'_> {
        let (Self { input, output, .. }, counts) = (self, self.counts.as_deref());
        Work::Collective(Collective { signature, scale, input, output, counts, options: None })
    }

    /// That of a send or receive.
    #[inline]
    pub(super) fn buffer(&self) -> &View<'_> {
        if self.sends { &self.input } else { &self.output }
    }

    /// Refuses bad arguments, and drops the buffers that only the root needs.
    #[inline(always)]
    pub(super) fn validate(&mut self, comm: &Comm) -> Result<Checked> {
        use Kind::*;
        let (kind, rank, size) = (self.kind, comm.rank(), comm.size());
        if kind == Message {
            return self.validate_message(comm).map(|()| Checked::NONE);
        }
        comm.check_rank("root", self.peer)?;
        let whole = rank == self.peer;
        match kind {
            Reduce | Gather if !whole => self.output = View::nothing(self.input.dtype()),
            Scatter if !whole => self.input = View::nothing(self.output.dtype()),
            _ => {}
        }
        let (x, out) = (&self.input, &self.output);
        // The count, how many times that each buffer holds, and the one overlap that is allowed.
        let (count, times, in_place) = match kind {
            Reduce | Gather if !whole => (x.len(), [1, 0], false),
            Scatter if !whole => (out.len(), [0, 1], false),
            AllGather | Gather => (x.len(), [1, size], x.is_part_of(out, rank)),
            ReduceScatter | Scatter => (out.len(), [size, 1], out.is_part_of(x, rank)),
            AllToAll => (x.len() / size, [size, size], x.is(out)),
            UnevenAllToAll => (0, [0, 0], false),
            AllReduce | Reduce | Broadcast | no_data!() => (x.len(), [1, 1], x.is(out)),
        };
        let (operator, scale) = self.reduction.validate(kind, x.dtype(), comm.device())?;
        let signature = Signature { kind, count, dtype: x.dtype(), op: operator, root: self.peer };
        // The root of a broadcast only reads its buffer.
        let nothing = View::nothing(out.dtype());
        let written = if kind == Broadcast && whole { &nothing } else { out };
        check_buffers(x, written, in_place, comm.device())?;
        comm.check_apart_from_transfers(x, written)?;
        match &self.counts {
            Some(counts) => self.check_counts(counts, size)?,
            None if [x.len(), out.len()] == times.map(|times| times * count) => {}
            None => return Err(self.wrong_lengths(signature, times)),
        }
        Ok(Checked { signature, scale })
    }

    #[inline(always)]
    pub(super) fn validate_message(&self, comm: &Comm) -> Result<()> {
        comm.check_rank("peer", self.peer)?;
        check_buffer(self.buffer(), !self.sends, comm.device())?;
        comm.check_apart_from_transfers(&self.input, &self.output)
    }

    #[cold]
    fn wrong_lengths(&self, signature: Signature, times: [usize; 2]) -> Error {
        let need = match times {
            [1, 1] => "equal lengths".into(),
            [1, ranks] => format!("an output {ranks} times as long as the input"),
            [ranks, 1] => format!("an input {ranks} times as long as the output"),
            [ranks, _] => format!("equal lengths that {ranks} ranks divide"),
        };
        let (x, out) = (self.input.len(), self.output.len());
        invalid!(
            "the input has {x} elements and the output {out}, and {} needs {need}",
            signature.name()
        )
    }

    fn check_counts(&self, counts: &[Vec<usize>; 2], size: usize) -> Result<()> {
        for (name, counts, view) in
            [("send_counts", &counts[0], &self.input), ("recv_counts", &counts[1], &self.output)]
        {
            let total = counts.iter().fold(0usize, |total, &count| total.saturating_add(count));
            if counts.len() != size {
                return Err(invalid!(
                    "{name} has {} entries, and there are {size} ranks",
                    counts.len()
                ));
            }
            if total != view.len() {
                return Err(invalid!(
                    "{name} add up to {total}, and their buffer has {} elements",
                    view.len()
                ));
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn check_buffer(view: &View<'_>, is_output: bool, device: Device) -> Result<()> {
    if view.device() == device && view.len() <= MAX_COUNT && view.layout.is_contiguous() {
        return Ok(());
    }
    check_unusual_buffer(view, is_output, device)
}

#[cold]
fn check_unusual_buffer(view: &View<'_>, is_output: bool, device: Device) -> Result<()> {
    let role = if is_output { "output" } else { "input" };
    view.check_on(role, device)?;
    if view.len() > MAX_COUNT {
        return Err(invalid!(
            "the {role} has {} elements, and the limit is {MAX_COUNT}",
            view.len()
        ));
    }
    if is_output { view.check_elements_apart() } else { Ok(()) }
}

#[inline(always)]
fn check_buffers(
    input: &View<'_>,
    output: &View<'_>,
    in_place: bool,
    device: Device,
) -> Result<()> {
    if input.dtype() != output.dtype() {
        return Err(invalid!(
            "the input is of {}, and the output of {}",
            input.dtype(),
            output.dtype()
        ));
    }
    check_buffer(input, false, device)?;
    check_buffer(output, true, device)?;
    if !in_place && input.may_overlap(output) {
        return Err(invalid!(
            "the output (at {:#x}) partly overlaps the input (at {:#x}); use the in-place form or a separate buffer",
            output.address,
            input.address
        ));
    }
    Ok(())
}
