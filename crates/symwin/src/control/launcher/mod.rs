//! Reading a process's place in its job from the variables that launchers set.

mod ancestry;
mod claims;
mod exit_notice;
#[cfg(test)]
mod tests;

use std::sync::atomic::{AtomicUsize, Ordering};

use sha2::{Digest, Sha256};
use symwin_hal::settings::{self, Setting};

pub(crate) use self::ancestry::lineage;
use self::ancestry::{Ancestor, ancestors};
use self::claims::{Claim, SYMWIN_RUN, TORCHRUN, Variables, innermost};
pub use self::exit_notice::ExitNotice;
use super::id::{MeetingPlace, UniqueId};
use super::tcp::{Rendezvous, Site, interface};
use crate::base::{Error, Result, invalid};

/// How many ports after torch's the ranks may meet at. Rank 0 takes the first that is free.
const PORTS_AFTER_TORCH: u16 = 4;

/// A process's place in its job.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct LauncherRank {
    pub rank: usize,
    pub size: usize,
    pub local_rank: usize,
    /// Whether the job is on several hosts, if that is known.
    spans_hosts: Option<bool>,
    job: Option<String>,
    is_symwin_run: bool,
}

impl LauncherRank {
    /// With no launcher, the process is a job of one rank.
    pub fn from_env() -> Result<Self> {
        Self::read(&settings::text, &ancestors())
    }

    fn read(variables: Variables<'_>, ancestors: &[Ancestor]) -> Result<Self> {
        let Some(Claim { launcher, rank, size, local_rank, spans_hosts }) =
            innermost(variables, ancestors)?
        else {
            let (spans_hosts, job, is_symwin_run) = (Some(false), None, false);
            return Ok(Self { rank: 0, size: 1, local_rank: 0, spans_hosts, job, is_symwin_run });
        };
        let is_set = |setting: Setting| variables(setting.name()).is_some();
        let is_symwin_run = *launcher == SYMWIN_RUN;
        // An outer `symwin run` has set the root for its own job, and not for one within a host.
        let has_root =
            is_set(Setting::Root) && !(is_set(Setting::Job) && spans_hosts == Some(false));
        let has_secret = *launcher == TORCHRUN && spans_hosts.is_none() && is_set(Setting::Secret);
        Ok(Self {
            rank,
            size,
            local_rank: local_rank.unwrap_or(rank),
            spans_hosts: match size > 1 && (has_root || has_secret) {
                true => Some(true),
                false => spans_hosts.or(is_symwin_run.then_some(false)),
            },
            job: (size > 1).then(|| launcher.job(variables, ancestors)),
            is_symwin_run,
        })
    }

    /// A fresh id that works on every host. It listens at once only if the job is known to need that.
    pub fn fresh_id() -> Result<UniqueId> {
        let root = root(&settings::text).map(|root| root.0);
        // A launcher's variables are only a hint here, so a malformed one is no error.
        if Self::from_env().is_ok_and(|place| place.spans_hosts())
            || settings::value(Setting::Interface.name()).is_some()
        {
            return UniqueId::toward(root.as_deref());
        }
        let root = root.filter(|_| Setting::Interface.value().is_none());
        let address =
            root.as_deref().and_then(interface::toward).map_or_else(interface::preferred, Ok);
        address.and_then(UniqueId::on_standby).or_else(|_| UniqueId::local())
    }

    pub fn spans_hosts(&self) -> bool {
        self.spans_hosts == Some(true)
    }

    /// The name under which the launcher posts an [`ExitNotice`], if it does.
    pub fn notice_name(&self) -> Option<String> {
        self.job.clone().filter(|_| self.is_symwin_run)
    }

    /// Where the job's next communicator is made. Every rank must ask in the same order, and a call
    /// that is refused does not count.
    pub fn next_meeting(&self) -> Result<MeetingPlace> {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        let number = || MADE.fetch_add(1, Ordering::Relaxed);
        Ok(match &self.job {
            _ if self.spans_hosts() => MeetingPlace::Served(rendezvous(&settings::text, number)?),
            Some(job) => MeetingPlace::Local(UniqueId::derived(&format!("{job} {}", number()))),
            None => MeetingPlace::Local(UniqueId::local()?),
        })
    }

    /// Adds to the error of a job that did not form what its launcher may have left unsaid.
    pub fn advise(&self, mut error: Error) -> Error {
        if let (Error::Timeout { message, .. }, None) = (&mut error, self.spans_hosts) {
            *message += ". The launcher does not say where the ranks are, so they were looked for on \
                this host alone; for several hosts, set SYMWIN_SECRET, and SYMWIN_ROOT unless there \
                is a MASTER_ADDR";
        }
        error
    }
}

/// The host and port of `SYMWIN_ROOT` or else of torch's store, and whether it is the store's.
fn root(variables: Variables<'_>) -> Option<(String, String, bool)> {
    let Some(root) = variables(Setting::Root.name()) else {
        return Some((variables("MASTER_ADDR")?, variables("MASTER_PORT")?, true));
    };
    let (host, port) = root.rsplit_once(':').unwrap_or((&root, ""));
    Some((host.into(), port.into(), false))
}

/// Where the ranks of a job on several hosts meet, which is on the host of rank 0. Each of its
/// communicators has a secret of its own, so a rank that is ahead is turned away, and tries again.
fn rendezvous(variables: Variables<'_>, number: impl FnOnce() -> usize) -> Result<Rendezvous> {
    let (host, port, is_torchs) = root(variables).ok_or_else(|| {
        invalid!("the ranks of this job are on several hosts: set SYMWIN_ROOT to HOST:PORT, on the host of rank 0")
    })?;
    let first = port.parse::<u16>().ok().and_then(|port| port.checked_add(is_torchs.into()));
    let first = first.filter(|&port| port != 0).ok_or_else(|| {
        invalid!("the root is {host:?} with the port {port:?}; set SYMWIN_ROOT to HOST:PORT")
    })?;
    let secret = variables(Setting::Secret.name()).ok_or_else(|| {
        invalid!("the ranks of this job are on several hosts: set SYMWIN_SECRET to the same random text on all")
    })?;
    // Two jobs with one secret and neighbouring ports may call each other's servers.
    let (last, own_port) =
        if is_torchs { (first.saturating_add(PORTS_AFTER_TORCH - 1), first) } else { (first, 0) };
    let number = number();
    let secret = Sha256::digest(format!("{number} {own_port} {secret}")).into();
    Ok(Rendezvous { site: Site::Root { host, ports: first..=last, number }, secret })
}
