//! CPU ranks on several hosts: shared memory within a host, and UCX between hosts.

mod collectives;
mod exchange;
mod handshake;
mod messages;
mod one_sided;
mod piece;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::Value;

use super::delegate;
use crate::backend::cpu::{CpuBackend, reduce_then_normalize};
use crate::base::{Result, View};
use crate::control::{Heartbeat, Peers, Subject, UniqueId};
use crate::engine::{Backend, NewSlot, RemoteSlot, Usage, Work};
use crate::memory::{ExposedPart, HandleSource, Symmetric, WindowLease, Windows};
use crate::plan::{Interconnect, Signature, Topology};
use crate::transport::moe::open_remote_slot;
use crate::transport::ucx::Network;

pub(crate) struct MultinodeCpu {
    /// First, so that no transfer outlives what it uses.
    pub network: Network,
    local: CpuBackend,
    heartbeat: Heartbeat,
    rank: usize,
    /// The ranks of each host, and which is this rank's.
    hosts: Vec<Range<usize>>,
    host: usize,
    /// Room for partial results and for staging.
    scratch: Vec<u8>,
    messages: BTreeMap<u64, messages::Posted>,
    /// The bytes that the experts' proxies have sent.
    pub moe_sent: Arc<AtomicU64>,
    pub windows: one_sided::RemoteWindows,
}

impl MultinodeCpu {
    pub fn new(network: Network, local: CpuBackend, heartbeat: Heartbeat) -> Self {
        let (rank, hosts) = (network.membership.rank, network.membership.hosts.clone());
        let host = hosts.partition_point(|ranks| ranks.end <= rank);
        let (scratch, messages, moe_sent, windows) = Default::default();
        Self { network, local, heartbeat, rank, hosts, host, scratch, messages, moe_sent, windows }
    }

    fn size(&self) -> usize {
        self.network.membership.size
    }

    /// The ranks of this host.
    fn local_ranks(&self) -> Range<usize> {
        self.network.group.ranks()
    }
}

impl Backend for MultinodeCpu {
    delegate! {
        fn check(&) -> Result<()>;
        fn handles(&) -> &Arc<HandleSource>;
        fn windows(&) -> &Windows;
        fn windows_mut(&mut) -> &mut Windows;
        fn allocate(&, bytes: usize, peers: &mut Peers<'_>) -> Result<Result<Symmetric>>;
        fn allocate_private(&, bytes: usize) -> Result<Symmetric>;
        fn copy(&mut, from: &View<'_>, to: &View<'_>) -> Result<()>;
    }

    fn topology(&self) -> Topology {
        Topology::new(self.size(), Interconnect::Network)
    }

    fn local_topology(&self) -> Topology {
        self.local.topology()
    }

    fn submit(&mut self, number: u64, work: Work<'_>) -> Result<()> {
        match work {
            Work::Collective(collective) => self.collective(number, &collective),
            Work::ReduceNorm(norm) => {
                reduce_then_normalize(norm, |step| self.collective(number, step))
            }
            Work::Message(message) => self.post(number, message),
            Work::Access(access) => self.access(&access),
            Work::Route(_) | Work::Exchange(_) => {
                // Started messages go on while an exchange waits.
                self.network.hand_over();
                self.local.submit(number, work)
            }
        }
    }

    fn synchronize(&mut self) -> Result<()> {
        self.check()?;
        let (all, local) = (0..self.network.next_ticket(), &mut self.local.channel.messages);
        self.network.wait(all, Subject::Transfer, Some(local))?;
        self.flush_puts().and_then(|()| self.local.synchronize())
    }

    fn complete(&mut self, ticket: u64) -> Result<()> {
        self.complete_message(ticket)
    }

    fn test(&mut self, ticket: u64) -> Result<bool> {
        self.test_message(ticket)
    }

    fn has_released(&self, ticket: u64) -> bool {
        self.messages.get(&ticket).is_none_or(|&posted| self.is_done(ticket, posted))
    }

    /// The group's slots carry every call, also that which resumes, so they stay.
    fn usage(&self) -> Usage {
        let (local, (sent, connections)) = (self.local.usage(), self.traffic());
        let (persistent, sent) =
            (local.scratch + local.persistent, sent + self.moe_sent.load(Relaxed));
        Usage { scratch: collectives::SCRATCH_BYTES, persistent, sent, connections }
    }

    fn share(
        &mut self,
        (number, signature): (u64, Signature),
        value: Value,
        _: &mut Peers<'_>,
    ) -> Result<Vec<Value>> {
        self.share_value(number, signature, &value)
    }

    fn share_id(&mut self, members: &[usize]) -> Result<Option<UniqueId>> {
        let is_local = members.iter().all(|member| self.local_ranks().contains(member));
        (!is_local).then(|| self.hand_out_id(members)).transpose()
    }

    fn expose(&mut self, id: u64, part: ExposedPart) -> Result<Option<Arc<WindowLease>>> {
        self.serve_windows().map(|()| Some(self.windows.parts.insert(id, part, self.size())))
    }

    fn open_slot(
        &mut self,
        slot: &NewSlot<'_>,
        peers: &mut Peers<'_>,
    ) -> Result<Result<Option<RemoteSlot>>> {
        Ok(open_remote_slot(slot, (&mut self.network, &self.moe_sent), None, peers)?.map(Some))
    }

    fn cancel_transfers(&mut self) {
        self.network.withdraw();
    }

    fn suspend(&mut self) -> Result<()> {
        self.scratch = Vec::new();
        Ok(())
    }

    fn resume(&mut self, _: &mut Peers<'_>) -> Result<Result<()>> {
        Ok(Ok(()))
    }

    fn quiesce(&mut self, calls: u64, _excluded: &[usize]) -> Result<u64> {
        self.cancel_transfers();
        Ok(calls)
    }

    fn shut_out(&mut self, lost: &[usize]) {
        self.await_incoming_put();
        self.local.shut_out(lost);
    }

    fn close(self: Box<Self>) {
        let Self { mut network, local, heartbeat, .. } = *self;
        network.close();
        drop(local);
        heartbeat.join();
    }
}
