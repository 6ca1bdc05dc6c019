//! `symwin run`

use std::ffi::OsString;

use symwin::Result;

use crate::launch::Launch;

#[derive(clap::Args)]
pub struct Arguments {
    /// The number of ranks
    #[arg(short = 'n', long, value_parser = crate::rank_count())]
    ranks: usize,
    /// The ranks' device: cpu, cuda or cuda:N
    #[arg(long, value_parser = crate::device_name)]
    device: Option<String>,
    /// Start a private MPS daemon, so that ranks which share a GPU run on it at the same time
    #[arg(long)]
    mps: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn main(arguments: &Arguments) -> Result<u8> {
    let Arguments { ranks, device, mps, command } = arguments;
    Launch { ranks: *ranks, device: device.as_deref(), mps: *mps, command }.run()
}
