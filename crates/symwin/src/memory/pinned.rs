//! Symmetric memory on the host that kernels reach, for GPUs that cannot map each other.
//!
//! An atomic operation on it is only atomic among the threads of one GPU. Kernels make none on a
//! word that another rank writes, except on signals, which then take a lock of loads and stores.

use parking_lot::Mutex;
use symwin_hal::gpu::{Current, Registration};

use super::host;
use super::symmetric::Symmetric;
use crate::base::{Error, Result};
use crate::control::{LocalGroup, Peers};

/// Dropping it may wait for the whole GPU.
pub(crate) struct PinnedParts {
    /// The GPU's address of the first part, which need not be the host's.
    pub base: u64,
    pub stride: usize,
    /// In this order, so that the pages are unpinned before they are unmapped.
    registration: Mutex<Option<Registration>>,
    pages: Symmetric,
}

impl PinnedParts {
    /// Collective. This rank's part begins with `prefix`, and is zero after it.
    pub fn new(
        current: &Current,
        group: &LocalGroup,
        (bytes, prefix): (usize, &[u8]),
        peers: &mut Peers<'_>,
    ) -> Result<Result<Self>> {
        assert!(prefix.len() <= bytes);
        let pages = match host::symmetric(group, bytes, peers)? {
            Ok(pages) => pages,
            Err(error) => return Ok(Err(error)),
        };
        let [first, own] = [0, group.rank]
            .map(|rank| std::ptr::with_exposed_provenance_mut::<u8>(pages.part(rank)));
        let (stride, total) = (pages.stride, pages.stride * group.size);
        // SAFETY: no peer uses the new part until this rank has confirmed it. The parts are whole
        // pages, which stay mapped for as long as the registration.
        let registration = unsafe {
            own.copy_from_nonoverlapping(prefix.as_ptr(), prefix.len());
            Registration::new(current, first, total)
        };
        let registration = registration.map_err(|error| {
            Error::Unsupported(format!(
                "{total} bytes of host memory cannot be pinned for GPUs without peer access: {error}"
            ))
        });
        peers.confirm(registration.and_then(|registration| {
            let base = registration.address(current)?;
            Ok(Self { base, stride, registration: Some(registration).into(), pages })
        }))
    }

    /// Takes this rank's part out of every other rank's reach, with its contents.
    ///
    /// # Safety
    /// No work on the GPU uses any part meanwhile.
    pub unsafe fn unshare(&self, current: &Current, group: &LocalGroup) -> Result<()> {
        if self.base != self.pages.base as u64 {
            let why = "its pages would get other addresses on this GPU if they were pinned again";
            return Err(Error::Unsupported(why.into()));
        }
        let (mut registration, first) =
            (self.registration.lock(), std::ptr::with_exposed_provenance_mut(self.pages.base));
        *registration = None;
        // SAFETY: the pages are from `host::symmetric`, and stay mapped as long as the registration.
        unsafe {
            let moved = host::unshare(&self.pages, group.rank, group.size);
            *registration = Some(Registration::new(current, first, self.stride * group.size)?);
            moved
        }
    }
}
