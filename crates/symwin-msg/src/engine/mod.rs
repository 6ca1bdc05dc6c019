//! The state of one worker, and the protocol between two.
//!
//! The engine never waits. Each operation is a call that starts it and a `poll_*` that says whether
//! it has ended; whoever holds the lock and calls [`Engine::progress`] moves all of them along.
//! Nothing of the caller's runs under that lock: wakers, callbacks and the dropping of buffers are
//! put off in [`Sleepers`].

/// Logs once the lock is released: a logger is the caller's code too, and Python's takes the GIL.
macro_rules! log {
    ($engine:ident, $level:ident, $($text:tt)*) => {{
        let text = format!($($text)*);
        $engine.sleepers.call_later(move || tracing::$level!("{text}"));
    }};
}

mod close;
mod connect;
mod fetch;
mod flight;
mod incoming;
mod letter;
mod link;
mod outgoing;
mod path;
mod receive;
mod remote;
mod sleepers;
mod socket;
mod stream;
#[cfg(test)]
mod tests;
mod tick;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use rustix::event::epoll;
use symwin_hal::{Error, Result};

pub(crate) use self::connect::Held;
use self::flight::{Flight, Transfer};
use self::letter::Letter;
use self::link::Link;
pub(crate) use self::outgoing::{Address, Sent};
use self::path::{Path, Wreck};
use self::receive::Grant;
pub(crate) use self::receive::{Landing, Taken, Target};
pub(crate) use self::remote::{Access, Exposed};
pub(crate) use self::sleepers::{Sleepers, Topic};
use self::socket::Port;
use crate::inbox::Inbox;
use crate::process::Process;
use crate::ucx::{self, Event};
use crate::wire::{Limits, RawHeader, WorkerAddress};

/// Something of the caller's that is only kept alive.
pub(crate) type Keep = Box<dyn Send + Sync>;

pub(crate) struct Engine {
    /// `None` once the worker has stopped, when no link, port or key is left either.
    ucx: Option<ucx::Worker>,
    context: Arc<ucx::Context>,
    pub address: WorkerAddress,
    limits: Limits,
    process: Process,
    last_id: u64,
    last_label: u32,

    links: FxHashMap<u32, Link>,
    ports: FxHashMap<u32, Port>,
    /// An epoll set of the ports' and links' sockets.
    pub sockets: Arc<OwnedFd>,
    /// Both by the id of the peer's worker.
    paths: FxHashMap<u64, Path>,
    endpoints_made: FxHashMap<u64, u32>,
    wrecks: Vec<Wreck>,
    /// Links that fail as soon as what their peers did send has been taken in.
    doomed: Vec<(u32, Error)>,
    /// Whether some link is doomed, or some path has failed.
    failing: bool,
    /// How long the worker has been stopping with no link up.
    stopping: Option<Duration>,

    inbox: Inbox,
    letters: FxHashMap<u64, Letter>,
    /// By the ticket of the receive.
    granted: FxHashMap<u64, Grant>,
    /// The length of a message that `spin_into` has just put in its receive's buffer.
    placed: Option<usize>,
    /// Small letters whose senders wait. They are taken in at a rest, or at the next tick.
    small_offers: Vec<u64>,

    flights: FxHashMap<ucx::Request, Flight>,
    transfers: FxHashMap<u64, Transfer>,
    /// The header of the next packet. A packet that does not leave at once takes it along.
    next_header: Box<RawHeader>,

    regions: FxHashMap<u64, Arc<Exposed>>,
    /// Regions that a peer which fell silent might still write to.
    stranded: Vec<Arc<Exposed>>,
    attachments: FxHashMap<u64, remote::Attachment>,

    /// The ids of active messages that have a handler.
    pub handled: FxHashSet<u64>,
    pub sleepers: Sleepers,
}

impl Engine {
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
            links: Default::default(),
            ports: Default::default(),
            sockets: Arc::new(sockets),
            paths: Default::default(),
            endpoints_made: Default::default(),
            wrecks: Vec::new(),
            failing: false,
            doomed: Vec::new(),
            stopping: None,
            inbox: Inbox::default(),
            letters: Default::default(),
            granted: Default::default(),
            placed: None,
            small_offers: Vec::new(),
            flights: Default::default(),
            transfers: Default::default(),
            next_header: Box::default(),
            regions: Default::default(),
            stranded: Vec::new(),
            attachments: Default::default(),
            handled: FxHashSet::default(),
            sleepers: Sleepers::default(),
        })
    }

    /// A number that this engine has not given before, and larger than all that it has.
    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// A name for a link, a port or a path, never 0.
    fn new_label(&mut self) -> u32 {
        loop {
            self.last_label = self.last_label.checked_add(1).unwrap_or(1);
            let label = self.last_label;
            if !self.links.contains_key(&label) && !self.ports.contains_key(&label) {
                return label;
            }
        }
    }

    fn running(&mut self) -> Result<&mut ucx::Worker> {
        let worker = self.ucx.as_mut().filter(|_| self.stopping.is_none());
        worker.ok_or_else(|| Error::Closed("the worker is closed".into()))
    }

    #[inline]
    fn link(&mut self, id: u32) -> Result<&mut Link> {
        self.links.get_mut(&id).ok_or_else(|| Error::Closed("the endpoint is closed".into()))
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
        let failing = self.failing;
        if failing {
            self.drain_and_reap();
        }
        worked || failing
    }

    /// Word of a death can overtake the last packets. The bound is for other, busy links.
    #[cold]
    fn drain_and_reap(&mut self) {
        for _ in 0..4096 {
            if !self.ucx.as_mut().is_some_and(|ucx| ucx.progress(1)) {
                break;
            }
            self.handle_events();
        }
        self.reap();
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
            && self.ucx.as_mut().is_none_or(ucx::Worker::arm)
    }
}
