//! The status page: pinned memory through which a rank's kernels report faults, and hear of others'.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use symwin_hal::gpu::{Current, Gpu, Pinned};
use symwin_kernels::abi::{self, Report, Status};
use symwin_kernels::device::ALARM_OFFSET;

use super::allocator::Parts;
use super::context::{Deferred, Timeline};
use super::marks::MoreMarks;
use super::registrar::Registrar;
use super::siblings::DriverProbe;
use super::watch::Watch;
use crate::base::{Error, Ranks, Result, spawn};
use crate::control::{Deadline, KernelWait, LocalGroup, REPORT_AFTER, Subject, WARN_AFTER};
use crate::engine::{refusal, warn_of_masked};
use crate::memory::Symmetric;

/// How long a kernel's fault may take to reach the status table through its own rank's watcher, which
/// first asks the other ranks for the cause.
const RELAY_TIME: Duration = Duration::from_secs(10);

/// How much longer than the fault timeout a kernel holds its stream for a host that has stopped.
const HOLD_MARGIN: Duration = Duration::from_secs(60);

/// What must outlive a rank's last kernel.
pub(crate) struct KernelStatus {
    pub group: Arc<LocalGroup>,
    /// Where the host finds the page, and where kernels do.
    page: usize,
    pub address: u64,
    /// Where this rank's fault words are, while the scratch is mapped.
    pub alarm: u64,
    /// Before the scratch, so that no kernel is led to its alarm once that is dropped.
    pub watch: Watch,
    pub scratch: Deferred<Mutex<Parts>>,
    /// The kernels' state, unless that is the start of the scratch.
    _state: Option<Symmetric>,
    pub channels: Symmetric,
    pub more_marks: MoreMarks,
    _pinned: Deferred<Pinned>,
    /// After the memory, so that dropping that never collects garbage by itself.
    pub(super) timeline: Arc<Timeline>,
    reporting: Once,
    /// That of symwin's kernels, and that of the program's.
    waits: Mutex<[KernelWait; 2]>,
    /// How long the rank's oldest message through NCCL has been on the GPU.
    pub network_wait: Arc<Mutex<Duration>>,
    pub(super) looks_while_held: AtomicU32,
    pub(super) driver_probe: DriverProbe,
    pub(super) registrar: Weak<Registrar>,
}

impl KernelStatus {
    pub fn new(
        gpu: &'static Gpu,
        current: &Current,
        group: &Arc<LocalGroup>,
        (scratch, state, channels, watch): (Parts, Option<Symmetric>, Symmetric, Watch),
        timeline: Arc<Timeline>,
    ) -> Result<Self> {
        let pinned = Pinned::new(current, size_of::<Status>())?;
        let (page, address) = (pinned.host().expose_provenance(), pinned.address(current)?);
        let start = state.as_ref().map_or(scratch.part(group.rank), |state| state.base as u64);
        let alarm = start + ALARM_OFFSET as u64;
        watch.set_alarm(alarm);
        let (scratch, _pinned) =
            (Deferred::new(gpu, Mutex::new(scratch)), Deferred::new(gpu, pinned));
        let status = Self {
            group: group.clone(),
            page,
            address,
            alarm,
            watch,
            scratch,
            _state: state,
            channels,
            more_marks: MoreMarks::default(),
            _pinned,
            timeline,
            reporting: Once::new(),
            waits: Mutex::default(),
            network_wait: Arc::default(),
            looks_while_held: AtomicU32::new(0),
            driver_probe: DriverProbe::new(gpu),
            registrar: Weak::new(),
        };
        status.page().warning_ns.store(REPORT_AFTER.as_nanos() as u64, Relaxed);
        status.refresh_hold_time();
        Ok(status)
    }

    #[inline]
    pub fn page(&self) -> &Status {
        // SAFETY: `self` keeps the pinned memory, and a status is all atomics.
        unsafe { &*std::ptr::with_exposed_provenance(self.page) }
    }

    #[inline]
    pub fn refresh_timeout(&self) {
        self.page().timeout_ns.store(self.group.limits.timeout_ns(), Relaxed);
    }

    pub(super) fn refresh_hold_time(&self) {
        let time = self.group.limits.fault_timeout().saturating_add(HOLD_MARGIN);
        self.page().hold_ns.store(time.as_nanos().try_into().unwrap_or(u64::MAX), Relaxed);
    }

    /// Tells kernels that wait to give up, without failing the group if none does.
    pub fn abandon(&self) {
        self.page().stop.store(1, Relaxed);
    }

    /// Fails if a kernel of this rank has.
    #[inline]
    pub fn collect_fault(&self) -> Result<()> {
        self.watch.collect_fault(&self.group)?;
        match self.page().fault.reason.load(Acquire) {
            0 => Ok(()),
            reason => Err(self.explain(reason)),
        }
    }

    /// The number of the first collective that failed, if that is where this rank's fault came.
    pub fn failed_call(&self) -> Option<u64> {
        match (self.page().fault.reason.load(Acquire), read(&self.page().fault).0) {
            (1.., Subject::Call(number, _)) => Some(number),
            _ => None,
        }
    }

