//! A thread of each rank that keeps in touch with the other hosts, whatever its program is doing.
//!
//! Every rank reports to the *hub*: the lowest rank that has not gone. The hub tells each what the
//! others have said, and who has hung up or fallen silent. When it goes, the next takes over.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

use super::hub::{Decision, Facts, Fate, News, Report};
use super::link::{Door, Link, Secret, await_any};
use super::switchboard::{Switchboard, fate_of};
use super::world::{GRACE, State, World};
use crate::job::Job;
use crate::{Error, Result, UniqueId};

/// The shortest. In a large job it is longer, so that the hub gets a thousand reports a second.
pub(super) const HEARTBEAT: Duration = Duration::from_millis(100);
/// How many ranks are called beside a new hub, for each that has fallen silent.
const SCOUTS: usize = 8;
/// How long a rank that has dropped its communicator tries to say so, lest it be taken for dead.
const FAREWELL: Duration = Duration::from_secs(3);
/// How often a hub is called again that hangs up before it has answered.
const REDIALS: usize = 100;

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
    hub: Option<Switchboard>,
}

/// The way to the hub, which this rank's own reports take too if it is the hub.
struct Spoke {
    hub: usize,
    link: Link,
    /// The last report, when it went, and the facts that the hub is known to have.
    sent: Option<(Report, Instant)>,
    shared: Facts,
    has_answered: bool,
    /// Until then, calls to those who are next in line. A lost host has many of them, and they
    /// would otherwise cost a timeout each.
    scouts: Vec<(usize, Link)>,
    redials: usize,
}

impl Thread {
    fn run(mut self) {
        let (rank, size, mut left) = (self.world.rank, self.world.size, None::<Instant>);
        loop {
            let _ = rustix::io::read(&self.world.bell, &mut [0; 8]);
            self.serve();
            let has_lost_hub = self.keep_in_touch();
            let fate = self.world.state().facts.fates.get(&rank).copied();
            // The hub's echo says that it knows, and it stays until all have called. After a close
            // they know anyway.
            let is_known = self.spoke.as_ref().is_none_or(|spoke| spoke.shared.has_gone(rank));
            let (is_over, patience) = match fate {
                Some(Fate::Left) => (is_known && !self.awaits_callers(), FAREWELL),
                _ => (is_known || has_lost_hub, GRACE),
            };
            if fate.is_some_and(|fate| fate != Fate::Shrinking)
                && (is_over || left.get_or_insert_with(Instant::now).elapsed() >= patience)
            {
                return;
            }
            // A round costs the hub time for every rank, so it lets their reports gather.
            if self.hub.is_some() {
                std::thread::sleep(Duration::from_micros(10) * size as u32);
            }
            let hub = self.hub.iter().flat_map(|hub| hub.links.values());
            let links = hub.chain(self.spoke.as_ref().map(|spoke| &spoke.link)).map(Link::interest);
            let bell = PollFd::new(&self.world.bell, PollFlags::IN);
            await_any(links.chain(self.door.interests()).chain([bell]), self.heartbeat() / 2);
        }
    }

    /// Whether this is the hub, and a rank that has not gone has yet to call it.
    fn awaits_callers(&self) -> bool {
        let is_hub = self.spoke.as_ref().is_some_and(|spoke| spoke.hub == self.world.rank);
        self.hub
            .as_ref()
            .filter(|_| is_hub)
            .is_some_and(|hub| (0..self.world.size).any(|rank| hub.awaits(rank)))
    }

    fn heartbeat(&self) -> Duration {
        let World { size, host_timeout, .. } = *self.world;
        Duration::from_millis(size as u64).min(host_timeout / 10).max(HEARTBEAT)
    }

