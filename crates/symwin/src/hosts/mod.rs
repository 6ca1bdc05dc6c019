//! Communicators whose ranks are on several hosts.
//!
//! A run of consecutive ranks on one host is a *group*. Each group is an ordinary job with the
//! engine of its device, in which ranks have numbers from 0. This engine joins the groups: data goes
//! between them over the [`network`], and faults and deaths through [`control`].

mod collectives;
pub(crate) mod control;
mod experts;
pub(crate) mod gpu;
mod join;
mod line;
mod messages;
mod network;
mod one_sided;
mod opening;
mod parts;
mod piece;
mod shrink;
mod tasks;
mod trade;
mod transport;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::Range;
use std::sync::Arc;

use self::control::Relay;
pub(crate) use self::control::World;
pub(crate) use self::experts::Crossing;
pub(crate) use self::join::start;
pub(crate) use self::line::Vigil;
use self::network::Network;
pub(crate) use self::one_sided::{Order, Orders};
pub(crate) use self::parts::{Part, Tenancy};
use crate::bootstrap::Bootstrap;
use crate::handle::Anchor;
use crate::job::Patience;
use crate::memory::Symmetric;
use crate::plan::Topology;
use crate::{Result, View, cpu};

/// The most ranks of a job on several hosts.
pub(crate) const MAX_RANKS: usize = 1024;

pub(crate) struct Engine {
    /// First, so that no transfer outlives what it uses.
    network: Network,
    pub local: cpu::Engine,
    relay: Relay,
    rank: usize,
    /// The ranks of each group, and which is this rank's.
    groups: Vec<Range<usize>>,
    group: usize,
    /// This host's address.
    pub address: IpAddr,
    /// Room for partial results and for staging.
    scratch: Vec<u8>,
    messages: BTreeMap<u64, messages::Posted>,
    tickets: u64,
    ferried: experts::Sent,
    windows: one_sided::Service,
}

/// The public methods are those of [`crate::engine::Engine`].
impl Engine {
    fn size(&self) -> usize {
        self.network.world.size
    }

    /// The ranks of this rank's group.
    fn near(&self) -> Range<usize> {
        self.groups[self.group].clone()
    }

    pub fn topology(&self) -> Topology {
        Topology::network(self.size())
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        self.local.check()
    }

    pub fn settle(&mut self, calls: u64) -> Result<u64> {
        self.withdraw();
        Ok(calls)
    }

    /// After this, nothing touches the buffer of any call so far.
    pub fn withdraw(&mut self) {
        self.network.withdraw();
    }

    pub fn anchor(&self) -> &Arc<Anchor> {
        self.local.anchor()
    }

    pub fn symmetric(
        &self,
        bootstrap: &Bootstrap,
        bytes: usize,
        patience: &mut Patience<'_>,
    ) -> Result<Result<Symmetric>> {
        self.local.symmetric(bootstrap, bytes, patience)
    }

    pub fn private(&self, bytes: usize) -> Result<Symmetric> {
        self.local.private(bytes)
    }

    pub fn copy(&mut self, from: &View<'_>, to: &View<'_>) -> Result<()> {
        self.local.copy(from, to)
    }

    /// The group's slots carry every call, also that which resumes, so they stay.
    pub fn memory(&self) -> (usize, usize) {
        let (slots, messages) = self.local.memory();
        (collectives::SCRATCH_BYTES, slots + messages)
    }

    pub fn suspend(&mut self) -> Result<()> {
        self.scratch = Vec::new();
        Ok(())
    }

    pub fn resume(&mut self, _: &Bootstrap, _: &mut Patience<'_>) -> Result<Result<()>> {
        Ok(Ok(()))
    }

    pub fn close(self) {
        let Self { mut network, local, relay, .. } = self;
        if !network.job.origin.forked() {
            network.close();
        }
        drop(local);
        relay.join();
    }
}
