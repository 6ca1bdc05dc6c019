//! What each rank of the benchmark does.

use symwin::{Comm, DType, Element, Error, Op, Result, ViewMut, bf16, f16};

use super::clock::Clock;
use super::report::{self, Row};
use super::{Arguments, Memory, Operation};

pub fn run(mut comm: Comm, arguments: &Arguments) -> Result<()> {
    let clock = Clock::new(&mut comm)?;
    let rows = match arguments.dtype {
        DType::F32 => sweep(&mut comm, &clock, arguments, |x| x),
        DType::F64 => sweep(&mut comm, &clock, arguments, f64::from),
        DType::F16 => sweep(&mut comm, &clock, arguments, f16::from_f32),
        DType::BF16 => sweep(&mut comm, &clock, arguments, bf16::from_f32),
        other => Err(Error::InvalidArgument(format!(
            "the benchmark takes float32, bfloat16, float16 or float64, not {other}"
        ))),
    }?;
    let reports = comm.rank() == 0;
    comm.close()?;
    if reports { report::publish(&rows, arguments) } else { Ok(()) }
}

fn sweep<T: Element + PartialEq>(
    comm: &mut Comm,
    clock: &Clock,
    arguments: &Arguments,
    from_f32: fn(f32) -> T,
) -> Result<Vec<Row>> {
    let (ranks, device, copy_rate) =
        (comm.size(), comm.device().to_string(), clock.copy_rate(comm)?);
    let row = |op, bytes: usize, memory, seconds: f64| Row {
        op,
        bytes,
        ranks,
        device: device.clone(),
        memory,
        dtype: T::DTYPE.name(),
        us: seconds * 1e6,
        gbps: (2 * bytes * ranks) as f64 / seconds / 1e9,
        copy_gbps: copy_rate / 1e9,
    };
    if let Operation::Barrier = arguments.operation {
        return Ok(vec![row("barrier", 0, Memory::Plain, clock.time(comm, 0, Comm::barrier)?)]);
    }
    let most = arguments.sizes.iter().max().map_or(0, |bytes| bytes / size_of::<T>());
    let room = |memory| if arguments.memory.contains(&memory) { most } else { 0 };
    let (mut window, mut plain) =
        (comm.window::<T>(room(Memory::Window))?, comm.array::<T>(room(Memory::Plain))?);
    let progress = match comm.rank() {
        0 => crate::progress(arguments.sizes.len() * arguments.memory.len()),
        _ => indicatif::ProgressBar::hidden(),
    };
    let mut rows = Vec::new();
    for (&bytes, &memory) in
        arguments.sizes.iter().flat_map(|s| arguments.memory.iter().map(move |m| (s, m)))
    {
        progress.set_message(report::binary(bytes));
        let whole = if memory == Memory::Window { window.local_mut() } else { plain.view_mut() };
        let x = &mut whole.slice(..bytes / size_of::<T>())?;
        check(comm, x, from_f32)?;
        // Zeros stay finite however often they are summed, and add as fast as any other number.
        comm.copy(&vec![from_f32(0.0); bytes / size_of::<T>()], &mut *x)?;
        rows.push(row(
            "all_reduce",
            bytes,
            memory,
            clock.time(comm, bytes, |comm| comm.all_reduce(&mut *x, Op::Sum))?,
        ));
        progress.inc(1);
    }
    progress.finish_and_clear();
    Ok(rows)
}

/// Sums small whole numbers that depend on rank and position, which every float adds exactly.
fn check<T: Element + PartialEq>(
    comm: &mut Comm,
    x: &mut ViewMut<'_>,
    from_f32: fn(f32) -> T,
) -> Result<()> {
    const PERIOD: usize = 251;
    let value = |rank: usize, i: usize| ((i * (rank + 1) + rank) % 127) as f32;
    let tiled = |value: &dyn Fn(usize) -> f32, count| -> Vec<T> {
        (0..PERIOD)
            .map(|i| from_f32(value(i)))
            .collect::<Vec<_>>()
            .into_iter()
            .cycle()
            .take(count)
            .collect()
    };
    let (count, rank, size) = (x.as_view().len(), comm.rank(), comm.size());
    let mut data = tiled(&|i| value(rank, i), count);
    comm.copy(&data, &mut *x)?;
    comm.all_reduce(&mut *x, Op::Sum)?;
    comm.synchronize()?;
    comm.copy(x.as_view(), &mut data)?;
    let expected = tiled(&|i| (0..size).map(|rank| value(rank, i)).sum(), PERIOD);
    match data.iter().zip(expected.iter().cycle()).position(|(got, expected)| got != expected) {
        Some(index) => {
            Err(Error::Aborted(format!("wrong result: element {index} of {count} on rank {rank}")))
        }
        None => Ok(()),
    }
}
