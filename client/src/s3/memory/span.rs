//! Borrowed ranges of a [`Memory`]. They are to it what `&[u8]` and `&mut [u8]` are to a vector, but may be on a GPU,
//! and can be offered to the server. With them, the parts of a transfer share one piece of memory in safe code.
//!
//! Invariants:
//! - A span's range is inside its memory.
//! - Nothing writes to the range of a [`Span`], except the server during a download into the [`SpanMut`] that lent it.
//! - Nothing else uses the range of a [`SpanMut`]. It comes from an exclusive borrow of the memory or from a caller's
//!   promise, and is only ever split or lent.
#![expect(unsafe_code)]

use std::ops::{Bound, Range, RangeBounds};
use std::time::{Duration, Instant};

use super::backing::MemoryKind;
use super::handle::Memory;
use super::pages::Pages;
use super::registration::WindowOffer;
use crate::s3::control;
use crate::s3::error::Error;
use crate::s3::gpu::GpuMemory;
use crate::s3::transport::{PayloadRoute, ServerLink};

/// How long a server gets to let go of memory that can be left to it.
const LET_GO_TIMEOUT: Duration = Duration::from_secs(2);
const LET_GO_INTERVAL: Duration = Duration::from_millis(1);

/// What a server may do with a span, and what follows if it does not let go in time.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Loan {
    Read,
    /// The memory is left in doubt. Its owner then gives up its pages.
    WriteAndLeave,
    /// The server is waited for.
    WriteInPlace,
}

/// A range of memory that may be read.
pub struct Span<'a> {
    memory: &'a Memory,
    /// The way to the server that the span is offered to.
    link: &'a ServerLink,
    range: Range<usize>,
    loan: Loan,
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
        Ok(Self {
            memory,
            link: &memory.link,
            range,
            loan: Loan::Read,
        })
    }

    pub fn memory(&self) -> &'a Memory {
        self.memory
    }

    pub fn is_in_memory_of(&self, other: &Span<'_>) -> bool {
        std::ptr::eq(self.memory, other.memory)
    }

    /// Where in its memory the span starts.
    pub fn offset(&self) -> usize {
        self.range.start
    }

    pub fn len(&self) -> usize {
        self.range.len()
    }

    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    pub fn link(&self) -> &'a ServerLink {
        self.link
    }

    /// The same range, to be offered over another link of its client.
    pub fn via<'b>(&'b self, link: &'b ServerLink) -> Span<'b> {
        Span {
            memory: self.memory,
            link,
            range: self.range.clone(),
            loan: self.loan,
        }
    }

    /// The GPU memory that the span is in, or `None` for host memory.
    pub fn gpu(&self) -> Option<&'a GpuMemory> {
        self.memory.backing.gpu()
    }

    pub fn can_shrink(&self) -> bool {
        self.memory.backing.can_shrink()
    }

    /// Whether payloads go straight to and from the span's memory.
    pub fn is_direct(&self) -> bool {
        self.memory.obstacle(self.link).is_none()
    }

    /// Splits the first `bytes` off, and keeps the rest.
    pub fn take_front(&mut self, bytes: usize) -> Self {
        assert!(bytes <= self.len());
        let front = self.range.start..self.range.start + bytes;
        self.range.start = front.end;
        Self { range: front, ..*self }
    }

    /// The span's bytes, or `None` for GPU memory. It fails for a pool that has shrunk, whose bytes raise SIGBUS.
    pub fn on_host(&self) -> Result<Option<&[u8]>, Error> {
        if self.can_shrink() {
            self.memory.check_is_whole()?;
        }
        // SAFETY: nothing writes to a span's range. A download looks at its window only after the server's answer.
        Ok(unsafe { self.memory.backing.slice(&self.range) })
    }

    /// Copies out of the span, from `offset` in it on.
    pub fn read(&self, offset: usize, target: &mut [u8]) -> Result<(), Error> {
        assert!(offset + target.len() <= self.len());
        // SAFETY: the bytes are inside the span, to which nothing writes.
        unsafe { self.memory.backing.read(self.range.start + offset, target) }
    }

    /// The pages of the span's memory, if the server maps them and could so be the first to touch one.
    fn mapped_by_server(&self) -> Option<&'a Pages> {
        match self.link().route {
            PayloadRoute::Shm { .. } => self.memory.backing.pages(),
            PayloadRoute::Rdma(_) | PayloadRoute::Http { .. } => None,
        }
    }

    /// Makes the span's pages exist, if the server would otherwise pay for them.
    pub fn fault_in(&self) -> Result<(), Error> {
        let Some(pages) = self.mapped_by_server() else {
            return Ok(());
        };
        // SAFETY: nothing writes to the span before the server has its token.
        unsafe { pages.fault_in(&self.range) }.map_err(Error::system("allocate memory"))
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
        self.fault_in()?;
        let memory = self.memory;
        // SAFETY: the backing is this registration's, and is dropped after it. The span borrows the range.
        unsafe { memory.registration.offer(self.link, &memory.backing, &self.range) }
    }

    /// Takes back the key of an offer, so that the server begins nothing with it.
    pub fn revoke(&self, offer: &WindowOffer) {
        self.memory.registration.revoke(offer);
    }

    /// Waits until a revoked offer can do no harm, and returns whether that has come about.
    pub fn wait_until_let_go(&self, offer: &WindowOffer) -> bool {
        let Some(grant) = &offer.grant else { return true };
        if self.loan == Loan::Read && grant.is_fenced() {
            return true;
        }
        let began = Instant::now();
        while !grant.has_been_let_go() {
            let is_out_of_time = began.elapsed() > LET_GO_TIMEOUT || control::check().is_err();
            if self.loan != Loan::WriteInPlace && is_out_of_time {
                self.memory.registration.note_doubt();
                return false;
            }
            std::thread::sleep(LET_GO_INTERVAL);
        }
        true
    }
}

