//! The CPU as a device: shared memory, sleeping, and vectorised reductions.

pub mod backing;
mod convert;
pub mod experts;
mod float;
pub mod futex;
pub mod memory;
mod norm;
mod reduce;
mod reduction;

pub use convert::convert;
pub use norm::AddAndNormalize;
pub use reduce::{Isa, Operands, Reducer, encode_scale};
