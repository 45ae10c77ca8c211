//! One thread's way to a store's data.

use std::ops::Range;
use std::rc::Rc;

use kantele_runtime::{BufferPool, Device};

use super::handle::Store;
use super::writer::{DataPath, Writer};
use crate::disks::{Disks, Reader, unmap};
use crate::error::Error;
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
            store: self.clone(),
            disks: Rc::new(disks),
            write_share,
        };
        Ok(LocalStore { path: Rc::new(path) })
    }
}

impl<D: Device> LocalStore<D> {
    pub fn store(&self) -> &Store<D> {
        &self.path.store
    }

    /// The whole pool, from which readers take their buffers.
    pub fn pool(&self) -> &BufferPool {
        &self.path.disks.pool
    }

    /// Begins an upload of so many bytes. It fails if they would not fit now, but takes space only as they arrive.
    pub async fn writer(&self, bytes: u64) -> Result<Writer<D>, Error> {
        Writer::begin(self.path.clone(), bytes).await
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
