//! A thin layer over UCP that turns its callbacks into a queue of events.
//!
//! It owns handles but no policy. Calls that hand UCX a buffer are `unsafe`: the buffer must stay
//! as it is until the request's [`Event::Completed`].

mod context;
mod endpoint;
mod event;
mod expected;
pub(crate) mod fork;
pub(crate) mod library;
mod orphans;
mod second_copy;
mod sys;
mod worker;

pub(crate) use context::{Context, Registration};
pub(crate) use endpoint::{ClosedEndpoint, Delivery, Endpoint, RemoteKey};
pub(crate) use event::{Event, Offer, Payload, Request, Started};
pub(crate) use expected::Expected;
pub(crate) use library::Failure;
pub(crate) use orphans::release_buffers_of;
pub(crate) use worker::Worker;
