//! Validated calls, as a back end gets them.

use symwin_kernels::device::Operation;

use super::exchange::Exchange;
use crate::base::{DType, NO_BUFFER, View};
use crate::memory::{WindowMemory, Windows};
use crate::plan::{InWindow, MoePlan, Selection, Signature, Topology};
use crate::trace::{Entry, Role};

/// Every kind of call that moves data.
pub(crate) enum Work<'a> {
    Collective(Collective<'a>),
    ReduceNorm(&'a ReduceNorm<'a>),
    Message(Message),
    Access(Access<'a>),
    Route(Route<'a>),
    Exchange(&'a Exchange<'a>),
}

impl Work<'_> {
    /// Whether every rank makes it in the same order, so that it takes the next number.
    #[inline]
    pub fn is_collective(&self) -> bool {
        match self {
            Self::Collective(_) | Self::ReduceNorm(_) => true,
            Self::Exchange(exchange) => exchange.tag.is_in_step(),
            Self::Message(_) | Self::Access(_) | Self::Route(_) => false,
        }
    }

    /// For a call with an opaque dtype, the empty one that must go before it to compare that dtype.
    #[inline(always)]
    pub fn dtype_check(&self) -> Option<Work<'static>> {
        match self {
            Self::Collective(call) => {
                Some(Work::Collective(Collective::bare(call.signature.of_opaque_dtype()?)))
            }
            Self::Message(message) => {
                let signature = message.signature.of_opaque_dtype()?;
                Some(Work::Message(Message { view: NO_BUFFER.clone(), signature, ..*message }))
            }
            Self::ReduceNorm(_) | Self::Access(_) | Self::Route(_) | Self::Exchange(_) => None,
        }
    }

    /// What the record keeps of it, with its bytes. `calls` is the number of the last collective,
    /// which may be this one, and `number` is what the back end gets. A put or get would take as
    /// long to record as to make.
    #[inline(always)]
    pub fn entry(&self, calls: u64, number: u64) -> Option<(Entry, usize)> {
        let entry = |role, signature: Signature| Entry::new(role, calls, signature.pack());
        match self {
            Self::Collective(call) => {
                let bytes = if call.counts.is_some() { usize::MAX } else { call.signature.bytes() };
                Some((entry(Role::Collective, call.signature), bytes))
            }
            Self::ReduceNorm(norm) => {
                Some((entry(Role::Collective, norm.signature()), norm.x.bytes()))
            }
            Self::Exchange(exchange) => {
                let role = if self.is_collective() { Role::Collective } else { Role::Apart };
                Some((entry(role, exchange.signature()), usize::MAX))
            }
            Self::Message(Message { signature, peer, sends, .. }) => {
                let entry = entry(if *sends { Role::Send } else { Role::Receive }, *signature);
                Some((
                    Entry { peer: Some(*peer), ticket: number as u32, ..entry },
                    signature.bytes(),
                ))
            }
            Self::Access(_) | Self::Route(_) => None,
        }
    }
}

/// This rank's factor in a scaled sum.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Scale {
    /// The bits of an accumulator.
    Value(u64),
    /// The address of an element on the GPU.
    OnDevice(usize),
}

#[derive(Clone, Copy)]
pub(crate) struct Collective<'a> {
    pub signature: Signature,
    pub scale: Scale,
    pub input: &'a View<'a>,
    /// Writable. It overlaps the input in the collective's in-place form, or not at all.
    pub output: &'a View<'a>,
    /// In an uneven all-to-all, the elements for each rank and those from each.
    pub counts: Option<&'a [Vec<usize>; 2]>,
    /// In a fused norm between the GPUs of several hosts, its [options](ReduceNorm::options).
    pub options: Option<&'a [Signature; 2]>,
}

