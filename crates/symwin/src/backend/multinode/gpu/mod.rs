//! GPU ranks on several hosts.
//!
//! Each rank has two back ends on its group: that of its GPU, for the mapped peers, and that of the
//! CPU ranks of several hosts, for what the hosts tell each other. Data goes between the hosts
//! through NCCL, and puts through the proxy.

mod collectives;
mod messages;
mod one_sided;
mod round;

use std::sync::Arc;

use serde_json::Value;
use symwin_hal::settings::Setting;

use self::collectives::Position;
use self::one_sided::RunningProxy;
use super::cpu::MultinodeCpu;
use super::delegate;
use crate::backend::gpu::GpuBackend;
use crate::backend::handle::BackendHandle;
use crate::base::{Config, Result, Stream, View};
use crate::control::{LocalGroup, Peers, UniqueId, on_rank};
use crate::engine::{Access, Backend, Collective, NewSlot, RemoteSlot, Upcoming, Usage, Work};
use crate::memory::{ExposedPart, HandleSource, Symmetric, WindowLease, Windows};
use crate::plan::{Interconnect, Kind, Signature, Topology};
use crate::transport::moe::open_remote_slot;
use crate::transport::nccl::{NcclCall, NcclTransport};

pub(crate) struct MultinodeGpu {
    nccl: NcclTransport,
    /// The group's kernels. In it, ranks have numbers from 0.
    local: GpuBackend,
    /// The network, the heartbeat, and exchanges between the hosts. It never sees a GPU's memory.
    host: MultinodeCpu,
    /// From the first window on.
    proxy: Option<RunningProxy>,
    group: Arc<LocalGroup>,
    topology: Topology,
    /// The stream of the messages that wait to be launched together.
    posted_on: Option<Stream>,
}

impl MultinodeGpu {
    /// Collective. Joins the hosts' GPUs.
    pub fn start(
        local: GpuBackend,
        mut host: MultinodeCpu,
        config: &Config,
    ) -> Result<BackendHandle> {
        let (group, calls, barrier) =
            (host.network.group.clone(), config.calls_made, Signature::of(Kind::Barrier));
        let own = Setting::EagerConnect
            .switch()
            .and_then(|is_eager| NcclTransport::make_ids(&local.rank, is_eager == Some(true)));
        let own = own.map_err(|error| on_rank(error, group.own_rank()));
        let ids =
            host.share_value(calls, barrier, &own)?.into_iter().collect::<Result<Vec<_>>>()?;
        let network = Some(host.network.for_other_threads());
        let nccl = NcclTransport::new(&local.rank, &ids[0], network, calls.wrapping_sub(1));
        let nccl = nccl.map_err(|error| group.give_up(error))?;
        let topology = Topology::new(group.world_size(), Interconnect::GpuNetwork(group.size));
        let topology = Topology { allows_nccl: !config.resolve_reproducible()?, ..topology };
        let mut backend = BackendHandle::new(Self {
            nccl,
            local,
            host,
            proxy: None,
            group,
            topology,
            posted_on: None,
        });
        // NCCL connects for the handshake now, so that no later one waits for a peer on the host.
        backend.submit(calls, Work::Collective(Collective::bare(barrier)))?;
        backend.await_collectives().map(|()| backend)
    }

    /// Queues collective `number`, whose data `body` moves.
    fn call(
        &mut self,
        number: u64,
        request: &Collective<'_>,
        body: impl Fn(&Position<'_>, &mut NcclCall<'_>) -> Result<()>,
    ) -> Result<()> {
        self.with_puts(request.signature.kind, |Self { nccl, local, host, group, .. }| {
            let (hosts, rank, size) =
                (&host.network.membership.hosts, group.own_rank(), group.world_size());
            let position = Position { hosts, local_ranks: group.ranks(), rank, size };
            nccl.call(&mut local.rank, number, request, |call| body(&position, call))
        })
    }

    fn queue(&mut self, number: u64, work: Work<'_>) -> Result<()> {
        if !matches!(work, Work::Message(_)) {
            self.flush()?;
        }
        // No algorithm between hosts asks whether a buffer is in a window.
        let topology = self.topology;
        let select = |call: &Collective<'_>| call.select(topology, &Windows::default()).algorithm;
        match work {
            Work::Collective(collective) => {
                let algorithm = select(&collective);
                self.group.record.note_algorithm(algorithm);
                self.call(number, &collective, |position, call| position.run(call, algorithm))
            }
            Work::ReduceNorm(norm) => {
                let whole = Collective {
                    input: &norm.x,
                    output: &norm.out,
                    options: Some(&norm.options()),
                    ..Collective::bare(norm.signature())
                };
                self.call(number, &whole, |position, call| {
                    call.sum_and_normalize(norm, |sum| position.run(sum, select(sum.request)))
                })
            }
            Work::Message(message) => self.post(number, message),
            Work::Access(Access { peer, .. }) => {
                self.expect_access(peer);
                self.local.submit(number, work)
            }
            Work::Route(_) | Work::Exchange(_) => self.local.submit(number, work),
        }
    }
}

