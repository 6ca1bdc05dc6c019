//! A checked dispatch or combine as an engine gets it, and the errors that engines find in one.

use std::fmt;
use std::ops::Range;

use symwin_kernels::experts::{BAD_ID, EMPTY_STEP, NOTE, OTHER_ROUTING, OVER_CAPACITY};

use super::plan::{Chart, Plan};
use crate::blame::{Ranks, unanimous};
use crate::hosts::Crossing;
use crate::job::Subject;
use crate::memory::Symmetric;
use crate::signature::{Kind, Signature};
use crate::{Error, View, invalid};

/// Which halves of a call an engine runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Halves {
    Both,
    Send,
    Receive,
}

/// What ranks compare in a call, besides its kind. It is the count of its signature.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Note {
    /// The number of the meeting that made the `Experts`.
    pub experts: u32,
    pub slot: usize,
    /// The call is no collective of the communicator: it is one half, or it masks.
    pub apart: bool,
    pub backward: bool,
    pub weight_gradients: bool,
    /// It crosses hosts, so even if it is a collective, its halves are not.
    pub far: bool,
    /// Which columns a combine has, from 0 to 3.
    pub part: usize,
}

impl Note {
    pub fn of(Signature { count, .. }: Signature) -> Self {
        let bit = |index: u32| count >> index & 1 == 1;
        let (experts, slot) = ((count >> NOTE.count_ones()) as u32, bit(3).into());
        let (apart, backward, weight_gradients, far) = (bit(0), bit(1), bit(2), bit(4));
        Self { experts, slot, apart, backward, weight_gradients, far, part: count >> 5 & 3 }
    }

    pub fn signature(self, kind: Kind) -> Signature {
        let bits = [self.apart, self.backward, self.weight_gradients, self.slot == 1, self.far];
        let note: usize = bits.iter().enumerate().map(|(i, &bit)| usize::from(bit) << i).sum();
        let count = (self.experts as usize) << NOTE.count_ones() | self.part << 5 | note;
        Signature { count, ..Signature::of(kind) }
    }

    /// Whether an engine runs it as a collective of its own ranks.
    pub fn is_in_step(self) -> bool {
        !(self.apart || self.far)
    }
}

/// A signal: 16 bits of the step's number, 16 for the note, and the sender's tokens.
#[derive(Clone, Copy)]
pub(crate) struct Step(pub u64);

impl Step {
    pub fn parity(self) -> usize {
        (self.0 >> 48) as usize % 2
    }

    pub fn is_after(self, other: Self) -> bool {
        ((self.0 >> 48).wrapping_sub(other.0 >> 48) as i16) > 0
    }

    pub fn is_dispatch(self) -> bool {
        self.parity() == 1
    }

    pub fn is_empty(self) -> bool {
        self.0 >> 32 & EMPTY_STEP != 0
    }

    pub fn note(self) -> Note {
        let count = (self.0 >> 32 & NOTE) as usize;
        Note::of(Signature { count, ..Signature::of(Kind::Dispatch) })
    }

    pub fn tokens(self) -> usize {
        self.0 as u32 as usize
    }

    pub fn with_tokens(self, tokens: usize) -> Self {
        Self(self.0 >> 32 << 32 | tokens as u64)
    }
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.experts != 0 {
            write!(f, "the experts of call #{}", self.experts)?;
        }
        let flags = [
            (self.slot == 1, "second batch"),
            (self.apart, "send_only or masking"),
            (self.backward, "backward"),
            (self.weight_gradients, "with weights"),
            (self.part > 0, "a later part"),
        ];
        flags.iter().filter(|(set, _)| *set).try_for_each(|(_, name)| write!(f, ", {name}"))
    }
}

/// The caller's arrays, named as in `ExpertsLaunch`. Each has the call's shape, and is on its device.
#[derive(Clone, Default)]
pub(crate) struct Arrays<'a> {
    pub input: Option<View<'a>>,
    pub output: Option<View<'a>>,
    pub ids: Option<View<'a>>,
    pub weights: Option<View<'a>>,
    pub scales: Option<View<'a>>,
}

