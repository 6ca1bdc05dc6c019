//! Graphs: capturing them, and ordering their replays with an event.

use std::collections::HashSet;
use std::ptr::{null, null_mut};

use super::device::{Current, Gpu};
use super::driver::call;
use super::stream::{Event, Stream};
use super::sys::*;
use crate::Result;

impl Current {
    /// The id of the graph capture that `stream` is part of.
    #[inline]
    pub fn capture_id(&self, stream: Stream) -> Result<Option<u64>> {
        let (mut status, mut id) = (0, 0);
        // SAFETY: the outputs are locals, and the null ones are optional.
        unsafe {
            call!(
                self.gpu.driver,
                cuStreamGetCaptureInfo_v2(
                    stream.0,
                    &raw mut status,
                    &raw mut id,
                    null_mut(),
                    null_mut(),
                    null_mut()
                )
            )
        }?;
        Ok((status != CU_STREAM_CAPTURE_STATUS_NONE).then_some(id))
    }

    /// Gives `value` to the graph that `stream` is capturing. It is dropped once that graph and its copies
    /// have been destroyed and their replays have run. That happens on the driver's thread, where it may
    /// neither block nor call the driver.
    pub fn keep_with_graph<T: Send + 'static>(&self, stream: Stream, value: T) -> Result<()> {
        let (graph, _) = self.capture_end(stream)?;
        // SAFETY: the graph is being captured.
        unsafe { self.give_to_graph(graph, Box::into_raw(Box::new(value))) }
    }

    /// # Safety
    /// `graph` is alive, and `boxed` is a box that nobody else frees.
    pub(super) unsafe fn give_to_graph<T: Send>(&self, graph: Handle, boxed: *mut T) -> Result<()> {
        unsafe extern "C" fn free<T>(boxed: *mut T) {
            // SAFETY: it was a box, and the driver calls this once, when no graph needs it.
            drop(unsafe { Box::from_raw(boxed) });
        }
        let (driver, free) = (self.gpu.driver, free::<T> as *const () as usize);
        // SAFETY: the caller vouches for both, and the output is a local.
        unsafe {
            let owner = call!(
                driver,
                cuUserObjectCreate(=> out, boxed.cast(), free, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
            )?;
            call!(driver, cuGraphRetainUserObject(graph, owner, 1, CU_GRAPH_USER_OBJECT_MOVE))
        }
    }

    /// The graph that `stream` is capturing, and the nodes that its next work would follow.
    pub(super) fn capture_end(&self, stream: Stream) -> Result<(Handle, Vec<Handle>)> {
        let (mut status, mut id, mut graph, mut nodes, mut count) = (0, 0, 0, null(), 0);
        // SAFETY: the outputs are locals, and the list is valid until the stream is next used.
        unsafe {
            call!(
                self.gpu.driver,
                cuStreamGetCaptureInfo_v2(
                    stream.0,
                    &raw mut status,
                    &raw mut id,
                    &raw mut graph,
                    &raw mut nodes,
                    &raw mut count
                )
            )?;
            Ok((graph, (0..count).map(|index| *nodes.add(index)).collect()))
        }
    }
}

/// The two nodes that put each replay of a graph into the sequence of an event: one waits for the
/// event as it stood when the replay was launched, and the other records it again.
pub struct ReplayOrder {
    record: Handle,
    /// The last nodes that `record` follows.
    after: Vec<Handle>,
    /// Earlier ones that it follows still. A graph that allocates memory keeps its edges.
    kept: HashSet<Handle>,
}

impl ReplayOrder {
    /// Makes later work on `stream`, which is capturing, wait for `event` in each replay.
    pub fn begin(current: &Current, event: &Event, stream: Stream) -> Result<Self> {
        let driver = current.gpu.driver;
        // SAFETY: the handles are alive, the output is a local, and `after` has that many nodes.
        unsafe {
            call!(driver, cuStreamWaitEvent(stream.0, event.handle, CU_EVENT_WAIT_EXTERNAL))?;
            let (graph, after) = current.capture_end(stream)?;
            let record = call!(
                driver,
                cuGraphAddEventRecordNode(=> out, graph, after.as_ptr(), after.len(), event.handle)
            )?;
            Ok(Self { record, after, kept: HashSet::new() })
        }
    }

    /// Moves the record to the present end of `stream`. However often this is called, the graph has
    /// one record, and nothing in the graph waits for that.
    ///
    /// # Safety
    /// `stream` is part of the capture in which this began.
    pub unsafe fn extend(&mut self, current: &Current, stream: Stream) -> Result<()> {
        let (driver, (graph, end)) = (current.gpu.driver, current.capture_end(stream)?);
        let record = &raw const self.record;
        // SAFETY: the caller vouches that all these nodes are in that graph.
        unsafe {
            for node in self.after.extract_if(.., |node| !end.contains(node)) {
                match (driver.api.cuGraphRemoveDependencies)(graph, &node, record, 1) {
                    CUDA_ERROR_NOT_SUPPORTED => _ = self.kept.insert(node),
                    code => driver.check("cuGraphRemoveDependencies", code)?,
                }
            }
            for node in end {
                if !self.after.contains(&node) && !self.kept.contains(&node) {
                    call!(driver, cuGraphAddDependencies(graph, &node, record, 1))?;
                    self.after.push(node);
                }
            }
        }
        Ok(())
    }
}

/// Captured work that can be replayed.
pub struct Graph {
    gpu: &'static Gpu,
    handle: Handle,
}

impl Graph {
    /// Captures what `work` queues on `stream`.
    pub fn capture(
        current: &Current,
        stream: Stream,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        let (driver, mut graph) = (current.gpu.driver, 0);
        // SAFETY: the outputs are locals, and the graph is destroyed once, after its last use.
        unsafe {
            call!(driver, cuStreamBeginCapture_v2(stream.0, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))?;
            let queued = work();
            let ended = call!(driver, cuStreamEndCapture(stream.0, &raw mut graph));
            let handle = queued
                .and(ended)
                .and_then(|()| call!(driver, cuGraphInstantiateWithFlags(=> out, graph, 0)));
            (driver.api.cuGraphDestroy)(graph);
            Ok(Self { gpu: current.gpu, handle: handle? })
        }
    }

    /// Queues a replay.
    ///
    /// # Safety
    /// All the memory that the captured work uses is valid until the replay has run.
    pub unsafe fn launch(&self, _current: &Current, stream: Stream) -> Result<()> {
        // SAFETY: the handles are alive, and the caller vouches for the memory.
        unsafe { call!(self.gpu.driver, cuGraphLaunch(self.handle, stream.0)) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: this owns the graph, and the driver lets a running replay finish.
        self.gpu.release(|driver| unsafe { call!(driver, cuGraphExecDestroy(self.handle)) });
    }
}
