//! Two connected workers, for each transport and each way to connect.

use std::pin::Pin;
use std::task::Waker;
use std::time::{Duration, Instant};

use symwin_hal::Result;
use symwin_msg::{Context, Endpoint, Options, Wait, Worker};

/// Sizes on each side of where the protocol changes: inline, eager, small offer, parts.
pub const SIZES: [usize; 9] =
    [0, 1, 100, 8193, (64 << 10) + 1, 256 << 10, (256 << 10) + 1, 16 << 20, (32 << 20) + 3];
pub const LARGE: usize = 64 << 20;
pub const BRIEFLY: Duration = Duration::from_millis(20);

pub trait Finish<T>: Wait<T> {
    /// The outcome, or a timeout where a fault would hang the test.
    fn outcome(self) -> Result<T> {
        self.wait_timeout(Duration::from_secs(60))
    }

    #[track_caller]
    fn done(self) -> T {
        self.outcome().unwrap()
    }
}

impl<T, F: Wait<T>> Finish<T> for F {}

/// Polls a call once, which starts it.
pub fn started<F: Future>(future: F) -> Pin<Box<F>> {
    let mut future = Box::pin(future);
    let poll = future.as_mut().poll(&mut std::task::Context::from_waker(Waker::noop()));
    assert!(poll.is_pending(), "the call had nothing to wait for");
    future
}

/// Starts a call and drops it, whether or not it has ended.
pub fn abandon(future: impl Future) {
    let _ = std::pin::pin!(future).poll(&mut std::task::Context::from_waker(Waker::noop()));
}

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !holds() {
        assert!(Instant::now() < deadline, "it never came to hold");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Bytes that depend on their position, with a period that divides no block size.
pub fn pattern(len: usize) -> Vec<u8> {
    let mut bytes = (0..251).collect::<Vec<u8>>().repeat(len / 251 + 1);
    bytes.truncate(len);
    bytes
}

pub fn worker(options: &Options) -> Worker {
    Context::new(options).unwrap().worker().unwrap()
}

pub struct Pair {
    pub a: Endpoint,
    pub b: Endpoint,
    pub workers: [Worker; 2],
}

impl Pair {
    fn new(options: &Options, by_address: bool) -> Self {
        let workers = [worker(options), worker(options)];
        let reach = |from: &Worker, to: &Worker| from.connect_worker(&to.address().unwrap()).done();
        if by_address {
            return Self {
                a: reach(&workers[0], &workers[1]),
                b: reach(&workers[1], &workers[0]),
                workers,
            };
        }
        let listener = workers[1].listen("127.0.0.1:0").unwrap();
        let a = workers[0].connect(listener.local_address()).done();
        Self { a, b: listener.accept().done(), workers }
    }

    pub fn each(test: impl Fn(Self)) {
        Self::each_with(Options::default(), test);
    }

    pub fn each_with(mut options: Options, test: impl Fn(Self)) {
        options.ucx.insert("NET_DEVICES".into(), "lo".into());
        for (transports, shares_memory) in [("sm", true), ("tcp", false)] {
            options.ucx.insert("TLS".into(), transports.into());
            for by_address in [false, true] {
                println!("over {transports}, by address: {by_address}");
                let pair = Self::new(&options, by_address);
                let lanes = pair.a.transports();
                assert_eq!(
                    lanes.iter().any(|lane| lane.ends_with("/memory")),
                    shares_memory,
                    "{lanes:?}"
                );
                test(pair);
            }
        }
    }
}
