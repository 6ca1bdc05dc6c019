//! Collectives and messages.

use std::ffi::{c_int, c_void};

use symwin::{Call, Result, View, ViewMut};

use crate::arguments::{Elements, index, list, op};
use crate::comm::Comm;
use crate::export;

type In = *const c_void;
type Out = *mut c_void;
type Stream = *mut c_void;

/// How many times a buffer holds the call's count.
#[derive(Clone, Copy)]
enum Parts {
    None,
    One,
    All,
    /// This many on the root, and none elsewhere.
    OnRoot(usize, &'static Parts),
}

impl Parts {
    fn on(self, comm: &symwin::Comm) -> usize {
        match self {
            Self::One => 1,
            Self::All => comm.size(),
            Self::OnRoot(root, parts) if root == comm.rank() => parts.on(comm),
            Self::None | Self::OnRoot(..) => 0,
        }
    }
}

/// # Safety
/// See the crate's documentation.
unsafe fn run(
    (comm, stream): (*mut Comm, Stream),
    (input, inputs): (In, Parts),
    (output, outputs): (Out, Parts),
    (count, dtype): (usize, c_int),
    call: impl for<'a> FnOnce(View<'a>, ViewMut<'a>) -> Call<'a>,
) -> Result<()> {
    // SAFETY: the caller vouches for all of it.
    unsafe {
        Comm::at(comm)?.on(stream, |comm| {
            let elements = Elements::of(comm, dtype)?;
            let input = elements.input(input, count.saturating_mul(inputs.on(comm)))?;
            let output = elements.output(output, count.saturating_mul(outputs.on(comm)))?;
            comm.call(call(input, output))
        })
    }
}

use Parts::{All, OnRoot, One};

export! {
    fn symwin_barrier(comm: *mut Comm, stream: Stream) {
        Comm::at(comm)?.on(stream, symwin::Comm::barrier)
    }

    fn symwin_all_reduce(comm: *mut Comm, x: In, out: Out, count: usize, dtype: c_int, how: c_int, stream: Stream) {
        let how = op(how)?;
        run((comm, stream), (x, One), (out, One), (count, dtype), |x, out| Call::all_reduce_into(x, out, how))
    }

    fn symwin_reduce(comm: *mut Comm, x: In, out: Out, count: usize, dtype: c_int, how: c_int, root: c_int, stream: Stream) {
        let (how, root) = (op(how)?, index("root", root)?);
        let out = (out, OnRoot(root, &One));
        run((comm, stream), (x, One), out, (count, dtype), |x, out| Call::reduce_into(x, out, root, how))
    }

    fn symwin_reduce_scatter(comm: *mut Comm, x: In, out: Out, count: usize, dtype: c_int, how: c_int, stream: Stream) {
        let how = op(how)?;
        run((comm, stream), (x, All), (out, One), (count, dtype), |x, out| Call::reduce_scatter(x, out, how))
    }

    fn symwin_broadcast(comm: *mut Comm, x: Out, count: usize, dtype: c_int, root: c_int, stream: Stream) {
        let root = index("root", root)?;
        run((comm, stream), (x, Parts::None), (x, One), (count, dtype), |_, x| Call::broadcast(x, root))
    }

    fn symwin_all_gather(comm: *mut Comm, x: In, out: Out, count: usize, dtype: c_int, stream: Stream) {
        run((comm, stream), (x, One), (out, All), (count, dtype), |x, out| Call::all_gather(x, out))
    }

    fn symwin_gather(comm: *mut Comm, x: In, out: Out, count: usize, dtype: c_int, root: c_int, stream: Stream) {
        let root = index("root", root)?;
        run((comm, stream), (x, One), (out, OnRoot(root, &All)), (count, dtype), |x, out| Call::gather(x, out, root))
    }

    fn symwin_scatter(comm: *mut Comm, x: In, out: Out, count: usize, dtype: c_int, root: c_int, stream: Stream) {
        let root = index("root", root)?;
        run((comm, stream), (x, OnRoot(root, &All)), (out, One), (count, dtype), |x, out| Call::scatter(x, out, root))
    }

    fn symwin_all_to_all(comm: *mut Comm, x: In, out: Out, count: usize, dtype: c_int, stream: Stream) {
        run((comm, stream), (x, All), (out, All), (count, dtype), |x, out| Call::all_to_all(x, out))
    }

    fn symwin_all_to_all_uneven(
        comm: *mut Comm, x: In, sends: *const usize, out: Out, receives: *const usize, dtype: c_int, stream: Stream,
    ) {
        Comm::at(comm)?.on(stream, |comm| {
            let (sends, receives) = (list("send_counts", sends, comm.size())?, list("recv_counts", receives, comm.size())?);
            let total = |counts: &[usize]| counts.iter().fold(0usize, |total, &count| total.saturating_add(count));
            let elements = Elements::of(comm, dtype)?;
            let (x, out) = (elements.input(x, total(sends))?, elements.output(out, total(receives))?);
            comm.all_to_all_uneven(x, out, sends, receives)
        })
    }

    fn symwin_send(comm: *mut Comm, x: In, count: usize, dtype: c_int, peer: c_int, stream: Stream) {
        let peer = index("peer", peer)?;
        run((comm, stream), (x, One), (x.cast_mut(), Parts::None), (count, dtype), |x, _| Call::send(x, peer))
    }

    fn symwin_recv(comm: *mut Comm, out: Out, count: usize, dtype: c_int, peer: c_int, stream: Stream) {
        let peer = index("peer", peer)?;
        run((comm, stream), (out, Parts::None), (out, One), (count, dtype), |_, out| Call::recv(out, peer))
    }

    fn symwin_send_recv(
        comm: *mut Comm, x: In, sent: usize, to: c_int, out: Out, received: usize, from: c_int, dtype: c_int, stream: Stream,
    ) {
        Comm::at(comm)?.on(stream, |comm| {
            let elements = Elements::of(comm, dtype)?;
            let send = Call::send(elements.input(x, sent)?, index("peer", to)?);
            comm.batch([send, Call::recv(elements.output(out, received)?, index("peer", from)?)])
        })
    }
}
