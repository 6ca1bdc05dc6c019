//! Anonymous memory that processes can share. It leaves no file behind.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};

use crate::{Error, Result};

/// Makes `bytes` of zeroed memory that others can map through the descriptor.
pub fn create(bytes: usize) -> Result<OwnedFd> {
    let fd =
        memfd_create("symwin", MemfdFlags::CLOEXEC).map_err(|e| Error::os("memfd_create", e))?;
    ftruncate(&fd, bytes as u64).map_err(|e| Error::os("ftruncate", e))?;
    Ok(fd)
}

/// The size of a page.
pub fn page_bytes() -> usize {
    rustix::param::page_size()
}

/// The bytes that can be taken now without the kernel killing a process, where that is known.
pub fn available_bytes() -> Option<u64> {
    fn field(path: impl AsRef<Path>, key: &str) -> Option<u64> {
        let text = std::fs::read_to_string(path).ok()?;
        text.lines()
            .find_map(|line| line.strip_prefix(key))?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    }
    let headroom = |group: &Path, [limit, used, cache]: [&str; 3]| {
        let reclaimable = field(group.join("memory.stat"), cache).unwrap_or(0);
        let limit = field(group.join(limit), "")?.saturating_add(reclaimable);
        Some(limit.saturating_sub(field(group.join(used), "")?))
    };
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    let root = Path::new("/sys/fs/cgroup");
    let v1 = ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file "];
    let v2 = ["memory.max", "memory.current", "inactive_file "];
    (root.join(own).ancestors().filter_map(|group| headroom(group, v2)))
        .chain(headroom(&root.join("memory"), v1))
        .chain(field("/proc/meminfo", "MemAvailable:").map(|kib| kib * 1024))
        .min()
}

/// Pages mapped for reading and writing, until dropped.
#[derive(Debug)]
pub struct Mapping {
    base: *mut u8,
    bytes: usize,
}

// SAFETY: a mapping only hands out its address; whoever uses that orders the accesses.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps the first `bytes` of memory from [`create`].
    pub fn shared(fd: BorrowedFd<'_>, bytes: usize) -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so nothing else is replaced.
        let base =
            unsafe { mm::mmap(std::ptr::null_mut(), bytes, access, MapFlags::SHARED, fd, 0) };
        Ok(Self { base: base.map_err(|e| Error::os("mmap", e))?.cast(), bytes })
    }

    /// Maps zeroed memory of this process alone.
    pub fn private(bytes: usize) -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so nothing else is replaced.
        let base =
            unsafe { mm::mmap_anonymous(std::ptr::null_mut(), bytes, access, MapFlags::PRIVATE) };
        Ok(Self { base: base.map_err(|e| Error::os("mmap", e))?.cast(), bytes })
    }

    /// The first byte.
    #[inline]
    pub fn base(&self) -> *mut u8 {
        self.base
    }

    /// Takes the pages of a range now, near the calling thread, and not at their first use.
    pub fn populate(&self, offset: usize, bytes: usize) -> Result<()> {
        assert!(offset + bytes <= self.bytes && offset.is_multiple_of(page_bytes()));
        // SAFETY: the range is inside the mapping, and this advice changes no contents.
        let populated = unsafe {
            let start = self.base.add(offset).cast();
            let _ = mm::madvise(start, bytes, Advice::LinuxHugepage);
            mm::madvise(start, bytes, Advice::LinuxPopulateWrite)
        };
        match populated {
            // Kernels before 5.14 lack the advice, and take each page at its first use.
            Ok(()) | Err(rustix::io::Errno::INVAL) => Ok(()),
            Err(error) => Err(Error::os("madvise", error)),
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and its owner is going.
        let _ = unsafe { mm::munmap(self.base.cast(), self.bytes) };
    }
}

/// Replaces shared pages with a copy at the same address, which no other mapping reaches.
///
/// # Safety
/// They are whole pages of a [`Mapping`]. What this process writes to them meanwhile may be lost.
pub unsafe fn unshare(start: *mut u8, bytes: usize) -> Result<()> {
    let copy = Mapping::private(bytes)?;
    copy.populate(0, bytes)?;
    // SAFETY: both are valid for `bytes`, and the pages stay those of the caller's mapping.
    unsafe {
        start.copy_to_nonoverlapping(copy.base, bytes);
        mm::mremap_fixed(copy.base.cast(), bytes, bytes, MremapFlags::MAYMOVE, start.cast())
            .map_err(|error| Error::os("mremap", error))?;
    }
    std::mem::forget(copy);
    Ok(())
}

/// Copies `bytes` from an address in another process.
///
/// # Safety
/// `to` is writable for `bytes`.
pub unsafe fn read_process(process: u32, from: usize, to: *mut u8, bytes: usize) -> Result<()> {
    let mut done = 0;
    // One call moves at most 2 GiB.
    while done < bytes {
        let range = |start: *mut u8| libc::iovec {
            iov_base: start.wrapping_add(done).cast(),
            iov_len: bytes - done,
        };
        let (local, remote) = (range(to), range(std::ptr::without_provenance_mut(from)));
        // SAFETY: the caller vouches for the local range, and the kernel checks the remote one.
        match unsafe { libc::process_vm_readv(process as libc::pid_t, &local, 1, &remote, 1, 0) } {
            ..=0 => return Err(Error::os("process_vm_readv", std::io::Error::last_os_error())),
            moved => done += moved as usize,
        }
    }
    Ok(())
}
