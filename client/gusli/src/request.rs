//! What is asked of a device, and what comes back.

use std::time::Duration;

use smallvec::{SmallVec, smallvec};

use crate::{Buffer, Error};

/// A buffer, and the byte of the device at which it starts.
#[derive(Debug)]
pub struct Segment {
    pub offset: u64,
    pub buffer: Buffer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    Read,
    Write,
    Flush,
    Unmap { offset: u64, bytes: u64 },
}

/// Requests that are in flight together run in any order. One that has come back can be changed and submitted again.
#[derive(Debug)]
pub struct Request {
    pub(crate) operation: Operation,
    pub(crate) segments: SmallVec<[Segment; 1]>,
    /// The caller's own. It is in the completion, and is what a cancellation names.
    pub tag: u64,
    /// From the submission, so with any wait for room or for the server.
    pub timeout: Option<Duration>,
}

impl Request {
    fn new(operation: Operation, segments: SmallVec<[Segment; 1]>) -> Self {
        Self {
            operation,
            segments,
            tag: 0,
            timeout: None,
        }
    }

    #[inline]
    pub fn read(offset: u64, buffer: Buffer) -> Self {
        Self::new(Operation::Read, smallvec![Segment { offset, buffer }])
    }

    #[inline]
    pub fn write(offset: u64, buffer: Buffer) -> Self {
        Self::new(Operation::Write, smallvec![Segment { offset, buffer }])
    }

    /// Of 1 to 65,536 segments.
    pub fn read_scattered(segments: impl IntoIterator<Item = Segment>) -> Self {
        Self::new(Operation::Read, segments.into_iter().collect())
    }

    pub fn write_gathered(segments: impl IntoIterator<Item = Segment>) -> Self {
        Self::new(Operation::Write, segments.into_iter().collect())
    }

    /// Makes the writes that have completed durable. Stock Gusli has no flush.
    pub fn flush() -> Self {
        Self::new(Operation::Flush, SmallVec::new())
    }

    /// Says that bytes are no longer needed. What they read as afterwards is up to the device. Stock Gusli has no unmap.
    pub fn unmap(offset: u64, bytes: u64) -> Self {
        Self::new(Operation::Unmap { offset, bytes }, SmallVec::new())
    }

    #[must_use]
    pub fn with_tag(self, tag: u64) -> Self {
        Self { tag, ..self }
    }

    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self {
            timeout: Some(timeout),
            ..self
        }
    }

    #[inline]
    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    #[inline]
    pub fn segments_mut(&mut self) -> &mut [Segment] {
        &mut self.segments
    }

    pub fn into_segments(self) -> impl Iterator<Item = Segment> {
        self.segments.into_iter()
    }
}

#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    pub tag: u64,
    pub result: Result<(), Error>,
    /// `None` if it was cancelled or timed out while the device had it. Such a request may still run, so its
    /// buffers come back only later, from [`Device::reclaim`](crate::Device::reclaim).
    pub request: Option<Request>,
}

impl Completion {
    #[inline]
    pub fn into_result(self) -> Result<Request, Error> {
        self.result
            .map(|()| self.request.expect("only a failure withholds the request"))
    }
}
