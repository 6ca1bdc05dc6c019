//! `symwin tune`: times each algorithm of a collective at each size, and saves where they cross.

use std::ffi::OsString;

use symwin::{Comm, Error, Result, SwitchOvers, Tuning};

use super::Operation::{self, *};
use super::case::{Buffers, Case};
use super::clock::{Clock, Pace};
use super::{Job, Memory, binary};

const COLLECTIVES: [Operation; 8] =
    [AllReduce, Reduce, ReduceScatter, Broadcast, AllGather, Gather, Scatter, AllToAll];
/// The least bytes for a pair of ranks that are timed. Shorter calls are left to the one-shot.
const LEAST: usize = 1 << 10;
/// Everything is timed so often, and the best time counts. A round has all sizes of all collectives, so that
/// other work on the machine must last through the whole run to spoil a time.
const ROUNDS: usize = 3;
/// A size moves from its built-in value only if that gains this factor at each size that it passes.
const LEAST_GAIN: f64 = 1.1;
/// Sizes that force the one-shot, the two-shot, and the algorithms for large calls.
const FORCED: [SwitchOvers; 3] = [
    SwitchOvers { one_shot: usize::MAX, two_shot: 0 },
    SwitchOvers { one_shot: 0, two_shot: usize::MAX },
    SwitchOvers { one_shot: 0, two_shot: 0 },
];

/// The seconds of each of [`FORCED`] at one size, and infinity where it cannot run. One table serves ordinary
/// memory and windows, so they are the geometric means of both.
type Times = [f64; 3];

#[derive(clap::Args)]
pub struct Arguments {
    /// The collectives to tune [default: all]
    #[arg(value_parser = collective)]
    collectives: Vec<Operation>,
    #[command(flatten)]
    job: Job,
}

fn collective(name: &str) -> Result<Operation, String> {
    let found = COLLECTIVES.into_iter().find(|collective| collective.name() == name);
    found.ok_or_else(|| format!("it takes {}", COLLECTIVES.map(Operation::name).join(", ")))
}

/// `command` is how to start this same command again.
pub fn main(arguments: &Arguments, command: &[OsString]) -> Result<u8> {
    let named = &arguments.collectives[..];
    arguments
        .job
        .run(command, |comm| run(comm, if named.is_empty() { &COLLECTIVES } else { named }))
}

fn run(mut comm: Comm, collectives: &[Operation]) -> Result<()> {
    let (ranks, leads) = (comm.size(), comm.rank() == 0);
    if ranks < 2 || comm.mapped_ranks().len() < ranks {
        return Err(Error::InvalidArgument("tuning takes two or more ranks on one host".into()));
    }
    let say = |line: String| if leads { crate::say(line) } else { Ok(()) };
    let (clock, mut tuning) = (Clock::new(&mut comm)?, Tuning::new());
    say(format!(
        "{ranks} ranks ({}); results checked\nEach algorithm takes calls up to this size for a pair of ranks.\n\n{:15}{:>10}{:>12}{:>10}{:>12}",
        comm.interconnect(),
        "",
        "one-shot",
        "(built in)",
        "two-shot",
        "(built in)"
    ))?;
    let mut times = vec![Vec::new(); collectives.len()];
    for _ in 0..ROUNDS {
        for (&collective, times) in collectives.iter().zip(&mut times) {
            measure(&mut comm, &clock, collective, times)?;
        }
    }
    for (&collective, times) in collectives.iter().zip(&times) {
        let (name, built_in) = (collective.name(), force(&mut comm, collective, None));
        let best = best_sizes(times, built_in);
        let [a, b, c, d] = [best.one_shot, built_in.one_shot, best.two_shot, built_in.two_shot]
            .map(|bytes| if bytes == 0 { "-".into() } else { binary(bytes) });
        say(format!("{name:15}{a:>10}{b:>12}{c:>10}{d:>12}"))?;
        tuning.insert(name, best);
    }
    let saved = leads.then(|| comm.save_tuning(tuning));
    comm.close()?;
    saved.map_or(Ok(()), |path| say(format!("\nsaved in {}", path?.display())))
}

