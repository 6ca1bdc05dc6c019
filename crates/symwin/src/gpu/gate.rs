//! When a collective's blocks may take their SMs: the host's side of `kernels/collective/gate.cu`, and
//! of `max_sms`.

use symwin_hal::gpu::{Current, Kernel};
use symwin_kernels::abi::{self, GateLaunch, Launch};
use symwin_kernels::{KernelName, Program};

use super::rank::GpuRank;
use crate::base::Result;

/// The kernels of one warp that are queued right before a call's own, and wait in its place.
#[derive(Default)]
pub(crate) struct Admission {
    pub(super) gate: Option<(Kernel, GateLaunch)>,
    /// Follows the gate, and takes the call's parameter.
    pub(super) waiter: Option<Kernel>,
    /// Whether the kernel keeps the next one from starting beside it.
    pub(super) is_exclusive: bool,
}

impl Admission {
    /// Leaves a wait of `launch` to a kernel of its own family.
    pub fn await_with(&mut self, kernel: Kernel, launch: &mut Launch) {
        launch.flags |= abi::BEGUN;
        self.waiter = Some(kernel);
    }
}

impl GpuRank {
    /// Decides that for a `launch` with this many `blocks`, and sets its flags to match.
    #[inline]
    pub fn admission(
        &mut self,
        current: &Current,
        is_gated: bool,
        launch: &mut Launch,
        blocks: usize,
    ) -> Result<Admission> {
        let is_exclusive = self.topology.is_capped && 2 * blocks > self.topology.blocks;
        launch.flags |= if is_exclusive { abi::EXCLUSIVE } else { 0 };
        if !is_gated {
            return Ok(Admission { is_exclusive, ..Admission::default() });
        }
        launch.flags |= abi::GATED | abi::BEGUN;
        let parameter = GateLaunch {
            launch: *launch,
            sms: blocks as u32,
            // Whatever the budget, the ranks that share this process must fit together.
            budget: self.sm_budget.max(blocks * (1 + self.queue.sibling_count())) as u32,
            seed: u128::from_le_bytes(self.group().id) as u64,
        };
        let kernel = self.kernel(current, (Program::Barrier, KernelName::Gate), None)?;
        Ok(Admission { gate: Some((kernel, parameter)), waiter: None, is_exclusive })
    }
}
