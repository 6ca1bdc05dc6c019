//! What each launcher's variables say of this process, and which launcher to believe.
//!
//! Launchers run inside each other, and the inner one leaves the outer one's variables in place.
//! The one that counts is the innermost: that whose variables the fewest ancestors share.

use symwin_hal::settings::Setting;

use super::ancestry::Ancestor;
use crate::base::{Error, Result, invalid};

pub(super) type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Launcher {
    rank: &'static str,
    size: &'static str,
    local_rank: &'static str,
    /// The number of ranks on this host, by the first of these that is set.
    local_size: &'static [&'static str],
    /// The number of hosts.
    hosts: Option<&'static str>,
    /// Variables that together tell one job from another.
    job: &'static [&'static str],
    /// Variables that tell it from an outer launcher which has given the same rank and size.
    marks: &'static [&'static str],
}

pub(super) const SYMWIN_RUN: Launcher = Launcher {
    rank: Setting::Rank.name(),
    size: Setting::Size.name(),
    local_rank: Setting::LocalRank.name(),
    local_size: &[],
    hosts: None,
    job: &[Setting::Job.name()],
    marks: &[Setting::Job.name()],
};

/// torchrun, and those that copy its variables: accelerate, DeepSpeed, Lightning and Ray Train.
pub(super) const TORCHRUN: Launcher = Launcher {
    rank: "RANK",
    size: "WORLD_SIZE",
    local_rank: "LOCAL_RANK",
    local_size: &["LOCAL_SIZE", "LOCAL_WORLD_SIZE"],
    hosts: None,
    job: &["MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"],
    marks: &["TORCHELASTIC_RUN_ID", "CROSS_SIZE"],
};

const OPEN_MPI: Launcher = Launcher {
    rank: "OMPI_COMM_WORLD_RANK",
    size: "OMPI_COMM_WORLD_SIZE",
    local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
    local_size: &["OMPI_COMM_WORLD_LOCAL_SIZE"],
    hosts: None,
    job: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
    marks: &["PMIX_NAMESPACE"],
};

/// MPICH and its relatives, or `srun --mpi=pmi2`.
const PMI: Launcher = Launcher {
    rank: "PMI_RANK",
    size: "PMI_SIZE",
    local_rank: "MPI_LOCALRANKID",
    local_size: &["MPI_LOCALNRANKS"],
    hosts: None,
    job: &[],
    marks: &[],
};

/// A batch script has a rank too, but only what srun starts has a step.
const SRUN: Launcher = Launcher {
    rank: "SLURM_PROCID",
    size: "SLURM_STEP_NUM_TASKS",
    local_rank: "SLURM_LOCALID",
    local_size: &[],
    hosts: Some("SLURM_STEP_NUM_NODES"),
    job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    marks: &["SLURM_STEP_ID"],
};

/// Where the ancestors do not decide, the earlier one counts as the inner.
const LAUNCHERS: [&Launcher; 5] = [&SYMWIN_RUN, &TORCHRUN, &OPEN_MPI, &PMI, &SRUN];

/// What one launcher says of this process.
#[derive(Clone, Copy, Debug)]
pub(super) struct Claim {
    pub launcher: &'static Launcher,
    pub rank: usize,
    pub size: usize,
    pub local_rank: Option<usize>,
    /// Whether the job is on several hosts, if the launcher says.
    pub spans_hosts: Option<bool>,
}

fn number(variables: Variables<'_>, name: &str) -> Result<Option<usize>> {
    let parse =
        |text: String| text.parse().map_err(|_| invalid!("{name} is {text:?}, not a number"));
    variables(name).map(parse).transpose()
}

impl Launcher {
    fn claim(&'static self, variables: Variables<'_>) -> Result<Option<Claim>> {
        let number = |name: &str| number(variables, name);
        let Some(size) = number(self.size)? else { return Ok(None) };
        let local_rank = number(self.local_rank)?;
        let local_size = self.local_size.iter().find_map(|name| number(name).transpose());
        let local_size = local_size.transpose()?;
        // Lightning gives no RANK.
        let node = if *self == TORCHRUN { number("NODE_RANK").unwrap_or(None) } else { None };
        let first =
            node.and_then(|node| node.checked_mul(local_size.or((node == 0).then_some(0))?));
        let counted = first.zip(local_rank).map(|(first, local)| first.saturating_add(local));
        let Some(rank) = number(self.rank)?.or(counted) else { return Ok(None) };
        let hosts = self.hosts.map(number).transpose()?.flatten();
        let spans_hosts = hosts.map(|hosts| hosts > 1).or(local_size.map(|local| local < size));
        Ok(Some(Claim { launcher: self, rank, size, local_rank, spans_hosts }))
    }

