//! Several ranks in one process, on the best device present: an all-reduce on ordinary memory and
//! on a window, an all-gather on windows, and a ring.
//!
//!     cargo run -p symwin --example local

use symwin::{Call, Comm, Config, Op, Result};

const RANKS: usize = 4;

fn rank_main(mut comm: Comm) -> Result<()> {
    let (rank, mut seen) = (comm.rank(), [0.0; RANKS]);
    let mut plain = comm.array::<f32>(1)?;
    let (mut part, mut whole) = (comm.window::<f32>(1)?, comm.window::<f32>(RANKS)?);

    comm.copy(&[rank as f32], &mut plain)?;
    comm.all_reduce_into(&plain, &mut part, Op::Max)?;
    comm.all_reduce(&mut part, Op::Sum)?;
    comm.all_gather(&part, &mut whole)?;
    comm.copy(&whole, &mut seen)?;
    assert_eq!(seen, [12.0; RANKS]);

    let (next, previous) = ((rank + 1) % RANKS, (rank + RANKS - 1) % RANKS);
    comm.batch([Call::send(&plain, next), Call::recv(&mut part, previous)])?;
    comm.copy(&part, &mut seen[..1])?;
    assert_eq!(seen[0], previous as f32);
    println!("rank {rank} on {} heard from rank {}", comm.device(), seen[0]);
    comm.close()
}

fn main() -> Result<()> {
    let ranks = Comm::local(RANKS, &Config::new())?;
    let threads: Vec<_> =
        ranks.into_iter().map(|comm| std::thread::spawn(|| rank_main(comm))).collect();
    threads.into_iter().try_for_each(|thread| thread.join().expect("a rank panicked"))
}
