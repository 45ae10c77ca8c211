//! A content that a multipart upload has joined from its parts.

use std::ops::Range;

use super::Content;
use super::shape::{Shape, SharedFlag};
use crate::format::{BlobFields, Fingerprint, Fingerprinter, Record};
use crate::memory::allocated_bytes;
use crate::slice::Work;

/// The blobs that a multipart upload has joined. Its totals are kept, so that no commit has to visit all its pieces.
pub struct Joined {
    pub pieces: Pieces,
    pub fingerprint: Fingerprint,
    /// The size of the records that hold the pieces in a checkpoint.
    pub piece_record_bytes: u64,
    /// The RAM that the pieces and the list of them take.
    pub piece_memory_bytes: u64,
}

/// One part of a joined content.
pub struct Piece {
    /// The offset in the joined content at which this piece ends.
    pub end: u64,
    pub content: Content,
}

impl Piece {
    pub fn range(&self) -> Range<u64> {
        self.end - self.content.bytes()..self.end
    }

    /// Drops the piece, and returns the most work that this can have been.
    fn free(self) -> Work {
        let extents = BlobFields::extents(&self.content).len();
        Work::EXTENT.times(1 + extents)
    }
}

/// The pieces of a joined content, in order. Many of them are freed in slices.
#[derive(Default)]
pub struct Pieces(pub Vec<Piece>);

impl Pieces {
    pub fn bytes(&self) -> u64 {
        self.0.last().map_or(0, |last| last.end)
    }
}

impl Drop for Pieces {
    fn drop(&mut self) {
        if Work::EXTENT.times(self.0.len()).is_too_much_at_once() {
            let space = self.0[0].content.0.space().clone();
            let pieces = std::mem::take(&mut self.0);
            space.litter.leave(pieces.into_iter().map(Piece::free));
        }
    }
}

/// Makes a joined content piece by piece, so that its caller can yield in between.
#[derive(Default)]
pub struct Joiner {
    pieces: Pieces,
    fingerprinter: Fingerprinter,
    piece_record_bytes: u64,
    piece_memory_bytes: u64,
}

impl Joiner {
    pub fn with_capacity(pieces: usize) -> Self {
        Self {
            pieces: Pieces(Vec::with_capacity(pieces)),
            ..Self::default()
        }
    }

    /// Appends a content that is not joined itself.
    pub fn push(&mut self, content: Content) {
        assert!(!content.is_joined());
        self.fingerprinter.add(&content);
        self.piece_record_bytes += Record::piece_bytes(&content);
        self.piece_memory_bytes += content.memory_bytes();
        let end = self.pieces.bytes() + content.bytes();
        self.pieces.0.push(Piece { end, content });
    }

    pub fn finish(mut self) -> Content {
        self.pieces.0.shrink_to_fit();
        let list_bytes = allocated_bytes(size_of_val(&self.pieces.0[..]));
        let joined = Joined {
            pieces: self.pieces,
            fingerprint: self.fingerprinter.finish(),
            piece_record_bytes: self.piece_record_bytes,
            piece_memory_bytes: self.piece_memory_bytes + list_bytes,
        };
        Content::of(Shape::Joined(Box::new(joined), SharedFlag::default()))
    }
}
