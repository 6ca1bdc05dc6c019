//! Where the ranks of a job on several hosts first meet. A thread of whichever process made the id
//! serves it, and that need not be a rank's.
//!
//! It has two rounds, in each of which every rank brings a value and gets all of them.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::link::{Door, Link, Secret, allow_descriptors_for, await_any};
use crate::blame::{listed, unanimous};
use crate::hosts::MAX_RANKS;
use crate::job::{JobId, TICK};
use crate::{Error, Result};

/// How long the lobby of a job that cannot work stays to tell latecomers why.
const LINGER: Duration = Duration::from_secs(1);
/// How long it waits for a first guest, since an id may never be used.
const UNUSED: Duration = Duration::from_secs(3600);
/// How long it tries to deliver its last answer.
const FAREWELL: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub rank: usize,
    pub size: usize,
    pub version: String,
    pub value: String,
}

#[derive(Serialize, Deserialize)]
pub(super) enum FromLobby {
    /// The ranks that it still waits for, so that a guest's timeout can name them.
    Awaiting(Vec<usize>),
    Done(JobId, Vec<String>),
    Failed(Error),
}

/// Starts a lobby at `address`, and gives that with its port. It ends when one job has come.
pub(crate) fn open(address: SocketAddr, secret: Secret) -> Result<SocketAddr> {
    let (door, job) = (Door::open(address, secret)?, crate::bootstrap::random_token()?);
    let (address, thread) =
        (door.address()?, std::thread::Builder::new().name("symwin-lobby".into()));
    let serve = move || Lobby { job, guests: Vec::new(), announced: Instant::now() }.serve(door);
    thread.spawn(serve).map_err(|error| Error::os("starting a thread", error))?;
    Ok(address)
}

/// The same where an earlier lobby of this process has failed, and may linger.
pub(crate) fn reopen(address: SocketAddr, secret: Secret) -> Result<SocketAddr> {
    let since = Instant::now();
    loop {
        match open(address, secret) {
            Err(_) if since.elapsed() < 2 * LINGER => std::thread::sleep(TICK),
            outcome => return outcome,
        }
    }
}

struct Lobby {
    job: JobId,
    guests: Vec<(Link, Hello)>,
    announced: Instant,
}

impl Lobby {
    fn serve(mut self, door: Door) {
        let outcome = self.fill(door).and_then(|()| {
            self.guests.sort_by_key(|(_, hello)| hello.rank);
            let values = self.guests.iter().map(|(_, hello)| hello.value.clone()).collect();
            self.tell_all(&FromLobby::Done(self.job, values));
            self.gather()
        });
        self.tell_all(
            &outcome.map_or_else(FromLobby::Failed, |all| FromLobby::Done(self.job, all)),
        );
        // Closing a socket that has unread input would throw away what is still to be sent.
        let since = Instant::now();
        while !self.guests.is_empty() && since.elapsed() < FAREWELL {
            self.guests.retain_mut(|(link, _)| link.receive::<Result<String>>().is_ok());
            await_any(self.guests.iter().map(|(link, _)| link.interest()), TICK / 10);
        }
    }

    /// The first round. The door closes before any rank goes on, since the next job may use its port.
    fn fill(&mut self, mut door: Door) -> Result<()> {
        let (mut doom, opened) = (None::<(Error, Instant)>, Instant::now());
        loop {
            if self.guests.is_empty() && opened.elapsed() >= UNUSED {
                return Err(Error::Closed("nobody came".into()));
            }
            let is_sane = |(_, h): &(Link, Hello)| h.rank < h.size && h.size <= MAX_RANKS;
            self.guests.extend(door.admit().into_iter().filter(is_sane));
            let size = self.guests.iter().map(|(_, hello)| hello.size).max();
            allow_descriptors_for(size.unwrap_or(0));
            let complete = size.is_some_and(|size| self.guests.len() >= size);
            // A guest only speaks again in this round to give up.
            let departure = (0..self.guests.len()).find_map(|index| self.hear(index).err());
            doom = doom.or(departure.map(|error| (error, Instant::now())));
            match (self.verdict(), &doom) {
                (Ok(()), None) if complete => return Ok(()),
                (Err(error), None) => doom = Some((error, Instant::now())),
                (verdict, Some((error, since))) if complete || since.elapsed() >= LINGER => {
                    return verdict.and(Err(error.clone()));
                }
                _ => {}
            }
            let mut missing = vec![true; size.unwrap_or(0)];
            self.guests.iter().for_each(|(_, hello)| missing[hello.rank] = false);
            self.announce(missing.into_iter());
            let guests = self.guests.iter().filter(|_| doom.is_none());
            await_any(door.interests().chain(guests.map(|(link, _)| link.interest())), TICK);
        }
    }