impl Backend for MultinodeGpu {
    delegate! {
        fn set_stream(&mut, stream: Option<Stream>) -> ();
        fn refuse_capture(&, call: &str) -> Result<()>;
        fn fork(&mut) -> Result<()>;
        fn join(&mut) -> Result<()>;
        fn handles(&) -> &Arc<HandleSource>;
        fn windows(&) -> &Windows;
        fn windows_mut(&mut) -> &mut Windows;
        fn allocate(&, bytes: usize, peers: &mut Peers<'_>) -> Result<Result<Symmetric>>;
        fn allocate_private(&, bytes: usize) -> Result<Symmetric>;
        fn collect_garbage(&) -> ();
        fn copy(&mut, from: &View<'_>, to: &View<'_>) -> Result<()>;
        fn suspend(&mut) -> Result<()>;
        fn shut_out(&mut, lost: &[usize]) -> ();
    }

    fn topology(&self) -> Topology {
        self.topology
    }

    fn local_topology(&self) -> Topology {
        self.local.topology()
    }

    #[inline]
    fn check(&self) -> Result<()> {
        self.nccl.check().and_then(|()| self.local.check())
    }

    fn submit(&mut self, number: u64, work: Work<'_>) -> Result<()> {
        self.group.clone().listening(|| self.queue(number, work))
    }

    fn synchronize(&mut self) -> Result<()> {
        let queued = self.settle_puts().and(self.complete_all());
        let awaited = self.local.synchronize();
        self.nccl.publish_call();
        self.nccl.check().and(queued).and(awaited)
    }

    fn await_collectives(&mut self) -> Result<()> {
        let awaited = self.flush().and(self.local.await_collectives());
        self.nccl.publish_call();
        self.nccl.check().and(awaited)
    }

    fn complete(&mut self, ticket: u64) -> Result<()> {
        self.group.clone().listening(|| self.complete_message(ticket))
    }

    fn test(&mut self, ticket: u64) -> Result<bool> {
        self.flush()?;
        self.nccl.review_started(ticket);
        let done = self.nccl.has_finished(ticket).map_or_else(|| self.local.test(ticket), Ok)?;
        self.nccl.check().map(|()| done)
    }

    fn has_released(&self, ticket: u64) -> bool {
        self.nccl
            .has_finished(ticket)
            .unwrap_or_else(|| !self.nccl.has_posted() && self.local.has_released(ticket))
    }

    fn has_finished(&self, ticket: u64) -> bool {
        self.nccl.has_finished(ticket).unwrap_or_else(|| self.local.has_finished(ticket))
    }

    fn prepare(&mut self, upcoming: Upcoming<'_>) -> Result<()> {
        match upcoming {
            Upcoming::Window(_) => self.start_proxy(),
            Upcoming::Experts(_) => self.local.prepare(upcoming),
        }
    }

    fn usage(&self) -> Usage {
        let (local, host, (sent, connections)) =
            (self.local.usage(), self.host.usage(), self.nccl.traffic());
        let (sent, connections) = (host.sent + sent, host.connections + connections);
        Usage { persistent: local.persistent + self.nccl.bytes(), sent, connections, ..local }
    }

    fn share(
        &mut self,
        call: (u64, Signature),
        value: Value,
        peers: &mut Peers<'_>,
    ) -> Result<Vec<Value>> {
        self.host.share(call, value, peers)
    }

    fn share_id(&mut self, members: &[usize]) -> Result<Option<UniqueId>> {
        self.host.share_id(members)
    }

    fn expose(&mut self, id: u64, part: ExposedPart) -> Result<Option<Arc<WindowLease>>> {
        Ok(Some(self.host.windows.parts.insert(id, part, self.group.world_size())))
    }

    fn open_slot(
        &mut self,
        slot: &NewSlot<'_>,
        peers: &mut Peers<'_>,
    ) -> Result<Result<Option<RemoteSlot>>> {
        let network = (&mut self.host.network, &self.host.moe_sent);
        Ok(open_remote_slot(slot, network, Some(self.local.rank.gpu), peers)?.map(Some))
    }

    fn cancel_transfers(&mut self) {
        self.host.cancel_transfers();
    }

    fn resume(&mut self, peers: &mut Peers<'_>) -> Result<Result<()>> {
        let own = self.local.resume(peers)?;
        let all =
            self.host.share_value(self.nccl.last_good_call(), Signature::of(Kind::Resume), &own)?;
        match all.into_iter().collect::<Result<()>>() {
            Err(error) if own.is_ok() => self.local.suspend().map(|()| Err(error)),
            all => Ok(all),
        }
    }

    fn quiesce(&mut self, calls: u64, excluded: &[usize]) -> Result<u64> {
        self.nccl.exclude(excluded);
        self.local.quiesce(calls, excluded)?;
        self.host.quiesce(calls, excluded)?;
        self.nccl.publish_call();
        self.nccl.end(false);
        Ok(self.nccl.last_good_call())
    }

    fn abandon(&mut self) -> Result<()> {
        self.nccl.exclude(&Vec::from_iter(0..self.group.world_size()));
        self.local.abandon()
    }

    fn drop_messages(&mut self) {
        self.nccl.give_up_started();
        self.local.drop_messages();
    }

    /// Also tells the other hosts how far the GPU has come, which they need if the rank then leaves.
    fn is_idle(&self) -> bool {
        let is_idle = self.local.is_idle();
        self.nccl.publish_call();
        is_idle
    }

    fn close(self: Box<Self>) {
        let Self { mut nccl, local, mut host, proxy, group, .. } = *self;
        // NCCL may still hold what this rank sent last, until every rank has finished.
        let close = Signature::of(Kind::Close);
        nccl.end(group.has_closed() && host.share_value(nccl.last_good_call(), close, &()).is_ok());
        drop(nccl);
        Box::new(local).close();
        proxy.into_iter().for_each(RunningProxy::close);
        Box::new(host).close();
    }
}