impl<'a> SpanMut<'a> {
    /// If the client's own memory is in doubt after a download, the caller gives up its pages.
    pub fn new(memory: &'a mut Memory, range: impl RangeBounds<usize>) -> Result<Self, Error> {
        let loan = match memory.backing.kind() {
            MemoryKind::Own(_) => Loan::WriteAndLeave,
            MemoryKind::Adopted { .. } | MemoryKind::Gpu(_) => Loan::WriteInPlace,
        };
        Ok(Self(Span {
            loan,
            ..Span::new(memory, range)?
        }))
    }

    /// # Safety
    /// Nothing else uses the range while the result lives.
    pub unsafe fn in_place(memory: &'a Memory, range: impl RangeBounds<usize>) -> Result<Self, Error> {
        let loan = Loan::WriteInPlace;
        Ok(Self(Span {
            loan,
            ..Span::new(memory, range)?
        }))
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
        self.via(self.0.link)
    }

    /// Lends the whole range, to be offered over another link of its client.
    pub fn via<'b>(&'b mut self, link: &'b ServerLink) -> SpanMut<'b> {
        SpanMut(self.0.via(link))
    }

    /// The span's bytes, or `None` if they can only be copied to: on a GPU, or in a pool that can shrink.
    pub fn on_host(&mut self) -> Option<&mut [u8]> {
        if self.0.can_shrink() {
            return None;
        }
        // SAFETY: the span has its range alone, and is borrowed exclusively.
        unsafe { self.0.memory.backing.slice_mut(&self.0.range) }
    }

    /// Has `fill` make the span's first `bytes`. Where it cannot be given those, it fills a copy.
    pub fn fill_with(&mut self, bytes: usize, fill: impl FnOnce(&mut [u8]) -> Result<(), Error>) -> Result<(), Error> {
        if let Some(on_host) = self.on_host() {
            return fill(&mut on_host[..bytes]);
        }
        let mut copy = vec![0; bytes];
        fill(&mut copy)?;
        self.write(&copy)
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
