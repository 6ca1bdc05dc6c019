//! NCCL's own algorithms: for large moves between hosts, and where `reproducible=False` allows them.

use symwin_hal::Operator;
use symwin_hal::gpu::nccl::{Buffers, Operation};

use super::call::NcclCall;
use crate::base::{DType, Op, Result};
use crate::plan::{Kind, Signature, no_data};

impl NcclCall<'_> {
    /// Leaves all of a call that the selector has given it to NCCL, as `rank`.
    pub fn native(&mut self, rank: usize) -> Result<()> {
        let Signature { kind, count, dtype, op, root } = self.request.signature;
        let [from, to] = self.unregistered(kind.reduces())?;
        let op = if let Operator::Plain(op) = op { op } else { Op::Sum };
        let elements = Buffers { from, to, count, dtype };
        let bytes = Buffers { count: count * dtype.size(), dtype: DType::U8, ..elements };
        let operation = match kind {
            Kind::AllReduce => Operation::AllReduce(elements, op),
            Kind::ReduceScatter => Operation::ReduceScatter(elements, op),
            Kind::Reduce if rank == root => Operation::Reduce(elements, op, root),
            Kind::Reduce => Operation::Reduce(Buffers { to: 0, ..elements }, op, root),
            Kind::AllGather => Operation::AllGather(bytes),
            Kind::Broadcast if rank == root => {
                self.keep_output();
                Operation::Broadcast(Buffers { to: from, ..bytes }, root)
            }
            Kind::Broadcast => Operation::Broadcast(Buffers { from: to, ..bytes }, root),
            Kind::Gather | Kind::Scatter | Kind::AllToAll | Kind::UnevenAllToAll | no_data!() => {
                unreachable!("the selector gives NCCL no {}", kind.name())
            }
        };
        self.between_hosts(vec![operation])
    }
}