impl Collective<'_> {
    /// One that has no buffers: the ranks only compare `signature`.
    pub fn bare(signature: Signature) -> Self {
        Self {
            signature,
            scale: Scale::Value(0),
            input: &NO_BUFFER,
            output: &NO_BUFFER,
            counts: None,
            options: None,
        }
    }

    /// The root of a broadcast only reads its buffer.
    pub fn writes_output(&self, rank: usize) -> bool {
        !(self.signature.kind.broadcasts() && self.signature.root == rank)
    }

    /// Asks the selector, for the rank with these windows.
    #[inline(always)]
    pub fn select(&self, topology: Topology, windows: &Windows) -> Selection {
        let is_in_window = |view| windows.place(view).word != 0;
        let memory =
            || InWindow { input: is_in_window(self.input), output: is_in_window(self.output) };
        announce(topology, self.signature, topology.select(self.signature, memory))
    }
}

/// Prints the selector's choice, under `SYMWIN_LOG=debug`.
#[inline(always)]
pub(crate) fn announce(topology: Topology, call: Signature, selection: Selection) -> Selection {
    #[cold]
    fn print(Topology { ranks, link, .. }: Topology, call: Signature, selection: Selection) {
        symwin_hal::log!(DEBUG, "{call} on {ranks} ranks ({link:?}): {selection}");
    }
    if symwin_hal::log::is_verbose() {
        print(topology, call, selection);
    }
    selection
}

/// The fused all-reduce, residual add and RMSNorm.
#[derive(Clone)]
pub(crate) struct ReduceNorm<'a> {
    pub x: View<'a>,
    pub residual: View<'a>,
    /// Gets the new residual. It is the same memory as that, or apart from it.
    pub added: View<'a>,
    pub weight: View<'a>,
    pub out: View<'a>,
    /// Gets the scale that each token's row of `out` has been divided by.
    pub token_scales: Option<View<'a>>,
    /// Whether one is added to each weight.
    pub unit_offset: bool,
    pub eps: f32,
    pub out_scale: f32,
}

impl ReduceNorm<'_> {
    /// The tokens, and the elements of each.
    pub fn shape(&self) -> (usize, usize) {
        let hidden = self.weight.len();
        (self.x.len().checked_div(hidden).unwrap_or(0), hidden)
    }

    pub fn signature(&self) -> Signature {
        let variants = [self.unit_offset, self.token_scales.is_some()];
        Signature::of_rms_norm(self.shape(), self.x.dtype(), self.out.dtype(), variants)
    }

    /// What else the ranks must agree on.
    pub fn options(&self) -> [Signature; 2] {
        Signature::of_norm_options([self.eps, self.out_scale])
    }

    /// What the result is multiplied by, and whether it is then rounded to fp8.
    pub fn quantization(&self) -> (f32, bool) {
        (self.out_scale.recip(), self.out.dtype() == DType::F8E4M3)
    }
}

/// A send or receive. Whoever submits it keeps its memory until it is complete, or the communicator
/// has failed.
pub(crate) struct Message {
    pub view: View<'static>,
    pub signature: Signature,
    pub peer: usize,
    pub sends: bool,
    /// Whether it must progress apart from later calls, as those of `isend` and `irecv` do.
    /// Otherwise its caller completes it before returning.
    pub is_started: bool,
}

/// A put, a get, or a call of a signal.
pub(crate) struct Access<'a> {
    pub operation: Operation,
    pub peer: usize,
    /// Where in a window the data is, and the caller's buffer.
    pub data: Option<(Location<'a>, &'a View<'a>)>,
    pub signal: Option<Location<'a>>,
    /// What is added to the signal, or waited for.
    pub amount: u64,
}

/// The same place in every rank's part of a window.
#[derive(Clone, Copy)]
pub(crate) struct Location<'a> {
    pub window: &'a WindowMemory,
    pub offset_bytes: usize,
}

impl Location<'_> {
    /// Its address on a mapped rank.
    #[inline]
    pub fn on(self, rank: usize) -> usize {
        self.window.address(rank) + self.offset_bytes
    }
}

/// The making of a routing from expert ids.
pub(crate) struct Route<'a> {
    pub plan: &'a MoePlan,
    pub ids: &'a View<'a>,
    /// An `i32` for each expert, to copy to the end of the tallies.
    pub counts: Option<&'a View<'a>>,
    /// Where it goes.
    pub address: usize,
}
