//! Logs as the dumps of torch's flight recorder, which its analyser `torchfrtrace` reads.
//!
//! The analyser takes every entry for a call of its whole group, and pairs entries by their numbers. So
//! messages are left out, and each communicator begins at a number that all its ranks still have.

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
    entries: Vec<Collective>,
}

#[derive(Clone, Debug, Serialize)]
struct GroupConfig {
    name: String,
    desc: String,
    /// The global ranks, as Python prints a list.
    ranks: String,
}

#[derive(Debug, Serialize)]
struct Collective {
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

/// The dump of each global rank.
pub(super) fn dumps(logs: &[Log]) -> Result<BTreeMap<usize, Dump>> {
    let (mut groups, mut processes) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
    for log in logs {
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
        for log in logs {
            let empty = Dump { version: "2.10", pg_config: BTreeMap::new(), entries: Vec::new() };
            let dump = dumps.entry(log.who.rank).or_insert(empty);
            dump.pg_config.insert(group.config.name.clone(), group.config.clone());
            let kept = log.collectives().filter(|entry| entry.number > group.skipped);
            dump.entries.extend(kept.filter_map(|entry| group.collective(log, entry)));
        }
    }
    for Dump { entries, .. } in dumps.values_mut() {
        entries.sort_by_key(|entry| entry.time_created_ns);
        entries.iter_mut().enumerate().for_each(|(index, entry)| entry.record_id = index);
    }
    Ok(dumps)
}

struct Group {
    config: GroupConfig,
    /// The last collective that is left out.
    skipped: u64,
    /// The first that has not ended on every rank, or for which a rank has made another.
    stuck: u64,
}

impl Group {
    fn of(logs: &[&Log]) -> Self {
        let members = logs.iter().map(|log| &log.members).max_by_key(|members| members.len());
        let config = GroupConfig {
            name: hex::encode(&logs[0].group[..8]),
            desc: logs[0].name.clone().unwrap_or_else(|| "undefined".into()),
            ranks: format!("{:?}", members.unwrap_or(&Vec::new())),
        };
        let before = |entry: &Entry| entry.number - u64::from(entry.role == Role::Collective);
        let lost = logs.iter().filter_map(|log| log.calls.first()).map(before).max();
        let last = logs.iter().map(|log| log.calls.last().map_or(0, |entry| entry.number));
        let made_by_all = last.min().unwrap_or(0);
        let ended = logs.iter().map(|log| log.collectives().filter(|it| log.has_ended(it)).last());
        let ended_on_all = ended.map(|last| last.map_or(0, |it| it.number)).min().unwrap_or(0);
        let calls =
            logs.iter().flat_map(|log| log.collectives().map(|it| (it.number, it.signature)));
        let calls = Vec::from_iter(BTreeSet::from_iter(calls));
        let disputed = calls.windows(2).find(|pair| pair[0].0 == pair[1].0);
        Self {
            config,
            skipped: lost.unwrap_or(0).max(made_by_all.saturating_sub(KEPT) / KEPT * KEPT),
            stuck: disputed.map_or(u64::MAX, |pair| pair[0].0).min(ended_on_all + 1),
        }
    }

    fn collective(&self, log: &Log, entry: &Entry) -> Option<Collective> {
        let Signature { kind, count, dtype, .. } = entry.call()?;
        let count = if kind.reduces() || kind.moves() { count } else { 0 };
        let sizes = |is_split| vec![vec![if is_split { count * log.size } else { count }]];
        Some(Collective {
            record_id: 0,
            process_group: (self.config.name.clone(), self.config.desc.clone()),
            collective_seq_id: entry.number,
            p2p_seq_id: 0,
            is_p2p: false,
            // The analyser of torch 2.11 refuses the names of other libraries.
            profiling_name: format!("nccl:{}", name_of(kind)),
            input_sizes: sizes(kind.splits_input()),
            output_sizes: sizes(kind.splits_output()),
            input_dtypes: vec![dtype.to_string()],
            output_dtypes: vec![dtype.to_string()],
            state: match entry.number < self.stuck {
                true => "completed",
                false if log.is_on_gpu && entry.begun == 0 => "scheduled",
                false => "started",
            },
            time_created_ns: log.at(entry.made),
            frames: vec![Frame { name: entry.to_string(), filename: "symwin", line: entry.number }],
        })
    }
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
