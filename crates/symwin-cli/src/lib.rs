//! The `symwin` command, as a library so that the Python package can offer it too.
//! The command line is stable; this crate's Rust interface is internal.

mod bench;
mod doctor;
mod flags;
mod info;
mod launch;
mod mps;
mod run;
mod shipped;
mod status;
mod trace;
mod ucx;
mod warm;

use std::ffi::OsString;
use std::io::Write;

use clap::{CommandFactory, FromArgMatches, Parser};
pub use info::describe;
use symwin::{Error, Result};

/// Communication between GPUs, with the same program on a laptop.
#[derive(Parser)]
#[command(name = "symwin", version)]
enum Command {
    /// Start the ranks of a job. If one fails the rest are ended, and it is named
    Run(run::Arguments),
    /// Show what the ranks of your running jobs are doing, and who keeps the others waiting
    Status(status::Arguments),
    /// Write the last calls of your running jobs as a timeline
    Trace(trace::Arguments),
    /// Show the libraries and devices that symwin finds
    Info(info::Arguments),
    /// Try each route for real, and say how to mend what fails
    Doctor(doctor::Arguments),
    /// Check and time a collective
    Bench(bench::Arguments),
    /// Measure where the collectives should change their algorithms, and save that for later jobs
    Tune(bench::tune::Arguments),
    /// Fill the kernel cache, as for a container image
    Warm(warm::Arguments),
}

/// Runs the command line, and returns the exit status. `program` is how to start it again.
pub fn main(program: &[OsString], arguments: &[OsString]) -> u8 {
    let outcome = match parse(arguments) {
        Ok(Command::Run(arguments)) => run::main(&arguments),
        Ok(Command::Status(arguments)) => status::main(&arguments).map(|()| 0),
        Ok(Command::Trace(arguments)) => trace::main(&arguments).map(|()| 0),
        Ok(Command::Info(arguments)) => info::main(&arguments).map(|()| 0),
        Ok(Command::Doctor(arguments)) => doctor::main(&arguments, program),
        Ok(Command::Bench(parsed)) => bench::main(&parsed, &[program, arguments].concat()),
        Ok(Command::Tune(parsed)) => bench::tune::main(&parsed, &[program, arguments].concat()),
        Ok(Command::Warm(arguments)) => warm::main(&arguments).map(|()| 0),
        Err(usage) => {
            let _ = usage.print();
            Ok(usage.exit_code() as u8)
        }
    };
    outcome.unwrap_or_else(|error| {
        symwin_hal::log::print(format_args!("{error}"));
        1
    })
}

fn parse(arguments: &[OsString]) -> Result<Command, clap::Error> {
    let matches =
        Command::command().try_get_matches_from(["symwin".into()].iter().chain(arguments))?;
    matches.subcommand_matches("bench").map_or(Ok(()), bench::check_flags)?;
    Command::from_arg_matches(&matches)
}

/// Prints a line in one write, since ranks share their output. A reader that has gone, as `head`
/// does, is no error.
fn say(text: impl std::fmt::Display) -> Result<()> {
    match std::io::stdout().write_all(format!("{text}\n").as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(Error::os("writing the output", error))
        }
        _ => Ok(()),
    }
}

fn json(value: &impl serde::Serialize) -> Result<String> {
    serde_json::to_string_pretty(value).map_err(|error| Error::os("writing JSON", error))
}

fn rank_count() -> clap::builder::RangedU64ValueParser<usize> {
    (1..=symwin::MAX_RANKS as u64).into()
}

fn device_name(name: &str) -> Result<String> {
    symwin::Config::new().device_named(name).map(|_| name.into())
}

/// Gives each item a thread.
fn in_threads<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        let join = |thread: std::thread::ScopedJoinHandle<'_, _>| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        threads.into_iter().map(join).collect()
    })
}

/// A bar on standard error, which shows only on a terminal.
fn progress(steps: usize) -> indicatif::ProgressBar {
    let style = indicatif::ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}");
    indicatif::ProgressBar::new(steps as u64)
        .with_style(style.unwrap_or_else(|_| indicatif::ProgressStyle::default_bar()))
}