    /// Whether those who have come so far could be part of one job.
    fn verdict(&self) -> Result<()> {
        let hellos = || self.guests.iter().map(|(_, hello)| hello);
        let mut ranks: Vec<_> = hellos().map(|hello| hello.rank).collect();
        ranks.sort_unstable();
        let repeated = ranks.chunk_by(usize::eq).filter(|same| same.len() > 1);
        let ranks: Vec<_> = repeated.map(|same| same[0]).collect();
        if !ranks.is_empty() {
            let message =
                format!("more than one process or thread claims to be {}", listed(&ranks));
            return Err(Error::mismatch(ranks, message));
        }
        unanimous("the version of symwin", hellos().map(|hello| (hello.rank, &hello.version)))?;
        unanimous("the number of ranks", hellos().map(|hello| (hello.rank, hello.size)))
    }

    /// The second round.
    fn gather(&mut self) -> Result<Vec<String>> {
        let mut values = vec![None; self.guests.len()];
        while values.contains(&None) {
            self.announce(values.iter().map(Option::is_none));
            await_any(self.guests.iter().map(|(link, _)| link.interest()), TICK);
            for (index, value) in values.iter_mut().enumerate() {
                *value = self.hear(index)?.or(value.take());
            }
        }
        Ok(values.into_iter().flatten().collect())
    }

    /// A guest's value, if it has sent one. Its error is everyone's, and so is its going.
    fn hear(&mut self, index: usize) -> Result<Option<String>> {
        let (link, Hello { rank, .. }) = &mut self.guests[index];
        let lost = |_| {
            Error::peer_lost(
                vec![*rank],
                format!(
                    "the creation of a communicator cannot finish: rank {rank} died or gave up"
                ),
            )
        };
        link.receive::<Result<String>>().map_err(lost)?.transpose()
    }

    /// A large job's ranks come in a rush, so this is not said for each.
    fn announce(&mut self, missing: impl Iterator<Item = bool>) {
        if self.announced.elapsed() >= TICK * (1 + self.guests.len() as u32 / 16) {
            let missing = missing.enumerate().filter_map(|(rank, missing)| missing.then_some(rank));
            self.tell_all(&FromLobby::Awaiting(missing.collect()));
            self.announced = Instant::now();
        }
    }

    fn tell_all(&mut self, news: &FromLobby) {
        let frame = Link::encode(news);
        self.guests.iter_mut().for_each(|(link, _)| link.send_encoded(&frame));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SECRET: Secret = [7; 32];

    /// The lobby's answer to a caller who knows the secret and sends `body`.
    fn answer(lobby: SocketAddr, body: &[u8]) -> std::io::Result<FromLobby> {
        let mut link = Link::dial(lobby, SECRET)?;
        link.send_encoded(&[&(body.len() as u32).to_le_bytes(), body].concat().into());
        while link.heard.elapsed() < Duration::from_secs(8) {
            match link.receive()? {
                Some(FromLobby::Awaiting(_)) => {}
                Some(answer) => return Ok(answer),
                None => _ = await_any([link.interest()].into_iter(), TICK),
            }
        }
        panic!("the caller was neither answered nor refused");
    }

    fn hello(rank: usize, size: usize) -> Vec<u8> {
        serde_json::to_vec(&Hello { rank, size, version: "1".into(), value: "\"x\"".into() })
            .unwrap()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 128, ..Default::default() })]

        #[test]
        fn a_spoilt_hello_is_refused_and_the_job_still_meets(
            rank in prop_oneof![0..3usize, any::<usize>()],
            size in prop_oneof![0..3usize, any::<usize>()],
            edits in prop::collection::vec(any::<(prop::sample::Index, Option<u8>)>(), 0..3),
        ) {
            let mut body = hello(rank, size);
            for (index, byte) in edits {
                let at = index.index(body.len());
                body.splice(at..=at, byte);
            }
            let is_sane = |hello: Hello| hello.rank < hello.size && hello.size <= MAX_RANKS;
            prop_assume!(!serde_json::from_slice(&body).is_ok_and(is_sane));
            let lobby = open(([127, 0, 0, 1], 0).into(), SECRET).unwrap();
            prop_assert!(answer(lobby, &body).is_err());
            prop_assert!(matches!(answer(lobby, &hello(0, 1)), Ok(FromLobby::Done(..))));
        }
    }
}
