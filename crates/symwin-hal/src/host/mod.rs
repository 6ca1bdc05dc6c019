//! The CPU as a device: shared memory, sleeping, and vectorised reductions.

pub mod backing;
mod copy;
pub mod experts;
mod float;
pub mod futex;
pub mod memory;
mod norm;
mod partial;
mod prefetch;
mod processor;
mod product;
mod reduce;
mod reduction;

pub use copy::{
    COLD_BYTES, copy_and_claim, copy_between_cores, copy_out, copy_past_caches, copy_piece,
    hand_over, is_streamed,
};
pub use norm::AddAndNormalize;
pub use partial::Partial;
pub use prefetch::claim_line;
pub use processor::Processor;
pub use product::TreeProduct;
pub use reduce::{Isa, Operands, Reducer, encode_scale};
