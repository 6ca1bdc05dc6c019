//! Sends and receives on several hosts. Within a group they are the group's own. Otherwise a
//! message's tag is its signature, which the receiver checks before it takes the bytes.

use symwin_msg::{Endpoint, Match};

use super::Engine;
use crate::cpu::Packed;
use crate::engine::Message;
use crate::job::{Subject, dispute};
use crate::signature::{Kind, Signature};
use crate::{Error, Result, UniqueId};

/// Set in the tag of a user's message, and in none of a collective.
pub(super) const MESSAGE_BIT: u64 = 1 << 63;

/// A message's ticket with whoever carries it.
#[derive(Clone, Copy)]
pub(super) enum Posted {
    Near(u64),
    Far(u64),
}

/// The next message that has `tags`, unless that is not what is `expected`.
pub(super) async fn claim(
    endpoint: &Endpoint,
    tags: Match,
    [sender, receiver]: [usize; 2],
    expected: u64,
) -> Result<symwin_msg::Message> {
    let message = endpoint.claim(tags).await?;
    match message.envelope().tag() & !MESSAGE_BIT {
        sent if sent == expected => Ok(message),
        sent => Err(dispute((sender, sent), (receiver, expected))),
    }
}

impl Engine {
    /// Called by `members` alone. The first makes an id, and sends it to the others.
    pub fn hand_out_id(&mut self, members: &[usize]) -> Result<UniqueId> {
        let (subject, tag) = (Subject::Creation, Signature::of(Kind::Split).pack());
        let (network, local) = (&mut self.network, Some(&mut self.local));
        if members[0] != self.rank {
            let endpoint = network.endpoint(members[0], subject)?;
            let receive = async move { endpoint.recv(tag).await };
            return UniqueId::from_bytes(&network.get(members[0], subject, local, receive)?);
        }
        let id = UniqueId::serve(self.address)?;
        network.connect(members[1..].iter().copied(), subject)?;
        let first = network.next_ticket();
        for &peer in &members[1..] {
            let (endpoint, bytes) = (network.endpoint(peer, subject)?, id.as_bytes().to_vec());
            network.start(peer, async move { endpoint.send(bytes, tag).await.map(drop) });
        }
        network.wait(first..network.next_ticket(), subject, local).map(|()| id)
    }
}

/// The public methods are those of [`crate::engine::Engine`].
impl Engine {
    pub fn check_room(&self, more: usize) -> Result<()> {
        self.local.check_room(self.network.under_way() + more)
    }

    pub fn post(&mut self, message: Message) -> Result<u64> {
        self.check_room(1)?;
        let (near, mut messages) = (self.near(), std::mem::take(&mut self.messages));
        messages.retain(|_, posted| !self.is_done(*posted));
        self.messages = messages;
        let posted = match near.contains(&message.peer) {
            true => Posted::Near(
                self.local.post(Message { peer: message.peer - near.start, ..message })?,
            ),
            false => Posted::Far(self.post_far(message)?),
        };
        self.tickets += 1;
        self.messages.insert(self.tickets, posted);
        Ok(self.tickets)
    }

    fn post_far(&mut self, Message { view, signature, peer, sends }: Message) -> Result<u64> {
        let packed = if sends { Packed::gather(view) } else { Packed::room_for(view) }?;
        let (endpoint, ends) = match self.network.endpoint(peer, Subject::Transfer) {
            // As on one host, it is the wait for a message that tells of a lost peer.
            Err(lost @ Error::PeerLost { .. }) => {
                return Ok(self.network.start(peer, std::future::ready(Err(lost))));
            }
            endpoint => (endpoint?, [peer, self.rank]),
        };
        let (packed, tag) = (std::sync::Arc::new(packed), signature.pack());
        let (address, bytes) = (packed.view.address, packed.view.bytes());
        // SAFETY: whoever posts a message keeps its memory until it is complete or withdrawn, and
        // the loan keeps a packed copy.
        let loan = unsafe {
            super::network::Loan::new(
                address,
                bytes,
                (self.network.lend(address, bytes), packed.clone()),
            )
        };
        self.network.sent += if sends { bytes as u64 } else { 0 };
        Ok(self.network.start(peer, async move {
            if sends {
                return endpoint.send(loan, tag | MESSAGE_BIT).await.map(drop);
            }
            let tags = Match { tag: MESSAGE_BIT, mask: MESSAGE_BIT };
            claim(&endpoint, tags, ends, tag).await?.read_into(loan).await.map(|_| packed.scatter())
        }))
    }

    pub fn release(&mut self, _ticket: u64) -> Result<()> {
        self.network.hand_over();
        Ok(())
    }

    pub fn complete(&mut self, ticket: u64) -> Result<()> {
        match self.messages.get(&ticket) {
            Some(&Posted::Near(ticket)) => {
                self.network.hand_over();
                self.local.complete(ticket)
            }
            Some(&Posted::Far(ticket)) => {
                self.network.wait(ticket..ticket + 1, Subject::Transfer, Some(&mut self.local))
            }
            // It has ended, perhaps badly.
            None => self.network.wait(0..0, Subject::Transfer, None),
        }
    }

    pub fn test(&mut self, ticket: u64) -> Result<bool> {
        match self.messages.get(&ticket) {
            Some(&Posted::Near(ticket)) => self.local.test(ticket),
            Some(&Posted::Far(ticket)) => {
                self.local.pump().and(self.network.test(ticket..ticket + 1, Subject::Transfer))
            }
            None => self.network.test(0..0, Subject::Transfer),
        }
    }

    pub fn has_released(&self, ticket: u64) -> bool {
        self.messages.get(&ticket).is_none_or(|&posted| self.is_done(posted))
    }

    fn is_done(&self, posted: Posted) -> bool {
        match posted {
            Posted::Near(ticket) => self.local.has_released(ticket),
            Posted::Far(ticket) => self.network.is_done(ticket),
        }
    }

    pub fn synchronize(&mut self) -> Result<()> {
        self.check()?;
        self.network.wait(
            0..self.network.next_ticket(),
            Subject::Transfer,
            Some(&mut self.local),
        )?;
        self.flush_puts().and_then(|()| self.local.synchronize())
    }
}