    /// The spoke's part: hears the news, and reports. Tells whether the hub has gone.
    fn keep_in_touch(&mut self) -> bool {
        let (job, world, heartbeat) = (self.job.clone(), self.world.clone(), self.heartbeat());
        let mut state = world.state();
        let dead = job.named(crate::blame::Ranks(job.dead().0 & !job.board.left().0));
        dead.into_iter().for_each(|rank| _ = state.facts.befall(rank, Fate::Dead));
        let has_lost_hub = self.listen(&mut state);
        if state.facts.fates.get(&world.rank).is_some_and(|fate| fate.is_death()) {
            job.fail(Error::Aborted(
                "this rank is cut off from the others, which have given it up".into(),
            ));
        }
        match &state.facts.fault {
            Some(fault) if !job.board.has_fault() => job.board.post_fault(job.rank, fault),
            None if job.board.has_fault() => state.facts.fault = Some(job.board.fault()),
            _ => {}
        }
        self.find_hub(&mut state.facts);
        if let Some(spoke) = &mut self.spoke {
            let mut report =
                Report { facts: state.facts.beyond(&spoke.shared), ..state.report.clone() };
            report.awaited.extend(job.named(job.board.awaited(job.rank)));
            let is_due = spoke.sent.as_ref().is_none_or(|(last, when)| {
                let is_same = (&last.facts, &last.answer, last.asks)
                    == (&report.facts, &report.answer, report.asks);
                !is_same || when.elapsed() >= heartbeat
            });
            if is_due {
                spoke.link.send(&report);
                spoke.sent = Some((report, Instant::now()));
            }
        }
        let State { facts, learnt, .. } = &mut *state;
        facts.fates.keys().for_each(|&rank| _ = learnt.entry(rank).or_insert_with(Instant::now));
        world.changed.notify_all();
        has_lost_hub
    }

    /// Takes in the news, and tells whether the hub has gone.
    fn listen(&mut self, state: &mut State) -> bool {
        let (Some(spoke), world) = (&mut self.spoke, &*self.world) else { return false };
        let is_overdue = |link: &Link| link.heard.elapsed() >= world.host_timeout;
        let fate = loop {
            match spoke.link.receive::<News>() {
                Ok(Some(News { facts, survey })) => {
                    if let Some(facts) = facts {
                        spoke.shared.merge(facts.clone(), world.size);
                        state.facts.merge(facts, world.size);
                    }
                    survey.into_iter().for_each(|survey| state.survey = survey);
                    (spoke.has_answered, spoke.scouts) = (true, Vec::new());
                    state.is_in_touch = true;
                }
                Ok(None) => break is_overdue(&spoke.link).then_some(Fate::Silent),
                // A door hangs up on its oldest caller when it has too many.
                Err(error)
                    if !spoke.has_answered && spoke.redials < REDIALS && is_hang_up(&error) =>
                {
                    match Link::dial(self.stations[spoke.hub], self.secret) {
                        Ok(link) => (spoke.link, spoke.sent) = (link, None),
                        Err(error) => break Some(fate_of(&error)),
                    }
                    spoke.redials += 1;
                }
                Err(error) => break Some(fate_of(&error)),
            }
        };
        // A hub that is this very thread can only have stood still with it.
        if let Some(fate) = fate.filter(|_| spoke.hub != world.rank) {
            state.facts.befall(spoke.hub, fate);
            for (rank, scout) in &mut spoke.scouts {
                let is_silent = match scout.receive::<News>() {
                    Ok(_) => !scout.is_open() && is_overdue(scout),
                    Err(error) => fate_of(&error) == Fate::Silent,
                };
                if is_silent {
                    state.facts.befall(*rank, Fate::Silent);
                }
            }
        }
        let has_gone = spoke.hub != world.rank && state.facts.has_gone(spoke.hub);
        self.spoke.take_if(|_| fate.is_some() || has_gone).is_some()
    }

    fn find_hub(&mut self, facts: &mut Facts) {
        let (me, dial) =
            (self.world.rank, |rank: usize| Link::dial(self.stations[rank], self.secret));
        while self.spoke.is_none() {
            // Until the others know that this rank has left, they call it when its turn comes.
            let is_leaving = facts.fates.get(&me) == Some(&Fate::Left);
            let mut line = (0..self.world.size)
                .filter(|&rank| !facts.has_gone(rank) || (rank == me && is_leaving));
            let Some(hub) = line.next() else { break };
            let silent = facts.fates.values().filter(|&&fate| fate == Fate::Silent).count();
            let next = line.take_while(|&rank| rank < me).take(SCOUTS * silent);
            let scouts = next.filter_map(|rank| Some((rank, dial(rank).ok()?))).collect();
            match dial(hub) {
                Ok(link) => {
                    let (sent, shared, has_answered, redials) = Default::default();
                    self.spoke =
                        Some(Spoke { hub, link, sent, shared, has_answered, scouts, redials });
                }
                // If that is this rank, its own address has gone.
                Err(error) if hub != me || fate_of(&error) == Fate::Silent => {
                    facts.befall(hub, fate_of(&error));
                }
                Err(_) => break,
            }
        }
    }

