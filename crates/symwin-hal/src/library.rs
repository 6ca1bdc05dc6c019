//! Finding and loading vendor libraries at run time.

use std::ffi::OsStr;
use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::IntoRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use libloading::os::unix::{Library as Handle, RTLD_LOCAL, RTLD_NOW};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::settings::{self, Setting};
use crate::{Error, Result};

/// Where a library may be, and how to get it.
#[derive(Clone, Copy, Debug)]
pub struct Search {
    /// The name that errors use.
    pub name: &'static str,
    /// File names, the preferred one first.
    pub files: &'static [&'static str],
    /// A variable that holds the library's path. When it is set, no other place is searched.
    pub variable: Setting,
    /// Folders under `site-packages` where pip's wheels put it.
    pub wheel_folders: &'static [&'static str],
    /// Folders to try after the system's own search.
    pub system_folders: &'static [&'static str],
    /// How to install it.
    pub install: &'static str,
}

/// A loaded library. It is never unloaded, since vendor libraries start threads of their own.
#[derive(Debug)]
pub struct Library {
    handle: ManuallyDrop<Handle>,
    search: Search,
}

static PACKAGE_FOLDERS: OnceLock<Vec<PathBuf>> = OnceLock::new();

/// Tells the search where the running Python keeps its packages.
pub fn set_package_folders(folders: Vec<PathBuf>) {
    PACKAGE_FOLDERS.get_or_init(|| folders);
}

/// The running Python's package folders, then the one that holds this code as part of symwin's
/// wheel, then those of the active virtual or conda environment.
pub(crate) fn package_folders() -> Vec<PathBuf> {
    let mut folders = PACKAGE_FOLDERS.get().cloned().unwrap_or_default();
    let own = file_at(package_folders as _).filter(|file| file.is_absolute());
    // pkg-config's flags name the folder by way of `..`.
    let lib = own.and_then(|file| file.parent()?.canonicalize().ok());
    let in_wheel = lib.as_deref().filter(|lib| lib.ends_with("symwin/lib"));
    folders.extend(in_wheel.and_then(|lib| lib.ancestors().nth(2)).map(PathBuf::from));
    for prefix in ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(settings::value) {
        let entries = Path::new(&prefix).join("lib").read_dir().into_iter().flatten().flatten();
        let pythons = entries.filter(|e| e.file_name().to_string_lossy().starts_with("python"));
        folders.extend(pythons.map(|python| python.path().join("site-packages")));
    }
    folders.retain(|folder| folder.is_dir());
    folders
}

/// What symwin's own stand-ins for a vendor's library export, whatever their files are called.
const STAND_IN: &str = "symwin_stand_in";

/// A stand-in is refused, since it would only call back into symwin. Functions are then looked up
/// in the handle, so one that is preloaded cannot take their place either.
fn open(path: impl AsRef<OsStr>, flags: i32) -> Result<Handle, String> {
    let handle = open_any(&path, flags)?;
    // SAFETY: the symbol is only looked for.
    match unsafe { handle.get::<*const u8>(STAND_IN) } {
        Ok(_) => Err(format!("{}: symwin's stand-in, not the real one", path.as_ref().display())),
        Err(_) => Ok(handle),
    }
}

fn open_any(path: impl AsRef<OsStr>, flags: i32) -> Result<Handle, String> {
    // SAFETY: loading runs the library's initialisers; these are the vendors' own libraries, or
    // one that the user named.
    unsafe { Handle::open(Some(path.as_ref()), RTLD_NOW | RTLD_LOCAL | flags) }.map_err(|error| {
        std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)
    })
}

fn is_stand_in_loaded(files: &[&str]) -> bool {
    let is_refused = |file| open(file, libc::RTLD_NOLOAD).is_err();
    files.iter().any(|file| open_any(file, libc::RTLD_NOLOAD).is_ok() && is_refused(file))
}

/// Where the loader looks for a bare name: its path, and the usual folders of its cache.
fn loader_folders() -> Vec<PathBuf> {
    let path = settings::value("LD_LIBRARY_PATH").unwrap_or_default();
    let multiarch = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    let usual = ["/usr/local/lib", &multiarch, "/usr/lib64", "/usr/lib"].map(PathBuf::from);
    std::env::split_paths(&path).chain(usual).collect()
}

/// Loads a library that another one will later open by its bare name, if it is at `path`.
pub fn preload(path: &Path) {
    let _ = open(path, 0).map(std::mem::forget);
}

impl Search {
    /// Loads the library: a copy that the process already has, else the one that the variable
    /// names, else the first in pip's wheels or on the system.
    pub fn load(self) -> Result<Library> {
        let found = |handle| Library { handle: ManuallyDrop::new(handle), search: self };
        if let Some(handle) = self.files.iter().find_map(|f| open(f, libc::RTLD_NOLOAD).ok()) {
            return Ok(found(handle));
        }
        let mut tried = Vec::new();
        for place in self.places() {
            match open(&place, 0) {
                Ok(handle) => return Ok(found(handle)),
                Err(reason) => tried.push(reason),
            }
        }
        Err(self.missing(tried))
    }

