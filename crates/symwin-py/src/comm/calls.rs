//! Its collectives and messages, which a batch can hold.

use pyo3::prelude::*;

use super::{Comm, Maybe, Object, This};
use crate::batch::{self, Batch, Entry};
use crate::call::{LockedComm, Method, Request};
use crate::error::{detached, invalid, raise};
use crate::options::{OpArgument, index, indices};
use crate::pending::Transfer;

impl Comm {
    fn start<'py>(
        this: &Bound<'py, Self>,
        x: Object<'py>,
        peer: i64,
        stream: Maybe<'py>,
        sends: bool,
    ) -> PyResult<Transfer> {
        let (peer, mut locked) = (index("peer", peer)?, this.get().acquire(this.py(), stream)?);
        let array = locked.streams.borrow_any(&x)?;
        if !sends {
            locked.streams.will_write(x.py(), &array)?;
        }
        let order = locked.order()?;
        let rest = order.rest(x.py());
        let transfer = order.around(x.py(), || {
            let comm = locked.state.open()?;
            detached(x.py(), || {
                if sends { comm.isend(array, peer) } else { comm.irecv(array, peer) }
                    .map_err(|refused| refused.error)
            })
        })?;
        Ok(Transfer {
            comm: this.clone().unbind(),
            array: x.unbind(),
            transfer: Some((transfer, rest)),
            failure: None,
            was_pending: false,
        })
    }
}

/// Makes a call, or adds it to the open batch. Gives the output, or else the input.
fn submit<'py>(
    this: &This<'py>,
    [x, out, stream]: [Maybe<'py>; 3],
    method: impl FnOnce(&mut LockedComm<'_, 'py>) -> PyResult<Method>,
) -> PyResult<Maybe<'py>> {
    let mut locked = this.get().acquire_batchable(this.py(), stream)?;
    let mut borrow = |object: &Maybe<'py>| {
        object.as_ref().map(|object| locked.streams.borrow_any(object)).transpose()
    };
    let (input, output) = (borrow(&x)?, borrow(&out)?);
    let (method, rank) = (method(&mut locked)?, this.get().rank);
    if matches!(method, Method::Gather(root) | Method::Scatter(root) if root == rank)
        && (x.is_none() || out.is_none())
    {
        return Err(invalid!("rank {rank} is the root, so it needs both x and out"));
    }
    let mut request = Request { method, x: input, out: output };
    request.validate(&mut locked, rank, this.get().size)?;
    let call = request.call();
    if batch::is_open() {
        symwin::Batch::new().add(locked.state.open()?, [call]).map_err(raise)?;
        batch::record(Entry { comm: this.clone().unbind(), order: locked.order()?, request })?;
    } else {
        locked.run(|comm| comm.call(call))?;
    }
    Ok(out.or(x))
}

