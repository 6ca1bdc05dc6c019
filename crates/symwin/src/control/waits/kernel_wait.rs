//! The wait of a kernel, as its host sees it. A kernel that waits writes a report whenever the host has
//! taken the last one, so the wait is over when no more come.

use std::time::{Duration, Instant};

use super::registry::Publication;
use crate::control::blame::Subject;
use crate::control::deadline::WARN_AFTER;
use crate::control::group::LocalGroup;

/// How long a kernel waits before its first report.
pub(crate) const REPORT_AFTER: Duration = Duration::from_millis(50);
/// A GPU that serves several processes in turn may keep a kernel from reporting for a while.
const EXPIRY: Duration = Duration::from_millis(500);
/// A rank may do its part and then leave, and a report may be older than that.
const REPORTS_FOR_A_LOSS: u32 = 3;

#[derive(Default)]
pub(crate) struct KernelWait(Option<Ongoing>);

struct Ongoing {
    /// Tells one wait from the next.
    number: u64,
    subject: Subject,
    missing: Vec<usize>,
    since: Instant,
    heard: Instant,
    has_warned: bool,
    /// The reports in a row that have missed a rank which is gone.
    hopeless: u32,
    publication: Publication,
}

impl KernelWait {
    /// Takes a new report, with a number that stays the same for one wait. Fails the communicator if
    /// the wait cannot end, and tells whether it is time to warn of it.
    pub fn hear(
        &mut self,
        group: &LocalGroup,
        number: u64,
        subject: Subject,
        missing: &[usize],
    ) -> bool {
        let now = Instant::now();
        let is_same = |wait: &Ongoing| {
            wait.number == number
                && std::mem::discriminant(&wait.subject) == std::mem::discriminant(&subject)
        };
        self.0.take_if(|wait| !is_same(wait));
        let wait = self.0.get_or_insert_with(|| {
            let (since, limits) = (now.checked_sub(REPORT_AFTER).unwrap_or(now), &group.limits);
            let publication = limits.registry.publish(&limits.seat, subject, since, missing.into());
            Ongoing {
                number,
                subject,
                missing: Vec::new(),
                since,
                heard: now,
                has_warned: false,
                hopeless: 0,
                publication,
            }
        });
        (wait.heard, wait.missing) = (now, missing.into());
        wait.publication.update(subject, missing.into());
        // The kernel itself looks only at the one rank that it is polling.
        let (mut lost, waited) = (subject.dead_beside(group, now - wait.since), now - wait.since);
        if lost.is_empty() && matches!(subject, Subject::Call(..)) {
            lost = group.gone_ranks().into_iter().filter(|rank| missing.contains(rank)).collect();
        }
        wait.hopeless = if lost.is_empty() { 0 } else { wait.hopeless + 1 };
        if wait.hopeless >= REPORTS_FOR_A_LOSS {
            group.fail(subject.lost(group, lost));
        }
        waited >= WARN_AFTER && !std::mem::replace(&mut wait.has_warned, true)
    }

    /// How long the wait is known to have lasted.
    pub fn waited(&self) -> Duration {
        self.0.as_ref().map_or(Duration::ZERO, |wait| wait.heard - wait.since)
    }

    /// Whether it is a collective's.
    pub fn is_in_a_call(&self) -> bool {
        self.0.as_ref().is_some_and(|wait| matches!(wait.subject, Subject::Call(..)))
    }

    /// The ranks that its last report has missed.
    pub fn missing(&self) -> &[usize] {
        self.0.as_ref().map_or(&[], |wait| &wait.missing)
    }

    /// Forgets a wait that has ended. If the kernel `has_given_up`, the wait stays until the
    /// communicator has a fault, whose causes then excuse this rank.
    pub fn review(&mut self, group: &LocalGroup, has_given_up: bool) {
        self.0.take_if(|wait| {
            group.check().is_err() || (!has_given_up && wait.heard.elapsed() >= EXPIRY)
        });
    }
}
