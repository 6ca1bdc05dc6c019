//! Dispatch and combine, whole or in halves, and the backward pass.

use super::batch::Batch;
use super::routing::Routing;
use super::{Experts, Phase};
use crate::api::comm::Comm;
use crate::api::rows::check_apart;
use crate::base::{Result, View, ViewMut, invalid};
use crate::engine::{Collective, Exchange, ExchangeArrays, Halves, Work};
use crate::plan::{Kind, MoeTag};

#[derive(Clone, Debug)]
pub(super) enum Choices<'a> {
    Ids(View<'a>),
    Routing(&'a Routing),
}

/// What one rank dispatches.
#[derive(Clone, Debug)]
pub struct Tokens<'a> {
    pub(super) x: View<'a>,
    pub(super) choices: Choices<'a>,
    pub(super) weights: Option<View<'a>>,
    pub(super) scales: Option<View<'a>>,
}

impl<'a> Tokens<'a> {
    /// `x` is `[tokens, hidden]`, and `ids` is `[tokens, top_k]` of `i32` or `i64`. An id of -1
    /// sends nothing.
    pub fn new(x: impl Into<View<'a>>, ids: impl Into<View<'a>>) -> Self {
        Self { x: x.into(), choices: Choices::Ids(ids.into()), weights: None, scales: None }
    }

    /// The same, with a routing in place of the ids.
    pub fn routed(x: impl Into<View<'a>>, routing: &'a Routing) -> Self {
        Self { x: x.into(), choices: Choices::Routing(routing), weights: None, scales: None }
    }

    /// `[tokens, top_k]`. Without them each is 1.
    #[must_use]
    pub fn weights(self, weights: impl Into<View<'a>>) -> Self {
        Self { weights: Some(weights.into()), ..self }
    }

    /// The scales of tokens that are fp8 already. Both arrive as they are.
    #[must_use]
    pub fn scales(self, scales: impl Into<View<'a>>) -> Self {
        Self { scales: Some(scales.into()), ..self }
    }
}

/// A combine's own weights, in place of the dispatch's.
#[derive(Clone, Debug)]
pub struct Weights<'a> {
    values: View<'a>,
    ids: Option<View<'a>>,
}

impl<'a> Weights<'a> {
    /// `[tokens, top_k]`, in the order of the dispatch's ids.
    pub fn new(values: impl Into<View<'a>>) -> Self {
        Self { values: values.into(), ids: None }
    }

    /// The expert of each weight. They may reorder a token's choices, or drop some as -1. An expert
    /// that the token was not sent to fails the communicator.
    #[must_use]
    pub fn ids(self, ids: impl Into<View<'a>>) -> Self {
        Self { ids: Some(ids.into()), ..self }
    }
}

/// The arrays with which a combine adds up.
fn summing<'a>(weights: Option<Weights<'a>>, out: View<'a>) -> ExchangeArrays<'a> {
    let (weights, ids) = weights.map_or((None, None), |own| (Some(own.values), own.ids));
    ExchangeArrays { output: Some(out), ids, weights, ..ExchangeArrays::default() }
}

/// One call on a batch.
struct BatchCall<'a> {
    kind: Kind,
    halves: Halves,
    tag: MoeTag,
    routing: Option<&'a Routing>,
    arrays: ExchangeArrays<'a>,
}

impl<'a> BatchCall<'a> {
    fn new(kind: Kind, halves: Halves, arrays: ExchangeArrays<'a>) -> Self {
        Self { kind, halves, tag: MoeTag::default(), routing: None, arrays }
    }
}

