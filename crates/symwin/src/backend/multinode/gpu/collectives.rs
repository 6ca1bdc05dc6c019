//! The collectives of GPUs on several hosts. NCCL moves bytes between the groups, and the group's
//! own kernels move them within it.
//!
//! Those in which each byte has one destination go straight from buffer to buffer. The others go in
//! [rounds](super::round) through scratch, unless the selector leaves them to NCCL.

use std::ops::Range;

use symwin_hal::gpu::nccl::Operation;
use symwin_kernels::KernelName::FoldWhole;
use symwin_kernels::network::{subtree, widening};

use super::round::{Round, one_row};
use crate::base::{DType, Result};
use crate::plan::{Algorithm, Kind, NETWORK_ROUND_BYTES, Signature, no_data};
use crate::transport::nccl::{Cut, NcclCall, Piece, SLOTS, Task};

/// Rows are a multiple of this.
const ALIGNMENT: usize = 128;
/// From this many bytes in all, a second stream for the network saves more than its events cost.
const OVERLAP_BYTES: usize = 1 << 20;

/// Where a rank stands.
pub(super) struct Position<'a> {
    pub hosts: &'a [Range<usize>],
    pub local_ranks: Range<usize>,
    pub rank: usize,
    pub size: usize,
}

impl Position<'_> {
    pub fn remote(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        (0..self.local_ranks.start).chain(self.local_ranks.end..self.size)
    }

    /// The ranks of each group, if they all have the same number; else 1.
    fn rails(&self) -> usize {
        let each = self.local_ranks.len();
        if self.hosts.iter().all(|host| host.len() == each) { each } else { 1 }
    }

    /// Queues what follows the handshake.
    pub fn run(&self, call: &mut NcclCall<'_>, algorithm: Algorithm) -> Result<()> {
        let signature = call.request.signature;
        match algorithm {
            Algorithm::Barrier => Ok(()),
            Algorithm::Nccl => call.native(self.rank),
            Algorithm::Direct if signature.kind.has_root() => {
                let at = call.contiguous(false, false)?;
                self.side_by_side(call, || {
                    self.with_root(signature.kind, signature.root, at, signature.bytes())
                })
            }
            Algorithm::Direct => self.all_to_all(call),
            Algorithm::OneShot => self.in_one_shot(call),
            _ => self.in_rounds(call),
        }
    }

    /// A collective of the group on `bytes` for each pair of ranks.
    pub fn within(&self, kind: Kind, bytes: usize, root: usize, pieces: [Piece; 2]) -> Task {
        let root = root.saturating_sub(self.local_ranks.start);
        let signature = Signature { count: bytes, dtype: DType::U8, root, ..Signature::of(kind) };
        Task::WithinHost(signature, pieces)
    }

    /// Queues `tasks` that touch different bytes: any within the host, and then one between hosts.
    fn side_by_side(&self, call: &mut NcclCall<'_>, tasks: impl Fn() -> Vec<Task>) -> Result<()> {
        if self.local_ranks.len() == 1 || call.request.signature.bytes() * self.size < OVERLAP_BYTES
        {
            return call.run(tasks());
        }
        call.overlap(2, |round| tasks().into_iter().rev().skip(round).take(1).collect())
    }

    fn all_to_all(&self, call: &mut NcclCall<'_>) -> Result<()> {
        let (signature, counts) = (call.request.signature, call.request.counts);
        if let Some(counts) = counts {
            call.compare_counts(&self.remote().collect::<Vec<_>>(), counts)?;
        }
        let bases = call.contiguous(true, false)?;
        let starts = [0, 1].map(|side| {
            let count = |rank: usize| counts.map_or(signature.count, |counts| counts[side][rank]);
            let ends = (0..self.size).scan(bases[side], |end, rank| {
                *end += (count(rank) * signature.dtype.size()) as u64;
                Some(*end)
            });
            [bases[side]].into_iter().chain(ends).collect::<Vec<_>>()
        });
        let pieces = |ranks: Range<usize>| {
            starts
                .each_ref()
                .map(|at| (at[ranks.start], (at[ranks.end] - at[ranks.start]) as usize))
        };
        let local = pieces(self.local_ranks.clone());
        let remote = || exchange(self.remote(), |peer| pieces(peer..peer + 1));
        let Some(counts) = counts else {
            return self.side_by_side(call, || vec![Task::WithinHost(signature, local), remote()]);
        };
        // The group's kernel compares the counts within the host, before any data leaves that.
        let local_counts = counts.each_ref().map(|all| all[self.local_ranks.clone()].to_vec());
        call.within_host(signature, local, Some(&local_counts))?;
        call.run(vec![remote()])
    }

    /// A gather or scatter of parts of `bytes`, from the first address to the second.
    fn with_root(&self, kind: Kind, root: usize, at: [u64; 2], bytes: usize) -> Vec<Task> {
        let whole = usize::from(kind.is_to_root());
        let pieces = |part: usize, of_whole: Range<usize>| {
            let mut pieces = [(at[1 - whole], part); 2];
            pieces[whole] = (at[whole] + (of_whole.start * bytes) as u64, of_whole.len() * bytes);
            pieces
        };
        if !self.local_ranks.contains(&root) {
            return vec![exchange([root], |_| pieces(bytes, 0..0))];
        }
        let local_ranks = if self.rank == root { self.local_ranks.clone() } else { 0..0 };
        let remote = self.remote().filter(|_| self.rank == root);
        vec![
            self.within(kind, bytes, root, pieces(bytes, local_ranks)),
            exchange(remote, |peer| pieces(0, peer..peer + 1)),
        ]
    }

    /// Gives the round with a number, a width of its rows, and ways.
    fn rounds<'a>(
        &'a self,
        call: &mut NcclCall<'_>,
    ) -> Result<impl Fn(usize, usize, usize) -> Round<'a> + use<'a>> {
        let scratch = call.scratch(SLOTS * 2 * NETWORK_ROUND_BYTES)?;
        Ok(move |number: usize, width: usize, ways| Round {
            position: self,
            areas: [0, 1]
                .map(|area| scratch + ((number % SLOTS * 2 + area) * NETWORK_ROUND_BYTES) as u64),
            pitch: width.next_multiple_of(ALIGNMENT),
            ways,
        })
    }

    /// An all-gather, after which each rank reduces.
    fn in_one_shot(&self, call: &mut NcclCall<'_>) -> Result<()> {
        let (signature, rails) = (call.request.signature, self.rails());
        let ((element, op), bytes) =
            (signature.op.device_names(signature.dtype), signature.bytes());
        let round = self.rounds(call)?(0, bytes, rails);
        let (cut, rows, to) =
            (Cut { start: 0, stride: 0, width: bytes }, round.rows(0), round.areas[1]);
        let subtree = subtree(element, op, rails);
        let mut tasks = vec![Task::Pack(cut, round.own_row())];
        tasks.extend(round.all_gather());
        tasks.push(Task::Fold { kernel: FoldWhole, subtree, rows, first: 0, bytes, to });
        tasks.push(Task::Unpack(cut, one_row(to)));
        call.run(tasks)
    }

    fn in_rounds(&self, call: &mut NcclCall<'_>) -> Result<()> {
        let (signature, size, rails) = (call.request.signature, self.size, self.rails());
        let Signature { kind, dtype, op, root, .. } = signature;
        let ((element, op), bytes) = (op.device_names(dtype), signature.bytes());
        let (wider, subtree) = (widening(element, op), subtree(element, op, rails));
        let round = self.rounds(call)?;
        // Each rank has a part of these buffers. Of the others it takes a share in each round.
        let has_parts = kind.splits_input() || kind.splits_output();
        let unit = if has_parts { ALIGNMENT } else { ALIGNMENT * size };
        let count = bytes.div_ceil(NETWORK_ROUND_BYTES / (ALIGNMENT * size) * unit);
        let step = bytes.div_ceil(count).next_multiple_of(unit);
        call.overlap(bytes.div_ceil(step), |number| {
            let start = number * step;
            let left = (bytes - start).min(step);
            let share = left.div_ceil(size).next_multiple_of(ALIGNMENT);
            let (stride, width) = if has_parts { (bytes, left) } else { (share, share) };
            let (all, own) = (Cut { start, stride, width }, Cut { start, stride: 0, width });
            let [moving, reducing, gathering] =
                [rails, subtree, 1].map(|ways| round(number, width, ways));
            let mut tasks = Vec::new();
            match kind {
                Kind::AllGather => tasks.push(Task::Pack(own, moving.own_row())),
                Kind::Broadcast => {
                    tasks.extend((self.rank == root).then(|| Task::Pack(all, moving.rows(0))));
                    tasks.extend(moving.scatter(root));
                }
                Kind::AllReduce | Kind::Reduce | Kind::ReduceScatter => {
                    let to = if kind.is_to_root() { gathering } else { moving };
                    tasks.push(Task::Pack(all, reducing.rows(0)));
                    tasks.extend(reducing.reduce(wider, to.own_row().base));
                }
                Kind::Gather
                | Kind::Scatter
                | Kind::AllToAll
                | Kind::UnevenAllToAll
                | no_data!() => unreachable!("the selector stages no {}", kind.name()),
            }
            if kind.splits_input() {
                tasks.push(Task::Unpack(own, moving.own_row()));
            } else if kind.is_to_root() {
                let at = [gathering.own_row().base, gathering.areas[0]];
                tasks.extend(self.with_root(Kind::Gather, root, at, width));
                tasks.extend((self.rank == root).then(|| Task::Unpack(all, gathering.rows(0))));
            } else {
                tasks.extend(moving.all_gather());
                let keeps = kind.is_from_root() && self.rank == root;
                tasks.extend((!keeps).then(|| Task::Unpack(all, moving.rows(0))));
            }
            tasks
        })
    }
}

/// Sends each of `peers` the first of its `pieces`, and receives the second from it.
pub(super) fn exchange(
    peers: impl IntoIterator<Item = usize>,
    pieces: impl Fn(usize) -> [Piece; 2],
) -> Task {
    let both_ways = |peer| {
        let [(from, sent), (to, received)] = pieces(peer);
        [Operation::Send { from, bytes: sent, peer }, Operation::Recv { to, bytes: received, peer }]
    };
    Task::BetweenHosts(peers.into_iter().flat_map(both_ways).collect())
}
