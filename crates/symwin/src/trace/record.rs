//! A rank's last calls and long waits in one communicator, in rings that any thread may read.
//! On a GPU, a third ring has the runs of its kernels.
//!
//! A look at the clock is much of the cost of an entry. So a small call on the CPU is dated once, after
//! it has sent its data. Its end is read only if it has waited long.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU32, AtomicU64, fence};
use std::sync::{OnceLock, Weak, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use symwin_hal::host::memory::{self, Mapping};

use super::clock::Clock;
use super::entry::{CAPTURED, ENDED, Entry, HEAD, MADE, Role, WAITED, WORDS};
use super::log::Log;
use super::run::{Label, Run, join};
use crate::base::{MAX_RANKS_ACROSS_HOSTS, Result, spawn};
use crate::plan::Algorithm;

/// The entries of the ring of calls, and those while `symwin run` traces the job. Memory is only taken
/// when it is written.
const CALLS: usize = 1 << 12;
const TRACED_CALLS: usize = 1 << 20;
const CALLS_FOR_EACH_WAIT: usize = 16;
const SMALL_BYTES: usize = 4096;
/// How far back a message is looked for when it completes.
const MOST_OPEN: u64 = 256;

/// The longest that anybody waits for a GPU's runs.
pub(crate) const FETCH_TIME: Duration = Duration::from_secs(2);

/// A rank's GPU, as far as its record knows it.
pub(crate) trait RunSource: Send + Sync {
    /// Adds the latest runs to the record. It may stand still for as long as a kernel waits.
    fn fetch(&self);
}

type Slot = [AtomicU64; WORDS];

/// Nanoseconds on this host's clock.
#[inline]
pub(crate) fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// What the host can tell of a call's times.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Timing {
    /// It has ended when it returns, and its transport [dates](Record::date) it if it is small.
    SharedMemory,
    /// It has ended when it returns.
    Network,
    /// It is only queued, on a GPU.
    Queued,
    /// Calls are not recorded.
    Off,
}

#[repr(C, align(64))]
struct Header {
    /// The entries ever written: calls, waits and runs.
    counts: [AtomicU64; 3],
    /// The communicator's, then zeros.
    name: [AtomicU8; 231],
    has_graphs: AtomicBool,
    /// The messages ever made on each [line](Entry::line).
    messages: [AtomicU64; 2 * MAX_RANKS_ACROSS_HOSTS],
}

pub(crate) struct Record {
    memory: Mapping,
    calls: usize,
    timing: Timing,
    clock: Clock,
    /// The slot of the call that is being made, or was last.
    open: AtomicPtr<Slot>,
    /// Whether the call that is being made is small, and has not waited long.
    is_brief: AtomicBool,
    /// The ticket of the last message that was not small.
    last_long: AtomicU32,
    /// When the wait for a message went beyond a spin, or zero.
    delayed: AtomicU64,
    /// Calls come from the communicator's one thread, and waits from any.
    writes_wait: Mutex<()>,
    source: OnceLock<Weak<dyn RunSource>>,
    /// The time of the last question for which the source was asked.
    fetched: Mutex<Option<Instant>>,
    /// When the source last gave its runs.
    answered: Mutex<Option<Instant>>,
}

struct Ring<'a> {
    count: &'a AtomicU64,
    /// A power of two.
    slots: &'a [Slot],
}

impl<'a> Ring<'a> {
    #[inline]
    fn at(&self, index: u64) -> &'a Slot {
        &self.slots[index as usize & (self.slots.len() - 1)]
    }

    #[inline]
    fn load(&self, index: u64) -> [u64; WORDS] {
        self.at(index).each_ref().map(|word| word.load(Relaxed))
    }

    #[inline]
    fn push(&self, entry: impl Into<[u64; WORDS]>) -> &'a Slot {
        let count = self.count.load(Relaxed);
        // Whoever sees a part of this entry also sees the count that makes its slot's old one void.
        fence(Release);
        let (slot, words) = (self.at(count), entry.into());
        slot.iter().zip(words).for_each(|(own, word)| own.store(word, Relaxed));
        self.count.store(count + 1, Release);
        slot
    }

    /// The last entries, each with its index.
    fn tail<T: From<[u64; WORDS]>>(&self, most: usize) -> impl Iterator<Item = (u64, T)> {
        let end = self.count.load(Acquire);
        let start = end.saturating_sub(most.min(self.slots.len()) as u64);
        let entries: Vec<_> = (start..end).map(|index| (index, self.load(index))).collect();
        fence(Acquire);
        let whole = self.count.load(Relaxed).saturating_sub(self.slots.len() as u64 - 1);
        let spoilt = whole.saturating_sub(start) as usize;
        let dated = entries.into_iter().skip(spoilt).filter(|(_, words)| words[MADE] != 0);
        dated.map(|(index, words)| (index, words.into()))
    }
}

