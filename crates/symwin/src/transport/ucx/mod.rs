//! Host memory to and from other hosts, over UCX.

mod endpoints;
mod network;
mod rma;
mod tasks;
mod worker;

pub(crate) use self::endpoints::RmaEndpoints;
pub(crate) use self::network::{Network, RawBuffer};
pub(crate) use self::rma::{RmaClient, RmaRequest};
pub(crate) use self::worker::{CHUNK_BYTES, worker};

/// The ids of the active messages between the ranks of a communicator.
pub(crate) enum ActiveMessage {
    RmaRequest,
    RmaReply,
    ProxyCommands,
    AskForNcclId,
    NcclId,
}
