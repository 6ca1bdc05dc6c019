//! Ending links, on purpose or not, and stopping the worker.
//!
//! The side that closes says `Goodbye` behind its last message. The other takes in whatever is
//! still in the sender's buffers, and only then answers `Goodbye`. So when the answer comes,
//! everything that was sent has arrived, whether or not it has been received.

use std::fmt::Display;

use symwin_hal::Error;

use super::link::Link;
use super::tick::LINGER;
use super::{Engine, Topic};
use crate::inbox::ANY_LINK;
use crate::wire::Kind;

impl Engine {
    pub fn close(&mut self, id: u32) {
        let Some(link) = self.links.get_mut(&id).filter(|link| !link.parting.asked_here) else {
            return;
        };
        link.parting.asked_here = true;
        link.stream = Default::default();
        let (error, has_put) = (link.closed_here(), link.has_put);
        let up = link.peer.is_some() && link.up;
        self.inbox.forget(id);
        self.end(id, error);
        if !up {
            return self.tear_down(id);
        }
        if has_put {
            self.flush_quietly(id, None);
        }
        self.advance_parting(id);
    }

    pub(super) fn heard_goodbye(&mut self, id: u32) {
        let Ok(link) = self.link(id) else { return };
        link.parting.heard = true;
        if link.parting.said {
            return self.tear_down(id);
        }
        let error = Error::Closed(format!("{} has closed the connection", link.route));
        let (reading, has_put) = (!link.parting.asked_here, link.has_put);
        self.end(id, error);
        self.fail_sends(id);
        // No `Goodbye` may leave until every letter has been seen to.
        self.links.entry(id).and_modify(|link| link.busy += 1);
        if reading {
            self.letters_where(|letter| letter.link == id)
                .into_iter()
                .for_each(|l| self.take_in(l));
        }
        if has_put {
            self.flush_quietly(id, None);
        }
        self.links.entry(id).and_modify(|link| link.busy -= 1);
        self.advance_parting(id);
    }

    /// Says `Goodbye` if it is due and nothing is in its way.
    pub(super) fn advance_parting(&mut self, id: u32) {
        let Ok(link) = self.link(id) else { return };
        if (link.parting.asked_here || link.parting.heard) && !link.parting.said && link.busy == 0 {
            (link.parting.said, link.waited) = (true, Default::default());
            self.tell(id, Kind::Goodbye, 0);
            self.sleepers.wake(id, Topic::STATE);
        }
    }

    /// Whether a close has nothing left to wait for.
    pub fn has_parted(&self, id: u32) -> bool {
        self.links.get(&id).is_none_or(Link::has_parted)
    }

    /// Why the link takes no more sends, if it does not.
    pub fn ending(&mut self, id: u32) -> Option<Error> {
        self.link(id).map_or_else(Some, |link| link.ended.clone())
    }

    pub fn on_close(&mut self, id: u32, callback: Box<dyn FnOnce(Error) + Send>) {
        if let Some(error) = self.ending(id) {
            self.sleepers.call_later(|| callback(error));
        } else if let Ok(link) = self.link(id) {
            link.on_close.push(callback);
        }
    }

    pub(super) fn loss(&self, id: u32, why: impl Display) -> Error {
        let message = match self.links.get(&id) {
            Some(link) if link.peer.is_some() => format!("lost {}: {why}", link.route),
            Some(link) => format!("cannot connect to {}: {why}", link.route),
            None => why.to_string(),
        };
        Error::peer_lost(Vec::new(), message)
    }

    /// Fails the link at the next progress.
    pub(super) fn lose(&mut self, id: u32, why: impl Display) {
        self.doom(id, self.loss(id, why));
    }

    pub(super) fn doom(&mut self, id: u32, error: Error) {
        self.doomed.push((id, error));
        self.failing = true;
    }

