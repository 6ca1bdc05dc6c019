//! What the communicators of one process share on one GPU.
//!
//! Freeing memory and loading kernels can wait for the whole GPU. If a kernel is spinning for a
//! rank whose thread is doing so, neither ends. So those things are done when no collective is in
//! flight, under a lock that keeps new ones from starting.

use std::any::Any;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};
use symwin_hal::fork::Origin;
use symwin_hal::gpu::{Allocation, Current, Driver, Event, Gpu, OwnedStream};

use super::ipc::IpcLease;
use super::modules::Modules;
use super::standby::StandbySlot;
use super::watcher::Watcher;
use crate::base::{Result, Stream};
use crate::control::{CommId, LauncherRank, LocalGroup};
use crate::memory::Symmetric;

/// Whether the program's own kernels never use symwin's memory.
static IS_MEMORY_PRIVATE: AtomicBool = AtomicBool::new(false);

const WORD: usize = size_of::<u64>();

/// Which calls of a rank a kernel takes its turn among.
#[derive(Clone, Copy)]
pub(crate) enum Traffic {
    /// All but messages, and those too unless `order_messages` is off.
    Calls,
    Messages,
}

/// Where one rank's kernels end.
pub(crate) struct Timeline {
    pub comm: CommId,
    /// For each [`Traffic`]: reached when its last call has finished, or the last replay of a graph
    /// with its calls.
    last_calls: [Event; 2],
    are_messages_apart: bool,
    pub has_captured: AtomicBool,
    /// The calls that another thread has still to launch.
    pub unlaunched: AtomicUsize,
    /// Among siblings, the number of the last collective that it has come to.
    pub entered: AtomicU64,
}

impl Timeline {
    pub fn new(current: &Current, comm: CommId, are_messages_apart: bool) -> Result<Arc<Self>> {
        let last_calls = [Event::new(current)?, Event::new(current)?];
        let (has_captured, entered, unlaunched) = Default::default();
        Ok(Arc::new(Self {
            comm,
            last_calls,
            are_messages_apart,
            has_captured,
            entered,
            unlaunched,
        }))
    }

    /// What `traffic` counts as here.
    #[inline]
    pub fn order_of(&self, traffic: Traffic) -> Traffic {
        if self.are_messages_apart { traffic } else { Traffic::Calls }
    }

    #[inline]
    pub fn last_call(&self, traffic: Traffic) -> &Event {
        &self.last_calls[self.order_of(traffic) as usize]
    }

    pub fn is_idle(&self, current: &Current) -> Result<bool> {
        let [calls, messages] = &self.last_calls;
        Ok(self.unlaunched.load(Acquire) == 0
            && calls.is_reached(current)?
            && (!self.are_messages_apart || messages.is_reached(current)?))
    }
}

pub(crate) struct GpuContext {
    pub gpu: &'static Gpu,
    pub modules: Modules,
    pub watcher: Watcher,
    pub(super) standby_slot: StandbySlot,
    /// The count of SMs that gates have taken, on the GPU, and a spare word.
    sms_in_use: OnceLock<Symmetric>,
    processes: AtomicUsize,
    /// For short work that the host waits for, such as zeroing new memory.
    stream: OnceLock<OwnedStream>,
    origin: Origin,
    launches: RwLock<()>,
    timelines: Mutex<Vec<Weak<Timeline>>>,
    garbage: Mutex<Vec<Box<dyn Any + Send>>>,
    /// Mappings of peers' memory that no kernel uses any more, with their sizes.
    retired: Mutex<Vec<(IpcLease, usize)>>,
}

