//! What ranks must agree on in a call, packed without loss into the one word that they exchange.

use std::fmt;

use symwin_hal::Operator;

use crate::{DType, Op};

/// The most elements of one call.
pub(crate) const MAX_COUNT: usize = (1 << 44) - 1;

macro_rules! kinds {
    ($($kind:ident = $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Kind { $($kind,)* }

        const KINDS: &[(Kind, &str)] = &[$((Kind::$kind, $name),)*];
    };
}

kinds! {
    Barrier = "barrier",
    Window = "window",
    Register = "register",
    Signals = "signals",
    DeviceComm = "device_comm",
    Close = "close",
    Split = "split",
    Grow = "grow",
    Suspend = "suspend",
    Resume = "resume",
    AllReduce = "all_reduce",
    Reduce = "reduce",
    ReduceScatter = "reduce_scatter",
    Broadcast = "broadcast",
    AllGather = "all_gather",
    Gather = "gather",
    Scatter = "scatter",
    AllToAll = "all_to_all",
    UnevenAllToAll = "uneven all_to_all",
    Message = "send/recv",
    AllReduceRmsNorm = "all_reduce_rms_norm",
    Experts = "experts",
    Dispatch = "dispatch",
    Combine = "combine",
}

impl Kind {
    #[inline]
    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }

    /// Whether it moves bytes between all ranks as they are.
    #[inline]
    pub fn moves(self) -> bool {
        (Self::Broadcast as u8..=Self::UnevenAllToAll as u8).contains(&(self as u8))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Signature {
    pub kind: Kind,
    /// The elements that concern one pair of ranks.
    pub count: usize,
    pub dtype: DType,
    pub op: Operator,
    pub root: usize,
}

impl Signature {
    /// A call with no arguments.
    #[inline]
    pub fn of(kind: Kind) -> Self {
        Self { kind, count: 0, dtype: DType::U8, op: Operator::Plain(Op::Sum), root: 0 }
    }

    /// Its count holds the tokens above 16 bits of their length.
    pub fn of_rms_norm((tokens, hidden): (usize, usize), dtype: DType) -> Self {
        Self { count: tokens << 16 | hidden, dtype, ..Self::of(Kind::AllReduceRmsNorm) }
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
            | (self.op.code() as u64) << 50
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
            op: Operator::all().nth(field(50, 4))?,
            root: field(44, 6),
        })
    }

    pub fn describe(word: u64) -> String {
        Self::unpack(word).map_or_else(|| format!("an unknown call ({word:#x})"), |s| s.to_string())
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use Kind::*;
        let Self { kind, count, dtype, op, root } = *self;
        write!(f, "{}(", self.name())?;
        match kind {
            Barrier | DeviceComm | Close | Split | Suspend | Resume => {}
            Signals => write!(f, "count={count}")?,
            Experts | Dispatch | Combine => write!(f, "{}", crate::moe::Note::of(*self))?,
            Grow => write!(f, "size={count}")?,
            AllReduceRmsNorm => {
                write!(f, "tokens={}, hidden={}, dtype={dtype}", count >> 16, count & 0xffff)?
            }
            UnevenAllToAll => write!(f, "dtype={dtype}")?,
            _ => write!(f, "count={count}, dtype={dtype}")?,
        }
        if kind.reduces() {
            write!(f, ", op={}", op.name())?;
        }
        if matches!(kind, Reduce | Broadcast | Gather | Scatter) {
            write!(f, ", root={root}")?;
        }
        f.write_str(")")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packing_loses_nothing() {
        for &(kind, _) in KINDS {
            for (&dtype, op) in DType::ALL.iter().flat_map(|d| Operator::all().map(move |o| (d, o)))
            {
                let signature = Signature { kind, count: MAX_COUNT, dtype, op, root: 63 };
                assert_eq!(Signature::unpack(signature.pack()), Some(signature));
                assert_eq!(signature.pack() >> 63, 0);
            }
        }
        assert_eq!(Signature::unpack(u64::MAX), None);
    }
}
