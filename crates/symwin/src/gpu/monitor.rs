//! The link between kernels and the job. The host may be anywhere while a kernel waits, so a thread
//! tells kernels of dead peers and aborts, and tells the job of their faults.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use symwin_hal::gpu::{AddressRange, Current, Gpu, Pinned};
use symwin_kernels::abi::{self, Report, Status};
use symwin_kernels::device::ALARM_OFFSET;

use super::traffic::{Deferred, Lane};
use super::watch::Watch;
use crate::blame::Ranks;
use crate::job::{Job, Subject, TICK, WARN_AFTER};
use crate::memory::Symmetric;
use crate::signature::{Kind, Signature};
use crate::{Error, Result};

/// How long a kernel's fault may take to reach the board through its own rank's monitor.
const RELAY_TIME: Duration = Duration::from_secs(2);

/// What must outlive a rank's last kernel.
pub(super) struct Watched {
    pub job: Arc<Job>,
    gpu: &'static Gpu,
    status: usize,
    status_address: u64,
    /// Where this rank's fault words are, while the scratch is mapped.
    pub alarm: u64,
    /// Before the scratch, so that no kernel is led to its alarm once that is dropped.
    pub watch: Watch,
    pub scratch: Deferred<Mutex<AddressRange>>,
    pub channels: Symmetric,
    _pinned: Deferred<Pinned>,
    /// After the memory, so that dropping that never collects garbage on the monitor's thread.
    lane: Arc<Lane>,
}

impl Watched {
    pub fn new(
        gpu: &'static Gpu,
        current: &Current,
        job: &Arc<Job>,
        (scratch, channels, watch): (AddressRange, Symmetric, Watch),
        lane: Arc<Lane>,
    ) -> Result<Self> {
        let pinned = Pinned::new(current, size_of::<Status>())?;
        let (status, status_address) =
            (pinned.host().expose_provenance(), pinned.address(current)?);
        let alarm = scratch.part(job.rank) + ALARM_OFFSET as u64;
        watch.set_alarm(alarm);
        let (scratch, _pinned) =
            (Deferred::new(gpu, Mutex::new(scratch)), Deferred::new(gpu, pinned));
        let watched = Self {
            job: job.clone(),
            gpu,
            status,
            status_address,
            alarm,
            watch,
            scratch,
            channels,
            _pinned,
            lane,
        };
        watched.status().warning_ns.store(WARN_AFTER.as_nanos() as u64, Relaxed);
        Ok(watched)
    }

    /// Where kernels find the status.
    pub fn status_address(&self) -> u64 {
        self.status_address
    }

    #[inline]
    pub fn status(&self) -> &Status {
        // SAFETY: `self` keeps the pinned memory, and a status is all atomics.
        unsafe { &*std::ptr::with_exposed_provenance(self.status) }
    }

    #[inline]
    pub fn refresh_timeout(&self) {
        self.status().timeout_ns.store(self.job.limits.timeout_ns(), Relaxed);
    }

    /// Tells kernels that wait to give up, without failing the job if none does.
    pub fn abandon(&self) {
        self.status().stop.store(1, Relaxed);
    }

    /// Fails if a kernel of this rank has.
    #[inline]
    pub fn collect_fault(&self) -> Result<()> {
        self.watch.collect_fault(&self.job)?;
        match self.status().fault.reason.load(Acquire) {
            0 => Ok(()),
            reason => Err(self.explain(reason)),
        }
    }

    /// The number of the first collective that failed, if that is where this rank's fault came.
    pub fn failed_call(&self) -> Option<u64> {
        match (self.status().fault.reason.load(Acquire), read(&self.status().fault).0) {
            (1.., Subject::Call(number, _)) => Some(number),
            _ => None,
        }
    }