    /// The hub's part, for whoever calls. A caller may know before this rank that the old hub has gone.
    fn serve(&mut self) {
        let (size, me) = (self.world.size, self.world.rank);
        let mut callers = self.door.admit::<Report>();
        callers.retain(|(_, report)| report.rank < size);
        if self.hub.is_none() && callers.is_empty() {
            return;
        }
        let hub = self.hub.get_or_insert_with(|| Switchboard::new(me, size));
        callers.into_iter().for_each(|(link, report)| hub.admit(link, report));
        hub.hear_all(self.world.host_timeout);
        if self.spoke.as_ref().is_some_and(|spoke| spoke.hub == me) {
            hub.look_for_absentees(&self.stations, self.secret, self.world.host_timeout);
            let roll = hub.facts.call_roll(&hub.answers).filter(|_| !hub.facts.has_gone(me));
            if let Some((attempt, survivors, completed)) = roll {
                let id = UniqueId::serve(self.stations[me].ip()).map(|id| id.as_bytes().to_vec());
                hub.facts.decision = Some(Decision { attempt, survivors, completed, id, hub: me });
            }
        }
        hub.tell_all();
    }
}

fn is_hang_up(error: &std::io::Error) -> bool {
    matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset)
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener};

    use super::*;
    use crate::{Comm, Config, Device};

    fn job() -> Arc<Job> {
        Comm::local(1, &Config::new().device(Device::Cpu)).unwrap().remove(0).job
    }

    /// The relay of the last rank of a job, and listeners in the place of the others.
    fn last_of(size: usize, host_timeout: Duration) -> (Relay, Arc<World>, Vec<TcpListener>) {
        let world = Arc::new(World::new(size - 1, size, host_timeout).unwrap());
        let listen = |_| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let others: Vec<_> = (1..size).map(listen).collect();
        let station = Relay::station(Ipv4Addr::LOCALHOST.into(), [7; 32]).unwrap();
        let addresses = others.iter().map(|other| other.local_addr().unwrap());
        let stations = addresses.chain(station.address()).collect();
        (Relay::start(&job(), &world, station, stations).unwrap(), world, others)
    }

    fn first_dead(world: &World, beyond: usize) -> Vec<usize> {
        let look = || (std::thread::sleep(Duration::from_millis(5)), world.dead()).1;
        std::iter::repeat_with(look).find(|dead| dead.len() > beyond).unwrap()
    }

    #[test]
    fn a_hub_that_hangs_up_on_a_caller_is_dead_only_once_it_refuses() {
        let (_relay, world, others) = last_of(2, Duration::from_secs(60));
        (0..3).for_each(|_| drop(others[0].accept().unwrap()));
        assert!(world.dead().is_empty());
        drop(others);
        assert_eq!(first_dead(&world, 0), [0]);
    }

    /// For each rank of a job, its world and what starts its relay.
    fn ranks<const SIZE: usize>() -> [(Arc<World>, impl FnOnce() -> Relay); SIZE] {
        let open = |rank| (rank, Relay::station(Ipv4Addr::LOCALHOST.into(), [7; 32]).unwrap());
        let stations: [_; SIZE] = std::array::from_fn(open);
        let addresses: Vec<_> = stations.iter().map(|(_, one)| one.address().unwrap()).collect();
        stations.map(|(rank, station)| {
            let world = Arc::new(World::new(rank, SIZE, Duration::from_secs(60)).unwrap());
            let addresses = addresses.clone();
            (world.clone(), move || Relay::start(&job(), &world, station, addresses).unwrap())
        })
    }

    fn await_absence(world: &World) {
        while world.absent().is_empty() {
            std::thread::sleep(HEARTBEAT / 10);
        }
    }

    #[test]
    fn a_hub_that_leaves_still_tells_a_rank_that_calls_late() {
        for leaves_before_it_is_the_hub in [false, true] {
            let [(leaver, start_leaver), (caller, start_caller)] = ranks();
            if leaves_before_it_is_the_hub {
                leaver.leave(false);
            }
            drop(start_leaver());
            std::thread::sleep(HEARTBEAT);
            let _relay = start_caller();
            await_absence(&caller);
            assert!(caller.dead().is_empty());
        }
    }

    #[test]
    fn a_rank_that_goes_on_to_the_next_hub_is_not_taken_for_dead() {
        let [(_, start_leaver), (late, start_late), (early, start_early)] = ranks();
        drop(start_leaver());
        let _early = start_early();
        await_absence(&early);
        std::thread::sleep(HEARTBEAT);
        let _late = start_late();
        await_absence(&late);
        assert_eq!(late.absent(), [0]);
    }

    #[test]
    fn the_ranks_of_a_silent_host_are_given_up_together() {
        let (_relay, world, _others) = last_of(9, Duration::from_millis(300));
        assert_eq!(first_dead(&world, 1), Vec::from_iter(0..8));
    }
}
