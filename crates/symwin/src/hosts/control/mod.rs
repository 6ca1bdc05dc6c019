//! The only sockets between hosts that are our own. No data goes through them.
//!
//! Ranks meet in a [`lobby`], which a unique id or the launcher names. From then on each runs a
//! [`relay`], which keeps its [`World`] up to date with who is alive and what has failed.

mod guest;
mod hub;
pub(crate) mod interface;
mod link;
pub(crate) mod lobby;
mod relay;
mod switchboard;
mod world;

pub(super) use self::guest::Guest;
pub(crate) use self::hub::Survey;
pub(super) use self::hub::{Answer, Decision};
pub(crate) use self::link::Secret;
pub(super) use self::link::allow_descriptors_for;
pub(super) use self::relay::Relay;
pub(super) use self::world::GRACE;
pub(crate) use self::world::World;
