//! GPU communicators whose ranks are on several hosts.
//!
//! Each rank has two engines on the job of its group: that of its GPU, for the mapped peers, and
//! that of the CPU ranks of several hosts, for what the hosts tell each other. Data goes between
//! the groups over a [`Bridge`] of NCCL, and puts through the [`proxy`].

mod collectives;
pub(crate) mod islands;
mod linger;
mod one_sided;
mod proxy;

use std::ops::Range;
use std::sync::Arc;

use self::collectives::Place;
pub(crate) use self::linger::Lingering;
use crate::bootstrap::{Bootstrap, on_rank};
use crate::engine::{Message, Request};
use crate::gpu::bridge::{Bridge, Call};
use crate::handle::Anchor;
use crate::job::{Job, Patience};
use crate::memory::Symmetric;
use crate::plan::Topology;
use crate::reduce_norm::NormCall;
use crate::signature::{Kind, Signature};
use crate::{Config, Result, Stream, View, gpu};

pub(crate) struct Engine {
    pub job: Arc<Job>,
    pub bridge: Bridge,
    /// Whether NCCL may reduce.
    any_order: bool,
    /// The group's kernels. In it, ranks have numbers from 0.
    pub local: Box<gpu::Engine>,
    /// The network, the relay, and exchanges between the hosts. It never sees a GPU's memory.
    pub host: super::Engine,
    pub reach: Option<one_sided::Reach>,
}

/// Methods that are those of the group's engine.
macro_rules! of_the_group {
    ($(fn $name:ident(&$($mutable:ident)? $(, $argument:ident: $type:ty)*) -> $result:ty;)*) => {$(
        #[inline]
        pub fn $name(&$($mutable)? self $(, $argument: $type)*) -> $result {
            self.local.$name($($argument),*)
        }
    )*};
}

/// The public methods are those of [`crate::engine::Engine`].
impl Engine {
    /// Collective. Joins the groups' GPUs.
    pub fn start(
        job: &Arc<Job>,
        mut local: Box<gpu::Engine>,
        mut host: super::Engine,
        config: &Config,
    ) -> Result<Lingering> {
        let (calls, barrier) = (config.calls_made, Signature::of(Kind::Barrier));
        let own = Bridge::invite(&local).map_err(|error| on_rank(error, job.name(job.rank)));
        let ids = host.exchange(calls, barrier, &own)?.into_iter().collect::<Result<Vec<_>>>()?;
        let bridge = Bridge::new(&mut local, &ids[0], calls.wrapping_sub(1));
        let bridge = bridge.map_err(|error| job.give_up(error))?;
        let (job, any_order) = (job.clone(), config.any_order);
        let mut engine = Lingering::new(Self { job, bridge, any_order, local, host, reach: None });
        // NCCL connects for the opening now, so that no later one waits for a peer on the host.
        Request::bare(calls, barrier, |request| engine.run(request))?;
        engine.await_collectives().map(|()| engine)
    }

    /// The ranks of this rank's group.
    fn near(&self) -> Range<usize> {
        self.host.near()
    }

