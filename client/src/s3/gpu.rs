//! GPU memory through CUDA's driver, which is loaded when a GPU is first asked for. Untested on hardware.
#![expect(unsafe_code)]

use std::collections::BTreeMap;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::sync::{Arc, Mutex};

use cudarc::driver::{CudaContext, DriverError, result, sys};
use kantele_rdma::verbs::{Device, MemoryRegion};

use super::Error;

/// A dma-buf covers whole pages, of the host and of the GPU.
const PAGE_BYTES: usize = 64 << 10;
/// The first that can export a dma-buf.
const DMA_BUF_DRIVER_VERSION: i32 = 11_070;

fn failed(cause: DriverError) -> Error {
    Error::Gpu(format!("CUDA failed: {cause}"))
}

/// Without the advice on the memlock limit, which does not count a GPU's memory.
fn refusal(error: kantele_rdma::Error) -> String {
    match error {
        kantele_rdma::Error::Register { cause, .. } => cause.to_string(),
        other => other.to_string(),
    }
}

/// cudarc panics where the library is missing.
fn gpu_count() -> Result<usize, Error> {
    // SAFETY: loading NVIDIA's driver library has no preconditions.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::Gpu(
            "no GPU can be used: CUDA's driver library (libcuda.so) is not installed".into(),
        ));
    }
    Ok(CudaContext::device_count().map_err(failed)?.try_into().unwrap_or(0))
}

/// Gives the thread its own CUDA context back when dropped, which cudarc does not.
struct Restore(sys::CUcontext);

impl Restore {
    fn note() -> Result<Self, Error> {
        Ok(Self(
            result::ctx::get_current()
                .map_err(failed)?
                .unwrap_or(std::ptr::null_mut()),
        ))
    }

    fn after(context: &CudaContext) -> Result<Self, Error> {
        let this = Self::note()?;
        context.bind_to_thread().map(|()| this).map_err(failed)
    }
}

impl Drop for Restore {
    fn drop(&mut self) {
        // SAFETY: it was this thread's context a moment ago, or is null for none.
        let _ = unsafe { result::ctx::set_current(self.0) };
    }
}

/// Kept for good, since dropping one also changes the thread's context.
static CONTEXTS: Mutex<BTreeMap<usize, Arc<CudaContext>>> = Mutex::new(BTreeMap::new());

fn context(gpu: usize) -> Result<Arc<CudaContext>, Error> {
    match gpu_count()? {
        count if gpu < count => {
            let (_restore, mut contexts) = (Restore::note()?, CONTEXTS.lock().unwrap());
            let context = contexts
                .remove(&gpu)
                .map_or_else(|| CudaContext::new(gpu), Ok)
                .map_err(failed)?;
            Ok(contexts.entry(gpu).or_insert(context).clone())
        }
        count => Err(Error::Gpu(format!("there is no GPU {gpu}; this process sees {count}"))),
    }
}

/// By id.
pub fn gpu_names() -> Result<Vec<String>, Error> {
    (0..gpu_count()?)
        .map(|gpu| context(gpu)?.name().map_err(failed))
        .collect()
}

pub struct GpuMemory {
    context: Arc<CudaContext>,
    pub address: u64,
    bytes: usize,
    is_owned: bool,
}

impl GpuMemory {
    pub fn allocate(gpu: usize, bytes: usize) -> Result<Self, Error> {
        let (context, bytes) = (
            context(gpu)?,
            bytes
                .max(1)
                .checked_next_multiple_of(PAGE_BYTES)
                .ok_or(Error::BadRange)?,
        );
        let _restore = Restore::after(&context)?;
        // SAFETY: the context is current, and the memory is zeroed before anyone can read it.
        let address = unsafe { result::malloc_sync(bytes) }.map_err(failed)?;
        let this = Self {
            address,
            context,
            bytes,
            is_owned: true,
        };
        // SAFETY: it has just been allocated with this size.
        unsafe { result::memset_d8_sync(this.address, 0, bytes) }
            .and_then(|()| this.context.synchronize())
            .map_err(failed)?;
        Ok(this)
    }

    /// # Safety
    /// The span is memory of that GPU's primary context, and stays allocated for as long as the result lives.
    pub unsafe fn borrow(gpu: usize, address: u64, bytes: usize) -> Result<Self, Error> {
        Ok(Self {
            context: context(gpu)?,
            address,
            bytes,
            is_owned: false,
        })
    }

    /// Opens the first `bytes` to peers: as a dma-buf, or else through `nvidia_peermem`. An error has both causes.
    ///
    /// # Safety
    /// The region is dropped before this memory.
    pub unsafe fn register(&self, device: &Arc<Device>, bytes: usize) -> Result<MemoryRegion, Error> {
        self.prepare_for_dma()?;
        let as_dma_buf = self
            .export()
            .map_err(|cause| cause.to_string())
            .and_then(|(file, offset)| {
                device
                    .register_dma_buf(file.as_fd(), offset, self.address, bytes)
                    .map_err(refusal)
            });
        as_dma_buf.or_else(|dma_buf_cause| {
            let start = std::ptr::without_provenance_mut(kantele_rdma::to_usize(self.address));
            // SAFETY: the memory outlives the region, and Rust has no reference to it.
            unsafe { device.register(start, bytes, true) }.map_err(refusal).map_err(|peermem_cause| {
                Error::Gpu(format!(
                    "the NIC reaches it neither as a dma-buf ({dma_buf_cause}) nor through nvidia_peermem ({peermem_cause})"
                ))
            })
        })
    }

