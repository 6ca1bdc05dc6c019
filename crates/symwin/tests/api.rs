//! What only Rust offers, on the best device present. The conformance suite covers the rest.

use std::time::Duration;

use symwin::{Call, Comm, Config, Device, Error, Op, Resources, Result, View};

fn on_ranks(size: usize, config: Config, body: impl Fn(&mut Comm) -> Result<()> + Sync) {
    std::thread::scope(|scope| {
        for mut comm in Comm::local(size, &config.timeout(Duration::from_secs(30))).unwrap() {
            let body = &body;
            scope.spawn(move || body(&mut comm).and_then(|()| comm.close()).unwrap());
        }
    });
}

#[test]
fn counters_wrap_safely() {
    for start in [(1 << 30) - 3, (1 << 31) - 2, (1 << 32) - 2] {
        on_ranks(3, Config::new().calls_made(start), |comm| {
            let mut x = comm.window::<u32>(300_000)?;
            for (round, count) in (0u32..).zip([9, 300_000, 5000, 9, 40_000, 9]) {
                let mut values = vec![round; count];
                comm.copy(&values, x.local_mut().slice(..count)?)?;
                comm.all_reduce(x.local_mut().slice(..count)?, Op::Sum)?;
                comm.copy(x.local().slice(..count)?, &mut values)?;
                assert_eq!(values, vec![3 * round; count]);
            }
            assert_eq!(comm.calls(), start + 7);
            Ok(())
        });
    }
}

#[test]
fn transfers_own_their_buffers_until_they_are_waited_for() {
    on_ranks(2, Config::new(), |comm| {
        let (peer, count) = (1 - comm.rank(), 1 << 20);
        let (mut x, inbox) = (comm.array::<u64>(count)?, comm.array::<u64>(count)?);
        comm.copy(&vec![comm.rank() as u64; count], &mut x)?;
        let refused = comm.isend(x, 2).unwrap_err();
        assert!(matches!(refused.error, Error::InvalidArgument(_)));
        std::mem::forget(comm.isend(refused.buffer, peer).unwrap());
        let receiving = comm.irecv(inbox, peer).unwrap();
        let (inbox, mut got) = (comm.wait(receiving)?, vec![7; count]);
        comm.synchronize()?;
        comm.copy(&inbox, &mut got)?;
        assert_eq!(got, vec![peer as u64; count]);
        Ok(())
    });
}

#[test]
fn a_batch_with_a_bad_call_makes_none() {
    on_ranks(2, Config::new(), |comm| {
        let mut x = comm.array::<f32>(4)?;
        let error = comm.batch([Call::barrier(), Call::broadcast(&mut x, 9)]).unwrap_err();
        assert_eq!(
            (error.to_string().as_str(), comm.calls()),
            ("the root is 9, and there are 2 ranks", 0)
        );
        Ok(())
    });
}

#[test]
fn a_panic_during_a_receive_fails_the_communicator() {
    let doomed = || std::thread::current().name() == Some("doomed");
    let config =
        Config::new().device(Device::Cpu).interrupt(move || doomed() && panic!("on purpose"));
    let mut comms = Comm::local(2, &config).unwrap();
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("doomed".into());
        assert!(
            thread.spawn_scoped(scope, || comms[0].recv(&mut [0u8; 4], 1)).unwrap().join().is_err()
        );
    });
    assert!(matches!(comms[0].synchronize(), Err(Error::Aborted(_))));
}

/// As many containers do. It holds for the calling thread and those that it starts.
fn forbid_reading_other_processes() {
    use libc::*;
    let step = |code: u32, k: u32, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv as u32, 1),
        step(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM as u32, 0),
        step(BPF_RET | BPF_K, SECCOMP_RET_ALLOW, 0),
    ];
    let filter = sock_fprog { len: 4, filter: steps.as_mut_ptr() };
    let (from, mut to) = ([1u8], [0u8]);
    // SAFETY: the filter outlives its call, and the read is from one local to another.
    unsafe {
        assert_eq!(prctl(PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize), 0);
        assert_eq!(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER as usize, &raw const filter), 0);
        let read = symwin_hal::host::memory::read_process;
        assert!(read(std::process::id(), from.as_ptr().addr(), to.as_mut_ptr(), 1).is_err());
    }
}

/// Long calls from ordinary memory, from a window, and from one that rank 2 has dropped.
fn move_long_spans(comm: &mut Comm) -> Result<()> {
    const PART: usize = 70_001;
    let (me, part) = (comm.rank(), |from: usize, to: usize| {
        (0..PART).map(move |i| ((3 * from + to) * PART + i) as u32)
    });
    let values: Vec<_> = (0..3).flat_map(|to| part(me, to)).collect();
    let [mut kept, dropped] = [comm.window::<u32>(3 * PART)?, comm.window(3 * PART)?];
    let mut spare = comm.window::<u32>(3 * PART)?;
    let mut dropped = (me != 2).then_some(dropped);
    let partly = dropped.as_mut().unwrap_or(&mut spare);
    comm.copy(&values, kept.local_mut())?;
    comm.copy(&values, partly.local_mut())?;
    for x in [View::from(&values), kept.local(), partly.local()] {
        let check = |out: &mut Vec<u32>, expected: Vec<u32>| {
            assert!(out[..expected.len()] == expected);
            out.fill(u32::MAX);
        };
        let (out, before) = (&mut vec![u32::MAX; 3 * PART], (me + 2) % 3);
        comm.batch([Call::send(x.clone(), (me + 1) % 3), Call::recv(&mut *out, before)])?;
        check(out, (0..3).flat_map(|to| part(before, to)).collect());
        comm.all_to_all(x.clone(), &mut *out)?;
        check(out, (0..3).flat_map(|from| part(from, me)).collect());
        comm.all_to_all_uneven(x.clone(), &mut *out, &[PART; 3], &[PART; 3])?;
        check(out, (0..3).flat_map(|from| part(from, me)).collect());
        comm.all_gather(x.clone().slice(..PART)?, &mut *out)?;
        check(out, (0..3).flat_map(|from| part(from, 0)).collect());
        comm.scatter(x, &mut out[..PART], 1)?;
        check(out, part(1, me).collect());
    }
    for window in [&mut kept, partly] {
        comm.gather(&values[..PART], window.local_mut(), 1)?;
        let mut seen = vec![0; 3 * PART];
        comm.copy(window.local(), &mut seen)?;
        assert!(me != 1 || seen.into_iter().eq((0..3).flat_map(|from| part(from, 0))));
    }
    Ok(())
}

