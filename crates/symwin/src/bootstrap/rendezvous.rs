//! The first meeting: each rank says who it is, and the hub checks that together they make a job.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::link::{self, Link, Listener, Lost};
use super::{Bootstrap, FromHub, UniqueId, announce, await_answer, refuse};
use crate::blame::{Ranks, unanimous};
use crate::job::{Patience, TICK};
use crate::{Error, MAX_RANKS, Result};

/// How long the hub of a job that cannot work stays to tell latecomers why.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
struct Hello {
    rank: usize,
    size: usize,
    version: String,
}

impl Bootstrap {
    /// Meets the other ranks of the job `id`.
    pub fn connect(
        id: &UniqueId,
        rank: usize,
        size: usize,
        patience: &mut Patience<'_>,
    ) -> Result<Self> {
        let name = id.socket_name()?;
        let hello = Hello { rank, size, version: env!("CARGO_PKG_VERSION").into() };
        let mut pause = Duration::from_micros(200);
        loop {
            // A second rank 0 finds the name taken, and is refused by the first like any duplicate.
            if rank == 0
                && let Some(listener) = Listener::bind(&name)?
            {
                return Ok(Self { rank, links: host(listener, hello, patience)? });
            }
            if let Some(hub) = Link::try_connect(&name)? {
                let _ = hub.send(&hello, &[], patience)?;
                await_answer::<()>(&hub, patience).inspect_err(|error| hub.notify(error))?;
                return Ok(Self { rank, links: vec![hub] });
            }
            patience.review(Ranks(1), || Ranks(0))?;
            std::thread::sleep(pause);
            pause = (pause * 2).min(TICK / 10);
        }
    }
}

fn host(listener: Listener, own: Hello, patience: &mut Patience<'_>) -> Result<Vec<Link>> {
    let mut lobby =
        Lobby { hellos: vec![own], guests: Vec::new(), strangers: Vec::new(), departure: None };
    let outcome = lobby.fill(&listener, patience);
    // The name must be free before any rank goes on, since the next job may use it again.
    drop(listener);
    outcome.inspect_err(|error| refuse(lobby.guests.iter().chain(&lobby.strangers), error))?;
    let mut spokes: Vec<_> =
        lobby.hellos[1..].iter().map(|hello| hello.rank).zip(lobby.guests).collect();
    spokes.sort_by_key(|&(rank, _)| rank);
    for (_, spoke) in &spokes {
        let _ = spoke.send(&FromHub::<()>::Done(Vec::new()), &[], patience)?;
    }
    Ok(spokes.into_iter().map(|(_, link)| link).collect())
}

struct Lobby {
    /// The hub's own, then one for each guest.
    hellos: Vec<Hello>,
    guests: Vec<Link>,
    /// Connections that have said nothing yet. They cannot hold up the others.
    strangers: Vec<Link>,
    /// Why the first guest to go went.
    departure: Option<Error>,
}

impl Lobby {
    fn fill(&mut self, listener: &Listener, patience: &mut Patience<'_>) -> Result<()> {
        let (mut doomed_since, mut announced) = (None, 0);
        loop {
            self.strangers.extend(listener.try_accept()?);
            self.hear_strangers()?;
            let expected = self.hellos.iter().map(|hello| hello.size).max().unwrap_or(0);
            let complete = self.hellos.len() >= expected;
            match self.verdict(patience) {
                Err(_)
                    if !complete
                        && !patience.is_spent()
                        && doomed_since.get_or_insert_with(Instant::now).elapsed() < LINGER => {}
                Ok(()) if !complete => {}
                verdict => return verdict,
            }
            let absent = |rank: &usize| self.hellos.iter().all(|hello| hello.rank != *rank);
            let missing: Ranks = (0..self.hellos[0].size).filter(absent).collect();
            if std::mem::replace(&mut announced, self.guests.len()) != self.guests.len() {
                announce(self.guests.iter(), missing);
            }
            if doomed_since.is_none() {
                patience.review(missing, || Ranks(0))?;
            }
            link::await_any(self.strangers.iter().map(AsFd::as_fd).chain([listener.as_fd()]))?;
        }
    }

    fn hear_strangers(&mut self) -> Result<()> {
        for link in std::mem::take(&mut self.strangers) {
            match link.try_receive::<Hello>()? {
                Ok(None) => self.strangers.push(link),
                Ok(Some((hello, _))) if hello.rank < hello.size && hello.size <= MAX_RANKS => {
                    self.hellos.push(hello);
                    self.guests.push(link);
                }
                Ok(Some(_)) | Err(Lost) => {}
            }
        }
        Ok(())
    }

    /// Whether those who have come so far could be part of one job.
    fn verdict(&mut self, patience: &Patience<'_>) -> Result<()> {
        let hellos = &self.hellos;
        let repeats =
            |i: &usize| hellos[..*i].iter().any(|earlier| earlier.rank == hellos[*i].rank);
        let repeated: Ranks = (0..hellos.len()).filter(repeats).map(|i| hellos[i].rank).collect();
        if !repeated.is_empty() {
            let message = format!("more than one process or thread claims to be {repeated}");
            return Err(Error::mismatch(repeated.to_vec(), message));
        }
        unanimous(
            "the version of symwin",
            hellos.iter().map(|hello| (hello.rank, &hello.version)),
        )?;
        unanimous("the number of ranks", hellos.iter().map(|hello| (hello.rank, hello.size)))?;
        // A guest only speaks again to give up. If it timed out, the ranks that it missed are to blame.
        let gone = hellos[1..].iter().zip(&self.guests).find(|(_, link)| link.is_readable());
        if let Some((hello, link)) = gone.filter(|_| self.departure.is_none()) {
            self.departure = Some(match link.try_receive()? {
                Ok(Some((timeout @ Error::Timeout { .. }, _))) => timeout,
                _ => patience.lost(hello.rank),
            });
        }
        self.departure.clone().map_or(Ok(()), Err)
    }
}
