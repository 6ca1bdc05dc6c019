//! Puts, gets and signals on a GPU: each is a kernel of `one_sided.cu`.

use std::sync::Arc;

use symwin_hal::gpu::Current;
use symwin_kernels::Program;
use symwin_kernels::abi::{BULK_THREADS, PACK_BYTES};
use symwin_kernels::device::{OneSided, Operation};
use symwin_kernels::proxy::{Kernel, SLOT_BYTES};

use super::{Engine, parameters};
use crate::Result;
use crate::handle::Anchor;
use crate::one_sided::{Access, Range};
use crate::signature::Kind;

/// The packs that each thread has in flight. A put that one block can hold so needs one launch.
const DEPTH: usize = 8;
/// The most blocks of a put or get for another host. A get has a slot under way for each.
const FAR_BLOCKS: usize = 16;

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
            // On several hosts, whoever waits also copies what comes from the others.
            let threads =
                if self.spans_hosts() { self.serving_threads() } else { self.topology.lanes };
            return self.one_sided(current, access.operation as usize, (1, threads), &call);
        };
        call.window = window.range(*offset_bytes, buffer.bytes());
        (call.data, call.layout) = (buffer.address as u64, parameters::layout(buffer));
        call.misfit = parameters::misfit(buffer, 0).into();
        let (packs, lanes) = (buffer.bytes().div_ceil(PACK_BYTES).max(1), self.topology.lanes);
        let threads = packs.next_multiple_of(lanes).min(self.topology.threads).min(BULK_THREADS);
        let (kernel, blocks, threads) = if self.anchor().mapped().contains(&access.peer) {
            let blocks = packs.div_ceil(DEPTH * threads).min(self.copy_blocks);
            (access.operation as usize, blocks, threads)
        } else {
            let kernel =
                if access.operation == Operation::Put { Kernel::PutFar } else { Kernel::GetFar };
            let blocks = buffer.bytes().div_ceil(SLOT_BYTES).clamp(1, FAR_BLOCKS);
            (kernel as usize, blocks.min(self.topology.blocks), self.serving_threads())
        };
        if blocks == 1 || access.signal.is_none() {
            return self.one_sided(current, kernel, (blocks, threads), &call);
        }
        let put = OneSided { signal: Default::default(), ..call };
        self.one_sided(current, kernel, (blocks, threads), &put)?;
        self.one_sided(current, Operation::Add as usize, (1, lanes), &call)
    }

    #[inline]
    fn spans_hosts(&self) -> bool {
        self.job().world.is_some()
    }

    fn one_sided(
        &mut self,
        current: &Current,
        kernel: usize,
        shape: (usize, usize),
        call: &OneSided,
    ) -> Result<()> {
        let program = if self.spans_hosts() { Program::Proxy } else { Program::OneSided };
        let kernel = self.kernel(current, (program, kernel), None)?;
        // SAFETY: every kernel of a put, get or signal takes this parameter. The view vouches for the
        // caller's buffer, and windows are only freed after queued work has run.
        unsafe { self.launch(current, kernel, shape, call, None) }
    }
}
