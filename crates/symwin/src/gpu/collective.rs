//! Launching the kernel of a collective.

use symwin_hal::gpu::Current;
use symwin_kernels::abi::{self, Launch, PACK_BYTES, UnevenLaunch};
use symwin_kernels::{KernelName, Program};

use super::parameters::{misfit, strided_layout};
use super::rank::GpuRank;
use crate::base::{Geometry, MAX_RANKS, Result, View};
use crate::engine::{Collective, Scale};
use crate::plan::{Algorithm, InWindow, Selection, Signature, Spans, Tiling};

impl GpuRank {
    /// Queues the kernel that only compares the ranks' signatures.
    pub fn compare_calls(&mut self, current: &Current, number: u64, call: Signature) -> Result<()> {
        let launch = Launch { signature: call.pack(), ..self.base };
        let kernel = self.kernel(current, (Program::Barrier, KernelName::Barrier), None)?;
        // SAFETY: that is the kernel's parameter, and it has no buffers.
        unsafe {
            self.launch(current, kernel, (1, self.topology.lanes), &launch, Some((number, call)))
        }
    }

    /// Queues the kernel that the selector has named for collective `number`.
    #[inline]
    pub fn launch_collective(
        &mut self,
        current: &Current,
        number: u64,
        request: &Collective<'_>,
        selection: Selection,
    ) -> Result<()> {
        let call = request.signature;
        let Some(name) = selection.kernel.filter(|&name| name != KernelName::Barrier) else {
            return self.compare_calls(current, number, call);
        };
        let program = match name {
            KernelName::MoveUneven => Program::UnevenMove,
            _ if call.kind.moves() => Program::Move,
            _ => {
                let (element, op) = call.op.device_names(call.dtype);
                Program::Reduce { element, op, ranks: self.topology.ranks }
            }
        };
        let tiling = self.topology.tile(call, selection.algorithm);
        let mut launch = describe(&self.base, request, selection.algorithm, tiling);
        launch.flags |= if self.topology.pushes(call.kind) { abi::PUSHES } else { 0 };
        launch.flags |= if self.topology.only_writes() { abi::ONLY_WRITES } else { 0 };
        if self.topology.spares_root(call.kind)
            && matches!(name, KernelName::ReduceBulk | KernelName::MoveBulk)
        {
            spare_root(&mut launch, call);
        }
        let offsets = request.counts.map(|counts| describe_uneven(&mut launch, request, counts));
        match selection.algorithm {
            Algorithm::Direct => offer(&mut launch, request, |view| self.place_in_window(view)),
            Algorithm::Staged => self.offer_own_memory(current, &mut launch, request),
            _ => {}
        }
        let kernel = self.kernel_to_launch(current, (program, name), Some(&launch))?;
        let admission =
            self.admission(current, self.topology.needs_gate(call), &mut launch, tiling.blocks)?;
        // The last thread stamps the call. In a warp with no other work, that delays nothing.
        let spare = if tiling.tile > 0 && launch.stamps != 0 { self.topology.lanes } else { 0 };
        let threads = (tiling.threads + spare).min(self.topology.threads);
        let kernel = (kernel, Geometry::new(tiling.blocks as u32, threads as u32));
        let call = Some((number, call));
        // SAFETY: each kernel gets the parameter that it takes, and the views vouch for the buffers.
        unsafe {
            match offsets {
                Some([sends, receives]) => {
                    let staged = if self.topology.only_writes() { &receives } else { &sends };
                    let spans = staged[..=self.topology.ranks].windows(2);
                    let (rows, rounds) = tiling
                        .share_rows(&Vec::from_iter(spans.map(|at| (at[1] - at[0]) as usize)));
                    let uneven =
                        UnevenLaunch { launch, sends, receives, rows, rounds: rounds as u32 };
                    self.launch_admitted(current, admission, kernel, &uneven, call)
                }
                None => self.launch_admitted(current, admission, kernel, &launch, call),
            }
        }
    }

    fn place_in_window(&self, view: &View<'_>) -> Option<abi::Place> {
        let place = Some(self.windows.place(view)).filter(|place| place.word != 0)?;
        let window = abi::Symmetric { base: place.base as u64, stride: place.stride as u64 };
        Some(abi::Place { word: place.word, window })
    }

    /// The place of a buffer in the caller's own memory, if peers can come to reach it.
    pub fn register(&self, current: &Current, view: &View<'_>) -> Option<abi::Place> {
        self.registrar.as_ref()?.place(current, view, self.queue.stream())
    }

