//! The allocations of its own that a rank has offered to its peers. `registrar.rs` has the protocol.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use symwin_hal::gpu::{Current, Extent, IpcHandle};
use symwin_kernels::abi::{self, PACK_BYTES};

use super::context::GpuContext;
use super::shared_allocations::is_shared;
use crate::base::{Ranks, Result, Stream};
use crate::memory::{Directory, Offer, SLOTS, Symmetric};

const WORD: usize = size_of::<u64>();
/// The words of a `Registration` before its addresses: its id, and the first call that saw that.
const HEAD: usize = 2;

#[derive(Clone, Copy)]
struct Export {
    extent: Extent,
    slot: usize,
    id: u64,
    unasked_bytes: usize,
    /// Whether kernels can find it in the table.
    is_entered: bool,
    is_freed: bool,
}

#[derive(Default)]
struct Slots {
    /// By the allocation's id. Each graph that names it has a clone of the `Arc`.
    live: BTreeMap<u64, (Export, Arc<()>)>,
    free: Vec<usize>,
    used: usize,
    made: u64,
}

pub(super) struct Exports {
    context: &'static GpuContext,
    size: usize,
    /// The ranks in other processes.
    importers: Ranks,
    /// A `Registration` for each slot, on the GPU.
    table: Symmetric,
    /// Never held while waiting for the GPU, since a capture needs it.
    slots: Mutex<Slots>,
}

impl Exports {
    pub fn new(context: &'static GpuContext, size: usize, importers: Ranks) -> Result<Self> {
        let table = context.allocate(SLOTS * entry_bytes(size))?;
        Ok(Self { context, size, importers, table, slots: Mutex::default() })
    }

    pub fn device_bytes(&self) -> usize {
        self.table.stride
    }

    fn entry(&self, slot: usize) -> u64 {
        (self.table.base + slot * entry_bytes(self.size)) as u64
    }

    /// The place of `bytes` at `address`, whose allocation is offered if it has not been. That of a call
    /// outside a graph must be shared. `graph` is the stream that is being captured.
    pub fn place(
        &self,
        (current, directory): (&Current, &Directory),
        (address, bytes): (u64, usize),
        graph: Option<Stream>,
    ) -> Result<Option<abi::Place>> {
        if current.unshareable(address).is_some() {
            return Ok(None);
        }
        let extent = current.extent_of(address)?;
        let offset = (address - extent.base) as usize;
        if offset + bytes > extent.bytes || graph.is_none() && !is_shared(extent) {
            return Ok(None);
        }
        let known = self.slots.lock().live.get(&extent.id).cloned();
        let offer = || self.offer(current, directory, extent).transpose();
        let Some((export, lease)) = known.map(Ok).or_else(offer).transpose()? else {
            return Ok(None);
        };
        graph.map_or(Ok(()), |stream| current.keep_with_graph(stream, lease))?;
        Ok(Some(abi::Place {
            word: abi::REGISTERED | (offset / PACK_BYTES) as u64,
            window: abi::Symmetric { base: self.entry(export.slot), stride: export.id },
        }))
    }

    /// `None` if there is no room for it.
    fn offer(
        &self,
        current: &Current,
        directory: &Directory,
        extent: Extent,
    ) -> Result<Option<(Export, Arc<()>)>> {
        let handle = match self.importers.is_empty() {
            true => IpcHandle::default(),
            false => current.export_memory(extent.base)?,
        };
        let unasked_bytes = if is_shared(extent) { 0 } else { extent.bytes };
        let mut slots = self.slots.lock();
        let offered: usize = slots.live.values().map(|(it, _)| it.unasked_bytes).sum();
        if offered + unasked_bytes > self.context.most_unasked_bytes() {
            return Ok(None);
        }
        let Some(slot) = slots.free.pop().or(Some(slots.used).filter(|&next| next < SLOTS)) else {
            return Ok(None);
        };
        (slots.used, slots.made) = (slots.used.max(slot + 1), slots.made + 1);
        let id = slots.made;
        let export = Export { extent, slot, id, unasked_bytes, is_entered: false, is_freed: false };
        directory.offer(slot, Offer { id, handle, unasked_bytes });
        Ok(Some(slots.live.entry(extent.id).or_insert((export, Arc::default())).clone()))
    }

    pub fn is_empty(&self) -> bool {
        self.slots.lock().live.is_empty()
    }

    fn list(&self) -> Vec<Export> {
        self.slots.lock().live.values().map(|(export, _)| *export).collect()
    }

    /// Tells the kernels of the allocations that every peer has now mapped.
    pub fn enter_answered(&self, directory: &Directory) -> Result<()> {
        for Export { extent, slot, id, .. } in self.list().into_iter().filter(|it| !it.is_entered) {
            let address = |rank| match self.importers.contains(rank) {
                true => directory.answer_of(rank, slot, id),
                false => Some(extent.base),
            };
            let Some(addresses) = (0..self.size).map(address).collect::<Option<Vec<_>>>() else {
                continue;
            };
            self.write(slot, HEAD, &addresses)?;
            self.write(slot, 0, &[id])?;
            self.slots.lock().live.entry(extent.id).and_modify(|(it, _)| it.is_entered = true);
        }
        Ok(())
    }

    /// Notes what has been freed, which only the driver knows.
    pub fn take_census(&self) -> Result<()> {
        let current = self.context.gpu.enter_beside_captures()?;
        for freed in self.list().into_iter().filter(|it| !current.is_allocated(it.extent)) {
            self.slots.lock().live.entry(freed.extent.id).and_modify(|(it, _)| it.is_freed = true);
        }
        Ok(())
    }

    /// Withdraws what has been freed, and what is neither shared nor in a graph. A free may still be
    /// waiting for a call that has sent its header, so this waits for a moment when none is in flight.
    pub fn withdraw_unused(&self, directory: &Directory) -> Result<()> {
        let is_unused = |(export, lease): &(Export, Arc<()>)| {
            export.is_freed || Arc::strong_count(lease) == 1 && !is_shared(export.extent)
        };
        if !self.slots.lock().live.values().any(is_unused) || self.context.quiet_now()?.is_none() {
            return Ok(());
        }
        let mut unused = Vec::new();
        self.slots.lock().live.retain(|_, known| {
            let is_over = is_unused(known);
            unused.extend(is_over.then_some(known.0));
            !is_over
        });
        for Export { slot, .. } in unused {
            self.write(slot, 0, &[0; HEAD])?;
            directory.withdraw(slot);
            self.slots.lock().free.push(slot);
        }
        Ok(())
    }

    /// Stores `words` in a slot's entry from word `first` on, and waits for that.
    fn write(&self, slot: usize, first: usize, words: &[u64]) -> Result<()> {
        let current = &self.context.gpu.enter_beside_captures()?;
        let (to, stream) =
            (self.entry(slot) + (first * WORD) as u64, self.context.stream(current)?);
        // SAFETY: callers keep within an entry, and the copy is waited for.
        unsafe { current.copy(words.as_ptr() as u64, to, size_of_val(words), stream) }?;
        current.drain(stream)
    }
}

/// A `Registration` is cut short after the last rank's address.
fn entry_bytes(size: usize) -> usize {
    ((HEAD + size) * WORD).next_multiple_of(PACK_BYTES)
}
