//! Siblings are ranks that are threads of one process on one GPU. This ends the one deadlock of
//! theirs that nothing can prevent.
//!
//! A thread that loads a kernel or frees memory waits for the GPU, and holds up every launch meanwhile.
//! If a kernel waits for a sibling that has still to launch its own, none of the three can go on.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use symwin_hal::gpu::Gpu;

use super::context::GpuContext;
use super::standby::PATIENCE;
use super::status::KernelStatus;
use crate::base::Error;

/// Finds out whether the driver takes launches, by a thread that makes one.
pub(super) struct DriverProbe {
    gpu: &'static Gpu,
    under_way_since: Mutex<Option<Instant>>,
}

impl DriverProbe {
    pub fn new(gpu: &'static Gpu) -> Self {
        Self { gpu, under_way_since: Mutex::new(None) }
    }
}

/// One look at all `ranks` of a GPU, for the watcher.
pub(super) fn review_siblings(ranks: &[Arc<KernelStatus>]) {
    for rank in ranks.iter().filter(|rank| rank.waited() >= PATIENCE) {
        let is_sibling = |other: &&Arc<KernelStatus>| {
            other.group.id == rank.group.id && !Arc::ptr_eq(other, rank)
        };
        let awaited = Vec::from_iter(ranks.iter().filter(is_sibling).cloned());
        if awaited.is_empty() {
            continue;
        }
        let mut since = rank.driver_probe.under_way_since.lock();
        match since.map(|since| since.elapsed()) {
            None => rank.aside(probe),
            Some(held) if held >= PATIENCE => rank.aside(move |rank| judge(rank, &awaited)),
            Some(_) => continue,
        }
        *since = Some(Instant::now());
    }
}

fn probe(rank: &KernelStatus) {
    let DriverProbe { gpu, under_way_since } = &rank.driver_probe;
    if let Err(error) = GpuContext::of(gpu).launch_nothing() {
        symwin_hal::log!(DEBUG, "while probing the driver: {error}");
    }
    *under_way_since.lock() = None;
}

/// The driver is held. That is a deadlock if the kernel misses a sibling that has none in flight. A
/// wait is still known for a moment after its end, so that must hold at two looks.
fn judge(rank: &KernelStatus, siblings: &[Arc<KernelStatus>]) {
    let Ok(current) = rank.driver_probe.gpu.enter_beside_captures() else { return };
    let is_locked_out = |sibling: &KernelStatus| {
        sibling.timeline.is_idle(&current) == Ok(true)
            && rank.awaited().contains(&sibling.group.own_rank())
            && rank.driver_probe.under_way_since.lock().is_some()
    };
    let Some(sibling) = siblings.iter().find(|sibling| is_locked_out(sibling)) else { return };
    std::thread::sleep(PATIENCE);
    if is_locked_out(sibling) {
        rank.group.fail(Error::InvalidUsage(format!(
            "rank {} waits on the GPU for rank {}, which shares its process and can launch nothing: \
             a thread is loading a kernel or freeing memory, and the driver holds up all launches until \
             the GPU is idle. Set CUDA_MODULE_LOADING=EAGER and free no GPU memory while calls are in \
             flight, or make each rank a process",
            rank.group.own_rank(),
            sibling.group.own_rank(),
        )));
    }
}
