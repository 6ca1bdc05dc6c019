//! The thread between a GPU's rings and the network. `symwin/proxy.cuh` has the protocol.
//!
//! It touches only host memory, and waits for nothing. Other threads launch a kernel for the
//! deliveries that no waiting kernel has served.

mod command;
mod deliveries;
mod inbox;
mod outbox;
mod rings;
mod sender;

use std::any::Any;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use symwin_hal::fork::Origin;
use symwin_kernels::proxy::PROXY_STATE_BYTES;

use self::command::{ANSWER, Command};
use self::deliveries::DeliveryLauncher;
use self::inbox::Inbox;
use self::outbox::Outbox;
use self::rings::ProxyRings;
pub(crate) use self::rings::{SideKernel, queue_proxy_kernel, serving_threads};
use self::sender::{COMMANDS, InFlight, Sender};
use super::ucx::RmaEndpoints;
use crate::base::{Error, Result, spawn};
use crate::control::TICK;
use crate::gpu::GpuRank;
use crate::memory::{ExposedPart, ExposedWindows, HandleSource, WindowLease};

/// A GPU cannot wake a thread. So after its last work the proxy polls for this long, and then naps
/// for a sixteenth of the time that it has been idle, up to the longest nap.
const SPIN: Duration = Duration::from_micros(300);
const LONGEST_NAP: Duration = Duration::from_millis(2);
/// How long a delivery waits for a kernel that is running, before one is launched.
const LAUNCH_AFTER: Duration = Duration::from_micros(40);
/// After this the progress thread has evidently found no room, and a lone thread is better than none.
const INSIST_AFTER: Duration = Duration::from_millis(1);

/// When this is dropped, the threads stay until the rank's queued puts have left.
pub(crate) struct Proxy {
    wakeup: Arc<Wakeup>,
    threads: Vec<JoinHandle<()>>,
    origin: Origin,
    _state: Arc<WindowLease>,
}

impl Proxy {
    pub fn start(
        gpu_rank: &mut GpuRank,
        rma: Arc<RmaEndpoints>,
        parts: Arc<ExposedWindows>,
    ) -> Result<Self> {
        let (rings, group) = (ProxyRings::open(gpu_rank)?, rma.group.clone());
        let state = ExposedPart {
            address: rings.state.base,
            bytes: PROXY_STATE_BYTES,
            keeper: rings.clone(),
        };
        let _state = parts.insert(ProxyRings::STATE.into(), state, rma.membership.size);
        let (deliveries, launchers) = DeliveryLauncher::start(gpu_rank, &group)?;
        let (origin, lifetime, handles) =
            (group.origin, Arc::downgrade(&gpu_rank.status) as _, gpu_rank.handles().clone());
        let wakeup = Arc::<Wakeup>::default();
        let its_wakeup = wakeup.clone();
        let proxy = spawn("proxy", move || {
            its_wakeup.thread.get_or_init(thread::current);
            let (outbox, inbox) = (Outbox::new(rings.clone()), Inbox::new(rings.clone(), parts));
            let (sender, arrival, stall) = (Sender::new(rma), None, None);
            let mut worker = ProxyLoop { rings, outbox, inbox, sender, arrival, deliveries, stall };
            // An error has failed the communicator, which ends every wait.
            let _ = worker.run(&its_wakeup, &lifetime, &handles);
        })?;
        Ok(Self {
            wakeup,
            threads: Vec::from_iter([proxy].into_iter().chain(launchers)),
            origin,
            _state,
        })
    }

    /// Ends a nap, since a command is about to come.
    pub fn wake(&self) {
        self.wakeup.expects_work.store(true, Relaxed);
        self.wakeup.thread.get().into_iter().for_each(Thread::unpark);
    }

    /// Waits for the threads, once the rank's last kernel has run.
    pub fn join(mut self) {
        if !self.origin.forked() {
            self.wakeup.is_closed.store(true, Release);
            self.wake();
            self.threads.drain(..).for_each(|thread| _ = thread.join());
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        if self.origin.forked() {
            std::mem::forget(std::mem::take(&mut self.threads));
        }
    }
}

/// Why the proxy has been woken.
#[derive(Default)]
struct Wakeup {
    /// By the network.
    has_rung: AtomicBool,
    expects_work: AtomicBool,
    is_closed: AtomicBool,
    thread: OnceLock<Thread>,
}

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.has_rung.store(true, Release);
        self.thread.get().into_iter().for_each(Thread::unpark);
    }
}

/// Deliveries that have not moved: where it stands, since when, and when the progress thread is next called.
struct Backlog {
    served: u64,
    since: Instant,
    next_call: Duration,
}

struct ProxyLoop {
    rings: Arc<ProxyRings>,
    outbox: Outbox,
    inbox: Inbox,
    sender: Sender,
    /// The next message from any peer.
    arrival: Option<InFlight<Vec<u8>>>,
    deliveries: DeliveryLauncher,
    stall: Option<Backlog>,
}

