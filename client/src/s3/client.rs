//! The client's public calls.

use std::fs::File;
use std::ops::RangeBounds;
use std::sync::{Arc, OnceLock};

use http::Method;
use kantele_token::discovery;

use crate::s3::batch::{self, BatchCall, Get, Put, Results, ShardChoice};
use crate::s3::cluster::Directory;
use crate::s3::config::{Config, Transport};
use crate::s3::error::Error;
use crate::s3::gpu::GpuMemory;
use crate::s3::http::{HttpClient, S3Request, check_bucket};
use crate::s3::listing::{self, ListedBucket, Listing, Page};
use crate::s3::memory::{Memory, SharedFile, Span, SpanMut};
use crate::s3::transfer::{DownloadSink, ObjectCall, Report, StagingPool, UploadSource, download, upload};
use crate::s3::transport::{ServerLink, UNREACHABLE_SOCKET, discover};

/// A client of one S3 server, or of the cluster that this server is in. Any number of threads may share it. Its calls block, and each runs several requests at
/// once. A [`CallQueue`](super::CallQueue) runs them without blocking.
pub struct Client {
    pub(super) link: Arc<ServerLink>,
    directory: Arc<Directory>,
    staging: StagingPool,
}

impl Client {
    /// Makes a client, and chooses its transport. Unless the config says `Http`, `Rc` or `Shim`, this asks the server
    /// which transports it has.
    pub fn new(config: Config) -> Result<Self, Error> {
        let link = Arc::new(ServerLink::open(config)?);
        Ok(Self {
            directory: Directory::new(link.clone()),
            staging: StagingPool::new(link.clone()),
            link,
        })
    }

    /// Finds the mistakes in a config that can be found without the server.
    #[doc(hidden)]
    pub fn check(config: &Config) -> Result<(), Error> {
        config.check_limits()?;
        HttpClient::new(config).map(drop)
    }

    /// The transport that was chosen, which is neither `Auto` nor `Rdma`. A cluster's other targets may get another.
    pub fn transport(&self) -> Transport {
        self.link.route.transport()
    }

    /// Why that transport was chosen, as a sentence.
    pub fn transport_reason(&self) -> &str {
        &self.link.route_reason
    }

    /// For the command: why `Auto` has passed over shared memory that the server offers to this machine.
    #[doc(hidden)]
    pub fn shared_memory_obstacle(&self) -> Option<&str> {
        let is_auto = self.link.config.transport == Transport::Auto;
        Some(self.transport_reason()).filter(|reason| is_auto && reason.starts_with(UNREACHABLE_SOCKET))
    }

    /// For `doctor`: the MTUs of the target's RDMA devices, if the target tells them.
    #[doc(hidden)]
    pub fn target_mtus(&self) -> Result<Vec<u32>, Error> {
        Ok(discover(&self.link.http)?.mtus)
    }

    /// Allocates zeroed host memory, which suits every transport.
    pub fn allocate(&self, bytes: usize) -> Result<Memory, Error> {
        Memory::allocate(&self.link, bytes)
    }

    /// Allocates zeroed memory on the GPU with this CUDA id. Work that uses the memory must have finished before a
    /// transfer begins.
    pub fn allocate_on_gpu(&self, gpu: usize, bytes: usize) -> Result<Memory, Error> {
        let memory = GpuMemory::allocate(gpu, bytes)?;
        Ok(Memory::on_gpu(&self.link, memory, bytes))
    }

    /// Takes host memory that stays the caller's.
    ///
    /// # Safety
    /// The span is initialised and writable for as long as the result lives, and is used as the result's borrows allow.
    #[expect(unsafe_code)]
    pub unsafe fn adopt(&self, start: *mut u8, bytes: usize) -> Memory {
        // SAFETY: the caller's promise is the same.
        unsafe { Memory::adopt(&self.link, start, bytes, None) }
    }

    /// Takes a pool that stays the caller's. A target on the same machine is handed all of its file.
    ///
    /// # Safety
    /// As for [`adopt`](Self::adopt). `file` is what [`SharedFile::behind`] gives for this span.
    #[expect(unsafe_code)]
    pub unsafe fn adopt_pool(&self, start: *mut u8, bytes: usize, file: SharedFile) -> Memory {
        // SAFETY: the caller's promise is the same.
        unsafe { Memory::adopt(&self.link, start, bytes, Some(file)) }
    }

