//! The bytes on disk, as `docs/store-format.md` lays them out. Integers are little-endian.
//!
//! Everything here is plain data that is decoded from bytes alone, so a tool can read a store without opening it.

mod address;
mod batch;
pub mod blob;
mod codec;
mod directory;
pub mod extent_map;
mod features;
mod head;
pub mod key;
mod layout;
mod mark;
mod record;
mod settings;
mod superblock;

pub use address::{Address, Extent};
pub use batch::BatchHeader;
pub use blob::{BlobFields, Fingerprint, Fingerprinter, PlainBlob};
pub use codec::{Malformed, checksum, narrow};
pub use directory::{Directory, Frame, Link};
pub use features::Features;
pub use head::{Head, HeadBuf};
pub use layout::{
    BLOCK_BYTES, CLAIM_BLOCK, COUNTER_MAX, HEARTBEAT_BLOCK, PROBE_BLOCK, RESERVED_BLOCKS, SUPERBLOCK_COPIES, StoreId,
    VERSION, blocks_for,
};
pub use mark::{Mark, Process};
pub use record::{KeyList, Record};
pub use settings::SettingsFields;
pub use superblock::{Found, LogPosition, SpillChain, Superblock};
