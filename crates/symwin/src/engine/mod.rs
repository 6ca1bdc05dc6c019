//! The interface between a communicator and its back end: the [`Work`] that it is given, and the
//! [`Backend`] trait. Calls are validated above it, and run below.

mod exchange;
mod work;

use std::sync::Arc;

use serde_json::Value;

pub(crate) use self::exchange::{
    Exchange, ExchangeArrays, Halves, NewSlot, RemoteSlot, SlotProxy, bad_id, other_routing,
    over_capacity, refusal, unsent, warn_of_masked,
};
pub(crate) use self::work::{
    Access, Collective, Location, Message, ReduceNorm, Route, Scale, Work, announce,
};
use crate::base::{Result, Stream, View};
use crate::control::{Peers, UniqueId};
use crate::memory::{ExposedPart, HandleSource, Symmetric, WindowLease, Windows};
use crate::plan::{Kind, MoePlan, Signature, Topology, TunedSizes};

/// What a rank holds and has sent, in bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    /// What `suspend` gives back, and what stays.
    pub scratch: usize,
    pub persistent: usize,
    /// To other hosts, and over how many connections.
    pub sent: u64,
    pub connections: usize,
}

/// What every rank is about to make, so that now is a safe moment to load its kernels.
#[derive(Clone, Copy)]
pub(crate) enum Upcoming<'a> {
    Window(Kind),
    Experts(&'a MoePlan),
}

/// One rank's way to run calls: on the CPU or a GPU, on one host or several.
///
/// On the CPU a call has finished when it returns, and on a GPU it has been queued. A method's
/// default suits the CPU of one host. Where a collective method gives two results, the inner error
/// is one that all ranks get and survive, such as a lack of memory; the outer one is a fault.
pub(crate) trait Backend: Send {
    fn topology(&self) -> Topology;

    /// That of the ranks that map each other.
    fn local_topology(&self) -> Topology {
        self.topology()
    }

    /// Only a back end of one host takes them.
    fn set_tuned_sizes(&mut self, _sizes: &'static TunedSizes) {}

    /// Fails if the communicator has.
    fn check(&self) -> Result<()>;

    /// Runs or queues `work`, after this rank's earlier calls on any stream. `number` is a message's
    /// ticket, and otherwise that of the last collective, which may be this one.
    fn submit(&mut self, number: u64, work: Work<'_>) -> Result<()>;

    /// Waits until the collectives and messages so far have finished.
    fn synchronize(&mut self) -> Result<()>;

    /// The same, but started messages may stay under way.
    fn await_collectives(&mut self) -> Result<()> {
        Ok(())
    }

    // Messages that have been submitted.

    /// Waits for a message; on a GPU, makes the stream wait.
    fn complete(&mut self, ticket: u64) -> Result<()>;

    /// Makes what progress it can without waiting, and tells whether the message has finished.
    fn test(&mut self, ticket: u64) -> Result<bool>;

    /// Whether a message's buffer may be dropped.
    fn has_released(&self, ticket: u64) -> bool;

    /// Whether a message is known to have finished, so that no stream need wait for it.
    fn has_finished(&self, ticket: u64) -> bool {
        self.has_released(ticket)
    }

    // Streams.

    fn set_stream(&mut self, _stream: Option<Stream>) {}

    /// Refuses a `call` that waits for the device while the stream is being captured.
    fn refuse_capture(&self, _call: &str) -> Result<()> {
        Ok(())
    }

    /// Until `join`, calls go on a stream of this rank's own, after the caller's work so far.
    fn fork(&mut self) -> Result<()> {
        Ok(())
    }

    fn join(&mut self) -> Result<()> {
        Ok(())
    }

    // Memory.

    fn handles(&self) -> &Arc<HandleSource>;

    fn windows(&self) -> &Windows;

    fn windows_mut(&mut self) -> &mut Windows;

    fn prepare(&mut self, _upcoming: Upcoming<'_>) -> Result<()> {
        Ok(())
    }

    /// Collective. Zeroed memory with a part for each rank of the group.
    fn allocate(&self, bytes: usize, peers: &mut Peers<'_>) -> Result<Result<Symmetric>>;

    /// Zeroed memory of this rank alone.
    fn allocate_private(&self, bytes: usize) -> Result<Symmetric>;

    /// Frees the memory that has been dropped, if no collective is in flight.
    fn collect_garbage(&self) {}

    /// Copies between contiguous views of equal size that do not overlap, and waits for the copy.
    fn copy(&mut self, from: &View<'_>, to: &View<'_>) -> Result<()>;

    fn usage(&self) -> Usage;

    // Other hosts.

    /// Collective, as a part of call `number`. Gives every rank's value.
    fn share(
        &mut self,
        _call: (u64, Signature),
        value: Value,
        peers: &mut Peers<'_>,
    ) -> Result<Vec<Value>> {
        peers.share(Ok(value))?
    }

    /// Called by `members` alone. An id for a communicator of them, if they span hosts.
    fn share_id(&mut self, _members: &[usize]) -> Result<Option<UniqueId>> {
        Ok(None)
    }

    /// Lets other hosts reach this rank's part of the window `id`.
    fn expose(&mut self, _id: u64, _part: ExposedPart) -> Result<Option<Arc<WindowLease>>> {
        Ok(None)
    }

    /// Collective. Opens the way from a new slot of the experts to other hosts.
    fn open_slot(
        &mut self,
        _slot: &NewSlot<'_>,
        _peers: &mut Peers<'_>,
    ) -> Result<Result<Option<RemoteSlot>>> {
        Ok(Ok(None))
    }

    /// After a fault: waits until the network touches the buffer of no call so far.
    fn cancel_transfers(&mut self) {}

    // The life cycle.

    fn suspend(&mut self) -> Result<()>;

    /// Collective.
    fn resume(&mut self, peers: &mut Peers<'_>) -> Result<Result<()>>;

    /// Before a shrink: lets this rank's work end, however it does, without waiting for `excluded`.
    /// Gives the number of its last good collective, where the host has made `calls`.
    fn quiesce(&mut self, calls: u64, _excluded: &[usize]) -> Result<u64> {
        Ok(calls)
    }

    /// After a shrink, keeps the `lost` ranks that still live from writing to this rank's windows.
    fn shut_out(&mut self, _lost: &[usize]) {}

    /// Ends this rank's kernels that wait for a peer, and waits for the others.
    fn abandon(&mut self) -> Result<()> {
        Ok(())
    }

    /// The communicator is being dropped, and with it the buffers of its started messages.
    fn drop_messages(&mut self) {}

    /// Whether it can be dropped: its queued calls have run, and its peers know of any fault.
    fn is_idle(&self) -> bool {
        true
    }

    /// Releases everything now. A plain drop leaves a GPU's memory for later.
    fn close(self: Box<Self>) {}
}
