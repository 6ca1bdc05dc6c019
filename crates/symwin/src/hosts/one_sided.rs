//! Puts, gets and signals for a CPU rank on another host.
//!
//! Each is an active message, which a thread of the peer carries out. It takes those of one sender
//! in order, so a signal never overtakes its data. Before a collective, a rank waits for an echo
//! from each peer that it has put to, so a barrier brings the data too.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use symwin_kernels::device::Operation;
use symwin_msg::{Handler, Message, Wait};

use super::Engine;
use super::line::Line;
use super::network::Loan;
use super::parts::{Part, Parts, Tenancy};
use crate::cpu::{self, Packed};
use crate::job::Job;
use crate::one_sided::Access;
use crate::signature::Signature;
use crate::{Result, invalid, lock};

/// The ids of active messages.
const ORDER: u64 = 0;
const REPLY: u64 = 1;

/// The header of an order. A window is named by its id, and zero is none.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Order {
    pub window: u64,
    pub offset: u64,
    /// Of the reply, or `NO_REPLY`. Then the message's own bytes are put.
    pub bytes: u64,
    pub signals: u64,
    pub signal_offset: u64,
    pub amount: u64,
}

const NO_REPLY: u64 = u64::MAX;

#[derive(Default)]
pub(super) struct Service {
    pub parts: Arc<Parts>,
    /// From the first window on.
    line: Option<Arc<Line>>,
    orders: Option<(Arc<Orders>, Handler)>,
    /// The windows that this rank has finished with, and not yet told the others of.
    pub dropped: Vec<u64>,
}

/// The sending side, which an interpreted kernel uses too.
pub(crate) struct Orders {
    line: Arc<Line>,
    /// The peers that may not yet have carried out all of this rank's orders. It is held for the
    /// whole of an order, so that a reply meets its own.
    unsettled: Mutex<BTreeSet<usize>>,
}

fn carry_out(parts: &Parts, job: &Job, message: Message) -> Result<()> {
    let order: Order = bytemuck::try_pod_read_unaligned(message.envelope().header())
        .map_err(|_| invalid!("another host sent an order that is not one"))?;
    let bytes =
        if order.bytes == NO_REPLY { message.envelope().nbytes() as u64 } else { order.bytes };
    // SAFETY: the range is within the part, which the loan keeps mapped.
    let lend = |part: Part| unsafe { Loan::new(part.address, part.bytes, part.keeper) };
    let (range, endpoint) =
        (parts.find(order.window, order.offset, bytes).map(lend), message.endpoint().clone());
    match (range, order.bytes) {
        (Some(range), NO_REPLY) => drop(message.read_into(range).wait()?),
        (Some(range), _) => drop(endpoint.am_send(range, REPLY, &[]).wait()?),
        (None, NO_REPLY) => {}
        (None, _) => drop(endpoint.am_send("", REPLY, &[]).wait()?),
    }
    if let Some(count) = parts.find_word(order.signals, order.signal_offset) {
        // SAFETY: the word is aligned, and mapped while `count` lives.
        unsafe { cpu::add_count(job, count.address, order.amount) };
    }
    Ok(())
}

impl Orders {
    /// Puts `bytes` from `address`, and adds to the order's signal.
    ///
    /// # Safety
    /// The bytes are valid during the call.
    pub unsafe fn put(&self, peer: usize, order: Order, data: (usize, usize)) -> Result<()> {
        let mut unsettled = lock(&self.unsettled);
        unsettled.insert(peer);
        self.line.sent.fetch_add(data.1 as u64, Relaxed);
        // SAFETY: the caller vouches for it.
        unsafe { self.send(peer, Order { bytes: NO_REPLY, ..order }, data) }.map(drop)
    }

    /// # Safety
    /// The bytes are writable during the call.
    pub unsafe fn get(&self, peer: usize, order: Order, room: (usize, usize)) -> Result<()> {
        let _turn = lock(&self.unsettled);
        // SAFETY: the caller vouches for it.
        match unsafe { self.send(peer, Order { bytes: room.1 as u64, ..order }, room) }? {
            Some(true) => Ok(()),
            Some(false) => Err(invalid!("rank {peer}, on another host, has no such window")),
            None => Err(self.line.lose(peer)),
        }
    }

    /// Waits until the peers have carried out this rank's puts and adds.
    pub fn settle(&self) -> Result<()> {
        let mut unsettled = lock(&self.unsettled);
        // SAFETY: an echo has no bytes.
        let echo = |peer| unsafe { self.send(peer, Order::default(), (0, 0)) }.map(drop);
        std::mem::take(&mut *unsettled).into_iter().try_for_each(echo)
    }

