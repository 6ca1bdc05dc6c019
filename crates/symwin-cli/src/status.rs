//! `symwin status`

use std::collections::BTreeSet;
use std::io::IsTerminal;
use std::time::Duration;

use symwin::{Error, GroupStatus, Overview, RankStatus, Result};

use crate::{json, say};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print a list of communicators, as JSON. With --watch, each list is one line
    #[arg(long)]
    json: bool,
    /// Ask again every second, until interrupted
    #[arg(long)]
    watch: bool,
    /// Ask only the jobs that have a rank or a launcher with one of these process ids
    pids: Vec<u32>,
}

pub fn main(Arguments { json: as_json, watch, pids }: &Arguments) -> Result<()> {
    loop {
        let overview = Overview::gather(pids);
        if !pids.is_empty() && overview.groups.is_empty() && overview.unknown.is_empty() {
            return Err(Error::InvalidArgument(format!(
                "no process of yours among {pids:?} has a communicator"
            )));
        }
        let text = match (as_json, watch) {
            (true, false) => json(&overview.groups)?,
            (true, true) => {
                serde_json::to_string(&overview.groups).map_err(|e| Error::os("writing JSON", e))?
            }
            (false, true) if std::io::stdout().is_terminal() => {
                format!("\x1b[H\x1b[2J{}", render(&overview))
            }
            (false, _) => render(&overview),
        };
        say(text)?;
        if !watch || reader_has_gone() {
            return Ok(());
        }
        std::thread::sleep(Duration::from_secs(1));
    }
}

fn reader_has_gone() -> bool {
    use rustix::event::{PollFd, PollFlags, poll};
    let output = std::io::stdout();
    poll(&mut [PollFd::new(&output, PollFlags::empty())], Some(&Default::default())) == Ok(1)
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn render(Overview { groups, unknown }: &Overview) -> String {
    let mut blocks: Vec<_> = groups.chunk_by(|a, b| a.job == b.job).map(job).collect();
    blocks.extend(unknown.iter().map(|pid| {
        format!("Process {pid} has a communicator, and is stopped or does not answer.")
    }));
    if blocks.is_empty() { "You have no jobs on this host.".into() } else { blocks.join("\n\n") }
}

fn job(groups: &[GroupStatus]) -> String {
    let ranks = || groups.iter().flat_map(|group| &group.ranks);
    let count = BTreeSet::from_iter(ranks().map(|rank| (rank.global_rank, rank.pid))).len();
    let hosts = BTreeSet::from_iter(ranks().map(|rank| &rank.host)).len();
    let mut blocks = vec![format!(
        "Job {}: {} on {}",
        groups[0].job,
        counted(count, "rank"),
        counted(hosts, "host")
    )];
    let mut shared: Vec<Vec<&GroupStatus>> = Vec::new();
    for group in groups {
        match shared.iter_mut().find(|others| are_one_group(others[0], group)) {
            Some(others) => others.push(group),
            None => shared.push(vec![group]),
        }
    }
    blocks.extend(shared.iter().map(|communicators| table(communicators)));
    let verdict =
        |group: &GroupStatus| Some(format!("{}: {}.", group.name, group.verdict.as_ref()?));
    // The communicators of one group may find the same slow ranks.
    let only_slow = |it: &GroupStatus| {
        !it.stragglers.is_empty() && it.ranks.iter().all(|rank| rank.state != "waiting")
    };
    for communicators in &mut shared {
        communicators.retain(|it| it.verdict.is_some());
        communicators.dedup_by(|a, b| only_slow(a) && only_slow(b) && a.stragglers == b.stragglers);
    }
    let verdicts: Vec<_> = shared.into_iter().flatten().filter_map(verdict).collect();
    blocks.extend(verdicts.is_empty().then(|| "No rank is kept waiting.".into()));
    [blocks, verdicts].concat().join("\n\n")
}

/// Whether two communicators have the same name and ranks, as those of one group of torch do.
fn are_one_group(a: &GroupStatus, b: &GroupStatus) -> bool {
    let who = |rank: &RankStatus| (rank.rank, rank.global_rank, rank.pid);
    (&a.name, a.size) == (&b.name, b.size) && a.ranks.iter().map(who).eq(b.ranks.iter().map(who))
}

/// Least for the communicator in which a rank waits, or else is in a call, or else has made its last.
fn staleness(rank: &RankStatus) -> impl PartialOrd {
    let since = rank.call.as_ref().and(rank.seconds).unwrap_or(f64::INFINITY);
    (rank.state != "waiting", rank.finished != Some(false), since)
}

/// The table of one group's communicators.
fn table(communicators: &[&GroupStatus]) -> String {
    let group = communicators[0];
    let row = |index: usize| {
        let places = || communicators.iter().map(|it| &it.ranks[index]);
        let rank = places().fold(&group.ranks[index], |best, rank| {
            if staleness(rank) < staleness(best) { rank } else { best }
        });
        let lateness = places().filter_map(|rank| rank.lateness).reduce(f64::max);
        let call = match (&rank.call, rank.seconds, rank.finished) {
            (Some(call), Some(seconds), Some(false)) => format!("in {call} for {seconds:.1} s"),
            (Some(call), Some(seconds), Some(true)) => {
                format!("finished {call}, {seconds:.1} s ago")
            }
            (Some(call), Some(seconds), _) => format!("last began {call}, {seconds:.1} s ago"),
            (Some(call), None, _) => format!("last began {call}"),
            (None, Some(_), _) => "no call yet".into(),
            (None, None, _) => String::new(),
        };
        let RankStatus { global_rank, host, pid, state, .. } = rank;
        [
            rank.rank.to_string(),
            global_rank.to_string(),
            host.clone(),
            pid.to_string(),
            state.to_string(),
            lateness.map_or("-".into(), |share| format!("{:.1}%", 100.0 * share)),
            call,
        ]
    };
    let head = ["rank", "global", "host", "process", "state", "late", "call"].map(String::from);
    let rows: Vec<_> = [head].into_iter().chain((0..group.ranks.len()).map(row)).collect();
    let widths: [_; 7] =
        std::array::from_fn(|i| rows.iter().map(|row| row[i].len()).max().unwrap_or(0));
    let line = |row: &[String; 7]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("  {cell:width$}"));
        format!("\n{}", cells.collect::<String>().trim_end())
    };
    let devices = BTreeSet::from_iter(communicators.iter().map(|it| it.device.as_str()));
    let devices = Vec::from_iter(devices).join(" and ");
    let title = format!("{} ({} on {devices})", group.name, counted(group.size, "rank"));
    title + &rows.iter().map(line).collect::<String>()
}
