//! Commands on their way to each peer. Those that come while one message travels share the next.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use symwin_kernels::proxy::PUT;

use super::command::Command;
use crate::base::Result;
use crate::transport::ucx::{ActiveMessage, RmaEndpoints};

pub(super) const COMMANDS: u64 = ActiveMessage::ProxyCommands as u64;
/// A message takes no more commands once it is this long.
const MESSAGE_BYTES: usize = 192 << 10;
/// With this much unsent, the ring is left to fill.
const MOST_BYTES: usize = 4 << 20;

pub(super) type InFlight<T> = Pin<Box<dyn Future<Output = Result<T>>>>;

#[derive(Default)]
struct SendQueue {
    messages: VecDeque<Vec<u8>>,
    /// The one before those, and its length.
    in_flight: Option<(InFlight<()>, usize)>,
}

pub(super) struct Sender {
    pub rma: Arc<RmaEndpoints>,
    queues: BTreeMap<usize, SendQueue>,
    bytes: usize,
    /// The peers that have dropped their communicator. What is for them goes nowhere.
    pub departed: BTreeSet<usize>,
}

impl Sender {
    pub fn new(rma: Arc<RmaEndpoints>) -> Self {
        Self { rma, queues: BTreeMap::new(), bytes: 0, departed: BTreeSet::new() }
    }

    pub fn has_room(&self) -> bool {
        self.bytes < MOST_BYTES
    }

    /// The peers for which something is unsent.
    pub fn awaited(&self) -> impl Iterator<Item = usize> {
        self.queues.keys().copied()
    }

    pub fn add(&mut self, peer: usize, command: Command, data: &[u8]) {
        if command.order == PUT && !data.is_empty() {
            self.rma.membership.count_put_to(peer);
        }
        if self.departed.contains(&peer) {
            return;
        }
        let messages = &mut self.queues.entry(peer).or_default().messages;
        let mut message = match messages.back() {
            Some(last) if last.len() < MESSAGE_BYTES => messages.pop_back().unwrap_or_default(),
            _ => Vec::new(),
        };
        let command = Command { peer: self.rma.membership.rank as u16, ..command };
        message.extend_from_slice(bytemuck::bytes_of(&command));
        message.extend_from_slice(data);
        messages.push_back(message);
        self.bytes += size_of::<Command>() + data.len();
    }

    pub fn give_up_on(&mut self, peer: usize) {
        self.departed.insert(peer);
        if let Some(SendQueue { messages, in_flight }) = self.queues.remove(&peer) {
            self.bytes -= messages.iter().map(Vec::len).sum::<usize>();
            self.bytes -= in_flight.map_or(0, |(_, bytes)| bytes);
        }
    }

    /// Sends what it can, and tells whether a message has gone. One that travels is only looked at
    /// if the waker `has_rung`.
    pub fn send(&mut self, context: &mut Context<'_>, has_rung: bool) -> Result<bool> {
        let (before, mut failed) = (self.bytes, Vec::new());
        self.queues.retain(|&peer, queue| {
            while has_rung || queue.in_flight.is_none() {
                let Some((mut work, bytes)) = queue.in_flight.take().or_else(|| {
                    let (message, rma) = (queue.messages.pop_front()?, self.rma.clone());
                    let bytes = message.len();
                    let send = async move {
                        rma.endpoint(peer).await?.am_send(message, COMMANDS, &[]).await.map(drop)
                    };
                    Some((Box::pin(send), bytes))
                }) else {
                    return false;
                };
                let Poll::Ready(outcome) = work.as_mut().poll(context) else {
                    queue.in_flight = Some((work, bytes));
                    break;
                };
                self.bytes -= bytes;
                if let Err(error) = outcome {
                    failed.push((peer, error));
                    break;
                }
            }
            true
        });
        for (peer, error) in failed {
            self.rma.explain(peer, error)?;
            self.give_up_on(peer);
        }
        Ok(self.bytes != before)
    }
}
