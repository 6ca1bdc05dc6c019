//! This rank's parts of the windows that other hosts can reach.
//!
//! On one host a drop is local, and peers keep their mappings. So here a part stays until every
//! rank has dropped its window. Ranks tell each other in a collective, once their puts have landed.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, Weak};

use crate::lock;

/// Keeps memory mapped.
pub(crate) type Keeper = Arc<dyn Any + Send + Sync>;

/// Bytes on the communicator's device.
#[derive(Clone)]
pub(crate) struct Part {
    pub address: usize,
    pub bytes: usize,
    pub keeper: Keeper,
}

/// A window holds it, and so says that this rank still uses the other ranks' parts.
pub(crate) struct Tenancy(Arc<AtomicBool>);

impl Drop for Tenancy {
    fn drop(&mut self) {
        self.0.store(true, Release);
    }
}

struct Entry {
    part: Part,
    /// `None` once this rank's drop has been taken to be told.
    tenancy: Option<Weak<Tenancy>>,
    /// The ranks that have not yet told of theirs.
    tenants: usize,
}

#[derive(Default)]
pub(super) struct Parts {
    by_id: Mutex<BTreeMap<u64, Entry>>,
    some_were_dropped: Arc<AtomicBool>,
}

impl Parts {
    pub fn insert(&self, id: u64, part: Part, ranks: usize) -> Arc<Tenancy> {
        let held = Arc::new(Tenancy(self.some_were_dropped.clone()));
        let entry = Entry { part, tenancy: Some(Arc::downgrade(&held)), tenants: ranks };
        lock(&self.by_id).insert(id, entry);
        held
    }

    pub fn remove(&self, id: u64) {
        let _entry = lock(&self.by_id).remove(&id);
    }

    /// A range of the part of window `id`, if there is such a one. The numbers come from a peer.
    pub fn find(&self, id: u64, offset: u64, bytes: u64) -> Option<Part> {
        let Part { address, bytes: length, keeper } = lock(&self.by_id).get(&id)?.part.clone();
        let is_inside = offset.checked_add(bytes).is_some_and(|end| end <= length as u64);
        is_inside.then(|| Part {
            address: address + offset as usize,
            bytes: bytes as usize,
            keeper,
        })
    }

    /// The same for an aligned count.
    pub fn find_word(&self, id: u64, offset: u64) -> Option<Part> {
        let word = self.find(id, offset, size_of::<u64>() as u64);
        word.filter(|word| word.address.is_multiple_of(size_of::<u64>()))
    }

    /// The windows that this rank has dropped since the last call.
    #[inline]
    pub fn take_dropped(&self) -> Vec<u64> {
        if !self.some_were_dropped.load(Relaxed) || !self.some_were_dropped.swap(false, Acquire) {
            return Vec::new();
        }
        let take = |(&id, entry): (&u64, &mut Entry)| {
            entry.tenancy.take_if(|tenancy| tenancy.strong_count() == 0).map(|_| id)
        };
        lock(&self.by_id).iter_mut().filter_map(take).collect()
    }

    /// Notes that one rank has dropped window `id`.
    pub fn vacate(&self, id: u64) {
        let mut by_id = lock(&self.by_id);
        let Some(entry) = by_id.get_mut(&id) else { return };
        entry.tenants -= 1;
        if entry.tenants == 0 {
            let _entry = by_id.remove(&id);
            drop(by_id);
        }
    }
}