    /// Whether the user has named a copy, or the process already has one.
    pub fn is_asked_for(&self) -> bool {
        self.is_named() || self.files.iter().any(|file| open(file, libc::RTLD_NOLOAD).is_ok())
    }

    /// Whether its variable is set.
    pub fn is_named(&self) -> bool {
        self.variable.value().is_some()
    }

    fn places(&self) -> Vec<PathBuf> {
        if let Some(path) = self.variable.value() {
            return vec![path.into()];
        }
        let packages = package_folders();
        let wheels = packages.iter().flat_map(|p| self.wheel_folders.iter().map(|w| p.join(w)));
        let wheels = wheels.filter(|folder| folder.is_dir());
        // An empty folder leaves the bare file name, which the system's loader searches for.
        let system = [""].iter().chain(self.system_folders).map(PathBuf::from);
        // A stand-in answers to the bare name, and then the loader does not search.
        let system =
            system.chain(is_stand_in_loaded(self.files).then(loader_folders).into_iter().flatten());
        let conda = settings::value("CONDA_PREFIX").map(|prefix| Path::new(&prefix).join("lib"));
        let folders = wheels.chain(system).chain(conda);
        folders.flat_map(|folder| self.files.iter().map(move |file| folder.join(file))).collect()
    }

    pub(crate) fn missing(&self, tried: Vec<String>) -> Error {
        let install = format!("{}, or set {} to its path", self.install, self.variable);
        Error::MissingLibrary { library: self.name.into(), tried, install }
    }
}

impl Library {
    /// Looks up a function, or a variable.
    ///
    /// # Safety
    /// `F` must be the type of a pointer to the symbol `name`.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        unsafe { self.handle.get::<F>(name) }.map(|symbol| *symbol).map_err(|_| {
            self.search.missing(vec![format!("the copy found is too old: it has no {name}")])
        })
    }

    /// A library calls its own exported functions through the loader, which prefers those of a
    /// preloaded stand-in. If there is one, this gives a second copy that prefers its own.
    pub fn apart_from_stand_in(self, symbol: &str) -> Result<Self> {
        // SAFETY: the symbol is only looked for.
        let is_preloaded = unsafe { Handle::this().get::<*const u8>(STAND_IN) }.is_ok();
        let Some(path) = self.path_of(symbol).filter(|_| is_preloaded) else { return Ok(self) };
        let file = File::open(&path);
        self.sibling_from(
            &mut file.map_err(|error| Error::os(format!("reading {}", path.display()), error))?,
        )
    }

    /// Loads the bytes of a library, which prefers its own functions to those of any other copy. The
    /// loader knows a file by its inode, so this is always a new one.
    pub fn sibling_from(&self, image: &mut impl std::io::Read) -> Result<Self> {
        let mut copy = || {
            let mut copy = File::from(memfd_create(self.search.name, MemfdFlags::CLOEXEC)?);
            std::io::copy(image, &mut copy).map(|_| copy)
        };
        let copy =
            copy().map_err(|error| Error::os(format!("copying {}", self.search.name), error))?;
        // It stays open, since the loader would take a later file of the same name for it.
        let handle = open(format!("/proc/self/fd/{}", copy.into_raw_fd()), libc::RTLD_DEEPBIND);
        let handle = handle.map_err(|reason| self.search.missing(vec![reason]))?;
        Ok(Self { handle: ManuallyDrop::new(handle), search: self.search })
    }

    /// The file that defines `symbol`.
    pub fn path_of(&self, symbol: &str) -> Option<PathBuf> {
        // SAFETY: the symbol is only used as an address.
        file_at(unsafe { self.function(symbol) }.ok()?)
    }
}

/// The loaded file that holds `address`.
#[expect(clippy::not_unsafe_ptr_arg_deref, reason = "`dladdr` only compares it")]
pub fn file_at(address: *const std::ffi::c_void) -> Option<PathBuf> {
    // SAFETY: `dladdr` fills `info` when it succeeds, with a name that lives as long as the file
    // is loaded.
    unsafe {
        let mut info = std::mem::zeroed::<libc::Dl_info>();
        (libc::dladdr(address, &mut info) != 0 && !info.dli_fname.is_null())
            .then(|| OsStr::from_bytes(std::ffi::CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ABSENT: Search = Search {
        name: "the absent library",
        files: &["libsymwin-absent.so.1"],
        variable: Setting::RcclLibrary,
        wheel_folders: &[],
        system_folders: &["/opt/absent"],
        install: "pip install absent",
    };

    #[test]
    fn a_missing_library_names_the_places_and_the_remedy() {
        let text = ABSENT.load().unwrap_err().to_string();
        assert!(text.contains("/opt/absent/libsymwin-absent.so.1"), "{text}");
        assert!(text.contains("pip install absent"), "{text}");
    }

    #[test]
    fn a_missing_symbol_is_an_error() {
        let libc = Search { files: &["libc.so.6"], ..ABSENT }.load().unwrap();
        assert!(libc.path_of("getpid").unwrap().ends_with("libc.so.6"));
        // SAFETY: the symbol does not exist, so its type does not matter.
        let error = unsafe { libc.function::<extern "C" fn()>("symwin_absent") }.unwrap_err();
        assert!(error.to_string().contains("symwin_absent"));
    }
}
