//! Puts, gets and signals for a peer on another host.
//!
//! Each is an active message, which a thread of the peer carries out. It takes those of one sender
//! in order, so a signal never overtakes its data. Before a collective, a rank waits for an echo
//! from each peer that it has put to, so a barrier brings the data too.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, Weak};

use symwin_kernels::device::Operation;
use symwin_msg::{Handler, Message, Wait};

use super::Engine;
use super::network::Loan;
use crate::cpu::{self, Packed};
use crate::job::{Job, Subject};
use crate::memory::Symmetric;
use crate::one_sided::Access;
use crate::{RawWindow, Result, invalid, lock};

/// The ids of active messages.
const ORDER: u64 = 0;
const REPLY: u64 = 1;

/// The header of an order. A window is named by its id, which is never zero.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Order {
    window: u64,
    offset: u64,
    /// Of the reply, or `u64::MAX` if none is wanted. Otherwise the message's own bytes are put.
    bytes: u64,
    signals: u64,
    signal_offset: u64,
    amount: u64,
}

const NO_REPLY: u64 = u64::MAX;

/// For each id, this rank's part and what keeps it mapped.
type Parts = Mutex<BTreeMap<u64, (usize, usize, Weak<Symmetric>)>>;

#[derive(Default)]
pub(super) struct Service {
    parts: Arc<Parts>,
    handler: Option<Handler>,
    /// The peers that may not yet have carried out all of this rank's orders.
    unsettled: BTreeSet<usize>,
}

/// A range of this rank's part of a window, if that is still there. The numbers come from a peer.
fn find(parts: &Parts, id: u64, offset: u64, bytes: u64) -> Option<(usize, Arc<Symmetric>)> {
    let (address, length, memory) = lock(parts).get(&id).cloned()?;
    let is_inside = offset.checked_add(bytes).is_some_and(|end| end <= length as u64);
    is_inside.then(|| address + offset as usize).zip(memory.upgrade())
}

fn carry_out(parts: &Parts, job: &Job, message: Message) -> Result<()> {
    let order: Order = bytemuck::try_pod_read_unaligned(message.envelope().header())
        .map_err(|_| invalid!("another host sent an order that is not one"))?;
    let bytes =
        if order.bytes == NO_REPLY { message.envelope().nbytes() as u64 } else { order.bytes };
    // SAFETY: the range is within the part, which the loan keeps mapped.
    let lend = |(address, memory)| unsafe { Loan::new(address, bytes as usize, memory) };
    let (range, endpoint) =
        (find(parts, order.window, order.offset, bytes).map(lend), message.endpoint().clone());
    match (range, order.bytes) {
        (Some(range), NO_REPLY) => drop(message.read_into(range).wait()?),
        (Some(range), _) => drop(endpoint.am_send(range, REPLY, &[]).wait()?),
        (None, NO_REPLY) => {}
        (None, _) => drop(endpoint.am_send("", REPLY, &[]).wait()?),
    }
    let count = find(parts, order.signals, order.signal_offset, size_of::<u64>() as u64);
    if let Some((address, _memory)) =
        count.filter(|(address, _)| address.is_multiple_of(size_of::<u64>()))
    {
        // SAFETY: the word is aligned, and mapped while `_memory` lives.
        unsafe { cpu::add_count(job, address, order.amount) };
    }
    Ok(())
}

impl Engine {
    /// Lets the other hosts reach this rank's part of a new window.
    pub fn expose(&mut self, window: &RawWindow) -> Result<()> {
        let (mut parts, part) = (lock(&self.windows.parts), window.local());
        parts.retain(|_, (.., memory)| memory.strong_count() > 0);
        parts.insert(window.id, (part.address, part.bytes(), Arc::downgrade(&window.memory)));
        if self.windows.handler.is_none() {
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
            self.windows.handler = Some(self.network.worker.on_am(ORDER, serve)?);
        }
        Ok(())
    }

    pub fn access(&mut self, access: &Access<'_>) -> Result<()> {
        if self.near().contains(&access.peer) {
            return self.local.access(access);
        }
        let mut order = Order { bytes: NO_REPLY, amount: access.amount, ..Order::default() };
        if let Some(signal) = access.signal {
            (order.signals, order.signal_offset) = (signal.row.id, signal.handle().offset);
        }
        let Some(range) = &access.range else { return self.order(access.peer, order, (0, 0)) };
        (order.window, order.offset) = (range.window.id, range.offset_bytes as u64);
        if access.operation == Operation::Put {
            let data = Packed::gather(range.buffer.clone())?;
            return self.order(access.peer, order, (data.view.address, data.view.bytes()));
        }
        let room = Packed::room_for(range.buffer.clone())?;
        let (address, bytes) = (room.view.address, room.view.bytes());
        self.order(access.peer, Order { bytes: bytes as u64, ..order }, (address, bytes))
            .map(|()| room.scatter())
    }

    /// Sends `order`. The buffer is its data, or takes its reply.
    fn order(&mut self, peer: usize, order: Order, (address, bytes): (usize, usize)) -> Result<()> {
        let (subject, network) = (Subject::Apart("a put, get or signal"), &mut self.network);
        // SAFETY: the wait below ends the task or withdraws it.
        let (endpoint, buffer) =
            (network.endpoint(peer, subject)?, unsafe { network.lend(address.max(1), bytes) });
        if order.bytes == NO_REPLY {
            self.windows.unsettled.insert(peer);
            network.sent += bytes as u64;
        }
        let was_there = network.get(peer, subject, Some(&mut self.local), async move {
            if order.bytes == NO_REPLY {
                return endpoint
                    .am_send(buffer, ORDER, bytemuck::bytes_of(&order))
                    .await
                    .map(|_| true);
            }
            endpoint.am_send("", ORDER, bytemuck::bytes_of(&order)).await?;
            let reply = endpoint.am_claim(REPLY).await?;
            let is_whole = reply.envelope().nbytes() == bytes;
            reply.read_into(buffer).await.map(|_| is_whole)
        })?;
        if was_there {
            Ok(())
        } else {
            Err(invalid!("rank {peer}, on another host, has dropped the window"))
        }
    }

    /// Waits until the peers have carried out this rank's puts and adds.
    pub(super) fn flush_puts(&mut self) -> Result<()> {
        let peers = std::mem::take(&mut self.windows.unsettled);
        peers.into_iter().try_for_each(|peer| self.order(peer, Order::default(), (0, 0)))
    }
}
