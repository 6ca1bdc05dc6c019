//! How a CPU rank waits: it spins, then yields, then sleeps until a peer rings.

use std::time::{Duration, Instant};

use crate::base::{Error, Ranks, Result};
use crate::control::{Deadline, LocalGroup, Subject};

/// About 20 µs of polling.
const SPINS: u32 = 500;
/// Yielding answers faster than a futex, so it goes on this long before the thread sleeps.
const YIELD_FOR: Duration = Duration::from_millis(2);

/// Something that peers must do.
pub(crate) trait Awaited {
    /// Does what can be done now, and tells whether the wait is over.
    fn poll(&mut self) -> Result<bool>;
    /// The ranks that it still needs.
    fn missing(&self) -> Ranks;
    /// The ranks whose next store could let it move.
    fn status(&self) -> Ranks;
    /// Changes whenever it moves.
    fn progress(&self) -> u64;
    /// What errors call it, if that changes while it waits.
    fn subject(&self) -> Option<Subject> {
        None
    }
}

/// Polls for a short time, and tells whether that was enough. `crowded` says that ranks outnumber
/// cores, so spinning would only delay a peer.
#[inline(always)]
pub(super) fn spin(crowded: bool, mut poll: impl FnMut() -> Result<bool>) -> Result<bool> {
    for _ in 0..if crowded { 1 } else { SPINS } {
        if poll()? {
            return Ok(true);
        }
        std::hint::spin_loop();
    }
    Ok(false)
}

#[inline(always)]
pub(crate) fn wait(
    group: &LocalGroup,
    crowded: bool,
    subject: Subject,
    awaited: &mut impl Awaited,
) -> Result<()> {
    let before = awaited.progress();
    match spin(crowded, || awaited.poll())? {
        true => Ok(()),
        false => keep_waiting(group, crowded, subject, awaited, before),
    }
}

/// Goes on after a spin in vain. `before` is the progress at the start of that.
#[cold]
fn keep_waiting(
    group: &LocalGroup,
    crowded: bool,
    subject: Subject,
    awaited: &mut impl Awaited,
    mut before: u64,
) -> Result<()> {
    let mut deadline = None;
    loop {
        if awaited.progress() == before && rest(group, subject, &mut deadline, awaited)? {
            return Ok(());
        }
        before = awaited.progress();
        if spin(crowded, || awaited.poll())? {
            return Ok(());
        }
    }
}

/// Ends a rest, however it ends. The caller's code runs during one (its interrupt check and its log
/// subscriber), and if that panics, no message may outlive the borrow of its buffer.
struct Resting<'a>(&'a LocalGroup);

impl Drop for Resting<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.fail(Error::Aborted("a thread panicked while it waited".into()));
        }
    }
}

/// Returns when there is progress, and tells whether the wait is over.
#[inline(never)]
fn rest<'a>(
    group: &'a LocalGroup,
    subject: Subject,
    deadline: &mut Option<Deadline<'a>>,
    awaited: &mut impl Awaited,
) -> Result<bool> {
    group.record.note_delay();
    // A message that moves is not late. Other waits keep their clock, or each arrival would put
    // off the timeout.
    deadline.take_if(|_| matches!(subject, Subject::Transfer));
    let deadline = deadline.get_or_insert_with(|| Deadline::new(group, subject));
    let (since, before, _resting) = (Instant::now(), awaited.progress(), Resting(group));
    loop {
        let mut over = Ok(false);
        if since.elapsed() < YIELD_FOR {
            std::thread::yield_now();
        } else {
            group.status.sleep(group.rank, awaited.status(), || {
                over = awaited.poll();
                over != Ok(false) || awaited.progress() != before
            });
        }
        let over = over? || awaited.poll()?;
        if over || awaited.progress() != before {
            return Ok(over);
        }
        if since.elapsed() >= YIELD_FOR {
            review(deadline, awaited)?;
        }
    }
}

/// Fails if the wait must end.
pub(super) fn review(deadline: &mut Deadline<'_>, awaited: &mut impl Awaited) -> Result<()> {
    let before = awaited.progress();
    deadline.subject = awaited.subject().unwrap_or(deadline.subject);
    // A peer that has gone is only lost if what it left behind lets nothing move.
    deadline.review(awaited.missing(), || match awaited.poll() {
        Ok(false) if awaited.progress() == before => awaited.missing(),
        _ => Ranks(0),
    })
}
