//! The memory of one call, in two halves: the objects, which stay with the interpreter, and their addresses, which go to
//! the thread that runs the call.
//!
//! Invariants:
//! - A call's [`Places`] are used only while its [`Holdings`] live. `call.rs` sees to that.
//! - Python can give a call memory that it is using elsewhere, as it can give it to `readinto`. The client treats those
//!   bytes as opaque, so such a race spoils the bytes and nothing else.
#![expect(unsafe_code)]

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use kantele_client::s3::{Client, Error, Memory, Piece, PieceMut, SharedFile, Transport};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use super::extent::Extent;
use super::lease::{Access, Lease};
use super::pools::{Found, Pools};
use super::storage::Storage;

/// What keeps a call's memory allocated. It is dropped only on a thread that is attached to the interpreter.
#[derive(Default)]
pub struct Holdings {
    // The pools go first: one that outlived its memory would be found for new memory at that address.
    pools: Vec<Found>,
    leases: Vec<Lease>,
}

struct UsedPool {
    extent: Extent,
    file: Result<SharedFile, String>,
    memory: Arc<OnceLock<Memory>>,
}

struct Place {
    extent: Extent,
    /// Its pool's place among those of the call.
    pool: Option<usize>,
}

/// Where a call's values are. Each value has a run of the places.
#[derive(Default)]
pub struct Places {
    pools: Vec<UsedPool>,
    places: Vec<Place>,
    value_ends: Vec<usize>,
}

/// Collects the memory of a call's values.
pub struct Placer<'a> {
    pools: &'a Pools,
    access: Access,
    holdings: Holdings,
    places: Places,
}

impl<'a> Placer<'a> {
    pub fn new(pools: &'a Pools, access: Access) -> Self {
        Self {
            pools,
            access,
            holdings: Holdings::default(),
            places: Places::default(),
        }
    }

    /// Adds a value, which is one memory or a list of them.
    pub fn add_value(&mut self, value: &Bound<'_, PyAny>) -> PyResult<()> {
        if value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>() {
            for piece in value.try_iter()? {
                self.add_piece(&piece?)?;
            }
        } else {
            self.add_piece(value)?;
        }
        self.places.value_ends.push(self.places.places.len());
        Ok(())
    }

    fn add_piece(&mut self, object: &Bound<'_, PyAny>) -> PyResult<()> {
        let lease = Lease::of(object, self.access)?;
        let extent = lease.extent;
        // Its address may be null.
        if extent.bytes == 0 {
            return Ok(());
        }
        let pool = self.pool_of(object.py(), extent);
        self.places.places.push(Place { extent, pool });
        self.holdings.leases.push(lease);
        Ok(())
    }

    fn pool_of(&mut self, py: Python<'_>, extent: Extent) -> Option<usize> {
        let used = &mut self.places.pools;
        if let Some(known) = used.iter().rposition(|pool| pool.extent.contains(extent)) {
            return Some(known);
        }
        let found = self.pools.find(extent)?;
        used.push(UsedPool {
            extent: found.pool.extent,
            file: found.pool.file.clone(),
            memory: found.pool.memory.get_or_make(py, OnceLock::new),
        });
        self.holdings.pools.push(found);
        Some(used.len() - 1)
    }

    pub fn finish(self) -> (Holdings, Places) {
        (self.holdings, self.places)
    }
}

/// # Safety
/// The extent stays allocated for as long as the result is used, and shows the file if there is one.
unsafe fn adopt(client: &Client, extent: Extent, file: Option<SharedFile>) -> Result<Memory, Error> {
    // SAFETY: the caller's promise is the same.
    unsafe {
        match (extent.gpu, file) {
            (Some(gpu), _) => client.adopt_on_gpu(gpu, extent.start as u64, extent.bytes),
            (None, Some(file)) => Ok(client.adopt_pool(extent.host_start(), extent.bytes, file)),
            (None, None) => Ok(client.adopt(extent.host_start(), extent.bytes)),
        }
    }
}

