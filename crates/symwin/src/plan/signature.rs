//! What ranks must agree on in a call, packed without loss into the one word that they exchange.

use std::fmt;

use symwin_hal::Operator;
use symwin_kernels::rows::MAX_HIDDEN;

use super::kind::Kind;
use super::moe::MoeTag;
use crate::base::{Checksum, DType, MAX_RANKS_ACROSS_HOSTS, Op};

/// The most elements of one call.
pub(crate) const MAX_COUNT: usize = (1 << 40) - 1;
const _: () = assert!(
    MAX_RANKS_ACROSS_HOSTS <= 1 << 10
        && DType::ALL.len() * Operator::COUNT <= 1 << 8
        && Kind::ALL.len() <= 1 << 5
);

const NORM_OPTIONS: [&str; 2] = ["eps", "out_scale"];
const NORM_VARIANTS: [&str; 2] = ["unit_offset", "token_scales"];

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
    pub const fn of(kind: Kind) -> Self {
        Self { kind, count: 0, dtype: DType::U8, op: Operator::Plain(Op::Sum), root: 0 }
    }

    /// Its count holds the tokens and their length, and its root the dtype of the output and a bit
    /// for each of the [`NORM_VARIANTS`].
    pub fn of_rms_norm(
        (tokens, hidden): (usize, usize),
        dtype: DType,
        out: DType,
        variants: [bool; 2],
    ) -> Self {
        let count = tokens * (MAX_HIDDEN + 1) + hidden;
        let variants = usize::from(variants[0]) | usize::from(variants[1]) << 1;
        let root = usize::from(out.code()) | variants << u8::BITS;
        Self { count, dtype, root, ..Self::of(Kind::AllReduceRmsNorm) }
    }

    /// The [`NORM_OPTIONS`] do not fit beside that, so each has a word of its own.
    pub fn of_norm_options(values: [f32; 2]) -> [Self; 2] {
        // Adding zero turns -0 into +0.
        let count = |index: usize| (values[index] + 0.0).to_bits() as usize;
        [0, 1].map(|root| Self { count: count(root), root, ..Self::of(Kind::NormOption) })
    }

    /// Nor does the checksum of an opaque dtype. This word has it as its count, and the kind of the
    /// call as its root.
    #[inline]
    pub fn of_opaque_dtype(self) -> Option<Self> {
        let DType::Opaque(Checksum(sum)) = self.dtype else { return None };
        Some(Self { count: sum as usize, root: self.kind as usize, ..Self::of(Kind::OpaqueDType) })
    }

    pub fn name(self) -> &'static str {
        let checked = Kind::ALL.get(self.root).filter(|_| self.kind == Kind::OpaqueDType);
        checked.unwrap_or(&self.kind).name()
    }

    #[inline]
    pub fn bytes(self) -> usize {
        self.count * self.dtype.size()
    }

    /// From the low end: 40 bits of count, 10 of root, 8 of dtype and operator, and 5 of kind. Only
    /// a reduction has an operator, and only the others can have an opaque dtype. The top bit stays
    /// clear, for the kernels' own use.
    #[inline]
    pub fn pack(self) -> u64 {
        let dtype = usize::from(self.dtype.code());
        let element =
            if self.kind.reduces() { dtype * Operator::COUNT + self.op.code() } else { dtype };
        self.count as u64
            | (self.root as u64) << 40
            | (element as u64) << 50
            | (self.kind as u64) << 58
    }

    /// The word comes from a peer, so it may be anything.
    pub fn unpack(word: u64) -> Option<Self> {
        let field = |shift: u32, bits: u32| (word >> shift & ((1 << bits) - 1)) as usize;
        let (kind, element) = (*Kind::ALL.get(field(58, 5))?, field(50, 8));
        let (dtype, op) = match kind.reduces() {
            true => (
                *DType::ALL.get(element / Operator::COUNT)?,
                Operator::all().nth(element % Operator::COUNT)?,
            ),
            false => (DType::from_code(element as u8), Self::of(kind).op),
        };
        Some(Self { kind, count: field(0, 40), dtype, op, root: field(40, 10) })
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
            Experts | Dispatch | Combine => write!(f, "{}", MoeTag::of(*self))?,
            Grow => write!(f, "size={count}")?,
            AllReduceRmsNorm => {
                let (tokens, hidden) = (count / (MAX_HIDDEN + 1), count % (MAX_HIDDEN + 1));
                write!(f, "tokens={tokens}, hidden={hidden}, dtype={dtype}")?;
                write!(f, ", out={}", DType::from_code(root as u8))?;
                for (bit, variant) in (u8::BITS..).zip(NORM_VARIANTS) {
                    if root >> bit & 1 == 1 {
                        write!(f, ", {variant}")?;
                    }
                }
            }
            NormOption => {
                write!(f, "{}={:?}", NORM_OPTIONS[root % 2], f32::from_bits(count as u32))?
            }
            OpaqueDType => write!(f, "dtype={}", DType::Opaque(Checksum(count as u32)))?,
            UnevenAllToAll => write!(f, "dtype={dtype}")?,
            Window | Register | Message | AllReduce | Reduce | ReduceScatter | Broadcast
            | AllGather | Gather | Scatter | AllToAll => write!(f, "count={count}, dtype={dtype}")?,
        }
        if kind.reduces() {
            write!(f, ", op={}", op.name())?;
        }
        if kind.has_root() {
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
        for &kind in Kind::ALL {
            let dtypes = (0..=u8::MAX).map(DType::from_code);
            let all = dtypes.flat_map(|dtype| Operator::all().map(move |op| (dtype, op)));
            for (dtype, op) in all.filter(|&(dtype, op)| match kind.reduces() {
                true => op.applies_to(dtype),
                false => op == Signature::of(kind).op,
            }) {
                let signature = Signature {
                    kind,
                    count: MAX_COUNT,
                    dtype,
                    op,
                    root: MAX_RANKS_ACROSS_HOSTS - 1,
                };
                assert_eq!(Signature::unpack(signature.pack()), Some(signature));
                assert_eq!(signature.pack() >> 63, 0);
            }
        }
        assert_eq!(Signature::unpack(u64::MAX), None);
    }
}
