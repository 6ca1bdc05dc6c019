//! `comm.batch()` and `comm.estimate()`: a thread's calls, on any communicator, wait until the
//! outermost block ends.

use std::cell::RefCell;

use pyo3::prelude::*;

use crate::call::Request;
use crate::comm::Comm;
use crate::error::{detached, invalid, raise};
use crate::order::Order;

pub struct Entry {
    pub comm: Py<Comm>,
    pub order: Order,
    pub request: Request,
}

#[derive(Default)]
struct Open {
    entries: Vec<Entry>,
    /// For each open block, how many entries came before it.
    marks: Vec<usize>,
}

thread_local! {
    static OPEN: RefCell<Open> = RefCell::default();
}

#[inline]
pub fn is_open() -> bool {
    OPEN.with_borrow(|open| !open.marks.is_empty())
}

pub fn record(entry: Entry) -> PyResult<()> {
    // The earlier ones all agree, so the last stands for them.
    let is_elsewhere = |entries: &[Entry]| {
        let last = entries.iter().rfind(|earlier| earlier.comm.is(&entry.comm));
        last.is_some_and(|earlier| earlier.order.place != entry.order.place)
    };
    if OPEN.with_borrow(|open| is_elsewhere(&open.entries)) {
        return Err(invalid!("a communicator's calls in one batch must all be on one stream"));
    }
    OPEN.with_borrow_mut(|open| open.entries.push(entry));
    Ok(())
}

/// A `with` block whose calls progress together, or are only estimated.
#[pyclass(module = "symwin")]
pub struct Batch {
    dry: bool,
    /// After an `estimate()` block, the seconds that its calls are expected to take.
    #[pyo3(get)]
    seconds: Option<f64>,
}

impl Batch {
    pub fn new(dry: bool) -> Self {
        Self { dry, seconds: None }
    }
}

#[pymethods]
impl Batch {
    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        OPEN.with_borrow_mut(|open| open.marks.push(open.entries.len()));
        this
    }

    /// After an exception, the block's calls are never made.
    #[pyo3(signature = (kind, _error, _traceback, /))]
    fn __exit__(
        &mut self,
        kind: Bound<'_, PyAny>,
        _error: Bound<'_, PyAny>,
        _traceback: Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let entries = OPEN.with_borrow_mut(|open| {
            let mark = open.marks.pop()?;
            (open.marks.is_empty() || self.dry || !kind.is_none())
                .then(|| open.entries.split_off(mark))
        });
        let Some(entries) = entries.filter(|_| kind.is_none()) else { return Ok(()) };
        let py = kind.py();
        for Request { x, out, .. } in entries.iter().map(|entry| &entry.request) {
            x.iter().chain(out).try_for_each(|array| array.check_storage(py))?;
        }
        if self.dry {
            self.seconds = Some(with_batch(&entries, |batch| Ok(batch.estimate()))?.as_secs_f64());
            return Ok(());
        }
        entries.iter().try_for_each(|entry| entry.order.begin(py))?;
        let made = with_batch(&entries, |batch| detached(py, || batch.run()));
        let ended =
            Vec::from_iter(entries.into_iter().map(|entry| entry.order.end(py, made.is_ok())));
        ended.into_iter().fold(made, Result::and)
    }
}

fn with_batch<T>(
    entries: &[Entry],
    run: impl FnOnce(symwin::Batch<'_>) -> PyResult<T>,
) -> PyResult<T> {
    let mut firsts: Vec<&Entry> = Vec::new();
    for entry in entries {
        if !firsts.iter().any(|first| first.comm.is(&entry.comm)) {
            firsts.push(entry);
        }
    }
    let mut states: Vec<_> =
        firsts.iter().map(|first| first.comm.get().lock()).collect::<PyResult<_>>()?;
    let mut batch = symwin::Batch::new();
    for (state, first) in states.iter_mut().zip(&firsts) {
        let own = entries.iter().filter(|entry| entry.comm.is(&first.comm));
        let (comm, calls) = (state.open()?, own.map(|entry| entry.request.call()));
        comm.set_stream(first.order.stream());
        batch.add(comm, calls).map_err(raise)?;
    }
    run(batch)
}
