//! Asking processes for their reports.
//!
//! One on this host is reached by its socket, and one elsewhere through a communicator that it shares
//! with the asker. With no such communicator, the query goes by way of the process that named it.

use std::collections::{BTreeSet, VecDeque};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::PollFd;
use serde::{Deserialize, Serialize};

use super::graph::Snapshot;
use super::registry::Registry;
use super::report::{Answer, Report};
use crate::base::{GlobalRank, Result};
use crate::control::deadline::TICK;
use crate::control::group::CommId;
use crate::control::id::{random_token, this_host};
use crate::control::tcp::{Address, Connection, Secret, await_any};
use crate::control::unix::peer_credentials;
use crate::trace::wall_clock;

/// On a Unix socket, the check of the peer's user stands in for a secret.
pub(super) const NO_SECRET: Secret = [0; 32];
const MOST_AT_ONCE: usize = 128;
/// A crowded listener hangs up on its oldest callers.
const REDIALS: usize = 8;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct ProcessAddress {
    pub process: u64,
    pub network: u64,
    pub pid: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Query {
    /// The processes that it has yet to pass through. The last one answers.
    pub(super) route: Vec<ProcessAddress>,
    /// To ask for rosters: the communicators whose roster the asker has already.
    pub(super) knows: Option<Vec<CommId>>,
    pub(super) logs: Wanted,
}

/// The logs that a query asks for.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Wanted {
    /// With none, those of every communicator.
    pub group: Option<CommId>,
    /// How many calls all ranks of a communicator give together. Each gives at least a few.
    pub calls: usize,
}

fn this_network() -> u64 {
    u128::from_ne_bytes(this_host()) as u64
}

fn socket_prefix() -> String {
    format!("symwin-status-{}-", rustix::process::geteuid().as_raw())
}

impl ProcessAddress {
    pub fn fresh() -> Result<Self> {
        let process = u128::from_ne_bytes(random_token()?) as u64;
        Ok(Self { process, network: this_network(), pid: std::process::id() })
    }

    /// This user's processes on this host that have a communicator.
    pub fn all_here() -> Vec<Self> {
        let table = std::fs::read("/proc/net/unix").unwrap_or_default();
        let (table, prefix) = (String::from_utf8_lossy(&table), format!(" @{}", socket_prefix()));
        let names =
            BTreeSet::from_iter(table.lines().filter_map(|row| Some(row.split_once(&prefix)?.1)));
        let network = this_network();
        let parse = |name: &str| {
            let (pid, process) = name.split_once('-')?;
            Some(Self {
                process: u64::from_str_radix(process, 16).ok()?,
                network,
                pid: pid.parse().ok()?,
            })
        };
        names.into_iter().filter_map(parse).collect()
    }

    pub fn socket(self) -> Address {
        Address::Unix(format!("{}{}-{:x}", socket_prefix(), self.pid, self.process))
    }

    /// How to call it from here, if there is a way.
    fn door(self, registry: Option<&Registry>) -> Option<(Address, Secret)> {
        if self.network == registry.map_or_else(this_network, |own| own.address.network) {
            return Some((self.socket(), NO_SECRET));
        }
        let groups = registry?.groups();
        let doors = groups.iter().filter_map(|group| {
            let rank =
                group.limits.seat.roster.iter().position(|who| who.key.process == self.process)?;
            let (membership, (listeners, secret)) =
                group.membership.as_ref().and_then(|it| Some((it, it.listeners.get()?)))?;
            Some((membership.absent().contains(&rank), listeners[rank], *secret))
        });
        doors.min_by_key(|door| door.0).map(|(_, address, secret)| (address.into(), secret))
    }
}

impl From<&GlobalRank> for ProcessAddress {
    fn from(who: &GlobalRank) -> Self {
        Self { process: who.key.process, network: who.key.network, pid: who.pid }
    }
}

/// A query that has been sent.
pub(super) struct Inquiry {
    door: Option<(Address, Secret)>,
    query: Query,
    connection: io::Result<Connection>,
    redials: usize,
    since: Instant,
    /// The same by the time of day.
    sent: i64,
}

impl Inquiry {
    /// Sends `query` to the first process of its route.
    pub fn begin(registry: Option<&Registry>, mut query: Query) -> Self {
        let (door, since) = (query.route.remove(0).door(registry), Instant::now());
        let connection = Err(ErrorKind::HostUnreachable.into());
        let mut inquiry = Self { door, query, connection, redials: 0, since, sent: wall_clock() };
        inquiry.dial();
        inquiry
    }

    fn dial(&mut self) {
        if let Some((address, secret)) = &self.door {
            self.connection = Connection::dial(address.clone(), *secret);
            self.connection.iter_mut().for_each(|connection| connection.send(&self.query));
        }
    }

