//! Whose GPUs a process uses, and what their kernels are compiled for.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Error;

/// A family of driver and compiler.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Vendor {
    /// NVIDIA's.
    Cuda,
    /// AMD's.
    Hip,
}

impl Vendor {
    /// All of them.
    pub const ALL: [Self; 2] = [Self::Cuda, Self::Hip];

    /// What the names of its devices begin with.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Cuda => "cuda",
            Self::Hip => "hip",
        }
    }
}

impl fmt::Display for Vendor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A GPU's instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Architecture {
    /// `Sm(90)` is sm_90.
    Sm(u32),
    /// `Gfx(0x90a)` is gfx90a.
    Gfx(u32),
}

impl Architecture {
    /// Those of AMD's that `arch/hip.cuh` is written for.
    pub const AMD: [Self; 2] = [Self::Gfx(0x90a), Self::Gfx(0x942)];

    /// Whose it is.
    pub const fn vendor(self) -> Vendor {
        match self {
            Self::Sm(_) => Vendor::Cuda,
            Self::Gfx(_) => Vendor::Hip,
        }
    }

    /// Whether it is Hopper or a later one of NVIDIA's.
    #[inline]
    pub const fn is_hopper_or_later(self) -> bool {
        matches!(self, Self::Sm(90..))
    }

    /// What symwin's kernels need instead, if they do not run on it.
    pub fn shortfall(self) -> Option<&'static str> {
        match self {
            Self::Sm(number) => (number < 80).then_some("sm_80 or newer"),
            Self::Gfx(_) => (!Self::AMD.contains(&self)).then_some("gfx90a or gfx942"),
        }
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sm(number) => write!(f, "sm_{number}"),
            Self::Gfx(number) => write!(f, "gfx{number:x}"),
        }
    }
}

impl FromStr for Architecture {
    type Err = Error;

    /// Suffixes, as in `sm_90a` and `gfx90a:xnack-`, are ignored.
    fn from_str(name: &str) -> Result<Self, Error> {
        let sm = || name.strip_prefix("sm_")?.trim_end_matches('a').parse().ok();
        let gfx = || u32::from_str_radix(name.strip_prefix("gfx")?.split(':').next()?, 16).ok();
        sm().map(Self::Sm).or(gfx().map(Self::Gfx)).ok_or_else(|| {
            Error::InvalidArgument(format!("{name:?} is not an architecture like sm_90 or gfx942"))
        })
    }
}
