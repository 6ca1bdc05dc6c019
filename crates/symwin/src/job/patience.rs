//! The end of every wait on the host: at the timeout, on an interrupt, when the communicator
//! fails, or when an awaited rank is gone.

use std::fmt::{self, Display};
use std::time::{Duration, Instant};

use super::{Job, Limits};
use crate::blame::{Ranks, unanimous};
use crate::signature::Signature;
use crate::{Error, Result};

/// The longest that a waiting thread sleeps before it looks round.
pub(crate) const TICK: Duration = Duration::from_millis(50);
pub(crate) const WARN_AFTER: Duration = Duration::from_secs(30);

/// What is being waited in.
#[derive(Clone, Copy)]
pub(crate) enum Subject {
    Creation,
    /// A call's number and packed signature.
    Call(u64, u64),
    /// Sends and receives, which have no numbers.
    Transfer,
    /// The count wanted, and the count seen.
    Signal(u64, u64),
    /// A barrier inside a kernel, by its index.
    KernelBarrier(u64),
    /// Either of those, in a kernel that was told to stop.
    KernelWait,
    /// An add to a signal of this rank, between GPUs without atomics.
    Add(u64),
    /// Another call that has no number, by its name.
    Apart(&'static str),
}

impl Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Creation => f.write_str("the creation of a communicator"),
            Self::Transfer => f.write_str("send/recv"),
            Self::Signal(..) => f.write_str("a signal wait"),
            Self::KernelBarrier(index) => write!(f, "barrier {index} of a kernel"),
            Self::KernelWait => f.write_str("a wait for a signal or barrier"),
            Self::Add(peer) => write!(f, "an add to a signal of rank {peer}"),
            Self::Apart(name) => f.write_str(name),
            Self::Call(number, signature) => {
                write!(
                    f,
                    "{} #{number}",
                    Signature::unpack(signature).map_or("call", Signature::name)
                )
            }
        }
    }
}

impl Subject {
    /// "waited 2 s for rank 1", with what each missing rank last did where that is known.
    fn stalled(self, job: Option<&Job>, missing: Ranks, waited: Duration) -> String {
        let seconds = waited.as_secs_f64();
        match self {
            Self::Signal(wanted, seen) => {
                let rank = job.map_or(0, |job| job.rank);
                return format!(
                    "after {seconds:.1} s: rank {rank} wants the count {wanted}, and has seen {seen}"
                );
            }
            Self::Add(_) => return format!("after {seconds:.1} s: a stuck rank holds its lock"),
            _ => {}
        }
        let whereabouts = |rank| {
            if let (Self::Transfer, Some((number, last))) =
                (self, job.and_then(|job| job.board.last_call(rank)))
            {
                return format!(
                    ". Rank {rank}'s last collective was {}",
                    Self::Call(number, last.pack())
                );
            }
            let (Self::Call(awaited, _), Some(job)) = (self, job) else { return String::new() };
            // Graph replays are counted on the GPU alone, so the hosts' numbers fall behind.
            if job.board.last_call(job.rank).is_none_or(|(own, _)| own < awaited) {
                return String::new();
            }
            match job.board.last_call(rank) {
                Some((number, _)) if number >= awaited => {
                    format!(". Rank {rank} has begun it, and is stuck or stopped")
                }
                Some((number, last)) => format!(
                    ". Rank {rank} is still before {self}; its last call was {}",
                    Self::Call(number, last.pack())
                ),
                None => format!(". Rank {rank} has made no call yet"),
            }
        };
        let details: String = missing.iter().map(whereabouts).collect();
        format!("after {seconds:.1} s of waiting for {missing}{details}")
    }

    pub fn warn(self, job: Option<&Job>, missing: Ranks, waited: Duration) {
        symwin_hal::log!(
            WARN,
            "{}{self} has not finished {}",
            job.map_or("", |job| &job.limits.label),
            self.stalled(job, missing, waited)
        );
    }

    pub fn timeout(self, job: Option<&Job>, missing: Ranks, waited: Duration) -> Error {
        let causes = job
            .map(|job| (job.board.causes(missing), job.rank))
            .filter(|(causes, me)| !causes.contains(*me));
        let missing =
            causes.filter(|_| matches!(self, Self::Transfer)).map_or(missing, |(causes, _)| causes);
        let message = format!("{self} timed out {}", self.stalled(job, missing, waited));
        Error::Timeout { ranks: missing.to_vec(), message }
    }

