//! Memory that another process can change at any moment. It is only ever copied, or accessed atomically.
#![expect(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, compiler_fence};

const HUGE_PAGE_BYTES: usize = 2 << 20;

fn page_bytes() -> usize {
    // SAFETY: it only reads a constant.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) }
        .try_into()
        .expect("a page has a size")
}

pub struct SharedMemory {
    start: *mut u8,
    len: usize,
}

// SAFETY: a mapping belongs to no thread, and every access already allows for concurrent changes.
unsafe impl Send for SharedMemory {}
// SAFETY: as above.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    /// Touching a part that the file does not have, now or later, raises SIGBUS.
    pub fn map(file: BorrowedFd<'_>, len: usize) -> io::Result<Self> {
        // Large memory starts on a huge page's boundary, which registering it with a device can need.
        let slack = if len >= HUGE_PAGE_BYTES { HUGE_PAGE_BYTES } else { 0 };
        let pages = len
            .checked_next_multiple_of(page_bytes())
            .filter(|pages| pages.checked_add(slack).is_some());
        let pages = pages.ok_or(io::ErrorKind::OutOfMemory)?;
        let checked = |start| {
            if start == libc::MAP_FAILED {
                Err(io::Error::last_os_error())
            } else {
                Ok(start)
            }
        };
        let reserve = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: the first mapping is at an address of the kernel's choice, and the rest happens inside it.
        unsafe {
            let area = checked(libc::mmap(
                std::ptr::null_mut(),
                pages + slack,
                libc::PROT_NONE,
                reserve,
                -1,
                0,
            ))?;
            let before = area.addr().next_multiple_of(slack.max(1)) - area.addr();
            let start = area.byte_add(before);
            libc::munmap(area, before);
            libc::munmap(start.byte_add(pages), slack - before);
            let this = Self {
                start: start.cast(),
                len,
            };
            let (protection, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
            checked(libc::mmap(start, len, protection, flags, file.as_raw_fd(), 0)).map(|_| this)
        }
    }

    pub fn bytes(&self) -> usize {
        self.len
    }

    /// The address of a span, which must lie inside.
    #[inline]
    pub fn span(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset);
        self.start.wrapping_add(offset)
    }

    pub fn read(&self, offset: usize, target: &mut [u8]) {
        // SAFETY: the span is mapped, and no reference points into the mapping. Any mix of bytes is valid.
        unsafe {
            self.span(offset, target.len())
                .copy_to_nonoverlapping(target.as_mut_ptr(), target.len())
        };
        // The compiler must not read the source again in place of the copy that the caller has checked.
        std::hint::black_box(target);
        compiler_fence(Ordering::SeqCst);
    }

    pub fn write(&self, offset: usize, source: &[u8]) {
        // SAFETY: as in `read`.
        unsafe {
            self.span(offset, source.len())
                .copy_from_nonoverlapping(source.as_ptr(), source.len())
        };
    }

    #[inline]
    pub(crate) fn u32_at(&self, offset: usize) -> &AtomicU32 {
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
