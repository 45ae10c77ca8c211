//! Borrowed ranges of a [`Memory`]. They are to it what `&[u8]` and `&mut [u8]` are to a vector, but may be on a GPU,
//! and can be offered to the server. With them, the parts of a transfer share one piece of memory in safe code.
//!
//! Invariants:
//! - A span's range is inside its memory.
//! - Nothing writes to the range of a [`Span`], except the server during a download into the [`SpanMut`] that lent it.
//! - Nothing else uses the range of a [`SpanMut`]. It comes from an exclusive borrow of the memory, and is only ever
//!   split or lent.
#![expect(unsafe_code)]

use std::ops::{Bound, Range, RangeBounds};

use super::backing::MemoryKind;
use super::handle::Memory;
use super::own::OwnMemory;
use super::registration::{KeyGeneration, WindowOffer};
use crate::s3::error::Error;
use crate::s3::gpu::GpuMemory;
use crate::s3::transport::{PayloadRoute, ServerLink};

/// A range of memory that may be read.
pub struct Span<'a> {
    memory: &'a Memory,
    range: Range<usize>,
}

/// A range of memory that its holder has alone.
pub struct SpanMut<'a>(Span<'a>);

/// The offsets that a caller's range means, in memory of `bytes`.
fn resolve(range: impl RangeBounds<usize>, bytes: usize) -> Result<Range<usize>, Error> {
    let start = match range.start_bound() {
        Bound::Included(&first) => first,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => bytes,
    };
    if start <= end && end <= bytes {
        Ok(start..end)
    } else {
        Err(Error::BadRange)
    }
}

impl<'a> Span<'a> {
    pub fn new(memory: &'a Memory, range: impl RangeBounds<usize>) -> Result<Self, Error> {
        let range = resolve(range, memory.len())?;
        Ok(Self { memory, range })
    }

    pub fn len(&self) -> usize {
        self.range.len()
    }

    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// The link of the client whose memory this is.
    pub fn link(&self) -> &'a ServerLink {
        &self.memory.link
    }

    /// The GPU memory that the span is in, or `None` for host memory.
    pub fn gpu(&self) -> Option<&'a GpuMemory> {
        self.memory.backing.gpu()
    }

    /// Whether payloads go straight to and from the span's memory.
    pub fn is_direct(&self) -> bool {
        self.memory.is_direct()
    }

    /// Splits the first `bytes` off, and keeps the rest.
    pub fn take_front(&mut self, bytes: usize) -> Self {
        assert!(bytes <= self.len());
        let front = self.range.start..self.range.start + bytes;
        self.range.start = front.end;
        Self {
            memory: self.memory,
            range: front,
        }
    }

    /// The span's bytes, or `None` for GPU memory.
    pub fn on_host(&self) -> Option<&[u8]> {
        // SAFETY: nothing writes to a span's range. A download looks at its window only after the server's answer.
        unsafe { self.memory.backing.slice(&self.range) }
    }

    /// Copies out of the span, from `offset` in it on.
    pub fn read(&self, offset: usize, target: &mut [u8]) -> Result<(), Error> {
        assert!(offset + target.len() <= self.len());
        // SAFETY: the bytes are inside the span, to which nothing writes.
        unsafe { self.memory.backing.read(self.range.start + offset, target) }
    }

    /// The span's memory, if the server maps it and could so be the first to touch a page.
    fn mapped_by_server(&self) -> Option<&'a OwnMemory> {
        match (&self.link().route, self.memory.backing.kind()) {
            (PayloadRoute::Shm { .. }, MemoryKind::Own(memory)) => Some(memory),
            _ => None,
        }
    }

    /// How many bytes at the span's start can be offered without faulting pages in.
    pub fn ready_bytes(&self) -> usize {
        match self.mapped_by_server() {
            Some(memory) => memory.faulted_in_bytes(&self.range),
            None => self.len(),
        }
    }

    /// Opens the span, which is not empty, to the server.
    ///
    /// The token is for one request, which must have been answered or [revoked](Self::revoke) before the span's borrow
    /// ends. It may go into a download only if a [`SpanMut`] has lent the span.
    pub fn offer(&self) -> Result<WindowOffer, Error> {
        if let Some(shared) = self.mapped_by_server() {
            // SAFETY: nothing writes to the span before the server has its token.
            unsafe { shared.fault_in(&self.range) }.map_err(Error::system("allocate memory"))?;
        }
        let memory = self.memory;
        // SAFETY: the backing is this registration's, and is dropped after it. The span borrows the range.
        unsafe { memory.registration.offer(&memory.link, &memory.backing, &self.range) }
    }

    /// Takes back the key of an offer, so that the server cannot use it later.
    pub fn revoke(&self, offered: KeyGeneration) {
        self.memory.registration.revoke(offered);
    }
}

impl<'a> SpanMut<'a> {
    pub fn new(memory: &'a mut Memory, range: impl RangeBounds<usize>) -> Result<Self, Error> {
        Ok(Self(Span::new(memory, range)?))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Lends the range for reading, and for offers to the server.
    pub fn as_span(&self) -> &Span<'a> {
        &self.0
    }

    /// Splits the first `bytes` off, and keeps the rest.
    pub fn take_front(&mut self, bytes: usize) -> Self {
        Self(self.0.take_front(bytes))
    }

    /// Lends the whole range, so that the loan can be split while this span stays whole.
    pub fn reborrow(&mut self) -> SpanMut<'_> {
        SpanMut(Span {
            memory: self.0.memory,
            range: self.0.range.clone(),
        })
    }

    /// The span's bytes, or `None` for GPU memory.
    pub fn on_host(&mut self) -> Option<&mut [u8]> {
        // SAFETY: the span has its range alone, and is borrowed exclusively.
        unsafe { self.0.memory.backing.slice_mut(&self.0.range) }
    }

    /// Copies over the start of the span.
    pub fn write(&mut self, source: &[u8]) -> Result<(), Error> {
        assert!(source.len() <= self.len());
        // SAFETY: the bytes are inside the span, which has its range alone, and is borrowed exclusively.
        unsafe { self.0.memory.backing.write(self.0.range.start, source) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_must_be_inside_its_memory() {
        assert_eq!(resolve(.., 10).unwrap(), 0..10);
        assert_eq!(resolve(2..=9, 10).unwrap(), 2..10);
        assert_eq!(resolve(10.., 10).unwrap(), 10..10);
        assert_eq!(resolve((Bound::Excluded(2), Bound::Excluded(5)), 10).unwrap(), 3..5);
        assert!(matches!(resolve(11.., 10), Err(Error::BadRange)));
        assert!(matches!(resolve(..=10, 10), Err(Error::BadRange)));
        assert!(matches!(resolve(..=usize::MAX, 10), Err(Error::BadRange)));
    }
}
