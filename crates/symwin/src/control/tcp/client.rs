//! A rank's side of the rendezvous server.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::server::{self, FromServer, Hello, Round};
use super::{Address, Connection, Rendezvous, Site, await_any, interface};
use crate::base::{Error, Result, invalid};
use crate::control::blame::{Stall, Subject};
use crate::control::deadline::{Deadline, Limits, TICK};
use crate::control::group::CommId;
use crate::control::liveness::LivenessPipe;

/// The longest pause between two tries to reach the server, or to resolve its name.
const LONGEST_PAUSE: Duration = Duration::from_millis(400);

pub(crate) struct RendezvousClient {
    site: Site,
    state: Arc<Mutex<ClientState>>,
    pub job: CommId,
    /// The address by which the other hosts can reach this one.
    pub address: IpAddr,
}

struct ClientState {
    connection: Connection,
    /// The ranks that the rendezvous server last said it waits for, once it has spoken.
    missing: Option<Vec<usize>>,
    /// The rank in whose process the server runs.
    host: Option<usize>,
    round: Option<Round>,
    failure: Option<Error>,
}

impl ClientState {
    /// Takes in what the server has said, up to the end of a round.
    fn listen(&mut self) -> io::Result<()> {
        while self.failure.is_none() && self.round.is_none() {
            match self.connection.receive()? {
                Some(FromServer::Awaiting(missing)) => self.missing = Some(missing),
                Some(FromServer::HostedBy(rank)) => self.host = Some(rank),
                Some(FromServer::Done(round)) => self.round = Some(round),
                Some(FromServer::Failed(error)) => self.failure = Some(error),
                None => break,
            }
        }
        Ok(())
    }

    /// Whether the other end has turned out to be this job's server.
    fn has_spoken(&self) -> bool {
        self.missing.is_some()
            || self.host.is_some()
            || self.round.is_some()
            || self.failure.is_some()
    }
}

/// The wait for one round.
struct RoundWait<'a> {
    deadline: Deadline<'a>,
    limits: &'a Limits,
    site: &'a Site,
    /// What became of the last attempt to reach the server.
    trouble: String,
    /// Whether a server has turned this rank away. That stands even if it has since closed.
    was_turned_away: bool,
}

impl<'a> RoundWait<'a> {
    fn new(limits: &'a Limits, site: &'a Site) -> Self {
        let (deadline, trouble) = (Deadline::before_group(limits), "it does not answer".into());
        Self { deadline, limits, site, trouble, was_turned_away: false }
    }

    fn review(&mut self, missing: Option<&[usize]>) -> Result<()> {
        let Self { deadline, limits, site, trouble, .. } = self;
        deadline.publish(missing.unwrap_or_default().into());
        deadline.check_time_with(|waited| {
            if let Some(missing) = missing {
                let stall = Subject::Creation.stall(limits, missing.into(), waited);
                let text = stall.text.replacen("waiting", &format!("waiting at {site}"), 1);
                return Stall { text, ..stall };
            }
            let mut text =
                format!("after {:.1} s of trying {site}: {trouble}", waited.as_secs_f64());
            if let Site::Standby(_) = site {
                text += ". That port opens when a UDP datagram reaches it; where a firewall drops \
                    those, set SYMWIN_INTERFACE for the process that makes the id";
            }
            Stall {
                details: String::new(),
                history: String::new(),
                subject: Subject::Creation.to_string(),
                ranks: Vec::new(),
                causes: Vec::new(),
                text,
            }
        })?;
        deadline.check_interrupt()
    }

    /// Rank 0 of a launcher's job opens the server. Its host's name may take a while to resolve.
    fn open_root(&mut self, rendezvous: &Rendezvous, host: &str) -> Result<()> {
        loop {
            match interface::resolve(host, 0) {
                Ok(address) => return server::open_root(rendezvous, address.ip()),
                Err(error) => self.trouble = error.to_string(),
            }
            self.deadline.check_launcher().and_then(|()| self.review(None))?;
            self.deadline.sleep(LONGEST_PAUSE);
        }
    }

