//! Pure functions of a call: what ranks must agree on, which bytes concern which peer, and which
//! algorithm and kernel carry it out. Nothing here touches a device, a clock or a peer.
#![warn(clippy::wildcard_enum_match_arm, reason = "a new collective must be a compile error")]

mod estimate;
mod kind;
mod moe;
mod norm;
mod select;
mod signature;
mod spans;
mod tiling;
mod topology;
mod tuning;

pub(crate) use self::kind::{Kind, no_data};
pub(crate) use self::moe::{Arrangement, MAX_IN_FLIGHT, MoePlan, MoeTag, SlotLayout, StepWord};
pub use self::moe::{Layout, ScaleFormat, Settings};
pub(crate) use self::norm::NormTiling;
pub(crate) use self::select::{Algorithm, InWindow, Selection};
pub(crate) use self::signature::{MAX_COUNT, Signature};
pub(crate) use self::spans::Spans;
pub(crate) use self::tiling::{HOST_STEP_BYTES, NETWORK_ROUND_BYTES, Tiling};
pub(crate) use self::topology::{Cores, Interconnect, Topology};
pub(crate) use self::tuning::TunedSizes;
pub use self::tuning::{SwitchOvers, Tuning};
