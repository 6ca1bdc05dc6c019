//! Every kernel compiles for every architecture, and orders memory at system scope. A missing `.sys`
//! would pass every test on one GPU, so the assembly itself is checked.

use symwin_hal::gpu::jit::{self, Compiler, Program};
use symwin_hal::gpu::{Architecture, Vendor, cubin};
use symwin_hal::{DType, Error, Operator};

const ARCHITECTURES: [&str; 3] = ["sm_80", "sm_90a", "sm_100a"];
/// Ada, Blackwell Ultra, and the Blackwells of workstations and of desktops.
const OTHER_GPUS: [u32; 4] = [89, 103, 120, 121];

fn flaws(ptx: &str) -> Vec<&str> {
    let is_flawed = |op: &&str| {
        let parts: Vec<_> = op.trim_end_matches(';').split('.').collect();
        let has = |any: &[&str]| parts.iter().any(|part| any.contains(part));
        let ordered =
            has(&["relaxed", "acquire", "release", "acq_rel", "atom", "red", "fence", "membar"]);
        (ordered && parts[0] != "bar" && !has(&["sys"]))
            || has(&["nc", "volatile", "trap", "ftz", "fma"])
    };
    let instructions =
        ptx.lines().filter_map(|line| line.split_whitespace().find(|word| !word.starts_with('@')));
    instructions.filter(is_flawed).collect()
}

fn check(program: Program, architecture: &str) {
    let compiler = Compiler::of(Vendor::Cuda).expect("scripts/test installs NVRTC");
    let compiled =
        compiler.compile(&program.source(), architecture).unwrap_or_else(|e| panic!("{e}"));
    let what = format!("{program:?} for {architecture}");
    assert_eq!(compiled.log, "", "{what}");
    assert_eq!(flaws(&compiled.ptx), [""; 0], "{what}");
    assert!(!compiled.cubin.is_empty(), "{what}");
    assert!(compiled.ptx.contains(&format!(".target {architecture}\n")), "{what}");
    for needed in program.symbols().iter().chain(&["st.release.sys", "ld.acquire.sys"]) {
        assert!(compiled.ptx.contains(needed), "{what} has no {needed}");
    }
}

#[test]
fn the_check_finds_a_weaker_scope_and_the_read_only_cache() {
    let ptx = "@%p1 st.release.gpu.global.u64 [a], b;\nld.global.nc.u32 a, [b];\nfence.sc.sys;";
    assert_eq!(flaws(ptx), ["st.release.gpu.global.u64", "ld.global.nc.u32"]);
}

#[test]
fn programs_without_parameters() {
    for architecture in ARCHITECTURES {
        // The proxy's is long, and has nothing that depends on the architecture.
        let is_due = |&program: &Program| program != Program::Proxy || architecture == "sm_90a";
        Program::FIXED.into_iter().filter(is_due).for_each(|program| check(program, architecture));
    }
}

/// Each also gets one of the programs that move data. tests/cluster/test_ptx.py has those with clusters.
#[test]
fn other_gpus_get_code_of_their_own() {
    let targets = OTHER_GPUS.into_iter().zip(["sm_89", "sm_103a", "sm_120a", "sm_121a"]);
    let moves = [Program::Move, Program::OneSided, Program::Transfer, Program::UnevenMove];
    for ((number, expected), program) in targets.zip(moves) {
        assert_eq!(jit::target(Architecture::Sm(number)), expected);
        let (element, op) = Operator::all().next().unwrap().device_names(DType::F8E4M3);
        check(Program::Reduce { element, op, ranks: 1 }, expected);
        check(Program::Barrier, expected);
        check(program, expected);
    }
}

#[test]
#[ignore = "it takes minutes"]
fn every_program_for_the_other_gpus() {
    let (compiler, element) = (Compiler::of(Vendor::Cuda).unwrap(), "bf16");
    let typed = [
        Program::Experts { element },
        Program::Rows { element },
        Program::ReduceNorm { element, ranks: 2 },
    ];
    for target in OTHER_GPUS.map(|number| jit::target(Architecture::Sm(number))) {
        for program in Program::FIXED.into_iter().chain(typed) {
            let compiled =
                compiler.compile(&program.source(), &target).unwrap_or_else(|e| panic!("{e}"));
            assert_eq!(compiled.log, "", "{program:?} for {target}");
        }
    }
}