    /// Tells whether the reply, if one is due, has filled the buffer. `None` if the peer has left.
    ///
    /// # Safety
    /// The buffer has the order's data, or room for its reply, during the call.
    unsafe fn send(
        &self,
        peer: usize,
        order: Order,
        (address, bytes): (usize, usize),
    ) -> Result<Option<bool>> {
        let lender = Lender(Arc::default());
        // SAFETY: the lender does not go before the loan.
        let buffer = unsafe { Loan::new(address.max(1), bytes, lender.0.clone()) };
        self.line.wait(peer, async move {
            let (endpoint, header) = (self.line.endpoint(peer).await?, bytemuck::bytes_of(&order));
            if order.bytes == NO_REPLY {
                return endpoint.am_send(buffer, ORDER, header).await.map(|_| true);
            }
            endpoint.am_send("", ORDER, header).await?;
            let reply = endpoint.am_claim(REPLY).await?;
            let is_whole = reply.envelope().nbytes() == bytes;
            reply.read_into(buffer).await.map(|_| is_whole)
        })
    }
}

/// Its drop waits until UCX has let go of what was lent with a clone.
struct Lender(Arc<()>);

impl Drop for Lender {
    fn drop(&mut self) {
        while Arc::strong_count(&self.0) > 1 {
            std::thread::sleep(Duration::from_micros(200));
        }
        std::sync::atomic::fence(Acquire);
    }
}

impl Engine {
    pub(super) fn line(&mut self) -> Arc<Line> {
        let network = &self.network;
        let open = || Line::new(&network.job, &network.world, &network.worker, network.addresses());
        self.windows.line.get_or_insert_with(|| open().into()).clone()
    }

    /// The bytes sent over the network, and the number of ranks connected to.
    pub fn traffic(&self) -> (u64, usize) {
        let (line, mut peers) = (self.windows.line.as_ref(), self.network.peers());
        peers.extend(line.into_iter().flat_map(|line| line.peers()));
        (self.network.sent + line.map_or(0, |line| line.sent.load(Relaxed)), peers.len())
    }

    /// Lets the other hosts reach this rank's part of a new window.
    pub fn expose(&mut self, id: u64, part: Part) -> Result<Arc<Tenancy>> {
        if self.windows.orders.is_none() {
            let (parts, job) = (self.windows.parts.clone(), self.network.job.clone());
            let serve = move |message| {
                // A sender that has gone is found out by whoever waits for it.
                if let Err(error) = carry_out(&parts, &job, message) {
                    symwin_hal::log!(
                        DEBUG,
                        "an order from another host was not carried out: {error}"
                    );
                }
            };
            let orders = Arc::new(Orders { line: self.line(), unsettled: Mutex::default() });
            crate::cpu::interpreter::attach(self.local.anchor(), &orders);
            self.windows.orders = Some((orders, self.network.worker.on_am(ORDER, serve)?));
        }
        Ok(self.windows.parts.insert(id, part, self.size()))
    }

    /// Forgets a window that some rank could not make.
    pub fn conceal(&self, id: u64) {
        self.windows.parts.remove(id);
    }

    pub fn access(&mut self, access: &Access<'_>) -> Result<()> {
        let peer = access.peer;
        let Some((orders, _)) =
            self.windows.orders.as_ref().filter(|_| !self.near().contains(&peer))
        else {
            return self.local.access(access);
        };
        let mut order = Order { amount: access.amount, ..Order::default() };
        if let Some(signal) = access.signal {
            (order.signals, order.signal_offset) = (signal.row.id, signal.handle().offset);
        }
        // SAFETY: there are no bytes.
        let Some(range) = &access.range else { return unsafe { orders.put(peer, order, (0, 0)) } };
        (order.window, order.offset) = (range.window.id, range.offset_bytes as u64);
        if access.operation == Operation::Put {
            let data = Packed::gather(range.buffer.clone())?;
            // SAFETY: the view vouches for its memory.
            return unsafe { orders.put(peer, order, (data.view.address, data.view.bytes())) };
        }
        let room = Packed::room_for(range.buffer.clone())?;
        // SAFETY: as above, and a get's is writable.
        unsafe { orders.get(peer, order, (room.view.address, room.view.bytes())) }
            .map(|()| room.scatter())
    }

    /// Waits until the peers have carried out this rank's puts and adds. So it has then finished
    /// with the windows that it has dropped.
    pub(super) fn flush_puts(&mut self) -> Result<()> {
        let Some((orders, _)) = &self.windows.orders else { return Ok(()) };
        self.windows.dropped.extend(self.windows.parts.take_dropped());
        orders.settle()
    }

    /// The same for a GPU, whose own puts have been carried out.
    pub(super) fn finish_with_dropped_windows(&mut self) {
        self.windows.dropped.extend(self.windows.parts.take_dropped());
    }

    /// Whether every host has as many ranks as any other.
    pub fn is_even(&self) -> bool {
        self.groups.iter().all(|group| group.len() == self.near().len())
    }

    /// Collective, as a part of call `number`. Frees the parts of the windows that all have dropped.
    pub(super) fn share_drops(&mut self, number: u64, signature: Signature) -> Result<()> {
        let own = std::mem::take(&mut self.windows.dropped);
        let all: Vec<Vec<u64>> = self.exchange(number, signature, &own)?;
        all.into_iter().flatten().for_each(|id| self.windows.parts.vacate(id));
        Ok(())
    }
}
