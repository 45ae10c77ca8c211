//! The memory that a caller reads into and writes from.
//!
//! Invariants:
//! - A buffer lies inside its region, and keeps that region mapped.
//! - No two buffers that are dereferenced overlap.
//! - A device touches a buffer's bytes only while a request owns the buffer.
#![expect(unsafe_code)]

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use crate::error::Error;
use crate::region::{Backing, Region};

/// Sole owner of some shared memory. It starts out zeroed, and is registered with a server when first used there.
///
/// Allocating is slow, and a server maps a limited number of allocations: make a few large ones, and split them.
pub struct Buffer {
    pub(crate) region: Arc<Region>,
    pub(crate) start: *mut u8,
    len: usize,
}

// SAFETY: it owns its bytes as a `Box<[u8]>` does.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// Allocates memory that works with every device.
    /// [`Device::allocate`](crate::Device::allocate) gives the memory that suits one device best.
    pub fn new(bytes: usize) -> Result<Self, Error> {
        Self::allocate(bytes, Backing::Named)
    }

    pub(crate) fn allocate(bytes: usize, backing: Backing) -> Result<Self, Error> {
        let region = Region::new(bytes, backing)?;
        Ok(Self {
            start: region.shm.span(0, bytes),
            region,
            len: bytes,
        })
    }

    /// A buffer over a part of a region that someone else manages.
    ///
    /// # Safety
    /// The result is not dereferenced while anything else uses those bytes.
    pub(crate) unsafe fn borrow(region: Arc<Region>, offset: usize, len: usize) -> Self {
        Self {
            start: region.shm.span(offset, len),
            region,
            len,
        }
    }

    /// The buffer's size in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Keeps the first `at` bytes, and returns the rest.
    ///
    /// # Panics
    /// If the buffer is shorter than `at`.
    #[must_use]
    pub fn split_off(&mut self, at: usize) -> Self {
        let len = self.len.checked_sub(at).expect("the buffer is shorter than that");
        self.len = at;
        Self {
            region: self.region.clone(),
            start: self.start.wrapping_add(at),
            len,
        }
    }

    /// Splits the buffer into buffers of `bytes` each. The last may be shorter.
    ///
    /// # Panics
    /// If `bytes` is zero.
    pub fn into_chunks(mut self, bytes: usize) -> impl Iterator<Item = Self> {
        let chunks = self.len.div_ceil(bytes);
        (0..chunks).map(move |_| {
            let rest = self.split_off(bytes.min(self.len));
            std::mem::replace(&mut self, rest)
        })
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the region keeps the bytes mapped, and a device touches them only while a request owns this buffer.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and no other buffer overlaps this one.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Buffer({} bytes)", self.len)
    }
}
