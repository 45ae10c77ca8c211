//! Letting a NIC reach GPU memory.
#![expect(unsafe_code)]

use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use cudarc::driver::sys;
use cudarc::driver::sys::CUpointer_attribute::{CU_POINTER_ATTRIBUTE_IS_MANAGED, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS};
use kantele_verbs::{Access, Device, MemoryRegion};

use super::context::cuda_failed;
use super::memory::{GPU_PAGE_BYTES, GpuMemory};
use crate::s3::error::Error;
use crate::s3::limits::to_usize;

/// The first version of CUDA's driver that can export a dma-buf.
const DMA_BUF_DRIVER_VERSION: i32 = 11_070;

/// The whole pages around some GPU memory, as a file.
struct DmaBuf {
    file: OwnedFd,
    /// Where in the file the memory starts.
    offset: u64,
}

/// Opens the memory's first `bytes` to peers: as a dma-buf, or else through `nvidia_peermem`. An error has both causes.
///
/// # Safety
/// The region is dropped before the memory.
pub unsafe fn register_gpu_memory(
    memory: &GpuMemory,
    device: &Arc<Device>,
    bytes: usize,
) -> Result<MemoryRegion, Error> {
    assert!(bytes <= memory.bytes());
    prepare_for_dma(memory)?;
    let dma_buf_cause = match register_as_dma_buf(memory, device, bytes) {
        Ok(region) => return Ok(region),
        Err(cause) => cause,
    };
    let start = std::ptr::without_provenance_mut(to_usize(memory.address()));
    // SAFETY: the memory outlives the region, and Rust has no reference to it.
    let peermem_cause = match unsafe { device.register(start, bytes, Access::Remote) } {
        Ok(region) => return Ok(region),
        Err(error) => cause_of_refusal(error),
    };
    Err(Error::Gpu(format!(
        "the NIC reaches it neither as a dma-buf ({dma_buf_cause}) nor through nvidia_peermem ({peermem_cause})"
    )))
}

/// The cause of a failed registration, without the advice on the memlock limit, which does not count a GPU's memory.
fn cause_of_refusal(error: kantele_verbs::Error) -> String {
    match error {
        kantele_verbs::Error::Register { cause, .. } => cause.to_string(),
        other => other.to_string(),
    }
}

fn register_as_dma_buf(memory: &GpuMemory, device: &Arc<Device>, bytes: usize) -> Result<MemoryRegion, String> {
    let dma_buf = export(memory).map_err(|cause| cause.to_string())?;
    device
        .register_dma_buf(dma_buf.file.as_fd(), dma_buf.offset, memory.address(), bytes)
        .map_err(cause_of_refusal)
}

/// Refuses managed memory, and makes CUDA's copies visible to the NIC by the time that they return.
fn prepare_for_dma(memory: &GpuMemory) -> Result<(), Error> {
    // SAFETY: the symbol is only looked up.
    let symbol = unsafe { sys::culib().get::<unsafe extern "C" fn()>("cuPointerSetAttribute") };
    if symbol.is_err() {
        // cudarc would panic at a call that the driver lacks.
        return Ok(());
    }
    let _guard = memory.enter_context()?;

    let mut is_managed = 0u32;
    let output = (&raw mut is_managed).cast();
    // SAFETY: the attribute's value is an `unsigned int`, and the output is a local.
    let status = unsafe { sys::cuPointerGetAttribute(output, CU_POINTER_ATTRIBUTE_IS_MANAGED, memory.address()) };
    status.result().map_err(cuda_failed)?;
    if is_managed != 0 {
        let message = "it is managed memory, whose pages can move away from under the NIC";
        return Err(Error::Gpu(message.into()));
    }

    // Without SYNC_MEMOPS, CUDA may return from a copy that the NIC cannot see yet. Memory from `cuMemCreate` refuses
    // the setting. That is no error, since this client waits for its own copies in any case.
    let is_on = 1u32;
    let input = (&raw const is_on).cast();
    // SAFETY: the attribute's value is an `unsigned int`, which is only read.
    unsafe { sys::cuPointerSetAttribute(input, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, memory.address()) };
    Ok(())
}

fn driver_version() -> Result<i32, Error> {
    let mut version = 0;
    // SAFETY: the output is a local.
    let status = unsafe { sys::cuDriverGetVersion(&raw mut version) };
    status.result().map_err(cuda_failed)?;
    Ok(version)
}

fn export(memory: &GpuMemory) -> Result<DmaBuf, Error> {
    let _guard = memory.enter_context()?;
    if driver_version()? < DMA_BUF_DRIVER_VERSION {
        return Err(Error::Gpu("the CUDA driver is too old for dma-buf".into()));
    }
    let offset = memory.address() % GPU_PAGE_BYTES as u64;
    let first_page = memory.address() - offset;
    let bytes = (to_usize(offset) + memory.bytes()).next_multiple_of(GPU_PAGE_BYTES);

    let kind = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
    let mut descriptor = -1;
    let output = (&raw mut descriptor).cast();
    // SAFETY: for this kind the handle is an `int`. The driver checks the range.
    let status = unsafe { sys::cuMemGetHandleForAddressRange(output, first_page, bytes, kind, 0) };
    status.result().map_err(cuda_failed)?;
    // SAFETY: after a success the descriptor is a new one, which nothing else owns.
    let file = unsafe { OwnedFd::from_raw_fd(descriptor) };
    Ok(DmaBuf { file, offset })
}
