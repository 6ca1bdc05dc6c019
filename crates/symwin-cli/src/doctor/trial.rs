//! What a rank of a trial runs. It prints what it saw, or why it failed.

use std::time::Duration;

use clap::ValueEnum;
use symwin::msg::{Buffer, BufferMut, Context, Endpoint, Options, Span, Wait, Worker};
use symwin::{Array, Comm, Config, Device, Error, Result, Stream, UniqueId};
use symwin_hal::gpu::Driver;
use symwin_hal::settings::{self, Setting};

use super::{conformance, litmus};
use crate::bench::{Survey, stage_ordinary_memory};
use crate::ucx;

const TIMEOUT: Duration = Duration::from_secs(60);
/// Enough for the protocols of long messages.
const BYTES: usize = 1 << 20;
/// The exit status of a trial that finds nothing to try.
pub const ABSENT: u8 = 77;
/// The variable that has the id of ranks that pose as hosts.
pub const ID: &str = "SYMWIN_DOCTOR_ID";

#[derive(Clone, Copy, ValueEnum)]
pub enum Trial {
    Collective,
    SharedMemory,
    Tcp,
    GpuBuffer,
    Meeting,
    CpuRoutes,
    GpuRoutes,
    Conformance,
    Litmus,
    Sweep,
}

impl Trial {
    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
    }

    /// Gives the exit status.
    pub fn run(self) -> Result<u8> {
        let outcome = match self {
            Self::Collective => collective(),
            Self::SharedMemory => host_message("sm"),
            Self::Tcp => host_message("tcp"),
            Self::GpuBuffer => gpu_message(),
            Self::Meeting => join(Config::new().device(Device::Cpu)).and_then(meeting),
            Self::CpuRoutes => join(Config::new().device(Device::Cpu)).and_then(every_pair),
            Self::GpuRoutes => match join(Config::new()) {
                Ok(comm) if comm.device() == Device::Cpu => {
                    return comm
                        .close()
                        .and(crate::say("the job's device is the CPU"))
                        .map(|()| ABSENT);
                }
                comm => comm.and_then(every_pair),
            },
            Self::Conformance => join(Config::new().reproducible(true)).and_then(conformance::run),
            Self::Litmus => litmus::run(&bounded(Config::new())),
            Self::Sweep => sweep(),
        };
        let status = outcome.is_err().into();
        crate::say(outcome.unwrap_or_else(|error| error.to_string())).map(|()| status)
    }
}

fn pattern(rank: usize, bytes: usize) -> Vec<u8> {
    (0..bytes).map(|i| ((i + 7 * rank) % 251) as u8).collect()
}

fn compare(got: &[u8], expected: &[u8]) -> Result<()> {
    if got == expected {
        Ok(())
    } else {
        Err(Error::Unsupported("the data arrived changed".into()))
    }
}

fn bounded(config: Config) -> Config {
    if Setting::Timeout.value().is_some() { config } else { config.timeout(TIMEOUT) }
}

/// Gives one line of JSON. A job of one rank is timed as two threads.
fn sweep() -> Result<String> {
    stage_ordinary_memory();
    let comm = join(Config::new())?;
    let survey = if comm.size() > 1 {
        Survey::run(comm, true)?
    } else {
        let config = bounded(Config::new().device(comm.device()));
        comm.close()?;
        crate::in_threads(Comm::local(2, &config)?, |comm| Survey::run(comm, false))?.remove(0)
    };
    serde_json::to_string(&survey).map_err(|error| Error::os("writing JSON", error))
}

/// Joins the launcher's job, or as a host of its own that of [`ID`].
fn join(config: Config) -> Result<Comm> {
    let config = bounded(config);
    let (Some(id), Some(rank)) = (settings::text(ID), Comm::launched_as()?) else {
        return Comm::from_env(&config);
    };
    for name in ["SYMWIN_HOST_ID", "NCCL_HOSTID"] {
        // SAFETY: a trial's process has no other thread yet.
        unsafe { std::env::set_var(name, format!("host-{rank}")) };
    }
    Comm::new(&UniqueId::from_bytes(&hex::decode(id).unwrap_or_default())?, rank, 2, &config)
}

/// It makes no call, so that only the bootstrap is tried.
fn meeting(comm: Comm) -> Result<String> {
    let (size, local) = (comm.size(), comm.mapped_ranks().len());
    Ok(format!("{size} ranks have met, {local} of them neighbours on this host"))
}

