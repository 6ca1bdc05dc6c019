//! A thread of each rank that keeps in touch with the other hosts, whatever its program is doing.
//!
//! Every rank reports to the *hub*: the lowest rank that has not gone. The hub tells each what the
//! others have said, and who has hung up or fallen silent. When it goes, the next takes over.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

use super::hub::{Answer, Decision, Facts, Fate, LastCall, News, Report};
use super::link::{Door, Link, Secret, await_any};
use super::world::{GRACE, World};
use crate::job::Job;
use crate::{Error, Result, UniqueId};

const HEARTBEAT: Duration = Duration::from_millis(100);

/// Dropping it tells the others that this rank has left.
pub(crate) struct Relay {
    job: Arc<Job>,
    world: Arc<World>,
    thread: Option<JoinHandle<()>>,
}

/// A relay's listener, whose address the other ranks need before it can start.
pub(crate) struct Station(Door, Secret);

impl Station {
    pub fn address(&self) -> Result<SocketAddr> {
        self.0.address()
    }
}

impl Relay {
    pub fn station(address: IpAddr, secret: Secret) -> Result<Station> {
        Ok(Station(Door::open((address, 0).into(), secret)?, secret))
    }

    /// `stations` has every rank's.
    pub fn start(
        job: &Arc<Job>,
        world: &Arc<World>,
        Station(door, secret): Station,
        stations: Vec<SocketAddr>,
    ) -> Result<Self> {
        let (spoke, hub) = (None, None);
        let thread =
            Thread { job: job.clone(), world: world.clone(), door, secret, stations, spoke, hub };
        let thread = std::thread::Builder::new().name("symwin-relay".into()).spawn(|| thread.run());
        let thread = Some(thread.map_err(|error| Error::os("starting a thread", error))?);
        Ok(Self { job: job.clone(), world: world.clone(), thread })
    }

    /// Leaves, and waits until the others have been told.
    pub fn join(mut self) {
        let thread = self.thread.take().filter(|_| !self.job.origin.forked());
        drop(self);
        let _ = thread.map(JoinHandle::join);
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        if self.job.origin.forked() {
            return std::mem::forget(self.thread.take());
        }
        self.world.leave(self.job.board.closed().contains(self.job.rank));
    }
}

struct Thread {
    job: Arc<Job>,
    world: Arc<World>,
    door: Door,
    secret: Secret,
    stations: Vec<SocketAddr>,
    spoke: Option<Spoke>,
    hub: Option<Hub>,
}

/// The way to the hub, which this rank's own reports take too if it is the hub.
struct Spoke {
    hub: usize,
    link: Link,
    /// The last report, when it went, and the facts that the hub is known to have.
    sent: (Report, Instant),
    shared: Facts,
}

struct Hub {
    facts: Facts,
    links: BTreeMap<usize, Link>,
    last_calls: Vec<LastCall>,
    answers: Vec<Option<Answer>>,
    asks: Vec<u64>,
    /// When this rank began to take itself for the hub, and its calls to those who have not come.
    since: Option<Instant>,
    probes: BTreeMap<usize, Link>,
}

impl Thread {
    fn run(mut self) {
        let mut left: Option<Instant> = None;
        loop {
            let _ = rustix::io::read(&self.world.bell, &mut [0; 8]);
            self.serve();
            self.keep_in_touch();
            let (rank, has_left) =
                (self.world.rank, self.world.state().facts.has_gone(self.world.rank));
            // The hub's echo says that all have been told.
            let is_known = self.spoke.as_ref().is_none_or(|spoke| spoke.shared.has_gone(rank));
            if has_left && (is_known || left.get_or_insert_with(Instant::now).elapsed() >= GRACE) {
                return;
            }
            let hub = self.hub.iter().flat_map(|hub| hub.links.values());
            let links = hub.chain(self.spoke.as_ref().map(|spoke| &spoke.link)).map(Link::interest);
            let bell = PollFd::new(&self.world.bell, PollFlags::IN);
            await_any(links.chain(self.door.interests()).chain([bell]), HEARTBEAT / 2);
        }
    }

