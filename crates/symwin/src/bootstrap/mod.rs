//! How ranks find each other and exchange descriptors. No data of a collective goes this way.
//!
//! Rank 0 is the hub of a star of Unix sockets, whose name comes from the job's [`UniqueId`].

mod id;
pub(crate) mod launcher;
mod link;
mod rendezvous;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::id::UniqueId;
pub(crate) use self::id::{Host, random_token, this_host, this_machine};
use self::link::{Link, Lost};
use crate::blame::Ranks;
use crate::job::Patience;
use crate::{Error, Result};

/// What the hub sends to a spoke.
#[derive(Serialize, Deserialize)]
enum FromHub<T> {
    /// The ranks that the hub still waits for, so that a spoke's timeout can name them.
    Awaiting(Ranks),
    /// Each rank's value, and how many of the attached descriptors are its.
    Done(Vec<(T, usize)>),
    Failed(Error),
}

/// What one rank brought to an exchange.
pub(crate) type Share<T> = (T, Vec<OwnedFd>);

pub(crate) struct Bootstrap {
    rank: usize,
    /// At the hub, a link to each of ranks 1 and up; at a spoke, the one to the hub.
    links: Vec<Link>,
}

impl Bootstrap {
    /// Gives every rank every rank's value and descriptors. A rank that brings an error fails
    /// them all with it: that is the inner result. The outer one is the exchange's own failure.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        mine: Result<(T, Vec<BorrowedFd<'_>>)>,
        patience: &mut Patience<'_>,
    ) -> Result<Result<Vec<Share<T>>>> {
        let (value, fds) = match mine {
            Ok((value, fds)) => (Ok(value), fds),
            Err(error) => (Err(on_rank(error, patience.first_rank() + self.rank)), Vec::new()),
        };
        let shares = if self.rank == 0 {
            self.gather_and_answer(value, &fds, patience)
                .inspect_err(|error| refuse(&self.links, error))?
        } else {
            // If the hub has hung up, its last message may still say why.
            let _ = self.links[0].send(&value, &fds, patience)?;
            await_answer(&self.links[0], patience)?
        };
        Ok(shares.into_iter().map(|(value, fds)| Ok((value?, fds))).collect())
    }

    /// Keeps `mine` only if every rank's has succeeded.
    pub fn confirm<T>(&self, mine: Result<T>, patience: &mut Patience<'_>) -> Result<Result<T>> {
        let status = mine.as_ref().map(|_| ((), Vec::new())).map_err(Clone::clone);
        Ok(self.all_gather(status, patience)?.and(mine))
    }

    fn gather_and_answer<T: Serialize + DeserializeOwned>(
        &self,
        value: T,
        fds: &[BorrowedFd<'_>],
        patience: &mut Patience<'_>,
    ) -> Result<Vec<Share<T>>> {
        let copies: Result<_, _> = fds.iter().map(BorrowedFd::try_clone_to_owned).collect();
        let mut shares = vec![Some((value, copies.map_err(|e| Error::os("dup", e))?))];
        shares.resize_with(self.links.len() + 1, || None);
        loop {
            for (rank, link) in (1..).zip(&self.links) {
                if shares[rank].is_none() {
                    shares[rank] = link.try_receive()?.map_err(|Lost| patience.lost(rank))?;
                }
            }
            let missing: Ranks = (0..shares.len()).filter(|&rank| shares[rank].is_none()).collect();
            if missing.is_empty() {
                break;
            }
            if !link::await_any(missing.iter().map(|rank| self.links[rank - 1].as_fd()))? {
                announce(self.links.iter(), missing);
            }
            patience.review(missing, || self.silent(missing))?;
        }
        let shares: Vec<Share<T>> = shares.into_iter().flatten().collect();
        let answer = FromHub::Done(shares.iter().map(|(value, fds)| (value, fds.len())).collect());
        let fds: Vec<_> = shares.iter().flat_map(|(_, fds)| fds).map(AsFd::as_fd).collect();
        for link in &self.links {
            // A spoke that has gone since it spoke is found out by the next call that needs it.
            let _ = link.send(&answer, &fds, patience)?;
        }
        Ok(shares)
    }

    /// Those of `ranks` that still have sent nothing.
    fn silent(&self, ranks: Ranks) -> Ranks {
        ranks.iter().filter(|rank| !self.links[rank - 1].is_readable()).collect()
    }
}

fn await_answer<T: DeserializeOwned>(
    hub: &Link,
    patience: &mut Patience<'_>,
) -> Result<Vec<Share<T>>> {
    const HUB: Ranks = Ranks(1);
    let mut missing = HUB;
    loop {
        match hub.try_receive()?.map_err(|Lost| patience.lost(0))? {
            Some((FromHub::Awaiting(ranks), _)) => {
                missing = if ranks.is_empty() { HUB } else { ranks }
            }
            Some((FromHub::Failed(error), _)) => return Err(error),
            Some((FromHub::Done(values), fds)) => {
                let mut fds = fds.into_iter();
                let share = |(value, count)| (value, fds.by_ref().take(count).collect());
                return Ok(values.into_iter().map(share).collect());
            }
            None => drop(link::await_any([hub.as_fd()].into_iter())?),
        }
        // The hub watches the other ranks, and says when one is lost.
        patience.review(missing, || if hub.is_readable() { Ranks(0) } else { HUB })?;
    }
}

fn announce<'a>(spokes: impl Iterator<Item = &'a Link>, missing: Ranks) {
    spokes.for_each(|spoke| spoke.notify(&FromHub::<()>::Awaiting(missing)));
}

fn refuse<'a>(spokes: impl IntoIterator<Item = &'a Link>, error: &Error) {
    spokes.into_iter().for_each(|spoke| spoke.notify(&FromHub::<()>::Failed(error.clone())));
}

/// Says where an error arose, since all ranks will raise it.
pub(crate) fn on_rank(mut error: Error, rank: usize) -> Error {
    match &mut error {
        Error::InvalidArgument(text)
        | Error::Unsupported(text)
        | Error::Native { call: text, .. } => {
            *text = format!("on rank {rank}: {text}");
        }
        Error::MissingLibrary { library, .. } => *library = format!("{library} on rank {rank}"),
        _ => {}
    }
    error
}
