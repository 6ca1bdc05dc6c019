//! Put and get from the host. They are not collective: the peer takes no part.

use symwin_kernels::device::Operation;

use crate::{Comm, RawWindow, Result, Signal, View, ViewMut, invalid};

/// A validated put, get, or call of a signal.
pub(crate) struct Access<'a> {
    pub operation: Operation,
    pub peer: usize,
    pub range: Option<Range<'a>>,
    pub signal: Option<&'a Signal>,
    /// What is added to the signal, or waited for.
    pub amount: u64,
}

/// The two ends of a put or get.
pub(crate) struct Range<'a> {
    pub window: &'a RawWindow,
    pub offset_bytes: usize,
    pub buffer: View<'a>,
}

impl RawWindow {
    /// Copies `x` to the part of rank `peer`, from element `offset` on. The peer may read it after
    /// a later signal or barrier. On a GPU it is queued on the communicator's stream.
    pub fn put<'a>(
        &self,
        comm: &mut Comm,
        peer: usize,
        x: impl Into<View<'a>>,
        offset: usize,
    ) -> Result<()> {
        let range = Some(self.reach(comm, peer, x.into(), offset)?);
        comm.access(&Access { operation: Operation::Put, peer, range, signal: None, amount: 0 })
    }

    /// Like [`put`](Self::put), and then adds `amount` to the peer's `signal`.
    ///
    /// ```
    /// use symwin::{Comm, Config, Device, Result};
    ///
    /// /// Sends `x` to the next rank, and gives what the previous one sent.
    /// fn shift(comm: &mut Comm, mut x: [u32; 2]) -> Result<[u32; 2]> {
    ///     let (inbox, ready) = (comm.window::<u32>(2)?, comm.signals(1)?.get(0)?);
    ///     let next = (comm.rank() + 1) % comm.size();
    ///     inbox.put_signal(comm, next, &x, 0, (&ready, 1))?;
    ///     ready.wait(comm, 1)?;
    ///     comm.copy(&inbox, &mut x).map(|()| x)
    /// }
    ///
    /// let mut ranks = Comm::local(2, &Config::new().device(Device::Cpu))?;
    /// let mut second = ranks.pop().unwrap();
    /// let second = std::thread::spawn(move || shift(&mut second, [3, 4]));
    /// assert_eq!(shift(&mut ranks[0], [1, 2])?, [3, 4]);
    /// assert_eq!(second.join().unwrap()?, [1, 2]);
    /// # Ok::<(), symwin::Error>(())
    /// ```
    pub fn put_signal<'a>(
        &self,
        comm: &mut Comm,
        peer: usize,
        x: impl Into<View<'a>>,
        offset: usize,
        (signal, amount): (&Signal, u64),
    ) -> Result<()> {
        let (range, signal) = (Some(self.reach(comm, peer, x.into(), offset)?), Some(signal));
        comm.access(&Access { operation: Operation::Put, peer, range, signal, amount })
    }

    /// Fills `out` from the part of rank `peer`, from element `offset` on. It sees what the peer
    /// wrote before a signal or barrier that this rank has waited for.
    pub fn get<'a>(
        &self,
        comm: &mut Comm,
        peer: usize,
        out: impl Into<ViewMut<'a>>,
        offset: usize,
    ) -> Result<()> {
        let ViewMut(out) = out.into();
        out.check_elements_apart()?;
        let range = Some(self.reach(comm, peer, out, offset)?);
        comm.access(&Access { operation: Operation::Get, peer, range, signal: None, amount: 0 })
    }

    #[inline]
    fn reach<'a>(
        &'a self,
        comm: &Comm,
        peer: usize,
        buffer: View<'a>,
        offset: usize,
    ) -> Result<Range<'a>> {
        comm.check_own(self, "window")?;
        // Every rank's part has the same length, and one on another host overlaps nothing.
        let is_far = peer < comm.size() && !comm.mapped_ranks().contains(&peer);
        let (part, count) = (if is_far { self.local() } else { self.peer(peer)? }, buffer.len());
        buffer.check_on("buffer", comm.device())?;
        if buffer.dtype() != part.dtype() {
            return Err(invalid!(
                "the buffer is of {}, and the window of {}",
                buffer.dtype(),
                part.dtype()
            ));
        }
        if offset.checked_add(count).is_none_or(|end| end > part.len()) {
            return Err(invalid!(
                "{count} elements at offset {offset} are not within the window, which has {}",
                part.len()
            ));
        }
        if !is_far && part.slice(offset..offset + count)?.may_overlap(&buffer) {
            return Err(invalid!(
                "the buffer overlaps the range of the window that it is copied with"
            ));
        }
        Ok(Range { window: self, offset_bytes: offset * buffer.dtype().size(), buffer })
    }
}

impl Comm {
    /// Refuses the memory of another communicator, or of another rank of this one.
    #[inline]
    pub(crate) fn check_own(&self, window: &RawWindow, what: &str) -> Result<()> {
        if window.anchor.job != self.job.id || window.anchor.rank() != self.rank() {
            return Err(invalid!("the {what} belongs to another communicator"));
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn access(&mut self, access: &Access<'_>) -> Result<()> {
        self.check_rank("peer", access.peer)?;
        access.signal.into_iter().try_for_each(|signal| self.check_own(&signal.row, "signal"))?;
        self.check()?;
        self.engine.access(access).map_err(|error| self.note(error))
    }
}
