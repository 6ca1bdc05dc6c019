use super::*;

fn environment(text: &str) -> Ancestor {
    let entries = text.split(' ').filter_map(|entry| entry.split_once('='));
    // A later entry replaces an earlier one.
    let environment = entries.rev().map(|(name, value)| (name.into(), value.into())).collect();
    Ancestor { pid: 1, environment }
}

/// Each launcher adds its variables to those of the one before, and starts the next.
fn nested(launchers: &[&str]) -> Result<LauncherRank> {
    let mut processes: Vec<_> =
        (0..=launchers.len()).rev().map(|n| environment(&launchers[..n].join(" "))).collect();
    let own = processes.remove(0);
    LauncherRank::read(&|name| own.variable(name), &processes)
}

fn read(variables: &str) -> Result<LauncherRank> {
    nested(&[variables])
}

fn symwin_run(rank: usize, size: usize, job: usize) -> String {
    format!("SYMWIN_RANK={rank} SYMWIN_SIZE={size} SYMWIN_JOB={job} RANK={rank} WORLD_SIZE={size}")
}

#[test]
fn the_innermost_of_any_two_launchers_counts() {
    let launchers: [fn(usize, usize, usize) -> String; 5] = [
        symwin_run,
        |rank, size, job| format!("RANK={rank} WORLD_SIZE={size} TORCHELASTIC_RUN_ID={job}"),
        |rank, size, job| {
            format!("OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE={size} PMIX_NAMESPACE={job}")
        },
        |rank, size, _| format!("PMI_RANK={rank} PMI_SIZE={size}"),
        |rank, size, job| {
            format!("SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS={size} SLURM_STEP_ID={job}")
        },
    ];
    let places = [(0, 1), (0, 2), (1, 2), (2, 3)];
    let all = || launchers.iter().flat_map(|launcher| places.map(|place| (launcher, place)));
    for ((outer, around), (inner, place)) in all().flat_map(|a| all().map(move |b| (a, b))) {
        let both = [outer(around.0, around.1, 7), inner(place.0, place.1, 8)];
        let found = nested(&[&both[0], &both[1]]).unwrap();
        assert_eq!((found.rank, found.size), place, "{both:?}");
        assert_ne!(found.job.as_deref(), Some("7"), "{both:?}");
    }
}

#[test]
fn a_job_of_several_ranks_beats_one_of_one_where_the_ancestors_are_hidden() {
    let own = environment(&format!("{} RANK=1 WORLD_SIZE=2", symwin_run(0, 1, 7)));
    assert_eq!(LauncherRank::read(&|name| own.variable(name), &[]).unwrap().size, 2);
}

#[test]
fn a_batch_script_is_one_rank() {
    assert_eq!(read("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=5").unwrap().size, 1);
    assert_eq!(read("NODE_RANK=1").unwrap().size, 1);
}

#[test]
fn a_variable_that_is_malformed_or_missing_is_named() {
    for (variables, words) in [
        ("RANK=two WORLD_SIZE=4", "RANK is \"two\", not a number"),
        ("WORLD_SIZE=2", "WORLD_SIZE is 2, and RANK is not set"),
        ("WORLD_SIZE=2 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", "and RANK is not set"),
        ("WORLD_SIZE=4 NODE_RANK=1 LOCAL_RANK=0", "and RANK is not set"),
        ("PMI_SIZE=3", "and PMI_RANK is not set"),
        ("RANK=1", "RANK is 1, and WORLD_SIZE is not set"),
        ("LOCAL_RANK=1", "LOCAL_RANK is 1, and WORLD_SIZE is not set"),
        ("NODE_RANK=1 LOCAL_RANK=0", "NODE_RANK is 1, and WORLD_SIZE is not set"),
        ("PMIX_RANK=3", "PMIX_RANK is 3, and WORLD_SIZE is not set"),
    ] {
        let error = read(variables).unwrap_err().to_string();
        assert!(error.contains(words), "{variables}: {error}");
    }
}

#[test]
fn what_one_launcher_leaves_out_comes_from_its_other_variables() {
    let srun = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1 SLURM_STEP_NUM_NODES=2";
    for (variables, spans_hosts) in [
        (format!("{srun} PMI_RANK=5 PMI_SIZE=8"), true),
        (format!("{srun} PMIX_RANK=5"), true),
        (format!("{srun} WORLD_SIZE=8"), true),
        (format!("{srun} RANK=5 WORLD_SIZE=8"), true),
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_SIZE=4 CROSS_SIZE=2".into(), true),
        ("WORLD_SIZE=8 NODE_RANK=1 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4".into(), true),
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1".into(), false),
    ] {
        let place = read(&variables).unwrap();
        let found = (place.rank, place.size, place.local_rank, place.spans_hosts());
        assert_eq!(found, (5, 8, 1, spans_hosts), "{variables}");
    }
}

#[test]
fn a_job_within_a_host_ignores_the_root_of_an_outer_job() {
    let outer = format!("{} SYMWIN_ROOT=first:7", symwin_run(1, 2, 7));
    let inner = |local| format!("RANK=0 WORLD_SIZE=4 LOCAL_WORLD_SIZE={local}");
    assert!(read(&outer).unwrap().spans_hosts());
    assert!(nested(&[&outer, &inner(2)]).unwrap().spans_hosts());
    assert!(!nested(&[&outer, &inner(4)]).unwrap().spans_hosts());
}

#[test]
fn a_job_on_several_hosts_needs_a_root_and_a_secret() {
    let site = |variables: &str| {
        let own = environment(variables);
        rendezvous(&|name| own.variable(name), || 0).map(|found| found.site.to_string())
    };
    let torchrun = "MASTER_ADDR=::1 MASTER_PORT=29500";
    assert!(site(torchrun).unwrap_err().to_string().contains("set SYMWIN_SECRET"));
    assert!(site("SYMWIN_SECRET=s").unwrap_err().to_string().contains("set SYMWIN_ROOT"));
    assert_eq!(site(&format!("{torchrun} SYMWIN_SECRET=s")).unwrap(), "[::1]:29501");
    assert_eq!(site("SYMWIN_SECRET=s SYMWIN_ROOT=[::1]:7").unwrap(), "[::1]:7");
}
