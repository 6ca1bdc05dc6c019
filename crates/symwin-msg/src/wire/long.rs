//! A message that goes in pieces. Over shared memory the receiver copies one while the sender
//! writes the next, and neither waits for an answer.

use super::Parsed;

/// The most bytes of such a message. Beside more, the round trip of an offer is cheap.
pub(crate) const LONG_BYTES: usize = 128 << 10;

pub(crate) fn encode_length(len: usize) -> Vec<u8> {
    (len as u64).to_le_bytes().into()
}

#[inline]
pub(crate) fn decode_length(body: &[u8]) -> Parsed<usize> {
    match body.try_into().map(u64::from_le_bytes) {
        Ok(len) if (1..=LONG_BYTES as u64).contains(&len) => Ok(len as usize),
        Ok(len) => Err(format!("a message in pieces claims {len} bytes, of at most {LONG_BYTES}")),
        Err(_) => Err("a message in pieces has no length".into()),
    }
}
