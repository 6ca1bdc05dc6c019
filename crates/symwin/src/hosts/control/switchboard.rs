//! The hub's connections: it hears every rank, and tells each what is new.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::hub::{Answer, Facts, Fate, News, Report, Survey};
use super::link::{Link, Secret, await_any};
use super::relay::HEARTBEAT;
use super::world::GRACE;

pub(super) struct Switchboard {
    /// The rank whose thread it is.
    own: usize,
    pub facts: Facts,
    /// Those of them that every rank has been sent.
    told: Facts,
    pub links: BTreeMap<usize, Link>,
    survey: Survey,
    pub answers: Vec<Option<Answer>>,
    asks: Vec<u64>,
    /// When this rank began to take itself for the hub, and its calls to those who have not come.
    since: Option<Instant>,
    probes: BTreeMap<usize, Link>,
    /// The ranks that it has lost touch with since its own rank went.
    released: BTreeSet<usize>,
}

/// Only a host that is up can refuse or close a connection.
pub(super) fn fate_of(error: &std::io::Error) -> Fate {
    use ErrorKind::{AddrNotAvailable, HostUnreachable, NetworkDown, NetworkUnreachable, TimedOut};
    let is_cut_off = matches!(
        error.kind(),
        AddrNotAvailable | HostUnreachable | NetworkDown | NetworkUnreachable | TimedOut
    );
    if is_cut_off { Fate::Silent } else { Fate::Dead }
}

impl Switchboard {
    pub fn new(own: usize, size: usize) -> Self {
        let (facts, told, links, since, probes, released) = Default::default();
        let survey = Survey { last_calls: vec![None; size], ..Survey::default() };
        let (answers, asks) = (vec![None; size], vec![0; size]);
        Self { own, facts, told, links, survey, answers, asks, since, probes, released }
    }

    /// Whether `rank` has yet to call.
    pub fn awaits(&self, rank: usize) -> bool {
        !(self.links.contains_key(&rank)
            || self.facts.has_gone(rank)
            || self.released.contains(&rank))
    }

    /// A hub that has gone passes no verdict, since the living hang up on it to call the next.
    fn lose(&mut self, rank: usize, fate: Fate) {
        if self.facts.has_gone(self.own) {
            self.released.insert(rank);
        } else {
            self.facts.befall(rank, fate);
        }
    }

    pub fn admit(&mut self, mut link: Link, report: Report) {
        link.send(&News { facts: Some(self.facts.clone()), survey: None });
        self.links.insert(report.rank, link);
        self.take(report.rank, report);
    }

    /// Answers a report.
    fn take(&mut self, rank: usize, report: Report) {
        (self.survey.last_calls[rank], self.answers[rank]) = (report.last_call, report.answer);
        match report.awaited {
            awaited if awaited.is_empty() => self.survey.awaited.remove(&rank),
            awaited => self.survey.awaited.insert(rank, awaited),
        };
        let asks = std::mem::replace(&mut self.asks[rank], report.asks) != report.asks;
        let survey = asks.then(|| (report.asks, self.survey.clone()));
        self.links.entry(rank).and_modify(|link| link.send(&News { facts: None, survey }));
        self.facts.merge(report.facts.unwrap_or_default(), self.asks.len());
    }

    pub fn hear_all(&mut self, timeout: Duration) {
        let ready = await_any(self.links.values().map(Link::interest), Duration::ZERO);
        let ranks: Vec<_> = self.links.keys().copied().zip(ready).collect();
        for (rank, is_ready) in ranks {
            while let Some(link) = self.links.get_mut(&rank) {
                match if is_ready { link.receive() } else { Ok(None) } {
                    Ok(Some(report)) => self.take(rank, report),
                    Ok(None) => {
                        if link.heard.elapsed() >= timeout {
                            self.lose(rank, Fate::Silent);
                        }
                        break;
                    }
                    Err(error) => {
                        self.links.remove(&rank);
                        self.lose(rank, fate_of(&error));
                    }
                }
            }
        }
    }

    pub fn tell_all(&mut self) {
        if let Some(news) = self.facts.beyond(&self.told) {
            let frame = Link::encode(&News { facts: Some(news.clone()), survey: None });
            self.links.values_mut().for_each(|link| link.send_encoded(&frame));
            self.told.merge(news, self.asks.len());
        }
    }

    /// A rank that died while there was no hub never calls. A call to it tells at once.
    pub fn look_for_absentees(
        &mut self,
        stations: &[SocketAddr],
        secret: Secret,
        timeout: Duration,
    ) {
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        for (rank, &station) in stations.iter().enumerate() {
            let probe = self.probes.remove(&rank);
            if !self.awaits(rank) || waited < HEARTBEAT {
                continue;
            }
            let probe = probe.filter(|probe| !probe.is_open() || probe.heard.elapsed() < HEARTBEAT);
            let probe = probe.map_or_else(|| Link::dial(station, secret), Ok);
            match probe.and_then(|mut probe| probe.receive::<News>().map(|_| probe)) {
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                    self.lose(rank, Fate::Dead);
                }
                // It may be waiting as long for the old hub as this rank did.
                _ if waited >= timeout + GRACE => self.lose(rank, Fate::Silent),
                probe => self.probes.extend(probe.ok().map(|probe| (rank, probe))),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SIZE: usize = 4;

    fn report() -> impl Strategy<Value = Report> {
        let number = || prop_oneof![0..SIZE + 1, any::<usize>()];
        let numbers = || prop::collection::vec(number(), 0..3);
        (0..SIZE, number(), [numbers(), numbers(), numbers()], any::<(u64, bool)>()).prop_map(
            |(rank, attempt, [awaited, exclude, dead], (asks, is_tired))| {
                let answer = Some(Answer { attempt, exclude, completed: asks, is_tired });
                let fates = dead.into_iter().map(|rank| (rank, Fate::Dead)).collect();
                let facts = Some(Facts { fates, ..Facts::default() });
                Report { rank, last_call: Some((asks, asks)), awaited, answer, asks, facts }
            },
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_report_makes_the_hub_name_a_rank_that_is_not_there(
            reports in prop::collection::vec(report(), 1..8),
        ) {
            let mut hub = Switchboard::new(0, SIZE);
            reports.into_iter().for_each(|report| hub.take(report.rank, report));
            let mut named = hub.survey.causes(0, vec![1]);
            named.extend(hub.facts.fates.keys());
            named.extend(hub.facts.call_roll(&hub.answers).into_iter().flat_map(|roll| roll.1));
            prop_assert!(named.iter().all(|&rank| rank < SIZE));
        }
    }
}
