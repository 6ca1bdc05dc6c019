//! Expert parallelism: dispatch and combine for mixture-of-experts models.
//!
//! ```
//! use symwin::moe::{Settings, Tokens};
//! use symwin::{Comm, Config, DType, Device};
//!
//! let mut comm = Comm::from_env(&Config::new().device(Device::Cpu))?;
//! let mut settings = Settings::new(4, 3, 2, 8); // experts, hidden, top_k, max_tokens
//! settings.dtype = DType::F32;
//! let mut moe = comm.experts(settings)?;
//!
//! let (x, ids, weights, mut out) = ([1f32, 2.0, 3.0], [0, 3], [0.5f32, 1.5], [0f32; 3]);
//! let batch = moe.dispatch(&mut comm, Tokens::new(&x, &ids).weights(&weights), None)?;
//! // These experts change nothing, so their results are the tokens.
//! moe.combine(&mut comm, &batch, &batch.tokens(), &mut out)?;
//! assert_eq!(out, [2.0, 4.0, 6.0]);
//! # Ok::<(), symwin::Error>(())
//! ```

mod batch;
mod calls;
mod checks;
mod masks;
mod routing;

use std::ops::Range;
use std::sync::{Arc, Weak};

pub use self::batch::{Batch, BatchArray};
pub use self::calls::{Tokens, Weights};
pub use self::routing::Routing;
pub use crate::plan::{Layout, ScaleFormat, Settings};

use self::batch::SlotLease;
use super::comm::Comm;
use crate::base::{Device, Result, invalid, unanimous};
use crate::control::{CommId, Subject};
use crate::engine::{NewSlot, RemoteSlot, Upcoming};
use crate::memory::Symmetric;
use crate::plan::{Kind, MAX_IN_FLIGHT, MoePlan, MoeTag, Signature, SlotLayout};

/// How far a batch in flight has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(hidden)]
pub enum Phase {
    /// It awaits [`Experts::complete_dispatch`].
    DispatchSent,
    /// Its arrays are valid, and it awaits its combine.
    Dispatched,
    /// It awaits [`Experts::complete_combine`].
    CombineSent,
}

/// The memory of one batch.
struct Slot {
    memory: Arc<Symmetric>,
    layout: SlotLayout,
    remote_slot: Option<RemoteSlot>,
    /// The batch in flight.
    holder: Option<(Weak<SlotLease>, Phase)>,
    /// Whether its last batch has not been combined, although it may have been released.
    is_unreturned: bool,
    /// The [`Routing::call`] of such a batch, and the batch's serial number.
    unreturned_routing: Option<(u64, u64)>,
}

/// One rank's end of the exchange between tokens and experts, from [`Comm::experts`].
///
/// Its calls take the communicator that made it, and are ordered and fail as that one's do.
/// Dropping it is local.
pub struct Experts {
    plan: Arc<MoePlan>,
    group: CommId,
    device: Device,
    /// That of the call that made it.
    number: u32,
    slots: Vec<Slot>,
    /// The memory of every routing so far. It is spare where nothing else holds it.
    routings: Vec<Arc<Symmetric>>,
    batches: u64,
}

impl Comm {
    /// Collective. Makes what dispatch and combine need, and takes its memory.
    pub fn experts(&mut self, settings: Settings) -> Result<Experts> {
        let plan = MoePlan::new(settings, self.rank(), self.size(), self.mapped_ranks())?;
        let only_writes = self.backend.local_topology().only_writes();
        let plan = Arc::new(MoePlan { only_writes, ..plan });
        let signature = Signature::of(Kind::Experts);
        self.meet(signature)?;
        let (names, values): (Vec<_>, Vec<_>) = plan.settings.describe().into_iter().unzip();
        let everyone = self.share(signature, values)?;
        for (index, name) in names.into_iter().enumerate() {
            let values = everyone.iter().map(|values| values.get(index).map_or("", String::as_str));
            unanimous(name, values.enumerate()).map_err(|error| self.fail(error))?;
        }
        let loaded = self.backend.prepare(Upcoming::Experts(&plan));
        let loaded = self.with_peers(signature, |_, peers| peers.confirm(loaded))?;
        self.confirm_across(signature, loaded)?;
        let (group, device, number) = (self.group.id, self.device, self.meetings as u32);
        let mut experts =
            Experts { plan, group, device, number, slots: vec![], routings: vec![], batches: 0 };
        for index in 0..experts.plan.settings.in_flight {
            let slot = experts.new_slot(self, index, experts.plan.fixed_rows(0).unwrap_or(0))?;
            experts.slots.push(slot);
        }
        Ok(experts)
    }
}

impl Experts {
    /// What it was made with.
    pub fn settings(&self) -> &Settings {
        &self.plan.settings
    }

    /// The experts of this rank.
    pub fn local_experts(&self) -> Range<usize> {
        self.plan.experts_of(self.plan.rank)
    }

    /// How far `batch` has come, or `None` if it has been combined or released.
    #[doc(hidden)]
    pub fn phase(&self, batch: &Batch) -> Result<Option<Phase>> {
        if !Arc::ptr_eq(&batch.lease.plan, &self.plan) {
            return Err(invalid!("batch {} was dispatched by other experts", batch.serial));
        }
        let holder = self.slots[batch.slot].holder.as_ref();
        let own = holder.filter(|(lease, _)| lease.as_ptr() == Arc::as_ptr(&batch.lease));
        Ok(own.map(|&(_, phase)| phase))
    }

