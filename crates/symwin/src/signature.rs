//! What ranks must agree on in a call, packed without loss into the one word that they exchange.

use std::fmt;

use crate::{DType, Op};

/// The most elements of one call.
pub(crate) const MAX_COUNT: usize = (1 << 44) - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Barrier,
    Window,
    Close,
    AllReduce,
}

const KINDS: [(Kind, &str); 4] = [
    (Kind::Barrier, "barrier"),
    (Kind::Window, "window"),
    (Kind::Close, "close"),
    (Kind::AllReduce, "all_reduce"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Signature {
    pub kind: Kind,
    pub count: usize,
    pub dtype: DType,
    pub op: Op,
    pub root: usize,
}

impl Signature {
    /// A call with no arguments.
    #[inline]
    pub fn of(kind: Kind) -> Self {
        Self { kind, count: 0, dtype: DType::U8, op: Op::Sum, root: 0 }
    }

    pub fn name(self) -> &'static str {
        KINDS[self.kind as usize].1
    }

    #[inline]
    pub fn bytes(self) -> usize {
        self.count * self.dtype.size()
    }

    /// From the low end: 44 bits of count, 6 of root, 4 each of operator and dtype, and 5 of kind.
    /// The top bit stays clear, for the kernels' own use.
    #[inline]
    pub fn pack(self) -> u64 {
        self.count as u64
            | (self.root as u64) << 44
            | (self.op as u64) << 50
            | (self.dtype as u64) << 54
            | (self.kind as u64) << 58
    }

    /// The word comes from a peer, so it may be anything.
    pub fn unpack(word: u64) -> Option<Self> {
        let field = |shift: u32, bits: u32| (word >> shift & ((1 << bits) - 1)) as usize;
        Some(Self {
            kind: KINDS.get(field(58, 5))?.0,
            count: field(0, 44),
            dtype: *DType::ALL.get(field(54, 4))?,
            op: *Op::ALL.get(field(50, 4))?,
            root: field(44, 6),
        })
    }

    pub fn describe(word: u64) -> String {
        Self::unpack(word).map_or_else(|| format!("an unknown call ({word:#x})"), |s| s.to_string())
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { count, dtype, op, .. } = self;
        let name = self.name();
        match self.kind {
            Kind::Barrier | Kind::Close => write!(f, "{name}()"),
            Kind::Window => write!(f, "{name}(count={count}, dtype={dtype})"),
            Kind::AllReduce => write!(f, "{name}(count={count}, dtype={dtype}, op={op})"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packing_loses_nothing() {
        for (kind, _) in KINDS {
            for (&dtype, &op) in DType::ALL.iter().flat_map(|d| Op::ALL.iter().map(move |o| (d, o)))
            {
                let signature = Signature { kind, count: MAX_COUNT, dtype, op, root: 63 };
                assert_eq!(Signature::unpack(signature.pack()), Some(signature));
                assert_eq!(signature.pack() >> 63, 0);
            }
        }
        assert_eq!(Signature::unpack(u64::MAX), None);
    }
}
