//! One allocation that devices can read and write.
#![expect(unsafe_code)]

use std::alloc::{self, Layout};
use std::ptr::NonNull;

pub const PAGE_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("out of memory: could not allocate {} KiB of I/O buffers", .bytes / 1024)]
pub struct OutOfMemory {
    pub bytes: usize,
}

/// Owned, initialised, page-aligned memory.
pub struct Region {
    start: NonNull<u8>,
    bytes: usize,
    free: unsafe fn(NonNull<u8>, usize),
}

impl Region {
    /// Takes over memory from another allocator.
    ///
    /// # Safety
    /// `start` is page-aligned, points to `bytes` initialised bytes that nothing else uses, and `free` releases them.
    pub unsafe fn from_raw(start: NonNull<u8>, bytes: usize, free: unsafe fn(NonNull<u8>, usize)) -> Self {
        Self { start, bytes, free }
    }

    /// Allocates zeroed memory from the ordinary heap.
    pub fn heap(bytes: usize) -> Result<Self, OutOfMemory> {
        let layout = heap_layout(bytes).ok_or(OutOfMemory { bytes })?;
        // SAFETY: the layout's size is not zero.
        let start = unsafe { alloc::alloc_zeroed(layout) };
        Ok(Self {
            start: NonNull::new(start).ok_or(OutOfMemory { bytes })?,
            bytes,
            free: free_on_heap,
        })
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The NUMA node of the region's first page, where the kernel tells it.
    pub fn numa_node(&self) -> Option<u32> {
        /// `MPOL_F_NODE | MPOL_F_ADDR`.
        const NODE_OF_ADDRESS: libc::c_ulong = 3;
        const NO_NODE_MASK: usize = 0;
        const NODE_MASK_BITS: usize = 0;

        let mut node: libc::c_int = -1;
        // SAFETY: the call writes one `int` to a local, and only looks the address up.
        let result = unsafe {
            libc::syscall(
                libc::SYS_get_mempolicy,
                &raw mut node,
                NO_NODE_MASK,
                NODE_MASK_BITS,
                self.start.as_ptr(),
                NODE_OF_ADDRESS,
            )
        };
        if result != 0 {
            return None;
        }
        node.try_into().ok()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the constructors pair the memory with the function that frees it.
        unsafe { (self.free)(self.start, self.bytes) }
    }
}

fn heap_layout(bytes: usize) -> Option<Layout> {
    Layout::from_size_align(bytes.max(1), PAGE_BYTES).ok()
}

/// # Safety
/// [`Region::heap`] allocated these very bytes, and nothing uses them any more.
unsafe fn free_on_heap(start: NonNull<u8>, bytes: usize) {
    let layout = heap_layout(bytes).expect("the memory was allocated with this layout");
    // SAFETY: by this function's contract.
    unsafe { alloc::dealloc(start.as_ptr(), layout) }
}
