//! Stored bytes. Whoever holds a [`Content`] pins its extents, and the last holder frees them.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::format::{Address, BLOCK_BYTES, Extent, Fingerprint, blocks_for, narrow};
use crate::limits::CHUNK_BYTES;
use crate::space::Space;

/// Larger blobs keep their chunks' checksums on disk, in table blocks behind their data.
const INLINE_BYTES_MAX: u64 = 1 << 20;
pub(crate) const CHUNKS_PER_TABLE: usize = BLOCK_BYTES / 4;

#[derive(Clone, Copy)]
struct Run {
    start: Address,
    blocks: u32,
    /// The blocks before this run, so that a block is found by bisection.
    before: u32,
}

/// A sequence of extents that goes back to the free space when dropped.
pub(crate) struct Allocation {
    space: Arc<Space>,
    runs: SmallVec<[Run; 1]>,
}

impl Allocation {
    pub fn empty(space: Arc<Space>) -> Self {
        Self {
            space,
            runs: SmallVec::new(),
        }
    }

    pub fn space(&self) -> &Space {
        &self.space
    }

    pub fn push(&mut self, Extent { start, blocks }: Extent) {
        let before = self.runs.last().map_or(0, |run| run.before + run.blocks);
        self.runs.push(Run { start, blocks, before });
    }

    pub fn extents(&self) -> impl ExactSizeIterator<Item = Extent> {
        self.runs.iter().map(|run| Extent {
            start: run.start,
            blocks: run.blocks,
        })
    }

    /// Where a range of this allocation's blocks lies.
    pub fn map(&self, blocks: Range<u32>) -> impl Iterator<Item = Extent> {
        let first = self.runs.partition_point(|run| run.before + run.blocks <= blocks.start);
        self.runs[first..]
            .iter()
            .take_while(move |run| run.before.max(blocks.start) < blocks.end)
            .map(move |run| {
                let (from, to) = (blocks.start.max(run.before), blocks.end.min(run.before + run.blocks));
                Extent {
                    start: run.start.plus((from - run.before).into()),
                    blocks: to - from,
                }
            })
    }

    pub fn address(&self, block: u32) -> Address {
        self.map(block..block + 1)
            .next()
            .expect("the block is inside the allocation")
            .start
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if !self.runs.is_empty() {
            self.space.release_data(self.extents());
        }
    }
}

/// What one upload wrote.
pub(crate) struct Blob {
    pub bytes: u64,
    pub allocation: Allocation,
    /// Of each table block if there are any, and else of each chunk.
    pub checksums: SmallVec<[u32; 4]>,
}

impl Blob {
    pub fn data_blocks(bytes: u64) -> u32 {
        narrow(blocks_for(bytes))
    }

    pub fn table_blocks(bytes: u64) -> u32 {
        if bytes <= INLINE_BYTES_MAX {
            0
        } else {
            narrow(bytes.div_ceil((CHUNKS_PER_TABLE * CHUNK_BYTES) as u64))
        }
    }

    pub fn blocks(bytes: u64) -> u32 {
        Self::data_blocks(bytes) + Self::table_blocks(bytes)
    }

    pub fn checksum_count(bytes: u64) -> u32 {
        if bytes <= INLINE_BYTES_MAX {
            narrow(bytes.div_ceil(CHUNK_BYTES as u64))
        } else {
            Self::table_blocks(bytes)
        }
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
    /// Blobs, each with the offset at which it ends.
    Joined(Box<[(u64, Content)]>),
}

/// One version of an object's or a part's bytes. It stays readable for as long as it is held.
#[derive(Clone)]
pub struct Content(triomphe::Arc<Shape>);

impl From<Blob> for Content {
    fn from(blob: Blob) -> Self {
        Self(triomphe::Arc::new(Shape::Blob(blob)))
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

    pub(crate) fn join<'a>(contents: impl IntoIterator<Item = &'a Self>) -> Self {
        let pieces = contents.into_iter().flat_map(Self::pieces).scan(0, |end, piece| {
            *end += piece.bytes();
            Some((*end, piece.clone()))
        });
        Self(triomphe::Arc::new(Shape::Joined(pieces.collect())))
    }

    pub fn bytes(&self) -> u64 {
        match &*self.0 {
            Shape::Blob(blob) => blob.bytes,
            Shape::Joined(pieces) => pieces.last().map_or(0, |(end, _)| *end),
        }
    }

    /// Whether a multipart upload made it.
    pub fn is_joined(&self) -> bool {
        matches!(*self.0, Shape::Joined(_))
    }

    /// Whether both are the same bytes in the same places, as one version is in two mounts.
    pub fn lies_like(&self, other: &Self) -> bool {
        self.extents().eq(other.extents()) && Fingerprint::of([self]) == Fingerprint::of([other])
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
            Shape::Joined(pieces) => (None, &**pieces),
        };
        own.into_iter().chain(joined.iter().map(|(_, piece)| piece))
    }

    /// The piece that holds a byte, and the offset at which that piece starts.
    pub(crate) fn piece_at(&self, offset: u64) -> (&Self, u64) {
        let Shape::Joined(pieces) = &*self.0 else {
            return (self, 0);
        };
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
        !self.is_joined() && Arc::ptr_eq(&self.blob().allocation.space, space)
    }
}
