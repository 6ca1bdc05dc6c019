//! Starting a process for each rank, and seeing all of them end.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{
    Pid, Signal, getpid, getppid, kill_process, kill_process_group, set_parent_process_death_signal,
};
use symwin::{Collector, Error, ExitNotice, Result, UniqueId};
use symwin_hal::log::print;
use symwin_hal::settings::Setting;

use crate::mps::Daemon;
use crate::trace::Outputs;

/// How long the other ranks get, first to report a failure by themselves, and then to obey SIGTERM.
/// Under MPS this matters: killing a client in mid-kernel can leave the GPU unusable for the rest.
const GRACE: Duration = Duration::from_secs(3);

pub struct Launch<'a> {
    pub ranks: usize,
    /// The first of them among the ranks of all hosts, and the number of those.
    pub place: (usize, usize),
    pub device: Option<&'a str>,
    pub mps: bool,
    /// Whether the other ranks go on when one has failed.
    pub keep_going: bool,
    /// More variables for every rank.
    pub variables: &'a [(&'static str, OsString)],
    /// The program and its arguments, which go to it as they are: no shell sees them.
    pub command: &'a [OsString],
}

/// Dropping this kills the ranks that are still running.
struct Ranks {
    job: String,
    collector: Option<Collector>,
    running: Vec<(usize, Child)>,
    /// The first failure after which no rank has ended with the status 0.
    unsurvived: Option<ExitStatus>,
    notice: Option<ExitNotice>,
}

impl Launch<'_> {
    /// Gives the exit status of the first rank that failed. It is zero if none did. In a job that is to keep
    /// going, a failure does not count once another rank has come to a good end after it.
    pub fn run(&self) -> Result<u8> {
        self.run_traced(Outputs::default())
    }

    /// The same, with the ranks' calls written to `outputs`, however they end.
    pub fn run_traced(&self, outputs: Outputs<'_>) -> Result<u8> {
        outputs.check_writable()?;
        let signal = Arc::new(AtomicUsize::new(0));
        for number in
            [libc::SIGINT, libc::SIGTERM, libc::SIGHUP].into_iter().filter(|&n| !is_ignored(n))
        {
            signal_hook::flag::register_usize(number, signal.clone(), number as usize)
                .map_err(|error| Error::os("sigaction", error))?;
        }
        let daemon = self.mps.then(Daemon::start).transpose()?;
        let job = hex::encode(&UniqueId::local()?.as_bytes()[..40]);
        let collector = outputs.are_wanted().then(|| Collector::open(&job)).transpose()?;
        let mut ranks =
            Ranks { job, collector, running: Vec::new(), unsurvived: None, notice: None };
        for rank in 0..self.ranks {
            let mut command = self.command(rank, &ranks.job);
            if let Some(daemon) = &daemon {
                daemon.admit(&mut command);
            }
            let program = self.command[0].display();
            ranks.running.push((
                self.place.0 + rank,
                command.spawn().map_err(|error| Error::os(format!("starting {program}"), error))?,
            ));
        }
        let status = loop {
            let failed = ranks.reap()?;
            let code =
                |status: ExitStatus| status.code().unwrap_or(128 + status.signal().unwrap_or(0));
            if self.keep_going {
                for (rank, status) in failed {
                    print(format_args!("rank {rank} failed ({status}); the others go on"));
                }
            } else if let Some(&(rank, status)) = failed.first() {
                print(format_args!("rank {rank} failed ({status}); ending the others"));
                break code(status);
            }
            match signal.load(Ordering::Relaxed) as i32 {
                0 if ranks.running.is_empty() => break ranks.unsurvived.map_or(0, code),
                0 => std::thread::sleep(Duration::from_millis(2)),
                number => {
                    ranks.signal(Signal::from_named_raw(number).unwrap_or(Signal::TERM));
                    break 128 + number;
                }
            }
        };
        ranks.await_all(GRACE)?;
        ranks.signal(Signal::TERM);
        ranks.await_all(GRACE)?;
        let collector = ranks.collector.take();
        drop(ranks);
        if let Some(collector) = collector {
            outputs.write(&collector.finish()?)?;
        }
        Ok(status as u8)
    }

    fn command(&self, rank: usize, job: &str) -> Command {
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).env("SYMWIN_JOB", job);
        // The names without a prefix are torchrun's.
        let (first, size) = self.place;
        command.envs(["SYMWIN_SIZE", "WORLD_SIZE"].map(|name| (name, size.to_string())));
        command.envs(["SYMWIN_RANK", "RANK"].map(|name| (name, (first + rank).to_string())));
        command.envs(["SYMWIN_LOCAL_RANK", "LOCAL_RANK"].map(|name| (name, rank.to_string())));
        command.env("LOCAL_WORLD_SIZE", self.ranks.to_string());
        // What an outer launcher has said of its own job does not hold for this one.
        command.env_remove("LOCAL_SIZE");
        if Setting::Job.value().is_some() {
            command.env_remove(Setting::Root.name());
        }
        command.envs(self.device.map(|device| ("SYMWIN_DEVICE", device)));
        command.envs(self.variables.iter().cloned());
        if rank > 0 {
            command.stdin(Stdio::null());
        }
        // A group of its own lets a signal reach what a wrapper script has started. Rank 0 must
        // stay in ours to read a terminal.
        if rank > 0 || !std::io::stdin().is_terminal() {
            command.process_group(0);
        }
        let launcher = getpid();
        let die_with_launcher = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if getppid() == Some(launcher) {
                Ok(())
            } else {
                Err(std::io::ErrorKind::Interrupted.into())
            }
        };
        // SAFETY: the closure makes two system calls, and allocates nothing.
        unsafe { command.pre_exec(die_with_launcher) };
        command
    }
}

