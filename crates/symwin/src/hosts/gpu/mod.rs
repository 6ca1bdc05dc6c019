//! GPU communicators whose ranks are on several hosts.
//!
//! Each rank has two engines on the job of its group: that of its GPU, for the mapped peers, and
//! that of the CPU ranks of several hosts, for what the hosts tell each other.

mod one_sided;
mod proxy;

use std::ops::Range;
use std::sync::Arc;

use crate::bootstrap::Bootstrap;
use crate::device_comm::Anchor;
use crate::engine::{Message, Request};
use crate::job::{Job, Patience};
use crate::memory::Symmetric;
use crate::plan::Topology;
use crate::{Error, Result, Stream, View, gpu};

pub(crate) struct Engine {
    pub job: Arc<Job>,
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
    /// The ranks of this rank's group.
    fn near(&self) -> Range<usize> {
        self.host.near()
    }

    of_the_group! {
        fn check(&) -> Result<()>;
        fn anchor(&) -> &Arc<Anchor>;
        fn set_stream(&mut, stream: Option<Stream>) -> ();
        fn refuse_capture(&, call: &str) -> Result<()>;
        fn fork(&mut) -> Result<()>;
        fn join(&mut) -> Result<()>;
        fn symmetric(&, bootstrap: &Bootstrap, bytes: usize, patience: &mut Patience<'_>) -> Result<Result<Symmetric>>;
        fn private(&, bytes: usize) -> Result<Symmetric>;
        fn copy(&mut, from: &View<'_>, to: &View<'_>) -> Result<()>;
        fn memory(&) -> (usize, usize);
        fn suspend(&mut) -> Result<()>;
        fn resume(&mut, bootstrap: &Bootstrap, patience: &mut Patience<'_>) -> Result<Result<()>>;
        fn abandon(&mut) -> Result<()>;
        fn await_collectives(&mut) -> Result<()>;
        fn check_room(&, more: usize) -> Result<()>;
        fn release(&mut, ticket: u64) -> Result<()>;
        fn complete(&mut, ticket: u64) -> Result<()>;
        fn test(&mut, ticket: u64) -> Result<bool>;
        fn has_released(&, ticket: u64) -> bool;
    }

    pub fn topology(&self) -> Topology {
        self.host.topology()
    }

    pub fn run(&mut self, request: &Request<'_>) -> Result<()> {
        if !request.input.is_empty() || !request.output.is_empty() || request.counts.is_some() {
            return Err(Error::Unsupported("GPUs on several hosts move no data yet".into()));
        }
        self.with_puts(request.signature.kind, |engine| {
            engine.local.await_collectives()?;
            engine.host.run(request)
        })
    }

    pub fn post(&mut self, message: Message) -> Result<u64> {
        if !self.near().contains(&message.peer) {
            return Err(Error::Unsupported("GPUs on several hosts move no data yet".into()));
        }
        self.local.post(Message { peer: message.peer - self.job.first, ..message })
    }

    pub fn synchronize(&mut self) -> Result<()> {
        self.settle_puts()?;
        self.local.synchronize()
    }

    pub fn settle(&mut self, calls: u64) -> Result<u64> {
        self.local.settle(calls)?;
        self.host.settle(calls)
    }

    pub fn close(self) {
        self.local.close();
        self.reach.into_iter().for_each(one_sided::Reach::close);
        self.host.close();
    }
}
