//! What a caller's own kernels get of a communicator.

use std::fmt;

use symwin_kernels::device::{self, BARRIER_BYTES, Handle, SIGNAL_BYTES};

use crate::job::Job;
use crate::signature::{Kind, Signature};
use crate::{Comm, DeviceHandle, Error, RawWindow, Result, invalid};

/// What kernels need of a [`DeviceComm`]. The default is one barrier, no counter and one context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Resources {
    barriers: usize,
    counters: usize,
    contexts: usize,
}

impl Default for Resources {
    fn default() -> Self {
        Self { barriers: 1, counters: 0, contexts: 1 }
    }
}

impl Resources {
    /// The most of each.
    pub const MAX: usize = u16::MAX as usize;

    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Teams of a rank that are in a barrier at the same time need one each.
    pub fn barriers(self, barriers: usize) -> Self {
        Self { barriers, ..self }
    }

    /// A counter tells when the source of a put may be written again.
    pub fn counters(self, counters: usize) -> Self {
        Self { counters, ..self }
    }

    /// Puts and signals keep their order within a context, and not between two.
    pub fn contexts(self, contexts: usize) -> Self {
        Self { contexts, ..self }
    }
}

/// The barriers, counters and contexts of a caller's kernels, from [`Comm::device_comm`].
pub struct DeviceComm {
    memory: RawWindow,
    resources: Resources,
    flags: u8,
}

impl Comm {
    /// Collective. Makes what a kernel takes as an `sw::Comm`. Each has resources of its own, so
    /// kernels that know nothing of each other can share a communicator.
    pub fn device_comm(&mut self, resources: Resources) -> Result<DeviceComm> {
        let Resources { barriers, counters, contexts } = resources;
        let wish = format!("barriers={barriers}, counters={counters}, contexts={contexts}");
        if barriers.max(counters).max(contexts) > Resources::MAX || contexts == 0 {
            return Err(invalid!(
                "cannot make {wish}: each is at most {}, and there must be a context",
                Resources::MAX
            ));
        }
        let signature = Signature::of(Kind::DeviceComm);
        let id = self.begin_window(signature, "the resources of kernels", wish)?;
        let bytes = barriers * self.size() * BARRIER_BYTES + counters * SIGNAL_BYTES;
        let is_even = self.engine.hosts().is_none_or(|hosts| hosts.is_even());
        let flags = if is_even { 0 } else { device::HANDLE_UNEVEN };
        let memory = self.allocate_window(signature, id, &[bytes])?;
        self.windows.insert_words(&memory.memory);
        Ok(DeviceComm { memory, resources, flags })
    }
}

impl DeviceComm {
    /// What a kernel takes as an `sw::Comm`. It is valid while this lives.
    pub fn device_handle(&self) -> DeviceHandle {
        let Resources { barriers, counters, contexts } = self.resources;
        let barrier_bytes = barriers * self.memory.anchor.size() * BARRIER_BYTES;
        let handle = self.memory.range(barrier_bytes, counters * SIGNAL_BYTES);
        let flags = handle.flags | self.flags;
        self.memory.anchor.hand_out(Handle { contexts: contexts as u16, flags, ..handle })
    }
}

impl fmt::Debug for DeviceComm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Resources { barriers, counters, contexts } = self.resources;
        write!(f, "DeviceComm(barriers={barriers}, counters={counters}, contexts={contexts})")
    }
}

/// Fails the communicator for a bad argument in a kernel, which `symwin/watch.cuh` has reported.
#[cold]
pub(crate) fn refuse(job: &Job, fault: u64, [first, second]: [u64; 2]) -> Error {
    job.give_up(match fault {
        device::BAD_PEER if first < job.whole_size() as u64 => invalid!(
            "a kernel named the peer {first}, which is on another host, and was compiled for one host"
        ),
        device::BAD_PEER => {
            let size = job.whole_size();
            invalid!("a kernel named the peer {}, and there are {size} ranks", first as i32)
        }
        device::BAD_RAIL => {
            invalid!("a kernel asked for its rail, and the hosts differ in their number of ranks")
        }
        // Its end has wrapped round.
        device::BAD_RANGE if first as i64 <= second as i64 => invalid!(
            "a kernel's access has a negative or huge offset or count, and its window, signals or counters have {second} bytes"
        ),
        device::BAD_RANGE => invalid!(
            "a kernel's access ends at byte {}, and its window, signals or counters have {second}",
            first as i64
        ),
        device::BAD_WORD => {
            invalid!("a kernel's signal at byte {first} of a window is not aligned")
        }
        device::BAD_BARRIER => {
            invalid!("a kernel used barrier {first}, and {second} were asked for")
        }
        device::BAD_CONTEXT => {
            invalid!("a kernel used context {first}, and {second} were asked for")
        }
        _ => invalid!("a kernel reported the unknown fault {fault}"),
    })
}
