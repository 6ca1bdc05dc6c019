//! Times messages between two processes, the way `ucx_perftest -t tag_lat` does.
//!
//! `pingpong 8x50000 1048576x200` starts its own peer, and prints the median one-way time in
//! microseconds for each size and number of rounds. `benchmarks/messaging.py` runs it.

use std::error::Error;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use symwin_msg::{Endpoint, Wait, Worker};

/// Set in the peer's process, to the listener's address.
const SERVER: &str = "PINGPONG_SERVER";

fn main() -> Result<(), Box<dyn Error>> {
    let runs: Vec<String> = std::env::args().skip(1).collect();
    let worker = Worker::new()?;
    let (endpoint, peer) = if let Ok(server) = std::env::var(SERVER) {
        (worker.connect(server).wait()?, None)
    } else {
        let listener = worker.listen("127.0.0.1:0")?;
        let mut command = Command::new(std::env::current_exe()?);
        let peer = command.args(&runs).env(SERVER, listener.local_address().to_string()).spawn()?;
        (listener.accept().wait_timeout(Duration::from_secs(30))?, Some(peer))
    };
    pin_to_core(usize::from(peer.is_none()))?;
    for run in &runs {
        let (len, rounds) = run.split_once('x').ok_or("usage: pingpong BYTESxROUNDS...")?;
        let median = play(&endpoint, len.parse()?, rounds.parse()?, peer.is_some()).wait()?;
        if peer.is_some() {
            println!("{median:.3}");
        }
    }
    endpoint.close().wait()?;
    match peer.map(|mut peer| peer.wait()).transpose()? {
        Some(status) if !status.success() => Err("the peer failed".into()),
        _ => Ok(()),
    }
}

async fn play(
    endpoint: &Endpoint,
    len: usize,
    rounds: usize,
    serves: bool,
) -> symwin_hal::Result<f64> {
    let (mut ours, mut theirs) = (vec![1 + u8::from(serves); len], vec![0; len]);
    let warm_up = rounds / 10;
    let mut stamps = Vec::with_capacity(warm_up + rounds + 2);
    if serves {
        ours = endpoint.send(ours, 0).await?;
    }
    for left in (0..warm_up + rounds + 2).rev() {
        // The clock is read while the message is under way.
        stamps.push(Instant::now());
        (theirs, _) = endpoint.recv_into(theirs, 0).await?;
        if left > 0 || !serves {
            ours = endpoint.send(ours, 0).await?;
        }
    }
    assert!(theirs.iter().all(|&byte| byte == 2 - u8::from(serves)), "the data is wrong");
    let mut times: Vec<_> = stamps[warm_up..].windows(2).map(|pair| pair[1] - pair[0]).collect();
    times.sort();
    Ok(times[times.len() / 2].as_secs_f64() * 1e6 / 2.0)
}

/// Pins the calling thread to the `n`th core that it may use, as `ucx_perftest -c` does.
fn pin_to_core(n: usize) -> rustix::io::Result<()> {
    let (allowed, mut chosen) = (sched_getaffinity(None)?, CpuSet::new());
    let Some(core) = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).nth(n) else {
        return Ok(());
    };
    chosen.set(core);
    sched_setaffinity(None, &chosen)
}
