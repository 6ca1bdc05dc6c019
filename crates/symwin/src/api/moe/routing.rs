//! Routings that are made once and used again.

use std::sync::Arc;

use super::Experts;
use super::batch::leading_shape;
use crate::api::comm::Comm;
use crate::base::{DType, Result, View, ViewMut, invalid};
use crate::control::CommId;
use crate::engine::{Route, Work};
use crate::memory::Symmetric;
use crate::plan::{MoePlan, Settings};

/// Where one rank's tokens go, from [`Experts::route`]. It no longer needs the ids.
///
/// It also serves other experts of its communicator that differ only in what a row holds.
pub struct Routing {
    group: CommId,
    pub(super) plan: Arc<MoePlan>,
    /// The entries, this rank's tallies, and for an exact size, every rank's.
    pub(super) memory: Arc<Symmetric>,
    pub(super) tokens: usize,
    /// The rows of this rank's batch, and the most of any rank's.
    pub(super) rows: usize,
    pub(super) most_rows: usize,
    /// For an exact size, the number of the collective call that gave it its choices.
    pub(super) call: Option<u64>,
}

impl Routing {
    /// The tokens that it routes.
    pub fn tokens(&self) -> usize {
        self.tokens
    }
}

impl std::fmt::Debug for Routing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Routing(tokens={}, rows={})", self.tokens, self.rows)
    }
}

impl Experts {
    /// Works out where the tokens with these `[tokens, top_k]` ids go. For batches of exact size it
    /// is collective, and waits for their size. It takes the memory of a dropped routing if it can.
    pub fn route<'a>(&mut self, comm: &mut Comm, ids: impl Into<View<'a>>) -> Result<Routing> {
        self.check_comm(comm)?;
        let plan = self.plan.clone();
        let memory = match self.routings.iter().find(|memory| Arc::strong_count(memory) == 1) {
            Some(spare) => spare.clone(),
            None => {
                let bytes = plan.partials_offset() + plan.partials_bytes();
                let memory = Arc::new(comm.backend.allocate_private(bytes)?);
                self.routings.push(memory.clone());
                memory
            }
        };
        let mut routing = Routing {
            group: self.group,
            plan,
            memory,
            tokens: 0,
            rows: 0,
            most_rows: 0,
            call: None,
        };
        self.reroute(comm, &mut routing, ids).map(|()| routing)
    }

    /// Like [`route`](Self::route), into a routing that exists. Batches in flight are not affected.
    pub fn reroute<'a>(
        &self,
        comm: &mut Comm,
        routing: &mut Routing,
        ids: impl Into<View<'a>>,
    ) -> Result<()> {
        let (ids, plan) = (ids.into(), &*self.plan);
        self.check_comm(comm)?;
        self.check_routing(routing)?;
        let tokens = self.check_ids(&ids)?;
        self.refuse_capture_if_exact(comm)?;
        comm.submit(Work::Route(Route { plan, ids: &ids, address: routing.memory.base }))?;
        routing.tokens = tokens;
        (routing.rows, routing.most_rows) = match plan.fixed_rows(plan.rank) {
            Some(rows) => (rows, 0),
            None => exact_rows(comm, routing)?,
        };
        routing.call = plan.is_exact().then_some(comm.calls);
        Ok(())
    }

    /// The shape of the tokens that a dispatch gives. An exact size needs its routing.
    pub fn batch_shape(&self, routing: Option<&Routing>) -> Result<Vec<usize>> {
        let mut shape = leading_shape(&self.plan, self.rows(routing)?);
        shape.push(self.plan.settings.hidden);
        Ok(shape)
    }

    pub(super) fn rows(&self, routing: Option<&Routing>) -> Result<usize> {
        routing.map(|routing| self.check_routing(routing)).transpose()?;
        (routing.map(|routing| routing.rows).or(self.plan.fixed_rows(self.plan.rank))).ok_or_else(
            || invalid!("an exact size is only known from a routing; make one with route first"),
        )
    }

    fn check_routing(&self, routing: &Routing) -> Result<()> {
        if (routing.group, routing.plan.rank) != (self.group, self.plan.rank) {
            return Err(invalid!("the routing was made by another communicator"));
        }
        let form = |plan: &MoePlan| {
            let Settings { num_experts, top_k, max_tokens, layout, capacity, alignment, .. } =
                plan.settings;
            (num_experts, top_k, max_tokens, layout, capacity, alignment)
        };
        if form(&routing.plan) != form(&self.plan) {
            return Err(invalid!(
                "the routing was made by other experts, which differ from these in num_experts, \
                 top_k, max_tokens, layout, capacity or alignment"
            ));
        }
        Ok(())
    }

    pub(super) fn refuse_capture_if_exact(&self, comm: &Comm) -> Result<()> {
        match self.plan.is_exact() {
            true => comm.backend.refuse_capture("an exact size (one with no capacity)"),
            false => Ok(()),
        }
    }
}

/// Collective. This rank's rows, and the most of any rank.
fn exact_rows(comm: &mut Comm, Routing { plan, memory, .. }: &Routing) -> Result<(usize, usize)> {
    let (bins, device) = (plan.bins(), comm.device);
    let tallies = |first: usize, count| {
        let address = memory.base + plan.tallies_offset() + 4 * first;
        let data = std::ptr::with_exposed_provenance(address);
        // SAFETY: the routing has room for its own tallies and then for every rank's.
        unsafe { View::from_raw_parts(data, count, DType::U32, device) }
    };
    let (gathered, mut all) = (tallies(bins, plan.size * bins), vec![0u32; plan.size * bins]);
    comm.all_gather(tallies(0, bins), ViewMut(gathered.clone()))?;
    comm.copy(gathered, &mut all)?;
    comm.check()?;
    let rows = |rank| plan.exact_rows(rank, &all);
    Ok((rows(plan.rank), (0..plan.size).map(rows).max().unwrap_or(0)))
}
