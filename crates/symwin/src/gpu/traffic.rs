//! The collectives that this process has in flight on a GPU.
//!
//! Freeing memory and loading kernels can wait for the whole GPU. If a kernel is spinning for a
//! rank whose thread is doing so, neither ends. So those things are done when no collective is in
//! flight, behind a gate that keeps new ones from starting.

use std::any::Any;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, Weak};

use symwin_hal::fork::Origin;
use symwin_hal::gpu::{Current, Event, Gpu};

use crate::job::{Job, JobId};
use crate::{Result, lock};

/// One rank's flow of calls.
pub(super) struct Lane {
    pub job: JobId,
    /// Reached when its last call outside a graph has finished.
    pub last_call: Event,
    pub has_captured: AtomicBool,
}

impl Lane {
    pub fn new(current: &Current, job: JobId) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { job, last_call: Event::new(current)?, has_captured: false.into() }))
    }
}

pub(super) struct Traffic {
    gpu: &'static Gpu,
    origin: Origin,
    gate: RwLock<()>,
    lanes: Mutex<Vec<Weak<Lane>>>,
    garbage: Mutex<Vec<Box<dyn Any + Send>>>,
    loads: AtomicUsize,
}

impl Traffic {
    pub fn of(gpu: &'static Gpu) -> &'static Self {
        static ALL: Mutex<BTreeMap<usize, &'static Traffic>> = Mutex::new(BTreeMap::new());
        lock(&ALL).entry(gpu.ordinal).or_insert_with(|| {
            let (gate, lanes, garbage, loads) = Default::default();
            Box::leak(Box::new(Self { gpu, origin: Origin::here(), gate, lanes, garbage, loads }))
        })
    }

    pub fn add(&self, lane: &Arc<Lane>) {
        let mut lanes = lock(&self.lanes);
        lanes.retain(|lane| lane.strong_count() > 0);
        lanes.push(Arc::downgrade(lane));
    }

    /// Whether a rank of `job` has captured a call. Its host then no longer knows a call's number.
    pub fn has_graphs(&self, job: JobId) -> bool {
        let lanes = Vec::from_iter(lock(&self.lanes).iter().filter_map(Weak::upgrade));
        lanes.iter().any(|lane| lane.job == job && lane.has_captured.load(Relaxed))
    }

    /// Hold this from before a launch until its lane's event is recorded.
    #[inline]
    pub fn admit(&self) -> RwLockReadGuard<'_, ()> {
        self.gate.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `load`, which may wait for every kernel that is in flight.
    pub fn loading<T>(&self, load: impl FnOnce() -> T) -> T {
        self.loads.fetch_add(1, Relaxed);
        let loaded = load();
        self.loads.fetch_sub(1, Relaxed);
        loaded
    }

    pub fn is_loading(&self) -> bool {
        self.loads.load(Relaxed) != 0
    }

    /// Closes the gate if nothing is in flight: of `job`, or of any.
    pub fn quiet(&self, job: Option<&Job>) -> Result<Option<RwLockWriteGuard<'_, ()>>> {
        let gate = self.gate.write().unwrap_or_else(PoisonError::into_inner);
        let current = self.gpu.enter_beside_captures()?;
        let lanes: Vec<_> = lock(&self.lanes).iter().filter_map(Weak::upgrade).collect();
        for lane in lanes.iter().filter(|lane| job.is_none_or(|job| job.id == lane.job)) {
            if !lane.last_call.is_reached(&current)? {
                return Ok(None);
            }
        }
        Ok(Some(gate))
    }

    /// Frees what has been dropped, once the caller's own kernels, which may still use it, have
    /// run. If a collective is in flight it does nothing, and a later call will.
    pub fn collect_garbage(&self) {
        if lock(&self.garbage).is_empty() {
            return;
        }
        let Ok(Some(_gate)) = self.quiet(None) else { return };
        let garbage = std::mem::take(&mut *lock(&self.garbage));
        if let Err(error) =
            self.gpu.enter_beside_captures().and_then(|current| current.synchronize())
        {
            symwin_hal::log!(DEBUG, "GPU memory is not freed yet: {error}");
            lock(&self.garbage).extend(garbage);
        }
    }
}

/// GPU memory that is freed some time after it is dropped, when that is safe: at the next window,
/// communicator or close, or at once if no communicator is left.
pub(super) struct Deferred<T: Any + Send> {
    memory: ManuallyDrop<T>,
    traffic: &'static Traffic,
}

impl<T: Any + Send> Deferred<T> {
    pub fn new(gpu: &'static Gpu, memory: T) -> Self {
        Self { memory: ManuallyDrop::new(memory), traffic: Traffic::of(gpu) }
    }
}

impl<T: Any + Send> std::ops::Deref for Deferred<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.memory
    }
}

impl<T: Any + Send> Drop for Deferred<T> {
    fn drop(&mut self) {
        if self.traffic.origin.forked() {
            return;
        }
        // SAFETY: the field is not used again.
        lock(&self.traffic.garbage).push(Box::new(unsafe { ManuallyDrop::take(&mut self.memory) }));
        if lock(&self.traffic.lanes).iter().all(|lane| lane.strong_count() == 0) {
            self.traffic.collect_garbage();
        }
    }
}