pub(crate) struct Exchange<'a> {
    pub plan: &'a Plan,
    /// `Dispatch` or `Combine`.
    pub kind: Kind,
    pub note: Note,
    pub halves: Halves,
    /// The communicator's number for it, unless it is apart.
    pub number: u64,
    pub slot: &'a Symmetric,
    pub chart: &'a Chart,
    /// The first slot, which says who is masked.
    pub roster: &'a Symmetric,
    /// On several hosts, the slot's way to the others.
    pub crossing: Option<&'a Crossing>,
    pub serial: u64,
    /// This rank's tokens, and the rows of its batch.
    pub tokens: usize,
    pub rows: usize,
    /// The address of a routing, in place of ids.
    pub routing: Option<usize>,
    pub arrays: Arrays<'a>,
}

impl Exchange<'_> {
    pub fn signature(&self) -> Signature {
        self.note.signature(self.kind)
    }

    /// One half of it, with the arrays that that half has.
    pub fn half(&self, halves: Halves) -> Self {
        let Arrays { input, output, ids, weights, scales } = self.arrays.clone();
        let arrays = match (halves, self.kind) {
            (Halves::Send, Kind::Dispatch) => Arrays { input, ids, weights, scales, output: None },
            (Halves::Send, _) => Arrays { input, weights, ..Arrays::default() },
            (_, Kind::Dispatch) => Arrays { output, ..Arrays::default() },
            _ => Arrays { output, ids, ..Arrays::default() },
        };
        Self { halves, arrays, ..*self }
    }

    pub fn sends(&self) -> bool {
        self.halves != Halves::Receive
    }

    pub fn receives(&self) -> bool {
        self.halves != Halves::Send
    }

    /// Those of the input and the output that a combine has.
    pub fn columns(&self) -> Range<usize> {
        self.plan.columns(self.note.part)
    }

    /// Whether `rows` are the slot's own results, which peers can reach.
    pub fn is_slot(&self, rows: Option<&View<'_>>) -> bool {
        let results = self.plan.own(self.slot) + self.chart.map.results;
        rows.is_some_and(|rows| rows.address == results && rows.layout.is_contiguous())
    }
}

/// What a call with this number and packed signature is called while it waits.
pub(crate) fn subject(number: u64, signature: u64) -> Subject {
    match Signature::unpack(signature) {
        Some(call) if is_exchange(call) && !Note::of(call).is_in_step() => {
            Subject::Apart(call.name())
        }
        _ => Subject::Call(number, signature),
    }
}

fn is_exchange(call: Signature) -> bool {
    matches!(call.kind, Kind::Dispatch | Kind::Combine)
}

/// The error for two ranks whose signals had these packed signatures, if they are of an exchange.
pub(crate) fn dispute(calls: [(usize, u64); 2]) -> Option<Error> {
    Signature::unpack(calls[0].1).filter(|&call| is_exchange(call))?;
    let describe = |word: u64| match word & EMPTY_STEP {
        0 => Signature::describe(word),
        _ => "a new dispatch, with no combine".into(),
    };
    unanimous("the call", calls.map(|(rank, word)| (rank, describe(word)))).err()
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

/// The error for what a kernel refused.
pub(crate) fn refusal([why, first, second]: [u64; 3]) -> Error {
    match why {
        BAD_ID => bad_id((first >> 32) as usize, second as i64, first as u32 as usize),
        OVER_CAPACITY => over_capacity(first as usize, second as usize),
        OTHER_ROUTING => other_routing(first as usize, second as usize),
        _ => invalid!("batch {first} is stale: a graph has combined it, or dispatched over it"),
    }
}

pub(crate) fn warn_of_masked(rank: usize, masked: Ranks) {
    if !masked.is_empty() {
        symwin_hal::log!(WARN, "dispatch and combine on rank {rank} now skip {masked}");
    }
}
