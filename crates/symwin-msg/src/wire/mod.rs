//! Everything that symwin itself puts on the wire, and its parsers. There is no I/O here.
//!
//! A packet is one UCX active message: a 16-byte [`Header`] and a body. Numbers are little-endian.

mod envelope;
mod header;
mod hello;
pub(crate) mod long;
mod reader;
mod token;

pub use envelope::{Envelope, Frame};
pub(crate) use envelope::{Layout, PART_BYTES};
pub(crate) use header::{Channel, Header, Kind, RawHeader, Sequence};
pub(crate) use hello::{Hello, Limits};
pub(crate) use reader::Reader;
pub use token::{RemoteKey, WorkerAddress};

/// Why bytes were refused.
pub(crate) type Parsed<T> = Result<T, String>;

#[cfg(test)]
mod tests;
