//! Starting the ranks of a measurement: as processes, or as threads where those would take turns.

use std::ffi::OsString;

use symwin::{Comm, Config, Error, Result};
use symwin_hal::gpu::{Driver, Vendor};
use symwin_hal::settings::Setting;

use super::stage_ordinary_memory;
use crate::launch::Launch;
use crate::mps;

#[derive(clap::Args)]
pub struct Job {
    /// The number of ranks [default: one for each GPU, and at least 2]
    #[arg(short = 'n', long, value_parser = crate::rank_count())]
    ranks: Option<usize>,
    /// cpu, cuda, cuda:N, hip or hip:N [default: the best present]
    #[arg(long, value_parser = crate::device_name)]
    device: Option<String>,
}

impl Job {
    /// Has each rank `run`, and gives the exit status. `command` starts this same program again.
    pub fn run(&self, command: &[OsString], run: impl Fn(Comm) -> Result<()> + Sync) -> Result<u8> {
        stage_ordinary_memory();
        let named = self.device.clone().or_else(|| Setting::Device.text());
        let config =
            named.as_ref().map_or(Ok(Config::new()), |name| Config::new().device_named(name))?;
        if Setting::Rank.value().is_some() {
            let comm = Comm::from_env(&config)?;
            if let Some(ranks) = self.ranks.filter(|&ranks| ranks != comm.size()) {
                return Err(Error::InvalidArgument(format!(
                    "-n is {ranks}, and this is a rank of a job of {}; leave out -n, or the launcher",
                    comm.size()
                )));
            }
            return run(comm).map(|()| 0);
        }
        let gpus = match named.as_deref() {
            Some("cpu") => 0,
            Some("cuda") => Driver::choose(Vendor::Cuda)?.device_count()?,
            Some("hip") => Driver::choose(Vendor::Hip)?.device_count()?,
            Some(_) => 1,
            None => Driver::if_present()?.map_or(Ok(0), Driver::device_count)?,
        };
        let ranks = self.ranks.unwrap_or(gpus.clamp(2, symwin::MAX_RANKS));
        let needs_mps = (1..ranks).contains(&gpus) && !mps::is_inherited();
        if needs_mps && !mps::is_installed() {
            // Without MPS processes would take turns on a GPU, but threads do not.
            let comms = Comm::local(ranks, &config)?;
            return crate::in_threads(comms, run).map(|_| 0);
        }
        let (place, mps) = ((0, ranks), needs_mps);
        Launch { ranks, place, device: None, mps, keep_going: false, variables: &[], command }.run()
    }
}