impl GpuContext {
    pub fn of(gpu: &'static Gpu) -> &'static Self {
        static ALL: Mutex<BTreeMap<usize, &'static GpuContext>> = Mutex::new(BTreeMap::new());
        ALL.lock().entry(gpu.ordinal).or_insert_with(|| {
            let (watcher, sms_in_use, stream, launches, timelines, garbage) = Default::default();
            let (modules, origin) = (Modules::new(gpu), Origin::here());
            Box::leak(Box::new(Self {
                gpu,
                modules,
                watcher,
                standby_slot: StandbySlot::default(),
                sms_in_use,
                processes: AtomicUsize::new(1),
                stream,
                origin,
                launches,
                timelines,
                garbage,
                retired: Mutex::default(),
            }))
        })
    }

    /// Notes that so many processes have been seen on this GPU.
    pub fn share_with(&self, processes: usize) {
        self.processes.fetch_max(processes, Relaxed);
    }

    /// The SMs that this process may fill. Under MPS the other processes on the GPU need theirs too,
    /// also in calls with others. They are known from the launcher, or from a communicator with them.
    pub fn sm_budget(&self) -> Result<usize> {
        let launched = LauncherRank::from_env().map_or(1, |place| place.size);
        let processes = match self.gpu.properties.mps {
            Some(true) => (launched.div_ceil(Driver::get()?.device_count()?.max(1)))
                .max(self.processes.load(Relaxed)),
            _ => 1,
        };
        Ok((self.gpu.properties.sms / processes.max(1)).max(1))
    }

    /// Where gates count the SMs that they have taken of that budget.
    pub fn sms_in_use(&self) -> Result<u64> {
        let count = match self.sms_in_use.get() {
            Some(count) => count,
            None => self.allocate(2 * WORD).map(|new| self.sms_in_use.get_or_init(|| new))?,
        };
        Ok(count.base as u64)
    }

    /// The stream for short work that the host waits for.
    pub fn stream(&self, current: &Current) -> Result<Stream> {
        match self.stream.get() {
            Some(stream) => Ok(stream.get()),
            None => OwnedStream::new(current).map(|new| self.stream.get_or_init(|| new).get()),
        }
    }

    /// Queues a copy that nothing reads. It returns once the driver takes launches.
    pub(super) fn launch_nothing(&self) -> Result<()> {
        let (current, count) = (&self.gpu.enter_beside_captures()?, self.sms_in_use()?);
        // SAFETY: the count and the spare word after it last as long as the process.
        unsafe { current.copy(count, count + WORD as u64, WORD, self.stream(current)?) }
    }

    /// The same, unless the last copy has not run. `last` follows that.
    pub fn probe(&self, last: &Event) -> Result<()> {
        let current = &self.gpu.enter_beside_captures()?;
        if last.is_reached(current)? {
            self.launch_nothing()?;
            last.record(current, self.stream(current)?)?;
        }
        Ok(())
    }

    /// Fills new memory with `prefix` and then zeros, and waits for that.
    ///
    /// # Safety
    /// `bytes` from `address` are mapped and unused, and `prefix` is no longer.
    pub unsafe fn initialize(&self, address: u64, bytes: usize, prefix: &[u8]) -> Result<()> {
        let current = &self.gpu.enter_beside_captures()?;
        let stream = self.stream(current)?;
        // SAFETY: the caller vouches for the memory, and the work is waited for.
        unsafe {
            current.zero(address, bytes, stream)?;
            if !prefix.is_empty() {
                current.copy(prefix.as_ptr() as u64, address, prefix.len(), stream)?;
            }
        }
        current.drain(stream)
    }

    /// Zeroed memory of this rank alone. It frees nothing, since a wait for the whole GPU would end
    /// any capture.
    pub fn allocate(&self, bytes: usize) -> Result<Symmetric> {
        let memory = Allocation::new(&self.gpu.enter_beside_captures()?, bytes)?;
        // SAFETY: the memory has just been allocated.
        unsafe { self.initialize(memory.address(), bytes, &[]) }?;
        let base = memory.address() as usize;
        Ok(Symmetric { base, stride: bytes, mapping: Box::new(Deferred::new(self.gpu, memory)) })
    }

    pub fn add(&self, timeline: &Arc<Timeline>) {
        let mut timelines = self.timelines.lock();
        timelines.retain(|timeline| timeline.strong_count() > 0);
        timelines.push(Arc::downgrade(timeline));
    }

    /// Whether `holds` for some rank of `comm`.
    pub fn any_rank(&self, comm: CommId, holds: impl Fn(&Timeline) -> bool) -> bool {
        let timelines = Vec::from_iter(self.timelines.lock().iter().filter_map(Weak::upgrade));
        timelines.iter().any(|timeline| timeline.comm == comm && holds(timeline))
    }

    /// Hold this from before a launch until its timeline's event is recorded.
    #[inline]
    pub fn admit(&self) -> RwLockReadGuard<'_, ()> {
        self.launches.read()
    }

