//! What goes with a call for its arrays' sake: their streams are ordered with the call's, they stay
//! alive until the GPU is done with them, and autograd hears of the tensors that it writes.

use pyo3::prelude::*;
use smallvec::SmallVec;
use symwin::Stream;
use symwin_hal::gpu::{Event, Gpu};

use crate::array::torch;
use crate::error::raise;
use crate::keepalive;

/// A stream, other than the call's, on which one of its arrays is in use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct OtherStream {
    pub stream: Stream,
    /// Whether it waits for the call in turn, since the caller will go on using the array there.
    pub follows: bool,
}

/// [`Streams`](crate::stream::Streams) works it out. For most calls it has nothing but the stream.
#[derive(Default)]
pub struct Order {
    /// The call's GPU and stream.
    pub place: Option<(usize, Stream)>,
    pub others: Vec<OtherStream>,
    pub kept: Vec<Py<PyAny>>,
    pub written: SmallVec<[Py<PyAny>; 2]>,
}

impl Order {
    pub fn stream(&self) -> Option<Stream> {
        self.place.map(|(_, stream)| stream)
    }

    /// For a call that only starts a message: what is to be done again when that is waited for.
    pub fn rest(&self, py: Python<'_>) -> Self {
        let copy = |object: &Py<PyAny>| object.clone_ref(py);
        let (kept, written) = (self.kept.iter().map(copy), self.written.iter().map(copy));
        Self {
            place: self.place,
            others: self.others.clone(),
            kept: kept.collect(),
            written: written.collect(),
        }
    }

    #[inline]
    pub fn around<T>(self, py: Python<'_>, call: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        self.begin(py)?;
        let result = call();
        let ended = self.end(py, result.is_ok());
        result.and_then(|value| ended.map(|()| value))
    }

    #[inline]
    pub fn begin(&self, py: Python<'_>) -> PyResult<()> {
        let Some((ordinal, own)) = self.place else { return Ok(()) };
        self.others.iter().try_for_each(|other| link(py, ordinal, other.stream, own))
    }

    /// A call that has failed may have queued some of its work, so its arrays are kept too.
    #[inline]
    pub fn end(self, py: Python<'_>, was_made: bool) -> PyResult<()> {
        if let Some((ordinal, own)) = self.place {
            if !self.kept.is_empty() {
                keepalive::keep(py, ordinal, own, self.kept)?;
            }
            for other in self.others.iter().filter(|other| other.follows) {
                link(py, ordinal, own, other.stream)?;
            }
        }
        if was_made && !self.written.is_empty() {
            torch::bump_versions(py, &self.written)
        } else {
            Ok(())
        }
    }
}

/// Makes later work on `after` wait for the work so far on `before`. A graph's work happens when it
/// is replayed, so nothing links a stream in a capture with one outside it.
fn link(py: Python<'_>, ordinal: usize, before: Stream, after: Stream) -> PyResult<()> {
    py.detach(|| link_detached(ordinal, before, after)).map_err(raise)
}

fn link_detached(ordinal: usize, before: Stream, after: Stream) -> symwin::Result<()> {
    let current = &Gpu::open(ordinal)?.enter_beside_captures()?;
    // The default stream is in no capture, and may refuse the question while another stream is.
    let capture =
        |stream| if stream == Stream::DEFAULT { Ok(None) } else { current.capture_id(stream) };
    if capture(before)? != capture(after)? {
        return Ok(());
    }
    let event = Event::new(current)?;
    event.record(current, before)?;
    event.precede(current, after)
}
