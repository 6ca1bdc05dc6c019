//! The memory and the kernels through which a GPU reaches other hosts: see `symwin/proxy.cuh`.

use std::any::Any;
use std::sync::{Arc, Mutex, Weak};

use symwin_hal::gpu::{Current, Event, Gpu, Kernel, OwnedStream, Pinned};
use symwin_kernels::Program;
use symwin_kernels::device::Handle;
use symwin_kernels::proxy::{self, DESK_BYTES};

use super::Engine;
use super::traffic::Deferred;
use crate::Result;
use crate::handle::Anchor;
use crate::memory::Symmetric;

/// The threads of a block that serves: enough to keep the bus busy, and few enough to find room.
const THREADS: usize = 256;

/// Every window of the communicator keeps it, since a kernel may still be given their handles.
pub(crate) struct Rings {
    host: usize,
    device: u64,
    pub desk: Symmetric,
    /// The ranks that the proxy is waiting for.
    pub awaited: Mutex<Vec<usize>>,
    _pinned: Deferred<Pinned>,
}

impl Rings {
    /// Names the desk among the windows.
    pub const DESK: u32 = u32::MAX;

    pub fn shared(&self) -> &proxy::Rings {
        // SAFETY: `self` keeps the memory, all of which is atomics or cells, valid when zeroed.
        unsafe { &*std::ptr::with_exposed_provenance(self.host) }
    }

    /// The GPU's address of a byte of the rings.
    pub fn on_device(&self, byte: *const u8) -> u64 {
        self.device + (byte.addr() - self.host) as u64
    }
}

/// Launches one of the kernels that take the desk, on a stream of its own.
pub(crate) struct Errand {
    gpu: &'static Gpu,
    kernel: Kernel,
    threads: u32,
    desk: Handle,
    stream: OwnedStream,
    done: Event,
    _anchor: Arc<Anchor>,
}

impl Errand {
    fn launch(&self, current: &Current) -> Result<()> {
        // SAFETY: the kernel takes the desk, which is only freed after queued work has run.
        unsafe { current.launch(self.kernel, (1, self.threads), &self.desk, self.stream.get()) }
    }

    /// Runs it to its end.
    pub fn run(&self) -> Result<()> {
        let current = &self.gpu.enter_beside_captures()?;
        self.launch(current).and_then(|()| current.drain(self.stream.get()))
    }
}

impl Engine {
    /// Makes the rings, and lets kernels find them. The GPU must be free to load a program.
    pub fn open_rings(&mut self) -> Result<Arc<Rings>> {
        let current = &self.gpu.enter_beside_captures()?;
        let pinned = Pinned::new(current, size_of::<proxy::Rings>())?;
        let rings = Arc::new(Rings {
            host: pinned.host().expose_provenance(),
            device: pinned.address(current)?,
            desk: self.private(DESK_BYTES)?,
            awaited: Mutex::default(),
            _pinned: Deferred::new(self.gpu, pinned),
        });
        self.kernel(current, (Program::Proxy, 0), None)?;
        self.watched.watch.attach(&rings, [rings.device, rings.desk.base as u64]);
        Ok(rings)
    }

    /// Ends once the communicator has gone, and its queued calls have run.
    pub fn lifetime(&self) -> Weak<dyn Any + Send + Sync> {
        Arc::downgrade(&self.watched) as _
    }

    fn desk(&self) -> Handle {
        Handle { id: Rings::DESK, ..self.anchor().handle }
    }

    pub(super) fn serving_threads(&self) -> usize {
        THREADS.min(self.topology.threads)
    }

    pub fn errand(&mut self, kernel: proxy::Kernel) -> Result<Errand> {
        let current = &self.gpu.enter_beside_captures()?;
        Ok(Errand {
            gpu: self.gpu,
            kernel: self.kernel(current, (Program::Proxy, kernel as usize), None)?,
            threads: self.serving_threads() as u32,
            desk: self.desk(),
            stream: OwnedStream::urgent(current)?,
            done: Event::new(current)?,
            _anchor: self.anchor().clone(),
        })
    }

    /// Queues one of the kernels that take the desk, like any call.
    pub fn queue_for_desk(&mut self, kernel: proxy::Kernel) -> Result<()> {
        let current = &self.gpu.enter()?;
        let kernel = self.kernel(current, (Program::Proxy, kernel as usize), None)?;
        // SAFETY: the kernel takes the desk.
        unsafe { self.launch(current, kernel, (1, self.serving_threads()), &self.desk(), None) }
    }

    /// Starts an errand after the calls so far, beside those that follow. In a capture it does
    /// nothing, and gives false.
    pub fn start_beside(&mut self, errand: &Errand) -> Result<bool> {
        let current = &self.gpu.enter()?;
        if current.capture_id(self.queue.stream())?.is_some() {
            return Ok(false);
        }
        self.flush(current)?;
        let start = |stream| {
            errand.done.record(current, stream)?;
            errand.done.precede(current, errand.stream.get())?;
            errand.launch(current)
        };
        self.queue.enqueue(current, start).map(|()| true)
    }

    /// Makes later calls wait for an errand that has been started.
    pub fn rejoin(&mut self, errand: &Errand) -> Result<()> {
        let current = &self.gpu.enter()?;
        errand.done.record(current, errand.stream.get())?;
        self.queue.submit(current, &self.watched.job, None, |on| errand.done.precede(current, on))
    }
}
