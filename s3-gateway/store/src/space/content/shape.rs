//! The forms in which a content is kept in RAM. The commonest is the smallest.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::joined::Joined;
use crate::format::{Address, Extent, blob, narrow};
use crate::limits::CHUNK_BYTES;
use crate::memory::allocated_bytes;
use crate::space::allocator::Space;
use crate::space::blob::{Blob, BlobView, MappedBlob};
use crate::space::runs::Layout;

/// Whether a content has ever been given to a second entry. Every shape has its own, in room that it has to spare.
pub type SharedFlag = AtomicBool;

pub enum Shape {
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
    pub fn short(space: Arc<Space>, start: Address, bytes: u64, checksum: u32) -> Self {
        Self::Short {
            space,
            start,
            checksum,
            last_byte: narrow(bytes - 1),
            is_shared: SharedFlag::default(),
        }
    }

    pub fn is_short(bytes: u64, extent_count: usize) -> bool {
        extent_count == 1 && bytes <= CHUNK_BYTES as u64
    }

    /// A content without blocks needs no flag, since a mount cannot take it for a second use of them.
    pub fn shared_flag(&self) -> Option<&SharedFlag> {
        match self {
            Self::Empty(_) => None,
            Self::Short { is_shared, .. }
            | Self::Blob(_, is_shared)
            | Self::Mapped(_, is_shared)
            | Self::Joined(_, is_shared) => Some(is_shared),
        }
    }

    /// A content that is not joined, with the extents that its record lists.
    #[inline]
    pub fn recorded(&self) -> BlobView<'_> {
        let blob = match self {
            Self::Empty(_) => {
                return BlobView {
                    bytes: 0,
                    layout: Layout::EMPTY,
                    checksums: &[],
                };
            }
            Self::Short {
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
            Self::Blob(blob, _) => blob,
            Self::Mapped(mapped, _) => &mapped.recorded,
            Self::Joined(..) => unreachable!("only pieces are asked for their blob"),
        };
        BlobView {
            bytes: blob.bytes,
            layout: blob.allocation.layout(),
            checksums: &blob.checksums,
        }
    }

    /// The space of a content that is not joined.
    pub fn space(&self) -> &Arc<Space> {
        match self {
            Self::Empty(space) | Self::Short { space, .. } => space,
            Self::Blob(blob, _) => blob.allocation.space(),
            Self::Mapped(mapped, _) => mapped.recorded.allocation.space(),
            Self::Joined(..) => unreachable!("only pieces are asked for their space"),
        }
    }

    /// The RAM that the content takes outside this enum.
    pub fn heap_bytes(&self) -> u64 {
        match self {
            Self::Empty(_) | Self::Short { .. } => 0,
            Self::Blob(blob, _) => allocated_bytes(size_of::<Blob>()) + blob.heap_bytes(),
            Self::Mapped(mapped, _) => mapped.memory_bytes(),
            Self::Joined(joined, _) => allocated_bytes(size_of::<Joined>()) + joined.piece_memory_bytes,
        }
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
