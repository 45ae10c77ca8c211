//! A [`RamDisk`] whose I/O buffers cost nothing until they are used.
//!
//! The gateway asks its device for 64 MiB of buffers. Zeroing that much for each input would take most of a run's time.
#![expect(unsafe_code)]

use std::ptr::{self, NonNull};

use kantele_runtime::{Device, DeviceInfo, IoError, OutOfMemory, RamDisk, Region};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

#[derive(Clone)]
pub struct Disk(RamDisk);

impl Disk {
    pub fn blank(name: &str, bytes: usize) -> Self {
        Self(RamDisk::new(name, 4096, vec![0; bytes]))
    }
}

impl Device for Disk {
    type Channel = RamDisk;

    fn info(&self) -> &DeviceInfo {
        self.0.info()
    }

    fn channel(&self) -> Result<RamDisk, IoError> {
        self.0.channel()
    }

    fn allocate(bytes: usize) -> Result<Region, OutOfMemory> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so the mapping replaces nothing.
        let mapped = unsafe { mmap_anonymous(ptr::null_mut(), bytes, access, MapFlags::PRIVATE) };
        let start = mapped.map_err(|_| OutOfMemory { bytes })?;
        let start = NonNull::new(start.cast()).expect("no mapping is at address zero");
        // SAFETY: a new mapping is page-aligned and zeroed, nothing else uses it, and `unmap` releases it.
        Ok(unsafe { Region::from_raw(start, bytes, unmap) })
    }
}

/// # Safety
/// The arguments are those of a mapping that nothing uses any more.
unsafe fn unmap(start: NonNull<u8>, bytes: usize) {
    // SAFETY: the caller vouches for the mapping.
    unsafe { munmap(start.as_ptr().cast(), bytes) }.unwrap();
}
