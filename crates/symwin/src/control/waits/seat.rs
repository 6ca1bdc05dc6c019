//! A rank's place in one communicator, and who the others in it are.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::registry::Registry;
use super::words::Words;
use crate::base::{Config, Device, GlobalRank};
use crate::control::group::CommId;
use crate::trace::Log;

pub(crate) struct Seat {
    /// Until the ranks have met, this is made from their meeting place.
    pub id: CommId,
    pub rank: usize,
    pub size: usize,
    pub device: Device,
    pub name: Mutex<Option<String>>,
    pub own: GlobalRank,
    /// Each rank's. Until the ranks have met, it has only those that come from another communicator.
    pub roster: Vec<GlobalRank>,
}

impl Seat {
    /// For a rank that is on its way to `meeting`.
    pub(in crate::control) fn new(
        registry: &Registry,
        meeting: CommId,
        (rank, size, device): (usize, usize, Device),
        config: &Config,
    ) -> Self {
        let own = config.global_rank.clone().unwrap_or_else(|| registry.global_rank(rank, size));
        let (name, roster) = (Mutex::new(config.name.clone()), config.members.clone());
        Self { id: meeting, rank, size, device, name, own, roster }
    }

    /// The seat once the ranks have met, and each has said who it is.
    ///
    /// A process is taken to be one rank of its job, so that its waits in one communicator explain
    /// why it is late in another. Where it has several ranks, each is one of its own.
    pub fn settle(&self, id: CommId, mut roster: Vec<GlobalRank>) -> Self {
        let mut counts = BTreeMap::new();
        roster.iter().for_each(|who| *counts.entry(who.key).or_insert(0) += 1);
        for (rank, who) in roster.iter_mut().enumerate().filter(|(_, who)| counts[&who.key] > 1) {
            (who.rank, who.key.thread) =
                (rank, (u128::from_ne_bytes(id) as u64).wrapping_add(rank as u64));
        }
        let (own, name) = (roster[self.rank].clone(), Mutex::new(self.name.lock().clone()));
        Self { id, name, own, roster, ..*self }
    }

    pub fn rank_of(&self, who: &GlobalRank) -> Option<usize> {
        self.roster.iter().position(|member| member.key == who.key)
    }

    pub fn empty_log(&self, has_members: bool) -> Log {
        Log {
            group: self.id,
            name: self.name.lock().clone(),
            is_on_gpu: self.device != Device::Cpu,
            rank: self.rank,
            size: self.size,
            who: self.own.clone(),
            members: self.roster.iter().filter(|_| has_members).map(|who| who.rank).collect(),
            calls: Vec::new(),
            waits: Vec::new(),
            whole_since: None,
            runs: Vec::new(),
            lacks_runs: false,
            messages: Vec::new(),
            has_graphs: false,
            copied: Log::clocks(),
            asked: None,
        }
    }

    /// What messages begin with.
    pub fn label(&self) -> String {
        self.name.lock().as_ref().map(|name| format!("{name}: ")).unwrap_or_default()
    }

    pub(in crate::control) fn words(&self) -> Words<'_> {
        Words::new(self.id, &self.roster)
    }
}
