//! Memory that peers put into and get from.

use std::fmt;
use std::sync::Arc;

use symwin_hal::{Error, Result};

use crate::state::{Access, Exposed};
use crate::{Buffer, BufferMut, Endpoint, RemoteKey, Span, Worker, device, guard};

/// A buffer that [`Worker::expose`] has opened to peers.
///
/// Peers write it at any time, so it gives no slice: agree by messages on who may touch which part.
/// Dropping it refuses new attachments. The buffer lives on until peers have dropped theirs.
pub struct Region {
    worker: Worker,
    key: RemoteKey,
    exposed: Arc<Exposed>,
}

impl Region {
    pub(crate) fn new(worker: Worker, mut buffer: impl BufferMut) -> Result<Self> {
        let span = buffer.span_mut();
        if span.len == 0 {
            return Err(Error::InvalidArgument("an empty buffer cannot be exposed".into()));
        }
        worker.shared().prepare(&[span])?;
        let mut buffer = Some(Box::new(buffer) as _);
        // SAFETY: the buffer keeps its span valid.
        let (key, exposed) = unsafe { worker.shared().lock()?.expose(span, &mut buffer) }?;
        Ok(Self { worker, key, exposed })
    }

    /// What peers pass to [`Endpoint::attach`].
    pub fn key(&self) -> RemoteKey {
        self.key
    }

    /// Copies bytes out of the region, from `offset` on.
    pub fn read(&self, into: &mut [u8], offset: usize) -> Result<()> {
        let from = self.exposed.span.range(offset, into.len())?;
        // SAFETY: the range is inside the buffer, to which no reference exists.
        unsafe { device::copy(from, Span::host(into.as_mut_ptr(), into.len())) }
    }

    /// Copies `bytes` into the region at `offset`.
    pub fn write(&mut self, bytes: &[u8], offset: usize) -> Result<()> {
        let to = self.exposed.span.range(offset, bytes.len())?;
        // SAFETY: the range is inside the buffer, to which no reference exists.
        unsafe { device::copy(Span::of(bytes), to) }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.worker.shared().hand_over(|state| state.withdraw(self.key));
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("span", &self.exposed.span).finish_non_exhaustive()
    }
}

/// A peer's [`Region`]. Offsets are in bytes.
///
/// A put or get that has been polled runs to its end even if it is cancelled.
#[derive(Debug)]
pub struct RemoteRegion {
    endpoint: Endpoint,
    attachment: u64,
    nbytes: usize,
}

impl RemoteRegion {
    pub(crate) async fn attach(endpoint: Endpoint, key: RemoteKey) -> Result<Self> {
        let conn = endpoint.conn();
        let attachment = endpoint.shared().lock()?.attach(conn, key)?;
        let mut region = Self { endpoint, attachment, nbytes: 0 };
        let shared = region.endpoint.shared();
        let answer = shared.until(conn, attachment, |state| state.poll_attached(conn, attachment));
        region.nbytes = answer.await?.len;
        Ok(region)
    }

    /// The size of the region.
    pub fn nbytes(&self) -> usize {
        self.nbytes
    }

    /// Copies `buffer` into the region. When it ends, the buffer may be reused; the bytes are known
    /// to be there only after [`Endpoint::flush`].
    pub async fn put<B: Buffer>(&self, buffer: B, offset: usize) -> Result<B> {
        let span = buffer.span();
        // SAFETY: a buffer keeps its span.
        unsafe { self.access(Access::Put, span, &[(span, offset)], buffer).await }
    }

    /// Fills `buffer` from the region.
    pub async fn get<B: BufferMut>(&self, mut buffer: B, offset: usize) -> Result<B> {
        let span = buffer.span_mut();
        // SAFETY: the buffer keeps its span writable.
        unsafe { self.access(Access::Get, span, &[(span, offset)], buffer).await }
    }

    /// Puts blocks of `block_bytes`, which are all under way at once. A pair holds the number of a
    /// block of `buffer`, and that of its place in the region. If one is bad, or two blocks would
    /// go to one place, none is put.
    pub async fn put_blocks<B: Buffer>(
        &self,
        buffer: B,
        block_bytes: usize,
        pairs: &[(usize, usize)],
    ) -> Result<B> {
        let span = buffer.span();
        let ranges = block_ranges(Access::Put, span, self.nbytes, block_bytes, pairs)?;
        // SAFETY: a buffer keeps its span.
        unsafe { self.access(Access::Put, span, &ranges, buffer) }.await
    }

