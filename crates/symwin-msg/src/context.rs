//! UCX, set up once for any number of workers.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use symwin_hal::{Error, Result};

use crate::wire::Limits;
use crate::{Memory, Options, Worker, ucx};

/// UCX with one set of [`Options`]. Clones share it, and its workers keep it alive.
#[derive(Clone)]
pub struct Context {
    ucx: Arc<ucx::Context>,
    limits: Limits,
}

/// The UCX that this process has loaded.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Library {
    /// The version, as in `1.18.1`.
    pub version: String,
    /// The file that it came from.
    pub path: Option<PathBuf>,
}

impl Library {
    /// Loads UCX if that has not been done: a copy that the process has already, else the file that
    /// `SYMWIN_UCX_LIBRARY` names, else pip's wheel or the system's.
    pub fn load() -> Result<Self> {
        let ucx::library::Ucx { version: (major, minor, patch), path, .. } = ucx::library::load()?;
        Ok(Self { version: format!("{major}.{minor}.{patch}"), path: path.clone() })
    }
}

fn refuse_a_fork(is_fork: bool) -> Result<()> {
    if is_fork {
        let text = "UCX cannot be used in a fork of a process that has used it; start processes \
                    with spawn, fork before the first use of messaging, or set allow_fork";
        return Err(Error::Closed(text.into()));
    }
    Ok(())
}

impl Context {
    /// Loads UCX and finds the transports that it can use.
    pub fn new(options: &Options) -> Result<Self> {
        refuse_a_fork(ucx::fork::forked_after_use() && !options.allow_fork)?;
        Ok(Self { limits: options.limits()?, ucx: Arc::new(ucx::Context::new(&options.ucx)?) })
    }

    /// Starts a worker.
    pub fn worker(&self) -> Result<Worker> {
        refuse_a_fork(self.ucx.origin.forked())?;
        Worker::start(self.ucx.clone(), self.limits)
    }

    /// Whether buffers in `memory` can be sent and received.
    pub fn supports(&self, memory: Memory) -> bool {
        self.ucx.supports(memory)
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("limits", &self.limits).finish_non_exhaustive()
    }
}
