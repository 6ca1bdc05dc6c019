//! Logs as the dumps of torch's flight recorder, which its analyser `torchfrtrace` reads.
//!
//! The analyser takes every entry for a call of its whole group, and pairs entries by their numbers. So
//! the messages from one rank to another are a group of their own, and each group begins at a number
//! that all its ranks still have.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::entry::{Entry, Role};
use super::log::Log;
use crate::base::{Result, invalid};
use crate::plan::{Kind, Signature, no_data};

/// A dump has this many collectives of a communicator or up to twice as many, as the analyser's time
/// grows with their square. It begins after a multiple of this, so that hosts agree on where.
const KEPT: u64 = 4096;

/// What one rank's file holds.
#[doc(hidden)]
#[derive(Debug, Serialize)]
pub struct Dump {
    version: &'static str,
    pg_config: BTreeMap<String, GroupConfig>,
    entries: Vec<Call>,
}

#[derive(Clone, Debug, Serialize)]
struct GroupConfig {
    name: String,
    desc: String,
    /// The global ranks, as Python prints a list.
    ranks: String,
}

#[derive(Debug, Serialize)]
struct Call {
    record_id: usize,
    process_group: (String, String),
    collective_seq_id: u64,
    p2p_seq_id: u64,
    is_p2p: bool,
    profiling_name: String,
    input_sizes: Vec<Vec<usize>>,
    output_sizes: Vec<Vec<usize>>,
    input_dtypes: Vec<String>,
    output_dtypes: Vec<String>,
    state: &'static str,
    time_created_ns: i64,
    frames: Vec<Frame>,
}

/// The analyser prints frames, so one carries the call with all its arguments.
#[derive(Debug, Serialize)]
struct Frame {
    name: String,
    filename: &'static str,
    line: u64,
}

/// The dump of each global rank whose calls are known. Only a GPU can tell those of replays.
pub(super) fn dumps(logs: &[Log]) -> Result<BTreeMap<usize, Dump>> {
    let (mut groups, mut processes) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
    let unknown = logs.iter().filter(|log| log.has_graphs && log.lacks_runs);
    let unknown = BTreeSet::from_iter(unknown.map(|log| log.who.key));
    for log in logs.iter().filter(|log| !unknown.contains(&log.who.key)) {
        let (who, first) = (&log.who, *processes.entry(log.who.rank).or_insert(&log.who));
        if first.key.process != who.key.process {
            return Err(invalid!(
                "processes {} and {} both have the global rank {}, and the flight recorder's \
                 files are for one job; give a process id of that job",
                first.pid,
                who.pid,
                who.rank
            ));
        }
        groups.entry(log.group).or_default().push(log);
    }
    let mut dumps = BTreeMap::new();
    for logs in groups.values() {
        let group = Group::of(logs);
        let pairs = group.pairs(logs);
        for log in logs {
            let empty = Dump { version: "2.10", pg_config: BTreeMap::new(), entries: Vec::new() };
            let dump = dumps.entry(log.who.rank).or_insert(empty);
            dump.pg_config.insert(group.config.name.clone(), group.config.clone());
            let kept = log.collectives().filter(|entry| entry.number > group.skipped);
            dump.entries.extend(kept.filter_map(|entry| group.call(log, entry)));
            let mut by_line = BTreeMap::<_, Vec<_>>::new();
            log.calls.iter().for_each(|call| by_line.entry(call.line()).or_default().push(call));
            for (line, pair) in pairs.range((log.rank, 0)..(log.rank + 1, 0)) {
                dump.pg_config.insert(pair.config.name.clone(), pair.config.clone());
                let kept = by_line.get(&Some(line.1)).into_iter().flatten();
                let kept = kept.filter(|entry| entry.sequence > pair.skipped);
                dump.entries.extend(kept.filter_map(|entry| pair.call(log, entry)));
            }
        }
    }
    for Dump { entries, .. } in dumps.values_mut() {
        entries.sort_by_key(|entry| entry.time_created_ns);
        entries.iter_mut().enumerate().for_each(|(index, entry)| entry.record_id = index);
    }
    Ok(dumps)
}

#[derive(Clone)]
struct Group {
    config: GroupConfig,
    /// The global ranks. Those of a pair are its sender and its receiver.
    members: Vec<usize>,
    /// The last call that is left out.
    skipped: u64,
    /// The first that has not ended on every rank that can tell, or for which a rank has made another.
    stuck: u64,
}