    pub fn poll(&mut self) -> Option<Answer> {
        let heard = self.connection.as_mut().map_err(|error| error.kind());
        match heard.and_then(|connection| connection.receive().map_err(|error| error.kind())) {
            Ok(None) => {
                (self.since.elapsed() >= TICK && self.is_stopped()).then_some(Answer::Stopped)
            }
            Ok(answer) => answer,
            Err(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset)
                if self.redials < REDIALS =>
            {
                self.redials += 1;
                self.dial();
                self.poll()
            }
            Err(ErrorKind::ConnectionRefused) if self.query.route.is_empty() => Some(Answer::Gone),
            Err(_) => Some(Answer::Silent),
        }
    }

    /// On this host the kernel says so, which saves waiting for it.
    fn is_stopped(&self) -> bool {
        let is_asked =
            matches!(self.door, Some((Address::Unix(_), _))) && self.query.route.is_empty();
        let peer =
            self.connection.iter().filter(|_| is_asked).find_map(|it| peer_credentials(it.as_fd()));
        let stat =
            peer.and_then(|peer| std::fs::read_to_string(format!("/proc/{}/stat", peer.pid)).ok());
        stat.is_some_and(|stat| {
            stat.rsplit_once(") ").is_some_and(|(_, state)| state.starts_with(['T', 't']))
        })
    }

    pub fn interest(&self) -> Option<PollFd<'_>> {
        self.connection.as_ref().ok().map(Connection::interest)
    }
}

/// Whom to ask next, of those that a report names.
#[derive(Clone, Copy)]
pub(super) enum Scope {
    /// Those that it waits for. A wait that began after `since` explains nothing, and is left out.
    Awaited {
        since: Instant,
    },
    /// All ranks of its communicators.
    Members,
    Nobody,
}

impl Scope {
    fn next(self, report: &mut Report) -> Vec<ProcessAddress> {
        match self {
            Self::Awaited { since } => report.waits.retain(|wait| wait.waited >= since.elapsed()),
            Self::Members => {}
            Self::Nobody => return Vec::new(),
        }
        let awaited = report.waits.iter().flat_map(|wait| &wait.awaited).flat_map(|it| &it.who);
        let members = report.places.iter().flat_map(|place| &place.roster).map(|(who, _)| who);
        awaited.chain(members).map(Into::into).collect()
    }
}

/// Adds to `snapshot` the answers of the `first` processes, and of all that those lead to.
pub(super) fn gather(
    registry: Option<&Registry>,
    first: Vec<ProcessAddress>,
    (scope, logs): (Scope, Wanted),
    mut snapshot: Snapshot,
    patience: Duration,
    is_moot: impl Fn() -> bool,
) -> Snapshot {
    let mut seen: BTreeSet<_> = snapshot.answers.keys().copied().collect();
    let first = first.into_iter().filter(|address| seen.insert(address.process));
    let mut routes: VecDeque<_> = first.map(|address| vec![address]).collect();
    let (mut asked, mut knows) = (Vec::<(Vec<ProcessAddress>, Inquiry)>::new(), BTreeSet::new());
    while !(routes.is_empty() && asked.is_empty() || is_moot()) {
        let mut answers = Vec::new();
        while asked.len() < MOST_AT_ONCE
            && let Some(route) = routes.pop_front()
        {
            match registry.filter(|own| own.address.process == route[route.len() - 1].process) {
                Some(own) => {
                    answers.push((route, Answer::Report(own.report(None, logs, Instant::now()))))
                }
                None => {
                    let knows =
                        matches!(scope, Scope::Members).then(|| knows.iter().copied().collect());
                    asked.push((
                        route.clone(),
                        Inquiry::begin(registry, Query { route, knows, logs }),
                    ));
                }
            }
        }
        for (route, mut inquiry) in std::mem::take(&mut asked) {
            let is_late = inquiry.since.elapsed() >= patience;
            match inquiry.poll().or(is_late.then_some(Answer::Silent)) {
                Some(mut answer) => {
                    if let Answer::Report(report) = &mut answer {
                        let times = Some((inquiry.sent, wall_clock()));
                        report.logs.iter_mut().for_each(|log| log.asked = times);
                    }
                    answers.push((route, answer));
                }
                None => asked.push((route, inquiry)),
            }
        }
        if answers.is_empty() {
            await_any(asked.iter().filter_map(|(_, inquiry)| inquiry.interest()), TICK / 5);
        }
        for (route, mut answer) in answers {
            if let Answer::Report(report) = &mut answer {
                report.join_runs();
                knows.extend(report.places.iter().map(|place| place.group));
                for next in scope.next(report).into_iter().filter(|next| seen.insert(next.process))
                {
                    let way = if next.door(registry).is_some() { &[] } else { &route[..] };
                    routes.push_back([way, &[next]].concat());
                }
            }
            snapshot.answers.insert(route[route.len() - 1].process, answer);
        }
    }
    snapshot
}
