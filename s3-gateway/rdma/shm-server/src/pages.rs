//! The kernel's calls on the pages of a client's memory. None of them changes a byte of it.
#![expect(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;

use gusli_wire::SharedMemory;
use kantele_runtime::PAGE_BYTES;

/// The longest span that [`are_all_allocated`] takes.
pub const SURVEY_BYTES_MAX: usize = 2 << 20;
/// On a fault, the kernel also maps the other pages of such a block. No processor's pages are larger.
const FAULT_AROUND_BYTES: usize = 64 << 10;

fn page_bytes() -> usize {
    // SAFETY: the call only reads a constant.
    let bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) };
    bytes.try_into().expect("a page has a size")
}

/// The start and the length of the whole pages that a span touches.
fn whole_pages(memory: &SharedMemory, span: Range<usize>) -> (*mut c_void, usize) {
    let start = span.start - span.start % page_bytes();
    let bytes = span.end - start;
    (memory.span(start, bytes).cast(), bytes)
}

/// Whether somebody has touched every page of the span, so that touching it allocates nothing.
pub fn are_all_allocated(memory: &SharedMemory, span: Range<usize>) -> bool {
    let (start, bytes) = whole_pages(memory, span);
    let mut states = [0; SURVEY_BYTES_MAX / PAGE_BYTES];
    let states = &mut states[..bytes.div_ceil(page_bytes())];
    // SAFETY: the pages are mapped, and there is a byte of output for each.
    let result = unsafe { libc::mincore(start, bytes, states.as_mut_ptr()) };
    result == 0 && states.iter().all(|state| state & 1 == 1)
}

/// Maps the span's pages for writing in one call, which is faster than a fault for each.
pub fn prepare_for_writing(memory: &SharedMemory, span: Range<usize>) {
    let (start, bytes) = whole_pages(memory, span);
    // SAFETY: the pages are mapped, and keep their contents. Before Linux 5.14 this fails, and the copy faults instead.
    unsafe { libc::madvise(start, bytes, libc::MADV_POPULATE_WRITE) };
}

/// Takes the span's pages, and those that came along with them, out of this process's resident set.
pub fn release(memory: &SharedMemory, span: Range<usize>) {
    let start = span.start.saturating_sub(FAULT_AROUND_BYTES);
    let end = memory.bytes().min(span.end + FAULT_AROUND_BYTES);
    let (start, bytes) = whole_pages(memory, start..end);
    // SAFETY: the mapping is shared, so the pages stay in their file with their contents, and come back when touched.
    unsafe { libc::madvise(start, bytes, libc::MADV_DONTNEED) };
}
