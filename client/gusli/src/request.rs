//! What is asked of a device, and what comes back.

use std::time::Duration;

use smallvec::{SmallVec, smallvec};

use crate::buffer::Buffer;
use crate::error::Error;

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

/// A read, a write, a flush or an unmap. It owns its buffers.
///
/// Requests that are in flight together run in any order. A request that has come back can be changed and submitted again.
#[derive(Debug)]
pub struct Request {
    pub(crate) operation: Operation,
    pub(crate) segments: SmallVec<[Segment; 1]>,
    /// The caller's own number for the request. It is in the completion, and is what a cancellation names.
    pub tag: u64,
    /// How long the request may take from its submission, with any wait for room or for the server.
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

    /// Fills `buffer` from the device's bytes at `offset`.
    #[inline]
    pub fn read(offset: u64, buffer: Buffer) -> Self {
        Self::new(Operation::Read, smallvec![Segment { offset, buffer }])
    }

    /// Writes `buffer` to the device's bytes at `offset`.
    #[inline]
    pub fn write(offset: u64, buffer: Buffer) -> Self {
        Self::new(Operation::Write, smallvec![Segment { offset, buffer }])
    }

    /// Reads 1 to 65,536 segments in one request.
    pub fn read_scattered(segments: impl IntoIterator<Item = Segment>) -> Self {
        Self::new(Operation::Read, segments.into_iter().collect())
    }

    /// Writes 1 to 65,536 segments in one request.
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

    /// Sets [`Request::tag`].
    #[must_use]
    pub fn with_tag(self, tag: u64) -> Self {
        Self { tag, ..self }
    }

    /// Sets [`Request::timeout`].
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self {
            timeout: Some(timeout),
            ..self
        }
    }

    /// The request's buffers and their places. A flush or an unmap has none.
    #[inline]
    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    /// The segments, to be changed before the request is submitted again.
    #[inline]
    pub fn segments_mut(&mut self) -> &mut [Segment] {
        &mut self.segments
    }

    /// Takes the buffers back out of the request.
    pub fn into_segments(self) -> impl Iterator<Item = Segment> {
        self.segments.into_iter()
    }
}

/// The end of a request.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The request's tag.
    pub tag: u64,
    pub result: Result<(), Error>,
    /// The request, or `None` if it was cancelled or timed out while the device had it. Such a request may still run,
    /// so its buffers come back only later, from [`Device::reclaim`](crate::Device::reclaim).
    pub request: Option<Request>,
}

impl Completion {
    /// The request if it has succeeded, and otherwise its error.
    #[inline]
    pub fn into_result(self) -> Result<Request, Error> {
        self.result?;
        Ok(self.request.expect("only a failure withholds the request"))
    }

    /// The completion of a request that no device has any more.
    #[inline]
    pub(crate) fn of(request: Request, result: Result<(), Error>) -> Self {
        Self {
            tag: request.tag,
            result,
            request: Some(request),
        }
    }
}

/// A request that was not taken, with its buffers.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Rejected {
    pub error: Error,
    pub request: Box<Request>,
}

impl Rejected {
    pub(crate) fn new(request: Request, error: Error) -> Self {
        Self {
            error,
            request: Box::new(request),
        }
    }

    /// For the calls that report every failure as a completion.
    pub(crate) fn into_completion(self) -> Completion {
        Completion::of(*self.request, Err(self.error))
    }
}

impl From<Rejected> for Error {
    fn from(rejected: Rejected) -> Self {
        rejected.error
    }
}
