//! Puts, gets and signals on a GPU: each is a kernel of `one_sided.cu`.

use std::sync::Arc;

use symwin_hal::gpu::Current;
use symwin_kernels::Program;
use symwin_kernels::abi::{BULK_THREADS, PACK_BYTES};
use symwin_kernels::device::{OneSided, Operation};

use super::{Engine, parameters};
use crate::Result;
use crate::device_comm::Anchor;
use crate::one_sided::{Access, Range};
use crate::signature::Kind;

/// The packs that each thread has in flight. A put that one block can hold so needs one launch.
const DEPTH: usize = 8;

impl Engine {
    pub fn anchor(&self) -> &Arc<Anchor> {
        &self.watched.watch.anchor
    }

    /// Every rank is in the same call now, so the GPU is idle. Among siblings it may not be at the
    /// first put, and loading would then wait for a kernel that waits for the put.
    pub fn prepare_one_sided(&mut self, kind: Kind) -> Result<()> {
        if kind == Kind::Signals || self.queue.has_siblings() {
            self.kernel(&self.gpu.enter()?, (Program::OneSided, 0), None)?;
        }
        Ok(())
    }

    pub fn access(&mut self, access: &Access<'_>) -> Result<()> {
        let current = &self.gpu.enter()?;
        self.flush(current)?;
        let mut call = OneSided {
            signal: access.signal.map(|signal| signal.handle()).unwrap_or_default(),
            alarm: self.watched.alarm,
            amount: access.amount,
            peer: access.peer as u32,
            ..OneSided::default()
        };
        let Some(Range { window, offset_bytes, buffer }) = &access.range else {
            return self.one_sided(current, access.operation, (1, self.topology.lanes), &call);
        };
        call.window = window.range(*offset_bytes, buffer.bytes());
        (call.data, call.layout) = (buffer.address as u64, parameters::layout(buffer));
        call.misfit = parameters::misfit(buffer, 0).into();
        let (packs, lanes) = (buffer.bytes().div_ceil(PACK_BYTES).max(1), self.topology.lanes);
        let threads = packs.next_multiple_of(lanes).min(self.topology.threads).min(BULK_THREADS);
        let blocks = packs.div_ceil(DEPTH * threads).min(self.copy_blocks);
        if blocks == 1 || access.signal.is_none() {
            return self.one_sided(current, access.operation, (blocks, threads), &call);
        }
        let put = OneSided { signal: Default::default(), ..call };
        self.one_sided(current, Operation::Put, (blocks, threads), &put)?;
        self.one_sided(current, Operation::Add, (1, lanes), &call)
    }

    fn one_sided(
        &mut self,
        current: &Current,
        operation: Operation,
        shape: (usize, usize),
        call: &OneSided,
    ) -> Result<()> {
        let kernel = self.kernel(current, (Program::OneSided, operation as usize), None)?;
        // SAFETY: every kernel of the program takes this parameter. The view vouches for the
        // caller's buffer, and windows are only freed after queued work has run.
        unsafe { self.launch(current, kernel, shape, call, None) }
    }
}
