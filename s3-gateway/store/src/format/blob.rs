//! A blob is what one upload wrote: its data, padded to a block, and then its table blocks if it has any.
//!
//! Each chunk of the data has a checksum. A small blob's record holds those checksums. A large blob keeps them in its
//! table blocks, and its record holds the checksum of each table block.

use bytes::{Buf, BufMut};
use crc_fast::{CrcAlgorithm, Digest};
use smallvec::SmallVec;

use super::address::Extent;
use super::codec::{Malformed, narrow};
use super::extent_map::{self, MapSummary};
use super::layout::{BLOCK_BYTES, blocks_for};
use crate::limits::{CHUNK_BYTES, PART_BYTES_MAX};

const CHECKSUM_BYTES: usize = 4;
/// Set in the count of a record's extents if those are the extents of a map.
const MAPPED: u32 = 1 << 31;
/// The largest blob that has no table blocks.
const INLINE_BYTES_MAX: u64 = 1 << 20;
/// The checksums in one table block.
pub const CHUNKS_PER_TABLE: usize = BLOCK_BYTES / CHECKSUM_BYTES;

const _: () = assert!(CHUNK_BYTES.is_multiple_of(BLOCK_BYTES));
// A blob's blocks are counted in a `u32`, with room to spare for its tables.
const _: () = assert!(2 * PART_BYTES_MAX / BLOCK_BYTES as u64 <= u32::MAX as u64);

/// The blocks that hold the data of a blob of this size.
pub fn data_blocks(bytes: u64) -> u32 {
    narrow(blocks_for(bytes))
}

/// The blocks that hold the checksums of a blob of this size.
pub fn table_blocks(bytes: u64) -> u32 {
    if bytes <= INLINE_BYTES_MAX {
        0
    } else {
        narrow(bytes.div_ceil((CHUNKS_PER_TABLE * CHUNK_BYTES) as u64))
    }
}

/// All the blocks of a blob of this size.
pub fn blocks(bytes: u64) -> u32 {
    data_blocks(bytes) + table_blocks(bytes)
}

/// The checksums in the record of a blob of this size.
pub fn checksum_count(bytes: u64) -> u32 {
    if bytes <= INLINE_BYTES_MAX {
        narrow(bytes.div_ceil(CHUNK_BYTES as u64))
    } else {
        table_blocks(bytes)
    }
}

/// What a record says about a blob. A blob that owns its extents has these fields too, and is encoded without a copy.
pub trait BlobFields {
    fn bytes(&self) -> u64;
    /// The extents of the blob or, if it has a map, those of the map.
    fn extents(&self) -> impl ExactSizeIterator<Item = Extent>;
    fn map(&self) -> Option<MapSummary>;
    fn checksums(&self) -> &[u32];

    /// The size of the fields in a record.
    fn encoded_bytes(&self) -> usize {
        let counts = size_of::<u64>() + size_of::<u32>();
        let summary = if self.map().is_some() { 2 * size_of::<u32>() } else { 0 };
        counts + summary + self.extents().len() * Extent::ENCODED_BYTES + self.checksums().len() * CHECKSUM_BYTES
    }
}

impl<B: BlobFields> BlobFields for &B {
    fn bytes(&self) -> u64 {
        B::bytes(self)
    }

    fn extents(&self) -> impl ExactSizeIterator<Item = Extent> {
        B::extents(self)
    }

    fn map(&self) -> Option<MapSummary> {
        B::map(self)
    }

    fn checksums(&self) -> &[u32] {
        B::checksums(self)
    }
}

pub(super) fn encode(blob: &impl BlobFields, output: &mut Vec<u8>) {
    output.put_u64_le(blob.bytes());
    let extent_count: u32 = narrow(blob.extents().len());
    match blob.map() {
        None => output.put_u32_le(extent_count),
        Some(map) => {
            output.put_u32_le(extent_count | MAPPED);
            output.put_u32_le(map.extent_count);
            output.put_u32_le(map.checksum);
        }
    }
    for extent in blob.extents() {
        extent.encode(output);
    }
    for &checksum in blob.checksums() {
        output.put_u32_le(checksum);
    }
}