    /// Calls wherever the server may be until it answers, unless it `was_open` and now refuses.
    fn reach(
        &mut self,
        rendezvous: &Rendezvous,
        hello: &Hello,
        was_open: bool,
    ) -> Result<ClientState> {
        let (mut calls, mut next_try) = (Vec::<(Address, ClientState)>::new(), Instant::now());
        let host = matches!(self.site, Site::Root { .. }).then_some(0);
        let dial = |address: &Address| {
            let mut connection = Connection::dial(address.clone(), rendezvous.secret)?;
            connection.send(hello);
            let (missing, host, round, failure) = Default::default();
            io::Result::Ok((
                address.clone(),
                ClientState { connection, missing, host, round, failure },
            ))
        };
        loop {
            let (local, mut errors) = (self.site.local(), Vec::new());
            let is_called =
                |calls: &[(Address, _)], at: &Address| calls.iter().any(|call| call.0 == *at);
            if Instant::now() >= next_try && !is_called(&calls, &local) {
                next_try =
                    Instant::now() + (self.deadline.waited() / 2).clamp(TICK / 5, LONGEST_PAUSE);
                let addresses = match dial(&local) {
                    Ok(call) => {
                        // One rank must not come twice.
                        calls.retain(|(_, state)| state.connection.is_open());
                        calls.extend(calls.is_empty().then_some(call));
                        Ok(Vec::new())
                    }
                    Err(_) => rendezvous.approach(self.deadline.waited()),
                };
                let addresses = addresses.inspect_err(|error| self.trouble = error.to_string());
                for address in addresses.unwrap_or_default().into_iter().map(Address::Tcp) {
                    if !is_called(&calls, &address) {
                        calls.extend(dial(&address).map_err(|error| errors.push(error)));
                    }
                }
            }
            for (address, mut state) in std::mem::take(&mut calls) {
                match state.listen() {
                    _ if state.has_spoken() => {
                        return Ok(ClientState { host: state.host.or(host), ..state });
                    }
                    Ok(()) => calls.push((address, state)),
                    Err(_) if state.connection.is_open() => {
                        self.trouble = "it hung up, as it does when the secret differs".into();
                        self.was_turned_away = true;
                    }
                    Err(error) => errors.push(error),
                }
            }
            if let Some(error) = errors.first() {
                if was_open && error.kind() == ErrorKind::ConnectionRefused {
                    return Err(lost(self.site, host, error));
                } else if !self.was_turned_away {
                    self.trouble = error.to_string();
                }
            }
            self.deadline.check_launcher().and_then(|()| self.review(None))?;
            await_any(calls.iter().map(|(_, state)| state.connection.interest()), TICK / 5);
        }
    }

    /// Waits for the end of the round. In the first, no rank can have ended for a good reason.
    fn finish(&mut self, state: &mut ClientState, is_first: bool) -> Result<Round> {
        loop {
            let heard = state.listen();
            if let Some(round) = state.round.take() {
                state.missing = None;
                return Ok(round);
            }
            state.failure.clone().map_or(Ok(()), Err)?;
            heard.map_err(|error| lost(self.site, state.host, &error))?;
            let review = if is_first { self.deadline.check_launcher() } else { Ok(()) };
            let review = review.and_then(|()| self.review(state.missing.as_deref()));
            // The ranks that this one has missed are to blame, and not this one.
            if let Err(error @ (Error::Timeout { .. } | Error::PeerLost { .. })) = &review {
                state.connection.send(&Err::<String, _>(error));
            }
            review?;
            await_any([state.connection.interest()].into_iter(), TICK);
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

impl RendezvousClient {
    /// The first round. It tries until the timeout, unless the rendezvous server `was_open` and now refuses.
    pub fn arrive<T: Serialize + DeserializeOwned>(
        rendezvous: &Rendezvous,
        was_open: bool,
        (rank, size): (usize, usize),
        value: &T,
        limits: &Limits,
    ) -> Result<(Self, Vec<T>)> {
        let (version, process) =
            (env!("CARGO_PKG_VERSION").into(), Some(LivenessPipe::own()?.process));
        let hello = Hello { rank, size, version, process, value: encode(value) };
        let (site, mut wait) = (rendezvous.site.clone(), RoundWait::new(limits, &rendezvous.site));
        if let (Site::Root { host, .. }, 0) = (&site, rank) {
            wait.open_root(rendezvous, host)?;
        }
        let mut state = wait.reach(rendezvous, &hello, was_open)?;
        let Round { job, address, values } = wait.finish(&mut state, true)?;
        if values.len() != size {
            return Err(invalid!("{site} answered for another job"));
        }
        // A rank that came by the loopback or the Unix socket is reached as the server was.
        let own = state.connection.local_address().filter(|own| !own.is_loopback());
        let address = own.or(address).unwrap_or(Ipv4Addr::LOCALHOST.into());
        Ok((Self { site, state: Arc::new(Mutex::new(state)), job, address }, decode(&values)?))
    }

    /// Tells, between the rounds, whether the job has failed. Once the client is dropped it says no.
    pub fn alarm(&self) -> impl Fn() -> bool + Send + Sync + 'static {
        let state = Arc::downgrade(&self.state);
        move || {
            state.upgrade().is_some_and(|state| {
                let mut state = state.lock();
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
        let mut state = self.state.lock();
        state.connection.send(&value.map(encode));
        decode(&RoundWait::new(limits, &self.site).finish(&mut state, false)?.values)
    }
}

fn lost(site: &Site, host: Option<usize>, error: &io::Error) -> Error {
    let who = host.map_or("the process".into(), |rank| format!("rank {rank}"));
    let message =
        format!("{} cannot finish: {who} at {site} has gone ({error})", Subject::Creation);
    Error::peer_lost(Vec::from_iter(host), message)
}
