//! `symwin.Experts`.

mod batch;
mod settings;

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyRange, PyTuple, PyType};
use symwin::moe::{self, Phase, Tokens, Weights};
use symwin::{DType, View};

use self::batch::{BatchArray, ExpertBatch, Routing};
use crate::array::Array;
use crate::call::LockedComm;
use crate::comm::Comm;
use crate::error::{invalid, raise};
use crate::options::indices;
use crate::{Maybe, Object};

pub fn register(py: Python<'_>) -> PyResult<()> {
    let module = PyModule::new(py, "symwin._experts")?;
    module.add_class::<Experts>()?;
    module.add_class::<ExpertBatch>()?;
    module.add_class::<BatchArray>()?;
    module.add_class::<Routing>()?;
    py.import("sys")?.getattr("modules")?.set_item("symwin._experts", module)
}

/// One rank's end of the exchange between tokens and experts, from `Comm.experts`.
#[pyclass(frozen, module = "symwin")]
pub struct Experts {
    comm: Py<Comm>,
    /// This lock, and those of its batches, is held only with the communicator's or for a moment.
    experts: Mutex<moe::Experts>,
    settings: moe::Settings,
    local: std::ops::Range<usize>,
    /// In a layout of three dimensions, the shape of a batch's tokens.
    blocks: Option<Vec<usize>>,
    allocator: Option<Py<PyAny>>,
    /// Outputs for callers whose arrays are of no library that we know. Those that nothing else
    /// holds are spare.
    outputs: Mutex<Vec<Arc<symwin::Array<u8>>>>,
}

impl Experts {
    pub fn new(
        comm: &Bound<'_, Comm>,
        settings: moe::Settings,
        allocator: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        let experts = comm.get().acquire(comm.py(), None)?.run(|comm| comm.experts(settings))?;
        let (settings, local) = (experts.settings().clone(), experts.local_experts());
        let blocks = experts.batch_shape(None).ok().filter(|shape| shape.len() == 3);
        let (comm, experts) = (comm.clone().unbind(), Mutex::new(experts));
        Ok(Self { comm, experts, settings, local, blocks, allocator, outputs: Mutex::default() })
    }

    fn acquire<'py>(&self, py: Python<'py>, stream: Maybe<'py>) -> PyResult<LockedComm<'_, 'py>> {
        self.comm.get().acquire(py, stream)
    }

    /// Makes a call that has no arrays.
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        call: impl Send + FnOnce(&mut moe::Experts, &mut symwin::Comm) -> symwin::Result<T>,
    ) -> PyResult<T> {
        self.acquire(py, None)?.run(|comm| call(&mut self.experts.lock(), comm))
    }

    /// A new output: from the allocator, or else of the library that `like` is from.
    fn empty<'py>(
        &self,
        like: &Bound<'py, PyType>,
        shape: &[usize],
        dtype: DType,
    ) -> PyResult<Object<'py>> {
        let (py, device) = (like.py(), self.comm.get().device(like.py())?);
        let lengths = PyTuple::new(py, shape)?;
        if let Some(allocator) = &self.allocator {
            return allocator.bind(py).call1((lengths, dtype.name()));
        }
        let empty = py.import("symwin._allocate")?.getattr("empty")?;
        let made = empty.call1((like, lengths, dtype.name(), device))?;
        if !made.is_none() {
            return Ok(made);
        }
        let moe::Settings { max_tokens, hidden, top_k, .. } = self.settings;
        let (mut comm, mut outputs) = (self.comm.get().lock()?, self.outputs.lock());
        let memory = match outputs.iter().find(|output| Arc::strong_count(output) == 1) {
            Some(spare) => spare.clone(),
            None => {
                let bytes = max_tokens * (hidden * self.settings.dtype.size()).max(8 * top_k);
                let memory = Arc::new(comm.open()?.array_beside_captures(bytes).map_err(raise)?);
                outputs.push(memory.clone());
                memory
            }
        };
        Bound::new(py, BatchArray::within(memory, shape, dtype)).map(Bound::into_any)
    }

    /// `out`, or else a new array for what a combine gives `tokens` tokens.
    fn combined<'py>(
        &self,
        out: Maybe<'py>,
        like: &Bound<'py, PyType>,
        tokens: usize,
    ) -> PyResult<Object<'py>> {
        out.map_or_else(
            || self.empty(like, &[tokens, self.settings.hidden], self.settings.dtype),
            Ok,
        )
    }

    /// Refuses an array of a batch, of `dimensions` or more, that is cut into other blocks.
    fn check_blocks(&self, role: &str, array: &Object<'_>, dimensions: usize) -> PyResult<()> {
        let Some(blocks) = &self.blocks else { return Ok(()) };
        match crate::array::shape(array) {
            Some(shape) if shape.len() >= dimensions && shape[0] != blocks[0] => Err(invalid!(
                "the {role} must begin like the batch's tokens, {blocks:?}, and the shape is {shape:?}"
            )),
            _ => Ok(()),
        }
    }

    /// Borrows a combine's own weights, and their ids.
    fn weights<'py>(
        &self,
        locked: &mut LockedComm<'_, 'py>,
        weights: Option<&Object<'py>>,
        ids: Option<&Object<'py>>,
    ) -> PyResult<Option<(Array, Option<Array>)>> {
        let mut borrow = |role, array| rows(locked, role, array, self.settings.top_k);
        match (weights, ids.map(|ids| borrow("ids", ids)).transpose()?) {
            (Some(weights), ids) => Ok(Some((borrow("weights", weights)?, ids))),
            (None, Some(_)) => Err(invalid!("a combine with ids needs their weights too")),
            (None, None) => Ok(None),
        }
    }

    fn weight_dtype(&self) -> DType {
        if self.settings.dtype == DType::F64 { DType::F64 } else { DType::F32 }
    }
}

