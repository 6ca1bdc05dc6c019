//! Many copies in few calls of the driver.

use super::device::Current;
use super::stream::Stream;
use super::sys::*;
use super::vendor::Vendor;
use crate::Result;

/// The copies of one call. Driver 580 is reported to crash on tens of thousands.
const MOST_COPIES: usize = 256;

/// One copy of a batch.
#[derive(Clone, Copy, Debug)]
pub struct CopyRange {
    /// The first byte that it reads.
    pub from: u64,
    /// The first byte that it writes.
    pub to: u64,
    /// Its length, which is not zero.
    pub bytes: usize,
}

impl Current {
    /// Queues copies that may run in any order, on a stream other than the default one. After an
    /// error, some of them may have been queued.
    ///
    /// # Safety
    /// All ranges are valid until the copies have run, and none that is written overlaps another.
    pub unsafe fn copy_batch(&self, copies: &[CopyRange], stream: Stream) -> Result<()> {
        let driver = self.gpu.driver;
        if driver.vendor != Vendor::Cuda || driver.version()? < (12, 8) {
            // SAFETY: the caller vouches for the ranges.
            let copy = |it: &CopyRange| unsafe { self.copy(it.from, it.to, it.bytes, stream) };
            return copies.iter().try_for_each(copy);
        }
        let queue = Batches::load(&driver.library)?.cuMemcpyBatchAsync;
        let attributes = CUmemcpyAttributes {
            srcAccessOrder: CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
            ..Default::default()
        };
        copies.chunks(MOST_COPIES).try_for_each(|copies| {
            let (to, from, bytes): (Vec<_>, Vec<_>, Vec<_>) =
                copies.iter().map(|it| (it.to, it.from, it.bytes)).collect();
            let (to, from, bytes) = (to.as_ptr(), from.as_ptr(), bytes.as_ptr());
            let (count, mut failed) = (copies.len(), 0);
            // SAFETY: the three lists have `count` entries, and the one set of attributes holds from
            // copy 0 on. The driver only reads them, and the caller vouches for the ranges.
            let code =
                unsafe { queue(to, from, bytes, count, &attributes, &0, 1, &mut failed, stream.0) };
            driver.check("cuMemcpyBatchAsync", code)
        })
    }
}
