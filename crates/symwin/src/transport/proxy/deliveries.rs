//! The threads that launch kernels for the proxy, since the driver may hold up whoever does.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use symwin_kernels::KernelName;

use super::rings::SideKernel;
use crate::base::{Result, spawn};
use crate::control::LocalGroup;
use crate::gpu::{GpuContext, GpuRank, PATIENCE};

/// The pause between two kernels in the standby context.
const STANDBY_PAUSE: Duration = Duration::from_millis(1);

/// Dropping it ends the threads.
pub(super) struct DeliveryLauncher {
    primary: SyncSender<()>,
    standby: SyncSender<()>,
}

struct Shared {
    context: &'static GpuContext,
    kernel: SideKernel,
    /// Whether the first thread is in the driver.
    is_launching: AtomicBool,
}

impl DeliveryLauncher {
    pub fn start(
        gpu_rank: &mut GpuRank,
        group: &Arc<LocalGroup>,
    ) -> Result<(Self, [JoinHandle<()>; 2])> {
        let (context, kernel) = (gpu_rank.context, SideKernel::new(gpu_rank, KernelName::Deliver)?);
        let shared = Arc::new(Shared { context, kernel, is_launching: false.into() });
        let start = |name, serve: fn(&Shared) -> Result<()>| {
            let ((bell, calls), shared, group) =
                (mpsc::sync_channel(0), shared.clone(), group.clone());
            let thread = spawn(name, move || {
                if let Err(error) = calls.iter().try_for_each(|()| serve(&shared)) {
                    group.fail(error);
                }
            });
            thread.map(|thread| (bell, thread))
        };
        let (primary, first) = start("deliver", Shared::deliver)?;
        let (standby, second) = start("standby", Shared::stand_in)?;
        Ok((Self { primary, standby }, [first, second]))
    }

    /// Asks for a kernel, for deliveries that have `waited` so long. Tells whether one was launched.
    pub fn call(&self, waited: Duration) -> bool {
        self.primary.try_send(()).is_ok() || waited >= PATIENCE && self.standby.try_send(()).is_ok()
    }
}

impl Shared {
    fn deliver(&self) -> Result<()> {
        self.is_launching.store(true, Relaxed);
        let ran = self.kernel.run();
        self.is_launching.store(false, Relaxed);
        ran
    }

    /// Delivers from the standby context for as long as the first thread is held up.
    fn stand_in(&self) -> Result<()> {
        let standby = self.context.standby().inspect_err(|error| {
            symwin_hal::log!(
                WARN,
                "puts and gets from other hosts wait while the driver loads a kernel or frees memory, \
                 and no second context can serve them ({error})"
            );
        });
        while self.is_launching.load(Relaxed) {
            standby.iter().try_for_each(|standby| self.kernel.run_in(standby))?;
            thread::sleep(STANDBY_PAUSE);
        }
        Ok(())
    }
}
