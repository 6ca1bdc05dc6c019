//! Host memory for windows, scratch and arrays.

use std::os::fd::AsFd;

use symwin_hal::host::memory::{self, Mapping};

use super::symmetric::Symmetric;
use crate::base::{Result, invalid};
use crate::control::{LocalGroup, Peers};

/// Taking more shared memory than there is does not fail: it gets a process killed. So ask first.
fn check_fits(bytes: usize, ranks: usize) -> Result<()> {
    match memory::available_bytes() {
        Some(available) if bytes.saturating_mul(ranks) as u64 > available => Err(invalid!(
            "{ranks} × {bytes} bytes do not fit in this host's memory, which has {available} bytes free"
        )),
        _ => Ok(()),
    }
}

/// Collective. All parts are in one file that rank 0 makes, and each rank takes its own pages.
pub(crate) fn symmetric(
    group: &LocalGroup,
    bytes: usize,
    peers: &mut Peers<'_>,
) -> Result<Result<Symmetric>> {
    share(group, (bytes, bytes), peers)
}

/// Like [`symmetric`], but only the first `now` bytes of a part are taken before they are used.
pub(crate) fn share(
    group: &LocalGroup,
    (bytes, now): (usize, usize),
    peers: &mut Peers<'_>,
) -> Result<Result<Symmetric>> {
    let stride = bytes.max(1).next_multiple_of(memory::page_bytes());
    let create = || check_fits(now, group.size).and_then(|()| memory::create(stride * group.size));
    let file = (group.rank == 0).then(create).transpose();
    let offer = file.as_ref().map(|file| ((), file.iter().map(AsFd::as_fd).collect()));
    let mapping = peers.all_gather(offer.map_err(Clone::clone))?;
    let shares = match mapping {
        Ok(shares) => shares,
        Err(error) => return Ok(Err(error)),
    };
    let mapping =
        shares[0].1.first().ok_or_else(|| invalid!("rank 0 sent no memory")).and_then(|file| {
            let mapping = Mapping::shared(file.as_fd(), stride * group.size)?;
            mapping.populate(group.rank * stride, now).map(|()| mapping)
        });
    Ok(peers.confirm(mapping)?.map(|mapping| owned(mapping, stride)))
}

/// Takes the part of `rank` out of every other rank's reach, with its contents.
///
/// # Safety
/// The memory is from [`symmetric`].
pub(crate) unsafe fn unshare(parts: &Symmetric, rank: usize, ranks: usize) -> Result<()> {
    check_fits(parts.stride, ranks)?;
    let start = std::ptr::with_exposed_provenance_mut(parts.part(rank));
    // SAFETY: a part is whole pages of one mapping.
    unsafe { memory::unshare(start, parts.stride) }
}

pub(crate) fn private(bytes: usize) -> Result<Symmetric> {
    check_fits(bytes, 1)?;
    let mapping = Mapping::private(bytes.max(1))?;
    mapping.populate(0, bytes)?;
    Ok(owned(mapping, bytes))
}

fn owned(mapping: Mapping, stride: usize) -> Symmetric {
    Symmetric { base: mapping.base().expose_provenance(), stride, mapping: Box::new(mapping) }
}
