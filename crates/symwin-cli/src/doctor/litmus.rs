//! Litmus tests of memory ordering between each pair of GPUs. The ranks are threads of one process.

use symwin::{Comm, Config, Device, Error, Geometry, Kernel, Result, UniqueId};
use symwin_hal::gpu::{Driver, Gpu, OwnedStream};

use crate::in_threads;

const MOST_THREADS: usize = 256;
/// Both grow with the threads of a block, so a mock's few finish too.
const WORDS_EACH: usize = 8;
const ROUNDS_EACH: usize = 40;
const PUTS: usize = 100;

pub fn run(config: &Config) -> Result<String> {
    let driver = Driver::get()?;
    let count = driver.device_count()?;
    // Those without peer access go through host memory, as in a job.
    let mut pairs = Vec::from_iter((0..count).flat_map(|a| (a + 1..count).map(move |b| [a, b])));
    let whom = match pairs.len() {
        0 => "two ranks on one GPU".into(),
        pairs => format!("{pairs} pair(s) of GPUs"),
    };
    if pairs.is_empty() {
        pairs.push([0, 0]);
    }
    // Loading a kernel may wait for its GPU, so that comes before any of them waits for a peer.
    let compile = |ordinal| {
        Kernel::compile(Device::of(driver.vendor, ordinal), include_str!("litmus.cu"), "litmus")
    };
    let last = pairs.as_flattened().iter().max().copied().unwrap_or(0);
    let kernels = in_threads(0..=last, compile)?;
    let properties = (0..=last).map(|ordinal| Ok(driver.properties(ordinal)?.max_threads));
    let threads =
        properties.collect::<Result<Vec<_>>>()?.into_iter().fold(MOST_THREADS, usize::min);
    let mut faults = Vec::new();
    for pair in pairs {
        let (id, kernels) = (UniqueId::new()?, pair.map(|ordinal| &kernels[ordinal]));
        let stale = in_threads(0..=1, |rank| {
            let comm = Comm::new(&id, rank, 2, &config.clone().device(kernels[rank].device()))?;
            take_part(comm, kernels[rank], threads)
        })?;
        for (rank, [after_signal, after_barrier]) in stale.into_iter().enumerate() {
            let (reader, writer) = (kernels[rank].device(), kernels[1 - rank].device());
            if after_signal + after_barrier > 0 {
                faults.push(format!(
                    "{reader} read {after_signal} stale word(s) of {writer} after a signal, and \
                     {after_barrier} after a barrier"
                ));
            }
        }
    }
    if !faults.is_empty() {
        return Err(Error::Aborted(faults.join("\n")));
    }
    Ok(format!(
        "no stale read after {} signals and {PUTS} barriers, for {whom}",
        2 * ROUNDS_EACH * threads
    ))
}

/// The words that this rank has read too early: inside a kernel, and after the host's put and barrier.
fn take_part(mut comm: Comm, kernel: &Kernel, threads: usize) -> Result<[usize; 2]> {
    let gpu = Gpu::open(kernel.device().ordinal().unwrap_or(0))?;
    let stream = OwnedStream::new(&gpu.enter()?)?;
    comm.set_stream(Some(stream.get()));
    let (rank, peer, words) = (comm.rank(), 1 - comm.rank(), WORDS_EACH * threads);
    let (data, signals) = (comm.window::<u32>(2 * words + threads)?, comm.signals(1)?);
    let sent: Vec<_> = (0..PUTS * words).map(|i| !((i / words) as u32)).collect();
    let (mut source, mut seen) = (comm.array::<u32>(sent.len())?, comm.array::<u32>(sent.len())?);
    comm.copy(&sent, &mut source)?;
    comm.barrier().and_then(|()| comm.synchronize())?;

    let numbers = [peer, words, ROUNDS_EACH * threads, 0].map(|n| (n as u32).to_ne_bytes());
    let handles = [data.device_handle(), signals.device_handle()].map(|handle| *handle.as_bytes());
    let parameter = [handles.as_flattened(), numbers.as_flattened()].concat();
    // SAFETY: that is the kernel's parameter, and the window lives until the stream has been waited for.
    unsafe { kernel.launch(&Geometry::new(1, threads as u32), &[&parameter], stream.get()) }?;

    for round in (0..sent.len()).step_by(words).map(|start| start..start + words) {
        comm.barrier()?;
        data.put(&mut comm, peer, source.view().slice(round.clone())?, 0)?;
        comm.barrier()?;
        data.get(&mut comm, rank, seen.view_mut().slice(round)?, 0)?;
    }
    comm.synchronize()?;
    let (mut counts, mut got) = (vec![0u32; threads], vec![0u32; sent.len()]);
    comm.copy(data.local().slice(2 * words..)?, &mut counts)?;
    comm.copy(&seen, &mut got)?;
    comm.close()?;
    let after_barrier = got.iter().zip(&sent).filter(|(got, sent)| got != sent).count();
    Ok([counts.into_iter().map(|count| !count as usize).sum(), after_barrier])
}
