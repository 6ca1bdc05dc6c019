//! The words of a fault: what was waited in, and which ranks are to blame.

use std::fmt::{self, Display};
use std::time::Duration;

use symwin_kernels::experts::EMPTY_STEP;

use super::deadline::Limits;
use super::group::LocalGroup;
use super::waits::{ALL_CALLS, MOST_DETAILED, investigate};
use crate::base::{Error, GlobalRank, unanimous};
use crate::plan::{Kind, MoeTag, Signature};
use crate::trace::history;

/// How long a stalled call outlasts the loss of a rank or communicator that it may not need.
pub(crate) const GRACE_FOR_OTHERS: Duration = Duration::from_millis(500);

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

/// A wait that has lasted long.
pub(crate) struct Stall {
    pub subject: String,
    /// The first causes: those in the communicator by their numbers there, and all of them.
    pub ranks: Vec<usize>,
    pub causes: Vec<GlobalRank>,
    /// As in "after 2 s of waiting for rank 1", with all that explains it.
    pub text: String,
    /// The end of that: the sentences about other ranks' waits, each after a full stop.
    pub details: String,
    /// The last calls of the ranks concerned, as lines of a table.
    pub history: String,
}

impl Stall {
    pub fn entitled(self, subject: &str) -> Self {
        Self { subject: subject.into(), ..self }
    }

    pub fn timeout(self) -> Error {
        let message = format!("{} timed out {}", self.subject, self.text);
        Error::timeout(self.ranks, message).caused_by(self.causes, &self.history)
    }

    pub fn warn(self, limits: &Limits) {
        let label = limits.seat.label();
        symwin_hal::log!(WARN, "{label}{} has not finished {}", self.subject, self.text);
    }
}

impl Subject {
    /// A wait of one for another host.
    pub const ACCESS: Self = Self::Apart("a put, get or signal");

    /// A wait of the host for its own GPU.
    pub const GPU: Self = Self::Apart("a wait for the GPU");

    /// What a call with this number and packed signature is called while it waits.
    pub fn of(number: u64, signature: u64) -> Self {
        match Signature::unpack(signature) {
            Some(call) if call.kind == Kind::Message => Self::Transfer,
            Some(call) if is_exchange(call) && !MoeTag::of(call).is_in_step() => {
                Self::Apart(call.name())
            }
            _ => Self::Call(number, signature),
        }
    }

    /// A wait for `missing`, by their numbers in the communicator, followed to its first causes. With
    /// none, any rank may end it. This asks other processes, and may take a few seconds.
    pub fn stall(self, limits: &Limits, missing: Vec<usize>, waited: Duration) -> Stall {
        let mut stall = investigate(limits, self, missing, waited);
        if let Self::Add(_) = self {
            stall.text =
                format!("after {:.1} s: a stuck rank holds its lock", waited.as_secs_f64());
        }
        stall
    }

    /// The dead whose loss ends a collective that has long waited for some other rank.
    pub fn dead_beside(self, group: &LocalGroup, waited: Duration) -> Vec<usize> {
        match self {
            Self::Call(..) if waited >= GRACE_FOR_OTHERS => group.dead_anywhere(),
            _ => Vec::new(),
        }
    }

    /// As the user knows it.
    pub(super) fn named(self, group: &LocalGroup) -> Self {
        group.membership.as_ref().map_or(self, |membership| membership.subject(self))
    }

    /// The error for a wait that needs `gone`, by their numbers in the communicator.
    pub fn lost(self, group: &LocalGroup, gone: Vec<usize>) -> Error {
        let gone = group.to_blame(gone);
        let how = |&rank: &usize| {
            let who = group.names(&[rank]);
            match (rank.checked_sub(group.first).filter(|&own| own < group.size), &group.membership)
            {
                (Some(own), _) if group.status.left().contains(own) => {
                    format!("{who} dropped or shrank its communicator")
                }
                (Some(own), _) if group.dead().contains(own) => {
                    format!("the process of {who} ended")
                }
                // A dying process may close its socket well before its pipe.
                (own, Some(membership)) if own.is_none() || membership.dead().contains(&rank) => {
                    membership.how(rank, &who)
                }
                _ => format!("{who} was excluded"),
            }
        };
        let reasons: Vec<_> = gone.iter().take(MOST_DETAILED).map(how).collect();
        group.lose(&gone, format!("{} cannot finish: {}", self.named(group), reasons.join("; ")))
    }