    /// Stops launches if nothing is in flight: of `group`, or of any.
    pub fn quiet(&self, group: Option<&LocalGroup>) -> Result<Option<RwLockWriteGuard<'_, ()>>> {
        self.if_idle(self.launches.write(), group)
    }

    /// The same for a thread of symwin's, which must not keep launches waiting behind one that is blocked.
    pub fn quiet_now(&self) -> Result<Option<RwLockWriteGuard<'_, ()>>> {
        self.launches.try_write().map_or(Ok(None), |stopped| self.if_idle(stopped, None))
    }

    fn if_idle<T>(&self, stopped: T, group: Option<&LocalGroup>) -> Result<Option<T>> {
        let current = self.gpu.enter_beside_captures()?;
        let timelines: Vec<_> = self.timelines.lock().iter().filter_map(Weak::upgrade).collect();
        for timeline in
            timelines.iter().filter(|timeline| group.is_none_or(|group| group.id == timeline.comm))
        {
            if !timeline.is_idle(&current)? {
                return Ok(None);
            }
        }
        Ok(Some(stopped))
    }

    pub fn assume_private_memory() {
        IS_MEMORY_PRIVATE.store(true, Relaxed);
    }

    /// The limit on what a communicator offers its peers unasked, and on what this process keeps retired.
    /// Either can keep memory from being freed.
    pub(super) fn most_unasked_bytes(&self) -> usize {
        self.gpu.properties.memory_bytes / 32
    }

    pub(super) fn retire(&self, mapping: IpcLease, bytes: usize) {
        self.retired.lock().push((mapping, bytes));
    }

    /// Whether a further mapping of `bytes` could be retired within the limit.
    pub(super) fn could_retire(&self, bytes: usize) -> bool {
        let held: usize = self.retired.lock().iter().map(|(_, bytes)| bytes).sum();
        held + bytes <= self.most_unasked_bytes()
    }

    /// It may wait for the whole GPU, but ends no capture. If a collective is in flight it does nothing.
    pub(super) fn unmap_retired(&self) -> Result<()> {
        if !self.retired.lock().is_empty()
            && let Some(_stopped) = self.quiet_now()?
        {
            let retired = std::mem::take(&mut *self.retired.lock());
            drop(retired);
        }
        Ok(())
    }

    /// Frees what has been dropped, once the caller's own kernels, which may still use it, have
    /// run. If a collective is in flight it does nothing, and a later call will.
    pub fn collect_garbage(&self) {
        let _ = self.unmap_retired();
        if self.garbage.lock().is_empty() {
            return;
        }
        let Ok(Some(_stopped)) = self.quiet(None) else { return };
        let garbage = std::mem::take(&mut *self.garbage.lock());
        if !IS_MEMORY_PRIVATE.load(Relaxed)
            && let Err(error) =
                self.gpu.enter_beside_captures().and_then(|current| current.synchronize())
        {
            symwin_hal::log!(DEBUG, "GPU memory is not freed yet: {error}");
            self.garbage.lock().extend(garbage);
        }
    }
}

/// GPU memory that is freed some time after it is dropped, when that is safe: at the next window,
/// communicator or close, or at once if no communicator is left.
pub(crate) struct Deferred<T: Any + Send> {
    memory: ManuallyDrop<T>,
    context: &'static GpuContext,
}

impl<T: Any + Send> Deferred<T> {
    pub fn new(gpu: &'static Gpu, memory: T) -> Self {
        Self { memory: ManuallyDrop::new(memory), context: GpuContext::of(gpu) }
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
        if self.context.origin.forked() {
            return;
        }
        // SAFETY: the field is not used again.
        self.context.garbage.lock().push(Box::new(unsafe { ManuallyDrop::take(&mut self.memory) }));
        if self.context.timelines.lock().iter().all(|timeline| timeline.strong_count() == 0) {
            self.context.collect_garbage();
        }
    }
}
