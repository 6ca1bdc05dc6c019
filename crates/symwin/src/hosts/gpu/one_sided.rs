//! Puts, gets and signals of a GPU communicator on several hosts. Each is a kernel, as on one host,
//! and what is for another host goes through the [`proxy`](super::proxy).

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use symwin_kernels::proxy::Kernel;

use super::Engine;
use super::proxy::Proxy;
use crate::Result;
use crate::gpu::Errand;
use crate::hosts::{Part, Tenancy};
use crate::one_sided::Access;
use crate::signature::Kind;

/// What a rank has from its first window on.
pub(crate) struct Reach {
    proxy: Proxy,
    meeting: Errand,
}

impl Reach {
    pub(super) fn close(self) {
        drop(self.meeting);
        self.proxy.join();
    }
}

impl Engine {
    /// Every rank is making a window, so this one's puts have landed and its calls have run.
    pub fn prepare_one_sided(&mut self, _: Kind) -> Result<()> {
        self.host.finish_with_dropped_windows();
        if self.reach.is_none() {
            let (line, parts) = (self.host.line(), self.host.windows.parts.clone());
            let proxy = Proxy::start(&mut self.local, line, parts)?;
            self.reach = Some(Reach { proxy, meeting: self.local.errand(Kernel::Meet)? });
        }
        Ok(())
    }

    /// Lets the other hosts reach this rank's part of a new window.
    pub fn expose(&mut self, id: u64, part: Part) -> Arc<Tenancy> {
        self.host.windows.parts.insert(id, part, self.host.size())
    }

    pub fn access(&mut self, access: &Access<'_>) -> Result<()> {
        if !self.near().contains(&access.peer) {
            self.anchor().may_put.store(true, Relaxed);
            self.reach.iter().for_each(|reach| reach.proxy.rouse());
        }
        self.local.access(access)
    }

    /// Makes the stream wait until the other hosts have carried out this rank's puts and adds.
    pub(super) fn settle_puts(&mut self) -> Result<()> {
        let Some(reach) = self.reach.as_ref().filter(|_| self.anchor().may_put.load(Relaxed))
        else {
            return Ok(());
        };
        reach.proxy.rouse();
        self.local.queue_for_desk(Kernel::Settle)
    }

    /// Queues a `collective` after this rank's puts. A barrier also brings those of every other.
    ///
    /// A peer may still be putting or getting when this rank is in the barrier. Serving that must
    /// need no launch, since the caller's next kernel may have to be loaded, which holds up launches
    /// until the barrier has ended. So a kernel beside it serves until all have come.
    pub(super) fn with_puts(
        &mut self,
        kind: Kind,
        collective: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let Some(reach) = self.reach.as_ref().filter(|_| kind == Kind::Barrier) else {
            return self.settle_puts().and_then(|()| collective(self));
        };
        reach.proxy.rouse();
        let is_beside = self.local.start_beside(&reach.meeting)?;
        let met = collective(self);
        match &self.reach {
            Some(reach) if is_beside => met.and(self.local.rejoin(&reach.meeting)),
            _ => met.and_then(|()| self.local.queue_for_desk(Kernel::Meet)),
        }
    }
}
