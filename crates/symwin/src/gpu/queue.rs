//! Putting a rank's kernels on streams so that they run one at a time, in the order of the calls.
//!
//! One event follows the rank's last kernel, and a kernel on another stream waits for it. A graph
//! waits for it before its first call and records it after its last, so a replay takes its turn
//! like a call that is made when the graph is launched. Messages have counts and channels of their own,
//! so they can also have an order of their own, with a second event.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use symwin_hal::gpu::{Current, Event, Gpu, OwnedStream, ReplayOrder};

use super::context::{GpuContext, Timeline, Traffic};
use super::profile::{GpuProfile, sharing};
use crate::base::{Config, Ranks, Result, Stream};
use crate::control::{Deadline, LocalGroup, Subject};
use crate::plan::Signature;

/// How much longer than the timeout a failed communicator waits for the caller's stream.
const STREAM_GRACE: Duration = Duration::from_secs(5);

/// The longest that a launch waits for siblings.
const SIBLING_GRACE: Duration = Duration::from_secs(10);

/// The capture that has the last captured call.
struct Capture {
    id: u64,
    /// The stream of that call.
    stream: Stream,
    replays: Option<ReplayOrder>,
}

/// Where the last call of one [`Traffic`] went.
struct Order {
    /// The stream of the last call outside a graph.
    last_stream: Option<Stream>,
    capture: Option<Capture>,
    /// Follows the last captured call.
    captured: Event,
}

pub(crate) struct Queue {
    context: &'static GpuContext,
    timeline: Arc<Timeline>,
    own: OwnedStream,
    /// For the progress thread. Making a stream can wait for the whole GPU, so that is not left to a message.
    pub urgent: Arc<OwnedStream>,
    chosen: Option<Stream>,
    /// One for each [`Traffic`].
    orders: [Order; 2],
    /// Brings the default stream's work to a detour.
    handover: Event,
    /// The other ranks in this process and on this GPU.
    siblings: Ranks,
    /// Whether the last kernel went into a graph.
    pub is_capturing: bool,
    /// Between `fork` and `join`.
    forked: bool,
    /// Whether a call waits for one that was on another stream.
    orders_streams: bool,
}

impl Queue {
    pub fn new(
        gpu: &'static Gpu,
        current: &Current,
        group: &LocalGroup,
        gpus: &[GpuProfile],
        config: &Config,
    ) -> Result<Self> {
        let context = GpuContext::of(gpu);
        let timeline = Timeline::new(current, group.id, config.unordered_messages)?;
        context.add(&timeline);
        let is_sibling = |&rank: &usize| {
            rank != group.rank && group.processes[rank] == group.processes[group.rank]
        };
        let order = || {
            Event::new(current).map(|captured| Order { last_stream: None, capture: None, captured })
        };
        Ok(Self {
            context,
            timeline,
            is_capturing: false,
            forked: false,
            orders_streams: !config.unordered_streams,
            own: OwnedStream::new(current)?,
            urgent: Arc::new(OwnedStream::urgent(current)?),
            chosen: None,
            orders: [order()?, order()?],
            handover: Event::new(current)?,
            siblings: sharing(gpus, group.rank).iter().filter(is_sibling).collect(),
        })
    }

    pub fn timeline(&self) -> Arc<Timeline> {
        self.timeline.clone()
    }

    pub fn has_siblings(&self) -> bool {
        !self.siblings.is_empty()
    }

    pub fn sibling_count(&self) -> usize {
        self.siblings.iter().count()
    }

    pub fn own_stream(&self) -> Stream {
        self.own.get()
    }

    #[inline]
    pub fn set_stream(&mut self, stream: Option<Stream>) {
        self.chosen = stream;
    }

    #[inline]
    pub fn stream(&self) -> Stream {
        self.chosen.filter(|_| !self.forked).unwrap_or(self.own.get())
    }

    pub fn chosen(&self) -> Option<Stream> {
        self.chosen
    }

    pub fn fork(&mut self, current: &Current) -> Result<()> {
        self.hand_over(current, self.stream(), self.own.get())?;
        self.forked = true;
        Ok(())
    }

    pub fn join(&mut self, current: &Current) -> Result<()> {
        self.forked = false;
        self.hand_over(current, self.own.get(), self.stream())
    }

    /// Makes later work on `to` wait for the work so far on `from`.
    pub fn hand_over(&self, current: &Current, from: Stream, to: Stream) -> Result<()> {
        self.handover.record(current, from)?;
        self.handover.precede(current, to)
    }

    /// Whether the caller's stream is one that siblings use too.
    #[inline]
    fn needs_detour(&self) -> bool {
        self.stream() == Stream::DEFAULT && self.has_siblings()
    }

    /// Queues a kernel, which `launch` puts on the stream that it is given. A collective has a
    /// number and a signature.
    #[inline]
    pub fn submit(
        &mut self,
        current: &Current,
        group: &LocalGroup,
        traffic: Traffic,
        call: Option<(u64, Signature)>,
        launch: impl FnOnce(Stream) -> Result<()>,
    ) -> Result<()> {
        if let Some((number, _)) = call.filter(|_| self.has_siblings()) {
            self.meet_siblings(group, number)?;
        }
        self.enqueue(current, traffic, launch)?;
        if let Some((number, signature)) = call {
            group.status.record_call(group.rank, number, signature.pack());
        }
        if self.needs_detour() {
            self.rejoin(current, group, traffic, call.map(|(number, _)| number))
        } else {
            Ok(())
        }
    }