impl ProxyLoop {
    fn run(
        &mut self,
        wakeup: &Arc<Wakeup>,
        lifetime: &Weak<dyn Any + Send + Sync>,
        handles: &HandleSource,
    ) -> Result<()> {
        let (waker, rma) = (Waker::from(wakeup.clone()), self.sender.rma.clone());
        let context = &mut Context::from_waker(&waker);
        let (mut worked, mut reviewed) = (Instant::now(), Instant::now());
        loop {
            rma.group.check()?;
            let has_ended = wakeup.is_closed.load(Acquire) || lifetime.strong_count() == 0;
            let has_rung = wakeup.has_rung.swap(false, AcqRel);
            let mut moved = self.outbox.take(&mut self.sender)?;
            moved |= self.sender.send(context, has_rung)?;
            moved |= self.receive(context, has_rung)?;
            moved |= self.inbox.advance(&mut self.sender)?;
            let now = Instant::now();
            self.hasten_deliveries(now);
            if now - reviewed >= TICK / 5 || !self.sender.departed.is_empty() {
                reviewed = now;
                self.review()?;
            }
            if moved || wakeup.expects_work.swap(false, Relaxed) {
                worked = now;
                continue;
            }
            let idle = now - worked;
            if has_ended
                && (self.sender.awaited().next().is_none() || idle > rma.membership.host_timeout)
            {
                return Ok(());
            } else if idle < SPIN {
                thread::yield_now();
            } else {
                // No command can come before a put, or before a kernel has a handle.
                let may_get_work = handles.may_put.load(Relaxed) || self.stall.is_some();
                thread::park_timeout((idle / 16).min(if may_get_work {
                    LONGEST_NAP
                } else {
                    TICK
                }));
            }
        }
    }

    fn receive(&mut self, context: &mut Context<'_>, has_rung: bool) -> Result<bool> {
        if !self.inbox.has_room() || (self.arrival.is_some() && !has_rung) {
            return Ok(false);
        }
        let rma = &self.sender.rma;
        let arrival = self.arrival.get_or_insert_with(|| {
            let worker = rma.worker.clone();
            Box::pin(async move { worker.am_claim(COMMANDS).await?.for_good().read().await })
        });
        let Poll::Ready(message) = arrival.as_mut().poll(context) else { return Ok(false) };
        self.arrival = None;
        let message = match message {
            // A sender that has gone is found out by whoever waits for it.
            Err(Error::Closed(_) | Error::PeerLost { .. }) => return Ok(false),
            message => message.map_err(|error| rma.group.fail(error))?,
        };
        let mut rest = &message[..];
        while !rest.is_empty() {
            let is_good = match Command::split(&mut rest, rma.membership.size) {
                Some((Command { order: ANSWER, peer, amount, .. }, data)) => {
                    let peer = peer.into();
                    self.outbox.answer(peer, amount, data) || self.sender.departed.contains(&peer)
                }
                Some((command, _)) if rma.membership.is_left_out(command.peer.into()) => true,
                Some((command, data)) => {
                    if !data.is_empty() {
                        rma.membership.count_put_from(command.peer.into());
                    }
                    self.inbox.accept(command, data, &self.sender).map(|()| true)?
                }
                None => false,
            };
            if !is_good {
                let text = "another host sent a command that is not one";
                return Err(rma.group.fail(Error::Aborted(text.into())));
            }
        }
        Ok(true)
    }

    /// Calls the progress thread for a delivery that stands still, less often the longer it does.
    fn hasten_deliveries(&mut self, now: Instant) {
        let served = self.inbox.stands_at();
        self.stall.take_if(|stall| Some(stall.served) != served);
        let Some(served) = served else { return };
        let stall =
            self.stall.get_or_insert(Backlog { served, since: now, next_call: LAUNCH_AFTER });
        let stood = now - stall.since;
        if stood >= stall.next_call && self.deliveries.call(stood) {
            stall.next_call = stood + (stood / 4).max(LAUNCH_AFTER);
        }
        if stood >= INSIST_AFTER {
            self.inbox.insist();
        }
    }

    /// Looks for peers that will never answer. A fence need not wait for one that has left.
    fn review(&mut self) -> Result<()> {
        let (rma, answers) = (self.sender.rma.clone(), Vec::from_iter(self.outbox.awaited()));
        let mut awaited: Vec<_> =
            answers.iter().map(|&(peer, ..)| peer).chain(self.sender.awaited()).collect();
        awaited.sort_unstable();
        awaited.dedup();
        let gone = if awaited.is_empty() { Vec::new() } else { rma.membership.gone() };
        for &peer in awaited.iter().filter(|peer| gone.contains(peer)) {
            if !rma.has_left(peer) {
                return Err(rma.lose(peer));
            }
            self.sender.give_up_on(peer);
        }
        self.sender.departed.iter().try_for_each(|&peer| rma.check_puts_arrived(peer))?;
        for (peer, ticket, is_fence) in answers {
            if self.sender.departed.contains(&peer) {
                if !is_fence {
                    return Err(rma.lose(peer));
                }
                self.outbox.answer(peer, ticket, &[]);
            }
        }
        *self.rings.awaited.lock() = awaited;
        Ok(())
    }
}
