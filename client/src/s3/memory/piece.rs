//! The ranges of a [`Memory`] that values are gathered from and scattered over.
#![expect(unsafe_code)]

use std::ops::RangeBounds;

use super::handle::Memory;
use super::span::{Span, SpanMut};
use crate::s3::error::Error;

/// A range of memory that a put reads.
pub struct Piece<'a>(pub(in crate::s3) Span<'a>);

/// A range of memory that a get fills.
///
/// Its memory cannot move to new pages. So if a target stalls in the middle of a transfer to it by shared memory, the
/// call does not return before the target has let go or has ended, whatever the time-out.
pub struct PieceMut<'a>(pub(in crate::s3) SpanMut<'a>);

impl Memory {
    pub fn piece(&self, range: impl RangeBounds<usize>) -> Result<Piece<'_>, Error> {
        Span::new(self, range).map(Piece)
    }

    /// A range, from which [`PieceMut::take_front`] cuts as many pieces as are needed.
    pub fn piece_mut(&mut self, range: impl RangeBounds<usize>) -> Result<PieceMut<'_>, Error> {
        // SAFETY: the borrow is exclusive.
        unsafe { self.piece_of_pool(range) }
    }

    /// A range of a pool whose ranges the caller deals out by itself.
    ///
    /// # Safety
    /// Nothing else uses the range while the result lives.
    pub unsafe fn piece_of_pool(&self, range: impl RangeBounds<usize>) -> Result<PieceMut<'_>, Error> {
        // SAFETY: the caller's promise is the same.
        unsafe { SpanMut::in_place(self, range) }.map(PieceMut)
    }
}

impl PieceMut<'_> {
    /// Splits the first `bytes` off, and keeps the rest.
    pub fn take_front(&mut self, bytes: usize) -> Result<Self, Error> {
        if bytes > self.0.len() {
            return Err(Error::BadRange);
        }
        Ok(Self(self.0.take_front(bytes)))
    }
}
