//! Internal to symwin, with no promise of stability: the drivers under the safe API.
//!
//! Nothing here knows of ranks or validates a caller's arguments. Use the `symwin` crate.

mod dtype;
mod error;
pub mod exit;
pub mod fork;
pub mod gpu;
pub mod header;
pub mod host;
pub mod library;
pub mod log;
pub mod nvtx;
mod operator;
mod poll;
pub mod settings;

pub use dtype::{Checksum, DType, Number};
pub use error::{Error, GlobalRank, RankKey, Result};
pub use operator::{Op, Operator};
pub use poll::poll_until;
