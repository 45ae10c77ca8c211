//! Memory that is registered with a device.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use super::Device;
use super::sys::{self, verbs};
use crate::Error;

/// For a queue pair or a region.
pub(super) fn access(remote: bool) -> u32 {
    sys::IBV_ACCESS_LOCAL_WRITE
        | if remote {
            sys::IBV_ACCESS_REMOTE_READ | sys::IBV_ACCESS_REMOTE_WRITE
        } else {
            0
        }
}

/// Some processors reach a NIC's full rate only with relaxed ordering. Nobody here watches memory for the last byte
/// of a transfer, so the order in which bytes land does not matter. A NIC that lacks the feature ignores the flag.
fn region_access(remote: bool) -> u32 {
    access(remote) | sys::IBV_ACCESS_RELAXED_ORDERING
}

impl Device {
    /// With `remote`, whoever has the key and a connection to this device's domain can read and write the memory.
    /// It may be a GPU's, if the kernel has a peer-memory module for that GPU.
    ///
    /// # Safety
    /// The memory stays mapped for as long as the region lives, and nothing assumes that it is unchanged by DMA.
    pub unsafe fn register(
        self: &Arc<Self>,
        start: *mut u8,
        bytes: usize,
        remote: bool,
    ) -> Result<MemoryRegion, Error> {
        let (domain, address) = (self.domain.as_ptr(), start.addr() as u64);
        // SAFETY: the caller vouches for the memory. Unlike `ibv_reg_mr`, this call takes optional flags.
        let region = unsafe { verbs().ibv_reg_mr_iova2(domain, start.cast(), bytes, address, region_access(remote)) };
        self.registered(region, bytes)
    }

    /// Opens a dma-buf, such as GPU memory, to peers from `offset` on. They address that byte as `address`.
    pub fn register_dma_buf(
        self: &Arc<Self>,
        file: BorrowedFd<'_>,
        offset: u64,
        address: u64,
        bytes: usize,
    ) -> Result<MemoryRegion, Error> {
        let (domain, access) = (self.domain.as_ptr(), region_access(true).cast_signed());
        // SAFETY: the kernel keeps the buffer alive, and it is no memory that Rust has references to.
        let region = unsafe { verbs().ibv_reg_dmabuf_mr(domain, offset, bytes, address, file.as_raw_fd(), access) };
        self.registered(region, bytes)
    }

    fn registered(self: &Arc<Self>, region: *mut sys::ibv_mr, bytes: usize) -> Result<MemoryRegion, Error> {
        let region = NonNull::new(region).ok_or_else(|| Error::Register {
            bytes,
            cause: io::Error::last_os_error(),
        })?;
        Ok(MemoryRegion {
            region,
            device: self.clone(),
        })
    }
}

/// Once it is dropped, no peer can touch the memory.
pub struct MemoryRegion {
    region: NonNull<sys::ibv_mr>,
    device: Arc<Device>,
}

// SAFETY: libibverbs is thread-safe, and the region's fields never change.
unsafe impl Send for MemoryRegion {}
// SAFETY: as above.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    pub fn local_key(&self) -> u32 {
        // SAFETY: it is registered until dropped.
        unsafe { self.region.as_ref() }.lkey
    }

    pub fn remote_key(&self) -> u32 {
        // SAFETY: as above.
        unsafe { self.region.as_ref() }.rkey
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: it is registered, and not used again.
        let result = unsafe { verbs().ibv_dereg_mr(self.region.as_ptr()) };
        // A device that has been reset or has vanished does no more DMA.
        let is_out_of_reach = matches!(result, 0 | libc::EIO) || self.device.attributes().is_err();
        assert!(is_out_of_reach, "memory that is still registered must not be reused");
    }
}
