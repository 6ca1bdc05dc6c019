//! Dispatch and combine with the ranks of other hosts, for either device.
//!
//! An engine takes its steps as on one host. In place of a far rank's slot it finds a *mirror* in the
//! [`harbour`], and a thread of each rank, the [`ferry`], carries its steps to the other hosts and
//! fills the mirrors. [`cargo`] says which bytes those are.

mod cargo;
mod ferry;
mod harbour;

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use symwin_kernels::experts::Far;

use self::cargo::Quay;
use self::ferry::{Ferry, Lines};
use self::harbour::Harbour;
use crate::engine::Engine;
use crate::job::Subject;
use crate::memory::Symmetric;
use crate::moe::{Chart, Plan};
use crate::signature::Signature;
use crate::{Comm, Result};

/// The bytes that the ferries of a communicator have sent.
pub(super) type Sent = Arc<AtomicU64>;

/// The way from one slot to the other hosts.
pub(crate) struct Crossing {
    quay: Arc<Quay>,
    ferry: Arc<Ferry>,
    /// The harbour as this rank's device reaches it.
    pub far: Far,
    /// On a GPU, keeps the harbour pinned and the ferry running until queued work has run.
    _pinned: Option<Box<dyn Any + Send + Sync>>,
}

impl Crossing {
    /// Collective, after the ranks have met. `id` names the slot on every rank, and `roster` is the
    /// crossing of the first slot, unless this is that.
    pub fn open(
        comm: &mut Comm,
        (signature, id): (Signature, u64),
        (plan, chart): (&Arc<Plan>, &Chart),
        slot: &Arc<Symmetric>,
        roster: Option<&Self>,
    ) -> Result<Self> {
        let harbour = Harbour::new(plan, chart, matches!(comm.engine, Engine::GpuHosts(_)));
        let memory = comm.with_peers(signature, |engine, peers, patience| {
            super::Engine::of(engine).symmetric(peers, harbour.bytes, patience)
        })?;
        let subject = Subject::Call(comm.calls, signature.pack());
        let lines = super::Engine::of(&mut comm.engine).lines(id, subject);
        let lines = lines.map_err(|error| comm.fail(error))?;
        let crossing = memory.map(Arc::new).and_then(|memory| {
            let quay = Arc::new(Quay {
                plan: plan.clone(),
                map: chart.map,
                far: harbour.for_ferry(memory.base, memory.stride, slot),
                polls: harbour.stages,
                roster: roster.map(|roster| roster.quay.clone()),
                _memory: (memory.clone(), (!harbour.stages).then(|| slot.clone())),
            });
            let ferry = Arc::new(Ferry::start(&comm.job, &quay, lines)?);
            let (base, _pinned) = match &comm.engine {
                Engine::GpuHosts(engine) => {
                    let bytes = memory.stride * plan.near.len();
                    let (base, pinned) = engine.local.pin(&memory, bytes, ferry.clone())?;
                    (base, Some(pinned))
                }
                _ => (memory.base, None),
            };
            let mut far = harbour.for_engine(base, memory.stride, slot);
            far.to_roster = roster.map_or(0, |first| first.far.returns.wrapping_sub(far.returns));
            Ok(Self { quay, ferry, far, _pinned })
        });
        comm.confirm_across(signature, crossing)
    }

    /// Has the ferry look for a new signal, or for a rank that has been masked.
    pub fn wake(&self) {
        self.ferry.wake();
    }

    /// Tells a rank on another host that this one has masked it.
    pub fn expel(&self, rank: usize) {
        self.quay.expel(rank);
        self.wake();
    }

    pub fn is_expelled_by(&self, rank: usize) -> bool {
        self.quay.is_expelled_by(rank)
    }

    /// After this the ferry touches no memory, until [`restart`](Self::restart).
    pub fn stop(&self) {
        self.ferry.stop();
    }

    /// Begins again at the first step. Whatever was under way is discarded when it comes.
    pub fn restart(&self) -> Result<()> {
        self.quay.clear();
        self.ferry.restart()
    }
}

impl super::Engine {
    fn of(engine: &mut Engine) -> &mut Self {
        engine.hosts_mut().expect("only a communicator on several hosts has crossings")
    }

    /// Every rank signals every other in a combine, so all these connections are needed.
    fn lines(&mut self, id: u64, subject: Subject) -> Result<Lines> {
        let (near, size) = (self.near(), self.size());
        let connect = |peer| self.network.endpoint(peer, subject).map(|endpoint| (peer, endpoint));
        let endpoints =
            (near.end..size).chain(0..near.start).map(connect).collect::<Result<_>>()?;
        let (worker, groups) = (self.network.worker.clone(), self.groups.clone());
        Ok(Lines { worker, endpoints, groups, id, sent: self.ferried.clone() })
    }

    pub fn ferried_bytes(&self) -> u64 {
        self.ferried.load(Relaxed)
    }

    /// Lets started messages go on while an exchange waits.
    pub fn beside_messages(&mut self) -> &mut crate::cpu::Engine {
        self.network.hand_over();
        &mut self.local
    }
}
