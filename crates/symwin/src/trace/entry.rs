//! One call, or one long wait, as a record holds it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::plan::{Algorithm, Kind, Selection, Signature};

pub(super) const WORDS: usize = 7;
/// The words that change after an entry has been written.
pub(super) const HEAD: usize = 0;
pub(super) const MADE: usize = 3;
pub(super) const ENDED: usize = 4;
pub(super) const WAITED: usize = 6;

/// The bit of the head for a call that went into a graph.
pub(super) const CAPTURED: u64 = 1 << 7;

const NO_PEER: u16 = u16::MAX;
/// In the order of their declaration.
const ALGORITHMS: [Algorithm; 7] = {
    use Algorithm::*;
    [Barrier, OneShot, TwoShot, Direct, CrossMemory, Staged, Nccl]
};

/// Undoes [`Entry::bits_of`], from the byte that has them.
#[inline]
pub(super) fn algorithm_of(code: u8) -> Option<Algorithm> {
    ALGORITHMS.get(usize::from(code).wrapping_sub(1)).copied()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// A call that takes a number.
    Collective,
    Send,
    Receive,
    /// A dispatch or combine that takes none.
    Apart,
    Wait,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(from = "[u64; WORDS]", into = "[u64; WORDS]")]
pub(crate) struct Entry {
    pub role: Role,
    pub algorithm: Option<Algorithm>,
    /// A message's other end, or the one rank that a wait missed.
    pub peer: Option<usize>,
    /// The low bits of a message's. In a copy of the record, other calls have their place in it here.
    pub ticket: u32,
    /// A message's place among those with the same peer and direction, counting from 1.
    pub sequence: u64,
    /// Whether it went into a graph, or is a replay of such a call.
    pub is_captured: bool,
    /// That of the last collective, which may be this one.
    pub number: u64,
    /// Packed.
    pub signature: u64,
    /// Nanoseconds on the host's clock. Each is zero until it is known.
    pub made: u64,
    pub ended: u64,
    /// When its kernel began, once it has been joined with its run on a GPU. `ended` is then the
    /// kernel's too.
    pub begun: u64,
    /// How long that kernel waited for peers to come. On the CPU, how long the caller waited for a
    /// message's end.
    pub waited: u64,
}

impl Entry {
    #[inline]
    pub fn new(role: Role, number: u64, signature: u64) -> Self {
        Self { role, peer: None, ..[0, number, signature, 0, 0, 0, 0].into() }
    }

    /// The bits of the head that stand for an algorithm.
    #[inline]
    pub(super) fn bits_of(algorithm: Algorithm) -> u64 {
        (algorithm as u64 + 1) << 8
    }

    #[inline]
    pub(super) fn is_message(&self) -> bool {
        matches!(self.role, Role::Send | Role::Receive)
    }

    /// For a message: twice its peer, and one more if it is sent.
    #[inline]
    pub(super) fn line(&self) -> Option<usize> {
        let peer = self.peer.filter(|_| self.is_message())?;
        Some(2 * peer + usize::from(self.role == Role::Send))
    }

    pub(super) fn call(&self) -> Option<Signature> {
        Signature::unpack(self.signature)
    }

    pub(super) fn name(&self) -> &'static str {
        match self.role {
            Role::Send => "send",
            Role::Receive => "recv",
            Role::Wait => "wait",
            Role::Collective | Role::Apart => self.call().map_or("call", Signature::name),
        }
    }

    pub(super) fn algorithm_name(&self) -> Option<String> {
        self.algorithm.map(|algorithm| Selection { algorithm, kernel: None }.to_string())
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.call(), self.peer.filter(|_| self.is_message())) {
            (Some(call @ Signature { kind: Kind::OpaqueDType, .. }), _) => call.fmt(f),
            (Some(Signature { count, dtype, .. }), Some(peer)) => {
                write!(f, "{}(count={count}, dtype={dtype}, peer={peer})", self.name())
            }
            (Some(call), None) => call.fmt(f),
            (None, _) => f.write_str(self.name()),
        }
    }
}

impl From<Entry> for [u64; WORDS] {
    #[inline]
    fn from(entry: Entry) -> Self {
        let head = entry.role as u64
            | if entry.is_captured { CAPTURED } else { 0 }
            | entry.algorithm.map_or(0, Entry::bits_of)
            | u64::from(entry.peer.map_or(NO_PEER, |peer| peer as u16)) << 16
            | u64::from(entry.ticket) << 32;
        [head, entry.number, entry.signature, entry.made, entry.ended, entry.sequence, entry.waited]
    }
}

impl From<[u64; WORDS]> for Entry {
    #[inline]
    fn from([head, number, signature, made, ended, sequence, waited]: [u64; WORDS]) -> Self {
        let roles = [Role::Collective, Role::Send, Role::Receive, Role::Apart];
        Self {
            role: roles.get((head % CAPTURED) as usize).copied().unwrap_or(Role::Wait),
            algorithm: algorithm_of((head >> 8) as u8),
            is_captured: head & CAPTURED != 0,
            peer: Some((head >> 16) as u16).filter(|&peer| peer != NO_PEER).map(usize::from),
            ticket: (head >> 32) as u32,
            number,
            signature,
            made,
            ended,
            sequence,
            begun: 0,
            waited,
        }
    }
}
