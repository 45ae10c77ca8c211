//! Memory of a GPU, and copies between it and the host.
//!
//! Invariants:
//! - `address..address + bytes` is memory of `context`, and stays allocated for as long as the value lives.
//! - Every copy is checked to lie inside that span, and has finished when its call returns.
#![expect(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::{CudaContext, result, sys};

use super::context::{ContextGuard, cuda_failed, primary_context};
use crate::s3::error::Error;

/// A dma-buf covers whole pages, of the host and of the GPU. So allocations are made in these units.
pub const GPU_PAGE_BYTES: usize = 64 << 10;

pub struct GpuMemory {
    context: Arc<CudaContext>,
    address: u64,
    bytes: usize,
    /// Whether the client has allocated the memory, and so must free it.
    is_owned: bool,
}

impl GpuMemory {
    /// Allocates zeroed memory of at least `bytes`.
    pub fn allocate(gpu: usize, bytes: usize) -> Result<Self, Error> {
        let context = primary_context(gpu)?;
        let whole_pages = bytes.max(1).checked_next_multiple_of(GPU_PAGE_BYTES);
        let bytes = whole_pages.ok_or(Error::BadRange)?;
        let _guard = ContextGuard::enter(&context)?;
        // SAFETY: the context is current, and the memory is zeroed before anyone can read it.
        let address = unsafe { result::malloc_sync(bytes) }.map_err(cuda_failed)?;
        // From here on, a failure frees the memory.
        let memory = Self {
            context,
            address,
            bytes,
            is_owned: true,
        };
        // SAFETY: the memory has just been allocated with this size.
        unsafe { result::memset_d8_sync(address, 0, bytes) }.map_err(cuda_failed)?;
        memory.context.synchronize().map_err(cuda_failed)?;
        Ok(memory)
    }

    /// Takes memory that stays the caller's.
    ///
    /// # Safety
    /// The span is memory of that GPU's primary context, and stays allocated for as long as the result lives.
    pub unsafe fn adopt(gpu: usize, address: u64, bytes: usize) -> Result<Self, Error> {
        Ok(Self {
            context: primary_context(gpu)?,
            address,
            bytes,
            is_owned: false,
        })
    }

    /// The device pointer of the memory's first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Makes the memory's context the thread's, until the guard is dropped.
    pub(super) fn enter_context(&self) -> Result<ContextGuard, Error> {
        ContextGuard::enter(&self.context)
    }

    /// The device pointer of a span, which must be inside the memory.
    fn address_of(&self, offset: usize, bytes: usize) -> Result<u64, Error> {
        match offset.checked_add(bytes) {
            Some(end) if end <= self.bytes => Ok(self.address + offset as u64),
            _ => Err(Error::BadRange),
        }
    }

    /// Copies from the GPU to the host.
    pub fn read(&self, offset: usize, target: &mut [u8]) -> Result<(), Error> {
        let source = self.address_of(offset, target.len())?;
        let _guard = self.enter_context()?;
        // SAFETY: the span is inside the memory, and the call returns when the copy is done.
        unsafe { result::memcpy_dtoh_sync(target, source) }.map_err(cuda_failed)
    }

    /// Copies from the host to the GPU.
    pub fn write(&self, offset: usize, source: &[u8]) -> Result<(), Error> {
        let target = self.address_of(offset, source.len())?;
        let _guard = self.enter_context()?;
        // SAFETY: the span is inside the memory, and the call returns when it has read the source.
        unsafe { result::memcpy_htod_sync(target, source) }.map_err(cuda_failed)?;
        // From memory that is not pinned, the copy's call can return before the GPU has the bytes.
        self.synchronize()
    }

    /// Waits for the work on the default stream.
    pub fn synchronize(&self) -> Result<(), Error> {
        let _guard = self.enter_context()?;
        // SAFETY: the null stream always exists.
        unsafe { result::stream::synchronize(result::stream::null()) }.map_err(cuda_failed)
    }

    /// Lets the GPU copy straight to and from a span of host memory. Where that is refused, copies are only slower.
    ///
    /// # Safety
    /// The host memory stays mapped until the result has been dropped.
    pub unsafe fn pin_host_memory(&self, start: *mut u8, bytes: usize) -> Option<HostPin> {
        let _guard = self.enter_context().ok()?;
        // SAFETY: the caller vouches for the memory.
        let status = unsafe { sys::cuMemHostRegister_v2(start.cast(), bytes, sys::CU_MEMHOSTREGISTER_PORTABLE) };
        status.result().ok()?;
        Some(HostPin {
            context: self.context.clone(),
            start: start.expose_provenance(),
        })
    }
}

impl Drop for GpuMemory {
    fn drop(&mut self) {
        if self.is_owned
            && let Ok(_guard) = self.enter_context()
        {
            // SAFETY: the address came from `malloc_sync`, and is not used again.
            let _ = unsafe { result::free_sync(self.address) };
        }
    }
}

/// Keeps host memory pinned for CUDA until it is dropped.
pub struct HostPin {
    context: Arc<CudaContext>,
    /// The address of the host memory, with exposed provenance.
    start: usize,
}

impl Drop for HostPin {
    fn drop(&mut self) {
        if let Ok(_guard) = ContextGuard::enter(&self.context) {
            // SAFETY: this very address was registered.
            unsafe { sys::cuMemHostUnregister(std::ptr::with_exposed_provenance_mut(self.start)) };
        }
    }
}
