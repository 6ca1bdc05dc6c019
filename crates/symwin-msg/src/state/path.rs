//! The one UCX endpoint to a peer's worker, which all connections to that worker share.
//!
//! UCX pairs the nth endpoint that A makes to B with the nth that B makes to A, and an endpoint
//! whose partner has been closed loses packets. So both sides must use the same n. Each `Hello`
//! states the sender's, and the higher one wins.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use symwin_hal::Error;

use super::request::{PendingRequest, Purpose};
use super::{Exposed, WorkerState};
use crate::process::ProcessWatch;
use crate::ucx;
use crate::wire::{Parsed, WorkerAddress};

/// The most endpoints that are made only to catch up with a peer's count.
const MOST_SKIPPED: u32 = 1024;

pub(super) struct Path {
    pub endpoint: ucx::Endpoint,
    pub number: u32,
    pub label: u32,
    /// Why it is about to be dropped.
    pub failure: Option<String>,
    pub watch: Option<Arc<ProcessWatch>>,
    /// The peer fell silent, so it may still come back and go on sending.
    pub silenced: bool,
    /// Regions of connections that ended badly, to which puts may still be on their way.
    pub pins: Vec<Arc<Exposed>>,
    pub silent_for: Duration,
    pub since_ping: Duration,
    pub unused_for: Duration,
}

/// A path that has been dropped, for a short time and then while it has requests in flight.
///
/// UCX ends them at once, except when the peer's shared-memory queue is full: then it waits for
/// room, which a dead or stopped peer never makes.
pub(super) struct DroppedPath {
    /// If it used shared memory.
    endpoint: Option<ucx::ClosedEndpoint>,
    label: u32,
    watch: Option<Arc<ProcessWatch>>,
    silenced: bool,
    age: Duration,
}

/// How long UCX is given to end the requests of a dropped path.
const DROPPED_PATH_TIME: Duration = Duration::from_millis(400);

impl WorkerState {
    pub(super) fn clear_dropped_paths(&mut self, elapsed: Duration) {
        let mut dropped_paths = std::mem::take(&mut self.dropped_paths);
        dropped_paths.retain_mut(|dropped| {
            dropped.age += elapsed;
            if dropped.age >= DROPPED_PATH_TIME {
                if let Some(pid) = dropped.watch.as_ref().and_then(|watch| watch.ended()) {
                    ucx::release_buffers_of(pid);
                    (dropped.watch, dropped.silenced) = (None, false);
                }
                // A closed endpoint reads no buffer. But it still takes in what a peer sends, so
                // only UCX can end a receive from a peer that may go on.
                let quiet = !dropped.silenced;
                self.give_up(dropped.label, |purpose| quiet || !purpose.writes_here());
                let receives =
                    |it: &PendingRequest| it.path == dropped.label && it.purpose.writes_here();
                if let (Some(endpoint), Some(ucx)) = (&dropped.endpoint, &mut self.ucx)
                    && self.requests.values().any(receives)
                {
                    // SAFETY: a request is here until its event has been taken.
                    unsafe { ucx.fail_requests(endpoint) };
                }
            }
            let awaited = |f: &PendingRequest| {
                f.path == dropped.label && !matches!(f.purpose, Purpose::Nothing)
            };
            dropped.age < DROPPED_PATH_TIME || self.requests.values().any(awaited)
        });
        self.dropped_paths.append(&mut dropped_paths);
    }

    pub(super) fn path_of(&self, conn: u32) -> Option<&Path> {
        self.paths.get(&self.conns.get(&conn)?.path?)
    }

    pub(super) fn path_is_used(&self, worker: u64) -> bool {
        self.conns.values().any(|conn| conn.path == Some(worker) && !conn.has_closed())
    }

