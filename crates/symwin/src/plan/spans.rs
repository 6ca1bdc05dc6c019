//! Which bytes of a buffer concern which peer. Every collective is described by a pair of these,
//! so each device needs only one algorithm to reduce and one to move.

use std::ops::Range;

use super::kind::{Kind, no_data};
use super::signature::Signature;

/// Each rank of `peers` has `part` bytes at `stride` times its number, cut short at `total`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Spans {
    pub total: usize,
    pub part: usize,
    pub stride: usize,
    pub peers: Range<usize>,
}

impl Spans {
    #[inline]
    pub fn of(&self, peer: usize) -> Range<usize> {
        let start = (peer * self.stride).min(self.total);
        start..if self.peers.contains(&peer) { (start + self.part).min(self.total) } else { start }
    }

    /// The most that one of `owners` gets of `bytes`.
    #[inline]
    pub fn share(bytes: usize, owners: usize) -> usize {
        bytes.div_ceil(owners).next_multiple_of(128)
    }

    /// For the input, what goes to each peer; for the output, where what comes from each goes. In
    /// a reduction, rank r reduces span r of every input, and the output has the results wanted.
    ///
    /// `shared_out` divides the work of an all-reduce or reduce among all ranks.
    #[inline(always)]
    pub fn pair(call: Signature, rank: usize, size: usize, shared_out: bool) -> (Self, Self) {
        let (part, root) = (call.bytes(), call.root);
        let whole = |peers: Range<usize>| Self {
            total: if peers.is_empty() { 0 } else { part },
            part,
            stride: 0,
            peers,
        };
        let (each, nobody) =
            (|| Self { total: part * size, part, stride: part, peers: 0..size }, || whole(0..0));
        let at_root = |spans: Self| if rank == root { spans } else { nobody() };
        let slices = || {
            let slice = Self::share(part, size);
            Self { total: part, part: slice, stride: slice, peers: 0..size }
        };
        match call.kind {
            Kind::AllReduce if shared_out => (slices(), slices()),
            Kind::Reduce if shared_out => (slices(), at_root(slices())),
            Kind::AllReduce => (whole(0..size), whole(rank..rank + 1)),
            Kind::Reduce => (whole(root..root + 1), at_root(whole(root..root + 1))),
            Kind::ReduceScatter => (each(), whole(rank..rank + 1)),
            Kind::Broadcast if rank == root => (whole(0..size), nobody()),
            Kind::Broadcast => (nobody(), whole(root..root + 1)),
            Kind::AllGather => (whole(0..size), each()),
            Kind::Gather => (whole(root..root + 1), at_root(each())),
            Kind::Scatter => (at_root(each()), whole(root..root + 1)),
            Kind::AllToAll | Kind::UnevenAllToAll => (each(), each()),
            no_data!() => (nobody(), nobody()),
        }
    }
}
