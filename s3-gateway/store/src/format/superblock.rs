//! The superblock: which store a device belongs to and, on device 0, where the checkpoint and the log start.

use bytes::{Buf, BufMut};

use super::address::Address;
use super::codec::{SECTOR_BYTES, SECTOR_CHECKSUM_OFFSET, is_sector_intact, narrow, seal_sector, take_array};
use super::directory::Link;
use super::features::Features;
use super::layout::{COUNTER_MAX, LOG_BLOCKS_MAX, LOG_BLOCKS_MIN, RESERVED_BLOCKS, StoreId, VERSION};
use crate::limits::DEVICES_MAX;

const MAGIC: &[u8; 8] = b"KANTELE\0";
/// Where the fields of format 2 start.
const FEATURES_OFFSET: usize = 100;
const TAGS_OFFSET: usize = 252;

const _: () = assert!(TAGS_OFFSET + DEVICES_MAX * size_of::<u32>() <= SECTOR_CHECKSUM_OFFSET);

/// Names a batch of the log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LogPosition {
    pub sequence: u64,
    /// The batch's first block, counted from the start of the log's ring.
    pub block: u32,
}

/// Points to the part of the log that has been moved out of the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SpillChain {
    /// The first directory block of the newest spill.
    pub newest: Link,
    /// How far the chain counts. Its last block may still point to a spill that a checkpoint has replaced.
    pub directory_blocks: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Superblock {
    /// Catches a device of another store.
    pub store_id: StoreId,
    /// This device's place among the store's devices.
    pub device_index: usize,
    /// The blocks of this device that the store uses. It catches a device that has shrunk.
    pub device_blocks: u64,
    /// Counts the superblock's versions. It picks the newer copy after a crash between the two writes.
    pub generation: u64,
    /// Counts mounts.
    pub epoch: u32,
    /// The size of the log's ring. Only device 0 has a log.
    pub log_blocks: u32,
    /// The first batch that neither the checkpoint nor a spill includes.
    pub log_start: LogPosition,
    /// The first block of the checkpoint's directory. An empty index has none.
    pub checkpoint: Option<Link>,
    /// Every batch below this sequence was durable. It catches damage that runs to the end of the log.
    pub log_reached: u64,
    /// Whether the store was closed with all its free space unmapped.
    pub is_trimmed: bool,
    /// Only device 0 has any.
    pub features: Features,
    /// The records between the checkpoint and `log_start`, if there are any.
    pub spills: Option<SpillChain>,
    /// A tag for each device, as far as this device knows. Tags catch a device whose addition never finished.
    pub tags: Vec<u32>,
}

/// What the block of a superblock holds.
pub enum Found {
    Valid(Superblock),
    /// A superblock of this later version of the format.
    Newer(u32),
    /// A superblock with these flags of features, which a later release has added.
    UnknownFeatures(u32),
    /// The magic number, and then something that fails its checksum or makes no sense.
    Damaged,
    /// Not even the magic number.
    Nothing,
}

impl Superblock {
    /// The first block of this device that may hold data or a checkpoint.
    pub fn first_data_block(&self) -> u64 {
        RESERVED_BLOCKS + u64::from(self.log_blocks)
    }

    /// The tag of the device that this superblock is on.
    pub fn own_tag(&self) -> u32 {
        self.tags[self.device_index]
    }

    pub fn encode(&self) -> [u8; SECTOR_BYTES] {
        let mut sector = [0; SECTOR_BYTES];
        let (all_fields, mut tags) = sector.split_at_mut(TAGS_OFFSET);
        let (mut fields, mut later_fields) = all_fields.split_at_mut(FEATURES_OFFSET);
        fields.put_slice(MAGIC);
        fields.put_u32_le(self.features.version());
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
        later_fields.put_u32_le(self.features.bits());
        Link::encode(self.spills.map(|chain| chain.newest), &mut later_fields);
        later_fields.put_u32_le(self.spills.map_or(0, |chain| chain.directory_blocks));
        for &tag in &self.tags {
            tags.put_u32_le(tag);
        }
        seal_sector(&mut sector);
        sector
    }

    pub fn decode(block: &[u8]) -> Found {
        let Some(mut fields) = block.strip_prefix(MAGIC) else {
            return Found::Nothing;
        };
        if !is_sector_intact(block) {
            return Found::Damaged;
        }
        let version = fields.get_u32_le();
        if version > VERSION {
            return Found::Newer(version);
        }
        let device_index = usize::from(fields.get_u16_le());
        let tag_count = usize::from(fields.get_u16_le());
        let mut later_fields = &block[FEATURES_OFFSET..];
        let flags = later_fields.get_u32_le();
        let features = Features::from_bits_retain(flags);
        if version != features.version() || tag_count > DEVICES_MAX {
            return Found::Damaged;
        }
        let unknown = features.difference(Features::all());
        if !unknown.is_empty() {
            return Found::UnknownFeatures(unknown.bits());
        }
        let newest_spill = Link::decode(&mut later_fields);
        let directory_blocks = later_fields.get_u32_le();

        let mut tags = &block[TAGS_OFFSET..];
        let superblock = Self {
            store_id: take_array(&mut fields),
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
            features,
            spills: newest_spill.map(|newest| SpillChain {
                newest,
                directory_blocks,
            }),
            tags: (0..tag_count).map(|_| tags.get_u32_le()).collect(),
        };
        if superblock.makes_sense() {
            Found::Valid(superblock)
        } else {
            Found::Damaged
        }
    }

    /// Whether the fields agree with each other, so that a mount can compute with them.
    fn makes_sense(&self) -> bool {
        let has_own_tag = self.device_index < self.tags.len();
        let counters_have_room =
            self.generation < COUNTER_MAX && self.log_start.sequence < COUNTER_MAX && self.epoch < u32::MAX;
        let size_is_possible = (self.first_data_block()..Address::BLOCKS_MAX).contains(&self.device_blocks);
        let needs_log = self.device_index == 0;
        let has_log =
            (LOG_BLOCKS_MIN..=LOG_BLOCKS_MAX).contains(&self.log_blocks) && self.log_start.block < self.log_blocks;
        let spills_are_allowed = self
            .spills
            .is_none_or(|chain| chain.directory_blocks > 0 && self.features.contains(Features::SPILLS));
        has_own_tag && counters_have_room && size_is_possible && (has_log || !needs_log) && spills_are_allowed
    }
}