    /// Puts a connection on the path to `peer`. `theirs` is the peer's number, if it has stated
    /// one.
    pub(super) fn join_path(
        &mut self,
        id: u32,
        peer: &WorkerAddress,
        theirs: Option<u32>,
    ) -> Parsed<()> {
        let worker = peer.worker;
        let sound = self.paths.get(&worker).filter(|path| path.failure.is_none());
        // The peer may be about to drop a path that no connection uses.
        let keep = sound.is_some_and(|path| match theirs {
            Some(theirs) => {
                theirs == path.number || theirs < path.number && self.path_is_used(worker)
            }
            None => self.path_is_used(worker),
        });
        if !keep {
            self.conns.entry(id).and_modify(|conn| conn.path = None);
            self.replace_path(peer, theirs.unwrap_or(0))?;
        }
        self.conns.entry(id).and_modify(|conn| conn.path = Some(worker));
        Ok(())
    }

    fn replace_path(&mut self, peer: &WorkerAddress, least: u32) -> Parsed<()> {
        let worker = peer.worker;
        for id in self.conns_where(|conn| conn.path == Some(worker) && conn.peer.is_none()) {
            self.end(id, Error::Aborted("the peer was connecting at the same time".into()));
        }
        self.drop_path(worker, "it has given up the connection");
        let label = self.new_label();
        let made = self.endpoints_made.entry(worker).or_default();
        let ucx = self.ucx.as_mut().ok_or("the worker is closed")?;
        if least > made.saturating_add(MOST_SKIPPED) {
            return Err(format!("it claims to have connected {least} times"));
        }
        let (number, endpoint) = loop {
            let number = std::mem::replace(made, made.saturating_add(1));
            let endpoint = ucx.connect(&peer.ucx, label);
            let endpoint =
                endpoint.map_err(|failure| format!("UCX finds no way there: {failure}"))?;
            if number >= least {
                break (number, endpoint);
            }
        };
        let [silent_for, since_ping, unused_for] = [Duration::ZERO; 3];
        let (failure, watch, silenced, pins) = Default::default();
        let path = Path {
            endpoint,
            number,
            label,
            failure,
            watch,
            silenced,
            pins,
            silent_for,
            since_ping,
            unused_for,
        };
        self.paths.insert(worker, path);
        Ok(())
    }

    /// Drops the path, and loses its connections, at the next progress.
    pub(super) fn fail_path(&mut self, worker: u64, why: impl Display) {
        if let Some(path) = self.paths.get_mut(&worker) {
            path.failure.get_or_insert_with(|| why.to_string());
            self.failing = true;
        }
    }

    pub(super) fn fail_path_of(&mut self, conn: u32, why: impl Display) {
        if let Some(worker) = self.conns.get(&conn).and_then(|conn| conn.path) {
            self.fail_path(worker, why);
        }
    }

    pub(super) fn broken(&mut self, label: u32, why: impl Display) {
        if let Some((&worker, _)) = self.paths.iter().find(|(_, path)| path.label == label) {
            self.fail_path(worker, why);
        }
    }

    /// Closes UCX's endpoint, which fails whatever is in flight.
    pub(super) fn drop_path(&mut self, worker: u64, why: impl Display) {
        let Some(Path { endpoint, mut pins, label, watch, silenced, .. }) =
            self.paths.remove(&worker)
        else {
            return;
        };
        let batches = self.drain_batches(label);
        // Offers are declined after this, so that their senders cannot take that for success.
        let endpoint = Some(endpoint).filter(ucx::Endpoint::uses_shared_memory);
        let (endpoint, age) = (endpoint.map(ucx::Endpoint::close), Duration::ZERO);
        self.dropped_paths.push(DroppedPath { endpoint, label, watch, silenced, age });
        for id in self.conns_where(|conn| conn.path == Some(worker)) {
            self.conns
                .entry(id)
                .and_modify(|conn| pins.extend(conn.pins.drain(..).map(|pin| pin.1)));
            self.end(id, self.loss(id, &why));
            self.tear_down(id);
        }
        batches.into_iter().for_each(|batch| self.end_batch(batch, false));
        self.waiters.drop_later(Box::new(pins));
    }
}
