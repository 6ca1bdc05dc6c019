//! Making links. The side that connects says `Hello` through UCX, and the other answers with its
//! own, so a link is open only when packets have passed both ways.

use std::net::SocketAddr;

use symwin_hal::{Error, Result};

use super::flight::{Body, Purpose};
use super::link::{Link, Peer, Route};
use super::{Engine, Topic};
use crate::ucx::Delivery;
use crate::wire::{Header, Hello, Kind, Parsed, WorkerAddress};

/// A counted reference to a link, to be given back with [`Engine::release`].
pub(crate) struct Held(pub u32);

impl Engine {
    pub fn poll_accept(&mut self, port: u32) -> Option<Result<Held>> {
        let Some(port) = self.ports.get_mut(&port) else {
            return Some(Err(Error::Closed("the listener is closed".into())));
        };
        let id = port.ready.pop_front()?;
        self.link(id).ok()?.port = None;
        Some(Ok(self.hold(id)))
    }

    /// Stops listening, and closes the links that were not accepted.
    pub fn close_port(&mut self, port: u32) {
        self.ports.remove(&port);
        self.sleepers.wake_all(port);
        for id in self.links_where(|link| link.port == Some(port)) {
            self.links.entry(id).and_modify(|link| link.port = None);
            self.close(id);
        }
    }

    pub(super) fn links_where(&self, wanted: impl Fn(&Link) -> bool) -> Vec<u32> {
        self.links.iter().filter(|(_, link)| wanted(link)).map(|(&id, _)| id).collect()
    }

    pub fn connect_worker(&mut self, address: &WorkerAddress) -> Result<Held> {
        self.running()?;
        let id = self.link_to_worker(address.worker);
        if !self.link(id)?.greeted {
            self.call(id, address);
        }
        Ok(self.hold(id))
    }

    /// The oldest link by address that has been open to that worker, if any is left.
    pub fn link_from(&mut self, address: &WorkerAddress) -> Option<Held> {
        let route = Route::Worker(address.worker);
        let links = self.links_where(|link| link.route == route && link.peer.is_some());
        links.into_iter().min().map(|id| self.hold(id))
    }

    /// The one link by address to that worker, made if there is none.
    fn link_to_worker(&mut self, worker: u64) -> u32 {
        let route = Route::Worker(worker);
        self.links_where(|link| link.route == route && link.ended.is_none()).pop().unwrap_or_else(
            || {
                let id = self.new_label();
                self.links.insert(id, Link::new(route));
                id
            },
        )
    }

    /// A listener has said who it is.
    pub(super) fn introduced(&mut self, id: u32, hello: &Hello) {
        self.links.entry(id).and_modify(|link| link.name_at_peer = hello.link);
        self.call(id, &hello.address);
    }

    fn call(&mut self, id: u32, address: &WorkerAddress) {
        match self.join_path(id, address, None) {
            Ok(()) => self.greet(id),
            Err(why) => self.lose(id, why),
        }
    }

    pub(super) fn hello(&self, link: u32, path: u32) -> Hello {
        Hello {
            link,
            path,
            limits: self.limits,
            process: self.process,
            address: self.address.clone(),
        }
    }

    fn greet(&mut self, id: u32) {
        let Some(number) = self.path_of(id).map(|path| path.number) else { return };
        if self.link(id).is_ok_and(|link| !std::mem::replace(&mut link.greeted, true)) {
            let body = Body::Owned(self.hello(id, number).encode());
            self.post(id, Header::new(Kind::Hello, 0), body, Delivery::Eager, Purpose::Nothing);
        }
    }

    /// The link of a `Hello` that came by our worker's address.
    pub(super) fn link_of_first_hello(&mut self, body: &[u8]) -> Option<u32> {
        self.running().ok()?;
        let hello =
            Hello::decode(body).inspect_err(|why| log!(self, warn, "refused a worker: {why}"));
        let worker = hello.ok()?.address.worker;
        let id = self.link_to_worker(worker);
        if self.link(id).ok()?.peer.is_some() {
            self.end(id, self.loss(id, "it has connected anew"));
            self.tear_down(id);
        }
        Some(self.link_to_worker(worker))
    }

    pub(super) fn met(&mut self, id: u32, hello: Hello) -> Parsed<()> {
        let Hello { link: name, path, limits, process, address } = hello;
        self.join_path(id, &address, Some(path))?;
        let (Some(link), Some(path)) =
            (self.links.get_mut(&id), self.paths.get_mut(&address.worker))
        else {
            return Ok(());
        };
        path.watch = path.watch.take().or_else(|| self.process.watch(process));
        (link.name_at_peer, link.peer) = (name, Some(Peer { worker: address.worker, limits }));
        log!(self, debug, "connected to {}", link.route);
        if let Some(label) = link.port
            && let Some(port) = self.ports.get_mut(&label)
        {
            port.ready.push_back(id);
            self.sleepers.wake(label, Topic::STATE);
        }
        self.greet(id);
        self.sleepers.wake(id, Topic::STATE);
        Ok(())
    }

    pub fn poll_connected(&mut self, id: u32) -> Option<Result<()>> {
        match self.link(id) {
            Ok(link) if link.peer.is_some() => Some(Ok(())),
            Ok(link) => link.ended.clone().map(Err),
            Err(error) => Some(Err(error)),
        }
    }

    pub fn hold(&mut self, id: u32) -> Held {
        self.links.entry(id).and_modify(|link| link.handles += 1);
        Held(id)
    }

    /// Says whether this closed the link.
    pub fn release(&mut self, &Held(id): &Held) -> bool {
        let Ok(link) = self.link(id) else { return false };
        link.handles -= 1;
        let last = link.handles == 0 && matches!(link.route, Route::Socket { .. });
        if last {
            self.close(id);
        }
        last
    }

    /// Ours and the peer's, for a link through a listener.
    pub fn socket_addresses(&self, id: u32) -> Option<(SocketAddr, SocketAddr)> {
        let Route::Socket { local, peer } = self.links.get(&id)?.route else { return None };
        Some((local, peer))
    }

    pub fn transports(&self, id: u32) -> Vec<String> {
        let mut transports = self.path_of(id).map_or(Vec::new(), |path| path.endpoint.transports());
        transports.sort();
        transports.dedup();
        transports
    }
}
