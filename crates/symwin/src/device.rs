//! Where a communicator's buffers live.

use std::fmt;
use std::str::FromStr;

use symwin_hal::gpu::{Driver, Gpu};

use crate::{Error, Result, invalid};

/// A place where memory lives and reductions run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// The host.
    Cpu,
    /// An NVIDIA GPU, by its number in this process.
    Cuda(usize),
}

impl Device {
    /// The driver and the number of a GPU, which `what` needs.
    pub(crate) fn locate(self, what: &str) -> Result<(&'static Driver, usize)> {
        match self {
            Self::Cpu => Err(invalid!("{what} needs a GPU, and the device is {self}")),
            Self::Cuda(ordinal) => Ok((Driver::get()?, ordinal)),
        }
    }

    /// The GPU, which `what` needs.
    pub(crate) fn open(self, what: &str) -> Result<&'static Gpu> {
        Gpu::open(self.locate(what)?.1)
    }
}

impl FromStr for Device {
    type Err = Error;

    /// Reads what `Display` gives.
    fn from_str(name: &str) -> Result<Self> {
        match name.parse()? {
            Choice::Exactly(device) => Ok(device),
            _ => Err(invalid!("{name:?} does not say which GPU; use {name}:N")),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

/// A device, or a rule for picking one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Choice {
    /// A GPU if there is one, else the CPU.
    Best,
    /// The GPU whose number is the local rank modulo the number of GPUs.
    AnyCuda,
    Exactly(Device),
}

impl FromStr for Choice {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match (name, name.strip_prefix("cuda:").map(str::parse)) {
            ("cpu", _) => Ok(Self::Exactly(Device::Cpu)),
            ("cuda", _) => Ok(Self::AnyCuda),
            (_, Some(Ok(ordinal))) => Ok(Self::Exactly(Device::Cuda(ordinal))),
            _ => Err(invalid!("unknown device {name:?}; use cpu, cuda or cuda:N")),
        }
    }
}

impl Choice {
    pub fn resolve(self, local_rank: usize) -> Result<Device> {
        let driver = match self {
            Self::Exactly(device) => return Ok(device),
            Self::AnyCuda => Some(Driver::get()?),
            Self::Best => Driver::if_present()?,
        };
        let Some(driver) = driver else { return Ok(Device::Cpu) };
        Ok(Device::Cuda(local_rank % driver.device_count()?.max(1)))
    }
}
