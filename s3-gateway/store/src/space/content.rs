//! Stored bytes. Whoever holds a [`Content`] pins its extents, and the last holder frees them.
//!
//! Invariants:
//! - A content never changes.
//! - It is one blob, or is joined from pieces that are one blob each. Joins do not nest.
//! - Finding a byte, a part or a total never visits all pieces, so a read costs what its range does.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::allocation::Allocation;
use super::allocator::Space;
use crate::format::{BLOCK_BYTES, BlobFields, Extent, Fingerprint, Fingerprinter, PlainBlob, Record, blob, narrow};
use crate::memory::{allocated_bytes, heap_bytes};
use crate::slice::Work;

/// What one upload wrote.
pub struct Blob {
    pub bytes: u64,
    pub allocation: Allocation,
    /// The checksum of each table block if there are any, and else that of each chunk.
    pub checksums: SmallVec<[u32; 4]>,
}

/// Bytes of a content that follow each other on a device.
pub struct Location {
    /// The device's index in [`Store::devices`](crate::Store::devices).
    pub device: usize,
    /// The offset of the first byte on that device.
    pub offset: u64,
    pub bytes: u64,
}

enum Shape {
    Blob(Blob),
    Joined(Joined),
}

/// The blobs that a multipart upload has joined. Its totals are kept, so that no commit has to visit all its pieces.
struct Joined {
    pieces: Pieces,
    fingerprint: Fingerprint,
    /// The size of the records that hold the pieces in a checkpoint.
    piece_record_bytes: u64,
    /// The RAM that the pieces and the list of them take.
    piece_memory_bytes: u64,
}

/// One part of a joined content.
struct Piece {
    /// The offset in the joined content at which this piece ends.
    end: u64,
    content: Content,
}

impl Piece {
    fn range(&self) -> Range<u64> {
        self.end - self.content.bytes()..self.end
    }

    /// Drops the piece, and returns the most work that this can have been.
    fn free(self) -> Work {
        let extents = self.content.blob().allocation.extents().len();
        Work::EXTENT.times(1 + extents)
    }
}

/// The pieces of a joined content, in order. Many of them are freed in slices.
#[derive(Default)]
struct Pieces(Vec<Piece>);

impl Pieces {
    fn bytes(&self) -> u64 {
        self.0.last().map_or(0, |last| last.end)
    }
}

impl Drop for Pieces {
    fn drop(&mut self) {
        if Work::EXTENT.times(self.0.len()).is_too_much_at_once() {
            let space = self.0[0].content.blob().allocation.space().clone();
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
        Content(triomphe::Arc::new(Shape::Joined(joined)))
    }
}

/// One version of an object's or a part's bytes. It stays readable for as long as it is held.
#[derive(Clone)]
pub struct Content(triomphe::Arc<Shape>);

impl From<Blob> for Content {
    fn from(mut blob: Blob) -> Self {
        // A blob takes the same RAM whether it was written or loaded, so the index has the same size after a restart.
        blob.allocation.shrink_to_fit();
        blob.checksums.shrink_to_fit();
        // Readers index into both by the blob's size, with no further check.
        debug_assert_eq!(blob.allocation.blocks(), blob::blocks(blob.bytes));
        debug_assert_eq!(blob.checksums.len(), blob::checksum_count(blob.bytes) as usize);
        Self(triomphe::Arc::new(Shape::Blob(blob)))
    }
}

/// The fields of a content that is not joined.
impl BlobFields for Content {
    fn bytes(&self) -> u64 {
        self.blob().bytes
    }

    fn extents(&self) -> impl ExactSizeIterator<Item = Extent> {
        self.blob().allocation.extents()
    }

    fn checksums(&self) -> &[u32] {
        &self.blob().checksums
    }
}

impl Content {
    /// The size of the content.
    pub fn bytes(&self) -> u64 {
        match &*self.0 {
            Shape::Blob(blob) => blob.bytes,
            Shape::Joined(joined) => joined.pieces.bytes(),
        }
    }

    /// Whether a multipart upload made the content.
    pub fn is_joined(&self) -> bool {
        matches!(*self.0, Shape::Joined(_))
    }

    /// The number of parts. Content that was written whole is one part.
    pub fn part_count(&self) -> usize {
        match &*self.0 {
            Shape::Blob(_) => 1,
            Shape::Joined(joined) => joined.pieces.0.len(),
        }
    }

    /// The bytes of the content that are the part with this index, counting from 0.
    pub fn part_range(&self, index: usize) -> Option<Range<u64>> {
        match &*self.0 {
            Shape::Blob(blob) if index == 0 => Some(0..blob.bytes),
            Shape::Blob(_) => None,
            Shape::Joined(joined) => joined.pieces.0.get(index).map(Piece::range),
        }
    }

