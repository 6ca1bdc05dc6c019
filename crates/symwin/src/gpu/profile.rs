//! What the ranks' GPUs allow: which links join them, and how many SMs a collective may take.

use std::sync::Once;

use serde::{Deserialize, Serialize};
use symwin_hal::gpu::{Driver, Gpu, Properties, Vendor, nvml};
use symwin_hal::settings::Setting;
use symwin_kernels::abi::MAX_BLOCKS;

use super::context::GpuContext;
use crate::base::{Config, Device, Error, Ranks, Result, invalid};
use crate::control::{LocalGroup, Peers};
use crate::plan::{Interconnect, Topology};

/// Between GPUs the links set the pace, and more SMs would only be taken from the caller's kernels.
const SMS_BETWEEN_GPUS: usize = 32;

#[derive(Serialize, Deserialize)]
pub(crate) struct GpuProfile {
    pub gpu: Properties,
    pub(super) max_sms: Option<usize>,
    pub(super) sm_budget: usize,
    /// Whether the user has said that PCIe joins the GPUs.
    pub(super) is_on_pcie: bool,
    /// Whether the user lets peers map this rank's own allocations.
    pub(super) registers: bool,
}

impl GpuProfile {
    pub fn of(device: Device, config: &Config) -> Result<Self> {
        let gpu = device.open("this communicator")?;
        let max_sms = config.resolve_max_sms()?;
        check_architecture(gpu)?;
        check_runtime(Driver::get()?)?;
        let sm_budget = GpuContext::of(gpu).sm_budget()?;
        let is_on_pcie = Setting::Pcie.switch()?.unwrap_or(false);
        let registers = Setting::Register.switch()?.unwrap_or(true);
        Ok(Self { gpu: gpu.properties.clone(), max_sms, sm_budget, is_on_pcie, registers })
    }
}

pub(super) fn check_architecture(gpu: &Gpu) -> Result<()> {
    let Properties { name, architecture, .. } = &gpu.properties;
    architecture.shortfall().map_or(Ok(()), |needed| {
        Err(Error::Unsupported(format!(
            "{gpu} ({name}) is {architecture}, and symwin needs {needed}"
        )))
    })
}

/// Earlier releases of HIP cannot map fine-grained memory, and take a descriptor in another way.
fn check_runtime(driver: &Driver) -> Result<()> {
    match (driver.vendor, driver.version()?) {
        (Vendor::Hip, version @ (major, minor)) if version < (7, 1) => {
            Err(Error::Unsupported(format!(
                "a communicator needs ROCm 7.1 or newer, and this HIP runtime is {major}.{minor}"
            )))
        }
        _ => Ok(()),
    }
}

/// The ranks on the same GPU as `rank`, with itself.
pub(crate) fn sharing(gpus: &[GpuProfile], rank: usize) -> Ranks {
    (0..gpus.len()).filter(|&other| gpus[other].gpu.uuid == gpus[rank].gpu.uuid).collect()
}

fn is_one_gpu(gpus: &[GpuProfile]) -> bool {
    sharing(gpus, 0).iter().count() == gpus.len()
}

/// Collective. The slowest kind of link between any two of the ranks.
pub(super) fn link_of(
    group: &LocalGroup,
    gpus: &[GpuProfile],
    config: &Config,
    peers: &mut Peers<'_>,
) -> Result<Interconnect> {
    if config.maps_no_gpu && group.size > 1 {
        return Ok(Interconnect::HostMemory);
    } else if group.size > 1 && gpus.iter().any(|profile| profile.is_on_pcie) {
        return Ok(Interconnect::Pcie);
    } else if is_one_gpu(gpus) {
        return Ok(Interconnect::OneGpu);
    }
    let own = &gpus[group.rank].gpu;
    let is_pcie = |other: &GpuProfile| {
        let unknown = |error: &Error| symwin_hal::log!(DEBUG, "a link's kind is unknown: {error}");
        own.uuid != other.gpu.uuid
            && nvml::has_nvlink(&own.uuid, &other.gpu.uuid).inspect_err(unknown) == Ok(false)
    };
    let has_pcie = own.architecture.vendor() == Vendor::Cuda && gpus.iter().any(is_pcie);
    let any_has_pcie = peers.share(Ok(has_pcie))??.contains(&true);
    Ok(if any_has_pcie { Interconnect::Pcie } else { Interconnect::GpuFabric })
}