    #[cold]
    fn explain(&self, reason: u64) -> Error {
        let (group, status) = (&*self.group, self.page());
        if let Err(known) = group.check() {
            return known;
        }
        let (subject, missing) = read(&status.fault);
        match reason {
            abi::TIMEOUT => {
                let missing = group.comm_ranks(missing);
                group.fail(subject.stall(&group.limits, missing, group.limits.timeout()).timeout())
            }
            abi::REFUSED => {
                group.give_up(refusal(status.refusal.each_ref().map(|word| word.load(Relaxed))))
            }
            abi::OVERLAP => group.give_up(Error::InvalidUsage(format!(
                "{subject} ran at the same time as another call of its communicator; streams and graphs \
                 must be ordered so that its calls run one after another"
            ))),
            abi::DISPUTE => {
                let peer = missing.iter().next().unwrap_or(0);
                group.dispute(
                    peer,
                    status.signatures[peer].load(Relaxed),
                    status.expected[peer].load(Relaxed),
                )
            }
            // The group had no fault when it was told to stop.
            _ if status.stop.load(Relaxed) != 0 => {
                group.fail(Error::Aborted("the communicator was aborted".into()))
            }
            abi::MISMATCH => {
                let signatures =
                    status.signatures[..group.size].iter().map(|word| word.load(Relaxed));
                group.mismatch(status.fault.call.load(Relaxed), signatures)
            }
            _ => relayed_fault(group, subject, missing, reason == abi::PEER_GONE),
        }
    }

    /// Whether a kernel has met a fault that the communicator does not know of yet.
    pub fn has_unreported_fault(&self) -> bool {
        (self.page().fault.reason.load(Acquire) != 0 || self.watch.has_fault())
            && !self.group.status.has_fault()
    }

    /// One round of news in each direction, for the watcher.
    pub fn exchange_news(self: &Arc<Self>) {
        let (page, failed) = (self.page(), self.group.status.has_fault());
        self.refresh_timeout();
        page.gone.store(self.group.gone_anywhere().0, Release);
        let masked = Ranks(page.masked.swap(0, Relaxed));
        if !masked.is_empty() {
            self.aside(move |own| warn_of_masked(own.group.own_rank(), masked));
        }
        if self.has_unreported_fault() {
            self.reporting.call_once(|| self.aside(|own| drop(own.collect_fault())));
        }
        let stalls = [self.take_stall(), self.watch.exchange_news(&self.group, failed)];
        for (wait, stall) in self.waits.lock().iter_mut().zip(stalls) {
            if let Some((number, subject, missing)) = stall.filter(|_| !failed)
                && wait.hear(&self.group, number, subject, &missing)
            {
                self.aside(move |own| {
                    subject.stall(&own.group.limits, missing, WARN_AFTER).warn(&own.group.limits)
                });
            }
            wait.review(&self.group, self.has_unreported_fault());
        }
        self.registrar.upgrade().iter().for_each(Registrar::review);
        if failed {
            page.stop.store(1, Relaxed);
        }
    }

    /// How long a kernel of this rank has now been waiting.
    pub(super) fn waited(&self) -> Duration {
        self.waits.lock().iter().map(KernelWait::waited).max().unwrap_or_default()
    }

    pub(super) fn waits_in_a_call(&self) -> bool {
        self.waits.lock().iter().any(KernelWait::is_in_a_call)
    }

    /// The ranks that its kernels are waiting for.
    pub(super) fn awaited(&self) -> Vec<usize> {
        self.waits.lock().iter().flat_map(KernelWait::missing).copied().collect()
    }

    /// The number of a call that waits, with whom it misses. Its kernel then writes the next report.
    fn take_stall(&self) -> Option<(u64, Subject, Vec<usize>)> {
        let report = Some(&self.page().stall).filter(|report| report.reason.load(Acquire) != 0)?;
        let ((subject, missing), number) = (read(report), report.call.load(Relaxed));
        report.reason.store(0, Release);
        Some((number, subject, self.group.comm_ranks(missing)))
    }

    /// Wording a fault may wait for other ranks, and logging for the program's own locks.
    pub(super) fn aside(self: &Arc<Self>, work: impl FnOnce(&Self) + Send + 'static) {
        let own = self.clone();
        if let Err(error) = spawn("report", move || work(&own)) {
            self.group.fail(error);
        }
    }
}

/// The fault of a kernel that was told to stop. Whoever found it says more, unless it `has_gone`.
pub(crate) fn relayed_fault(
    group: &LocalGroup,
    subject: Subject,
    missing: Ranks,
    has_gone: bool,
) -> Error {
    let deadline = Deadline::new(group, subject);
    while !has_gone && group.check().is_ok() && deadline.waited() < RELAY_TIME {
        deadline.sleep(Duration::from_millis(1));
    }
    let awaited = Ranks(group.gone_anywhere().0 & missing.0);
    let lost = [awaited, group.gone()].into_iter().find(|ranks| !ranks.is_empty());
    group.fail(match lost {
        Some(lost) => subject.lost(group, group.comm_ranks(lost)),
        None => Error::Aborted(format!("{subject} failed on a peer, which did not say why")),
    })
}

fn read(report: &Report) -> (Subject, Ranks) {
    let subject = Subject::of(report.call.load(Relaxed), report.signature.load(Relaxed));
    (subject, Ranks(report.missing.load(Relaxed)))
}
