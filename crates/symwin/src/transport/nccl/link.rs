//! NCCL's communicators, and when each is made.
//!
//! That of the collectives is made with the group. Making one takes all its ranks, and a message may
//! need only its own two. So the first message from one rank to another makes a communicator for that
//! pair and direction. A group that connects eagerly has one for each lane instead, from the start.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;
use symwin_hal::gpu::nccl::{Communicator, Id, Nccl};

use super::state::{LANES, NcclState};
use crate::base::{Error, Result, invalid};
use crate::engine::Message;
use crate::transport::ucx::{ActiveMessage, RmaEndpoints};

/// The two ranks of a new link, until both have come.
struct Meeting {
    sends: bool,
    id: Pin<Box<dyn Future<Output = Result<Id>> + Send>>,
}

/// One of NCCL's communicators, from before it is made.
#[derive(Default)]
pub(super) struct Link {
    /// NCCL lets one thread at a time use a communicator. The watchdog takes it to abort it.
    pub comm: Mutex<Option<Communicator>>,
    meeting: Mutex<Option<Meeting>>,
    /// Apart from that, since the watchdog must not wait for whoever polls it.
    absent_peer: Mutex<Option<usize>>,
}

impl Link {
    /// The peer, while it has not come to its first message on this link.
    pub fn absent_peer(&self) -> Option<usize> {
        *self.absent_peer.lock()
    }
}

pub(super) struct Links {
    pub calls: Arc<Link>,
    /// Those of each lane, by peer. With no peer, one serves them all.
    lanes: [Mutex<BTreeMap<Option<usize>, Arc<Link>>>; LANES],
    /// Where pairs meet, unless the group connects eagerly.
    network: Option<Arc<RmaEndpoints>>,
}

impl Links {
    pub fn new(network: Option<Arc<RmaEndpoints>>) -> Self {
        Self { calls: Arc::default(), lanes: Default::default(), network }
    }

    /// The link of a lane that connects eagerly.
    pub fn of_all_peers(&self, lane: usize) -> Arc<Link> {
        self.lanes[lane].lock().entry(None).or_default().clone()
    }

    /// The link of a message, and the peer's rank in it. In a pair, the sender is rank 0.
    pub fn of(&self, nccl: &'static Nccl, lane: usize, message: &Message) -> (Arc<Link>, usize) {
        let Message { peer, sends, .. } = *message;
        let Some(network) = &self.network else { return (self.of_all_peers(lane), peer) };
        let new = || {
            let meeting = Meeting { sends, id: Box::pin(meet(nccl, network.clone(), peer, sends)) };
            let (meeting, absent_peer) = (Some(meeting).into(), Some(peer).into());
            Arc::new(Link { comm: Mutex::default(), meeting, absent_peer })
        };
        (self.lanes[lane].lock().entry(Some(peer)).or_insert_with(new).clone(), sends.into())
    }

    /// Whether a link is a pair's, and both its ranks have come to it.
    pub fn has_met(&self, link: &Link) -> bool {
        self.network.is_some() && link.absent_peer().is_none()
    }

    pub fn of_lane(&self, lane: usize) -> Vec<Arc<Link>> {
        self.lanes[lane].lock().values().cloned().collect()
    }

    pub fn all(&self) -> impl Iterator<Item = Arc<Link>> {
        (0..LANES).flat_map(|lane| self.of_lane(lane)).chain([self.calls.clone()])
    }
}

/// The receiver asks for the id. NCCL keeps a thread and a port for one until both ranks have used it,
/// so a send that is never received must make none.
async fn meet(nccl: &Nccl, network: Arc<RmaEndpoints>, peer: usize, sends: bool) -> Result<Id> {
    let endpoint = network.endpoint(peer).await?;
    let (asking, answer) = (ActiveMessage::AskForNcclId as u64, ActiveMessage::NcclId as u64);
    if sends {
        endpoint.am_claim(asking).await?.read().await?;
        let id = nccl.unique_id()?;
        return endpoint.am_send(id.0.to_vec(), answer, &[]).await.map(|_| id);
    }
    endpoint.am_send(Vec::<u8>::new(), asking, &[]).await?;
    let bytes = endpoint.am_claim(answer).await?.read().await?;
    bytes.try_into().map(Id).map_err(|_| invalid!("rank {peer} sent no id"))
}

impl NcclState {
    /// Begins to make a link's communicator, as the rank `place.0` of `place.1`.
    pub fn begin_link(&self, link: &Link, id: Id, place: (usize, usize)) {
        // The watchdog only finds it if it is in its place before the abort.
        let mut comm = link.comm.lock();
        if self.progress().failed.load(SeqCst) == 0 {
            let current = self.gpu.enter_beside_captures();
            let begun = current.and_then(|it| Communicator::begin(self.nccl, &it, id, place));
            *comm = self.note_error(begun);
        }
    }

    /// Whether a link has been made and has queued all that it was given. Asking moves a new one on.
    pub fn is_ready(&self, link: &Link) -> bool {
        if let Some((id, rank)) = self.poll_meeting(link) {
            self.begin_link(link, id, (rank, 2));
        }
        self.poll(&mut link.comm.lock()) && self.is_well()
    }

    /// Gives the id and this rank's place in the pair, once.
    fn poll_meeting(&self, link: &Link) -> Option<(Id, usize)> {
        let (mut meeting, context) = (link.meeting.lock(), &mut Context::from_waker(Waker::noop()));
        let Poll::Ready(id) = meeting.as_mut()?.id.as_mut().poll(context) else { return None };
        *link.absent_peer.lock() = None;
        let rank = usize::from(!meeting.take()?.sends);
        Some((self.note_error(id)?, rank))
    }

    /// Asks NCCL whether a communicator is ready, which also brings its errors to light.
    pub fn poll(&self, comm: &mut Option<Communicator>) -> bool {
        let ready = comm.as_mut().map(|comm| comm.is_ready().map_err(with_advice));
        ready.and_then(|ready| self.note_error(ready)) == Some(true)
    }
}

/// NCCL makes a communicator on a thread of its own, where a capture in CUDA's global mode forbids that.
fn with_advice(mut error: Error) -> Error {
    if let Error::Native { call, name, text, .. } = &mut error
        && (&**call, &**name) == ("ncclCommInitRankConfig", "ncclUnhandledCudaError")
    {
        let advice = "if a graph was being captured, send one message each way that it uses before \
                      the capture, or set SYMWIN_EAGER_CONNECT=1";
        *text = format!("{text}; {advice}");
    }
    error
}