    /// The spoke's part: hears the news, and reports.
    fn keep_in_touch(&mut self) {
        let (job, world) = (&*self.job, &*self.world);
        let mut state = world.state();
        let dead = job.named(crate::blame::Ranks(job.dead().0 & !job.board.left().0));
        dead.into_iter().for_each(|rank| _ = state.facts.befall(rank, Fate::Dead));
        if let Some(spoke) = &mut self.spoke {
            let fate = loop {
                match spoke.link.receive::<News>() {
                    Ok(Some(News { facts, last_calls })) => {
                        for facts in facts.into_iter() {
                            spoke.shared.merge(facts.clone(), world.size);
                            state.facts.merge(facts, world.size);
                        }
                        last_calls.into_iter().for_each(|calls| state.last_calls = calls);
                    }
                    Ok(None) => {
                        break (spoke.link.heard.elapsed() >= world.host_timeout)
                            .then_some(Fate::Silent);
                    }
                    Err(error) => break Some(fate_of(&error)),
                }
            };
            // A hub that is this very thread can only have stood still with it.
            fate.filter(|_| spoke.hub != world.rank)
                .map(|fate| state.facts.befall(spoke.hub, fate));
            self.spoke.take_if(|spoke| {
                fate.is_some() || (spoke.hub != world.rank && state.facts.has_gone(spoke.hub))
            });
        }
        if let Some(Fate::Dead | Fate::Silent) = state.facts.fates.get(&world.rank) {
            job.fail(Error::Aborted(
                "this rank is cut off from the others, which have given it up".into(),
            ));
        }
        match &state.facts.fault {
            Some(fault) if !job.board.has_fault() => job.board.post_fault(job.rank, fault),
            None if job.board.has_fault() => state.facts.fault = Some(job.board.fault()),
            _ => {}
        }
        while self.spoke.is_none() {
            let Some(hub) = (0..world.size).find(|&rank| !state.facts.has_gone(rank)) else {
                break;
            };
            match Link::dial(self.stations[hub], self.secret) {
                Ok(link) => {
                    let sent = (Report { rank: world.size, ..Report::default() }, Instant::now());
                    self.spoke = Some(Spoke { hub, link, sent, shared: Facts::default() });
                }
                // If that is this rank, its own address has gone.
                Err(error) if hub != world.rank || fate_of(&error) == Fate::Silent => {
                    _ = state.facts.befall(hub, fate_of(&error))
                }
                Err(_) => break,
            }
        }
        if let Some(spoke) = &mut self.spoke {
            let has_news = spoke.shared.clone().merge(state.facts.clone(), world.size);
            let report =
                Report { facts: has_news.then(|| state.facts.clone()), ..state.report.clone() };
            let is_same =
                Report { last_call: spoke.sent.0.last_call, ..report.clone() } == spoke.sent.0;
            if !is_same || spoke.sent.1.elapsed() >= HEARTBEAT {
                spoke.link.send(&report);
                spoke.sent = (report, Instant::now());
            }
        }
        let super::world::State { facts, learnt, .. } = &mut *state;
        facts.fates.keys().for_each(|&rank| _ = learnt.entry(rank).or_insert_with(Instant::now));
        world.changed.notify_all();
    }

    /// The hub's part, for whoever calls. A caller may know before this rank that the old hub has gone.
    fn serve(&mut self) {
        let (size, me) = (self.world.size, self.world.rank);
        let mut callers = self.door.admit::<Report>();
        callers.retain(|(_, report)| report.rank < size);
        if self.hub.is_none() && callers.is_empty() {
            return;
        }
        let hub = self.hub.get_or_insert_with(|| Hub::new(size));
        let mut changed = false;
        for (mut link, report) in callers {
            link.send(&News { facts: Some(hub.facts.clone()), last_calls: None });
            let rank = report.rank;
            hub.links.insert(rank, link);
            changed |= hub.take(rank, report);
        }
        changed |= hub.hear_all(self.world.host_timeout);
        if self.spoke.as_ref().is_some_and(|spoke| spoke.hub == me) {
            changed |= hub.look_for_absentees(&self.stations, self.secret, self.world.host_timeout);
            if let Some((attempt, survivors, completed)) = hub.facts.call_roll(&hub.answers) {
                let id = UniqueId::serve(self.stations[me].ip()).map(|id| id.as_bytes().to_vec());
                hub.facts.decision = Some(Decision { attempt, survivors, completed, id, hub: me });
                changed = true;
            }
        }
        if changed {
            let frame = Link::encode(&News { facts: Some(hub.facts.clone()), last_calls: None });
            hub.links.values_mut().for_each(|link| link.send_encoded(&frame));
        }
    }
}

