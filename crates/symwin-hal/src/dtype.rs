//! The element types of buffers.

use std::fmt;
use std::str::FromStr;

use crate::Error;

/// Each row has a dtype's name, its bytes and its kind of number.
macro_rules! dtypes {
    ($($(#[$about:meta])* $variant:ident = ($name:literal, $bytes:literal, $number:ident),)*) => {
        /// The type of a buffer's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$about])* $variant,)*
            /// One byte of a type that has no name here, such as a record. [`DType::opaque`] makes it.
            Opaque(Checksum),
        }

        impl DType {
            /// Every dtype that has a name.
            pub const ALL: &'static [Self] = &[$(Self::$variant),*];

            /// The name that Python and the command line use.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* Self::Opaque(_) => "opaque" }
            }

            /// The size of one element in bytes.
            #[inline]
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => $bytes,)* Self::Opaque(_) => 1 }
            }

            #[doc(hidden)]
            #[inline]
            pub const fn number(self) -> Number {
                match self { $(Self::$variant => Number::$number,)* Self::Opaque(_) => Number::Opaque }
            }

            /// The byte that stands for it between ranks: its place in [`ALL`](Self::ALL), or the next.
            #[doc(hidden)]
            #[inline]
            pub const fn code(self) -> u8 {
                enum Place { $($variant,)* }
                match self { $(Self::$variant => Place::$variant as u8,)* Self::Opaque(_) => Self::ALL.len() as u8 }
            }
        }
    };
}

dtypes! {
    /// 8-bit signed integer.
    I8 = ("int8", 1, Signed),
    /// 8-bit unsigned integer.
    U8 = ("uint8", 1, Unsigned),
    /// 32-bit signed integer.
    I32 = ("int32", 4, Signed),
    /// 32-bit unsigned integer.
    U32 = ("uint32", 4, Unsigned),
    /// 64-bit signed integer.
    I64 = ("int64", 8, Signed),
    /// 64-bit unsigned integer.
    U64 = ("uint64", 8, Unsigned),
    /// IEEE half precision.
    F16 = ("float16", 2, Float),
    /// The upper half of an `f32`.
    BF16 = ("bfloat16", 2, Bfloat),
    /// IEEE single precision.
    F32 = ("float32", 4, Float),
    /// IEEE double precision.
    F64 = ("float64", 8, Float),
    /// OCP fp8 with 4 exponent bits and no infinity.
    F8E4M3 = ("float8_e4m3fn", 1, Float8E4M3),
    /// OCP fp8 with 5 exponent bits.
    F8E5M2 = ("float8_e5m2", 1, Float8E5M2),
    /// 16-bit signed integer.
    I16 = ("int16", 2, Signed),
    /// 16-bit unsigned integer.
    U16 = ("uint16", 2, Unsigned),
    /// A byte that is 0 or 1.
    Bool = ("bool", 1, Bool),
    /// A real and an imaginary [`F16`](Self::F16).
    C32 = ("complex32", 4, Complex),
    /// A real and an imaginary [`F32`](Self::F32).
    C64 = ("complex64", 8, Complex),
    /// A real and an imaginary [`F64`](Self::F64).
    C128 = ("complex128", 16, Complex),
    /// AMD's fp8 with 4 exponent bits. It has no reductions.
    F8E4M3Fnuz = ("float8_e4m3fnuz", 1, Float8E4M3Fnuz),
    /// AMD's fp8 with 5 exponent bits. It has no reductions.
    F8E5M2Fnuz = ("float8_e5m2fnuz", 1, Float8E5M2Fnuz),
    /// A power of two, which is the scale of OCP's microscaling formats. It has no reductions.
    F8E8M0 = ("float8_e8m0fnu", 1, Float8E8M0),
}

/// What ranks compare of an [opaque](DType::opaque) dtype.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Checksum(#[doc(hidden)] pub u32);

/// The kind of number that a dtype holds. Other crates cannot match on every [`DType`], since that
/// may gain values, so they match on this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Number {
    Signed,
    Unsigned,
    Bool,
    /// One of IEEE 754.
    Float,
    /// Two of those.
    Complex,
    Bfloat,
    Float8E4M3,
    Float8E5M2,
    Float8E4M3Fnuz,
    Float8E5M2Fnuz,
    Float8E8M0,
    Opaque,
}

impl DType {
    /// By their `ncclDataType_t`, which is their `symwin_dtype` too. They come first in [`ALL`](Self::ALL).
    #[doc(hidden)]
    pub const BY_NCCL_CODE: [Self; 12] = {
        use DType::*;
        [I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, F8E4M3, F8E5M2]
    };

    /// The dtype of the bytes of any other type, which calls can move but not reduce.
    ///
    /// Ranks compare a 32-bit checksum of `description`, in a short step before each call.
    pub fn opaque(description: &str) -> Self {
        let fnv_1a = |sum: u32, byte| (sum ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        Self::Opaque(Checksum(description.bytes().fold(0x811c_9dc5, fnv_1a)))
    }

    /// A code has no room for a checksum, so that of an opaque dtype is zero.
    #[doc(hidden)]
    pub fn from_code(code: u8) -> Self {
        Self::ALL.get(usize::from(code)).copied().unwrap_or(Self::Opaque(Checksum(0)))
    }

    /// The dtype of each part of a complex number. Any other dtype is its own.
    #[inline]
    pub const fn real(self) -> Self {
        match self {
            Self::C32 => Self::F16,
            Self::C64 => Self::F32,
            Self::C128 => Self::F64,
            other => other,
        }
    }

    /// The type of `symwin/types.cuh` that a buffer of it consists of.
    #[doc(hidden)]
    #[inline]
    pub const fn device_name(self) -> &'static str {
        match self {
            Self::I8 => "i8",
            Self::I16 => "i16",
            Self::U16 => "u16",
            Self::I32 => "i32",
            Self::U32 => "u32",
            Self::I64 => "i64",
            Self::U64 => "u64",
            Self::F16 | Self::C32 => "f16",
            Self::BF16 => "bf16",
            Self::F32 | Self::C64 => "f32",
            Self::F64 | Self::C128 => "f64",
            Self::F8E4M3 => "f8e4m3",
            Self::F8E5M2 => "f8e5m2",
            Self::U8 | Self::Bool | Self::Opaque(_) => "u8",
            Self::F8E4M3Fnuz | Self::F8E5M2Fnuz | Self::F8E8M0 => "u8",
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Opaque(Checksum(sum @ 1..)) => f.pad(&format!("opaque#{sum:08x}")),
            other => f.pad(other.name()),
        }
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::ALL.iter().copied().find(|dtype| dtype.name() == name).ok_or_else(|| {
            let known = Vec::from_iter(Self::ALL.iter().map(|dtype| dtype.name())).join(", ");
            Error::InvalidArgument(format!("unknown dtype {name:?}; use one of {known}"))
        })
    }
}
