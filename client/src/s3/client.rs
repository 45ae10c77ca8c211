//! The client's public calls.

use std::fs::File;
use std::ops::RangeBounds;
use std::sync::Arc;

use http::Method;

use crate::s3::config::{Config, Transport};
use crate::s3::error::Error;
use crate::s3::gpu::GpuMemory;
use crate::s3::http::S3Request;
use crate::s3::memory::{Memory, Span, SpanMut};
use crate::s3::transfer::{DownloadSink, ObjectCall, Report, StagingPool, UploadSource, download, upload};
use crate::s3::transport::{ServerLink, discover};

/// A client of one S3 server. Any number of threads may share it. Its calls block, and each runs several requests at
/// once.
pub struct Client {
    link: Arc<ServerLink>,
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

    /// The transport that was chosen, which is neither `Auto` nor `Rdma`.
    pub fn transport(&self) -> Transport {
        self.link.route.transport()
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
        unsafe { Memory::adopt(&self.link, start, bytes) }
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
        self.link.http.call(&S3Request::new(Method::PUT, bucket, ""))?;
        Ok(())
    }

    /// Deletes a bucket, which must be empty.
    pub fn delete_bucket(&self, bucket: &str) -> Result<(), Error> {
        self.link.http.call(&S3Request::new(Method::DELETE, bucket, ""))?;
        Ok(())
    }

    /// Deletes an object.
    pub fn delete(&self, bucket: &str, key: &str) -> Result<(), Error> {
        self.object(bucket, key)?.delete()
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
        self.check_owner(memory)?;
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
        self.check_owner(memory)?;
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

    fn object<'a>(&'a self, bucket: &'a str, key: &'a str) -> Result<ObjectCall<'a>, Error> {
        ObjectCall::new(&self.link, &self.staging, bucket, key)
    }

    /// Refuses memory of another client, whose keys are for another route.
    fn check_owner(&self, memory: &Memory) -> Result<(), Error> {
        if memory.belongs_to(&self.link) {
            Ok(())
        } else {
            Err(Error::Config("the memory is another client's".into()))
        }
    }
}