/// Only a host that is up can refuse or close a connection.
fn fate_of(error: &std::io::Error) -> Fate {
    use ErrorKind::{AddrNotAvailable, HostUnreachable, NetworkDown, NetworkUnreachable, TimedOut};
    let is_cut_off = matches!(
        error.kind(),
        AddrNotAvailable | HostUnreachable | NetworkDown | NetworkUnreachable | TimedOut
    );
    if is_cut_off { Fate::Silent } else { Fate::Dead }
}

impl Hub {
    fn new(size: usize) -> Self {
        let (facts, links, since, probes) = Default::default();
        let (last_calls, answers, asks) = (vec![None; size], vec![None; size], vec![0; size]);
        Self { facts, links, last_calls, answers, asks, since, probes }
    }

    /// Answers a report, and tells whether it has changed the facts. So do the next two.
    fn take(&mut self, rank: usize, report: Report) -> bool {
        (self.last_calls[rank], self.answers[rank]) = (report.last_call, report.answer);
        let asks = std::mem::replace(&mut self.asks[rank], report.asks) != report.asks;
        let last_calls = asks.then(|| (report.asks, self.last_calls.clone()));
        self.links.entry(rank).and_modify(|link| link.send(&News { facts: None, last_calls }));
        report.facts.is_some_and(|facts| self.facts.merge(facts, self.asks.len()))
    }

    fn hear_all(&mut self, timeout: Duration) -> bool {
        let ready = await_any(self.links.values().map(Link::interest), Duration::ZERO);
        let ranks: Vec<_> = self.links.keys().copied().zip(ready).collect();
        let mut changed = false;
        for (rank, is_ready) in ranks {
            while let Some(link) = self.links.get_mut(&rank) {
                match if is_ready { link.receive() } else { Ok(None) } {
                    Ok(Some(report)) => changed |= self.take(rank, report),
                    Ok(None) => {
                        changed |= link.heard.elapsed() >= timeout
                            && self.facts.befall(rank, Fate::Silent);
                        break;
                    }
                    Err(error) => {
                        self.links.remove(&rank);
                        changed |= self.facts.befall(rank, fate_of(&error));
                    }
                }
            }
        }
        changed
    }

    /// A rank that died while there was no hub never calls. A call to it tells at once.
    fn look_for_absentees(
        &mut self,
        stations: &[SocketAddr],
        secret: Secret,
        timeout: Duration,
    ) -> bool {
        let (waited, mut changed) = (self.since.get_or_insert_with(Instant::now).elapsed(), false);
        for (rank, &station) in stations.iter().enumerate() {
            let probe = self.probes.remove(&rank);
            if self.links.contains_key(&rank) || self.facts.has_gone(rank) || waited < HEARTBEAT {
                continue;
            }
            let probe = probe.filter(|probe| !probe.is_open() || probe.heard.elapsed() < HEARTBEAT);
            let probe = probe.map_or_else(|| Link::dial(station, secret), Ok);
            match probe.and_then(|mut probe| probe.receive::<News>().map(|_| probe)) {
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                    changed |= self.facts.befall(rank, Fate::Dead)
                }
                // It may be waiting as long for the old hub as this rank did.
                _ if waited >= timeout + GRACE => changed |= self.facts.befall(rank, Fate::Silent),
                probe => self.probes.extend(probe.ok().map(|probe| (rank, probe))),
            }
        }
        changed
    }
}
