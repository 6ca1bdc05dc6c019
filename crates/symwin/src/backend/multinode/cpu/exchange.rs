//! The two steps that the larger collectives are made of: an exchange, and a reduce-scatter.
//!
//! A piece's tag is the call's signature with the piece's own count. A rank may send before the
//! call's handshake, but receives nothing until that has shown all ranks to be in the same call.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::ops::{Range, RangeInclusive};
use std::sync::{Arc, OnceLock};

use symwin_hal::host::{Isa, Operands, Reducer};
use symwin_msg::Match;

use super::MultinodeCpu;
use super::handshake::Records;
use super::messages::{MESSAGE_BIT, claim};
use super::piece::Piece;
use crate::base::Result;
use crate::control::{Subject, dispute};
use crate::plan::Signature;
use crate::transport::ucx::CHUNK_BYTES;

/// The most that a rank takes from all others in one round.
pub(super) const ROUND_BYTES: usize = 4 << 20;
/// How many rounds of a reduction are on their way behind the one that is awaited.
const AHEAD: usize = 1;
/// Of this much, two ranks exchange double chunks with none ahead, which was faster over TCP on Zen 4.
pub(super) const LOCKSTEP_BYTES: RangeInclusive<usize> = 512 << 10..=2 << 20;

const DATA: Match = Match { tag: 0, mask: MESSAGE_BIT };

/// What a call opens with.
pub(super) struct Handshake {
    pub number: u64,
    pub call: Signature,
    pub scale: u64,
    /// Every rank's, once it has opened.
    pub scales: OnceCell<Vec<u64>>,
}

impl Handshake {
    /// Whether every rank has come. No output is written before.
    pub fn is_over(&self) -> bool {
        self.scales.get().is_some()
    }
}

/// One call among some of the ranks.
pub(super) struct Step<'a> {
    pub subject: Subject,
    pub call: Signature,
    pub ranks: &'a [usize],
    /// This rank's place among them.
    pub own: usize,
    pub handshake: &'a Handshake,
}

impl Step<'_> {
    pub fn reduce(&self, sources: &[*const u8], to: Piece) {
        let scales = self.handshake.scales.get().expect("a call opens before it receives");
        let operands = Operands { sources, scales, destinations: &[to.pointer()], uncached: &[] };
        let reducer = Reducer::new(self.call.dtype, self.call.op, Isa::best());
        // SAFETY: each source has as many bytes as `to`, which is one of them or apart from all.
        unsafe { reducer.run(&operands, to.bytes / self.call.dtype.size()) }
    }

    fn tag(&self, piece: Piece) -> u64 {
        Signature { count: piece.bytes / self.call.dtype.size(), ..self.call }.pack()
    }

    /// The other places, from the next on, with those of their `pieces` that travel. With uneven
    /// counts an empty one does, since the other end may differ.
    fn others(&self, pieces: impl Fn(usize) -> Piece) -> impl Iterator<Item = (usize, Piece)> {
        let is_uneven = self.call.kind.is_uneven();
        let places = (self.own + 1..self.ranks.len()).chain(0..self.own);
        places
            .map(move |place| (place, pieces(place)))
            .filter(move |(_, piece)| piece.bytes > 0 || is_uneven)
    }
}

impl MultinodeCpu {
    pub(super) fn handshake_for(&mut self, handshake: &Handshake, data: &[u8]) -> Result<Records> {
        let records = self.shake_hands(handshake.number, handshake.call, handshake.scale, data)?;
        handshake.scales.get_or_init(|| (0..self.size()).map(|rank| records.scale(rank)).collect());
        Ok(records)
    }

    pub(super) fn ensure_handshake(&mut self, step: &Step<'_>) -> Result<()> {
        match step.handshake.is_over() {
            true => Ok(()),
            false => self.handshake_for(step.handshake, &[]).map(drop),
        }
    }

    /// Starts to send each of the others its piece, and gives the tickets.
    fn send_all(&mut self, step: &Step<'_>, pieces: impl Fn(usize) -> Piece) -> Result<Range<u64>> {
        let (local_ranks, network) = (self.local_ranks(), &mut self.network);
        network.connect(step.others(&pieces).map(|(place, _)| step.ranks[place]), step.subject)?;
        let first = network.next_ticket();
        for (place, piece) in step.others(&pieces) {
            let (peer, tag) = (step.ranks[place], step.tag(piece));
            let endpoint = network.endpoint(peer, step.subject)?;
            // SAFETY: the call waits for the task, or withdraws it.
            let data = unsafe { network.lend(piece.address, piece.bytes) };
            network.start(peer, async move { endpoint.send(data, tag).await.map(drop) });
            network.sent += if local_ranks.contains(&peer) { 0 } else { piece.bytes as u64 };
        }
        Ok(first..network.next_ticket())
    }

