//! `symwin doctor`
//!
//! Each route is tried by a job of its own, so a vendor's library that crashes or hangs takes only
//! that job with it. `routes.rs` says which routes this machine should have, and `trial.rs` is what
//! their ranks run.

mod routes;
mod trial;

use std::ffi::OsString;
use std::io::{Read, Seek};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use symwin::{Error, Result};

use self::trial::Trial;

/// A job's limit, beyond those of the waits in it.
const TIME_LIMIT: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Arguments {
    /// Be one rank of a trial
    #[arg(long, hide = true)]
    trial: Option<Trial>,
}

/// What became of a route.
enum Finding {
    Works(String),
    /// Something optional is not there. The text says how to get it.
    Absent(String),
    Fails(String),
}

/// Tries routes, and prints each finding as it comes.
struct Doctor<'a> {
    /// How to start this program again.
    program: &'a [OsString],
    failures: usize,
}

pub fn main(arguments: &Arguments, program: &[OsString]) -> Result<u8> {
    if let Some(trial) = arguments.trial {
        return trial.run();
    }
    let mut doctor = Doctor { program, failures: 0 };
    routes::examine(&mut doctor)?;
    match doctor.failures {
        0 => crate::say("\nEvery route that this machine has works.").map(|()| 0),
        failures => crate::say(format_args!("\n{failures} route(s) failed.")).map(|()| 1),
    }
}

impl Doctor<'_> {
    /// Tells whether the route works.
    fn report(&mut self, route: &str, finding: Finding) -> Result<bool> {
        let (verdict, text) = match &finding {
            Finding::Works(text) => ("ok", text),
            Finding::Absent(text) => ("absent", text),
            Finding::Fails(text) => ("FAILED", text),
        };
        self.failures += usize::from(matches!(finding, Finding::Fails(_)));
        let text = text.replace('\n', &format!("\n{:32}", ""));
        crate::say(format_args!("{verdict:8}{route:24}{text}"))?;
        Ok(matches!(finding, Finding::Works(_)))
    }

    /// Runs `trial` as a job. A failure gives what its ranks said, and then `remedy`.
    fn attempt(&self, trial: Trial, (ranks, device): (usize, &str), remedy: &str) -> Finding {
        let mut job = Command::new(&self.program[0]);
        job.args(&self.program[1..]).args(["run", "-n", &ranks.to_string(), "--device", device]);
        job.arg("--").args(self.program).args(["doctor", "--trial", &trial.name()]);
        match output_of(job) {
            Ok((true, said)) => Finding::Works(said),
            Ok((false, said)) => Finding::Fails(format!("{said}\n{remedy}")),
            Err(error) => Finding::Fails(Error::os("starting a job", error).to_string()),
        }
    }
}

/// Whether the job succeeded, and the distinct lines of its output; after a failure with none,
/// those of its errors. Files, unlike pipes, cannot fill up or be held open by a stray process.
fn output_of(mut job: Command) -> std::io::Result<(bool, String)> {
    let (output, errors) = (tempfile::tempfile()?, tempfile::tempfile()?);
    job.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(errors.try_clone()?);
    let (mut launcher, since) = (job.spawn()?, Instant::now());
    let status = loop {
        match launcher.try_wait()? {
            Some(status) => break status,
            None if since.elapsed() < TIME_LIMIT => std::thread::sleep(Duration::from_millis(10)),
            None => {
                kill_process(Pid::from_child(&launcher), Signal::TERM)?;
                launcher.wait()?;
                return Ok((false, format!("it did not end within {TIME_LIMIT:?}")));
            }
        }
    };
    let mut said = distinct_lines(output)?;
    if said.is_empty() && !status.success() {
        said = distinct_lines(errors)?;
    }
    Ok((status.success(), said))
}

fn distinct_lines(mut file: std::fs::File) -> std::io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.take(1 << 16).read_to_end(&mut bytes)?;
    let (text, mut seen) = (String::from_utf8_lossy(&bytes), std::collections::HashSet::new());
    Ok(Vec::from_iter(text.lines().filter(|&line| seen.insert(line)).take(20)).join("\n"))
}