    /// Takes GPU memory that stays the caller's, such as a tensor's.
    ///
    /// # Safety
    /// The span is memory of that GPU's primary context, and stays allocated for as long as the result lives.
    #[expect(unsafe_code)]
    pub unsafe fn adopt_on_gpu(&self, gpu: usize, address: u64, bytes: usize) -> Result<Memory, Error> {
        // SAFETY: the caller's promise is the same.
        let memory = unsafe { GpuMemory::adopt(gpu, address, bytes) }?;
        Ok(Memory::on_gpu(&self.link, memory, bytes))
    }

    pub fn create_bucket(&self, bucket: &str) -> Result<(), Error> {
        let request = S3Request::new(Method::PUT, check_bucket(bucket)?, "");
        self.directory.on_any_target(|link| link.http.call(&request).map(drop))
    }

    /// Deletes a bucket, which must be empty.
    pub fn delete_bucket(&self, bucket: &str) -> Result<(), Error> {
        let request = S3Request::new(Method::DELETE, check_bucket(bucket)?, "");
        self.directory.on_any_target(|link| link.http.call(&request).map(drop))
    }

    /// For `mv`: whether a Kantele target says that the bucket evicts its objects.
    #[doc(hidden)]
    pub fn is_cache(&self, bucket: &str) -> Result<bool, Error> {
        let request = S3Request::new(Method::HEAD, check_bucket(bucket)?, "");
        self.directory
            .on_any_target(|link| Ok(link.http.call(&request)?.header(discovery::CACHE) == Some("true")))
    }

    /// Deletes an object.
    pub fn delete(&self, bucket: &str, key: &str) -> Result<(), Error> {
        self.on_object(bucket, key, |call| call.delete())
    }

    /// For `mv`: deletes an object, unless it has another ETag by now.
    #[doc(hidden)]
    pub fn delete_version(&self, bucket: &str, key: &str, etag: &str) -> Result<(), Error> {
        self.on_object(bucket, key, |call| call.of_version(etag).delete())
    }

    /// Asks for an object's size and ETag.
    pub fn head(&self, bucket: &str, key: &str) -> Result<Report, Error> {
        self.on_object(bucket, key, |call| call.head())
    }

    /// Stores a range of the memory as an object, in parts if the range is large.
    pub fn put(
        &self,
        bucket: &str,
        key: &str,
        memory: &Memory,
        range: impl RangeBounds<usize>,
    ) -> Result<Report, Error> {
        memory.check_usable_with(&self.link)?;
        let span = Span::new(memory, range)?;
        self.on_object(bucket, key, |call| {
            upload(&call, UploadSource::memory(span.via(call.link)))
        })
    }

    /// Fills a range of the memory with one version of an object, from `offset` on and as far as the object goes.
    /// Whatever the outcome, nothing is written to the memory afterwards.
    pub fn get(
        &self,
        bucket: &str,
        key: &str,
        offset: u64,
        memory: &mut Memory,
        range: impl RangeBounds<usize>,
    ) -> Result<Report, Error> {
        memory.check_usable_with(&self.link)?;
        let version = OnceLock::new();
        let range = (range.start_bound().cloned(), range.end_bound().cloned());
        self.on_object(bucket, key, |call| {
            let mut span = SpanMut::new(memory, range)?;
            let sink = DownloadSink::memory(span.via(call.link));
            let result = download(&call.keeping_to(&version), offset, sink);
            memory.leave_doubtful_pages()?;
            result
        })
    }

    /// Stores a whole file as an object. `progress` is told the size of each part that has been moved, and the size
    /// of the whole.
    pub fn put_file(
        &self,
        bucket: &str,
        key: &str,
        file: &File,
        progress: impl Fn(u64, u64) + Sync,
    ) -> Result<Report, Error> {
        self.on_object(bucket, key, |call| {
            upload(&call.with_progress(&progress), UploadSource::file(file)?)
        })
    }

    /// Writes an object over the start of a file. `progress` is as for [`put_file`](Self::put_file).
    pub fn get_file(
        &self,
        bucket: &str,
        key: &str,
        file: &File,
        progress: impl Fn(u64, u64) + Sync,
    ) -> Result<Report, Error> {
        let version = OnceLock::new();
        self.on_object(bucket, key, |call| {
            download(
                &call.with_progress(&progress).keeping_to(&version),
                0,
                DownloadSink::file(file),
            )
        })
    }