/// Every rank reaches the same result.
pub(super) fn topology_of(
    group: &LocalGroup,
    gpus: &[GpuProfile],
    link: Interconnect,
) -> Result<Topology> {
    let mut blocks = MAX_BLOCKS;
    for (rank, GpuProfile { gpu, max_sms, sm_budget, .. }) in gpus.iter().enumerate() {
        // Blocks wait for each other, so those of all ranks on a GPU must fit on it at once.
        let sharers = sharing(gpus, rank).iter().count();
        if sharers > gpu.sms {
            return Err(invalid!(
                "{sharers} ranks share a GPU with {} multiprocessors, and each needs one",
                gpu.sms
            ));
        }
        let cap = max_sms.unwrap_or(match link {
            Interconnect::OneGpu => *sm_budget,
            _ if is_one_gpu(gpus) => SMS_BETWEEN_GPUS.min(*sm_budget),
            _ => SMS_BETWEEN_GPUS,
        });
        blocks = blocks.min(gpu.sms / sharers).min(cap);
    }
    warn_of_time_slicing(group, gpus);
    let gpu = &gpus[group.rank].gpu;
    Ok(Topology {
        blocks,
        is_capped: gpus.iter().any(|profile| profile.max_sms.is_some()),
        threads: gpu.max_threads,
        lanes: gpu.lanes,
        ..Topology::new(group.size, link)
    })
}

/// A copy waits for nobody, so its blocks need not all fit at once. Within one GPU it takes a block
/// for each tile, which keeps the memory busier than a fixed share of the SMs does.
pub(super) fn copy_blocks(topology: Topology) -> usize {
    let is_free = topology.link == Interconnect::OneGpu && !topology.is_capped;
    if is_free { 1 << 20 } else { topology.blocks }
}

/// One rank warns for the job, and once for its process.
fn warn_of_time_slicing(group: &LocalGroup, gpus: &[GpuProfile]) {
    static WARNED: Once = Once::new();
    let takes_turns = |&rank: &usize| {
        gpus[rank].gpu.mps == Some(false)
            && sharing(gpus, rank)
                .iter()
                .any(|other| group.processes[other] != group.processes[rank])
    };
    let ranks: Ranks = (0..group.size).filter(takes_turns).collect();
    if ranks.iter().next() == Some(group.rank) {
        WARNED.call_once(|| {
            symwin_hal::log!(
                WARN, "{ranks} are separate processes that share a GPU without MPS, so they take turns on it: \
                 results are right, but each call takes milliseconds. Start them with `symwin run --mps`"
            );
        });
    }
}

/// The number in this process of each rank's GPU, where it can see that.
fn ordinals(driver: &Driver, gpus: &[GpuProfile]) -> Result<Vec<Option<usize>>> {
    let visible: Result<Vec<_>> =
        (0..driver.device_count()?).map(|n| Ok(driver.properties(n)?.uuid)).collect();
    let visible = visible?;
    Ok(gpus.iter().map(|rank| visible.iter().position(|uuid| *uuid == rank.gpu.uuid)).collect())
}

/// Whether this rank's GPU is known to have native atomics on the windows of every peer.
pub(super) fn has_atomics(
    group: &LocalGroup,
    gpus: &[GpuProfile],
    link: Interconnect,
) -> Result<bool> {
    if link == Interconnect::HostMemory {
        return Ok(false);
    }
    let driver = Driver::get()?;
    let ordinals = ordinals(driver, gpus)?;
    let own = &gpus[group.rank].gpu.uuid;
    ordinals.iter().zip(gpus).try_fold(true, |all, (to, peer)| {
        let has_them = match ordinals[group.rank].zip(*to) {
            Some((from, to)) => from == to || driver.link(from, to)?.native_atomics,
            // Launchers often let a process see only its own GPU.
            None => nvml::has_atomics(own, &peer.gpu.uuid).unwrap_or(false),
        };
        Ok(all && has_them)
    })
}
