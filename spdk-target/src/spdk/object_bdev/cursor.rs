//! Walking through the scattered memory of one read.
#![expect(unsafe_code)]

use kantele_runtime::to_usize;
use spdk_sys as sys;

/// A contiguous part of a read's memory.
pub struct Span {
    pub start: *mut u8,
    pub bytes: usize,
}

/// What is left of a read's memory. Its unsafe methods all require that the read has not been completed.
pub struct Cursor {
    vectors: *const sys::iovec,
    vectors_left: usize,
    /// The bytes of the first vector that have been taken.
    used: usize,
}

// SAFETY: the memory belongs to the read, and not to a thread.
unsafe impl Send for Cursor {}

impl Cursor {
    #[inline]
    pub fn at_start_of(read: &sys::kantele_read) -> Self {
        Self {
            vectors: read.vectors,
            vectors_left: read.vector_count.try_into().unwrap_or(0),
            used: 0,
        }
    }

    /// Takes the next span, of at most `limit` bytes. It gives `None` at the end of the memory, and for a limit of zero.
    ///
    /// # Safety
    /// The read has not been completed.
    #[inline]
    pub unsafe fn take(&mut self, limit: u64) -> Option<Span> {
        while self.vectors_left > 0 && limit > 0 {
            // SAFETY: it is one of the read's vectors.
            let vector = unsafe { *self.vectors };
            let bytes = to_usize(limit).min(vector.iov_len - self.used);
            if bytes > 0 {
                let start = vector.iov_base.cast::<u8>().wrapping_add(self.used);
                self.used += bytes;
                return Some(Span { start, bytes });
            }
            self.vectors = self.vectors.wrapping_add(1);
            self.vectors_left -= 1;
            self.used = 0;
        }
        None
    }

    /// # Safety
    /// The read has not been completed.
    pub unsafe fn skip(&mut self, mut bytes: u64) {
        // SAFETY: as the caller promises.
        while let Some(span) = unsafe { self.take(bytes) } {
            bytes -= span.bytes as u64;
        }
    }

    /// # Safety
    /// The read has not been completed.
    pub unsafe fn fill_with_zeros(&mut self, mut bytes: u64) {
        // SAFETY: as the caller promises.
        while let Some(span) = unsafe { self.take(bytes) } {
            // SAFETY: the span is memory of the read.
            unsafe { span.start.write_bytes(0, span.bytes) };
            bytes -= span.bytes as u64;
        }
    }

    /// # Safety
    /// The read has not been completed.
    pub unsafe fn fill_from(&mut self, mut source: &[u8]) {
        // SAFETY: as the caller promises.
        while let Some(span) = unsafe { self.take(source.len() as u64) } {
            // SAFETY: the span is memory of the read, and no longer than what is left of the source.
            unsafe { span.start.copy_from_nonoverlapping(source.as_ptr(), span.bytes) };
            source = &source[span.bytes..];
        }
    }
}