fn as_weights((values, ids): &(Array, Option<Array>)) -> Weights<'_> {
    ids.iter().fold(Weights::new(values), Weights::ids)
}

/// Borrows rows of `length`. A matrix with the right number of elements may still be transposed.
fn rows<'py>(
    locked: &mut LockedComm<'_, 'py>,
    role: &str,
    array: &Object<'py>,
    length: usize,
) -> PyResult<Array> {
    let borrowed = locked.borrow(array)?;
    match crate::array::shape(array).as_deref() {
        Some(shape @ [_, .., last]) if *last != length => {
            Err(invalid!("the {role} must have rows of {length}, and the shape is {shape:?}"))
        }
        _ => Ok(borrowed),
    }
}

fn output<'py>(
    locked: &mut LockedComm<'_, 'py>,
    array: &Object<'py>,
    length: usize,
) -> PyResult<Array> {
    let array = rows(locked, "output", array, length)?;
    locked.streams.will_write(locked.py, &array).map(|()| array)
}

#[pymethods]
#[allow(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
impl Experts {
    /// The options that it was made with, and the defaults of the rest.
    #[getter]
    fn settings<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        settings::write(py, &self.settings)
    }

    /// The experts of this rank.
    #[getter]
    fn local_experts<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyRange>> {
        PyRange::new(py, self.local.start as isize, self.local.end as isize)
    }

    /// Returns a `Routing`, which dispatches can use in place of `ids`.
    ///
    /// For batches of exact size it is collective, and waits for their size. The same wait adds up
    /// every rank's `counts`, an int32 for each expert, into the routing's `totals`.
    #[pyo3(signature = (ids, *, counts=None, stream=None))]
    fn route<'py>(
        this: &Bound<'py, Self>,
        ids: Object<'py>,
        counts: Maybe<'py>,
        stream: Maybe<'py>,
    ) -> PyResult<Routing> {
        let (own, mut locked) = (this.get(), this.get().acquire(this.py(), stream)?);
        let ids = rows(&mut locked, "ids", &ids, own.settings.top_k)?;
        let counts = counts.map(|counts| locked.borrow(&counts)).transpose()?;
        let (routing, shape) = locked.run(|comm| {
            let mut experts = own.experts.lock();
            let routing = experts.route_with(comm, &ids, counts.as_ref().map(View::from))?;
            experts.batch_shape(Some(&routing)).map(|shape| (routing, shape))
        })?;
        Ok(Routing::new(this.clone().unbind(), routing, shape))
    }

    /// Sends each token of `x` to the ranks of its experts, and returns an `ExpertBatch`. Collective.
    ///
    /// `ids` may be a `Routing`. `scales` go with tokens that are fp8 already. With `send_only` it
    /// waits for no rank, and the batch is valid after `complete`.
    #[pyo3(signature = (x, ids, weights=None, *, scales=None, out=None, send_only=false, stream=None))]
    fn dispatch<'py>(
        this: &Bound<'py, Self>,
        x: Object<'py>,
        mut ids: Object<'py>,
        weights: Maybe<'py>,
        scales: Maybe<'py>,
        mut out: Maybe<'py>,
        send_only: bool,
        stream: Maybe<'py>,
    ) -> PyResult<ExpertBatch> {
        let (py, own, settings) = (this.py(), this.get(), &this.get().settings);
        let is_exact = settings.layout.is_compact() && settings.capacity.is_none();
        if out.is_none() && own.allocator.is_some() {
            if is_exact && !ids.is_instance_of::<Routing>() {
                ids = Bound::new(py, Self::route(this, ids, None, stream.clone())?)?.into_any();
            }
            let shape = match ids.cast::<Routing>() {
                Ok(routing) => routing.get().shape_with(settings.hidden),
                Err(_) => own.call(py, |experts, _| experts.batch_shape(None))?,
            };
            let dtype = if settings.fp8 { DType::F8E4M3 } else { settings.dtype };
            out = Some(own.empty(&x.get_type(), &shape, dtype)?);
        }
        out.iter().try_for_each(|out| own.check_blocks("output", out, 3))?;
        let mut locked = own.acquire(py, stream)?;
        let tokens = rows(&mut locked, "tokens", &x, settings.hidden)?;
        let routing = ids.cast::<Routing>().ok().map(Bound::get);
        let mut borrow = |role, array: Option<&Object<'py>>, length| {
            array.map(|array| rows(&mut locked, role, array, length)).transpose()
        };
        let choices = borrow("ids", routing.is_none().then_some(&ids), settings.top_k)?;
        let weights = borrow("weights", weights.as_ref(), settings.top_k)?;
        let scales = borrow("scales", scales.as_ref(), settings.hidden.div_ceil(128))?;
        let mut target =
            out.as_ref().map(|out| output(&mut locked, out, settings.hidden)).transpose()?;
        let batch = locked.run(|comm| {
            let (mut experts, routing) = (own.experts.lock(), routing.map(Routing::lock));
            let mut call = match (&routing, &choices) {
                (Some(routing), _) => Tokens::routed(&tokens, routing),
                (None, ids) => {
                    Tokens::new(&tokens, ids.as_ref().map_or(View::from(&[0; 0]), View::from))
                }
            };
            call = weights.iter().fold(call, Tokens::weights);
            call = scales.iter().fold(call, Tokens::scales);
            if let Some(out) = target.as_ref().filter(|_| send_only) {
                experts.check_dispatch_output(&out.into(), routing.as_deref())?;
            }
            match send_only {
                true => experts.send_dispatch(comm, call),
                false => experts.dispatch(comm, call, target.as_mut().map(Into::into)),
            }
        })?;
        Ok(ExpertBatch::new(batch, x.get_type().unbind(), out.map(Bound::unbind)))
    }

    /// Brings the rows of `y` home to their tokens, and returns their sums. Collective.
    ///
    /// `y` is shaped like `batch.tokens`, and is not copied if it is `batch.results`. With
    /// `send_only` it waits for no rank, and the result is valid after `complete`.
    /// `weights` take the place of the dispatch's. `ids` name their experts, if a token's choices
    /// are reordered or dropped. Neither may change until the result is valid.
    #[pyo3(signature = (batch, y, *, weights=None, ids=None, out=None, send_only=false, stream=None))]
    fn combine<'py>(
        &self,
        batch: &ExpertBatch,
        y: Object<'py>,
        weights: Maybe<'py>,
        ids: Maybe<'py>,
        out: Maybe<'py>,
        send_only: bool,
        stream: Maybe<'py>,
    ) -> PyResult<Object<'py>> {
        let (py, hidden, sent) = (y.py(), self.settings.hidden, &batch.batch);
        if out.is_none() {
            // A foreign batch must not size the output.
            self.call(py, |experts, _| experts.phase(sent))?;
        }
        self.check_blocks("results", &y, 3)?;
        let out = self.combined(out, batch.like.bind(py), sent.dispatched())?;
        let mut locked = self.acquire(py, stream)?;
        let (y, mut target) =
            (rows(&mut locked, "results", &y, hidden)?, output(&mut locked, &out, hidden)?);
        let factors = self.weights(&mut locked, weights.as_ref(), ids.as_ref())?;
        let factors = factors.as_ref().map(as_weights);
        locked.run(|comm| match send_only {
            true => {
                let mut experts = self.experts.lock();
                experts.check_combine_output(&(&target).into(), factors.as_ref(), sent)?;
                experts.send_combine(comm, sent, &y)
            }
            false => self.experts.lock().combine_with(comm, sent, &y, factors, &mut target),
        })?;
        if send_only {
            batch.await_sums([Some(out.clone()), weights, ids]);
        }
        Ok(out)
    }

    /// Finishes the `send_only` dispatch or combine of `batch`. With neither, it does nothing.
    #[pyo3(signature = (batch, *, stream=None))]
    fn complete<'py>(
        &self,
        py: Python<'py>,
        batch: &ExpertBatch,
        stream: Maybe<'py>,
    ) -> PyResult<()> {
        let (mut locked, sent) = (self.acquire(py, stream)?, &batch.batch);
        let phase = self.experts.lock().phase(sent).map_err(raise)?;
        let [out, weights, ids] = match phase {
            Some(Phase::DispatchSent) => {
                [batch.out.as_ref().map(|out| out.bind(py).clone()), None, None]
            }
            Some(Phase::CombineSent) => batch.sums(py),
            _ => return Ok(()),
        };
        let weights = self.weights(&mut locked, weights.as_ref(), ids.as_ref())?;
        let target = out.map(|out| output(&mut locked, &out, self.settings.hidden));
        let mut target = target.transpose()?;
        locked.run(|comm| match (phase, target.as_mut()) {
            (Some(Phase::CombineSent), Some(out)) => {
                let weights = weights.as_ref().map(as_weights);
                self.experts.lock().complete_combine_with(comm, sent, weights, out)
            }
            (_, out) => self.experts.lock().complete_dispatch(comm, sent, out.map(Into::into)),
        })
    }

    /// Ends `batch` without a combine. It is local, but every rank must do likewise.
    fn release(&self, py: Python<'_>, batch: &ExpertBatch) -> PyResult<()> {
        self.call(py, |experts, _| experts.release(&batch.batch))
    }

    /// Returns the gradients of a dispatch's `x` and `weights`, given those of its batch's
    /// `tokens` and `weights`. Without the latter, the second is `None`. Collective.
    #[pyo3(signature = (routing, grad_tokens, grad_weights=None, *, out=None, weights_out=None, stream=None))]
    fn dispatch_backward<'py>(
        &self,
        routing: &Routing,
        grad_tokens: Object<'py>,
        grad_weights: Maybe<'py>,
        out: Maybe<'py>,
        weights_out: Maybe<'py>,
        stream: Maybe<'py>,
    ) -> PyResult<(Object<'py>, Maybe<'py>)> {
        let (tokens, weights) = (grad_tokens, grad_weights);
        let (py, like) = (tokens.py(), tokens.get_type());
        let moe::Settings { hidden, top_k, .. } = self.settings;
        let count = self.call(py, |experts, _| {
            let routing = routing.lock();
            experts.batch_shape(Some(&routing)).map(|_| routing.tokens())
        })?;
        self.check_blocks("gradient", &tokens, 3)?;
        let by_expert = self.settings.layout.is_by_expert();
        let check =
            |given| self.check_blocks("weights' gradient", given, if by_expert { 2 } else { 3 });
        weights.iter().try_for_each(check)?;
        let out = self.combined(out, &like, count)?;
        let weights_out = match (&weights, weights_out) {
            (Some(_), None) => Some(self.empty(&like, &[count, top_k], self.weight_dtype())?),
            (None, Some(_)) => {
                return Err(invalid!("weights_out needs the gradient of the weights"));
            }
            (_, given) => given,
        };
        let mut locked = self.acquire(py, stream)?;
        let gradient = rows(&mut locked, "gradient", &tokens, hidden)?;
        let mut target = output(&mut locked, &out, hidden)?;
        let mut pair = match weights.as_ref().zip(weights_out.as_ref()) {
            Some((given, home)) => {
                let given = match by_expert {
                    true => locked.borrow(given)?,
                    false => rows(&mut locked, "weights' gradient", given, top_k)?,
                };
                Some((given, output(&mut locked, home, top_k)?))
            }
            None => None,
        };
        locked.run(|comm| {
            let weights = pair.as_mut().map(|(given, home)| ((&*given).into(), home.into()));
            let (mut experts, routing) = (self.experts.lock(), routing.lock());
            experts.dispatch_backward(comm, &routing, &gradient, &mut target, weights)
        })?;
        Ok((out, weights_out))
    }

    /// The ranks that are skipped, with `masking`. It waits for the calls made so far.
    fn masked(&self, py: Python<'_>) -> PyResult<Vec<usize>> {
        self.call(py, |experts, comm| experts.masked(comm))
    }

    /// Skips `ranks` too, without waiting for them to be late.
    fn mask(&self, ranks: Object<'_>) -> PyResult<()> {
        let list = indices("ranks", &ranks)?;
        self.call(ranks.py(), |experts, comm| experts.mask(comm, &list))
    }

    /// Takes every rank back, and releases the batches in flight. Collective, for masked ranks too.
    fn unmask(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, moe::Experts::unmask)
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        let pair = |(name, value)| format!("{name}={value:?}");
        let pairs: Vec<_> = self.settings(py)?.iter().map(pair).collect();
        Ok(format!("Experts({})", pairs.join(", ")))
    }
}
