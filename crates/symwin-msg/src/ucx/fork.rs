//! Ridding a forked child of its parent's UCX, which could hang it though it never calls UCX.
//!
//! To keep its cache of registrations true, UCX patches the C library's `mmap` and its like with
//! hooks that take locks. One that another thread holds at the fork stays held in the child, whose
//! next `malloc` or `free` would then never return.

use std::sync::OnceLock;

use symwin_hal::fork::Origin;
use symwin_hal::host::memory::page_bytes;
use symwin_hal::library::Library;

use super::sys::Handle;

/// The functions that UCX patches, and a bound on the length of a patch.
const HOOKED: [&str; 8] = ["mmap", "munmap", "mremap", "shmat", "shmdt", "sbrk", "brk", "madvise"];
const PATCH_BYTES: usize = 32;

/// The process that first used UCX, and addresses that its child could not safely look up.
struct FirstUse {
    origin: Origin,
    hooked: Vec<usize>,
    memory_type_cache: Option<usize>,
}

static FIRST_USE: OnceLock<FirstUse> = OnceLock::new();

/// Records that this process is about to start `ucx`. A child that is forked before may still use
/// it, and so keeps the hooks.
pub(super) fn note_use(ucx: &Library) {
    if FIRST_USE.get().is_some() {
        return;
    }
    // SAFETY: the handler takes no lock and no memory, and does no harm if it runs twice.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    // SAFETY: the symbols are only used as addresses.
    let address = |name: &str| unsafe { ucx.function::<usize>(name) }.ok();
    // The lookups stay outside the cell, which a fork in their midst would leave locked.
    let _ = FIRST_USE.set(FirstUse {
        origin: Origin::here(),
        hooked: HOOKED.into_iter().filter_map(address).collect(),
        memory_type_cache: address("ucs_memtype_cache_global_instance"),
    });
}

/// Whether this process is a fork of one that has used UCX, whose threads are missing here.
pub(crate) fn forked_after_use() -> bool {
    FIRST_USE.get().is_some_and(|first| first.origin.forked())
}

extern "C" fn in_child() {
    let Some(first) = FIRST_USE.get() else { return };
    for &function in &first.hooked {
        let page = function - function % page_bytes();
        let bytes = function + PATCH_BYTES - page;
        // SAFETY: a patch is in a private copy of a page of the C library's code. Without the copy,
        // the page is read from the file again. The C library's own `madvise` is among the hooked.
        unsafe { libc::syscall(libc::SYS_madvise, page, bytes, libc::MADV_DONTNEED) };
    }
    // UCX's destructor would take the hooks' lock to free this cache.
    if let Some(cache) = first.memory_type_cache {
        // SAFETY: the variable is a pointer that may be null, and the child has no other thread.
        unsafe { (cache as *mut Handle).write(std::ptr::null_mut()) };
    }
}