    /// Stores one value that may be in several pieces.
    pub fn put_pieces(&self, bucket: &str, put: Put<'_>) -> Result<Report, Error> {
        self.directory.on_owner(bucket, put.key, |link| {
            batch::put_one(&self.batch(link, bucket, None), put.via(link))
        })
    }

    /// Gets one value into any number of pieces.
    pub fn get_pieces(&self, bucket: &str, mut get: Get<'_>) -> Result<Report, Error> {
        self.directory.on_owner(bucket, get.key, |link| {
            batch::get_one(&self.batch(link, bucket, None), get.via(link))
        })
    }

    /// Gives for each key the size of its object, or `None` if there is none.
    ///
    /// This and the other calls about many keys take up to 10,000. The outer error is one of the whole call, after which
    /// any part of it may have been done. An inner error is one key's alone.
    pub fn lookup_many(&self, bucket: &str, keys: &[&str]) -> Result<Vec<Result<Option<u64>, Error>>, Error> {
        self.on_keys(
            bucket,
            keys.to_vec(),
            |key| key,
            |call, keys| batch::lookup_many(call, keys),
        )
    }

    /// Gets many values. A missing key gives `None`. What the pieces of a key hold that fails or is missing is undefined.
    pub fn get_many(&self, bucket: &str, gets: Vec<Get<'_>>) -> Result<Vec<Result<Option<Report>, Error>>, Error> {
        self.on_keys(
            bucket,
            gets,
            |get| get.key,
            |call, gets| batch::get_many(call, gets.iter_mut().map(|get| get.via(call.link)).collect()),
        )
    }

    /// Stores many values. If a key occurs twice, either value may stay.
    pub fn put_many(&self, bucket: &str, puts: Vec<Put<'_>>) -> Result<Vec<Result<Report, Error>>, Error> {
        self.on_keys(
            bucket,
            puts,
            |put| put.key,
            |call, puts| batch::put_many(call, puts.iter().map(|put| put.via(call.link)).collect()),
        )
    }

    /// Deletes many objects. It is no error if one does not exist.
    pub fn delete_many(&self, bucket: &str, keys: &[&str]) -> Result<Vec<Result<(), Error>>, Error> {
        self.on_keys(
            bucket,
            keys.to_vec(),
            |key| key,
            |call, keys| batch::delete_many(call, keys),
        )
    }

    /// Has the server copy an object.
    pub fn copy(&self, from_bucket: &str, from_key: &str, bucket: &str, key: &str) -> Result<(), Error> {
        self.on_object(bucket, key, |call| call.copy_from(check_bucket(from_bucket)?, from_key))
    }

    /// Lists one page of a bucket.
    pub fn list(&self, bucket: &str, listing: &Listing) -> Result<Page, Error> {
        let bucket = check_bucket(bucket)?;
        self.directory
            .on_any_target(|link| listing::list_objects(&link.http, bucket, listing))
    }

    /// The names of the buckets that the user may see.
    pub fn list_buckets(&self) -> Result<Vec<String>, Error> {
        Ok(self.describe_buckets()?.into_iter().map(|bucket| bucket.name).collect())
    }

    /// For `ls`.
    #[doc(hidden)]
    pub fn describe_buckets(&self) -> Result<Vec<ListedBucket>, Error> {
        self.directory.on_any_target(|link| listing::list_buckets(&link.http))
    }

    fn batch<'a>(&'a self, link: &'a ServerLink, bucket: &'a str, shard: Option<ShardChoice<'a>>) -> BatchCall<'a> {
        BatchCall {
            link,
            staging: &self.staging,
            bucket,
            shard,
        }
    }

    /// Runs a call about many keys: in a cluster once for each shard, and again for one that fails over.
    fn on_keys<I: Send, T: Send>(
        &self,
        bucket: &str,
        items: Vec<I>,
        key_of: impl Fn(&I) -> &str,
        work: impl Fn(&BatchCall<'_>, &mut [I]) -> Results<T> + Sync,
    ) -> Results<T> {
        batch::check_call(bucket, items.len())?;
        self.directory.on_owners(bucket, items, key_of, |link, shard, items| {
            work(&self.batch(link, bucket, shard), items)
        })
    }

    /// Runs a call about one object: in a cluster on its owner, and from its start again if that fails over.
    pub(super) fn on_object<T>(
        &self,
        bucket: &str,
        key: &str,
        mut work: impl FnMut(ObjectCall<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.directory.on_owner(bucket, key, |link| {
            work(ObjectCall::new(link, &self.staging, bucket, key)?)
        })
    }
}