    #[cold]
    fn explain(&self, reason: u64) -> Error {
        let (job, status) = (&*self.job, self.status());
        if let Err(known) = job.check() {
            return known;
        }
        let (subject, missing) = read(&status.fault);
        match reason {
            abi::TIMEOUT => job.fail(subject.timeout(Some(job), missing, job.limits.timeout())),
            abi::REFUSED => job.give_up(crate::moe::refusal(
                status.refusal.each_ref().map(|word| word.load(Relaxed)),
            )),
            abi::DISPUTE => {
                let peer = missing.iter().next().unwrap_or(0);
                job.dispute(
                    peer,
                    status.signatures[peer].load(Relaxed),
                    status.expected[peer].load(Relaxed),
                )
            }
            // The job had no fault when it was told to stop.
            _ if status.stop.load(Relaxed) != 0 => {
                job.fail(Error::Aborted("the communicator was aborted".into()))
            }
            abi::MISMATCH => {
                let signatures =
                    status.signatures[..job.size].iter().map(|word| word.load(Relaxed));
                job.mismatch(status.fault.call.load(Relaxed), signatures)
            }
            _ => relayed_fault(job, subject, missing, reason == abi::PEER_GONE),
        }
    }

    /// One round of news in each direction. `warned` is the last call that was warned of.
    fn exchange_news(&self, warned: &mut Option<u64>) {
        let status = self.status();
        self.refresh_timeout();
        status.gone.store(self.job.gone_anywhere().0, Release);
        let masked = Ranks(status.masked.swap(0, Relaxed));
        crate::moe::warn_of_masked(self.job.name(self.job.rank), masked);
        let failed = self.collect_fault().and_then(|()| self.job.check()).is_err();
        self.watch.exchange_news(&self.job, failed);
        if failed {
            status.stop.store(1, Relaxed);
        } else if status.stall.reason.load(Acquire) != 0 {
            let call = status.stall.call.load(Relaxed);
            if warned.replace(call) != Some(call) {
                let (subject, missing) = read(&status.stall);
                subject.warn(Some(&self.job), missing, WARN_AFTER);
            }
        }
    }

    fn is_busy(&self) -> bool {
        self.gpu
            .enter_beside_captures()
            .and_then(|current| self.lane.last_call.is_reached(&current))
            == Ok(false)
    }
}

/// The fault of a kernel that was told to stop. Whoever found it says more, unless it `has_gone`.
pub(super) fn relayed_fault(job: &Job, subject: Subject, missing: Ranks, has_gone: bool) -> Error {
    let since = Instant::now();
    while !has_gone && job.check().is_ok() && since.elapsed() < RELAY_TIME {
        std::thread::sleep(Duration::from_millis(1));
    }
    let awaited = Ranks(job.gone_anywhere().0 & missing.0);
    let lost = [awaited, job.gone()].into_iter().find(|ranks| !ranks.is_empty());
    job.fail(match lost {
        Some(lost) => subject.lost(Some(job), lost),
        None => Error::Aborted(format!("{subject} failed on a peer, which did not say why")),
    })
}

fn read(report: &Report) -> (Subject, Ranks) {
    let subject = match report.signature.load(Relaxed) {
        signature if signature == Signature::of(Kind::Message).pack() => Subject::Transfer,
        signature => crate::moe::subject(report.call.load(Relaxed), signature),
    };
    (subject, Ranks(report.missing.load(Relaxed)))
}

/// When this is dropped the thread stays until the rank's queued calls have run. Then it tells the
/// peers that the rank has left.
pub(super) struct Monitor {
    thread: Option<(Sender<()>, JoinHandle<()>)>,
    job: Arc<Job>,
}

impl Monitor {
    pub fn start(watched: &Arc<Watched>) -> Result<Self> {
        let (job, watched, (alive, dropped)) =
            (watched.job.clone(), watched.clone(), mpsc::channel());
        let watch = move || {
            let mut warned = None;
            while dropped.recv_timeout(TICK / 2) == Err(RecvTimeoutError::Timeout) {
                watched.exchange_news(&mut warned);
            }
            while watched.is_busy() {
                watched.exchange_news(&mut warned);
                std::thread::sleep(TICK / 10);
            }
            watched.exchange_news(&mut warned);
            watched.job.leave();
        };
        let thread = std::thread::Builder::new().name("symwin-monitor".into()).spawn(watch);
        Ok(Self {
            thread: Some((alive, thread.map_err(|error| Error::os("starting a thread", error))?)),
            job,
        })
    }

    /// Ends the thread, and waits for it.
    pub fn join(mut self) {
        if let Some((alive, thread)) = self.thread.take() {
            drop(alive);
            let _ = thread.join();
        }
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        if self.job.origin.forked() {
            // The thread does not exist here, and may have held the channel's lock at the fork.
            std::mem::forget(self.thread.take());
        }
    }
}
