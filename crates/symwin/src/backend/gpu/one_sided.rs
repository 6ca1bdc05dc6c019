//! Puts, gets and signals on a GPU: each is a kernel of `one_sided/access.cu`.

use symwin_hal::gpu::Current;
use symwin_kernels::abi::{BULK_THREADS, PACK_BYTES};
use symwin_kernels::device::{OneSided, Operation, SIGNAL_BYTES};
use symwin_kernels::proxy::SLOT_BYTES;
use symwin_kernels::{KernelName, Program};

use super::GpuBackend;
use crate::base::Result;
use crate::engine::Access;
use crate::gpu::{misfit, strided_layout};
use crate::plan::Topology;
use crate::transport::proxy::serving_threads;

/// The packs that each thread has in flight. A put that one block can hold so needs one launch.
const DEPTH: usize = 8;
/// The most blocks of a put or get for another host. A get has a slot under way for each.
const REMOTE_BLOCKS: usize = 16;

impl GpuBackend {
    pub(super) fn access(&mut self, current: &Current, access: &Access<'_>) -> Result<()> {
        let Topology { lanes, threads: most_threads, blocks: most_blocks, .. } = self.rank.topology;
        let signal = access.signal.map(|at| at.window.range(at.offset_bytes, SIGNAL_BYTES));
        let mut call = OneSided {
            signal: signal.unwrap_or_default(),
            state: self.rank.base.state,
            status: self.rank.status.address,
            amount: access.amount,
            peer: access.peer as u32,
            ..OneSided::default()
        };
        let is_local = self.rank.group().ranks().contains(&access.peer);
        let kernel = match (access.operation, is_local) {
            (Operation::Put, true) => KernelName::Put,
            (Operation::Put, false) => KernelName::PutRemote,
            (Operation::Get, true) => KernelName::Get,
            (Operation::Get, false) => KernelName::GetRemote,
            (Operation::Add, _) => KernelName::SignalAdd,
            (Operation::Wait, _) => KernelName::SignalWait,
            (Operation::WaitUntil, _) => KernelName::SignalWaitUntil,
            (Operation::Reset, _) => KernelName::SignalReset,
        };
        let Some((data, buffer)) = access.data else {
            // On several hosts, whoever waits also copies what comes from the others.
            let serves = self.one_sided_program() == Program::Proxy;
            let threads = if serves { serving_threads(&self.rank) } else { lanes };
            return self.one_sided(current, kernel, (1, threads), &call);
        };
        call.window = data.window.range(data.offset_bytes, buffer.bytes());
        (call.data, call.layout) = (buffer.address as u64, strided_layout(buffer));
        call.misfit = misfit(buffer, 0).into();
        let (blocks, threads) = if is_local {
            let packs = buffer.bytes().div_ceil(PACK_BYTES).max(1);
            let threads = packs.next_multiple_of(lanes).min(most_threads).min(BULK_THREADS);
            (packs.div_ceil(DEPTH * threads).min(self.rank.copy_blocks), threads)
        } else {
            let blocks = buffer.bytes().div_ceil(SLOT_BYTES).clamp(1, REMOTE_BLOCKS);
            (blocks.min(most_blocks), serving_threads(&self.rank))
        };
        if blocks == 1 || access.signal.is_none() {
            return self.one_sided(current, kernel, (blocks, threads), &call);
        }
        let put = OneSided { signal: Default::default(), ..call };
        self.one_sided(current, kernel, (blocks, threads), &put)?;
        self.one_sided(current, KernelName::SignalAdd, (1, lanes), &call)
    }

    #[inline]
    pub(super) fn one_sided_program(&self) -> Program {
        if self.rank.group().membership.is_some() { Program::Proxy } else { Program::OneSided }
    }

    fn one_sided(
        &mut self,
        current: &Current,
        name: KernelName,
        shape: (usize, usize),
        call: &OneSided,
    ) -> Result<()> {
        let kernel = self.rank.kernel_to_launch(current, (self.one_sided_program(), name), None)?;
        // SAFETY: every kernel of a put, get or signal takes this parameter. The view vouches for the
        // caller's buffer, and windows are only freed after queued work has run.
        unsafe { self.rank.launch(current, kernel, shape, call, None) }
    }
}