    /// Ends a link without a `Goodbye`. Its path goes too if that harms no other link, or if only
    /// that can tell the peer.
    pub(super) fn break_off(&mut self, id: u32, error: Error) {
        let Some(link) = self.links.get(&id).filter(|link| link.up) else { return };
        let (path, has_socket) = (link.path, link.socket.is_some());
        self.end(id, error);
        self.fail_sends(id);
        self.tear_down(id);
        if let Some(worker) = path.filter(|&worker| !has_socket || !self.path_is_used(worker)) {
            self.drop_path(worker, "another connection to it failed");
        }
    }

    /// Fails the paths and links that were found to be failing.
    pub(super) fn reap(&mut self) {
        self.failing = false;
        let failed = self.paths.iter().filter_map(|(&w, path)| Some((w, path.failure.clone()?)));
        failed
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|(worker, why)| self.drop_path(worker, why));
        std::mem::take(&mut self.doomed)
            .into_iter()
            .for_each(|(id, error)| self.break_off(id, error));
    }

    /// Refuses new work on the link. The first reason given stands.
    pub(super) fn end(&mut self, id: u32, error: Error) {
        self.sleepers.wake_all(id);
        let Some(link) = self.links.get_mut(&id).filter(|link| link.ended.is_none()) else {
            return;
        };
        match error {
            Error::Closed(_) => log!(self, debug, "{error}"),
            _ => log!(self, info, "{error}"),
        }
        for callback in link.on_close.drain(..) {
            let error = error.clone();
            self.sleepers.call_later(|| callback(error));
        }
        link.ended = Some(error);
    }

    /// Takes a link that has ended off its path, and declines what the peer still offers on it.
    pub(super) fn tear_down(&mut self, id: u32) {
        let Some(link) = self.links.get_mut(&id) else { return };
        (link.up, link.socket) = (false, None);
        let mut pins: Vec<_> = link.pins.drain(..).map(|(_, region)| region).collect();
        if let Some(path) = link.path.take().and_then(|worker| self.paths.get_mut(&worker))
            && !link.parting.heard
        {
            path.pins.append(&mut pins);
        }
        let (early, assembling) = (std::mem::take(&mut link.early), link.assembling.take());
        link.long = None;
        let reading = !link.parting.asked_here;
        self.cancel_queued_fetches(id);
        early.into_values().for_each(|(_, payload)| self.discard_payload(payload));
        assembling.into_iter().for_each(|letter| self.discard_parts(letter.parts));
        for letter in self.letters_where(|letter| letter.link == id) {
            self.cut_off(letter, reading);
        }
        self.sleepers.drop_later(Box::new(pins));
        self.sleepers.wake_all(id);
    }

    /// Closes every port and link. The worker stops when they have closed.
    pub fn stop(&mut self) {
        self.stopping.get_or_insert_default();
        self.sleepers.wake_all(ANY_LINK);
        self.ports.keys().copied().collect::<Vec<_>>().into_iter().for_each(|p| self.close_port(p));
        self.links_where(|_| true).into_iter().for_each(|id| self.close(id));
    }

    /// Stops without waiting for the peers any longer.
    pub fn stop_now(&mut self) {
        self.stop();
        for worker in self.paths.keys().copied().collect::<Vec<_>>() {
            self.drop_path(worker, "the worker is closed");
        }
    }

    /// Destroys UCX's worker if its time has come, and says whether it is gone.
    pub fn try_finish(&mut self) -> bool {
        let Some(waited) = self.stopping else { return false };
        if !self.links.keys().all(|&id| self.has_parted(id)) {
            return false;
        }
        self.stop_now();
        if self.progress() || !self.flights.is_empty() && waited < LINGER {
            return false;
        }
        self.attachments.clear();
        if let Some(ucx) = self.ucx.take().filter(|_| !self.flights.is_empty()) {
            // Destroying it would print a warning for each request. Undriven, it does nothing.
            std::mem::forget(ucx);
        }
        for (_, flight) in std::mem::take(&mut self.flights) {
            self.landed(flight.link, flight.purpose, false);
        }
        let regions = (std::mem::take(&mut self.regions), std::mem::take(&mut self.stranded));
        self.sleepers.drop_later(Box::new(regions));
        self.sleepers.wake_all(ANY_LINK);
        true
    }

    pub fn has_finished(&self) -> bool {
        self.ucx.is_none()
    }
}