/// An all-to-all that is too large to be passed on by others, and a put with a signal to each rank.
fn every_pair(mut comm: Comm) -> Result<String> {
    const PART: usize = 64 << 10;
    let (rank, size, device) = (comm.rank(), comm.size(), comm.device());
    let parts = |of: &dyn Fn(usize) -> usize| {
        (0..size).flat_map(|peer| pattern(of(peer), PART)).collect::<Vec<_>>()
    };
    let (expected, mut got) = (parts(&|peer| peer * size + rank), vec![0u8; size * PART]);
    let (mut input, mut output) = (comm.array::<u8>(size * PART)?, comm.array::<u8>(size * PART)?);
    comm.copy(&parts(&|peer| rank * size + peer), &mut input)?;
    comm.all_to_all(&input, &mut output)?;
    comm.synchronize()?;
    comm.copy(&output, &mut got)?;
    compare(&got, &expected)?;

    let (window, arrived) = (comm.window::<u8>(size * PART)?, comm.signals(1)?.get(0)?);
    for peer in (rank..size).chain(0..rank) {
        let part = input.view().slice(peer * PART..(peer + 1) * PART)?;
        window.put_signal(&mut comm, peer, part, rank * PART, (&arrived, 1))?;
    }
    arrived.wait(&mut comm, size as u64)?;
    comm.synchronize()?;
    comm.copy(window.local(), &mut got)?;
    compare(&got, &expected)?;
    comm.close()?;
    let kind = if device == Device::Cpu { "CPU" } else { "GPU" };
    Ok(format!("a collective and a put crossed between every two of {size} {kind} ranks"))
}

/// A short and a long all-gather, into ordinary memory and into a window.
fn collective() -> Result<String> {
    let mut comm = Comm::from_env(&Config::new().timeout(TIMEOUT))?;
    let (rank, size) = (comm.rank(), comm.size());
    for bytes in [64, BYTES] {
        let expected: Vec<_> = (0..size).flat_map(|rank| pattern(rank, bytes)).collect();
        let (mut input, mut plain) = (comm.array::<u8>(bytes)?, comm.array::<u8>(size * bytes)?);
        let mut window = comm.window::<u8>(size * bytes)?;
        comm.copy(&pattern(rank, bytes), &mut input)?;
        for mut output in [plain.view_mut(), window.local_mut()] {
            let mut got = vec![0u8; size * bytes];
            comm.all_gather(&input, &mut output)?;
            comm.synchronize()?;
            comm.copy(output.as_view(), &mut got)?;
            compare(&got, &expected)?;
        }
    }
    let interconnect = comm.interconnect();
    comm.close()?;
    Ok(match (size, interconnect) {
        (1, _) => "compiles and runs kernels".into(),
        (_, "host_memory") => format!(
            "{size} processes go through host memory, which is slower than peer access; `symwin \
             info` shows which GPUs have that"
        ),
        (_, "pcie") => format!("{size} processes read and write each other's memory, over PCIe"),
        _ => format!("{size} processes read and write each other's memory"),
    })
}

/// Two workers of this process, joined by `transports` alone and never past the loopback.
fn connect(transports: &str) -> Result<([Endpoint; 2], [Worker; 2])> {
    let mut options = Options::default();
    options.ucx.extend([("TLS".into(), transports.into()), ("NET_DEVICES".into(), "lo".into())]);
    let context = Context::new(&options)?;
    let [a, b] = [context.worker()?, context.worker()?];
    let reach =
        |from: &Worker, to: &Worker| from.connect_worker(&to.address()?).wait_timeout(TIMEOUT);
    Ok(([reach(&a, &b)?, reach(&b, &a)?], [a, b]))
}

fn deliver<B: BufferMut>(transports: &str, message: impl Buffer, inbox: B) -> Result<(B, String)> {
    let ([sender, receiver], _workers) = connect(transports)?;
    let inbox = std::thread::scope(|scope| {
        // If the send fails, so does the receive.
        scope.spawn(|| sender.send(message, 0).wait_timeout(TIMEOUT).map(drop));
        receiver.recv_into(inbox, 0).wait_timeout(TIMEOUT)
    })?;
    Ok((inbox.0, format!("a message crossed by {}", sender.transports().join(", "))))
}

fn host_message(transports: &str) -> Result<String> {
    let (got, text) = deliver(transports, pattern(0, BYTES), vec![0; BYTES])?;
    compare(&got, &pattern(0, BYTES)).map(|()| text)
}

struct OnGpu(Array<u8>, Span);

// SAFETY: the span is that of the array, which this owns, and the default stream is always alive.
unsafe impl Buffer for OnGpu {
    fn span(&self) -> Span {
        self.1
    }
}

// SAFETY: as above.
unsafe impl BufferMut for OnGpu {
    fn span_mut(&mut self) -> Span {
        self.1
    }
}

fn gpu_message() -> Result<String> {
    let mut comm = Comm::from_env(&Config::new().timeout(TIMEOUT))?;
    let (memory, ordinal) = (ucx::memory(Driver::get()?.vendor), comm.device().ordinal());
    let new = || {
        let array = comm.array::<u8>(BYTES)?;
        let address = array.view().as_ptr();
        Ok::<_, Error>(OnGpu(
            array,
            Span::device(memory, ordinal.unwrap_or(0), address, BYTES, Stream::DEFAULT),
        ))
    };
    let (mut message, inbox, mut got) = (new()?, new()?, vec![0u8; BYTES]);
    comm.copy(&pattern(0, BYTES), &mut message.0)?;
    let (inbox, text) = deliver(&format!("sm,tcp,{memory}"), message, inbox)?;
    comm.copy(&inbox.0, &mut got)?;
    compare(&got, &pattern(0, BYTES)).map(|()| text)
}