    fn prepare_for_dma(&self) -> Result<(), Error> {
        use sys::CUpointer_attribute::{CU_POINTER_ATTRIBUTE_IS_MANAGED, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS};

        // SAFETY: the symbol is only looked up. cudarc would panic if the calls for pointers were missing.
        if unsafe { sys::culib().get::<unsafe extern "C" fn()>("cuPointerSetAttribute") }.is_err() {
            return Ok(());
        }
        let _restore = Restore::after(&self.context)?;
        let mut is_managed = 0u32;
        // SAFETY: the attribute's value is an `unsigned int`, and the output is a local.
        unsafe {
            sys::cuPointerGetAttribute(
                (&raw mut is_managed).cast(),
                CU_POINTER_ATTRIBUTE_IS_MANAGED,
                self.address,
            )
        }
        .result()
        .map_err(failed)?;
        if is_managed != 0 {
            return Err(Error::Gpu(
                "it is managed memory, whose pages can move away from under the NIC".into(),
            ));
        }
        // Otherwise CUDA may return from a copy that the NIC cannot see yet. Memory from `cuMemCreate` refuses the
        // setting; this client waits for its own copies in any case.
        let is_on = 1u32;
        // SAFETY: the attribute's value is an `unsigned int`, which is only read.
        unsafe {
            sys::cuPointerSetAttribute(
                (&raw const is_on).cast(),
                CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
                self.address,
            )
        };
        Ok(())
    }

    /// The pages around the memory as a dma-buf, and the memory's offset in that.
    fn export(&self) -> Result<(OwnedFd, u64), Error> {
        let (before, mut version, mut file) = (
            usize::try_from(self.address).map_err(|_| Error::BadRange)? % PAGE_BYTES,
            0,
            -1,
        );
        let (start, bytes) = (
            self.address - before as u64,
            (before + self.bytes).next_multiple_of(PAGE_BYTES),
        );
        let _restore = Restore::after(&self.context)?;
        // SAFETY: the output is a local.
        unsafe { sys::cuDriverGetVersion(&raw mut version) }
            .result()
            .map_err(failed)?;
        if version < DMA_BUF_DRIVER_VERSION {
            return Err(Error::Gpu("the CUDA driver is too old for dma-buf".into()));
        }
        let kind = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        // SAFETY: for this kind the handle is an `int`, and on success a new descriptor. The driver checks the range.
        unsafe {
            sys::cuMemGetHandleForAddressRange((&raw mut file).cast(), start, bytes, kind, 0)
                .result()
                .map_err(failed)?;
            Ok((OwnedFd::from_raw_fd(file), before as u64))
        }
    }

    fn enter(&self, offset: usize, bytes: usize) -> Result<(u64, Restore), Error> {
        offset
            .checked_add(bytes)
            .filter(|end| *end <= self.bytes)
            .ok_or(Error::BadRange)?;
        Ok((self.address + offset as u64, Restore::after(&self.context)?))
    }

    pub fn read(&self, offset: usize, target: &mut [u8]) -> Result<(), Error> {
        let (source, _restore) = self.enter(offset, target.len())?;
        // SAFETY: the span is inside the memory, and the call returns when the copy is done.
        unsafe { result::memcpy_dtoh_sync(target, source) }.map_err(failed)
    }

    pub fn write(&self, offset: usize, source: &[u8]) -> Result<(), Error> {
        let (target, _restore) = self.enter(offset, source.len())?;
        // SAFETY: as in `read`. From memory that is not pinned, the call can return before the GPU has the bytes.
        unsafe {
            result::memcpy_htod_sync(target, source).and_then(|()| result::stream::synchronize(result::stream::null()))
        }
        .map_err(failed)
    }

    /// Lets the GPU copy straight to and from host memory. Where that is refused, copies are only slower.
    ///
    /// # Safety
    /// The memory stays mapped until the result has been dropped.
    pub unsafe fn pin(&self, start: *mut u8, bytes: usize) -> Option<Pinned> {
        let _restore = Restore::after(&self.context).ok()?;
        // SAFETY: the caller vouches for the memory.
        unsafe { sys::cuMemHostRegister_v2(start.cast(), bytes, sys::CU_MEMHOSTREGISTER_PORTABLE) }
            .result()
            .ok()?;
        Some(Pinned(self.context.clone(), start.expose_provenance()))
    }
}

impl Drop for GpuMemory {
    fn drop(&mut self) {
        if self.is_owned
            && let Ok(_restore) = Restore::after(&self.context)
        {
            // SAFETY: it came from `malloc_sync`, and is not used again.
            let _ = unsafe { result::free_sync(self.address) };
        }
    }
}

pub struct Pinned(Arc<CudaContext>, usize);

impl Drop for Pinned {
    fn drop(&mut self) {
        if let Ok(_restore) = Restore::after(&self.0) {
            // SAFETY: this very address was registered.
            unsafe { sys::cuMemHostUnregister(std::ptr::with_exposed_provenance_mut(self.1)) };
        }
    }
}
