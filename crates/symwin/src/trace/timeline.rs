//! Logs in Chrome's trace format, which Perfetto reads.
//!
//! A rank is a process there, and each of its communicators a thread. Messages and long waits may
//! overlap, so they are asynchronous events.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde_json::{Value, json};

use super::entry::{Entry, Role};
use super::flight_recorder::{Dump, dumps};
use super::lateness::arrivals;
use super::log::Log;
use crate::base::Result;

/// For `symwin trace` and `symwin run --trace`: the records of some ranks.
#[doc(hidden)]
#[derive(Debug)]
pub struct Timeline {
    logs: Vec<Log>,
}

impl Timeline {
    pub(crate) fn new(mut logs: Vec<Log>) -> Self {
        logs.sort_by_key(|log| (log.who.rank, log.who.key, std::cmp::Reverse(log.size)));
        Self { logs }
    }

    pub fn ranks(&self) -> usize {
        self.logs.chunk_by(|a, b| a.who.key == b.who.key).count()
    }

    pub fn calls(&self) -> usize {
        self.logs.iter().map(|log| log.calls.len()).sum()
    }

    /// The same calls as torch's flight recorder dumps them, by global rank.
    pub fn flight_recorder(&self) -> Result<BTreeMap<usize, Dump>> {
        dumps(&self.logs)
    }

    pub fn write(&self, mut out: impl Write) -> io::Result<()> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        self.logs.iter().for_each(|log| groups.entry(log.group).or_default().push(log));
        let last_of = |logs: &[&Log]| {
            let all = arrivals(logs).into_iter().filter(|_| logs.len() == logs[0].size);
            BTreeMap::from_iter(all.filter_map(|(number, mut times)| Some((number, times.pop()?))))
        };
        let last: BTreeMap<_, _> = groups.iter().map(|(id, logs)| (*id, last_of(logs))).collect();
        let firsts = self
            .logs
            .iter()
            .flat_map(|log| log.calls.iter().chain(&log.waits).map(|entry| log.at(entry.made)));
        let origin = firsts.min().unwrap_or(0);

        let (mut separator, mut thread) = ("", 0);
        out.write_all(b"{\"displayTimeUnit\": \"ns\", \"traceEvents\": [")?;
        let mut emit = |event: Value| {
            writeln!(out, "{}", std::mem::replace(&mut separator, ","))?;
            serde_json::to_writer(&mut out, &event).map_err(io::Error::from)
        };
        let ranks = self.logs.chunk_by(|a, b| a.who.key == b.who.key);
        for (logs, pid) in ranks.zip(1..) {
            let who = &logs[0].who;
            let name = format!("rank {} (process {} on {})", who.rank, who.pid, who.host);
            emit(json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}))?;
            for log in logs.iter().filter(|log| !(log.calls.is_empty() && log.waits.is_empty())) {
                thread += 1;
                let track = Track { log, pid, tid: self.logs.len() + thread, origin };
                track.write(&last[&log.group], &mut emit)?;
            }
        }
        out.write_all(b"\n]}\n")?;
        out.flush()
    }
}

struct Track<'a> {
    log: &'a Log,
    pid: usize,
    tid: usize,
    origin: i64,
}

impl Track<'_> {
    fn event(&self, phase: &str, name: &str, time: i64) -> Value {
        let ts = time.saturating_sub(self.origin) as f64 / 1e3;
        json!({"ph": phase, "name": name, "cat": "symwin", "pid": self.pid, "tid": self.tid, "ts": ts})
    }

    fn slice(&self, name: &str, from: i64, to: i64) -> Value {
        let mut event = self.event("X", name, from);
        event["dur"] = (to.saturating_sub(from) as f64 / 1e3).into();
        event
    }

    fn arguments(&self, entry: &Entry) -> Value {
        let call = entry.call().map(|_| entry.to_string());
        let number = Some(entry.number).filter(|_| call.is_some() && !entry.is_message());
        let (ran, microseconds) = (entry.begun != 0, |time: u64| time as f64 / 1e3);
        let has_ended = ran && entry.ended >= entry.begun + entry.waited;
        let mut all = json!({
            "call": call,
            "number": number,
            "algorithm": entry.algorithm_name(),
            "peer": entry.peer,
            "unfinished": (entry.ended == 0).then_some(true),
            "replay": entry.is_captured.then_some(true),
            "queued_us": ran.then(|| microseconds(entry.begun.saturating_sub(entry.made))),
            "waiting_us": has_ended.then(|| microseconds(entry.waited)),
            "moving_us": has_ended.then(|| microseconds(entry.ended - entry.begun - entry.waited)),
        });
        all.as_object_mut().into_iter().for_each(|all| all.retain(|_, value| !value.is_null()));
        all
    }

    /// `last` has the time and the rank of the last arrival at each collective.
    fn write(
        &self,
        last: &BTreeMap<u64, (i64, usize)>,
        emit: &mut impl FnMut(Value) -> io::Result<()>,
    ) -> io::Result<()> {
        let Log { name, rank, size, is_on_gpu, calls, waits, copied, .. } = self.log;
        let (name, device) = (name.as_deref().unwrap_or("communicator"), ["CPU", "GPU"]);
        let is_for_messages =
            2 * calls.iter().filter(|call| call.is_message()).count() > calls.len();
        let traffic = if is_for_messages { ", mostly messages" } else { "" };
        let name =
            format!("{name}: rank {rank} of {size}, {}{traffic}", device[usize::from(*is_on_gpu)]);
        let (pid, tid) = (self.pid, self.tid);
        emit(
            json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}),
        )?;
        let mut reached = i64::MIN;
        for (index, entry) in calls.iter().chain(waits).enumerate() {
            let ended = if entry.ended == 0 { copied.0 } else { entry.ended };
            let begun = if entry.begun == 0 { entry.made } else { entry.begun };
            let (mut from, mut to) = (self.log.at(begun), self.log.at(ended.max(begun)));
            if entry.is_message() || entry.role == Role::Wait {
                let [mut begin, mut end] =
                    [("b", from), ("e", to)].map(|(phase, at)| self.event(phase, entry.name(), at));
                let id = json!({"local": format!("{tid}.{index}")});
                (begin["id2"], end["id2"], begin["args"]) = (id.clone(), id, self.arguments(entry));
                emit(begin).and_then(|()| emit(end))?;
                continue;
            }
            // Slices must not overlap, and a GPU's clock is set anew for each copy of its times.
            if entry.begun != 0 {
                let shift = reached.saturating_sub(from).max(0);
                (from, to) = (from.saturating_add(shift), to.saturating_add(shift));
                reached = to;
            }
            let mut slice = self.slice(entry.name(), from, to);
            slice["args"] = self.arguments(entry);
            emit(slice)?;
            let last = last.get(&entry.number).filter(|_| entry.role == Role::Collective);
            let until = match entry.begun {
                0 => last.map_or(from, |&(arrival, _)| arrival),
                _ => from.saturating_add_unsigned(entry.waited),
            };
            if from < until.min(to) {
                let name = match last.filter(|(_, peer)| peer != rank) {
                    Some((_, peer)) => format!("waiting for rank {peer}"),
                    None => "waiting".into(),
                };
                emit(self.slice(&name, from, until.min(to)))?;
            }
        }
        Ok(())
    }
}
