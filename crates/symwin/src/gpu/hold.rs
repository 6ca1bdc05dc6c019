//! A failed call holds its stream, so that nothing uses its output before the program knows. This
//! decides when it lets go: when the program has been told, or with the end of the process.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::status::KernelStatus;
use crate::base::Error;

/// How long a hold may keep up the recovery from another communicator's fault.
const COURTESY: Duration = Duration::from_secs(1);

/// One look at all `ranks` of a GPU, `period` after the last. Time counts in looks, so that a process
/// is not ended for having been stopped.
pub(super) fn review_holds(ranks: &[Arc<KernelStatus>], period: Duration) {
    for rank in ranks {
        let (group, page) = (&rank.group, rank.page());
        let holds = page.holds.load(Relaxed) != 0 && group.status.has_fault();
        if holds && !group.notice.is_given() && !group.notice.give_to_listener() {
            let held = period * (rank.looks_while_held.fetch_add(1, Relaxed) + 1);
            let listeners = ranks.iter().filter(|other| other.group.notice.has_listener());
            if held >= COURTESY && listeners.clone().any(|other| other.group.notice.is_given()) {
                // One lost rank fails many communicators, and the program is dealing with that.
                group.notice.give();
            } else if held >= group.limits.fault_timeout() {
                rank.looks_while_held.store(0, Relaxed);
                let listeners = Vec::from_iter(listeners.cloned());
                rank.aside(move |rank| tell_or_exit(rank, &listeners));
            }
        }
        rank.refresh_hold_time();
        page.told.store(group.notice.is_given().into(), Relaxed);
    }
}

/// The `listeners` are other communicators' waits for the GPU, which the hold may be keeping up.
fn tell_or_exit(held: &KernelStatus, listeners: &[Arc<KernelStatus>]) {
    let (group, Err(fault)) = (&held.group, held.group.check()) else { return };
    for listener in listeners {
        let message = format!("a call of another communicator on this GPU failed: {fault}");
        listener.group.fail(Error::Aborted(message));
        if listener.group.notice.give_to_listener() {
            group.notice.give();
        }
    }
    if group.notice.is_given() {
        return;
    }
    // A program's logger may wait for a thread that waits for the GPU.
    symwin_hal::log::print(format_args!(
        "{fault}\nsymwin: rank {} has made no call for {:?} that could return this error, so its process \
         ends before it can use the failed call's output. A program that looks for faults less often \
         can raise fault_timeout (SYMWIN_FAULT_TIMEOUT).",
        group.own_rank(),
        group.limits.fault_timeout(),
    ));
    // SAFETY: it only ends the process. Exit handlers would wait for the GPU, or save its data.
    unsafe { libc::_exit(1) }
}
