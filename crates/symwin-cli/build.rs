//! Gathers the shared libraries that the wheel ships in `symwin/lib`.
//!
//! Each is a dependency of this crate that no code uses, so cargo builds it in the same run as the
//! rest and does not link it. It may not exist yet when this script runs, so `OUT_DIR/lib` holds
//! links to where it will be. maturin follows them once the build has ended.

use std::path::PathBuf;

/// The name of each library's crate, and that of its file.
const LIBRARIES: &[(&str, &str)] =
    &[("symwin_c", "libsymwin.so"), ("symwin_nccl", "libsymwin_nccl.so")];

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let folder = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it")).join("lib");
    if folder.exists() {
        std::fs::remove_dir_all(&folder)?;
    }
    std::fs::create_dir(&folder)?;
    // The folder is PROFILE/build/PACKAGE/out/lib.
    LIBRARIES.iter().try_for_each(|(name, file)| {
        std::os::unix::fs::symlink(format!("../../../../deps/lib{name}.so"), folder.join(file))
    })
}
