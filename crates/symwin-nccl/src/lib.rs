//! NCCL's C ABI on top of symwin. The ABI is stable; this crate's Rust interface is internal.

/// Marks this library, so that symwin never takes it for the real NCCL.
#[unsafe(export_name = "symwin_stand_in")]
pub static STAND_IN: u8 = 1;
