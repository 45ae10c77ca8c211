//! The client's calls.
#![expect(unsafe_code)]

use std::fs::File;
use std::ops::{Bound, RangeBounds};
use std::sync::{Arc, Mutex};

use http::Method;

use super::gpu::GpuMemory;
use super::http::{Http, Request};
use super::route::{self, Route};
use super::transfer::{Payload, Transfer};
use super::{Config, Error, Memory, Report, Transport};

/// Every dialect's window holds this.
const PART_BYTES_MAX: usize = 2 << 30;
const IN_FLIGHT_MAX: usize = 256;

pub(super) struct Inner {
    pub config: Config,
    pub http: Http,
    pub route: Route,
}

impl Drop for Inner {
    fn drop(&mut self) {
        if let Route::Rdma(adapter) = &self.route {
            adapter
                .take_pairings()
                .into_iter()
                .for_each(|pairing| pairing.disconnect(&self.http));
        }
    }
}

/// Any number of threads may share it. Its calls block, and each runs several requests at once.
pub struct Client(
    pub(super) Arc<Inner>,
    /** Staging memory that is not in use. */ Mutex<Vec<Memory>>,
);

impl Client {
    /// Unless the transport is `Http`, `Rc` or `Shim`, this asks the server what it has.
    pub fn new(config: Config) -> Result<Self, Error> {
        if !(1..=PART_BYTES_MAX).contains(&config.part_bytes) || !(1..=IN_FLIGHT_MAX).contains(&config.in_flight) {
            return Err(Error::Config(format!(
                "a part has 1 byte to 2 GiB, and 1 to {IN_FLIGHT_MAX} may be in flight"
            )));
        }
        let http = Http::new(&config)?;
        let route = Route::choose(&config, &http)?;
        Ok(Self(Arc::new(Inner { config, http, route }), Mutex::default()))
    }

    /// The one that was chosen, and so neither `Auto` nor `Rdma`.
    pub fn transport(&self) -> Transport {
        self.0.route.transport()
    }

    /// For `doctor`: the MTUs of the target's RDMA devices, if it tells them.
    #[doc(hidden)]
    pub fn target_mtus(&self) -> Result<Vec<u32>, Error> {
        Ok(route::discover(&self.0.http)?.mtus)
    }

    /// Zeroed host memory, which suits every transport.
    pub fn allocate(&self, bytes: usize) -> Result<Memory, Error> {
        Memory::on_host(self.0.clone(), bytes)
    }

    /// Zeroed memory of the GPU with this CUDA id. Work that uses it must have finished before a transfer begins.
    pub fn allocate_on_gpu(&self, gpu: usize, bytes: usize) -> Result<Memory, Error> {
        Ok(Memory::on_gpu(self.0.clone(), GpuMemory::allocate(gpu, bytes)?, bytes))
    }

    /// Host memory of the caller's.
    ///
    /// # Safety
    /// The span is initialised and writable for as long as the result lives, and is used as the result's borrows allow.
    pub unsafe fn adopt(&self, start: *mut u8, bytes: usize) -> Memory {
        // SAFETY: the caller's promise is the same.
        unsafe { Memory::borrowed(self.0.clone(), start, bytes) }
    }

    /// GPU memory of the caller's, such as a tensor.
    ///
    /// # Safety
    /// The span is memory of that GPU's primary context, and stays allocated for as long as the result lives.
    pub unsafe fn adopt_on_gpu(&self, gpu: usize, address: u64, bytes: usize) -> Result<Memory, Error> {
        // SAFETY: the caller's promise is the same.
        Ok(Memory::on_gpu(
            self.0.clone(),
            unsafe { GpuMemory::borrow(gpu, address, bytes) }?,
            bytes,
        ))
    }

    pub(super) fn take_staging(&self, bytes: usize) -> Result<Memory, Error> {
        let kept = self.1.lock().unwrap().pop();
        kept.filter(|memory| memory.len() >= bytes)
            .map_or_else(|| self.allocate(bytes), Ok)
    }

    pub(super) fn keep_staging(&self, memory: Memory) {
        if !memory.is_in_doubt() {
            self.1.lock().unwrap().push(memory);
        }
    }

