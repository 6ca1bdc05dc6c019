//! Names that programs hand each other as bytes.
//!
//! UCX trusts the addresses that it is given, so a token ends in a checksum: one that was cut
//! short or mixed up with another kind is refused here.

use symwin_hal::{Error, Result};

use super::{Parsed, Reader};

/// 64-bit FNV-1a of a token's kind and contents.
fn checksum(kind: &str, contents: &[u8]) -> [u8; 8] {
    let mix = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    kind.as_bytes().iter().chain(contents).fold(0xcbf2_9ce4_8422_2325, mix).to_le_bytes()
}

fn seal(kind: &str, worker: u64, rest: &[u8]) -> Vec<u8> {
    let mut bytes = [&worker.to_le_bytes(), rest].concat();
    bytes.extend(checksum(kind, &bytes));
    bytes
}

fn open<T>(kind: &str, bytes: &[u8], read: impl FnOnce(Reader) -> Parsed<T>) -> Result<T> {
    let whole = bytes.split_last_chunk().filter(|(rest, sum)| checksum(kind, rest) == **sum);
    whole.and_then(|(contents, _)| read(Reader(contents)).ok()).ok_or_else(|| {
        Error::InvalidArgument(format!("these {} bytes are not a whole {kind}", bytes.len()))
    })
}

/// How to reach a [`Worker`](crate::Worker) that has no listener.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WorkerAddress {
    pub(crate) worker: u64,
    pub(crate) ucx: Vec<u8>,
}

impl WorkerAddress {
    const KIND: &str = "worker address";

    /// The form in which it is handed to another process.
    pub fn to_bytes(&self) -> Vec<u8> {
        seal(Self::KIND, self.worker, &self.ucx)
    }

    /// Reads what [`to_bytes`](Self::to_bytes) gave, and refuses anything else.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        open(Self::KIND, bytes, |mut r| Ok(Self { worker: r.u64()?, ucx: r.0.to_vec() }))
    }
}

/// Names a [`Region`](crate::Region) to the peers of its worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteKey {
    pub(crate) worker: u64,
    pub(crate) region: u64,
}

impl RemoteKey {
    const KIND: &str = "remote key";

    /// The form in which it is handed to another process.
    pub fn to_bytes(&self) -> Vec<u8> {
        seal(Self::KIND, self.worker, &self.region.to_le_bytes())
    }

    /// Reads what [`to_bytes`](Self::to_bytes) gave, and refuses anything else.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        open(Self::KIND, bytes, |mut r| Ok(Self { worker: r.u64()?, region: r.u64()? }))
    }
}
