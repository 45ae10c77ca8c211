//! Where a target finds its buckets by name: in its store, or in its cluster's catalog.

use std::ops::Bound;
use std::sync::Arc;

use kantele_runtime::Device;
use kantele_store::{Bucket, Store};

use crate::cluster::Catalog;
use crate::cluster::records::BucketRecord;
use crate::protocol::error::Result;
use crate::protocol::metadata::Metadata;

pub trait BucketFacts: 'static {
    fn name(&self) -> &str;
    fn created_ms(&self) -> u64;
    /// The name of the user who created the bucket.
    fn owner(&self) -> Result<String>;
}

pub trait Directory {
    type Bucket: BucketFacts;

    fn find(&self, name: &str) -> Option<Self::Bucket>;
    /// The first so many buckets whose names are not below `from`.
    fn slice(&self, from: &str, count: usize) -> Vec<Self::Bucket>;
}

impl BucketFacts for Bucket {
    fn name(&self) -> &str {
        self.name()
    }

    fn created_ms(&self) -> u64 {
        self.created_ms()
    }

    fn owner(&self) -> Result<String> {
        Ok(Metadata::decode(self.attributes())?.owner)
    }
}

/// Each call has a snapshot of its own, since one that was held while the request waits would pin deleted objects.
impl<D: Device> Directory for Store<D> {
    type Bucket = Bucket;

    fn find(&self, name: &str) -> Option<Bucket> {
        self.snapshot().bucket(name)
    }

    fn slice(&self, from: &str, count: usize) -> Vec<Bucket> {
        self.snapshot().buckets(from).take(count).collect()
    }
}

impl BucketFacts for Arc<BucketRecord> {
    fn name(&self) -> &str {
        &self.name
    }

    fn created_ms(&self) -> u64 {
        self.created_ms
    }

    fn owner(&self) -> Result<String> {
        Ok(self.owner.clone())
    }
}

impl Directory for Catalog {
    type Bucket = Arc<BucketRecord>;

    fn find(&self, name: &str) -> Option<Self::Bucket> {
        self.buckets.get(name).cloned()
    }

    fn slice(&self, from: &str, count: usize) -> Vec<Self::Bucket> {
        let buckets = self.buckets.range::<str, _>((Bound::Included(from), Bound::Unbounded));
        buckets.take(count).map(|(_, bucket)| bucket.clone()).collect()
    }
}
