//! Stored bytes. Whoever holds a [`Content`] pins its extents, and the last holder frees them.
//!
//! Invariants:
//! - A content's bytes and their places never change.
//! - It is one blob, or is joined from pieces that are one blob each. Joins do not nest.
//! - Finding a byte, a part or a total never visits all pieces, so a read costs what its range does.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use super::allocation::Allocation;
use super::allocator::Space;
use super::blob::{Blob, BlobView, MappedBlob};
use super::runs::Layout;
use crate::format::extent_map::MapSummary;
use crate::format::{
    Address, BLOCK_BYTES, BlobFields, Extent, Fingerprint, Fingerprinter, PlainBlob, Record, blob, narrow,
};
use crate::limits::CHUNK_BYTES;
use crate::memory::allocated_bytes;
use crate::slice::Work;

/// Bytes of a content that follow each other on a device.
pub struct Location {
    /// The device's index in [`Store::devices`](crate::Store::devices).
    pub device: usize,
    /// The offset of the first byte on that device.
    pub offset: u64,
    pub bytes: u64,
}

/// Whether a content has ever been given to a second entry. Every shape has its own, in room that it has to spare.
type SharedFlag = AtomicBool;

enum Shape {
    Empty(Arc<Space>),
    /// One chunk at most, in one extent. Stores with very many objects are mostly of these.
    Short {
        space: Arc<Space>,
        start: Address,
        checksum: u32,
        last_byte: u16,
        is_shared: SharedFlag,
    },
    Blob(Box<Blob>, SharedFlag),
    Mapped(Box<MappedBlob>, SharedFlag),
    Joined(Box<Joined>, SharedFlag),
}

const _: () = assert!(size_of::<Shape>() == 24);
const _: () = assert!(CHUNK_BYTES - 1 == u16::MAX as usize);

impl Shape {
    fn short(space: Arc<Space>, start: Address, bytes: u64, checksum: u32) -> Self {
        Self::Short {
            space,
            start,
            checksum,
            last_byte: narrow(bytes - 1),
            is_shared: SharedFlag::default(),
        }
    }

    fn is_short(bytes: u64, extent_count: usize) -> bool {
        extent_count == 1 && bytes <= CHUNK_BYTES as u64
    }
}

fn short_extent(start: Address, last_byte: u16) -> Extent {
    let blocks = blob::data_blocks(u64::from(last_byte) + 1);
    Extent { start, blocks }
}

impl Drop for Shape {
    fn drop(&mut self) {
        if let Self::Short {
            space,
            start,
            last_byte,
            ..
        } = self
        {
            space.release_data(std::iter::once(short_extent(*start, *last_byte)));
        }
    }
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
        let extents = BlobFields::extents(&self.content).len();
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
            let space = self.0[0].content.space().clone();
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
        self.recorded().bytes
    }

    fn extents(&self) -> impl ExactSizeIterator<Item = Extent> {
        self.recorded().layout.extents()
    }

    fn map(&self) -> Option<MapSummary> {
        self.mapped().map(|mapped| mapped.summary)
    }

    fn checksums(&self) -> &[u32] {
        self.recorded().checksums
    }
}

impl Content {
    /// The size of the content.
    pub fn bytes(&self) -> u64 {
        match self.joined() {
            Some(joined) => joined.pieces.bytes(),
            None => self.recorded().bytes,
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

    /// A content without blocks needs no flag, since a mount cannot take it for a second use of them.
    fn shared_flag(&self) -> Option<&SharedFlag> {
        match &*self.0 {
            Shape::Empty(_) => None,
            Shape::Short { is_shared, .. }
            | Shape::Blob(_, is_shared)
            | Shape::Mapped(_, is_shared)
            | Shape::Joined(_, is_shared) => Some(is_shared),
        }
    }

    /// Whether several entries may have this content. It stays so when all but one are gone.
    pub(crate) fn is_shared(&self) -> bool {
        self.shared_flag().is_some_and(|flag| flag.load(Ordering::Relaxed))
    }

    /// Call this before a second entry gets the content. Only the thread that commits and checkpoints does.
    pub(crate) fn mark_shared(&self) {
        if let Some(flag) = self.shared_flag() {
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
        let further_bytes = match &*self.0 {
            Shape::Empty(_) | Shape::Short { .. } => 0,
            Shape::Blob(blob, _) => allocated_bytes(size_of::<Blob>()) + blob.heap_bytes(),
            Shape::Mapped(mapped, _) => mapped.memory_bytes(),
            Shape::Joined(joined, _) => allocated_bytes(size_of::<Joined>()) + joined.piece_memory_bytes,
        };
        Self::MEMORY_BYTES_MIN + further_bytes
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

    /// A content that is not joined, with the extents that its record lists.
    #[inline]
    fn recorded(&self) -> BlobView<'_> {
        let blob = match &*self.0 {
            Shape::Empty(_) => {
                return BlobView {
                    bytes: 0,
                    layout: Layout::EMPTY,
                    checksums: &[],
                };
            }
            Shape::Short {
                start,
                checksum,
                last_byte,
                ..
            } => {
                return BlobView {
                    bytes: u64::from(*last_byte) + 1,
                    layout: Layout::One(short_extent(*start, *last_byte)),
                    checksums: std::slice::from_ref(checksum),
                };
            }
            Shape::Blob(blob, _) => blob,
            Shape::Mapped(mapped, _) => &mapped.recorded,
            Shape::Joined(..) => unreachable!("only pieces are asked for their blob"),
        };
        BlobView {
            bytes: blob.bytes,
            layout: blob.allocation.layout(),
            checksums: &blob.checksums,
        }
    }

    /// The one blob of a content that is not joined.
    pub(crate) fn blob(&self) -> BlobView<'_> {
        let mut view = self.recorded();
        if let Some(mapped) = self.mapped() {
            view.layout = mapped.data.get().expect("the mount has read every map").layout();
        }
        view
    }

    /// The extents that the records of all pieces list, in order.
    pub(crate) fn recorded_extents(&self) -> impl Iterator<Item = Extent> {
        self.pieces().flat_map(|piece| piece.recorded().layout.extents())
    }

    /// The extents of a content that is not joined: those of its data, and then those of its map if it has one.
    pub(crate) fn held_extents(&self) -> impl Iterator<Item = Extent> {
        let map = self
            .mapped()
            .map_or(Layout::EMPTY, |mapped| mapped.recorded.allocation.layout());
        self.blob().layout.extents().chain(map.extents())
    }

    /// The space of a content that is not joined.
    fn space(&self) -> &Arc<Space> {
        match &*self.0 {
            Shape::Empty(space) | Shape::Short { space, .. } => space,
            Shape::Blob(blob, _) => blob.allocation.space(),
            Shape::Mapped(mapped, _) => mapped.recorded.allocation.space(),
            Shape::Joined(..) => unreachable!("only pieces are asked for their space"),
        }
    }

    /// Whether the content is one blob that was written in the mount that has this space.
    pub(crate) fn belongs_to(&self, space: &Space) -> bool {
        !self.is_joined() && self.space().is_same(space)
    }
}