impl Group {
    fn of(logs: &[&Log]) -> Self {
        let members = logs.iter().map(|log| log.members.clone()).max_by_key(Vec::len);
        let members = members.unwrap_or_default();
        let config = GroupConfig {
            name: hex::encode(&logs[0].group[..8]),
            desc: logs[0].name.clone().unwrap_or_else(|| "undefined".into()),
            ranks: format!("{members:?}"),
        };
        let before = |entry: &Entry| entry.number - u64::from(entry.role == Role::Collective);
        let firsts = logs.iter().filter_map(|log| log.collectives().next().or(log.calls.first()));
        let lost = firsts.map(before).max();
        let last = logs.iter().map(|log| log.calls.last().map_or(0, |entry| entry.number));
        let made_by_all = last.min().unwrap_or(0);
        let timed = logs.iter().filter(|log| !log.lacks_runs);
        let ended = timed.map(|log| log.collectives().filter(|it| log.has_ended(it)).last());
        let ended_on_all = ended.map(|last| last.map_or(0, |it| it.number)).min().unwrap_or(0);
        let calls =
            logs.iter().flat_map(|log| log.collectives().map(|it| (it.number, it.signature)));
        let calls = Vec::from_iter(BTreeSet::from_iter(calls));
        let disputed = calls.windows(2).find(|pair| pair[0].0 == pair[1].0);
        Self {
            config,
            members,
            skipped: skipped(lost.unwrap_or(0), made_by_all),
            stuck: disputed.map_or(u64::MAX, |pair| pair[0].0).min(ended_on_all + 1),
        }
    }

    /// The group of each rank's messages on each [line](Entry::line). A replay repeats a message under
    /// its old number, so a communicator with graphs has none.
    fn pairs(&self, logs: &[&Log]) -> BTreeMap<(usize, usize), Self> {
        let mut ends = BTreeMap::new();
        for log in logs.iter().filter(|_| !logs.iter().any(|log| log.has_graphs)) {
            let firsts =
                log.calls.iter().rev().filter_map(|it| Some((it.line()?, it.sequence - 1)));
            let mut lost = BTreeMap::new();
            lost.extend(firsts);
            for &(line, made) in log.messages.iter().filter(|(line, _)| line / 2 != log.rank) {
                ends.insert((log.rank, line), (lost.get(&line).copied().unwrap_or(made), made));
            }
        }
        let mut pairs = BTreeMap::new();
        for (&(rank, line), own) in &ends {
            let (peer, sends) = (line / 2, line % 2 == 1);
            let other_end = (peer, 2 * rank + usize::from(!sends));
            let is_here = logs.iter().any(|log| log.rank == peer);
            let other = ends.get(&other_end).unwrap_or(if is_here { &(0, 0) } else { own });
            let places = if sends { [rank, peer] } else { [peer, rank] };
            let [Some(&from), Some(&to)] = places.map(|it| self.members.get(it)) else { continue };
            let config = GroupConfig {
                name: format!("{}-{from}-{to}", self.config.name),
                desc: format!("{}: messages from {from} to {to}", self.config.desc),
                ranks: format!("{:?}", [from.min(to), from.max(to)]),
            };
            let made_by_both = own.1.min(other.1);
            let (skipped, stuck) = (skipped(own.0.max(other.0), made_by_both), made_by_both + 1);
            let pair = Self { config, members: vec![from, to], skipped, stuck };
            pairs.extend([((rank, line), pair.clone()), (other_end, pair)]);
        }
        pairs
    }

    fn call(&self, log: &Log, entry: &Entry) -> Option<Call> {
        let Signature { kind, count, dtype, .. } = entry.call()?;
        let is_p2p = entry.is_message();
        let count = if is_p2p || kind.reduces() || kind.moves() { count } else { 0 };
        let number = if is_p2p { entry.sequence } else { entry.number };
        // The analyser numbers a group's ranks in the order of their global ranks.
        let from = usize::from(!self.members.is_sorted());
        let name = match entry.role {
            Role::Send => format!("send {from}->{}", 1 - from),
            Role::Receive => format!("recv {}<-{from}", 1 - from),
            _ => name_of(kind).into(),
        };
        let sizes = |is_split| vec![vec![if is_split { count * log.size } else { count }]];
        Some(Call {
            record_id: 0,
            process_group: (self.config.name.clone(), self.config.desc.clone()),
            collective_seq_id: number,
            p2p_seq_id: if is_p2p { number } else { 0 },
            is_p2p,
            // The analyser of torch 2.11 refuses the names of other libraries.
            profiling_name: format!("nccl:{name}"),
            input_sizes: sizes(kind.splits_input()),
            output_sizes: sizes(kind.splits_output()),
            input_dtypes: vec![dtype.to_string()],
            output_dtypes: vec![dtype.to_string()],
            state: match number < self.stuck {
                true => "completed",
                false if log.is_on_gpu && !log.lacks_runs && entry.begun == 0 => "scheduled",
                false => "started",
            },
            time_created_ns: log.at(entry.made),
            frames: vec![Frame { name: entry.to_string(), filename: "symwin", line: number }],
        })
    }
}

/// How many of a group's calls are left out, if so many are `lost` and all its ranks have `made` so many.
fn skipped(lost: u64, made: u64) -> u64 {
    lost.max(made.saturating_sub(KEPT) / KEPT * KEPT)
}

/// The nearest of the collectives that the analyser knows.
fn name_of(kind: Kind) -> &'static str {
    use Kind::*;
    match kind {
        AllReduce | Reduce | ReduceScatter | Broadcast | AllGather | Gather | Scatter => {
            kind.name()
        }
        AllToAll | UnevenAllToAll => "all_to_all",
        no_data!() => "all_reduce_barrier",
    }
}
