//! The communicators and waits of this process.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use symwin_hal::fork::{Origin, ProcessLocal};

use super::query::{ProcessAddress, Query, Wanted};
use super::report::{Awaited, Place, Report, Wait, WaitKind};
use super::seat::Seat;
use super::server::Server;
use crate::base::{GlobalRank, MAX_RANKS, RankKey, Result};
use crate::control::blame::Subject;
use crate::control::group::{CommId, LocalGroup};
use crate::control::heartbeat::LastCall;
use crate::control::launcher::LauncherRank;
use crate::control::tcp::Connection;
use crate::trace::{self, Log, Record, Role, history};

/// How long an answer waits for a GPU's times. Two in a row are within the patience of `symwin status`.
const GPU_PATIENCE: Duration = Duration::from_millis(300);

/// A process has one, with its thread and its socket, for as long as it has a communicator.
pub(crate) struct Registry {
    pub(super) address: ProcessAddress,
    /// No other lock is taken while this one is held.
    state: Mutex<State>,
    server: Server,
    origin: Origin,
}

#[derive(Default)]
struct State {
    groups: Vec<Weak<LocalGroup>>,
    /// For a communicator and rank, the last call that was seen, and when it first was.
    calls_seen: BTreeMap<(CommId, usize), (LastCall, Instant)>,
    waits: BTreeMap<u64, Entry>,
    tickets: u64,
}

#[derive(Clone)]
struct Entry {
    seat: Arc<Seat>,
    subject: Subject,
    /// What the program calls a wait of its own.
    title: Option<String>,
    since: Instant,
    missing: Vec<usize>,
    /// When it was last known to go on, if its owner says so now and then.
    renewed: Option<Instant>,
    /// Whether it goes into the record when it ends.
    is_recorded: bool,
}

impl Entry {
    /// As the record keeps it. Between hosts a collective misses only neighbours, so it names no peer.
    fn for_record(&self, group: &LocalGroup, until: Instant) -> trace::Entry {
        let (number, signature, is_exact) = match self.subject.named(group) {
            Subject::Call(number, signature) => (number, signature, group.membership.is_none()),
            _ => (0, u64::MAX, true),
        };
        let time = |at: Instant| trace::now().saturating_sub(at.elapsed().as_nanos() as u64);
        trace::Entry {
            peer: self.missing.first().copied().filter(|_| is_exact && self.missing.len() == 1),
            made: time(self.since),
            ended: time(until),
            ..trace::Entry::new(Role::Wait, number, signature)
        }
    }
}

/// Other processes can see the wait until this is dropped.
pub(crate) struct Publication {
    registry: Arc<Registry>,
    ticket: u64,
}

impl Registry {
    pub fn own() -> Result<Arc<Self>> {
        static OWN: ProcessLocal<Mutex<Weak<Registry>>> = ProcessLocal::new();
        let mut own = OWN.lock();
        if let Some(registry) = own.upgrade() {
            return Ok(registry);
        }
        let address = ProcessAddress::fresh()?;
        let (server, state, origin) = (Server::open(address)?, Mutex::default(), Origin::here());
        let registry = Arc::new(Self { address, state, server, origin });
        registry.server.serve(Arc::downgrade(&registry));
        *own = Arc::downgrade(&registry);
        Ok(registry)
    }

    /// Who this process is, as it becomes `rank` of `size`. The job is the largest that it is a rank
    /// of: its launcher's, that of a communicator that it has, or else the new one.
    pub(super) fn global_rank(&self, rank: usize, size: usize) -> GlobalRank {
        let ProcessAddress { process, network, pid } = self.address;
        let key = RankKey { process, network, thread: 0 };
        let launched = LauncherRank::from_env().ok().map(|place| (place.rank, place.size));
        let groups = self.groups();
        let seats = groups.iter().filter(|group| !group.has_left()).map(|group| &group.limits.seat);
        let joined =
            seats.filter(|seat| seat.own.key == key).map(|seat| (seat.own.rank, seat.size));
        let jobs = launched.into_iter().chain(joined).chain([(rank, size)]);
        let rank = jobs.rev().max_by_key(|&(_, size)| size).map_or(rank, |(rank, _)| rank);
        let host = rustix::system::uname().nodename().to_string_lossy().into();
        GlobalRank::new(rank, host, pid, key)
    }

    pub fn add(&self, group: &Arc<LocalGroup>) {
        let groups = &mut self.state.lock().groups;
        groups.retain(|group| group.strong_count() > 0);
        groups.push(Arc::downgrade(group));
    }

