//! Which block of a device holds what.

/// The newest version of the format. This code reads and writes every version up to it.
pub const VERSION: u32 = 2;
/// The unit of allocation, whatever the device's own block size.
pub const BLOCK_BYTES: usize = 4096;

/// The blocks of the superblock's two copies. They lie apart, so that one bad spot of the medium does not take both.
pub const SUPERBLOCK_COPIES: [u64; 2] = [0, 16];
/// The block of device 0 that holds the owner's heartbeat.
pub const HEARTBEAT_BLOCK: u64 = 8;
/// The block of device 0 that holds the owner's claim.
pub const CLAIM_BLOCK: u64 = 9;
/// A block that holds nothing. It is written to find out whether a device takes writes.
pub const PROBE_BLOCK: u64 = 10;
/// The blocks at the start of each device that hold neither log nor data.
pub const RESERVED_BLOCKS: u64 = 32;

/// The smallest log that a superblock may name.
pub const LOG_BLOCKS_MIN: u32 = 16;
/// The largest log that a superblock may name.
pub const LOG_BLOCKS_MAX: u32 = 65_536;

/// No sequence or generation gets this far, so one that was read can be counted up without overflow.
pub const COUNTER_MAX: u64 = 1 << 62;

const _: () = {
    assert!(SUPERBLOCK_COPIES[0] < HEARTBEAT_BLOCK);
    assert!(HEARTBEAT_BLOCK < CLAIM_BLOCK);
    assert!(CLAIM_BLOCK < PROBE_BLOCK);
    assert!(PROBE_BLOCK < SUPERBLOCK_COPIES[1]);
    assert!(SUPERBLOCK_COPIES[1] < RESERVED_BLOCKS);
};

/// The random number that all devices of one store carry.
pub type StoreId = [u8; 16];

/// The blocks that it takes to hold so many bytes.
pub fn blocks_for(bytes: u64) -> u64 {
    bytes.div_ceil(BLOCK_BYTES as u64)
}
