//! A rank's side of the lobby.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::link::{Link, Secret, await_any};
use super::lobby::{FromLobby, Hello};
use crate::blame::listed;
use crate::job::{JobId, Limits, Subject, TICK, WARN_AFTER};
use crate::{Error, Result, invalid, lock};

pub(crate) struct Guest {
    lobby: SocketAddr,
    state: Arc<Mutex<State>>,
    pub job: JobId,
    /// The address by which this host reached the lobby, and so by which it can be reached.
    pub address: IpAddr,
}

struct State {
    link: Link,
    /// The ranks that the lobby last said it waits for, once it has spoken.
    missing: Option<Vec<usize>>,
    failure: Option<Error>,
}

impl State {
    /// The round's values, once they have come.
    fn listen(&mut self) -> io::Result<Option<(JobId, Vec<String>)>> {
        while self.failure.is_none() {
            match self.link.receive()? {
                Some(FromLobby::Awaiting(missing)) => self.missing = Some(missing),
                Some(FromLobby::Done(job, values)) => return Ok(Some((job, values))),
                Some(FromLobby::Failed(error)) => self.failure = Some(error),
                None => break,
            }
        }
        Ok(None)
    }
}

/// The limits on one round.
struct Wait<'a> {
    limits: &'a Limits,
    lobby: SocketAddr,
    since: Instant,
    warned: bool,
    /// What became of the last attempt to reach the lobby.
    trouble: String,
}

impl<'a> Wait<'a> {
    fn new(limits: &'a Limits, lobby: SocketAddr) -> Self {
        Self {
            limits,
            lobby,
            since: Instant::now(),
            warned: false,
            trouble: "it does not answer".into(),
        }
    }

    fn review(&mut self, missing: Option<&[usize]>) -> Result<()> {
        let (waited, subject, lobby) = (self.since.elapsed(), Subject::Creation, self.lobby);
        let stalled = || match missing {
            Some(missing) => format!("waiting at {lobby} for {}", listed(missing)),
            None => format!("trying {lobby}: {}", self.trouble),
        };
        if waited >= self.limits.timeout() {
            let message =
                format!("{subject} timed out after {:.1} s of {}", waited.as_secs_f64(), stalled());
            return Err(Error::timeout(missing.unwrap_or_default().into(), message));
        }
        if waited >= WARN_AFTER && !std::mem::replace(&mut self.warned, true) {
            symwin_hal::log!(WARN, "{subject} is still {}", stalled());
        }
        if self.limits.interrupted() { Err(subject.interrupted()) } else { Ok(()) }
    }

    /// The inner error is the link's.
    fn for_values(&mut self, state: &mut State) -> Result<io::Result<(JobId, Vec<String>)>> {
        loop {
            if let Some(heard) = state.listen().transpose() {
                return Ok(heard);
            }
            state.failure.clone().map_or(Ok(()), Err)?;
            // If this rank times out, the ranks that it missed are to blame, and not this one.
            let review = self.review(state.missing.as_deref());
            if let Err(error @ Error::Timeout { .. }) = &review {
                state.link.send(&Err::<String, _>(error));
            }
            review?;
            await_any([state.link.interest()].into_iter(), TICK);
        }
    }
}

fn encode(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default()
}

fn decode<T: DeserializeOwned>(values: &[String]) -> Result<Vec<T>> {
    let decode = |(rank, text): (usize, &String)| {
        serde_json::from_str(text).map_err(|why| invalid!("rank {rank} sent nonsense: {why}"))
    };
    values.iter().enumerate().map(decode).collect()
}

impl Guest {
    /// The first round. It tries until the timeout, unless the lobby `was_open` and now refuses.
    pub fn arrive<T: Serialize + DeserializeOwned>(
        (lobby, secret): (SocketAddr, Secret),
        was_open: bool,
        (rank, size): (usize, usize),
        value: &T,
        limits: &Limits,
    ) -> Result<(Self, Vec<T>)> {
        let hello =
            Hello { rank, size, version: env!("CARGO_PKG_VERSION").into(), value: encode(value) };
        let (mut wait, mut has_answered) = (Wait::new(limits, lobby), false);
        loop {
            let error = match Link::dial(lobby, secret) {
                Ok(mut link) => {
                    link.send(&hello);
                    let mut state = State { link, missing: None, failure: None };
                    match wait.for_values(&mut state)? {
                        Ok((job, values)) if values.len() == size => {
                            let address = state.link.local_address();
                            let address = address.map_err(|e| Error::os("getsockname", e))?.ip();
                            let state = Arc::new(Mutex::new(State { missing: None, ..state }));
                            return Ok((Self { lobby, state, job, address }, decode(&values)?));
                        }
                        Ok(_) => return Err(invalid!("{lobby} answered for another job")),
                        Err(error) if state.missing.is_some() => return Err(lost(lobby, &error)),
                        Err(_) if state.link.is_open() => {
                            io::Error::other("it hung up, as it does when the secret differs")
                        }
                        Err(error) => error,
                    }
                }
                Err(error) => error,
            };
            let is_refused = error.kind() == io::ErrorKind::ConnectionRefused;
            if was_open && is_refused {
                return Err(lost(lobby, &error));
            }
            // A lobby that has since closed does not undo the reason that it gave.
            if !(is_refused && has_answered) {
                wait.trouble = error.to_string();
            }
            has_answered |= error.kind() == io::ErrorKind::Other;
            wait.review(None)?;
            std::thread::sleep((wait.since.elapsed() / 8).clamp(TICK / 50, 4 * TICK));
        }
    }

    /// Tells, between the rounds, whether the job has failed. Once the guest is dropped it says no.
    pub fn alarm(&self) -> impl Fn() -> bool + Send + Sync + 'static {
        let state = Arc::downgrade(&self.state);
        move || {
            state.upgrade().is_some_and(|state| {
                let mut state = lock(&state);
                state.listen().is_err() || state.failure.is_some()
            })
        }
    }

    /// The second round. A rank that brings an error fails them all with it.
    pub fn depart<T: Serialize + DeserializeOwned>(
        self,
        value: Result<&T>,
        limits: &Limits,
    ) -> Result<Vec<T>> {
        let mut state = lock(&self.state);
        state.link.send(&value.map(encode));
        let heard = Wait::new(limits, self.lobby).for_values(&mut state)?;
        decode(&heard.map_err(|error| lost(self.lobby, &error))?.1)
    }
}

fn lost(lobby: SocketAddr, error: &io::Error) -> Error {
    let message =
        format!("{} cannot finish: the process at {lobby} has gone ({error})", Subject::Creation);
    Error::peer_lost(Vec::new(), message)
}