    /// Whether both contents are the same bytes in the same places, as one version is in two mounts.
    pub fn lies_like(&self, other: &Self) -> bool {
        self.fingerprint() == other.fingerprint() && self.extents().eq(other.extents())
    }

    /// Where the byte at this offset lies, with those that follow it there. The byte is inside the content.
    #[inline]
    pub fn locate(&self, offset: u64) -> Location {
        let (piece, piece_start) = self.piece_at(offset);
        let blob = piece.blob();
        let offset_in_blob = offset - piece_start;
        let extent = blob.allocation.extent_from(narrow(offset_in_blob / BLOCK_BYTES as u64));
        let offset_in_extent = offset_in_blob % BLOCK_BYTES as u64;

        let rest_of_extent = extent.bytes() as u64 - offset_in_extent;
        let rest_of_blob = blob.bytes - offset_in_blob;
        Location {
            device: extent.start.device(),
            offset: extent.start.byte_offset() + offset_in_extent,
            bytes: rest_of_extent.min(rest_of_blob),
        }
    }
}

/// What only the store itself needs.
impl Content {
    /// The RAM that every content takes. Its allocation starts with a reference count.
    pub(crate) const MEMORY_BYTES_MIN: u64 = allocated_bytes(size_of::<usize>() + size_of::<Shape>());

    pub(crate) fn empty(space: &Arc<Space>) -> Self {
        Self::from(Blob {
            bytes: 0,
            allocation: Allocation::empty(space.clone()),
            checksums: SmallVec::new(),
        })
    }

    /// The content that a record describes. It holds its extents, and the mount claims them later.
    pub(crate) fn of_record(plain: PlainBlob, space: &Arc<Space>) -> Self {
        Self::from(Blob {
            bytes: plain.bytes,
            allocation: Allocation::of_record(space.clone(), plain.extents),
            checksums: plain.checksums,
        })
    }

    pub(crate) fn fingerprint(&self) -> Fingerprint {
        match &*self.0 {
            Shape::Blob(_) => {
                let mut fingerprinter = Fingerprinter::default();
                fingerprinter.add(self);
                fingerprinter.finish()
            }
            Shape::Joined(joined) => joined.fingerprint,
        }
    }

    /// The size of a `Piece` record for each blob, in all.
    pub(crate) fn piece_record_bytes(&self) -> u64 {
        match &*self.0 {
            Shape::Blob(_) => Record::piece_bytes(self),
            Shape::Joined(joined) => joined.piece_record_bytes,
        }
    }

    /// The RAM that this content takes, with its pieces.
    pub(crate) fn memory_bytes(&self) -> u64 {
        let own_bytes = Self::MEMORY_BYTES_MIN;
        match &*self.0 {
            Shape::Blob(blob) => own_bytes + blob.allocation.heap_bytes() + heap_bytes(&blob.checksums),
            Shape::Joined(joined) => own_bytes + joined.piece_memory_bytes,
        }
    }

    /// The contents of one blob each that this content is made of: itself, unless it is joined.
    pub(crate) fn pieces(&self) -> impl DoubleEndedIterator<Item = &Self> {
        (0..self.part_count()).map(move |index| match &*self.0 {
            Shape::Blob(_) => self,
            Shape::Joined(joined) => &joined.pieces.0[index].content,
        })
    }

    /// The piece that holds a byte, and the offset at which that piece starts.
    pub(crate) fn piece_at(&self, offset: u64) -> (&Self, u64) {
        debug_assert!(offset < self.bytes());
        let Shape::Joined(joined) = &*self.0 else {
            return (self, 0);
        };
        let pieces = &joined.pieces.0;
        let piece = &pieces[pieces.partition_point(|piece| piece.end <= offset)];
        (&piece.content, piece.range().start)
    }

    /// The one blob of a content that is not joined.
    pub(crate) fn blob(&self) -> &Blob {
        match &*self.0 {
            Shape::Blob(blob) => blob,
            Shape::Joined(_) => unreachable!("only pieces are asked for their blob"),
        }
    }

    /// The extents of all pieces, in order.
    pub(crate) fn extents(&self) -> impl Iterator<Item = Extent> {
        self.pieces().flat_map(|piece| piece.blob().allocation.extents())
    }

    /// Whether the content is one blob that was written in the mount that has this space.
    pub(crate) fn belongs_to(&self, space: &Arc<Space>) -> bool {
        !self.is_joined() && Arc::ptr_eq(self.blob().allocation.space(), space)
    }
}
