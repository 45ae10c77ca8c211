//! One thread's way to a store's data.

use std::ops::Range;
use std::rc::Rc;

use kantele_runtime::{BufferPool, Device};

use crate::disks::{Disks, unmap};
use crate::error::require_within;
use crate::limits::{CHUNK_BYTES, PART_BYTES_MAX};
use crate::space::Blob;
use crate::{Content, Error, Reader, Store, Writer};

#[derive(Clone)]
pub struct LocalStore<D: Device> {
    store: Store<D>,
    disks: Rc<Disks<D>>,
}

impl<D: Device> Store<D> {
    /// The calling thread's way to the data.
    pub fn local(&self, pool: BufferPool) -> Result<LocalStore<D>, Error> {
        LocalStore::new(self.clone(), pool)
    }
}

impl<D: Device> LocalStore<D> {
    fn new(store: Store<D>, pool: BufferPool) -> Result<Self, Error> {
        assert!(pool.buffer_bytes().is_multiple_of(CHUNK_BYTES));
        let disks = Disks::new(store.shared.devices.clone(), pool, store.shared.lease.clone())?;
        Ok(Self {
            disks: Rc::new(disks),
            store,
        })
    }

    pub fn store(&self) -> &Store<D> {
        &self.store
    }

    pub fn pool(&self) -> &BufferPool {
        &self.disks.pool
    }

    /// Takes all the space at once, so that a full store says so before any data has moved.
    pub async fn writer(&self, bytes: u64) -> Result<Writer<D>, Error> {
        require_within("bytes in one upload", bytes, PART_BYTES_MAX)?;
        let space = &self.store.shared.space;
        unmap::all_if_host_is_full(&self.disks, space).await;
        let allocation = self
            .store
            .with_room(async || space.allocate_data(Blob::blocks(bytes)))
            .await?;
        Ok(Writer::new(self.disks.clone(), allocation, bytes))
    }

    pub fn reader(&self, content: Content, range: Range<u64>) -> Reader<D> {
        Reader::new(self.disks.clone(), content, range)
    }

    /// Starts a round of unmapping, which covers the space that was already free at the start of the last one.
    pub fn begin_unmap_round(&self) {
        self.store.shared.space.begin_unmap_round();
    }

    /// Unmaps one batch. Returns false when the round is over.
    pub async fn unmap_batch(&self) -> Result<bool, Error> {
        // Memory would only be filled with zeros.
        if self.disks.are_memory.get() {
            Ok(false)
        } else {
            unmap::some(&self.disks, &self.store.shared.space).await
        }
    }

    /// Makes this thread's readers and writers fail from now on, and waits for their I/O. After that none of them can
    /// touch extents that a later mount gives to someone else.
    pub async fn close(&self) {
        self.disks.close().await;
    }
}