    pub(super) fn without(self, ranks: Vec<usize>, how: impl Fn(usize) -> String) -> Error {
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

impl LocalGroup {
    /// What messages call these ranks of the communicator.
    pub fn names(&self, ranks: &[usize]) -> String {
        let seat = &self.limits.seat;
        seat.words().ranks(ranks.iter().filter_map(|&rank| seat.roster.get(rank)))
    }

    /// The error for the loss of `gone`. One that has left an excuse passes the blame on.
    pub fn lose(&self, gone: &[usize], mut message: String) -> Error {
        let (seat, mut causes) = (&self.limits.seat, Vec::new());
        for (index, (&rank, who)) in
            gone.iter().filter_map(|it| Some((it, seat.roster.get(*it)?))).enumerate()
        {
            let excuse = self.excuse_of(rank, Duration::ZERO);
            if !excuse.is_empty() && index < MOST_DETAILED {
                message += &seat.words().excuse(who, &excuse);
            }
            causes.extend(if excuse.is_empty() { vec![who.clone()] } else { excuse });
        }
        causes.sort_by_key(|who| (who.rank, who.key));
        causes.dedup();
        let mut ranks: Vec<_> = causes.iter().filter_map(|who| seat.rank_of(who)).collect();
        ranks.sort_unstable();
        let whereabouts = seat.words().whereabouts(&causes);
        Error::peer_lost(ranks, message).caused_by(causes, &whereabouts)
    }

    /// Adds who they are to an error that names ranks only by their numbers in the communicator.
    pub fn identify(&self, error: Error) -> Error {
        if !error.causes().is_empty() {
            return error;
        }
        let seat = &self.limits.seat;
        let causes =
            error.ranks().iter().filter_map(|&rank| seat.roster.get(rank).cloned()).collect();
        let translation = seat.words().translation(error.ranks());
        error.caused_by(causes, &translation)
    }

    /// The fault for what `sender` sent this rank, which expected something else. Both are packed
    /// signatures.
    #[cold]
    pub fn dispute(&self, sender: usize, sent: u64, expected: u64) -> Error {
        let calls =
            [(self.comm_rank(sender) % self.world_size(), sent), (self.own_rank(), expected)];
        self.fail(exchange_dispute(calls).unwrap_or_else(|| dispute(calls[0], calls[1])))
    }

    /// The fault for call `number`, to which the ranks brought these packed signatures.
    #[cold]
    pub fn mismatch(&self, number: u64, signatures: impl Iterator<Item = u64>) -> Error {
        let signatures = Vec::from_iter(signatures);
        let calls = signatures.iter().copied().map(Signature::describe).enumerate();
        let Err(error) = unanimous(format!("call #{number}"), calls) else {
            return self.fail(Error::Aborted(format!("call #{number} lost its way")));
        };
        let history =
            history::of_mismatch(self.record.history(ALL_CALLS), number, &signatures, |ranks| {
                self.names(ranks)
            });
        let error = self.identify(error);
        self.fail(error.clone().caused_by(error.causes().into(), &history))
    }
}

fn is_exchange(call: Signature) -> bool {
    matches!(call.kind, Kind::Dispatch | Kind::Combine)
}

/// The error for two ranks whose signals had these packed signatures, if they are of an exchange
/// or of an option or an opaque dtype, and so count no elements.
fn exchange_dispute(calls: [(usize, u64); 2]) -> Option<Error> {
    let [sent, expected] = calls.map(|(_, word)| Signature::unpack(word));
    let is_dtype = |call: &Signature| call.kind == Kind::OpaqueDType;
    let call = sent
        .filter(|&call| is_exchange(call) || call.kind == Kind::NormOption || is_dtype(&call))
        .or(expected.filter(is_dtype))?;
    let describe = |word: u64| match is_exchange(call) && word & EMPTY_STEP != 0 {
        false => Signature::describe(word),
        true => "a new dispatch, with no combine".into(),
    };
    unanimous("the call", calls.map(|(rank, word)| (rank, describe(word)))).err()
}
