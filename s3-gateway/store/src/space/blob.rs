//! What one upload wrote: its blocks, and their checksums.

use std::sync::OnceLock;

use smallvec::SmallVec;

use super::allocation::Allocation;
use super::runs::{Layout, Runs};
use crate::format::extent_map::MapSummary;
use crate::memory::{allocated_bytes, heap_bytes};

pub struct Blob {
    pub bytes: u64,
    /// The extents that the blob's record lists: its own or, in a [`MappedBlob`], those of its map.
    pub allocation: Allocation,
    /// The checksum of each table block if there are any, and else that of each chunk.
    pub checksums: SmallVec<[u32; 4]>,
}

impl Blob {
    /// Makes a blob take the same RAM whether it was written or loaded, so the index has one size across a restart.
    pub(super) fn shrink_to_fit(&mut self) {
        self.allocation.shrink_to_fit();
        self.checksums.shrink_to_fit();
    }

    /// The RAM that the blob takes outside this struct.
    pub(super) fn heap_bytes(&self) -> u64 {
        self.allocation.heap_bytes() + heap_bytes(&self.checksums)
    }
}

/// A blob in so many extents that they are listed in a map, and not in its record.
pub struct MappedBlob {
    pub recorded: Blob,
    pub summary: MapSummary,
    /// The extents that the map lists. A mount reads them last, since the map of a deleted blob may be overwritten.
    pub data: OnceLock<Allocation>,
}

impl MappedBlob {
    pub(super) fn memory_bytes(&self) -> u64 {
        let list_bytes = Runs::heap_bytes_for(self.summary.extent_count as usize);
        allocated_bytes(size_of::<Self>()) + self.recorded.heap_bytes() + list_bytes
    }
}

/// A blob as its readers see it, however it is kept in RAM.
#[derive(Clone, Copy)]
pub struct BlobView<'a> {
    pub bytes: u64,
    pub layout: Layout<'a>,
    /// As in [`Blob`].
    pub checksums: &'a [u32],
}
