//! Stored bytes. Whoever holds a [`Content`] pins its extents, and the last holder frees them.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::allocator::{Allocation, Space};
use crate::format::{BLOCK_BYTES, BlobFields, Extent, Fingerprint, Fingerprinter, PlainBlob, Record, blob, narrow};
use crate::memory::{allocated_bytes, heap_bytes};
use crate::slice::Work;

/// What one upload wrote.
pub struct Blob {
    pub bytes: u64,
    pub allocation: Allocation,
    /// Of each table block if there are any, and else of each chunk.
    pub checksums: SmallVec<[u32; 4]>,
}

impl Blob {
    pub fn data_blocks(bytes: u64) -> u32 {
        blob::data_blocks(bytes)
    }

    pub fn table_blocks(bytes: u64) -> u32 {
        blob::table_blocks(bytes)
    }

    pub fn blocks(bytes: u64) -> u32 {
        blob::blocks(bytes)
    }
}

/// Bytes of a content that follow each other on a device.
pub struct Location {
    /// Its index in [`Store::devices`](crate::Store::devices).
    pub device: usize,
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

/// Contents of one blob, each with the offset at which it ends.
#[derive(Default)]
struct Pieces(Vec<(u64, Content)>);

impl Drop for Pieces {
    fn drop(&mut self) {
        if Work::EXTENT.times(self.0.len()).is_too_much_at_once() {
            let litter = self.0[0].1.blob().allocation.space().litter.clone();
            let pieces = std::mem::take(&mut self.0).into_iter();
            // Each step drops one piece.
            litter.leave(pieces.map(|(_, piece)| Work::EXTENT.times(1 + piece.blob().allocation.extents().len())));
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
    pub fn push(&mut self, piece: Content) {
        let start = self.pieces.0.last().map_or(0, |(end, _)| *end);
        self.fingerprinter.add(&piece);
        self.piece_record_bytes += Record::piece_bytes(&piece);
        self.piece_memory_bytes += piece.memory_bytes();
        self.pieces.0.push((start + piece.bytes(), piece));
    }

    pub fn finish(mut self) -> Content {
        self.pieces.0.shrink_to_fit();
        let list_bytes = allocated_bytes(size_of_val(&self.pieces.0[..]));
        Content(triomphe::Arc::new(Shape::Joined(Joined {
            pieces: self.pieces,
            fingerprint: self.fingerprinter.finish(),
            piece_record_bytes: self.piece_record_bytes,
            piece_memory_bytes: self.piece_memory_bytes + list_bytes,
        })))
    }
}

/// One version of an object's or a part's bytes. It stays readable for as long as it is held.
#[derive(Clone)]
pub struct Content(triomphe::Arc<Shape>);

impl From<Blob> for Content {
    fn from(blob: Blob) -> Self {
        Self(triomphe::Arc::new(Shape::Blob(blob)))
    }
}

/// For a content that is not joined.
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
    pub(crate) fn empty(space: &Arc<Space>) -> Self {
        Blob {
            bytes: 0,
            allocation: Allocation::empty(space.clone()),
            checksums: SmallVec::new(),
        }
        .into()
    }

    /// The content that a record describes. It holds its extents, and the mount claims them later.
    pub(crate) fn of_record(plain: PlainBlob, space: &Arc<Space>) -> Self {
        let mut allocation = Allocation::empty(space.clone());
        for extent in plain.extents {
            allocation.push(extent);
        }
        Self::from(Blob {
            bytes: plain.bytes,
            allocation,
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
        // The allocation starts with a reference count.
        let own_bytes = allocated_bytes(size_of::<usize>() + size_of::<Shape>());
        match &*self.0 {
            Shape::Blob(blob) => own_bytes + blob.allocation.heap_bytes() + heap_bytes(&blob.checksums),
            Shape::Joined(joined) => own_bytes + joined.piece_memory_bytes,
        }
    }

    /// The number of parts. Content that was written whole is one part.
    pub fn part_count(&self) -> usize {
        match &*self.0 {
            Shape::Blob(_) => 1,
            Shape::Joined(joined) => joined.pieces.0.len(),
        }
    }

    /// Where the part with this index lies, counting from 0.
    pub fn part_range(&self, index: usize) -> Option<Range<u64>> {
        match &*self.0 {
            Shape::Blob(blob) => (index == 0).then_some(0..blob.bytes),
            Shape::Joined(joined) => {
                let (end, piece) = joined.pieces.0.get(index)?;
                Some(end - piece.bytes()..*end)
            }
        }
    }

    pub fn bytes(&self) -> u64 {
        match &*self.0 {
            Shape::Blob(blob) => blob.bytes,
            Shape::Joined(joined) => joined.pieces.0.last().map_or(0, |(end, _)| *end),
        }
    }

    /// Whether a multipart upload made it.
    pub fn is_joined(&self) -> bool {
        matches!(*self.0, Shape::Joined(_))
    }

    /// Whether both are the same bytes in the same places, as one version is in two mounts.
    pub fn lies_like(&self, other: &Self) -> bool {
        self.extents().eq(other.extents()) && self.fingerprint() == other.fingerprint()
    }

    /// Where each part lies. Content that was written whole is one part.
    pub fn part_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.pieces()
            .scan(0, |end, piece| Some(std::mem::replace(end, *end + piece.bytes())..*end))
    }

    /// Where a byte lies. It is inside the content.
    #[inline]
    pub fn locate(&self, offset: u64) -> Location {
        let (piece, start) = self.piece_at(offset);
        let (blob, offset) = (piece.blob(), offset - start);
        let (block, skipped) = (narrow(offset / BLOCK_BYTES as u64), offset % BLOCK_BYTES as u64);
        let extent = blob
            .allocation
            .map(block..u32::MAX)
            .next()
            .expect("the byte is inside the content");
        let bytes = (extent.bytes() as u64 - skipped).min(blob.bytes - offset);
        Location {
            device: extent.start.device(),
            offset: extent.start.byte_offset() + skipped,
            bytes,
        }
    }

    /// The single-blob contents that this one is made of.
    pub(crate) fn pieces(&self) -> impl DoubleEndedIterator<Item = &Self> {
        let (own, joined) = match &*self.0 {
            Shape::Blob(_) => (Some(self), &[][..]),
            Shape::Joined(joined) => (None, &joined.pieces.0[..]),
        };
        own.into_iter().chain(joined.iter().map(|(_, piece)| piece))
    }

    /// The piece that holds a byte, and the offset at which that piece starts.
    pub(crate) fn piece_at(&self, offset: u64) -> (&Self, u64) {
        let Shape::Joined(joined) = &*self.0 else {
            return (self, 0);
        };
        let pieces = &joined.pieces.0;
        let (end, piece) = &pieces[pieces.partition_point(|(end, _)| *end <= offset)];
        (piece, end - piece.bytes())
    }

    pub(crate) fn blob(&self) -> &Blob {
        match &*self.0 {
            Shape::Blob(blob) => blob,
            Shape::Joined(_) => unreachable!("only pieces are asked for their blob"),
        }
    }

    pub(crate) fn blobs(&self) -> impl Iterator<Item = &Blob> {
        self.pieces().map(Self::blob)
    }

    pub(crate) fn extents(&self) -> impl Iterator<Item = Extent> {
        self.blobs().flat_map(|blob| blob.allocation.extents())
    }

    pub(crate) fn belongs_to(&self, space: &Arc<Space>) -> bool {
        !self.is_joined() && Arc::ptr_eq(self.blob().allocation.space(), space)
    }
}