    of_the_group! {
        fn anchor(&) -> &Arc<Anchor>;
        fn set_stream(&mut, stream: Option<Stream>) -> ();
        fn refuse_capture(&, call: &str) -> Result<()>;
        fn fork(&mut) -> Result<()>;
        fn join(&mut) -> Result<()>;
        fn symmetric(&, bootstrap: &Bootstrap, bytes: usize, patience: &mut Patience<'_>) -> Result<Result<Symmetric>>;
        fn private(&, bytes: usize) -> Result<Symmetric>;
        fn collect_garbage(&) -> ();
        fn copy(&mut, from: &View<'_>, to: &View<'_>) -> Result<()>;
        fn suspend(&mut) -> Result<()>;
    }

    pub fn topology(&self) -> Topology {
        Topology::gpu_hosts(self.job.whole_size(), self.job.size)
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        self.bridge.check().and_then(|()| self.local.check())
    }

    pub fn run(&mut self, request: &Request<'_>) -> Result<()> {
        self.call(request, |place, call| place.run(call))
    }

    /// Queues an `all_reduce_rms_norm` that has at least one row: the sum, and then the rest.
    pub fn run_norm(
        &mut self,
        number: u64,
        signature: Signature,
        norm: &NormCall<'_>,
    ) -> Result<()> {
        Request::bare(number, signature, |bare| {
            let request = Request { input: &norm.x, output: &norm.out, ..*bare };
            self.call(&request, |place, call| call.sum_and_normalize(norm, |sum| place.run(sum)))
        })
    }

    fn call(
        &mut self,
        request: &Request<'_>,
        body: impl Fn(&Place<'_>, &mut Call<'_>) -> Result<()>,
    ) -> Result<()> {
        self.bridge.flush(&mut self.local)?;
        self.with_puts(request.signature.kind, |engine| {
            let Self { job, local, host, bridge, any_order, .. } = engine;
            let (rank, size, any_order) = (job.name(job.rank), job.whole_size(), *any_order);
            let place = Place { groups: &host.groups, near: host.near(), rank, size, any_order };
            bridge.call(local, request, |call| body(&place, call))
        })
    }

    pub fn await_collectives(&mut self) -> Result<()> {
        let awaited = self.bridge.flush(&mut self.local).and(self.local.await_collectives());
        self.bridge.publish_call();
        self.bridge.check().and(awaited)
    }

    pub fn synchronize(&mut self) -> Result<()> {
        let queued = self.settle_puts().and(self.bridge.complete_all(&mut self.local));
        let awaited = self.local.synchronize();
        self.bridge.publish_call();
        self.bridge.check().and(queued).and(awaited)
    }

    pub fn settle(&mut self, calls: u64) -> Result<u64> {
        self.local.settle(calls)?;
        self.host.settle(calls)?;
        self.bridge.publish_call();
        self.bridge.end(false);
        Ok(self.bridge.last_good_call())
    }

    pub fn abandon(&mut self) -> Result<()> {
        self.bridge.shun(&(0..self.job.whole_size()).collect::<Vec<_>>());
        self.local.abandon()
    }

    pub fn check_room(&self, more: usize) -> Result<()> {
        self.bridge.check_room(&self.local, more)
    }

    pub fn post(&mut self, message: Message) -> Result<u64> {
        let far = !self.near().contains(&message.peer);
        let peer = message.peer - if far { 0 } else { self.job.first };
        self.bridge.post(&mut self.local, Message { peer, ..message }, far)
    }

    pub fn release(&mut self, ticket: u64) -> Result<()> {
        self.bridge.release(&mut self.local, ticket)
    }

    pub fn complete(&mut self, ticket: u64) -> Result<()> {
        self.bridge.complete(&mut self.local, ticket)
    }

    pub fn test(&mut self, ticket: u64) -> Result<bool> {
        self.bridge.test(&mut self.local, ticket)
    }

    pub fn has_released(&self, ticket: u64) -> bool {
        self.bridge.has_released(&self.local, ticket)
    }

    pub fn memory(&self) -> (usize, usize) {
        let (scratch, persistent) = self.local.memory();
        (scratch, persistent + self.bridge.bytes())
    }

    pub fn resume(
        &mut self,
        bootstrap: &Bootstrap,
        patience: &mut Patience<'_>,
    ) -> Result<Result<()>> {
        let own = self.local.resume(bootstrap, patience)?;
        let call = self.bridge.last_good_call();
        let all = self.host.exchange(call, Signature::of(Kind::Resume), &own)?;
        match all.into_iter().collect::<Result<()>>() {
            Err(error) if own.is_ok() => self.local.suspend().map(|()| Err(error)),
            all => Ok(all),
        }
    }

    fn close(mut self) {
        if !self.job.origin.forked() {
            // NCCL may still hold what this rank sent last, until every rank has finished.
            let (call, close) = (self.bridge.last_good_call(), Signature::of(Kind::Close));
            let has_met = self.job.board.closed().contains(self.job.rank);
            let is_heard = has_met && self.host.exchange(call, close, &()).is_ok();
            self.bridge.end(is_heard);
        }
        drop(self.bridge);
        self.local.close();
        self.reach.into_iter().for_each(one_sided::Reach::close);
        self.host.close();
    }
}
