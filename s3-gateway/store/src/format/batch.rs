//! The header of a log batch. The batch's records follow it, and are called its payload.

use bytes::{Buf, BufMut};

use super::codec::{checksum, narrow, take_array};
use super::layout::{StoreId, blocks_for};

const MAGIC: &[u8; 4] = b"KLOG";

#[derive(Clone, Copy, Debug)]
pub struct BatchHeader {
    /// Catches a batch that an earlier store left on the device.
    pub store_id: StoreId,
    /// One more than that of the batch before. It catches a batch from an earlier lap of the ring.
    pub sequence: u64,
    /// The epoch of the mount that wrote the batch. It catches a batch that an earlier mount never finished.
    pub epoch: u32,
    pub payload_bytes: u32,
    pub payload_checksum: u32,
}

impl BatchHeader {
    pub const BYTES: usize = 44;
    /// The header ends in the checksum of this many bytes.
    const CHECKED_BYTES: usize = Self::BYTES - 4;

    /// The blocks that a batch takes, with its header.
    pub fn blocks(payload_bytes: usize) -> u32 {
        narrow(blocks_for((Self::BYTES + payload_bytes) as u64))
    }

    pub fn encode(&self) -> [u8; Self::BYTES] {
        let mut header = [0; Self::BYTES];
        let mut fields = &mut header[..Self::CHECKED_BYTES];
        fields.put_slice(MAGIC);
        fields.put_slice(&self.store_id);
        fields.put_u64_le(self.sequence);
        fields.put_u32_le(self.epoch);
        fields.put_u32_le(self.payload_bytes);
        fields.put_u32_le(self.payload_checksum);
        debug_assert!(fields.is_empty());
        let header_checksum = checksum(&header[..Self::CHECKED_BYTES]);
        header[Self::CHECKED_BYTES..].copy_from_slice(&header_checksum.to_le_bytes());
        header
    }

    /// The header that a block starts with, if it starts with an intact one.
    pub fn decode(block: &[u8]) -> Option<Self> {
        let mut fields = block.strip_prefix(MAGIC)?;
        let header = Self {
            store_id: take_array(&mut fields),
            sequence: fields.get_u64_le(),
            epoch: fields.get_u32_le(),
            payload_bytes: fields.get_u32_le(),
            payload_checksum: fields.get_u32_le(),
        };
        let is_intact = fields.get_u32_le() == checksum(&block[..Self::CHECKED_BYTES]);
        is_intact.then_some(header)
    }
}
