//! The names of symwin's own kernels.

use std::fmt;

macro_rules! kernels {
    ($($kernel:ident = $symbol:literal,)*) => {
        /// A kernel of a [`Program`](crate::Program).
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum KernelName { $(#[doc = concat!("`", $symbol, "`")] $kernel,)* }

        impl KernelName {
            /// Its name in the source and in the compiled module.
            pub const fn symbol(self) -> &'static str {
                match self { $(Self::$kernel => $symbol,)* }
            }
        }
    };
}

kernels! {
    // collective/
    Barrier = "barrier",
    Announce = "announce",
    Gate = "gate",
    ReadClock = "read_clock",
    AllReduceOneShot = "all_reduce_one_shot",
    ReduceOneShot = "reduce_one_shot",
    ReduceTwoShot = "reduce_two_shot",
    ReduceBulk = "reduce_bulk",
    MoveOneShot = "move_one_shot",
    MoveBulk = "move_bulk",
    MoveUneven = "move_uneven",
    // message/
    Transfer2 = "transfer_2",
    Transfer16 = "transfer_16",
    Transfer128 = "transfer_128",
    TransferList = "transfer_list",
    WriteList = "write_list",
    // moe/
    Route = "experts_route",
    AwaitExperts = "experts_await",
    Dispatch = "experts_dispatch",
    Combine = "experts_combine",
    DispatchLean = "experts_dispatch_lean",
    CombineLean = "experts_combine_lean",
    SendRemote = "experts_send_remote",
    // norm/
    NormOneShot = "norm_one_shot",
    NormTwoShot = "norm_two_shot",
    NormStaged = "norm_staged",
    NormAny = "norm_any",
    SoftmaxAligned = "softmax_aligned",
    SoftmaxAny = "softmax_any",
    RmsNormAligned = "rms_norm_aligned",
    RmsNormAny = "rms_norm_any",
    // one_sided/
    Put = "put",
    Get = "get",
    SignalAdd = "signal_add",
    SignalWait = "signal_wait",
    SignalWaitUntil = "signal_wait_until",
    SignalReset = "signal_reset",
    // network/
    PutRemote = "put_remote",
    GetRemote = "get_remote",
    Settle = "settle",
    Meet = "meet",
    Deliver = "deliver",
    NcclBegin = "nccl_begin",
    NcclGate = "nccl_gate",
    NcclNote = "nccl_note",
    NcclEnd = "nccl_end",
    NcclPack = "nccl_pack",
    NcclUnpack = "nccl_unpack",
    FoldWhole = "fold_whole",
    FoldGroup = "fold_group",
    FoldAcross = "fold_across",
}

impl fmt::Display for KernelName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.symbol())
    }
}
