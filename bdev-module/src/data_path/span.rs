//! A part of a request that has passed every check.

use crate::shm::ClientMemory;

/// Bytes of a client's memory, and their place on the device. A span is not empty, and lies inside both.
/// It keeps the memory mapped, even after the client has unregistered the buffer.
#[derive(Clone)]
pub struct Span {
    pub memory: ClientMemory,
    /// From the start of the mapping.
    pub offset: usize,
    pub bytes: usize,
    pub device_offset: u64,
}

impl Span {
    /// Whether a device that needs its memory aligned to `alignment` can use the client's memory itself.
    #[inline]
    pub fn is_direct(&self, alignment: usize) -> bool {
        // Mappings start on a page, so the offset tells how the address is aligned.
        self.offset + self.bytes <= self.memory.direct_bytes() && self.offset & (alignment - 1) == 0
    }

    /// Whether the client has shrunk its file from under this span.
    /// The kernel fails an I/O on such memory without a signal, so this touches the last byte to raise one.
    #[cold]
    pub fn has_been_lost(&self) -> bool {
        self.memory.shm().read(self.offset + self.bytes - 1, &mut [0]);
        self.memory.is_poisoned()
    }

    /// Splits `bytes` off the front of a span that is longer than that.
    pub fn split_front(&mut self, bytes: usize) -> Self {
        debug_assert!(0 < bytes && bytes < self.bytes);
        let front = Self {
            memory: self.memory.clone(),
            offset: self.offset,
            bytes,
            device_offset: self.device_offset,
        };
        self.offset += bytes;
        self.device_offset += bytes as u64;
        self.bytes -= bytes;
        front
    }
}