#[test]
fn long_calls_on_the_cpu_work_whatever_a_rank_can_reach() {
    let run = || on_ranks(3, Config::new().device(Device::Cpu), move_long_spans);
    run();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            forbid_reading_other_processes();
            run();
        });
    });
}

fn to_host(comm: &mut Comm, view: View<'_>) -> Result<Vec<u32>> {
    let mut values = vec![0; view.len()];
    comm.copy(view, &mut values).map(|()| values)
}

#[test]
fn a_ring_puts_signals_and_gets() {
    on_ranks(3, Config::new(), |comm| {
        let (own, next, previous) = (comm.rank(), (comm.rank() + 1) % 3, (comm.rank() + 2) % 3);
        let (inbox, signals) = (comm.window::<u32>(5)?, comm.signals(2)?);
        let (ready, free) = (signals.get(0)?, signals.get(1)?);
        // A signal keeps its row.
        drop(signals);
        let (mut x, mut back) = (comm.array::<u32>(2)?, comm.array::<u32>(2)?);
        for round in 1..=20 {
            let [sent, due] = [own, previous].map(|rank| 3 * round + rank as u32);
            comm.copy(&[sent; 2], &mut x)?;
            inbox.put(comm, next, &x, 0)?;
            inbox.put_signal(comm, next, &x, 3, (&ready, 2))?;
            ready.wait(comm, 2)?;
            assert_eq!(to_host(comm, inbox.local())?, [due, due, 0, due, due]);
            inbox.get(comm, next, &mut back, 2)?;
            assert_eq!(to_host(comm, (&back).into())?, [0, sent]);
            free.add(comm, previous, 1)?;
            free.wait_until(comm, round.into())?;
        }
        assert_eq!((ready.read(comm)?, free.read(comm)?), (40, 20));
        ready.reset(comm)?;
        assert_eq!(ready.read(comm)?, 0);
        Ok(())
    });
}

#[test]
fn windows_and_signals_serve_only_the_rank_that_made_them() -> Result<()> {
    let config = Config::new().device(Device::Cpu);
    let mut alone = Comm::local(1, &config)?.remove(0);
    let (window, signal) = (alone.window::<u32>(1)?, alone.signals(1)?.get(0)?);
    let refuses = |comm: &mut Comm, message: &str| {
        let last = comm.size() - 1;
        for outcome in [
            window.put(comm, last, &[1u32], 0),
            window.get(comm, last, &mut [1u32], 0),
            signal.add(comm, last, 1),
            signal.wait(comm, 1),
            signal.read(comm).map(drop),
        ] {
            assert!(outcome.unwrap_err().to_string().contains(message));
        }
    };
    refuses(&mut Comm::local(2, &config)?[0], "belongs to another communicator");
    let mut next = alone.shrink(&[])?.comm;
    refuses(&mut alone, "has been shrunk");
    alone.close()?;
    refuses(&mut next, "belongs to another communicator");
    assert_eq!(to_host(&mut next, window.local())?, [0]);
    Ok(())
}

#[test]
fn a_registered_range_outlives_its_window() {
    on_ranks(2, Config::new(), |comm| {
        let (own, mut whole) = (comm.rank(), comm.window::<u32>(8)?);
        comm.copy(&[own as u32 + 1; 8], &mut whole)?;
        // SAFETY: a window is never borrowed, and one that is registered in it keeps its memory.
        let part = unsafe { comm.register(whole.local_mut().slice(2 * own..2 * own + 2)?) }?;
        let (mut x, ready) = (comm.array::<u32>(1)?, comm.signals(1)?.get(0)?);
        comm.copy(&[9u32], &mut x)?;
        part.put_signal(comm, 1 - own, &x, 1, (&ready, 1))?;
        ready.wait(comm, 1)?;
        assert_eq!(to_host(comm, whole.local())?.iter().position(|&x| x == 9), Some(2 * own + 1));
        drop(whole);
        assert_eq!(to_host(comm, part.local())?, [own as u32 + 1, 9]);
        Ok(())
    });
}

#[test]
fn a_refused_registration_or_device_comm_leaves_the_communicator_usable() {
    on_ranks(2, Config::new().device(Device::Cpu), |comm| {
        // SAFETY: it is refused.
        let private = unsafe { comm.register(&mut [0u64; 4]) };
        assert!(matches!(private, Err(Error::Unsupported(_))));
        let too_many = comm.device_comm(Resources::new().counters(Resources::MAX + 1));
        assert!(matches!(too_many, Err(Error::InvalidArgument(_))));
        let resources = Resources::new().barriers(2).counters(3);
        let (first, second) = (comm.device_comm(resources)?, comm.device_comm(resources)?);
        assert_eq!(format!("{first:?}"), "DeviceComm(barriers=2, counters=3, contexts=1)");
        assert_ne!(first.device_handle(), second.device_handle());
        Ok(())
    });
}
