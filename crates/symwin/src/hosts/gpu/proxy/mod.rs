//! The thread between a GPU's rings and the network. `symwin/proxy.cuh` has the protocol.
//!
//! It touches only host memory, and waits for nothing. A second thread, which the driver may hold
//! up, launches a kernel for deliveries that no waiting kernel has served.

mod command;
mod inbox;
mod outbox;
mod post;

use std::any::Any;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use symwin_hal::fork::Origin;
use symwin_kernels::proxy::{DESK_BYTES, Kernel};

use self::command::{ANSWER, Command};
use self::inbox::Inbox;
use self::outbox::Outbox;
use self::post::{COMMANDS, Post, Work};
use crate::gpu::{self, Rings};
use crate::handle::Anchor;
use crate::hosts::line::Line;
use crate::hosts::parts::{Part, Parts, Tenancy};
use crate::job::TICK;
use crate::{Error, Result, lock};

/// A GPU cannot wake a thread. So after its last work the proxy polls for this long, and then naps
/// for a sixteenth of the time that it has been idle, up to the longest nap.
const SPIN: Duration = Duration::from_micros(300);
const LONGEST_NAP: Duration = Duration::from_millis(2);
/// How long mail waits for a kernel that is running, before one is launched.
const COURIER_AFTER: Duration = Duration::from_micros(40);
/// After this the courier has evidently found no room, and a lone thread is better than none.
const INSIST_AFTER: Duration = Duration::from_millis(1);

/// When this is dropped, the threads stay until the rank's queued puts have left.
pub(super) struct Proxy {
    bell: Arc<Bell>,
    threads: Vec<JoinHandle<()>>,
    origin: Origin,
    _desk: Arc<Tenancy>,
}

fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let thread = thread::Builder::new().name(name.into()).spawn(run);
    thread.map_err(|error| Error::os("starting a thread", error))
}

impl Proxy {
    pub fn start(local: &mut gpu::Engine, line: Arc<Line>, parts: Arc<Parts>) -> Result<Self> {
        let (rings, job) = (local.open_rings()?, line.job.clone());
        let desk = Part { address: rings.desk.base, bytes: DESK_BYTES, keeper: rings.clone() };
        let _desk = parts.insert(Rings::DESK.into(), desk, line.world.size);
        let (deliver, (courier, calls)) = (local.errand(Kernel::Deliver)?, mpsc::sync_channel(0));
        let (origin, lifetime, anchor) = (job.origin, local.lifetime(), local.anchor().clone());
        let launcher = spawn("symwin-deliver", move || {
            if let Err(error) = calls.iter().try_for_each(|()| deliver.run()) {
                job.fail(error);
            }
        })?;
        let bell = Arc::<Bell>::default();
        let its_bell = bell.clone();
        let proxy = spawn("symwin-proxy", move || {
            its_bell.thread.get_or_init(thread::current);
            let (outbox, inbox) = (Outbox::new(rings.clone()), Inbox::new(rings.clone(), parts));
            let (post, arrival, stall) = (Post::new(line), None, None);
            let mut worker = Worker { rings, outbox, inbox, post, arrival, courier, stall };
            // An error has failed the communicator, which ends every wait.
            let _ = worker.run(&its_bell, &lifetime, &anchor);
        })?;
        Ok(Self { bell, threads: vec![proxy, launcher], origin, _desk })
    }

    /// Ends a nap, since a command is about to come.
    pub fn rouse(&self) {
        self.bell.expects_work.store(true, Relaxed);
        self.bell.thread.get().into_iter().for_each(Thread::unpark);
    }

