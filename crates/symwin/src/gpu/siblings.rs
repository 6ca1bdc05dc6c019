//! Siblings are ranks that are threads of one process on one GPU. This ends the two deadlocks of
//! theirs that nothing can prevent.
//!
//! A thread that loads a kernel, frees memory, or makes a stream or a graph may wait for the GPU, and hold up
//! every launch. If a kernel waits for a sibling that has still to launch its own, none of the three can go on.
//!
//! And the driver may give two streams one hardware queue. Whatever follows a waiting kernel on its stream
//! then holds up the other stream, with the kernel that it waits for.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use symwin_hal::gpu::{Gpu, Vendor};
use symwin_hal::settings;

use super::context::GpuContext;
use super::standby::PATIENCE;
use super::status::KernelStatus;
use crate::base::Error;

/// The driver does not tell which streams share a queue, and a stream may also be busy. So a call must
/// have been stuck for longer than kernels run.
const QUEUE_PATIENCE: Duration = Duration::from_secs(10);
/// The most hardware queues of a process.
const MOST_QUEUES: usize = 32;

/// Finds out what holds up a rank's siblings, by a thread that makes a launch.
pub(super) struct DriverProbe {
    gpu: &'static Gpu,
    under_way_since: Mutex<Option<Instant>>,
    /// Since when all that the rank waits for have had work in their streams.
    queued_since: Mutex<Option<Instant>>,
}

impl DriverProbe {
    pub fn new(gpu: &'static Gpu) -> Self {
        Self { gpu, under_way_since: Mutex::new(None), queued_since: Mutex::new(None) }
    }
}

/// One look at all `ranks` of a GPU, for the watcher.
pub(super) fn review_siblings(ranks: &[Arc<KernelStatus>]) {
    for rank in ranks {
        if rank.waited() < PATIENCE {
            *rank.driver_probe.queued_since.lock() = None;
            continue;
        }
        let (mut siblings, strangers): (Vec<_>, Vec<_>) =
            ranks.iter().cloned().partition(|other| other.group.id == rank.group.id);
        siblings.retain(|other| !Arc::ptr_eq(other, rank));
        if siblings.is_empty() {
            continue;
        }
        // A sibling's stream may rightly be behind another communicator's call.
        let is_alone = strangers.iter().all(|other| other.waited().is_zero());
        let mut since = rank.driver_probe.under_way_since.lock();
        let is_held = match since.map(|since| since.elapsed()) {
            Some(held) if held < PATIENCE => continue,
            under_way => under_way.is_some(),
        };
        rank.aside(move |rank| {
            judge_queues(rank, if is_alone { &siblings } else { &[] });
            if is_held { judge(rank, &siblings) } else { probe(rank) }
        });
        *since = Some(Instant::now());
    }
}

fn probe(rank: &KernelStatus) {
    let DriverProbe { gpu, under_way_since, .. } = &rank.driver_probe;
    if let Err(error) = GpuContext::of(gpu).launch_nothing() {
        symwin_hal::log!(DEBUG, "while probing the driver: {error}");
    }
    *under_way_since.lock() = None;
}

/// Fails a collective that has long missed only `siblings` whose calls are queued and do not begin.
fn judge_queues(rank: &KernelStatus, siblings: &[Arc<KernelStatus>]) {
    let DriverProbe { gpu, queued_since, .. } = &rank.driver_probe;
    let Ok(current) = gpu.enter_beside_captures() else { return };
    let is_queued = |&awaited: &usize| {
        let sibling = siblings.iter().find(|sibling| sibling.group.own_rank() == awaited);
        sibling
            .is_some_and(|it| it.waited().is_zero() && it.timeline.is_idle(&current) == Ok(false))
    };
    let variable = match gpu.properties.architecture.vendor() {
        Vendor::Cuda => "CUDA_DEVICE_MAX_CONNECTIONS",
        Vendor::Hip => "GPU_MAX_HW_QUEUES",
    };
    let queues = settings::text(variable).and_then(|text| text.trim().parse().ok());
    let awaited = rank.awaited();
    let is_stuck =
        queues < Some(MOST_QUEUES) && rank.waits_in_a_call() && awaited.iter().all(is_queued);
    let mut since = queued_since.lock();
    *since = is_stuck.then(|| since.unwrap_or_else(Instant::now));
    if let Some(first) = awaited.first()
        && since.take_if(|since| since.elapsed() >= QUEUE_PATIENCE).is_some()
    {
        drop(since);
        rank.group.fail(Error::InvalidUsage(format!(
            "rank {} waits on the GPU for rank {first}, which shares its process, and whose call has \
             been queued for {QUEUE_PATIENCE:?} without starting: the driver has probably given their \
             streams one hardware queue. Set {variable}={MOST_QUEUES}, which also lets a stream be busy \
             for longer, or make each rank a process",
            rank.group.own_rank(),
        )));
    }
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
             a thread is loading a kernel, freeing memory, or making a stream or a graph, and the driver \
             holds up all launches until the GPU is idle. Set CUDA_MODULE_LOADING=EAGER, and free no GPU \
             memory and make no stream or graph while calls are in flight, or make each rank a process",
            rank.group.own_rank(),
            sibling.group.own_rank(),
        )));
    }
}
