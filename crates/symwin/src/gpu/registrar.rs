//! Lets large collectives skip staging on the caller's own allocations: those that a graph names, and
//! those that the program has shared.
//!
//! No rank waits for another here, so ranks may capture at any time, or not at all.
//!
//! 1. The call offers its buffer's allocation in the [`Directory`], and gives its kernel a slot of a table.
//! 2. A thread of each peer maps the allocation, and answers with its address.
//! 3. When all have, the owner's thread enters those addresses in the table.
//! 4. From the next call on, the owner's kernel sends each peer its address of the buffer in the header. A
//!    call is direct if every rank has sent one, and until then it is staged.
//!
//! An offer is withdrawn when its last graph has been destroyed or its memory freed. The entry is cleared
//! first, and then the peers unmap it. An allocation is known by the driver's id, not by its address.
//!
//! An unmap waits for the whole GPU and holds up launches, which could deadlock a program that has another
//! library's kernel waiting. So what the program has not asked for is only *retired*, and is unmapped in one of
//! its own calls that may wait for the GPU anyway: a capture, or a collection of garbage. A rank that makes
//! neither refuses new offers once it has retired enough.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use symwin_hal::gpu::{Current, Vendor};
use symwin_kernels::abi;

use super::context::{Deferred, GpuContext};
use super::exports::Exports;
use super::ipc::IpcLease;
use super::profile::{GpuProfile, sharing};
use super::shared_allocations::may_be_shared;
use crate::base::{Ranks, Result, Stream, View, spawn};
use crate::control::{LocalGroup, Peers};
use crate::memory::{ALIGNMENT, Directory, Offer};
use crate::plan::Interconnect;

const ROUND: Duration = Duration::from_millis(10);
/// The driver is asked what has been freed once in so many rounds.
const ROUNDS_PER_CENSUS: usize = 10;

/// The peers' offers by owner and id, with the mapping unless that was refused.
type Imports = BTreeMap<(usize, u64), (Offer, Option<IpcLease>)>;

pub(crate) struct Registrar {
    context: &'static GpuContext,
    group: Arc<LocalGroup>,
    directory: Directory,
    exports: Exports,
    /// The ranks in other processes.
    others: Ranks,
    imports: Deferred<Mutex<Imports>>,
    /// The version of the directory that the imports follow.
    version: AtomicU64,
    is_running: AtomicBool,
}

impl Registrar {
    /// Collective. `None`, on every rank, where they cannot use each other's allocations.
    pub fn new(
        context: &'static GpuContext,
        group: &Arc<LocalGroup>,
        (gpus, link): (&[GpuProfile], Interconnect),
        peers: &mut Peers<'_>,
    ) -> Result<Option<Arc<Self>>> {
        let elsewhere = |rank: usize| {
            (0..group.size).filter(move |&it| group.processes[it] != group.processes[rank])
        };
        // Between the GPUs of one process, that would take peer access, which is the program's to set.
        let reaches_all = |rank: usize| {
            let sharers = sharing(gpus, rank);
            (0..group.size).all(|it| sharers.contains(it) || elsewhere(rank).any(|far| far == it))
        };
        // AMD's ordinary memory is not coherent between GPUs while kernels run.
        let suits =
            gpus.iter().all(|it| it.registers && it.gpu.architecture.vendor() == Vendor::Cuda)
                && group.size > 1
                && group.membership.is_none()
                && link != Interconnect::HostMemory
                && (0..group.size).all(reaches_all);
        if !suits {
            return Ok(None);
        }
        let (directory, others) = (Directory::new(group, peers)??, elsewhere(group.rank).collect());
        let exports = peers.confirm(Exports::new(context, group.size, others))??;
        Ok(Some(Arc::new(Self {
            context,
            group: group.clone(),
            directory,
            exports,
            others,
            imports: Deferred::new(context.gpu, Mutex::default()),
            version: AtomicU64::new(0),
            is_running: AtomicBool::new(false),
        })))
    }

    pub fn device_bytes(&self) -> usize {
        self.exports.device_bytes()
    }

