//! What is done by the clock: pings, timeouts, and forgetting what has ended.

use std::time::Duration;

use rustc_hash::FxHashMap;
use symwin_hal::Error;

use super::Engine;
use crate::wire::Kind;

/// How often peers are checked on, unless a short timeout needs more.
const TICK: Duration = Duration::from_millis(250);
/// How long something that has ended is kept for its last packets to leave.
pub(super) const LINGER: Duration = Duration::from_millis(500);

/// What the links of one path have in common.
#[derive(Default)]
struct Activity {
    heard: bool,
    /// An open link, and the peer's timeout.
    open: Option<(u32, Duration)>,
}

impl Engine {
    /// How long until [`tick`](Self::tick) should be called again.
    pub fn tick_interval(&self) -> Duration {
        let timeouts = self.links.values().filter_map(|link| Some(link.peer?.limits.peer_timeout));
        timeouts.chain([self.limits.peer_timeout]).map(|t| t / 10).fold(TICK, Duration::min)
    }

    /// Is called `elapsed` after the last time.
    pub fn tick(&mut self, elapsed: Duration) {
        let interval = self.tick_interval();
        // Time for which this process was itself stopped is not held against its peers.
        let elapsed = elapsed.min(2 * interval);
        // The verdict must come before the timeout has passed, and the next tick would be late.
        let patience = self.limits.peer_timeout - interval;

        let mut activity = FxHashMap::<u64, Activity>::default();
        for (&id, link) in &mut self.links {
            let Some(worker) = link.path else { continue };
            let of_path = activity.entry(worker).or_default();
            of_path.heard |= std::mem::take(&mut link.heard);
            let open = link.peer.filter(|_| !link.has_parted());
            of_path.open = of_path.open.or(open.map(|peer| (id, peer.limits.peer_timeout)));
        }
        for worker in self.paths.keys().copied().collect::<Vec<_>>() {
            self.check_on_path(worker, activity.remove(&worker), elapsed, patience);
        }
        for id in self.links_where(|link| link.up && (link.peer.is_none() || link.has_parted())) {
            self.check_on_link(id, elapsed, patience);
        }
        self.ports
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|p| self.accept_clients(p));
        // A worker that is always busy never rests.
        self.take_in_small_offers();
        self.clear_wrecks(elapsed);
        self.forget_links();
        if self.links.values().all(|link| !link.up) {
            self.stopping = self.stopping.map(|waited| waited + elapsed);
        }
    }

    fn check_on_path(
        &mut self,
        worker: u64,
        activity: Option<Activity>,
        elapsed: Duration,
        patience: Duration,
    ) {
        let Some(path) = self.paths.get_mut(&worker) else { return };
        path.unused_for =
            if activity.is_some() { Duration::ZERO } else { path.unused_for + elapsed };
        if path.unused_for >= 2 * LINGER {
            return self.drop_path(worker, "it is not used");
        }
        if let Some(pid) = path.watch.as_ref().and_then(|watch| watch.ended()) {
            return self.fail_path(worker, format_args!("its process {pid} has ended"));
        }
        let Some(Activity { heard, open: Some((link, their_timeout)) }) = activity else { return };
        path.silent_for = if heard { elapsed } else { path.silent_for + elapsed };
        path.since_ping += elapsed;
        if path.silent_for >= patience {
            path.silenced = true;
            self.stranded.append(&mut path.pins);
            for link in self.links.values_mut().filter(|link| link.path == Some(worker)) {
                self.stranded.extend(link.pins.drain(..).map(|(_, region)| region));
            }
            let timeout = self.limits.peer_timeout;
            self.fail_path(
                worker,
                format_args!("it was silent for the peer_timeout of {timeout:?}"),
            );
        } else if path.since_ping >= their_timeout / 5 {
            path.since_ping = Duration::ZERO;
            self.tell(link, Kind::Ping, 0);
        }
    }

    /// Limits the time for which a link is connecting or lingering.
    fn check_on_link(&mut self, id: u32, elapsed: Duration, patience: Duration) {
        let Some(link) = self.links.get_mut(&id) else { return };
        link.waited += elapsed;
        if link.peer.is_none() && link.waited >= patience {
            let (route, timeout) = (link.route, self.limits.peer_timeout);
            let message = format!("cannot connect to {route}: no answer in {timeout:?}");
            self.doom(id, Error::timeout(Vec::new(), message));
        } else if link.peer.is_some() && link.waited >= LINGER {
            self.tear_down(id);
        }
    }

    fn forget_links(&mut self) {
        let inbox = &mut self.inbox;
        self.links.retain(|&id, link| {
            let unaccepted = link.port.is_some() && link.peer.is_some();
            let needed = link.up || link.handles > 0 || unaccepted || inbox.has_unread(id);
            if !needed {
                inbox.forget(id);
            }
            needed
        });
    }
}
