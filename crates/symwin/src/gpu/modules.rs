//! Compiled kernels. Each program is compiled and loaded once for a process and GPU.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use symwin_hal::gpu::jit::{self, Compiler};
use symwin_hal::gpu::{Current, Gpu, Kernel};
use symwin_kernels::{KernelName, Program};

use super::standby::Standby;
use crate::base::{Result, Stream};

/// A loaded program. It stays for the life of the process, since a graph may still launch it.
#[derive(Clone, Copy)]
pub(crate) struct Module {
    names: &'static [KernelName],
    pub kernels: &'static [Kernel],
}

impl Module {
    #[inline]
    pub fn kernel(self, name: KernelName) -> Kernel {
        self.kernels
            [self.names.iter().position(|&own| own == name).expect("a kernel of this program")]
    }
}

/// A kernel, and the context that has it unless that is the primary one.
pub(crate) struct PlacedKernel {
    pub(super) kernel: Kernel,
    pub(super) standby: Option<Arc<Standby>>,
}

impl PlacedKernel {
    /// Has `launch` queue the kernel as if on `stream`.
    pub fn queue(
        &self,
        (current, stream): (&Current, Stream),
        launch: impl FnOnce(&Current, Kernel, Stream) -> Result<()>,
    ) -> Result<()> {
        let launch = |current: &Current, stream| launch(current, self.kernel, stream);
        match &self.standby {
            None => launch(current, stream),
            Some(standby) => standby.queue((current, stream), launch),
        }
    }
}

impl From<Kernel> for PlacedKernel {
    #[inline]
    fn from(kernel: Kernel) -> Self {
        Self { kernel, standby: None }
    }
}

#[derive(Default)]
struct Build {
    cubins: Mutex<Option<Arc<[Vec<u8>]>>>,
    module: Mutex<Option<Module>>,
}

pub(crate) struct Modules {
    gpu: &'static Gpu,
    builds: Mutex<BTreeMap<Program, Arc<Build>>>,
    loads: AtomicUsize,
}

impl Modules {
    pub fn new(gpu: &'static Gpu) -> Self {
        Self { gpu, builds: Mutex::default(), loads: AtomicUsize::new(0) }
    }

    fn build(&self, program: Program) -> Arc<Build> {
        self.builds.lock().entry(program).or_default().clone()
    }

    pub fn is_loaded(&self, program: Program) -> bool {
        self.build(program).module.lock().is_some()
    }

    /// Whether a thread is in a load, which may be waiting for every kernel that is in flight.
    pub fn is_loading(&self) -> bool {
        self.loads.load(Relaxed) != 0
    }

    /// Threads that want the same program wait for one compilation.
    pub fn compile(&self, program: Program) -> Result<Arc<[Vec<u8>]>> {
        let build = self.build(program);
        let mut cubins = build.cubins.lock();
        if let Some(cubins) = &*cubins {
            return Ok(cubins.clone());
        }
        let compiled =
            Compiler::get()?.cubins(program, &jit::target(self.gpu.properties.architecture))?;
        Ok(cubins.insert(compiled.into()).clone())
    }

    pub fn load(&self, program: Program) -> Result<Module> {
        let (cubins, build) = (self.compile(program)?, self.build(program));
        let mut module = build.module.lock();
        if let Some(module) = *module {
            return Ok(module);
        }
        let current = self.gpu.enter_beside_captures()?;
        self.loads.fetch_add(1, Relaxed);
        // SAFETY: each cubin is the compiler's, or passed the cache's checksum.
        let load =
            |(cubin, symbol): (&Vec<u8>, _)| Ok(unsafe { current.load(cubin, &[symbol]) }?[0]);
        let kernels: Result<Vec<_>> = cubins.iter().zip(program.symbols()).map(load).collect();
        self.loads.fetch_sub(1, Relaxed);
        Ok(*module.insert(Module { names: program.kernels(), kernels: kernels?.leak() }))
    }
}
