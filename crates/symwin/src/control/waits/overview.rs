//! What `symwin status` shows: the reports of whole jobs, with a verdict for each communicator.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use super::graph::{Snapshot, Verdict};
use super::query::{ProcessAddress, Scope, Wanted, gather};
use super::report::{Answer, Place, Wait};
use super::words::{Words, capitalized};
use crate::base::{GlobalRank, listed};
use crate::control::blame::Subject;
use crate::control::heartbeat::LastCall;
use crate::control::launcher::lineage;
use crate::trace::{Activity, Lateness, Log, Timeline, WaitingTimes};

/// Short enough for an answer within a second.
const PATIENCE: Duration = Duration::from_millis(700);
/// The calls of all ranks of a communicator that lateness is found from, in that time.
const RECENT_CALLS: usize = 8192;
/// For whole records.
const TRACE_PATIENCE: Duration = Duration::from_secs(10);

/// For `symwin status`: the jobs of this user that have a rank on this host.
#[doc(hidden)]
#[derive(Debug)]
pub struct Overview {
    /// Those of one job are together, the largest first.
    pub groups: Vec<GroupStatus>,
    /// The processes that do not answer, and that no other has named.
    pub unknown: Vec<u32>,
}

/// One communicator. docs/status.md describes the fields.
#[doc(hidden)]
#[derive(Debug, Serialize)]
pub struct GroupStatus {
    pub job: usize,
    pub name: String,
    pub device: String,
    pub size: usize,
    pub late: Vec<usize>,
    /// Global ranks.
    pub causes: Vec<usize>,
    pub verdict: Option<String>,
    pub stragglers: Vec<usize>,
    pub ranks: Vec<RankStatus>,
}

#[doc(hidden)]
#[derive(Debug, Serialize)]
pub struct RankStatus {
    pub rank: usize,
    pub global_rank: usize,
    pub host: String,
    pub pid: u32,
    pub state: &'static str,
    pub call: Option<String>,
    pub finished: Option<bool>,
    pub seconds: Option<f64>,
    pub waits_for: Vec<usize>,
    pub lateness: Option<f64>,
}

/// The processes `pids` of this user and those under them, or with none, all.
fn chosen(pids: &[u32]) -> Vec<ProcessAddress> {
    let all = ProcessAddress::all_here().into_iter();
    let is_chosen = |pid: u32| lineage(&pid.to_string()).chain([pid]).any(|it| pids.contains(&it));
    all.filter(|address| pids.is_empty() || is_chosen(address.pid)).collect()
}

impl Overview {
    /// The records of the jobs that [`gather`](Self::gather) asks.
    pub fn timeline(pids: &[u32]) -> Timeline {
        let asked = (Scope::Members, Wanted { group: None, calls: 1 << 20 });
        let mut snapshot =
            gather(None, chosen(pids), asked, Snapshot::default(), TRACE_PATIENCE, || false);
        Timeline::new(snapshot.take_logs())
    }

    /// Asks the jobs that have one of the processes `pids` or run under one, or with none, all.
    pub fn gather(pids: &[u32]) -> Self {
        let (first, asked) =
            (chosen(pids), (Scope::Members, Wanted { group: None, calls: RECENT_CALLS }));
        let mut snapshot =
            gather(None, first.clone(), asked, Snapshot::default(), PATIENCE, || false);
        let logs = snapshot.take_logs();
        for answer in snapshot.answers.values_mut() {
            if let Answer::Report(report) = answer {
                report.waits.retain(Wait::is_settled);
            }
        }
        let mut by_group = BTreeMap::<_, Vec<&Place>>::new();
        for answer in snapshot.answers.values() {
            if let Answer::Report(report) = answer {
                report
                    .places
                    .iter()
                    .for_each(|place| by_group.entry(place.group).or_default().push(place));
            }
        }
        let waiting = WaitingTimes::of(&logs);
        let groups: Vec<_> = by_group
            .into_values()
            .map(|places| Group::new(&snapshot, places, &logs, &waiting))
            .collect();
        let jobs = jobs(&groups);
        let is_unknown = |address: &&ProcessAddress| {
            matches!(snapshot.answers.get(&address.process), Some(Answer::Stopped | Answer::Silent))
                && !jobs.contains_key(&address.process)
        };
        let unknown = first.iter().filter(is_unknown).map(|address| address.pid).collect();
        let status = |group: &Group<'_>| group.status(jobs[&group.places[0].who.key.process]);
        let mut groups: Vec<_> = groups.iter().map(status).collect();
        groups.sort_by_cached_key(|it| {
            (it.job, std::cmp::Reverse(it.size), it.name.clone(), it.device.clone())
        });
        Self { groups, unknown }
    }
}