impl Experts {
    /// Collective. Sends each token once to each rank that has one of its experts. The received
    /// tokens go to `out`, or else to the batch's own array.
    ///
    /// On a GPU an id out of range is only found by the kernel, and fails the communicator. So does
    /// a batch that passes its capacity, on any device.
    pub fn dispatch<'a>(
        &mut self,
        comm: &mut Comm,
        tokens: Tokens<'a>,
        out: Option<ViewMut<'a>>,
    ) -> Result<Batch> {
        self.start(comm, tokens, Halves::Both, out.map(|out| out.0))
    }

    /// Collective. The first half of [`dispatch`](Self::dispatch), which waits for no rank. Nothing
    /// runs until [`complete_dispatch`](Self::complete_dispatch), and the inputs are free meanwhile.
    pub fn send_dispatch(&mut self, comm: &mut Comm, tokens: Tokens<'_>) -> Result<Batch> {
        self.start(comm, tokens, Halves::Send, None)
    }

    /// Waits for every rank's first half, and fills the batch.
    pub fn complete_dispatch(
        &mut self,
        comm: &mut Comm,
        batch: &Batch,
        out: Option<ViewMut<'_>>,
    ) -> Result<()> {
        self.check_comm(comm)?;
        self.check_batch(batch, Phase::DispatchSent)?;
        let (out, own) = (out.map(|out| out.0), batch.tokens());
        out.iter().try_for_each(|out| self.check_received(out, batch.rows))?;
        let arrays =
            ExchangeArrays { output: out.or(Some(own.view())), ..ExchangeArrays::default() };
        self.run(comm, batch, BatchCall::new(Kind::Dispatch, Halves::Receive, arrays))
    }

    /// Collective. Brings the rows of `y`, which is shaped like the batch's tokens, home to their
    /// tokens, and adds them up into `out`. That ends the batch.
    ///
    /// The sum starts at zero, follows the order of the token's choices, and is rounded once. Where
    /// rows are for each token and expert, each term is first multiplied by its weight.
    pub fn combine<'a>(
        &mut self,
        comm: &mut Comm,
        batch: &Batch,
        y: impl Into<View<'a>>,
        out: impl Into<ViewMut<'a>>,
    ) -> Result<()> {
        self.combine_with(comm, batch, y, None, out)
    }

    /// Like [`combine`](Self::combine), with weights in place of the dispatch's.
    pub fn combine_with<'a>(
        &mut self,
        comm: &mut Comm,
        batch: &Batch,
        y: impl Into<View<'a>>,
        weights: Option<Weights<'a>>,
        out: impl Into<ViewMut<'a>>,
    ) -> Result<()> {
        let (y, ViewMut(out)) = (y.into(), out.into());
        self.check_results(comm, batch, &y)?;
        self.check_combine_output(&out, weights.as_ref(), batch)?;
        check_apart(("output", &out), ("results", &y))?;
        let arrays = ExchangeArrays { input: Some(y), ..summing(weights, out) };
        self.run(comm, batch, BatchCall::new(Kind::Combine, Halves::Both, arrays))
    }

    /// Collective. The first half of [`combine`](Self::combine), which waits for no rank.
    pub fn send_combine<'a>(
        &mut self,
        comm: &mut Comm,
        batch: &Batch,
        y: impl Into<View<'a>>,
    ) -> Result<()> {
        let y = y.into();
        self.check_results(comm, batch, &y)?;
        if !self.plan.has_results() {
            let layout = self.plan.settings.layout;
            return Err(invalid!(
                "a combine that only sends needs the option results, with fp8 in {layout}"
            ));
        }
        let arrays = ExchangeArrays { input: Some(y), ..ExchangeArrays::default() };
        self.run(comm, batch, BatchCall::new(Kind::Combine, Halves::Send, arrays))
    }

    /// Waits for every rank's first half, and adds up into `out`. That ends the batch.
    pub fn complete_combine<'a>(
        &mut self,
        comm: &mut Comm,
        batch: &Batch,
        out: impl Into<ViewMut<'a>>,
    ) -> Result<()> {
        self.complete_combine_with(comm, batch, None, out)
    }

    /// Like [`complete_combine`](Self::complete_combine), with weights in place of the dispatch's.
    pub fn complete_combine_with<'a>(
        &mut self,
        comm: &mut Comm,
        batch: &Batch,
        weights: Option<Weights<'a>>,
        out: impl Into<ViewMut<'a>>,
    ) -> Result<()> {
        let ViewMut(out) = out.into();
        self.check_comm(comm)?;
        self.check_batch(batch, Phase::CombineSent)?;
        self.check_combine_output(&out, weights.as_ref(), batch)?;
        let arrays = summing(weights, out);
        self.run(comm, batch, BatchCall::new(Kind::Combine, Halves::Receive, arrays))
    }

    /// Collective. The backward pass of a dispatch with `routing`. It takes the gradient of a
    /// batch's tokens to that of the dispatched ones, in `out`. `weights` are the gradient of the
    /// batch's weights, and the output for that of the dispatched ones; all ranks give them, or none.
    ///
    /// The backward pass of a combine is a dispatch of its output's gradient.
    pub fn dispatch_backward<'a>(
        &mut self,
        comm: &mut Comm,
        routing: &Routing,
        gradient: impl Into<View<'a>>,
        out: impl Into<ViewMut<'a>>,
        weights: Option<(View<'a>, ViewMut<'a>)>,
    ) -> Result<()> {
        let (gradient, ViewMut(out)) = (gradient.into(), out.into());
        self.check_comm(comm)?;
        let (plan, rows) = (self.plan.clone(), self.rows(Some(routing))?);
        let (weights, ids) = weights.map(|(given, ViewMut(out))| (given, out)).unzip();
        let shape = (rows, plan.settings.hidden);
        self.check_array("gradient", &gradient, shape, plan.settings.dtype)?;
        self.check_combined(&out, routing.tokens)?;
        check_apart(("output", &out), ("gradient", &gradient))?;
        if let Some((given, home)) = weights.as_ref().zip(ids.as_ref()) {
            let (role, shape) = ("weights' output", (routing.tokens, plan.settings.top_k));
            self.check_array(
                "weights' gradient",
                given,
                (rows, plan.row_weights()),
                plan.weight(),
            )?;
            self.check_output(role, home, shape, plan.weight())?;
            check_apart((role, home), ("output", &out))?;
            check_apart((role, home), ("gradient", &gradient))?;
        }
        self.refuse_capture_if_exact(comm)?;
        let resumed = self.resume(routing);
        let is_routed = resumed.is_some();
        let batch = match resumed {
            Some(batch) => batch,
            None => self.begin(comm, routing.tokens, rows, routing.most_rows)?,
        };
        for given in [Some(&gradient), weights.as_ref()].into_iter().flatten() {
            self.check_clear_of(batch.slot, "gradient", given)?;
        }
        let tag = MoeTag { backward: true, weight_gradients: ids.is_some(), ..MoeTag::default() };
        let step = |kind, arrays| BatchCall { tag, ..BatchCall::new(kind, Halves::Both, arrays) };
        if !is_routed {
            // The routing travels alone first, and leaves a batch that has no tokens.
            let there = step(Kind::Dispatch, ExchangeArrays::default());
            self.run(comm, &batch, BatchCall { routing: Some(routing), ..there })?;
        }
        let arrays =
            ExchangeArrays { input: Some(gradient), output: Some(out), ids, weights, scales: None };
        self.run(comm, &batch, step(Kind::Combine, arrays))
    }

    fn start<'a>(
        &mut self,
        comm: &mut Comm,
        call: Tokens<'a>,
        halves: Halves,
        out: Option<View<'a>>,
    ) -> Result<Batch> {
        self.check_comm(comm)?;
        let (tokens, made) = (self.check_tokens(&call)?, &mut None);
        self.refuse_capture_if_exact(comm)?;
        let Tokens { x, choices, weights, scales } = call;
        let (ids, routing) = match choices {
            Choices::Ids(ids) if self.plan.is_exact() && out.is_none() => {
                self.choose_slot()?;
                (None, Some(&*made.insert(self.route(comm, ids)?)))
            }
            Choices::Ids(ids) => (Some(ids), None),
            Choices::Routing(routing) => (None, Some(routing)),
        };
        let rows = self.rows(routing)?;
        if let Some(out) = &out {
            self.check_received(out, rows)?;
            // A dispatch that pushes zeroes the zones' padding before it reads its tokens.
            check_apart(("output", out), ("tokens", &x))?;
        }
        let batch = self.begin(comm, tokens, rows, routing.map_or(0, |known| known.most_rows))?;
        self.check_clear_of(batch.slot, "input", &x)?;
        let own = batch.tokens();
        let output = out.or(Some(own.view()));
        let arrays = ExchangeArrays { input: Some(x), output, ids, weights, scales };
        self.run(
            comm,
            &batch,
            BatchCall { routing, ..BatchCall::new(Kind::Dispatch, halves, arrays) },
        )?;
        Ok(batch)
    }

    /// Refuses, ahead of time, an output that completing a dispatch would refuse.
    #[doc(hidden)]
    pub fn check_dispatch_output(&self, out: &View<'_>, routing: Option<&Routing>) -> Result<()> {
        self.check_received(out, self.rows(routing)?)
    }

    /// Likewise for a combine, and for the weights that it is given.
    #[doc(hidden)]
    pub fn check_combine_output(
        &self,
        out: &View<'_>,
        weights: Option<&Weights<'_>>,
        batch: &Batch,
    ) -> Result<()> {
        self.check_combined(out, batch.tokens)?;
        let (plan, Some(Weights { values, ids })) = (&self.plan, weights) else { return Ok(()) };
        if !plan.by_expert() {
            let layout = plan.settings.layout;
            return Err(invalid!(
                "a combine in {layout} applies no weights; apply them to its rows"
            ));
        }
        let check = |role, view, dtype| {
            self.check_array(role, view, (batch.tokens, plan.settings.top_k), dtype)?;
            self.check_clear_of(batch.slot, role, view)?;
            check_apart(("output", out), (role, view))
        };
        check("weights", values, plan.weight())?;
        ids.iter()
            .try_for_each(|ids| self.check_ids(ids).and_then(|_| check("ids", ids, ids.dtype())))
    }

    fn check_received(&self, out: &View<'_>, rows: usize) -> Result<()> {
        self.check_output("output", out, (rows, self.plan.settings.hidden), self.plan.wire())
    }

    fn check_combined(&self, out: &View<'_>, tokens: usize) -> Result<()> {
        let settings = &self.plan.settings;
        self.check_output("output", out, (tokens, settings.hidden), settings.dtype)
    }

    fn check_results(&self, comm: &mut Comm, batch: &Batch, y: &View<'_>) -> Result<()> {
        self.check_comm(comm)?;
        self.check_batch(batch, Phase::Dispatched)?;
        let settings = &self.plan.settings;
        self.check_array("results", y, (batch.rows, settings.hidden), settings.dtype)?;
        match batch.results().is_some_and(|results| y.is(&results.view())) {
            true => Ok(()),
            false => self.check_clear_of(batch.slot, "input", y),
        }
    }

    /// Runs or queues a call whose arguments have been checked.
    fn run(&mut self, comm: &mut Comm, batch: &Batch, launch: BatchCall<'_>) -> Result<()> {
        let BatchCall { kind, halves, tag, routing, arrays } = launch;
        let remote_slot = self.slots[batch.slot].remote_slot.as_ref();
        let apart = halves != Halves::Both || self.plan.settings.masking;
        let remote = remote_slot.is_some();
        let mut exchange = Exchange {
            plan: &self.plan,
            kind,
            tag: MoeTag { experts: self.number, slot: batch.slot, apart, remote, ..tag },
            halves,
            slot: &batch.lease.memory,
            layout: &batch.lease.layout,
            masks: &self.slots[0].memory,
            remote_slot,
            serial: batch.serial,
            is_unreturned: self.slots[batch.slot].is_unreturned,
            tokens: batch.tokens,
            rows: batch.rows,
            routing: routing.map(|routing| routing.memory.base),
            arrays,
        };
        perform(comm, &exchange)?;
        exchange.tag.part += 1;
        while kind == Kind::Combine && !exchange.columns().is_empty() {
            // The peers must have read one part before the next takes its place.
            compare(comm, &exchange)?;
            perform(comm, &exchange)?;
            exchange.tag.part += 1;
        }
        let phase = match (kind, halves) {
            (Kind::Dispatch, Halves::Send) => Some(Phase::DispatchSent),
            (Kind::Dispatch, _) => Some(Phase::Dispatched),
            (_, Halves::Send) => Some(Phase::CombineSent),
            _ => None,
        };
        self.hold(batch, phase);
        let slot = &mut self.slots[batch.slot];
        slot.is_unreturned = phase.is_some();
        let arrived = routing.filter(|_| phase == Some(Phase::Dispatched));
        slot.unreturned_routing = arrived.and_then(|routing| Some((routing.call?, batch.serial)));
        Ok(())
    }
}

/// Runs or queues a collective that has nothing but the call's signature.
fn compare(comm: &mut Comm, call: &Exchange<'_>) -> Result<()> {
    comm.submit(Work::Collective(Collective::bare(call.signature()))).map(drop)
}

/// Across hosts a call always runs in halves. If it is a collective, the ranks compare it between
/// them, while its rows are on their way.
fn perform(comm: &mut Comm, call: &Exchange<'_>) -> Result<()> {
    if call.tag.remote && call.halves == Halves::Both {
        perform(comm, &call.half(Halves::Send))?;
        if !call.tag.apart {
            compare(comm, call)?;
        }
        return perform(comm, &call.half(Halves::Receive));
    }
    comm.submit(Work::Exchange(call)).map(drop)
}
