//! Making the client pay for the pages of its shared memory.
//!
//! A page of shared memory is allocated by the process that first touches it: that process waits for the page to be
//! zeroed, and its cgroup is charged. So the client touches the pages of a window before it names the window to the
//! target. It does so window by window, since most of a large allocation may never be used.
//!
//! Invariants:
//! - Every range in `faulted_in` is of whole pages that the memory touches, and those pages exist, unless their file's
//!   owner has removed them. The target's budget covers that case.
//! - Faulting a page in never changes its bytes.
#![expect(unsafe_code)]

use std::io;
use std::ops::Range;
use std::sync::Mutex;

use rangemap::RangeSet;
use rustix::io::Errno;
use rustix::mm::{Advice, madvise};
use rustix::param::page_size;

/// The pages of some host memory.
pub struct Pages {
    /// The address of the memory's first byte, with exposed provenance.
    start: usize,
    bytes: usize,
    /// The addresses of the pages that [`Self::fault_in`] has touched. The caller may have touched others.
    faulted_in: Mutex<RangeSet<usize>>,
}

impl Pages {
    /// # Safety
    /// The span stays mapped for as long as the result is used.
    pub unsafe fn new(start: *mut u8, bytes: usize) -> Self {
        Self {
            start: start.expose_provenance(),
            bytes,
            faulted_in: Mutex::default(),
        }
    }

    /// The addresses of the first run of the range's pages that have not been faulted in.
    fn first_gap(&self, range: &Range<usize>) -> Option<Range<usize>> {
        assert!(range.start <= range.end && range.end <= self.bytes);
        if range.is_empty() {
            return None;
        }
        let first_byte = self.start + range.start;
        let pages = first_byte - first_byte % page_size()..(self.start + range.end).next_multiple_of(page_size());
        self.faulted_in.lock().unwrap().gaps(&pages).next()
    }

    /// How many bytes at the start of the range have been faulted in.
    pub fn faulted_in_bytes(&self, range: &Range<usize>) -> usize {
        match self.first_gap(range) {
            Some(gap) => gap.start.saturating_sub(self.start + range.start),
            None => range.len(),
        }
    }

    /// Makes sure that the range's pages exist. For a range that has been used before, it makes no system call.
    ///
    /// # Safety
    /// Nothing writes to the range meanwhile.
    pub unsafe fn fault_in(&self, range: &Range<usize>) -> io::Result<()> {
        // The lock is not held while pages are zeroed, so the parts of a transfer fault theirs in side by side.
        while let Some(gap) = self.first_gap(range) {
            let start = std::ptr::with_exposed_provenance_mut::<u8>(gap.start);
            // SAFETY: the pages are inside the mapping, and this advice changes none of their bytes.
            match unsafe { madvise(start.cast(), gap.len(), Advice::LinuxPopulateWrite) } {
                Ok(()) => {}
                // Linux has had that advice since 5.14. Reading a page of a memfd allocates it too.
                Err(Errno::INVAL) => {
                    for page in gap.clone().step_by(page_size()) {
                        let byte = std::ptr::with_exposed_provenance::<u8>(page.max(self.start + range.start));
                        // SAFETY: the byte is inside the range, to which nothing writes.
                        unsafe { byte.read_volatile() };
                    }
                }
                Err(error) => return Err(error.into()),
            }
            self.faulted_in.lock().unwrap().insert(gap);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use kantele_shm::SealedMemory;

    use super::*;

    fn fault_in(memory: &Pages, range: Range<usize>) {
        // SAFETY: the test has one thread.
        unsafe { memory.fault_in(&range) }.unwrap();
    }

    #[test]
    fn a_window_that_has_been_used_leaves_nothing_to_fault_in() {
        let page = page_size();
        let sealed = SealedMemory::new(10 * page + 1).unwrap();
        // SAFETY: the mapping is dropped last.
        let memory = unsafe { Pages::new(sealed.start(), 10 * page + 1) };
        let whole = 0..10 * page + 1;
        assert_eq!(memory.faulted_in_bytes(&whole), 0);

        fault_in(&memory, page + 1..2 * page + 1);
        assert_eq!(memory.first_gap(&(page..3 * page)), None);
        assert_eq!(memory.faulted_in_bytes(&(page + 7..9 * page)), 2 * page - 7);
        assert_eq!(memory.first_gap(&whole), Some(memory.start..memory.start + page));

        fault_in(&memory, whole.clone());
        assert_eq!(memory.first_gap(&whole), None);
        assert_eq!(memory.faulted_in_bytes(&whole), whole.len());
    }
}
