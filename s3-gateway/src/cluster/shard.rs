//! A shard whose store this target has open, as all threads see it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use kantele_store::{Bucket, Snapshot};

use super::quota::Share;
use crate::protocol::error::{Code, Result};

pub struct OpenShard {
    pub name: String,
    is_admitting: AtomicBool,
    /// Whether a request has deleted a bucket from the store, which the catalog may come to want again.
    has_lost_bucket: AtomicBool,
    /// By the bucket's name.
    shares: Mutex<HashMap<String, Arc<Share>>>,
}

impl OpenShard {
    /// It admits no request yet.
    pub fn new(name: String) -> Arc<Self> {
        Arc::new(Self {
            name,
            is_admitting: AtomicBool::new(false),
            has_lost_bucket: AtomicBool::new(false),
            shares: Mutex::default(),
        })
    }

    pub fn is_admitting(&self) -> bool {
        self.is_admitting.load(Ordering::Acquire)
    }

    /// Lets new requests in, or keeps them out. Those that are running go on.
    pub fn admit(&self, is_admitting: bool) {
        self.is_admitting.store(is_admitting, Ordering::Release);
    }

    /// This shard's part of the catalog's bucket that was created then. Only the catalog may say that there is none.
    pub fn part_of(&self, snapshot: &Snapshot, name: &str, created_ms: u64) -> Result<Bucket> {
        let part = snapshot.bucket(name).filter(|part| part.created_ms() == created_ms);
        let shard = &self.name;
        part.ok_or_else(|| Code::ServiceUnavailable.because(format!("Shard {shard} does not have the bucket yet")))
    }

    pub fn note_lost_bucket(&self) {
        self.has_lost_bucket.store(true, Ordering::Release);
    }

    /// Whether a bucket has been lost since the last call.
    pub fn take_lost_bucket(&self) -> bool {
        self.has_lost_bucket.swap(false, Ordering::AcqRel)
    }

    pub fn share_of(&self, bucket: &str) -> Arc<Share> {
        self.shares.lock().unwrap().entry(bucket.into()).or_default().clone()
    }

    /// Forgets the shares that nobody is using. Their ceilings are in the store.
    pub fn forget_idle_shares(&self) {
        let mut shares = self.shares.lock().unwrap();
        shares.retain(|_, share| Arc::strong_count(share) > 1);
    }
}
