//! The few things that messaging asks of a GPU's driver. UCX does most transfers itself.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use symwin_hal::gpu::{CopyRange, Current, Driver, Event, Gpu, OwnedStream, Stream, Vendor};
use symwin_hal::{Error, Result};

use crate::{Memory, Span, ucx};

/// What one worker knows of GPUs.
pub(crate) struct Gpus {
    context: Arc<ucx::Context>,
    /// The GPU of its first device buffer.
    first: OnceLock<&'static Gpu>,
}

impl Gpus {
    pub fn new(context: Arc<ucx::Context>) -> Self {
        Self { context, first: OnceLock::new() }
    }

    /// Refuses memory that UCX cannot reach, and waits for the streams of device buffers.
    pub fn prepare(&self, spans: &[Span]) -> Result<()> {
        let mut done = Vec::new();
        for &span in spans.iter().filter(|span| span.memory != Memory::Host && span.len > 0) {
            let Span { memory, device, stream, .. } = span;
            if span.is_prepared || done.contains(&(memory, device, stream)) {
                continue;
            }
            if !self.context.supports(memory) {
                return Err(Error::Unsupported(format!(
                    "this UCX cannot reach {memory} memory: it needs a GPU and its own {memory} \
                     module, and TLS, if set, must include {memory}_copy; `symwin doctor` says more"
                )));
            }
            let gpu = gpu_of(span)?;
            self.first.get_or_init(|| gpu);
            // SAFETY: a buffer's stream is alive when a call takes the buffer.
            gpu.enter()?.drain(unsafe { Stream::from_raw(stream) })?;
            done.push((memory, device, stream));
        }
        Ok(())
    }

    /// UCX calls CUDA on whichever thread drives it, in that thread's context. This lends it one.
    #[inline]
    pub fn enter(&self) -> Option<Current> {
        // A GPU that has failed shows as an error from UCX.
        self.first.get()?.enter_beside_captures().ok()
    }
}

pub(crate) fn gpu_of(span: Span) -> Result<&'static Gpu> {
    Driver::choose(if span.memory == Memory::Rocm { Vendor::Hip } else { Vendor::Cuda })?;
    Gpu::open(span.device as usize)
}

/// Copies between two spans of one length, of which at least one is on the host.
///
/// # Safety
/// `from` must be readable, `to` writable, and they must not overlap.
#[inline]
pub(crate) unsafe fn copy(from: Span, to: Span) -> Result<()> {
    let device = if from.memory == Memory::Host { to } else { from };
    // SAFETY: the caller vouches for both, and each way has finished when it returns.
    unsafe {
        match device.memory {
            _ if from.len == 0 => {}
            Memory::Host => to.address.copy_from_nonoverlapping(from.address, from.len),
            Memory::Cuda | Memory::Rocm => {
                let gpu = gpu_of(device)?;
                let current = gpu.enter_beside_captures()?;
                let stream = copy_stream(gpu, &current)?;
                current.copy(from.address as u64, to.address as u64, from.len, stream)?;
                current.drain(stream)?;
            }
        }
    }
    Ok(())
}

/// Copies that a GPU has queued.
pub(crate) struct Batch {
    gpu: &'static Gpu,
    stream: Stream,
    end: Event,
}

impl Batch {
    /// After an error, none of the copies is still running.
    ///
    /// # Safety
    /// The ranges must stay valid until the batch has ended.
    pub unsafe fn start(gpu: &'static Gpu, copies: &[CopyRange]) -> Result<Self> {
        let current = gpu.enter_beside_captures()?;
        let batch = Self { gpu, stream: copy_stream(gpu, &current)?, end: Event::new(&current)? };
        // SAFETY: the caller vouches for the ranges.
        let queued = unsafe { current.copy_batch(copies, batch.stream) };
        queued
            .and_then(|()| batch.end.record(&current, batch.stream))
            .inspect_err(|_| batch.wait())?;
        Ok(batch)
    }

    /// `Some` once it has ended.
    pub fn poll(&self) -> Option<Result<()>> {
        let reached = self.gpu.enter_beside_captures().and_then(|it| self.end.is_reached(&it));
        reached.map(|reached| reached.then_some(())).transpose()
    }

    pub fn wait(&self) {
        // A GPU that has failed runs nothing any more.
        let _ = self.gpu.enter_beside_captures().and_then(|current| current.drain(self.stream));
    }
}

/// A stream of our own, so that a copy never waits behind the program's kernels.
fn copy_stream(gpu: &'static Gpu, current: &Current) -> Result<Stream> {
    static STREAMS: Mutex<Vec<(usize, OwnedStream)>> = Mutex::new(Vec::new());
    let mut streams = STREAMS.lock();
    if let Some((_, stream)) = streams.iter().find(|(ordinal, _)| *ordinal == gpu.ordinal) {
        return Ok(stream.get());
    }
    let stream = OwnedStream::new(current)?;
    let handle = stream.get();
    streams.push((gpu.ordinal, stream));
    Ok(handle)
}
