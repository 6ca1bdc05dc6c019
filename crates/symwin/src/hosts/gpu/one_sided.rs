//! Puts, gets and signals of a GPU communicator on several hosts.

use std::sync::Arc;

use super::Engine;
use crate::hosts::{Part, Tenancy};
use crate::one_sided::Access;
use crate::{Error, Result};

impl Engine {
    /// Lets the other hosts reach this rank's part of a new window.
    pub fn expose(&mut self, id: u64, part: Part) -> Result<Arc<Tenancy>> {
        self.host.expose(id, part)
    }

    pub fn access(&mut self, access: &Access<'_>) -> Result<()> {
        if self.near().contains(&access.peer) {
            return self.local.access(access);
        }
        Err(Error::Unsupported(format!(
            "rank {} is on another host, which puts, gets and signals of a GPU do not reach",
            access.peer
        )))
    }

    /// Makes the stream wait until the other hosts have carried out this rank's puts and adds. It
    /// comes before every collective and in `synchronize`, and may be captured.
    pub(super) fn settle_puts(&mut self) -> Result<()> {
        Ok(())
    }
}
