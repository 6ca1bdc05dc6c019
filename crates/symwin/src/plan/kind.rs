//! The kinds of call, and the traits of those that carry buffers between all ranks.

macro_rules! kinds {
    ($($kind:ident = $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Kind { $($kind,)* }

        impl Kind {
            pub const ALL: &[Self] = &[$(Self::$kind),*];

            /// Its name in errors.
            pub fn name(self) -> &'static str {
                match self { $(Self::$kind => $name,)* }
            }
        }
    };
}

kinds! {
    Barrier = "barrier",
    Window = "window",
    Register = "register",
    Signals = "signals",
    DeviceComm = "device_comm",
    Close = "close",
    Split = "split",
    Grow = "grow",
    Suspend = "suspend",
    Resume = "resume",
    AllReduce = "all_reduce",
    Reduce = "reduce",
    ReduceScatter = "reduce_scatter",
    Broadcast = "broadcast",
    AllGather = "all_gather",
    Gather = "gather",
    Scatter = "scatter",
    AllToAll = "all_to_all",
    UnevenAllToAll = "uneven all_to_all",
    Message = "send/recv",
    AllReduceRmsNorm = "all_reduce_rms_norm",
    NormOption = "all_reduce_rms_norm",
    Experts = "experts",
    Dispatch = "dispatch",
    Combine = "combine",
    OpaqueDType = "opaque dtype",
}

/// A pattern for the kinds that ranks only compare. Their data, if they have any, goes another way.
macro_rules! no_data {
    () => {
        Kind::Barrier
            | Kind::Window
            | Kind::Register
            | Kind::Signals
            | Kind::DeviceComm
            | Kind::Close
            | Kind::Split
            | Kind::Grow
            | Kind::Suspend
            | Kind::Resume
            | Kind::Message
            | Kind::AllReduceRmsNorm
            | Kind::NormOption
            | Kind::Experts
            | Kind::Dispatch
            | Kind::Combine
            | Kind::OpaqueDType
    };
}
pub(crate) use no_data;

const REDUCES: u8 = 1;
const MOVES: u8 = 2;
const FROM_ROOT: u8 = 4;
const TO_ROOT: u8 = 8;
const SPLITS_INPUT: u8 = 16;
const SPLITS_OUTPUT: u8 = 32;
const UNEVEN: u8 = 64;
const PUSHES: u8 = 128;

/// An algorithm asks for these traits, or matches on every kind. It never compares with one
/// collective, since the compiler could not lead the author of a new one there.
impl Kind {
    /// Whether it has any of the traits `wanted`.
    #[inline]
    fn has(self, wanted: u8) -> bool {
        let traits = match self {
            Self::AllReduce => REDUCES,
            Self::Reduce => REDUCES | TO_ROOT,
            Self::ReduceScatter => REDUCES | SPLITS_INPUT,
            Self::Broadcast => MOVES | FROM_ROOT,
            Self::AllGather => MOVES | SPLITS_OUTPUT | PUSHES,
            Self::Gather => MOVES | TO_ROOT | SPLITS_OUTPUT,
            Self::Scatter => MOVES | FROM_ROOT | SPLITS_INPUT | PUSHES,
            Self::AllToAll => MOVES | SPLITS_INPUT | SPLITS_OUTPUT,
            Self::UnevenAllToAll => MOVES | SPLITS_INPUT | SPLITS_OUTPUT | UNEVEN,
            no_data!() => 0,
        };
        traits & wanted != 0
    }

    #[inline]
    pub fn reduces(self) -> bool {
        self.has(REDUCES)
    }

    /// Whether it moves bytes between all ranks as they are.
    #[inline]
    pub fn moves(self) -> bool {
        self.has(MOVES)
    }

    /// Whether only the root has an input.
    #[inline]
    pub fn is_from_root(self) -> bool {
        self.has(FROM_ROOT)
    }

    /// Whether only the root has an output.
    #[inline]
    pub fn is_to_root(self) -> bool {
        self.has(TO_ROOT)
    }

    /// Whether its input has a part for each rank.
    #[inline]
    pub fn splits_input(self) -> bool {
        self.has(SPLITS_INPUT)
    }

    /// Whether its output has a part from each rank.
    #[inline]
    pub fn splits_output(self) -> bool {
        self.has(SPLITS_OUTPUT)
    }

    /// Whether the parts differ in length, so that a rank knows only those of its own.
    #[inline]
    pub fn is_uneven(self) -> bool {
        self.has(UNEVEN)
    }

    /// On windows, whether senders write to the outputs. Otherwise receivers read the inputs. Each
    /// kind uses the buffer that every rank has, and an all-gather reads its input only once.
    #[inline]
    pub fn pushes(self) -> bool {
        self.has(PUSHES)
    }

    #[inline]
    pub fn has_root(self) -> bool {
        self.has(FROM_ROOT | TO_ROOT)
    }

    /// Whether a large one has a second phase, in which each rank passes on its share.
    #[inline]
    pub fn forwards(self) -> bool {
        self.has(REDUCES | MOVES) && !self.has(SPLITS_INPUT | SPLITS_OUTPUT)
    }

    /// Whether a rank has the same bytes for all its receivers.
    #[inline]
    pub fn is_common(self) -> bool {
        self.moves() && !self.splits_input() || self.forwards() && !self.is_to_root()
    }

    /// Whether each byte that it moves is for one rank, so that none is worth passing on.
    #[inline]
    pub fn has_one_receiver(self) -> bool {
        self.moves() && self.has(SPLITS_INPUT | TO_ROOT)
    }

    /// Whether every rank has a part for every other. In place, such a call would overwrite what a
    /// peer has still to read.
    #[inline]
    pub fn exchanges(self) -> bool {
        self.splits_input() && self.splits_output()
    }

    /// Whether every rank gets all of the root's input.
    #[inline]
    pub fn broadcasts(self) -> bool {
        self.is_from_root() && !self.splits_input()
    }
}