impl Places {
    /// One value, in a range of storage that the caller keeps until it has dropped the result.
    pub fn of_storage(storage: &Storage, range: Range<usize>) -> Self {
        assert!(range.end <= storage.extent.bytes);
        let extent = Extent {
            start: storage.extent.start + range.start,
            bytes: range.len(),
            gpu: None,
        };
        Self {
            pools: Vec::new(),
            places: vec![Place { extent, pool: None }],
            value_ends: vec![1],
        }
    }

    pub fn value_count(&self) -> usize {
        self.value_ends.len()
    }

    fn places_of(&self, value: usize) -> Range<usize> {
        value.checked_sub(1).map_or(0, |before| self.value_ends[before])..self.value_ends[value]
    }

    pub fn bytes_of(&self, value: usize) -> u64 {
        let places = &self.places[self.places_of(value)];
        places.iter().map(|place| place.extent.bytes as u64).sum()
    }

    /// Gives the memory to the client, once the GPUs have finished the work on it.
    pub fn adopt(&self, client: &Client) -> Result<Adopted<'_>, Error> {
        for pool in self.pools.iter().filter(|pool| pool.memory.get().is_none()) {
            // SAFETY: a pool is used only by calls that hold its memory.
            let memory = unsafe { adopt(client, pool.extent, pool.file.clone().ok()) }?;
            pool.memory.get_or_init(|| memory);
        }
        let mut passing = Vec::with_capacity(self.places.len());
        for place in &self.places {
            passing.push(match place.pool {
                Some(_) => None,
                // SAFETY: the call holds the memory, and the result does not outlive the call.
                None => Some(unsafe { adopt(client, place.extent, None) }?.without_registration()),
            });
        }
        let adopted = Adopted { places: self, passing };
        let mut synchronised = None;
        for (index, place) in self.places.iter().enumerate() {
            if place.extent.gpu.is_some() && place.extent.gpu != synchronised {
                adopted.range_of(index).0.synchronize()?;
                synchronised = place.extent.gpu;
            }
        }
        Ok(adopted)
    }
}

/// A call's memory, as the client knows it.
pub struct Adopted<'a> {
    places: &'a Places,
    /// For each place that is in no pool.
    passing: Vec<Option<Memory>>,
}

impl Adopted<'_> {
    fn range_of(&self, index: usize) -> (&Memory, Range<usize>) {
        let Place { extent, pool } = self.places.places[index];
        let (memory, offset) = match pool.map(|pool| &self.places.pools[pool]) {
            Some(pool) => (pool.memory.get(), extent.start - pool.extent.start),
            None => (self.passing[index].as_ref(), 0),
        };
        (memory.expect("all have been adopted"), offset..offset + extent.bytes)
    }

    pub fn pieces(&self, value: usize) -> impl Iterator<Item = Piece<'_>> {
        self.places.places_of(value).map(|index| {
            let (memory, range) = self.range_of(index);
            memory.piece(range).expect("a place is inside its memory")
        })
    }

    /// The pieces of a value that was placed for writing.
    pub fn pieces_mut(&self, value: usize) -> impl Iterator<Item = PieceMut<'_>> {
        self.places.places_of(value).map(|index| {
            let (memory, range) = self.range_of(index);
            // SAFETY: Python has handed the range over for this call; see the invariants for one that has not.
            unsafe { memory.piece_of_pool(range) }.expect("a place is inside its memory")
        })
    }

    /// Why some of the memory is copied on its way, if it is.
    pub fn staging_reason(&self, transport: Transport) -> Option<String> {
        self.places.places.iter().enumerate().find_map(|(index, place)| {
            let reason = self.range_of(index).0.staging_reason()?;
            match place.pool.map(|pool| &self.places.pools[pool].file) {
                Some(Err(why_no_file)) if transport == Transport::SharedMemory => Some(why_no_file.clone()),
                _ => Some(reason),
            }
        })
    }
}
