//! The state of one worker, and the protocol between two.
//!
//! Nothing here waits for a peer. Each operation is a call that starts it and a `poll_*` that says
//! whether it has ended; whoever holds the lock and calls [`WorkerState::progress`] moves all of
//! them along. Nothing of the caller's runs under that lock: wakers, callbacks and the dropping of
//! buffers are put off in [`Waiters`].

/// Logs once the lock is released: a logger is the caller's code too, and Python's takes the GIL.
macro_rules! log {
    ($state:ident, $level:ident, $($text:tt)*) => {{
        let text = format!($($text)*);
        $state.waiters.call_later(move || tracing::$level!("{text}"));
    }};
}

mod cancel;
mod close;
mod connect;
mod connection;
mod fetch;
mod incoming;
mod mapped;
mod message;
mod outgoing;
mod path;
mod receive;
mod remote;
mod request;
mod socket;
mod stream;
#[cfg(test)]
mod tests;
mod tick;
mod waiters;

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use rustix::event::epoll;
use symwin_hal::{Error, Result};

pub(crate) use self::connect::ConnectionRef;
use self::connection::Connection;
use self::mapped::PendingBatch;
use self::message::StoredMessage;
pub(crate) use self::outgoing::{Address, Sent};
use self::path::{DroppedPath, Path};
use self::receive::Matched;
pub(crate) use self::receive::{DirectReceive, Taken, Target};
pub(crate) use self::remote::{Access, Exposed};
use self::request::{PendingRequest, Transfer};
use self::socket::Port;
pub(crate) use self::waiters::{Topic, Waiters};
use crate::matching::MatchQueues;
use crate::process::Process;
use crate::ucx::{self, Event};
use crate::wire::{Limits, RawHeader, WorkerAddress};

/// Something of the caller's that is only kept alive.
pub(crate) type KeepAlive = Box<dyn Send + Sync>;

pub(crate) struct WorkerState {
    /// `None` once the worker has stopped, when no connection, port or key is left either.
    ucx: Option<ucx::Worker>,
    context: Arc<ucx::Context>,
    pub address: WorkerAddress,
    limits: Limits,
    process: Process,
    last_id: u64,
    last_label: u32,

    conns: FxHashMap<u32, Connection>,
    ports: FxHashMap<u32, Port>,
    /// An epoll set of the ports' and connections' sockets.
    pub sockets: Arc<OwnedFd>,
    /// Both by the id of the peer's worker.
    paths: FxHashMap<u64, Path>,
    endpoints_made: FxHashMap<u64, u32>,
    dropped_paths: Vec<DroppedPath>,
    /// Connections that fail as soon as what their peers did send has been taken in.
    to_fail: Vec<(u32, Error)>,
    /// Whether some connection is to fail, or some path has failed.
    failing: bool,
    /// How long the worker has been stopping with no connection up.
    stopping: Option<Duration>,

    queues: MatchQueues,
    messages: FxHashMap<u64, StoredMessage>,
    /// By the ticket of the receive.
    matched: FxHashMap<u64, Matched>,
    /// The length of a message that `spin_into` has just put in its receive's buffer.
    placed: Option<usize>,
    /// Small messages whose senders wait. They are taken in at a rest, or at the next tick.
    small_offers: Vec<u64>,

    requests: FxHashMap<ucx::Request, PendingRequest>,
    batches: VecDeque<PendingBatch>,
    transfers: FxHashMap<u64, Transfer>,
    /// The header of the next packet. A packet that does not leave at once takes it along.
    next_header: Box<RawHeader>,

    regions: FxHashMap<u64, Arc<Exposed>>,
    /// Regions that a peer which fell silent might still write to.
    retained: Vec<Arc<Exposed>>,
    attachments: FxHashMap<u64, remote::Attachment>,

    /// The ids of active messages that have a handler.
    pub handled: FxHashSet<u64>,
    pub waiters: Waiters,
}

