//! A checked dispatch or combine as a back end gets it, and the errors that back ends find in one.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use symwin_kernels::experts::{BAD_ID, OTHER_ROUTING, OVER_CAPACITY, RemoteSlots, UNSENT};

use crate::base::{Error, Ranks, Result, View, invalid};
use crate::control::Subject;
use crate::memory::Symmetric;
use crate::plan::{Kind, MoePlan, MoeTag, Signature, SlotLayout};

/// Which halves of a call a back end runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Halves {
    Both,
    Send,
    Receive,
}

/// The caller's arrays, named as in `ExpertsLaunch`. Each has the call's shape, and is on its device.
#[derive(Clone, Default)]
pub(crate) struct ExchangeArrays<'a> {
    pub input: Option<View<'a>>,
    pub output: Option<View<'a>>,
    pub ids: Option<View<'a>>,
    pub weights: Option<View<'a>>,
    pub scales: Option<View<'a>>,
}

pub(crate) struct Exchange<'a> {
    pub plan: &'a MoePlan,
    /// `Dispatch` or `Combine`.
    pub kind: Kind,
    pub tag: MoeTag,
    pub halves: Halves,
    pub slot: &'a Symmetric,
    pub layout: &'a SlotLayout,
    /// The first slot, which says who is masked.
    pub masks: &'a Symmetric,
    /// On several hosts, the slot's way to the others.
    pub remote_slot: Option<&'a RemoteSlot>,
    pub serial: u64,
    /// Whether the slot's last batch had no combine, as far as the host knows. A dispatch then waits for
    /// the peers before it sends.
    pub is_unreturned: bool,
    /// This rank's tokens, and the rows of its batch.
    pub tokens: usize,
    pub rows: usize,
    /// The address of a routing, in place of ids.
    pub routing: Option<usize>,
    pub arrays: ExchangeArrays<'a>,
}

impl Exchange<'_> {
    pub fn signature(&self) -> Signature {
        self.tag.signature(self.kind)
    }

    /// One half of it, with the arrays that that half has.
    pub fn half(&self, halves: Halves) -> Self {
        let ExchangeArrays { input, output, ids, weights, scales } = self.arrays.clone();
        // A combine sends the weights' gradients, and adds up with the weights themselves.
        let gradients = weights.clone().filter(|_| self.tag.backward);
        let factors = weights.clone().filter(|_| !self.tag.backward);
        let arrays = match (halves, self.kind) {
            (Halves::Send, Kind::Dispatch) => {
                ExchangeArrays { input, ids, weights, scales, output: None }
            }
            (Halves::Send, _) => {
                ExchangeArrays { input, weights: gradients, ..ExchangeArrays::default() }
            }
            (_, Kind::Dispatch) => ExchangeArrays { output, ..ExchangeArrays::default() },
            _ => ExchangeArrays { output, ids, weights: factors, ..ExchangeArrays::default() },
        };
        Self { halves, arrays, ..*self }
    }

    /// On several hosts, has the proxy look at the slot.
    pub fn wake_proxy(&self) {
        self.remote_slot.iter().for_each(|slot| slot.proxy.wake());
    }

    pub fn sends(&self) -> bool {
        self.halves != Halves::Receive
    }

    pub fn receives(&self) -> bool {
        self.halves != Halves::Send
    }

    /// Those of the input and the output that a combine has.
    pub fn columns(&self) -> Range<usize> {
        self.plan.columns(self.tag.part)
    }

    /// Whether `rows` are the slot's own results, which peers can reach.
    pub fn is_slot(&self, rows: Option<&View<'_>>) -> bool {
        let results = self.slot.part(self.plan.local_rank()) + self.layout.map.results;
        rows.is_some_and(|rows| rows.address == results && rows.layout.is_contiguous())
    }
}

/// A slot that every rank has just allocated.
pub(crate) struct NewSlot<'a> {
    /// Names it on every rank.
    pub id: u64,
    pub plan: &'a Arc<MoePlan>,
    pub layout: &'a SlotLayout,
    pub memory: &'a Arc<Symmetric>,
    /// The slot that says who is masked, unless this is that.
    pub masks: Option<&'a RemoteSlot>,
    /// The call that makes it.
    pub subject: Subject,
}

/// The way from one slot to the other hosts.
pub(crate) struct RemoteSlot {
    /// What stands in for their slots, as this rank's device reaches it.
    pub mirrors: RemoteSlots,
    pub proxy: Arc<dyn SlotProxy>,
    /// On a GPU, keeps the mirrors pinned and the proxy running until queued work has run.
    pub _pinned: Option<Box<dyn Any + Send + Sync>>,
}

/// The thread that carries a slot's steps to other hosts, and takes in theirs.
pub(crate) trait SlotProxy: Any + Send + Sync {
    /// Has it look for a new signal, or for a rank that has been masked.
    fn wake(&self);

    /// Tells a rank on another host that this one has masked it.
    fn expel(&self, rank: usize);

    fn is_expelled_by(&self, rank: usize) -> bool;

    /// After this it touches no memory, until [`restart`](Self::restart).
    fn stop(&self);

    /// Begins again at the first step. Whatever was under way is discarded when it comes.
    fn restart(&self) -> Result<()>;
}

pub(crate) fn bad_id(token: usize, id: i64, experts: usize) -> Error {
    invalid!("token {token} names expert {id}, and there are {experts} experts")
}

pub(crate) fn over_capacity(rows: usize, capacity: usize) -> Error {
    invalid!("the dispatch brings this rank {rows} rows, and its capacity is {capacity}")
}

pub(crate) fn other_routing(rows: usize, foretold: usize) -> Error {
    invalid!(
        "the dispatch brings this rank {rows} rows, and its routing has {foretold}: the ranks use routings from different calls"
    )
}

pub(crate) fn unsent(token: usize, choice: usize) -> Error {
    invalid!(
        "in the combine's ids, choice {choice} of token {token} is an expert that the dispatch did not send it to"
    )
}

/// The error for what a kernel refused.
pub(crate) fn refusal([why, first, second]: [u64; 3]) -> Error {
    match why {
        BAD_ID => bad_id((first >> 32) as usize, second as i64, first as u32 as usize),
        OVER_CAPACITY => over_capacity(first as usize, second as usize),
        OTHER_ROUTING => other_routing(first as usize, second as usize),
        UNSENT => unsent((first >> 32) as usize, first as u32 as usize),
        _ => invalid!("batch {first} is stale: a graph has combined it, or dispatched over it"),
    }
}

pub(crate) fn warn_of_masked(rank: usize, masked: Ranks) {
    if !masked.is_empty() {
        symwin_hal::log!(WARN, "dispatch and combine on rank {rank} now skip {masked}");
    }
}