#[pymethods]
#[allow(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
impl Comm {
    /// Lets no rank go on until all have come. On a GPU it is the stream that waits. Collective.
    #[pyo3(signature = (*, stream=None))]
    fn barrier<'py>(this: &Bound<'py, Self>, stream: Maybe<'py>) -> PyResult<()> {
        submit(this, [None, None, stream], |_| Ok(Method::Barrier)).map(drop)
    }

    /// Reduces `x` over all ranks, in place or into `out`, and returns the result. Collective.
    ///
    /// `op` is "sum", "prod", "min", "max", "avg", "band", "bor" or "bxor", or torch's `ReduceOp`.
    /// A sum may have a `scale`, a number or an array of one element, that multiplies this rank's `x`
    /// first. The bits depend on the values alone.
    #[pyo3(signature = (x, *, op=OpArgument::SUM, out=None, scale=None, stream=None))]
    #[pyo3(text_signature = "($self, x, *, op='sum', out=None, scale=None, stream=None)")]
    fn all_reduce<'py>(
        this: &Bound<'py, Self>,
        x: Object<'py>,
        op: OpArgument<'py>,
        out: Maybe<'py>,
        scale: Maybe<'py>,
        stream: Maybe<'py>,
    ) -> PyResult<Maybe<'py>> {
        submit(this, [Some(x), out, stream], |locked| {
            Ok(Method::AllReduce(locked.operator(op, scale)?))
        })
    }

    /// Adds the sum of every rank's `x` to `residual`, and returns the RMSNorm of that. Collective.
    ///
    /// The result replaces `x`, or goes to `out`, which may be float8_e4m3fn. It is multiplied by
    /// `1 / out_scale` before it is rounded. With `token_scales`, a float32 for each row, it is divided
    /// by a scale of the row's own, which is written there. `residual_out` gets the new residual in place
    /// of `residual`, and `unit_offset` multiplies by `1 + weight`. A row's bits depend on neither batch
    /// nor device.
    #[pyo3(signature = (
        x, residual, weight, *, eps=1e-6, out=None, out_scale=1.0, token_scales=None,
        residual_out=None, unit_offset=false, stream=None
    ))]
    fn all_reduce_rms_norm<'py>(
        &self,
        x: Object<'py>,
        residual: Object<'py>,
        weight: Object<'py>,
        eps: f32,
        out: Maybe<'py>,
        out_scale: f32,
        token_scales: Maybe<'py>,
        residual_out: Maybe<'py>,
        unit_offset: bool,
        stream: Maybe<'py>,
    ) -> PyResult<Object<'py>> {
        let (mut locked, out) = (self.acquire(x.py(), stream)?, out.unwrap_or_else(|| x.clone()));
        let (input, weights) = (locked.borrow(&x)?, locked.borrow(&weight)?);
        let source = residual_out.as_ref().map(|_| locked.borrow(&residual)).transpose()?;
        let mut added = locked.borrow_mut(residual_out.as_ref().unwrap_or(&residual))?;
        let mut output = locked.borrow_mut(&out)?;
        let mut scales = token_scales.map(|scales| locked.borrow_mut(&scales)).transpose()?;
        crate::rows::check_weight(&x, &(&weights).into())?;
        let norm =
            symwin::RmsNorm::new(&weights, eps).out_scale(out_scale).unit_offset(unit_offset);
        let norm = source.iter().fold(norm, symwin::RmsNorm::residual_from);
        locked.run(|comm| match &mut scales {
            Some(scales) => {
                comm.all_reduce_rms_norm_quantized(&input, &mut added, (&mut output, scales), norm)
            }
            None => comm.all_reduce_rms_norm(&input, &mut added, &mut output, norm),
        })?;
        Ok(out)
    }

    /// Like `all_reduce`, but only `root` gets the result. Collective.
    #[pyo3(signature = (x, root, *, op=OpArgument::SUM, out=None, scale=None, stream=None))]
    #[pyo3(text_signature = "($self, x, root, *, op='sum', out=None, scale=None, stream=None)")]
    fn reduce<'py>(
        this: &Bound<'py, Self>,
        x: Object<'py>,
        root: i64,
        op: OpArgument<'py>,
        out: Maybe<'py>,
        scale: Maybe<'py>,
        stream: Maybe<'py>,
    ) -> PyResult<Maybe<'py>> {
        submit(this, [Some(x), out, stream], |locked| {
            Ok(Method::Reduce(index("root", root)?, locked.operator(op, scale)?))
        })
    }

    /// `x` has a part for each rank, and `out` gets the reduction of this rank's. Collective.
    #[pyo3(signature = (x, out, *, op=OpArgument::SUM, scale=None, stream=None))]
    #[pyo3(text_signature = "($self, x, out, *, op='sum', scale=None, stream=None)")]
    fn reduce_scatter<'py>(
        this: &Bound<'py, Self>,
        x: Object<'py>,
        out: Object<'py>,
        op: OpArgument<'py>,
        scale: Maybe<'py>,
        stream: Maybe<'py>,
    ) -> PyResult<Maybe<'py>> {
        submit(this, [Some(x), Some(out), stream], |locked| {
            Ok(Method::ReduceScatter(locked.operator(op, scale)?))
        })
    }

    /// Every rank's `x` gets that of `root`. Collective.
    #[pyo3(signature = (x, root, *, stream=None))]
    fn broadcast<'py>(
        this: &Bound<'py, Self>,
        x: Object<'py>,
        root: i64,
        stream: Maybe<'py>,
    ) -> PyResult<Maybe<'py>> {
        submit(this, [Some(x), None, stream], |_| Ok(Method::Broadcast(index("root", root)?)))
    }

    /// `out` gets every rank's `x`, in rank order. Collective.
    #[pyo3(signature = (x, out, *, stream=None))]
    fn all_gather<'py>(
        this: &Bound<'py, Self>,
        x: Object<'py>,
        out: Object<'py>,
        stream: Maybe<'py>,
    ) -> PyResult<Maybe<'py>> {
        submit(this, [Some(x), Some(out), stream], |_| Ok(Method::AllGather))
    }

    /// Like `all_gather` on `root`. Other ranks may pass `None` for `out`. Collective.
    #[pyo3(signature = (x, out, root, *, stream=None))]
    fn gather<'py>(
        this: &Bound<'py, Self>,
        x: Object<'py>,
        out: Maybe<'py>,
        root: i64,
        stream: Maybe<'py>,
    ) -> PyResult<Maybe<'py>> {
        submit(this, [Some(x), out.clone(), stream], |_| Ok(Method::Gather(index("root", root)?)))
            .map(|_| out)
    }

    /// `out` gets this rank's part of the `x` of `root`. Other ranks may pass `None` for `x`. Collective.
    #[pyo3(signature = (x, out, root, *, stream=None))]
    fn scatter<'py>(
        this: &Bound<'py, Self>,
        x: Maybe<'py>,
        out: Object<'py>,
        root: i64,
        stream: Maybe<'py>,
    ) -> PyResult<Maybe<'py>> {
        submit(this, [x, Some(out), stream], |_| Ok(Method::Scatter(index("root", root)?)))
    }

    /// Part r of `out` gets this rank's part of the `x` of rank r. Collective.
    ///
    /// The parts are equal, unless both lists of counts, in elements, are given.
    #[pyo3(signature = (x, out, *, send_counts=None, recv_counts=None, stream=None))]
    fn all_to_all<'py>(
        this: &Bound<'py, Self>,
        x: Object<'py>,
        out: Object<'py>,
        send_counts: Maybe<'py>,
        recv_counts: Maybe<'py>,
        stream: Maybe<'py>,
    ) -> PyResult<Maybe<'py>> {
        let counts = match (send_counts, recv_counts) {
            (None, None) => None,
            (Some(sends), Some(receives)) => {
                Some([indices("send_counts", &sends)?, indices("recv_counts", &receives)?])
            }
            _ => return Err(invalid!("give both send_counts and recv_counts, or neither")),
        };
        submit(this, [Some(x), Some(out), stream], |_| Ok(Method::AllToAll(counts)))
    }

    /// Sends `x` to `peer`. It may wait for the receive, so put an exchange in a batch.
    #[pyo3(signature = (x, peer, *, stream=None))]
    fn send<'py>(
        this: &Bound<'py, Self>,
        x: Object<'py>,
        peer: i64,
        stream: Maybe<'py>,
    ) -> PyResult<()> {
        submit(this, [Some(x), None, stream], |_| Ok(Method::Send(index("peer", peer)?))).map(drop)
    }

    /// Receives the next message from `peer` into `x`, which must have its count and dtype.
    #[pyo3(signature = (x, peer, *, stream=None))]
    fn recv<'py>(
        this: &Bound<'py, Self>,
        x: Object<'py>,
        peer: i64,
        stream: Maybe<'py>,
    ) -> PyResult<Maybe<'py>> {
        submit(this, [Some(x), None, stream], |_| Ok(Method::Recv(index("peer", peer)?)))
    }

    /// Starts a send, and returns a handle. Started messages progress during later calls.
    #[pyo3(signature = (x, peer, *, stream=None))]
    fn isend<'py>(
        this: &Bound<'py, Self>,
        x: Object<'py>,
        peer: i64,
        stream: Maybe<'py>,
    ) -> PyResult<Transfer> {
        Self::start(this, x, peer, stream, true)
    }

    /// Starts a receive, and returns a handle.
    #[pyo3(signature = (x, peer, *, stream=None))]
    fn irecv<'py>(
        this: &Bound<'py, Self>,
        x: Object<'py>,
        peer: i64,
        stream: Maybe<'py>,
    ) -> PyResult<Transfer> {
        Self::start(this, x, peer, stream, false)
    }

    /// A `with` block whose calls, on any communicator, are made together when the outermost ends.
    fn batch(&self) -> Batch {
        Batch::new(false)
    }

    /// A `with` block whose calls are not made. Afterwards its `seconds` are their expected time.
    fn estimate(&self) -> Batch {
        Batch::new(true)
    }
}