impl Record {
    fn bytes(calls: usize) -> usize {
        size_of::<Header>() + (2 * calls + calls / CALLS_FOR_EACH_WAIT) * size_of::<Slot>()
    }

    fn in_memory(memory: Mapping, calls: usize, timing: Timing) -> Self {
        let open = AtomicPtr::new(memory.base().wrapping_add(size_of::<Header>()).cast());
        let (clock, is_brief, last_long, delayed, writes_wait, source, fetched, answered) =
            Default::default();
        Self {
            memory,
            calls,
            timing,
            clock,
            open,
            is_brief,
            last_long,
            delayed,
            writes_wait,
            source,
            fetched,
            answered,
        }
    }

    pub fn new(timing: Timing) -> Result<Self> {
        Ok(Self::in_memory(Mapping::private(Self::bytes(CALLS))?, CALLS, timing))
    }

    /// Memory for a long record, which outlives the rank in whoever else has [opened](Self::shared) it.
    pub fn create_shared() -> Result<OwnedFd> {
        memory::create(Self::bytes(TRACED_CALLS))
    }

    pub fn shared(fd: BorrowedFd<'_>, timing: Timing) -> Result<Self> {
        Ok(Self::in_memory(Mapping::shared(fd, Self::bytes(TRACED_CALLS))?, TRACED_CALLS, timing))
    }

    #[inline]
    fn header(&self) -> &Header {
        // SAFETY: the mapping begins with it, and atomics are valid with any contents.
        unsafe { &*self.memory.base().cast() }
    }

