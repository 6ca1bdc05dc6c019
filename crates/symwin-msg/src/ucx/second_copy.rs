//! A second copy of UCX, for a fork of a process that has used the first.
//!
//! The first cannot be used there: its thread is missing, and it shares an epoll set with the parent.
//! A copy under other names has state of its own. It finds none of UCX's modules, so it has TCP and
//! shared memory, and no transports for GPUs or InfiniBand.

use std::path::Path;
use std::sync::atomic::{AtomicU8, Ordering};

use symwin_hal::library::Library;
use symwin_hal::{Error, Result};

/// UCX's libraries, each after those that it needs, with a function of each. libucm, which
/// hooks the C library and has no thread, is shared with the first copy.
const LIBRARIES: [(&str, &str); 3] = [
    ("libucs.so.0", "ucs_status_string"),
    ("libuct.so.0", "uct_query_components"),
    ("libucp.so.0", "ucp_get_version"),
];

/// The copy must not ask libucm for memory events, as a cache of registrations does: a child has
/// [no hooks](super::fork) to report them, and their lock may be held for ever.
pub(super) const SETTINGS: [(&str, &str); 1] = [("RCACHE_ENABLE", "n")];

/// The libraries of `first` name each other, so the last letter of each name is changed.
pub(super) fn load(first: &Library) -> Result<Library> {
    static COPIES: AtomicU8 = AtomicU8::new(0);
    let letter = b'a' + COPIES.fetch_add(1, Ordering::Relaxed) % 26;
    let read = |path: &Path| {
        let mut image = std::fs::read(path)
            .map_err(|error| Error::os(format!("reading {}", path.display()), error))?;
        for name in LIBRARIES.map(|(name, _)| format!("{name}\0")) {
            let found: Vec<_> = memchr::memmem::find_iter(&image, &name).collect();
            found.into_iter().for_each(|start| image[start + name.len() - 2] = letter);
        }
        Ok(image)
    };
    let mut last = None;
    for (name, function) in LIBRARIES {
        let path =
            first.path_of(function).filter(|path| path.ends_with(name)).ok_or_else(|| {
                Error::Unsupported(format!(
                    "this UCX has no {name}, so a fork cannot use it; use spawn"
                ))
            })?;
        last = Some(first.sibling_from(&mut &read(&path)?[..])?);
    }
    Ok(last.expect("there are libraries"))
}