    /// Waits for the threads, once the rank's last kernel has run.
    pub fn join(mut self) {
        if !self.origin.forked() {
            self.bell.is_closed.store(true, Release);
            self.rouse();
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
struct Bell {
    /// By the network.
    has_rung: AtomicBool,
    expects_work: AtomicBool,
    is_closed: AtomicBool,
    thread: OnceLock<Thread>,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.has_rung.store(true, Release);
        self.thread.get().into_iter().for_each(Thread::unpark);
    }
}

/// Mail that has not moved: where it stands, since when, and when the courier is next called.
struct Stall {
    served: u64,
    since: Instant,
    next_call: Duration,
}

struct Worker {
    rings: Arc<Rings>,
    outbox: Outbox,
    inbox: Inbox,
    post: Post,
    /// The next message from any peer.
    arrival: Option<Work<Vec<u8>>>,
    courier: SyncSender<()>,
    stall: Option<Stall>,
}

impl Worker {
    fn run(
        &mut self,
        bell: &Arc<Bell>,
        lifetime: &Weak<dyn Any + Send + Sync>,
        anchor: &Anchor,
    ) -> Result<()> {
        let (waker, line) = (Waker::from(bell.clone()), self.post.line.clone());
        let context = &mut Context::from_waker(&waker);
        let (mut worked, mut reviewed) = (Instant::now(), Instant::now());
        loop {
            line.job.check()?;
            let has_ended = bell.is_closed.load(Acquire) || lifetime.strong_count() == 0;
            let has_rung = bell.has_rung.swap(false, AcqRel);
            let mut moved = self.outbox.take(&mut self.post)?;
            moved |= self.post.send(context, has_rung)?;
            moved |= self.receive(context, has_rung)?;
            moved |= self.inbox.advance(&mut self.post)?;
            let now = Instant::now();
            self.hasten_mail(now);
            if now - reviewed >= TICK / 5 || !self.post.departed.is_empty() {
                reviewed = now;
                self.review()?;
            }
            if moved || bell.expects_work.swap(false, Relaxed) {
                worked = now;
                continue;
            }
            let idle = now - worked;
            if has_ended && (self.post.awaited().next().is_none() || idle > line.world.host_timeout)
            {
                return Ok(());
            } else if idle < SPIN {
                thread::yield_now();
            } else {
                // No command can come before a put, or before a kernel has a handle.
                let may_get_work = anchor.may_put.load(Relaxed) || self.stall.is_some();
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
        let line = &self.post.line;
        let arrival = self.arrival.get_or_insert_with(|| {
            let worker = line.worker.clone();
            Box::pin(async move { worker.am_claim(COMMANDS).await?.for_good().read().await })
        });
        let Poll::Ready(message) = arrival.as_mut().poll(context) else { return Ok(false) };
        self.arrival = None;
        let message = match message {
            // A sender that has gone is found out by whoever waits for it.
            Err(Error::Closed(_) | Error::PeerLost { .. }) => return Ok(false),
            message => message.map_err(|error| line.job.fail(error))?,
        };
        let mut rest = &message[..];
        while !rest.is_empty() {
            let is_good = match Command::split(&mut rest, line.world.size) {
                Some((Command { order: ANSWER, peer, amount, .. }, data)) => {
                    let peer = peer.into();
                    self.outbox.answer(peer, amount, data) || self.post.departed.contains(&peer)
                }
                Some((command, data)) => {
                    self.inbox.accept(command, data, &self.post).map(|()| true)?
                }
                None => false,
            };
            if !is_good {
                let text = "another host sent a command that is not one";
                return Err(line.job.fail(Error::Aborted(text.into())));
            }
        }
        Ok(true)
    }

    /// Calls the courier for mail that stands still, less often the longer it does.
    fn hasten_mail(&mut self, now: Instant) {
        let served = self.inbox.stands_at();
        self.stall.take_if(|stall| Some(stall.served) != served);
        let Some(served) = served else { return };
        let stall =
            self.stall.get_or_insert(Stall { served, since: now, next_call: COURIER_AFTER });
        let stood = now - stall.since;
        if stood >= stall.next_call && self.courier.try_send(()).is_ok() {
            stall.next_call = stood + (stood / 4).max(COURIER_AFTER);
        }
        if stood >= INSIST_AFTER {
            self.inbox.insist();
        }
    }

    /// Looks for peers that will never answer. A fence need not wait for one that has left.
    fn review(&mut self) -> Result<()> {
        let (line, answers) = (self.post.line.clone(), Vec::from_iter(self.outbox.awaited()));
        let mut awaited: Vec<_> =
            answers.iter().map(|&(peer, ..)| peer).chain(self.post.awaited()).collect();
        awaited.sort_unstable();
        awaited.dedup();
        let gone = if awaited.is_empty() { Vec::new() } else { line.world.gone() };
        for &peer in awaited.iter().filter(|peer| gone.contains(peer)) {
            if !line.has_left(peer) {
                return Err(line.lose(peer));
            }
            self.post.give_up_on(peer);
        }
        for (peer, ticket, is_fence) in answers {
            if self.post.departed.contains(&peer) {
                if !is_fence {
                    return Err(line.lose(peer));
                }
                self.outbox.answer(peer, ticket, &[]);
            }
        }
        *lock(&self.rings.awaited) = awaited;
        Ok(())
    }
}
