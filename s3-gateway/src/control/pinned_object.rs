//! One version of an object, held for reading outside S3. An object bdev is made of one.
//!
//! Invariants:
//! - While `is_pinned` is set, `pin` holds the version in the current mount, so the version's space is not reused.
//! - `pin` lies exactly where `content` lies. So `content` answers where a byte is, and reads take no lock.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use kantele_runtime::{Device, Remote, spawn, yield_now};
use kantele_store::{Content, Error as StoreError, Keep, Lease, Location, Object, Store};

use super::error::Error;
use crate::protocol::metadata::Etag;
use crate::state::{GatewayState, Role};

/// A version of an object that stays readable when its key is overwritten or deleted. Drop it before the store closes.
pub struct PinnedObject<D: Device> {
    bucket: String,
    key: String,
    /// The version's bytes, as the first mount found them.
    content: Content,
    /// The same version in the current mount. No cache evicts it.
    pin: Mutex<Keep>,
    /// False between two mounts, when nothing keeps the version's space from being reused.
    is_pinned: AtomicBool,
    lease: Arc<Lease>,
    /// The version's ETag, without quotes.
    pub etag: String,
    /// The store's devices. The `device` of a [`Location`] is an index into this list.
    pub devices: Vec<D>,
    state: Arc<GatewayState<D>>,
    /// Counts the verified reads, so that the workers take them in turn.
    reads_begun: AtomicUsize,
}

impl<D: Device> PinnedObject<D> {
    /// Pins the version that a key has now.
    pub(super) fn find(state: Arc<GatewayState<D>>, store: &Store<D>, bucket: &str, key: &str) -> Result<Self, Error> {
        let Some(object) = current_version(store, bucket, key) else {
            return Err(Error::NoSuchObject {
                bucket: bucket.into(),
                key: key.into(),
            });
        };
        Ok(Self {
            bucket: bucket.into(),
            key: key.into(),
            etag: Etag::of(object.attributes()).unquoted(),
            pin: Mutex::new(store.keep(&object)),
            content: object.content,
            is_pinned: AtomicBool::new(true),
            lease: store.lease().clone(),
            devices: store.devices(),
            state,
            reads_begun: AtomicUsize::new(0),
        })
    }

    /// Notes that the pin no longer protects the version's space. Call this before the store is mounted anew.
    pub fn lapse(&self) {
        self.is_pinned.store(false, Ordering::Release);
    }

    /// Pins the version in a new mount. Returns false if the key has no version there, or has another.
    pub(super) fn renew(&self, store: &Store<D>) -> bool {
        let Some(current) = current_version(store, &self.bucket, &self.key) else {
            return false;
        };
        if !current.content.lies_like(&self.content) {
            return false;
        }
        *self.pin.lock().unwrap() = store.keep(&current);
        self.is_pinned.store(true, Ordering::Release);
        true
    }

    /// Whether [`PinnedObject::locate`] can be trusted now. If not, [`PinnedObject::read`] waits, or says why not.
    #[inline]
    pub fn is_in_place(&self) -> bool {
        self.is_pinned.load(Ordering::Acquire) && self.lease.is_valid()
    }

    /// The object's size.
    #[inline]
    pub fn bytes(&self) -> u64 {
        self.content.bytes()
    }

    /// Where on a device a byte of the object lies. What is read from there has not been verified.
    #[inline]
    pub fn locate(&self, offset: u64) -> Location {
        debug_assert!(offset < self.bytes());
        self.content.locate(offset)
    }

    /// Reads a range of the object through the store's checksums. Any thread may call this. On one of the workers,
    /// `deliver` gets the verified bytes in order, and then `done` gets the outcome.
    pub fn read(
        &self,
        range: Range<u64>,
        deliver: impl FnMut(&[u8]) + Send + 'static,
        done: impl FnOnce(Result<(), StoreError>) + Send + 'static,
    ) {
        let state = self.state.clone();
        let content = self.content.clone();
        self.next_worker().call(move || {
            let reading = async move {
                let outcome = read_verified(&state, content, range, deliver).await;
                done(outcome);
            };
            spawn(reading).detach();
        });
    }

    fn next_worker(&self) -> &Remote {
        let workers = &self.state.workers;
        let turn = self.reads_begun.fetch_add(1, Ordering::Relaxed);
        &workers[turn % workers.len()]
    }
}

fn current_version<D: Device>(store: &Store<D>, bucket: &str, key: &str) -> Option<Object> {
    let snapshot = store.snapshot();
    let bucket = snapshot.bucket(bucket)?;
    snapshot.object(&bucket, key)
}

/// Runs on a worker, and lets the worker's other tasks run after each chunk.
async fn read_verified<D: Device>(
    state: &GatewayState<D>,
    content: Content,
    range: Range<u64>,
    mut deliver: impl FnMut(&[u8]),
) -> Result<(), StoreError> {
    let local = state.local_store(&Role::Sole).ok_or(StoreError::Closed)?;
    let mut reader = local.reader(content, range);
    while let Some(chunk) = reader.next().await? {
        deliver(&chunk);
        // Its buffer is not to be held while others run.
        drop(chunk);
        yield_now().await;
    }
    Ok(())
}
