//! The header of a log batch.

use bytes::{Buf, BufMut};

use super::{StoreId, blocks_for, checksum, narrow};

const MAGIC: &[u8; 4] = b"KLOG";

#[derive(Clone, Copy, Debug)]
pub struct BatchHeader {
    pub store_id: StoreId,
    pub sequence: u64,
    pub epoch: u32,
    pub payload_bytes: u32,
    pub payload_checksum: u32,
}

impl BatchHeader {
    pub const BYTES: usize = 44;
    const CHECKED_BYTES: usize = Self::BYTES - 4;

    pub fn blocks(payload_bytes: usize) -> u32 {
        narrow(blocks_for((Self::BYTES + payload_bytes) as u64))
    }

    pub fn encode(&self, output: &mut Vec<u8>) {
        let start = output.len();
        output.put_slice(MAGIC);
        output.put_slice(&self.store_id);
        output.put_u64_le(self.sequence);
        output.put_u32_le(self.epoch);
        output.put_u32_le(self.payload_bytes);
        output.put_u32_le(self.payload_checksum);
        output.put_u32_le(checksum(&output[start..]));
    }

    pub fn decode(block: &[u8]) -> Option<Self> {
        let mut fields = block.strip_prefix(MAGIC)?;
        let header = Self {
            store_id: fields.get_u128_le().to_le_bytes(),
            sequence: fields.get_u64_le(),
            epoch: fields.get_u32_le(),
            payload_bytes: fields.get_u32_le(),
            payload_checksum: fields.get_u32_le(),
        };
        (fields.get_u32_le() == checksum(&block[..Self::CHECKED_BYTES])).then_some(header)
    }
}
