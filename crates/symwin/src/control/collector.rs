//! How `symwin run --trace` gets the records of a whole run.
//!
//! It listens on an abstract socket that is named after its job. A rank that finds that socket keeps
//! its record in shared memory, and hands the launcher the descriptor. So nothing is sent while the job
//! runs, and a rank that is killed loses nothing.

use std::os::fd::AsFd;

use symwin_hal::settings::Setting;

use super::deadline::{Deadline, Limits};
use super::id::private_name;
use super::unix::{Lost, UnixListener, UnixSocket};
use crate::base::{Result, invalid};
use crate::trace::{Log, Record, Timeline, Timing};

fn socket_name(job: &str) -> String {
    private_name(&format!("{job} trace"))
}

/// The record for a rank that has just met the others.
pub(super) fn new_record(limits: &Limits, timing: Timing) -> Result<Record> {
    if Setting::Record.switch()? == Some(false) {
        return Record::new(Timing::Off);
    }
    let connect =
        |job: std::ffi::OsString| UnixSocket::try_connect(&socket_name(&job.to_string_lossy()));
    let Some(socket) = Setting::Job.value().map(connect).transpose()?.flatten() else {
        return Record::new(timing);
    };
    let (memory, log) = (Record::create_shared()?, limits.seat.empty_log(true));
    let record = Record::shared(memory.as_fd(), timing)?;
    record.set_name(log.name.as_deref());
    // A launcher that has gone wants no trace.
    let _ = socket.send(&log, &[memory.as_fd()], &mut Deadline::before_group(limits))?;
    Ok(record)
}

/// For `symwin run --trace`: takes in the record of each rank of each communicator of a job.
#[doc(hidden)]
pub struct Collector {
    listener: UnixListener,
    callers: Vec<UnixSocket>,
    records: Vec<(Log, Record)>,
}

impl Collector {
    pub fn open(job: &str) -> Result<Self> {
        let listener = UnixListener::bind(&socket_name(job))?;
        let listener = listener.ok_or_else(|| invalid!("the job is being traced already"))?;
        Ok(Self { listener, callers: Vec::new(), records: Vec::new() })
    }

    /// Takes what has come, without waiting. Call it every few milliseconds.
    pub fn poll(&mut self) -> Result<()> {
        while let Some(caller) = self.listener.try_accept()? {
            self.callers.push(caller);
        }
        for caller in std::mem::take(&mut self.callers) {
            match caller.try_receive::<Log>()? {
                Ok(Some((log, memory))) => {
                    let record =
                        memory.first().map(|it| Record::shared(it.as_fd(), Timing::Queued));
                    self.records.extend(record.transpose()?.map(|record| (log, record)));
                }
                Ok(None) => self.callers.push(caller),
                Err(Lost) => {}
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Timeline> {
        self.poll()?;
        let copy = |(log, record): (Log, Record)| {
            let mut log = record.copy(usize::MAX, Log { name: record.name(), ..log });
            log.join_runs();
            log
        };
        Ok(Timeline::new(self.records.into_iter().map(copy).collect()))
    }
}

impl std::fmt::Debug for Collector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Collector(records={})", self.records.len())
    }
}
