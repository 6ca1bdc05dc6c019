//! How a rank gets a kernel that may not be loaded yet, with no deadlock through the driver.

use std::sync::Arc;
use std::time::{Duration, Instant};

use symwin_hal::gpu::{Current, Kernel};
use symwin_kernels::abi::Launch;
use symwin_kernels::{KernelName, Program};

use super::context::{GpuContext, Traffic};
use super::modules::{Module, PlacedKernel};
use super::queue::await_gpu;
use super::rank::GpuRank;
use super::standby::{PATIENCE, Standby};
use crate::base::Result;

/// How long a load among siblings waits for the calls of other communicators to end.
const COURTESY: Duration = Duration::from_secs(5);

impl GpuRank {
    /// A kernel of a program, which is loaded on first use. `call` is the collective that needs it.
    #[inline]
    pub fn kernel(
        &mut self,
        current: &Current,
        (program, name): (Program, KernelName),
        call: Option<&Launch>,
    ) -> Result<Kernel> {
        self.module(current, program, call).map(|module| module.kernel(name))
    }

    /// The same for one launch, which is made at once. A load would wait for every kernel in flight,
    /// and one of those may be waiting for a peer that needs this call first. Then the standby context
    /// takes the launch, and a later call tries again.
    #[inline]
    pub fn kernel_to_launch(
        &mut self,
        current: &Current,
        (program, name): (Program, KernelName),
        call: Option<&Launch>,
    ) -> Result<PlacedKernel> {
        if let Some(module) = self.used(program) {
            return Ok(module.kernel(name).into());
        }
        if self.would_wait_for_a_peer(current, program)? {
            let in_standby = |standby: Arc<Standby>| {
                let kernel = standby.module(program)?.kernel(name);
                Ok(PlacedKernel { kernel, standby: Some(standby) })
            };
            match self.context.standby().and_then(in_standby) {
                Ok(kernel) => return Ok(kernel),
                Err(error) => symwin_hal::log!(
                    WARN,
                    "the kernel {name} cannot be loaded while another waits for a peer, and no second \
                     context can take it ({error}); if the peer needs this call first, make one of \
                     its kind earlier"
                ),
            }
        }
        self.kernel(current, (program, name), call).map(Into::into)
    }

    /// Waits until the GPU has run this process's calls, or one of them has waited long.
    #[cold]
    fn would_wait_for_a_peer(&self, current: &Current, program: Program) -> Result<bool> {
        let GpuContext { modules, watcher, .. } = self.context;
        modules.compile(program)?;
        // Siblings have a way of their own, in `load`.
        if modules.is_loaded(program)
            || self.queue.has_siblings()
            || current.capture_id(self.queue.stream())?.is_some()
        {
            return Ok(false);
        }
        let mut is_stalled = false;
        await_gpu(self.group(), || {
            let is_quiet = self.context.quiet(None)?.is_some();
            is_stalled = !is_quiet && watcher.longest_wait() >= PATIENCE;
            Ok(is_quiet || is_stalled)
        })?;
        Ok(is_stalled)
    }

    #[inline]
    fn used(&self, program: Program) -> Option<Module> {
        self.modules.iter().rev().find(|(used, _)| *used == program).map(|&(_, module)| module)
    }

    #[inline]
    pub fn module(
        &mut self,
        current: &Current,
        program: Program,
        call: Option<&Launch>,
    ) -> Result<Module> {
        if let Some(module) = self.used(program) {
            return Ok(module);
        }
        self.load(current, program, call).inspect(|&module| self.modules.push((program, module)))
    }

    /// Loading may wait for the GPU to go idle, and holds up this process's other launches
    /// meanwhile. So where other ranks share the process, wait for a moment when it is idle. A
    /// rank that spins on this one cannot be in the same call, or the kernel would be loaded; the
    /// announcement tells it so, and it ends.
    #[cold]
    fn load(
        &mut self,
        current: &Current,
        program: Program,
        call: Option<&Launch>,
    ) -> Result<Module> {
        let modules = &self.context.modules;
        modules.compile(program)?;
        if modules.is_loaded(program) {
            return modules.load(program);
        }
        let is_eager = current.capture_id(self.queue.stream())?.is_none();
        // The driver might also hold up the thread that has to abort a stuck kernel of NCCL.
        if is_eager && self.group().membership.is_some() {
            self.await_calls()?;
        }
        if !self.queue.has_siblings() {
            return modules.load(program);
        }
        if let Some(call) = call.filter(|_| is_eager) {
            let announce = modules.load(Program::Barrier)?.kernel(KernelName::Announce);
            let shape = (1, self.topology.lanes as u32);
            // SAFETY: this kernel takes a `Launch`, and touches only the scratch.
            self.queue.enqueue(current, Traffic::Calls, |stream| unsafe {
                current.launch(announce, shape, call, stream)
            })?;
        }
        let (mut quiet, since) = (None, Instant::now());
        await_gpu(self.group(), || {
            // Other communicators may be busy for ever, or waiting for this very call.
            let only = Some(self.group()).filter(|_| since.elapsed() >= COURTESY);
            quiet = self.context.quiet(only)?;
            Ok(quiet.is_some() || modules.is_loaded(program))
        })?;
        modules.load(program)
    }
}
