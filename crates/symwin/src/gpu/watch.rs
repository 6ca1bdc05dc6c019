//! The host's end of `symwin/watch.cuh`: the time limit of waits in users' kernels, and their reports.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};

use symwin_hal::gpu::Pinned;
use symwin_kernels::device::{self, Peer, Report};

use super::memory::Allocator;
use super::monitor::relayed_fault;
use super::rings::Rings;
use super::traffic::Deferred;
use crate::blame::Ranks;
use crate::bootstrap::Bootstrap;
use crate::device_comm::refuse;
use crate::handle::Anchor;
use crate::job::{Job, Patience, Subject, WARN_AFTER};
use crate::{Error, Result, lock};

/// Dropping it ends the waits of every kernel, now and later.
pub(super) struct Watch {
    pub anchor: Arc<Anchor>,
    /// The host's address of the pinned memory, which the anchor keeps.
    host: usize,
    /// On several hosts, from the first window on. The anchor keeps them too.
    rings: Arc<OnceLock<Arc<Rings>>>,
    origin: symwin_hal::fork::Origin,
}

impl Watch {
    /// Collective. Signals use atomics only if every rank `has_atomics`.
    pub fn new(
        allocator: &Allocator<'_>,
        bootstrap: &Bootstrap,
        has_atomics: Result<bool>,
        patience: &mut Patience<'_>,
    ) -> Result<Self> {
        let Allocator { gpu, job, .. } = *allocator;
        let all = bootstrap.all_gather(has_atomics.map(|has| (has, vec![])), patience)??;
        let atomics = all.iter().all(|(has, _)| *has);
        let lock_bytes = (1 + job.whole_size()) * size_of::<u64>();
        let locks = (!atomics).then(|| allocator.symmetric(bootstrap, lock_bytes, patience)?);
        let (locks, current) = (locks.transpose()?, gpu.enter_beside_captures()?);
        let pinned = Pinned::new(
            &current,
            size_of::<device::Watch>() + job.whole_size() * size_of::<Peer>(),
        )?;
        let (host, address) = (pinned.host().expose_provenance(), pinned.address(&current)?);
        let (base, stride) = locks.as_ref().map_or((0, 0), |locks| (locks.base, locks.stride));
        let rings = Arc::new(OnceLock::new());
        let owner = Arc::new((Deferred::new(gpu, pinned), locks, rings.clone()));
        let anchor = Arc::new(Anchor::new(job, address, owner, atomics));
        let watch = Self { anchor, host, rings, origin: job.origin };
        // Kernels know ranks by their numbers in the communicator.
        watch.shared().locks.store(base.wrapping_sub(job.first * stride) as u64, Relaxed);
        watch.shared().lock_stride.store(stride as u64, Relaxed);
        watch.shared().warning_ns.store(WARN_AFTER.as_nanos() as u64, Relaxed);
        watch.shared().patience_ns.store(job.limits.timeout_ns(), Release);
        Ok(watch)
    }

    #[inline]
    fn shared(&self) -> &device::Watch {
        // SAFETY: the anchor keeps the memory, and a watch is all atomics.
        unsafe { &*std::ptr::with_exposed_provenance(self.host) }
    }

    /// One for each rank of the communicator.
    fn peers(&self) -> &[Peer] {
        let first = std::ptr::with_exposed_provenance(self.host + size_of::<device::Watch>());
        // SAFETY: as above, and one for each rank follows the watch.
        unsafe { std::slice::from_raw_parts(first, self.anchor.size()) }
    }

    /// Tells kernels the `addresses` of the rings and of their desk.
    pub fn attach(&self, rings: &Arc<Rings>, addresses: [u64; 2]) {
        self.rings.get_or_init(|| rings.clone());
        self.shared().proxy.iter().zip(addresses).for_each(|(word, at)| word.store(at, Release));
    }

