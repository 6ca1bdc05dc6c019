//! Routing, dispatch and combine on the CPU, with the memory and the steps of `kernels/moe/experts.cu`.

mod arrivals;
mod combine;
mod dispatch;
mod steps;

use symwin_kernels::experts::{Control, Entry, Map, REPEAT, RemoteSlots};

use super::CpuBackend;
use crate::base::{DType, Result, View};
use crate::engine::{Exchange, Route, bad_id};
use crate::memory::Packed;
use crate::plan::{Kind, MoePlan};

/// Set in a base if its rank takes pushes.
const PUSH: u32 = 1 << 31;

fn pointer<T>(address: usize) -> *mut T {
    std::ptr::with_exposed_provenance_mut(address)
}

/// Every rank's part of a call's slot, or its mirror. What it reads and writes lies where the map has put it, and
/// the steps order each access with those of the peers.
#[derive(Clone, Copy)]
struct SlotView<'a> {
    call: &'a Exchange<'a>,
    plan: &'a MoePlan,
    map: &'a Map,
    me: usize,
    /// The communicator's number for the call.
    number: u64,
}

impl<'a> SlotView<'a> {
    fn new(number: u64, call: &'a Exchange<'a>) -> Self {
        Self { call, plan: call.plan, map: &call.layout.map, me: call.plan.rank, number }
    }

    /// Element `index` of the array at `offset`.
    fn at<T>(self, rank: usize, offset: usize, index: usize) -> *mut T {
        debug_assert!(offset + index * size_of::<T>() <= self.call.slot.stride);
        let part = match self.call.remote_slot {
            Some(remote_slot) => remote_slot.mirrors.parts[rank],
            None => self.call.slot.part(rank),
        };
        pointer(part + offset + index * size_of::<T>())
    }

    /// What stands in for `rank`, if it is on another host.
    fn remote(self, rank: usize) -> Option<&'a RemoteSlots> {
        self.call
            .remote_slot
            .filter(|_| !self.plan.local_ranks.contains(&rank))
            .map(|remote_slot| &remote_slot.mirrors)
    }

    /// # Safety
    /// The array has that element.
    unsafe fn get<T>(self, rank: usize, offset: usize, index: usize) -> T {
        // SAFETY: arrays are aligned, and the caller vouches for the index.
        unsafe { self.at::<T>(rank, offset, index).read() }
    }

    /// # Safety
    /// As for [`get`](Self::get).
    unsafe fn set<T>(self, rank: usize, offset: usize, index: usize, value: T) {
        // SAFETY: as in `get`.
        unsafe { self.at::<T>(rank, offset, index).write(value) }
    }

    fn control(self, rank: usize) -> &'a Control {
        // SAFETY: a slot begins with it, and it is all atomics.
        unsafe { &*self.at(rank, 0, 0) }
    }

    fn masks(self, rank: usize) -> &'a Control {
        let address = match self.remote(rank) {
            Some(remote) => remote.parts[rank].wrapping_add(remote.to_masks),
            None => self.call.masks.part(rank - self.plan.local_ranks.start),
        };
        // SAFETY: as above.
        unsafe { &*pointer(address) }
    }

    /// Where `rank` keeps weight number `index` of the array at `offset`.
    fn weight(self, rank: usize, offset: usize, index: usize) -> Weight {
        Weight::at(self.at(rank, offset, 0), index, self.plan.weight())
    }
}

/// The place of a weight, which is an `f32` or an `f64`, at any alignment.
#[derive(Clone, Copy)]
struct Weight(*mut u8, DType);

impl Weight {
    fn at(array: *mut u8, index: usize, dtype: DType) -> Self {
        Self(array.wrapping_add(index * dtype.size()), dtype)
    }

    /// # Safety
    /// The array has that element.
    unsafe fn get(self) -> f64 {
        // SAFETY: the caller vouches for the place.
        unsafe {
            match self.1 {
                DType::F64 => self.0.cast::<f64>().read_unaligned(),
                _ => self.0.cast::<f32>().read_unaligned().into(),
            }
        }
    }

    /// # Safety
    /// As for [`get`](Self::get).
    unsafe fn set(self, value: f64) {
        // SAFETY: as in `get`.
        unsafe {
            match self.1 {
                DType::F64 => self.0.cast::<f64>().write_unaligned(value),
                _ => self.0.cast::<f32>().write_unaligned(value as f32),
            }
        }
    }
}

/// A contiguous form of an array, if there is one.
fn gather<'a>(view: Option<&View<'a>>) -> Result<Option<Packed<'a>>> {
    view.cloned().map(Packed::gather).transpose()
}

/// # Safety
/// `ids` are `i32` or `i64`, and `index` is below their length.
unsafe fn id_at(Packed { view, .. }: &Packed<'_>, index: usize) -> i64 {
    // SAFETY: the view is contiguous, and the caller vouches for the rest.
    unsafe {
        match view.dtype() {
            DType::I64 => view.as_ptr().cast::<i64>().add(index).read_unaligned(),
            _ => view.as_ptr().cast::<i32>().add(index).read_unaligned().into(),
        }
    }
}

/// Gives each choice its position in its bin, and tallies each expert and then each rank.
fn route(plan: &MoePlan, ids: &View<'_>) -> Result<(Vec<Entry>, Vec<u32>)> {
    let (packed, experts) = (Packed::gather(ids.clone())?, plan.settings.num_experts);
    let (mut entries, mut tallies) = (Vec::with_capacity(ids.len()), vec![0; plan.bins()]);
    let mut last_token = vec![usize::MAX; plan.bins()];
    for index in 0..ids.len() {
        // SAFETY: the call has checked the dtype.
        let (token, id) = (index / plan.settings.top_k, unsafe { id_at(&packed, index) });
        let mut count = |bin: usize| {
            let repeats = std::mem::replace(&mut last_token[bin], token) == token;
            tallies[bin] += u32::from(!repeats);
            (tallies[bin] - 1) | if repeats { REPEAT } else { 0 }
        };
        let position = match usize::try_from(id) {
            Ok(expert) if expert < experts => {
                let positions = (count(expert), count(experts + expert / plan.share));
                if plan.by_expert() { positions.0 } else { positions.1 }
            }
            _ if id == -1 => 0,
            _ => return Err(bad_id(token, id, experts)),
        };
        entries.push(Entry { id: id as i32, position });
    }
    Ok((entries, tallies))
}

impl CpuBackend {
    pub(super) fn route(
        &mut self,
        &Route { plan, ids, counts, address: routing }: &Route<'_>,
    ) -> Result<()> {
        let ((entries, tallies), counts) = (route(plan, ids)?, gather(counts)?);
        let after = pointer::<u32>(routing + plan.tallies_offset());
        // SAFETY: a routing has room for the entries of `max_tokens`, and then for the tallies.
        // Counts come only with an exact size, which has room for them too.
        unsafe {
            pointer::<Entry>(routing).copy_from_nonoverlapping(entries.as_ptr(), entries.len());
            after.copy_from_nonoverlapping(tallies.as_ptr(), tallies.len());
            if let Some(Packed { view, .. }) = &counts {
                after.add(tallies.len()).cast::<u8>().copy_from(view.as_ptr(), view.bytes());
            }
        }
        Ok(())
    }

    pub(super) fn exchange(&mut self, number: u64, call: &Exchange<'_>) -> Result<()> {
        let slot = SlotView::new(number, call);
        if call.kind == Kind::Dispatch { self.dispatch(slot) } else { self.combine(slot) }
    }
}
