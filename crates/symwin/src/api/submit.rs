//! The one way from a call to its back end, and the state of a communicator that decides whether a
//! call can be made.

use serde::Serialize;
use serde::de::DeserializeOwned;
use symwin_hal::nvtx;

use super::comm::Comm;
use crate::base::{Error, Result, invalid, unanimous};
use crate::control::{Deadline, Peers, Subject};
use crate::engine::{Backend, Collective, Work};
use crate::plan::{Kind, Signature};
use crate::trace::Entry;

/// A call as its caller has put it.
pub(super) trait Request<'a> {
    /// Refuses bad arguments.
    fn validate(self, comm: &Comm) -> Result<Work<'a>>;
}

/// A step of a batch, or of a call with several steps, whose arguments were validated together.
impl<'a> Request<'a> for Work<'a> {
    #[inline]
    fn validate(self, _: &Comm) -> Result<Work<'a>> {
        Ok(self)
    }
}

/// Shows the call to a profiler, with its arguments and number.
#[cold]
fn open_range(domain: &'static nvtx::Domain, entry: Entry, number: u64) -> nvtx::Range {
    domain.range(entry.to_string(), number)
}

impl Comm {
    /// Validates a call, checks for a fault, numbers and records the call, and hands it to the back end, which
    /// orders it after the earlier ones on any stream. Gives its number, or a message's ticket.
    ///
    /// A call that is refused takes no number, and so was never made.
    #[inline(always)]
    pub(super) fn submit<'a>(&mut self, request: impl Request<'a>) -> Result<u64> {
        let work = request.validate(self)?;
        self.check()?;
        let has_begun = work.dtype_check().map(|check| self.compare_dtype(check)).transpose()?;
        self.group.carry_on(work.is_collective());
        let calls = self.calls.wrapping_add(work.is_collective().into());
        let number = match work {
            Work::Message(_) => {
                self.tickets += 1;
                self.tickets
            }
            _ => calls,
        };
        let record = &self.group.record;
        let entry = work.entry(calls, number);
        let opened = entry.filter(|_| record.is_on()).map(|(it, bytes)| record.open(it, bytes));
        let _range = nvtx::domain().and_then(|domain| Some(open_range(domain, entry?.0, number)));
        if let Err(error) = self.backend.submit(number, work) {
            return Err(self.end_failed(error, opened.is_some(), has_begun.is_some()));
        }
        if opened.is_some() {
            record.close();
        }
        self.calls = calls;
        Ok(number)
    }

    /// Ends a call for which the back end gave an error. Unless that is a fault, it was never made.
    #[cold]
    fn end_failed(&mut self, error: Error, is_recorded: bool, has_begun: bool) -> Error {
        let error = if has_begun { self.group.fail(error) } else { error };
        match (is_recorded, self.group.status.has_fault()) {
            (true, true) => self.group.record.close(),
            (true, false) => self.group.record.discard(),
            (false, _) => {}
        }
        self.note(error)
    }

    /// After this the call cannot be taken back.
    #[cold]
    fn compare_dtype(&mut self, check: Work<'_>) -> Result<()> {
        self.submit(check).map(drop)
    }

    /// Checks that every rank has reached the same call, and waits for all earlier work.
    pub(super) fn meet(&mut self, signature: Signature) -> Result<()> {
        if self.suspended && matches!(signature.kind, Kind::Resume | Kind::Close) {
            self.check_open()?;
            return self.agree(signature, "the call", signature.to_string());
        }
        self.check()?;
        self.backend.refuse_capture(signature.name())?;
        self.submit(Work::Collective(Collective::bare(signature)))?;
        self.meetings += 1;
        self.backend.await_collectives().map_err(|error| self.note(error))
    }

    /// Runs a step of a call that goes through the bootstrap. Its error fails the communicator.
    pub(super) fn with_peers<T>(
        &mut self,
        signature: Signature,
        step: impl FnOnce(&mut dyn Backend, &mut Peers<'_>) -> Result<T>,
    ) -> Result<T> {
        let deadline = Deadline::new(&self.group, Subject::Call(self.calls, signature.pack()));
        step(&mut *self.backend, &mut self.bootstrap.peers(deadline))
            .map_err(|error| self.fail(error))
    }

    /// Every rank's value, as a part of the last collective.
    pub(super) fn share<T: Serialize + DeserializeOwned>(
        &mut self,
        signature: Signature,
        value: T,
    ) -> Result<Vec<T>> {
        let (call, nonsense) =
            ((self.calls, signature), |why| invalid!("a rank sent nonsense: {why}"));
        self.with_peers(signature, |backend, peers| {
            let all = backend.share(call, serde_json::to_value(value).map_err(nonsense)?, peers)?;
            all.into_iter().map(|value| serde_json::from_value(value).map_err(nonsense)).collect()
        })
    }

    /// Keeps what the ranks of this host have made only if those of every host have succeeded.
    pub(super) fn confirm_across<T>(&mut self, signature: Signature, made: Result<T>) -> Result<T> {
        if self.group.membership.is_none() {
            return made;
        }
        let failures = self.share(signature, made.as_ref().err().cloned())?;
        failures.into_iter().flatten().next().map_or(made, Err)
    }

    /// Fails the communicator unless every rank has the same `value`.
    pub(super) fn agree(
        &mut self,
        signature: Signature,
        subject: &str,
        value: String,
    ) -> Result<()> {
        let values = self.share(signature, value)?;
        unanimous(subject, values.into_iter().enumerate()).map_err(|error| self.fail(error))
    }

    /// Whether a call can be made.
    #[inline(always)]
    pub(super) fn check(&mut self) -> Result<()> {
        self.check_open()?;
        self.backend.check().map_err(|error| self.note(error))?;
        if self.suspended {
            Err(invalid!("the communicator is suspended; resume it first"))
        } else {
            Ok(())
        }
    }

    #[inline]
    pub(super) fn check_rank(&self, role: &str, rank: usize) -> Result<()> {
        if rank >= self.size() {
            return Err(invalid!("the {role} is {rank}, and there are {} ranks", self.size()));
        }
        Ok(())
    }

    /// Fails the communicator, and gives its first fault.
    #[cold]
    pub(super) fn fail(&mut self, error: Error) -> Error {
        self.note(self.group.fail(error))
    }

    /// Passes on an error that the caller is about to see.
    #[cold]
    pub(super) fn note(&mut self, error: Error) -> Error {
        self.reported |= self.group.check().is_err_and(|fault| fault == error);
        if self.group.status.has_fault() {
            self.group.notice.give();
            self.backend.cancel_transfers();
        }
        error
    }

    #[inline]
    pub(super) fn check_open(&self) -> Result<()> {
        if self.ended {
            return Err(Error::Closed(
                "this communicator has been shrunk; use the one that came of it".into(),
            ));
        }
        self.check_process()
    }

    #[inline]
    pub(super) fn check_process(&self) -> Result<()> {
        if self.group.origin.forked() {
            return Err(Error::Closed(
                "this communicator belongs to the process that this one was forked from".into(),
            ));
        }
        Ok(())
    }
}
