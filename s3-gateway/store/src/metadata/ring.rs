//! The blocks of device 0 that hold the log. They are counted from the ring's start, and the last is followed by the
//! first.

use kantele_runtime::Device;

use crate::disks::Disks;
use crate::error::Error;
use crate::format::{Address, BLOCK_BYTES, Extent, RESERVED_BLOCKS};

#[derive(Clone, Copy)]
pub struct Ring {
    pub blocks: u32,
}

impl Ring {
    /// The block that lies so many blocks further on.
    pub fn advance(self, block: u32, distance: u32) -> u32 {
        (block + distance) % self.blocks
    }

    /// How far it is from one block on to another.
    pub fn distance(self, from: u32, to: u32) -> u32 {
        (to + self.blocks - from) % self.blocks
    }

    pub fn address(self, block: u32) -> Address {
        debug_assert!(block < self.blocks);
        Address::new(0, RESERVED_BLOCKS + u64::from(block))
    }

    /// Where so many blocks from `first` on lie, or the whole ring if it has fewer: in two extents if they wrap.
    pub fn extents(self, first: u32, count: u32) -> Vec<Extent> {
        let count = count.min(self.blocks);
        let before_wrap = Extent {
            start: self.address(first),
            blocks: count.min(self.blocks - first),
        };
        let after_wrap = Extent {
            start: self.address(0),
            blocks: count - before_wrap.blocks,
        };
        let both = [before_wrap, after_wrap].into_iter();
        both.filter(|extent| extent.blocks > 0).collect()
    }

    /// Writes bytes from a block on, padded with zeros to a whole block. It does not flush.
    pub async fn write<D: Device>(self, disks: &Disks<D>, first: u32, bytes: &[u8]) -> Result<(), Error> {
        assert!(bytes.len() <= self.blocks as usize * BLOCK_BYTES);
        let bytes_to_wrap = (self.blocks - first) as usize * BLOCK_BYTES;
        let (before_wrap, after_wrap) = bytes.split_at(bytes.len().min(bytes_to_wrap));
        disks.write(self.address(first), before_wrap, ()).await?;
        disks.write(self.address(0), after_wrap, ()).await
    }
}
