//! Compiled kernels. Each program is compiled and loaded once for a process and GPU.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use symwin_hal::gpu::jit::{self, Compiler};
use symwin_hal::gpu::{Gpu, Kernel};
use symwin_kernels::Program;

use super::traffic::Traffic;
use crate::{Result, lock};

#[derive(Default)]
struct Build {
    cubin: Mutex<Option<Arc<[u8]>>>,
    kernels: Mutex<Option<&'static [Kernel]>>,
}

fn build(gpu: &Gpu, program: Program) -> Arc<Build> {
    static BUILDS: Mutex<BTreeMap<(usize, Program), Arc<Build>>> = Mutex::new(BTreeMap::new());
    lock(&BUILDS).entry((gpu.ordinal, program)).or_default().clone()
}

/// The programs that one communicator has used, which it finds again without a lock.
pub(super) struct Kernels {
    gpu: &'static Gpu,
    barrier: &'static [Kernel],
    used: Vec<(Program, &'static [Kernel])>,
}

impl Kernels {
    /// Among siblings, one rank may send while another is already spinning in a collective, and
    /// there may never be an idle moment to load that kernel in. So `crowded` loads it now.
    pub fn new(gpu: &'static Gpu, crowded: bool) -> Result<Self> {
        let mut kernels = Self { gpu, barrier: &[], used: Vec::new() };
        kernels.barrier = kernels.load(Program::Barrier, &kernels.compile(Program::Barrier)?)?;
        if crowded {
            kernels.load(Program::Transfer, &kernels.compile(Program::Transfer)?)?;
        }
        Ok(kernels)
    }

    pub fn announce(&self) -> Kernel {
        self.barrier[1]
    }

    /// The kernels of a program that this communicator has loaded, as [`Program::kernels`] orders them.
    #[inline]
    pub fn get(&self, program: Program) -> Option<&'static [Kernel]> {
        self.used.iter().rev().find(|(used, _)| *used == program).map(|&(_, kernels)| kernels)
    }

    /// Whether any communicator of this process has loaded it.
    pub fn is_loaded(&self, program: Program) -> bool {
        lock(&build(self.gpu, program).kernels).is_some()
    }

    /// Threads that want the same program wait for one compilation.
    pub fn compile(&self, program: Program) -> Result<Arc<[u8]>> {
        let build = build(self.gpu, program);
        let mut cubin = lock(&build.cubin);
        if let Some(cubin) = &*cubin {
            return Ok(cubin.clone());
        }
        let compiled =
            Compiler::get()?.cubin(program, &jit::target(self.gpu.properties.architecture))?;
        Ok(cubin.insert(compiled.into()).clone())
    }

    /// `cubin` is what [`compile`](Self::compile) gave for `program`.
    pub fn load(&mut self, program: Program, cubin: &[u8]) -> Result<&'static [Kernel]> {
        let build = build(self.gpu, program);
        let mut loaded = lock(&build.kernels);
        let kernels = match *loaded {
            Some(kernels) => kernels,
            None => {
                let current = self.gpu.enter_beside_captures()?;
                // SAFETY: the cubin is the compiler's, or passed the cache's checksum.
                let load = || unsafe { current.load(cubin, program.kernels()) };
                Traffic::of(self.gpu).loading(load)?.leak()
            }
        };
        *loaded = Some(kernels);
        self.used.push((program, kernels));
        Ok(kernels)
    }
}
