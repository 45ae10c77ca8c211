//! Memory of another process, lent so that a device can read into it.
#![expect(unsafe_code)]

use std::any::Any;
use std::ops::Range;

use crate::device::Memory;

/// A span of a mapping that another process can change at any moment.
pub struct ForeignSpan {
    memory: Memory,
    _keeper: Box<dyn Any>,
}

impl ForeignSpan {
    /// # Safety
    /// For as long as `keeper` lives, the memory can be read and written without a fault that ends the process, and no
    /// Rust value lives in it.
    pub unsafe fn new(memory: Memory, keeper: impl Any) -> Self {
        Self {
            memory,
            _keeper: Box::new(keeper),
        }
    }

    pub(crate) fn memory(&self) -> Memory {
        self.memory
    }

    /// Runs a checksum over a range of the span. The result may be of any mix of the range's old and new bytes.
    ///
    /// `checksum` must read each byte as plain data, and let no index or length depend on one.
    pub fn checksum(&self, range: Range<usize>, checksum: fn(&[u8]) -> u32) -> u32 {
        assert!(range.start <= range.end && range.end <= self.memory.bytes());
        // SAFETY: the range is mapped, and this process does not write to it during the call. The other process can,
        // which changes only the number that comes out, as it would for a copy.
        checksum(unsafe { std::slice::from_raw_parts(self.memory.start().add(range.start), range.len()) })
    }

    /// Overwrites the span with zeros.
    pub fn wipe(&self) {
        // SAFETY: the span is mapped and writable, and no reference points into it.
        unsafe { self.memory.start().write_bytes(0, self.memory.bytes()) };
    }
}

/// Lends parts of one window of another process's memory.
pub trait Lender {
    /// The bytes at this range of the window, if they start at a multiple of `alignment` and may still be written.
    fn lend(&self, range: Range<usize>, alignment: usize) -> Option<ForeignSpan>;
}
