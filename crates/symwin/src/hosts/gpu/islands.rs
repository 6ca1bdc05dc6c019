//! GPUs of one host that cannot map each other. They are joined as if they were on different hosts.

use std::net::Ipv4Addr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use symwin_hal::gpu::Driver;

use crate::bootstrap::Bootstrap;
use crate::engine::Engine;
use crate::job::{Job, Limits, Patience};
use crate::{Config, Device, Error, Result, UniqueId};

/// Which GPUs a rank can map, as far as its driver knows. For one that it cannot see, the mapping
/// itself is the test.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Island {
    gpu: [u8; 16],
    out_of_reach: Vec<[u8; 16]>,
    is_alone: bool,
}

impl Island {
    pub fn of(device: Device, config: &Config) -> Result<Self> {
        let (Device::Cuda(own) | Device::Hip(own)) = device else { return Ok(Self::default()) };
        let (driver, mut out_of_reach) = (Driver::get()?, Vec::new());
        for other in 0..driver.device_count()? {
            if other != own && !driver.can_access(own, other)? {
                out_of_reach.push(driver.properties(other)?.uuid);
            }
        }
        Ok(Self { gpu: driver.properties(own)?.uuid, out_of_reach, is_alone: config.maps_no_gpu })
    }

    /// Whether each of the two maps the other.
    pub fn meets(&self, other: &Self) -> bool {
        let maps = |from: &Self, to: &Self| !from.is_alone && !from.out_of_reach.contains(&to.gpu);
        self.gpu == other.gpu || maps(self, other) && maps(other, self)
    }

    /// Why these ranks cannot all map each other, if that is known.
    pub fn rift(all: &[Self]) -> Option<String> {
        let pairs = (0..all.len()).flat_map(|second| (0..second).map(move |first| (first, second)));
        let (first, second) = pairs.into_iter().find(|&(a, b)| !all[a].meets(&all[b]))?;
        Some(format!("the GPUs of ranks {first} and {second} have no peer access to each other"))
    }

    /// Whether `error`, of a communicator of these ranks, may come of peer access that does not work.
    pub fn may_explain(all: &[Self], error: &Error) -> bool {
        let is_of_mapping = match error {
            Error::Native { call, .. } => {
                ["MemMap", "MemSetAccess", "MemImport"].iter().any(|name| call.contains(name))
            }
            Error::Unsupported(text) => text.contains("peer access"),
            _ => false,
        };
        is_of_mapping && all.iter().any(|other| other.gpu != all[0].gpu)
    }
}

/// Collective. Starts again in a lobby on loopback, because of `reason`.
pub(crate) fn start_apart(
    bootstrap: &Bootstrap,
    (rank, size): (usize, usize),
    device: Device,
    config: &Config,
    reason: &str,
) -> Result<(Engine, Arc<Job>, Bootstrap)> {
    if rank == 0 {
        symwin_hal::log!(
            WARN,
            "{reason}. What goes between such GPUs takes the slower way of several hosts, through \
             NCCL and UCX; `symwin info` shows which have peer access"
        );
    }
    start_on_loopback(bootstrap, (rank, size), device, config)
}

/// Collective. The same, with no warning.
pub(crate) fn start_on_loopback(
    bootstrap: &Bootstrap,
    (rank, size): (usize, usize),
    device: Device,
    config: &Config,
) -> Result<(Engine, Arc<Job>, Bootstrap)> {
    let own = (rank == 0).then(|| UniqueId::serve(Ipv4Addr::LOCALHOST.into())).transpose();
    let own = own.map(|id| (id.map(|id| id.as_bytes().to_vec()), Vec::new()));
    let mut ids = bootstrap.all_gather(own, &mut Patience::before_job(&Limits::new(config)?))??;
    let lobby = UniqueId::from_bytes(&ids.swap_remove(0).0.unwrap_or_default())?.lobby();
    let lobby = lobby.ok_or_else(|| crate::invalid!("rank 0 opened no lobby"))?;
    crate::hosts::start(lobby, (rank, size), device, config)
}
