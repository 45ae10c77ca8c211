//! Places on a store's devices.

use bytes::{Buf, BufMut};

use super::codec::Malformed;
use super::layout::BLOCK_BYTES;
use crate::limits::DEVICES_MAX;

/// A block of one of the store's devices: the device in the top 16 bits, the block in the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address(pub(super) u64);

const _: () = assert!(DEVICES_MAX <= 1 << (u64::BITS - Address::BLOCK_BITS));

impl Address {
    const BLOCK_BITS: u32 = 48;
    /// The blocks that one device can have.
    pub const BLOCKS_MAX: u64 = 1 << Self::BLOCK_BITS;

    pub fn new(device: usize, block: u64) -> Self {
        Self((device as u64) << Self::BLOCK_BITS | block)
    }

    /// The device's index in the store.
    pub fn device(self) -> usize {
        (self.0 >> Self::BLOCK_BITS) as usize
    }

    /// The block's number on its device.
    pub fn block(self) -> u64 {
        self.0 % Self::BLOCKS_MAX
    }

    /// The offset of the block's first byte on its device.
    pub fn byte_offset(self) -> u64 {
        self.block() * BLOCK_BYTES as u64
    }

    /// The address so many blocks further on. It wraps, since an address from a damaged disk may be any number.
    pub fn plus(self, blocks: u64) -> Self {
        Self(self.0.wrapping_add(blocks))
    }
}

/// Blocks that follow each other on one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Extent {
    pub start: Address,
    pub blocks: u32,
}

impl Extent {
    pub(super) const ENCODED_BYTES: usize = 8 + 4;

    /// The extent of a single block.
    pub fn block(start: Address) -> Self {
        Self { start, blocks: 1 }
    }

    pub fn bytes(self) -> usize {
        self.blocks as usize * BLOCK_BYTES
    }

    pub(super) fn encode(self, output: &mut impl BufMut) {
        output.put_u64_le(self.start.0);
        output.put_u32_le(self.blocks);
    }

    pub(super) fn decode(input: &mut &[u8]) -> Result<Self, Malformed> {
        let start = Address(input.try_get_u64_le()?);
        let blocks = input.try_get_u32_le()?;
        if blocks == 0 {
            return Err(Malformed("an extent is empty"));
        }
        Ok(Self { start, blocks })
    }
}
