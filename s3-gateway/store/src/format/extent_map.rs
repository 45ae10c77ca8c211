//! The list of a blob's extents, where that is too long for a record. It lies in blocks of its own, called a map.

use super::address::Extent;
use super::codec::Malformed;
use super::layout::BLOCK_BYTES;

/// The most extents that a record lists itself. It keeps a record within one batch of the log, and is passed only when
/// free space is in crumbs. The simulator's blobs are small, and should get maps too.
pub const LISTED_EXTENTS_MAX: usize = if cfg!(test) { 3 } else { 65_536 };
pub const EXTENTS_PER_BLOCK: usize = BLOCK_BYTES / Extent::ENCODED_BYTES;

/// What a record says about a map, beside where the map lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MapSummary {
    /// The extents that the map lists.
    pub extent_count: u32,
    /// What [`chain_checksum`] gives after the map's last block.
    pub checksum: u32,
}

/// The blocks of a map of so many extents.
pub fn blocks(extent_count: usize) -> u32 {
    super::narrow(extent_count.div_ceil(EXTENTS_PER_BLOCK))
}

/// The checksum of a map up to this block, given that of the blocks before it. It starts at 0.
pub fn chain_checksum(before: u32, block: &[u8]) -> u32 {
    let pair = [before.to_le_bytes(), super::checksum(block).to_le_bytes()];
    super::checksum(pair.as_flattened())
}

/// Fills a block with as many of these extents as it holds, and with zeros behind them.
pub fn encode_block(extents: impl Iterator<Item = Extent>, mut block: &mut [u8]) {
    block.fill(0);
    for extent in extents.take(EXTENTS_PER_BLOCK) {
        extent.encode(&mut block);
    }
}

/// The extents in a block of a map, of which `remaining` have not been read yet.
pub fn decode_block(mut block: &[u8], remaining: usize) -> impl Iterator<Item = Result<Extent, Malformed>> {
    (0..remaining.min(EXTENTS_PER_BLOCK)).map(move |_| Extent::decode(&mut block))
}