    pub fn set_alarm(&self, address: u64) {
        self.shared().alarm.store(address, Release);
    }

    /// Fails if a kernel of this rank has given up.
    #[inline]
    pub fn collect_fault(&self, job: &Job) -> Result<()> {
        match self.shared().fault.fault.load(Acquire) {
            0 => Ok(()),
            fault => Err(job.check().err().unwrap_or_else(|| self.explain(job, fault))),
        }
    }

    /// The wait that a report is about, and the ranks that it has missed.
    fn read(&self, fault: u64, report: &Report) -> Option<(Subject, Vec<usize>)> {
        let (first, second) = (report.first.load(Relaxed), report.second.load(Relaxed));
        match fault {
            device::LATE_SIGNAL => Some((Subject::Signal(first, second), Vec::new())),
            device::LATE_BARRIER => Some((Subject::KernelBarrier(first), self.awaited())),
            device::LATE_LOCK => Some((Subject::Add(first), Vec::new())),
            device::LATE_PROXY => {
                self.rings.get().map(|rings| (Subject::ACCESS, lock(&rings.awaited).clone()))
            }
            _ => None,
        }
    }

    fn awaited(&self) -> Vec<usize> {
        let peers = self.peers().iter().enumerate();
        peers.filter(|(_, peer)| peer.awaited.load(Relaxed) != 0).map(|(rank, _)| rank).collect()
    }

    #[cold]
    fn explain(&self, job: &Job, fault: u64) -> Error {
        let report = &self.shared().fault;
        if let Some((subject, missing)) = self.read(fault, report) {
            return job.fail(subject.timeout_for(Some(job), missing, job.limits.timeout()));
        }
        if fault != device::STOPPED {
            return refuse(job, fault, [&report.first, &report.second].map(|v| v.load(Relaxed)));
        }
        let (gone, mut lost) = (gone_anywhere(job), self.awaited());
        lost.retain(|rank| gone.contains(rank));
        lost.extend(job.named(job.lost_to_signals()));
        lost.extend(job.world.iter().flat_map(|world| world.lost_to_signals()));
        lost.sort_unstable();
        lost.dedup();
        match lost.is_empty() {
            true => relayed_fault(job, Subject::KernelWait, Ranks(0), false),
            false => job.fail(Subject::KernelWait.lost_ranks(job, lost)),
        }
    }

    /// Tells kernels whether to go on, and warns of one that has waited long.
    pub fn exchange_news(&self, job: &Job, failed: bool) {
        let (shared, gone) = (self.shared(), gone_anywhere(job));
        let some_died = job.world.as_ref().is_some_and(|world| !world.dead().is_empty());
        let hopeless = failed || some_died || !job.lost_to_signals().is_empty();
        shared.patience_ns.store(if hopeless { 0 } else { job.limits.timeout_ns() }, Release);
        gone.into_iter().for_each(|rank| self.peers()[rank].gone.store(1, Release));
        // Once all others have left no signal can come, but a put to them must still get its turn.
        if job.world.as_ref().is_some_and(|world| !world.lost_to_signals().is_empty()) {
            self.peers()[self.anchor.rank()].gone.store(1, Release);
        }
        // A swap could undo a kernel's store, since the link may have no atomics.
        let fault = shared.stall.fault.load(Acquire);
        if let Some((subject, missing)) = self.read(fault, &shared.stall).filter(|_| !failed) {
            shared.stall.fault.store(0, Relaxed);
            subject.warn_of(Some(job), missing, WARN_AFTER);
        }
    }
}

fn gone_anywhere(job: &Job) -> Vec<usize> {
    let mut gone = job.named(job.gone());
    gone.extend(job.world.iter().flat_map(|world| world.gone()));
    gone
}

impl Drop for Watch {
    fn drop(&mut self) {
        if !self.origin.forked() {
            self.set_alarm(0);
            self.shared().patience_ns.store(0, Release);
        }
    }
}