    /// The place of a buffer of a call on `stream`, if peers can come to reach it.
    pub fn place(&self, current: &Current, view: &View<'_>, stream: Stream) -> Option<abi::Place> {
        let address = view.address as u64;
        if view.is_empty()
            || !view.address.is_multiple_of(ALIGNMENT)
            || !view.layout.is_contiguous()
        {
            return None;
        }
        let graph = (stream != Stream::DEFAULT && current.capture_id(stream).ok()?.is_some())
            .then_some(stream);
        if graph.is_none() && !may_be_shared(address) {
            return None;
        }
        let place = self.context.gpu.enter_beside_captures().and_then(|current| {
            graph.map_or(Ok(()), |_| self.context.unmap_retired())?;
            self.exports.place((&current, &self.directory), (address, view.bytes()), graph)
        });
        place.inspect_err(|error| symwin_hal::log!(DEBUG, "a buffer is staged: {error}")).ok()?
    }

    /// For the watcher. Starts the thread if there is work for it.
    pub fn review(self: &Arc<Self>) {
        if !self.is_running.load(Acquire) && self.has_work() {
            self.is_running.store(true, Release);
            let own = Arc::downgrade(self);
            if spawn("registrar", move || Self::serve(&own)).is_err() {
                self.is_running.store(false, Release);
            }
        }
    }

    /// After a fault or a loss, a kernel that has still to run may find the header of a rank that has
    /// since let go of its buffer. So the mappings then stay until the communicator ends.
    fn has_ended(&self) -> bool {
        self.group.status.has_fault() || !self.group.gone().is_empty()
    }

    fn has_work(&self) -> bool {
        let has_news = self.directory.version() != self.version.load(Acquire);
        (has_news || !self.exports.is_empty()) && !self.has_ended()
    }

    fn serve(own: &Weak<Self>) {
        for round in 1.. {
            let Some(registrar) = own.upgrade() else { return };
            if !registrar.has_work() {
                return registrar.is_running.store(false, Release);
            }
            if let Err(error) = registrar.run_round(round % ROUNDS_PER_CENSUS == 0) {
                // The driver has failed or shut down, so no other thread takes over.
                return symwin_hal::log!(DEBUG, "no more buffers are registered: {error}");
            }
            drop(registrar);
            std::thread::sleep(ROUND);
        }
    }

    fn run_round(&self, takes_census: bool) -> Result<()> {
        if takes_census {
            self.exports.take_census()?;
        }
        self.exports.withdraw_unused(&self.directory)?;
        self.follow_offers()?;
        self.exports.enter_answered(&self.directory)
    }

    /// Lets go of what peers have withdrawn, and maps what is new. That is left to a later round while a call
    /// is in flight.
    fn follow_offers(&self) -> Result<()> {
        let version = self.directory.version();
        if version == self.version.load(Acquire) {
            return Ok(());
        }
        let of = |owner| self.directory.offers(owner).map(move |offer| (owner, offer));
        let offers = Vec::from_iter(self.others.iter().flat_map(of));
        let offered = BTreeSet::from_iter(offers.iter().map(|&(owner, (_, it))| (owner, it.id)));
        let mut imports = self.imports.lock();
        if !imports.keys().eq(&offered) {
            let is_free = !self.has_ended() && self.context.watcher.longest_wait().is_zero();
            let stopped = if is_free { self.context.quiet_now()? } else { None };
            let Some(_stopped) = stopped else { return Ok(()) };
            imports.retain(|key, (offer, lease)| {
                let is_offered = offered.contains(key);
                if let Some(lease) = lease.take_if(|_| !is_offered && offer.unasked_bytes > 0) {
                    self.context.retire(lease, offer.unasked_bytes);
                }
                is_offered
            });
            let (gpu, current) = (self.context.gpu, self.context.gpu.enter_beside_captures()?);
            for (owner, (slot, offer)) in offers {
                imports.entry((owner, offer.id)).or_insert_with(|| {
                    if offer.unasked_bytes > 0 && !self.context.could_retire(offer.unasked_bytes) {
                        return (offer, None);
                    }
                    let refuse = |error: &_| {
                        symwin_hal::log!(DEBUG, "a buffer of rank {owner} is staged: {error}")
                    };
                    let answer =
                        |it: &IpcLease| self.directory.answer(owner, slot, offer.id, it.base);
                    let lease = IpcLease::new(gpu, &current, offer.handle);
                    (offer, lease.inspect_err(refuse).inspect(answer).ok())
                });
            }
        }
        self.version.store(version, Release);
        Ok(())
    }

    /// Waits for the thread's present round, so that the mappings are garbage when this returns.
    pub fn close(mut self: Arc<Self>) {
        while let Err(shared) = Arc::try_unwrap(self) {
            self = shared;
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}
