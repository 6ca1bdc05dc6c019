//! Loading UCX, and its status codes.

use std::ffi::CStr;
use std::fmt;
use std::path::PathBuf;
use std::sync::OnceLock;

use parking_lot::Mutex;
use symwin_hal::fork::{ProcessLocal, without_forks};
use symwin_hal::library::{Library, Search};
use symwin_hal::settings::Setting;
use symwin_hal::{Error, Result};

use super::second_copy;
use super::sys::{Api, Handle, Status, UCS_OK, UNDECLARED};

/// The oldest UCX that symwin works with.
pub(super) const OLDEST: (u32, u32) = (1, 18);

const SEARCH: Search = Search {
    name: "UCX",
    files: &["libucp.so.0"],
    variable: Setting::UcxLibrary,
    wheel_folders: &["libucx/lib"],
    system_folders: &["/usr/local/ucx/lib", "/opt/hpcx/ucx/lib", "/opt/ucx/lib"],
    install: "pip install 'symwin[ucx]'",
};

pub(crate) struct Ucx {
    pub(super) api: Api,
    pub version: (u32, u32, u32),
    pub path: Option<PathBuf>,
    pub(super) library: Library,
}

static LOADED: OnceLock<Ucx> = OnceLock::new();

fn entry_points(library: &Library) -> Result<Api> {
    extern "C" fn do_nothing(_: Handle, _: Status) {}
    // SAFETY: the table states each function's type as UCX does, and the stand-in has that type too.
    unsafe {
        Api::resolve(|name| match library.function(name) {
            Err(_) if name == UNDECLARED => Ok(do_nothing as _),
            found => found,
        })
    }
}

/// Loads UCX once. A failure is not remembered, so installing UCX mends a running program.
pub(crate) fn load() -> Result<&'static Ucx> {
    if let Some(ucx) = LOADED.get() {
        return Ok(ucx);
    }
    // UCX patches the C library as it loads. Half a patch is a loop that a child would never leave.
    let library = without_forks(|| keeping_sighup(|| SEARCH.load()))?;
    let (api, path) = (entry_points(&library)?, library.path_of("ucp_get_version"));
    let (mut major, mut minor, mut patch) = (0, 0, 0);
    // SAFETY: the call only writes the three numbers.
    unsafe { (api.ucp_get_version)(&mut major, &mut minor, &mut patch) };
    if (major, minor) < OLDEST {
        let path = path.unwrap_or_default();
        return Err(Error::missing_library(
            format!("UCX {}.{} or newer", OLDEST.0, OLDEST.1),
            vec![format!("{} is version {major}.{minor}.{patch}", path.display())],
            SEARCH.install,
        ));
    }
    tracing::info!(?path, "loaded UCX {major}.{minor}.{patch}");
    Ok(LOADED.get_or_init(|| Ucx { api, version: (major, minor, patch), path, library }))
}

/// For a fork of a process that has used UCX: a [copy](second_copy) of this process's own.
pub(super) fn load_in_fork(first: &Library) -> Result<&'static Api> {
    static COPY: ProcessLocal<Mutex<Option<&'static Api>>> = ProcessLocal::new();
    let mut copy = COPY.lock();
    if let Some(api) = *copy {
        return Ok(api);
    }
    let api = entry_points(&keeping_sighup(|| second_copy::load(first))?)?;
    Ok(copy.insert(Box::leak(Box::new(api))))
}

/// UCX takes over SIGHUP as it loads, after which a closed terminal no longer ends the program.
fn keeping_sighup<T>(load: impl FnOnce() -> T) -> T {
    if symwin_hal::settings::value("UCX_DEBUG_SIGNO").is_some() {
        return load();
    }
    // SAFETY: the action that is read here is the one put back.
    unsafe {
        let mut action = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut action);
        let loaded = load();
        libc::sigaction(libc::SIGHUP, &action, std::ptr::null_mut());
        loaded
    }
}

/// An error status from UCX.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Failure(Status);

impl Failure {
    pub(super) fn check(status: Status) -> Result<(), Self> {
        if status == UCS_OK { Ok(()) } else { Err(Self(status)) }
    }

    /// The error for this failure of `call`.
    pub fn of(self, call: impl Into<String>) -> Error {
        Error::native(call.into(), self.0.into(), "ucs_status_t".into(), self.to_string())
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(ucx) = LOADED.get() else { return write!(f, "status {}", self.0) };
        // SAFETY: UCX returns a static string for every status, known or not.
        let text = unsafe { CStr::from_ptr((ucx.api.ucs_status_string)(self.0)) };
        f.write_str(&text.to_string_lossy())
    }
}
