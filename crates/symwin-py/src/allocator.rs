//! The two C functions of a torch allocator whose memory is shared with peers.

use std::collections::BTreeMap;
use std::ffi::c_int;

use parking_lot::Mutex;
use pyo3::prelude::*;
use symwin::Device;
use symwin::peer::SharedAllocation;
use symwin_hal::gpu::Driver;

static ALLOCATIONS: Mutex<BTreeMap<usize, SharedAllocation>> = Mutex::new(BTreeMap::new());

/// Null makes torch empty its caches and try again, and then raise its own error.
extern "C" fn allocate(bytes: usize, ordinal: c_int, _stream: usize) -> usize {
    let device = Driver::get().map(|driver| Device::of(driver.vendor, ordinal as usize));
    match device.and_then(|device| SharedAllocation::new(device, bytes)) {
        Ok(memory) => {
            let address = memory.address();
            ALLOCATIONS.lock().insert(address, memory);
            address
        }
        Err(_) => 0,
    }
}

extern "C" fn free(address: usize, _bytes: usize, _ordinal: c_int, _stream: usize) {
    let memory = ALLOCATIONS.lock().remove(&address);
    drop(memory);
}

/// The addresses of the functions that allocate and free.
#[pyfunction]
pub fn allocator_functions() -> (usize, usize) {
    (allocate as *const () as usize, free as *const () as usize)
}
