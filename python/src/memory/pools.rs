//! The memory that a client has been told of, by its addresses. So any object that shows a part of it finds it.
//!
//! Invariants:
//! - No two live pools overlap.
//! - A pool that can be found has memory that is allocated: its lease is held here, or its `Storage` lives.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use kantele_client::s3::{Memory, SharedFile};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::extent::Extent;
use super::lease::{Access, Lease};
use crate::per_process::PerProcess;

pub struct Pool {
    pub extent: Extent,
    /// The file by which the pool is shared with a target, or why there is none.
    pub file: Result<SharedFile, String>,
    /// The client's handle, which is made at the pool's first use.
    pub memory: PerProcess<OnceLock<Memory>>,
}

impl Pool {
    pub fn new(extent: Extent, file: Result<SharedFile, String>) -> Arc<Self> {
        let memory = PerProcess::default();
        Arc::new(Self { extent, file, memory })
    }
}

/// A pool, and what keeps its memory if that is someone else's.
#[derive(Clone)]
pub struct Found {
    pub pool: Arc<Pool>,
    _lease: Option<Arc<Lease>>,
}

enum Entry {
    Allocated(Weak<Pool>),
    Registered(Found),
}

impl Entry {
    fn found(&self) -> Option<Found> {
        match self {
            Self::Allocated(pool) => pool.upgrade().map(|pool| Found { pool, _lease: None }),
            Self::Registered(found) => Some(found.clone()),
        }
    }
}

/// The lock is never held while Python code can run, as it can when a lease is dropped.
#[derive(Default)]
pub struct Pools(Mutex<BTreeMap<Extent, Entry>>);

impl Pools {
    /// The pool that has all of an extent.
    pub fn find(&self, extent: Extent) -> Option<Found> {
        let longest = Extent {
            bytes: usize::MAX,
            ..extent
        };
        let entries = self.0.lock().unwrap();
        let (nearest, entry) = entries.range(..=longest).next_back()?;
        if nearest.contains(extent) { entry.found() } else { None }
    }

    /// Adds an entry, unless it is empty or overlaps a live one. Then it is handed back.
    fn insert(&self, extent: Extent, entry: Entry) -> Result<(), Entry> {
        let mut entries = self.0.lock().unwrap();
        entries.retain(|_, entry| !matches!(entry, Entry::Allocated(pool) if pool.strong_count() == 0));
        if extent.bytes == 0 || entries.keys().any(|other| other.overlaps(extent)) {
            return Err(entry);
        }
        entries.insert(extent, entry);
        Ok(())
    }

    pub fn add_allocated(&self, pool: &Arc<Pool>) {
        // An empty buffer has nothing to be found.
        let _ = self.insert(pool.extent, Entry::Allocated(Arc::downgrade(pool)));
    }

    pub fn register(&self, object: &Bound<'_, PyAny>) -> PyResult<()> {
        let lease = Lease::of(object, Access::Write)?;
        let extent = lease.extent;
        if extent.bytes == 0 || self.find(extent).is_some() {
            return Ok(());
        }
        let file = match extent.gpu {
            None => SharedFile::behind(extent.host_start(), extent.bytes).map_err(|reason| reason.to_string()),
            Some(_) => Err("GPU memory cannot be shared with the server".into()),
        };
        let entry = Entry::Registered(Found {
            pool: Pool::new(extent, file),
            _lease: Some(Arc::new(lease)),
        });
        self.insert(extent, entry)
            .map_err(|_| PyValueError::new_err("the memory overlaps a pool that is registered already"))
    }

    /// Forgets a pool. Memory that is no registered pool is left as it is.
    pub fn unregister(&self, object: &Bound<'_, PyAny>) -> PyResult<()> {
        let extent = Lease::of(object, Access::Read)?.extent;
        let mut entries = self.0.lock().unwrap();
        let is_registered = matches!(entries.get(&extent), Some(Entry::Registered(_)));
        let removed = is_registered.then(|| entries.remove(&extent));
        drop(entries);
        drop(removed);
        Ok(())
    }

    pub fn clear(&self, py: Python<'_>) {
        let entries = std::mem::take(&mut *self.0.lock().unwrap());
        for found in entries.values().filter_map(Entry::found) {
            found.pool.memory.clear(py);
        }
    }
}
