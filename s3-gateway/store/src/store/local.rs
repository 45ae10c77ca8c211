//! One thread's way to a store's data.

use std::ops::Range;
use std::rc::Rc;

use kantele_runtime::{BufferPool, Device};

use super::destination::Destination;
use super::handle::Store;
use super::writer::{DataPath, WithoutRoom, Writer};
use crate::disks::{Disks, Reader, unmap};
use crate::error::Error;
use crate::index::Object;
use crate::limits::CHUNK_BYTES;
use crate::space::Content;

/// A store, with the channels and the buffers of the thread that made this handle.
#[derive(Clone)]
pub struct LocalStore<D: Device> {
    path: Rc<DataPath<D>>,
}

impl<D: Device> Store<D> {
    /// The calling thread's way to the data. Reads and writes may each take the whole pool.
    pub fn local(&self, pool: BufferPool) -> Result<LocalStore<D>, Error> {
        self.local_with_write_share(pool.clone(), pool)
    }

    /// As [`Store::local`], but the store takes the buffers for its own writes from `write_share`, a share of `pool`.
    /// If the caller takes those that it gives to writers from there too, reads go on while writes hang.
    pub fn local_with_write_share(&self, pool: BufferPool, write_share: BufferPool) -> Result<LocalStore<D>, Error> {
        assert!(pool.buffer_bytes().is_multiple_of(CHUNK_BYTES));
        assert_eq!(write_share.buffer_bytes(), pool.buffer_bytes());
        let disks = Disks::new(self.shared.devices.clone(), pool, self.shared.lease.clone())?;
        let path = DataPath {
            store: Self {
                shared: self.shared.clone(),
                outlet: Some(self.shared.published.open_outlet()),
            },
            space: self.shared.space.for_thread(),
            disks: Rc::new(disks),
            write_share,
        };
        Ok(LocalStore { path: Rc::new(path) })
    }
}

impl<D: Device> LocalStore<D> {
    /// The store, through a handle whose snapshots come from this thread's own copy of the index.
    pub fn store(&self) -> &Store<D> {
        &self.path.store
    }

    /// The whole pool, from which readers take their buffers.
    pub fn pool(&self) -> &BufferPool {
        &self.path.disks.pool
    }

    /// Whether every device is memory, so that nothing is gained by having many reads or writes in flight.
    pub fn is_in_ram(&self) -> bool {
        self.path.disks.are_memory()
    }

    /// Begins an upload of so many bytes. It fails if they would not fit now, but takes space only as they arrive.
    pub async fn writer(&self, bytes: u64) -> Result<Writer<D>, Error> {
        Writer::begin(self.path.clone(), bytes, WithoutRoom::Fail).await
    }

    /// As [`LocalStore::writer`], and it also fails if the destination's quota has no room now.
    ///
    /// If there is no room for a cached object, its writer still takes all bytes, and fails only in its `finish`.
    pub async fn writer_for(&self, destination: &Destination, bytes: u64) -> Result<Writer<D>, Error> {
        let store = self.store();
        store.require_room_in_quota(destination, bytes)?;
        let without_room = if store.is_cached_object(destination) {
            WithoutRoom::Discard
        } else {
            WithoutRoom::Fail
        };
        Writer::begin(self.path.clone(), bytes, without_room).await
    }

    /// A writer that takes the checksums of so many bytes, and stores none of them.
    pub fn discarding_writer(&self, bytes: u64) -> Writer<D> {
        Writer::discarding(self.path.clone(), bytes)
    }

    /// As [`LocalStore::reader`]. An object of a cache that proves damaged is evicted, which the error then says.
    pub fn object_reader(&self, object: Object, range: Range<u64>) -> Reader<D> {
        let mut reader = self.reader(object.content.clone(), range);
        let path = self.path.clone();
        // The eviction's own state is large, and seldom needed.
        reader.evict_if_damaged(Box::pin(
            async move { Box::pin(path.store.evict_damaged(object)).await },
        ));
        reader
    }

    /// Begins to read a range that lies inside the content.
    pub fn reader(&self, content: Content, range: Range<u64>) -> Reader<D> {
        Reader::new(self.path.disks.clone(), content, range)
    }

    /// Starts a round of unmapping, which covers the space that was already free at the start of the last one.
    pub fn begin_unmap_round(&self) {
        self.store().shared.space.begin_unmap_round();
    }

    /// Unmaps one batch. Returns false when the round is over.
    pub async fn unmap_batch(&self) -> Result<bool, Error> {
        // Memory would only be filled with zeros.
        if self.path.disks.are_memory() {
            return Ok(false);
        }
        unmap::some(&self.path.disks, &self.store().shared.space).await
    }

    /// Makes this thread's readers and writers fail from now on, and waits for their I/O. After that none of them can
    /// touch extents that a later mount gives to someone else.
    pub async fn close(&self) {
        self.path.disks.close().await;
    }
}