#[test]
fn a_gpu_that_is_newer_than_the_compiler_gets_advice() {
    let outcome = Compiler::of(Vendor::Cuda).unwrap().compile("", "sm_990a").map(drop);
    assert!(
        matches!(&outcome, Err(Error::Unsupported(text)) if text.contains("--upgrade")),
        "{outcome:?}"
    );
}

/// They touch no memory of a peer, so they need no ordered access.
#[test]
fn folds() {
    let compiler = Compiler::of(Vendor::Cuda).expect("scripts/test installs NVRTC");
    for (element, op, ranks, group) in [("bf16", "avg", 1024, 8), ("i8", "scaled_sum", 11, 1)] {
        let source = Program::Fold { element, op, ranks, group }.source();
        let compiled = compiler.compile(&source, "sm_90a").unwrap_or_else(|e| panic!("{e}"));
        assert_eq!((&*compiled.log, flaws(&compiled.ptx)), ("", vec![]), "{element} {op}");
    }
}

/// Stores to a peer may still be on their way when the next kernel starts.
#[test]
fn a_barrier_releases_its_headers() {
    let compiler = Compiler::of(Vendor::Cuda).expect("scripts/test installs NVRTC");
    let ptx = compiler.compile(&Program::Barrier.source(), "sm_90a").unwrap().ptx;
    let kernel = ptx.split(".entry ").find(|entry| entry.starts_with("barrier(")).unwrap();
    assert!(kernel.contains("st.release.sys.global.v2.u64"));
}

#[test]
fn experts() {
    check(Program::Experts { element: "bf16" }, "sm_90a");
    check(Program::MultinodeExperts { element: "bf16" }, "sm_90a");
    check(Program::InboxExperts { element: "bf16", multinode: false }, "sm_89");
}

#[test]
#[ignore = "each takes ten seconds"]
fn experts_of_the_other_dtypes_and_architectures() {
    for (element, architecture) in [("f16", "sm_80"), ("f32", "sm_100a"), ("f64", "sm_80")] {
        check(Program::Experts { element }, architecture);
        check(Program::MultinodeExperts { element }, architecture);
    }
}

/// Each architecture gets every numeric operator and every narrow float, which have instructions of
/// their own. The other types and operators, and the rank counts, are shared out.
#[test]
fn reductions() {
    use DType::*;
    let narrow = [F16, BF16, F8E4M3, F8E5M2];
    let mut others = [I8, U8, I16, U16, I32, U32, I64, U64, F32, F64].into_iter().cycle();
    let mut ranks = [1, 2, 3, 8, 64].into_iter().cycle();
    for (turn, architecture) in ARCHITECTURES.into_iter().enumerate() {
        let dtypes = narrow.into_iter().chain(others.by_ref().take(4));
        let numeric = Operator::all().filter(|op| op.applies_to(F32)).cycle().skip(2 * turn);
        let bitwise = Operator::all().filter(|op| !op.applies_to(F32)).nth(turn);
        for (dtype, op) in dtypes.zip(numeric).chain(bitwise.map(|op| (I64, op))) {
            let ((element, op), ranks) = (op.device_names(dtype), ranks.next().unwrap());
            check(Program::Reduce { element, op, ranks }, architecture);
        }
    }
}

#[test]
fn a_cubin_lists_its_kernels_parameters() {
    let source = r#"struct Long { char bytes[5000]; };
        extern "C" __global__ void three(int*, char, double) {}
        extern "C" __global__ void three_more(Long, int) {}"#;
    for architecture in ARCHITECTURES {
        let image =
            Compiler::of(Vendor::Cuda).unwrap().compile(source, architecture).unwrap().cubin;
        let counts = ["three", "three_more", "absent"].map(|k| cubin::parameter_count(&image, k));
        assert_eq!(counts, [Some(3), Some(2), None], "{architecture}");
        assert!(cubin::is_whole(&image) && !cubin::is_whole(&image[..image.len() - 1]));
    }
}
