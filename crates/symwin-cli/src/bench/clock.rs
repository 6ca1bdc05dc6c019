//! Timing a call: in a loop on the CPU, and replayed from a graph on a GPU.

use std::time::Instant;

use symwin::{Comm, Op, Result, Stream};
use symwin_hal::gpu::{Event, Gpu, Graph, OwnedStream};
use symwin_hal::settings::{self, Setting};

const REPEATS: usize = 9;

/// How long to spend on a time.
#[derive(Clone, Copy)]
pub enum Pace {
    Thorough,
    Brief,
}

pub struct Clock {
    gpu: Option<(&'static Gpu, OwnedStream)>,
}

impl Clock {
    /// Moves the communicator to a stream that can be captured. The clock must outlive its calls.
    pub fn new(comm: &mut Comm) -> Result<Self> {
        let Some(ordinal) = comm.device().ordinal() else { return Ok(Self { gpu: None }) };
        let gpu = Gpu::open(ordinal)?;
        let stream = OwnedStream::new(&gpu.enter()?)?;
        comm.set_stream(Some(stream.get()));
        Ok(Self { gpu: Some((gpu, stream)) })
    }

    /// Collective. The slowest rank's median seconds for one `call`, which moves `bytes`.
    pub fn time(
        &self,
        comm: &mut Comm,
        bytes: usize,
        call: impl FnMut(&mut Comm) -> Result<()>,
    ) -> Result<f64> {
        let calls = match self.gpu {
            None => ((32 << 20) / (bytes + 4096) / comm.size()).max(2),
            Some(_) if bytes <= 1 << 20 => 100,
            Some(_) => 10,
        };
        self.time_calls(comm, (calls, REPEATS), call)
    }

    /// Collective. The same in some tens of milliseconds, or in a few calls where they are slow.
    pub fn time_briefly(
        &self,
        comm: &mut Comm,
        mut call: impl FnMut(&mut Comm) -> Result<()>,
    ) -> Result<f64> {
        call(comm).and_then(|()| comm.synchronize())?;
        let first = self.time_calls(comm, (1, 1), &mut call)?;
        self.time_calls(comm, (((2e-3 / first) as usize).clamp(1, 100), 3), call)
    }

    /// The GPU, and the stream of its calls.
    pub fn gpu(&self) -> Option<(&'static Gpu, Stream)> {
        self.gpu.as_ref().map(|(gpu, stream)| (*gpu, stream.get()))
    }

    fn time_calls(
        &self,
        comm: &mut Comm,
        (calls, repeats): (usize, usize),
        mut call: impl FnMut(&mut Comm) -> Result<()>,
    ) -> Result<f64> {
        let mut times = match &self.gpu {
            None => {
                let repeat = |_| {
                    comm.barrier()?;
                    let start = Instant::now();
                    (0..calls).try_for_each(|_| call(comm))?;
                    Ok(start.elapsed().as_secs_f64() / calls as f64)
                };
                (0..repeats).map(repeat).collect::<Result<Vec<_>>>()?
            }
            Some((gpu, stream)) => {
                let (current, stream) = (&gpu.enter()?, stream.get());
                let graph =
                    Graph::capture(current, stream, || (0..calls).try_for_each(|_| call(comm)))?;
                let (start, end) = (Event::timed(current)?, Event::timed(current)?);
                let repeat = |_| {
                    // The first replay lines the ranks up, and hides the launch of the second.
                    for event in [&start, &end] {
                        // SAFETY: `call` still borrows the graph's buffers, and the replay is waited for.
                        unsafe { graph.launch(current, stream) }?;
                        event.record(current, stream)?;
                    }
                    comm.synchronize()?;
                    Ok(end.seconds_since(current, &start)? / calls as f64)
                };
                (0..repeats).map(repeat).collect::<Result<Vec<_>>>()?
            }
        };
        times.sort_by(f64::total_cmp);
        greatest(comm, times[repeats / 2])
    }

    /// Collective. For each of `lengths`, the rate to hold a call against whose buffers are twice
    /// that long together. A CPU copies what fits its caches several times faster than the rest, so
    /// there each length is timed. A GPU's short copies would only time their launches.
    pub fn copy_rates(
        &self,
        comm: &mut Comm,
        lengths: impl ExactSizeIterator<Item = usize>,
    ) -> Result<Vec<f64>> {
        if self.gpu.is_some() {
            return Ok(vec![self.copy_rate(comm)?; lengths.len()]);
        }
        let rate = |bytes: usize| {
            let (mut from, mut to) = (comm.array::<u8>(bytes)?, comm.array::<u8>(bytes)?);
            // Memory that has never been written is all one page of zeros.
            comm.copy(&vec![1u8; bytes], &mut from)?;
            let seconds = self.time(comm, bytes, |comm| comm.copy(&from, &mut to))?;
            Ok((2 * bytes * comm.size()) as f64 / seconds)
        };
        lengths.map(|bytes| bytes.max(1)).map(rate).collect()
    }

    /// Collective. The bytes a second, read and written, at which all ranks together can copy.
    pub fn copy_rate(&self, comm: &mut Comm) -> Result<f64> {
        const COPIES: usize = 8;
        let bytes = if self.gpu.is_some() { 2 << 30 } else { 128 << 20 } / comm.size();
        let (from, mut to) = (comm.array::<u8>(bytes)?, comm.array::<u8>(bytes)?);
        let mut copy = |comm: &mut Comm| match &self.gpu {
            None => comm.copy(&from, &mut to),
            // In a graph, a copy would go to the slower copy engines.
            // SAFETY: both arrays hold `bytes`, and are only freed once the GPU is done with them.
            Some((gpu, stream)) => unsafe {
                gpu.enter()?.copy(
                    from.view().as_ptr() as u64,
                    to.view().as_ptr() as u64,
                    bytes,
                    stream.get(),
                )
            },
        };
        let mut best = f64::MAX;
        for _ in 0..3 {
            comm.barrier().and_then(|()| comm.synchronize())?;
            let start = Instant::now();
            (0..COPIES).try_for_each(|_| copy(comm))?;
            comm.synchronize()?;
            best = best.min(greatest(comm, start.elapsed().as_secs_f64())?);
        }
        Ok((2 * bytes * COPIES * comm.size()) as f64 / best)
    }
}

/// Collective.
pub fn greatest(comm: &mut Comm, own: f64) -> Result<f64> {
    let (mut array, mut value) = (comm.array::<f32>(1)?, [own as f32]);
    comm.copy(&value, &mut array)?;
    comm.all_reduce(&mut array, Op::Max)?;
    comm.synchronize()?;
    comm.copy(&array, &mut value)?;
    Ok(value[0].into())
}

/// Call this before a communicator is made. Calls are timed in graphs, and ordinary memory should take the
/// path that it has outside them.
pub fn stage_ordinary_memory() {
    settings::set_defaults([(Setting::Register, Some("0"))]);
}
