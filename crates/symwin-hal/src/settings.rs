//! The one reader of the environment. A variable that is empty counts as unset.

use std::ffi::OsString;
use std::fmt;
use std::sync::{Once, OnceLock};
use std::time::Duration;

use crate::{Error, Result};

macro_rules! settings {
    ($($setting:ident = $name:literal,)*) => {
        /// One of symwin's own variables, which docs/commands.md describes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Setting { $(#[doc = $name] $setting,)* }

        impl Setting {
            /// Every one.
            pub const ALL: &'static [Self] = &[$(Self::$setting),*];

            /// Its name in the environment.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$setting => $name,)* }
            }
        }
    };
}

settings! {
    Device = "SYMWIN_DEVICE",
    Timeout = "SYMWIN_TIMEOUT",
    FaultTimeout = "SYMWIN_FAULT_TIMEOUT",
    Reproducible = "SYMWIN_REPRODUCIBLE",
    MaxSms = "SYMWIN_MAX_SMS",
    P2p = "SYMWIN_P2P",
    EagerConnect = "SYMWIN_EAGER_CONNECT",
    Record = "SYMWIN_RECORD",
    Pcie = "SYMWIN_PCIE",
    Register = "SYMWIN_REGISTER",
    Log = "SYMWIN_LOG",
    Cache = "SYMWIN_CACHE",
    CudaLibrary = "SYMWIN_CUDA_LIBRARY",
    NvrtcLibrary = "SYMWIN_NVRTC_LIBRARY",
    NvmlLibrary = "SYMWIN_NVML_LIBRARY",
    HipLibrary = "SYMWIN_HIP_LIBRARY",
    HiprtcLibrary = "SYMWIN_HIPRTC_LIBRARY",
    NcclLibrary = "SYMWIN_NCCL_LIBRARY",
    RcclLibrary = "SYMWIN_RCCL_LIBRARY",
    UcxLibrary = "SYMWIN_UCX_LIBRARY",
    NvtxLibrary = "SYMWIN_NVTX_LIBRARY",
    Interface = "SYMWIN_INTERFACE",
    Root = "SYMWIN_ROOT",
    Secret = "SYMWIN_SECRET",
    HostTimeout = "SYMWIN_HOST_TIMEOUT",
    HostId = "SYMWIN_HOST_ID",
    Rank = "SYMWIN_RANK",
    LocalRank = "SYMWIN_LOCAL_RANK",
    Size = "SYMWIN_SIZE",
    Job = "SYMWIN_JOB",
}

static DEFAULTS: OnceLock<Vec<(Setting, String)>> = OnceLock::new();

/// Gives values to the settings whose variables are unset, as NCCL's ABI does from NCCL's own. Only
/// the first call counts.
pub fn set_defaults<'a>(defaults: impl IntoIterator<Item = (Setting, Option<&'a str>)>) {
    let given = defaults.into_iter().filter_map(|(setting, value)| Some((setting, value?.into())));
    DEFAULTS.get_or_init(|| given.collect());
}

impl Setting {
    /// Its value as it stands, which suits a path.
    pub fn value(self) -> Option<OsString> {
        let default = || DEFAULTS.get()?.iter().find(|(setting, _)| *setting == self);
        value(self.name()).or_else(|| default().map(|(_, value)| value.into()))
    }

    /// Its value as text.
    pub fn text(self) -> Option<String> {
        self.value().map(|value| value.to_string_lossy().into())
    }

    /// Its value as a positive number of seconds.
    pub fn seconds(self) -> Result<Option<Duration>> {
        self.parse("a positive number of seconds", |text| {
            Duration::try_from_secs_f64(text.parse().ok()?).ok().filter(|time| !time.is_zero())
        })
    }

    /// Its value as a whole number above zero.
    pub fn count(self) -> Result<Option<usize>> {
        self.parse("a whole number above zero", |text| text.parse().ok().filter(|&n| n > 0))
    }

    /// Its value as a switch.
    pub fn switch(self) -> Result<Option<bool>> {
        self.parse("0 or 1", |text| match &*text.to_lowercase() {
            "0" | "false" => Some(false),
            "1" | "true" => Some(true),
            _ => None,
        })
    }

    fn parse<T>(self, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
        let wrong = |text| Error::InvalidArgument(format!("{self} is {text:?}, not {expected}"));
        self.text().map(|text| parse(text.trim()).ok_or_else(|| wrong(text))).transpose()
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The value of a variable of the system, a launcher or another library.
pub fn value(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

/// The same as text.
pub fn text(name: &str) -> Option<String> {
    value(name).map(|value| value.to_string_lossy().into())
}

/// The variables that another process was started with, or none if they cannot be read.
pub fn of_process(pid: u32) -> Vec<(String, String)> {
    let all = std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    let all = String::from_utf8_lossy(&all);
    let entries = all.split('\0').filter_map(|entry| entry.split_once('='));
    let set = entries.filter(|(_, value)| !value.is_empty());
    set.map(|(name, value)| (name.into(), value.into())).collect()
}

/// Warns, once for the process, of each variable that is nearly one of symwin's.
pub fn warn_of_misspellings() {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
            if let Some(meant) = misspelling_of(&name) {
                crate::log!(WARN, "{name} is set, and symwin ignores it; did you mean {meant}?");
            }
        }
    });
}

/// Programs and tests have variables of their own with the prefix, so only a near miss counts.
fn misspelling_of(name: &str) -> Option<Setting> {
    let upper = name.to_uppercase();
    let distance = |setting: &Setting| strsim::osa_distance(&upper, setting.name());
    let nearest = Setting::ALL.iter().copied().min_by_key(distance)?;
    let is_near = distance(&nearest) <= nearest.name().len() / 7;
    let is_extended = |setting: &Setting| {
        upper.strip_prefix(setting.name()).is_some_and(|rest| rest.starts_with('_'))
    };
    let meant =
        if is_near { Some(nearest) } else { Setting::ALL.iter().copied().find(is_extended) };
    meant.filter(|meant| meant.name() != name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_near_miss_suggests_the_right_name() {
        for name in ["SYMWIN_TIMOUT", "symwin_timeout", "SIMWIN_TIMEOUT", "SYMWIN_TIMEOUT_S"] {
            assert_eq!(misspelling_of(name), Some(Setting::Timeout), "{name}");
        }
        let known = Setting::ALL.iter().map(|setting| setting.name());
        for name in known.chain(["SYMWIN_TEST_GPU", "PATH", "NCCL_TIMEOUT"]) {
            assert_eq!(misspelling_of(name), None, "{name}");
        }
    }

    #[test]
    fn the_manual_has_every_variable() {
        let manual = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/commands.md");
        let manual = std::fs::read_to_string(manual).unwrap();
        for setting in Setting::ALL {
            assert!(manual.contains(&format!("`{setting}`")), "{setting}");
        }
    }
}
