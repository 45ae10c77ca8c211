//! Where a download's bytes come from.

use std::ops::Range;

use kantele_runtime::{Buffer, Lender};

use crate::error::Error;

/// Reads an object's bytes into buffers of the worker's pool.
pub trait ChunkSource {
    type Error: From<Error>;

    /// The next buffer, and the span of it that is to be sent. The future is safe to drop, and to ask for again.
    fn next(&mut self) -> impl Future<Output = Result<Option<(Buffer, Range<usize>)>, Self::Error>>;

    /// Lets the drives read straight into the window. [`Self::next`] then gives only the bytes that they have not.
    fn read_into(&mut self, window: Box<dyn Lender>);

    /// Where in the window the span that [`Self::next`] gave last ends.
    fn position(&self) -> u64;

    /// Sets how many buffers the drives may be filling at once.
    fn set_depth(&mut self, reads: usize);

    /// Forgets what was read ahead, because the client is not taking it.
    fn release_buffers(&mut self);
}
