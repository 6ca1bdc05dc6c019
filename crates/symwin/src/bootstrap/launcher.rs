//! Reading a process's place in its job from the variables that launchers set.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::UniqueId;
use crate::config::variable;
use crate::{Error, Result, invalid};

struct Launcher {
    rank: &'static str,
    size: &'static str,
    local_rank: &'static str,
    local_size: Option<&'static str>,
    /// Variables that together tell one job from another.
    job: &'static [&'static str],
}

/// The innermost first: `symwin run` or torchrun may itself be started by mpirun or srun.
const LAUNCHERS: [Launcher; 5] = [
    Launcher {
        rank: "SYMWIN_RANK",
        size: "SYMWIN_SIZE",
        local_rank: "SYMWIN_LOCAL_RANK",
        local_size: None,
        job: &["SYMWIN_JOB"],
    },
    Launcher {
        rank: "RANK",
        size: "WORLD_SIZE",
        local_rank: "LOCAL_RANK",
        local_size: Some("LOCAL_WORLD_SIZE"),
        job: &["MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"],
    },
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        local_size: Some("OMPI_COMM_WORLD_LOCAL_SIZE"),
        job: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
    },
    // MPICH, or srun with PMI.
    Launcher {
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        local_size: Some("MPI_LOCALNRANKS"),
        job: &[],
    },
    // A batch script has a rank too, but only what srun starts has a step.
    Launcher {
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        local_rank: "SLURM_LOCALID",
        local_size: None,
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

/// A process's place in its job.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub rank: usize,
    pub size: usize,
    pub local_rank: usize,
    job: Option<String>,
}

impl Place {
    /// With no launcher, the process is a job of one rank.
    pub fn from_env() -> Result<Self> {
        Self::read(&variable)
    }

    /// The id of the job's next communicator. Every rank must ask for them in the same order.
    pub fn next_id(&self) -> Result<UniqueId> {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        match &self.job {
            Some(job) => {
                Ok(UniqueId::derived(&format!("{job} {}", MADE.fetch_add(1, Ordering::Relaxed))))
            }
            None => UniqueId::new(),
        }
    }

    fn read(variable: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        let number = |name: &str| {
            let parse = |text: String| {
                text.parse().map_err(|_| invalid!("{name} is {text:?}, not a number"))
            };
            variable(name).map(parse).transpose()
        };
        for launcher in &LAUNCHERS {
            if variable(launcher.size).is_none() {
                continue;
            }
            let (Some(rank), Some(size)) = (number(launcher.rank)?, number(launcher.size)?) else {
                continue;
            };
            let local_size = launcher.local_size.map(number).transpose()?.flatten();
            let slurm_hosts =
                launcher.rank == "SLURM_PROCID" && number("SLURM_STEP_NUM_NODES")? > Some(1);
            if slurm_hosts || local_size.is_some_and(|local| local < size) {
                return Err(Error::Unsupported(format!(
                    "the {size} ranks of this job are on several hosts, and symwin runs on one"
                )));
            }
            let names: Vec<_> = launcher.job.iter().filter_map(|name| variable(name)).collect();
            let job =
                if names.is_empty() { launching_process(launcher.rank) } else { names.join(" ") };
            let local_rank = number(launcher.local_rank)?.unwrap_or(rank);
            return Ok(Self { rank, size, local_rank, job: (size > 1).then_some(job) });
        }
        Ok(Self { rank: 0, size: 1, local_rank: 0, job: None })
    }
}

/// Names a job by its launcher: the nearest ancestor that was not itself given a rank, as a
/// wrapper script would have been.
fn launching_process(rank_variable: &str) -> String {
    let parent = |pid: &str| {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        Some(status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().to_owned())
    };
    let prefix = format!("{rank_variable}=");
    let has_rank = |pid: &String| {
        let environment = std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        environment.split(|&byte| byte == 0).any(|entry| entry.starts_with(prefix.as_bytes()))
    };
    let mut ancestors = std::iter::successors(parent("self"), |pid| parent(pid));
    format!("process {}", ancestors.find(|pid| !has_rank(pid)).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(environment: &str) -> Result<Place> {
        let entries = || environment.split(' ').filter_map(|entry| entry.split_once('='));
        Place::read(&|name| entries().find(|(key, _)| *key == name).map(|(_, value)| value.into()))
    }

    #[test]
    fn the_innermost_launcher_counts() {
        let place = read("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 RANK=2 WORLD_SIZE=4 MASTER_PORT=9")
            .unwrap();
        assert_eq!(place, Place { rank: 2, size: 4, local_rank: 2, job: Some("9".into()) });
    }

    #[test]
    fn a_batch_script_is_one_rank() {
        assert_eq!(read("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=5").unwrap().size, 1);
    }

    #[test]
    fn a_malformed_variable_is_named() {
        let error = read("RANK=two WORLD_SIZE=4").unwrap_err();
        assert_eq!(error.to_string(), "RANK is \"two\", not a number");
    }

    #[test]
    fn a_job_on_several_hosts_is_refused() {
        for environment in [
            "RANK=0 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2",
            "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=2",
        ] {
            assert!(matches!(read(environment), Err(Error::Unsupported(_))), "{environment}");
        }
    }
}
