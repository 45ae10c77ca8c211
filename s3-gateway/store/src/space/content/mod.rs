//! Stored bytes. Whoever holds a [`Content`] pins its extents, and the last holder frees them.
//!
//! Invariants:
//! - A content's bytes and their places never change.
//! - It is one blob, or is joined from pieces that are one blob each. Joins do not nest.
//! - Finding a byte, a part or a total never visits all pieces, so a read costs what its range does.

mod joined;
mod shape;

use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use super::allocation::Allocation;
use super::allocator::Space;
use super::blob::{Blob, BlobView, MappedBlob};
use super::runs::Layout;
use crate::format::extent_map::MapSummary;
use crate::format::{BLOCK_BYTES, BlobFields, Extent, Fingerprint, Fingerprinter, PlainBlob, Record, blob, narrow};
use crate::memory::allocated_bytes;
pub use joined::Joiner;
use joined::{Joined, Piece};
use shape::{Shape, SharedFlag};

/// Bytes of a content that follow each other on a device.
pub struct Location {
    /// The device's index in [`Store::devices`](crate::Store::devices).
    pub device: usize,
    /// The offset of the first byte on that device.
    pub offset: u64,
    pub bytes: u64,
}

/// One version of an object's or a part's bytes. It stays readable for as long as it is held.
#[derive(Clone)]
pub struct Content(triomphe::Arc<Shape>);

impl From<Blob> for Content {
    fn from(mut blob: Blob) -> Self {
        // Readers index into both by the blob's size, with no further check.
        debug_assert_eq!(blob.allocation.blocks(), blob::blocks(blob.bytes));
        debug_assert_eq!(blob.checksums.len(), blob::checksum_count(blob.bytes) as usize);
        if blob.bytes == 0 {
            return Self::empty(blob.allocation.space());
        }
        if Shape::is_short(blob.bytes, blob.allocation.layout().count()) {
            let start = blob.allocation.take_only_extent().start;
            let space = blob.allocation.space().clone();
            return Self::of(Shape::short(space, start, blob.bytes, blob.checksums[0]));
        }
        blob.shrink_to_fit();
        Self::of(Shape::Blob(Box::new(blob), SharedFlag::default()))
    }
}

impl From<MappedBlob> for Content {
    fn from(mut mapped: MappedBlob) -> Self {
        mapped.recorded.shrink_to_fit();
        Self::of(Shape::Mapped(Box::new(mapped), SharedFlag::default()))
    }
}

/// The fields of a content that is not joined.
impl BlobFields for Content {
    fn bytes(&self) -> u64 {
        self.0.recorded().bytes
    }

    fn extents(&self) -> impl ExactSizeIterator<Item = Extent> {
        self.0.recorded().layout.extents()
    }

    fn map(&self) -> Option<MapSummary> {
        self.mapped().map(|mapped| mapped.summary)
    }

    fn checksums(&self) -> &[u32] {
        self.0.recorded().checksums
    }
}

impl Content {
    /// The size of the content.
    pub fn bytes(&self) -> u64 {
        match self.joined() {
            Some(joined) => joined.pieces.bytes(),
            None => self.0.recorded().bytes,
        }
    }

    /// Whether a multipart upload made the content.
    pub fn is_joined(&self) -> bool {
        self.joined().is_some()
    }

    /// The number of parts. Content that was written whole is one part.
    pub fn part_count(&self) -> usize {
        self.joined().map_or(1, |joined| joined.pieces.0.len())
    }

    /// The bytes of the content that are the part with this index, counting from 0.
    pub fn part_range(&self, index: usize) -> Option<Range<u64>> {
        match self.joined() {
            Some(joined) => joined.pieces.0.get(index).map(Piece::range),
            None => (index == 0).then(|| 0..self.bytes()),
        }
    }

    /// Whether both contents are the same bytes in the same places, as one version is in two mounts.
    pub fn lies_like(&self, other: &Self) -> bool {
        self.fingerprint() == other.fingerprint() && self.recorded_extents().eq(other.recorded_extents())
    }