impl WorkerState {
    pub fn new(context: Arc<ucx::Context>, ucx: ucx::Worker, limits: Limits) -> Result<Self> {
        let mut worker = [0; 8];
        rustix::rand::getrandom(&mut worker, rustix::rand::GetRandomFlags::empty())
            .map_err(|error| Error::os("getrandom", error))?;
        let sockets =
            epoll::create(epoll::CreateFlags::CLOEXEC).map_err(|e| Error::os("epoll_create", e))?;
        Ok(Self {
            address: WorkerAddress { worker: u64::from_le_bytes(worker), ucx: ucx.address()? },
            ucx: Some(ucx),
            context,
            limits,
            process: Process::this(),
            last_id: 0,
            last_label: 0,
            conns: Default::default(),
            ports: Default::default(),
            sockets: Arc::new(sockets),
            paths: Default::default(),
            endpoints_made: Default::default(),
            dropped_paths: Vec::new(),
            failing: false,
            to_fail: Vec::new(),
            stopping: None,
            queues: MatchQueues::default(),
            messages: Default::default(),
            matched: Default::default(),
            placed: None,
            small_offers: Vec::new(),
            requests: Default::default(),
            batches: VecDeque::new(),
            transfers: Default::default(),
            next_header: Box::default(),
            regions: Default::default(),
            retained: Vec::new(),
            attachments: Default::default(),
            handled: FxHashSet::default(),
            waiters: Waiters::default(),
        })
    }

    /// A number that this worker has not given before, and larger than all that it has.
    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// A name for a connection, a port or a path, never 0.
    fn new_label(&mut self) -> u32 {
        loop {
            self.last_label = self.last_label.checked_add(1).unwrap_or(1);
            let label = self.last_label;
            if !self.conns.contains_key(&label) && !self.ports.contains_key(&label) {
                return label;
            }
        }
    }

    fn running(&mut self) -> Result<&mut ucx::Worker> {
        let worker = self.ucx.as_mut().filter(|_| self.stopping.is_none());
        worker.ok_or_else(|| Error::Closed("the worker is closed".into()))
    }

    #[inline]
    fn conn(&mut self, id: u32) -> Result<&mut Connection> {
        self.conns.get_mut(&id).ok_or_else(|| Error::Closed("the endpoint is closed".into()))
    }

    /// Does a little work, and says whether there was any.
    pub fn progress(&mut self) -> bool {
        self.spin(1)
    }

    /// The same, after asking UCX for some up to `rounds` times.
    #[inline]
    pub fn spin(&mut self, rounds: usize) -> bool {
        let worked = self.ucx.as_mut().is_some_and(|ucx| ucx.progress(rounds));
        self.follow_up(worked)
    }

    /// Acts on what UCX has reported, and says whether there was any work.
    #[inline]
    fn follow_up(&mut self, worked: bool) -> bool {
        if worked {
            self.handle_events();
        }
        let copied = self.has_batches() && self.poll_batches();
        let failing = self.failing;
        if failing {
            self.drain_and_fail();
        }
        worked || copied || failing
    }

    /// Word of a death can overtake the last packets. The bound is for other, busy connections.
    #[cold]
    fn drain_and_fail(&mut self) {
        for _ in 0..4096 {
            if !self.ucx.as_mut().is_some_and(|ucx| ucx.progress(1)) {
                break;
            }
            self.handle_events();
        }
        self.fail_pending();
    }

    #[inline]
    fn handle_events(&mut self) {
        while let Some(event) = self.ucx.as_mut().and_then(ucx::Worker::next_event) {
            self.handle(event);
        }
    }

    #[inline(never)]
    fn handle(&mut self, event: Event) {
        match event {
            Event::Arrived { header, payload } => self.arrived(&header, payload),
            Event::Completed { request, outcome } => self.completed(request, outcome),
            Event::Broken { label, failure } => self.broken(label, failure),
        }
    }

    /// Gets ready to sleep on the descriptor. False if there is work to do first.
    pub fn rest(&mut self) -> bool {
        !self.progress()
            && !self.take_in_small_offers()
            && !self.has_batches()
            && self.ucx.as_mut().is_none_or(ucx::Worker::arm)
    }
}
