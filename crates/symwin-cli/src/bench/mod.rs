//! `symwin bench`: starts its own ranks, checks each result, and then times it.

mod case;
mod clock;
mod experts;
mod job;
mod report;
mod survey;
mod sweep;
pub mod tune;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, ValueEnum};
use symwin::{DType, Error, Result};

pub use self::case::Case;
pub use self::clock::stage_ordinary_memory;
use self::job::Job;
pub use self::report::{Series, binary, plot};
pub use self::survey::Survey;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Operation {
    AllReduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    AllGather,
    Gather,
    Scatter,
    AllToAll,
    /// Each rank sends to the next and receives from the one before, in a batch
    Ring,
    Barrier,
    /// A dispatch of bfloat16 tokens to experts, and its combine
    Experts,
}

impl Operation {
    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
    }

    /// How many parts its longer buffer has.
    fn parts(self, ranks: usize) -> usize {
        use Operation::*;
        if matches!(self, ReduceScatter | AllGather | Gather | Scatter | AllToAll) {
            ranks
        } else {
            1
        }
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Memory {
    Plain,
    Window,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// What to time
    #[arg(default_value = "all_reduce")]
    operation: Operation,
    #[command(flatten)]
    job: Job,
    /// Sizes of the longer buffer in bytes, with K, M or G for powers of 1024, as in 1.5K or "1 MiB"
    #[arg(long, value_delimiter = ',', default_value = "8,1K,16K,128K,1M,16M,64M", value_parser = size)]
    sizes: Vec<usize>,
    /// float32, bfloat16, float16 or float64
    #[arg(long, default_value = "float32")]
    dtype: DType,
    /// The kinds of memory
    #[arg(long, value_delimiter = ',', default_value = "plain,window")]
    memory: Vec<Memory>,
    /// Print a list of rows as JSON
    #[arg(long)]
    json: bool,
    /// Also draw the times as an SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    #[command(flatten)]
    shape: experts::Shape,
}

fn size(text: &str) -> Result<usize, String> {
    let upper = text.trim().to_uppercase();
    let (number, unit) = upper.split_at(upper.find(char::is_alphabetic).unwrap_or(upper.len()));
    let shift = match unit {
        "" | "B" => Some(0),
        "K" | "KB" | "KIB" => Some(10),
        "M" | "MB" | "MIB" => Some(20),
        "G" | "GB" | "GIB" => Some(30),
        _ => None,
    };
    let bytes =
        number.trim().parse().ok().zip(shift).map(|(n, shift): (f64, _)| n * f64::from(1 << shift));
    match bytes.filter(|bytes| (1.0..2f64.powi(53)).contains(bytes)) {
        Some(bytes) if bytes.fract() == 0.0 => Ok(bytes as usize),
        Some(bytes) => Err(format!("that is {bytes} bytes, which is not a whole number")),
        None => Err("a size is a positive number of bytes, such as 512, 1.5K or \"1 MiB\"".into()),
    }
}

/// Refuses a flag that the operation would ignore.
pub fn check_flags(matches: &ArgMatches) -> Result<(), clap::Error> {
    let Some(&operation) = matches.get_one::<Operation>("operation") else { return Ok(()) };
    let (is_experts, is_barrier) =
        (operation == Operation::Experts, operation == Operation::Barrier);
    let shape = experts::Shape::augment_args(clap::Command::new("shape"));
    let applies = |flag: &Arg| match flag.get_id().as_str() {
        "sizes" | "dtype" | "plot" => !is_experts && !is_barrier,
        "memory" => !is_barrier,
        id => is_experts || shape.get_arguments().all(|own| own.get_id() != id),
    };
    let mut command = Arguments::augment_args(clap::Command::new("symwin bench"));
    let is_given = |flag: &&Arg| {
        matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine)
    };
    let Some(flag) = command.get_arguments().filter(is_given).find(|flag| !applies(flag)) else {
        return Ok(());
    };
    let name = matches.get_raw("operation").into_iter().flatten().next().unwrap_or_default();
    let message =
        format!("--{} does not apply to {}", flag.get_long().unwrap_or_default(), name.display());
    Err(command.error(clap::error::ErrorKind::ArgumentConflict, message))
}

/// `command` is how to start this same benchmark again.
pub fn main(arguments: &Arguments, command: &[OsString]) -> Result<u8> {
    if let Some(bytes) = arguments.sizes.iter().find(|bytes| *bytes % arguments.dtype.size() != 0) {
        return Err(Error::InvalidArgument(format!(
            "{bytes} bytes is not a whole number of {}",
            arguments.dtype
        )));
    }
    let run = if arguments.operation == Operation::Experts { experts::run } else { sweep::run };
    arguments.job.run(command, |comm| run(comm, arguments))
}

#[cfg(test)]
mod tests {
    #[test]
    fn sizes_take_binary_units() {
        assert_eq!(
            ["8", "1k", "16KiB", "2M", "1GB", "1 MiB", "1.5K"]
                .map(|text| super::size(text).unwrap()),
            [8, 1024, 16384, 2 << 20, 1 << 30, 1 << 20, 1536]
        );
        for bad in ["", "0", "K", "-1", "1.5", "1.1K", "nan", "1T", "99999999999999G"] {
            assert!(super::size(bad).is_err(), "{bad}");
        }
    }
}