    /// Where the byte at this offset lies, with those that follow it there. The byte is inside the content.
    #[inline]
    pub fn locate(&self, offset: u64) -> Location {
        let (piece, piece_start) = self.piece_at(offset);
        let blob = piece.blob();
        let offset_in_blob = offset - piece_start;
        let extent = blob.layout.extent_from(narrow(offset_in_blob / BLOCK_BYTES as u64));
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

    fn of(shape: Shape) -> Self {
        Self(triomphe::Arc::new(shape))
    }

    pub(crate) fn empty(space: &Arc<Space>) -> Self {
        Self::of(Shape::Empty(space.clone()))
    }

    /// The content that a record describes. It holds its extents, and the mount claims them later.
    pub(crate) fn of_record(plain: PlainBlob, space: &Arc<Space>) -> Self {
        if plain.map.is_none() && Shape::is_short(plain.bytes, plain.extents.len()) {
            let start = plain.extents[0].start;
            return Self::of(Shape::short(space.clone(), start, plain.bytes, plain.checksums[0]));
        }
        let mut allocation = Allocation::for_recorded(space.clone(), plain.extents.len());
        for extent in plain.extents {
            allocation.push_recorded(extent);
        }
        let recorded = Blob {
            bytes: plain.bytes,
            allocation,
            checksums: plain.checksums,
        };
        match plain.map {
            None => Self::from(recorded),
            Some(summary) => Self::from(MappedBlob {
                recorded,
                summary,
                data: OnceLock::new(),
            }),
        }
    }

    fn joined(&self) -> Option<&Joined> {
        match &*self.0 {
            Shape::Joined(joined, _) => Some(joined),
            _ => None,
        }
    }

    pub(crate) fn mapped(&self) -> Option<&MappedBlob> {
        match &*self.0 {
            Shape::Mapped(mapped, _) => Some(mapped),
            _ => None,
        }
    }

    /// Whether several entries may have this content. It stays so when all but one are gone.
    pub(crate) fn is_shared(&self) -> bool {
        self.0.shared_flag().is_some_and(|flag| flag.load(Ordering::Relaxed))
    }

    /// Call this before a second entry gets the content. Only the thread that commits and checkpoints does.
    pub(crate) fn mark_shared(&self) {
        if let Some(flag) = self.0.shared_flag() {
            flag.store(true, Ordering::Relaxed);
        }
    }

    /// A number that all clones of this content have, and no other content while they live.
    pub(crate) fn identity(&self) -> usize {
        triomphe::Arc::as_ptr(&self.0).addr()
    }

    pub(crate) fn fingerprint(&self) -> Fingerprint {
        if let Some(joined) = self.joined() {
            return joined.fingerprint;
        }
        let mut fingerprinter = Fingerprinter::default();
        fingerprinter.add(self);
        fingerprinter.finish()
    }

    /// The size of a `Piece` record for each blob, in all.
    pub(crate) fn piece_record_bytes(&self) -> u64 {
        match self.joined() {
            Some(joined) => joined.piece_record_bytes,
            None => Record::piece_bytes(self),
        }
    }

    /// The RAM that this content takes, with its pieces.
    pub(crate) fn memory_bytes(&self) -> u64 {
        Self::MEMORY_BYTES_MIN + self.0.heap_bytes()
    }

    /// The contents of one blob each that this content is made of: itself, unless it is joined.
    pub(crate) fn pieces(&self) -> impl DoubleEndedIterator<Item = &Self> {
        (0..self.part_count()).map(move |index| match self.joined() {
            Some(joined) => &joined.pieces.0[index].content,
            None => self,
        })
    }

    /// The piece that holds a byte, and the offset at which that piece starts.
    pub(crate) fn piece_at(&self, offset: u64) -> (&Self, u64) {
        debug_assert!(offset < self.bytes());
        let Some(joined) = self.joined() else {
            return (self, 0);
        };
        let pieces = &joined.pieces.0;
        let piece = &pieces[pieces.partition_point(|piece| piece.end <= offset)];
        (&piece.content, piece.range().start)
    }

    /// The one blob of a content that is not joined.
    pub(crate) fn blob(&self) -> BlobView<'_> {
        let mut view = self.0.recorded();
        if let Some(mapped) = self.mapped() {
            view.layout = mapped.data.get().expect("the mount has read every map").layout();
        }
        view
    }

    /// The extents that the records of all pieces list, in order.
    pub(crate) fn recorded_extents(&self) -> impl Iterator<Item = Extent> {
        self.pieces().flat_map(|piece| piece.0.recorded().layout.extents())
    }

    /// The extents of a content that is not joined: those of its data, and then those of its map if it has one.
    pub(crate) fn held_extents(&self) -> impl Iterator<Item = Extent> {
        let map = self
            .mapped()
            .map_or(Layout::EMPTY, |mapped| mapped.recorded.allocation.layout());
        self.blob().layout.extents().chain(map.extents())
    }

    /// Whether the content is one blob that was written in the mount that has this space.
    pub(crate) fn belongs_to(&self, space: &Arc<Space>) -> bool {
        !self.is_joined() && Arc::ptr_eq(self.0.space(), space)
    }
}
