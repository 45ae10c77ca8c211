//! Memory that every bdev can use.
#![expect(unsafe_code)]

use std::ptr::{NonNull, null_mut};

use kantele_runtime::{OutOfMemory, PAGE_BYTES, Region};
use spdk_sys as sys;

use crate::spdk::thread;

const ANY_NUMA_NODE: i32 = -1;

/// Zeroed, page-aligned memory from SPDK's heap. Only a worker may call this.
pub fn allocate(bytes: usize) -> Result<Region, OutOfMemory> {
    assert!(thread::is_worker());
    // SAFETY: SPDK's environment is up, since a worker runs.
    let start = unsafe { sys::spdk_zmalloc(bytes, PAGE_BYTES, null_mut(), ANY_NUMA_NODE, sys::SPDK_MALLOC_DMA) };
    let start = NonNull::new(start.cast()).ok_or(OutOfMemory { bytes })?;
    // SAFETY: the memory is zeroed, aligned as asked, and ours alone.
    Ok(unsafe { Region::from_raw(start, bytes, free) })
}

/// # Safety
/// The memory came from `spdk_zmalloc`, and nothing uses it any more.
unsafe fn free(start: NonNull<u8>, _bytes: usize) {
    // SAFETY: as the caller promises.
    unsafe { sys::spdk_free(start.as_ptr().cast()) }
}