    pub fn create_bucket(&self, bucket: &str) -> Result<(), Error> {
        self.0.http.call(&Request::new(Method::PUT, bucket, "")).map(drop)
    }

    pub fn delete_bucket(&self, bucket: &str) -> Result<(), Error> {
        self.0.http.call(&Request::new(Method::DELETE, bucket, "")).map(drop)
    }

    pub fn delete(&self, bucket: &str, key: &str) -> Result<(), Error> {
        self.0
            .http
            .call(&Request::new(Method::DELETE, bucket, checked(bucket, key)?))
            .map(drop)
    }

    /// An object's size and ETag.
    pub fn head(&self, bucket: &str, key: &str) -> Result<Report, Error> {
        let response = self
            .0
            .http
            .call(&Request::new(Method::HEAD, bucket, checked(bucket, key)?))?;
        let object_bytes = response
            .number("content-length")
            .ok_or(Error::Protocol("an object has no length"))?;
        Ok(Report {
            object_bytes,
            etag: response.header("etag").unwrap_or_default().into(),
            ..Report::default()
        })
    }

    fn transfer<'a>(&'a self, bucket: &'a str, key: &'a str, payload: Payload<'a>) -> Result<Transfer<'a>, Error> {
        Ok(Transfer {
            client: self,
            bucket,
            key: checked(bucket, key)?,
            payload,
            progress: &|_, _| {},
        })
    }

    fn payload<'a>(&self, memory: &'a Memory, range: impl RangeBounds<usize>) -> Result<(Payload<'a>, u64), Error> {
        if !Arc::ptr_eq(&memory.client, &self.0) {
            return Err(Error::Config("the memory is another client's".into()));
        }
        let position = |bound, missing: usize, is_end: bool| match bound {
            Bound::Included(&at) => usize::saturating_add(at, usize::from(is_end)),
            Bound::Excluded(&at) => usize::saturating_add(at, usize::from(!is_end)),
            Bound::Unbounded => missing,
        };
        let (start, end) = (
            position(range.start_bound(), 0, false),
            position(range.end_bound(), memory.len(), true),
        );
        let bytes = end
            .checked_sub(start)
            .filter(|_| end <= memory.len())
            .ok_or(Error::BadRange)?;
        Ok((
            if memory.is_direct() {
                Payload::Direct(memory, start)
            } else {
                Payload::Staged(memory, start)
            },
            bytes as u64,
        ))
    }

    /// Stores a range of the memory as an object, in parts if it is large.
    pub fn put(
        &self,
        bucket: &str,
        key: &str,
        memory: &Memory,
        range: impl RangeBounds<usize>,
    ) -> Result<Report, Error> {
        let (payload, bytes) = self.payload(memory, range)?;
        self.transfer(bucket, key, payload)?.upload(bytes)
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
        let (payload, room) = self.payload(memory, range)?;
        let report = self.transfer(bucket, key, payload)?.download(offset, room);
        memory.settle().and(report)
    }

    /// `progress` gets the size of each part that has been moved, and that of the whole.
    pub fn put_file(
        &self,
        bucket: &str,
        key: &str,
        file: &File,
        progress: impl Fn(u64, u64) + Sync,
    ) -> Result<Report, Error> {
        let bytes = std::io::Seek::seek(&mut &*file, std::io::SeekFrom::End(0))
            .map_err(Error::system("find the file's size"))?;
        Transfer {
            progress: &progress,
            ..self.transfer(bucket, key, Payload::File(file))?
        }
        .upload(bytes)
    }

    /// Writes the object over the start of the file.
    pub fn get_file(
        &self,
        bucket: &str,
        key: &str,
        file: &File,
        progress: impl Fn(u64, u64) + Sync,
    ) -> Result<Report, Error> {
        Transfer {
            progress: &progress,
            ..self.transfer(bucket, key, Payload::File(file))?
        }
        .download(0, u64::MAX)
    }
}

/// Without a key, a request would be one to the bucket.
fn checked<'a>(bucket: &str, key: &'a str) -> Result<&'a str, Error> {
    if bucket.is_empty() || key.is_empty() {
        Err(Error::Config("an object needs a bucket and a key".into()))
    } else {
        Ok(key)
    }
}
