//! Ridding a forked child of its parent's UCX, which could hang it though it never calls UCX.
//!
//! To keep its cache of registrations true, UCX patches the C library's `mmap` and its like with
//! hooks that take locks. One that another thread holds at the fork stays held in the child, whose
//! next `malloc` or `free` would then never return.

use std::sync::OnceLock;

use symwin_hal::fork::Origin;
use symwin_hal::host::memory::page_bytes;
use symwin_hal::library::Library;

use super::library;
use super::sys::Handle;

/// The functions that UCX patches, and a bound on the length of a patch.
const HOOKED: [&str; 8] = ["mmap", "munmap", "mremap", "shmat", "shmdt", "sbrk", "brk", "madvise"];
const PATCH_BYTES: usize = 32;

/// The process that first used UCX.
static USER: OnceLock<Origin> = OnceLock::new();

/// Addresses that a child needs, and could not safely look up.
pub(super) struct Inheritance {
    hooked: Vec<usize>,
    memory_type_cache: Option<usize>,
}

impl Inheritance {
    pub fn of(ucx: &Library) -> Self {
        // SAFETY: the handler takes no lock and no memory, and does no harm if it runs twice.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        // SAFETY: the symbols are only used as addresses.
        let address = |name: &str| unsafe { ucx.function::<usize>(name) }.ok();
        Self {
            hooked: HOOKED.into_iter().filter_map(address).collect(),
            memory_type_cache: address("ucs_memtype_cache_global_instance"),
        }
    }
}

/// Records that this process is about to start UCX.
pub(super) fn note_use() {
    USER.get_or_init(Origin::here);
}

/// Whether this process is a fork of one that has used UCX, whose threads are missing here.
pub(crate) fn forked_after_use() -> bool {
    USER.get().is_some_and(|user| user.forked())
}

/// The child of a process that has only loaded UCX may still use it, and then needs the hooks.
extern "C" fn in_child() {
    let Some(ucx) = USER.get().and(library::loaded()) else { return };
    for &function in &ucx.inheritance.hooked {
        let page = function - function % page_bytes();
        let bytes = function + PATCH_BYTES - page;
        // SAFETY: a patch is in a private copy of a page of the C library's code. Without the copy,
        // the page is read from the file again. The C library's own `madvise` is among the hooked.
        unsafe { libc::syscall(libc::SYS_madvise, page, bytes, libc::MADV_DONTNEED) };
    }
    // UCX's destructor would take the hooks' lock to free this cache.
    if let Some(cache) = ucx.inheritance.memory_type_cache {
        // SAFETY: the variable is a pointer that may be null, and the child has no other thread.
        unsafe { (cache as *mut Handle).write(std::ptr::null_mut()) };
    }
}
