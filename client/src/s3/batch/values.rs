//! What a caller says about one key of a get or a put.

use crate::s3::memory::{Piece, PieceMut, Span, SpanMut};
use crate::s3::transport::ServerLink;

/// A range of an object, and the memory that it is scattered over.
pub struct Get<'a> {
    pub(in crate::s3) key: &'a str,
    pub(super) offset: u64,
    /// Empty for any version.
    pub(super) etag: &'a str,
    pub(super) pieces: Vec<SpanMut<'a>>,
}

impl<'a> Get<'a> {
    /// Fills the pieces in order, from the object's start on and as far as the object goes.
    pub fn new(key: &'a str, pieces: impl IntoIterator<Item = PieceMut<'a>>) -> Self {
        Self {
            key,
            offset: 0,
            etag: "",
            pieces: pieces.into_iter().map(|piece| piece.0).collect(),
        }
    }

    /// Starts at this byte of the object.
    pub fn at(self, offset: u64) -> Self {
        Self { offset, ..self }
    }

    /// Fails with the status 412 unless the object has this ETag.
    pub fn of_version(self, etag: &'a str) -> Self {
        Self { etag, ..self }
    }

    /// Lends the pieces for one try over this link.
    pub(in crate::s3) fn via<'b>(&'b mut self, link: &'b ServerLink) -> Get<'b> {
        Get {
            key: self.key,
            offset: self.offset,
            etag: self.etag,
            pieces: self.pieces.iter_mut().map(|piece| piece.via(link)).collect(),
        }
    }

    pub(super) fn spans(&self) -> impl Iterator<Item = &Span<'a>> + Clone {
        self.pieces.iter().map(SpanMut::as_span)
    }
}

/// A key, and the memory that its value is gathered from.
pub struct Put<'a> {
    pub(in crate::s3) key: &'a str,
    pub(super) pieces: Vec<Span<'a>>,
}

impl<'a> Put<'a> {
    pub fn new(key: &'a str, pieces: impl IntoIterator<Item = Piece<'a>>) -> Self {
        Self {
            key,
            pieces: pieces.into_iter().map(|piece| piece.0).collect(),
        }
    }

    /// Lends the pieces for one try over this link.
    pub(in crate::s3) fn via<'b>(&'b self, link: &'b ServerLink) -> Put<'b> {
        Put {
            key: self.key,
            pieces: self.pieces.iter().map(|piece| piece.via(link)).collect(),
        }
    }
}
