//! Sending and receiving between two ranks.
//!
//! Messages between a pair arrive in order, and a receive must have the count and dtype of its
//! send. They are apart from the collectives, and have no place in their order.

use std::any::Any;
use std::marker::PhantomData;
use std::sync::{Arc, Weak};

use super::call::Call;
use super::comm::Comm;
use crate::base::{Error, Result, View, ViewMut, invalid};

/// A send or receive that is under way. Its communicator holds the buffer until
/// [`Comm::wait`] gives it back, so dropping this is safe: the message still goes.
#[derive(Debug)]
pub struct Transfer<B> {
    ticket: Arc<u64>,
    buffer: PhantomData<fn() -> B>,
}

/// A send or receive that was not started, with its buffer.
#[derive(Debug)]
#[non_exhaustive]
pub struct Refused<B> {
    /// Why.
    pub error: Error,
    /// The buffer, untouched.
    pub buffer: B,
}

impl<B> std::fmt::Display for Refused<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.error.fmt(f)
    }
}

impl<B: std::fmt::Debug> std::error::Error for Refused<B> {}

impl<B> From<Refused<B>> for Error {
    fn from(refused: Refused<B>) -> Self {
        refused.error
    }
}

/// The buffer of a [`Transfer`].
pub(crate) struct Held {
    ticket: u64,
    handle: Weak<u64>,
    buffer: Box<dyn Any + Send>,
    /// The memory that the message uses, until the caller has been told that it is complete.
    claim: Option<Claim>,
}

struct Claim {
    view: View<'static>,
    peer: usize,
    sends: bool,
}

impl Comm {
    /// Sends `x` to `peer`. It may wait for the receive, so ranks that send to each other, or a
    /// rank that sends to itself, should use a [`Batch`](crate::Batch).
    pub fn send<'a>(&mut self, x: impl Into<View<'a>>, peer: usize) -> Result<()> {
        self.make(Call::send(x, peer))
    }

    /// Receives the next message from `peer` into `x`.
    pub fn recv<'a>(&mut self, x: impl Into<ViewMut<'a>>, peer: usize) -> Result<()> {
        self.make(Call::recv(x, peer))
    }

    /// Starts a [`send`](Self::send). Started messages hold up neither each other nor later calls.
    /// On the CPU they progress during this communicator's calls, and on a GPU by themselves.
    pub fn isend<B>(&mut self, x: B, peer: usize) -> Result<Transfer<B>, Refused<B>>
    where
        B: Send + 'static,
        for<'a> &'a B: Into<View<'a>>,
    {
        self.start(x, |x| Call::send(&*x, peer))
    }

    /// Starts a [`recv`](Self::recv), as [`isend`](Self::isend) starts a send.
    pub fn irecv<B>(&mut self, x: B, peer: usize) -> Result<Transfer<B>, Refused<B>>
    where
        B: Send + 'static,
        for<'a> &'a mut B: Into<ViewMut<'a>>,
    {
        self.start(x, |x| Call::recv(x, peer))
    }

    fn start<B: Send + 'static>(
        &mut self,
        buffer: B,
        call: impl FnOnce(&mut B) -> Call<'_>,
    ) -> Result<Transfer<B>, Refused<B>> {
        let backend = &self.backend;
        self.held
            .retain(|held| held.handle.strong_count() > 0 || !backend.has_released(held.ticket));
        let mut buffer = Box::new(buffer);
        let mut call = call(&mut buffer);
        // SAFETY: the view is only compared with others.
        let view = unsafe { call.buffer().clone().detach() };
        let claim = Some(Claim { view, peer: call.peer, sends: call.sends });
        // SAFETY: the boxed buffer is held, untouched, until the message is complete or withdrawn.
        match self.submit(unsafe { call.request(true) }) {
            Ok(ticket) => {
                let handle = Arc::new(ticket);
                self.held.push(Held { ticket, handle: Arc::downgrade(&handle), buffer, claim });
                Ok(Transfer { ticket: handle, buffer: PhantomData })
            }
            Err(error) => Err(Refused { error, buffer: *buffer }),
        }
    }

    /// Makes what progress it can without waiting, and tells whether the transfer has finished.
    pub fn test<B>(&mut self, transfer: &Transfer<B>) -> Result<bool> {
        let index = self.find(transfer)?;
        self.check()?;
        let is_done = self.backend.test(*transfer.ticket).map_err(|error| self.note(error))?;
        self.held[index].claim.take_if(|_| is_done);
        Ok(is_done)
    }

    /// Whether [`wait`](Self::wait) may have anything to wait for, or to queue on a stream. It makes no
    /// progress and reports no fault, so poll with [`test`](Self::test).
    pub fn must_wait<B>(&self, transfer: &Transfer<B>) -> bool {
        !(self.find(transfer).is_ok()
            && self.backend.has_finished(*transfer.ticket)
            && self.backend.check().is_ok())
    }

    /// Waits for a transfer, and gives its buffer back. On a GPU it is the stream that waits.
    pub fn wait<B: 'static>(&mut self, transfer: Transfer<B>) -> Result<B> {
        let index = self.find(&transfer)?;
        self.check_open()?;
        self.complete(*transfer.ticket)?;
        let buffer = self.held.swap_remove(index).buffer.downcast();
        buffer
            .map(|buffer| *buffer)
            .map_err(|_| invalid!("the transfer has another type of buffer"))
    }

    /// Refuses a call that `reads` what a started receive writes, or `writes` what any started
    /// message uses. Whether that has happened to finish makes no difference, unless nobody can ask.
    #[inline]
    pub(super) fn check_apart_from_transfers(
        &self,
        reads: &View<'_>,
        writes: &View<'_>,
    ) -> Result<()> {
        if self.held.is_empty() { Ok(()) } else { self.check_claims(reads, writes) }
    }

    fn check_claims(&self, reads: &View<'_>, writes: &View<'_>) -> Result<()> {
        for Held { ticket, handle, claim, .. } in &self.held {
            let Some(Claim { view, peer, sends }) = claim else { continue };
            if (view.may_overlap(writes) || !sends && view.may_overlap(reads))
                && (handle.strong_count() > 0 || !self.backend.has_released(*ticket))
                && self.backend.check().is_ok()
            {
                let message = if *sends { "an isend to" } else { "an irecv from" };
                return Err(invalid!(
                    "the call shares memory with {message} rank {peer} that is under way, and one of them writes it; wait for that first, or use another buffer"
                ));
            }
        }
        Ok(())
    }

    /// Notes that the caller has waited for every message.
    pub(super) fn release_claims(&mut self) {
        self.held.iter_mut().for_each(|held| held.claim = None);
    }

    /// Waits for the messages that were started and never waited for.
    pub(crate) fn finish_transfers(&mut self) -> Result<()> {
        if self.held.is_empty() || self.suspended { Ok(()) } else { self.synchronize() }
    }

    fn find<B>(&self, transfer: &Transfer<B>) -> Result<usize> {
        let position =
            self.held.iter().position(|held| held.handle.as_ptr() == Arc::as_ptr(&transfer.ticket));
        position.ok_or_else(|| invalid!("the transfer belongs to another communicator"))
    }

    /// Any error fails the communicator, whose back end then never touches a message again.
    #[inline]
    pub(crate) fn complete(&mut self, ticket: u64) -> Result<()> {
        let outcome = self.group.record.complete(ticket, || self.backend.complete(ticket));
        outcome.map_err(|error| self.fail(error))
    }
}
