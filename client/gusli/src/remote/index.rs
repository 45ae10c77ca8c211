//! The numbers by which servers know this process's buffers.
//!
//! A stock server knows memory by its index alone, over all of its devices.
//!
//! Invariants:
//! - An index belongs to one region of the process for as long as any server may have it, and a region has one index.

use std::collections::BTreeMap;
use std::sync::Mutex;

use crate::region::Region;

/// The index with which rings are registered. No buffer gets it.
pub const RING_INDEX: u16 = u16::MAX;

struct Owner {
    region_id: u64,
    /// How many sessions hold the index.
    holders: usize,
}

/// By index.
static OWNERS: Mutex<BTreeMap<u16, Owner>> = Mutex::new(BTreeMap::new());

/// One session's hold on a region's index. The index is free again when its last hold is dropped.
pub struct BufferIndex(u16);

impl BufferIndex {
    /// Holds the index that a region has, or gives the region a free one. Returns `None` if no index is free.
    pub fn of(region: &Region) -> Option<Self> {
        let mut owners = OWNERS.lock().unwrap();
        if let Some((&index, owner)) = owners.iter_mut().find(|(_, owner)| owner.region_id == region.id) {
            owner.holders += 1;
            return Some(Self(index));
        }
        let index = (1..RING_INDEX).find(|index| !owners.contains_key(index))?;
        let owner = Owner {
            region_id: region.id,
            holders: 1,
        };
        owners.insert(index, owner);
        Some(Self(index))
    }

    pub fn number(&self) -> u16 {
        self.0
    }
}

impl Drop for BufferIndex {
    fn drop(&mut self) {
        let mut owners = OWNERS.lock().unwrap();
        let owner = owners.get_mut(&self.0).expect("an index that is held has an owner");
        owner.holders -= 1;
        if owner.holders == 0 {
            owners.remove(&self.0);
        }
    }
}
