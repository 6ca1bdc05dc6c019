//! One round of a collective between hosts, through two areas of scratch with a row for each rank.
//!
//! Where the groups are equal, a rank only exchanges with its *rail*, the ranks in its place in the
//! other groups, so each byte crosses to a host once. Where they are also subtrees of the fixed tree,
//! they reduce first.

use symwin_kernels::KernelName::{FoldAcross, FoldGroup, FoldWhole};
use symwin_kernels::network::Rows;

use super::collectives::{Position, exchange};
use crate::plan::Kind;
use crate::transport::nccl::{Piece, Task};

const NOTHING: Piece = (0, 0);

pub(super) fn one_row(base: u64) -> Rows {
    Rows { base, pitch: 0, count: 1, ways: 1 }
}

/// With several `ways`, the rows of each rail are neighbours.
#[derive(Clone, Copy)]
pub(super) struct Round<'a> {
    pub position: &'a Position<'a>,
    pub areas: [u64; 2],
    pub pitch: usize,
    pub ways: usize,
}

impl Round<'_> {
    pub fn rows(&self, area: usize) -> Rows {
        let (count, ways) = (self.position.size as u32, self.ways as u32);
        Rows { base: self.areas[area], pitch: self.pitch as u64, count, ways }
    }

    fn row(&self, area: usize, rank: usize) -> Piece {
        (self.rows(area).at(rank), self.pitch)
    }

    pub fn own_row(&self) -> Rows {
        one_row(self.row(0, self.position.rank).0)
    }

    /// The ranks of other groups that this one exchanges with.
    fn partners(&self) -> impl Iterator<Item = usize> {
        self.position.remote().filter(|peer| peer % self.ways == self.position.rank % self.ways)
    }

    /// The rows that the group's ranks look after between them, and those of this one.
    fn shares(&self, area: usize) -> [Piece; 2] {
        let Position { local_ranks, rank, size, .. } = self.position;
        let (first, each) =
            if self.ways > 1 { (0, size / self.ways) } else { (local_ranks.start, 1) };
        let (start, bytes) = (self.row(area, first).0, each * self.pitch);
        [
            (start, local_ranks.len() * bytes),
            (start + ((rank - local_ranks.start) * bytes) as u64, bytes),
        ]
    }

    /// Each rank has its own row of the first area, and gets the others.
    pub fn all_gather(&self) -> Vec<Task> {
        let (position, [all, share]) = (self.position, self.shares(0));
        let own = self.row(0, position.rank);
        let mut tasks = vec![exchange(self.partners(), |peer| [own, self.row(0, peer)])];
        if position.local_ranks.len() > 1 {
            tasks.push(position.within(Kind::AllGather, share.1, 0, [share, all]));
        }
        tasks
    }

    /// `root` has every row of the first area, and each rank gets its own.
    pub fn scatter(&self, root: usize) -> Vec<Task> {
        let (position, [all, share]) = (self.position, self.shares(0));
        let source =
            if self.ways > 1 { root - root % self.ways + position.rank % self.ways } else { root };
        if !position.local_ranks.contains(&root) {
            return vec![exchange([source], |_| [NOTHING, self.row(0, position.rank)])];
        }
        let from = (all.0, if position.rank == root { all.1 } else { 0 });
        let partners = self.partners().filter(|_| position.rank == source);
        vec![
            position.within(Kind::Scatter, share.1, root, [from, share]),
            exchange(partners, |peer| [self.row(0, peer), NOTHING]),
        ]
    }

    /// Reduces this rank's row of every rank's first area into `to`, which is in the first area.
    /// Accumulators are `wider` times as large as elements.
    pub fn reduce(&self, wider: usize, to: u64) -> Vec<Task> {
        let (position, ways, [first, second]) = (self.position, self.ways, self.areas);
        let ([from, share], [landed, _]) = (self.shares(0), self.shares(1));
        let shared_out = match position.local_ranks.len() {
            1 => Task::Copy { from, to: landed.0 },
            _ => position.within(Kind::AllToAll, share.1, 0, [from, landed]),
        };
        let fold = |kernel, (rows, first, bytes), to| Task::Fold {
            kernel,
            subtree: ways,
            rows,
            first,
            bytes,
            to,
        };
        if ways == 1 {
            return vec![
                shared_out,
                exchange(self.partners(), |peer| [self.row(0, peer), self.row(1, peer)]),
                fold(FoldWhole, (self.rows(1), 0, self.pitch), to),
            ];
        }
        let rows = |base, pitch: usize, count: usize| Rows {
            base,
            pitch: pitch as u64,
            count: count as u32,
            ways: 1,
        };
        let bytes = self.pitch * wider;
        let [made, got] = [first, second].map(|base| rows(base, bytes, position.size / ways));
        let partials = |rank: usize| [(made.at(rank / ways), bytes), (got.at(rank / ways), bytes)];
        let [own, place] = partials(position.rank);
        let of_host = (rows(second, share.1, ways), position.local_ranks.start, share.1);
        vec![
            shared_out,
            fold(FoldGroup, of_host, first),
            Task::Copy { from: own, to: place.0 },
            exchange(self.partners(), partials),
            fold(FoldAcross, (got, 0, self.pitch), to),
        ]
    }
}