    /// Sends to each of the step's ranks the first of its `pieces`, and receives the second from it.
    pub(super) fn exchange_pieces(
        &mut self,
        step: &Step<'_>,
        pieces: impl Fn(usize) -> (Piece, Piece),
    ) -> Result<()> {
        let (me, sends) = (self.rank, self.send_all(step, |place| pieces(place).0)?);
        self.ensure_handshake(step)?;
        let (sent, received) = pieces(step.own);
        if step.call.kind.is_uneven() && sent.bytes != received.bytes {
            return Err(dispute((me, step.tag(sent)), (me, step.tag(received))));
        }
        let (network, rooms) = (&mut self.network, |place| pieces(place).1);
        network.connect(step.others(rooms).map(|(place, _)| step.ranks[place]), step.subject)?;
        for (place, room) in step.others(rooms) {
            let (peer, tag) = (step.ranks[place], step.tag(room));
            let endpoint = network.endpoint(peer, step.subject)?;
            // SAFETY: the wait below ends the task, or the caller withdraws it.
            let room = unsafe { network.lend(room.address, room.bytes) };
            network.start(peer, async move {
                claim(&endpoint, DATA, [peer, me], tag).await?.read_into(room).await.map(drop)
            });
        }
        sent.copy_to(received);
        network.wait(
            sends.start..network.next_ticket(),
            step.subject,
            Some(&mut self.local.channel.messages),
        )
    }

    /// `output` gets the reduction of what each rank has for this one. No input is longer than the
    /// first. The output may be this rank's own input, even where that is sent too.
    pub(super) fn reduce_scatter(
        &mut self,
        step: &Step<'_>,
        input: impl Fn(usize) -> Piece,
        output: Piece,
    ) -> Result<()> {
        let count = step.ranks.len();
        let (width, ahead) = match (count, input(0).bytes) {
            (2, bytes) if LOCKSTEP_BYTES.contains(&bytes) => (2 * CHUNK_BYTES, 0),
            _ => ((ROUND_BYTES / count / 64 * 64).min(CHUNK_BYTES), AHEAD),
        };
        let cut = |piece: Piece, round: usize| piece.cut(round * width..(round + 1) * width);
        let (rounds, mut sends) = (input(0).bytes.div_ceil(width), VecDeque::new());
        // Chunks that came during the handshake would have to be copied aside.
        if rounds > 1 {
            self.ensure_handshake(step)?;
        }
        for round in 0..rounds {
            for later in round + sends.len()..rounds.min(round + 1 + ahead) {
                sends.push_back(self.send_all(step, |place| cut(input(place), later))?);
            }
            self.ensure_handshake(step)?;
            let (own, to) = (cut(input(step.own), round), cut(output, round));
            let sent = sends.pop_front().unwrap_or_default();
            if !self.reduce_on_arrival(step, sent.clone(), own, to)? {
                self.receive_and_reduce(step, sent, own, to)?;
            }
        }
        Ok(())
    }

    /// Between two ranks, sums the other's chunk where UCX has it. Tells whether it could.
    fn reduce_on_arrival(
        &self,
        step: &Step<'_>,
        sent: Range<u64>,
        own: Piece,
        to: Piece,
    ) -> Result<bool> {
        let (&[first, second], true) = (step.ranks, own.bytes > 0) else { return Ok(false) };
        let mut fits = false;
        let sum = |bytes: &[u8]| {
            let mut sources = [bytes.as_ptr(); 2];
            (sources[step.own], fits) = (own.pointer(), bytes.len() == own.bytes);
            if fits {
                step.reduce(&sources, to);
            }
        };
        let peer = if step.own == 0 { second } else { first };
        let is_caught = self.network.have_ended(sent, step.subject)?
            && self.network.catch(peer, (DATA, step.tag(own)), sum);
        if is_caught && !fits { Err(self.nonsense()) } else { Ok(is_caught) }
    }

    /// One round of a reduction. It writes once the round's sends have ended.
    fn receive_and_reduce(
        &mut self,
        step: &Step<'_>,
        sent: Range<u64>,
        own: Piece,
        to: Piece,
    ) -> Result<()> {
        let (count, me, network) = (step.ranks.len(), self.rank, &mut self.network);
        let arrivals: Arc<[OnceLock<Vec<u8>>]> = (0..count).map(|_| OnceLock::new()).collect();
        let senders = || step.others(|_| own).map(|(place, _)| (place, step.ranks[place]));
        network.connect(senders().map(|(_, peer)| peer), step.subject)?;
        let first = network.next_ticket();
        for (place, peer) in senders() {
            let (endpoint, tag) = (network.endpoint(peer, step.subject)?, step.tag(own));
            let arrivals = arrivals.clone();
            network.start(peer, async move {
                let bytes = claim(&endpoint, DATA, [peer, me], tag).await?.read().await?;
                arrivals[place].get_or_init(|| bytes);
                Ok(())
            });
        }
        for tickets in [first..network.next_ticket(), sent] {
            network.wait(tickets, step.subject, Some(&mut self.local.channel.messages))?;
        }
        let source = |place: usize| match arrivals[place].get() {
            Some(bytes) if bytes.len() == own.bytes => Ok(bytes.as_ptr()),
            None if place == step.own || own.bytes == 0 => Ok(own.pointer().cast_const()),
            _ => Err(self.nonsense()),
        };
        step.reduce(&(0..count).map(source).collect::<Result<Vec<_>>>()?, to);
        Ok(())
    }
}
