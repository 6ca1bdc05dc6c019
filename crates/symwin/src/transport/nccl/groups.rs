//! Handing NCCL the messages of a launch, in one of its groups for each link.
//!
//! A group's kernel waits for its peer, and may hold up others in its hardware queue. So all ranks put
//! their groups in one order, and the first that has not ended always runs on both its ranks. A group
//! is passed over only while its peer has not come to make the link, since that peer may need a later one.

use std::collections::BTreeSet;
use std::sync::Arc;

use symwin_hal::gpu::Current;
use symwin_hal::gpu::nccl::Operation;

use super::link::Link;
use super::state::{LANES, NcclState};
use crate::base::{Result, Stream};
use crate::control::Subject;

pub(super) struct Group {
    pub link: Arc<Link>,
    pub operations: Vec<Operation>,
    pub stream: Stream,
}

/// The groups of a launch that are not yet on their streams.
pub(crate) struct GroupQueue {
    /// Each with whether NCCL has it.
    groups: Vec<(Group, bool)>,
    /// So few have a stream and a hardware queue each, and NCCL may queue them side by side.
    are_few: bool,
    /// Only one thread at a time may add to a graph, so there none is passed over.
    in_graph: bool,
    subject: Subject,
}

impl GroupQueue {
    /// # Safety
    /// Nothing else uses the groups' links and streams until [`finish`](Self::finish) has returned. The
    /// streams are symwin's own, and the buffers are valid until the operations have run.
    pub(super) unsafe fn new(groups: Vec<Group>, in_graph: bool, subject: Subject) -> Self {
        let groups = Vec::from_iter(groups.into_iter().map(|group| (group, false)));
        Self { are_few: groups.len() <= LANES, groups, in_graph, subject }
    }

    /// Hands NCCL those whose turn it is, and tells whether all are on their streams.
    pub(super) fn advance(&mut self, state: &NcclState, current: &Current) -> Result<bool> {
        let (mut taken, mut has_turn, mut index) = (Vec::new(), true, 0);
        while let Some((Group { link, operations, stream }, is_given)) = self.groups.get_mut(index)
        {
            let is_ready = state.is_ready(link);
            if is_ready && *is_given {
                self.groups.remove(index);
                continue;
            }
            if is_ready && has_turn && !taken.contains(stream) {
                *is_given = true;
                // SAFETY: the link is ready, no earlier group has the stream, and the maker of the
                // queue vouches for the rest.
                unsafe { state.submit(current, (link, self.subject), operations, *stream) }?;
            }
            has_turn &= !self.in_graph && (self.are_few || link.absent_peer().is_some());
            taken.push(*stream);
            index += 1;
        }
        Ok(self.groups.is_empty())
    }

    /// Waits until all are on their streams, or NCCL has been aborted.
    pub(super) fn finish(mut self, state: &NcclState, current: &Current) -> Result<()> {
        state.await_nccl(self.subject, || {
            let is_done = state.note_error(self.advance(state, current)) == Some(true);
            let links = self.groups.iter().map(|(group, _)| &group.link);
            let absent = BTreeSet::from_iter(links.filter_map(|link| link.absent_peer()));
            (!is_done).then(|| Vec::from_iter(absent))
        })
    }
}