    /// Ends a batch without a combine. It is local, but every rank must do likewise.
    pub fn release(&mut self, batch: &Batch) -> Result<()> {
        if self.phase(batch)?.is_some() {
            self.hold(batch, None);
        }
        Ok(())
    }

    fn hold(&mut self, batch: &Batch, phase: Option<Phase>) {
        self.slots[batch.slot].holder = phase.map(|phase| (Arc::downgrade(&batch.lease), phase));
    }

    /// Ranks must choose alike, and may drop things at different times. So the slot of a batch that
    /// was merely dropped is the last resort.
    fn choose_slot(&self) -> Result<usize> {
        let find = |fits: fn(&Slot) -> bool| self.slots.iter().position(fits);
        // Taking memory needs every rank, and one may be masked.
        let may_grow = self.slots.len() < MAX_IN_FLIGHT && !self.plan.settings.masking;
        let dropped = |slot: &Slot| slot.holder.iter().all(|(lease, _)| lease.strong_count() == 0);
        (find(|slot| slot.holder.is_none()).or(may_grow.then_some(self.slots.len())))
            .or_else(|| find(dropped))
            .ok_or_else(|| match self.slots.len() {
                1 => invalid!("a batch is in flight; with masking, a second needs in_flight=2"),
                most => invalid!("{most} batches are in flight; combine or release one first"),
            })
    }

    /// A batch that is about to be dispatched. `most_rows` is the largest exact size of any rank.
    fn begin(
        &mut self,
        comm: &mut Comm,
        tokens: usize,
        rows: usize,
        most_rows: usize,
    ) -> Result<Batch> {
        let index = self.choose_slot()?;
        if self.slots.get(index).is_none_or(|slot| slot.layout.room < most_rows) {
            // Some room to spare, so that later batches seldom have to stop for more.
            let roomy = (most_rows + most_rows / 4).min(self.plan.worst_rows());
            comm.backend.refuse_capture("taking a second batch's memory (see in_flight)")?;
            comm.meet(self.signature(index))?;
            let room = self.plan.fixed_rows(0).unwrap_or(roomy);
            comm.agree(self.signature(index), "the rows of a batch", room.to_string())?;
            let slot = self.new_slot(comm, index, room)?;
            match self.slots.get_mut(index) {
                Some(old) => *old = slot,
                None => self.slots.push(slot),
            }
        }
        self.batches += 1;
        Ok(self.batch(index, self.batches, tokens, rows))
    }

    /// The released batch of `routing`, if its slot has had no other since. Only an exact size is
    /// routed by all ranks together, so only there do they all find the same.
    fn resume(&self, routing: &Routing) -> Option<Batch> {
        self.slots.iter().enumerate().find_map(|(index, slot)| {
            let (call, serial) = slot.unreturned_routing.filter(|_| slot.holder.is_none())?;
            (routing.call == Some(call))
                .then(|| self.batch(index, serial, routing.tokens, routing.rows))
        })
    }

    fn batch(&self, slot: usize, serial: u64, tokens: usize, rows: usize) -> Batch {
        let Slot { memory, layout, .. } = &self.slots[slot];
        let (plan, memory, device) = (self.plan.clone(), memory.clone(), self.device);
        let lease = Arc::new(SlotLease { plan, memory, layout: *layout, device });
        Batch { lease, slot, serial, tokens, rows }
    }

    /// That of the calls that take memory or unmask.
    fn signature(&self, slot: usize) -> Signature {
        MoeTag { experts: self.number, slot, ..MoeTag::default() }.signature(Kind::Experts)
    }

    /// Collective, after the ranks have met.
    fn new_slot(&self, comm: &mut Comm, index: usize, room: usize) -> Result<Slot> {
        let (plan, signature) = (&self.plan, self.signature(0));
        let (layout, id) = (plan.layout(room), comm.backend.windows_mut().next_id()?);
        let memory =
            comm.with_peers(signature, |backend, peers| backend.allocate(layout.bytes, peers))?;
        let memory = Arc::new(comm.confirm_across(signature, memory)?);
        // Only a fixed capacity masks, and its first slot is never replaced.
        let first = self.slots.first().filter(|_| index > 0 && plan.settings.masking);
        let masks = first.and_then(|slot| slot.remote_slot.as_ref());
        let subject = Subject::Call(comm.calls, signature.pack());
        let new = NewSlot { id, plan, layout: &layout, memory: &memory, masks, subject };
        let remote_slot =
            comm.with_peers(signature, |backend, peers| backend.open_slot(&new, peers))?;
        let remote_slot = comm.confirm_across(signature, remote_slot)?;
        comm.backend.windows_mut().insert(
            id,
            (memory.part(plan.local_rank()), memory.stride),
            &memory,
        );
        Ok(Slot {
            memory,
            layout,
            remote_slot,
            holder: None,
            is_unreturned: false,
            unreturned_routing: None,
        })
    }
}

impl std::fmt::Debug for Experts {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let settings = self.plan.settings.describe();
        let shown: Vec<_> =
            settings.iter().map(|(name, value)| format!("{name}={value}")).collect();
        write!(f, "Experts({})", shown.join(", "))
    }
}
