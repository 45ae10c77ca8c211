//! Memory that another process can change at any moment.
//!
//! Invariants:
//! - The memory is only ever copied, or accessed atomically. No other Rust reference points into it.
//! - Every access goes through [`SharedMemory::span`], which asserts that it lies inside the mapping. So a caller checks
//!   an offset that the other process chose before it passes the offset here.
#![expect(unsafe_code)]

use std::ffi::c_void;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, compiler_fence};

const HUGE_PAGE_BYTES: usize = 2 << 20;

fn page_bytes() -> usize {
    // SAFETY: the call only reads a constant.
    let bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) };
    bytes.try_into().expect("a page has a size")
}

/// Turns what `mmap` has just returned into a result.
fn check_mmap(start: *mut c_void) -> io::Result<*mut c_void> {
    if start == libc::MAP_FAILED {
        return Err(io::Error::last_os_error());
    }
    Ok(start)
}

/// Reserves addresses for a mapping of `len` bytes, and returns their start.
/// Large memory starts on a huge page's boundary, which registering it with a device can need.
fn reserve_addresses(len: usize) -> io::Result<*mut c_void> {
    let slack = if len >= HUGE_PAGE_BYTES { HUGE_PAGE_BYTES } else { 0 };
    let too_large = io::ErrorKind::OutOfMemory;
    let kept = len.checked_next_multiple_of(page_bytes()).ok_or(too_large)?;
    let reserved = kept.checked_add(slack).ok_or(too_large)?;

    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: the kernel chooses the address.
    let area = check_mmap(unsafe { libc::mmap(std::ptr::null_mut(), reserved, libc::PROT_NONE, flags, -1, 0) })?;
    if slack == 0 {
        return Ok(area);
    }
    let before = area.addr().next_multiple_of(slack) - area.addr();
    let start = area.wrapping_byte_add(before);
    // SAFETY: both spans are the slack of the area that was just reserved, which nothing else knows.
    unsafe {
        libc::munmap(area, before);
        libc::munmap(start.wrapping_byte_add(kept), slack - before);
    }
    Ok(start)
}

/// A shared, writable mapping of a file. Dropping it unmaps the file.
pub struct SharedMemory {
    start: *mut u8,
    len: usize,
}

// SAFETY: a mapping belongs to no thread, and every access already allows for concurrent changes.
unsafe impl Send for SharedMemory {}
// SAFETY: as above.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    /// Maps the first `len` bytes of a file. Touching a part that the file does not have, now or later, raises SIGBUS.
    pub fn map(file: BorrowedFd<'_>, len: usize) -> io::Result<Self> {
        let start = reserve_addresses(len)?;
        // This owns the addresses from here on, so a failure below gives them back.
        let memory = Self {
            start: start.cast(),
            len,
        };
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_SHARED | libc::MAP_FIXED;
        // SAFETY: the mapping replaces only the addresses that were reserved for it.
        check_mmap(unsafe { libc::mmap(start, len, protection, flags, file.as_raw_fd(), 0) })?;
        Ok(memory)
    }

    /// The length of the mapping.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.len
    }

    /// The address at which the mapping starts.
    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.start
    }

    /// The address of a span, which must lie inside the mapping.
    #[inline]
    pub fn span(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset);
        self.start.wrapping_add(offset)
    }

    /// Copies the bytes at `offset` into `target`.
    pub fn read(&self, offset: usize, target: &mut [u8]) {
        let source = self.span(offset, target.len());
        // SAFETY: the span is mapped, and no reference points into the mapping. Any mix of bytes is valid.
        unsafe { source.copy_to_nonoverlapping(target.as_mut_ptr(), target.len()) };
        // The compiler must not read the source again in place of the copy that the caller has checked.
        std::hint::black_box(target);
        compiler_fence(Ordering::SeqCst);
    }

    /// Copies `source` to the bytes at `offset`.
    pub fn write(&self, offset: usize, source: &[u8]) {
        let target = self.span(offset, source.len());
        // SAFETY: as in `read`.
        unsafe { target.copy_from_nonoverlapping(source.as_ptr(), source.len()) };
    }

    /// The word at `offset`, which is a multiple of 4.
    #[inline]
    pub fn u32_at(&self, offset: usize) -> &AtomicU32 {
        assert!(offset.is_multiple_of(4));
        // SAFETY: it is aligned and mapped for as long as the borrow lasts, and an atomic allows for other writers.
        unsafe { AtomicU32::from_ptr(self.span(offset, 4).cast()) }
    }

    #[inline]
    pub(crate) fn u64_at(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8));
        // SAFETY: as in `u32_at`.
        unsafe { AtomicU64::from_ptr(self.span(offset, 8).cast()) }
    }

    // What value means "free" depends on the processor, so the locks go through libc.

    pub(crate) fn init_spinlock(&self, offset: usize) {
        // SAFETY: a spinlock is one aligned 32-bit word.
        unsafe { libc::pthread_spin_init(self.u32_at(offset).as_ptr().cast(), libc::PTHREAD_PROCESS_SHARED) };
    }

    #[inline]
    pub(crate) fn try_spinlock(&self, offset: usize) -> bool {
        // SAFETY: as above. Any value in the word only means "free" or "held".
        unsafe { libc::pthread_spin_trylock(self.u32_at(offset).as_ptr().cast()) == 0 }
    }

    #[inline]
    pub(crate) fn release_spinlock(&self, offset: usize) {
        // SAFETY: as above.
        unsafe { libc::pthread_spin_unlock(self.u32_at(offset).as_ptr().cast()) };
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and no borrow of it is left.
        unsafe { libc::munmap(self.start.cast(), self.len) };
    }
}
