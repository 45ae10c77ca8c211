//! Swapping the pages behind a mapping's addresses, while a device still knows those addresses.
#![expect(unsafe_code)]

use std::ffi::c_void;
use std::io;

use gusli_wire::SharedMemory;
use rustix::mm::{MapFlags, MremapFlags, ProtFlags, mmap_anonymous, mremap, mremap_fixed, munmap};

/// Pages that are mapped at an address that nobody else knows. Dropping them unmaps them.
pub struct ParkedPages {
    start: *mut c_void,
    bytes: usize,
}

impl ParkedPages {
    /// Private pages of zeros.
    pub fn zeroed(bytes: usize) -> io::Result<Self> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel chooses the address.
        let start = unsafe { mmap_anonymous(std::ptr::null_mut(), bytes, protection, flags) }?;
        Ok(Self { start, bytes })
    }

    /// The very pages of a client's mapping, at a second address.
    pub fn second_view_of(shm: &SharedMemory) -> io::Result<Self> {
        let bytes = shm.bytes();
        // SAFETY: with an old size of zero, the old mapping stays as it is.
        let start = unsafe { mremap(shm.start().cast(), 0, bytes, MremapFlags::MAYMOVE) }?;
        Ok(Self { start, bytes })
    }

    /// Copies a span of a mapping of the same size to the same offset in these pages.
    pub fn copy_from(&mut self, shm: &SharedMemory, offset: usize, bytes: usize) {
        assert_eq!(self.bytes, shm.bytes());
        let source = shm.span(offset, bytes);
        let target = self.start.cast::<u8>().wrapping_add(offset);
        // SAFETY: both mappings have the same size, and `span` has checked the range against that size.
        unsafe { target.copy_from_nonoverlapping(source, bytes) };
    }

    /// Moves these pages to the addresses of a mapping of the same size.
    /// That takes one step, so the addresses are never unmapped.
    pub fn replace(self, shm: &SharedMemory) -> io::Result<()> {
        assert_eq!(self.bytes, shm.bytes());
        let target = shm.start().cast();
        // SAFETY: the target is a client's mapping of this size, to which no reference ever points.
        unsafe { mremap_fixed(self.start, self.bytes, self.bytes, MremapFlags::MAYMOVE, target) }?;
        // Nothing is left at the old address to unmap.
        std::mem::forget(self);
        Ok(())
    }
}

impl Drop for ParkedPages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours alone.
        let _ = unsafe { munmap(self.start, self.bytes) };
    }
}
