//! `symwin warm`

use std::collections::BTreeSet;
use std::sync::Mutex;

use symwin::{DType, Error, MAX_RANKS_ACROSS_HOSTS, Op, Result};
use symwin_hal::Operator;
use symwin_hal::gpu::jit::{self, Compiler, Program};
use symwin_hal::gpu::{Architecture, Driver};
use symwin_kernels::network::subtree;

#[derive(clap::Args)]
pub struct Arguments {
    /// The ranks on a host to compile for
    #[arg(short = 'n', long, value_delimiter = ',', default_value = "2,4,8", value_parser = crate::rank_count())]
    ranks: Vec<usize>,
    /// The numbers of hosts to compile for
    #[arg(long, value_delimiter = ',', default_value = "1", value_parser = clap::value_parser!(u16).range(1..=MAX_RANKS_ACROSS_HOSTS as i64))]
    nodes: Vec<u16>,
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

    crate::flags::include_folder()?;

    let programs = programs(arguments);
    let total = programs.len() * targets.len();
    let kernels = || programs.iter().flat_map(|&it| it.kernels().iter().map(move |&own| (it, own)));
    let progress = crate::progress(kernels().count() * targets.len());
    let work = Mutex::new(targets.iter().flat_map(|target| kernels().map(move |it| (it, target))));
    let worker = || -> Result<()> {
        while let Some(((program, kernel), &target)) =
            work.lock().ok().and_then(|mut work| work.next())
        {
            Compiler::of(target.vendor())?.cubin(program, kernel, &jit::target(target))?;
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

fn programs(arguments: &Arguments) -> BTreeSet<Program> {
    let mut programs = BTreeSet::from(Program::FIXED);
    let ops = arguments.ops.iter().copied().map(Operator::Plain);
    let ops = ops.chain(arguments.scaled.then_some(Operator::ScaledSum));
    let jobs = arguments.ranks.iter().flat_map(|&n| arguments.nodes.iter().map(move |&h| (n, h)));
    for ((each, nodes), dtype) in jobs.flat_map(|j| arguments.dtypes.iter().map(move |d| (j, d))) {
        let (element, ranks, is_multinode) =
            (dtype.device_name(), each * usize::from(nodes), nodes > 1);
        let reductions = ops.clone().filter(|op| op.applies_to(*dtype));
        programs.extend(reductions.map(|op| op.device_names(*dtype)).map(|(element, op)| {
            match is_multinode {
                true => Program::Fold { element, op, ranks, group: subtree(element, op, each) },
                false => Program::Reduce { element, op, ranks },
            }
        }));
        if [DType::F32, DType::BF16, DType::F16].contains(dtype) {
            let ranks = if is_multinode { 1 } else { ranks };
            programs.extend([Program::ReduceNorm { element, ranks }, Program::Rows { element }]);
        }
        if arguments.experts && [DType::F64, DType::F32, DType::BF16, DType::F16].contains(dtype) {
            let multinode = Program::MultinodeExperts { element };
            programs.insert(if is_multinode { multinode } else { Program::Experts { element } });
            // The links of the machine that will run the job are not known here.
            programs.extend(
                (each > 1).then_some(Program::InboxExperts { element, multinode: is_multinode }),
            );
        }
    }
    programs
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
    Ok(targets.collect::<Result<BTreeSet<_>>>()?.into_iter().collect())
}
