//! The memory and the kernels through which a GPU reaches other hosts: see `symwin/proxy.cuh`.

use std::sync::Arc;

use parking_lot::Mutex;
use symwin_hal::gpu::{Current, Event, Gpu, Kernel, OwnedStream, Pinned};
use symwin_kernels::device::Handle;
use symwin_kernels::proxy::{self, PROXY_STATE_BYTES};
use symwin_kernels::{KernelName, Program};

use crate::base::{Geometry, Result, Stream};
use crate::gpu::{Deferred, GpuRank, ProxyWaits, Standby, Traffic};
use crate::memory::{HandleSource, Symmetric};

/// The threads of a block that serves: enough to keep the bus busy, and few enough to find room.
const THREADS: usize = 256;

/// Every window of the communicator keeps it, since a kernel may still be given their handles.
pub(crate) struct ProxyRings {
    host: usize,
    device: u64,
    pub state: Symmetric,
    /// The ranks that the proxy is waiting for.
    pub awaited: Mutex<Vec<usize>>,
    _pinned: Deferred<Pinned>,
}

impl ProxyRings {
    /// Names the proxy's state among the windows.
    pub const STATE: u32 = u32::MAX;

    /// Makes the rings, and lets kernels find them. The GPU must be free to load a program.
    pub fn open(gpu_rank: &mut GpuRank) -> Result<Arc<Self>> {
        let current = &gpu_rank.gpu.enter_beside_captures()?;
        let pinned = Pinned::new(current, size_of::<proxy::Rings>())?;
        let rings = Arc::new(Self {
            host: pinned.host().expose_provenance(),
            device: pinned.address(current)?,
            state: gpu_rank.context.allocate(PROXY_STATE_BYTES)?,
            awaited: Mutex::default(),
            _pinned: Deferred::new(gpu_rank.gpu, pinned),
        });
        gpu_rank.module(current, Program::Proxy, None)?;
        gpu_rank.status.watch.attach(rings.clone(), [rings.device, rings.state.base as u64]);
        Ok(rings)
    }

    pub fn shared(&self) -> &proxy::Rings {
        // SAFETY: `self` keeps the memory, all of which is atomics or cells, valid when zeroed.
        unsafe { &*std::ptr::with_exposed_provenance(self.host) }
    }

    /// The GPU's address of a byte of the rings.
    pub fn on_device(&self, byte: *const u8) -> u64 {
        self.device + (byte.addr() - self.host) as u64
    }
}

/// Launches one of the kernels that take the proxy's state, on a stream of its own.
pub(crate) struct SideKernel {
    gpu: &'static Gpu,
    name: KernelName,
    kernel: Kernel,
    threads: u32,
    state: Handle,
    stream: OwnedStream,
    done: Event,
    _handles: Arc<HandleSource>,
}

impl SideKernel {
    pub fn new(gpu_rank: &mut GpuRank, name: KernelName) -> Result<Self> {
        let current = &gpu_rank.gpu.enter_beside_captures()?;
        Ok(Self {
            gpu: gpu_rank.gpu,
            name,
            kernel: gpu_rank.kernel(current, (Program::Proxy, name), None)?,
            threads: serving_threads(gpu_rank) as u32,
            state: state_handle(gpu_rank),
            stream: OwnedStream::urgent(current)?,
            done: Event::new(current)?,
            _handles: gpu_rank.handles().clone(),
        })
    }

    /// Starts it after the rank's calls so far, beside those that follow. In a capture it does
    /// nothing, and gives false.
    pub fn fork(&self, gpu_rank: &mut GpuRank) -> Result<bool> {
        let current = &self.gpu.enter()?;
        if current.capture_id(gpu_rank.queue.stream())?.is_some() {
            return Ok(false);
        }
        let start = |stream| {
            self.done.record(current, stream)?;
            self.done.precede(current, self.stream.get())?;
            self.launch(current)
        };
        gpu_rank.queue.enqueue(current, Traffic::Calls, start).map(|()| true)
    }

    /// Makes the rank's later calls wait for it.
    pub fn join(&self, gpu_rank: &mut GpuRank) -> Result<()> {
        let current = &self.gpu.enter()?;
        self.done.record(current, self.stream.get())?;
        gpu_rank.queue.submit(current, &gpu_rank.status.group, Traffic::Calls, None, |on| {
            self.done.precede(current, on)
        })
    }

    fn launch(&self, current: &Current) -> Result<()> {
        self.launch_as(self.kernel, current, self.stream.get())
    }

    /// `kernel` is this one, as the current context has it.
    fn launch_as(&self, kernel: Kernel, current: &Current, stream: Stream) -> Result<()> {
        let (shape, state) = (Geometry::new(1, self.threads), [(&raw const self.state).cast()]);
        // SAFETY: the kernel takes the proxy's state, which is only freed after queued work has run.
        unsafe { current.launch_remote(kernel, &shape, &state, (stream, false)) }
    }

    /// Runs it to its end.
    pub fn run(&self) -> Result<()> {
        let current = &self.gpu.enter_beside_captures()?;
        self.launch(current).and_then(|()| current.drain(self.stream.get()))
    }

    /// The same in the standby context.
    pub fn run_in(&self, standby: &Standby) -> Result<()> {
        let kernel = standby.module(Program::Proxy)?.kernel(self.name);
        standby.run(|current, stream| self.launch_as(kernel, current, stream))
    }
}

impl ProxyWaits for ProxyRings {
    fn awaited(&self) -> Vec<usize> {
        self.awaited.lock().clone()
    }
}

/// The parameter of the kernels that only serve the rings.
fn state_handle(gpu_rank: &GpuRank) -> Handle {
    Handle { id: ProxyRings::STATE, ..gpu_rank.handles().handle }
}

pub(crate) fn serving_threads(gpu_rank: &GpuRank) -> usize {
    THREADS.min(gpu_rank.topology.threads)
}

/// Queues one of those kernels, like any call.
pub(crate) fn queue_proxy_kernel(gpu_rank: &mut GpuRank, name: KernelName) -> Result<()> {
    let current = &gpu_rank.gpu.enter()?;
    let kernel = gpu_rank.kernel(current, (Program::Proxy, name), None)?;
    // SAFETY: the kernel takes the proxy's state.
    unsafe {
        gpu_rank.launch(
            current,
            kernel,
            (1, serving_threads(gpu_rank)),
            &state_handle(gpu_rank),
            None,
        )
    }
}
