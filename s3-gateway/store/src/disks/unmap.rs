//! Telling the devices which space is free, so that files shrink and SSDs are trimmed.
//!
//! Invariants:
//! - An extent is unmapped only while it is out of the free space, and it had become free only when the record that
//!   freed it was durable. So an unmap is as safe as a write to a new upload's extents.
//! - A batch holds the space's `unmap_turn` until its extents are free again, or its device is past the deadline.

use std::sync::Arc;

use kantele_runtime::Device;

use super::io::Disks;
use crate::error::Error;
use crate::format::Extent;
use crate::space::{Space, Urgency};

/// A batch is small, 64 MiB, because a file system holds up a file's writes while it frees blocks.
const BATCH_BLOCKS: u64 = 16_384;
/// The size of a batch when writes are failing anyway.
const URGENT_BATCH_BLOCKS: u64 = 64 * BATCH_BLOCKS;

/// Extents that go back to the free space when the device is done with them.
struct Batch {
    space: Arc<Space>,
    extents: Vec<Extent>,
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.space.end_unmap(&self.extents);
    }
}

/// Unmaps one batch. Returns false if there was nothing to unmap.
async fn unmap_batch<D: Device>(disks: &Disks<D>, space: &Arc<Space>, urgency: Urgency) -> Result<bool, Error> {
    let blocks_max = match urgency {
        Urgency::Routine => BATCH_BLOCKS,
        Urgency::HostIsFull => URGENT_BATCH_BLOCKS,
    };
    let turn = space.unmap_turn.clone().lock_owned().await;
    let extents = space.begin_unmap(blocks_max, urgency);
    if extents.is_empty() {
        return Ok(false);
    }
    let batch = Batch {
        space: space.clone(),
        extents: extents.clone(),
    };
    disks.unmap_in_turn(&extents, batch, Some(turn)).await?;
    Ok(true)
}

/// Unmaps one batch of the space that has been free for a while. Returns false if there was none.
pub async fn some<D: Device>(disks: &Disks<D>, space: &Arc<Space>) -> Result<bool, Error> {
    unmap_batch(disks, space, Urgency::Routine).await
}

/// Gives all freed space back now, if the host has lately been full. A failure shows in the write that follows.
pub async fn all_if_host_is_full<D: Device>(disks: &Disks<D>, space: &Arc<Space>) {
    while space.health.is_host_full() {
        let may_be_more = unmap_batch(disks, space, Urgency::HostIsFull).await == Ok(true);
        if !may_be_more {
            break;
        }
    }
}
