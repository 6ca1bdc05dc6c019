//! `symwin.ExpertBatch`, its arrays, and `symwin.Routing`.

use std::any::Any;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};
use symwin::{DType, Device, View, moe};

use super::{Experts, Maybe, Object, rows};
use crate::array::export::{ExportedArray, array_protocols};

/// The output, the weights and the ids of a combine that has only sent.
type Sums<T> = [Option<T>; 3];

/// The tokens that one dispatch brought this rank. Its arrays are valid until its combine.
#[pyclass(frozen, module = "symwin")]
pub struct ExpertBatch {
    pub(super) batch: moe::Batch,
    /// The type of the dispatched array.
    pub(super) like: Py<PyType>,
    /// Where the tokens go, if not to the batch's own array.
    pub(super) out: Option<Py<PyAny>>,
    sums: Mutex<Sums<Py<PyAny>>>,
}

impl ExpertBatch {
    pub(super) fn new(batch: moe::Batch, like: Py<PyType>, out: Option<Py<PyAny>>) -> Self {
        Self { batch, like, out, sums: Mutex::default() }
    }

    pub(super) fn await_sums(&self, sums: Sums<Object<'_>>) {
        *self.sums.lock() = sums.map(|array| array.map(Bound::unbind));
    }

    pub(super) fn sums<'py>(&self, py: Python<'py>) -> Sums<Object<'py>> {
        self.sums.lock().each_ref().map(|array| array.as_ref().map(|array| array.bind(py).clone()))
    }
}

#[pymethods]
impl ExpertBatch {
    /// The received tokens, shaped as the layout says. With `out=` or an allocator, that array.
    #[getter]
    fn tokens(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        match &self.out {
            Some(out) => Ok(out.clone_ref(py)),
            None => Py::new(py, BatchArray::from(self.batch.tokens())).map(Py::into_any),
        }
    }

    /// Where experts may write, so that combine copies nothing. It shares the memory of `tokens`,
    /// unless those are fp8 or the caller's. With fp8, `expert_major` and `grouped` only have it
    /// with the option `results`.
    #[getter]
    fn results(&self) -> Option<BatchArray> {
        self.batch.results().map(Into::into)
    }

    /// The tokens for each local expert, or in `rank_major` and `flat`, from each rank.
    #[getter]
    fn counts(&self) -> BatchArray {
        self.batch.counts().into()
    }

    /// The tokens for each local expert, in any layout.
    #[getter]
    fn expert_counts(&self) -> BatchArray {
        self.batch.expert_counts().into()
    }

    /// In `grouped` and `flat`, the first row of each of `counts`, and then the total.
    #[getter]
    fn offsets(&self) -> Option<BatchArray> {
        self.batch.offsets().map(Into::into)
    }

    /// In `rank_major` and `flat`, each row's choices: local experts, or else -1.
    #[getter]
    fn ids(&self) -> Option<BatchArray> {
        self.batch.ids().map(Into::into)
    }

    /// The weights beside `ids`, or else the one that combine will multiply each row by.
    #[getter]
    fn weights(&self) -> BatchArray {
        self.batch.weights().into()
    }

    /// What each 128 values of an fp8 row are to be multiplied by.
    #[getter]
    fn scales(&self) -> Option<BatchArray> {
        self.batch.scales().map(Into::into)
    }

    fn __repr__(&self) -> String {
        format!("Expert{:?}", self.batch)
    }
}

/// An array of a batch. Wrap it, without a copy, with any library's `from_dlpack`.
#[pyclass(frozen, module = "symwin")]
pub struct BatchArray {
    view: View<'static>,
    shape: Vec<usize>,
    owner: Arc<dyn Any + Send + Sync>,
}

impl From<moe::BatchArray<'_>> for BatchArray {
    fn from(array: moe::BatchArray<'_>) -> Self {
        let (view, shape) = (array.view(), array.shape().to_vec());
        // SAFETY: `owner` keeps the memory.
        let view =
            unsafe { View::from_raw_parts(view.as_ptr(), view.len(), view.dtype(), view.device()) };
        // SAFETY: this binding never calls `results_mut`.
        Self { view, shape, owner: Arc::new(unsafe { array.detach() }) }
    }
}

impl BatchArray {
    /// The start of `memory`, which must have room for it.
    pub(super) fn within(memory: Arc<symwin::Array<u8>>, shape: &[usize], dtype: DType) -> Self {
        let (whole, count) = (memory.view(), shape.iter().product::<usize>());
        assert!(count * dtype.size() <= whole.len());
        // SAFETY: `owner` keeps the memory, which is long enough.
        let view = unsafe { View::from_raw_parts(whole.as_ptr(), count, dtype, whole.device()) };
        Self { view, shape: shape.to_vec(), owner: memory }
    }
}

impl ExportedArray for BatchArray {
    fn form(&self) -> (&[usize], DType, Device) {
        (&self.shape, self.view.dtype(), self.view.device())
    }

    fn with_view<T>(
        &self,
        borrow: impl FnOnce(&View<'_>, Box<dyn Any + Send>) -> PyResult<T>,
    ) -> PyResult<T> {
        borrow(&self.view, Box::new(self.owner.clone()))
    }
}

array_protocols!(BatchArray);

#[pymethods]
impl BatchArray {
    fn __repr__(&self) -> String {
        let (shape, dtype, device) = (&self.shape, self.view.dtype(), self.view.device());
        format!("BatchArray(shape={shape:?}, dtype={dtype}, device={device})")
    }
}

/// Where one rank's tokens go, from `Experts.route`.
#[pyclass(frozen, module = "symwin")]
pub struct Routing {
    experts: Py<Experts>,
    routing: Mutex<moe::Routing>,
    shape: Mutex<Vec<usize>>,
}

impl Routing {
    pub(super) fn new(experts: Py<Experts>, routing: moe::Routing, shape: Vec<usize>) -> Self {
        Self { experts, routing: Mutex::new(routing), shape: Mutex::new(shape) }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, moe::Routing> {
        self.routing.lock()
    }

    /// The shape of a batch's tokens, for experts whose rows have `hidden` elements.
    pub(super) fn shape_with(&self, hidden: usize) -> Vec<usize> {
        let mut shape = self.shape.lock().clone();
        shape.pop();
        shape.push(hidden);
        shape
    }
}

#[pymethods]
impl Routing {
    /// The shape of `batch.tokens` when the experts that made it dispatch with it.
    #[getter]
    fn batch_shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.shape.lock().clone())
    }

    /// For each local expert, the sum of all ranks' `counts`, or `None` if `route` had none.
    #[getter]
    fn totals(&self, py: Python<'_>) -> Option<Vec<i64>> {
        py.detach(|| self.lock().totals().map(<[i64]>::to_vec))
    }

    /// Routes other tokens, in the same memory. Batches in flight are not affected.
    #[pyo3(signature = (ids, *, stream=None))]
    fn update<'py>(&self, ids: Object<'py>, stream: Maybe<'py>) -> PyResult<()> {
        let own = self.experts.get();
        let mut locked = own.acquire(ids.py(), stream)?;
        let ids = rows(&mut locked, "ids", &ids, own.settings.top_k)?;
        locked.run(|comm| {
            let (experts, mut routing) = (own.experts.lock(), self.lock());
            experts.reroute(comm, &mut routing, &ids)?;
            experts.batch_shape(Some(&routing)).map(|shape| *self.shape.lock() = shape)
        })
    }

    fn __repr__(&self) -> String {
        format!("Routing(batch_shape={:?})", self.shape.lock())
    }
}
