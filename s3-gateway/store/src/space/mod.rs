//! Which blocks are free, and who holds the others.

mod allocator;
mod content;
mod free_list;
mod litter;

pub use allocator::{Allocation, Shortage, Space};
pub use content::{Blob, Content, Joiner, Location};
pub use litter::Sweeper;
