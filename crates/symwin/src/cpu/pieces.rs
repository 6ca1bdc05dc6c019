//! The pieces into which the CPU cuts long work.

use std::ops::Range;

use symwin_hal::host::is_streamed;

use crate::signature::{Kind, Signature};

/// Work on windows goes in pieces. Each fits the cache, and a rank that its peers have given up on
/// stops writing to them within one.
pub(super) const WINDOW_PIECE_BYTES: usize = 128 << 10;
/// A shorter piece of a collective is not worth its step.
pub(super) const LEAST_STEP_BYTES: usize = 16 << 10;

/// The size of the pieces of `bytes`, so that their sender's copy overlaps their receiver's work.
#[inline]
pub(super) fn overlapping_piece(bytes: usize, least: usize) -> usize {
    (bytes / 8).next_multiple_of(4096).max(least)
}

/// Whether a call's pieces go from core to core by way of memory. That takes as long however far
/// apart the cores are, and pays where the sender has nothing else to do.
#[inline]
pub(super) fn goes_past_caches(call: Signature, ranks: usize) -> bool {
    matches!((call.kind, ranks), (Kind::Broadcast, _) | (Kind::Reduce, 2))
        && is_streamed(call.bytes())
}

/// The `number`th piece of `span`, which may be empty.
#[inline]
pub(super) fn piece(span: Range<usize>, number: usize, bytes: usize) -> Range<usize> {
    let start = span.start + number * bytes;
    start.min(span.end)..(start + bytes).min(span.end)
}