    /// Where a call would be direct in windows, offers the buffers that peers can map instead.
    fn offer_own_memory(&self, current: &Current, launch: &mut Launch, request: &Collective<'_>) {
        let is_direct = |input, output| {
            let selection = self.topology.select(request.signature, || InWindow { input, output });
            selection.algorithm == Algorithm::Direct
        };
        if self.registrar.is_none() || !is_direct(true, true) {
            return;
        }
        offer(launch, request, |view| {
            self.place_in_window(view).or_else(|| self.register(current, view))
        });
        if is_direct(launch.input_place.word != 0, launch.output_place.word != 0) {
            self.group().record.note_algorithm(Algorithm::Direct);
        } else {
            (launch.input_place, launch.output_place) = Default::default();
        }
    }
}

fn buffer(view: &View<'_>, spans: &Spans) -> abi::Buffer {
    abi::Buffer {
        data: view.address as u64,
        bytes: spans.total as u64,
        part: spans.part as u64,
        stride: spans.stride as u64,
        first_peer: spans.peers.start as u16,
        peers: spans.peers.len() as u16,
        misfit: misfit(view, spans.stride).into(),
    }
}

/// `base` has what never changes: the scratch, the status, the rank and the size.
fn describe(
    base: &Launch,
    request: &Collective<'_>,
    algorithm: Algorithm,
    tiling: Tiling,
) -> Launch {
    let (call, kind) = (request.signature, request.signature.kind);
    let (inputs, outputs) =
        Spans::pair(call, base.rank.into(), base.size.into(), algorithm != Algorithm::OneShot);
    let (scale, on_device) = match request.scale {
        Scale::Value(bits) => (bits, false),
        Scale::OnDevice(address) => (address as u64, true),
    };
    let flags = [
        (kind.is_common(), abi::COMMON),
        (kind.forwards(), abi::FORWARDS),
        (on_device, abi::SCALE_ON_DEVICE),
    ];
    Launch {
        flags: flags.iter().filter(|(set, _)| *set).map(|(_, flag)| flag).sum(),
        signature: call.pack(),
        slice: tiling.slice as u32,
        tile: tiling.tile as u32,
        input: buffer(request.input, &inputs),
        output: buffer(request.output, &outputs),
        scale,
        input_layout: strided_layout(request.input),
        output_layout: strided_layout(request.output),
        ..*base
    }
}

/// Shares the work of a large broadcast or reduce among the ranks other than the root.
fn spare_root(launch: &mut Launch, call: Signature) {
    launch.spared_root = call.root as u32 + 1;
    let share = Spans::share(call.bytes(), usize::from(launch.size) - 1) as u64;
    for buffer in [&mut launch.input, &mut launch.output] {
        if call.kind.reduces() && buffer.peers > 0 {
            (buffer.part, buffer.stride) = (share, share);
        }
    }
}

/// Says where the buffers are that peers may reach, if this rank's side suits the direct path.
fn offer(
    launch: &mut Launch,
    request: &Collective<'_>,
    place_of: impl Fn(&View<'_>) -> Option<abi::Place>,
) {
    let (kind, pushes) = (request.signature.kind, launch.flags & abi::PUSHES != 0);
    let is_plain =
        |buffer: &abi::Buffer| buffer.misfit == 0 && buffer.bytes.is_multiple_of(PACK_BYTES as u64);
    let suits = match kind.reduces() {
        true => launch.input.misfit == 0,
        false => {
            is_plain(&launch.input)
                && is_plain(&launch.output)
                && !(kind.exchanges() && request.input.is(request.output))
        }
    };
    let place = |view, is_offered: bool| (suits && is_offered).then(|| place_of(view)).flatten();
    let (input, writes) = (place(request.input, !pushes), kind.forwards() && kind.is_common());
    let output = match input {
        Some(_) if writes && request.input.is(request.output) => input,
        _ => place(request.output, pushes || writes),
    };
    (launch.input_place, launch.output_place) =
        (input.unwrap_or_default(), output.unwrap_or_default());
}

/// Gives where each rank's span begins in the input, and in the output.
fn describe_uneven(
    launch: &mut Launch,
    request: &Collective<'_>,
    counts: &[Vec<usize>; 2],
) -> [[u64; MAX_RANKS + 1]; 2] {
    let width = request.signature.dtype.size();
    let describe = |buffer: &mut abi::Buffer, view: &View<'_>, counts: &[usize]| {
        let mut offsets = [0; MAX_RANKS + 1];
        counts
            .iter()
            .enumerate()
            .for_each(|(rank, count)| offsets[rank + 1] = offsets[rank] + (count * width) as u64);
        buffer.bytes = view.bytes() as u64;
        buffer.part = (counts.iter().max().unwrap_or(&0) * width) as u64;
        buffer.misfit =
            misfit(view, counts.iter().fold(0, |any, count| any | count) * width).into();
        offsets
    };
    let sends = describe(&mut launch.input, request.input, &counts[0]);
    let receives = describe(&mut launch.output, request.output, &counts[1]);
    [sends, receives]
}
