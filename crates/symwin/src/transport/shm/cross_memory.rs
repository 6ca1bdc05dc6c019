//! Reading a peer's ordinary memory with one copy, through the kernel. Many containers forbid it, so
//! it is tried at the start, and used only if it works between all ranks.

use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;

use symwin_hal::host::memory::read_process;
use symwin_hal::host::{Processor, copy_piece};

use crate::base::{Error, Result};
use crate::control::{LocalGroup, Peers, random_token};

/// Where the kernel's copy first reads what it overwrites, it is faster from this size on to have it
/// fill a piece that stays in the cache, and to stream that out.
const RELAYED_BYTES: usize = 16 << 20;
const RELAY_PIECE_BYTES: usize = 256 << 10;

/// Each rank's process id, or none.
pub(crate) struct CrossMemory(Vec<u32>);

impl CrossMemory {
    /// Collective.
    pub fn probe(group: &LocalGroup, peers: &mut Peers<'_>) -> Result<Self> {
        // An id may name another process in this namespace, so read what only that rank has.
        let token = Box::new(random_token()?);
        let own = (std::process::id(), token.as_ptr().expose_provenance(), *token);
        let all = peers.share(Ok(own))??;
        let works = all.iter().all(|&(process, address, expected)| {
            let mut seen = [0; 16];
            // SAFETY: the destination is a local of that size.
            unsafe { read_process(process, address, seen.as_mut_ptr(), seen.len()) }.is_ok()
                && seen == expected
        });
        let everywhere = !peers.share(Ok(works))??.contains(&false);
        symwin_hal::log!(DEBUG, "rank {} can read its peers' memory: {works}", group.rank);
        Ok(Self(all.iter().filter(|_| everywhere).map(|&(process, ..)| process).collect()))
    }

    /// Every rank gives the same answer.
    #[inline]
    pub fn works(&self) -> bool {
        !self.0.is_empty()
    }

    /// Copies from a buffer that `peer` keeps until this rank answers. A peer that gives up first
    /// says so before it lets go of the buffer, so then this fails.
    ///
    /// # Safety
    /// `to` is writable for `bytes`.
    pub unsafe fn read(
        &self,
        group: &LocalGroup,
        peer: usize,
        from: usize,
        to: *mut u8,
        bytes: usize,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the destination.
        let read = unsafe { fetch(self.0[peer], from, to, bytes) };
        let ended =
            matches!(read, Err(Error::Native { code, .. }) if code == i64::from(libc::ESRCH));
        check_owner(group, peer, ended)?;
        read.map_err(|error| group.fail(error))
    }
}

/// # Safety
/// `to` is writable for `bytes`.
unsafe fn fetch(process: u32, from: usize, to: *mut u8, bytes: usize) -> Result<()> {
    if bytes < RELAYED_BYTES || !Processor::get().outruns_kernel {
        // SAFETY: the caller vouches for the destination.
        return unsafe { read_process(process, from, to, bytes) };
    }
    let mut relay = vec![0; RELAY_PIECE_BYTES];
    (0..bytes).step_by(RELAY_PIECE_BYTES).try_for_each(|done| {
        let (relay, length) = (relay.as_mut_ptr(), RELAY_PIECE_BYTES.min(bytes - done));
        // SAFETY: the piece fits the relay, and lies within the destination.
        unsafe {
            read_process(process, from + done, relay, length)
                .map(|()| copy_piece(relay, to.add(done), length, bytes))
        }
    })
}

/// Fails if `peer` may have let go of a buffer of its that has just been read.
pub(super) fn check_owner(group: &LocalGroup, peer: usize, ended: bool) -> Result<()> {
    fence(Acquire);
    group.check()?;
    if ended || group.status.left().contains(peer) {
        let peer = group.comm_rank(peer);
        let message = format!("{} went while its data was being read", group.names(&[peer]));
        return Err(group.fail(group.lose(&[peer], message)));
    }
    Ok(())
}
