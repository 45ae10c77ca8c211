//! Which devices make up a store: reading and writing their superblocks, and telling blank ones from all others.

mod arrange;
mod blank;
mod device;
mod member;

pub use arrange::arrange;
pub use blank::require_blank;
pub use device::{block_disks, blocks, legs, metadata_disks, name, probe, unleased_disks};
pub use member::{Member, write_superblock};
