//! `symwin warm`

use std::sync::Mutex;

use symwin::{DType, Error, Op, Result};
use symwin_hal::gpu::jit::{self, Compiler, Program};
use symwin_hal::gpu::{Architecture, Driver};

#[derive(clap::Args)]
pub struct Arguments {
    /// The rank counts to compile for
    #[arg(short = 'n', long, value_delimiter = ',', default_value = "2,4,8", value_parser = crate::rank_count())]
    ranks: Vec<usize>,
    /// The dtypes to compile for
    #[arg(long, value_delimiter = ',', default_value = "float32,bfloat16,float16")]
    dtypes: Vec<DType>,
    /// The operators to compile for
    #[arg(long, value_delimiter = ',', default_value = "sum,avg")]
    ops: Vec<Op>,
    /// Also compile the scaled sum
    #[arg(long)]
    scaled: bool,
    /// Also compile dispatch and combine
    #[arg(long)]
    experts: bool,
    /// The architectures, such as sm_80,sm_90a,gfx942 [default: those of this machine's GPUs]
    #[arg(long, value_delimiter = ',')]
    arch: Vec<Architecture>,
}

pub fn main(arguments: &Arguments) -> Result<()> {
    let targets = targets(arguments)?;
    // Here, unlike in a job, a cache that cannot be written defeats the purpose.
    let cache = jit::cache_folder().unwrap_or_default();
    (std::fs::create_dir_all(&cache).and_then(|()| tempfile::tempfile_in(&cache))).map_err(
        |error| Error::os(format!("writing the kernel cache in {}", cache.display()), error),
    )?;

    let mut programs = Program::FIXED.to_vec();
    for (&ranks, dtype) in
        arguments.ranks.iter().flat_map(|n| arguments.dtypes.iter().map(move |d| (n, d)))
    {
        let element = dtype.device_name();
        let ops = arguments
            .ops
            .iter()
            .map(|op| op.name())
            .chain(arguments.scaled.then_some("scaled_sum"));
        programs.extend(ops.map(|op| Program::Reduce { element, op, ranks }));
        if [DType::F32, DType::BF16, DType::F16].contains(dtype) {
            programs.extend([Program::ReduceNorm { element, ranks }, Program::Rows { element }]);
        }
        if arguments.experts && [DType::F64, DType::F32, DType::BF16, DType::F16].contains(dtype) {
            programs.push(Program::Experts { element });
        }
    }
    programs.sort();
    programs.dedup();
    let total = programs.len() * targets.len();
    let progress = crate::progress(total);
    let work = Mutex::new(
        targets.iter().flat_map(|target| programs.iter().map(move |&program| (program, target))),
    );
    let worker = || {
        while let Some((program, &target)) = work.lock().ok().and_then(|mut work| work.next()) {
            Compiler::of(target.vendor())?.cubin(program, &jit::target(target))?;
            progress.inc(1);
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let workers: Vec<_> = (0..cores).map(|_| scope.spawn(worker)).collect();
        workers
            .into_iter()
            .try_for_each(|w| w.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })?;
    progress.finish_and_clear();
    crate::say(format_args!(
        "{total} programs for {} are in {}",
        Vec::from_iter(targets.iter().copied().map(jit::target)).join(", "),
        cache.display()
    ))
}

fn targets(arguments: &Arguments) -> Result<Vec<Architecture>> {
    if !arguments.arch.is_empty() {
        return Ok(arguments.arch.clone());
    }
    let driver = Driver::if_present()?.ok_or_else(|| {
        Error::InvalidArgument("this machine has no GPU; name the architectures with --arch".into())
    })?;
    let targets =
        (0..driver.device_count()?).map(|ordinal| Ok(driver.properties(ordinal)?.architecture));
    Ok(targets.collect::<Result<std::collections::BTreeSet<_>>>()?.into_iter().collect())
}
