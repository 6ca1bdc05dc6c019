//! NCCL's own algorithms, which `reproducible=False` allows.

use symwin_hal::Operator;
use symwin_hal::gpu::Current;
use symwin_hal::gpu::nccl::{Buffers, Operation};
use symwin_kernels::Program;
use symwin_kernels::abi::Launch;

use super::{Bridge, Call};
use crate::bootstrap::Bootstrap;
use crate::engine::Request;
use crate::gpu::{Engine, Profile, topology};
use crate::job::{Patience, Subject};
use crate::signature::{Kind, Signature};
use crate::{DType, Op, Result};

/// On one host NCCL is only ahead where the switch sums, and bandwidth is what counts.
const SWITCH_BYTES: usize = 4 << 20;

fn is_float(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64)
}

impl Signature {
    /// Whether NCCL's result differs from symwin's in nothing but rounding. It has its own ideas of
    /// NaN in `min` and `max`, of an average of integers, and of fp8.
    pub(crate) fn suits_nccl(self) -> bool {
        let is_integer =
            !is_float(self.dtype) && !matches!(self.dtype, DType::F8E4M3 | DType::F8E5M2);
        match self.op {
            _ if !self.kind.reduces() => matches!(self.kind, Kind::AllGather | Kind::Broadcast),
            Operator::Plain(Op::Sum | Op::Prod) => is_integer || is_float(self.dtype),
            Operator::Plain(Op::Avg) => is_float(self.dtype),
            Operator::Plain(_) => is_integer,
            Operator::ScaledSum => false,
        }
    }
}

impl Call<'_> {
    /// Leaves all of a call that [suits it](Signature::suits_nccl) to NCCL, as `rank`.
    pub fn native(&mut self, rank: usize) -> Result<()> {
        let Signature { kind, count, dtype, op, root } = self.request.signature;
        let [from, to] = self.contiguous(false, kind.reduces())?;
        let op = if let Operator::Plain(op) = op { op } else { Op::Sum };
        let elements = Buffers { from, to, count, dtype };
        let bytes = Buffers { count: count * dtype.size(), dtype: DType::U8, ..elements };
        let operation = match kind {
            Kind::AllReduce => Operation::AllReduce(elements, op),
            Kind::ReduceScatter => Operation::ReduceScatter(elements, op),
            Kind::Reduce if rank == root => Operation::Reduce(elements, op, root),
            Kind::Reduce => Operation::Reduce(Buffers { to: 0, ..elements }, op, root),
            Kind::AllGather => Operation::AllGather(bytes),
            _ if rank == root => {
                self.keep_output();
                Operation::Broadcast(Buffers { to: from, ..bytes }, root)
            }
            _ => Operation::Broadcast(Buffers { from: to, ..bytes }, root),
        };
        self.far(vec![operation])
    }
}

/// Collective. A bridge for ranks of one host that each have a GPU of their own on a switch, if all
/// have NCCL. With two, a switch saves nothing.
pub(in crate::gpu) fn on_switch(
    engine: &mut Engine,
    bootstrap: &Bootstrap,
    gpus: &[Profile],
) -> Result<Option<Box<Bridge>>> {
    let job = engine.watched.job.clone();
    let suits =
        |rank: usize| gpus[rank].gpu.multicast && topology::sharing(gpus, rank).iter().count() == 1;
    if job.world.is_some() || job.size < 3 || !(0..job.size).all(suits) {
        return Ok(None);
    }
    let own = Bridge::invite(engine).map(|ids| (ids, Vec::new()));
    match bootstrap.all_gather(own, &mut Patience::new(&job, Subject::Creation))? {
        Ok(shares) => Bridge::new(engine, &shares[0].0, 0).map(|bridge| Some(bridge.into())),
        Err(error) => {
            symwin_hal::log!(DEBUG, "reductions stay with symwin's kernels: {error}");
            Ok(None)
        }
    }
}

impl Engine {
    /// Runs the call through NCCL, if that is faster on this host.
    #[inline]
    pub(in crate::gpu) fn run_on_switch(&mut self, request: &Request<'_>) -> Option<Result<()>> {
        let call = request.signature;
        let mut bridge = self.switch.take_if(|_| {
            let sums =
                matches!(call.op, Operator::Plain(Op::Sum | Op::Avg)) && is_float(call.dtype);
            call.kind == Kind::AllReduce && sums && call.bytes() >= SWITCH_BYTES
        })?;
        let rank = self.job().rank;
        let outcome = bridge.call(self, request, |call| call.native(rank));
        self.switch = Some(bridge);
        Some(outcome)
    }

    /// Queues the kernel that only compares the ranks' signatures.
    pub(super) fn compare_calls(&mut self, current: &Current, request: &Request<'_>) -> Result<()> {
        let launch = Launch { signature: request.signature.pack(), ..self.base };
        let (kernel, shape) =
            (self.kernel(current, (Program::Barrier, 0), None)?, (1, self.topology.lanes));
        // SAFETY: that is the kernel's parameter, and it has no buffers.
        unsafe {
            self.launch(current, kernel, shape, &launch, Some((request.number, request.signature)))
        }
    }
}
