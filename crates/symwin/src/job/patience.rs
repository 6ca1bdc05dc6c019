//! The end of every wait on the host: at the timeout, on an interrupt, when the communicator
//! fails, or when an awaited rank is gone.

use std::fmt::{self, Display};
use std::time::{Duration, Instant};

use super::{Job, Limits};
use crate::blame::{Ranks, listed, unanimous};
use crate::signature::Signature;
use crate::{Error, Result};

/// The longest that a waiting thread sleeps before it looks round.
pub(crate) const TICK: Duration = Duration::from_millis(50);
pub(crate) const WARN_AFTER: Duration = Duration::from_secs(30);

/// How long a stalled call outlasts the loss of a rank or communicator that it may not need.
pub(crate) const RESPITE: Duration = Duration::from_millis(500);

/// The most ranks of which a message says more than the number.
const MOST_DETAILED: usize = 64;

fn named(job: Option<&Job>, ranks: Ranks) -> Vec<usize> {
    job.map_or_else(|| ranks.to_vec(), |job| job.named(ranks))
}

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
    /// A wait of one for another host.
    pub const ACCESS: Self = Self::Apart("a put, get or signal");

    /// The ranks that hold up a wait for `missing`, and the words for it: "after 2 s of waiting for
    /// rank 1", with what each of them last did where that is known.
    fn stalled(
        self,
        job: Option<&Job>,
        mut missing: Vec<usize>,
        waited: Duration,
    ) -> (Vec<usize>, String) {
        let (seconds, me) = (waited.as_secs_f64(), job.map_or(0, |job| job.name(job.rank)));
        match self {
            Self::Signal(wanted, seen) => {
                let counts = format!("rank {me} wants the count {wanted}, and has seen {seen}");
                return (missing, format!("after {seconds:.1} s: {counts}"));
            }
            Self::Add(_) => {
                return (missing, format!("after {seconds:.1} s: a stuck rank holds its lock"));
            }
            _ => {}
        }
        let survey = job.and_then(Job::survey).unwrap_or_default();
        if let Self::Transfer = self {
            missing = survey.causes(me, missing);
        }
        let calls = survey.last_calls;
        let is_before =
            |rank: usize, awaited| calls[rank].is_none_or(|(number, _)| number < awaited);
        // Between hosts a rank waits for a neighbour, which may be waiting itself.
        if let (Self::Call(awaited, _), Some(_)) = (self, job.and_then(|job| job.world.as_ref())) {
            let late: Vec<_> =
                (0..calls.len()).filter(|&rank| rank != me && is_before(rank, awaited)).collect();
            missing = if late.is_empty() { missing } else { late };
        }
        let whereabouts = |&rank: &usize| match (self, calls.get(rank)) {
            (Self::Transfer, Some(&Some((number, last)))) => {
                format!(". Rank {rank}'s last collective was {}", Self::Call(number, last))
            }
            // Graph replays are counted on the GPU alone, so the hosts' numbers fall behind.
            (Self::Call(awaited, _), Some(last)) if !is_before(me, awaited) => match *last {
                Some((number, _)) if number >= awaited => {
                    format!(". Rank {rank} has begun it, and is stuck or stopped")
                }
                Some((number, last)) => format!(
                    ". Rank {rank} is still before {self}; its last call was {}",
                    Self::Call(number, last)
                ),
                None => format!(". Rank {rank} has made no call yet"),
            },
            _ => String::new(),
        };
        let detail = |rank: &usize| {
            let stuck = job.and_then(|job| job.other_wait(*rank, survey.awaited.get(rank)));
            whereabouts(rank) + &stuck.map_or_else(String::new, |it| format!(". Rank {rank} {it}"))
        };
        let details: String = missing.iter().take(MOST_DETAILED).map(detail).collect();
        let text = format!("after {seconds:.1} s of waiting for {}{details}", listed(&missing));
        (missing, text)
    }

    /// The dead whose loss ends a collective that has long waited for some other rank.
    pub fn dead_beside(self, job: &Job, waited: Duration) -> Vec<usize> {
        match self {
            Self::Call(..) if waited >= RESPITE => job.dead_anywhere(),
            _ => Vec::new(),
        }
    }

    /// As the user knows it.
    fn named(self, job: Option<&Job>) -> Self {
        job.and_then(|job| job.world.as_ref()).map_or(self, |world| world.subject(self))
    }

    // Each of the next three takes ranks by their numbers in the job, and has a twin that takes
    // them by their numbers in the communicator. The two differ on several hosts.

    pub fn warn(self, job: Option<&Job>, missing: Ranks, waited: Duration) {
        self.warn_of(job, named(job, missing), waited);
    }

    pub fn warn_of(self, job: Option<&Job>, missing: Vec<usize>, waited: Duration) {
        let (label, subject) = (job.map_or("", |job| &job.limits.label), self.named(job));
        symwin_hal::log!(
            WARN,
            "{label}{subject} has not finished {}",
            subject.stalled(job, missing, waited).1
        );
    }

    pub fn timeout(self, job: Option<&Job>, missing: Ranks, waited: Duration) -> Error {
        let causes = job
            .map(|job| (job.board.causes(missing), job.rank))
            .filter(|(causes, me)| !causes.contains(*me));
        let missing =
            causes.filter(|_| matches!(self, Self::Transfer)).map_or(missing, |(causes, _)| causes);
        self.timeout_for(job, named(job, missing), waited)
    }

    pub fn timeout_for(self, job: Option<&Job>, missing: Vec<usize>, waited: Duration) -> Error {
        let subject = self.named(job);
        let (ranks, stalled) = subject.stalled(job, missing, waited);
        Error::timeout(ranks, format!("{subject} timed out {stalled}"))
    }

    pub fn lost(self, job: Option<&Job>, gone: Ranks) -> Error {
        match job {
            Some(job) => self.lost_ranks(job, job.named(gone)),
            None => self.without(gone.to_vec(), |rank| format!("rank {rank} died or gave up")),
        }
    }

    pub fn lost_ranks(self, job: &Job, gone: Vec<usize>) -> Error {
        let gone = job.to_blame(gone);
        let how = |rank: usize| match (
            rank.checked_sub(job.first).filter(|&own| own < job.size),
            &job.world,
        ) {
            (Some(own), _) if job.board.left().contains(own) => {
                format!("rank {rank} dropped or shrank its communicator")
            }
            (Some(own), _) if job.dead().contains(own) => {
                format!("the process of rank {rank} ended")
            }
            (None, Some(world)) => world.how(rank),
            _ => format!("rank {rank} was excluded"),
        };
        self.named(Some(job)).without(gone, how)
    }

    fn without(self, ranks: Vec<usize>, how: impl Fn(usize) -> String) -> Error {
        let reasons: Vec<_> = ranks.iter().take(MOST_DETAILED).copied().map(how).collect();
        Error::peer_lost(ranks, format!("{self} cannot finish: {}", reasons.join("; ")))
    }

    pub fn interrupted(self) -> Error {
        Error::Aborted(format!("{self} was interrupted"))
    }
}

