//! Telling the devices which space is free, so that files shrink and SSDs are trimmed.
//!
//! An extent is unmapped only while it is out of the free space, and it got there only when the record that freed it
//! was durable. So an unmap is as safe as a write to a new upload's extents.

use std::rc::Rc;
use std::sync::Arc;

use kantele_runtime::Device;

use super::io::Disks;
use crate::Error;
use crate::format::Extent;
use crate::space::Space;

/// A file system holds up a file's writes while it frees blocks.
const BATCH_BLOCKS: u64 = 16_384;
/// For when writes are failing anyway.
const URGENT_BATCH_BLOCKS: u64 = 64 * BATCH_BLOCKS;

/// Goes back to the free space when the device is done with it.
struct Batch {
    space: Arc<Space>,
    extents: Vec<Extent>,
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.space.end_unmap(&self.extents);
    }
}

async fn unmap_batch<D: Device>(disks: &Disks<D>, space: &Arc<Space>, is_urgent: bool) -> Result<bool, Error> {
    let _turn = space.unmap_turn.lock().await;
    let extents = space.begin_unmap(if is_urgent { URGENT_BATCH_BLOCKS } else { BATCH_BLOCKS }, is_urgent);
    if extents.is_empty() {
        return Ok(false);
    }
    let batch = Rc::new(Batch {
        space: space.clone(),
        extents,
    });
    disks.unmap(&batch.extents, batch.clone()).await?;
    Ok(true)
}

/// Unmaps one batch of the space that has been free for a while. Returns false if there was none.
pub async fn some<D: Device>(disks: &Disks<D>, space: &Arc<Space>) -> Result<bool, Error> {
    unmap_batch(disks, space, false).await
}

/// Gives all freed space back now, if the host has lately been full. A failure shows in the write that follows.
pub async fn all_if_host_is_full<D: Device>(disks: &Disks<D>, space: &Arc<Space>) {
    while space.health.is_host_full() && unmap_batch(disks, space, true).await == Ok(true) {}
}
