//! A training loop that loses a rank, shrinks and goes on. Any launcher can start it; the lost
//! rank exits with success, so that the launcher lets the others live.
//!
//!     mpirun -n 4 target/debug/examples/survive

use symwin::{Comm, Config, Device, Error, Op, Result};

fn main() -> Result<()> {
    let mut comm = Comm::from_env(&Config::new().device(Device::Cpu))?;
    let (doomed, mut weight, mut step) = (comm.rank() == 1, 0.0, 0);
    while step < 40 {
        if doomed && step == 10 {
            std::process::exit(0);
        }
        let mut gradient = [weight - 3.0];
        match comm.all_reduce(&mut gradient, Op::Avg) {
            Ok(()) => (weight, step) = (weight - 0.5 * gradient[0], step + 1),
            Err(Error::PeerLost { .. }) => {
                comm = comm.shrink(&[])?.comm;
                // Some survivors may have finished the step that failed on others.
                let mut state = [weight, f64::from(step)];
                comm.broadcast(&mut state, 0)?;
                (weight, step) = (state[0], state[1] as u32);
            }
            Err(error) => return Err(error),
        }
    }
    println!("rank {} of {} learnt {weight:.3}", comm.rank(), comm.size());
    comm.close()
}
