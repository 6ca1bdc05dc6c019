//! The owner of listeners and endpoints.

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;

use symwin_hal::{Error, Result};

use crate::device::Gpus;
use crate::matching::{ANY_CONN, Filter};
use crate::progress::SharedWorker;
use crate::state::{ConnectionRef, Topic, WorkerState};
use crate::wire::{Channel, Limits};
use crate::{
    BufferMut, Context, Endpoint, Envelope, Handler, Listener, Match, Message, Options, Region,
    WorkerAddress, exit, ucx,
};

/// Owns listeners and endpoints, and one thread that sleeps unless they need it.
///
/// Clones share it, and any thread or executor may use it. Its listeners, endpoints and messages
/// keep it alive; when the last of them all is dropped it closes in the background.
#[derive(Clone)]
pub struct Worker(Arc<Running>);

struct Running(Arc<SharedWorker>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.hand_over(WorkerState::stop);
    }
}

fn resolve(address: impl ToSocketAddrs) -> Result<Vec<SocketAddr>> {
    let unknown = |why| Error::InvalidArgument(format!("cannot resolve the address: {why}"));
    address.to_socket_addrs().map(Iterator::collect).map_err(unknown)
}

fn no_address<T>() -> Result<T> {
    Err(Error::InvalidArgument("the name resolves to no address".into()))
}

impl Worker {
    /// Starts a worker in a context of its own, with the default [`Options`].
    pub fn new() -> Result<Self> {
        Context::new(&Options::default())?.worker()
    }

    pub(crate) fn start(context: Arc<ucx::Context>, limits: Limits) -> Result<Self> {
        let guard = exit::UCX.enter()?;
        let ucx = ucx::Worker::new(context.clone())?;
        let events = ucx.descriptor()?;
        let gpus = Gpus::new(context.clone());
        let shared =
            Arc::new(SharedWorker::new(WorkerState::new(context, ucx, limits)?, events, gpus)?);
        exit::stop_at_exit(&shared)?;
        let served = shared.clone();
        let serve = move || {
            served.serve();
            drop(served);
            drop(guard);
        };
        let thread = std::thread::Builder::new().name("symwin-msg".into());
        thread.spawn(serve).map_err(|error| Error::os("starting a thread", error))?;
        Ok(Self(Arc::new(Running(shared))))
    }

    pub(crate) fn shared(&self) -> &Arc<SharedWorker> {
        &self.0.0
    }

    /// Listens on the first address that can be bound. Port 0 picks a free port.
    ///
    /// Connections are neither encrypted nor authenticated: leave loopback only for a network that
    /// you trust.
    pub fn listen(&self, address: impl ToSocketAddrs) -> Result<Listener> {
        let mut bound = no_address();
        for address in resolve(address)? {
            bound = bound.or_else(|_| self.shared().lock()?.listen(address));
        }
        bound.map(|(port, address)| Listener::new(self.clone(), port, address))
    }

    /// Connects to a listener, trying each address in turn. Resolving a host name blocks.
    ///
    /// A refusal is [`Error::PeerLost`], and no answer within `peer_timeout` [`Error::Timeout`].
    pub async fn connect(&self, address: impl ToSocketAddrs) -> Result<Endpoint> {
        let mut connected = no_address();
        for address in resolve(address)? {
            if connected.is_err() {
                connected = self.establish(|state| state.connect(address)).await;
            }
        }
        connected
    }

    /// What other workers pass to [`connect_worker`](Self::connect_worker).
    pub fn address(&self) -> Result<WorkerAddress> {
        Ok(self.shared().lock()?.address.clone())
    }

    /// Connects to a worker that needs no listener.
    ///
    /// Two workers have one such connection, whichever of them asks, or both. The other side finds
    /// it by this same call, or as the [`Message::endpoint`] of a [`claim`](Self::claim). It stays
    /// open until it is closed, even with no handle to it.
    pub async fn connect_worker(&self, address: &WorkerAddress) -> Result<Endpoint> {
        self.establish(|state| state.connect_worker(address)).await
    }

    async fn establish(
        &self,
        start: impl Fn(&mut WorkerState) -> Result<ConnectionRef>,
    ) -> Result<Endpoint> {
        // An attempt is aborted when the two workers change the UCX endpoint that they share.
        let mut attempts = 4;
        loop {
            let reference = start(&mut *self.shared().lock()?)?;
            let conn = reference.0;
            let endpoint = Endpoint::new(self.clone(), reference);
            attempts -= 1;
            match self.shared().until(conn, Topic::STATE, |e| e.poll_connected(conn)).await {
                Err(Error::Aborted(_)) if attempts > 0 => {}
                outcome => return outcome.map(|()| endpoint),
            }
        }
    }

    /// Waits for a tagged message from any endpoint. A lost peer does not end the wait.
    ///
    /// Cancel safe: no message is lost.
    pub async fn claim(&self, tags: impl Into<Match>) -> Result<Message> {
        let filter = Filter { conn: ANY_CONN, channel: Channel::Tagged, tags: tags.into() };
        Message::claim(self, filter).await
    }

    /// Describes the message that [`claim`](Self::claim) would take now, and leaves it there.
    pub fn probe(&self, tags: impl Into<Match>) -> Result<Option<Envelope>> {
        self.probe_with(Filter { conn: ANY_CONN, channel: Channel::Tagged, tags: tags.into() })
    }

    pub(crate) fn probe_with(&self, filter: Filter) -> Result<Option<Envelope>> {
        let mut state = self.shared().lock()?;
        state.progress();
        state.probe(filter)
    }

    /// Waits for an active message with this id from any endpoint.
    ///
    /// Cancel safe: no message is lost.
    pub async fn am_claim(&self, id: u64) -> Result<Message> {
        let filter = Filter { conn: ANY_CONN, channel: Channel::Active, tags: id.into() };
        Message::claim(self, filter).await
    }

    /// Calls `callback` with each active message that has this id, until the handler is dropped.
    ///
    /// The calls come in order, on a thread of the handler's own, so they may block. A message that
    /// the callback neither reads nor keeps is discarded. An id can have only one handler.
    pub fn on_am(
        &self,
        id: u64,
        callback: impl FnMut(Message) + Send + 'static,
    ) -> Result<Handler> {
        Handler::start(self.clone(), id, Box::new(callback))
    }

    /// Lets peers put into `buffer` and get from it, once they have its key.
    pub fn expose(&self, buffer: impl BufferMut) -> Result<Region> {
        Region::new(self.clone(), buffer)
    }

    /// Closes every listener and endpoint as their own `close` does, and then stops the thread.
    ///
    /// Once polled, it goes on even if it is cancelled.
    pub async fn close(&self) -> Result<()> {
        self.shared().hand_over(WorkerState::stop);
        let finished = |state: &mut WorkerState| state.has_finished().then_some(Ok(()));
        self.shared().until(ANY_CONN, Topic::STATE, finished).await
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let id = self.address().map_or(0, |address| address.worker);
        write!(f, "Worker({id:016x})")
    }
}