/// Numbers the jobs, and gives that of each process. Those that share a communicator are in one job.
fn jobs(groups: &[Group<'_>]) -> BTreeMap<u64, usize> {
    let (mut jobs, mut rest, mut number) = (BTreeMap::new(), Vec::from_iter(groups), 0);
    rest.sort_by_key(|group| group.members.values().map(|(who, _)| who.pid).min());
    while !rest.is_empty() {
        let is_linked =
            |group: &&Group<'_>| group.processes().any(|process| jobs.contains_key(&process));
        let linked = rest.iter().position(is_linked);
        number += usize::from(linked.is_none());
        jobs.extend(rest.remove(linked.unwrap_or(0)).processes().map(|process| (process, number)));
    }
    jobs
}

struct Group<'a> {
    snapshot: &'a Snapshot,
    /// Those of the ranks that have answered.
    places: Vec<&'a Place>,
    /// By rank. While a communicator is being made, some are not known.
    members: BTreeMap<usize, (&'a GlobalRank, LastCall)>,
    logs: Vec<&'a Log>,
    lateness: Lateness,
}

impl<'a> Group<'a> {
    fn new(
        snapshot: &'a Snapshot,
        places: Vec<&'a Place>,
        logs: &'a [Log],
        waiting: &WaitingTimes,
    ) -> Self {
        let mut members = BTreeMap::new();
        for (rank, (who, call)) in places.iter().flat_map(|place| place.roster.iter().enumerate()) {
            let (_, latest) = members.entry(rank).or_insert((who, None));
            *latest = (*call).max(*latest);
        }
        members.extend(places.iter().map(|place| (place.rank, (&place.who, place.last_call))));
        let logs = Vec::from_iter(logs.iter().filter(|log| log.group == places[0].group));
        Self {
            snapshot,
            lateness: Lateness::of(places[0].size, &logs, waiting),
            logs,
            places,
            members,
        }
    }

    fn processes(&self) -> impl Iterator<Item = u64> {
        self.members.values().map(|(who, _)| who.key.process)
    }

    fn wait_of(&self, who: &GlobalRank) -> Option<&'a Wait> {
        let here = self.snapshot.waits_of(who).filter(|wait| wait.group == self.places[0].group);
        here.max_by_key(|wait| wait.waited)
    }

    fn status(&self, job: usize) -> GroupStatus {
        let Place { group, name, device, size, .. } = self.places[0];
        let roster: Vec<_> = self.members.values().map(|(who, _)| (*who).clone()).collect();
        let waits: Vec<_> = roster.iter().filter_map(|who| self.wait_of(who)).collect();
        let (words, verdict) = (Words::new(*group, &roster), Verdict::of(self.snapshot, &waits));
        let fault = self.places.iter().find_map(|place| place.fault.as_ref());
        let number =
            |who: &GlobalRank| self.members.iter().find(|it| it.1.0.key == who.key).map(|it| *it.0);
        let is_world = self.members.iter().all(|(&rank, (who, _))| who.rank == rank);
        let globally =
            || format!("global {}", listed(&Vec::from_iter(roster.iter().map(|who| who.rank))));
        let is_whole = is_world && !self.has_larger();
        GroupStatus {
            job,
            name: name
                .clone()
                .unwrap_or_else(|| if is_whole { "world".into() } else { globally() }),
            device: device.clone(),
            size: *size,
            late: verdict.ranks(number),
            causes: verdict.causes().iter().map(|who| who.rank).collect(),
            verdict: match fault {
                _ if !waits.is_empty() => Some(tell(&words, &verdict, &waits)),
                Some(fault) => {
                    fault.lines().next().map(|it| format!("The communicator has failed: {it}"))
                }
                None => self.tell_of_stragglers(&words),
            },
            stragglers: self.lateness.stragglers(),
            ranks: self
                .members
                .iter()
                .map(|(&rank, &(who, call))| self.rank(rank, who, call))
                .collect(),
        }
    }

    fn tell_of_stragglers(&self, words: &Words<'_>) -> Option<String> {
        let (Lateness { calls, span, .. }, ranks) = (&self.lateness, self.lateness.stragglers());
        let most = ranks.iter().filter_map(|&rank| self.lateness.share(rank)).reduce(f64::max)?;
        let slow = || ranks.iter().filter_map(|rank| Some(self.members.get(rank)?.0));
        Some(format!(
            "{} kept the others waiting for {}{:.1}% of the last {:.1} s ({calls} calls){}",
            capitalized(words.ranks(slow())),
            if ranks.len() > 1 { "up to " } else { "" },
            100.0 * most,
            span.as_secs_f64(),
            words.whereabouts(slow())
        ))
    }

    /// Whether one of its ranks is also in a communicator of more.
    fn has_larger(&self) -> bool {
        let Place { who, size, .. } = self.places[0];
        matches!(self.snapshot.answers.get(&who.key.process), Some(Answer::Report(report))
            if report.places.iter().any(|place| place.who.key == who.key && place.size > *size))
    }

    fn rank(&self, rank: usize, who: &GlobalRank, last_call: LastCall) -> RankStatus {
        let (place, wait) = (self.snapshot.place(who, self.places[0].group), self.wait_of(who));
        let last_call =
            last_call.map(|(number, signature)| Subject::Call(number, signature).to_string());
        let recorded = self.logs.iter().find(|log| log.rank == rank).and_then(|log| log.activity());
        let (call, finished, time) = match (wait, recorded) {
            (Some(wait), _) => (Some(wait.subject.clone()), Some(false), Some(wait.waited)),
            (None, Some(Activity { call, has_ended, time })) => (Some(call), has_ended, Some(time)),
            (None, None) => (last_call, None, place.map(|place| place.idle)),
        };
        let awaited =
            wait.into_iter().filter(|wait| !wait.needs_any).flat_map(|wait| &wait.awaited);
        RankStatus {
            rank,
            global_rank: who.rank,
            host: who.host.clone(),
            pid: who.pid,
            state: match (self.snapshot.answers.get(&who.key.process), place) {
                _ if wait.is_some() => "waiting",
                (_, Some(_)) if self.snapshot.waits_of(who).next().is_some() => "elsewhere",
                (_, Some(_)) => "running",
                (Some(Answer::Stopped), _) => "stopped",
                (Some(Answer::Silent) | None, _) => "silent",
                (Some(Answer::Gone | Answer::Report(_)), _) => "gone",
            },
            call,
            finished,
            seconds: time.map(|time| (time.as_secs_f64() * 10.0).round() / 10.0),
            waits_for: awaited.map(|awaited| awaited.rank).collect(),
            lateness: self.lateness.share(rank).map(|share| (share * 1e4).round() / 1e4),
        }
    }
}

/// As in "Ranks 0, 1 have waited 42 s in all_reduce #7 for rank 2", with all that explains it.
fn tell(words: &Words<'_>, verdict: &Verdict<'_>, waits: &[&Wait]) -> String {
    let mut by_subject = BTreeMap::<_, Vec<_>>::new();
    waits.iter().for_each(|wait| by_subject.entry(&wait.subject).or_default().push(wait));
    let clause = |(subject, waits): (&&String, &Vec<&&Wait>)| {
        let longest = waits.iter().map(|wait| wait.waited).max().unwrap_or_default().as_secs_f64();
        let who = words.ranks(waits.iter().map(|wait| &wait.waiter));
        format!(
            "{who} {} waited {longest:.1} s in {subject}",
            if waits.len() == 1 { "has" } else { "have" }
        )
    };
    let clauses = by_subject.iter().map(clause).collect::<Vec<_>>().join(", and ");
    let link = if by_subject.len() == 1 { " for" } else { ", because of" };
    format!("{}{link} {}{}", capitalized(clauses), words.awaited(verdict), words.details(verdict))
}