    /// Whether a sibling or this rank has captured a call. Its host then no longer knows a call's number.
    fn has_graphs(&self, group: &LocalGroup) -> bool {
        self.context.any_rank(group.id, |rank| rank.has_captured.load(Relaxed))
    }

    /// A call on the default stream waits for its siblings anyway. It does so before its launch, so that
    /// on their way here they can load kernels and free memory. If one stays away, the kernel says so.
    #[cold]
    fn meet_siblings(&self, group: &LocalGroup, number: u64) -> Result<()> {
        self.timeline.entered.store(number, Relaxed);
        if !self.needs_detour() || self.has_graphs(group) {
            return Ok(());
        }
        let (since, most) = (Instant::now(), SIBLING_GRACE.min(group.limits.timeout() / 10));
        let is_behind = |rank: &Timeline| rank.entered.load(Relaxed) < number;
        await_gpu(group, || {
            let has_left = group.status.has_fault() || !group.gone().is_empty();
            Ok(has_left || since.elapsed() > most || !self.context.any_rank(group.id, is_behind))
        })
    }

    /// Whether this rank's kernels have all finished.
    pub fn is_idle(&self, current: &Current) -> Result<bool> {
        self.timeline.is_idle(current)
    }

    /// Queues a kernel after this rank's earlier ones, and after the work on the caller's stream.
    #[inline]
    pub fn enqueue(
        &mut self,
        current: &Current,
        traffic: Traffic,
        launch: impl FnOnce(Stream) -> Result<()>,
    ) -> Result<()> {
        let traffic = self.timeline.order_of(traffic);
        let mut stream = self.stream();
        self.is_capturing = false;
        if self.needs_detour() {
            // On one stream, the second rank's kernel would wait for the first's, which waits for it.
            stream = self.own.get();
            self.hand_over(current, Stream::DEFAULT, stream)?;
        } else if let Some(id) = current.capture_id(stream)? {
            self.is_capturing = true;
            return self.enqueue_in_capture(traffic, current, id, launch);
        }
        let _admitted = self.context.admit();
        let (order, last_call) =
            (&mut self.orders[traffic as usize], self.timeline.last_call(traffic));
        // Once there is a graph, it may have been replayed on any stream.
        let follows = order.last_stream == Some(stream) && order.capture.is_none();
        if self.orders_streams && (!follows || stream.is_per_thread()) {
            last_call.precede(current, stream)?;
        }
        launch(stream)?;
        order.last_stream = Some(stream);
        last_call.record(current, stream)
    }

    fn enqueue_in_capture(
        &mut self,
        traffic: Traffic,
        current: &Current,
        id: u64,
        launch: impl FnOnce(Stream) -> Result<()>,
    ) -> Result<()> {
        let stream = self.stream();
        let (order, last_call) =
            (&mut self.orders[traffic as usize], self.timeline.last_call(traffic));
        let capture = match &mut order.capture {
            Some(capture) if capture.id == id => capture,
            other => {
                self.timeline.has_captured.store(true, Relaxed);
                let begin = || ReplayOrder::begin(current, last_call, stream);
                let replays = self.orders_streams.then(begin).transpose()?;
                other.insert(Capture { id, stream, replays })
            }
        };
        if std::mem::replace(&mut capture.stream, stream) != stream {
            order.captured.precede(current, stream)?;
        }
        launch(stream)?;
        if let Some(replays) = &mut capture.replays {
            // SAFETY: the stream is in the capture with this id.
            unsafe { replays.extend(current, stream) }?;
        }
        order.captured.record(current, stream)
    }

    /// Ends a detour: the default stream waits for the kernel. It may only do so once no sibling's
    /// kernel for this call has still to be queued behind it, which for messages, or beside
    /// graphs, means: once it is done.
    #[cold]
    fn rejoin(
        &self,
        current: &Current,
        group: &LocalGroup,
        traffic: Traffic,
        number: Option<u64>,
    ) -> Result<()> {
        let has_called =
            |rank| group.status.last_call(rank).is_some_and(|(theirs, _)| Some(theirs) == number);
        let are_queued = || self.siblings.iter().all(has_called) && !self.has_graphs(group);
        let last_call = self.timeline.last_call(traffic);
        let waited = await_gpu(group, || Ok(are_queued() || last_call.is_reached(current)?));
        last_call.precede(current, Stream::DEFAULT).and(waited)
    }

    /// Waits for this rank's kernels.
    pub fn await_calls(&self, current: &Current, group: &LocalGroup) -> Result<()> {
        await_gpu(group, || self.is_idle(current))
    }

    /// The same, and for the rest of the caller's stream.
    pub fn drain(&self, current: &Current, group: &LocalGroup) -> Result<()> {
        self.await_calls(current, group)?;
        // A sibling may put its next call on the default stream, so only wait for what is there now.
        self.handover.record(current, self.stream())?;
        await_gpu(group, || self.handover.is_reached(current))
    }
}

/// Polls until the GPU `is_done`. Kernels end by themselves at the timeout, so this needs none. If it
/// has waited for a failed call, it returns the fault, which is what lets that call end.
pub(super) fn await_gpu(
    group: &LocalGroup,
    mut is_done: impl FnMut() -> Result<bool>,
) -> Result<()> {
    group.listening(|| {
        let mut deadline = Deadline::new(group, Subject::GPU);
        while !is_done()? {
            // A graph with calls of an aborted NCCL can hold a stream for good.
            if deadline.waited().saturating_sub(STREAM_GRACE) > group.limits.timeout() {
                group.check().inspect_err(|_| group.notice.give())?;
            }
            deadline.pause();
        }
        Ok(())
    })
}