/// A blob as it is decoded: it names extents, and owns none.
pub struct PlainBlob {
    pub bytes: u64,
    pub extents: SmallVec<[Extent; 1]>,
    pub map: Option<MapSummary>,
    pub checksums: SmallVec<[u32; 4]>,
}

impl BlobFields for PlainBlob {
    fn bytes(&self) -> u64 {
        self.bytes
    }

    fn extents(&self) -> impl ExactSizeIterator<Item = Extent> {
        self.extents.iter().copied()
    }

    fn map(&self) -> Option<MapSummary> {
        self.map
    }

    fn checksums(&self) -> &[u32] {
        &self.checksums
    }
}

impl PlainBlob {
    pub(super) fn decode(input: &mut &[u8]) -> Result<Self, Malformed> {
        let bytes = input.try_get_u64_le()?;
        if bytes > PART_BYTES_MAX {
            return Err(Malformed("a blob is too long"));
        }

        let marked_count = input.try_get_u32_le()?;
        let mut missing_blocks = blocks(bytes);
        let mut map = None;
        if marked_count & MAPPED != 0 {
            let extent_count = input.try_get_u32_le()?;
            if !(1..=missing_blocks).contains(&extent_count) {
                return Err(Malformed("a map's count of extents does not fit its blob"));
            }
            let checksum = input.try_get_u32_le()?;
            map = Some(MapSummary { extent_count, checksum });
            missing_blocks = extent_map::blocks(extent_count as usize);
        }

        let mut extents = SmallVec::new();
        for _ in 0..marked_count & !MAPPED {
            let extent = Extent::decode(input)?;
            if extent.blocks > missing_blocks {
                return Err(Malformed("a blob has too many blocks"));
            }
            missing_blocks -= extent.blocks;
            extents.push(extent);
        }
        if missing_blocks > 0 {
            return Err(Malformed("a blob has too few blocks"));
        }

        let checksum_count = checksum_count(bytes);
        let mut checksums = SmallVec::with_capacity(checksum_count as usize);
        for _ in 0..checksum_count {
            checksums.push(input.try_get_u32_le()?);
        }
        Ok(Self {
            bytes,
            extents,
            map,
            checksums,
        })
    }
}

/// Says which content a record means. A salvage that has lost a record may hold an older content under the same key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint(pub(super) u32);

/// Works out the fingerprint of a sequence of blobs: the checksum of each blob's size and checksums, in order.
pub struct Fingerprinter(Digest);

impl Default for Fingerprinter {
    fn default() -> Self {
        Self(Digest::new(CrcAlgorithm::Crc32Iscsi))
    }
}

impl Fingerprinter {
    pub fn add(&mut self, blob: &impl BlobFields) {
        let mut summary = SmallVec::<[u8; 128]>::from_slice(&blob.bytes().to_le_bytes());
        for checksum in blob.checksums() {
            summary.extend_from_slice(&checksum.to_le_bytes());
        }
        self.0.update(&summary);
    }

    pub fn finish(&self) -> Fingerprint {
        Fingerprint(narrow(self.0.finalize()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::checksum;

    #[test]
    fn a_fingerprint_is_the_checksum_that_the_format_names() {
        let mut fingerprinter = Fingerprinter::default();
        let mut summary = Vec::new();
        assert_eq!(fingerprinter.finish(), Fingerprint(checksum(&summary)));

        for bytes in [0, 1, 200_000, PART_BYTES_MAX] {
            let blob = PlainBlob {
                bytes,
                extents: SmallVec::new(),
                map: None,
                checksums: (0..checksum_count(bytes)).collect(),
            };
            fingerprinter.add(&blob);
            summary.put_u64_le(bytes);
            for &checksum in &blob.checksums {
                summary.put_u32_le(checksum);
            }
            assert_eq!(fingerprinter.finish(), Fingerprint(checksum(&summary)));
        }
    }
}
