//! Which blocks are free, and who holds the others.
//!
//! `accounts` says whether something fits, and `placement` where it goes, from each device's `free_list`. `allocator`
//! puts both under one lock, which each thread's `stock` spares its small uploads. An `allocation` holds blocks, and
//! `content` is the stored bytes in them.

mod accounts;
mod allocation;
mod allocator;
mod blob;
mod content;
mod free_list;
mod litter;
mod placement;
mod runs;
mod stock;

pub use accounts::{Blocks, Evictable, Shortage};
pub use allocation::Allocation;
#[cfg(test)]
pub use allocator::AHEAD_BLOCKS_MAX;
pub use allocator::{Claims, Space};
pub use blob::{Blob, BlobView, MappedBlob};
pub use content::{Content, Joiner, Location};
pub use free_list::Urgency;
pub use litter::{Litter, Sweeper};
#[cfg(test)]
pub use stock::REFILL_BLOCKS;