/// Gives `collective` these sizes or its built-in ones, and tells what they come to.
fn force(comm: &mut Comm, collective: Operation, sizes: Option<SwitchOvers>) -> SwitchOvers {
    // SAFETY: all ranks run the same steps, none of which depends on a rank's own times.
    unsafe { comm.use_tuning(&Tuning::from_iter(sizes.map(|sizes| (collective.name(), sizes)))) };
    comm.switch_overs(&collective.name()).unwrap_or(FORCED[2])
}

/// Collective. Lowers the `best` times from [`LEAST`] on, at each double, while a short algorithm has room.
fn measure(
    comm: &mut Comm,
    clock: &Clock,
    collective: Operation,
    best: &mut Vec<Times>,
) -> Result<()> {
    let [one, two, _] = FORCED.map(|sizes| force(comm, collective, Some(sizes)));
    let (room, most) = ([one.one_shot, two.two_shot, usize::MAX], one.one_shot.max(two.two_shot));
    let count = comm.size() * most / size_of::<f32>();
    let mut buffers = Buffers::new(comm, count, count, |x| x)?;
    best.resize((0..).take_while(|index| LEAST << index <= most).count(), [f64::INFINITY; 3]);
    for (index, times) in best.iter_mut().enumerate() {
        let bytes = LEAST << index;
        let case = Case::with_part(collective, bytes / size_of::<f32>(), comm);
        for algorithm in (0..3).filter(|&it| bytes <= room[it]) {
            force(comm, collective, Some(FORCED[algorithm]));
            let mut time = |memory| case.measure(comm, (clock, Pace::Brief), &mut buffers, memory);
            let seconds = (time(Memory::Plain)? * time(Memory::Window)?).sqrt();
            times[algorithm] = times[algorithm].min(seconds);
        }
    }
    Ok(())
}

/// The sizes that lose the least, over all of `times`, against the fastest algorithm at each. So one
/// time that is off does not move them far.
fn best_sizes(times: &[Times], built_in: SwitchOvers) -> SwitchOvers {
    let algorithm = |sizes: SwitchOvers, index: usize| {
        let ends = [sizes.one_shot, sizes.two_shot, usize::MAX];
        ends.iter().take_while(|&&end| LEAST << index > end).count()
    };
    let loss = |&sizes: &SwitchOvers| -> f64 {
        let at = |(index, times): (usize, &Times)| {
            let chosen = algorithm(sizes, index);
            let penalty = if chosen == algorithm(built_in, index) { 1.0 } else { LEAST_GAIN };
            (penalty * times[chosen] / times.iter().copied().fold(f64::INFINITY, f64::min)).ln()
        };
        times.iter().enumerate().map(at).sum()
    };
    let end = |count: usize| (LEAST << count) / 2;
    let sizes = |ones, twos| SwitchOvers {
        one_shot: end(ones),
        two_shot: if twos > ones { end(twos) } else { 0 },
    };
    let all = (0..=times.len()).flat_map(|twos| (0..=twos).map(move |ones| sizes(ones, twos)));
    [built_in].into_iter().chain(all).min_by(|a, b| loss(a).total_cmp(&loss(b))).unwrap_or(built_in)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sizes_are_where_the_times_cross_whatever_one_outlier_says() {
        let sizes = |times: &[Times]| {
            let best = best_sizes(times, SwitchOvers { one_shot: 64 * LEAST, two_shot: 0 });
            (best.one_shot, best.two_shot)
        };
        let never = f64::INFINITY;
        let crossing = [[1., 2., 4.], [2., 3., 4.], [4., 3., 4.], [never, 6., 5.]];
        assert_eq!(sizes(&crossing), (2 * LEAST, 4 * LEAST));
        let outlier = [[1., never, 2.], [2.2, never, 2.], [2., never, 3.], [6., never, 4.]];
        assert_eq!(sizes(&outlier), (4 * LEAST, 0));
        assert_eq!(sizes(&[[2., never, 1.]]), (LEAST / 2, 0));
        assert_eq!(sizes(&[[1., never, 2.], [2.1, never, 2.]]), (64 * LEAST, 0));
    }
}
