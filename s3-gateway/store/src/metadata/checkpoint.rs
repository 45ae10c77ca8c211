//! A checkpoint: the whole index as a stream of records, cut into frames that lie wherever there was room. A chain of
//! directory blocks lists the frames. `checkpoint_write.rs` writes one, and `checkpoint_load.rs` reads one.

use crate::format::{Extent, Link};

/// Where a checkpoint lies, or the records of a spill. That of an empty index lies nowhere.
#[derive(Default)]
pub struct Checkpoint {
    /// The first block of the directory.
    pub root: Option<Link>,
    /// The extents of all frames, and of both copies of each directory block.
    pub extents: Vec<Extent>,
    /// The length of the directory.
    pub directory_blocks: u32,
}

impl Checkpoint {
    /// A checkpoint of which only the root is known so far.
    pub(super) fn at(root: Option<Link>) -> Self {
        Self {
            root,
            ..Self::default()
        }
    }

    pub fn blocks(&self) -> u64 {
        self.extents.iter().map(|extent| u64::from(extent.blocks)).sum()
    }
}
