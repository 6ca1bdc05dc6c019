//! From a validated call to the parameter of its kernel.

use symwin_kernels::abi::{self, Launch, PACK_BYTES, UnevenLaunch};

use crate::call::Scale;
use crate::engine::{Message, Request};
use crate::plan::{Algorithm, Plan, Topology};
use crate::signature::Kind;
use crate::spans::Spans;
use crate::{MAX_RANKS, View};

pub(super) fn layout(view: &View<'_>) -> abi::Layout {
    let dims = &view.layout.dims;
    let mut layout = abi::Layout {
        element_bytes: view.dtype().size() as u32,
        dims: dims.len() as u32,
        ..Default::default()
    };
    for (d, dim) in dims.iter().enumerate() {
        (layout.shape[d], layout.strides[d]) = (dim.length as u64, dim.stride as i64);
    }
    layout
}

/// Zero if the view is contiguous and aligned, and `offsets` keep that alignment.
pub(super) fn misfit(view: &View<'_>, offsets: usize) -> u8 {
    ((view.address | offsets) % PACK_BYTES) as u8 | u8::from(!view.layout.is_contiguous())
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
pub(super) fn collective(base: &Launch, request: &Request<'_>, plan: Plan) -> Launch {
    let (call, kind) = (request.signature, request.signature.kind);
    let (inputs, outputs) =
        Spans::pair(call, base.rank.into(), base.size.into(), plan.algorithm != Algorithm::OneShot);
    let (scale, on_device) = match request.scale {
        Scale::Value(bits) => (bits, false),
        Scale::OnDevice(address) => (address as u64, true),
    };
    let flags = [
        (kind.is_common(), abi::COMMON),
        (matches!(kind, Kind::AllReduce | Kind::Reduce | Kind::Broadcast), abi::FORWARDS),
        (kind.pushes(), abi::PUSHES),
        (on_device, abi::SCALE_ON_DEVICE),
    ];
    let mut launch = Launch {
        flags: flags.iter().filter(|(set, _)| *set).map(|(_, flag)| flag).sum(),
        signature: call.pack(),
        slice: plan.slice as u32,
        tile: plan.tile as u32,
        input: buffer(request.input, &inputs),
        output: buffer(request.output, &outputs),
        scale,
        input_layout: layout(request.input),
        output_layout: layout(request.output),
        ..*base
    };
    // With uneven counts, `uneven` has still to describe the buffers.
    if plan.algorithm == Algorithm::Bulk && request.counts.is_none() {
        offer_windows(&mut launch, request);
    }
    launch
}

/// Says where the buffers are that peers may reach, if this rank's side suits the direct path.
fn offer_windows(launch: &mut Launch, request: &Request<'_>) {
    let kind = request.signature.kind;
    let is_plain =
        |buffer: &abi::Buffer| buffer.misfit == 0 && buffer.bytes.is_multiple_of(PACK_BYTES as u64);
    let suits = match kind.reduces() {
        true => launch.input.misfit == 0,
        // In place, an all-to-all would overwrite what a peer has still to read.
        false => {
            is_plain(&launch.input)
                && is_plain(&launch.output)
                && !(kind == Kind::AllToAll && request.input.is(request.output))
        }
    };
    let place = |view, offered: bool| {
        let place = if suits && offered { request.windows.place(view) } else { Default::default() };
        abi::Place {
            word: place.word,
            window: abi::Symmetric { base: place.base as u64, stride: place.stride as u64 },
        }
    };
    launch.input_place = place(request.input, !kind.pushes());
    launch.output_place =
        place(request.output, kind.pushes() || matches!(kind, Kind::AllReduce | Kind::Broadcast));
}

pub(super) fn uneven(
    mut launch: Launch,
    request: &Request<'_>,
    counts: &[Vec<usize>; 2],
) -> UnevenLaunch {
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
    offer_windows(&mut launch, request);
    UnevenLaunch { launch, sends, receives }
}

pub(super) fn message(topology: Topology, message: &Message) -> abi::Message {
    let Message { view, signature, peer, sends } = message;
    let (chunk, in_packets) = topology.message_chunk(view.bytes());
    abi::Message {
        data: view.address as u64,
        bytes: view.bytes() as u64,
        signature: signature.pack(),
        chunk: chunk as u32,
        peer: *peer as u8,
        sends: (*sends).into(),
        in_packets: in_packets.into(),
        misfit: misfit(view, 0),
        layout: layout(view),
        ..Default::default()
    }
}
