//! The few things that messaging asks of a GPU's driver. UCX does the transfers themselves.

use std::ffi::{CStr, c_char, c_int};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use symwin_hal::gpu::{Current, Gpu, OwnedStream, Stream};
use symwin_hal::library::Search;
use symwin_hal::{Error, Result};

use crate::{Memory, Span, ucx};

/// What one worker knows of GPUs.
pub(crate) struct Gpus {
    context: Arc<ucx::Context>,
    /// The GPU of its first CUDA buffer.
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
            if done.contains(&(memory, device, stream)) {
                continue;
            }
            if !self.context.supports(memory) {
                return Err(Error::Unsupported(format!(
                    "this UCX cannot reach {memory} memory: it needs a GPU and its own {memory} \
                     module, and TLS, if set, must include {memory}_copy"
                )));
            }
            if memory == Memory::Cuda {
                let _ = self.first.set(cuda(span)?);
            }
            synchronize(span)?;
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

fn synchronize(span: Span) -> Result<()> {
    // SAFETY: a buffer's stream is alive when a call takes the buffer.
    unsafe {
        match span.memory {
            Memory::Host => Ok(()),
            Memory::Cuda => cuda(span)?.enter()?.drain(Stream::from_raw(span.stream)),
            Memory::Rocm => {
                on_rocm(span, "hipStreamSynchronize", |hip| (hip.hipStreamSynchronize)(span.stream))
            }
        }
    }
}

fn cuda(span: Span) -> Result<&'static Gpu> {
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
            Memory::Cuda => {
                let gpu = cuda(device)?;
                let current = gpu.enter_beside_captures()?;
                let stream = copy_stream(gpu, &current)?;
                current.copy(from.address as u64, to.address as u64, from.len, stream)?;
                current.drain(stream)?;
            }
            Memory::Rocm => on_rocm(device, "hipMemcpy", |hip| {
                (hip.hipMemcpy)(to.address, from.address, from.len, HIP_MEMCPY_DEFAULT)
            })?,
        }
    }
    Ok(())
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

const HIP: Search = Search {
    name: "the HIP runtime",
    files: &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"],
    variable: "SYMWIN_HIP_LIBRARY",
    wheel_folders: &["torch/lib"],
    system_folders: &["/opt/rocm/lib"],
    install: "install ROCm's HIP runtime (hip-runtime-amd)",
};

const HIP_MEMCPY_DEFAULT: c_int = 4;

symwin_hal::entry_points! {
    struct Hip {
        fn hipGetDevice(*mut c_int) -> c_int;
        fn hipSetDevice(c_int) -> c_int;
        fn hipStreamSynchronize(usize) -> c_int;
        fn hipMemcpy(*mut u8, *const u8, usize, c_int) -> c_int;
        fn hipGetErrorName(c_int) -> *const c_char;
        fn hipGetErrorString(c_int) -> *const c_char;
    }
}

/// Makes `call` with the span's GPU as the current one.
fn on_rocm(span: Span, name: &str, call: impl FnOnce(&Hip) -> c_int) -> Result<()> {
    static LOADED: OnceLock<Result<Hip>> = OnceLock::new();
    let hip = LOADED.get_or_init(|| Hip::load(&HIP.load()?)).as_ref().map_err(Error::clone)?;
    let text = |get: unsafe extern "C" fn(_) -> _, code| {
        // SAFETY: HIP gives a static string for every code.
        unsafe { CStr::from_ptr(get(code)) }.to_string_lossy().into()
    };
    let check = |call: &str, code: c_int| match code {
        0 => Ok(()),
        _ => Err(Error::Native {
            call: call.into(),
            code: code.into(),
            name: text(hip.hipGetErrorName, code),
            text: text(hip.hipGetErrorString, code),
        }),
    };
    let mut previous = 0;
    // SAFETY: the output is a local, and HIP checks the numbers.
    unsafe {
        check("hipGetDevice", (hip.hipGetDevice)(&mut previous))?;
        check("hipSetDevice", (hip.hipSetDevice)(span.device as c_int))?;
        let outcome = check(name, call(hip));
        (hip.hipSetDevice)(previous);
        outcome
    }
}
