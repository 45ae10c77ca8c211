//! The superblock: which store a device belongs to and, on device 0, where the checkpoint and the log start.

use bytes::{Buf, BufMut};

use super::{COUNTER_MAX, Link, RESERVED_BLOCKS, StoreId, VERSION, checksum, narrow};
use crate::journal;
use crate::limits::DEVICES_MAX;

const MAGIC: &[u8; 8] = b"KANTELE\0";
const TAGS_OFFSET: usize = 252;
const CHECKSUM_OFFSET: usize = 508;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LogPosition {
    pub sequence: u64,
    /// Counted from the start of the log's ring.
    pub block: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Superblock {
    /// Catches a device of another store.
    pub store_id: StoreId,
    pub device_index: usize,
    /// Catches a device that has shrunk.
    pub device_blocks: u64,
    /// Picks the newer copy after a crash between the two writes.
    pub generation: u64,
    /// Counts mounts.
    pub epoch: u32,
    pub log_blocks: u32,
    pub log_start: LogPosition,
    pub checkpoint: Option<Link>,
    /// Every batch below this sequence was durable. It catches damage that runs to the end of the log.
    pub log_reached: u64,
    /// Whether the store was closed with all its free space unmapped.
    pub is_trimmed: bool,
    /// One for each device, as far as this one knows. They catch a device whose addition never finished.
    pub tags: Vec<u32>,
}

pub enum Found {
    Valid(Superblock),
    Newer(u32),
    Damaged,
    Nothing,
}

impl Superblock {
    pub fn first_data_block(&self) -> u64 {
        RESERVED_BLOCKS + u64::from(self.log_blocks)
    }

    pub fn encode(&self) -> [u8; CHECKSUM_OFFSET + 4] {
        let mut sector = [0; CHECKSUM_OFFSET + 4];
        let (mut fields, mut tags) = sector.split_at_mut(TAGS_OFFSET);
        fields.put_slice(MAGIC);
        fields.put_u32_le(VERSION);
        fields.put_u16_le(narrow(self.device_index));
        fields.put_u16_le(narrow(self.tags.len()));
        fields.put_slice(&self.store_id);
        fields.put_u64_le(self.device_blocks);
        fields.put_u64_le(self.generation);
        fields.put_u32_le(self.epoch);
        fields.put_u32_le(self.log_blocks);
        fields.put_u64_le(self.log_start.sequence);
        fields.put_u32_le(self.log_start.block);
        Link::encode(self.checkpoint, &mut fields);
        fields.put_u64_le(self.log_reached);
        fields.put_u8(self.is_trimmed.into());
        self.tags.iter().for_each(|&tag| tags.put_u32_le(tag));
        let sum = checksum(&sector[..CHECKSUM_OFFSET]);
        sector[CHECKSUM_OFFSET..].copy_from_slice(&sum.to_le_bytes());
        sector
    }

    pub fn decode(block: &[u8]) -> Found {
        let Some(mut fields) = block.strip_prefix(MAGIC) else {
            return Found::Nothing;
        };
        if checksum(&block[..CHECKSUM_OFFSET]) != (&block[CHECKSUM_OFFSET..]).get_u32_le() {
            return Found::Damaged;
        }
        let version = fields.get_u32_le();
        if version > VERSION {
            return Found::Newer(version);
        }
        let (device_index, devices) = (usize::from(fields.get_u16_le()), usize::from(fields.get_u16_le()));
        let mut tags = &block[TAGS_OFFSET..];
        let this = Self {
            store_id: fields.get_u128_le().to_le_bytes(),
            device_index,
            device_blocks: fields.get_u64_le(),
            generation: fields.get_u64_le(),
            epoch: fields.get_u32_le(),
            log_blocks: fields.get_u32_le(),
            log_start: LogPosition {
                sequence: fields.get_u64_le(),
                block: fields.get_u32_le(),
            },
            checkpoint: Link::decode(&mut fields),
            log_reached: fields.get_u64_le(),
            is_trimmed: fields.get_u8() == 1,
            tags: (0..devices.min(DEVICES_MAX)).map(|_| tags.get_u32_le()).collect(),
        };
        let log_fits = (journal::BLOCKS_MIN..=journal::BLOCKS_MAX).contains(&this.log_blocks)
            && this.log_start.block < this.log_blocks;
        let sane = version == VERSION
            && device_index < devices
            && devices <= DEVICES_MAX
            && this.generation.max(this.log_start.sequence) < COUNTER_MAX
            && this.epoch < u32::MAX
            && (this.first_data_block()..super::Address::BLOCKS_MAX).contains(&this.device_blocks)
            && (device_index > 0 || log_fits);
        if sane { Found::Valid(this) } else { Found::Damaged }
    }
}