/// As SIGHUP is under `nohup`.
fn is_ignored(signal: i32) -> bool {
    // SAFETY: this only reads the signal's action, into a local for which zeros are valid.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

impl Ranks {
    /// Forgets the ranks that have ended, and gives those that failed. The likeliest cause comes
    /// first: one that was killed.
    fn reap(&mut self) -> Result<Vec<(usize, ExitStatus)>> {
        if let Some(Err(error)) = self.collector.as_mut().map(Collector::poll) {
            print(format_args!("the trace will lack a rank's calls: {error}"));
        }
        let mut ended = Vec::new();
        for index in (0..self.running.len()).rev() {
            let status = self.running[index].1.try_wait();
            if let Some(status) = status.map_err(|error| Error::os("waitpid", error))? {
                ended.push((self.running.remove(index).0, status));
            }
        }
        ended.sort_by_key(|&(rank, status)| (status.signal().is_none(), status.success(), rank));
        if let Some(&(rank, _)) = ended.first() {
            self.notice.get_or_insert_with(|| ExitNotice::post(&self.job, rank));
        }
        self.unsurvived.take_if(|_| ended.iter().any(|(_, status)| status.success()));
        ended.retain(|(_, status)| !status.success());
        self.unsurvived = self.unsurvived.or(ended.first().map(|&(_, status)| status));
        Ok(ended)
    }

    fn await_all(&mut self, limit: Duration) -> Result<()> {
        let since = Instant::now();
        while !self.running.is_empty() && since.elapsed() < limit {
            std::thread::sleep(Duration::from_millis(5));
            for (rank, status) in self.reap()? {
                print(format_args!("rank {rank} then ended too ({status})"));
            }
        }
        Ok(())
    }

    fn signal(&self, signal: Signal) {
        for (_, child) in &self.running {
            // A child that has not been reaped still owns its id.
            let id = Pid::from_child(child);
            let _ = kill_process_group(id, signal).or_else(|_| kill_process(id, signal));
        }
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        self.running.iter_mut().for_each(|(_, child)| drop(child.wait()));
    }
}
