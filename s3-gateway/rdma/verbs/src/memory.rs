//! Memory that is registered with a device.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use crate::device::Device;
use crate::error::Error;
use crate::sys::{self, verbs};

/// Who may use a region, or a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Only requests that this end posts.
    Local,
    /// Also a peer's READs and WRITEs. For a region, that is whoever has its key and a connection to its domain.
    Remote,
}

impl Access {
    pub(crate) fn flags(self) -> u32 {
        match self {
            Self::Local => sys::IBV_ACCESS_LOCAL_WRITE,
            Self::Remote => sys::IBV_ACCESS_LOCAL_WRITE | sys::IBV_ACCESS_REMOTE_READ | sys::IBV_ACCESS_REMOTE_WRITE,
        }
    }

    /// Some processors reach a NIC's full rate only with relaxed ordering. Nobody here watches memory for the last byte
    /// of a transfer, so the order in which bytes land does not matter. A NIC that lacks the feature ignores the flag.
    fn region_flags(self) -> u32 {
        self.flags() | sys::IBV_ACCESS_RELAXED_ORDERING
    }
}

impl Device {
    /// Registers memory of this process. It may be a GPU's, if the kernel has a peer-memory module for that GPU.
    ///
    /// # Safety
    /// The memory stays mapped for as long as the region lives, and nothing assumes that it is unchanged by DMA.
    pub unsafe fn register(
        self: &Arc<Self>,
        start: *mut u8,
        bytes: usize,
        access: Access,
    ) -> Result<MemoryRegion, Error> {
        let domain = self.domain.as_ptr();
        let address = start.addr() as u64;
        // SAFETY: the caller vouches for the memory. Unlike `ibv_reg_mr`, this call takes optional flags.
        let raw = unsafe { (verbs().ibv_reg_mr_iova2)(domain, start.cast(), bytes, address, access.region_flags()) };
        MemoryRegion::adopt(self, raw, bytes)
    }

    /// Opens a dma-buf, such as GPU memory, to peers from `offset` on. They address that byte as `address`.
    pub fn register_dma_buf(
        self: &Arc<Self>,
        file: BorrowedFd<'_>,
        offset: u64,
        address: u64,
        bytes: usize,
    ) -> Result<MemoryRegion, Error> {
        let register = sys::load_dma_buf_verbs()?.ibv_reg_dmabuf_mr;
        let domain = self.domain.as_ptr();
        let flags = Access::Remote.region_flags().cast_signed();
        // SAFETY: the kernel keeps the buffer alive, and it is no memory that Rust has references to.
        let raw = unsafe { register(domain, offset, bytes, address, file.as_raw_fd(), flags) };
        MemoryRegion::adopt(self, raw, bytes)
    }
}

/// Once a region is dropped, no peer can touch its memory.
pub struct MemoryRegion {
    raw: NonNull<sys::ibv_mr>,
    device: Arc<Device>,
}

// SAFETY: libibverbs is thread-safe, and the region's fields never change.
unsafe impl Send for MemoryRegion {}
// SAFETY: as above.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    /// Takes what a call to register `bytes` bytes has just returned.
    fn adopt(device: &Arc<Device>, raw: *mut sys::ibv_mr, bytes: usize) -> Result<Self, Error> {
        let Some(raw) = NonNull::new(raw) else {
            let cause = io::Error::last_os_error();
            return Err(Error::Register { bytes, cause });
        };
        let device = device.clone();
        Ok(Self { raw, device })
    }

    #[inline]
    pub fn local_key(&self) -> u32 {
        // SAFETY: the region is registered until it is dropped.
        unsafe { self.raw.as_ref() }.lkey
    }

    pub fn remote_key(&self) -> u32 {
        // SAFETY: the region is registered until it is dropped.
        unsafe { self.raw.as_ref() }.rkey
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: the region is registered, and is not used again.
        let result = unsafe { (verbs().ibv_dereg_mr)(self.raw.as_ptr()) };
        // A device that has been reset or has vanished does no more DMA.
        let is_out_of_reach = matches!(result, 0 | libc::EIO) || self.device.port_attributes().is_err();
        assert!(is_out_of_reach, "memory that is still registered must not be reused");
    }
}
