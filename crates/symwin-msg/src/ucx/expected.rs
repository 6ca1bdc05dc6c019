//! The message that a spinning receive waits for. It goes from UCX's memory straight to its buffer.

use crate::Span;
use crate::wire::{Header, Kind, RawHeader, long};

#[derive(Clone, Copy)]
pub(crate) struct Expected {
    /// That of the message's first packet, but with the sequence number of its next.
    pub header: Header,
    pub place: Span,
    /// The message's length once it has begun, and how much of it is in place.
    pub len: Option<usize>,
    pub filled: usize,
}

impl Expected {
    #[inline]
    pub fn new(header: Header, place: Span) -> Self {
        Self { header, place, len: None, filled: 0 }
    }

    #[inline]
    pub fn is_in_part(&self) -> bool {
        self.len.is_some_and(|len| self.filled < len)
    }

    /// Takes the packet if it is the message's next, and the message fits.
    ///
    /// # Safety
    /// The place is writable host memory.
    #[inline]
    pub(super) unsafe fn take(&mut self, raw: RawHeader, body: &[u8]) -> bool {
        let is = |kind, word| raw == Header { kind, word, ..self.header }.encode();
        let (tag, room) = (self.header.word, 1..=self.len.unwrap_or(self.place.len) - self.filled);
        let bytes = match self.len {
            None if is(Kind::Single, tag) && room.contains(&body.len()) => {
                self.len = Some(body.len());
                body
            }
            None if is(Kind::Long, tag) => match long::decode_length(body) {
                Ok(len) if room.contains(&len) => {
                    self.len = Some(len);
                    &[]
                }
                _ => return false,
            },
            Some(_) if is(Kind::Piece, 0) && room.contains(&body.len()) => body,
            _ => return false,
        };
        // SAFETY: the bytes fit what is left of the place, for which the caller vouches.
        unsafe {
            self.place
                .address
                .add(self.filled)
                .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        };
        self.filled += bytes.len();
        self.header.sequence.advance();
        true
    }
}
