//! What only Rust offers, on the best device present. The conformance suite covers the rest.

use std::time::Duration;

use symwin::{Call, Comm, Config, Device, Error, Op, Result};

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
