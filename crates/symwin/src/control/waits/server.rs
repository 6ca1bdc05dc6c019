//! The thread that answers queries, whatever the program's own threads are doing.
//!
//! It listens on an abstract Unix socket, for this user alone. Callers from other hosts come to the
//! port that a communicator's heartbeat has anyway, so no port is opened for this.

use std::os::fd::OwnedFd;
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd};
use symwin_hal::fork::Origin;

use super::query::{Inquiry, NO_SECRET, ProcessAddress, Query};
use super::registry::Registry;
use super::report::Answer;
use crate::base::{Error, Result, spawn};
use crate::control::deadline::TICK;
use crate::control::tcp::{Acceptor, Connection, await_any};

/// How often the ranks' last calls are looked at.
const SAMPLING_PERIOD: Duration = Duration::from_millis(250);
/// How long a caller is kept that does not hang up.
const CALLER_TIME: Duration = Duration::from_secs(10);

type Call = (Connection, Query);

/// Dropping it ends the thread.
pub(super) struct Server {
    running: Option<(Sender<Call>, JoinHandle<()>)>,
    shared: Arc<Shared>,
    origin: Origin,
}

struct Shared {
    registry: OnceLock<Weak<Registry>>,
    wakeup: OwnedFd,
}

struct Caller {
    connection: Connection,
    since: Instant,
    /// Its query, on the way to a process that it cannot reach itself.
    forwarded: Option<Inquiry>,
}

impl Server {
    pub fn open(address: ProcessAddress) -> Result<Self> {
        let acceptor = Acceptor::open(address.socket(), NO_SECRET)?;
        let wakeup = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let wakeup = wakeup.map_err(|error| Error::os("eventfd", error))?;
        let (shared, (sender, receiver)) =
            (Arc::new(Shared { registry: OnceLock::new(), wakeup }), channel());
        let own = shared.clone();
        let thread = spawn("status", move || own.run(acceptor, &receiver))?;
        Ok(Self { running: Some((sender, thread)), shared, origin: Origin::here() })
    }

    pub fn serve(&self, registry: Weak<Registry>) {
        self.shared.registry.get_or_init(|| registry);
    }

    pub fn hand_over(&self, connection: Connection, query: Query) {
        if let Some((sender, _)) = &self.running {
            let _ = sender.send((connection, query));
            self.shared.wake();
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let Some((sender, thread)) = self.running.take() else { return };
        if self.origin.forked() {
            // The thread does not exist here, and may have held the channel's lock at the fork.
            return std::mem::forget((sender, thread));
        }
        drop(sender);
        self.shared.wake();
        if thread.thread().id() != std::thread::current().id() {
            let _ = thread.join();
        }
    }
}

impl Shared {
    fn wake(&self) {
        let _ = rustix::io::write(&self.wakeup, &1u64.to_ne_bytes());
    }

    fn run(&self, mut acceptor: Acceptor, handed: &Receiver<Call>) {
        let mut callers = Vec::<Caller>::new();
        loop {
            let waiting = callers.iter().map(|caller| caller.connection.interest());
            let forwarded =
                callers.iter().filter_map(|caller| caller.forwarded.as_ref()?.interest());
            let wakeup = PollFd::new(&self.wakeup, PollFlags::IN);
            let pause = if callers.is_empty() { SAMPLING_PERIOD } else { TICK };
            await_any(waiting.chain(forwarded).chain(acceptor.interests()).chain([wakeup]), pause);
            let _ = rustix::io::read(&self.wakeup, &mut [0; 8]);
            let mut queries = acceptor.admit::<Query>();
            loop {
                match handed.try_recv() {
                    Ok(query) => queries.push(query),
                    Err(TryRecvError::Empty) => break,
                    Err(TryRecvError::Disconnected) => return,
                }
            }
            if let Some(registry) = self.registry.get().and_then(Weak::upgrade) {
                registry.note_calls();
                let now = Instant::now();
                callers.extend(queries.into_iter().map(|query| Caller::new(&registry, query, now)));
            }
            callers.retain_mut(Caller::advance);
        }
    }
}

impl Caller {
    fn new(registry: &Registry, (mut connection, query): Call, since: Instant) -> Self {
        let forwarded = if query.route.is_empty() {
            connection.send(&Answer::Report(registry.report(
                query.knows.as_deref(),
                query.logs,
                since,
            )));
            None
        } else {
            Some(Inquiry::begin(Some(registry), query))
        };
        Self { connection, since, forwarded }
    }

    /// Tells whether it is still there. It hangs up once it has its answer.
    fn advance(&mut self) -> bool {
        if let Some(answer) = self.forwarded.as_mut().and_then(Inquiry::poll) {
            self.connection.send(&answer);
            self.forwarded = None;
        }
        self.connection.receive::<()>().is_ok() && self.since.elapsed() < CALLER_TIME
    }
}
