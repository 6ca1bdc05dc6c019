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
    totals: Option<Vec<i64>>,
}

impl Routing {
    /// The tokens that it routes.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// For each local expert, the sum of all ranks' counts, if [`Experts::route_with`] had some.
    pub fn totals(&self) -> Option<&[i64]> {
        self.totals.as_deref()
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
        self.route_with(comm, ids, None)
    }

    /// Like [`route`](Self::route). With an exact size, the same wait also adds up every rank's
    /// `counts`, an `i32` for each expert, into [`Routing::totals`]. All ranks give them, or none.
    pub fn route_with<'a>(
        &mut self,
        comm: &mut Comm,
        ids: impl Into<View<'a>>,
        counts: Option<View<'a>>,
    ) -> Result<Routing> {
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
            totals: None,
        };
        self.fill(comm, &mut routing, &ids.into(), counts.as_ref()).map(|()| routing)
    }

    /// Like [`route`](Self::route), into a routing that exists. Batches in flight are not affected.
    pub fn reroute<'a>(
        &self,
        comm: &mut Comm,
        routing: &mut Routing,
        ids: impl Into<View<'a>>,
    ) -> Result<()> {
        self.fill(comm, routing, &ids.into(), None)
    }

    fn fill(
        &self,
        comm: &mut Comm,
        routing: &mut Routing,
        ids: &View<'_>,
        counts: Option<&View<'_>>,
    ) -> Result<()> {
        let plan = &*self.plan;
        self.check_comm(comm)?;
        self.check_routing(routing)?;
        let tokens = self.check_ids(ids)?;
        if let Some(counts) = counts {
            if !plan.is_exact() {
                return Err(invalid!(
                    "only a routing of exact size adds up counts; use all_reduce"
                ));
            }
            self.check_array("counts", counts, (1, plan.settings.num_experts), DType::I32)?;
        }
        self.refuse_capture_if_exact(comm)?;
        comm.submit(Work::Route(Route { plan, ids, counts, address: routing.memory.base }))?;
        routing.tokens = tokens;
        match plan.fixed_rows(plan.rank) {
            Some(rows) => routing.rows = rows,
            None => find_size(comm, routing, counts.map_or(0, View::len))?,
        }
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

/// Collective. Sets the rows from all ranks' tallies, and the totals if `counts` words follow those.
fn find_size(comm: &mut Comm, routing: &mut Routing, counts: usize) -> Result<()> {
    let (plan, base, device) = (&*routing.plan, routing.memory.base, comm.device);
    let (bins, each) = (plan.bins(), plan.bins() + counts);
    let words = |first: usize, count| {
        let data = std::ptr::with_exposed_provenance(base + plan.tallies_offset() + 4 * first);
        // SAFETY: the routing has room for its own tallies and counts, and then for every rank's.
        unsafe { View::from_raw_parts(data, count, DType::I32, device) }
    };
    let (gathered, mut all) = (words(each, plan.size * each), vec![0i32; plan.size * each]);
    comm.all_gather(words(0, each), ViewMut(gathered.clone()))?;
    comm.copy(gathered, &mut all)?;
    comm.check()?;
    let total = |word: usize| all[word..].iter().step_by(each).map(|&n| i64::from(n)).sum::<i64>();
    let rows = |rank| plan.exact_rows(rank, |bin| total(bin) as usize);
    routing.most_rows = (0..plan.size).map(rows).max().unwrap_or(0);
    routing.rows = rows(plan.rank);
    let totals = plan.experts_of(plan.rank).map(|expert| total(bins + expert));
    routing.totals = (counts > 0).then(|| totals.collect());
    Ok(())
}
