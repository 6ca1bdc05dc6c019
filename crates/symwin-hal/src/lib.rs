//! Internal to symwin, with no promise of stability: the drivers under the safe API.
//!
//! Nothing here knows of ranks or validates a caller's arguments. Use the `symwin` crate.

mod error;
pub mod fork;
pub mod library;

pub use error::{Error, Result};
