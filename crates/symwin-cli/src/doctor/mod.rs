//! `symwin doctor`
//!
//! Each route is tried by a job of its own, so a vendor's library that crashes or hangs takes only
//! that job with it. `routes.rs` says which routes this machine should have, and `trial.rs` is what
//! their ranks run. Started by a launcher, the doctors of all ranks try that job's routes together.
//! `full.rs` goes deeper on those that work, and `page.rs` writes the report.

mod conformance;
mod full;
mod job;
mod litmus;
mod page;
mod routes;
mod trial;

use std::ffi::OsString;
use std::io::{Read, Seek, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use symwin::{Comm, Error, Result, UniqueId};
use symwin_hal::settings::Setting;

use self::trial::{ABSENT, Trial};
use crate::bench::Survey;

/// A job's limit, beyond those of the waits in it.
const TIME_LIMIT: Duration = Duration::from_secs(120);
/// That of all jobs together under `--full`, which leaves time to end the last within five minutes.
const FULL_TIME_LIMIT: Duration = Duration::from_secs(285);

#[derive(clap::Args)]
pub struct Arguments {
    /// Also check every collective on each route, try the GPUs' memory ordering, and time the
    /// collectives beside NCCL. It takes at most five minutes
    #[arg(long)]
    full: bool,
    /// Write the findings as one HTML page, with no host names or addresses
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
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

impl Finding {
    /// Its verdict and its text.
    fn parts(&self) -> (&'static str, &str) {
        match self {
            Self::Works(text) => ("ok", text),
            Self::Absent(text) => ("absent", text),
            Self::Fails(text) => ("FAILED", text),
        }
    }
}

struct Entry {
    section: &'static str,
    route: String,
    finding: Finding,
}

/// Who runs a trial, and on which device.
enum Ranks {
    Processes(usize, String),
    /// The same, with peer access turned off.
    WithoutPeerAccess(usize, String),
    /// Two, which meet on the loopback.
    PosingAsHosts(String),
    /// A child of each doctor of the launcher's job, on the CPU or else on the job's device.
    OfJob {
        on_cpu: bool,
    },
}

/// Tries routes, and prints each finding as it comes.
struct Doctor<'a> {
    /// How to start this program again.
    program: &'a [OsString],
    /// In a job, one rank speaks for each host.
    is_quiet: bool,
    deadline: Option<Instant>,
    section: &'static str,
    entries: Vec<Entry>,
    /// Those that join ranks, and work.
    routes: Vec<(&'static str, Ranks)>,
    survey: Option<Survey>,
}

pub fn main(arguments: &Arguments, program: &[OsString]) -> Result<u8> {
    if let Some(trial) = arguments.trial {
        return trial.run();
    }
    let local_rank = Comm::launched_as()?;
    let mut doctor = Doctor {
        program,
        is_quiet: local_rank > Some(0),
        deadline: arguments.full.then(|| Instant::now() + FULL_TIME_LIMIT),
        section: "Routes",
        entries: Vec::new(),
        routes: Vec::new(),
        survey: None,
    };
    let path = arguments.report.as_ref().filter(|_| !doctor.is_quiet);
    let unwritable =
        |error| Error::os(format!("writing {:?}", path.cloned().unwrap_or_default()), error);
    // Now, so that a bad path does not waste the minutes.
    let file = path.map(std::fs::File::create).transpose().map_err(unwritable)?;
    let whose = match local_rank {
        Some(_) => job::examine(&mut doctor).map(|()| "job"),
        None => routes::examine(&mut doctor).map(|()| "machine"),
    }?;
    if arguments.full {
        full::examine(&mut doctor)?;
    }
    if let Some(mut file) = file {
        let page = page::render(&doctor.entries, doctor.survey.as_ref(), local_rank.is_some())?;
        file.write_all(page.as_bytes()).map_err(unwritable)?;
    }
    match doctor.entries.iter().filter(|it| matches!(it.finding, Finding::Fails(_))).count() {
        0 => doctor.say(format_args!("\nEvery route that this {whose} has works.")).map(|()| 0),
        failures => doctor.say(format_args!("\n{failures} route(s) failed.")).map(|()| 1),
    }
}

impl Doctor<'_> {
    fn say(&self, text: std::fmt::Arguments<'_>) -> Result<()> {
        if self.is_quiet { Ok(()) } else { crate::say(text) }
    }

    fn begin_section(&mut self, section: &'static str) -> Result<()> {
        self.section = section;
        self.say(format_args!("\n{section}:"))
    }

    /// Tells whether the route works.
    fn report(&mut self, route: &str, finding: Finding) -> Result<bool> {
        let ((verdict, text), works) = (finding.parts(), matches!(finding, Finding::Works(_)));
        let text = text.replace('\n', &format!("\n{:32}", ""));
        self.say(format_args!("{verdict:8}{route:24}{text}"))?;
        self.entries.push(Entry { section: self.section, route: route.into(), finding });
        Ok(works)
    }

    /// The same for one that joins `ranks`, which is kept for `--full`.
    fn report_route(
        &mut self,
        route: &'static str,
        ranks: Ranks,
        finding: Finding,
    ) -> Result<bool> {
        let works = self.report(route, finding)?;
        self.routes.extend(works.then_some((route, ranks)));
        Ok(works)
    }

    fn try_route(
        &mut self,
        route: &'static str,
        trial: Trial,
        ranks: Ranks,
        remedy: &str,
    ) -> Result<bool> {
        let finding = self.attempt(trial, &ranks, remedy);
        self.report_route(route, ranks, finding)
    }

    /// Runs `trial` as a job. A failure gives what its ranks said, and then `remedy`.
    fn attempt(&self, trial: Trial, ranks: &Ranks, remedy: &str) -> Finding {
        let left = self.deadline.map(|end| end.saturating_duration_since(Instant::now()));
        let limit = left.map_or(TIME_LIMIT, |left| left.min(TIME_LIMIT));
        if limit.is_zero() {
            return Finding::Fails("the five minutes were over before it could be tried".into());
        }
        let job = match self.job(trial, ranks) {
            Ok(job) => job,
            Err(error) => return Finding::Fails(error.to_string()),
        };
        match output_of(job, limit) {
            Ok((Some(0), said)) => Finding::Works(said),
            Ok((Some(status), said)) if status == i32::from(ABSENT) => Finding::Absent(said),
            Ok((_, said)) => Finding::Fails(format!("{said}\n{remedy}")),
            Err(error) => Finding::Fails(Error::os("starting a job", error).to_string()),
        }
    }

    fn job(&self, trial: Trial, ranks: &Ranks) -> Result<Command> {
        let mut job = Command::new(&self.program[0]);
        job.args(&self.program[1..]);
        let mut launch = |count: usize, device| {
            job.args(["run", "-n", &count.to_string(), "--device", device, "--"])
                .args(self.program);
        };
        match ranks {
            Ranks::Processes(count, device) => launch(*count, device),
            Ranks::WithoutPeerAccess(count, device) => {
                launch(*count, device);
                job.env(Setting::P2p.name(), "0");
            }
            Ranks::PosingAsHosts(device) => {
                launch(2, device);
                job.env(trial::ID, hex::encode(UniqueId::on_interface("lo")?.as_bytes()));
                job.envs([("SYMWIN_INTERFACE", "lo"), ("NCCL_SOCKET_IFNAME", "lo")]);
            }
            Ranks::OfJob { on_cpu } => job::set_apart(&mut job, self.entries.len(), *on_cpu),
        }
        job.args(["doctor", "--trial", &trial.name()]);
        Ok(job)
    }
}

/// The job's exit status, and the distinct lines of its output; after a failure with none, those
/// of its errors. Files, unlike pipes, cannot fill up or be held open by a stray process.
fn output_of(mut job: Command, limit: Duration) -> std::io::Result<(Option<i32>, String)> {
    let (output, errors) = (tempfile::tempfile()?, tempfile::tempfile()?);
    job.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(errors.try_clone()?);
    let (mut launcher, since) = (job.spawn()?, Instant::now());
    let status = loop {
        match launcher.try_wait()? {
            Some(status) => break status,
            None if since.elapsed() < limit => std::thread::sleep(Duration::from_millis(10)),
            None => {
                kill_process(Pid::from_child(&launcher), Signal::TERM)?;
                launcher.wait()?;
                return Ok((None, format!("it did not end within {limit:.0?}")));
            }
        }
    };
    let mut said = distinct_lines(output)?;
    if said.is_empty() && !status.success() {
        said = distinct_lines(errors)?;
    }
    Ok((status.code(), if said.is_empty() { status.to_string() } else { said }))
}

fn distinct_lines(mut file: std::fs::File) -> std::io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.take(1 << 16).read_to_end(&mut bytes)?;
    let (text, mut seen) = (String::from_utf8_lossy(&bytes), std::collections::HashSet::new());
    Ok(Vec::from_iter(text.lines().filter(|&line| seen.insert(line)).take(20)).join("\n"))
}
