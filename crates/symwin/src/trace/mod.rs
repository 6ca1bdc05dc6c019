//! The record of a rank's calls, which is always on, and what can be read from the ranks' records.
//!
//! `Comm::submit` writes each call to a [`Record`], and a GPU's kernels add a [`Run`] each. A copy of one is a [`Log`], and pure functions make
//! of logs the [`history`] in an error, each rank's [`Lateness`], a [`Timeline`], and the dumps of
//! torch's [`flight_recorder`].

mod clock;
mod entry;
mod flight_recorder;
mod gpu_clock;
pub(crate) mod history;
mod lateness;
mod log;
mod message_waits;
mod record;
mod run;
mod timeline;
mod waiting;

pub(crate) use self::entry::{Entry, Role};
pub(crate) use self::gpu_clock::{GpuClock, Reading};
pub use self::lateness::Lateness;
pub(crate) use self::log::{Activity, Log, wall_clock};
pub(crate) use self::record::{FETCH_TIME, Record, RunSource, Timing, now};
pub(crate) use self::run::{Label, Run};
pub use self::timeline::Timeline;
pub(crate) use self::waiting::WaitingTimes;