    /// Fills blocks of `buffer` from the region. The pairs are as for [`put_blocks`](Self::put_blocks).
    pub async fn get_blocks<B: BufferMut>(
        &self,
        mut buffer: B,
        block_bytes: usize,
        pairs: &[(usize, usize)],
    ) -> Result<B> {
        let span = buffer.span_mut();
        let ranges = block_ranges(Access::Get, span, self.nbytes, block_bytes, pairs)?;
        // SAFETY: the buffer keeps its span writable.
        unsafe { self.access(Access::Get, span, &ranges, buffer) }.await
    }

    /// # Safety
    /// `buffer` must keep `span` valid for the access, and the ranges lie within that.
    async unsafe fn access<B: Buffer>(
        &self,
        access: Access,
        span: Span,
        ranges: &[(Span, usize)],
        buffer: B,
    ) -> Result<B> {
        self.endpoint.shared().prepare(&[span])?;
        let (conn, id) = (self.endpoint.conn(), self.attachment);
        // SAFETY: `guard::access` keeps the buffer for as long as the state asks.
        let start = |state: &mut crate::state::WorkerState| unsafe {
            state.access(conn, id, access, ranges)
        };
        guard::access(self.endpoint.shared(), conn, buffer, start).await
    }
}

impl Drop for RemoteRegion {
    fn drop(&mut self) {
        let conn = self.endpoint.conn();
        self.endpoint.shared().hand_over(|state| state.detach(conn, self.attachment));
    }
}

/// The parts of `buffer` that `pairs` name, each with its offset in a region of `region_bytes`.
/// Blocks that are neighbours on both sides make one part, since UCX has a cost for each.
fn block_ranges(
    access: Access,
    buffer: Span,
    region_bytes: usize,
    bytes: usize,
    pairs: &[(usize, usize)],
) -> Result<Vec<(Span, usize)>> {
    let refuse = |cause| Err(Error::InvalidArgument(cause));
    let check = |block: usize, len: usize, whose: &str| match len.checked_div(bytes) {
        Some(count) if block < count => Ok(()),
        Some(count) => refuse(format!(
            "there is no block {block} in the {whose}, which has {count} of {bytes} bytes"
        )),
        None => refuse("a block must have at least one byte".into()),
    };
    for &(here, there) in pairs {
        check(here, buffer.len, "buffer")?;
        check(there, region_bytes, "region")?;
    }
    let is_get = access == Access::Get;
    let to_and_from =
        |&(here, there): &(usize, usize)| if is_get { (here, there) } else { (there, here) };
    let mut pairs = pairs.to_vec();
    pairs.sort_unstable_by_key(to_and_from);
    pairs.dedup();
    for two in pairs.windows(2) {
        let [(to, first), (next, second)] = [&two[0], &two[1]].map(to_and_from);
        if to == next {
            let whose = if is_get { "buffer" } else { "region" };
            refuse(format!(
                "blocks {first} and {second} would both go to block {to} of the {whose}"
            ))?;
        }
    }
    let runs = pairs.chunk_by(|&(here, there), next| (here + 1, there + 1) == *next);
    let range = |run: &[(usize, usize)]| {
        let (here, there) = run[0];
        (buffer.slice(here * bytes, run.len() * bytes), there * bytes)
    };
    Ok(runs.map(range).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_neighbours_on_both_sides_are_joined() {
        let memory = [0; 80];
        let pairs = [(1, 6), (0, 5), (2, 7), (1, 6), (3, 0), (7, 1), (9, 3), (8, 4)];
        let ranges = block_ranges(Access::Get, Span::of(&memory), 64, 8, &pairs).unwrap();
        let blocks = |(span, offset): (Span, usize)| {
            [span.address.addr() - memory.as_ptr().addr(), offset, span.len].map(|bytes| bytes / 8)
        };
        let expected = [[0, 5, 3], [3, 0, 1], [7, 1, 1], [8, 4, 1], [9, 3, 1]];
        assert_eq!(Vec::from_iter(ranges.into_iter().map(blocks)), expected);
    }
}
