//! The allocations that the program lets every communicator's peers map, also outside graphs.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use symwin_hal::gpu::{Allocation, Current, Extent};

use crate::base::{Device, Result, View};

/// By their first bytes. One may have been freed since, which only its id tells.
static SHARED: Mutex<BTreeMap<u64, Extent>> = Mutex::new(BTreeMap::new());

/// Lets large collectives skip staging on the whole allocation that `buffer` lies in, until that is
/// freed. It is a hint from this rank alone. It does nothing for memory that peers cannot map.
pub fn share<'a>(buffer: impl Into<View<'a>>) -> Result<()> {
    let view = buffer.into();
    if view.is_empty() || view.device() == Device::Cpu {
        return Ok(());
    }
    let current = view.device().open("sharing memory")?.enter_beside_captures()?;
    note(&current, view.address as u64)
}

fn note(current: &Current, address: u64) -> Result<()> {
    if current.unshareable(address).is_some() {
        return Ok(());
    }
    let (extent, mut shared) = (current.extent_of(address)?, SHARED.lock());
    if shared.insert(extent.base, extent) != Some(extent) {
        shared.retain(|_, &mut extent| current.is_allocated(extent));
    }
    Ok(())
}

/// Whether a shared allocation is at `address`, or was.
#[inline]
pub(super) fn may_be_shared(address: u64) -> bool {
    let shared = SHARED.lock();
    let before = shared.range(..=address).next_back();
    before.is_some_and(|(base, extent)| address - base < extent.bytes as u64)
}

pub(super) fn is_shared(extent: Extent) -> bool {
    SHARED.lock().get(&extent.base) == Some(&extent)
}

/// Ordinary GPU memory that is [shared](share) from the start, for a framework's allocator. Dropping it
/// waits for the GPU, as `cudaFree` does.
pub struct SharedAllocation(Allocation);

impl SharedAllocation {
    /// Allocates `bytes`, uninitialised.
    pub fn new(device: Device, bytes: usize) -> Result<Self> {
        let current = device.open("an allocation")?.enter_beside_captures()?;
        let memory = Self(Allocation::new(&current, bytes)?);
        note(&current, memory.0.address()).map(|()| memory)
    }

    /// Its first byte.
    pub fn address(&self) -> usize {
        self.0.address() as usize
    }
}

impl std::fmt::Debug for SharedAllocation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "SharedAllocation({:#x})", self.address())
    }
}
