//! What a process says when it is asked.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::GlobalRank;
use crate::control::group::CommId;
use crate::control::heartbeat::LastCall;
use crate::trace::Log;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Answer {
    Report(Report),
    /// By a signal or a debugger.
    Stopped,
    /// It did not answer in time.
    Silent,
    /// It has ended, or has no communicator left.
    Gone,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Report {
    pub places: Vec<Place>,
    pub waits: Vec<Wait>,
    /// Those that were asked for.
    pub logs: Vec<Log>,
}

impl Report {
    /// Gives the logs their kernels' numbers and times. Only those tell the last call of a rank that
    /// replays graphs.
    pub fn join_runs(&mut self) {
        for log in &mut self.logs {
            log.join_runs();
            let is_its = |place: &&mut Place| (place.group, place.rank) == (log.group, log.rank);
            if let Some(place) = self.places.iter_mut().find(is_its).filter(|_| log.has_graphs) {
                place.last_call = log.last_collective().or(place.last_call);
            }
        }
    }
}

/// One of the process's ranks, in one communicator.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Place {
    pub group: CommId,
    pub name: Option<String>,
    pub device: String,
    pub rank: usize,
    pub size: usize,
    pub who: GlobalRank,
    pub last_call: LastCall,
    /// Since it began that call, to a fraction of a second.
    pub idle: Duration,
    pub fault: Option<String>,
    pub excuse: Vec<GlobalRank>,
    /// Only if it is asked for: all ranks, with the last calls of those on this host.
    pub roster: Vec<(GlobalRank, LastCall)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum WaitKind {
    /// With its number, unless that cannot be compared with other ranks' last calls.
    Collective(Option<u64>),
    Messages,
    /// The count wanted, and the count seen.
    Signal(u64, u64),
    Other,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Wait {
    pub waiter: GlobalRank,
    pub group: CommId,
    pub group_name: Option<String>,
    pub kind: WaitKind,
    /// As in "all_reduce #7".
    pub subject: String,
    pub waited: Duration,
    pub awaited: Vec<Awaited>,
    /// Whether it needs just one of those, and does not know which.
    pub needs_any: bool,
}

/// A rank that is waited for, and what the waiter knows of it, in case it cannot be asked.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Awaited {
    pub rank: usize,
    /// Unknown until the ranks have met.
    pub who: Option<GlobalRank>,
    /// Known for a rank on the waiter's host.
    pub last_call: Option<LastCall>,
    pub excuse: Vec<GlobalRank>,
}
