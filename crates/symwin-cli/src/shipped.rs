//! Finding the shared libraries that come with the command. `build.rs` lists them.

use std::path::{Path, PathBuf};

use symwin::{Error, Result};

/// The absolute path of `file`: in `lib` beside the Python module or the executable, or else where
/// cargo built it.
pub fn library(file: &str) -> Result<PathBuf> {
    let own = symwin_hal::library::file_at(library as *const _).and_then(|f| f.canonicalize().ok());
    let beside = own.as_deref().and_then(Path::parent);
    let places: Vec<_> = (beside.into_iter().chain([Path::new(env!("OUT_DIR"))]))
        .map(|folder| folder.join("lib").join(file))
        .collect();
    places.iter().find(|place| place.is_file()).cloned().ok_or_else(|| {
        let tried = places.iter().map(|place| format!("{}: no such file", place.display()));
        let install = "use the command that `pip install` gives, or `cargo run`";
        Error::missing_library(file.into(), tried.collect(), install)
    })
}
