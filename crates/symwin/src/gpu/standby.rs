//! The standby context: where kernels run that the primary context would deadlock on.
//!
//! A load or a free waits for every kernel of its context, and holds up all launches meanwhile. With
//! few hardware queues, a launch can also be stuck behind another stream's. If one of those kernels waits
//! for a peer that needs the launch, none ends. A second context shares none of that. It is slow and
//! large, so it is made only once a wait has lasted, and ends at a quiet moment after its last use.

use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use parking_lot::Mutex;
use symwin_hal::gpu::{Current, Event, Gpu, OwnedStream, SecondaryContext};
use symwin_kernels::Program;

use super::context::GpuContext;
use super::modules::{Module, Modules};
use crate::base::{Result, Stream, spawn};

/// How long the primary context must have been held up.
pub(crate) const PATIENCE: Duration = Duration::from_secs(1);
/// How often a thread looks whether a kernel there has run, or whether the context can end.
const LOOK_PERIOD: Duration = Duration::from_millis(100);

/// A GPU's standby context, while it has one.
#[derive(Default)]
pub(super) struct StandbySlot(Mutex<Option<Arc<Standby>>>);

pub(crate) struct Standby {
    primary: &'static Gpu,
    modules: Modules,
    context: SecondaryContext,
}

impl GpuContext {
    pub fn standby(&'static self) -> Result<Arc<Standby>> {
        let mut slot = self.standby_slot.0.lock();
        if let Some(standby) = &*slot {
            return Ok(standby.clone());
        }
        symwin_hal::log!(DEBUG, "{} is held up, so symwin makes a second context on it", self.gpu);
        let _beside_captures = self.gpu.enter_beside_captures()?;
        let context = SecondaryContext::new(self.gpu)?;
        // SAFETY: the modules are kept with the context.
        let modules = Modules::new(unsafe { context.gpu() });
        let standby = Arc::new(Standby { primary: self.gpu, modules, context });
        spawn("standby", || while self.end_standby() == Ok(false) {})?;
        Ok(slot.insert(standby).clone())
    }

    /// Tries that once. The end of a context is a free, which may wait for the whole GPU.
    fn end_standby(&self) -> Result<bool> {
        sleep(LOOK_PERIOD);
        let is_unused = |standby: &mut Arc<Standby>| Arc::strong_count(standby) == 1;
        if !self.standby_slot.0.lock().as_mut().is_some_and(is_unused) {
            return Ok(false);
        }
        let Some(_stopped) = self.quiet(None)? else { return Ok(false) };
        let _beside_captures = self.gpu.enter_beside_captures()?;
        let ended = self.standby_slot.0.lock().take_if(is_unused);
        Ok(ended.is_some())
    }
}

impl Standby {
    /// Its kernels may be launched only in [`run`](Self::run) and [`queue`](Self::queue).
    pub fn module(&self, program: Program) -> Result<Module> {
        self.modules.load(program)
    }

    fn with_stream<T>(&self, work: impl FnOnce(&Current, Stream) -> Result<T>) -> Result<T> {
        // SAFETY: callers keep `self` for as long as anything that they make here.
        let current = &unsafe { self.context.gpu() }.enter_beside_captures()?;
        work(current, OwnedStream::new(current)?.get())
    }

    /// Runs what `launch` queues, and waits for it.
    pub fn run(&self, launch: impl FnOnce(&Current, Stream) -> Result<()>) -> Result<()> {
        self.with_stream(|current, own| launch(current, own).and_then(|()| current.drain(own)))
    }

    /// Runs what `launch` queues as if it were on `stream` of the primary context.
    #[cold]
    pub fn queue(
        self: &Arc<Self>,
        (primary, stream): (&Current, Stream),
        launch: impl FnOnce(&Current, Stream) -> Result<()>,
    ) -> Result<()> {
        let mark = Event::new(primary)?;
        mark.record(primary, stream)?;
        let end = self.with_stream(|current, own| {
            mark.precede(current, own)?;
            launch(current, own)?;
            let end = Event::new(current)?;
            end.record(current, own).map(|()| end)
        })?;
        end.precede(primary, stream)?;
        mark.record(primary, stream)?;
        let kept = self.clone();
        let keep = move || {
            let is_over = || mark.is_reached(&kept.primary.enter_beside_captures()?);
            while is_over() == Ok(false) {
                sleep(LOOK_PERIOD);
            }
            drop(end);
        };
        spawn("standby", keep).map(drop)
    }
}