    /// How many processes lie between this one and the launcher.
    fn depth(&self, variables: Variables<'_>, ancestors: &[Ancestor]) -> usize {
        let names = || [self.rank, self.size].into_iter().chain(self.marks.iter().copied());
        let is_alike = |above: &&Ancestor| names().all(|it| above.variable(it) == variables(it));
        ancestors.iter().take_while(is_alike).count()
    }

    /// The same on every rank of the job that is on this host, and on no other process.
    pub fn job(&self, variables: Variables<'_>, ancestors: &[Ancestor]) -> String {
        let names: Vec<_> = self.job.iter().filter_map(|name| variables(name)).collect();
        if !names.is_empty() {
            return names.join(" ");
        }
        // The launcher is the nearest process that has no rank itself, as a wrapper script has.
        let launcher = ancestors.iter().find(|above| above.variable(self.rank).is_none());
        format!("process {}", launcher.map_or(0, |launcher| launcher.pid))
    }
}

/// The claim of the innermost launcher, or `None` if no launcher has started this process.
pub(super) fn innermost(variables: Variables<'_>, ancestors: &[Ancestor]) -> Result<Option<Claim>> {
    let mut claims = Vec::new();
    for launcher in LAUNCHERS {
        claims.extend(launcher.claim(variables)?);
    }
    let inner = (claims.iter().copied())
        .min_by_key(|claim| (claim.launcher.depth(variables, ancestors), claim.size == 1));
    let Some(mut inner) = inner else {
        return missing_rank(variables, &claims)
            .or_else(|| missing_size(variables))
            .map_or(Ok(None), Err);
    };
    if let Some(error) = missing_rank(variables, &claims).filter(|_| inner.size == 1) {
        return Err(error);
    }
    // Launchers that agree describe one job, as srun and its PMI do, and one may know more of it.
    for other in claims.iter().filter(|other| (other.rank, other.size) == (inner.rank, inner.size))
    {
        if inner.launcher != &SYMWIN_RUN {
            inner.local_rank = inner.local_rank.or(other.local_rank);
            inner.spans_hosts = inner.spans_hosts.or(other.spans_hosts);
        }
    }
    Ok(Some(inner))
}

/// The error for a job of several ranks that does not say which one this is.
fn missing_rank(variables: Variables<'_>, claims: &[Claim]) -> Option<Error> {
    let is_silent = |launcher: &&Launcher| claims.iter().all(|claim| claim.launcher != *launcher);
    LAUNCHERS.into_iter().filter(is_silent).find_map(|Launcher { rank, size: name, .. }| {
        let size = number(variables, name).ok()?.filter(|&size| size > 1)?;
        Some(invalid!(
            "{name} is {size}, and {rank} is not set: set {rank} to this process's number, from 0 \
             to {}, or unset {name} for a job of one rank",
            size - 1
        ))
    })
}

/// The error for a process that is not the first of its job, and is not told how many there are.
fn missing_size(variables: Variables<'_>) -> Option<Error> {
    let ranks = LAUNCHERS.map(|launcher| (launcher.rank, launcher.size));
    let others = [(TORCHRUN.local_rank, TORCHRUN.size), ("PMIX_RANK", TORCHRUN.size)];
    // Lightning's spawned ranks get no size. A platform may number its nodes for any program.
    let node = variables(TORCHRUN.local_rank).map(|_| ("NODE_RANK", TORCHRUN.size));
    ranks.into_iter().chain(others).chain(node).find_map(|(name, size)| {
        let rank = number(variables, name).ok()?.filter(|&rank| rank > 0)?;
        Some(invalid!(
            "{name} is {rank}, and {size} is not set: set RANK and WORLD_SIZE for each process of \
             the job, or unset {name} for a job of one rank"
        ))
    })
}
