//! Reading the map of a blob's extents at a mount.

use kantele_runtime::{Device, yield_now};

use crate::disks::Disks;
use crate::error::OpenError;
use crate::format::{BLOCK_BYTES, Extent, Malformed, blob, extent_map};
use crate::space::{Allocation, MappedBlob};

/// Whether a blob's map is as it was written, on these disks.
pub async fn is_map_intact<D: Device>(disks: &Disks<D>, mapped: &MappedBlob) -> Result<bool, OpenError> {
    match read_listed_extents(disks, mapped).await {
        Ok(_) => Ok(true),
        Err(OpenError::Damaged { .. }) => Ok(false),
        Err(error) => Err(error),
    }
}

/// Gives a blob the extents that its map lists, unless it has them already.
pub async fn read_extent_map<D: Device>(disks: &Disks<D>, mapped: &MappedBlob) -> Result<(), OpenError> {
    if mapped.data.get().is_none() {
        let data = read_listed_extents(disks, mapped).await?;
        mapped.data.get_or_init(|| data);
    }
    Ok(())
}

/// Reads and checks a map. Until the mount starts its accounting, dropping the result frees nothing.
async fn read_listed_extents<D: Device>(disks: &Disks<D>, mapped: &MappedBlob) -> Result<Allocation, OpenError> {
    let map = &mapped.recorded.allocation;
    let first = map.layout().address(0);
    let damaged = |Malformed(cause)| OpenError::Damaged {
        part: "index",
        device: disks.name(first.device()),
        offset: first.byte_offset(),
        cause,
    };
    let misfit = Malformed("a map of extents does not fit its blob");

    let extent_count = mapped.summary.extent_count as usize;
    let mut data = Allocation::for_recorded(map.space().clone(), extent_count);
    let mut missing_blocks = blob::blocks(mapped.recorded.bytes);
    let mut checksum = 0;
    for number in 0..map.blocks() {
        let buffer = disks.read(Extent::block(map.layout().address(number)), ()).await?;
        let block = &buffer[..BLOCK_BYTES];
        checksum = extent_map::chain_checksum(checksum, block);
        for extent in extent_map::decode_block(block, extent_count - data.layout().count()) {
            let extent = extent.map_err(damaged)?;
            missing_blocks = missing_blocks
                .checked_sub(extent.blocks)
                .ok_or_else(|| damaged(misfit))?;
            data.push_recorded(extent);
        }
        yield_now().await;
    }
    if checksum != mapped.summary.checksum {
        return Err(damaged(Malformed("a map of extents fails its checksum")));
    }
    if missing_blocks > 0 {
        return Err(damaged(misfit));
    }
    Ok(data)
}