    pub(super) fn groups(&self) -> Vec<Arc<LocalGroup>> {
        self.state.lock().groups.iter().filter_map(Weak::upgrade).collect()
    }

    pub(super) fn group_at(&self, seat: &Arc<Seat>) -> Option<Arc<LocalGroup>> {
        self.groups().into_iter().find(|group| Arc::ptr_eq(&group.limits.seat, seat))
    }

    /// Takes over a caller from another host, who has come to a heartbeat's port.
    pub fn answer(&self, connection: Connection, query: Query) {
        self.server.hand_over(connection, query);
    }

    /// `missing` are numbers in the communicator. With none, any rank may end the wait.
    pub fn publish(
        self: &Arc<Self>,
        seat: &Arc<Seat>,
        subject: Subject,
        since: Instant,
        missing: Vec<usize>,
    ) -> Publication {
        let State { waits, tickets, .. } = &mut *self.state.lock();
        *tickets += 1;
        waits.insert(
            *tickets,
            Entry {
                seat: seat.clone(),
                subject,
                title: None,
                since,
                missing,
                renewed: None,
                is_recorded: true,
            },
        );
        Publication { registry: self.clone(), ticket: *tickets }
    }

    pub fn waits_in_a_collective(&self, seat: &Arc<Seat>) -> bool {
        let is_one =
            |it: &Entry| Arc::ptr_eq(&it.seat, seat) && matches!(it.subject, Subject::Call(..));
        self.state.lock().waits.values().any(is_one)
    }

    /// Notes the time of each rank's last call, which is too dear for the call itself to do.
    pub(super) fn note_calls(&self) {
        let call = |group: &Arc<LocalGroup>| ((group.id, group.own_rank()), group.own_last_call());
        let calls: Vec<_> = self.groups().iter().map(call).collect();
        let seen = &mut self.state.lock().calls_seen;
        let dated = |(place, call)| {
            let earlier = seen.get(&place).copied().filter(|&(earlier, _)| earlier == call);
            (place, earlier.unwrap_or((call, Instant::now())))
        };
        *seen = calls.into_iter().map(dated).collect();
    }

    /// If the asker gives the communicators that it `knows`, it gets the rosters of the others.
    pub(super) fn report(
        &self,
        knows: Option<&[CommId]>,
        wanted: Wanted,
        asked: Instant,
    ) -> Report {
        let is_wanted = |group: &&Arc<LocalGroup>| wanted.group.is_none_or(|id| id == group.id);
        let groups = self.groups();
        let records = groups.iter().filter(is_wanted).map(|group| &group.record);
        let records = records.filter(|record| wanted.calls > 0 || record.has_graphs());
        Record::fetch_runs(records, Some(asked), GPU_PATIENCE);
        // A wait that fails leaves its excuse before it ends, so read them in the other order.
        let entries: Vec<_> = self.state.lock().waits.values().cloned().collect();
        self.note_calls();
        let (groups, seen) = (self.groups(), self.state.lock().calls_seen.clone());
        let is_new = |seat: &Seat| knows.is_some_and(|ids| !ids.contains(&seat.id));
        let mut places = BTreeMap::new();
        let open =
            groups.iter().filter(|group| !group.has_left() || !group.own_excuse().is_empty());
        for seat in open.map(|group| &group.limits.seat).chain(entries.iter().map(|it| &it.seat)) {
            let group = groups.iter().find(|group| Arc::ptr_eq(&group.limits.seat, seat));
            let (last_call, since) = seen.get(&(seat.id, seat.rank)).copied().unzip();
            let members = seat.roster.iter().filter(|_| is_new(seat));
            let last_call_of = |rank| group.and_then(|group| group.last_call_of(rank)).flatten();
            places.entry((seat.id, seat.rank)).or_insert_with(|| Place {
                group: seat.id,
                name: seat.name.lock().clone(),
                device: seat.device.kind().into(),
                rank: seat.rank,
                size: seat.size,
                who: seat.own.clone(),
                last_call: last_call.flatten(),
                idle: since.map_or(Duration::ZERO, |since| since.elapsed()),
                fault: group
                    .filter(|it| it.status.has_fault())
                    .map(|it| it.status.fault().to_string()),
                excuse: group.map(|group| group.own_excuse()).unwrap_or_default(),
                roster: members
                    .enumerate()
                    .map(|(rank, who)| (who.clone(), last_call_of(rank)))
                    .collect(),
            });
        }
        let mut waits = Vec::from_iter(entries.iter().map(|entry| self.describe(entry)));
        // A call and a watchdog may both publish one wait, and only one of them know for whom.
        let of = |wait: &Wait| (wait.waiter.key, wait.group, wait.kind);
        let exact = Vec::from_iter(waits.iter().filter(|wait| !wait.needs_any).map(of));
        waits.retain(|wait| !(wait.needs_any && exact.contains(&of(wait))));
        let log = |group: &Arc<LocalGroup>| {
            let (seat, record) = (&group.limits.seat, &group.record);
            let (empty, most) =
                (seat.empty_log(is_new(seat)), (wanted.calls / seat.size).max(history::DEPTH));
            let ongoing = entries.iter().filter(|entry| Arc::ptr_eq(&entry.seat, seat));
            let lacks_runs = record.lacks_runs(asked);
            let mut log = record.copy(most, Log { lacks_runs, ..empty });
            log.waits.extend(
                ongoing.map(|it| it.for_record(group, it.renewed.unwrap_or(Instant::now()))),
            );
            log
        };
        let logs = groups.iter().filter(is_wanted);
        Report { places: places.into_values().collect(), waits, logs: logs.map(log).collect() }
    }

