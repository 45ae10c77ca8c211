//! The client's public calls.

use std::fs::File;
use std::ops::RangeBounds;
use std::sync::Arc;

use http::Method;

use crate::s3::batch::{self, BatchCall, Get, Put};
use crate::s3::config::{Config, Transport};
use crate::s3::error::Error;
use crate::s3::gpu::GpuMemory;
use crate::s3::http::{HttpClient, S3Request, check_bucket};
use crate::s3::listing::{self, ListedBucket, Listing, Page};
use crate::s3::memory::{Memory, SharedFile, Span, SpanMut};
use crate::s3::transfer::{DownloadSink, ObjectCall, Report, StagingPool, UploadSource, download, upload};
use crate::s3::transport::{ServerLink, UNREACHABLE_SOCKET, discover};

/// A client of one S3 server. Any number of threads may share it. Its calls block, and each runs several requests at
/// once. A [`CallQueue`](super::CallQueue) runs them without blocking.
pub struct Client {
    pub(super) link: Arc<ServerLink>,
    staging: StagingPool,
}

impl Client {
    /// Makes a client, and chooses its transport. Unless the config says `Http`, `Rc` or `Shim`, this asks the server
    /// which transports it has.
    pub fn new(config: Config) -> Result<Self, Error> {
        let link = Arc::new(ServerLink::open(config)?);
        let staging = StagingPool::new(link.clone());
        Ok(Self { link, staging })
    }

    /// Finds the mistakes in a config that can be found without the server.
    #[doc(hidden)]
    pub fn check(config: &Config) -> Result<(), Error> {
        config.check_limits()?;
        HttpClient::new(config).map(drop)
    }

    /// The transport that was chosen, which is neither `Auto` nor `Rdma`.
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
        self.link
            .http
            .call(&S3Request::new(Method::PUT, check_bucket(bucket)?, ""))?;
        Ok(())
    }

    /// Deletes a bucket, which must be empty.
    pub fn delete_bucket(&self, bucket: &str) -> Result<(), Error> {
        self.link
            .http
            .call(&S3Request::new(Method::DELETE, check_bucket(bucket)?, ""))?;
        Ok(())
    }

    /// For `mv`: whether a Kantele target says that the bucket evicts its objects.
    #[doc(hidden)]
    pub fn is_cache(&self, bucket: &str) -> Result<bool, Error> {
        let request = S3Request::new(Method::HEAD, check_bucket(bucket)?, "");
        Ok(self.link.http.call(&request)?.header(kantele_token::discovery::CACHE) == Some("true"))
    }

    /// Deletes an object.
    pub fn delete(&self, bucket: &str, key: &str) -> Result<(), Error> {
        self.object(bucket, key)?.delete()
    }

    /// For `mv`: deletes an object, unless it has another ETag by now.
    #[doc(hidden)]
    pub fn delete_version(&self, bucket: &str, key: &str, etag: &str) -> Result<(), Error> {
        self.object(bucket, key)?.of_version(etag).delete()
    }

    /// Asks for an object's size and ETag.
    pub fn head(&self, bucket: &str, key: &str) -> Result<Report, Error> {
        self.object(bucket, key)?.head()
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
        let source = UploadSource::memory(Span::new(memory, range)?);
        upload(&self.object(bucket, key)?, source)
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
        let sink = DownloadSink::memory(SpanMut::new(memory, range)?);
        let result = download(&self.object(bucket, key)?, offset, sink);
        memory.leave_doubtful_pages()?;
        result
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
        let source = UploadSource::file(file)?;
        let call = self.object(bucket, key)?.with_progress(&progress);
        upload(&call, source)
    }

    /// Writes an object over the start of a file. `progress` is as for [`put_file`](Self::put_file).
    pub fn get_file(
        &self,
        bucket: &str,
        key: &str,
        file: &File,
        progress: impl Fn(u64, u64) + Sync,
    ) -> Result<Report, Error> {
        let call = self.object(bucket, key)?.with_progress(&progress);
        download(&call, 0, DownloadSink::file(file))
    }

    /// Stores one value that may be in several pieces.
    pub fn put_pieces(&self, bucket: &str, put: Put<'_>) -> Result<Report, Error> {
        batch::put_one(&self.batch(bucket), put)
    }

    /// Gets one value into any number of pieces.
    pub fn get_pieces(&self, bucket: &str, get: Get<'_>) -> Result<Report, Error> {
        batch::get_one(&self.batch(bucket), get)
    }

    /// Gives for each key the size of its object, or `None` if there is none.
    ///
    /// This and the other calls about many keys take up to 10,000. The outer error is one of the whole call, after which
    /// any part of it may have been done. An inner error is one key's alone.
    pub fn lookup_many(&self, bucket: &str, keys: &[&str]) -> Result<Vec<Result<Option<u64>, Error>>, Error> {
        batch::lookup_many(&self.batch(bucket), keys)
    }

    /// Gets many values. A missing key gives `None`. What the pieces of a key hold that fails or is missing is undefined.
    pub fn get_many(&self, bucket: &str, gets: Vec<Get<'_>>) -> Result<Vec<Result<Option<Report>, Error>>, Error> {
        batch::get_many(&self.batch(bucket), gets)
    }

    /// Stores many values. If a key occurs twice, either value may stay.
    pub fn put_many(&self, bucket: &str, puts: Vec<Put<'_>>) -> Result<Vec<Result<Report, Error>>, Error> {
        batch::put_many(&self.batch(bucket), puts)
    }

    /// Deletes many objects. It is no error if one does not exist.
    pub fn delete_many(&self, bucket: &str, keys: &[&str]) -> Result<Vec<Result<(), Error>>, Error> {
        batch::delete_many(&self.batch(bucket), keys)
    }

    /// Has the server copy an object.
    pub fn copy(&self, from_bucket: &str, from_key: &str, bucket: &str, key: &str) -> Result<(), Error> {
        self.object(bucket, key)?
            .copy_from(check_bucket(from_bucket)?, from_key)
    }

    /// Lists one page of a bucket.
    pub fn list(&self, bucket: &str, listing: &Listing) -> Result<Page, Error> {
        listing::list_objects(&self.link.http, check_bucket(bucket)?, listing)
    }

    /// The names of the buckets that the user may see.
    pub fn list_buckets(&self) -> Result<Vec<String>, Error> {
        Ok(self.describe_buckets()?.into_iter().map(|bucket| bucket.name).collect())
    }

    /// For `ls`.
    #[doc(hidden)]
    pub fn describe_buckets(&self) -> Result<Vec<ListedBucket>, Error> {
        listing::list_buckets(&self.link.http)
    }

    fn batch<'a>(&'a self, bucket: &'a str) -> BatchCall<'a> {
        BatchCall {
            link: &self.link,
            staging: &self.staging,
            bucket,
        }
    }

    pub(super) fn object<'a>(&'a self, bucket: &'a str, key: &'a str) -> Result<ObjectCall<'a>, Error> {
        ObjectCall::new(&self.link, &self.staging, bucket, key)
    }
}
