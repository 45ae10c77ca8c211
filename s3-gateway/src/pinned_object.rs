//! One version of an object, held for reading outside S3.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use kantele_runtime::{Device, spawn, yield_now};
use kantele_store::{Content, Error as StoreError, Location, Store};

use crate::Error;
use crate::context::Shared;
use crate::metadata::Etag;

/// Its space is not reused while it lives. Drop it before the store is closed.
pub struct PinnedObject<D: Device> {
    content: Content,
    /// Without quotes.
    pub etag: String,
    /// What a [`Location`] counts in.
    pub devices: Vec<D>,
    shared: Arc<Shared<D>>,
    next_worker: AtomicUsize,
}

impl<D: Device> PinnedObject<D> {
    pub(crate) fn find(shared: Arc<Shared<D>>, store: &Store<D>, bucket: &str, key: &str) -> Result<Self, Error> {
        let snapshot = store.snapshot();
        let object = snapshot.bucket(bucket).and_then(|bucket| snapshot.object(&bucket, key));
        let object = object.ok_or_else(|| Error::NoSuchObject { bucket: bucket.into(), key: key.into() })?;
        let etag = Etag::of(object.attributes()).unquoted();
        Ok(Self { content: object.content, etag, devices: store.devices(), shared, next_worker: AtomicUsize::new(0) })
    }

    #[inline]
    pub fn bytes(&self) -> u64 {
        self.content.bytes()
    }

    /// For a byte of the object. What is read from there has not been verified.
    #[inline]
    pub fn locate(&self, offset: u64) -> Location {
        self.content.locate(offset)
    }

    /// Any thread may call it. On a worker, `deliver` gets the verified bytes in order, and then `done` the outcome.
    pub fn read(
        &self,
        range: Range<u64>,
        mut deliver: impl FnMut(&[u8]) + Send + 'static,
        done: impl FnOnce(Result<(), StoreError>) + Send + 'static,
    ) {
        let (shared, content) = (self.shared.clone(), self.content.clone());
        let read = async move || {
            let local = shared.shards.get().and_then(|shard| shard.store.borrow().clone());
            let mut reader = local.ok_or(StoreError::Closed)?.reader(content, range);
            while reader.next().await?.map(|chunk| deliver(&chunk)).is_some() {
                yield_now().await;
            }
            Ok(())
        };
        let workers = &self.shared.workers;
        let worker = &workers[self.next_worker.fetch_add(1, Ordering::Relaxed) % workers.len()];
        worker.call(|| spawn(async { done(read().await) }).detach());
    }
}