/// The error for a receiver that expected something other than what was sent. Each is a rank and a
/// packed signature.
#[cold]
pub(crate) fn dispute((sender, sent): (usize, u64), (receiver, expected): (usize, u64)) -> Error {
    let amount = |word| {
        Signature::unpack(word)
            .map_or("nonsense".into(), |s| format!("{} elements of {}", s.count, s.dtype))
    };
    let call = Signature::unpack(expected).map_or("a call", Signature::name);
    Error::mismatch(
        std::collections::BTreeSet::from([sender, receiver]).into_iter().collect(),
        format!(
            "in {call}, rank {sender} sent {} and rank {receiver} expected {}",
            amount(sent),
            amount(expected)
        ),
    )
}

impl Job {
    /// What keeps a rank of the communicator that waits in no collective. `far` are the peers of
    /// its messages on other hosts.
    fn other_wait(&self, rank: usize, far: Option<&Vec<usize>>) -> Option<String> {
        let seat = self.seat(rank);
        if let Some([wanted, seen]) = self.board.signal(seat) {
            return Some(format!(
                "waits for a signal: it wants the count {wanted}, and has seen {seen}"
            ));
        }
        let peers = far.cloned().unwrap_or_else(|| self.named(self.board.awaited(seat)));
        (!peers.is_empty()).then(|| format!("waits in a send or receive with {}", listed(&peers)))
    }

    /// The fault for what `sender` sent this rank, which expected something else. Both are packed
    /// signatures.
    #[cold]
    pub fn dispute(&self, sender: usize, sent: u64, expected: u64) -> Error {
        let calls =
            [(self.name(sender) % self.whole_size(), sent), (self.name(self.rank), expected)];
        self.fail(crate::moe::dispute(calls).unwrap_or_else(|| dispute(calls[0], calls[1])))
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

    /// The number in the communicator of the job's rank 0.
    pub fn first_rank(&self) -> usize {
        self.limits.first
    }

    pub fn waited(&self) -> Duration {
        self.since.elapsed()
    }

    pub fn is_spent(&self) -> bool {
        self.waited() >= self.limits.timeout()
    }

    /// Fails if the wait for `missing` must end. A rank may do its part and then leave, so one
    /// that is gone is only lost if `still_missing`, which is asked afterwards, has it too.
    pub fn review(&mut self, missing: Ranks, still_missing: impl FnOnce() -> Ranks) -> Result<()> {
        let waited = self.waited();
        let due = waited >= self.next_review;
        if let Some(job) = self.job {
            // A rank may have left because another died, and then that one must be named too.
            let looks = due || !job.board.left().is_empty();
            let (fault, gone) = (job.check(), if looks { job.gone_anywhere() } else { Ranks(0) });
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
            if let Some(job) = self.job {
                let lost = match (self.subject, &job.world) {
                    (Subject::Signal(..), Some(world)) => world.lost_to_signals(),
                    (subject, _) => subject.dead_beside(job, waited),
                };
                if !lost.is_empty() {
                    return Err(job.fail(self.subject.lost_ranks(job, lost)));
                }
            }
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
