//! One version of an object, held for reading outside S3.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use kantele_runtime::{Device, spawn, yield_now};
use kantele_store::{Content, Error as StoreError, Lease, Location, Object, Store};

use crate::Error;
use crate::context::Shared;
use crate::protocol::metadata::Etag;

/// Its space is not reused while it lives. Drop it before the store is closed.
pub struct PinnedObject<D: Device> {
    bucket: String,
    key: String,
    /// As the first mount found it.
    content: Content,
    /// The same version in the current mount.
    pin: Mutex<Content>,
    /// Cleared between two mounts, when nothing keeps its space from being reused.
    is_pinned: AtomicBool,
    lease: Arc<Lease>,
    /// Without quotes.
    pub etag: String,
    /// What a [`Location`] counts in.
    pub devices: Vec<D>,
    shared: Arc<Shared<D>>,
    next_worker: AtomicUsize,
}

fn current_version<D: Device>(store: &Store<D>, bucket: &str, key: &str) -> Option<Object> {
    let snapshot = store.snapshot();
    snapshot.object(&snapshot.bucket(bucket)?, key)
}

impl<D: Device> PinnedObject<D> {
    pub(crate) fn find(shared: Arc<Shared<D>>, store: &Store<D>, bucket: &str, key: &str) -> Result<Self, Error> {
        let object = current_version(store, bucket, key);
        let object = object.ok_or_else(|| Error::NoSuchObject {
            bucket: bucket.into(),
            key: key.into(),
        })?;
        Ok(Self {
            bucket: bucket.into(),
            key: key.into(),
            etag: Etag::of(object.attributes()).unquoted(),
            pin: Mutex::new(object.content.clone()),
            content: object.content,
            is_pinned: AtomicBool::new(true),
            lease: store.lease().clone(),
            devices: store.devices(),
            shared,
            next_worker: AtomicUsize::new(0),
        })
    }

    /// Call this before the store is mounted anew.
    pub fn lapse(&self) {
        self.is_pinned.store(false, Ordering::Release);
    }

    pub(crate) fn renew(&self, store: &Store<D>) -> bool {
        let current = current_version(store, &self.bucket, &self.key);
        let Some(same) = current.filter(|object| object.content.lies_like(&self.content)) else {
            return false;
        };
        *self.pin.lock().unwrap() = same.content;
        self.is_pinned.store(true, Ordering::Release);
        true
    }

    /// Whether [`PinnedObject::locate`] can be trusted now. Otherwise [`PinnedObject::read`] waits, or says why not.
    #[inline]
    pub fn is_in_place(&self) -> bool {
        self.is_pinned.load(Ordering::Acquire) && self.lease.is_valid()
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
