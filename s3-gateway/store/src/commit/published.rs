//! The index that readers see, and the copy of it that each thread keeps so that its reads write to no shared memory.
//!
//! Invariants:
//! - A thread's copy is used only while its number is the current one. So once any reader has seen an index, or its
//!   publication has returned, no reader on any thread gets an older one.
//! - A publication takes the older copies away, so a thread that is idle pins nothing.
//! - An outlet's lock comes before the lock of the current index.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, RwLock};

use crate::index::{Index, Snapshot};
use crate::memory::OwnLines;

pub struct Published {
    /// The lock is held only to copy or swap the index, which takes a few reference counts.
    current: OwnLines<RwLock<Index>>,
    /// How many indexes have been published. It changes under the lock of `current`.
    number: OwnLines<AtomicU64>,
    /// One for each thread that reads, and those that have been given up since the last one was opened.
    outlets: OwnLines<Mutex<Vec<Arc<Outlet>>>>,
}

/// One thread's copy of the index, and its number.
#[derive(Default)]
#[repr(align(128))]
pub struct Outlet(Mutex<Option<(u64, Snapshot)>>);

impl Published {
    pub fn new(index: Index) -> Self {
        Self {
            current: OwnLines(RwLock::new(index)),
            number: OwnLines::default(),
            outlets: OwnLines::default(),
        }
    }

    /// A copy of the current index, which takes the shared lock.
    pub fn index(&self) -> Index {
        self.current.read().unwrap().clone()
    }

    pub fn open_outlet(&self) -> Arc<Outlet> {
        let outlet = Arc::<Outlet>::default();
        let mut outlets = self.outlets.lock().unwrap();
        outlets.retain(|other| Arc::strong_count(other) > 1);
        outlets.push(outlet.clone());
        outlet
    }

    /// The current index. Only an outlet's first snapshot after a publication takes the shared lock.
    pub fn snapshot(&self, outlet: &Outlet) -> Snapshot {
        let mut copy = outlet.0.lock().unwrap();
        if let Some((number, snapshot)) = &*copy
            && *number == self.number.load(Ordering::SeqCst)
        {
            return snapshot.clone();
        }
        let current = self.current.read().unwrap();
        let number = self.number.load(Ordering::SeqCst);
        let index = current.clone();
        drop(current);
        let snapshot = Snapshot::of(index);
        *copy = Some((number, snapshot.clone()));
        snapshot
    }

    /// Shows readers a new index. The old one is returned, so that it is not freed under a lock.
    #[must_use]
    pub(super) fn publish(&self, index: Index) -> Index {
        let mut current = self.current.write().unwrap();
        let replaced = std::mem::replace(&mut *current, index);
        let number = self.number.fetch_add(1, Ordering::SeqCst) + 1;
        drop(current);
        for outlet in self.outlets.lock().unwrap().iter() {
            let outdated = outlet.0.lock().unwrap().take_if(|(of_copy, _)| *of_copy != number);
            drop(outdated);
        }
        replaced
    }
}