    fn describe(&self, Entry { seat, subject, title, since, missing, .. }: &Entry) -> Wait {
        let (group, waited) = (self.group_at(seat), since.elapsed());
        let group = group.as_deref();
        let subject = group.map_or(*subject, |group| subject.named(group));
        let (mut missing, mut needs_any) = (missing.clone(), false);
        match (subject, group.and_then(|group| group.membership.as_ref())) {
            // Between hosts a rank waits for a neighbour, which passes on what it gets from others.
            (Subject::Call(..), Some(membership)) => missing = membership.holding_up(missing),
            (Subject::Add(_), _) => {}
            _ if missing.is_empty() && seat.size <= MAX_RANKS => {
                let gone = group.map(LocalGroup::gone_ranks).unwrap_or_default();
                let may_send = |rank: &usize| *rank != seat.rank && !gone.contains(rank);
                (missing, needs_any) = ((0..seat.roster.len()).filter(may_send).collect(), true);
            }
            _ => {}
        }
        let has_graphs = group.is_some_and(|group| group.record.has_graphs());
        let awaited = |rank: usize| Awaited {
            rank,
            who: seat.roster.get(rank).cloned(),
            last_call: group.filter(|_| !has_graphs).and_then(|group| group.last_call_of(rank)),
            excuse: group.map(|group| group.excuse_of(rank, waited)).unwrap_or_default(),
        };
        let own_number = group.and_then(LocalGroup::own_last_call).map(|(number, _)| number);
        Wait {
            waiter: seat.own.clone(),
            group: seat.id,
            group_name: seat.name.lock().clone(),
            kind: match subject {
                Subject::Call(number, _) => WaitKind::Collective(
                    (has_graphs || own_number >= Some(number)).then_some(number),
                ),
                Subject::Transfer if title.is_none() => WaitKind::Messages,
                Subject::Signal(wanted, seen) => WaitKind::Signal(wanted, seen),
                _ => WaitKind::Other,
            },
            subject: title.clone().unwrap_or_else(|| subject.to_string()),
            waited,
            awaited: missing.into_iter().map(awaited).collect(),
            needs_any,
        }
    }
}

impl Publication {
    pub fn update(&self, subject: Subject, missing: Vec<usize>) {
        if let Some(entry) = self.registry.state.lock().waits.get_mut(&self.ticket) {
            (entry.subject, entry.missing, entry.renewed) =
                (subject, missing, Some(Instant::now()));
        }
    }

    pub fn entitle(&self, title: &str) {
        self.registry
            .state
            .lock()
            .waits
            .entry(self.ticket)
            .and_modify(|it| it.title = Some(title.into()));
    }

    /// For a wait that is published a second time, while its cause is sought.
    pub(super) fn report_as_copy(&self) -> Wait {
        let mut state = self.registry.state.lock();
        state.waits.entry(self.ticket).and_modify(|entry| entry.is_recorded = false);
        let entry = state.waits[&self.ticket].clone();
        drop(state);
        self.registry.describe(&entry)
    }
}

impl Drop for Publication {
    fn drop(&mut self) {
        if self.registry.origin.forked() {
            return;
        }
        let Some(entry) = self.registry.state.lock().waits.remove(&self.ticket) else { return };
        if let Some(group) = self.registry.group_at(&entry.seat).filter(|_| entry.is_recorded) {
            group
                .record
                .add_wait(entry.for_record(&group, entry.renewed.unwrap_or(Instant::now())));
        }
    }
}
