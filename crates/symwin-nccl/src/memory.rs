//! Allocation, registration and windows.

use std::collections::BTreeMap;
use std::ffi::c_int;

use parking_lot::Mutex;
use symwin::peer::SharedAllocation;
use symwin::{Comm, DType, Device, Error, RawWindow, Result, View};
use symwin_hal::gpu::Driver;

use crate::abi::{self, Out};
use crate::group;
use crate::rank::Key;

/// An allocation of whole pages of this size is on such a boundary, and shares them with no other.
const PAGE_BYTES: usize = 2 << 20;

static ALLOCATIONS: Mutex<BTreeMap<usize, SharedAllocation>> = Mutex::new(BTreeMap::new());

pub struct Window {
    address: usize,
    /// Keeps the peers' parts mapped. Without it, collectives on the memory are staged.
    _mapped: Option<RawWindow>,
}

export! {
    fn ncclMemAlloc(address: Out<usize>, bytes: usize) {
        address.set(0)?;
        if bytes == 0 {
            return Ok(());
        }
        let driver = Driver::get()?;
        let device = Device::of(driver.vendor, driver.current_ordinal()?);
        let pages = bytes.checked_next_multiple_of(PAGE_BYTES).unwrap_or(bytes);
        let memory = SharedAllocation::new(device, pages)?;
        address.set(memory.address())?;
        ALLOCATIONS.lock().insert(memory.address(), memory);
        Ok(())
    }

    fn ncclMemFree(address: usize) {
        let memory = ALLOCATIONS.lock().remove(&address);
        if memory.is_none() && address != 0 {
            return Err(invalid!("{address:#x} is not from ncclMemAlloc, or has been freed"));
        }
        Ok(())
    }

    // This is a hint from one rank alone, and any buffer works without it.
    fn ncclCommRegister(comm: Key, address: usize, bytes: usize, registration: Out<Key>) {
        comm.rank()?;
        check_buffer(address, bytes)?;
        registration.set(Key::fresh())
    }

    fn ncclCommDeregister(comm: Key, _registration: Key) {
        comm.rank().map(drop)
    }

    fn ncclCommWindowRegister(
        comm: Key,
        address: usize,
        bytes: usize,
        window: Out<Key>,
        flags: c_int,
    ) {
        let rank = comm.rank()?;
        check_buffer(address, bytes)?;
        window.set(Key::NULL)?;
        group::wait_for_peers(rank, move |rank| {
            let _mapped = match flags & abi::WINDOW_SYMMETRIC {
                0 => None,
                _ => rank.with(|comm| map(comm, address, bytes))?,
            };
            let key = Key::fresh();
            rank.owned.lock().windows.insert(key, Window { address, _mapped });
            rank.unless_forgotten(|| window.set(key))
        })
    }

    fn ncclCommWindowDeregister(comm: Key, window: Key) {
        let rank = comm.rank()?;
        let gone = rank.owned.lock().windows.remove(&window);
        if gone.is_none() && window != Key::NULL { Err(window.stale("window")) } else { Ok(()) }
    }

    fn ncclWinGetUserPtr(comm: Key, window: Key, address: Out<usize>) {
        let found = comm.rank()?.owned.lock().windows.get(&window).map(|window| window.address);
        address.set(found.ok_or_else(|| window.stale("window"))?)
    }
}

fn check_buffer(address: usize, bytes: usize) -> Result<()> {
    if address == 0 && bytes > 0 { Err(invalid!("the buffer is null")) } else { Ok(()) }
}

/// Collective. `None`, on every rank, where some rank's memory is of a kind that peers cannot map.
/// The ranks' sizes may differ, and then calls skip staging within the least of them.
fn map(comm: &mut Comm, address: usize, bytes: usize) -> Result<Option<RawWindow>> {
    let bytes = comm.least_to_register(bytes)?;
    let (data, device) = (std::ptr::with_exposed_provenance(address), comm.device());
    // SAFETY: NCCL's caller keeps a window's memory until it has deregistered it, after its last call.
    let window = unsafe {
        comm.register(View::from_raw_parts(data, bytes, DType::U8, device).assume_writable())
    };
    match window {
        Err(Error::Unsupported(why)) => {
            symwin_hal::log!(INFO, "collectives on a window will be staged: {why}");
            Ok(None)
        }
        window => window.map(Some),
    }
}