    #[inline]
    fn ring(&self, index: usize, first: usize, length: usize) -> Ring<'_> {
        // SAFETY: the mapping holds the rings after the header, and they are all atomics.
        let slots = unsafe {
            let all = self.memory.base().add(size_of::<Header>()).cast::<Slot>();
            std::slice::from_raw_parts(all.add(first), length)
        };
        Ring { count: &self.header().counts[index], slots }
    }

    #[inline]
    fn calls(&self) -> Ring<'_> {
        self.ring(0, 0, self.calls)
    }

    fn waits(&self) -> Ring<'_> {
        self.ring(1, 2 * self.calls, self.calls / CALLS_FOR_EACH_WAIT)
    }

    fn runs(&self) -> Ring<'_> {
        self.ring(2, self.calls, self.calls)
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.timing != Timing::Off
    }

    /// Whether `symwin run` will read it when the job has ended.
    #[inline]
    pub fn is_traced(&self) -> bool {
        self.calls == TRACED_CALLS
    }

    /// Begins the entry of a call that has `bytes` for each peer.
    #[inline(always)]
    pub fn open(&self, mut entry: Entry, bytes: usize) {
        let is_brief = self.timing == Timing::SharedMemory
            && bytes <= SMALL_BYTES
            && entry.role != Role::Apart;
        self.is_brief.store(is_brief, Relaxed);
        if !is_brief && entry.is_message() {
            self.last_long.store(entry.ticket, Relaxed);
        }
        // A receive has nothing to send first.
        if !is_brief || entry.role == Role::Receive {
            entry.made = self.clock.read();
        }
        if let Some(count) = entry.line().and_then(|line| self.header().messages.get(line)) {
            entry.sequence = count.load(Relaxed) + 1;
            count.store(entry.sequence, Relaxed);
        }
        self.open.store(std::ptr::from_ref(self.calls().push(entry)).cast_mut(), Relaxed);
    }

    #[inline]
    fn open_slot(&self) -> &Slot {
        // SAFETY: it is always one of the ring of calls.
        unsafe { &*self.open.load(Relaxed) }
    }

    /// Gives the open entry its time, if it has none yet.
    #[inline]
    pub fn date(&self) -> u64 {
        let made = &self.open_slot()[MADE];
        if made.load(Relaxed) == 0 {
            made.store(self.clock.read(), Relaxed);
        }
        made.load(Relaxed)
    }

    /// The first choice counts, since a call between hosts makes others for its steps.
    #[inline]
    pub fn note_algorithm(&self, algorithm: Algorithm) {
        let head = &self.open_slot()[HEAD];
        let word = head.load(Relaxed);
        if word & 0xff00 == 0 {
            head.store(word | Entry::bits_of(algorithm), Relaxed);
        }
    }

    /// For the kernel of the open entry's call. The calls that start a communicator have no entry.
    #[inline]
    pub fn label(&self) -> Option<Label> {
        let index = self.calls().count.load(Relaxed).checked_sub(1)?;
        Some(Label::of_call(index, &self.calls().load(index).into()))
    }

    /// The open entry's call has gone into a graph.
    pub fn note_capture(&self) {
        self.open_slot()[HEAD].fetch_or(CAPTURED, Relaxed);
        self.note_graph();
    }

    /// From now on, only the GPU knows which calls run.
    pub fn note_graph(&self) {
        self.header().has_graphs.store(true, Relaxed);
    }

    pub fn has_graphs(&self) -> bool {
        self.header().has_graphs.load(Relaxed)
    }

    /// The call has waited for longer than a spin, so its end is worth a look at the clock.
    pub fn note_delay(&self) {
        self.date();
        self.is_brief.store(false, Relaxed);
        if self.delayed.load(Relaxed) == 0 {
            self.delayed.store(self.clock.read(), Relaxed);
        }
    }

    #[inline(always)]
    pub fn close(&self) {
        let made = self.date();
        let is_instant = self.timing == Timing::Queued || self.is_brief.load(Relaxed);
        self.open_slot()[ENDED].store(if is_instant { made } else { self.clock.renew() }, Relaxed);
    }

    /// Takes back the open entry, for a call that was refused.
    #[cold]
    pub fn discard(&self) {
        let last = self.calls().count.fetch_sub(1, Release) - 1;
        let line = Entry::from(self.calls().load(last)).line();
        line.and_then(|line| self.header().messages.get(line)).map(|it| it.fetch_sub(1, Relaxed));
    }

    /// Runs the caller's `wait` for a message, and moves the message's end to that of the wait.
    #[inline]
    pub fn complete<T>(&self, ticket: u64, wait: impl FnOnce() -> T) -> T {
        let since = if self.timing == Timing::Network { self.clock.read() } else { 0 };
        self.delayed.store(since, Relaxed);
        let outcome = wait();
        let is_brief = self.is_brief.load(Relaxed) && ticket as u32 > self.last_long.load(Relaxed);
        if !is_brief && self.timing != Timing::Queued {
            self.end_message(ticket as u32);
        }
        outcome
    }

    fn end_message(&self, ticket: u32) {
        let calls = self.calls();
        let end = calls.count.load(Relaxed);
        for index in (end.saturating_sub(MOST_OPEN)..end).rev() {
            let entry = Entry::from(calls.load(index));
            if entry.is_message() && entry.ticket == ticket {
                let (slot, now, since) =
                    (calls.at(index), self.clock.renew(), self.delayed.load(Relaxed));
                slot[WAITED].store(if since == 0 { 0 } else { now - since }, Relaxed);
                return slot[ENDED].store(now, Relaxed);
            }
        }
    }

    pub fn add_wait(&self, entry: Entry) {
        let _only_writer = self.writes_wait.lock();
        self.waits().push(entry);
    }

    fn last_calls(&self, most: usize) -> Vec<Entry> {
        let placed = |(index, entry): (u64, Entry)| match entry.is_message() {
            true => entry,
            false => Entry { ticket: index as u32, ..entry },
        };
        self.calls().tail(most).map(placed).collect()
    }

    fn last_waits(&self, most: usize) -> Vec<Entry> {
        self.waits().tail(most).map(|(_, wait)| wait).collect()
    }

    pub fn set_source(&self, source: Weak<dyn RunSource>) {
        self.source.get_or_init(|| source);
    }

    /// Only its source calls this, from one thread at a time.
    pub fn add_runs(&self, runs: Vec<Run>) {
        runs.into_iter().for_each(|run| _ = self.runs().push(run));
        *self.answered.lock() = Some(Instant::now());
    }

    /// Whether it has a GPU, which has not given its runs since it was `asked`.
    pub fn lacks_runs(&self, asked: Instant) -> bool {
        self.source.get().is_some_and(|it| it.strong_count() > 0)
            && *self.answered.lock() < Some(asked)
    }

    fn last_runs(&self, most: usize) -> Vec<Run> {
        self.runs().tail(most).map(|(_, run)| run).collect()
    }

    /// Fills an `empty` log with up to `most` entries of each ring.
    pub fn copy(&self, most: usize, empty: Log) -> Log {
        let (calls, waits, runs) =
            (self.last_calls(most), self.last_waits(most), self.last_runs(most));
        let counts = self.header().messages.iter().take(2 * empty.size).map(|it| it.load(Relaxed));
        let messages = counts.enumerate().filter(|&(_, count)| count > 0).collect();
        let (has_graphs, copied) = (self.has_graphs(), Log::clocks());
        let since = |ring: Ring<'_>, kept: usize, first: Option<u64>| {
            // An open entry may not be dated yet.
            first.filter(|_| ring.count.load(Relaxed) > kept as u64 + 1)
        };
        let whole_since = since(self.waits(), waits.len(), waits.first().map(|wait| wait.made))
            .max(since(self.runs(), runs.len(), runs.first().map(|run| run.begun)))
            .max(since(self.calls(), calls.len(), calls.first().map(|call| call.made)));
        Log { calls, waits, whole_since, runs, messages, has_graphs, copied, ..empty }
    }

    /// The last calls, under the numbers that errors give. With graphs, it asks the GPU for those.
    pub fn history(&self, most: usize) -> Vec<Entry> {
        if !self.has_graphs() {
            return self.last_calls(most);
        }
        Self::fetch_runs([self], None, FETCH_TIME);
        join(&self.last_calls(most), &self.last_runs(most), true)
    }

    /// Brings in the latest runs of each of `records`, as far as their GPUs give them within `patience`.
    /// Questions that were `asked` at the same time share one copy, and that patience.
    pub fn fetch_runs<'a>(
        records: impl IntoIterator<Item = &'a Self>,
        asked: Option<Instant>,
        patience: Duration,
    ) {
        let (busy, all_done) = mpsc::channel::<()>();
        let is_stale = |record: &&Self| {
            asked.is_none_or(|asked| record.fetched.lock().replace(asked) != Some(asked))
        };
        for source in
            records.into_iter().filter(is_stale).filter_map(|it| it.source.get()?.upgrade())
        {
            let busy = busy.clone();
            // With no thread to be had, the record stays as it is.
            let _ = spawn("stamps", move || (source.fetch(), drop(source), drop(busy)));
        }
        drop(busy);
        let _ = all_done
            .recv_timeout(patience.saturating_sub(asked.map_or(Duration::ZERO, |it| it.elapsed())));
    }

    /// Keeps a trace whole if the program ends now.
    pub fn update_trace(&self) {
        if self.is_traced() {
            Self::fetch_runs([self], None, FETCH_TIME);
        }
    }

    /// For whoever shares the record. A long name is cut.
    pub fn set_name(&self, name: Option<&str>) {
        let bytes = name.unwrap_or_default().bytes().chain(std::iter::repeat(0));
        self.header().name.iter().zip(bytes).for_each(|(slot, byte)| slot.store(byte, Relaxed));
    }

    pub fn name(&self) -> Option<String> {
        let bytes = self.header().name.iter().map(|byte| byte.load(Relaxed));
        let bytes: Vec<_> = bytes.take_while(|&byte| byte != 0).collect();
        (!bytes.is_empty()).then(|| String::from_utf8_lossy(&bytes).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_gets_whole_entries_in_order_while_the_ring_turns() {
        let record = Record::new(Timing::Network).unwrap();
        let total = 20 * CALLS as u64;
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for number in 1..=total {
                    record.open(Entry::new(Role::Collective, number, !number), 0);
                    record.close();
                }
            });
            loop {
                let calls = record.last_calls(usize::MAX);
                assert!(calls.iter().all(|call| call.signature == !call.number));
                assert!(calls.windows(2).all(|pair| pair[0].number + 1 == pair[1].number));
                if calls.last().is_some_and(|call| call.number == total) {
                    break;
                }
            }
        });
        assert_eq!(record.last_calls(usize::MAX).len(), CALLS - 1);
    }
}
