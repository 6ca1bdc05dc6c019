//! Puts, gets and signals for a CPU rank on another host.
//!
//! Each is an active message, which a thread of the peer carries out. It takes those of one sender
//! in order, so a signal never overtakes its data. Before a collective, a rank waits for an echo
//! from each peer that it has put to, so a barrier brings the data too.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use symwin_msg::{Handler, Message, Wait};

use super::ActiveMessage;
use super::endpoints::RmaEndpoints;
use super::network::RawBuffer;
use crate::base::{Result, await_sole_owner, invalid};
use crate::control::{LocalGroup, Membership};
use crate::memory::{ExposedPart, ExposedWindows, add_count, count_at};

const REQUEST: u64 = ActiveMessage::RmaRequest as u64;
const REPLY: u64 = ActiveMessage::RmaReply as u64;

/// The header of a request. A window is named by its id, and zero is none.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct RmaRequest {
    pub window: u64,
    pub offset: u64,
    /// Of the reply, or `NO_REPLY`. Then the message's own bytes are put.
    pub bytes: u64,
    pub signals: u64,
    pub signal_offset: u64,
    pub amount: u64,
    pub sender: u64,
}

const NO_REPLY: u64 = u64::MAX;

/// The sending side, which an interpreted kernel uses too.
pub(crate) struct RmaClient {
    rma: Arc<RmaEndpoints>,
    /// The peers that may not yet have carried out all of this rank's requests. It is held for the
    /// whole of a request, so that a reply meets its own.
    unsettled: Mutex<BTreeSet<usize>>,
    /// Held while a peer's put writes to a window.
    writing: Arc<Mutex<()>>,
}

fn serve_request(
    windows: &ExposedWindows,
    (group, membership): (&LocalGroup, &Membership),
    writing: &Mutex<()>,
    message: Message,
) -> Result<()> {
    let request: RmaRequest = bytemuck::try_pod_read_unaligned(message.envelope().header())
        .map_err(|_| invalid!("another host sent a request that is not one"))?;
    let (sender, _writing) =
        (request.sender as usize, (request.bytes == NO_REPLY).then(|| writing.lock()));
    if request.bytes == NO_REPLY && membership.is_left_out(sender) {
        return Ok(());
    }
    let bytes =
        if request.bytes == NO_REPLY { message.envelope().nbytes() as u64 } else { request.bytes };
    // SAFETY: the range is within the part, which the buffer keeps mapped.
    let lend = |part: ExposedPart| unsafe { RawBuffer::new(part.address, part.bytes, part.keeper) };
    let (range, endpoint) =
        (windows.find(request.window, request.offset, bytes).map(lend), message.endpoint().clone());
    match (range, request.bytes) {
        (Some(range), NO_REPLY) if bytes > 0 => {
            message.read_into(range).wait()?;
            membership.count_put_from(sender);
        }
        (None, NO_REPLY) if bytes > 0 => {
            let text = "used a range that no window has; was it dropped?";
            return Err(group.fail(invalid!("a kernel of rank {sender} {text}")));
        }
        (_, NO_REPLY) => {}
        (Some(range), _) => drop(endpoint.am_send(range, REPLY, &[]).wait()?),
        (None, _) => drop(endpoint.am_send("", REPLY, &[]).wait()?),
    }
    if let Some(count) = windows.find_word(request.signals, request.signal_offset) {
        // SAFETY: the word is aligned, and mapped while `count` lives.
        add_count(group, unsafe { count_at(count.address) }, request.amount);
    }
    Ok(())
}

impl RmaClient {
    /// Also serves the other hosts' requests for `windows`, while the handler lives.
    pub fn start(
        rma: Arc<RmaEndpoints>,
        windows: Arc<ExposedWindows>,
    ) -> Result<(Arc<Self>, Handler)> {
        let (group, membership) = (rma.group.clone(), rma.membership.clone());
        let client = Arc::new(Self { rma, unsettled: Mutex::default(), writing: Arc::default() });
        let writing = client.writing.clone();
        let handler = client.rma.worker.on_am(REQUEST, move |message| {
            // A sender that has gone is found out by whoever waits for it.
            if let Err(error) = serve_request(&windows, (&group, &membership), &writing, message) {
                symwin_hal::log!(DEBUG, "a request from another host was not served: {error}");
            }
        })?;
        Ok((client, handler))
    }

    /// Waits for a put that is coming in. That of a stopped rank ends when it has been silent for long.
    pub fn await_incoming_put(&self) {
        drop(self.writing.lock());
    }

    /// Puts `bytes` from `address`, and adds to the request's signal.
    ///
    /// # Safety
    /// The bytes are valid during the call.
    pub unsafe fn put(&self, peer: usize, request: RmaRequest, data: (usize, usize)) -> Result<()> {
        let mut unsettled = self.unsettled.lock();
        unsettled.insert(peer);
        self.rma.sent.fetch_add(data.1 as u64, Relaxed);
        if data.1 > 0 {
            self.rma.membership.count_put_to(peer);
        }
        // SAFETY: the caller vouches for it.
        unsafe { self.send(peer, RmaRequest { bytes: NO_REPLY, ..request }, data) }.map(drop)
    }

    /// # Safety
    /// The bytes are writable during the call.
    pub unsafe fn get(&self, peer: usize, request: RmaRequest, room: (usize, usize)) -> Result<()> {
        let _turn = self.unsettled.lock();
        // SAFETY: the caller vouches for it.
        match unsafe { self.send(peer, RmaRequest { bytes: room.1 as u64, ..request }, room) }? {
            Some(true) => Ok(()),
            Some(false) => Err(invalid!("rank {peer}, on another host, has no such window")),
            None => Err(self.rma.lose(peer)),
        }
    }

    /// Waits until the peers have carried out this rank's puts and adds.
    pub fn settle(&self) -> Result<()> {
        let mut unsettled = self.unsettled.lock();
        // SAFETY: an echo has no bytes.
        let echo = |peer| unsafe { self.send(peer, RmaRequest::default(), (0, 0)) }.map(drop);
        std::mem::take(&mut *unsettled).into_iter().try_for_each(echo)
    }

    /// Tells whether the reply, if one is due, has filled the buffer. `None` if the peer has left.
    ///
    /// # Safety
    /// The buffer has the request's data, or room for its reply, during the call.
    unsafe fn send(
        &self,
        peer: usize,
        request: RmaRequest,
        (address, bytes): (usize, usize),
    ) -> Result<Option<bool>> {
        let request = RmaRequest { sender: self.rma.membership.rank as u64, ..request };
        let guard = BorrowGuard(Arc::default());
        // SAFETY: the guard does not go before the buffer.
        let buffer = unsafe { RawBuffer::new(address.max(1), bytes, guard.0.clone()) };
        self.rma.wait(peer, async move {
            let (endpoint, header) = (self.rma.endpoint(peer).await?, bytemuck::bytes_of(&request));
            if request.bytes == NO_REPLY {
                return endpoint.am_send(buffer, REQUEST, header).await.map(|_| true);
            }
            endpoint.am_send("", REQUEST, header).await?;
            let reply = endpoint.am_claim(REPLY).await?;
            let is_whole = reply.envelope().nbytes() == bytes;
            reply.read_into(buffer).await.map(|_| is_whole)
        })
    }
}

/// Its drop waits until UCX has let go of what was lent with a clone.
struct BorrowGuard(Arc<()>);

impl Drop for BorrowGuard {
    fn drop(&mut self) {
        await_sole_owner(&self.0);
    }
}