    pub fn lost(self, job: Option<&Job>, gone: Ranks) -> Error {
        let how = |rank| match job {
            Some(job) if job.board.left().contains(rank) => {
                format!("rank {rank} dropped or shrank its communicator")
            }
            Some(job) if job.dead().contains(rank) => format!("the process of rank {rank} ended"),
            Some(_) => format!("rank {rank} was excluded"),
            None => format!("rank {rank} died or gave up"),
        };
        let reasons: Vec<_> = gone.iter().map(how).collect();
        Error::PeerLost {
            ranks: gone.to_vec(),
            message: format!("{self} cannot finish: {}", reasons.join("; ")),
        }
    }

    pub fn interrupted(self) -> Error {
        Error::Aborted(format!("{self} was interrupted"))
    }
}

impl Job {
    /// The fault for what `sender` sent this rank, which expected something else. Both are packed
    /// signatures.
    #[cold]
    pub fn dispute(&self, sender: usize, sent: u64, expected: u64) -> Error {
        if let Some(mismatch) = crate::moe::dispute([(sender, sent), (self.rank, expected)]) {
            return self.fail(mismatch);
        }
        let amount = |word| {
            Signature::unpack(word)
                .map_or("nonsense".into(), |s| format!("{} elements of {}", s.count, s.dtype))
        };
        let (call, me) = (Signature::unpack(expected).map_or("a call", Signature::name), self.rank);
        self.fail(Error::Mismatch {
            ranks: Ranks::from_iter([sender, me]).to_vec(),
            message: format!(
                "in {call}, rank {sender} sent {} and rank {me} expected {}",
                amount(sent),
                amount(expected)
            ),
        })
    }

    /// The fault for call `number`, to which the ranks brought these packed signatures.
    #[cold]
    pub fn mismatch(&self, number: u64, signatures: impl Iterator<Item = u64>) -> Error {
        let verdict =
            unanimous(format!("call #{number}"), signatures.map(Signature::describe).enumerate());
        self.fail(
            verdict.err().unwrap_or_else(|| Error::Aborted(format!("call #{number} lost its way"))),
        )
    }
}

/// The state of one wait.
pub(crate) struct Patience<'a> {
    limits: &'a Limits,
    job: Option<&'a Job>,
    subject: Subject,
    since: Instant,
    next_review: Duration,
    warned: bool,
}

impl<'a> Patience<'a> {
    pub fn new(job: &'a Job, subject: Subject) -> Self {
        Self { job: Some(job), subject, ..Self::before_job(&job.limits) }
    }

    /// For one review, which looks at everything.
    pub fn glance(job: &'a Job, subject: Subject) -> Self {
        Self { next_review: Duration::ZERO, ..Self::new(job, subject) }
    }

    pub fn before_job(limits: &'a Limits) -> Self {
        let (subject, since) = (Subject::Creation, Instant::now());
        Self { limits, job: None, subject, since, next_review: TICK / 2, warned: false }
    }

    /// Brings the wording of its warning and errors up to date.
    pub fn set_subject(&mut self, subject: Subject) {
        self.subject = subject;
    }

    pub fn waited(&self) -> Duration {
        self.since.elapsed()
    }

    /// Fails if the wait for `missing` must end. A rank may do its part and then leave, so one
    /// that is gone is only lost if `still_missing`, which is asked afterwards, has it too.
    pub fn review(&mut self, missing: Ranks, still_missing: impl FnOnce() -> Ranks) -> Result<()> {
        let waited = self.waited();
        let due = waited >= self.next_review;
        if let Some(job) = self.job {
            // A rank may have left because another died, and then that one must be named too.
            let looks = due || !job.board.left().is_empty();
            let (fault, gone) = (job.check(), if looks { job.gone() } else { Ranks(0) });
            if fault.is_err() || !gone.is_empty() {
                let lost = Ranks(gone.0 & still_missing().0);
                fault?;
                if !lost.is_empty() {
                    return Err(job.fail(self.subject.lost(self.job, lost)));
                }
            }
        }
        if waited >= self.limits.timeout() {
            return Err(self.fail(self.subject.timeout(self.job, missing, self.limits.timeout())));
        }
        if due {
            self.next_review = waited + TICK / 2;
            if self.limits.interrupted() {
                return Err(self.fail(self.subject.interrupted()));
            }
            if waited >= WARN_AFTER && !std::mem::replace(&mut self.warned, true) {
                self.subject.warn(self.job, missing, waited);
            }
        }
        Ok(())
    }

    /// The error for a rank whose socket has closed.
    pub fn lost(&self, rank: usize) -> Error {
        self.fail(self.subject.lost(self.job, Ranks(1 << rank)))
    }

    /// Makes `error` the communicator's fault, if there is a communicator yet.
    pub fn fail(&self, error: Error) -> Error {
        match self.job {
            Some(job) => job.fail(error),
            None => error,
        }
    }
}
